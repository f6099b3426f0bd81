// A product's input, from floats to the form that the weights call for.

_Static_assert(sizeof(Packet) == LINE, "a packet is one line");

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

INLINE void pack_bf16(uint16_t *out, const float *x) {
    UNROLL
    for (int i = 0; i < TILE; i += LANES) {
        vu v = (vu)load(x + i);
        vu16 rounded = __builtin_convertvector((v + 0x7FFF + (v >> 16 & 1)) >> 16, vu16);
        memcpy(out + i, &rounded, sizeof rounded);
    }
}

INLINE void send_line(uint8_t *to, const void *from, bool is_shared) {
    UNROLL
    for (size_t at = 0; at < LINE; at += sizeof(vf))
        is_shared ? store_through(to + at, load((const uint8_t *)from + at))
                  : store(to + at, load((const uint8_t *)from + at));
}

// Each part of the work is a loop of its own over a few runs, so that their chains of latencies overlap.
static void pack(Packing to, int token, const float *x, int runs, bool across_tokens) {
    enum { FEW = 16 };
    size_t stride = across_tokens ? LINE : (size_t)to.count * packed_bytes(to.form);
    uint8_t *out = to.packed + (size_t)token * LINE;
    for (size_t n; runs > 0; runs -= FEW, x += n * TILE) {
        _Alignas(LINE) Packet lines[FEW];
        float peaks[FEW];
        n = runs < FEW ? (size_t)runs : FEW;
        for (size_t i = 0; i < n && to.form == BYTES; i++) peaks[i] = peak_of(x + i * TILE);
        for (size_t i = 0; i < n && to.form == BYTES; i++) pack_bytes(&lines[i], x + i * TILE, peaks[i]);
        for (size_t i = 0; i < n && to.form == BF16S; i++) pack_bf16((uint16_t *)&lines[i], x + i * TILE);
        for (size_t i = 0; i < n; i++, out += stride) {
            send_line(out, to.form == FLOATS ? (const void *)(x + i * TILE) : &lines[i], to.is_shared);
            if (to.form == FLOATS)
                send_line(out + (size_t)to.count * LINE, x + i * TILE + TILE / 2, to.is_shared);
        }
    }
}
