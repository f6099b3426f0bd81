#include "commands/reply.h"

#include <limits.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

// An endless stream keeps at least this many of its latest tokens, for drafting.
enum { KEPT_TOKENS = 1 << 15 };

uint64_t fresh_seed(void) {
    uint64_t mixed =
        ((uint64_t)time(NULL) ^ (uint64_t)(now() * 1e9) ^ (uint64_t)getpid() << 40) * 0x9E3779B97F4A7C15u;
    return (mixed >> 33) + 1; // small enough to retype, and for any JSON reader
}

float *allocate_logits(Job *job, int count) {
    size_t rows = (size_t)count + MAX_DRAFT; // only a reply that runs alone drafts
    return arena_alloc(&job->arena, rows * (size_t)job->config->vocab_size, sizeof(float), job->err);
}

// The last token sampled is never fed, so n forward passes end with n + 1 tokens.
static bool set_limit(Reply *reply) {
    const Options *o = &reply->options;
    ph_error *err = reply->job->err;
    int count = reply->n_prompt, context = o->sequence.window ? INT_MAX - 1024 : reply->job->context;
    if (count == 0)
        return fail(
            err, PH_ARGUMENT,
            "the prompt is empty, and this model has no BOS token to start from; give a text with -i");
    if (count > context)
        return fail(err, PH_UNSUPPORTED,
                    "the %s has %d tokens, but the context holds %d; raise -c, or use --window",
                    o->command == CHAT ? "conversation" : "prompt", count, context);
    if (o->steps > 0 && o->steps < count)
        return fail(
            err, PH_ARGUMENT,
            "-n %d is below the prompt's %d tokens, which it counts too; --max-new counts only new ones",
            o->steps, count);

    int allowed = o->max_new != ABSENT                       ? o->max_new
                  : o->steps == ABSENT && o->command != CHAT ? 256
                                                             : INT_MAX;
    if (o->steps > 0) allowed = min_int(allowed, o->steps - count + 1);
    reply->n_allowed = min_int(allowed, context - count + 1);
    reply->limit = allowed == reply->n_allowed ? "length" : "context";
    if (allowed == 0) reply->stop_reason = reply->limit;
    return true;
}

bool reply_start(Reply *reply, const Job *job, const Options *options, ph_sequence *sequence,
                 const int32_t *prompt, int count, int n_cached) {
    *reply = (Reply){
        .job = job, .options = *options, .sequence = sequence, .n_prompt = count, .n_cached = n_cached};
    reply->decoder = (ph_decoder){.tokenizer = job->tokenizer, .show_special = options->special};
    if (!reply->options.sampling.seed) reply->options.sampling.seed = fresh_seed();
    int n_ids = job->tokenizer ? min_int(ph_tokenizer_size(job->tokenizer), job->config->vocab_size)
                               : job->config->vocab_size;
    if (!set_limit(reply) || !buffer_add(&reply->tokens, prompt, (size_t)count * sizeof *prompt, job->err) ||
        !(reply->sampler = ph_sampler_new(n_ids, &reply->options.sampling, job->err)))
        return false;

    char unused[PH_MAX_DECODED];
    for (int i = 0; i < count; i++) {
        if (prompt[i] >= job->config->vocab_size)
            return fail(job->err, PH_UNSUPPORTED, "token id %d is outside the model's vocabulary of %d",
                        prompt[i], job->config->vocab_size);
        ph_sampler_note(reply->sampler, prompt[i]);
        if (job->tokenizer && options->command != CHAT) ph_decode(unused, &reply->decoder, prompt[i]);
    }
    // Where the frequencies follow the length, extra rows in a call would change them.
    for (int i = 0; i < job->config->n_ropes; i++)
        reply->options.no_draft |= ph_rope_is_stretched(&job->ropes[i], INT64_MAX);
    return true;
}

void reply_close(Reply *reply) {
    ph_sampler_free(reply->sampler);
    free(reply->tokens.data), free(reply->text.data), free(reply->logprobs.data);
    *reply = (Reply){0};
}

bool reply_add_rows(Reply *reply, Buffer *rows) {
    const int32_t *tokens = reply->tokens.data;
    int count = reply->n_prompt + reply->n_new,
        room = min_int(MAX_DRAFT, reply->n_allowed - reply->n_new - 1);
    reply->n_draft =
        reply->options.no_draft ? 0 : draft_tokens(reply->draft, room, tokens, count - reply->n_dropped);
    for (int at = reply->n_cached; at < count + reply->n_draft; at++) {
        ph_row row = {reply->sequence, at,
                      at < count ? tokens[at - reply->n_dropped] : reply->draft[at - count], at >= count - 1};
        if (!buffer_add(rows, &row, sizeof row, reply->job->err)) return false;
    }
    return true;
}

static bool is_end(const Job *job, int32_t id) {
    for (int i = 0; i < job->config->n_end_ids; i++)
        if (job->config->end_ids[i] == id) return true;
    return job->tokenizer && ph_tokenizer_is_end(job->tokenizer, id);
}

