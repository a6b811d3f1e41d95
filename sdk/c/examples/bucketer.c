// Gives events with the same first word the same bucket.

#include "edge-agent/plugin.h"

uint32_t assign(const ea_event *event, uint32_t buckets) {
    ea_bytes body = ea_body(event);
    const char *space = ea_find(body, " ");
    if (!space) return 0;
    uint32_t hash = 0;
    for (const char *at = body.data; at < space; at++) hash = (hash * 31 + (unsigned char)*at) % 65521;
    return hash % buckets + 1;
}
