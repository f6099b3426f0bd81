// The transformer. There is one pass, over a batch of rows: one row to decode, many of one sequence
// for a prompt, or rows of several sequences at once. Nothing in it allocates or fails.
#include "engine.h"

#include <math.h>

static void embed(Worker *w, float *x, const Batch *rows);
static void rotate_and_cache(Worker *w, int l, const Batch *rows);
static void add_projection(Worker *w, float *x, const Projection *projection, Input in, const float *norm);
static const Batch *keep_wanted(Worker *w, const Batch *rows);
static void classify(Worker *w, float *logits, const float *x, int count);
static void observe(Worker *w, ph_stage stage, int l);

// Every thread runs this from top to bottom. A stage does its share, then waits for the team.
void forward(Member *member, void *context) {
    ph_session *session = context;
    Worker *w = &session->workers[member->index];
    w->member = member;
    const ph_model *model = session->model;
    const Batch *rows = &session->batch;
    Activations *a = &session->activations;

    embed(w, a->x, rows);
    for (int l = 0; l < model->config.n_layers; l++) {
        const Layer *layer = &model->layers[l];

        // Attention: each token gathers from those before it.
        Input in = prepare_input(w, &layer->qkv, a->x, norm_of(layer->parts, PH_ATTENTION_NORM), rows->count);
        project(w, (float *[]){a->q, a->k, a->v}, &layer->qkv, in, false);
        rotate_and_cache(w, l, rows); // q, k *= e^(i * position * frequency)
        if (l == model->config.n_layers - 1 && !session->observer) rows = keep_wanted(w, rows);
        if (rows->count == 0) return;
        attend(w, l, rows); // heads = softmax(q . k * scale) v
        observe(w, PH_ATTENDED, l);
        in = prepare_input(w, &layer->out, a->heads, NULL, rows->count);
        add_projection(w, a->x, &layer->out, in, norm_of(layer->parts, PH_POST_ATTENTION_NORM));

        // Feed-forward: each token is transformed alone.
        in = prepare_input(w, &layer->gate_up, a->x, norm_of(layer->parts, PH_FFN_NORM), rows->count);
        in = gated_projection(w, layer, in); // silu(gate x) * (up x)
        add_projection(w, a->x, &layer->down, in, norm_of(layer->parts, PH_POST_FFN_NORM));
    }
    rows = keep_wanted(w, rows);
    classify(w, session->logits, a->x, rows->count);
}

// ---- The stages

static void embed(Worker *w, float *x, const Batch *rows) {
    const ph_model *model = w->session->model;
    Range share = team_share(w->member, rows->count);
    for (int r = share.from; r < share.to; r++) {
        float *row = x + (size_t)r * (size_t)model->config.dim;
        w->kernels->widen(row, &model->parts[PH_EMBEDDING].matrix, rows->rows[r].token);
        for (int i = 0; i < model->config.dim; i++) row[i] *= model->config.embedding_scale;
    }
    team_wait(w->member);
}

// One row's KV head, with the query heads that share it.
typedef struct {
    int layer, row, kv_head, n_queries;
    size_t head_dim;
    float *q, *sink_q; // [n_queries][head_dim]
    float *k, *v;      // [head_dim]
} Group;

static void normalize_heads(Worker *w, const Group *g) {
    const ph_model *model = w->session->model;
    const Part *parts = model->layers[g->layer].parts;
    for (int i = 0; i <= g->n_queries && norm_of(parts, PH_QUERY_NORM); i++) {
        float *head = i < g->n_queries ? g->q + (size_t)i * g->head_dim : g->k;
        const float *norm = norm_of(parts, i < g->n_queries ? PH_QUERY_NORM : PH_KEY_NORM);
        w->kernels->normalize(head, head, norm, (int)g->head_dim, model->config.norm_epsilon, false);
    }
}

// RoPE. Values do not rotate: position decides where a token looks, not what it finds there.
static void rotate_heads(Worker *w, const Group *g) {
    bool meets_sinks = has_rolled(&w->session->batch.rows[g->row]);
    if (meets_sinks) memcpy(g->sink_q, g->q, (size_t)g->n_queries * g->head_dim * sizeof(float));
    int index = w->session->model->config.layers[g->layer].rope;
    if (index < 0) return;

    const ph_rope *rope = &w->session->ropes[index];
    const Table *table = &w->session->tables[index];
    ph_rope_rotate(g->k, table->of_row[g->row], rope->dims, rope->pairing);
    for (size_t i = 0; i < (size_t)g->n_queries; i++) {
        ph_rope_rotate(g->q + i * g->head_dim, table->of_row[g->row], rope->dims, rope->pairing);
        if (meets_sinks)
            ph_rope_rotate(g->sink_q + i * g->head_dim, table->at_sinks[g->row], rope->dims, rope->pairing);
    }
}

