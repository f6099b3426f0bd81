// Compiled once for each instruction set, which -DISA_name picks.
#include "kernels/vec.h"

// Each of these builds on the ones before it.
#include "kernels/prefetch.h"
#include "kernels/unpack.h"

#include "kernels/pack.h"

#include "kernels/multiply.h"

#include "kernels/attention.h"
#include "kernels/ceilings.h"
#include "kernels/rows.h"

#define FUNCTIONS                                                                                            \
    .name = TABLE_NAME, .pack = pack, .multiply = multiply, .widen = widen, .quantize = quantize,            \
    .add_bias = add_bias, .put = put, .activate = activate, .normalize = normalize, .max = finite_max,       \
    .exponentiate = exponentiate, .remember = remember, .score = score, .attend = attend, .merge = merge,    \
    .stream = stream, .spin = spin

const Kernels TABLE = {FUNCTIONS};
#ifdef HAS_BF16
const Kernels KERNELS_AVX512_BF16 = {FUNCTIONS, .has_bf16 = true};
#endif
