// The plugin's functions behind the WIT's exports, by the component model's canonical ABI.

#include "batch.h"

#ifdef __wasm__

#include <stdlib.h>
#include <string.h>

#define EXPORT(name) __attribute__((export_name(name)))
#define IMPORT(name) __attribute__((import_module("edge-agent:plugin/host@0.1.0"), import_name(name)))

_Static_assert(sizeof(ea_change) == 16 && sizeof(ea_pair) == 16 && sizeof(ea_failure) == 12, "as in the WIT");

IMPORT("log") void ea_host_log(uint32_t level, const char *message, size_t size);
IMPORT("count") void ea_host_count(const char *name, size_t size, uint64_t amount);

void ea_log(const char *message) {
    char *valid = ea_valid_copy(message);
    ea_host_log(0, valid, strlen(valid));
    free(valid);
}

// Summed here and handed over once a batch, or when there is no room for another name.
static struct {
    char *name;
    uint64_t amount;
} counts[32];
static size_t counted;

static void flush_counts(void) {
    for (size_t index = 0; index < counted; index++) {
        ea_host_count(counts[index].name, strlen(counts[index].name), counts[index].amount);
        free(counts[index].name);
    }
    counted = 0;
}

void ea_count(const char *name, uint64_t amount) {
    for (size_t index = 0; index < counted; index++) {
        if (!strcmp(counts[index].name, name)) {
            counts[index].amount += amount;
            return;
        }
    }
    if (counted == sizeof counts / sizeof *counts) flush_counts();
    counts[counted].name = ea_valid_copy(name);
    counts[counted++].amount = amount;
}

// The agent allocates the arguments with this, and they are ours to free. An empty list owns nothing.
EXPORT("cabi_realloc") void *ea_realloc(void *memory, size_t old_size, size_t alignment, size_t size) {
    static uint64_t nothing;
    (void)alignment;
    return size ? ea_resize(old_size ? memory : NULL, size) : &nothing;
}

static void release(const void *memory, size_t count) {
    if (count) free((void *)memory);
}

__attribute__((weak)) const char *configure(const char *config) {
    (void)config;
    return NULL;
}

EXPORT("configure") void *ea_export_configure(char *json, size_t size) {
    static struct {
        uint8_t refused;
        ea_bytes reason;
    } result;
    static char *config;
    config = ea_realloc(json, size, 1, size + 1);
    config[size] = 0;
    const char *reason = configure(config);
    result.refused = reason != NULL;
    if (reason) result.reason = ea_text(ea_valid_copy(reason));
    return &result;
}

// A `batch` arrives flattened. Without changes, their lists are zeros.
#define BATCH_PARAMETERS                                                                                        \
    char *data, size_t data_size, uint32_t *ends, size_t count, char *category, size_t category_size,           \
        int64_t timestamp, ea_pair *headers, size_t header_count, __attribute__((unused)) uint32_t has_changes, \
        ea_change *changes, size_t change_count, char *text, size_t text_size
#define BATCH \
    { data, ends, count, {category, category_size}, timestamp, headers, header_count, changes, change_count, text }

static void end_batch(const ea_batch *batch, size_t data_size, size_t text_size) {
    for (size_t index = 0; index < batch->header_count; index++) {
        release(batch->headers[index].name.data, batch->headers[index].name.size);
        release(batch->headers[index].value.data, batch->headers[index].value.size);
    }
    release(batch->data, data_size);
    release(batch->ends, batch->count);
    release(batch->category.data, batch->category.size);
    release(batch->headers, batch->header_count);
    release(batch->changes, batch->change_count);
    release(batch->text, text_size);
    flush_counts();
}

typedef struct {
    const void *items;
    size_t count;
} list;

#ifdef EA_BUCKETER

EXPORT("assign") void *ea_export_assign(BATCH_PARAMETERS, uint32_t buckets) {
    static uint32_t *assigned;
    static list result;
    ea_batch batch = BATCH;
    ea_event event = {.batch = &batch};
    assigned = ea_resize(assigned, count * sizeof *assigned);
    for (size_t index = 0; index < count; index++) {
        ea_advance(&event, index);
        assigned[index] = assign(&event, buckets);
    }
    end_batch(&batch, data_size, text_size);
    result = (list){assigned, count};
    return &result;
}

#else

EXPORT("process") void *ea_export_process(BATCH_PARAMETERS) {
    static ea_output out;
    static struct {
        uint8_t changed;
        list data, ends, origins, changes, text, failures;
    } result;
    ea_batch batch = BATCH;
    result.changed = ea_process(intercept, &batch, &out);
    end_batch(&batch, data_size, text_size);
    result.data = (list){out.data.items, out.data.count};
    result.ends = (list){out.ends.items, out.ends.count};
    result.origins = (list){out.origins.items, out.origins.count};
    result.changes = (list){out.changes.items, out.changes.count};
    result.text = (list){out.text.items, out.text.count};
    result.failures = (list){out.failures.items, out.failures.count};
    return &result;
}

#endif
#endif
