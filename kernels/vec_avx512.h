// AVX-512 with VNNI, and BF16 where the processor has it. vec.h says what each name means.
#include <immintrin.h>

#define TABLE KERNELS_AVX512
#define TABLE_NAME "avx512"
#define HAS_BF16
#define HAS_MASKS
enum { GROUPS = 2, TOKENS = 4, QUERIES = 12, FUSED = 1, UNSIGNED_BYTES = 1 };

INLINE vf vfma(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vf larger(vf a, vf b) { return _mm512_max_ps(a, b); }
INLINE vf smaller(vf a, vf b) { return _mm512_min_ps(a, b); }
INLINE vi larger_int(vi a, vi b) { return (vi)_mm512_max_epi32((__m512i)a, (__m512i)b); }

INLINE __mmask16 first_lanes(int count) { return (__mmask16)(count > 0 ? (1u << count) - 1 : 0); }
INLINE vf load_part(const float *p, int count, float fill) {
    return _mm512_mask_loadu_ps(splat(fill), first_lanes(count), p);
}
INLINE void store_part(float *p, vf x, int count) { _mm512_mask_storeu_ps(p, first_lanes(count), x); }

INLINE vi8 to_bytes(vi x) { return (vi8)_mm512_cvtepi32_epi8((__m512i)x); }
INLINE void store_through(void *p, vf x) { _mm512_stream_ps(p, x); }

INLINE vf load_halves(const void *p) { return _mm512_cvtph_ps(_mm256_loadu_si256(p)); }
INLINE void store_halves(void *p, vf x) { _mm256_storeu_si256(p, _mm512_cvtps_ph(x, 0)); }

INLINE void split_halves(vf *low, vf *high, vu words) {
    vu pair = (vu)lane_numbers(),
       order = 0x40004 * (pair % 8) + 0x20000 + 0x10001 * (pair / 8); // 0, 2 .. 30, 1, 3 .. 31
    __m512i sorted = _mm512_permutexvar_epi16((__m512i)order, (__m512i)words);
    *low = _mm512_cvtph_ps(_mm512_castsi512_si256(sorted));
    *high = _mm512_cvtph_ps(_mm512_extracti64x4_epi64(sorted, 1));
}

INLINE void load_rows(vu w[4], const uint8_t *p, size_t stride) {
    __m512i rows[4]; // rows[i] holds rows i, i + 4, i + 8 and i + 12
    UNROLL
    for (size_t i = 0; i < 4; i++, p += stride) {
        __m256i low = _mm256_loadu2_m128i((const void *)(p + 4 * stride), (const void *)p);
        __m256i high = _mm256_loadu2_m128i((const void *)(p + 12 * stride), (const void *)(p + 8 * stride));
        rows[i] = _mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
    }
    __m512i a = _mm512_unpacklo_epi32(rows[0], rows[1]), b = _mm512_unpacklo_epi32(rows[2], rows[3]);
    __m512i c = _mm512_unpackhi_epi32(rows[0], rows[1]), d = _mm512_unpackhi_epi32(rows[2], rows[3]);
    w[0] = (vu)_mm512_unpacklo_epi64(a, b), w[1] = (vu)_mm512_unpackhi_epi64(a, b);
    w[2] = (vu)_mm512_unpacklo_epi64(c, d), w[3] = (vu)_mm512_unpackhi_epi64(c, d);
}

INLINE vu look_up(const int8_t table[16], vu q) {
    return (vu)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)), (__m512i)q);
}

INLINE vu add_fifth_bits(vu q, vu high, int j) {
    vu lane_start = (vu)_mm512_set4_epi32(0x0C0C0C0C, 0x08080808, 0x04040404, 0);
    __m512i byte =
        _mm512_shuffle_epi8((__m512i)high, (__m512i)(lane_start + 0x01010101u * (unsigned)(j / 2)));
    __mmask64 is_set = _mm512_test_epi8_mask(byte, _mm512_set1_epi32((int)(0x08040201u << j % 2 * 4)));
    return (vu)_mm512_mask_add_epi8((__m512i)q, is_set, (__m512i)q, _mm512_set1_epi8(16));
}

// The intrinsics for these want other vector types. gcc keeps a second copy of each weight for the
// cast, runs out of registers, and halves the speed.
INLINE Dot dot_bytes(Dot dot, vu w, vu x, int bits, int j) {
    (void)bits, (void)j;
    __asm__("vpdpbusd %2, %1, %0" : "+v"(dot.sum) : "v"(w), "v"(x));
    return dot;
}

INLINE Dot dot_shorts(Dot dot, vu w, vu x) {
    __asm__("" : "+v"(w)); // or gcc loads w again for each x
    __asm__("vpdpwssd %2, %1, %0" : "+v"(dot.sum) : "v"(w), "v"(x));
    return dot;
}

INLINE vi shorts_total(Dot dot) { return dot.sum; }

INLINE vf dot_bf16(vf sum, vu w, vu x) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
    return sum;
}
