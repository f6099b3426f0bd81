// Phasor's command line: options pick a command, and the default one generates text.
//
// To read the engine in order:  run.c, model.h, forward.c, rope.c, attention.c, cache.c, sampler.c.
#include "commands/reply.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

// The generation loop. The first pass takes the whole prompt; each later one takes the token that
// was just sampled, and perhaps a few guesses at what comes next.
static bool write_reply(Reply *reply, float *logits) {
    const Job *job = reply->job;
    Buffer rows = {0};
    bool ok = true;
    for (; ok && !reply->stop_reason; rows.size = 0) {
        ok = reply_add_rows(reply, &rows) &&                                          // tokens in,
             ph_eval(logits, job->session, rows.data, count_rows(&rows), job->err) && // logits out,
             reply_accept(reply, logits);                 // and a token is sampled
        if (ok && reply->n_passes == 1) echo_prompt(job); // not before it is known to run
        ok = ok && reply_print_new(reply);
    }
    free(rows.data);
    return ok;
}

static void report(const Reply *reply, double seconds) {
    const Options *o = &reply->options;
    if (strcmp(reply->stop_reason, "context") == 0)
        note("stopped: the context of %d tokens is full; --window goes on past it", reply->job->context);
    if (o->sequence.window && reply->n_cached > o->sequence.window)
        note("the window evicted %d tokens, and kept the first %d", reply->n_cached - o->sequence.window,
             o->sequence.sinks);
    note("%d + %d tokens in %.3f s and %d passes (%.1f new tok/s), seed %llu", reply->n_prompt, reply->n_new,
         seconds, reply->n_passes, reply->n_new / seconds, (unsigned long long)o->sampling.seed);
}

static bool generate(Job *job) {
    const Options *o = &job->options;
    if (!job_load(job, o->paths[0]) || !job_load_tokenizer(job, !o->ids || o->stops.count)) return false;
    if (o->prompts) return run_prompts(job);
    float *logits = allocate_logits(job, 1);
    ph_sequence *sequence =
        logits && job_read_ids(job) ? ph_sequence_new(job->session, &o->sequence, job->err) : NULL;
    if (!sequence) return false;

    Reply reply;
    double start = now();
    bool ok = reply_start(&reply, job, o, sequence, job->ids, job->n_ids, 0) && write_reply(&reply, logits);
    if (ok && o->json) putchar('{'), reply_print_json(&reply), putchar('}');
    if (ok && !reply.n_passes) echo_prompt(job);
    ok = ok && (putchar('\n'), flush_output(job->err));
    if (ok) report(&reply, now() - start);
    reply_close(&reply);
    ph_sequence_free(sequence);
    return ok;
}

int main(int argc, char **argv) {
    static bool (*const RUN[COMMANDS])(Job *) = {generate, chat,     info,    tokenize, score,
                                                 check,    diagnose, inspect, bench,    vectors};

    // A failed write should be an error like any other, and no file of ours may stand in for a closed stream.
    signal(SIGPIPE, SIG_IGN), signal(SIGXFSZ, SIG_IGN);
    for (int fd = 0; fd <= STDERR_FILENO; fd++)
        if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDONLY) < 0) return 1;

    ph_error err = {0};
    Job job = {.err = &err};
    bool ok = parse_options(&job.options, argc, argv, &err);
    if (ok && job.options.help)
        print_help(&job.options, is_command(argv[1]));
    else if (ok && job.options.version)
        puts("phasor " PH_VERSION);
    else if (ok)
        ok = RUN[job.options.command](&job);
    ok = ok && flush_output(&err);

    bool reader_left = ferror(stdout) && errno == EPIPE; // `| head` wants no complaint
    if (!ok && !reader_left) note("phasor: %s", err.message);
    job_close(&job);
    return ok ? job.found_fault : err.status == PH_ARGUMENT ? 2 : 1;
}
