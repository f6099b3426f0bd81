// The matrix product: one loop for every weight type and any number of tokens.
//
// It unpacks one step of STRIP rows into registers, straight from the mapped file, and then runs
// through the tokens, broadcasting each one's words against it. Each weight is read once. Each sum
// is built column by column in its own lane, so its bits cannot depend on what else is in the batch.

enum { STRIP = GROUPS * LANES, LINE = 64 };

// ---- Prefetching

typedef struct {
    const uint8_t *at, *end;
} Prefetch;

INLINE Prefetch prefetch_start(Ahead ahead) {
    return (Prefetch){ahead.data, ahead.size ? ahead.data + ahead.size : ahead.data};
}

// Into the second-level cache, which can wait for more lines at once than the first. A busy processor
// drops such requests, so each line is asked for twice: once LEAD bytes early, and then in its turn.
INLINE void prefetch(Prefetch *p, size_t lines) {
    enum { LEAD = 8192 };
    if (p->at >= p->end) return;
    UNROLL
    for (size_t i = 0; i < lines; i++) {
        __builtin_prefetch(p->at + i * LINE + LEAD, 0, 2);
        __builtin_prefetch(p->at + i * LINE, 0, 2);
    }
    p->at += lines * LINE;
}

INLINE void prefetch_rest(Prefetch *p) {
    while (p->at < p->end) prefetch(p, 1);
}

// Other threads hold what is about to be overwritten, so it is asked for this many tokens early.
enum { CLAIM_AHEAD = 8 };
INLINE void claim(const void *p) { __builtin_prefetch(p, 1); }

// ---- Packing the input

