// Reads keys from the configuration. The agent wrote the JSON, so it is taken to be well formed.

#include <stdlib.h>
#include <string.h>

#include "batch.h"

static const char *skip(const char *at, const char *characters) { return at + strspn(at, characters); }

static const char *after_string(const char *at) {
    for (at++; *at && *at != '"'; at++) at += *at == '\\' && at[1];
    return *at ? at + 1 : at;
}

static const char *after_value(const char *at) {
    for (int depth = 0; *at && (depth || !strchr(",}", *at));) {
        depth += (*at == '{' || *at == '[') - (*at == '}' || *at == ']');
        at = *at == '"' ? after_string(at) : at + 1;
    }
    return at;
}

// The agent writes \u for control characters only.
static char *unquote(const char *at) {
    static const char escapes[] = "b\bf\fn\nr\rt\t";
    const char *end = after_string(at++) - 1;
    char *text = ea_resize(NULL, (size_t)(end - at + 2)), *to = text;
    while (at < end) {
        if (*at != '\\') {
            *to++ = *at++;
        } else if (at[1] == 'u' && end - at >= 6) {
            *to++ = (char)strtol((char[]){at[4], at[5], 0}, NULL, 16);
            at += 6;
        } else {
            const char *escape = strchr(escapes, at[1]);
            *to++ = *(escape ? escape + 1 : at + 1);
            at += 2;
        }
    }
    *to = 0;
    return text;
}

const char *ea_config_find(const char *config, const char *key) {
    if (!config || *config != '{') return NULL;
    for (const char *at = config + 1; *(at = skip(at, ", \t\r\n")) == '"'; at = after_value(at)) {
        char *name = unquote(at);
        bool found = !strcmp(name, key);
        free(name);
        at = skip(after_string(at), ": \t\r\n");
        if (found) return at;
    }
    return NULL;
}

bool ea_config_string(const char *config, const char *key, const char **value) {
    const char *at = ea_config_find(config, key);
    if (at && *at == '"') *value = unquote(at);
    return !at || *at == '"';
}

bool ea_config_number(const char *config, const char *key, double *value) {
    const char *at = ea_config_find(config, key);
    bool fits = at && (*at == '-' || (*at >= '0' && *at <= '9'));
    if (fits) *value = strtod(at, NULL);
    return !at || fits;
}

bool ea_config_bool(const char *config, const char *key, bool *value) {
    const char *at = ea_config_find(config, key);
    bool fits = at && (*at == 't' || *at == 'f');
    if (fits) *value = *at == 't';
    return !at || fits;
}
