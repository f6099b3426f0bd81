// | n [8] | JSON [n] | data |     The JSON is {name: {dtype, shape, data_offsets: [begin, end]}}.
#include "formats/checkpoint.h"

#include <stdlib.h>

static bool read_tensor(Checkpoint *checkpoint, const Json *key, Reader data, uint64_t *needed,
                        ph_error *err) {
    const Json *dtype = json_get(key + 1, "dtype"), *shape = json_get(key + 1, "shape");
    const Json *offsets = json_get(key + 1, "data_offsets");
    Span name = json_string(&checkpoint->arena, key, err);
    if (!name.data) return false;

    Type type = json_is(dtype, "F32") ? F32 : json_is(dtype, "F16") ? F16 : BF16;
    if (type == BF16 && !json_is(dtype, "BF16"))
        return fail(err, PH_UNSUPPORTED, "tensor %.*s has type %.*s; F32, F16 and BF16 are supported",
                    SHOW(name), SHOW(json_source(dtype)));
    int64_t rows = 1, cols, begin, end;
    size_t rank = json_count(shape);
    if (!(rank == 1 || (rank == 2 && json_integer(&rows, shape + 1, 1, MAX_VOCAB))) ||
        !json_integer(&cols, shape + rank, 1, MAX_VOCAB))
        return fail(err, PH_UNSUPPORTED,
                    "tensor %.*s has shape %.*s, which no vector or matrix of a model has", SHOW(name),
                    SHOW(json_source(shape)));

    Matrix matrix = {.type = type, .rows = (int)rows, .cols = (int)cols};
    if (json_count(offsets) != 2 || !json_integer(&begin, offsets + 1, 0, INT64_MAX) ||
        !json_integer(&end, offsets + 2, 0, INT64_MAX) || end - begin != (int64_t)matrix_bytes(&matrix))
        return fail(err, PH_FORMAT, "tensor %.*s needs %zu bytes, but lies at %.*s", SHOW(name),
                    matrix_bytes(&matrix), SHOW(json_source(offsets)));
    data.at += (uint64_t)begin;
    matrix.data = (const uint8_t *)read_bytes(&data, 1, matrix_bytes(&matrix)).data;
    if (data.at > *needed) *needed = data.at;
    return add_tensor(checkpoint, name, HUGGING_FACE, matrix, err);
}

bool read_safetensors(Checkpoint *checkpoint, Span file, ph_error *err) {
    Reader data = {file, 0};
    uint64_t size = read_uint(&data, 8);
    if (size >> 32) return fail(err, PH_FORMAT, "is not a safetensors file");
    Span text = read_bytes(&data, size, 1);
    Json *header = reader_ok(&data, err) ? json_parse(text, err) : NULL;
    bool ok =
        header && (json_type(header) == JSON_OBJECT || fail(err, PH_FORMAT, "its header is no JSON object"));
    Reader furthest = data;
    JSON_EACH (key, header)
        ok = ok && (json_is(key, "__metadata__") || read_tensor(checkpoint, key, data, &furthest.at, err));
    free(header);
    return ok && reader_ok(&furthest, err);
}
