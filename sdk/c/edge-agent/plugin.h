// Write an edge-agent plugin as one function over one event. Static variables hold its state.

#ifndef EDGE_AGENT_PLUGIN_H
#define EDGE_AGENT_PLUGIN_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// Any bytes, with no NUL after them. An event's last until the plugin's function returns.
typedef struct {
    const char *data;
    size_t size;
} ea_bytes;

typedef struct ea_event ea_event;

// Takes the events that replace the current one. If it is given none, the event is dropped.
typedef struct ea_output ea_output;

// The plugin defines `intercept` or `assign`, and may define `configure`.

// Called once, first, with the `config` table as JSON, which stays valid. Returns NULL, or why it refuses.
const char *configure(const char *config);
// Returns NULL, or why it fails this event. The reason is copied.
const char *intercept(const ea_event *event, ea_output *out);
// Returns 1 to `buckets`, or 0 for an event with no key.
uint32_t assign(const ea_event *event, uint32_t buckets);

ea_bytes ea_body(const ea_event *event);
ea_bytes ea_category(const ea_event *event);
// Nanoseconds since 1970.
int64_t ea_timestamp(const ea_event *event);
// Its `data` is NULL if there is no such header.
ea_bytes ea_header(const ea_event *event, const char *name);
// Gives one header after another, from a `cursor` of 0, until it returns false.
bool ea_next_header(const ea_event *event, size_t *cursor, ea_bytes *name, ea_bytes *value);

// Passes the current event on.
void ea_keep(ea_output *out);
// Puts out an event with a copy of this body, and the current event's category, time and headers.
void ea_emit(ea_output *out, ea_bytes body);

// These change the event that was put out last. Before `ea_keep` or `ea_emit` they fail the current one.
void ea_set_category(ea_output *out, ea_bytes category);
void ea_set_timestamp(ea_output *out, int64_t timestamp);
void ea_set_header(ea_output *out, const char *name, ea_bytes value);
void ea_remove_header(ea_output *out, const char *name);

// Writes a line to the agent's log.
void ea_log(const char *message);
// Adds to a counter that the agent publishes with its own metrics.
void ea_count(const char *name, uint64_t amount);

// Each leaves `value` alone if the key is absent, and returns false if it has another type.
// A string is allocated, and is the plugin's to keep.
bool ea_config_string(const char *config, const char *key, const char **value);
bool ea_config_number(const char *config, const char *key, double *value);
bool ea_config_bool(const char *config, const char *key, bool *value);
// Where the key's JSON value begins, or NULL. If that is a table, these four functions read it too.
const char *ea_config_find(const char *config, const char *key);

// The bytes of a C string.
ea_bytes ea_text(const char *text);
bool ea_equals(ea_bytes bytes, const char *text);
// Where `text` first occurs, or NULL.
const char *ea_find(ea_bytes bytes, const char *text);

#endif
