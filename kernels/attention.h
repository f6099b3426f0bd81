// Attention over one segment of the cache, for several queries at a time:
//   scores = Q K^T,  weights = e^(scale * scores - max),  sum = weights V.
// Both products are the same small loop. Keys and values are read once for all the queries.

// The rows of Q, of the scores and of the sums all have this stride, which the compiler can then
// fold into its addresses. The extra lanes keep rows out of each other's cache sets.
enum { ROW = 512 + 16, SPAN = 2 * LANES };

INLINE vf load_cached(const uint8_t *p, size_t index, bool half) {
    return half ? load_halves(p + 2 * index) : load(p + 4 * index);
}

INLINE void add_row(vf sums[][2], const float *a, int n, const uint8_t *b, size_t index, int vectors,
                    bool half) {
    vf row[2];
    UNROLL
    for (int v = 0; v < vectors; v++) row[v] = load_cached(b, index + (size_t)v * LANES, half);
    UNROLL
    for (int i = 0; i < n; i++) UNROLL
    for (int v = 0; v < vectors; v++) sums[i][v] = vfma(splat(a[(size_t)i * ROW]), row[v], sums[i][v]);
}

// out [n][vectors * LANES] = a [n][depth] times b [depth][vectors * LANES], whose rows are `stride` apart.
INLINE void small_product(float *out, const float *a, int n, const uint8_t *b, size_t stride, int depth,
                          int vectors, bool half, Prefetch *next) {
    vf sums[QUERIES][2];
    UNROLL
    for (int i = 0; i < n; i++) sums[i][0] = sums[i][1] = splat(0);
    size_t k = 0;
    for (; n <= 4 && k + 4 <= (size_t)depth; k += 4) { // few queries: bound by memory, and by the loop itself
        prefetch(next, (4 * sizeof(vf) * (size_t)vectors / (half ? 2 : 1) + LINE - 1) / LINE);
        UNROLL
        for (size_t j = 0; j < 4; j++) add_row(sums, a + k + j, n, b, (k + j) * stride, vectors, half);
    }
    for (; k < (size_t)depth; k++) {
        prefetch(next, half ? 1 : 2);
        add_row(sums, a + k, n, b, k * stride, vectors, half);
    }
    UNROLL
    for (int i = 0; i < n; i++) UNROLL
    for (int v = 0; v < vectors; v++) store(out + (size_t)i * ROW + (size_t)v * LANES, sums[i][v]);
}

INLINE size_t element_bytes(bool half) { return half ? 2 : 4; }

INLINE uint8_t *key_at(Segment segment, int slot) {
    return segment.data +
           (size_t)(slot / PAGE * PAGE * segment.head_dim + slot % PAGE) * element_bytes(segment.half);
}

INLINE uint8_t *value_at(Segment segment, int slot) {
    return segment.data + (size_t)((SEGMENT + slot) * segment.head_dim) * element_bytes(segment.half);
}

static void remember(Segment segment, int slot, const float *k, const float *v) {
    uint8_t *key = key_at(segment, slot);
    size_t head_dim = (size_t)segment.head_dim;
    uint16_t k_halves[ROW], v_halves[ROW];
    for (int d = 0; segment.half && d < segment.head_dim; d += LANES) {
        store_halves(k_halves + d, load_some(k + d, segment.head_dim - d, 0));
        store_halves(v_halves + d, load_some(v + d, segment.head_dim - d, 0));
    }
    if (segment.half)
        for (size_t d = 0; d < head_dim; d++) ((uint16_t *)key)[d * PAGE] = k_halves[d];
    else
        for (size_t d = 0; d < head_dim; d++) ((float *)key)[d * PAGE] = k[d];
    memcpy(value_at(segment, slot), segment.half ? (const void *)v_halves : v,
           head_dim * element_bytes(segment.half));
}

// Both write whole vectors, so a little past `to` or head_dim.
INLINE void score_keys(float *scores, const float *q, int n, Segment segment, int from, int to,
                       Prefetch *next) {
    for (int slot = from / SPAN * SPAN; slot < to; slot += SPAN)
        small_product(scores + slot, q, n, key_at(segment, slot), PAGE, segment.head_dim, 2, segment.half,
                      next);
}

INLINE void sum_values(float *sums, const float *weights, int n, Segment segment, int from, int to,
                       Prefetch *next) {
    size_t stride = (size_t)segment.head_dim;
    for (int d = 0; d < segment.head_dim; d += SPAN) {
        const uint8_t *values = value_at(segment, from) + (size_t)d * element_bytes(segment.half);
        if (segment.head_dim - d > LANES)
            small_product(sums + d, weights + from, n, values, stride, to - from, 2, segment.half, next);
        else
            small_product(sums + d, weights + from, n, values, stride, to - from, 1, segment.half, next);
    }
}

