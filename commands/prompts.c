// --prompts: many texts at once. They share each pass, and so each reading of the weights. A line
// starts as soon as a sequence is free, and results wait in a ring so that they leave in order.
#include "commands/reply.h"

#include <stdlib.h>

// Results that may wait behind a slow one, for each sequence. More keeps the batch fuller.
enum { WAITING = 16 };

typedef struct {
    Arena arena;
    size_t line;
    Span id;        // as it was written
    ph_error error; // PH_OK unless the line is bad
    Reply reply;
} Entry;

typedef struct {
    Job *job;
    FILE *in;
    bool has_more;
    size_t n_lines, n_started, n_printed, n_bad, n_entries;
    Entry *entries; // a ring of n_entries
    int n_running, most;
    Entry **running; // [most]
    Buffer rows;
} Batch;

static bool read_setting(Options *o, Entry *entry, const char *name, const Json *value, ph_error *err) {
    bool is_stop = strcmp(name, "stop") == 0;
    if (is_stop && json_type(value) == JSON_ARRAY) {
        JSON_EACH (item, value)
            if (!read_setting(o, entry, name, item, err)) return false;
        return true;
    }
    const char *text = json_type(value) == JSON_STRING
                           ? json_string(&entry->arena, value, err).data
                           : arena_printf(&entry->arena, err, "%.*s", SHOW(json_source(value)));
    if (is_stop && json_type(value) != JSON_STRING)
        return fail(err, PH_ARGUMENT, "stop takes a string, or a list of them");
    return text && set_line_option(o, name, text, err);
}

static bool start_entry(Batch *b, Entry *entry, const Json *line) {
    Job *job = b->job;
    Options o = job->options;
    o.sampling.seed += b->n_started;
    o.json = true, o.no_draft |= b->most > 1;
    if (json_type(line) != JSON_OBJECT)
        return fail(job->err, PH_FORMAT, "the line should be an object such as {\"prompt\": \"...\"}");
    const Json *id = json_find(line, "id"), *prompt = json_get(line, "prompt");
    if (id)
        entry->id = (Span){arena_printf(&entry->arena, job->err, "%.*s", (int)id->size, id->text), id->size};
    if (id && !entry->id.data) return false;
    if (json_type(prompt) != JSON_STRING)
        return fail(job->err, PH_FORMAT, "\"prompt\" is missing, or is not a string");
    if (json_get(line, "stop")) o.stops.count = 0;
    JSON_EACH (key, line) {
        if (json_is(key, "id") || json_is(key, "prompt") || json_type(key + 1) == JSON_NULL) continue;
        Span name = json_string(&entry->arena, key, job->err);
        if (!name.data || !read_setting(&o, entry, name.data, key + 1, job->err)) return false;
    }

    int count;
    Span text = json_string(&entry->arena, prompt, job->err);
    int32_t *ids = text.data ? job_encode(&count, job, text) : NULL;
    bool ok = ids && reply_start(&entry->reply, job, &o, NULL, ids, count, 0) &&
              (entry->reply.sequence = ph_sequence_new(job->session, &o.sequence, job->err));
    free(ids);
    return ok;
}

// Takes one line. A bad one is its own result, and no failure of the batch.
static bool take_line(Batch *b) {
    Job *job = b->job;
    if (!read_line(&job->text, &b->has_more, b->in, job->err)) return blame(job->err, job->options.prompts);
    Span text = text_of(&job->text);
    if (!b->n_lines++ && !check_encoding(text, false, job->err)) return blame(job->err, job->options.prompts);
    while (span_take(&text, " ") || span_take(&text, "\t") || span_take(&text, "\r")) {
    }
    if (!text.size) return true;

    Entry *entry = &b->entries[b->n_started % b->n_entries];
    entry->line = b->n_lines;
    Json *line = check_encoding(text, true, job->err) ? json_parse(text_of(&job->text), job->err) : NULL;
    if (line && start_entry(b, entry, line))
        b->running[b->n_running++] = entry;
    else
        entry->error = *job->err, b->n_bad++;
    b->n_started++;
    free(line);
    return entry->error.status != PH_MEMORY;
}

// Gives back what only a running entry needs.
static void release(Entry *entry) {
    ph_sequence_free(entry->reply.sequence), ph_sampler_free(entry->reply.sampler);
    entry->reply.sequence = NULL, entry->reply.sampler = NULL;
}

static void clear(Entry *entry) {
    release(entry);
    reply_close(&entry->reply);
    arena_free(&entry->arena);
    *entry = (Entry){0};
}

static bool run_pass(Batch *b, float *logits) {
    Job *job = b->job;
    b->rows.size = 0;
    for (int i = 0; i < b->n_running; i++)
        if (!b->running[i]->reply.stop_reason && !reply_add_rows(&b->running[i]->reply, &b->rows))
            return false;
    if (!ph_eval(logits, job->session, b->rows.data, count_rows(&b->rows), job->err)) return false;

    int kept = 0;
    for (int i = 0; i < b->n_running; i++) {
        Reply *reply = &b->running[i]->reply;
        if (!reply->stop_reason) {
            if (!reply_accept(reply, logits)) return false;
            logits += job->config->vocab_size;
        }
        reply->stop_reason ? release(b->running[i]) : (void)(b->running[kept++] = b->running[i]);
    }
    b->n_running = kept;
    return true;
}

static bool print_finished(Batch *b) {
    for (; b->n_printed < b->n_started; b->n_printed++) {
        Entry *entry = &b->entries[b->n_printed % b->n_entries];
        if (!entry->error.status && !entry->reply.stop_reason) break;
        printf("{\"line\": %zu, ", entry->line);
        if (entry->id.data) printf("\"id\": "), print_text(entry->id), printf(", ");
        if (entry->error.status)
            printf("\"error\": "), json_write_string(stdout, span_of(entry->error.message));
        else
            reply_print_json(&entry->reply);
        puts("}");
        clear(entry);
    }
    return flush_output(b->job->err);
}

bool run_prompts(Job *job) {
    Batch b = {.job = job, .has_more = true, .most = job->options.batch ? job->options.batch : 16};
    b.n_entries = (size_t)b.most * WAITING;
    if (!job->options.sampling.seed) job->options.sampling.seed = fresh_seed();
    float *logits = allocate_logits(job, b.most);
    if (!logits || !ALLOCATE(b.entries, &job->arena, b.n_entries, job->err) ||
        !(b.running = arena_alloc(&job->arena, (size_t)b.most, sizeof(Entry *), job->err)) ||
        !(b.in = open_input(job->options.prompts, job->err)))
        return false;

    bool ok = true;
    double start = now();
    while (ok && (b.has_more || b.n_printed < b.n_started)) {
        while (ok && b.has_more && b.n_running < b.most && b.n_started - b.n_printed < b.n_entries)
            ok = take_line(&b);
        ok = ok && run_pass(&b, logits) && print_finished(&b);
    }
    if (ok) note("%zu prompts in %.2f s; %zu could not be run", b.n_started, now() - start, b.n_bad);
    job->found_fault = b.n_bad;
    for (size_t i = b.n_printed; i < b.n_started; i++) clear(&b.entries[i % b.n_entries]);
    free(b.rows.data);
    fclose(b.in);
    return ok;
}
