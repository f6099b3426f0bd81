// Rotary position embedding (RoPE). This file and rope.c need only libm: take them if you like.
//
// A head's q or k is read as complex numbers z, one for each pair of dimensions. At a given
// position each one is turned:  z * e^(i * position * frequency).  Turning q by m and k by n leaves
// a dot product that depends on n - m alone, which is how attention learns about distance.
#ifndef PHASOR_ROPE_H
#define PHASOR_ROPE_H

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

enum { PH_MAX_HEAD_DIM = 512, PH_MAX_PAIRS = PH_MAX_HEAD_DIM / 2 };

// Which two dimensions form pair i: (2i, 2i + 1), or (i, i + dims / 2).
typedef enum { PH_ADJACENT, PH_HALVES } ph_pairing;

// How the frequencies theta^(-2i / dims) are changed to reach past the trained length.
typedef enum {
    PH_ROPE_DEFAULT,
    PH_ROPE_LINEAR,   // all are divided by `factor`
    PH_ROPE_DYNAMIC,  // theta grows with the length, once that is past `original_length`
    PH_ROPE_YARN,     // slow pairs are divided, fast ones kept, and a ramp over pairs joins them
    PH_ROPE_LLAMA3,   // likewise, with a ramp over turns per `original_length`
    PH_ROPE_LONGROPE, // `long_divisors` replace `divisors` past `original_length`
    PH_ROPE_SCALINGS
} ph_rope_scaling;

typedef struct {
    int dims; // how many of a head's leading dimensions rotate; even
    ph_pairing pairing;
    double theta;
    ph_rope_scaling scaling;
    double factor;
    int original_length;
    double amplitude;             // the length of each table entry; 0 asks for the variant's formula
    double beta_fast, beta_slow;  // YaRN: turns per original length at the two ends of the ramp
    bool truncate;                // YaRN: round the ends of the ramp outwards to whole pairs
    double low_turns, high_turns; // Llama 3: its low_freq_factor and high_freq_factor
    const double *divisors;       // [dims / 2] or NULL: divides each frequency, in any variant
    const double *long_divisors;  // [dims / 2]: LongRoPE only
} ph_rope;

typedef struct {
    float re, im;
} ph_complex;

// Unscaled RoPE, with every variant's parameters at their usual values.
ph_rope ph_rope_plain(int dims, ph_pairing pairing, double theta);

// NULL if the settings make sense, else a sentence that says what is wrong.
const char *ph_rope_problem(const ph_rope *rope);

// "default", "linear", "dynamic", "yarn", "llama3" or "longrope".
const char *ph_rope_scaling_name(ph_rope_scaling scaling);

// True where a sequence of `length` tokens has other frequencies than a short one.
bool ph_rope_is_stretched(const ph_rope *rope, int64_t length);

// Writes frequencies [dims / 2], in radians per position, for a sequence of `length` tokens.
void ph_rope_frequencies(double *frequencies, const ph_rope *rope, int64_t length);

// The factor on q and on k; scores grow by its square.
double ph_rope_amplitude(const ph_rope *rope);

// Writes freqs_cis [count][dims / 2] for positions first, first + 1, ... of such a sequence.
void ph_rope_table(ph_complex *freqs_cis, const ph_rope *rope, int64_t length, int64_t first, int count);

// Rotates one head in place by one row [dims / 2] of the table.
void ph_rope_rotate(float *head, const ph_complex *freqs_cis, int dims, ph_pairing pairing);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