INLINE void pack_bytes(Packet *packet, const vf x[TILE / LANES]) {
    vi peak = {0}; // compared as integers, so that a NaN wins and is passed on
    UNROLL
    for (int i = 0; i < TILE / LANES; i++) peak = larger_int(peak, (vi)x[i] & 0x7FFFFFFF);
    UNROLL
    for (int d = LANES / 2; d; d /= 2) peak = larger_int(peak, (vi)swap_lanes((vf)peak, d));
    float scale = ((vf)peak)[0] * (1.0f / 127), inverse = scale > 1e-36f ? 1 / scale : 0;

    vu sums = {0}; // of the first 16 columns in each lane's low half, of the others in its high half
    UNROLL
    for (int i = 0; i < TILE / LANES; i++) {
        vu q = (vu)(x[i] * inverse + ROUNDER) - ROUNDER_BITS;
        vi8 bytes = to_bytes((vi)q);
        memcpy(packet->q + (size_t)i * LANES, &bytes, sizeof bytes);
        sums += q << i * LANES / 16 * 16;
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

INLINE size_t step_bytes(Form form) { return form == BYTES ? sizeof(Packet) : 8 * sizeof(float); }
INLINE int step_columns(Form form) { return form == FLOATS ? 8 : form == BYTES ? TILE : 16; }

INLINE void pack_as(uint8_t *packed, Form form, int token, int count, const float *x, int cols) {
    size_t size = step_bytes(form);
    int steps = TILE / step_columns(form);
    packed += (size_t)token * size;
    for (int c = 0; c < cols; c += TILE) {
        vf v[TILE / LANES];
        vu16 rounded[TILE / LANES];
        UNROLL
        for (int i = 0; i < TILE / LANES; i++) {
            v[i] = load_some(x + c + (size_t)i * LANES, cols - c - i * LANES, 0);
            rounded[i] = __builtin_convertvector(((vu)v[i] + 0x7FFF + ((vu)v[i] >> 16 & 1)) >> 16, vu16);
        }
        const uint8_t *words = form == FLOATS ? (uint8_t *)v : (uint8_t *)rounded;
        UNROLL
        for (int i = 0; i < steps; i++, packed += (size_t)count * size) {
            if (token + CLAIM_AHEAD < count) claim(packed + CLAIM_AHEAD * size);
            if (form == BYTES)
                pack_bytes((Packet *)packed, v);
            else
                memcpy(packed, words + (size_t)i * size, size);
        }
    }
}

static void pack(uint8_t *packed, Form form, int token, int count, const float *x, int cols) {
    if (form == FLOATS) pack_as(packed, FLOATS, token, count, x, cols);
    if (form == BF16S) pack_as(packed, BF16S, token, count, x, cols);
    if (form == BYTES) pack_as(packed, BYTES, token, count, x, cols);
}

// ---- One step of the weights against `n` tokens. Sums are [token][TILE / LANES].

INLINE vf dot_floats(vf sum, Form form, vu w, vu x) {
#ifdef HAS_BF16
    if (form == BF16S) return dot_bf16(sum, w, x);
#endif
    (void)form;
    return vfma((vf)w, (vf)x, sum);
}

INLINE void add_floats(vf (*sums)[TILE / LANES], const Step w[GROUPS], Form form, const uint8_t *x, int n) {
    vf sum[TOKENS][GROUPS];
    UNROLL
    for (int t = 0; t < n; t++) UNROLL
    for (int g = 0; g < GROUPS; g++) sum[t][g] = sums[t][g];
    UNROLL
    for (size_t j = 0; j < 8; j++) UNROLL
    for (int t = 0; t < n; t++) {
        vu word = splat_word(x + (size_t)t * step_bytes(form) + 4 * j);
        UNROLL
        for (int g = 0; g < GROUPS; g++) sum[t][g] = dot_floats(sum[t][g], form, w[g].q[j], word);
    }
    UNROLL
    for (int t = 0; t < n; t++) UNROLL
    for (int g = 0; g < GROUPS; g++) sums[t][g] = sum[t][g];
}

INLINE Zero zero_of(Type type, int half) {
    int zero = LAYOUTS[type].zero;
    if (zero == 32) return half ? ZERO_32_HIGH : ZERO_32_LOW;
    return zero == 8 ? ZERO_8 : zero == 16 ? ZERO_16 : zero == 128 ? ZERO_128 : ZERO_0;
}

// A dot product that started from ROUNDER_BITS is the float ROUNDER + dot. ROUNDER * scale is exact,
// as no scale has more than 22 bits, so one fma both converts and scales it.
INLINE vf scale_dot(vi dot, vf scale) {
    return FUSED ? vfma((vf)dot, scale, scale * -ROUNDER) : to_floats(dot) * scale;
}

INLINE void add_bytes(vf (*sums)[TILE / LANES], const Step w[GROUPS], Type type, const Packet *x, int n) {
    int halves = type == Q6_K ? 2 : 1, words = 8 / halves;
    UNROLL
    for (int half = 0; half < halves; half++) {
        Dot dot[TOKENS][GROUPS];
        UNROLL
        for (int t = 0; t < n; t++) UNROLL
        for (int g = 0; g < GROUPS; g++)
            dot[t][g] = (Dot){.sum = (vi)splat_word(&x[t].start[zero_of(type, half)])};
        UNROLL
        for (int i = 0; i < words; i++) UNROLL
        for (int t = 0; t < n; t++) {
            int j = half * words + i;
            vu word = splat_word(x[t].q + (size_t)4 * j);
            UNROLL
            for (int g = 0; g < GROUPS; g++)
                dot[t][g] = dot_bytes(dot[t][g], w[g].q[j], word, LAYOUTS[type].bits, j);
        }
        UNROLL
        for (int t = 0; t < n; t++) UNROLL
        for (int g = 0; g < GROUPS; g++) {
            vf sum = vfma(scale_dot(dot[t][g].sum, w[g].scale[half]), splat(x[t].scale), sums[t][g]);
            sums[t][g] = LAYOUTS[type].has_minimum ? vfma(w[g].minimum, splat(x[t].sum), sum) : sum;
        }
    }
}

// ---- The loop

INLINE void add_step(vf (*sums)[TILE / LANES], const Step w[GROUPS], Type type, Form form, const uint8_t *x,
                     int count) {
    int t = 0;
    for (; t + TOKENS <= count; t += TOKENS, x += TOKENS * step_bytes(form))
        form == BYTES ? add_bytes(sums + t, w, type, (const Packet *)x, TOKENS)
                      : add_floats(sums + t, w, form, x, TOKENS);
    for (; t < count; t++, x += step_bytes(form))
        form == BYTES ? add_bytes(sums + t, w, type, (const Packet *)x, 1)
                      : add_floats(sums + t, w, form, x, 1);
}

// Where a strip would reach outside the matrix, the `columns` at (row, column) are copied out first,
// with zeros around them. Q8_RAGGED always goes this way, and arrives as f32.
enum { FLOAT_BLOCK = 4 * LINE, COPY_STRIDE = FLOAT_BLOCK + LINE };

static void copy_edge(uint8_t copy[STRIP][COPY_STRIDE], const Matrix *matrix, int row, int column,
                      int columns) {
    const Layout *layout = &LAYOUTS[matrix->type];
    size_t stride = row_bytes(matrix), offset = (size_t)(column / layout->columns) * (size_t)layout->bytes;
    size_t size = (size_t)(columns / layout->columns) * (size_t)layout->bytes;
    for (int r = 0; r < STRIP; r++) {
        for (size_t at = 0; at < COPY_STRIDE; at += sizeof(vf)) store(copy[r] + at, splat(0));
        if (row + r >= matrix->rows) continue;
        if (matrix->type != Q8_RAGGED)
            memcpy(copy[r], matrix->data + (size_t)(row + r) * stride + offset, size);
        for (int c = 0; matrix->type == Q8_RAGGED && c < columns; c++)
            ((float *)copy[r])[c] = ragged_weight(matrix, row + r, column + c);
    }
}

INLINE void copy_lines(uint8_t copy[STRIP][COPY_STRIDE], const uint8_t *weights, size_t stride) {
    for (size_t r = 0; r < STRIP; r++, weights += stride) {
        UNROLL
        for (size_t at = 0; at < FLOAT_BLOCK; at += sizeof(vf)) store(copy[r] + at, load(weights + at));
    }
}

static vf group_scales(const Matrix *matrix, int row, int column) {
    vf scales;
    UNROLL
    for (int r = 0; r < LANES; r++)
        scales[r] = group_scale(matrix, row + r < matrix->rows ? row + r : 0, column);
    return scales;
}

// STRIP rows of one quantised block, or of up to FLOAT_BLOCK bytes of floats.
typedef struct {
    const uint8_t *data;
    size_t stride;
    int row, column, columns; // where it is in the matrix
} Block;

// Returns where the next block's input starts.
INLINE const uint8_t *add_block(vf (*sums)[TILE / LANES], const Matrix *matrix, Type type, Block block,
                                Form form, const uint8_t *x, int count, Prefetch *next) {
    int per_step = has_blocks(type) ? TILE : step_columns(form);
    size_t step_size = (size_t)(LAYOUTS[type].bytes * per_step / LAYOUTS[type].columns); // in one row
    size_t x_stride = (size_t)count * step_bytes(form);
    Shared shared[GROUPS];
    for (unsigned s = 0; s * (unsigned)per_step < (unsigned)block.columns; s++) {
        Step w[GROUPS];
        UNROLL
        for (size_t g = 0; g < GROUPS; g++) {
            const uint8_t *p = block.data + g * LANES * block.stride;
            prefetch(next, step_size * LANES / LINE + 1); // a little more than this step uses up
            if (has_blocks(type))
                unpack(&w[g], &shared[g], type, p, block.stride, s);
            else
                unpack_floats(&w[g], type, form, p + s * step_size, block.stride);
            if (type == Q8_GROUPS)
                w[g].scale[0] = group_scales(matrix, block.row + (int)g * LANES, block.column);
            if (type == Q8_GROUPS && form == BYTES)
                w[g].scale[0] = (vf)((vu)w[g].scale[0] & ~3u); // see scale_dot
        }
        if (!has_blocks(type) || form == BYTES) {
            add_step(sums, w, type, form, x, count);
            x += x_stride;
            continue;
        }
        for (int part = 0; part < TILE / 8; part++, x += x_stride) { // --precise: four steps of floats
            Step exact[GROUPS];
            UNROLL
            for (int g = 0; g < GROUPS; g++) UNROLL
            for (int j = 0; j < 8; j++) exact[g].q[j] = (vu)widen_column(&w[g], type, 8 * part + j);
            add_step(sums, exact, type, form, x, count);
        }
    }
    return x;
}

INLINE void multiply_strip(vf (*sums)[TILE / LANES], const Matrix *matrix, Type type, int row, Form form,
                           const uint8_t *x, int count, Prefetch *next) {
    int columns = has_blocks(type) ? LAYOUTS[type].columns
                                   : FLOAT_BLOCK / (type == Q8_RAGGED ? 4 : LAYOUTS[type].bytes),
        cols = matrix->cols;
    size_t bytes = (size_t)(columns / LAYOUTS[type].columns) * (size_t)LAYOUTS[type].bytes,
           stride = row_bytes(matrix);
    bool is_inside = type != Q8_RAGGED && row + STRIP <= matrix->rows;
    // Rows a multiple of 2 KiB apart push each other out of the cache, so their lines are copied whole.
    bool is_crowded = is_float(type) && stride % 2048 == 0;
    const uint8_t *weights = matrix->data + (size_t)row * stride;

    for (int c = 0; c < cols; c += columns, weights += bytes) {
        _Alignas(LINE) uint8_t copy[STRIP][COPY_STRIDE];
        Block block = {copy[0], COPY_STRIDE, row, c,
                       has_blocks(type) || c + columns <= cols ? columns : cols - c};
        if (!is_inside || block.columns % step_columns(form))
            copy_edge(copy, matrix, row, c, block.columns);
        else if (is_crowded)
            copy_lines(copy, weights, stride);
        else
            block.data = weights, block.stride = stride;
        x = add_block(sums, matrix, type == Q8_RAGGED ? F32 : type, block, form, x, count, next);
    }
}

INLINE void multiply_as(float *out, const Matrix *matrix, Type type, int first, Form form, const uint8_t *x,
                        int count, Ahead ahead) {
    Prefetch next = prefetch_start(ahead);
    for (int r = 0; r < TILE; r += STRIP) {
        vf(*sums)[TILE / LANES] = (void *)(out + r);
        if (count == 1) { // the same code, but the compiler can keep these sums in registers
            vf alone[1][TILE / LANES] = {0};
            multiply_strip(alone, matrix, type, first + r, form, x, 1, &next);
            UNROLL
            for (int g = 0; g < GROUPS; g++) sums[0][g] = alone[0][g];
        } else {
            for (int t = 0; t < count; t++) UNROLL
            for (int g = 0; g < GROUPS; g++) sums[t][g] = splat(0);
            multiply_strip(sums, matrix, type, first + r, form, x, count, &next);
        }
    }
    prefetch_rest(&next);
}

// One function for each case, so that each gets the registers to itself.
typedef void Product(float *out, const Matrix *matrix, int first, const uint8_t *x, int count,
                     const Ahead *ahead);
#define PRODUCT(name, type, form)                                                                            \
    static void name(float *out, const Matrix *matrix, int first, const uint8_t *x, int count,               \
                     const Ahead *ahead) {                                                                   \
        multiply_as(out, matrix, type, first, form, x, count, *ahead);                                       \
    }
PRODUCT(by_f32, F32, FLOATS)
PRODUCT(by_f16, F16, FLOATS)
PRODUCT(by_bf16, BF16, FLOATS)
PRODUCT(by_native_bf16, BF16, BF16S)
PRODUCT(by_q8_0, Q8_0, BYTES)
PRODUCT(by_q4_0, Q4_0, BYTES)
PRODUCT(by_q4_1, Q4_1, BYTES)
PRODUCT(by_q5_0, Q5_0, BYTES)
PRODUCT(by_q5_1, Q5_1, BYTES)
PRODUCT(by_iq4_nl, IQ4_NL, BYTES)
PRODUCT(by_q4_k, Q4_K, BYTES)
PRODUCT(by_q5_k, Q5_K, BYTES)
PRODUCT(by_q6_k, Q6_K, BYTES)
PRODUCT(by_q8_groups, Q8_GROUPS, BYTES)
PRODUCT(by_widening, matrix->type, FLOATS)

static float *multiply(float *sums, const Matrix *matrix, int first, Form form, const uint8_t *packed,
                       int count, const Ahead *ahead) {
    static Product *const PRODUCTS[TYPES] = {by_f32,  by_f16,  by_bf16,      by_q8_0,    by_q4_0,
                                             by_q4_1, by_q5_0, by_q5_1,      by_iq4_nl,  by_q4_k,
                                             by_q5_k, by_q6_k, by_q8_groups, by_widening};
    Product *product = form == BF16S                                ? by_native_bf16
                       : form == FLOATS && has_blocks(matrix->type) ? by_widening
                                                                    : PRODUCTS[matrix->type];
    // A last tile that is short backs up over rows that were done already.
    int overlap = first > 0 && first + TILE > matrix->rows ? first + TILE - matrix->rows : 0;
    product(sums, matrix, first - overlap, packed, count, ahead);
    return sums + overlap;
}
