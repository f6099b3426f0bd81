#include "base/npy.h"

#include <math.h>
#include <stdlib.h>

// What follows "'key':" in the header, or "".
static const char *field(const char *header, const char *key) {
    const char *at = strstr(header, key);
    return at ? at + strlen(key) + strspn(at + strlen(key), "'\": (") : "";
}

bool npy_parse(Npy *array, Span file, ph_error *err) {
    if (span_starts(file, "PK"))
        return fail(err, PH_FORMAT, "is an .npz or torch.save archive; write one array with numpy.save");
    if (!span_starts(file, "\x93NUMPY"))
        return fail(err, PH_FORMAT, "is not an .npy file; write it with numpy.save");
    Reader reader = {file, 6};
    int length_bytes = (read_uint(&reader, 2) & 255) == 1 ? 2 : 4;
    Span text = read_bytes(&reader, read_uint(&reader, length_bytes), 1);
    char header[4096] = "";
    if (!reader_ok(&reader, err)) return false;
    if (text.size >= sizeof header)
        return fail(err, PH_FORMAT, "has a header of %zu bytes; the limit is 4095", text.size);
    memcpy(header, text.data, text.size);

    const char *type = field(header, "descr");
    if ((type[0] != '<' && type[0] != '>') || type[1] != 'f' ||
        (type[2] != '2' && type[2] != '4' && type[2] != '8'))
        return fail(
            err, PH_UNSUPPORTED,
            "holds %.3s numbers; save float64, float32 or float16 (for bfloat16, call .float() first)", type);
    *array = (Npy){.item_size = type[2] - '0', .is_big_endian = type[0] == '>'};
    for (char *at = (char *)field(header, "shape"); *at >= '0' && *at <= '9'; at += strspn(at, "L, ")) {
        if (array->rank == NPY_MAX_RANK)
            return fail(err, PH_UNSUPPORTED, "has more than %d axes", NPY_MAX_RANK);
        array->shape[array->rank++] = strtoull(at, &at, 10);
    }
    size_t count = 1;
    for (int i = 0; i < array->rank; i++) {
        int axis = field(header, "fortran_order")[0] == 'T' ? i : array->rank - 1 - i;
        array->strides[axis] = count;
        if (__builtin_mul_overflow(count, array->shape[axis], &count) || !count)
            return fail(err, PH_FORMAT, "has an empty or impossibly large shape");
    }
    array->data = read_bytes(&reader, count, (uint64_t)array->item_size).data;
    return reader_ok(&reader, err);
}

double npy_item(const Npy *array, size_t index) {
    union {
        uint8_t bytes[8];
        uint16_t half;
        float single;
        double whole;
    } item = {{0}};
    const char *p = array->data + index * (size_t)array->item_size;
    for (int i = 0; i < array->item_size; i++)
        item.bytes[array->is_big_endian ? array->item_size - 1 - i : i] = (uint8_t)p[i];
    if (array->item_size > 2) return array->item_size == 4 ? item.single : item.whole;

    int exponent = item.half >> 10 & 31, fraction = item.half & 1023;
    double size = exponent == 31 ? NAN
                  : exponent     ? ldexp(1024 + fraction, exponent - 25)
                                 : ldexp(fraction, -24);
    return item.half >> 15 ? -size : size;
}

void npy_write_header(FILE *out, const char *type, const size_t *shape, int rank) {
    enum { SIZE = 246 }; // with the 10 bytes before it, a multiple of 64
    char text[SIZE];
    size_t length = (size_t)snprintf(text, SIZE, "{'descr': '%s', 'fortran_order': False, 'shape': (", type);
    for (int i = 0; i < rank; i++) length += (size_t)snprintf(text + length, SIZE - length, "%zu,", shape[i]);
    fprintf(out, "\x93NUMPY%c%c%c%c%s%-*s\n", 1, 0, SIZE, 0, text, SIZE - 1 - (int)length, ")}");
}
