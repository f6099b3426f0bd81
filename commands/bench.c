// bench: prefill and decode, beside what the machine could do at best.
#include "commands/job.h"

#include <math.h>
#include <stdlib.h>

typedef struct {
    Job *job;
    int batch;
    ph_sequence **sequences; // [batch]
    ph_row *rows;
    float *logits;
    ph_ceilings ceilings;
    double cache_ops; // the ceiling for attention
} Bench;

// One call: `count` tokens from `position` on, for each of `n` sequences, with logits for the last.
static bool run(Bench *b, int n, int position, int count) {
    for (int i = 0; i < n * count; i++) {
        int at = position + i % count;
        int32_t token =
            (int32_t)((uint32_t)(at + i / count) * 2654435761u % (uint32_t)b->job->config->vocab_size);
        b->rows[i] = (ph_row){b->sequences[i / count], at, token, i % count == count - 1};
    }
    return ph_eval(b->logits, b->job->session, b->rows, n * count, b->job->err);
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

// The median time of `calls` calls in a row. A short first run, which maps the pages, is not counted.
static bool measure(double *seconds, Bench *b, int n, int calls, int count) {
    const Options *o = &b->job->options;
    double times[1001];
    for (int trial = 0; trial <= o->repeat; trial++) {
        double start = now();
        for (int i = 0; i < (trial ? calls : 1); i++)
            if (!run(b, n, o->depth + i * count, trial ? count : min_int(count, 128))) return false;
        times[trial] = now() - start;
    }
    qsort(times + 1, (size_t)o->repeat, sizeof *times, ascending);
    *seconds = times[1 + o->repeat / 2];
    return true;
}

// The least time that such a call could take: to read what it must, or to do its arithmetic.
static double least_time(const Bench *b, int n, double position, int count) {
    const ph_config *c = b->job->config;
    double bytes = 0, weight_ops = 0, cache_ops = 0;
    for (int l = 0; l < c->n_layers; l++) {
        int finished = l == c->n_layers - 1 ? 1 : count; // the last layer drops rows once they are cached
        for (ph_role role = l ? PH_QUERY : PH_CLASSIFIER; role < PH_ROLES; role++) {
            ph_weights w = ph_model_weights(b->job->model, l, role);
            bytes += (double)w.bytes;
            weight_ops += 2.0 * w.rows * w.cols * n *
                          (role == PH_CLASSIFIER ? 1
                           : role <= PH_VALUE    ? count
                                                 : finished);
        }
        double reach = c->layers[l].window ? c->layers[l].window : INFINITY;
        bytes += (double)ph_cache_bytes(b->job->session) / c->n_layers * n * fmin(position + count, reach);
        cache_ops +=
            4.0 * c->n_heads * c->head_dim * n * finished * fmin(position + (count + 1) / 2.0, reach);
    }
    return fmax(bytes / b->ceilings.bytes_per_second,
                weight_ops / b->ceilings.weight_ops + cache_ops / b->cache_ops);
}

static bool run_all(Bench *b, int prompt, int generate) {
    Job *job = b->job;
    const Options *o = &job->options;
    double prefill = NAN, decode = NAN;
    ph_sequence_options room = {.context = o->depth + max_int(prompt, generate)};
    for (int i = 0; i < b->batch; i++)
        if (!(b->sequences[i] = ph_sequence_new(job->session, &room, job->err))) return false;
    if ((o->depth && !run(b, b->batch, 0, o->depth)) || (prompt && !measure(&prefill, b, 1, 1, prompt)) ||
        (generate && !measure(&decode, b, b->batch, generate, 1)))
        return false;

    b->ceilings = ph_measure_ceilings(job->session);
    b->cache_ops = ph_measure_cache_ops(job->session);
    double prefill_share = least_time(b, 1, o->depth, prompt) / prefill;
    double decode_share = generate * least_time(b, b->batch, o->depth + (generate - 1) / 2.0, 1) / decode;
    const ph_session_options *session = ph_session_settings(job->session);
    if (o->json) {
        printf("{\"isa\": \"%s\", \"threads\": %d, \"prompt\": %d, \"generate\": %d, \"depth\": %d, "
               "\"batch\": %d",
               session->isa, session->threads, prompt, generate, o->depth, b->batch);
        print_json_field(stdout, "prefill_tok_s", prompt / prefill),
            print_json_field(stdout, "prefill_share", prefill_share);
        print_json_field(stdout, "decode_tok_s", (double)b->batch * generate / decode),
            print_json_field(stdout, "decode_share", decode_share);
        print_json_field(stdout, "ceiling_bytes_s", b->ceilings.bytes_per_second),
            print_json_field(stdout, "ceiling_weight_ops_s", b->ceilings.weight_ops);
        print_json_field(stdout, "ceiling_float_ops_s", b->ceilings.float_ops),
            print_json_field(stdout, "ceiling_cache_ops_s", b->cache_ops);
        return puts("}"), true;
    }
    if (prompt)
        printf("prefill %5d  %10.1f tok/s  %3.0f%% of the ceiling\n", prompt, prompt / prefill,
               100 * prefill_share);
    if (generate)
        printf("decode  %5d  %10.1f tok/s  %3.0f%% of the ceiling\n", generate,
               (double)b->batch * generate / decode, 100 * decode_share);
    printf(
        "ceilings (%s, %d threads): %.1f GB/s, %.0f Gop/s in the weights' type, %.0f Gop/s in the cache's\n",
        session->isa, session->threads, b->ceilings.bytes_per_second / 1e9, b->ceilings.weight_ops / 1e9,
        b->cache_ops / 1e9);
    return true;
}

bool bench(Job *job) {
    const Options *o = &job->options;
    if (!job_load(job, o->paths[0])) return false;
    int prompt = o->prompt == ABSENT ? min_int(512, job->context) : o->prompt;
    int generate = o->generate == ABSENT ? min_int(128, job->context) : o->generate;
    Bench b = {.job = job, .batch = max_int(1, o->batch)};
    int64_t n_rows = (int64_t)b.batch * (o->depth + 1) + prompt;
    if (n_rows > 1 << 24)
        return fail(job->err, PH_ARGUMENT,
                    "--prompt, or --batch times --depth, is past the limit of %d tokens", 1 << 24);
    bool ok = (b.sequences = arena_alloc(&job->arena, (size_t)b.batch, sizeof(ph_sequence *), job->err)) &&
              ALLOCATE(b.rows, &job->arena, n_rows, job->err) &&
              ALLOCATE(b.logits, &job->arena, (size_t)b.batch * (size_t)job->config->vocab_size, job->err) &&
              run_all(&b, prompt, generate);
    for (int i = 0; b.sequences && i < b.batch; i++) ph_sequence_free(b.sequences[i]);
    return ok;
}
