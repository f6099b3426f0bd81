#include "text/chat.h"

#include "text/unicode.h"

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define BOS "\1"
#define EOS "\2"

enum {
    TRIM_SYSTEM = 1 << PH_SYSTEM,
    TRIM_USER = 1 << PH_USER,
    TRIM_ASSISTANT = 1 << PH_ASSISTANT,
    TRIM_ALL = 7,
    SYSTEM_IN_FIRST = 8, // the system text goes inside the first user turn,
    SYSTEM_IN_LAST = 16, // or inside the last
    DROPS_THOUGHTS = 32, // earlier replies lose all up to </think>
    DATED = 64,          // there is always a system turn, and it opens with dates
    SMOLLM3 = 128
};

typedef struct {
    const char *name;
    const char *signs[2]; // a template of this format contains both
    const char *start;
    const char *open[3], *close[3]; // by speaker
    const char *prompt, *no_think;  // what opens the reply, and what follows that to skip thinking
    unsigned rules;
} Format;

#define CHATML                                                                                               \
    "", {"<|im_start|>system\n", "<|im_start|>user\n", "<|im_start|>assistant\n"}, {                         \
        "<|im_end|>\n", "<|im_end|>\n", "<|im_end|>\n"                                                       \
    }
#define HEADER(role) "<|start_header_id|>" role "<|end_header_id|>\n\n"
#define LLAMA3                                                                                               \
    BOS, {HEADER("system"), HEADER("user"), HEADER("assistant")},                                            \
        {"<|eot_id|>", "<|eot_id|>", "<|eot_id|>"}, HEADER("assistant"), ""
#define ROLES(end)                                                                                           \
    "", {"<|system|>\n", "<|user|>\n", "<|assistant|>\n"}, {end, end, end}, "<|assistant|>\n", ""

// The first whose signs are found is the one.
static const Format FORMATS[] = {
    {"smollm3",
     {"<|im_start|>", "Reasoning Mode"},
     CHATML,
     "<|im_start|>assistant\n",
     "<think>\n\n</think>\n",
     SMOLLM3},
    {"qwen3-thinking",
     {"<|im_start|>", "assistant\\n<think>\\n'"},
     CHATML,
     "<|im_start|>assistant\n<think>\n",
     "\n</think>\n\n",
     DROPS_THOUGHTS},
    {"qwen3",
     {"<|im_start|>", "</think>"},
     CHATML,
     "<|im_start|>assistant\n",
     "<think>\n\n</think>\n\n",
     DROPS_THOUGHTS},
    {"chatml", {"<|im_start|>", "<|im_end|>"}, CHATML, "<|im_start|>assistant\n", "", 0},
    {"llama3.2", {"<|start_header_id|>", "Cutting Knowledge Date"}, LLAMA3, TRIM_ALL | DATED},
    {"llama3", {"<|start_header_id|>", "<|eot_id|>"}, LLAMA3, TRIM_ALL},
    {"gemma",
     {"<start_of_turn>", "<end_of_turn>"},
     BOS,
     {"", "<start_of_turn>user\n", "<start_of_turn>model\n"},
     {"\n\n", "<end_of_turn>\n", "<end_of_turn>\n"},
     "<start_of_turn>model\n",
     "",
     TRIM_USER | TRIM_ASSISTANT | SYSTEM_IN_FIRST},
    {"phi3", {"<|assistant|>", "<|end|>"}, ROLES("<|end|>\n"), 0},
    {"zephyr", {"<|assistant|>", "eos_token"}, ROLES(EOS "\n"), 0},
    {"llama2",
     {"[INST]", "<<SYS>>"},
     "",
     {"<<SYS>>\n", BOS "[INST] ", " "},
     {"\n<</SYS>>\n\n", " [/INST]", " " EOS},
     "",
     "",
     TRIM_USER | TRIM_ASSISTANT | SYSTEM_IN_FIRST},
    {"mistral-v0.3",
     {"\"[INST] \"", "\"[/INST]\""},
     BOS,
     {"", "[INST] ", " "},
     {"\n\n", "[/INST]", EOS},
     "",
     "",
     TRIM_ASSISTANT | SYSTEM_IN_LAST},
    {"mistral-v0.2",
     {"' [INST] '", "' [/INST]'"},
     BOS,
     {"", " [INST] ", " "},
     {"\n\n", " [/INST]", EOS},
     "",
     "",
     SYSTEM_IN_FIRST},
    {"mistral-v0.1",
     {"'[INST] '", "' [/INST]'"},
     BOS,
     {"", "[INST] ", ""},
     {"\n\n", " [/INST]", EOS},
     "",
     "",
     SYSTEM_IN_FIRST},
};

const char *ph_chat_format(int index) {
    return index >= 0 && index < COUNT(FORMATS) ? FORMATS[index].name : NULL;
}

