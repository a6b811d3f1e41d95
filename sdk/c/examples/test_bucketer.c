#include <assert.h>
#include <stdio.h>

#include "edge-agent/testing.h"

static uint32_t bucket(const char *line) { return ea_test_bucket(assign, (ea_record){.body = ea_text(line)}, 8); }

int main(void) {
    assert(bucket("alice in") == 8 && bucket("alice out") == 8);
    assert(bucket("bob in") == 5);
    assert(bucket("nobody") == 0);
    puts("ok");
}