// Adds a token's text, or with -1 whatever is pending, and cuts the text at the first stop text.
static bool add_text(Reply *reply, int32_t id) {
    char piece[PH_MAX_DECODED];
    size_t before = reply->text.size;
    size_t size = reply->decoder.tokenizer ? ph_decode(piece, &reply->decoder, id)
                  : id < 0                 ? 0
                                           : (size_t)snprintf(piece, sizeof piece, " %d", id);
    if (!buffer_add(&reply->text, piece, size, reply->job->err)) return false;

    Span text = text_of(&reply->text);
    for (int i = 0; i < reply->options.stops.count; i++) {
        const char *stop = reply->options.stops.items[i];
        size_t length = strlen(stop), from = before >= length ? before - length + 1 : 0;
        const char *found = memmem(text.data + from, text.size - from, stop, length);
        if (!found || (size_t)(found - text.data) > reply->text.size) continue;
        reply->text.size = (size_t)(found - text.data), reply->stop_reason = "stop";
        reply->decoder.n_pending = 0;
    }
    return true;
}

static bool add_token(Reply *reply, int32_t id, const float *logits) {
    const Job *job = reply->job;
    double logprob = reply->options.json ? logits[id] - ph_log_sum_exp(logits, job->config->vocab_size) : 0;
    if (!buffer_add(&reply->logprobs, &logprob, reply->options.json ? sizeof logprob : 0, job->err) ||
        !buffer_add(&reply->tokens, &id, sizeof id, job->err))
        return false;
    ph_sampler_note(reply->sampler, id);
    if (++reply->n_new == reply->n_allowed) reply->stop_reason = reply->limit;
    return add_text(reply, id);
}

bool reply_accept(Reply *reply, const float *logits) {
    reply->n_passes++;
    for (int i = 0; !reply->stop_reason; i++, logits += reply->job->config->vocab_size) {
        reply->n_cached = reply->n_prompt + reply->n_new;
        int32_t id = ph_sample(reply->sampler, logits);
        if (is_end(reply->job, id))
            reply->stop_reason = "eos";
        else if (!add_token(reply, id, logits))
            return false;
        if (i == reply->n_draft || id != reply->draft[i]) break;
    }
    return !reply->stop_reason || add_text(reply, -1);
}

// A stream that nobody will ask for again need not grow.
static void drop_the_past(Reply *reply) {
    size_t kept = KEPT_TOKENS * sizeof(int32_t);
    if (reply->options.command == CHAT || reply->tokens.size < 2 * kept || !reply->n_printed) return;
    memmove(reply->tokens.data, (char *)reply->tokens.data + reply->tokens.size - kept, kept);
    reply->n_dropped += (int)((reply->tokens.size - kept) / sizeof(int32_t));
    reply->tokens.size = kept;
    reply->text.size -= reply->n_printed;
    memmove(reply->text.data, (char *)reply->text.data + reply->n_printed, reply->text.size);
    reply->n_printed = 0;
}

bool reply_print_new(Reply *reply) {
    if (reply->options.json) return true;
    drop_the_past(reply);
    Span text = text_of(&reply->text);
    size_t from = reply->n_printed, to = text.size;
    for (int i = 0; i < reply->options.stops.count && !reply->stop_reason; i++)
        for (size_t at = from; at < to; at++)
            if (strncmp(reply->options.stops.items[i], text.data + at, text.size - at) == 0 && text.data[at])
                to = at;
    reply->n_printed = to;
    print_text((Span){text.data + from, to - from});
    return flush_output(reply->job->err);
}

void reply_print_json(const Reply *reply) {
    printf("\"text\": ");
    reply->decoder.tokenizer ? json_write_string(stdout, text_of(&reply->text)) : (void)printf("null");
    printf(", \"ids\": ");
    print_json_ids(stdout, (const int32_t *)reply->tokens.data + reply->n_prompt, reply->n_new);
    printf(", \"logprobs\": ");
    print_json_numbers(stdout, reply->logprobs.data, reply->n_new);
    printf(", \"stop_reason\": \"%s\", \"seed\": %llu, \"prompt_tokens\": %d", reply->stop_reason,
           (unsigned long long)reply->options.sampling.seed, reply->n_prompt);
}

void echo_prompt(const Job *job) {
    if (job->options.no_echo || job->options.json) return;
    print_text(text_of(&job->text));
    ph_decoder decoder = {.tokenizer = job->tokenizer, .show_special = job->options.special};
    for (int i = 0; job->options.ids && i < job->n_ids; i++) {
        char piece[PH_MAX_DECODED];
        size_t size = job->tokenizer ? ph_decode(piece, &decoder, job->ids[i])
                                     : (size_t)snprintf(piece, sizeof piece, i ? " %d" : "%d", job->ids[i]);
        print_text((Span){piece, size});
    }
}
