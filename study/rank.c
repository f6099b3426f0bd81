// An engine can be perfectly consistent with the wrong theta. Only the model knows what it was
// trained with, and it tells through its loss on real text.
#include "study/check.h"

#include <math.h>
#include <stdlib.h>

// Neighbouring tokens' losses go together, so uncertainty is judged from blocks of them.
enum { BLOCK = 8, MIN_BLOCKS = 4, PIECE = 64 };
static const double CLEAR_CHANGE = 0.03, CLEAR_ERRORS = 3; // in nats, and in standard errors

static Candidate *add_candidate(Ranking *ranking, const Job *job) {
    Candidate *candidate = &ranking->items[ranking->count++];
    memcpy(candidate->ropes, job->ropes, sizeof candidate->ropes);
    return candidate;
}

static void list_candidates(Ranking *ranking, const Job *job) {
    const ph_rope *own = &job->ropes[0];
    add_candidate(ranking, job);
    Candidate *c = add_candidate(ranking, job);
    c->ropes[0].pairing = c->ropes[1].pairing = own->pairing == PH_ADJACENT ? PH_HALVES : PH_ADJACENT,
    c->is_far = true;
    snprintf(c->flags, sizeof c->flags, "--rope-pairing %s", pairing_name(c->ropes[0].pairing));

    const double thetas[] = {own->theta / 10, own->theta * 10, 1e3, 1e4, 1e5, 5e5, 1e6};
    for (int i = 0; i < COUNT(thetas); i++) {
        if (thetas[i] == own->theta || (i > 1 && (thetas[i] == thetas[0] || thetas[i] == thetas[1])))
            continue;
        c = add_candidate(ranking, job);
        c->ropes[0].theta = thetas[i], c->is_far = i < 2;
        snprintf(c->flags, sizeof c->flags, "--rope-theta %.9g", thetas[i]);
    }
    static const struct {
        ph_rope_scaling scaling;
        double factor;
    } SCALINGS[] = {{PH_ROPE_DEFAULT, 1},
                    {PH_ROPE_LINEAR, 2},
                    {PH_ROPE_LINEAR, 4},
                    {PH_ROPE_YARN, 4},
                    {PH_ROPE_LLAMA3, 8}};
    for (int i = 0; i < COUNT(SCALINGS); i++) {
        if (SCALINGS[i].scaling == own->scaling && SCALINGS[i].factor == own->factor && !own->divisors)
            continue;
        c = add_candidate(ranking, job);
        c->ropes[0] = ph_rope_plain(own->dims, own->pairing, own->theta);
        c->ropes[0].scaling = SCALINGS[i].scaling, c->ropes[0].factor = SCALINGS[i].factor;
        c->ropes[0].original_length = max_int(2, own->original_length);
        snprintf(c->flags, sizeof c->flags, i ? "--rope-scaling %s:%g" : "--rope-scaling none",
                 ph_rope_scaling_name(SCALINGS[i].scaling), SCALINGS[i].factor);
    }
}

// Adds each token's loss to its block. Where the context is full, the text starts afresh from a BOS.
static bool measure(double *blocks, float *logits, const Candidate *candidate, const Job *job, int count) {
    ph_session_options options = job->options.session;
    options.ropes = candidate->ropes;
    ph_session *session = ph_session_new(job->model, &options, job->err);
    ph_sequence *sequence = session ? ph_sequence_new(session, &job->options.sequence, job->err) : NULL;
    bool ok = sequence;
    for (int start = 0, n; ok && start < count; start += n) {
        ph_row rows[PIECE];
        int position = start % job->context, length = min_int(job->context, count - start + position),
            vocab = job->config->vocab_size;
        n = min_int(PIECE, length - position);
        for (int i = 0; i < n; i++) rows[i] = (ph_row){sequence, position + i, job->ids[start + i], true};
        if (position == 0 && job->tokenizer && job->ids[0] == ph_tokenizer_bos(job->tokenizer))
            rows[0].token = job->ids[0];
        ph_sequence_plan(sequence, length);
        ok = ph_eval(logits, session, rows, n, job->err);
        for (int i = 0; ok && i < n; i++) {
            const float *row = logits + (size_t)i * (size_t)vocab;
            blocks[(start + i) / BLOCK] += ph_log_sum_exp(row, vocab) - row[job->ids[start + i + 1]];
        }
    }
    ph_sequence_free(sequence);
    ph_session_free(session);
    return ok;
}

