// A session, and the checks and allocations around the forward pass. All that can fail happens
// here, before the first row runs.
#include "engine.h"

#include <math.h>
#include <stdlib.h>

enum { MAX_THREADS = 1024 };

// ---- Starting a session

const char *ph_isa(int index) {
    const Kernels *kernels = kernels_available(index);
    return kernels ? kernels->name : NULL;
}

static bool choose_kernels(ph_session *s, ph_error *err) {
    int index = 0;
    while (s->options.isa && ph_isa(index) && strcmp(ph_isa(index), s->options.isa) != 0) index++;
    s->kernels = kernels_available(index);
    if (!s->kernels)
        return fail(err, PH_ARGUMENT,
                    "\"%s\" is no instruction set that this processor can run; its best is %s",
                    s->options.isa, ph_isa(0));
    s->options.isa = s->kernels->name;

    for (Type type = 0; type < TYPES && !s->options.precise; type++)
        s->forms[type] = has_blocks(type) ? BYTES : type == BF16 && s->kernels->has_bf16 ? BF16S : FLOATS;
    s->cache.head_dim = s->model->config.head_dim;
    s->cache.narrow = !s->options.precise && s->model->layers[0].parts[PH_KEY].matrix.type != F32;
    return true;
}

static bool copy_divisors(const double **divisors, ph_session *s, int pairs, ph_error *err) {
    double *copy;
    if (!*divisors) return true;
    if (!ALLOCATE(copy, &s->arena, pairs, err)) return false;
    *divisors = memcpy(copy, *divisors, (size_t)pairs * sizeof *copy);
    return true;
}

static bool copy_ropes(ph_session *s, ph_error *err) {
    const ph_config *c = &s->model->config;
    for (int i = 0; i < c->n_ropes; i++) {
        ph_rope *rope = &s->ropes[i];
        *rope = s->options.ropes ? s->options.ropes[i] : c->ropes[i];
        const char *problem =
            rope->dims > c->head_dim ? "the rotated width exceeds the head size" : ph_rope_problem(rope);
        if (problem) return fail(err, PH_ARGUMENT, "RoPE: %s", problem);
        if (!copy_divisors(&rope->divisors, s, rope->dims / 2, err) ||
            !copy_divisors(&rope->long_divisors, s, rope->dims / 2, err) ||
            !ALLOCATE(s->tables[i].own_rows, &s->arena, PASS_ROWS * rope->dims / 2, err))
            return false;
    }
    s->options.ropes = s->ropes;
    return true;
}

static bool allocate_input(Input *in, ph_session *s, int rows, int cols, ph_error *err) {
    for (Form form = 0; form < FORMS; form++)
        if (!ALLOCATE(in->packed[form], &s->arena,
                      (size_t)rows * (size_t)divide_up(cols, TILE) * packed_bytes(form), err))
            return false;
    return true;
}

static bool allocate_scratch(ph_session *s, ph_error *err) {
    const ph_config *c = &s->model->config;
    Activations *a = &s->activations;
    int q_width = c->n_heads * c->head_dim, kv_width = c->n_kv_heads * c->head_dim,
        widest = max_int(c->dim, q_width);
    float **arrays[] = {&a->x, &a->delta, &a->q, &a->heads, &a->sink_q, &a->k, &a->v};
    int widths[] = {c->dim, c->dim, q_width, q_width, q_width, kv_width, kv_width};
    for (int i = 0; i < COUNT(arrays); i++)
        if (!ALLOCATE(*arrays[i], &s->arena, PASS_ROWS * widths[i], err)) return false;
    if (!allocate_input(&a->input, s, PASS_ROWS, widest, err) ||
        !allocate_input(&a->hidden, s, PASS_ROWS, c->hidden_dim, err) ||
        !ALLOCATE(s->workers, &s->arena, s->options.threads, err))
        return false;
    for (Worker *w = s->workers; w < s->workers + s->options.threads; w++) {
        w->session = s, w->kernels = s->kernels;
        if (!ALLOCATE(w->row, &s->arena, widest + TILE, err) ||
            !ALLOCATE(w->sums[0], &s->arena, PASS_ROWS * TILE, err) ||
            !ALLOCATE(w->sums[1], &s->arena, PASS_ROWS * TILE, err) ||
            !allocate_input(&w->own, s, FEW_ROWS, widest, err))
            return false;
    }
    return true;
}

