// Drops the events that contain a word.

#include "edge-agent/plugin.h"

static const char *word = "DEBUG";

const char *configure(const char *config) {
    if (!ea_config_string(config, "word", &word) || !*word) return "`word` must be a string that is not empty";
    return NULL;
}

const char *intercept(const ea_event *event, ea_output *out) {
    if (ea_find(ea_body(event), word)) {
        ea_count("dropped", 1);
    } else {
        ea_keep(out);
    }
    return NULL;
}
