// chat: each turn encodes the whole conversation afresh, so its ids are always the template's own,
// and runs only those that the cache does not hold already.
#include "commands/reply.h"

#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

static volatile sig_atomic_t interrupted; // a signal handler can reach nothing else

static void on_interrupt(int number) { interrupted = number; }

typedef struct {
    Job *job;
    ph_sequence *sequence;
    float *logits;
    Buffer messages; // of ph_message
    Buffer cached;   // of int32_t: the tokens in the sequence
} Chat;

static bool add_message(Chat *chat, ph_speaker speaker, Span text) {
    char *copy = arena_alloc(&chat->job->arena, text.size, 1, chat->job->err);
    return copy &&
           buffer_add(&chat->messages, &(ph_message){speaker, memcpy(copy, text.data, text.size), text.size},
                      sizeof(ph_message), chat->job->err);
}

// How many of the ids are in the cache. The last one always runs, for its logits.
static int reusable(const Chat *chat, const int32_t *ids, int count) {
    const int32_t *cached = chat->cached.data;
    int same = 0, most = min_int(count - 1, (int)(chat->cached.size / sizeof *cached));
    while (same < most && cached[same] == ids[same]) same++;
    return ph_sequence_can_resume(chat->sequence, same) ? same : 0;
}

// run.c's loop, which Ctrl-C may end.
static bool speak(Reply *reply, float *logits) {
    const Job *job = reply->job;
    Buffer rows = {0};
    bool ok = true;
    interrupted = 0;
    signal(SIGINT, on_interrupt);
    for (; ok && !reply->stop_reason; rows.size = 0) {
        ok = reply_add_rows(reply, &rows) &&
             ph_eval(logits, job->session, rows.data, count_rows(&rows), job->err) &&
             reply_accept(reply, logits);
        if (interrupted && !reply->stop_reason) reply->stop_reason = "interrupted";
        ok = ok && reply_print_new(reply);
    }
    signal(SIGINT, SIG_DFL);
    free(rows.data);
    return ok;
}

static bool answer(Chat *chat, Span question) {
    Job *job = chat->job;
    size_t count;
    if (!add_message(chat, PH_USER, question)) return false;
    int32_t *ids =
        ph_encode_chat(&count, job->tokenizer, chat->messages.data,
                       (int)(chat->messages.size / sizeof(ph_message)), &job->options.chat, job->err);
    if (!ids) return false;

    Reply reply;
    int n_cached = reusable(chat, ids, (int)count);
    bool ok = reply_start(&reply, job, &job->options, chat->sequence, ids, (int)count, n_cached) &&
              speak(&reply, chat->logits);
    if (ok && job->options.json) {
        putchar('{'), reply_print_json(&reply);
        printf(", \"cached_tokens\": %d, \"prompt_ids\": ", n_cached),
            print_json_ids(stdout, ids, (int)count), putchar('}');
    }
    chat->cached.size = 0;
    ok = ok && (putchar('\n'), flush_output(job->err)) &&
         add_message(chat, PH_ASSISTANT, text_of(&reply.text)) &&
         buffer_add(&chat->cached, reply.tokens.data, (size_t)reply.n_cached * sizeof *ids, job->err);
    if (ok && strcmp(reply.stop_reason, "context") == 0)
        note("stopped: the context of %d tokens is full; --window goes on past it", job->context);
    job->options.sampling.seed++; // else every reply would draw the same random numbers
    reply_close(&reply);
    free(ids);
    return ok;
}

static bool converse(Chat *chat) {
    Job *job = chat->job;
    bool is_terminal = isatty(STDIN_FILENO), has_line = true;
    if (job->options.system && !add_message(chat, PH_SYSTEM, span_of(job->options.system))) return false;
    if (has_input(&job->options)) {
        if (!job_read_text(job) || !answer(chat, text_of(&job->text))) return false;
        if (!is_terminal || !isatty(STDOUT_FILENO)) return true;
    }
    if (is_terminal) note("Type a message. Ctrl-C stops a reply, and Ctrl-D leaves.");
    while (has_line) {
        if (is_terminal) fputs("\n> ", stderr);
        if (!read_line(&job->text, &has_line, stdin, job->err)) return false;
        if (!check_encoding(text_of(&job->text), false, job->err)) return blame(job->err, "the input");
        if (job->text.size && !answer(chat, text_of(&job->text))) return false;
    }
    if (is_terminal) fputc('\n', stderr);
    return true;
}

// Finds out before anyone has typed whether there is a format to chat in.
static bool check_format(Job *job) {
    size_t count;
    int32_t *ids = ph_encode_chat(&count, job->tokenizer, &(ph_message){PH_USER, "", 0}, 1,
                                  &job->options.chat, job->err);
    if (ids) return free(ids), true;
    for (int i = 0; job->err->status != PH_MEMORY && ph_chat_format(i); i++)
        set_error(job->err, job->err->status, "%s%s%s", job->err->message, i ? ", " : ": ",
                  ph_chat_format(i));
    return false;
}

bool chat(Job *job) {
    Options *o = &job->options;
    Chat chat = {.job = job};
    bool ok = job_load(job, o->paths[0]) && job_load_tokenizer(job, true) && check_format(job) &&
              (chat.logits = allocate_logits(job, 1)) &&
              (chat.sequence = ph_sequence_new(job->session, &o->sequence, job->err));
    uint64_t seed = o->sampling.seed = o->sampling.seed ? o->sampling.seed : fresh_seed();
    ok = ok && converse(&chat);
    if (ok) note("seed %llu", (unsigned long long)seed);
    ph_sequence_free(chat.sequence);
    free(chat.messages.data), free(chat.cached.data);
    return ok;
}
