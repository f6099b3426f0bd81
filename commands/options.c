#include "commands/options.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

static const struct {
    const char *name, *operands, *purpose;
} USAGE[COMMANDS] = {
    {"generate", "MODEL", "Continue a text (the default command)"},
    {"chat", "MODEL", "Talk to an instruction-tuned model"},
    {"info", "MODEL", "Show the architecture, types, memory and RoPE settings"},
    {"tokenize", "MODEL", "Turn text into ids, or back; MODEL may be a tokenizer file"},
    {"score", "MODEL", "Measure the loss on a text"},
    {"check", "MODEL", "Prove RoPE end to end; with a text, rank other RoPE settings"},
    {"diagnose", "BEFORE.npy AFTER.npy", "Find out what your own RoPE code does"},
    {"inspect", "MODEL", "Study the attention heads on a text"},
    {"bench", "MODEL", "Time prefill and decode against the machine's ceilings"},
    {"vectors", "FOLDER", "Write inputs and float64 answers for testing a RoPE kernel"},
};

// The commands that take an option.
enum {
    WRITES = 1 << GENERATE | 1 << CHAT,
    LONG_RUNS = WRITES | 1 << SCORE,
    RUNS = LONG_RUNS | 1 << INFO | 1 << CHECK | 1 << INSPECT | 1 << BENCH,
    READS = LONG_RUNS | 1 << TOKENIZE | 1 << CHECK | 1 << INSPECT,
    EVERY = (1 << COMMANDS) - 1,
    PER_LINE = 1 << COMMANDS // a --prompts line may set it too
};

typedef enum { FLAG, TEXT, MANY, INT, INT64, SEED, FLOAT, DOUBLE } Kind;

typedef struct {
    char letter;
    const char *name, *value;
    Kind kind;
    size_t offset;
    unsigned commands;
    const char *help;
    double low, high;
} Option;

#define AT(field) offsetof(Options, field)
#define LARGE 1073741824

