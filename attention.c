// Attention over the cache, shared out among threads.
//
// A task is a run of neighbouring rows and one KV head: each key is read once for all its queries.
// A query's softmax is built a segment at a time and merged in order. Where there are too few tasks
// to go round (one token, few KV heads), each segment becomes a task, and the merging comes after.
// Both ways do the same arithmetic in the same order.
#include "engine.h"

#include <math.h>

// Longer runs read the cache less often; shorter ones balance better between threads.
enum { RUN_ROWS = 16, TASKS_PER_THREAD = 4 };

typedef struct {
    Range rows;
    int n_sink_segments, first_recent, n_segments; // the sinks' segments are counted first
} Run;

typedef struct {
    int layer, n_runs;
    int slices; // tasks for each run and KV head: 1, or one for each segment
    const Batch *batch;
    Run runs[PASS_ROWS];
} Plan;

static bool has_few_tasks(const ph_config *c, int n_runs, int threads) {
    return threads > 1 && n_runs * c->n_kv_heads < TASKS_PER_THREAD * threads;
}

bool attention_reserve(ph_session *session, int count, int keys, ph_error *err) {
    const ph_config *c = &session->model->config;
    int rows = min_int(count, PASS_ROWS), sliced_rows = 0;
    while (sliced_rows < rows && has_few_tasks(c, sliced_rows / RUN_ROWS + 1, session->options.threads))
        sliced_rows++;
    size_t slices = (size_t)keys / SEGMENT + 4; // the sinks, and both ends of the rest, may be partial
    size_t partials = (size_t)c->n_heads * ((size_t)rows + (size_t)sliced_rows * slices);
    return buffer_reserve(&session->activations.partials,
                          partials * partial_bytes(c->head_dim) + sizeof(Partial), err);
}

static Partial *partial_at(const ph_session *session, const Plan *plan, int slice, int row, int head) {
    const ph_config *c = &session->model->config;
    uint8_t *start = session->activations.partials.data;
    size_t index =
        ((size_t)slice * (size_t)c->n_heads + (size_t)head) * (size_t)plan->batch->count + (size_t)row;
    return (Partial *)(start + -(uintptr_t)start % sizeof(Partial) + index * partial_bytes(c->head_dim));
}

static void make_plan(Plan *plan, const Worker *w, int layer, const Batch *batch) {
    plan->layer = layer, plan->batch = batch, plan->n_runs = 0, plan->slices = 1;
    for (int from = 0, to; from < batch->count; from = to) {
        const ph_row *first = &batch->rows[from];
        for (to = from + 1; to < batch->count && batch->rows[to].sequence == first->sequence &&
                            batch->rows[to].position < first->position + RUN_ROWS;)
            to++;
        Visible oldest = cache_visible(first->sequence, layer, first->position);
        Visible newest = cache_visible(first->sequence, layer, batch->rows[to - 1].position);
        Run *run = &plan->runs[plan->n_runs++];
        *run = (Run){{from, to}, divide_up(newest.sinks.to, SEGMENT), oldest.recent.from / SEGMENT, 0};
        run->n_segments = run->n_sink_segments + divide_up(newest.recent.to, SEGMENT) - run->first_recent;
        plan->slices = max_int(plan->slices, run->n_segments);
    }
    if (!has_few_tasks(&w->session->model->config, plan->n_runs, w->member->size)) plan->slices = 1;
}

// ---- One segment

typedef struct {
    bool is_sink;
    int start; // the position of slot 0
} Place;

static Place place_of(const Run *run, int index) {
    bool is_sink = index < run->n_sink_segments;
    return (Place){is_sink, (is_sink ? index : run->first_recent + index - run->n_sink_segments) * SEGMENT};
}

// What one head of one row asks of a segment. It sees nothing there unless from < to.
static Query query_at(const ph_session *session, const Batch *batch, int layer, int row, int head,
                      Place place) {
    const ph_config *c = &session->model->config;
    Visible visible = cache_visible(batch->rows[row].sequence, layer, batch->rows[row].position);
    Range keys = place.is_sink ? visible.sinks : visible.recent;
    const float *q = place.is_sink ? session->activations.sink_q : session->activations.q;
    return (Query){q + (size_t)(row * c->n_heads + head) * (size_t)c->head_dim,
                   max_int(keys.from - place.start, 0), min_int(keys.to - place.start, SEGMENT), NULL};
}

typedef struct {
    const Run *run;
    int kv_head, slice;
    Range segments;
} Task;

// KV head by KV head, as the projections and the rotation are shared out.
static Task task_at(const Plan *plan, int index) {
    Task task = {&plan->runs[index / plan->slices % plan->n_runs],
                 index / plan->slices / plan->n_runs,
                 index % plan->slices,
                 {0, 0}};
    task.segments = (Range){task.slice, plan->slices > 1 ? min_int(task.slice + 1, task.run->n_segments)
                                                         : task.run->n_segments};
    return task;
}

