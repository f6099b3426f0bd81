// A matrix of weights as it lies in a file: row after row, each row a run of blocks.
#ifndef PHASOR_MATRIX_H
#define PHASOR_MATRIX_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef enum {
    F32,
    F16,
    BF16,
    Q8_0,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    IQ4_NL,
    Q4_K,
    Q5_K,
    Q6_K,
    Q8_GROUPS, // llama2.c: int8 rows, and apart from them an f32 scale for each group
    Q8_RAGGED, // the same, where 32 columns in a row do not always share a scale
    TYPES
} Type;

typedef struct {
    const char *name;
    int gguf_id;
    int columns, bytes; // of one block
    int bits, zero;     // once unpacked, q has this many bits and stands for q - zero
    bool has_minimum;   // weight = scale * q + minimum
} Layout;

static const Layout LAYOUTS[TYPES] = {
    [F32] = {"f32", 0, 1, 4, 0, 0, false},
    [F16] = {"f16", 1, 1, 2, 0, 0, false},
    [BF16] = {"bf16", 30, 1, 2, 0, 0, false},
    [Q8_0] = {"q8_0", 8, 32, 34, 8, 128, false},
    [Q4_0] = {"q4_0", 2, 32, 18, 4, 8, false},
    [Q4_1] = {"q4_1", 3, 32, 20, 4, 0, true},
    [Q5_0] = {"q5_0", 6, 32, 22, 5, 16, false},
    [Q5_1] = {"q5_1", 7, 32, 24, 5, 0, true},
    [IQ4_NL] = {"iq4_nl", 20, 32, 18, 8, 128, false},
    [Q4_K] = {"q4_k", 12, 256, 144, 4, 0, true},
    [Q5_K] = {"q5_k", 13, 256, 176, 5, 0, true},
    [Q6_K] = {"q6_k", 14, 256, 210, 6, 32, false},
    [Q8_GROUPS] = {"int8", -1, 32, 32, 8, 128, false},
    [Q8_RAGGED] = {"int8", -1, 1, 1, 0, 0, false},
};

static inline bool is_float(Type type) { return type <= BF16; }
static inline bool has_blocks(Type type) { return LAYOUTS[type].columns > 1; }

typedef struct {
    Type type;
    int rows, cols;
    const uint8_t *data;   // with any alignment
    const uint8_t *scales; // llama2.c's int8: weight k, counted through all rows, has scale k >> group_bits
    int group_bits;
} Matrix;

static inline size_t row_bytes(const Matrix *matrix) {
    const Layout *layout = &LAYOUTS[matrix->type];
    return (size_t)(matrix->cols >> __builtin_ctz((unsigned)layout->columns)) * (size_t)layout->bytes;
}

static inline size_t matrix_bytes(const Matrix *matrix) { return (size_t)matrix->rows * row_bytes(matrix); }

#endif
