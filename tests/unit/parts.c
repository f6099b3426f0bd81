// RoPE, the kernels, the sampler and the team of threads, each alone.
#include "base/team.h"
#include "kernels/kernels.h"
#include "tests/unit/unit.h"

#include <stdatomic.h>
#include <stdio.h>

static void expect_rotation(ph_pairing pairing, const double *want) {
    float head[8] = {1, 2, 3, 4, 5, 6, 7, 8};
    ph_complex row[2];
    ph_rope rope = ph_rope_plain(4, pairing, 1e4);
    ph_rope_table(row, &rope, 2, 1, 1);
    ph_rope_rotate(head, row, 4, pairing);
    for (int i = 0; i < 8; i++) EXPECT_NEAR(head[i], i < 4 ? want[i] : i + 1, 1e-5);
}

void rope_values(const char *unused) {
    (void)unused;
    expect_rotation(PH_ADJACENT, (double[]){-1.14264, 1.92208, 2.95985, 4.02980});
    expect_rotation(PH_HALVES, (double[]){-1.98411, 1.95990, 2.46238, 4.01980});

    ph_complex rows[2][64];
    ph_rope rope = ph_rope_plain(128, PH_HALVES, 5e5);
    ph_rope_table(rows[0], &rope, 258, 256, 2); // bf16 cannot tell these two apart
    EXPECT_NEAR(rows[0][0].re, -0.039791, 1e-6), EXPECT_NEAR(rows[1][0].re, 0.819306, 1e-6);
    ph_rope_table(rows[0], &rope, 131072, 131071, 1);
    for (int i = 0; i < 64; i++) {
        double angle = 131071 * exp(-i / 64.0 * log(5e5));
        EXPECT_NEAR(rows[0][i].re, cos(angle), 1e-6), EXPECT_NEAR(rows[0][i].im, sin(angle), 1e-6);
    }
    EXPECT(!ph_rope_problem(&rope));
    rope.dims = 7;
    EXPECT(ph_rope_problem(&rope));
}

// Every byte 0x80, so weights of -128 where the type has them, against activations whose sum overflows f16.
static void check_large_products(const Kernels *k, Type type) {
    enum { COLS = 256 };
    Matrix matrix = {.type = type, .rows = TILE, .cols = COLS};
    size_t scale_at = type == Q6_K ? 208 : 0;
    for (int fill = 0x80; fill <= 0xFF; fill += 0x7F) {
        uint8_t *data = memset(scratch(matrix_bytes(&matrix), 1), fill, matrix_bytes(&matrix));
        for (size_t at = 0; at < matrix_bytes(&matrix); at += (size_t)LAYOUTS[type].bytes)
            for (size_t i = 0; i <= LAYOUTS[type].has_minimum; i++)
                memcpy(data + at + scale_at + 2 * i, &(uint16_t){0x3800}, 2);
        matrix.data = data;
        float x[COLS], weights[COLS];
        double want = 0, size = 0;
        k->widen(weights, &matrix, 0);
        for (int i = 0; i < COLS; i++)
            x[i] = i < 200 ? 3000 : -3000, want += (double)x[i] * weights[i],
            size += fabs(3000.0 * weights[i]);
        uint8_t *packed = scratch(COLS / TILE, sizeof(Packet));
        k->pack((Packing){packed, BYTES, 1, false}, 0, x, COLS / TILE, false);
        const float *sums =
            k->multiply(scratch(TILE, sizeof(float)), &matrix, 0, BYTES, packed, 1, &(Ahead){0});
        EXPECT(size > 0);
        for (int r = 0; r < TILE; r++) EXPECT_NEAR(sums[r], want, 1e-6 * size);
    }
}

