// The forward pass, through the public API.
#include "tests/unit/unit.h"

#include <pthread.h>
#include <stdio.h>

enum { MOST = 4000 };

typedef struct {
    ph_model *model;
    const ph_config *config;
    size_t vocab;
    int32_t *tokens; // [MOST]
} Subject;

static Subject load(const char *path) {
    ph_error err = {0};
    char *colon = strrchr(path, ':'); // MODEL:q8_0 quantises it
    if (colon) *colon = 0;
    ph_model *model = ph_model_load(path, &(ph_model_options){colon ? colon + 1 : NULL}, &err);
    expect(model, err.message, 0, 0, __FILE__, __LINE__);
    Subject s = {model, ph_model_config(model), (size_t)ph_model_config(model)->vocab_size,
                 scratch(MOST, sizeof(int32_t))};
    uint64_t seed = 3;
    for (int i = 0; i < MOST; i++) s.tokens[i] = (int32_t)((next_random(&seed) + 1) / 2 * (double)s.vocab);
    return s;
}

// Rows from .. to - 1 of the subject's tokens. Writes their logits at the same rows of `logits`.
static bool eval(float *logits, const Subject *s, ph_session *session, ph_sequence *sequence, int from,
                 int to) {
    ph_row rows[700];
    for (int i = from; i < to; i++) rows[i - from] = (ph_row){sequence, i, s->tokens[i], true};
    return ph_eval(logits + (size_t)from * s->vocab, session, rows, to - from, &(ph_error){0});
}

typedef struct {
    const Subject *subject;
    ph_session_options session;
    ph_sequence_options sequence;
    int count, piece;
    ph_observer *observer;
    float *logits;
} Run;

static void *carry_out(void *context) {
    Run *r = context;
    if (!r->sequence.window) r->sequence.context = r->count;
    ph_session *session = ph_session_new(r->subject->model, &r->session, &(ph_error){0});
    ph_sequence *sequence = ph_sequence_new(session, &r->sequence, &(ph_error){0});
    ph_observe(session, r->observer, (void *)r->subject);
    for (int from = 0; from < r->count; from += r->piece)
        EXPECT(eval(r->logits, r->subject, session, sequence, from, min_int(r->count, from + r->piece)));
    ph_sequence_free(sequence), ph_session_free(session);
    return r->logits;
}

static float *run(Run r) {
    r.logits = scratch((size_t)r.count * r.subject->vocab, sizeof(float));
    return carry_out(&r);
}

static double *reference(const Subject *s, const int32_t *tokens, int count) {
    double *logits = scratch((size_t)count * s->vocab, sizeof *logits);
    EXPECT(reference_logits(logits, s->model, s->config->ropes, 0, tokens, count, &(ph_error){0}));
    return logits;
}

static bool same(const float *a, const float *b, size_t count) {
    return memcmp((const void *)a, (const void *)b, count * sizeof *a) == 0;
}

// Each instruction set against float64, with every batch size from 1 to 70.
void agreement(const char *path) {
    enum { ROWS = 70 };
    Subject s = load(path);
    const double *want = reference(&s, s.tokens, ROWS);
    const char *type = ph_model_weights(s.model, 0, PH_KEY).type;
    double rounding = strcmp(type, "f32") == 0   ? 1e-4
                      : strcmp(type, "f16") == 0 ? 5e-3
                                                 : 8e-2; // of the cache, and of activations
    for (int i = 0; ph_isa(i); i++)
        for (int precise = 0; precise < 2; precise++) {
            Run r = {&s, {.isa = ph_isa(i), .precise = precise}, .count = ROWS, .piece = ROWS};
            const float *whole = run(r);
            EXPECT_NEAR(relative_error(whole, want, ROWS * s.vocab), 0, precise ? 1e-4 : rounding);
            for (r.count = r.piece = 1; r.count < ROWS;
                 r.count = r.piece += s.config->dim < 128 || r.piece < 9 ? 1 : 30)
                EXPECT(same(run(r), whole, (size_t)r.count * s.vocab));
        }
    ph_model_free(s.model);
}