static void score(float scores[SEGMENT], const Query *query, Segment segment) {
    Prefetch nothing = {0};
    score_keys(scores, query->q, 1, segment, query->from, query->to, &nothing);
}

// Two sums of weights e^(score - max) join by moving both to the higher max.
INLINE void merge_sum(Partial *into, float max, float total, const float *sum, int head_dim) {
    bool is_first = into->total == 0, is_higher = is_first || max > into->max;
    vf shrink = power_of_two(splat(is_first ? -INFINITY : -fabsf(max - into->max) * LOG2_E));
    vf old = is_higher ? shrink : splat(1), new = is_higher ? splat(1) : shrink;
    for (int d = 0; d < head_dim; d += LANES)
        store(into->sum + d, is_first ? load(sum + d) : vfma(load(into->sum + d), old, load(sum + d) * new));
    into->total = into->total * old[0] + total * new[0];
    if (is_higher) into->max = max;
}

static void merge(Partial *into, const Partial *from, int head_dim) {
    if (from->total != 0) merge_sum(into, from->max, from->total, from->sum, head_dim);
}

// Turns scores [from, to) into weights, with 0 for the keys that this query cannot see.
INLINE float weigh(float *max, float *scores, const Query *query, int from, int to, float scale) {
    from = from / LANES * LANES, to = (to + LANES - 1) / LANES * LANES;
    vi lane;
    UNROLL
    for (int i = 0; i < LANES; i++) lane[i] = i;
    vf highest = splat(-INFINITY), total = {0};
    for (int slot = from; slot < to; slot += LANES) {
        vf s = load(scores + slot);
        if (slot < query->from || slot + LANES > query->to) {
            s = choose((lane >= query->from - slot) & (lane < query->to - slot), s, splat(-INFINITY));
            store(scores + slot, s);
        }
        highest = larger(highest, s);
    }
    float top = max_lanes(highest);
    for (int slot = from; slot < to; slot += LANES) {
        vf weight = power_of_two((load(scores + slot) - top) * (scale * LOG2_E));
        store(scores + slot, weight);
        total += weight;
    }
    *max = top * scale;
    return sum_lanes(total);
}

INLINE void attend_some(const Query *queries, int n, Segment segment, float scale, Ahead ahead,
                        bool is_cold) {
    _Alignas(LINE) float rows[QUERIES][ROW], scores[QUERIES][ROW], max[QUERIES], total[QUERIES];
    int from = SEGMENT, to = 0;
    for (int i = 0; i < n; i++) {
        for (int d = 0; d < segment.head_dim; d += LANES)
            store(rows[i] + d, load_some(queries[i].q + d, segment.head_dim - d, 0));
        from = queries[i].from < from ? queries[i].from : from;
        to = queries[i].to > to ? queries[i].to : to;
    }
    const uint8_t *values = value_at(segment, from);
    Prefetch next = prefetch_start((Ahead){values, is_cold ? (size_t)(value_at(segment, to) - values) : 0});
    score_keys(scores[0], rows[0], n, segment, from, to, &next);

    next = prefetch_start(ahead);
    for (int i = 0; i < n; i++)
        prefetch(&next, 16), total[i] = weigh(&max[i], scores[i], &queries[i], from, to, scale);
    sum_values(rows[0], scores[0], n, segment, from, to, &next);
    for (int i = 0; i < n; i++) merge_sum(queries[i].result, max[i], total[i], rows[i], segment.head_dim);
}

INLINE void attend_as(const Query *queries, int count, Segment segment, float scale, Ahead ahead) {
    for (int done = 0, n; done < count; done += n) {
        int left = count - done;
        n = left >= QUERIES ? QUERIES : left >= 6 && QUERIES > 6 ? 6 : left >= 4 ? 4 : left;
        Ahead next = n == left ? ahead : (Ahead){0};
        if (n == 1)
            attend_some(queries + done, 1, segment, scale, next, !done);
        else if (n == 2)
            attend_some(queries + done, 2, segment, scale, next, !done);
        else if (n == 3)
            attend_some(queries + done, 3, segment, scale, next, !done);
        else if (n == QUERIES)
            attend_some(queries + done, QUERIES, segment, scale, next, !done);
        else if (n == 4)
            attend_some(queries + done, 4, segment, scale, next, !done);
        else if (QUERIES > 6)
            attend_some(queries + done, QUERIES / 2, segment, scale, next, !done);
    }
}

static void attend(const Query *queries, int count, Segment segment, float scale, Ahead ahead) {
    if (segment.half)
        attend_as(queries, count, (Segment){segment.data, segment.head_dim, true}, scale, ahead);
    else
        attend_as(queries, count, (Segment){segment.data, segment.head_dim, false}, scale, ahead);
}