static void check_activations(const Kernels *k) {
    for (int gelu = 0; gelu < 2; gelu++) {
        float gate[TILE], up[TILE], x[TILE];
        for (int i = 0; i < TILE; i++)
            x[i] = gate[i] = i < 2 ? (float)(200 * i - 100) : (float)(i - 9) / 2, up[i] = 1;
        k->activate(gate, gate, up, 1, 17, gelu);
        for (int i = 0; i < 17; i++) {
            double g = x[i], want = gelu ? g / 2 * (1 + tanh(sqrt(2 / M_PI) * (g + 0.044715 * g * g * g)))
                                         : g / (1 + exp(-g));
            EXPECT_NEAR(gate[i], want, 1e-6);
        }
        EXPECT(gate[17] == 0);
    }
    float terms[2];
    EXPECT(k->exponentiate(terms, (float[]){0, -INFINITY}, 2, 0, 1) == 1 && terms[0] == 1 && terms[1] == 0);
    EXPECT(isnan(k->max((float[]){1, NAN, 2}, 3)) && isnan(k->max((float[]){1, INFINITY}, 2)) &&
           k->max((float[]){-3, -2}, 2) == -2);
}

// The portable f16 conversions are our own, so they are held to the processor's.
static void check_halves(const Kernels *k, const Kernels *best) {
    enum { ALL = 1 << 16 };
    uint16_t *halves = scratch(ALL, sizeof *halves);
    float *a = scratch(ALL, sizeof *a), *b = scratch(ALL, sizeof *b);
    for (int i = 0; i < ALL; i++) halves[i] = (uint16_t)i;
    Matrix matrix = {.type = F16, .rows = 1, .cols = ALL, .data = (uint8_t *)halves};
    k->widen(a, &matrix, 0), best->widen(b, &matrix, 0);
    for (int i = 0; i < ALL; i++) EXPECT(a[i] == b[i] || (isnan(a[i]) && isnan(b[i])));

    for (int i = 0; i < 2 * 0x7BFF; i++) { // a Q4_0 block's scale is its largest weight over -8
        float tie = (b[i / 2] + b[i / 2 + 1]) / 2, block[TILE] = {i % 2 ? -8 * tie : 8.0016f * tie};
        uint8_t one[18], other[18];
        k->quantize(one, Q4_0, block, TILE), best->quantize(other, Q4_0, block, TILE);
        EXPECT(memcmp(one, other, 2) == 0);
    }
}

typedef enum { ORDINARY, LARGEST_SUMS, OUTLIERS, SINK, PAST_F16, ZEROS_ONLY, HEAD_CASES } HeadCase;

// Number d of a slot's key or value. The query is slot 3's key.
static float head_number(HeadCase kind, int slot, int d, bool is_value, uint64_t *seed) {
    float x = (float)next_random(seed);
    if (kind == LARGEST_SUMS) return d == 1 ? -3 : 0;
    if (kind == OUTLIERS) return d == 2 ? 40 + x / 10 : x;
    if (kind == SINK) return slot != 3 ? x : is_value ? x / 100 : 1.5f * x;
    return kind == ZEROS_ONLY ? 0 : kind == PAST_F16 && is_value ? 1e9f * x : x;
}

// The 16-bit cache against float64. The slots that the query cannot see hold NaN.
static void check_narrow_attention(const Kernels *k, HeadCase kind, int head_dim, Range seen) {
    Segment segment = {.head_dim = head_dim, .narrow = true};
    segment.data = scratch(segment_bytes(segment) + PAGE * sizeof(float), 1);
    float(*keys)[128] = scratch(SEGMENT, sizeof *keys), (*values)[128] = scratch(SEGMENT, sizeof *values);
    uint64_t seed = 7;
    for (int slot = 0; slot < SEGMENT; slot++) {
        for (int d = 0; d < head_dim; d++) {
            keys[slot][d] = head_number(kind, slot, d, false, &seed);
            values[slot][d] =
                slot < seen.from || slot >= seen.to ? NAN : head_number(kind, slot, d, true, &seed);
        }
        k->remember(segment, slot, keys[slot], values[slot]);
    }

    double scale = 1 / sqrt(head_dim), total = 0, want[128] = {0}, size = 0, error = 0;
    for (int slot = seen.from; slot < seen.to; slot++) {
        double score = 0;
        for (int d = 0; d < head_dim; d++) score += (double)keys[3][d] * keys[slot][d] * scale;
        total += exp(score);
        for (int d = 0; d < head_dim; d++) want[d] += exp(score) * values[slot][d];
    }
    Query query = {keys[3], seen.from, seen.to, scratch(partial_bytes(head_dim), 1)};
    k->attend(&query, 1, segment, (float)scale, (Ahead){0});
    for (int d = 0; d < head_dim; d++)
        size += pow(want[d] / total, 2),
            error += pow(query.result->sum[d] / query.result->total - want[d] / total, 2);
    EXPECT_NEAR(sqrt(error), 0, 1e-3 * sqrt(size));

    query.to = SEGMENT, query.result->total = 0;
    k->attend(&query, 1, segment, (float)scale, (Ahead){0});
    EXPECT(isnan(query.result->total) == (seen.to < SEGMENT));
}

