// 64-bit Arm with the dot product extension. vec.h says what each name means.
#include <arm_neon.h>

#define TABLE KERNELS_NEON
#define TABLE_NAME "neon"
enum { GROUPS = 2, TOKENS = 4, QUERIES = 6, FUSED = 1, UNSIGNED_BYTES = 0 };

INLINE vf vfma(vf a, vf b, vf c) { return (vf)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b); }
INLINE vf larger(vf a, vf b) { return (vf)vmaxq_f32((float32x4_t)a, (float32x4_t)b); }
INLINE vf smaller(vf a, vf b) { return (vf)vminq_f32((float32x4_t)a, (float32x4_t)b); }
INLINE vi larger_int(vi a, vi b) { return (vi)vmaxq_s32((int32x4_t)a, (int32x4_t)b); }

INLINE void store_through(void *p, vf x) { store(p, x); }

INLINE vf load_halves(const void *p) { return (vf)vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(p))); }
INLINE void store_halves(void *p, vf x) { vst1_u8(p, vreinterpret_u8_f16(vcvt_f16_f32((float32x4_t)x))); }

INLINE void split_halves(vf *low, vf *high, vu words) {
    *low = (vf)vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32((uint32x4_t)words)));
    *high = (vf)vcvt_f32_f16(vreinterpret_f16_u16(vshrn_n_u32((uint32x4_t)words, 16)));
}

INLINE void load_rows(vu w[4], const uint8_t *p, size_t stride) {
    uint32x4_t rows[4];
    UNROLL
    for (size_t i = 0; i < 4; i++) rows[i] = vreinterpretq_u32_u8(vld1q_u8(p + i * stride));
    uint32x4x2_t even = vzipq_u32(rows[0], rows[2]), odd = vzipq_u32(rows[1], rows[3]);
    uint32x4x2_t first = vzipq_u32(even.val[0], odd.val[0]), last = vzipq_u32(even.val[1], odd.val[1]);
    w[0] = (vu)first.val[0], w[1] = (vu)first.val[1], w[2] = (vu)last.val[0], w[3] = (vu)last.val[1];
}

INLINE vu look_up(const int8_t table[16], vu q) { return (vu)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)q); }

INLINE vu add_fifth_bits(vu q, vu high, int j) {
    return q | ((high >> 4 * j & 15) * 0x02040810 & 0x10101010);
}

INLINE Dot dot_bytes(Dot dot, vu w, vu x, int bits, int j) {
    (void)bits, (void)j;
    dot.sum = (vi)vdotq_s32((int32x4_t)dot.sum, (int8x16_t)w, (int8x16_t)x);
    return dot;
}

// Each product has a lane of its own until the end.
INLINE Dot dot_shorts(Dot dot, vu w, vu x) {
    return (Dot){(vi)vmlal_s16((int32x4_t)dot.sum, vget_low_s16((int16x8_t)w), vget_low_s16((int16x8_t)x)),
                 (vi)vmlal_high_s16((int32x4_t)dot.narrow, (int16x8_t)w, (int16x8_t)x)};
}

INLINE vi shorts_total(Dot dot) { return (vi)vpaddq_s32((int32x4_t)dot.sum, (int32x4_t)dot.narrow); }
