#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "edge-agent/batch.h"
#include "edge-agent/testing.h"

static ea_output out;

static bool changes(const char *data) {
    uint32_t ends[8];
    ea_batch batch = {.data = data, .ends = ends};
    for (uint32_t at = 0; data[at]; at++) {
        if (data[at] == '\n') ends[batch.count++] = at;
    }
    return ea_process(intercept, &batch, &out);
}

static void an_unchanged_batch_is_not_copied_back(void) {
    assert(!changes("a\n\n\xff\n") && out.data.count == 0);
    assert(changes("a\ndrop\n") && out.ends.count == 1);
}

static void a_failure_takes_back_that_events_output_only(void) {
    assert(changes("a\nfail\nb\n"));
    assert(ea_equals((ea_bytes){out.data.items, out.data.count}, "a\nb\n") && out.origins.items[1] == 2);
    assert(out.changes.count == 0 && out.text.count == 0);
    assert(out.failures.count == 1 && out.failures.items[0].event == 1);
}

static const char *changes_nothing_put_out(const ea_event *event, ea_output *output) {
    ea_set_category(output, ea_body(event));
    return NULL;
}

static void a_test_sees_changes_and_failures(void) {
    ea_result result = ea_test_run(intercept, (ea_record){.body = ea_text("tag"), .headers = {"file", "a", "b", "c"}});
    const ea_event *event = result.events[0];
    assert(ea_equals(ea_category(event), "tagged") && ea_timestamp(event) == -1000000000000000001);
    assert(!ea_header(event, "file").data && ea_equals(ea_header(event, "b"), "c"));
    assert(strstr(ea_test_run(changes_nothing_put_out, (ea_record){.body = ea_text("a")}).failure, "ea_keep"));
}

static void the_config_is_read(void) {
    const char *config = "{\"in\":{\"on\":true,\"s\":[\"}\\\"\",1]},\"s\":\"a\\n\\\\\\u001fé\",\"n\":-1.5}", *text = "";
    double number = 0;
    bool on = false;
    assert(ea_config_string(config, "s", &text) && !strcmp(text, "a\n\\\x1fé"));
    assert(ea_config_number(config, "n", &number) && number == -1.5);
    assert(ea_config_bool(config, "on", &on) && !on);
    assert(ea_config_bool(ea_config_find(config, "in"), "on", &on) && on);
    assert(!ea_config_number(config, "s", &number) && !ea_config_string(config, "n", &text));
    free((void *)text);
}

static void reasons_become_utf8(void) {
    char *valid = ea_valid_copy("é\xff\xed\xa0\x80€\xe2\x82");
    assert(!strcmp(valid, "é????€??"));
    free(valid);
}

int main(void) {
    an_unchanged_batch_is_not_copied_back();
    a_failure_takes_back_that_events_output_only();
    a_test_sees_changes_and_failures();
    the_config_is_read();
    reasons_become_utf8();
}
