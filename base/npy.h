// NumPy's .npy files: a header that is a Python dict, then the numbers.
#ifndef PHASOR_NPY_H
#define PHASOR_NPY_H

#include "base/file.h"

enum { NPY_MAX_RANK = 8 };

typedef struct {
    int rank, item_size; // 2, 4 or 8: a float of that many bytes
    size_t shape[NPY_MAX_RANK];
    size_t strides[NPY_MAX_RANK]; // in items, so that Fortran order needs no copy
    bool is_big_endian;
    const char *data;
} Npy;

// Points into `file`.
bool npy_parse(Npy *array, Span file, ph_error *err);
double npy_item(const Npy *array, size_t index);

// Writes the header of a C-order array. `type` is NumPy's, such as "<f4".
void npy_write_header(FILE *out, const char *type, const size_t *shape, int rank);

#endif
