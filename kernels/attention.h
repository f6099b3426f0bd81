// Attention over one segment of the cache, for several queries at a time:
//   scores = Q K^T,  weights = e^(scale * scores - max),  sum = weights V.
// Both products are the same small loop. Keys and values are read once for all the queries.
//
// In a narrow cache all four factors are 16-bit integers, each vector with a scale. That is a little
// more exact than f16, and a lane multiplies two of them at once.

// The rows of Q, of the scores and of the sums all have this stride, which the compiler can then
// fold into its addresses. The extra lanes keep rows out of each other's cache sets.
enum { ROW = 512 + 16, SPAN = 2 * LANES };

// A dot product is at most the product of two lengths, so with these it fits in 32 bits. A column of
// 256 values is at most 16 times as long as one value.
enum { KEY_LENGTH = 32700, VALUE_LENGTH = 8190, WEIGHTS_LENGTH = 16300 };
_Static_assert(SEGMENT <= 16 * 16, "a longer segment needs shorter values or weights");

// The scale at which a vector with this sum of squares is `length` long.
INLINE float scale_for(vf squares, float length) { return sqrtf(sum_lanes(squares) + 1e-36f) * (1 / length); }

// Rounds x [n] / scale to int16, in whole vectors. `out` may be x.
INLINE void round_to_shorts(void *out, const float *x, int n, float scale) {
    vf inverse = splat(1 / scale);
    for (int i = 0; i < n; i += LANES) {
        vu16 whole = __builtin_convertvector((vu)vfma(load(x + i), inverse, splat(ROUNDER)), vu16);
        memcpy((uint16_t *)out + i, &whole, sizeof whole);
    }
}

// Copies one head into a row, and returns the scale that it will have in the cache's form.
INLINE float load_head(float row[ROW], const float *x, Segment segment, float length) {
    vf squares = {0};
    for (int d = 0; d < segment.head_dim; d += LANES) {
        vf v = load_some(x + d, segment.head_dim - d, 0);
        store(row + d, v), squares = vfma(v, v, squares);
    }
    return segment.narrow ? scale_for(squares, length) : 1;
}

// ---- The cache

INLINE float *key_scales(Segment segment) { return (float *)segment.data; }
INLINE float *value_scales(Segment segment) { return key_scales(segment) + SEGMENT; }

// The first word of a slot's key. Each further one is a PAGE on.
INLINE float *key_at(Segment segment, int slot) {
    return (float *)(segment.data + key_bytes(segment, slot / PAGE)) + slot % PAGE;
}

// Row `index` of the values: one slot, or two interleaved.
INLINE float *values_at(Segment segment, int index) {
    return key_at(segment, SEGMENT) + (size_t)index * (size_t)segment.head_dim;
}

static void remember(Segment segment, int slot, const float *k, const float *v) {
    _Alignas(LINE) float key[ROW], value[ROW];
    float key_scale = load_head(key, k, segment, KEY_LENGTH),
          value_scale = load_head(value, v, segment, VALUE_LENGTH);
    if (segment.narrow) round_to_shorts(key, key, segment.head_dim, key_scale);
    float *words = key_at(segment, slot);
    for (size_t i = 0; i < (size_t)words_for(segment, segment.head_dim); i++)
        memcpy(words + i * PAGE, key + i, sizeof *key);
    if (!segment.narrow) {
        memcpy(values_at(segment, slot), value, (size_t)segment.head_dim * sizeof *value);
        return;
    }
    round_to_shorts(value, value, segment.head_dim, value_scale);
    uint16_t *pairs = (uint16_t *)values_at(segment, slot / 2) + slot % 2;
    for (size_t d = 0; d < (size_t)segment.head_dim; d++)
        memcpy(pairs + 2 * d, (uint16_t *)value + d, sizeof *pairs);
    // A bad value spoils its score instead, which only the queries that see it will use.
    key_scales(segment)[slot] = isfinite(value_scale) ? key_scale : NAN;
    value_scales(segment)[slot] = isfinite(value_scale) ? value_scale : 0;
}

// ---- The two products

INLINE void add_row(Dot sums[][2], const float *a, int n, const float *b, int vectors, bool narrow) {
    vf row[2];
    UNROLL
    for (int v = 0; v < vectors; v++) row[v] = load(b + (size_t)v * LANES);
    UNROLL
    for (int i = 0; i < n; i++) UNROLL
    for (int v = 0; v < vectors; v++) {
        vu word = splat_word(a + (size_t)i * ROW);
        if (narrow)
            sums[i][v] = dot_shorts(sums[i][v], (vu)row[v], word);
        else
            sums[i][v].sum = (vi)vfma((vf)word, row[v], (vf)sums[i][v].sum);
    }
}

