// Loops that do nothing but read, or nothing but multiply: what no real kernel can beat.

static uint32_t stream(Ahead memory, int streams) {
    enum { DISTANCE = 1024 };
    size_t gap = memory.size / (size_t)streams / LINE * LINE;
    vu sum = {0};
    for (const uint8_t *p = memory.data; p < memory.data + gap; p += LINE)
        for (size_t s = 0; s < (size_t)streams; s++) {
            __builtin_prefetch(p + s * gap + DISTANCE, 0, 2);
            sum ^= (vu)load(p + s * gap);
        }
    return sum[0];
}

INLINE double spin_as(Form form, int rounds) {
    enum { CHAINS = 12 }; // enough to hide the latency of two units
    volatile uint32_t seed = 0x3C003C00;
    vu w[CHAINS], x = seed + (vu){0};
    vf sums[CHAINS];
    UNROLL
    for (int i = 0; i < CHAINS; i++) w[i] = seed + (vu){0}, sums[i] = (vf)w[i];
    for (int round = 0; round < rounds; round++) UNROLL
    for (int i = 0; i < CHAINS; i++) {
        if (form == SHORTS) {
            Dot dot = dot_shorts((Dot){(vi)w[i], (vi)sums[i]}, UNSIGNED_BYTES ? x : w[i], x);
            w[i] = (vu)dot.sum, sums[i] = (vf)dot.narrow;
            continue;
        }
        if (form != BYTES) {
            sums[i] = dot_floats(sums[i], form, x, x);
            continue;
        }
        // Step 0 of 4-bit weights is the cheapest byte product. Chaining it keeps it in the loop.
        Dot dot = dot_bytes((Dot){(vi)w[i], (vi)w[i]}, UNSIGNED_BYTES ? x : w[i], x, 4, 0);
        w[i] = (vu)(LANES == 8 ? dot.narrow : dot.sum);
    }
    UNROLL
    for (int i = 0; i < CHAINS; i++) seed = w[i][0] ^ ((vu)sums[i])[0];
    return 2.0 * rounds * CHAINS * LANES * step_columns(form) / 8;
}

static double spin(Form form, int rounds) {
    return form == FLOATS   ? spin_as(FLOATS, rounds)
           : form == BF16S  ? spin_as(BF16S, rounds)
           : form == SHORTS ? spin_as(SHORTS, rounds)
                            : spin_as(BYTES, rounds);
}
