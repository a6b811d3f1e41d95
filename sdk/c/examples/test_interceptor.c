#include <assert.h>
#include <stdio.h>

#include "edge-agent/testing.h"

int main(void) {
    assert(configure("{}") == NULL);
    assert(ea_test_run(intercept, (ea_record){.body = ea_text("DEBUG a")}).count == 0);
    ea_result kept = ea_test_run(intercept, (ea_record){.body = ea_text("ERROR b")});
    assert(kept.count == 1 && ea_equals(ea_body(kept.events[0]), "ERROR b"));

    assert(configure("{\"word\": \"\"}") != NULL);
    puts("ok");
}
