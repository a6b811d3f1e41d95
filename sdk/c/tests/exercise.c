// Uses all of the SDK. Each body is a command, and every language's version answers alike.

#include <stdio.h>

#include "edge-agent/plugin.h"

static double seen;

const char *configure(const char *config) { return ea_config_number(config, "seen", &seen) ? NULL : "not a number"; }

static void show(const ea_event *event, ea_output *out) {
    ea_bytes category = ea_category(event), colour = ea_header(event, "colour"), name, value;
    if (!colour.data) colour = ea_text("None");
    int headers = 0;
    for (size_t cursor = 0; ea_next_header(event, &cursor, &name, &value);) headers++;
    char line[200];
    (void)snprintf(line, sizeof line, "%.*s %lld %.*s %d", (int)category.size, category.data,
                   (long long)ea_timestamp(event), (int)colour.size, colour.data, headers);
    ea_emit(out, ea_text(line));
}

const char *intercept(const ea_event *event, ea_output *out) {
    ea_bytes body = ea_body(event);
    seen++;
    if (ea_equals(body, "drop")) {
        ea_count("dropped", 2);
    } else if (ea_equals(body, "fail")) {
        ea_emit(out, ea_text("taken back"));
        ea_set_header(out, "taken", ea_text("back"));
        return "no good";
    } else if (ea_equals(body, "split")) {
        ea_emit(out, ea_text("one"));
        ea_emit(out, ea_text("two\nlines"));
    } else if (ea_equals(body, "add")) {
        ea_keep(out);
        ea_emit(out, ea_text("added"));
    } else if (ea_equals(body, "tag")) {
        ea_emit(out, ea_text("show"));
        ea_set_category(out, ea_text("tagged"));
        ea_set_timestamp(out, -1000000000000000001);
        ea_set_header(out, "colour", ea_text("grün"));
        ea_remove_header(out, "file");
    } else if (ea_equals(body, "ask")) {
        ea_emit(out, ea_text("show"));
    } else if (ea_equals(body, "show")) {
        show(event, out);
    } else if (ea_equals(body, "seen")) {
        char number[32];
        (void)snprintf(number, sizeof number, "%.0f", seen);
        ea_emit(out, ea_text(number));
    } else if (ea_equals(body, "log")) {
        ea_log("hello from the plugin");
    } else if (ea_equals(body, "print")) {
        (void)fputs("printed by the plugin\n", stderr);
    } else {
        ea_keep(out);
    }
    return NULL;
}
