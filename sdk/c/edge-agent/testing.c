#include "testing.h"

#ifndef __wasm__

#include <stdio.h>
#include <string.h>

#include "batch.h"

void ea_log(const char *message) { (void)fprintf(stderr, "%s\n", message); }

// A test has no agent to count for.
void ea_count(const char *name, uint64_t amount) {
    (void)name;
    (void)amount;
}

static ea_batch batch_of(const ea_record *record) {
    static ea_pair headers[sizeof record->headers / sizeof *record->headers / 2];
    static char *data;
    static uint32_t end;
    size_t count = 0;
    for (; count < sizeof headers / sizeof *headers && record->headers[2 * count]; count++) {
        headers[count] = (ea_pair){ea_text(record->headers[2 * count]), ea_text(record->headers[2 * count + 1])};
    }
    end = (uint32_t)record->body.size;
    data = ea_resize(data, end + 1);
    if (end) memmove(data, record->body.data, end);
    data[end] = '\n';
    ea_bytes category = ea_text(record->category ? record->category : "default");
    return (ea_batch){data, &end, 1, category, record->timestamp, headers, count, NULL, 0, NULL};
}

ea_result ea_test_run(ea_interceptor *function, ea_record record) {
    static ea_output out;
    static ea_batch batch;
    static ea_event *events;
    static const ea_event **pointers;
    batch = batch_of(&record);
    if (ea_process(function, &batch, &out)) {
        batch.data = out.data.items;
        batch.ends = out.ends.items;
        batch.count = out.ends.count;
        batch.changes = out.changes.items;
        batch.change_count = out.changes.count;
        batch.text = out.text.items;
    }
    events = ea_resize(events, batch.count * sizeof *events);
    pointers = ea_resize(pointers, batch.count * sizeof(const ea_event *));
    ea_event event = {.batch = &batch};
    for (size_t index = 0; index < batch.count; index++) {
        ea_advance(&event, index);
        events[index] = event;
        pointers[index] = &events[index];
    }
    return (ea_result){out.failures.count ? out.failures.items[0].reason : NULL, batch.count, pointers};
}

uint32_t ea_test_bucket(uint32_t (*function)(const ea_event *, uint32_t), ea_record record, uint32_t buckets) {
    ea_batch batch = batch_of(&record);
    ea_event event = {.batch = &batch};
    ea_advance(&event, 0);
    return function(&event, buckets);
}

#endif
