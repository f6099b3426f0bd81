// The command line. One table in options.c drives parsing, --help and the settings of a --prompts line.
#ifndef PHASOR_OPTIONS_H
#define PHASOR_OPTIONS_H

#include "base/error.h"
#include "base/utf8.h"

typedef enum {
    GENERATE,
    CHAT,
    INFO,
    TOKENIZE,
    SCORE,
    CHECK,
    DIAGNOSE,
    INSPECT,
    BENCH,
    VECTORS,
    COMMANDS
} Command;

enum { ABSENT = -1, MAX_REPEATS = 64 };

// The values of an option that may be given many times.
typedef struct {
    int count;
    const char *items[MAX_REPEATS];
} List;

typedef struct {
    Command command;
    const char *paths[2]; // MODEL; or diagnose's two arrays
    bool help, version, json;

    const char *text, *file, *ids, *tokenizer;
    bool special;

    ph_model_options loading;
    ph_session_options session;
    ph_sequence_options sequence;
    double theta;
    const char *pairing, *scaling;

    ph_sampling sampling;
    int steps, max_new, batch;
    List stops;
    bool no_echo, no_draft;
    const char *mode, *system, *prompts;
    ph_chat_options chat;

    bool decode, pieces, no_bos;
    const char *logits, *against, *freeze;
    bool by_position;
    List silence;
    bool self_test;
    const char *model, *layout;
    int first_position;
    int layer, head, top;
    const char *explain, *html, *dump;
    bool hide_first, log_scale;
    int prompt, generate, depth, repeat;
} Options;

bool parse_options(Options *options, int argc, char **argv, ph_error *err);
void print_help(const Options *options, bool has_command);
bool is_command(const char *word);

// Sets one sampling or stopping option by its long name, as a --prompts line does.
bool set_line_option(Options *options, const char *name, const char *value, ph_error *err);

// Reads "3.7" or "2,5": two whole numbers around `separator`. Returns what follows them, or NULL.
const char *parse_pair(int *first, int *second, const char *text, char separator);

#endif