// clang-format off
static const Option OPTIONS[] = {
    {'i', "input", "TEXT", TEXT, AT(text), READS, "The input", 0, 0},
    {'f', "file", "FILE", TEXT, AT(file), READS, "The input from a file; - is standard input", 0, 0},
    {0, "ids", "1,2,3", TEXT, AT(ids), READS & ~(1 << CHAT), "The input as token ids, used exactly as given", 0, 0},
    {0, "special", NULL, FLAG, AT(special), READS & ~(1 << CHAT), "Treat names such as </s> as control tokens", 0, 0},
    {'z', "tokenizer", "FILE", TEXT, AT(tokenizer), READS | RUNS, "The tokenizer (default: the model's own)", 0, 0},

    {'t', "temperature", "X", FLOAT, AT(sampling.temperature), WRITES | PER_LINE, "0 always takes the likeliest token (default 1)", 0, 1e30},
    {'p', "top-p", "X", FLOAT, AT(sampling.top_p), WRITES | PER_LINE, "Sample within this probability; 0 or 1 for all (default 0.9)", 0, 1},
    {0, "top-k", "N", INT, AT(sampling.top_k), WRITES | PER_LINE, "Sample among the N likeliest; 0 for all", 0, LARGE},
    {0, "min-p", "X", FLOAT, AT(sampling.min_p), WRITES | PER_LINE, "Drop tokens under this share of the likeliest", 0, 1},
    {0, "repeat-penalty", "X", FLOAT, AT(sampling.repeat_penalty), WRITES | PER_LINE, "Above 1, discourages tokens seen so far", 1e-3, 1e3},
    {'s', "seed", "N", SEED, AT(sampling.seed), WRITES | PER_LINE, "The random seed; 0 for a fresh one (default)", 0, 0},
    {'n', "steps", "N", INT, AT(steps), WRITES, "Forward passes in all, the prompt's too; 0 for the model's length", 0, 2147483647},
    {0, "max-new", "N", INT, AT(max_new), WRITES | PER_LINE, "New tokens at most (generate's default is 256 without -n)", 0, 2147483647},
    {0, "stop", "TEXT", MANY, AT(stops), WRITES | PER_LINE, "Stop before this text; may be repeated", 0, 0},
    {0, "no-echo", NULL, FLAG, AT(no_echo), WRITES, "Do not print the prompt", 0, 0},
    {0, "no-draft", NULL, FLAG, AT(no_draft), WRITES, "Do not guess ahead from repeats; the text is the same", 0, 0},
    {0, "prompts", "FILE", TEXT, AT(prompts), 1 << GENERATE, "Continue each {\"prompt\": ...} line of a file", 0, 0},
    {0, "batch", "N", INT, AT(batch), 1 << GENERATE | 1 << BENCH, "Sequences at once (--prompts: 16; bench: 1)", 1, 1024},
    {'m', "mode", "MODE", TEXT, AT(mode), WRITES, "generate or chat, as in llama2.c", 0, 0},
    {'y', "system", "TEXT", TEXT, AT(system), WRITES, "The system message of a chat", 0, 0},
    {0, "template", "NAME", TEXT, AT(chat.format), WRITES, "The chat format (default: from the model's template)", 0, 0},
    {0, "no-think", NULL, FLAG, AT(chat.no_think), WRITES, "Ask a reasoning model to answer at once", 0, 0},
    {0, "window", "N", INT, AT(sequence.window), LONG_RUNS, "Go on past the context, keeping N tokens", 1, LARGE},
    {0, "sinks", "N", INT, AT(sequence.sinks), LONG_RUNS, "How many of those are the first tokens (default 4)", 0, LARGE},

    {0, "decode", NULL, FLAG, AT(decode), 1 << TOKENIZE, "The input is ids; print their text", 0, 0},
    {0, "pieces", NULL, FLAG, AT(pieces), 1 << TOKENIZE, "Print each token's text beside its id", 0, 0},
    {0, "no-bos", NULL, FLAG, AT(no_bos), READS & ~(1 << CHAT), "Do not put the model's BOS token first", 0, 0},

    {0, "logits", "OUT.npy", TEXT, AT(logits), 1 << SCORE, "Write float32 [tokens, vocab]", 0, 0},
    {0, "by-position", NULL, FLAG, AT(by_position), 1 << SCORE, "Draw the loss against position", 0, 0},
    {0, "against", "MODEL2", TEXT, AT(against), 1 << SCORE, "Compare with MODEL2, which gets no override or experiment", 0, 0},
    {0, "silence", "L.H", MANY, AT(silence), 1 << SCORE, "Zero the output of layer L's head H; may be a list", 0, 0},
    {0, "freeze-pairs", "A-B", TEXT, AT(freeze), 1 << SCORE, "Stop pairs A to B from rotating", 0, 0},

    {0, "self-test", NULL, FLAG, AT(self_test), 1 << CHECK, "Apply known faults, and show which check catches each", 0, 0},
    {0, "model", "MODEL", TEXT, AT(model), 1 << DIAGNOSE, "Compare with this checkpoint; exit 1 on a difference", 0, 0},
    {0, "first-position", "N", INT, AT(first_position), 1 << DIAGNOSE, "The position that the first row should have (default 0)", 0, LARGE},
    {0, "layout", "AXES", TEXT, AT(layout), 1 << DIAGNOSE, "The order of the axes, such as batch,heads,positions,dim", 0, 0},

    {0, "layer", "L", INT, AT(layer), 1 << INSPECT | 1 << DIAGNOSE, "Only this layer", 0, LARGE},
    {0, "head", "H", INT, AT(head), 1 << INSPECT, "Only this head; with --layer, draws its map", 0, LARGE},
    {0, "top", "N", INT, AT(top), 1 << INSPECT, "Heads in each ranking (default 5)", 1, LARGE},
    {0, "explain", "QUERY,KEY", TEXT, AT(explain), 1 << INSPECT, "One score of --layer and --head, pair by pair", 0, 0},
    {0, "hide-first", NULL, FLAG, AT(hide_first), 1 << INSPECT, "Leave the first token out of the map", 0, 0},
    {0, "log", NULL, FLAG, AT(log_scale), 1 << INSPECT, "Shade the map on a log scale", 0, 0},
    {0, "html", "OUT.html", TEXT, AT(html), 1 << INSPECT, "Write an interactive page", 0, 0},
    {0, "dump", "DIR", TEXT, AT(dump), 1 << INSPECT, "Write attention, q and k as .npy files", 0, 0},

    {0, "prompt", "N", INT, AT(prompt), 1 << BENCH, "Tokens to prefill (default 512); 0 skips it", 0, (1 << 28)},
    {0, "generate", "N", INT, AT(generate), 1 << BENCH, "Tokens to decode (default 128); 0 skips it", 0, (1 << 28)},
    {0, "depth", "N", INT, AT(depth), 1 << BENCH, "Tokens in the cache beforehand", 0, (1 << 28)},
    {0, "repeat", "N", INT, AT(repeat), 1 << BENCH, "Runs to take the median of (default 5)", 1, 1000},

    {'j', "threads", "N", INT, AT(session.threads), RUNS | 1 << TOKENIZE, "Threads at most (default: all that are allowed)", 1, LARGE},
    {'c', "context", "N", INT, AT(sequence.context), RUNS, "Tokens at most (default: the model's length)", 1, LARGE},
    {0, "precise", NULL, FLAG, AT(session.precise), RUNS, "float32 activations and cache, whatever the weights", 0, 0},
    {0, "isa", "NAME", TEXT, AT(session.isa), RUNS, "portable, avx2, avx512 or neon (default: the best)", 0, 0},
    {0, "quantize", "TYPE", TEXT, AT(loading.quantize), RUNS, "Quantise float weights at load, to q8_0 or q4_0", 0, 0},
    {0, "rope-theta", "X", DOUBLE, AT(theta), RUNS | 1 << DIAGNOSE, "Override the checkpoint's theta", 1e-3, 1e30},
    {0, "rope-pairing", "NAME", TEXT, AT(pairing), RUNS | 1 << DIAGNOSE, "Override the pairing: adjacent or halves", 0, 0},
    {0, "rope-scaling", "SPEC", TEXT, AT(scaling), RUNS | 1 << DIAGNOSE, "TYPE:FACTOR[:ORIGINAL] (linear, dynamic, yarn, llama3) or none", 0, 0},
    {0, "rope-offset", "N", INT64, AT(session.rope_offset), RUNS, "Start positions at N", 0, 1e12},
    {0, "json", NULL, FLAG, AT(json), EVERY, "Print JSON", 0, 0},
    {'h', "help", NULL, FLAG, AT(help), EVERY, "Show this help", 0, 0},
    {0, "version", NULL, FLAG, AT(version), EVERY, "Show the version", 0, 0},
};
// clang-format on

