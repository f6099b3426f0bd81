// Phasor's whole public API.
//
//   model      the mapped weights. Read-only: any number of threads may share one.
//   session    threads and scratch memory for running a model. Use it from one thread at a time.
//   sequence   one text's KV cache. It belongs to a session.
//   tokenizer  text to ids and back. Read-only, like a model.
//   sampler    logits to a token.
//
// The library never prints or exits. A call that can fail returns false or NULL, fills in the
// caller's ph_error, and changes nothing. A zeroed options struct, or NULL, means the defaults.
// Every ph_*_free accepts NULL. Free sequences before their session, and sessions before their model.
#ifndef PHASOR_MODEL_H
#define PHASOR_MODEL_H

#include "rope.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

#define PH_VERSION "0.1.0"

typedef enum {
    PH_OK,
    PH_IO,          // a file cannot be read or written
    PH_FORMAT,      // a file is damaged, or is not what it should be
    PH_UNSUPPORTED, // a file is sound, but needs something that Phasor does not do
    PH_ARGUMENT,    // the caller asked for something impossible
    PH_MEMORY,
    PH_NUMERIC // the model produced a NaN or an infinity
} ph_status;

typedef struct {
    ph_status status;
    char message[512]; // one line, safe for a terminal: which thing, what was found, what was expected
} ph_error;

// ---- Models

typedef struct ph_model ph_model;

// The parts of a model that have weights: three of its own, then each layer's.
typedef enum {
    PH_EMBEDDING,
    PH_FINAL_NORM,
    PH_CLASSIFIER,
    PH_ATTENTION_NORM,
    PH_QUERY,
    PH_KEY,
    PH_VALUE,
    PH_QUERY_NORM,
    PH_KEY_NORM,
    PH_OUT,
    PH_POST_ATTENTION_NORM,
    PH_FFN_NORM,
    PH_GATE,
    PH_UP,
    PH_DOWN,
    PH_POST_FFN_NORM,
    PH_ROLES
} ph_role;

typedef enum { PH_FROM_DEFAULT, PH_FROM_FILE, PH_FROM_CALLER } ph_origin;

typedef struct {
    ph_origin theta, pairing, dims, scaling;
    double overruled_theta; // a second theta in the file, which transformers ignores too; or 0
} ph_rope_origin;

typedef struct {
    int rope;   // an index into ph_config.ropes, or -1 for a layer that does not rotate
    int window; // a query sees this many keys, its own included; 0 for all
} ph_layer_config;

enum { PH_MAX_ROPES = 2, PH_MAX_END_IDS = 16 };

typedef struct {
    const char *format; // "llama2.c", "safetensors" or "gguf"
    const char *family; // "llama", "qwen3", ...
    int dim, hidden_dim, n_layers, n_heads, n_kv_heads, head_dim, vocab_size;
    int length; // the positions that the model is meant for
    float norm_epsilon;
    float embedding_scale;
    float score_scale; // scores are multiplied by this before the softmax
    float logit_cap;   // logits become cap * tanh(logit / cap); 0 for none
    bool gelu;         // the gate's activation is tanh-GELU, not SiLU
    bool tied;         // the classifier is the embedding
    int n_ropes;       // 2 where sliding layers have their own
    ph_rope ropes[PH_MAX_ROPES];
    ph_rope_origin rope_origins[PH_MAX_ROPES];
    const ph_layer_config *layers; // [n_layers]
    int n_end_ids;
    int32_t end_ids[PH_MAX_END_IDS]; // tokens that end a text; see also ph_tokenizer_is_end
} ph_config;

typedef struct {
    const char *quantize; // "q8_0" or "q4_0": quantise float matrices into memory
} ph_model_options;

// Maps a llama2.c .bin, a GGUF file, or a Hugging Face folder (or a .safetensors file in one).
ph_model *ph_model_load(const char *path, const ph_model_options *options, ph_error *err);
void ph_model_free(ph_model *model);
const ph_config *ph_model_config(const ph_model *model);

typedef struct {
    const char *type; // "f32", "q4_k", ...; NULL if the model has no such part
    int rows, cols;   // a norm is one row
    size_t bytes;
    const void *data;  // as stored
    const float *bias; // [rows] or NULL
} ph_weights;

// Describes one part. `layer` is ignored for the first three roles.
ph_weights ph_model_weights(const ph_model *model, int layer, ph_role role);

// Widens rows first .. first + count - 1 of that part, exactly, into out [count][cols].
// A norm's row is the factor itself, also where the file stores it less 1.
void ph_model_read(float *out, const ph_model *model, int layer, ph_role role, int first, int count);

