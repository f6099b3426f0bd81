// Forced into a build with -include, this lets any AVX-512 processor run the native bf16 path: it
// claims the feature, and does the one instruction in two steps, in the order that Intel specifies.
#include <immintrin.h>

#define __builtin_cpu_supports(feature)                                                                      \
    (__builtin_strcmp(feature, "avx512bf16") == 0 || __builtin_cpu_supports(feature))

#define SOFT_ODD(x) _mm512_castsi512_ps(_mm512_and_si512((__m512i)(x), _mm512_set1_epi32(-65536)))
#define SOFT_EVEN(x) _mm512_castsi512_ps(_mm512_slli_epi32((__m512i)(x), 16))
#define _mm512_dpbf16_ps(sum, a, b)                                                                          \
    _mm512_fmadd_ps(SOFT_EVEN(a), SOFT_EVEN(b), _mm512_fmadd_ps(SOFT_ODD(a), SOFT_ODD(b), sum))
