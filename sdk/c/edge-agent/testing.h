// Runs a plugin's function in an ordinary test, with no agent and no WebAssembly.

#ifndef EDGE_AGENT_TESTING_H
#define EDGE_AGENT_TESTING_H

#include "plugin.h"

// An event to test with. Only `body` is needed.
typedef struct {
    ea_bytes body;
    const char *category;
    int64_t timestamp;
    // A name, its value, the next name, and so on.
    const char *headers[32];
} ea_record;

// It lasts until the next run.
typedef struct {
    // NULL, or why the plugin failed the event.
    const char *failure;
    size_t count;
    const ea_event *const *events;
} ea_result;

// What an interceptor makes of an event.
ea_result ea_test_run(const char *(*function)(const ea_event *, ea_output *), ea_record record);
// The bucket that a bucketer gives an event.
uint32_t ea_test_bucket(uint32_t (*function)(const ea_event *, uint32_t), ea_record record, uint32_t buckets);

#endif
