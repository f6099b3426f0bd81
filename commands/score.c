// score: how well a model predicts a text, alone or beside a second model.
#include "base/npy.h"
#include "commands/job.h"

#include <math.h>
#include <stdlib.h>

// Logits are made a piece at a time: in pieces of at most this many rows, and about this many bytes.
enum { PIECE_ROWS = 128, PIECE_BYTES = 32 << 20, BINS = 24 };

typedef struct {
    ph_session *session;
    ph_sequence *sequence;
    float *logits;
    double loss, by_position[BINS]; // sums
} Side;

typedef struct {
    Job *job;
    int n_sides; // the second is --against, or the same model without the experiment
    Side sides[2];
    ph_model *other;
    bool *silenced; // [n_layers][n_heads]
    Output file;
    int piece, chunk, bin_width;
    int n_chunks, n_predicted, n_agreed, in_bin[BINS];
    double kl;
} Scorer;

// ---- Experiments

static void silence_heads(const ph_event *event, void *user) {
    const Scorer *s = user;
    const ph_config *c = s->job->config;
    for (int i = 0; event->stage == PH_ATTENDED && i < event->count * c->n_heads; i++)
        if (s->silenced[event->layer * c->n_heads + i % c->n_heads])
            memset(event->heads + (size_t)i * (size_t)c->head_dim, 0, (size_t)c->head_dim * sizeof(float));
}

static bool read_silenced(Scorer *s) {
    Job *job = s->job;
    const ph_config *c = job->config;
    if (!ALLOCATE(s->silenced, &job->arena, c->n_layers * c->n_heads, job->err)) return false;
    for (int i = 0, layer, head; i < job->options.silence.count; i++)
        for (const char *at = job->options.silence.items[i]; *at; at += *at == ',') {
            at = parse_pair(&layer, &head, at, '.');
            if (!at || layer >= c->n_layers || head >= c->n_heads)
                return fail(job->err, PH_ARGUMENT, "--silence takes LAYER.HEAD, up to %d.%d, not \"%s\"",
                            c->n_layers - 1, c->n_heads - 1, job->options.silence.items[i]);
            s->silenced[layer * c->n_heads + head] = true;
        }
    return true;
}

// A pair stands still when its frequency is divided by infinity.
static bool freeze_pairs(ph_rope *rope, Job *job) {
    int first, last, pairs = rope->dims / 2;
    const char *rest = parse_pair(&first, &last, job->options.freeze, '-');
    if (!rest || *rest || first > last || last >= pairs)
        return fail(job->err, PH_ARGUMENT, "--freeze-pairs takes FIRST-LAST within 0-%d, not \"%s\"",
                    pairs - 1, job->options.freeze);
    const double **lists[] = {&rope->divisors, &rope->long_divisors};
    for (int list = 0; list < COUNT(lists); list++) {
        double *divisors;
        if (!ALLOCATE(divisors, &job->arena, pairs, job->err)) return false;
        for (int i = 0; i < pairs; i++)
            divisors[i] = i >= first && i <= last ? INFINITY : *lists[list] ? (*lists[list])[i] : 1;
        *lists[list] = divisors;
    }
    return true;
}

// ---- Setting up

static bool open_side(Scorer *s, const ph_model *model, const ph_session_options *options) {
    Job *job = s->job;
    Side *side = &s->sides[s->n_sides++];
    return (side->session = ph_session_new(model, options, job->err)) &&
           (side->sequence = ph_sequence_new(side->session, &job->options.sequence, job->err)) &&
           ALLOCATE(side->logits, &job->arena, s->piece * job->config->vocab_size, job->err);
}

static bool open_sides(Scorer *s) {
    Job *job = s->job;
    const Options *o = &job->options;
    ph_rope ropes[PH_MAX_ROPES];
    ph_session_options changed = o->session, plain = o->session;
    changed.ropes = memcpy(ropes, job->ropes, sizeof ropes);
    for (int i = 0; o->freeze && i < job->config->n_ropes; i++)
        if (!freeze_pairs(&ropes[i], job)) return false;
    if (!read_silenced(s) || !open_side(s, job->model, &changed)) return false;
    if (o->silence.count) ph_observe(s->sides[0].session, silence_heads, s);
    if (!o->against) return !(o->freeze || o->silence.count) || open_side(s, job->model, &plain);

    if (!(s->other = ph_model_load(o->against, NULL, job->err))) return false;
    if (ph_model_config(s->other)->vocab_size != job->config->vocab_size)
        return fail(job->err, PH_UNSUPPORTED,
                    "%s: has a vocabulary of %d, so it cannot be compared with one of %d", o->against,
                    ph_model_config(s->other)->vocab_size, job->config->vocab_size);
    plain.ropes = NULL, plain.rope_offset = 0;
    return open_side(s, s->other, &plain);
}