const char *chat_recognize(const char *template) {
    if (strstr(template, "<|im_sep|>")) return NULL; // it looks like ChatML, but is not
    for (const Format *f = FORMATS; f < FORMATS + COUNT(FORMATS); f++)
        if (strstr(template, f->signs[0]) && strstr(template, f->signs[1])) return f->name;
    return NULL;
}

Marker chat_marker(Span name) {
    static const char *const ENDS[] = {"<|im_end|>",      "<|eot_id|>",    "<|eom_id|>",
                                       "<|end_of_text|>", "<|endoftext|>", "<|end|>",
                                       "<end_of_turn>",   "<eos>",         "</s>"};
    static const char *const STARTS[] = {"<|im_start|>",
                                         "<|start_header_id|>",
                                         "<|end_header_id|>",
                                         "<start_of_turn>",
                                         "<|system|>",
                                         "<|user|>",
                                         "<|assistant|>",
                                         "[INST]",
                                         "[/INST]"};
    for (int i = 0; i < COUNT(ENDS); i++)
        if (span_is(name, ENDS[i])) return END_MARKER;
    for (int i = 0; i < COUNT(STARTS); i++)
        if (span_is(name, STARTS[i])) return START_MARKER;
    return NO_MARKER;
}

// ---- Writing

// After a failure `ok` stays false and nothing more is written.
typedef struct {
    ChatText *out;
    const ChatModel *model;
    const Format *format;
    const char *template;
    bool ok, no_think;
    ph_error *err;
} Writer;

static void put(Writer *w, Span text, bool is_trusted) {
    bool *flags = w->ok ? buffer_reserve(&w->out->is_trusted, text.size, w->err) : NULL;
    w->ok = flags && buffer_add(&w->out->text, text.data, text.size, w->err);
    if (w->ok) memset(flags, is_trusted, text.size), w->out->is_trusted.size += text.size;
}

static void frame(Writer *w, const char *text) {
    for (; *text; text++)
        put(w, *text == *BOS ? w->model->bos : *text == *EOS ? w->model->eos : (Span){text, 1}, true);
}

// Copies part of a Jinja string literal.
static void put_literal(Writer *w, const char *from, const char *to) {
    for (; from < to; from++) {
        bool is_escaped = *from == '\\' && from + 1 < to;
        from += is_escaped;
        put(w, (Span){is_escaped && *from == 'n' ? "\n" : from, 1}, true);
    }
}

// In English whatever the locale: "02 Jan 2027", or with the month in full.
static void put_today(Writer *w, int letters) {
    static const char *const MONTHS[] = {"January",   "February", "March",    "April",
                                         "May",       "June",     "July",     "August",
                                         "September", "October",  "November", "December"};
    struct tm today = {0};
    char text[48];
    localtime_r(&(time_t){time(NULL)}, &today);
    snprintf(text, sizeof text, "%02d %.*s %d", today.tm_mday, letters, MONTHS[today.tm_mon],
             today.tm_year + 1900);
    frame(w, text);
}

// The last place where `text` has `part`, or NULL.
static const char *find_last(Span text, const char *part) {
    for (size_t at = text.size; at-- > 0;)
        if (span_starts((Span){text.data + at, text.size - at}, part)) return text.data + at;
    return NULL;
}

static Span without_newlines(Span text) {
    while (span_take(&text, "\n")) {
    }
    return text;
}

static Span text_of(const Writer *w, const ph_message *message) {
    Span text = {message->text ? message->text : "", message->length};
    unsigned rules = w->format->rules;
    const char *thought =
        rules & DROPS_THOUGHTS && message->speaker == PH_ASSISTANT ? find_last(text, "</think>") : NULL;
    if (thought)
        text = (Span){thought + strlen("</think>"),
                      text.size - (size_t)(thought - text.data) - strlen("</think>")};
    if (thought || (rules & SMOLLM3 && message->speaker == PH_ASSISTANT)) text = without_newlines(text);
    return rules >> message->speaker & 1 ? trim_end(trim_start(text)) : text;
}

// ChatML templates often have a whole default system turn in one literal.
static void put_default_system(Writer *w) {
    const char *opening = "<|im_start|>system";
    for (const char *at = strstr(w->template, opening); at; at = strstr(at + 1, opening)) {
        size_t plain = strcspn(at + 1, "<+{}~") + 1;
        if (!span_starts((Span){at + plain, strnlen(at + plain, 10)}, "<|im_end|>")) continue;
        put_literal(w, at, at + plain);
        frame(w, "<|im_end|>\n");
        return;
    }
}

