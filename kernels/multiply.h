// The matrix product: one loop for every weight type and any number of tokens.
//
// It unpacks one step of a strip of rows into registers, straight from the mapped file, and then runs
// through the tokens, broadcasting each one's words against it. Each weight is read once. Each sum
// is built column by column in its own lane, so its bits cannot depend on what else is in the batch.

enum { WIDTH = TILE / LANES };

// Which copy of the loop this is. All but the count are constants.
typedef struct {
    Type type;
    Form form;
    int count;      // of tokens
    bool is_single; // the count is 1, and the sums stay in registers
    int groups;     // vectors of rows in a strip: up to GROUPS, unless it is a single token of floats
} Case;

// ---- One step of the weights against `n` tokens. Sums are [token][WIDTH].

INLINE vf dot_floats(vf sum, Form form, vu w, vu x) {
#ifdef HAS_BF16
    if (form == BF16S) return dot_bf16(sum, w, x);
#endif
    (void)form;
    return vfma((vf)w, (vf)x, sum);
}

INLINE void add_floats(vf *sums, const Step w[GROUPS], Case c, const uint8_t *x, int n) {
    Form form = c.form;
    vf sum[TOKENS][GROUPS];
    UNROLL
    for (int t = 0; t < n; t++) UNROLL
    for (int g = 0; g < c.groups; g++) sum[t][g] = sums[t * WIDTH + g];
    UNROLL
    for (size_t j = 0; j < 8; j++) UNROLL
    for (int t = 0; t < n; t++) {
        vu word = splat_word(x + (size_t)t * LINE + 4 * j);
        UNROLL
        for (int g = 0; g < c.groups; g++) sum[t][g] = dot_floats(sum[t][g], form, w[g].q[j], word);
    }
    UNROLL
    for (int t = 0; t < n; t++) UNROLL
    for (int g = 0; g < c.groups; g++) sums[t * WIDTH + g] = sum[t][g];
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

INLINE void add_bytes(vf *sums, const Step w[GROUPS], Case c, const Packet *x, int n) {
    Type type = c.type;
    int halves = type == Q6_K ? 2 : 1, words = 8 / halves;
    UNROLL
    for (int half = 0; half < halves; half++) {
        Dot dot[TOKENS][GROUPS];
        UNROLL
        for (int t = 0; t < n; t++) UNROLL
        for (int g = 0; g < c.groups; g++)
            dot[t][g] = (Dot){.sum = (vi)splat_word(&x[t].start[zero_of(type, half)])};
        UNROLL
        for (int i = 0; i < words; i++) UNROLL
        for (int t = 0; t < n; t++) {
            int j = half * words + i;
            vu word = splat_word(x[t].q + (size_t)4 * j);
            UNROLL
            for (int g = 0; g < c.groups; g++)
                dot[t][g] = dot_bytes(dot[t][g], w[g].q[j], word, LAYOUTS[type].bits, j);
        }
        UNROLL
        for (int t = 0; t < n; t++) UNROLL
        for (int g = 0; g < c.groups; g++) {
            vf sum = vfma(scale_dot(dot[t][g].sum, w[g].scale[half]), splat(x[t].scale), sums[t * WIDTH + g]);
            sums[t * WIDTH + g] = LAYOUTS[type].has_minimum ? vfma(w[g].minimum, splat(x[t].sum), sum) : sum;
        }
    }
}

// ---- The loop

// The odd tokens go first: nothing that they need then takes up a register in the main loop.
INLINE void add_step(vf *sums, const Step w[GROUPS], Case c, const uint8_t *x) {
    int t = 0;
    for (; t < (int)((unsigned)c.count % TOKENS); t++, sums += WIDTH, x += LINE)
        c.form == BYTES ? add_bytes(sums, w, c, (const Packet *)x, 1) : add_floats(sums, w, c, x, 1);
    for (; t < c.count; t += TOKENS, sums += (size_t)TOKENS * WIDTH, x += (size_t)TOKENS * LINE)
        c.form == BYTES ? add_bytes(sums, w, c, (const Packet *)x, TOKENS)
                        : add_floats(sums, w, c, x, TOKENS);
}

// Where a strip would reach outside the matrix, the `columns` at (row, column) are copied out first,
// with zeros around them. Q8_RAGGED always goes this way, and arrives as f32.
enum { FLOAT_BLOCK = 4 * LINE, COPY_STRIDE = FLOAT_BLOCK + LINE };

static void copy_edge(uint8_t copy[TILE][COPY_STRIDE], const Matrix *matrix, int row, int rows, int column,
                      int columns) {
    const Layout *layout = &LAYOUTS[matrix->type];
    size_t stride = row_bytes(matrix), offset = (size_t)(column / layout->columns) * (size_t)layout->bytes;
    size_t size = (size_t)(columns / layout->columns) * (size_t)layout->bytes;
    for (int r = 0; r < rows; r++) {
        for (size_t at = 0; at < COPY_STRIDE; at += sizeof(vf)) store(copy[r] + at, splat(0));
        if (row + r >= matrix->rows) continue;
        if (matrix->type != Q8_RAGGED)
            memcpy(copy[r], matrix->data + (size_t)(row + r) * stride + offset, size);
        for (int c = 0; matrix->type == Q8_RAGGED && c < columns; c++)
            ((float *)copy[r])[c] = ragged_weight(matrix, row + r, column + c);
    }
}

INLINE void copy_lines(uint8_t copy[TILE][COPY_STRIDE], const uint8_t *weights, int rows, size_t stride) {
    for (int r = 0; r < rows; r++, weights += stride) {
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

// A strip's part of one quantised block, or of up to FLOAT_BLOCK bytes of floats.
typedef struct {
    const uint8_t *data;
    size_t stride;
    int row, column, columns; // where it is in the matrix
} Block;

// Step s of group g of a block.
INLINE void load_step(Step *w, Shared *shared, const Matrix *matrix, Case c, Block block, unsigned s,
                      size_t g, Prefetch *next) {
    int columns = has_blocks(c.type) ? TILE : step_columns(c.form);
    size_t bytes = (size_t)(LANES * columns * LAYOUTS[c.type].bytes / LAYOUTS[c.type].columns);
    const uint8_t *p = block.data + g * LANES * block.stride;
    prefetch(next, bytes, !c.is_single || c.form != BYTES); // at the pace that weights are used up
    if (has_blocks(c.type))
        unpack(w, shared, c.type, p, block.stride, s);
    else
        unpack_floats(w, c.type, c.form, p + s * bytes / LANES, block.stride);
    if (c.type == Q8_GROUPS) w->scale[0] = group_scales(matrix, block.row + (int)g * LANES, block.column);
    if (c.type == Q8_GROUPS && c.form == BYTES) w->scale[0] = (vf)((vu)w->scale[0] & ~3u); // see scale_dot
}

// For floats, that is the other half of the same lines every second time.
INLINE const uint8_t *next_input(const uint8_t *x, Case c) {
    if (c.form == BYTES) return x + (size_t)c.count * LINE;
    return (uintptr_t)x % LINE ? x - LINE / 2 + (size_t)c.count * LINE : x + LINE / 2;
}

// Returns where the next step's input starts.
INLINE const uint8_t *take_step(vf *sums, const Matrix *matrix, Case c, Block block, unsigned s,
                                Shared shared[GROUPS], const uint8_t *x, Prefetch *next) {
    Step w[GROUPS] = {0};
    if (c.is_single && c.form != BYTES) { // more groups than the registers hold at once
        UNROLL
        for (size_t g = 0; g < (size_t)c.groups; g++) {
            load_step(w, shared, matrix, c, block, s, g, next);
            add_floats(sums + g, w, (Case){.form = c.form, .groups = 1}, x, 1);
        }
        return next_input(x, c);
    }
    UNROLL
    for (size_t g = 0; g < (size_t)c.groups; g++) load_step(&w[g], &shared[g], matrix, c, block, s, g, next);
    if (!has_blocks(c.type) || c.form == BYTES) {
        add_step(sums, w, c, x);
        return next_input(x, c);
    }
    for (int part = 0; part < TILE / 8; part++, x = next_input(x, c)) { // --precise: four steps of floats
        Step exact[GROUPS];
        UNROLL
        for (int g = 0; g < c.groups; g++) UNROLL
        for (int j = 0; j < 8; j++) exact[g].q[j] = (vu)widen_column(&w[g], c.type, 8 * part + j);
        add_step(sums, exact, c, x);
    }
    return x;
}

INLINE const uint8_t *add_block(vf *sums, const Matrix *matrix, Case c, Block block, const uint8_t *x,
                                Prefetch *next) {
    Shared shared[GROUPS];
    if (c.is_single && LAYOUTS[c.type].columns == 8 * TILE) {
        UNROLL // unpacking is most of the work here, and its shifts then become constants
        for (unsigned s = 0; s < 8; s++) x = take_step(sums, matrix, c, block, s, shared, x, next);
        return x;
    }
    unsigned columns = has_blocks(c.type) ? TILE : (unsigned)step_columns(c.form);
    for (unsigned s = 0; s * columns < (unsigned)block.columns; s++)
        x = take_step(sums, matrix, c, block, s, shared, x, next);
    return x;
}

INLINE void multiply_strip(vf *sums, const Matrix *matrix, Case c, int row, const uint8_t *x,
                           Prefetch *next) {
    const Layout *layout = &LAYOUTS[c.type];
    int columns =
        has_blocks(c.type) ? layout->columns : FLOAT_BLOCK / (c.type == Q8_RAGGED ? 4 : layout->bytes);
    int rows = c.groups * LANES, cols = matrix->cols;
    size_t bytes = (size_t)(columns / layout->columns) * (size_t)layout->bytes, stride = row_bytes(matrix);
    bool is_inside = c.type != Q8_RAGGED && row + rows <= matrix->rows;
    // A row's last step may run into the next row, as the input there is 0.
    bool can_overrun = is_inside && (size_t)(matrix->rows - row - rows) * stride >= LINE;
    // Rows a multiple of 2 KiB apart push each other out of the cache, so their lines are copied whole.
    bool is_crowded = is_float(c.type) && stride % 2048 == 0;
    const uint8_t *weights = matrix->data + (size_t)row * stride;
    if (c.type == Q8_RAGGED) c.type = F32;

    for (int column = 0; column < cols; column += columns, weights += bytes) {
        _Alignas(LINE) uint8_t copy[TILE][COPY_STRIDE];
        Block block = {copy[0], COPY_STRIDE, row, column,
                       has_blocks(c.type) || column + columns <= cols ? columns : cols - column};
        if (!is_inside || (block.columns % step_columns(c.form) && !can_overrun))
            copy_edge(copy, matrix, row, rows, column, block.columns);
        else if (is_crowded)
            copy_lines(copy, weights, rows, stride);
        else
            block.data = weights, block.stride = stride;
        x = add_block(sums, matrix, c, block, x, next);
    }
}

INLINE void multiply_tile(float *out, const Matrix *matrix, Case c, int first, const uint8_t *x,
                          Ahead ahead) {
    Prefetch next = prefetch_start(ahead);
    for (int r = 0; r < TILE; r += c.groups * LANES) {
        vf *sums = (void *)(out + r);
        vf alone[WIDTH] = {0}; // the compiler can keep these in registers
        for (int t = 0; t < c.count && !c.is_single; t++) UNROLL
        for (int g = 0; g < c.groups; g++) sums[t * WIDTH + g] = splat(0);
        multiply_strip(c.is_single ? alone : sums, matrix, c, first + r, x, &next);
        UNROLL
        for (int g = 0; g < c.groups; g++)
            if (c.is_single) sums[g] = alone[g];
    }
    prefetch_rest(&next);
}

INLINE void multiply_as(float *out, const Matrix *matrix, Type type, int first, Form form, const uint8_t *x,
                        int count, Ahead ahead) {
    // One group leaves registers for what the steps of a 256-column block share.
    int groups = LAYOUTS[type].columns > TILE ? 1 : GROUPS;
    if (count > 1)
        multiply_tile(out, matrix, (Case){type, form, count, false, groups}, first, x, ahead);
    else if (form == BYTES)
        multiply_tile(out, matrix, (Case){type, form, 1, true, groups}, first, x, ahead);
    else // Each float sum waits for the one before, so fewer rows would idle. More would stream worse.
        multiply_tile(out, matrix, (Case){type, form, 1, true, 16 / LANES}, first, x, ahead);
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

// --precise, and Q8_RAGGED: one copy for all types.
static void by_widening(float *out, const Matrix *matrix, int first, const uint8_t *x, int count,
                        const Ahead *ahead) {
    multiply_tile(out, matrix, (Case){matrix->type, FLOATS, count, false, GROUPS}, first, x, *ahead);
}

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
