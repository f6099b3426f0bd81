// RoPE in three steps: settings give frequencies, frequencies give the table freqs_cis, and a row
// of the table rotates a head. Variants differ in the first step alone.
#include "rope.h"

#include <math.h>
#include <stddef.h>

static const double TAU = 6.283185307179586; // one turn

// ---- The rotation

static inline ph_complex multiply(ph_complex a, ph_complex b) {
    return (ph_complex){a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

// Pair i is the complex number re[i * stride] + im[i * stride] i.
static inline void rotate_pairs(float *restrict re, float *restrict im, size_t stride,
                                const ph_complex *restrict freqs_cis, size_t pairs) {
    for (size_t i = 0; i < pairs; i++) {
        ph_complex z = multiply((ph_complex){re[i * stride], im[i * stride]}, freqs_cis[i]);
        re[i * stride] = z.re;
        im[i * stride] = z.im;
    }
}

void ph_rope_rotate(float *head, const ph_complex *freqs_cis, int dims, ph_pairing pairing) {
    size_t pairs = (size_t)dims / 2;
    if (pairing == PH_ADJACENT)
        rotate_pairs(head, head + 1, 2, freqs_cis, pairs);
    else
        rotate_pairs(head, head + pairs, 1, freqs_cis, pairs);
}

// ---- The table: freqs_cis[position][pair] = amplitude * e^(i * position * frequency)

void ph_rope_table(ph_complex *freqs_cis, const ph_rope *rope, int64_t length, int64_t first, int count) {
    double frequencies[PH_MAX_PAIRS], amplitude = ph_rope_amplitude(rope);
    ph_rope_frequencies(frequencies, rope, length);
    for (int64_t position = first; position < first + count; position++)
        for (int i = 0; i < rope->dims / 2; i++) {
            // In float, this angle would be 0.03 radians off by position 1,000,000.
            double angle = (double)position * frequencies[i];
            *freqs_cis++ = (ph_complex){(float)(amplitude * cos(angle)), (float)(amplitude * sin(angle))};
        }
}

// ---- The frequencies

// 0 up to `from`, 1 from `to` on, and a straight line between.
static double ramp(double x, double from, double to) { return fmin(fmax((x - from) / (to - from), 0), 1); }

// The (fractional) pair that makes `turns` turns over the original length.
static double pair_with_turns(const ph_rope *rope, double turns) {
    return rope->dims * log(rope->original_length / (TAU * turns)) / (2 * log(rope->theta));
}

static double yarn_ramp(const ph_rope *rope, int pair) {
    double from = pair_with_turns(rope, rope->beta_fast), to = pair_with_turns(rope, rope->beta_slow);
    from = fmax(rope->truncate ? floor(from) : from, 0);
    to = fmin(rope->truncate ? ceil(to) : to, rope->dims - 1);
    return ramp(pair, from, from == to ? to + 0.001 : to);
}

// How much of a pair's frequency is divided by the factor: 0 keeps it, 1 divides it all.
static double slowed_share(const ph_rope *rope, int pair, double frequency) {
    double turns = rope->original_length * frequency / TAU;
    switch (rope->scaling) {
    case PH_ROPE_LINEAR: return 1;
    case PH_ROPE_YARN: return yarn_ramp(rope, pair);
    case PH_ROPE_LLAMA3: return 1 - ramp(turns, rope->low_turns, rope->high_turns);
    default: return 0;
    }
}

bool ph_rope_is_stretched(const ph_rope *rope, int64_t length) {
    bool follows_length = rope->scaling == PH_ROPE_DYNAMIC || rope->scaling == PH_ROPE_LONGROPE;
    return follows_length && length > rope->original_length;
}

void ph_rope_frequencies(double *frequencies, const ph_rope *rope, int64_t length) {
    double theta = rope->theta, dims = rope->dims;
    const double *divisors = rope->divisors;
    if (ph_rope_is_stretched(rope, length)) {
        double stretch = rope->factor * ((double)length / rope->original_length - 1) + 1;
        if (rope->scaling == PH_ROPE_DYNAMIC) theta *= pow(stretch, dims / (dims - 2));
        if (rope->scaling == PH_ROPE_LONGROPE) divisors = rope->long_divisors;
    }
    for (int i = 0; i < rope->dims / 2; i++) {
        double frequency = pow(theta, -2 * i / dims), slowed = slowed_share(rope, i, frequency);
        frequencies[i] = frequency * (1 - slowed + slowed / rope->factor) / (divisors ? divisors[i] : 1);
    }
}

double ph_rope_amplitude(const ph_rope *rope) {
    if (rope->amplitude != 0) return rope->amplitude;
    if (rope->factor <= 1) return 1;
    switch (rope->scaling) {
    case PH_ROPE_YARN: return 1 + 0.1 * log(rope->factor);
    case PH_ROPE_LONGROPE: return sqrt(1 + log(rope->factor) / log(rope->original_length));
    default: return 1;
    }
}

// ---- The settings

ph_rope ph_rope_plain(int dims, ph_pairing pairing, double theta) {
    ph_rope rope = {.dims = dims, .pairing = pairing, .theta = theta, .factor = 1};
    rope.beta_fast = 32, rope.beta_slow = 1, rope.truncate = true;
    rope.low_turns = 1, rope.high_turns = 4;
    return rope;
}

const char *ph_rope_scaling_name(ph_rope_scaling scaling) {
    static const char *const NAMES[] = {"default", "linear", "dynamic", "yarn", "llama3", "longrope"};
    return NAMES[scaling];
}

static bool is_positive(double x) { return x > 0 && isfinite(x); }

// An infinite divisor is allowed: it stops its pair from rotating.
static bool has_zero(const double *divisors, int pairs) {
    for (int i = 0; divisors && i < pairs; i++)
        if (!(fabs(divisors[i]) > 0)) return true;
    return false;
}

const char *ph_rope_problem(const ph_rope *rope) {
    if (rope->dims % 2) return "the rotated width is odd, but dimensions rotate in pairs";
    if (rope->dims < 2 || rope->dims > PH_MAX_HEAD_DIM) return "the rotated width must be from 2 to 512";
    if (!is_positive(rope->theta)) return "theta must be above 0";
    if (!is_positive(rope->factor)) return "the scaling factor must be above 0";
    if (rope->amplitude != 0 && !is_positive(rope->amplitude)) return "the amplitude must be above 0";
    if (rope->scaling > PH_ROPE_LINEAR && rope->original_length < 2)
        return "the original length must be at least 2";
    if (rope->scaling == PH_ROPE_YARN && !(is_positive(rope->beta_fast) && is_positive(rope->beta_slow)))
        return "beta_fast and beta_slow must be above 0";
    if (rope->scaling == PH_ROPE_LLAMA3 && !(rope->low_turns < rope->high_turns))
        return "low_freq_factor must be below high_freq_factor";
    if (rope->scaling == PH_ROPE_LONGROPE && !rope->long_divisors)
        return "longrope needs its lists of factors";
    if (has_zero(rope->divisors, rope->dims / 2) || has_zero(rope->long_divisors, rope->dims / 2))
        return "a frequency is divided by 0";
    return NULL;
}