// ---- Sessions and sequences

typedef struct ph_session ph_session;
typedef struct ph_sequence ph_sequence;

typedef struct {
    int threads;          // at most this many; 0 for all that this process may use
    bool force_threads;   // exactly that many, even where fewer would be faster
    bool precise;         // float32 activations and cache, whatever the weights are
    const char *isa;      // one of ph_isa's names; NULL for the best
    const ph_rope *ropes; // [n_ropes] in place of the model's own; copied, divisors too
    int64_t rope_offset;  // position p rotates as p + rope_offset
} ph_session_options;

// The instruction sets that this processor can run, best first; NULL past the last.
const char *ph_isa(int index);

ph_session *ph_session_new(const ph_model *model, const ph_session_options *options, ph_error *err);
void ph_session_free(ph_session *session);

// The options in force, with every default filled in.
const ph_session_options *ph_session_settings(const ph_session *session);

typedef struct {
    int context; // the most tokens that it may hold; 0 for the model's length. Memory follows use
    int window;  // if not 0, there is no such limit: a query sees the first `sinks` tokens and the
    int sinks;   // latest window - sinks, as if they were numbered from 0
} ph_sequence_options;

ph_sequence *ph_sequence_new(ph_session *session, const ph_sequence_options *options, ph_error *err);
void ph_sequence_free(ph_sequence *sequence);

// What each token adds to the memory of one of this session's sequences.
size_t ph_cache_bytes(const ph_session *session);

// The position of the next token.
int ph_sequence_length(const ph_sequence *sequence);

// Whether a row at `position` can follow. Always so up to the length, unless a window has
// already evicted what that position would see. Position 0 starts afresh.
bool ph_sequence_can_resume(const ph_sequence *sequence, int position);

// Dynamic NTK and LongRoPE choose their frequencies from the length at which a call ends. This
// makes the calls up to `length` count as one, so that a long text can be fed in pieces.
void ph_sequence_plan(ph_sequence *sequence, int length);

// ---- The forward pass

typedef struct {
    ph_sequence *sequence;
    int position;
    int32_t token;
    bool wants_logits;
} ph_row;

// Runs any number of rows, and writes logits [rows that want them][vocab_size]. A sequence's rows
// must be together, at consecutive positions. If the first is below the sequence's length, the
// tokens from there on are forgotten. A row's logits are the same bits whatever shares its call,
// and at any thread count. PH_NUMERIC is the one failure that comes after the rows were cached.
bool ph_eval(float *logits, ph_session *session, const ph_row *rows, int count, ph_error *err);

// Appends `count` tokens. If `logits` is not NULL, it receives the last one's [vocab_size].
bool ph_feed(float *logits, ph_sequence *sequence, const int32_t *tokens, int count, ph_error *err);

// ---- Watching the pass

typedef enum {
    PH_PROJECTED, // q, k and v are ready (q and k after their norm); nothing has rotated
    PH_ROTATED,   // q and k have rotated; k and v are about to be cached
    PH_ATTENDED   // `heads` is ready, and ph_attention may be called
} ph_stage;

typedef struct {
    ph_session *session;
    ph_stage stage;
    int layer;
    const ph_row *rows; // a long call is shown a piece at a time, each piece through all layers
    int count;
    float *q, *heads;                   // [count][n_heads][head_dim]
    float *k, *v;                       // [count][n_kv_heads][head_dim]
    const ph_complex *const *freqs_cis; // [count] rows of the table; NULL if the layer has no RoPE
} ph_event;

// Called on the thread that called ph_eval, while the others wait. What it writes is used.
typedef void ph_observer(const ph_event *event, void *user);

// Sets the session's observer; NULL removes it. Watching alone does not change a bit of the logits.
void ph_observe(ph_session *session, ph_observer *observer, void *user);

// Recomputes, with the real kernels, what one head of event->rows[row] attended to. Writes weights
// and, unless NULL, scores (q . k, before scaling), each [position + 1]. A key that the query cannot
// see has weight 0 and score -infinity. Returns the log of the softmax's denominator.
float ph_attention(float *weights, float *scores, const ph_event *event, int row, int head);

// ---- Text

typedef struct ph_tokenizer ph_tokenizer;

// Reads a tokenizer.bin, tokenizer.model, tokenizer.json, GGUF file or Hugging Face folder.
ph_tokenizer *ph_tokenizer_load(const char *path, ph_error *err);

// Reads the tokenizer at `path`, or if that is NULL the model's own, and checks that they fit.
ph_tokenizer *ph_model_tokenizer(const ph_model *model, const char *path, ph_error *err);
void ph_tokenizer_free(ph_tokenizer *tokenizer);