static Command command_named(const char *word) {
    Command command = 0;
    while (command < COMMANDS && strcmp(word, USAGE[command].name) != 0) command++;
    return command;
}

bool is_command(const char *word) { return command_named(word) < COMMANDS; }

void print_help(const Options *options, bool has_command) {
    if (has_command) {
        printf("Usage: phasor %s %s [options]\n\n%s.\n\nOptions:\n", USAGE[options->command].name,
               USAGE[options->command].operands, USAGE[options->command].purpose);
    } else {
        printf("Usage: phasor [COMMAND] MODEL [options]\n\nMODEL is a llama2.c .bin, a GGUF file, or a "
               "Hugging Face folder.\n\nCommands:\n");
        for (int i = 0; i < COMMANDS; i++) printf("  %-10s %s\n", USAGE[i].name, USAGE[i].purpose);
        printf("\nOptions of generate (`phasor COMMAND --help` lists another's):\n");
    }
    for (const Option *o = OPTIONS; o < OPTIONS + COUNT(OPTIONS); o++) {
        char left[48];
        snprintf(left, sizeof left, "--%s %s", o->name, o->value ? o->value : "");
        if (o->commands >> options->command & 1)
            printf("  %s %-20s %s\n", o->letter ? (char[]){'-', o->letter, ',', 0} : "   ", left, o->help);
    }
}

// ---- Values

static bool set_number(void *field, const Option *o, const char *label, const char *text, ph_error *err) {
    char *end;
    errno = 0;
    if (o->kind == SEED) { // a negative seed wraps around, as in llama2.c
        *(uint64_t *)field = strtoull(text, &end, 10);
        return (end > text && (!*end || strcmp(end, ".0") == 0) && !errno) ||
               fail(err, PH_ARGUMENT, "%s takes a whole number below 2^64, not \"%s\"", label, text);
    }
    double value = strtod(text, &end);
    bool is_whole = o->kind == INT || o->kind == INT64;
    if (end == text || *end || !(value >= o->low && value <= o->high) || (is_whole && value != floor(value)))
        return fail(err, PH_ARGUMENT, "%s takes a %snumber from %.13g to %.13g, not \"%s\"", label,
                    is_whole ? "whole " : "", o->low, o->high, text);
    if (o->kind == INT) *(int *)field = (int)value;
    if (o->kind == INT64) *(int64_t *)field = (int64_t)value;
    if (o->kind == FLOAT) *(float *)field = (float)value;
    if (o->kind == DOUBLE) *(double *)field = value;
    return true;
}

static bool set_option(Options *options, const Option *o, const char *label, const char *text,
                       ph_error *err) {
    void *field = (char *)options + o->offset;
    List *list = field;
    switch (o->kind) {
    case FLAG: return *(bool *)field = true, true;
    case TEXT: return *(const char **)field = text, true;
    case MANY:
        if (!*text || list->count == MAX_REPEATS)
            return fail(err, PH_ARGUMENT, "%s takes up to %d values, none empty", label, MAX_REPEATS);
        return list->items[list->count++] = text, true;
    default: return set_number(field, o, label, text, err);
    }
}

