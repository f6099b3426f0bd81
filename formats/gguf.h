// The GGUF container: typed key-value pairs, then a list of tensors, then their data.
#ifndef PHASOR_GGUF_H
#define PHASOR_GGUF_H

#include "base/file.h"
#include "base/memory.h"

enum { GGUF_MAX_ENTRIES = 1 << 16 }; // of keys, and of tensors

typedef enum {
    GGUF_U8,
    GGUF_I8,
    GGUF_U16,
    GGUF_I16,
    GGUF_U32,
    GGUF_I32,
    GGUF_F32,
    GGUF_BOOL,
    GGUF_STRING,
    GGUF_ARRAY,
    GGUF_U64,
    GGUF_I64,
    GGUF_F64,
    GGUF_TYPES
} GgufType;

// A single value is a list of one. Opening the file has checked that every item lies inside it.
typedef struct {
    Span key;
    GgufType type; // of the items
    bool is_array;
    uint64_t count;
    Reader items; // at the first one
} GgufValue;

typedef struct {
    GgufValue *values;
    size_t n_values, n_tensors;
    Reader tensors; // at the list of tensors
} Gguf;

static inline bool is_gguf(Span file) { return span_starts(file, "GGUF"); }

bool gguf_open(Gguf *gguf, Span file, Arena *arena, ph_error *err);

// NULL if there is no such key.
const GgufValue *gguf_find(const Gguf *gguf, const char *key);

// Item `index` of any numeric type. NaN if `value` is NULL, holds strings or is too short.
double gguf_number(const GgufValue *value, uint64_t index);

// A single string; {NULL, 0} if `value` is NULL or anything else.
Span gguf_string(const GgufValue *value);

// The next string of a list: start from a copy of `value->items`.
Span gguf_read_string(Reader *reader);

#endif
