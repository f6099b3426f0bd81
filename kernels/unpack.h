// From each weight type to one shape. A lane is a matrix row, so a vector holds the same few
// columns of LANES rows, and a product never has to add across lanes.
//
// In the layouts drawn here d and m are f16, and a number in brackets counts bytes.

// One step of LANES rows. For floats, word j is column j. For quantised types its bytes are columns
// 4j .. 4j + 3, and  weight = scale * (q - zero) + minimum.
typedef struct {
    vu q[8];
    vf scale[2]; // of the first and of the last 16 columns; only Q6_K's differ
    vf minimum;
} Step;

// What the eight steps through a block of 256 columns share.
typedef struct {
    vu header[4], low[16], high[8];
    vf d, m;
} Shared;

static const uint32_t NIBBLES = 0x0F0F0F0F, SIGNS = 0x80808080;

INLINE void load_eight(vu w[8], const uint8_t *p, size_t stride) {
    load_rows(w, p, stride);
    load_rows(w + 4, p + 16, stride);
}

INLINE void unpack_floats(Step *step, Type type, Form form, const uint8_t *p, size_t stride) {
    if (type == F32 || form == BF16S) return load_eight(step->q, p, stride);
    vu pairs[4];
    load_rows(pairs, p, stride);
    UNROLL
    for (size_t j = 0; j < 4; j++) {
        vf low = (vf)(pairs[j] << 16), high = (vf)(pairs[j] & 0xFFFF0000); // bf16 is a float's top half
        if (type == F16) split_halves(&low, &high, pairs[j]);
        step->q[2 * j] = (vu)low, step->q[2 * j + 1] = (vu)high;
    }
}

// Q8_0          | d | q [32] |
// Q4_0, IQ4_NL  | d | nibbles [16] |                      low nibbles are columns 0-15, high 16-31
// Q4_1          | d | m | nibbles [16] |
// Q5_0          | d | fifth bits [4] | nibbles [16] |
// Q5_1          | d | m | fifth bits [4] | nibbles [16] |
INLINE void unpack_32(Step *step, Type type, const uint8_t *p, size_t stride) {
    static const int8_t LEVELS[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                      1,    13,   25,  38,  53,  69,  89,  113};
    vu header[4], nibbles[4];
    load_rows(header, p, stride);
    split_halves(&step->scale[0], &step->minimum, header[0]);
    if (type == Q8_0) return load_eight(step->q, p + 2, stride);

    load_rows(nibbles, p + LAYOUTS[type].bytes - 16, stride);
    vu fifth = type == Q5_1 ? header[1] : header[0] >> 16 | header[1] << 16;
    UNROLL
    for (int j = 0; j < 8; j++) {
        step->q[j] = nibbles[j % 4] >> j / 4 * 4 & NIBBLES;
        if (LAYOUTS[type].bits == 5) step->q[j] = add_fifth_bits(step->q[j], fifth, j);
        if (type == IQ4_NL) step->q[j] = look_up(LEVELS, step->q[j]);
    }
}

// Q4_K  | d | m | 6-bit scales and minimums [12] | nibbles [128] |
// Q5_K  | d | m | 6-bit scales and minimums [12] | fifth bits [32] | nibbles [128] |
// 32 bytes of nibbles serve two steps, low then high. Step s has bit s of each byte of fifth bits.
INLINE void unpack_k(Step *step, Shared *shared, Type type, const uint8_t *p, size_t stride, unsigned s) {
    if (s == 0) {
        vu h[4];
        load_rows(h, p, stride);
        split_halves(&shared->d, &shared->m, h[0]);
        shared->header[0] = h[1] & 0x3F3F3F3F; // a byte a step: scales 0-3, 4-7, minimums 0-3, 4-7
        shared->header[1] = (h[3] & NIBBLES) | (h[1] >> 2 & 0x30303030);
        shared->header[2] = h[2] & 0x3F3F3F3F;
        shared->header[3] = (h[3] >> 4 & NIBBLES) | (h[2] >> 2 & 0x30303030);
        if (type == Q5_K) load_eight(shared->high, p + 16, stride);
    }
    if (s % 2 == 0) load_eight(shared->low, p + LAYOUTS[type].bytes - 128 + (size_t)16 * s, stride);
    step->scale[0] = shared->d * to_floats((vi)(shared->header[s / 4] >> s % 4 * 8 & 255));
    step->minimum = -shared->m * to_floats((vi)(shared->header[2 + s / 4] >> s % 4 * 8 & 255));
    UNROLL
    for (int j = 0; j < 8; j++) {
        step->q[j] = shared->low[j] >> s % 2 * 4 & NIBBLES;
        if (type == Q5_K) step->q[j] |= shared->high[j] >> s << 4 & 0x10101010;
    }
}