// ---- Scoring

static void count_prediction(Scorer *s, int row, int position, int32_t target) {
    int vocab = s->job->config->vocab_size, bin = position / s->bin_width;
    const float *logits[2] = {0};
    double normalizers[2] = {0};
    for (int i = 0; i < s->n_sides; i++) {
        logits[i] = s->sides[i].logits + (size_t)row * (size_t)vocab;
        normalizers[i] = ph_log_sum_exp(logits[i], vocab);
        double loss = normalizers[i] - logits[i][target];
        s->sides[i].loss += loss, s->sides[i].by_position[bin] += loss;
    }
    s->n_predicted++, s->in_bin[bin]++;
    if (s->n_sides < 2) return;
    s->kl += divergence(logits[0], logits[1], vocab);
    s->n_agreed += likeliest(logits[0], vocab) == likeliest(logits[1], vocab);
}

// Runs ids [from, to) from position 0, after `bos` unless that is -1. The BOS's row then predicts
// ids[from], and so takes the place in the file of the row that the chunk before ended on.
static bool score_chunk(Scorer *s, int from, int to, int32_t bos, bool keeps_last_row) {
    Job *job = s->job;
    int first = from - (bos >= 0), length = to - first, vocab = job->config->vocab_size;
    s->n_chunks++;
    for (int start = 0; start < length; start += s->piece) {
        int count = min_int(s->piece, length - start);
        for (Side *side = s->sides; side < s->sides + s->n_sides; side++) {
            ph_row rows[PIECE_ROWS];
            for (int i = 0, at = start; i < count; i++, at++)
                rows[i] = (ph_row){side->sequence, at, at || bos < 0 ? job->ids[first + at] : bos, true};
            ph_sequence_plan(side->sequence, length);
            if (!ph_eval(side->logits, side->session, rows, count, job->err)) return false;
        }
        for (int i = 0; i < count && start + i + 1 < length; i++)
            count_prediction(s, i, start + i, job->ids[first + start + i + 1]);
        size_t rows = (size_t)count - (start + count == length && !keeps_last_row);
        if (s->file.stream &&
            fwrite(s->sides[0].logits, sizeof(float) * (size_t)vocab, rows, s->file.stream) != rows)
            return output_close(&s->file, true, job->err); // which reports it
    }
    return true;
}

static bool score_all(Scorer *s) {
    Job *job = s->job;
    int32_t bos = job->options.ids || job->options.no_bos ? -1 : ph_tokenizer_bos(job->tokenizer);
    if (job->options.logits) {
        if (!output_open(&s->file, job->options.logits, job->err)) return false;
        npy_write_header(s->file.stream, "<f4",
                         (size_t[]){(size_t)job->n_ids, (size_t)job->config->vocab_size}, 2);
    }
    for (int from = 0, to; from < job->n_ids; from = to) {
        to = from + min_int(job->n_ids - from, s->chunk - (from && bos >= 0));
        if (!score_chunk(s, from, to, from ? bos : -1, bos < 0 || to == job->n_ids)) return false;
    }
    return !s->file.stream || output_close(&s->file, true, job->err);
}

// ---- Reporting

static int last_in_bin(const Scorer *s, int bin) {
    return min_int((bin + 1) * s->bin_width, s->chunk - 1) - 1;
}