void kernel_corners(const char *unused) {
    (void)unused;
    for (int i = 0; kernels_available(i); i++) {
        for (Type type = Q8_0; type <= Q6_K; type++) check_large_products(kernels_available(i), type);
        check_activations(kernels_available(i));
        check_halves(kernels_available(i), kernels_available(0));
        for (HeadCase kind = 0; kind < HEAD_CASES; kind++) {
            check_narrow_attention(kernels_available(i), kind, 128, (Range){0, SEGMENT});
            check_narrow_attention(kernels_available(i), kind, 21, (Range){3, 77});
        }
    }
}

// Draws 20,000 times, after noting token 0, and compares each token's share.
static void expect_shares(ph_sampling settings, const float *logits, const double *want, int count) {
    enum { DRAWS = 20000 };
    int drawn[4] = {0};
    settings.seed = 5;
    ph_sampler *sampler = ph_sampler_new(count, &settings, &(ph_error){0});
    ph_sampler_note(sampler, 0);
    for (int i = 0; i < DRAWS; i++) {
        int32_t id = ph_sample(sampler, logits);
        EXPECT(id >= 0 && id < count);
        drawn[id]++;
    }
    for (int id = 0; id < count; id++)
        EXPECT_NEAR((double)drawn[id] / DRAWS, want[id], want[id] > 0 && want[id] < 1 ? 0.012 : 0);
    ph_sampler_free(sampler);
}

// Top-k and top-p against ranks counted the slow way, on logits with many ties.
static void check_filters(uint64_t *seed) {
    enum { N = 300 };
    float logits[N];
    int k = 1 + (int)(40 * (next_random(seed) + 1)), rank[N] = {0}, reach = 0;
    double p = 0.5 + 0.45 * next_random(seed), by_rank[N], total = 0;
    for (int i = 0; i < N; i++) logits[i] = (float)rint(12 * next_random(seed)) / 8;
    for (int i = 0; i < N; i++) {
        for (int j = 0; j < N; j++) rank[i] += logits[j] > logits[i] || (logits[j] == logits[i] && j < i);
        by_rank[rank[i]] = exp((double)logits[i]), total += rank[i] < k ? by_rank[rank[i]] : 0;
    }
    int nucleus = 0;
    for (double sum = 0; sum <= p * total;) sum += by_rank[nucleus++];
    ph_sampler *sampler = ph_sampler_new(
        N, &(ph_sampling){.temperature = 1, .top_k = k, .top_p = (float)p, .seed = 1}, &(ph_error){0});
    for (int i = 0; i < 1500; i++) reach = max_int(reach, rank[ph_sample(sampler, logits)] + 1);
    EXPECT_NEAR(reach, nucleus, 0);
    ph_sampler_free(sampler);
}