static void watch(const ph_event *event, void *user) {
    const ph_config *c = ((const Subject *)user)->config;
    float weights[700];
    for (int r = 0; event->stage == PH_ATTENDED && r < event->count; r += 9) {
        double total = 0;
        ph_attention(weights, NULL, event, r, r % c->n_heads);
        for (int key = 0; key <= event->rows[r].position; key++) total += weights[key];
        EXPECT_NEAR(total, 1, 1e-5);
    }
}

// Two sequences at different depths share calls; one takes a wrong turn and goes back.
static void check_sharing(const Subject *s, const float *want) {
    ph_error err;
    ph_session *session =
        ph_session_new(s->model, &(ph_session_options){.threads = 3, .force_threads = true}, &err);
    ph_sequence *a = ph_sequence_new(session, &(ph_sequence_options){.context = 600}, &err),
                *b = ph_sequence_new(session, NULL, &err);
    float *logits = scratch(3 * s->vocab, sizeof *logits);
    EXPECT(ph_feed(NULL, a, s->tokens, 510, &err) && ph_feed(NULL, a, s->tokens, 5, &err));
    for (int i = 0; i < 6; i++) {
        ph_row rows[] = {{b, 2 * i, s->tokens[2 * (size_t)i], false},
                         {b, 2 * i + 1, s->tokens[2 * i + 1], true},
                         {a, 510 + i, s->tokens[510 + i], true}};
        EXPECT(ph_eval(logits, session, rows, 3, &err));
        EXPECT(same(logits, want + (size_t)(2 * i + 1) * s->vocab, s->vocab) &&
               same(logits + s->vocab, want + (size_t)(510 + i) * s->vocab, s->vocab));
    }
    ph_sequence_free(a), ph_sequence_free(b), ph_session_free(session);
}

// Across three segments of the cache: threads, batch sizes, neighbours and observers change no bit.
void same_bits(const char *path) {
    enum { ROWS = 530 };
    Subject s = load(path);
    Run r = {&s, {.threads = 1, .force_threads = true}, .count = ROWS, .piece = ROWS};
    const float *want = run(r);
    static const int CASES[][2] = {{1, 1},   {2, 1},  {2, ROWS}, {3, 7},
                                   {3, 200}, {7, 19}, {7, ROWS}, {16, ROWS}};
    for (int i = 0; i < COUNT(CASES); i++) {
        r.session.threads = CASES[i][0], r.piece = CASES[i][1], r.observer = i == 4 ? watch : NULL;
        EXPECT(same(run(r), want, ROWS * s.vocab));
    }
    check_sharing(&s, want);
    r.session = (ph_session_options){.precise = true};
    EXPECT_NEAR(relative_error(run(r), reference(&s, s.tokens, ROWS), ROWS * s.vocab), 0, 1e-4);
    ph_model_free(s.model);
}

// A call that is refused changes nothing.
void misuse(const char *path) {
    Subject s = load(path);
    ph_error err;
    const float *want = run((Run){&s, .count = 8, .piece = 8});
    ph_session *session = ph_session_new(s.model, NULL, &err), *other = ph_session_new(s.model, NULL, &err);
    ph_sequence *a = ph_sequence_new(session, &(ph_sequence_options){.context = 8}, &err),
                *b = ph_sequence_new(session, NULL, &err);
    ph_sequence *foreign = ph_sequence_new(other, NULL, &err);
    float *logits = scratch(9 * s.vocab, sizeof *logits);
    EXPECT(eval(logits, &s, session, a, 0, 4));
    const ph_row bad[][3] = {{{a, 0, 1}, {b, 0, 1}, {a, 1, 1}},
                             {{a, 0, 1}, {a, 2, 1}, {a, 3, 1}},
                             {{a, 5, 1}, {a, 6, 1}, {a, 7, 1}},
                             {{a, 0, 1}, {a, 1, -1}, {a, 2, 1}},
                             {{a, 0, 1}, {a, 1, 1}, {b, 0, (int32_t)s.vocab}},
                             {{a, 0, 1}, {a, 1, 1}, {foreign, 0, 1}}};
    for (int i = 0; i < COUNT(bad); i++)
        EXPECT(!ph_eval(logits, session, bad[i], 3, &err) && err.status == PH_ARGUMENT && *err.message);
    EXPECT(!eval(logits, &s, session, a, 4, 9) && !ph_eval(NULL, session, &(ph_row){a, 4, 1, true}, 1, &err));
    EXPECT(ph_sequence_length(a) == 4 && ph_sequence_length(b) == 0 && eval(logits, &s, session, a, 4, 8) &&
           same(logits, want, 8 * s.vocab));
    EXPECT(!ph_session_new(s.model, &(ph_session_options){.threads = -1}, &err) &&
           !ph_sequence_new(session, &(ph_sequence_options){.window = 4, .sinks = 4}, &err));
    ph_sequence_free(a), ph_sequence_free(b), ph_sequence_free(foreign), ph_session_free(session),
        ph_session_free(other), ph_model_free(s.model);
}

