// What the commands share: the loaded model, the input, and careful output.
#ifndef PHASOR_JOB_H
#define PHASOR_JOB_H

#include "base/file.h"
#include "base/json.h"
#include "commands/options.h"

// Everything here is freed by job_close, so a command that fails can simply return false.
typedef struct {
    Options options;
    ph_error *err;
    Arena arena;
    bool found_fault; // the command worked, and its answer calls for exit status 1

    ph_model *model;
    const ph_config *config;
    ph_tokenizer *tokenizer;     // NULL if --ids made do without one
    ph_rope ropes[PH_MAX_ROPES]; // the model's, after the overrides
    ph_session *session;
    int context;
    bool context_is_given;

    Buffer text; // the input, unless it came as ids
    int32_t *ids;
    int n_ids;
} Job;

// Loads the model at `path`, applies the overrides and starts a session.
bool job_load(Job *job, const char *path);

// With `required` false, a model that has none leaves job->tokenizer NULL.
bool job_load_tokenizer(Job *job, bool required);

// Reads -i, -f or --ids into job->text, and then into job->ids.
bool job_read_text(Job *job);
bool job_read_ids(Job *job);
bool job_parse_ids(Job *job, Span text);
static inline bool has_input(const Options *o) { return o->text || o->file || o->ids; }
static inline Span text_of(const Buffer *buffer) {
    return (Span){buffer->data ? buffer->data : "", buffer->size};
}

// Tokenizes with the job's flags. The caller frees the ids.
int32_t *job_encode(int *count, const Job *job, Span text);

// Starts a file in `folder`, which is made if need be.
bool job_open_in_folder(Output *file, Job *job, const char *folder, const char *name);

void job_close(Job *job);

// The commands. Each returns false with job->err filled in.
bool chat(Job *job), run_prompts(Job *job), info(Job *job), tokenize(Job *job), score(Job *job),
    bench(Job *job);
bool check(Job *job), diagnose(Job *job), inspect(Job *job), vectors(Job *job);

// ---- Logits (logits.c)

int32_t likeliest(const float *logits, int count);
double divergence(const float *p, const float *q, int count); // KL(p || q), in nats

// ---- Input and output (io.c)

// "-" is standard input. Close it with fclose.
FILE *open_input(const char *path, ph_error *err);

// Reads a line without its ending or a byte order mark. At the end of input `*has_line` is false.
bool read_line(Buffer *line, bool *has_line, FILE *in, ph_error *err);

// Refuses UTF-16, and with `strict` all else that is not UTF-8.
bool check_encoding(Span text, bool strict, ph_error *err);

// Flushes standard output, and fails if any write to it has.
bool flush_output(ph_error *err);

// Prints a model's or a user's text. A terminal is not sent control characters.
void print_text(Span text);

// Writes a token as visible text: \n, \xE2 and so on. Returns roughly how many columns it takes.
int escape_piece(char *out, size_t size, const ph_tokenizer *tokenizer, int32_t id, int max_columns);

void print_json_ids(FILE *out, const int32_t *ids, int count);
void print_json_numbers(FILE *out, const double *numbers, int count);
void print_json_field(FILE *out, const char *key, double number); // , "key": number

// A line on standard error.
PRINTF_LIKE(1, 2) void note(const char *format, ...);

double now(void); // seconds

// ---- Describing a model (info.c)

double count_parameters(const Job *job);

// The members of a JSON object for one RoPE, with its frequencies for a sequence of `length`.
void print_json_rope(FILE *out, const ph_rope *rope, int64_t length);
static inline const char *pairing_name(ph_pairing pairing) {
    return pairing == PH_HALVES ? "halves" : "adjacent";
}

#endif
