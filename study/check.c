// check: RoPE, proved on the user's own checkpoint and through the real kernels.
#include "study/check.h"

#include <math.h>

static const double LOGIT_BOUND = 1e-4, KL_BOUND = 0.05;
enum { MOST_TOKENS = 64, SHIFT = 100000 };

typedef struct {
    Job *job;
    int count;
    int32_t tokens[MOST_TOKENS];
    size_t n_logits;
    ph_rope truth[PH_MAX_ROPES];
    double *expected; // the float64 pass under `truth`
    double *whole;    // the engine's own logits, from one call
    float *logits;
    Saboteur saboteur;
} Checker;

void record(Results *results, const char *name, const char *claim, double error, double bound) {
    Result *result = results->items;
    while (result < results->items + results->count && strcmp(result->name, name) != 0) result++;
    if (result == results->items + results->count)
        *result = (Result){name, claim, error, bound}, results->count++;
    result->error = fmax(result->error, error);
}

// ---- End to end

// Runs the tokens in a call of `first` rows, and then calls of `later`.
static bool run(Checker *c, ph_session_options options, int first, int later) {
    const Job *job = c->job;
    options.ropes = c->saboteur.ropes;
    ph_session *session = ph_session_new(job->model, &options, job->err);
    ph_sequence *sequence =
        session ? ph_sequence_new(session, &(ph_sequence_options){.context = c->count}, job->err) : NULL;
    bool ok = sequence;
    if (ok && c->saboteur.fault) ph_observe(session, saboteur_observe, &c->saboteur);
    for (int start = 0, n; ok && start < c->count; start += n) {
        ph_row rows[MOST_TOKENS];
        n = min_int(start ? later : first, c->count - start);
        for (int i = 0; i < n; i++) rows[i] = (ph_row){sequence, start + i, c->tokens[start + i], true};
        ph_sequence_plan(sequence, c->count);
        ok = ph_eval(c->logits + (size_t)start * (size_t)job->config->vocab_size, session, rows, n, job->err);
    }
    ph_sequence_free(sequence);
    ph_session_free(session);
    return ok;
}

static bool compare(Results *results, const char *name, const char *claim, Checker *c,
                    ph_session_options options, int first, int later) {
    if (!run(c, options, first, later)) return false;
    record(results, name, claim, relative_error(c->logits, c->whole, c->n_logits), LOGIT_BOUND);
    return true;
}

// Dynamic NTK and LongRoPE choose their frequencies by the last position, so a shift changes them.
static bool may_shift(const Checker *c, int64_t length) {
    for (const ph_rope *rope = c->truth; rope < c->truth + c->job->config->n_ropes; rope++)
        if (ph_rope_is_stretched(rope, length + SHIFT) &&
            (rope->scaling == PH_ROPE_DYNAMIC || !ph_rope_is_stretched(rope, length)))
            return false;
    return true;
}

static bool check_default_mode(Results *results, Checker *c, ph_session_options options) {
    size_t vocab = (size_t)c->job->config->vocab_size;
    float *precise = c->logits + c->n_logits;
    for (size_t i = 0; i < c->n_logits; i++) precise[i] = (float)c->whole[i];
    options.precise = false;
    if (!run(c, options, c->count, 0)) return false;
    double total = 0;
    for (size_t at = 0; at < c->n_logits; at += vocab)
        total += divergence(precise + at, c->logits + at, (int)vocab);
    record(results, "default", "the default mode is close to --precise (mean KL, nats)", total / c->count,
           KL_BOUND);
    return true;
}

static bool check_all(Results *results, Checker *c) {
    ph_session_options options = c->job->options.session, shifted;
    options.precise = true;
    shifted = options, shifted.rope_offset += SHIFT;
    saboteur_prepare(&c->saboteur, c->truth);
    for (int i = 0; i < c->job->config->n_ropes; i++)
        check_identities(results, &c->saboteur.ropes[i], &c->truth[i]);

    if (!run(c, options, c->count, 0)) return false;
    record(results, "float64", "logits equal an independent float64 pass",
           relative_error(c->logits, c->expected, c->n_logits), LOGIT_BOUND);
    for (size_t i = 0; i < c->n_logits; i++) c->whole[i] = c->logits[i];

    const char *shift = "shifting every position by 100,000 changes nothing";
    record(results, "shift", shift, NAN, LOGIT_BOUND);
    if ((may_shift(c, options.rope_offset + c->count) &&
         !compare(results, "shift", shift, c, shifted, c->count, 0)) ||
        !compare(results, "cached", "token by token = all at once", c, options, c->count / 2, 1) ||
        !compare(results, "chunked", "in chunks = all at once", c, options, 3, 5))
        return false;
    if (c->saboteur.fault) return true; // the rest would have the same fault on both sides

    for (int i = 0; ph_isa(i); i++) {
        ph_session_options other = options;
        other.isa = ph_isa(i);
        if (!compare(results, other.isa, "this instruction set agrees", c, other, c->count, 0)) return false;
    }
    return check_default_mode(results, c, options);
}

static bool set_truth(Checker *c, const ph_rope *ropes) {
    memcpy(c->truth, ropes, sizeof c->truth);
    return reference_logits(c->expected, c->job->model, ropes, c->job->options.session.rope_offset, c->tokens,
                            c->count, c->job->err);
}

