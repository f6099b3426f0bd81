#include "commands/job.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <sys/stat.h>

// ---- The model

// TYPE:FACTOR[:ORIGINAL] replaces whatever scaling the checkpoint had.
static bool override_scaling(ph_rope *rope, const char *text, ph_error *err) {
    ph_rope plain = ph_rope_plain(rope->dims, rope->pairing, rope->theta);
    Span name = {text, strcspn(text, ":")};
    while (plain.scaling < PH_ROPE_LONGROPE && !span_is(name, ph_rope_scaling_name(plain.scaling)))
        plain.scaling++;
    if (span_is(name, "none")) plain.scaling = PH_ROPE_DEFAULT;

    char *end = (char *)text + name.size;
    double original = rope->original_length;
    plain.factor = *end == ':' ? strtod(end + 1, &end) : plain.scaling ? NAN : 1;
    if (*end == ':') original = strtod(end + 1, &end);
    if (*end || plain.scaling == PH_ROPE_LONGROPE || !(plain.factor > 0 && plain.factor < 1e9) ||
        (!plain.scaling && plain.factor != 1) || !(original >= 1 && original < 2e9) ||
        original != floor(original))
        return fail(err, PH_ARGUMENT,
                    "--rope-scaling takes none, or linear, dynamic, yarn or llama3 with :FACTOR[:ORIGINAL], "
                    "not \"%s\"",
                    text);
    plain.original_length = (int)original;
    *rope = plain;
    return true;
}

// Theta and scaling are those of the layers that see everything, as in a config; pairing is for all.
static bool apply_overrides(Job *job) {
    const Options *o = &job->options;
    memcpy(job->ropes, job->config->ropes, sizeof job->ropes);
    ph_rope *rope = &job->ropes[0];
    if (o->theta > 0) rope->theta = o->theta;
    if (o->scaling && !override_scaling(rope, o->scaling, job->err)) return false;
    for (int i = 0; o->pairing && i < job->config->n_ropes; i++) {
        job->ropes[i].pairing = strcmp(o->pairing, "halves") == 0 ? PH_HALVES : PH_ADJACENT;
        if (strcmp(o->pairing, pairing_name(job->ropes[i].pairing)) != 0)
            return fail(job->err, PH_ARGUMENT, "--rope-pairing takes adjacent or halves, not \"%s\"",
                        o->pairing);
    }
    double reach = o->scaling ? fmin(rope->original_length * rope->factor, 1 << 30) : 0;
    job->context = o->sequence.context ? o->sequence.context : max_int(job->config->length, (int)reach);
    job->context_is_given = o->sequence.context;
    job->options.sequence.context = job->context;
    return true;
}

bool job_load(Job *job, const char *path) {
    job->model = ph_model_load(path, &job->options.loading, job->err);
    if (!job->model) return false;
    job->config = ph_model_config(job->model);
    job->options.session.ropes = job->ropes;
    return apply_overrides(job) &&
           (job->session = ph_session_new(job->model, &job->options.session, job->err));
}

bool job_load_tokenizer(Job *job, bool required) {
    job->tokenizer = ph_model_tokenizer(job->model, job->options.tokenizer, job->err);
    return job->tokenizer || (!required && !job->options.tokenizer && job->err->status != PH_MEMORY);
}

bool job_open_in_folder(Output *file, Job *job, const char *folder, const char *name) {
    if (mkdir(folder, 0777) && errno != EEXIST)
        return fail(job->err, PH_IO, "%s: cannot make the folder: %s", folder, strerror(errno));
    const char *path = arena_printf(&job->arena, job->err, "%s/%s", folder, name);
    return path && output_open(file, path, job->err);
}

void job_close(Job *job) {
    ph_session_free(job->session);
    ph_tokenizer_free(job->tokenizer);
    ph_model_free(job->model);
    free(job->text.data);
    free(job->ids);
    arena_free(&job->arena);
}

// ---- The input

static bool read_all(Buffer *text, FILE *in, ph_error *err) {
    enum { STEP = 1 << 16, LIMIT = 1 << 30 };
    for (size_t got = STEP; got == STEP; text->size += got) {
        if (text->size > LIMIT) return fail(err, PH_UNSUPPORTED, "is past the limit of 1 GiB");
        char *end = buffer_reserve(text, STEP, err);
        if (!end) return false;
        got = fread(end, 1, STEP, in);
    }
    return !ferror(in) || fail(err, PH_IO, "%s", strerror(errno));
}

bool job_read_text(Job *job) {
    const Options *o = &job->options;
    if (!o->file) return buffer_add(&job->text, o->text, o->text ? strlen(o->text) : 0, job->err);
    FILE *in = open_input(o->file, job->err);
    if (!in) return false;
    bool is_exact = o->command == TOKENIZE; // which shows what becomes of the very bytes
    bool ok = read_all(&job->text, in, job->err) && check_encoding(text_of(&job->text), !is_exact, job->err);
    if (in != stdin) fclose(in);
    if (!ok) return blame(job->err, o->file);

    // A byte order mark, CRLF and CR come from the editor, not from the writer.
    char *kept = job->text.data;
    Span text = {kept, kept ? job->text.size : 0};
    span_take(&text, BYTE_ORDER_MARK);
    for (size_t i = 0; i < text.size; i++)
        if (is_exact || text.data[i] != '\r')
            *kept++ = text.data[i];
        else if (i + 1 == text.size || text.data[i + 1] != '\n')
            *kept++ = '\n';
    job->text.size = (size_t)(kept - (char *)job->text.data);
    return true;
}

bool job_parse_ids(Job *job, Span text) {
    job->ids = calloc(text.size / 2 + 1, sizeof *job->ids);
    if (!job->ids) return fail(job->err, PH_MEMORY, "out of memory");
    for (size_t at = 0; at < text.size; at++) {
        size_t start = at;
        int64_t id = 0;
        for (; at < text.size && text.data[at] >= '0' && text.data[at] <= '9' && id <= INT32_MAX; at++)
            id = 10 * id + (text.data[at] - '0');
        if (id > INT32_MAX || (at < text.size && (!text.data[at] || !strchr(", \t\r\n[]", text.data[at]))))
            return fail(job->err, PH_ARGUMENT, "ids are whole numbers between commas or spaces, not \"%.*s\"",
                        SHOW(((Span){text.data + start, text.size - start})));
        if (at > start) job->ids[job->n_ids++] = (int32_t)id;
    }
    return true;
}

int32_t *job_encode(int *count, const Job *job, Span text) {
    unsigned flags = (job->options.no_bos ? 0 : PH_ADD_BOS) | (job->options.special ? PH_SPECIAL : 0);
    size_t size = 0;
    int32_t *ids = ph_encode(&size, job->tokenizer, text.data, text.size, flags, job->err);
    *count = (int)size;
    return ids;
}

bool job_read_ids(Job *job) {
    bool ok = job->options.ids
                  ? job_parse_ids(job, span_of(job->options.ids))
                  : job_read_text(job) && (job->ids = job_encode(&job->n_ids, job, text_of(&job->text)));
    for (int i = 0; ok && job->config && i < job->n_ids; i++)
        if (job->ids[i] >= job->config->vocab_size)
            return fail(job->err, PH_UNSUPPORTED, "token id %d is outside the model's vocabulary of %d",
                        job->ids[i], job->config->vocab_size);
    return ok;
}
