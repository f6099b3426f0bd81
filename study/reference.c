#include "study/reference.h"

#include "base/memory.h"

#include <math.h>
#include <string.h>

typedef struct {
    const ph_model *model;
    const ph_config *c;
    int layer;
    size_t count;
    float *weights; // one row at a time
} Pass;

void reference_rotate(double *head, const ph_rope *rope, int64_t length, double position) {
    double frequencies[PH_MAX_PAIRS], amplitude = ph_rope_amplitude(rope);
    ph_rope_frequencies(frequencies, rope, length);
    for (int i = 0; i < rope->dims / 2; i++) {
        double *x = &head[pair_dim(rope->pairing, rope->dims, i, 0)],
               *y = &head[pair_dim(rope->pairing, rope->dims, i, 1)];
        double angle = position * frequencies[i], old_x = *x;
        *x = amplitude * (cos(angle) * old_x - sin(angle) * *y);
        *y = amplitude * (sin(angle) * old_x + cos(angle) * *y);
    }
}

// out [count][rows] = in [count][cols] times the matrix's transpose, plus its bias.
static void linear(const Pass *p, double *out, const double *in, ph_role role) {
    ph_weights w = ph_model_weights(p->model, p->layer, role);
    for (int row = 0; row < w.rows; row++) {
        ph_model_read(p->weights, p->model, p->layer, role, row, 1);
        for (size_t t = 0; t < p->count; t++) {
            const double *x = in + t * (size_t)w.cols;
            double sums[4] = {w.bias ? w.bias[row] : 0}; // four, so that the additions overlap
            int i = 0;
            for (; i + 4 <= w.cols; i += 4)
                for (int j = 0; j < 4; j++) sums[j] += p->weights[i + j] * x[i + j];
            for (; i < w.cols; i++) sums[0] += p->weights[i] * x[i];
            out[t * (size_t)w.rows + (size_t)row] = sums[0] + sums[1] + sums[2] + sums[3];
        }
    }
}

// Normalises `total` numbers in runs of the norm's width. Does nothing if the model has no such norm.
static void rms_norm(const Pass *p, double *out, const double *in, size_t total, ph_role role) {
    size_t width = (size_t)ph_model_weights(p->model, p->layer, role).cols;
    if (width) ph_model_read(p->weights, p->model, p->layer, role, 0, 1);
    for (size_t start = 0; width && start < total; start += width) {
        double squares = 0;
        for (size_t i = 0; i < width; i++) squares += in[start + i] * in[start + i];
        for (size_t i = 0; i < width; i++)
            out[start + i] =
                p->weights[i] * in[start + i] / sqrt(squares / (double)width + p->c->norm_epsilon);
    }
}

static void attention(const Pass *p, double *out, const double *q, const double *k, const double *v,
                      double *scores) {
    size_t size = (size_t)p->c->head_dim, heads = (size_t)p->c->n_heads, kv_heads = (size_t)p->c->n_kv_heads;
    size_t window = (size_t)p->c->layers[p->layer].window;
    for (size_t t = 0; t < p->count; t++)
        for (size_t h = 0; h < heads; h++, q += size, out += size) {
            size_t first = window && t >= window ? t + 1 - window : 0, kv = h / (heads / kv_heads);
            double max = -INFINITY, total = 0;
            for (size_t s = first; s <= t; s++) {
                scores[s] = 0;
                for (size_t d = 0; d < size; d++)
                    scores[s] += q[d] * k[(s * kv_heads + kv) * size + d] * p->c->score_scale;
                max = fmax(max, scores[s]);
            }
            for (size_t s = first; s <= t; s++) total += exp(scores[s] - max);
            memset(out, 0, size * sizeof *out);
            for (size_t s = first; s <= t; s++) {
                double weight = exp(scores[s] - max) / total;
                for (size_t d = 0; d < size; d++) out[d] += weight * v[(s * kv_heads + kv) * size + d];
            }
        }
}

