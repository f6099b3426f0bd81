// JSON. A document is one array of values in reading order, each pointing into the text; a
// container is followed by its contents, and an object's member is a key and then its value.
// Every reader below accepts NULL, which stands for "absent", so look-ups chain.
#ifndef PHASOR_JSON_H
#define PHASOR_JSON_H

#include "base/memory.h"
#include "base/utf8.h"

#include <stdio.h>

enum { JSON_MAX_DEPTH = 64, JSON_MAX_BYTES = 256 << 20 };

typedef enum { JSON_NULL, JSON_BOOL, JSON_NUMBER, JSON_STRING, JSON_ARRAY, JSON_OBJECT } JsonType;

typedef struct {
    const char *text; // as written, quotes and brackets included
    uint32_t size;
    uint32_t extent; // this value and all inside it
} Json;

// Skips a byte order mark. The text must outlive the result, which the caller frees with free().
Json *json_parse(Span text, ph_error *err);

JsonType json_type(const Json *value);
static inline Span json_source(const Json *value) {
    return value ? (Span){value->text, value->size} : span_of("null");
}

// An array's items, or an object's keys (the value is at key + 1). Nothing for other types.
const Json *json_next(const Json *parent, const Json *child);
#define JSON_EACH(child, parent)                                                                             \
    for (const Json *(child) = json_next(parent, NULL); child; (child) = json_next(parent, child))
size_t json_count(const Json *parent);

// json_find sees a member whose value is null; json_get takes that as absent. The last key wins.
const Json *json_find(const Json *object, const char *key);
const Json *json_get(const Json *object, const char *key);

bool json_is(const Json *value, const char *string);
bool json_true(const Json *value);
double json_number(const Json *value); // NaN if it is no number
bool json_integer(int64_t *out, const Json *value, int64_t low, int64_t high);

// Writes a string's bytes, at most value->size of them, and returns how many; 0 for other types.
size_t json_unescape(char *out, const Json *value);

// The same, terminated, in the arena. `data` is NULL if memory ran out.
Span json_string(Arena *arena, const Json *value, ph_error *err);

// Quoted, with broken UTF-8 as U+FFFD. Safe on a terminal and inside an HTML script element.
void json_write_string(FILE *out, Span text);
void json_write_number(FILE *out, double number); // null unless finite

#endif