// Keys or values as a matrix of words [depth][width], cut into pages of PAGE columns.
typedef struct {
    const float *words;
    int depth, width;
    size_t row_stride, page_stride;
    const float *scales; // [width] or NULL
} Cached;

// `vectors` vectors of the product's columns, from `column` on.
INLINE void multiply_columns(float *out, const float *a, int n, const Cached *b, size_t column, int vectors,
                             bool narrow, Prefetch *next) {
    const float *row = b->words + column / PAGE * b->page_stride + column % PAGE, *end = a + b->depth;
    Dot sums[QUERIES][2];
    UNROLL
    for (int i = 0; i < n; i++) sums[i][0] = sums[i][1] = (Dot){0};
    for (; a + 4 <= end; a += 4) {
        prefetch(next, 4 * sizeof(vf) * (size_t)vectors, false);
        UNROLL
        for (size_t j = 0; j < 4; j++, row += b->row_stride) add_row(sums, a + j, n, row, vectors, narrow);
    }
    for (; a < end; a++, row += b->row_stride) add_row(sums, a, n, row, vectors, narrow);
    UNROLL
    for (int v = 0; v < vectors; v++, column += LANES) {
        vf scale = b->scales ? load(b->scales + column) : splat(1);
        UNROLL
        for (size_t i = 0; i < (size_t)n; i++)
            store(out + i * ROW + column,
                  narrow ? to_floats(shorts_total(sums[i][v])) * scale : (vf)sums[i][v].sum);
    }
}

INLINE void multiply_rows(float *out, const float *a, int n, Cached b, bool narrow, Prefetch *next) {
    size_t column = 0;
    for (; column + LANES < (size_t)b.width; column += SPAN)
        multiply_columns(out, a, n, &b, column, 2, narrow, next);
    if (column < (size_t)b.width) multiply_columns(out, a, n, &b, column, 1, narrow, next);
}

// out [count][width] = a [count][depth] times b, in whole vectors, so a little past the width.
INLINE void multiply_cached_as(float *out, const float *a, int count, const Cached *b, bool narrow,
                               Prefetch *ahead) {
    Prefetch next = *ahead;
    for (int n; count > 0; count -= n, out += (size_t)n * ROW, a += (size_t)n * ROW) {
        if (count == QUERIES)
            multiply_rows(out, a, n = QUERIES, *b, narrow, &next);
        else if (count >= 4)
            multiply_rows(out, a, n = 4, *b, narrow, &next);
        else if (count == 3)
            multiply_rows(out, a, n = 3, *b, narrow, &next);
        else if (count == 2)
            multiply_rows(out, a, n = 2, *b, narrow, &next);
        else
            multiply_rows(out, a, n = 1, *b, narrow, &next);
    }
    *ahead = next;
}

// Not inlined, so that it gets the registers to itself.
__attribute__((noinline)) static void multiply_cached(float *out, const float *a, int count, const Cached *b,
                                                      bool narrow, Prefetch *next) {
    narrow ? multiply_cached_as(out, a, count, b, true, next)
           : multiply_cached_as(out, a, count, b, false, next);
}

INLINE void score_keys(float *scores, const float *q, int n, Segment segment, int from, int to,
                       Prefetch *next) {
    int words = words_for(segment, segment.head_dim);
    from = from / PAGE * PAGE;
    Cached keys = {key_at(segment, from),
                   .depth = words,
                   .width = to - from,
                   .row_stride = PAGE,
                   .page_stride = (size_t)words * PAGE,
                   .scales = segment.narrow ? key_scales(segment) + from : NULL};
    multiply_cached(scores + from, q, n, &keys, segment.narrow, next);
}

static void score(float scores[SEGMENT], const Query *query, Segment segment) {
    float row[ROW], scale = load_head(row, query->q, segment, KEY_LENGTH);
    if (segment.narrow) round_to_shorts(row, row, segment.head_dim, scale);
    score_keys(scores, row, 1, segment, query->from, query->to, &(Prefetch){0});
    for (int slot = query->from; slot < query->to; slot++) scores[slot] *= scale;
}

// ---- The softmax

// Two sums of weights e^(score - max) join by moving both to the higher max.
INLINE void merge_sum(Partial *into, float max, float total, const float *sum, float scale, int head_dim) {
    bool is_first = into->total == 0, is_higher = is_first || max > into->max;
    vf shrink = power_of_two(splat(is_first ? -INFINITY : -fabsf(max - into->max) * LOG2_E));
    vf old = is_higher ? shrink : splat(1), new = is_higher ? splat(1) : shrink;
    for (int d = 0; d < head_dim; d += LANES)
        store(into->sum + d,
              vfma(is_first ? splat(0) : load(into->sum + d), old, load(sum + d) * scale * new));
    into->total = into->total * old[0] + total * new[0];
    if (is_higher) into->max = max;
}

