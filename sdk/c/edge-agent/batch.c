// Events, and the loop over a batch. Nothing here needs WebAssembly.

#include "batch.h"

#include <stdlib.h>
#include <string.h>

void *ea_resize(void *memory, size_t size) {
    memory = realloc(memory, size ? size : 1);
    if (!memory) abort();
    return memory;
}

static void *append(void *items, size_t *count, size_t *capacity, const void *added, size_t more, size_t each) {
    if (more > SIZE_MAX / 2 / each - *count) abort();
    if (!items || *count + more > *capacity) {
        *capacity = 2 * (*count + more);
        items = ea_resize(items, *capacity * each);
    }
    if (more) memcpy((char *)items + *count * each, added, more * each);
    *count += more;
    return items;
}

#define APPEND(list, added, more) \
    ((list).items = append((list).items, &(list).count, &(list).capacity, added, more, sizeof *(list).items))

static size_t character_size(const unsigned char *at) {
    if (*at < 0x80) return 1;
    if (*at < 0xc2 || *at > 0xf4) return 0;
    size_t size = *at < 0xe0 ? 2 : *at < 0xf0 ? 3 : 4;
    uint32_t code = *at & (0x7fU >> size);
    for (size_t index = 1; index < size; index++) {
        if ((at[index] & 0xc0) != 0x80) return 0;
        code = code << 6 | (at[index] & 0x3fU);
    }
    bool overlong = (size == 3 && code < 0x800) || (size == 4 && code < 0x10000);
    return overlong || code > 0x10ffff || (code >= 0xd800 && code < 0xe000) ? 0 : size;
}

char *ea_valid_copy(const char *text) {
    size_t length = strlen(text);
    char *copy = memcpy(ea_resize(NULL, length + 1), text, length + 1);
    for (size_t at = 0; at < length;) {
        size_t size = character_size((const unsigned char *)text + at);
        if (!size) copy[at++] = '?';
        at += size;
    }
    return copy;
}

ea_bytes ea_text(const char *text) { return (ea_bytes){text, strlen(text)}; }

static bool same(ea_bytes one, ea_bytes other) {
    return one.size == other.size && (!one.size || !memcmp(one.data, other.data, one.size));
}

bool ea_equals(ea_bytes bytes, const char *text) { return bytes.data && same(bytes, ea_text(text)); }

const char *ea_find(ea_bytes bytes, const char *text) {
    size_t size = strlen(text);
    if (!size || size > bytes.size) return size ? NULL : bytes.data;
    const char *end = bytes.data + (bytes.size - size + 1);
    for (const char *at = bytes.data; (at = memchr(at, *text, (size_t)(end - at))); at++) {
        if (!memcmp(at, text, size)) return at;
    }
    return NULL;
}

static size_t start_of(const uint32_t *ends, size_t index) { return index ? ends[index - 1] + 1 : 0; }

static ea_bytes body_of(const ea_batch *batch, size_t index) {
    size_t start = start_of(batch->ends, index);
    return (ea_bytes){batch->data + start, batch->ends[index] - start};
}

void ea_advance(ea_event *event, size_t index) {
    const ea_batch *batch = event->batch;
    for (; event->change_count; event->change_count--) {
        const ea_change *passed = &batch->changes[event->first_change++];
        event->text_start += passed->name_size + passed->value_size;
    }
    for (size_t at = event->first_change; at < batch->change_count && batch->changes[at].event == index; at++) {
        event->change_count++;
    }
    event->body = body_of(batch, index);
}

// The value of the event's last change to this thing, or else `value`. A removed header has no data.
static ea_bytes latest(const ea_event *event, uint8_t kind, ea_bytes name, ea_bytes value) {
    for (size_t index = 0, used = event->text_start; index < event->change_count; index++) {
        const ea_change *change = &event->batch->changes[event->first_change + index];
        const char *text = event->batch->text + used;
        bool removes = change->kind == EA_NO_HEADER;
        if ((removes ? EA_HEADER : change->kind) == kind && same(name, (ea_bytes){text, change->name_size})) {
            value = (ea_bytes){removes ? NULL : text + change->name_size, change->value_size};
        }
        used += change->name_size + change->value_size;
    }
    return value;
}

ea_bytes ea_body(const ea_event *event) { return event->body; }

ea_bytes ea_category(const ea_event *event) { return latest(event, EA_CATEGORY, ea_text(""), event->batch->category); }

int64_t ea_timestamp(const ea_event *event) {
    ea_bytes own = latest(event, EA_TIMESTAMP, ea_text(""), ea_text(""));
    int64_t timestamp = event->batch->timestamp;
    // WebAssembly is little-endian, as the WIT wants; a native test only reads what it wrote.
    if (own.data && own.size == sizeof timestamp) memcpy(&timestamp, own.data, sizeof timestamp);
    return timestamp;
}

