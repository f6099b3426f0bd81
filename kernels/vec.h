// Vectors of LANES 32-bit numbers. The compiler supplies + - * / & | ^ << >> and comparisons; each
// vec_*.h supplies these constants and functions:
//
//   LANES
//   GROUPS         vectors of rows in a product      } as many as the registers hold
//   TOKENS         tokens in flight in a product     }
//   QUERIES        queries in flight in attention    }
//   FUSED          fma rounds once
//   UNSIGNED_BYTES 8-bit weights are wanted as q + 128, not as signed bytes
//
//   vfma(a, b, c)             a * b + c
//   larger(a, b), smaller     of two vf; NaN if b is
//   larger_int(a, b)          of two vi
//   store_through(p, x)       an aligned store that may bypass the caches; it is seen after a barrier
//   load_halves, store_halves LANES f16 numbers in memory
//   split_halves              the two f16 numbers in each lane, as floats
//   load_rows(w, p, stride)   transposes: lane r of w[j] is word j of the 16 bytes at p + r * stride
//   look_up(table, q)         each byte of q, which is under 16, picks from table [16]
//   add_fifth_bits(q, h, j)   adds 16 to byte i of each lane where that lane of h has bit 4j + i
//   dot_bytes(dot, w, x, bits, j)  adds to each lane the products of its four bytes with x's. This is
//                             step j of 8, on weights of `bits` bits; dot.sum is whole after the last
//   dot_shorts(dot, w, x)     likewise for two int16; shorts_total(dot) gives the lanes' sums
//   dot_bf16(sum, w, x)       likewise for two bf16 numbers; only where HAS_BF16 is defined
//   to_bytes, load_part, store_part  only where HAS_MASKS is defined; plain ones stand below
#ifndef PHASOR_VEC_H
#define PHASOR_VEC_H

#include "kernels/kernels.h"

#include <math.h>
#include <string.h>

#if __FINITE_MATH_ONLY__
#error "Phasor needs infinities and NaN: build it without -ffast-math or -Ofast"
#endif

// With constant arguments, these two turn one function into a specialised copy for each caller.
#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 32")
#endif

#if defined(ISA_avx512)
#define LANES 16
#elif defined(ISA_avx2)
#define LANES 8
#else
#define LANES 4
#endif

typedef float vf __attribute__((vector_size(4 * LANES)));
typedef int32_t vi __attribute__((vector_size(4 * LANES)));
typedef uint32_t vu __attribute__((vector_size(4 * LANES)));
typedef uint16_t vu16 __attribute__((vector_size(2 * LANES)));
typedef int8_t vi8 __attribute__((vector_size(LANES)));

typedef struct {
    vi sum, narrow; // `narrow` is for sums that an instruction set keeps apart for a while
} Dot;

INLINE vf splat(float x) { return x - (vf){0}; }
INLINE vf to_floats(vi x) { return __builtin_convertvector(x, vf); }
INLINE vf choose(vi mask, vf yes, vf no) { return (vf)((mask & (vi)yes) | (~mask & (vi)no)); }

INLINE vf load(const void *p) {
    vf x;
    memcpy(&x, p, sizeof x);
    return x;
}

INLINE void store(void *p, vf x) { memcpy(p, &x, sizeof x); }

INLINE vi lane_numbers(void) {
    vi lane;
    UNROLL
    for (int i = 0; i < LANES; i++) lane[i] = i;
    return lane;
}

// Every lane gets the 32 bits at p.
INLINE vu splat_word(const void *p) {
    uint32_t word;
    memcpy(&word, p, sizeof word);
    return word + (vu){0};
}

#if defined(ISA_avx512)
#include "kernels/vec_avx512.h"
#elif defined(ISA_avx2)
#include "kernels/vec_avx2.h"
#elif defined(ISA_neon)
#include "kernels/vec_neon.h"
#else
#include "kernels/vec_portable.h"
#endif

#ifndef HAS_MASKS
// In two steps, because gcc does a single one lane by lane.
INLINE vi8 to_bytes(vi x) { return __builtin_convertvector(__builtin_convertvector(x, vu16), vi8); }

INLINE vf load_part(const float *p, int count, float fill) {
    vf x = splat(fill);
    for (int i = 0; i < count; i++) x[i] = p[i];
    return x;
}

INLINE void store_part(float *p, vf x, int count) {
    for (int i = 0; i < count; i++) p[i] = x[i];
}
#endif

// The first `count` lanes, or all if there are more; the rest are `fill`.
INLINE vf load_some(const float *p, int count, float fill) {
    return __builtin_expect(count >= LANES, 1) ? load(p) : load_part(p, count, fill);
}

INLINE void store_some(float *p, vf x, int count) {
    __builtin_expect(count >= LANES, 1) ? store(p, x) : store_part(p, x, count);
}

// Lane i gets lane i ^ distance. Doing so for each power of two brings all lanes together.
INLINE vf swap_lanes(vf x, int distance) {
    vf swapped;
    UNROLL
    for (int i = 0; i < LANES; i++) swapped[i] = x[i ^ distance];
    return swapped;
}

INLINE float sum_lanes(vf x) {
    UNROLL
    for (int distance = LANES / 2; distance; distance /= 2) x += swap_lanes(x, distance);
    return x[0];
}

INLINE float max_lanes(vf x) {
    UNROLL
    for (int distance = LANES / 2; distance; distance /= 2) x = larger(x, swap_lanes(x, distance));
    return x[0];
}

// Adding this to a float below 2^22 rounds it to a whole number, which lands in the low bits.
// Likewise, adding a whole number to its bits is a conversion to float that costs nothing.
static const float ROUNDER = 0x1.8p23f;
enum { ROUNDER_BITS = 0x4B400000 };

static const float LOG2_E = 1.44269504f;

// 2^x for x <= 128, within 2e-7 of it; exactly 0 from -127 down.
INLINE vf power_of_two(vf x) {
    x = larger(splat(-127), x);
    vf whole = x + (ROUNDER + 127), f = x - (whole - (ROUNDER + 127));
    vf p = vfma(f, splat(0.00132647271f), splat(0.00967151286f)); // the best fit of degree 5 for |f| <= 1/2
    p = vfma(f, vfma(f, vfma(f, p, splat(0.0555073375f)), splat(0.240222421f)), splat(0.693146978f));
    return vfma(f, p, splat(1)) * (vf)((vu)whole << 23);
}

#endif