// "top-p" and "top_p" are the same name.
static const Option *option_named(Span name) {
    for (const Option *o = OPTIONS; o < OPTIONS + COUNT(OPTIONS); o++) {
        bool is_same = strlen(o->name) == name.size;
        for (size_t i = 0; is_same && i < name.size; i++)
            is_same = o->name[i] == (name.data[i] == '_' ? '-' : name.data[i]);
        if (is_same || (name.size == 1 && o->letter == *name.data)) return o;
    }
    return NULL;
}

bool set_line_option(Options *options, const char *name, const char *value, ph_error *err) {
    const Option *o = option_named(span_of(name));
    if (strcmp(name, "max_tokens") == 0 || strcmp(name, "max_new_tokens") == 0)
        o = option_named(span_of("max-new"));
    if (strcmp(name, "repetition_penalty") == 0) o = option_named(span_of("repeat-penalty"));
    if (o && o->commands & PER_LINE) return set_option(options, o, name, value, err);
    return fail(err, PH_ARGUMENT,
                "unknown key \"%s\"; a line may have prompt, id, temperature, top_p, top_k, min_p, "
                "repeat_penalty, seed, max_new and stop",
                name);
}

const char *parse_pair(int *first, int *second, const char *text, char separator) {
    for (int i = 0; i < 2; i++) {
        size_t digits = strspn(text, "0123456789");
        if (digits < 1 || digits > 9 || (i == 0 && text[digits] != separator)) return NULL;
        *(i ? second : first) = (int)strtol(text, NULL, 10);
        text += digits + !i;
    }
    return text;
}

// ---- The whole line

static bool check_together(Options *o, int n_paths, ph_error *err) {
    if (o->mode && strcmp(o->mode, "generate") != 0 && strcmp(o->mode, "chat") != 0)
        return fail(err, PH_ARGUMENT, "-m takes generate or chat, not \"%s\"", o->mode);
    if (o->mode && *o->mode == 'c') o->command = CHAT;
    const char *problem =
        !!o->text + !!o->file + !!o->ids + !!o->prompts > 1 ? "give only one of -i, -f, --ids and --prompts"
        : o->command == CHAT && (o->ids || o->prompts || o->special)
            ? "chat takes none of --ids, --prompts and --special"
        : o->command == GENERATE && (o->system || o->chat.format || o->chat.no_think)
            ? "-y, --template and --no-think are for chat"
        : o->command == GENERATE && o->batch && !o->prompts               ? "--batch needs --prompts"
        : o->sequence.sinks != ABSENT && !o->sequence.window              ? "--sinks needs --window"
        : o->sequence.context && o->sequence.window > o->sequence.context ? "--window must not exceed -c"
                                                                          : NULL;
    if (problem) return fail(err, PH_ARGUMENT, "%s", problem);
    if (o->sequence.sinks == ABSENT) o->sequence.sinks = 4;
    if (n_paths < (o->command == DIAGNOSE ? 2 : 1))
        return fail(err, PH_ARGUMENT, "%s needs %s; see --help", USAGE[o->command].name,
                    USAGE[o->command].operands);
    return true;
}

bool parse_options(Options *o, int argc, char **argv, ph_error *err) {
    *o = (Options){.sampling = {.temperature = 1, .top_p = 0.9f}, .top = 5, .repeat = 5};
    o->sequence.sinks = o->steps = o->max_new = o->layer = o->head = o->prompt = o->generate = ABSENT;
    int at = 1, n_paths = 0;
    if (argc > 1 && is_command(argv[1])) o->command = command_named(argv[at++]);

    while (at < argc) {
        const char *word = argv[at++];
        if (word[0] != '-' || !word[1]) {
            if (n_paths == (o->command == DIAGNOSE ? 2 : 1))
                return fail(
                    err, PH_ARGUMENT,
                    "unexpected \"%s\" after \"%s\"; a command comes first, and text follows -i (see --help)",
                    word, o->paths[n_paths - 1]);
            o->paths[n_paths++] = word;
            continue;
        }
        const char *name = word + 1 + (word[1] == '-'), *equals = strchr(name, '=');
        const Option *option = option_named((Span){name, strcspn(name, "=")});
        if (!option) return fail(err, PH_ARGUMENT, "unknown option %s; see --help", word);
        if (!(option->commands >> o->command & 1))
            return fail(err, PH_ARGUMENT, "%s has no option %s; see --help", USAGE[o->command].name, word);
        if (option->kind == FLAG ? equals != NULL : !equals && at == argc)
            return fail(err, PH_ARGUMENT, "%s %s", word, equals ? "takes no value" : "needs a value");
        if (!set_option(o, option, word, equals ? equals + 1 : option->kind == FLAG ? "" : argv[at++], err))
            return false;
    }
    return o->help || o->version || check_together(o, n_paths, err);
}