ea_bytes ea_header(const ea_event *event, const char *name) {
    ea_bytes wanted = ea_text(name), shared = {NULL, 0};
    for (size_t index = 0; index < event->batch->header_count; index++) {
        if (same(event->batch->headers[index].name, wanted)) shared = event->batch->headers[index].value;
    }
    return latest(event, EA_HEADER, wanted, shared);
}

bool ea_next_header(const ea_event *event, size_t *cursor, ea_bytes *name, ea_bytes *value) {
    const ea_batch *batch = event->batch;
    while (*cursor < batch->header_count) {
        *name = batch->headers[*cursor].name;
        *value = batch->headers[(*cursor)++].value;
        if (latest(event, EA_HEADER, *name, *value).data == value->data) return true;
    }
    for (size_t index = 0, used = event->text_start; index < event->change_count; index++) {
        const ea_change *change = &batch->changes[event->first_change + index];
        *name = (ea_bytes){batch->text + used, change->name_size};
        *value = (ea_bytes){name->data + name->size, change->value_size};
        used += change->name_size + change->value_size;
        if (batch->header_count + index < *cursor) continue;
        ++*cursor;
        if (change->kind == EA_HEADER && latest(event, EA_HEADER, *name, *value).data == value->data) return true;
    }
    return false;
}

// Copies the events that were kept so far.
static void touch(ea_output *out) {
    if (!out->untouched) return;
    out->untouched = false;
    uint32_t count = out->current + out->kept;
    APPEND(out->data, out->input->data, start_of(out->input->ends, count));
    APPEND(out->ends, out->input->ends, count);
    for (uint32_t index = 0; index < count; index++) APPEND(out->origins, &index, 1);
}

void ea_emit(ea_output *out, ea_bytes body) {
    touch(out);
    APPEND(out->data, body.data, body.size);
    uint32_t end = (uint32_t)out->data.count;
    APPEND(out->data, "\n", 1);
    APPEND(out->ends, &end, 1);
    APPEND(out->origins, &out->current, 1);
}

void ea_keep(ea_output *out) {
    if (out->untouched && !out->kept) {
        out->kept = true;
    } else {
        ea_emit(out, body_of(out->input, out->current));
    }
}

static bool last_is_current(const ea_output *out) {
    return out->origins.count && out->origins.items[out->origins.count - 1] == out->current;
}

static void change(ea_output *out, uint8_t kind, const char *name, ea_bytes value) {
    touch(out);
    if (!last_is_current(out)) {
        out->misused = true;
        return;
    }
    ea_change entry = {(uint32_t)out->origins.count - 1, kind, (uint32_t)strlen(name), (uint32_t)value.size};
    APPEND(out->changes, &entry, 1);
    APPEND(out->text, name, entry.name_size);
    APPEND(out->text, value.data, value.size);
}

void ea_set_category(ea_output *out, ea_bytes category) { change(out, EA_CATEGORY, "", category); }

void ea_set_timestamp(ea_output *out, int64_t timestamp) {
    change(out, EA_TIMESTAMP, "", (ea_bytes){(const char *)&timestamp, sizeof timestamp});
}

void ea_set_header(ea_output *out, const char *name, ea_bytes value) { change(out, EA_HEADER, name, value); }

void ea_remove_header(ea_output *out, const char *name) { change(out, EA_NO_HEADER, name, ea_text("")); }

// Takes back whatever the failed event put out.
static void fail(ea_output *out, const char *reason) {
    while (last_is_current(out)) out->origins.count--;
    out->ends.count = out->origins.count;
    out->data.count = start_of(out->ends.items, out->ends.count);
    while (out->changes.count && out->changes.items[out->changes.count - 1].event >= out->origins.count) {
        const ea_change *undone = &out->changes.items[--out->changes.count];
        out->text.count -= undone->name_size + undone->value_size;
    }
    ea_failure failure = {out->current, ea_valid_copy(reason), strlen(reason)};
    APPEND(out->failures, &failure, 1);
}

bool ea_process(ea_interceptor *function, const ea_batch *batch, ea_output *out) {
    while (out->failures.count) free(out->failures.items[--out->failures.count].reason);
    out->data.count = out->text.count = out->ends.count = out->origins.count = out->changes.count = 0;
    out->input = batch;
    out->untouched = true;
    ea_event event = {.batch = batch};
    for (out->current = 0; out->current < batch->count; out->current++) {
        out->kept = out->misused = false;
        ea_advance(&event, out->current);
        const char *reason = function(&event, out);
        if (!reason && out->misused) reason = "call ea_keep or ea_emit before changing the event";
        if (reason || !out->kept) touch(out);
        if (reason) fail(out, reason);
    }
    return !out->untouched;
}
