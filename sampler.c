// From logits to a token. With llama2.c's settings and seed, it draws llama2.c's tokens.
//
// Top-k, top-p and the draw all ask one question: going down the tokens from the likeliest, where
// does a running total pass a target? That needs no sorting, only a histogram of the right bits.
#include "base/memory.h"
#include "kernels/kernels.h"

#include <float.h>
#include <math.h>
#include <string.h>

// A weight's bits, then the id's complement: larger keys are likelier, and ties go to the lower id.
typedef uint64_t Key;

static Key key_of(float weight, int32_t id) {
    uint32_t bits;
    memcpy(&bits, &weight, sizeof bits);
    return (Key)bits << 32 | ~(uint32_t)id;
}

static float weight_of(Key key) {
    uint32_t bits = (uint32_t)(key >> 32);
    float weight;
    memcpy(&weight, &bits, sizeof weight);
    return weight;
}

static int32_t id_of(Key key) { return (int32_t) ~(uint32_t)key; }

struct ph_sampler {
    Arena arena;
    const Kernels *kernels;
    ph_sampling settings; // `seed` is the generator's state
    int n_ids, n_seen;
    float *weights;   // [n_ids]: probabilities, times a constant that makes the largest 1
    Key *keys, *work; // [n_ids]
    int32_t *seen;    // [n_seen]
    bool *is_seen;    // [n_ids]
};

ph_sampler *ph_sampler_new(int n_ids, const ph_sampling *settings, ph_error *err) {
    ph_sampling o = settings ? *settings : (ph_sampling){0};
    if (n_ids < 1 || o.top_k < 0 || !(o.temperature >= 0 && o.repeat_penalty >= 0) ||
        !isfinite(o.temperature + o.repeat_penalty) ||
        !(o.top_p >= 0 && o.top_p <= 1 && o.min_p >= 0 && o.min_p <= 1))
        return fail(err, PH_ARGUMENT,
                    "sampling settings must be finite and not negative, and top-p and min-p at most 1");
    if (o.temperature > 0 && !o.seed) return fail(err, PH_ARGUMENT, "sampling needs a seed other than 0");

    Arena arena = {0};
    ph_sampler *s;
    if (ALLOCATE(s, &arena, 1, err) && ALLOCATE(s->weights, &arena, n_ids, err) &&
        ALLOCATE(s->keys, &arena, n_ids, err) && ALLOCATE(s->work, &arena, n_ids, err) &&
        ALLOCATE(s->seen, &arena, n_ids, err) && ALLOCATE(s->is_seen, &arena, n_ids, err)) {
        s->arena = arena, s->kernels = kernels_available(0), s->settings = o, s->n_ids = n_ids;
        return s;
    }
    arena_free(&arena);
    return NULL;
}

void ph_sampler_free(ph_sampler *sampler) {
    if (sampler) arena_free(&sampler->arena);
}

void ph_sampler_note(ph_sampler *s, int32_t id) {
    if (id < 0 || id >= s->n_ids || s->is_seen[id]) return;
    s->is_seen[id] = true;
    s->seen[s->n_seen++] = id;
}

// xorshift64*, in [0, 1).
static double toss_coin(uint64_t *state) {
    *state ^= *state >> 12, *state ^= *state << 25, *state ^= *state >> 27;
    return (double)(*state * 0x2545F4914F6CDD1DULL >> 40) * 0x1p-24;
}

// The key at which the total weight (or with `counting`, the count) first exceeds `target`; the
// last key if it never does. `total` is the running total there. No key is below `low`.
static Key find_crossing(double *total, ph_sampler *s, int count, Key low, double target, bool counting) {
    enum { BITS = 8, BINS = 1 << BITS };
    const Key *keys = s->keys;
    double above = 0;
    for (Key high = key_of(2, 0); count > 1; keys = s->work) {
        int shift = max_int(0, 64 - __builtin_clzll(high - low) - BITS), kept = 0;
        double bins[BINS] = {0}, sum = above;
        for (int i = 0; i < count; i++) bins[(keys[i] - low) >> shift] += counting ? 1 : weight_of(keys[i]);

        Key start = low;
        for (int bin = BINS - 1; bin >= 0 && sum <= target; sum += bins[bin--])
            if (bins[bin] > 0) start = low + ((Key)bin << shift), above = sum;
        low = high, high = 0;
        for (int i = 0; i < count; i++) {
            Key key = keys[i];
            if ((key - start) >> shift) continue;
            s->work[kept++] = key, low = key < low ? key : low, high = key > high ? key : high;
        }
        count = kept;
    }
    *total = above + (counting ? 1 : weight_of(keys[0]));
    return keys[0];
}

