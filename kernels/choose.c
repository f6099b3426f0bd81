// Which kernels this processor can run.
#include "kernels/kernels.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

extern const Kernels KERNELS_PORTABLE, KERNELS_AVX2, KERNELS_AVX512, KERNELS_AVX512_BF16, KERNELS_NEON;

const Kernels *kernels_available(int index) {
    const Kernels *tables[3];
    int count = 0;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq"))
        tables[count++] = __builtin_cpu_supports("avx512bf16") ? &KERNELS_AVX512_BF16 : &KERNELS_AVX512;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) // which implies F16C
        tables[count++] = &KERNELS_AVX2;
#elif defined(__aarch64__) && defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) tables[count++] = &KERNELS_NEON;
#elif defined(__aarch64__) && defined(__APPLE__)
    tables[count++] = &KERNELS_NEON;
#endif
    tables[count++] = &KERNELS_PORTABLE;
    return index >= 0 && index < count ? tables[index] : NULL;
}
