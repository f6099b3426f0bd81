// What every tokenizer reader produces. Files spell a space as U+2581, or every byte as a printable
// character; here each token is just the bytes that it stands for.
#ifndef PHASOR_VOCAB_H
#define PHASOR_VOCAB_H

#include "base/file.h"
#include "base/json.h"
#include "text/split.h"

#define SPACE_MARK "\xE2\x96\x81"

enum { MAX_TOKENS = 1 << 22, SPARE_IDS = 4096 }; // spare ids are for gaps, and for tokens added later

// Numbered as in SentencePiece and GGUF. Merging can make NORMAL and ADDED tokens only.
typedef enum { MISSING, NORMAL, UNKNOWN, CONTROL, ADDED, UNUSED, BYTE } Kind;

typedef struct {
    const char *text;
    uint16_t size;
    uint8_t kind;
    bool is_end;
    float score;
} Token;

// A token that is found in the text as a whole, before any merging.
typedef struct {
    Span pattern;
    int32_t id;
    bool lstrip, rstrip; // it swallows the spaces before it, or after it
    bool normalized;     // it is looked for after normalisation
} Added;

typedef struct {
    int32_t left, right, id;
    uint32_t rank; // from 1; 0 marks a free slot
} Merge;

// When text gets a space in front, so that its first word looks like any other.
typedef enum {
    PREFIX_NEVER,
    PREFIX_EACH,    // every stretch between added tokens
    PREFIX_MISSING, // every stretch that lacks one
    PREFIX_FIRST    // only the start of the text, if it lacks one
} Prefix;

typedef struct {
    Arena arena;
    int size, capacity;
    Token *tokens;
    char *free_text; // the next unused byte of the tokens' storage
    int32_t *slots;  // a hash table of id + 1, by text
    Merge *merges;   // a hash table by (left, right); NULL where pairs merge by their token's score
    size_t slot_mask, merge_mask;
    uint32_t n_merges;
    Buffer added;          // of Added
    int32_t byte_ids[256]; // the token for each lone byte, or -1

    bool byte_level;    // merging starts from bytes, not from characters
    bool marks_spaces;  // U+2581 in text is a space too
    bool byte_fallback; // a character without a token becomes byte tokens, and not the unknown token
    bool fuse_unknown, ignore_merges, nfc;
    Prefix prefix;
    Split split;
    bool adds_bos;
    int32_t bos, eos, unknown; // or -1
    Span chat_template;
    const char *chat_format; // where the file's format implies one
} Vocab;

// Starts from a zeroed Vocab, which needs vocab_close even if this fails.
bool vocab_open(Vocab *vocab, const char *path, ph_error *err);
void vocab_close(Vocab *vocab);

// The id of the token with exactly these bytes, or -1.
int32_t vocab_find(const Vocab *vocab, Span text);

// The slot for this pair: its rank is 0 if they do not merge.
static inline Merge *vocab_merge(const Vocab *vocab, int32_t left, int32_t right) {
    size_t at = ((uint64_t)(uint32_t)left << 32 | (uint32_t)right) * 0x9E3779B97F4A7C15u >> 36;
    for (;; at++) {
        Merge *merge = &vocab->merges[at & vocab->merge_mask];
        if (!merge->rank || (merge->left == left && merge->right == right)) return merge;
    }
}

static inline Span token_text(const Vocab *vocab, int32_t id) {
    return id >= 0 && id < vocab->size && vocab->tokens[id].text
               ? (Span){vocab->tokens[id].text, vocab->tokens[id].size}
               : span_of("");
}

// ---- The readers

bool read_tokenizer_json(Vocab *vocab, const Json *root, size_t spare, ph_error *err);
bool read_tokenizer_config(Vocab *vocab, const Json *root, bool is_json, ph_error *err);
bool read_tokenizer_gguf(Vocab *vocab, Span file, ph_error *err);
bool read_tokenizer_model(Vocab *vocab, Span file, size_t spare, ph_error *err);
bool read_tokenizer_bin(Vocab *vocab, Span file, ph_error *err);

// ---- For the readers

// Makes room for ids below `count`, whose spellings take `text_bytes` in all.
bool vocab_reserve(Vocab *vocab, size_t count, size_t text_bytes, ph_error *err);
bool vocab_reserve_merges(Vocab *vocab, size_t count, ph_error *err);

// Each takes text as the file spells it. Set byte_level, marks_spaces and byte_fallback first.
bool vocab_set(Vocab *vocab, int32_t id, Span spelling, Kind kind, float score, ph_error *err);
bool vocab_add_merge(Vocab *vocab, Span left, Span right); // false if one of the three is no token
bool vocab_add_pattern(Vocab *vocab, Added added, Kind kind, ph_error *err);

#endif
