// A product's input, from floats to the form that the weights call for.

INLINE size_t step_bytes(Form form) { return form == BYTES ? sizeof(Packet) : 8 * sizeof(float); }
INLINE int step_columns(Form form) { return form == FLOATS ? 8 : form == BYTES ? TILE : 16; }

// The largest magnitude, compared as integers so that a NaN wins and is passed on.
INLINE float peak_of(const float *x) {
    vi peak = {0};
    UNROLL
    for (int i = 0; i < TILE; i += LANES) peak = larger_int(peak, (vi)load(x + i) & 0x7FFFFFFF);
    UNROLL
    for (int d = LANES / 2; d; d /= 2) peak = larger_int(peak, (vi)swap_lanes((vf)peak, d));
    return ((vf)peak)[0];
}

INLINE void pack_bytes(Packet *packet, const float *x, float peak) {
    float scale = peak * (1.0f / 127), inverse = scale > 1e-36f ? 1 / scale : 0;
    vu sums = {0}; // of the first 16 columns in each lane's low half, of the others in its high half
    UNROLL
    for (int i = 0; i < TILE; i += LANES) {
        vu q = (vu)(load(x + i) * inverse + ROUNDER) - ROUNDER_BITS;
        vi8 bytes = to_bytes((vi)q);
        memcpy(packet->q + i, &bytes, sizeof bytes);
        sums += q << i / 16 * 16;
    }
    UNROLL
    for (int d = LANES / 2; d; d /= 2) sums += (vu)swap_lanes((vf)sums, d);
    int32_t low = (int16_t)sums[0], high = (int16_t)((sums[0] + 0x8000) >> 16), sum = low + high;

    int32_t base = FUSED ? ROUNDER_BITS : 0;
    packet->scale = scale, packet->sum = scale * (float)sum;
    packet->start[ZERO_0] = base;
    packet->start[ZERO_8] = base - 8 * sum;
    packet->start[ZERO_16] = base - 16 * sum;
    packet->start[ZERO_128] = UNSIGNED_BYTES ? base - 128 * sum : base;
    packet->start[ZERO_32_LOW] = base - 32 * low;
    packet->start[ZERO_32_HIGH] = base - 32 * high;
}

// Each step of the work is a loop of its own over a few runs, so that their chains of latencies overlap.
static void pack_packets(uint8_t *out, size_t stride, const float *x, size_t runs, bool is_shared) {
    enum { FEW = 16 };
    for (size_t n; runs; runs -= n, x += n * TILE) {
        float peaks[FEW];
        _Alignas(LINE) Packet packets[FEW];
        n = runs < FEW ? runs : FEW;
        for (size_t i = 0; i < n; i++) peaks[i] = peak_of(x + i * TILE);
        for (size_t i = 0; i < n; i++)
            pack_bytes(is_shared ? &packets[i] : (Packet *)(out + i * stride), x + i * TILE, peaks[i]);
        for (size_t i = 0; i < n && is_shared; i++) UNROLL
        for (size_t at = 0; at < sizeof(Packet); at += sizeof(vf))
            store_through(out + i * stride + at, load((uint8_t *)&packets[i] + at));
        out += n * stride;
    }
}

INLINE void pack_floats(uint8_t *out, Form form, size_t stride, size_t step_stride, const float *x,
                        size_t runs) {
    for (; runs; runs--, x += TILE, out += stride) {
        vu16 rounded[TILE / LANES];
        UNROLL
        for (size_t i = 0; i < TILE / LANES; i++) {
            vu v = (vu)load(x + i * LANES);
            rounded[i] = __builtin_convertvector((v + 0x7FFF + (v >> 16 & 1)) >> 16, vu16);
        }
        const uint8_t *words = form == FLOATS ? (const uint8_t *)x : (uint8_t *)rounded;
        UNROLL
        for (size_t i = 0; i < (size_t)(TILE / step_columns(form)); i++)
            memcpy(out + i * step_stride, words + i * step_bytes(form), step_bytes(form));
    }
}

static void pack(Packing to, int token, const float *x, int runs, bool across_tokens) {
    size_t step_stride = (size_t)to.count * step_bytes(to.form);
    size_t stride = across_tokens ? step_bytes(to.form) : (size_t)to.count * packed_bytes(to.form);
    uint8_t *out = to.packed + (size_t)token * step_bytes(to.form);
    if (to.form == FLOATS) pack_floats(out, FLOATS, stride, step_stride, x, (size_t)runs);
    if (to.form == BF16S) pack_floats(out, BF16S, stride, step_stride, x, (size_t)runs);
    if (to.form == BYTES) pack_packets(out, stride, x, (size_t)runs, to.is_shared);
}
