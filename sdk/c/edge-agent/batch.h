// The SDK's insides. On wasm32, the records are laid out as the canonical ABI lays out the WIT's.

#ifndef EDGE_AGENT_BATCH_H
#define EDGE_AGENT_BATCH_H

#include "plugin.h"

enum { EA_CATEGORY, EA_TIMESTAMP, EA_HEADER, EA_NO_HEADER };

typedef struct {
    uint32_t event;
    uint8_t kind;
    uint32_t name_size, value_size;
} ea_change;

typedef struct {
    ea_bytes name, value;
} ea_pair;

typedef struct {
    uint32_t event;
    char *reason;
    size_t reason_size;
} ea_failure;

typedef struct {
    const char *data;
    const uint32_t *ends;
    size_t count;
    ea_bytes category;
    int64_t timestamp;
    const ea_pair *headers;
    size_t header_count;
    const ea_change *changes;
    size_t change_count;
    const char *text;
} ea_batch;

struct ea_event {
    const ea_batch *batch;
    ea_bytes body;
    // Its own changes within the batch's, and where their names and values begin.
    size_t first_change, change_count, text_start;
};

// It keeps its memory from batch to batch.
#define EA_LIST(type)           \
    struct {                    \
        type *items;            \
        size_t count, capacity; \
    }

struct ea_output {
    const ea_batch *input;
    uint32_t current;
    // So far each event was kept once and unchanged, and nothing has been copied.
    bool untouched;
    // While `untouched`: whether the current event is kept yet.
    bool kept;
    bool misused;
    EA_LIST(char) data, text;
    EA_LIST(uint32_t) ends, origins;
    EA_LIST(ea_change) changes;
    EA_LIST(ea_failure) failures;
};

typedef const char *ea_interceptor(const ea_event *event, ea_output *out);

// Moves `event` to this index from the one before. For the first, only its `batch` is set.
void ea_advance(ea_event *event, size_t index);
// Returns false if the batch passes unchanged.
bool ea_process(ea_interceptor *function, const ea_batch *batch, ea_output *out);
// Never returns NULL.
void *ea_resize(void *memory, size_t size);
// An allocated copy with `?` for each byte that is not UTF-8, which a WIT string must be.
char *ea_valid_copy(const char *text);

#endif
