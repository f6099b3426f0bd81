// tokenize: text to ids, or back.
#include "commands/job.h"

#include <limits.h>
#include <unistd.h>

// MODEL may be a tokenizer alone; a llama2.c checkpoint only tells where its tokenizer is.
static bool load_tokenizer(Job *job) {
    const Options *o = &job->options;
    job->tokenizer = ph_tokenizer_load(o->tokenizer ? o->tokenizer : o->paths[0], job->err);
    if (job->tokenizer || o->tokenizer) return job->tokenizer;
    job->model = ph_model_load(o->paths[0], NULL, &(ph_error){0});
    return job->model && job_load_tokenizer(job, true);
}

static bool decode(Job *job) {
    for (int i = 0; i < job->n_ids; i++)
        if (job->ids[i] >= ph_tokenizer_size(job->tokenizer))
            return fail(job->err, PH_UNSUPPORTED, "token id %d is outside the vocabulary of %d", job->ids[i],
                        ph_tokenizer_size(job->tokenizer));
    ph_decoder decoder = {.tokenizer = job->tokenizer, .show_special = job->options.special};
    job->text.size = 0;
    for (int i = 0; i <= job->n_ids; i++) {
        char *end = buffer_reserve(&job->text, PH_MAX_DECODED, job->err);
        if (!end) return false;
        job->text.size += ph_decode(end, &decoder, i < job->n_ids ? job->ids[i] : -1);
    }
    if (job->options.json)
        printf("{\"text\": "), json_write_string(stdout, text_of(&job->text)), puts("}");
    else
        print_text(text_of(&job->text)), fputs(isatty(STDOUT_FILENO) ? "\n" : "", stdout);
    return true;
}

// printf would take longer than the tokenizer.
static void print_ids(const int32_t *ids, int count) {
    for (int i = 0; i < count; i++) {
        char digits[12], *first = digits + sizeof digits;
        for (int32_t rest = ids[i]; rest || first == digits + sizeof digits; rest /= 10)
            *--first = (char)('0' + rest % 10);
        if (i) *--first = ' ';
        while (first < digits + sizeof digits) putchar_unlocked(*first++);
    }
    putchar('\n');
}

bool tokenize(Job *job) {
    const Options *o = &job->options;
    if (!has_input(o))
        return fail(job->err, PH_ARGUMENT, "tokenize needs an input: -i TEXT, -f FILE or --ids");
    if (!load_tokenizer(job)) return false;
    if (!(o->decode && !o->ids ? job_read_text(job) && job_parse_ids(job, text_of(&job->text))
                               : job_read_ids(job)))
        return false;
    if (o->decode) return decode(job);

    if (o->json)
        printf("{\"ids\": "), print_json_ids(stdout, job->ids, job->n_ids),
            fputs(o->pieces ? ", \"pieces\": [" : "", stdout);
    for (int i = 0; o->pieces && i < job->n_ids; i++) {
        char piece[4 * PH_MAX_PIECE + 1];
        Span bytes;
        bytes.data = ph_piece(&bytes.size, job->tokenizer, job->ids[i]);
        if (o->json)
            fputs(i ? ", " : "", stdout), json_write_string(stdout, bytes);
        else
            escape_piece(piece, sizeof piece, job->tokenizer, job->ids[i], INT_MAX / 2),
                printf("%d\t\"%s\"\n", job->ids[i], piece);
    }
    if (o->json) puts(o->pieces ? "]}" : "}");
    if (!o->json && !o->pieces) print_ids(job->ids, job->n_ids);
    return true;
}