void shared_model(const char *path) {
    enum { ROWS = 200 };
    Subject s = load(path);
    Run runs[2];
    pthread_t threads[2];
    for (int i = 0; i < 2; i++)
        runs[i] = (Run){&s,
                        {.threads = 2},
                        .count = ROWS,
                        .piece = 1 + 6 * i,
                        .logits = scratch(ROWS * s.vocab, sizeof(float))};
    for (int i = 0; i < 2; i++) EXPECT(pthread_create(&threads[i], NULL, carry_out, &runs[i]) == 0);
    const float *want = run((Run){&s, .count = ROWS, .piece = ROWS});
    for (int i = 0; i < 2; i++)
        EXPECT(pthread_join(threads[i], NULL) == 0 && same(runs[i].logits, want, ROWS * s.vocab));
    ph_model_free(s.model);
}

// In a model of one layer a key depends on its own token alone, so the survivors can be run afresh.
void rolling_window(const char *path) {
    static const int CASES[][3] = {
        {32, 4, 1}, {32, 4, 300}, {32, 0, 50}, {5, 4, 9}, {400, 270, 128}}; // window, sinks, piece
    Subject s = load(path);
    for (int i = 0; i < COUNT(CASES); i++) {
        int window = CASES[i][0], sinks = CASES[i][1],
            count = min_int(101 * window, window < 100 ? MOST : 1500);
        const float *logits =
            run((Run){&s, {.precise = true}, {.window = window, .sinks = sinks}, count, CASES[i][2]});
        const int ends[] = {window, window + 1, window + 2, count / 2, count};
        for (int j = 0; j < COUNT(ends); j++) {
            int32_t survivors[400];
            for (int t = 0; t < window; t++) survivors[t] = s.tokens[t < sinks ? t : ends[j] - window + t];
            const double *want = reference(&s, survivors, window) + (size_t)(window - 1) * s.vocab;
            EXPECT_NEAR(relative_error(logits + (size_t)(ends[j] - 1) * s.vocab, want, s.vocab), 0, 1e-4);
        }
    }
    ph_model_free(s.model);
}

// With an original length of 16: a prompt of 12 and then single tokens, and back again.
void longrope(const char *path) {
    Subject s = load(path);
    ph_session *session = ph_session_new(s.model, NULL, &(ph_error){0});
    ph_sequence *sequence = ph_sequence_new(session, NULL, &(ph_error){0});
    float *logits = scratch(20 * s.vocab, sizeof *logits);
    static const int ENDS[] = {12, 13, 14, 15, 16, 17, 18, 19, 20, 15, 16, 17};
    for (int i = 0; i < COUNT(ENDS); i++) {
        size_t last = (size_t)(ENDS[i] - 1) * s.vocab;
        EXPECT(eval(logits, &s, session, sequence, i ? ENDS[i] - 1 : 0, ENDS[i]));
        EXPECT_NEAR(relative_error(logits + last, reference(&s, s.tokens, ENDS[i]) + last, s.vocab), 0, 1e-4);
    }
    ph_sequence_free(sequence), ph_session_free(session), ph_model_free(s.model);
}

// The last layer's up matrix, as raw floats; only its last row if it is large.
void print_weights(const char *path) {
    Subject s = load(path);
    int rows = s.config->hidden_dim > 1024 ? 1 : s.config->hidden_dim;
    float *floats = scratch((size_t)rows * (size_t)s.config->dim, sizeof *floats);
    ph_model_read(floats, s.model, s.config->n_layers - 1, PH_UP, s.config->hidden_dim - rows, rows);
    fwrite(floats, sizeof *floats, (size_t)rows * (size_t)s.config->dim, stdout);
    ph_model_free(s.model);
}
