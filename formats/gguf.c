#include "formats/gguf.h"

#include <math.h>

static const uint8_t ITEM_BYTES[GGUF_TYPES] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};

Span gguf_read_string(Reader *reader) { return read_bytes(reader, read_uint(reader, 8), 1); }

static bool read_value(GgufValue *value, Reader *reader, ph_error *err) {
    value->key = gguf_read_string(reader);
    uint64_t type = read_uint(reader, 4);
    value->is_array = type == GGUF_ARRAY;
    if (value->is_array) type = read_uint(reader, 4);
    value->count = value->is_array ? read_uint(reader, 8) : 1;
    if (type >= GGUF_TYPES || type == GGUF_ARRAY)
        return fail(err, PH_FORMAT, "key %.*s has type %u, which is no number, string or flat list",
                    SHOW(value->key), (unsigned)type);
    value->type = (GgufType)type;
    value->items = *reader;

    read_bytes(reader, value->count, ITEM_BYTES[type]);
    for (uint64_t i = 0; type == GGUF_STRING && i < value->count && reader->at <= reader->file.size; i++)
        gguf_read_string(reader);
    return reader_ok(reader, err);
}

bool gguf_open(Gguf *gguf, Span file, Arena *arena, ph_error *err) {
    Reader reader = {file, 4};
    uint64_t version = read_uint(&reader, 4);
    uint64_t n_tensors = read_uint(&reader, 8), n_values = read_uint(&reader, 8);
    if (!reader_ok(&reader, err)) return false;
    if (version != 2 && version != 3)
        return fail(err, PH_UNSUPPORTED, "is GGUF version %u; little-endian versions 2 and 3 are supported",
                    (unsigned)version);
    if (n_tensors > GGUF_MAX_ENTRIES || n_values > GGUF_MAX_ENTRIES)
        return fail(err, PH_FORMAT, "claims %llu tensors and %llu keys; the limit is %d of each",
                    (unsigned long long)n_tensors, (unsigned long long)n_values, GGUF_MAX_ENTRIES);

    *gguf = (Gguf){.n_values = n_values, .n_tensors = n_tensors};
    if (!ALLOCATE(gguf->values, arena, n_values, err)) return false;
    for (size_t i = 0; i < n_values; i++)
        if (!read_value(&gguf->values[i], &reader, err)) return false;
    gguf->tensors = reader;
    return true;
}

const GgufValue *gguf_find(const Gguf *gguf, const char *key) {
    for (size_t i = 0; i < gguf->n_values; i++)
        if (span_is(gguf->values[i].key, key)) return &gguf->values[i];
    return NULL;
}

double gguf_number(const GgufValue *value, uint64_t index) {
    if (!value || value->type == GGUF_STRING || index >= value->count) return NAN;
    Reader reader = value->items;
    reader.at += index * ITEM_BYTES[value->type];
    if (value->type == GGUF_F32) return read_float(&reader);
    union {
        uint64_t bits;
        double real;
    } item = {read_uint(&reader, ITEM_BYTES[value->type])};
    switch (value->type) {
    case GGUF_I8: return (int8_t)item.bits;
    case GGUF_I16: return (int16_t)item.bits;
    case GGUF_I32: return (int32_t)item.bits;
    case GGUF_I64: return (double)(int64_t)item.bits;
    case GGUF_F64: return item.real;
    default: return (double)item.bits;
    }
}

Span gguf_string(const GgufValue *value) {
    if (!value || value->type != GGUF_STRING || value->is_array) return (Span){0};
    Reader reader = value->items;
    return gguf_read_string(&reader);
}