static Segment segment_of(const Plan *plan, const Task *task, Place place) {
    return cache_segment(plan->batch->rows[task->run->rows.from].sequence, plan->layer, task->kv_head,
                         place.start, place.is_sink);
}

// The keys of one of a task's segments, as far as they are filled.
static Ahead keys_of(const Plan *plan, const Task *task, int index) {
    if (index >= task->segments.to) return (Ahead){0};
    Place place = place_of(task->run, index);
    Segment segment = segment_of(plan, task, place);
    int filled = min_int(plan->batch->rows[task->run->rows.to - 1].position + 1 - place.start, SEGMENT);
    return (Ahead){segment.data, key_bytes(segment, divide_up(filled, PAGE))};
}

static void run_task(Worker *w, const Plan *plan, const Task *task, Ahead after) {
    const ph_config *c = &w->session->model->config;
    int group = c->n_heads / c->n_kv_heads, first_head = task->kv_head * group;
    for (int row = task->run->rows.from; row < task->run->rows.to; row++)
        for (int head = first_head; head < first_head + group; head++)
            partial_at(w->session, plan, task->slice, row, head)->total = 0;

    for (int index = task->segments.from; index < task->segments.to; index++) {
        Place place = place_of(task->run, index);
        Segment segment = segment_of(plan, task, place);
        Query queries[96];
        int n = 0;
        for (int row = task->run->rows.from; row < task->run->rows.to; row++) {
            Query query = query_at(w->session, plan->batch, plan->layer, row, first_head, place);
            for (int i = 0; i < group && query.from < query.to; i++, query.q += c->head_dim) {
                if (n == COUNT(queries))
                    w->kernels->attend(queries, n, segment, c->score_scale, (Ahead){0}), n = 0;
                query.result = partial_at(w->session, plan, task->slice, row, first_head + i);
                queries[n++] = query;
            }
        }
        w->kernels->attend(queries, n, segment, c->score_scale,
                           index + 1 < task->segments.to ? keys_of(plan, task, index + 1) : after);
    }
}

// Merges a head's slices, and divides by the total weight.
static void finish_head(Worker *w, const Plan *plan, int row, int head) {
    const ph_config *c = &w->session->model->config;
    Partial *whole = partial_at(w->session, plan, 0, row, head);
    for (int slice = 1; slice < plan->slices; slice++)
        w->kernels->merge(whole, partial_at(w->session, plan, slice, row, head), c->head_dim);
    float *out = w->session->activations.heads + (size_t)(row * c->n_heads + head) * (size_t)c->head_dim;
    float scale = 1 / whole->total;
    for (int d = 0; d < c->head_dim; d++) out[d] = whole->sum[d] * scale;
}

void attend(Worker *w, int layer, const Batch *batch) {
    const ph_config *c = &w->session->model->config;
    Plan plan;
    make_plan(&plan, w, layer, batch);
    int group = c->n_heads / c->n_kv_heads, n_tasks = plan.n_runs * c->n_kv_heads * plan.slices;

    Range share = team_deal(w->member, n_tasks);
    for (int i; n_tasks && (i = team_take(w->member)) >= 0;) {
        Task task = task_at(&plan, i), next = {0};
        if (i + 1 < share.to) next = task_at(&plan, i + 1);
        run_task(w, &plan, &task, keys_of(&plan, &next, next.segments.from));
        for (int row = task.run->rows.from; row < task.run->rows.to && plan.slices == 1; row++)
            for (int j = 0; j < group; j++) finish_head(w, &plan, row, task.kv_head * group + j);
    }
    team_wait(w->member);
    if (plan.slices == 1) return;

    share = team_share(w->member, batch->count * c->n_heads);
    for (int i = share.from; i < share.to; i++) finish_head(w, &plan, i / c->n_heads, i % c->n_heads);
    team_wait(w->member);
}

float ph_attention(float *weights, float *scores, const ph_event *event, int row, int head) {
    const ph_session *session = event->session;
    const ph_config *c = &session->model->config;
    const ph_row *at = &event->rows[row];
    int count = at->position + 1, kv_head = head / (c->n_heads / c->n_kv_heads);
    float max = -INFINITY;
    if (!scores) scores = weights;
    for (int i = 0; i < count; i++) scores[i] = -INFINITY;

    for (int is_sink = 0; is_sink < 2; is_sink++)
        for (Place place = {is_sink, 0}; place.start < count; place.start += SEGMENT) {
            Query query = query_at(session, &session->batch, event->layer, row, head, place);
            if (query.from >= query.to) continue;
            float found[SEGMENT];
            session->kernels->score(found, &query,
                                    cache_segment(at->sequence, event->layer, kv_head, place.start, is_sink));
            memcpy(scores + place.start + query.from, found + query.from,
                   (size_t)(query.to - query.from) * sizeof *found);
            max = fmaxf(max, session->kernels->max(found + query.from, query.to - query.from));
        }
    float total = session->kernels->exponentiate(weights, scores, count, max, c->score_scale),
          share = 1 / total;
    for (int i = 0; i < count; i++) weights[i] *= share;
    return max * c->score_scale + logf(total);
}