static bool is_clear(const Candidate *c, double sign) {
    return sign * c->change > fmax(CLEAR_CHANGE, CLEAR_ERRORS * c->uncertainty);
}

static int by_loss(const void *a, const void *b) {
    const Candidate *x = a, *y = b;
    return x->loss != y->loss ? (x->loss > y->loss) - (x->loss < y->loss) : strcmp(x->flags, y->flags);
}

bool rank_settings(Ranking *ranking, Job *job) {
    // A few seconds' worth, unless -c asks for more: scaling shows only at a distance.
    int affordable =
        (int)fmax(job->context_is_given ? job->context : 128, fmin(8192, 5e10 / count_parameters(job)));
    int count = min_int(job->n_ids - 1, affordable), n_blocks = divide_up(count, BLOCK);
    *ranking = (Ranking){.n_tokens = count};
    list_candidates(ranking, job);
    double *blocks;
    float *logits;
    if (!ALLOCATE(blocks, &job->arena, ranking->count * n_blocks, job->err) ||
        !ALLOCATE(logits, &job->arena, PIECE * job->config->vocab_size, job->err))
        return false;

    bool is_beaten = false, is_confirmed = true;
    for (int i = 0; i < ranking->count; i++) {
        Candidate *c = &ranking->items[i];
        double *own = blocks + (size_t)i * (size_t)n_blocks, spread = 0;
        if (!measure(own, logits, c, job, count)) return false;
        for (int b = 0; b < n_blocks; b++) c->loss += own[b] / count;
        c->change = c->loss - ranking->items[0].loss;
        for (int b = 0; b < n_blocks; b++)
            spread += pow(own[b] - blocks[b] - c->change * count / n_blocks, 2);
        c->uncertainty = n_blocks < MIN_BLOCKS ? INFINITY : sqrt(spread * n_blocks / (n_blocks - 1)) / count;
        is_beaten |= is_clear(c, -1);
        is_confirmed &= !c->is_far || is_clear(c, 1);
    }
    ranking->verdict = is_beaten ? "beaten" : is_confirmed ? "confirmed" : "inconclusive";
    qsort(ranking->items, (size_t)ranking->count, sizeof *ranking->items, by_loss);
    return true;
}

void print_ranking(const Ranking *ranking, bool json) {
    const Candidate *winner = ranking->items;
    while (winner < ranking->items + ranking->count - 1 && !is_clear(winner, -1)) winner++;
    if (is_clear(winner, -1))
        note("warning: %s lowers the loss by %.2f nats, so the RoPE settings in use look wrong",
             winner->flags, -winner->change);

    json ? printf(", \"verdict\": \"%s\", \"ranking\": [", ranking->verdict)
         : printf("\nRoPE settings by their loss on %d tokens\n", ranking->n_tokens);
    for (const Candidate *c = ranking->items; c < ranking->items + ranking->count; c++) {
        if (json) {
            printf("%s{\"options\": \"%s\"", c == ranking->items ? "" : ", ", c->flags);
            print_json_field(stdout, "loss", c->loss), print_json_field(stdout, "change", c->change);
            print_json_field(stdout, "standard_error", c->uncertainty), putchar('}');
        } else if (*c->flags) {
            printf("  %7.3f  %-26s %+.3f +- %.3f\n", c->loss, c->flags, c->change, c->uncertainty);
        } else {
            printf("  %7.3f  the settings in use\n", c->loss);
        }
    }
    json ? putchar(']')
         : printf(
               "%s: %s\n", ranking->verdict,
               *ranking->verdict == 'b' ? "another setting is clearly better"
               : *ranking->verdict == 'c'
                   ? "nothing is clearly better, and the other pairing and a theta 10x off are clearly worse"
                   : "this text does not tell the settings apart; try a longer one");
}
