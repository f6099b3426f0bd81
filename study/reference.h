// The transformer again, as plainly as it can be written, in float64: no cache, table or kernels.
// `check` and the tests hold the engine to it.
#ifndef PHASOR_REFERENCE_H
#define PHASOR_REFERENCE_H

#include "model.h"

// Writes logits [count][vocab_size] for tokens at positions offset, offset + 1, ...
bool reference_logits(double *logits, const ph_model *model, const ph_rope *ropes, int64_t offset,
                      const int32_t *tokens, int count, ph_error *err);

// Which dimension is the real (part 0) or the imaginary (part 1) half of a pair.
static inline int pair_dim(ph_pairing pairing, int dims, int pair, int part) {
    return pairing == PH_ADJACENT ? 2 * pair + part : pair + part * dims / 2;
}

// Turns each pair of a head by its 2 x 2 matrix, for a sequence of `length` tokens.
void reference_rotate(double *head, const ph_rope *rope, int64_t length, double position);

// The largest difference between got and want [count], as a share of the largest value wanted.
double relative_error(const float *got, const double *want, size_t count);

// Repeatable numbers in [-1, 1).
static inline double next_random(uint64_t *state) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return (double)(*state >> 40) * 0x1p-23 - 1;
}

#endif