void sampling(const char *unused) {
    (void)unused;
    const float three[] = {logf(0.5f), logf(0.3f), logf(0.2f)}, flat[] = {2, 2, 2, 2}, steep[] = {1, 12, 11};
    expect_shares((ph_sampling){.temperature = 1}, three, (double[]){0.5, 0.3, 0.2}, 3);
    expect_shares((ph_sampling){.temperature = 1, .top_p = 0.6f}, three, (double[]){0.625, 0.375, 0}, 3);
    expect_shares((ph_sampling){.temperature = 1, .top_k = 2}, three, (double[]){0.625, 0.375, 0}, 3);
    expect_shares((ph_sampling){.temperature = 1, .min_p = 0.5f}, three, (double[]){0.625, 0.375, 0}, 3);
    expect_shares((ph_sampling){.temperature = 1, .top_k = 2, .top_p = 0.6f}, three, (double[]){1, 0, 0}, 3);
    expect_shares((ph_sampling){.temperature = 0.5f}, three, (double[]){25 / 38.0, 9 / 38.0, 4 / 38.0}, 3);
    expect_shares((ph_sampling){.temperature = 1, .repeat_penalty = 2}, three,
                  (double[]){1 / 3.0, 0.4, 4 / 15.0}, 3);
    expect_shares((ph_sampling){.repeat_penalty = 2}, flat, (double[]){0, 1, 0, 0}, 4);
    expect_shares((ph_sampling){.temperature = 1}, (float[]){-INFINITY, 0, 0}, (double[]){0, 0.5, 0.5}, 3);
    for (int i = 0; i < 2; i++) {
        expect_shares((ph_sampling){.temperature = 1, .top_p = (float)i}, flat,
                      (double[]){0.25, 0.25, 0.25, 0.25}, 4);
        expect_shares((ph_sampling){.temperature = 1, .top_p = i ? 0.1f : 1e-9f}, flat,
                      (double[]){1, 0, 0, 0}, 4);
    }
    const float cold[] = {1e-4f, 2e-38f, 0};
    for (int i = 0; i < COUNT(cold); i++)
        expect_shares((ph_sampling){.temperature = cold[i], .top_p = 0.9f}, steep, (double[]){0, 1, 0}, 3);

    const float refused[] = {-0.1f, 1.5f, NAN};
    for (int i = 0; i < COUNT(refused); i++)
        EXPECT(!ph_sampler_new(4, &(ph_sampling){.top_p = refused[i]}, &(ph_error){0}));
    EXPECT(!ph_sampler_new(4, &(ph_sampling){.temperature = 1}, &(ph_error){0})); // a state of 0 would stay 0
    uint64_t seed = 9;
    for (int i = 0; i < 20; i++) check_filters(&seed);
}

enum { MOST_ITEMS = 200 };

// Member 0 starts only once the others have run out.
static void take_items(Member *me, void *context) {
    atomic_int *times_taken = context;
    for (int count = 0; count <= MOST_ITEMS; count += 1 + count / 4) {
        Range share = team_deal(me, count);
        int done = 0;
        for (int turn = 0; turn < 2; turn++) {
            team_wait(me);
            for (int i; turn == (me->index == 0) && (i = team_take(me)) >= 0; done++) times_taken[i]++;
        }
        team_wait(me);
        if (me->index == 0 && me->size > 1) EXPECT(done <= (share.to - share.from) / 2 + 2);
        for (int i = 0; me->index == 0 && i < MOST_ITEMS; i++)
            EXPECT(atomic_exchange(&times_taken[i], 0) == (i < count));
    }
}

void dealing(const char *unused) {
    (void)unused;
    static const int THREADS[] = {1, 2, 3, 16};
    for (int i = 0; i < COUNT(THREADS); i++)
        team_run(THREADS[i], take_items, scratch(MOST_ITEMS, sizeof(atomic_int)));
}

void quotas(const char *path) {
    static const struct {
        const char *text;
        int want;
    } CASES[] = {{"200000 100000\n", 2}, {"50000 100000\n", 1}, {"250000 100000\n", 3},
                 {"max 100000\n", 8},    {"-1\n", 8},           {"9900000 100000\n", 8}};
    EXPECT(cpu_quota(path, 8) == 8); // there is no such file yet
    for (int i = 0; i < COUNT(CASES); i++) {
        FILE *file = fopen(path, "w");
        EXPECT(file && fputs(CASES[i].text, file) >= 0 && fclose(file) == 0);
        EXPECT_NEAR(cpu_quota(path, 8), CASES[i].want, 0);
    }
    EXPECT(team_size(0) >= 1 && team_size(0) <= team_size(4096) && team_size(1) == 1);
}