static void draw_by_position(const Scorer *s) {
    enum { WIDTH = 48 };
    double highest = 1e-9;
    for (int bin = 0; bin < BINS && s->in_bin[bin]; bin++)
        for (int i = 0; i < s->n_sides; i++)
            highest = fmax(highest, s->sides[i].by_position[bin] / s->in_bin[bin]);
    printf("\n%15s  %6s%s\n", "positions", "loss", s->n_sides > 1 ? "   other (marked |)" : "");
    for (int bin = 0; bin < BINS && s->in_bin[bin]; bin++) {
        double loss = s->sides[0].by_position[bin] / s->in_bin[bin],
               other = s->sides[1].by_position[bin] / s->in_bin[bin];
        long bar = lround(loss / highest * WIDTH),
             mark = s->n_sides > 1 ? lround(other / highest * WIDTH) : -1;
        printf("%7d-%-7d  %6.3f  ", bin * s->bin_width, last_in_bin(s, bin), loss);
        if (s->n_sides > 1) printf("%6.3f  ", other);
        for (long x = 0; x < bar || x <= mark; x++) fputs(x == mark ? "|" : x < bar ? "█" : " ", stdout);
        putchar('\n');
    }
}

static void print_json(const Scorer *s, double loss, double other) {
    printf("{\"tokens\": %d, \"predicted\": %d, \"chunks\": %d", s->job->n_ids, s->n_predicted, s->n_chunks);
    print_json_field(stdout, "loss", loss), print_json_field(stdout, "perplexity", exp(loss));
    if (s->n_sides > 1) {
        print_json_field(stdout, "other_loss", other), print_json_field(stdout, "kl", s->kl / s->n_predicted);
        print_json_field(stdout, "top1_agreement", (double)s->n_agreed / s->n_predicted);
    }
    for (int bin = 0; s->job->options.by_position && bin < BINS && s->in_bin[bin]; bin++) {
        printf("%s{\"first\": %d, \"last\": %d", bin ? ", " : ", \"by_position\": [", bin * s->bin_width,
               last_in_bin(s, bin));
        for (int i = 0; i < s->n_sides; i++)
            print_json_field(stdout, i ? "other_loss" : "loss",
                             s->sides[i].by_position[bin] / s->in_bin[bin]);
        putchar('}');
    }
    puts(s->job->options.by_position && s->n_predicted ? "]}" : "}");
}

static void report(const Scorer *s) {
    const Job *job = s->job;
    const ph_sequence_options *sequence = &job->options.sequence;
    double loss = s->sides[0].loss / s->n_predicted, other = s->sides[1].loss / s->n_predicted;
    if (s->n_chunks > 1)
        note("the text is longer than the context of %d, so it was scored in %d chunks", s->chunk,
             s->n_chunks);
    if (sequence->window && job->n_ids > sequence->window)
        note("the window evicted %d tokens, and kept the first %d", job->n_ids - sequence->window,
             sequence->sinks);
    if (job->options.json) return print_json(s, loss, other);

    printf("tokens      %d\nloss        %.4f nats\nperplexity  %.4f\n", job->n_ids, loss, exp(loss));
    if (s->n_sides > 1)
        printf("%-11s %.4f nats, so the loss is %+.4f\nKL          %.3g nats\nsame top 1  %.2f%%\n",
               s->other ? "other model" : "untouched", other, loss - other, s->kl / s->n_predicted,
               100.0 * s->n_agreed / s->n_predicted);
    if (job->options.by_position) draw_by_position(s);
}

bool score(Job *job) {
    const Options *o = &job->options;
    if (!has_input(o)) return fail(job->err, PH_ARGUMENT, "score needs an input: -i TEXT, -f FILE or --ids");
    if (!job_load(job, o->paths[0]) || (!o->ids && !job_load_tokenizer(job, true)) || !job_read_ids(job))
        return false;
    if (job->n_ids < (o->logits ? 1 : 2) || job->context < 2)
        return fail(job->err, PH_ARGUMENT,
                    "scoring takes at least 2 tokens, but the input has %d and the context holds %d",
                    job->n_ids, job->context);

    Scorer s = {.job = job, .chunk = o->sequence.window ? job->n_ids : min_int(job->n_ids, job->context)};
    s.piece = max_int(1, min_int(PIECE_ROWS, PIECE_BYTES / (int)sizeof(float) / job->config->vocab_size));
    s.bin_width = divide_up(s.chunk, BINS);
    bool ok = open_sides(&s) && score_all(&s);
    if (ok) report(&s);
    output_close(&s.file, false, job->err);
    for (int i = 0; i < s.n_sides; i++)
        ph_sequence_free(s.sides[i].sequence), ph_session_free(s.sides[i].session);
    ph_model_free(s.other);
    return ok;
}