// Q6_K  | nibbles [128] | top two bits [64] | an int8 scale for each 16 columns [16] | d |
// Each half of the block has 64 bytes of nibbles (all low ones first) and 32 of top bits.
INLINE void unpack_q6_k(Step *step, Shared *shared, const uint8_t *p, size_t stride, unsigned s) {
    size_t half = s / 4, quarter = s % 4;
    vu *low = shared->low + quarter % 2 * 8;
    if (s == 0) {
        load_rows(shared->header, p + 194, stride);
        split_halves(&shared->m, &shared->d, shared->header[3]);
        load_rows(shared->header, p + 192, stride);
    }
    if (quarter == 0) load_eight(shared->high, p + 128 + 32 * half, stride);
    if (quarter < 2) load_eight(low, p + 64 * half + 32 * quarter, stride);
    UNROLL
    for (unsigned i = 0; i < 2; i++)
        step->scale[i] =
            shared->d * to_floats((vi)(shared->header[s / 2] << (24 - s % 2 * 16 - i * 8)) >> 24);
    UNROLL
    for (int j = 0; j < 8; j++)
        step->q[j] = (low[j] >> s % 4 / 2 * 4 & NIBBLES) | (shared->high[j] >> s % 4 * 2 << 4 & 0x30303030);
}

// Step s of the blocks at p, p + stride, ... Q8_GROUPS leaves its scale to the caller.
INLINE void unpack(Step *step, Shared *shared, Type type, const uint8_t *p, size_t stride, unsigned s) {
    if (type == Q8_GROUPS)
        load_eight(step->q, p, stride);
    else if (type == Q6_K)
        unpack_q6_k(step, shared, p, stride, s);
    else if (type == Q4_K || type == Q5_K)
        unpack_k(step, shared, type, p, stride, s);
    else
        unpack_32(step, type, p, stride);
    if (LAYOUTS[type].bits == 8 && UNSIGNED_BYTES) {
        UNROLL
        for (int j = 0; j < 8; j++) step->q[j] ^= SIGNS;
    }
}

INLINE float group_scale(const Matrix *matrix, int row, int column) {
    size_t index = (size_t)row * (size_t)matrix->cols + (size_t)column;
    float scale;
    memcpy(&scale, matrix->scales + (index >> matrix->group_bits) * sizeof scale, sizeof scale);
    return scale;
}

INLINE float ragged_weight(const Matrix *matrix, int row, int column) {
    int8_t q = (int8_t)matrix->data[(size_t)row * (size_t)matrix->cols + (size_t)column];
    return (float)q * group_scale(matrix, row, column);
}

// The exact value of one of a step's 32 columns.
INLINE vf widen_column(const Step *step, Type type, int column) {
    vu q = step->q[column / 4] ^ (LAYOUTS[type].bits == 8 && !UNSIGNED_BYTES ? SIGNS : 0);
    vf level = to_floats((vi)(q >> column % 4 * 8 & 255) - LAYOUTS[type].zero);
    vf weight = level * step->scale[type == Q6_K && column >= 16];
    return LAYOUTS[type].has_minimum ? weight + step->minimum : weight;
}

static void widen(float *out, const Matrix *matrix, int row) {
    Type type = matrix->type;
    const uint8_t *p = matrix->data + (size_t)row * row_bytes(matrix);
    if (type == F32) memcpy(out, p, row_bytes(matrix));
    for (int c = 0; type == Q8_RAGGED && c < matrix->cols; c++) out[c] = ragged_weight(matrix, row, c);
    for (int c = 0; (type == F16 || type == BF16) && c < matrix->cols; c += LANES, p += sizeof(vu16)) {
        vu16 x = {0};
        if (matrix->cols - c >= LANES)
            memcpy(&x, p, sizeof x);
        else
            memcpy(&x, p, (size_t)(matrix->cols - c) * 2);
        store_some(out + c, type == F16 ? load_halves(&x) : (vf)(__builtin_convertvector(x, vu) << 16),
                   matrix->cols - c);
    }

    // With a stride of 0 every lane holds this row. Spread its columns back over the lanes.
    Shared shared = {0};
    for (int c = 0; has_blocks(type) && c < matrix->cols; c += TILE) {
        Step step = {0};
        int columns = LAYOUTS[type].columns;
        unpack(&step, &shared, type, p + (size_t)(c / columns) * (size_t)LAYOUTS[type].bytes, 0,
               (unsigned)(c % columns / TILE));
        if (type == Q8_GROUPS) step.scale[0] = splat(group_scale(matrix, row, c));
        UNROLL
        for (int j = 0; j < TILE; j++) out[c + j] = widen_column(&step, type, j)[0];
    }
}