static void rotate_all(const Pass *p, double *x, int heads, const ph_rope *rope, int64_t offset) {
    for (size_t t = 0; t < p->count; t++)
        for (int h = 0; h < heads; h++, x += p->c->head_dim)
            reference_rotate(x, rope, offset + (int64_t)p->count, (double)offset + (double)t);
}

static double activation(double x, bool gelu) {
    return gelu ? x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) : x / (1 + exp(-x));
}

bool reference_logits(double *logits, const ph_model *model, const ph_rope *ropes, int64_t offset,
                      const int32_t *tokens, int count, ph_error *err) {
    const ph_config *c = ph_model_config(model);
    Pass p = {model, c, 0, (size_t)count, NULL};
    size_t widest = (size_t)max_int(max_int(c->dim, c->hidden_dim), c->n_heads * c->head_dim),
           room = p.count * widest;
    size_t total = p.count * (size_t)c->dim, per_head = p.count * (size_t)c->head_dim;
    Arena arena = {0};
    double *x;
    if (!ALLOCATE(x, &arena, 6 * room, err) || !ALLOCATE(p.weights, &arena, widest, err))
        return arena_free(&arena), false;
    double *in = x + room, *q = in + room, *k = q + room, *v = k + room, *out = v + room, *gate = q, *up = k;

    for (size_t t = 0; t < p.count; t++) {
        ph_model_read(p.weights, model, 0, PH_EMBEDDING, tokens[t], 1);
        for (size_t i = 0; i < (size_t)c->dim; i++)
            x[t * (size_t)c->dim + i] = (double)p.weights[i] * c->embedding_scale;
    }
    for (; p.layer < c->n_layers; p.layer++) {
        int rope = c->layers[p.layer].rope;
        rms_norm(&p, in, x, total, PH_ATTENTION_NORM);
        linear(&p, q, in, PH_QUERY), linear(&p, k, in, PH_KEY), linear(&p, v, in, PH_VALUE);
        rms_norm(&p, q, q, per_head * (size_t)c->n_heads, PH_QUERY_NORM);
        rms_norm(&p, k, k, per_head * (size_t)c->n_kv_heads, PH_KEY_NORM);
        if (rope >= 0)
            rotate_all(&p, q, c->n_heads, &ropes[rope], offset),
                rotate_all(&p, k, c->n_kv_heads, &ropes[rope], offset);
        attention(&p, in, q, k, v, out);
        linear(&p, out, in, PH_OUT);
        rms_norm(&p, out, out, total, PH_POST_ATTENTION_NORM);
        for (size_t i = 0; i < total; i++) x[i] += out[i];

        rms_norm(&p, in, x, total, PH_FFN_NORM);
        linear(&p, gate, in, PH_GATE), linear(&p, up, in, PH_UP);
        for (size_t i = 0; i < p.count * (size_t)c->hidden_dim; i++)
            gate[i] = activation(gate[i], c->gelu) * up[i];
        linear(&p, out, gate, PH_DOWN);
        rms_norm(&p, out, out, total, PH_POST_FFN_NORM);
        for (size_t i = 0; i < total; i++) x[i] += out[i];
    }
    rms_norm(&p, in, x, total, PH_FINAL_NORM);
    linear(&p, logits, in, PH_CLASSIFIER);
    for (size_t i = 0; c->logit_cap > 0 && i < p.count * (size_t)c->vocab_size; i++)
        logits[i] = c->logit_cap * tanh(logits[i] / c->logit_cap);
    arena_free(&arena);
    return true;
}

double relative_error(const float *got, const double *want, size_t count) {
    double error = 0, largest = 1e-30;
    for (size_t i = 0; i < count; i++) {
        if (!(fabs(got[i] - want[i]) <= error))
            error = isnan(got[i] - want[i]) ? INFINITY : fabs(got[i] - want[i]);
        largest = fmax(largest, fabs(want[i]));
    }
    return error / largest;
}