static void cache_heads(Worker *w, const Group *g) {
    const ph_row *row = &w->session->batch.rows[g->row];
    for (int is_sink = 0; is_sink <= (row->position < row->sequence->options.sinks); is_sink++) {
        Segment segment = cache_segment(row->sequence, g->layer, g->kv_head, row->position, is_sink);
        w->kernels->remember(segment, row->position % SEGMENT, g->k, g->v);
    }
}

static void for_each_group(Worker *w, int l, const Batch *rows, void (*step)(Worker *, const Group *)) {
    const ph_config *c = &w->session->model->config;
    const Activations *a = &w->session->activations;
    Group g = {.layer = l, .n_queries = c->n_heads / c->n_kv_heads, .head_dim = (size_t)c->head_dim};
    Range share = team_share(w->member, rows->count * c->n_kv_heads);
    for (int i = share.from; i < share.to; i++) {
        g.kv_head = i / rows->count, g.row = i % rows->count; // neighbouring rows share lines of the cache
        size_t k = (size_t)(g.row * c->n_kv_heads + g.kv_head) * g.head_dim, q = k * (size_t)g.n_queries;
        g.q = a->q + q, g.sink_q = a->sink_q + q, g.k = a->k + k, g.v = a->v + k;
        step(w, &g);
    }
}

// A thread has the same groups in each step, so only an observer makes it wait in between.
static void rotate_and_cache(Worker *w, int l, const Batch *rows) {
    for_each_group(w, l, rows, normalize_heads);
    observe(w, PH_PROJECTED, l);
    for_each_group(w, l, rows, rotate_heads);
    observe(w, PH_ROTATED, l);
    for_each_group(w, l, rows, cache_heads);
    team_wait(w->member);
}

// x += projection(in), through a norm if the family has one there.
static void add_projection(Worker *w, float *x, const Projection *projection, Input in, const float *norm) {
    const ph_config *c = &w->session->model->config;
    float *delta = w->session->activations.delta;
    project(w, norm ? &delta : &x, projection, in, !norm);
    if (!norm) return;
    Range share = team_share(w->member, in.count);
    for (size_t at = (size_t)share.from * (size_t)c->dim; at < (size_t)share.to * (size_t)c->dim;
         at += (size_t)c->dim)
        w->kernels->normalize(x + at, delta + at, norm, c->dim, c->norm_epsilon, true);
    team_wait(w->member);
}

static void move_row(float *rows, int to, int from, int width) {
    memmove(rows + (size_t)to * (size_t)width, rows + (size_t)from * (size_t)width,
            (size_t)width * sizeof *rows);
}

// Once the last layer has cached its keys, only the rows that want logits have work left.
static const Batch *keep_wanted(Worker *w, const Batch *rows) {
    const ph_config *c = &w->session->model->config;
    const Activations *a = &w->session->activations;
    const Batch *wanted = &w->session->wanted;
    if (wanted->count == rows->count) return rows;
    for (int r = 0; r < wanted->count && w->member->index == 0; r++) {
        move_row(a->x, r, wanted->source[r], c->dim);
        move_row(a->q, r, wanted->source[r], c->n_heads * c->head_dim);
        if (has_rolled(&wanted->rows[r])) move_row(a->sink_q, r, wanted->source[r], c->n_heads * c->head_dim);
    }
    team_wait(w->member);
    return wanted;
}

static void classify(Worker *w, float *logits, const float *x, int count) {
    const ph_model *model = w->session->model;
    if (count == 0) return;
    Input in = prepare_input(w, &model->classifier, x, norm_of(model->parts, PH_FINAL_NORM), count);
    project(w, &logits, &model->classifier, in, false);

    float cap = model->config.logit_cap;
    Range share = team_share(w->member, cap > 0 ? count * model->config.vocab_size : 0);
    for (int i = share.from; i < share.to; i++) logits[i] = cap * tanhf(logits[i] / cap);
}

static void observe(Worker *w, ph_stage stage, int l) {
    ph_session *s = w->session;
    if (!s->observer) return;
    team_wait(w->member);
    if (w->member->index == 0) {
        const Activations *a = &s->activations;
        int rope = s->model->config.layers[l].rope;
        ph_event event = {s,    stage,    l,    s->batch.rows, s->batch.count,
                          a->q, a->heads, a->k, a->v,          rope < 0 ? NULL : s->tables[rope].of_row};
        s->observer(&event, s->user);
    }
    team_wait(w->member);
}
