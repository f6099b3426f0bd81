// AVX2 with FMA and F16C. vec.h says what each name means.
#include <immintrin.h>

#define TABLE KERNELS_AVX2
#define TABLE_NAME "avx2"
enum { GROUPS = 1, TOKENS = 4, QUERIES = 6, FUSED = 1, UNSIGNED_BYTES = 0 };

INLINE vf vfma(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vf larger(vf a, vf b) { return _mm256_max_ps(a, b); }
INLINE vf smaller(vf a, vf b) { return _mm256_min_ps(a, b); }
INLINE vi larger_int(vi a, vi b) { return (vi)_mm256_max_epi32((__m256i)a, (__m256i)b); }

INLINE void store_through(void *p, vf x) { _mm256_stream_ps(p, x); }

INLINE vf load_halves(const void *p) { return _mm256_cvtph_ps(_mm_loadu_si128(p)); }
INLINE void store_halves(void *p, vf x) { _mm_storeu_si128(p, _mm256_cvtps_ph(x, 0)); }

INLINE void split_halves(vf *low, vf *high, vu words) {
    __m256i order =
        _mm256_broadcastsi128_si256(_mm_set_epi8(15, 14, 11, 10, 7, 6, 3, 2, 13, 12, 9, 8, 5, 4, 1, 0));
    __m256i sorted = _mm256_permute4x64_epi64(_mm256_shuffle_epi8((__m256i)words, order), 0xD8);
    *low = _mm256_cvtph_ps(_mm256_castsi256_si128(sorted));
    *high = _mm256_cvtph_ps(_mm256_extracti128_si256(sorted, 1));
}

INLINE void load_rows(vu w[4], const uint8_t *p, size_t stride) {
    __m256i rows[4]; // rows[i] holds rows i and i + 4
    UNROLL
    for (size_t i = 0; i < 4; i++, p += stride)
        rows[i] = _mm256_loadu2_m128i((const void *)(p + 4 * stride), (const void *)p);
    __m256i a = _mm256_unpacklo_epi32(rows[0], rows[1]), b = _mm256_unpacklo_epi32(rows[2], rows[3]);
    __m256i c = _mm256_unpackhi_epi32(rows[0], rows[1]), d = _mm256_unpackhi_epi32(rows[2], rows[3]);
    w[0] = (vu)_mm256_unpacklo_epi64(a, b), w[1] = (vu)_mm256_unpackhi_epi64(a, b);
    w[2] = (vu)_mm256_unpacklo_epi64(c, d), w[3] = (vu)_mm256_unpackhi_epi64(c, d);
}

INLINE vu look_up(const int8_t table[16], vu q) {
    return (vu)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table)),
                                   (__m256i)q);
}

INLINE vu add_fifth_bits(vu q, vu high, int j) {
    vu lane_start = {0, 0x04040404, 0x08080808, 0x0C0C0C0C, 0, 0x04040404, 0x08080808, 0x0C0C0C0C};
    __m256i byte =
        _mm256_shuffle_epi8((__m256i)high, (__m256i)(lane_start + 0x01010101u * (unsigned)(j / 2)));
    __m256i bit = _mm256_set1_epi32((int)(0x08040201u << j % 2 * 4));
    return q | ((vu)_mm256_cmpeq_epi8(_mm256_and_si256(byte, bit), bit) & 0x10101010);
}

// maddubs multiplies unsigned by signed bytes into 16 bits. That holds 8, 4 or 2 steps of 4-, 5- or
// 6-bit weights. 8-bit weights hand their sign to x, and then one step fits, even at -128.
INLINE Dot dot_bytes(Dot dot, vu w, vu x, int bits, int j) {
    int steps = bits == 8 ? 1 : 128 >> bits;
    __m256i products = bits == 8 ? _mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)w),
                                                        _mm256_sign_epi8((__m256i)x, (__m256i)w))
                                 : _mm256_maddubs_epi16((__m256i)w, (__m256i)x);
    dot.narrow = (vi)(j % steps ? _mm256_add_epi16((__m256i)dot.narrow, products) : products);
    if ((j + 1) % steps == 0) dot.sum += (vi)_mm256_madd_epi16((__m256i)dot.narrow, _mm256_set1_epi16(1));
    // Otherwise gcc puts off all the additions until the end, and spills the products.
    if ((j + 1) % steps)
        __asm__ volatile("" : "+x"(dot.narrow));
    else
        __asm__ volatile("" : "+x"(dot.sum));
    return dot;
}

INLINE Dot dot_shorts(Dot dot, vu w, vu x) {
    dot.sum = (vi)((vu)dot.sum + (vu)_mm256_madd_epi16((__m256i)w, (__m256i)x));
    __asm__ volatile("" : "+x"(dot.sum)); // likewise
    return dot;
}

INLINE vi shorts_total(Dot dot) { return dot.sum; }