// ---- Reports

static bool print_results(const Results *results, const Checker *c) {
    bool json = c->job->options.json, passed = true;
    if (json) printf("{\"checks\": [");
    for (const Result *r = results->items; r < results->items + results->count; r++) {
        passed &= !has_failed(r);
        if (json) {
            printf("%s{\"name\": \"%s\", \"claim\": \"%s\", \"passed\": %s", r == results->items ? "" : ", ",
                   r->name, r->claim, has_failed(r) ? "false" : "true");
            print_json_field(stdout, "error", r->error), print_json_field(stdout, "bound", r->bound),
                putchar('}');
            continue;
        }
        if (r == results->items) puts("The mathematics");
        if (strcmp(r->name, "float64") == 0)
            printf("\nEnd to end on %d tokens, with errors as a share of the largest logit\n", c->count);
        if (isnan(r->error))
            printf("  skip  %-12s does not apply: this variant's frequencies follow the length\n", r->name);
        else
            printf("  %-4s  %-12s %7.1e %s %5.0e  %s\n", has_failed(r) ? "FAIL" : "ok", r->name, r->error,
                   has_failed(r) ? "> " : "<=", r->bound, r->claim);
    }
    if (json) putchar(']');
    return passed;
}

// Returns whether any check failed.
static bool print_catches(Fault fault, const Results *results, bool json) {
    int caught = 0;
    json ? printf("%s{\"fault\": \"%s\", \"caught_by\": [", fault > 1 ? ", " : "", FAULT_NAMES[fault])
         : printf("  %-28s ", FAULT_NAMES[fault]);
    for (const Result *r = results->items; r < results->items + results->count; r++) {
        if (!has_failed(r)) continue;
        json ? printf("%s\"%s\"", caught ? ", " : "", r->name)
             : printf("%s%s (%.0e)", caught ? ", " : "caught by ", r->name, r->error);
        caught++;
    }
    fputs(json ? "]}" : caught ? "\n" : "NOT CAUGHT\n", stdout);
    return caught;
}

// Scaling cannot be dropped from a model that has none, so the last two faults are tried under YaRN.
static bool self_test(bool *passed, Checker *c) {
    const Job *job = c->job;
    ph_rope yarn[PH_MAX_ROPES];
    for (int i = 0; i < PH_MAX_ROPES; i++) {
        yarn[i] = ph_rope_plain(job->ropes[i].dims, job->ropes[i].pairing, job->ropes[i].theta);
        yarn[i].scaling = PH_ROPE_YARN, yarn[i].factor = 4, yarn[i].original_length = MOST_TOKENS;
    }
    fputs(job->options.json ? ", \"faults\": [" : "\nKnown faults, and the checks that catch them\n", stdout);
    for (Fault fault = NO_FAULT + 1; fault < FAULTS; fault++) {
        Results results = {0};
        c->saboteur.fault = fault;
        if ((fault == SCALING_DROPPED && !set_truth(c, yarn)) || !check_all(&results, c)) return false;
        *passed &= print_catches(fault, &results, job->options.json);
    }
    fputs(job->options.json ? "]" : "", stdout);
    return true;
}

bool check(Job *job) {
    const Options *o = &job->options;
    if (!job_load(job, o->paths[0]) ||
        (has_input(o) && !((o->ids || job_load_tokenizer(job, true)) && job_read_ids(job))))
        return false;
    if (has_input(o) && job->n_ids < 2)
        return fail(job->err, PH_ARGUMENT, "ranking takes at least 2 tokens, but the input has %d",
                    job->n_ids);
    const ph_config *config = job->config;

    // The float64 pass is slow, so a larger model gets fewer tokens: the text's, then random ones.
    Checker c = {.job = job,
                 .count = (int)fmax(12, fmin(MOST_TOKENS, 3e9 / count_parameters(job))),
                 .saboteur.config = config};
    uint64_t seed = 1;
    for (int i = 0; i < c.count; i++)
        c.tokens[i] =
            i < job->n_ids ? job->ids[i] : (int32_t)((next_random(&seed) + 1) / 2 * config->vocab_size);
    c.n_logits = (size_t)c.count * (size_t)config->vocab_size;
    int per_head = c.count * config->head_dim;
    Results results = {0};
    Ranking ranking = {0};
    if (!ALLOCATE(c.expected, &job->arena, c.n_logits, job->err) ||
        !ALLOCATE(c.whole, &job->arena, c.n_logits, job->err) ||
        !ALLOCATE(c.logits, &job->arena, 2 * c.n_logits, job->err) ||
        !ALLOCATE(c.saboteur.q, &job->arena, per_head * config->n_heads, job->err) ||
        !ALLOCATE(c.saboteur.k, &job->arena, per_head * config->n_kv_heads, job->err) ||
        !set_truth(&c, job->ropes) || !check_all(&results, &c) ||
        (has_input(o) && !rank_settings(&ranking, job)))
        return false;

    bool passed = print_results(&results, &c);
    if (has_input(o)) print_ranking(&ranking, o->json);
    if (o->self_test && !self_test(&passed, &c)) return false;
    o->json ? printf(", \"passed\": %s}\n", passed ? "true" : "false")
            : printf("\n%s\n", passed ? "All checks passed." : "Some checks FAILED.");
    job->found_fault = !passed;
    return true;
}
