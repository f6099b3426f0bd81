// One text being written: what generate, chat and --prompts share. A caller repeats three steps
// until `stop_reason` is set: reply_add_rows, ph_eval, reply_accept.
#ifndef PHASOR_REPLY_H
#define PHASOR_REPLY_H

#include "commands/job.h"

enum { MAX_DRAFT = 7 }; // guesses checked in one pass: each costs arithmetic, but no more reading

typedef struct {
    const Job *job;
    Options options; // the job's, or a --prompts line's; the seed is the one in use
    ph_sequence *sequence;
    ph_sampler *sampler;
    ph_decoder decoder;

    Buffer tokens; // of int32_t: the prompt, then the reply
    int n_dropped; // from their front, when an endless text is streamed
    int n_prompt, n_new;
    int n_cached;      // tokens that the sequence holds
    int n_allowed;     // new tokens at most,
    const char *limit; // and the stop reason when they are reached
    int n_draft, n_passes;
    int32_t draft[MAX_DRAFT];

    Buffer text, logprobs; // of the reply; logprobs are doubles, kept only for JSON
    size_t n_printed;      // bytes of the text that have been printed
    const char *stop_reason;
} Reply;

// The sequence must hold the prompt's first `n_cached` tokens. Needs reply_close even if it fails.
bool reply_start(Reply *reply, const Job *job, const Options *options, ph_sequence *sequence,
                 const int32_t *prompt, int count, int n_cached);
void reply_close(Reply *reply);

// Appends ph_rows for the tokens that are not cached yet, and for guesses at those after them.
// 1 + reply->n_draft of the rows want logits.
bool reply_add_rows(Reply *reply, Buffer *rows);
static inline int count_rows(const Buffer *rows) { return (int)(rows->size / sizeof(ph_row)); }

// Samples from those logits, for as long as the guesses were right.
bool reply_accept(Reply *reply, const float *logits);

// Prints the text that is new, less an ending that could yet become a stop text. Nothing with --json.
bool reply_print_new(Reply *reply);

// Prints "text": ..., and the other members of a result, without the braces.
void reply_print_json(const Reply *reply);

// Prints generate's prompt, unless --no-echo or --json is given.
void echo_prompt(const Job *job);

// Room for the logits of one pass over `count` replies.
float *allocate_logits(Job *job, int count);

uint64_t fresh_seed(void);

// Guesses up to `most` tokens to follow tokens [count], from an earlier repeat of its ending (draft.c).
int draft_tokens(int32_t *draft, int most, const int32_t *tokens, int count);

#endif