static void merge(Partial *into, const Partial *from, int head_dim) {
    if (from->total != 0) merge_sum(into, from->max, from->total, from->sum, 1, head_dim);
}

// Sets the scores [from, to) that this query cannot see to -infinity, and returns the highest.
INLINE float mask_scores(float *scores, const Query *query, int from, int to) {
    vi lane = lane_numbers();
    vf highest = splat(-INFINITY);
    for (int slot = from; slot < to; slot += LANES) {
        vf s = load(scores + slot);
        if (slot < query->from || slot + LANES > query->to) {
            s = choose((lane >= query->from - slot) & (lane < query->to - slot), s, splat(-INFINITY));
            store(scores + slot, s);
        }
        highest = larger(highest, s);
    }
    return max_lanes(highest);
}

// Turns scores into weights, and returns their total. The weights take on the values' scales.
INLINE float weigh(float *scores, float *weights_scale, Segment segment, int from, int to, float max,
                   float scale) {
    vf total = {0}, squares = {0};
    for (int slot = from; slot < to; slot += LANES) {
        vf weight = power_of_two((load(scores + slot) - max) * (scale * LOG2_E));
        total += weight;
        if (segment.narrow) weight *= load(value_scales(segment) + slot);
        store(scores + slot, weight), squares = vfma(weight, weight, squares);
    }
    *weights_scale = segment.narrow ? scale_for(squares, WEIGHTS_LENGTH) : 1;
    return sum_lanes(total);
}

// Each step is a loop of its own over the queries, so that their chains of latencies overlap.
INLINE void attend_some(const Query *queries, int n, Segment segment, float scale, Ahead ahead,
                        bool is_cold) {
    _Alignas(LINE) float rows[QUERIES][ROW], scores[QUERIES][ROW];
    float score_scale[QUERIES], sum_scale[QUERIES], max[QUERIES], total[QUERIES];
    int from = SEGMENT, to = 0;
    for (int i = 0; i < n; i++) {
        score_scale[i] = load_head(rows[i], queries[i].q, segment, KEY_LENGTH);
        from = queries[i].from < from ? queries[i].from : from;
        to = queries[i].to > to ? queries[i].to : to;
    }
    for (int i = 0; i < n; i++) {
        if (segment.narrow) round_to_shorts(rows[i], rows[i], segment.head_dim, score_scale[i]);
        score_scale[i] *= scale;
    }
    int first = segment.narrow ? from / 2 : from;
    Cached values = {values_at(segment, first), .depth = words_for(segment, to) - first,
                     .width = segment.head_dim, .row_stride = (size_t)segment.head_dim, .page_stride = PAGE};
    size_t value_bytes = (size_t)values.depth * values.row_stride * sizeof(float);
    Prefetch next = prefetch_start((Ahead){(const uint8_t *)values.words, is_cold ? value_bytes : 0});
    score_keys(scores[0], rows[0], n, segment, from, to, &next);

    next = prefetch_start(ahead);
    from = from / LANES * LANES, to = (to + LANES - 1) / LANES * LANES;
    for (int i = 0; i < n; i++) max[i] = mask_scores(scores[i], &queries[i], from, to);
    for (int i = 0; i < n; i++) {
        prefetch(&next, (size_t)16 * LINE, false);
        total[i] = weigh(scores[i], &sum_scale[i], segment, from, to, max[i], score_scale[i]);
    }
    for (int i = 0; i < n && segment.narrow; i++)
        round_to_shorts(scores[i] + from / 2, scores[i] + from, to - from, sum_scale[i]);
    multiply_cached(rows[0], scores[0] + first, n, &values, segment.narrow, &next);
    for (int i = 0; i < n; i++)
        merge_sum(queries[i].result, max[i] * score_scale[i], total[i], rows[i], sum_scale[i],
                  segment.head_dim);
}

INLINE void attend_as(const Query *queries, int count, Segment segment, float scale, Ahead ahead) {
    for (int done = 0; done < count; done += QUERIES) {
        bool is_last = count - done <= QUERIES;
        attend_some(queries + done, is_last ? count - done : QUERIES, segment, scale,
                    is_last ? ahead : (Ahead){0}, !done);
    }
}

static void attend(const Query *queries, int count, Segment segment, float scale, Ahead ahead) {
    if (segment.narrow)
        attend_as(queries, count, (Segment){segment.data, segment.head_dim, true}, scale, ahead);
    else
        attend_as(queries, count, (Segment){segment.data, segment.head_dim, false}, scale, ahead);
}