ph_session *ph_session_new(const ph_model *model, const ph_session_options *options, ph_error *err) {
    ph_session_options o = options ? *options : (ph_session_options){0};
    if (o.threads < 0 || (o.force_threads && (o.threads < 1 || o.threads > MAX_THREADS)))
        return fail(err, PH_ARGUMENT, "cannot run on %d threads", o.threads);
    if (o.rope_offset < 0 || o.rope_offset > 1LL << 40)
        return fail(err, PH_ARGUMENT, "the RoPE offset must be from 0 to 2^40");
    if (!o.force_threads) o.threads = team_size(o.threads);

    Arena arena = {0};
    ph_session *s;
    if (!ALLOCATE(s, &arena, 1, err)) return NULL;
    s->arena = arena, s->model = model, s->options = o;
    if (choose_kernels(s, err) && copy_ropes(s, err) && allocate_scratch(s, err)) return s;
    ph_session_free(s);
    return NULL;
}

void ph_session_free(ph_session *session) {
    if (!session) return;
    for (int i = 0; i < PH_MAX_ROPES; i++)
        free(session->tables[i].freqs_cis[0].data), free(session->tables[i].freqs_cis[1].data);
    free(session->activations.partials.data);
    arena_free(&session->arena);
}

const ph_session_options *ph_session_settings(const ph_session *session) { return &session->options; }

void ph_observe(ph_session *session, ph_observer *observer, void *user) {
    session->observer = observer, session->user = user;
}

// ---- Before the pass

// The end of the rows that share rows[from]'s sequence.
static int end_of_run(const ph_row *rows, int from, int count) {
    int to = from + 1;
    while (to < count && rows[to].sequence == rows[from].sequence) to++;
    return to;
}

static int64_t rope_length(const ph_sequence *sequence, int end) {
    int length = max_int(end, sequence->planned);
    if (sequence->options.window) length = min_int(length, sequence->options.window);
    return sequence->session->options.rope_offset + length;
}

// How many of a sequence's first tokens LongRoPE may have to run again.
static int replayable(const ph_session *session) {
    int count = 0;
    for (int i = 0; i < session->model->config.n_ropes; i++)
        if (session->ropes[i].scaling == PH_ROPE_LONGROPE)
            count = max_int(count, session->ropes[i].original_length);
    return count;
}

static bool check_run(ph_session *session, const ph_row *rows, int count, ph_error *err) {
    ph_sequence *sequence = rows->sequence;
    int vocab_size = session->model->config.vocab_size;
    if (!sequence || sequence->session != session)
        return fail(err, PH_ARGUMENT, "a row's sequence is not one of this session's");
    if (sequence->last_call == session->calls)
        return fail(err, PH_ARGUMENT, "a sequence's rows must be together");
    sequence->last_call = session->calls;
    if (!ph_sequence_can_resume(sequence, rows->position))
        return fail(err, PH_ARGUMENT, "a sequence of %d tokens cannot go on from position %d",
                    sequence->length, rows->position);
    if (count > sequence->options.context - rows->position)
        return fail(err, PH_ARGUMENT, "%lld tokens do not fit a context of %d",
                    (long long)rows->position + count, sequence->options.context);
    for (int i = 0; i < count; i++) {
        if (rows[i].position != rows->position + i)
            return fail(err, PH_ARGUMENT, "a sequence's positions must be consecutive");
        if (rows[i].token < 0 || rows[i].token >= vocab_size)
            return fail(err, PH_ARGUMENT, "token id %d is outside the model's vocabulary of %d",
                        rows[i].token, vocab_size);
    }
    return true;
}

static bool reserve_run(ph_session *session, ph_sequence *sequence, int end, int rows_in_call,
                        ph_error *err) {
    int kept = min_int(end, replayable(session)), window = sequence->options.window;
    size_t history = (size_t)kept * sizeof(int32_t);
    return cache_reserve(sequence, end, err) &&
           tables_reserve(session, sequence, end, rope_length(sequence, end), err) &&
           attention_reserve(session, max_int(rows_in_call, kept), window ? min_int(end, window) : end,
                             err) &&
           (history <= sequence->tokens.size ||
            buffer_reserve(&sequence->tokens, history - sequence->tokens.size, err));
}

// ---- Running

// A thread needs about this many multiplications a layer to be worth its barriers.
enum { WORK_PER_THREAD = 75000 };

