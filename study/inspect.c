// inspect: watch RoPE and attention at work in the same pass that generates text.
#include "study/inspect.h"

#include "study/reference.h"

bool study_run(const Study *study, ph_observer *observer, void *user) {
    Job *job = study->job;
    ph_sequence *sequence = ph_sequence_new(job->session, &job->options.sequence, job->err);
    float *logits = NULL; // wanted only so that a broken model is reported
    ph_observe(job->session, observer, user);
    bool ok = sequence && ALLOCATE(logits, &job->arena, job->config->vocab_size, job->err) &&
              ph_feed(logits, sequence, job->ids, job->n_ids, job->err);
    ph_sequence_free(sequence);
    return ok;
}

void planes_of(Planes *planes, const Study *study, int layer) {
    int index = study->config->layers[layer].rope, head_dim = study->config->head_dim;
    const ph_rope *rope = index < 0 ? NULL : &study->job->ropes[index];
    *planes = (Planes){.count = (head_dim + 1) / 2};
    if (rope)
        ph_rope_frequencies(planes->frequencies, rope,
                            study->job->options.session.rope_offset + study->count);
    for (int i = 0; i < planes->count; i++) {
        bool rotates = rope && i < rope->dims / 2;
        planes->x[i] = rotates ? pair_dim(rope->pairing, rope->dims, i, 0) : 2 * i;
        planes->y[i] = rotates                ? pair_dim(rope->pairing, rope->dims, i, 1)
                       : 2 * i + 1 < head_dim ? 2 * i + 1
                                              : -1;
        planes->amplitudes[i] = rotates ? ph_rope_amplitude(rope) : 1;
    }
}

void print_json_tokens(FILE *out, const Study *study) {
    for (int i = 0; i < study->count; i++) {
        char text[4 * PH_MAX_PIECE + 1];
        escape_piece(text, sizeof text, study->job->tokenizer, study->job->ids[i], (int)sizeof text);
        fputs(i ? ", " : "[", out), json_write_string(out, span_of(text));
    }
    fputc(']', out);
}

static bool narrow(Indices *indices, int chosen, int count, const char *what, ph_error *err) {
    *indices = chosen == ABSENT ? (Indices){0, count} : (Indices){chosen, chosen + 1};
    return chosen < count ||
           fail(err, PH_ARGUMENT, "--%s %d: the model has %ss 0 to %d", what, chosen, what, count - 1);
}

bool inspect(Job *job) {
    Options *o = &job->options;
    bool is_one_head = o->layer != ABSENT && o->head != ABSENT;
    if (!has_input(o))
        return fail(job->err, PH_ARGUMENT, "inspect needs an input: -i TEXT, -f FILE or --ids");
    if (o->explain && !is_one_head) return fail(job->err, PH_ARGUMENT, "--explain needs --layer and --head");
    o->session.precise |= o->explain || o->html; // their sums would not add up over a rounded cache
    if (!job_load(job, o->paths[0]) || !job_load_tokenizer(job, !o->ids) || !job_read_ids(job)) return false;
    if (job->n_ids < 1 || job->n_ids > job->context)
        return fail(job->err, PH_UNSUPPORTED,
                    "the input has %d tokens, but from 1 to %d fit the context; -c raises that", job->n_ids,
                    job->context);

    Study study = {.job = job, .config = job->config, .count = job->n_ids};
    if (!narrow(&study.layers, o->layer, job->config->n_layers, "layer", job->err) ||
        !narrow(&study.heads, o->head, job->config->n_heads, "head", job->err) ||
        !ALLOCATE(study.weights, &job->arena, study.count, job->err) ||
        !ALLOCATE(study.scores, &job->arena, study.count, job->err) || (o->html && !write_page(&study)) ||
        (o->dump && !write_dump(&study)))
        return false;
    if (o->explain) return explain_score(&study);
    if ((o->html || o->dump) && !o->json) return true;
    return is_one_head ? draw_map(&study) : rank_heads(&study);
}