// SmolLM3 takes switches from the system text, and has a default for each mode in its template.
static void put_smollm3_system(Writer *w, Span text) {
    bool has_override = strstr(w->template, "/system_override"),
         overrides = has_override && find_last(text, "/system_override");
    w->no_think = find_last(text, "/no_think") || (w->no_think && !find_last(text, "/think"));
    frame(w, w->format->open[PH_SYSTEM]);
    if (!overrides) {
        frame(w, "## Metadata\n\nKnowledge Cutoff Date: June 2025\n");
        if (strstr(w->template, "Today Date")) frame(w, "Today Date: "), put_today(w, 9), frame(w, "\n");
        frame(w, w->no_think ? "Reasoning Mode: /no_think" : "Reasoning Mode: /think");
        frame(w, "\n\n## Custom Instructions\n\n");
    }
    size_t start = w->out->text.size;
    while (text.size)
        if (!span_take(&text, "/no_think") && !span_take(&text, "/think") &&
            !(overrides && span_take(&text, "/system_override")))
            put(w, (Span){text.data++, 1}, false), text.size--;
    if (!w->ok) return;
    size_t size = trim_end((Span){(char *)w->out->text.data + start, w->out->text.size - start}).size;
    w->out->text.size = w->out->is_trusted.size = start + size;

    const char *usual =
        w->no_think ? find_last(span_of(w->template), "\"You are") : strstr(w->template, "\"You are");
    if (!overrides && size) frame(w, "\n\n");
    if (!overrides && !size && usual) put_literal(w, usual + 1, usual + 1 + strcspn(usual + 1, "\""));
    if (overrides || !has_override)
        frame(w, w->format->close[PH_SYSTEM]); // the original leaves this turn open
}

static void put_system(Writer *w, const ph_message *system) {
    const Format *f = w->format;
    Span text = system ? text_of(w, system) : span_of("");
    if (f->rules & SMOLLM3) return put_smollm3_system(w, text);
    if (!system && !(f->rules & DATED))
        return span_starts(span_of(f->open[PH_SYSTEM]), "<|im_") ? put_default_system(w) : (void)0;
    if (!text.size && strstr(w->template, "'system' and message['content']"))
        return; // Phi-3.5 skips an empty one

    frame(w, f->open[PH_SYSTEM]);
    if (f->rules & DATED) {
        frame(w, "Cutting Knowledge Date: December 2023\nToday Date: ");
        *w->template && !strstr(w->template, "strftime_now") ? frame(w, "26 Jul 2024") : put_today(w, 3);
        frame(w, "\n\n");
    }
    put(w, text, false);
    frame(w, f->close[PH_SYSTEM]);
}

static bool check_turns(const ph_message *turns, int count, ph_error *err) {
    bool ok = count > 0 && count % 2 == 1;
    for (int i = 0; i < count; i++) ok = ok && turns[i].speaker == (i % 2 ? PH_ASSISTANT : PH_USER);
    return ok ||
           fail(err, PH_ARGUMENT,
                "after any system message, user and assistant must take turns, the user first and last");
}

bool chat_render(ChatText *out, const ChatModel *model, const ph_message *messages, int count,
                 const ph_chat_options *options, ph_error *err) {
    const char *name = options && options->format ? options->format : model->format;
    const Format *f = FORMATS;
    while (name && f < FORMATS + COUNT(FORMATS) && strcmp(f->name, name) != 0) f++;
    if (!name)
        return fail(err, PH_UNSUPPORTED, "the model has %s; choose a format with --template",
                    model->template.size ? "a chat template that is not recognised" : "no chat template");
    if (f == FORMATS + COUNT(FORMATS))
        return fail(err, PH_ARGUMENT, "there is no chat format called \"%s\"", name);
    const ph_message *system = count > 0 && messages->speaker == PH_SYSTEM ? messages : NULL;
    if (system) messages++, count--;
    if (!check_turns(messages, count, err)) return false;

    bool is_own = model->template.size && model->format && strcmp(name, model->format) == 0;
    Writer w = {out, model, f, is_own ? model->template.data : "", true, options && options->no_think, err};
    int host = f->rules & SYSTEM_IN_FIRST ? 0 : f->rules & SYSTEM_IN_LAST ? count - 1 : -1;
    bool adds_bos = !*f->start && *f->open[PH_USER] != *BOS && strstr(w.template, "bos_token");
    frame(&w, adds_bos ? BOS : f->start);
    if (host < 0) put_system(&w, system);
    for (int i = 0; i < count; i++) {
        Span text = text_of(&w, &messages[i]);
        frame(&w, f->open[messages[i].speaker]);
        if (i == host && system) put_system(&w, system);
        if (i == host && system && *f->open[PH_SYSTEM]) // Llama 2 trims the two as one text
            text = trim_end((Span){messages[i].text, messages[i].length});
        if (f->rules & SMOLLM3 && w.no_think && messages[i].speaker == PH_ASSISTANT) frame(&w, f->no_think);
        put(&w, text, false);
        frame(&w, f->close[messages[i].speaker]);
    }
    frame(&w, f->prompt);
    if (w.no_think) frame(&w, f->no_think);
    return w.ok;
}