static int threads_for(const ph_session *session, const Batch *batch) {
    const ph_config *c = &session->model->config;
    double work = 0, q_width = c->n_heads * c->head_dim;
    for (int r = 0; r < batch->count; r++) {
        Visible keys = cache_visible(batch->rows[r].sequence, 0, batch->rows[r].position);
        work += 3.0 * c->dim * (c->hidden_dim + q_width) + 2 * q_width * (keys.recent.to - keys.recent.from);
    }
    int most = session->options.threads;
    return session->options.force_threads ? most : (int)fmin(most, fmax(1, work / WORK_PER_THREAD));
}

// Runs up to PASS_ROWS rows, and returns how many wanted logits.
static int run_pass(float *logits, ph_session *session, const ph_row *rows, int count) {
    Batch *batch = &session->batch, *wanted = &session->wanted;
    batch->count = count, wanted->count = 0;
    for (int r = 0; r < count; r++) {
        batch->rows[r] = rows[r];
        if (rows[r].wants_logits) wanted->rows[wanted->count] = rows[r], wanted->source[wanted->count++] = r;
    }
    session->logits = logits;
    tables_select(session, batch);
    team_run(threads_for(session, batch), forward, session);
    return wanted->count;
}

// Cached keys must match the table. When LongRoPE changes tables, the tokens so far run again.
static void begin_run(ph_session *session, const ph_row *rows, int count) {
    ph_sequence *sequence = rows->sequence;
    int start = rows->position, end = start + count;
    int64_t length = rope_length(sequence, end);
    int32_t *tokens = sequence->tokens.data;
    bool is_stale = false;
    for (const ph_rope *rope = session->ropes; rope < session->ropes + session->model->config.n_ropes; rope++)
        is_stale |= rope->scaling == PH_ROPE_LONGROPE &&
                    ph_rope_is_stretched(rope, length) != ph_rope_is_stretched(rope, sequence->rope_length);
    sequence->rope_length = length;
    for (int from = 0; is_stale && from < start; from += PASS_ROWS) {
        ph_row again[PASS_ROWS];
        int n = min_int(PASS_ROWS, start - from);
        for (int i = 0; i < n; i++) again[i] = (ph_row){sequence, from + i, tokens[from + i], false};
        run_pass(NULL, session, again, n);
    }

    int kept = min_int(end, replayable(session));
    for (int position = start; position < kept; position++) tokens[position] = rows[position - start].token;
    sequence->tokens.size = (size_t)kept * sizeof *tokens;
    sequence->written = start == 0 ? end : max_int(sequence->written, end);
    sequence->length = end;
    if (end >= sequence->planned) sequence->planned = 0;
}

bool ph_eval(float *logits, ph_session *session, const ph_row *rows, int count, ph_error *err) {
    session->calls++;
    for (int r = 0; r < count && !logits; r++)
        if (rows[r].wants_logits)
            return fail(err, PH_ARGUMENT, "a row wants logits, but there is no place for them");
    for (int from = 0, to; from < count; from = to) {
        to = end_of_run(rows, from, count);
        if (!check_run(session, rows + from, to - from, err) ||
            !reserve_run(session, rows[from].sequence, rows[to - 1].position + 1, count, err))
            return false;
    }
    for (int from = 0, to; from < count; from = to) {
        to = end_of_run(rows, from, count);
        begin_run(session, rows + from, to - from);
    }

    int vocab_size = session->model->config.vocab_size, broken = -1;
    for (int from = 0; from < count; from += PASS_ROWS) {
        int wanted = run_pass(logits, session, rows + from, min_int(PASS_ROWS, count - from));
        for (int r = 0; r < wanted; r++, logits += vocab_size)
            if (broken < 0 && isnan(session->kernels->max(logits, vocab_size)))
                broken = session->wanted.rows[r].position;
    }
    return broken < 0 ||
           fail(err, PH_NUMERIC, "the logits at position %d are NaN or infinite: the weights are damaged",
                broken);
}

bool ph_feed(float *logits, ph_sequence *sequence, const int32_t *tokens, int count, ph_error *err) {
    if (count < 1 || count > MAX_LENGTH || count > INT32_MAX - sequence->length)
        return fail(err, PH_ARGUMENT, "cannot feed %d tokens", count);
    Arena arena = {0};
    ph_row *rows;
    if (!ALLOCATE(rows, &arena, count, err)) return false;
    for (int i = 0; i < count; i++)
        rows[i] = (ph_row){sequence, sequence->length + i, tokens[i], logits && i == count - 1};
    bool ok = ph_eval(logits, sequence->session, rows, count, err);
    arena_free(&arena);
    return ok;
}