int ph_tokenizer_size(const ph_tokenizer *tokenizer);

// The id that PH_ADD_BOS puts first, or -1 if the model asks for none.
int32_t ph_tokenizer_bos(const ph_tokenizer *tokenizer);

// Whether the tokenizer's files say that `id` ends a text or a turn.
bool ph_tokenizer_is_end(const ph_tokenizer *tokenizer, int32_t id);

// The bytes that `id` stands for (a control token's name); not terminated, and maybe part of a
// character. Empty for an id outside the vocabulary.
const char *ph_piece(size_t *length, const ph_tokenizer *tokenizer, int32_t id);

enum {
    PH_ADD_BOS = 1, // never a second one
    PH_SPECIAL = 2  // the names of control tokens are those tokens, not text
};

// Returns `*count` ids, which the caller frees with free(). Empty text is no error.
int32_t *ph_encode(size_t *count, const ph_tokenizer *tokenizer, const char *text, size_t length,
                   unsigned flags, ph_error *err);

enum { PH_MAX_PIECE = 1024, PH_MAX_DECODED = 3 * PH_MAX_PIECE + 16 };

// Turns a stream of ids into valid UTF-8. Start from {tokenizer}, the rest zeroed.
typedef struct {
    const ph_tokenizer *tokenizer;
    bool show_special; // write the names of control tokens, which are otherwise left out
    bool started;      // past the place where the tokenizer puts a space of its own
    int n_pending;
    char pending[4]; // the start of a character that the next id may finish
} ph_decoder;

// Writes the text that `id` completes, terminated, and returns its length. Bytes that form no
// character become U+FFFD. An id of -1 ends the stream and writes what was pending.
size_t ph_decode(char out[PH_MAX_DECODED], ph_decoder *decoder, int32_t id);

typedef enum { PH_SYSTEM, PH_USER, PH_ASSISTANT } ph_speaker;

typedef struct {
    ph_speaker speaker;
    const char *text;
    size_t length;
} ph_message;

typedef struct {
    const char *format; // one of ph_chat_format's names; NULL for the model's own
    bool no_think;      // ask a reasoning model to answer at once
} ph_chat_options;

// The chat formats' names; NULL past the last.
const char *ph_chat_format(int index);

// The format that the model's own template was recognised as, or NULL.
const char *ph_tokenizer_chat_format(const ph_tokenizer *tokenizer);

// Returns the ids of a conversation (an optional system message, then user and assistant in turn,
// the user last) up to where the reply starts; free them with free(). Messages stay text: only the
// format adds control tokens.
int32_t *ph_encode_chat(size_t *count, const ph_tokenizer *tokenizer, const ph_message *messages,
                        int n_messages, const ph_chat_options *options, ph_error *err);

// ---- Sampling

typedef struct ph_sampler ph_sampler;

// Applied in this order. Ties go to the lower id. Zeroed, it always picks the largest logit.
typedef struct {
    float repeat_penalty; // on each token given to ph_sampler_note; 0 or 1 for none
    float temperature;
    int top_k;     // 0 for no limit
    float top_p;   // 0 or 1 for no limit
    float min_p;   // drops tokens under this share of the likeliest
    uint64_t seed; // must not be 0 if the temperature is above 0
} ph_sampling;

// A sampler over ids 0 .. n_ids - 1: the smaller of the model's and the tokenizer's counts.
ph_sampler *ph_sampler_new(int n_ids, const ph_sampling *settings, ph_error *err);
void ph_sampler_free(ph_sampler *sampler);

// Tells the repeat penalty that `id` has occurred.
void ph_sampler_note(ph_sampler *sampler, int32_t id);

// Picks a token from finite logits [n_ids], as ph_eval gives them.
int32_t ph_sample(ph_sampler *sampler, const float *logits);

// log(sum(exp(logits))): subtract it from a logit to get that token's log-probability.
double ph_log_sum_exp(const float *logits, int count);

// ---- Measuring

typedef struct {
    double bytes_per_second; // reading this model's weights, and doing nothing with them
    double float_ops;        // f32 operations a second; a multiply-add is two
    double weight_ops;       // the same for the type that this session multiplies matrices in
} ph_ceilings;

// Times the session's threads on the simplest possible loops, for a fraction of a second.
ph_ceilings ph_measure_ceilings(ph_session *session);
// Likewise, the operations a second in the type of this session's cache, which attention multiplies in.
double ph_measure_cache_ops(ph_session *session);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