// Keeps the keys from `least` up, in their order, and adds up their weights.
static int keep_from(double *total, Key *keys, int count, Key least) {
    int kept = 0;
    *total = 0;
    for (int i = 0; i < count; i++) keys[kept] = keys[i], kept += keys[i] >= least;
    for (int i = 0; i < kept; i++) *total += weight_of(keys[i]);
    return kept;
}

// Lists the tokens whose value is at least `least`. Most runs of ids have none, which shows quickly.
static int list_from(ph_sampler *s, const float *values, float least) {
    enum { RUN = 32 };
    int count = 0;
    for (int from = 0; from < s->n_ids; from += RUN) {
        int to = min_int(from + RUN, s->n_ids), any = to - from < RUN;
        if (!any)
            for (int i = 0; i < RUN; i++) any |= values[from + i] >= least;
        for (int id = from; any && id < to; id++)
            s->keys[count] = key_of(values[id], id), count += values[id] >= least;
    }
    return count;
}

static const float *penalize(ph_sampler *s, const float *logits) {
    float penalty = s->settings.repeat_penalty;
    if (penalty == 0 || penalty == 1) return logits;
    memcpy(s->weights, logits, (size_t)s->n_ids * sizeof *logits);
    for (int i = 0; i < s->n_seen; i++) {
        float *logit = &s->weights[s->seen[i]];
        *logit = fmaxf(-FLT_MAX, fminf(FLT_MAX, *logit > 0 ? *logit / penalty : *logit * penalty));
    }
    return s->weights;
}

int32_t ph_sample(ph_sampler *s, const float *logits) {
    ph_sampling *o = &s->settings;
    logits = penalize(s, logits);
    float max = s->kernels->max(logits, s->n_ids);
    if (isnan(max)) // the caller has banned tokens with -infinity
        for (int id = 0; id < s->n_ids; id++) max = fmaxf(max, logits[id]);
    if (o->temperature < 1e-30f || !isfinite(max)) return list_from(s, logits, max) ? id_of(s->keys[0]) : 0;

    double total = s->kernels->exponentiate(s->weights, logits, s->n_ids, max, 1 / o->temperature);
    bool has_k = o->top_k > 0 && o->top_k<s->n_ids, has_p = o->top_p> 0 && o->top_p < 1;
    // All the tokens below this together weigh less than top-p leaves out.
    float least = fmaxf(FLT_MIN, has_p && !has_k ? (float)((1 - o->top_p) * total / s->n_ids) : 0);
    int count = list_from(s, s->weights, least);
    if (count == 0) return 0; // a NaN among the logits

    double unused;
    Key low = key_of(least, INT32_MAX), by_min_p = key_of(o->min_p, INT32_MAX);
    if (has_k)
        count = keep_from(&total, s->keys, count, find_crossing(&unused, s, count, low, o->top_k - 1, true));
    Key last = has_p ? find_crossing(&total, s, count, low, o->top_p * total, false) : 0;
    if (by_min_p >= last) count = keep_from(&total, s->keys, count, by_min_p);

    // llama2.c walks down the nucleus, but otherwise along the ids.
    double target = toss_coin(&o->seed) * total;
    if (has_p) return id_of(find_crossing(&unused, s, count, low, target, false));
    int i = 0;
    while (i < count - 1 && (target -= weight_of(s->keys[i])) >= 0) i++;
    return id_of(s->keys[i]);
}

double ph_log_sum_exp(const float *logits, int count) {
    const Kernels *kernels = kernels_available(0);
    float max = kernels->max(logits, count);
    return max + log((double)kernels->exponentiate(NULL, logits, count, max, 1));
}
