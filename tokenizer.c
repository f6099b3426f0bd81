// Text to ids and back. Encoding is a pipeline:
//
//   added tokens are found whole -> the rest is normalised -> cut into words -> each word is merged
//
// Merging (BPE) starts from single bytes or characters, and joins the best neighbouring pair until
// none is left. "Best" is the lowest rank in a list of merges, or the token with the highest score.
#include "formats/vocab.h"
#include "text/chat.h"
#include "text/unicode.h"

#include <stdlib.h>

enum { MAX_TEXT = 1 << 30 };

// Added tokens, sorted by their bytes.
typedef struct {
    Added *sorted;
    size_t count;
    bool starts[256]; // whether one starts with this byte
} Patterns;

struct ph_tokenizer {
    Vocab vocab;
    Patterns raw, normalized; // to look for before normalisation, and after it
    bool joins_space[256];    // whether any token has this byte and then a space
};

typedef struct {
    const ph_tokenizer *tokenizer;
    const Vocab *vocab;
    bool special;           // control tokens may be spelled out anywhere,
    const char *start;      // or, in the text from here,
    const bool *is_trusted; // where this says so; NULL for nowhere
    Buffer ids, normalized, spaced, symbols, heap;
    ph_error *err;
} Encoder;

static bool emit(Encoder *e, int32_t id) { return buffer_add(&e->ids, &id, sizeof id, e->err); }

// ---- Merging one word

// A node of a linked list. It covers the word's bytes from `start` to the next symbol's start.
typedef struct {
    int32_t id, previous, next, start;
    int32_t joined;    // the id that it would make with the next symbol,
    uint32_t priority; // and how soon: lower is sooner, and 0 is never
} Symbol;

static bool is_plain(const Vocab *vocab, int32_t id) {
    return id >= 0 && (vocab->tokens[id].kind == NORMAL || vocab->tokens[id].kind == ADDED);
}

static int32_t find_plain(const Vocab *vocab, Span text) {
    int32_t id = vocab_find(vocab, text);
    return is_plain(vocab, id) ? id : -1;
}

// Maps higher scores to lower numbers.
static uint32_t priority_of(float score) {
    uint32_t bits;
    score += 0.0f; // -0 becomes 0
    memcpy(&bits, &score, sizeof bits);
    return bits >> 31 ? bits : 0x80000000 - bits;
}

// The heap holds priority << 32 | index, so that ties go to the left. Stale entries stay in it.
typedef struct {
    uint64_t *entries;
    size_t count;
} Heap;

static void push(Heap *heap, uint64_t entry) {
    size_t at = heap->count++;
    for (; at > 0 && heap->entries[(at - 1) / 2] > entry; at = (at - 1) / 2)
        heap->entries[at] = heap->entries[(at - 1) / 2];
    heap->entries[at] = entry;
}

static uint64_t pop(Heap *heap) {
    uint64_t *entries = heap->entries, first = entries[0], last = entries[--heap->count];
    size_t at = 0;
    for (size_t child; (child = 2 * at + 1) < heap->count; at = child) {
        child += child + 1 < heap->count && entries[child + 1] < entries[child];
        if (entries[child] >= last) break;
        entries[at] = entries[child];
    }
    entries[at] = last;
    return first;
}

// Looks up the pair that starts at symbol i.
static void offer(Heap *heap, Symbol *symbols, int32_t i, const Vocab *vocab, Span word) {
    Symbol *left = &symbols[i], *right = &symbols[left->next];
    left->priority = 0;
    if (right->next < 0) return; // the end mark
    if (vocab->merges) {
        const Merge *merge = vocab_merge(vocab, left->id, right->id);
        if (merge->rank && is_plain(vocab, merge->id)) left->joined = merge->id, left->priority = merge->rank;
    } else {
        left->joined = find_plain(
            vocab, (Span){word.data + left->start, (size_t)(symbols[right->next].start - left->start)});
        if (left->joined >= 0) left->priority = priority_of(vocab->tokens[left->joined].score);
    }
    if (left->priority) push(heap, (uint64_t)left->priority << 32 | (uint32_t)i);
}

// Returns how many there are; an end mark follows them.
static int32_t first_symbols(Symbol *symbols, const Vocab *vocab, Span word) {
    int32_t count = 0;
    for (size_t at = 0, size = 1; at < word.size; at += size) {
        if (!vocab->byte_level) utf8_read(&size, word.data + at, word.size - at);
        int32_t id = vocab->byte_level ? vocab->byte_ids[(uint8_t)word.data[at]]
                                       : find_plain(vocab, (Span){word.data + at, size});
        if (id < 0 && vocab->unknown < 0 && !vocab->byte_fallback) continue; // `tokenizers` drops it too
        symbols[count] = (Symbol){.id = id, .previous = count - 1, .next = count + 1, .start = (int32_t)at};
        count++;
    }
    symbols[count] = (Symbol){.next = -1, .start = (int32_t)word.size};
    return count;
}

// A character that has no token becomes its bytes' tokens, or else the unknown token.
static bool emit_unknown(Encoder *e, Span character, bool *follows_unknown) {
    const Vocab *vocab = e->vocab;
    bool has_bytes = vocab->byte_fallback, is_fused = *follows_unknown && vocab->fuse_unknown;
    for (size_t i = 0; i < character.size; i++)
        has_bytes = has_bytes && vocab->byte_ids[(uint8_t)character.data[i]] >= 0;
    for (size_t i = 0; has_bytes && i < character.size; i++)
        if (!emit(e, vocab->byte_ids[(uint8_t)character.data[i]])) return false;
    *follows_unknown = !has_bytes;
    return has_bytes || is_fused || vocab->unknown < 0 || emit(e, vocab->unknown);
}

static bool merge_word(Encoder *e, Span word) {
    const Vocab *vocab = e->vocab;
    Symbol *symbols = buffer_reserve(&e->symbols, (word.size + 1) * sizeof *symbols, e->err);
    Heap heap = {buffer_reserve(&e->heap, 2 * word.size * sizeof *heap.entries, e->err), 0};
    if (!symbols || !heap.entries) return false;
    int32_t count = first_symbols(symbols, vocab, word);
    for (int32_t i = 0; i < count; i++) offer(&heap, symbols, i, vocab, word);

    while (heap.count) {
        uint64_t entry = pop(&heap);
        int32_t i = (int32_t)(uint32_t)entry;
        Symbol *left = &symbols[i], *right = &symbols[left->next];
        if (left->priority != entry >> 32) continue;
        left->id = left->joined, left->next = right->next, right->priority = 0;
        symbols[left->next].previous = i;
        offer(&heap, symbols, i, vocab, word);
        if (left->previous >= 0) offer(&heap, symbols, left->previous, vocab, word);
    }

    bool ok = true, follows_unknown = false;
    for (const Symbol *s = symbols; ok && s->next >= 0; s = &symbols[s->next]) {
        if (s->id >= 0)
            ok = emit(e, s->id), follows_unknown = false;
        else
            ok = emit_unknown(e, (Span){word.data + s->start, (size_t)(symbols[s->next].start - s->start)},
                              &follows_unknown);
    }
    return ok;
}

// ---- The pipeline, from its last stage to its first

// Text that is not split at all can still be cut wherever no token could reach across.
static size_t next_word(const Encoder *e, Span text) {
    if (e->vocab->split || e->vocab->ignore_merges) return split_word(e->vocab->split, text);
    size_t size = 1;
    while (size < text.size &&
           (text.data[size] != ' ' || e->tokenizer->joins_space[(uint8_t)text.data[size - 1]]))
        size++;
    return size;
}

static bool encode_words(Encoder *e, Span text, bool is_first) {
    Prefix prefix = e->vocab->prefix;
    if ((prefix == PREFIX_MISSING || (prefix == PREFIX_FIRST && is_first)) && text.data[0] != ' ') {
        e->spaced.size = 0;
        if (!buffer_add(&e->spaced, " ", 1, e->err) || !buffer_add(&e->spaced, text.data, text.size, e->err))
            return false;
        text = (Span){e->spaced.data, e->spaced.size};
    }
    for (size_t at = 0, size; at < text.size; at += size) {
        size = next_word(e, (Span){text.data + at, text.size - at});
        Span word = {text.data + at, size};
        int32_t whole = e->vocab->ignore_merges ? find_plain(e->vocab, word) : -1;
        if (!(whole >= 0 ? emit(e, whole) : merge_word(e, word))) return false;
    }
    return true;
}

// In a chat, control tokens are all found in the raw text, where it is known who wrote each byte.
static bool may_match(const Encoder *e, const Added *added, const char *at, bool is_raw) {
    if (is_plain(e->vocab, added->id)) return added->normalized != is_raw;
    if (!e->is_trusted) return e->special && added->normalized != is_raw;
    return is_raw && !memchr(e->is_trusted + (at - e->start), false, added->pattern.size);
}

// The longest pattern that the text starts with. Each byte narrows the range of candidates.
static const Added *match(const Encoder *e, const Patterns *patterns, Span text) {
    const Added *longest = NULL, *low = patterns->sorted, *end = low + patterns->count;
    for (size_t n = 0; n < text.size; n++) {
        for (const Added *high = end; low < high;) { // to the first that is not below text[0 .. n]
            const Added *middle = low + (high - low) / 2;
            int order = memcmp(middle->pattern.data, text.data,
                               middle->pattern.size <= n ? middle->pattern.size : n + 1);
            if (order < 0 || (order == 0 && middle->pattern.size <= n))
                low = middle + 1;
            else
                high = middle;
        }
        if (low == end || low->pattern.size <= n || memcmp(low->pattern.data, text.data, n + 1) != 0) break;
        if (low->pattern.size == n + 1 && may_match(e, low, text.data, patterns == &e->tokenizer->raw))
            longest = low;
    }
    return longest;
}

// Normalisation has made spaces into U+2581, even if not in our bytes, and those are not stripped.
static Span strip(Span text, bool at_start, bool keeps_spaces) {
    const char *from = text.data, *to = from + text.size;
    Span rest = at_start ? trim_start(text) : trim_end(text);
    while (at_start && from < rest.data && !(keeps_spaces && *from == ' ')) from++;
    while (!at_start && to > rest.data + rest.size && !(keeps_spaces && to[-1] == ' ')) to--;
    return (Span){from, (size_t)(to - from)};
}

// Emits the added tokens in `text`, and hands what lies between them to the next stage.
static bool find_added(Encoder *e, const Patterns *patterns, Span text, bool is_first,
                       bool (*next)(Encoder *, Span, bool)) {
    const char *from = text.data, *end = text.data + text.size;
    for (const char *at = from; patterns->count && at < end;) {
        const Added *added =
            patterns->starts[(uint8_t)*at] ? match(e, patterns, (Span){at, (size_t)(end - at)}) : NULL;
        if (!added) {
            at++;
            continue;
        }
        Span before = {from, (size_t)(at - from)};
        bool keeps_spaces = e->vocab->marks_spaces && patterns != &e->tokenizer->raw;
        if (added->lstrip) before = strip(before, false, keeps_spaces);
        if ((before.size && !next(e, before, is_first)) || !emit(e, added->id)) return false;
        at += added->pattern.size;
        from = at = added->rstrip ? strip((Span){at, (size_t)(end - at)}, true, keeps_spaces).data : at;
        is_first = false;
    }
    return from == end || next(e, (Span){from, (size_t)(end - from)}, is_first);
}

static bool normalize(Buffer *out, const Vocab *vocab, Span text, bool may_prefix, ph_error *err) {
    out->size = 0;
    if (!buffer_add(out, " ", may_prefix && vocab->prefix == PREFIX_EACH, err)) return false;
    if (!(vocab->nfc ? append_nfc(out, text, err) : buffer_add(out, text.data, text.size, err))) return false;
    if (!vocab->marks_spaces) return true;
    char *kept = out->data;
    for (Span rest = {out->data, out->size}; rest.size;)
        *kept++ =
            (char)(*rest.data == *SPACE_MARK && span_take(&rest, SPACE_MARK) ? ' '
                                                                             : (rest.size--, *rest.data++));
    out->size = (size_t)(kept - (char *)out->data);
    return true;
}

static bool encode_stretch(Encoder *e, Span text, bool is_first) {
    return normalize(&e->normalized, e->vocab, text, true, e->err) &&
           find_added(e, &e->tokenizer->normalized, (Span){e->normalized.data, e->normalized.size}, is_first,
                      encode_words);
}

static int32_t *encode(size_t *count, Encoder *e, Span text, int32_t bos) {
    if (text.size > MAX_TEXT)
        return fail(e->err, PH_ARGUMENT, "a text of %zu bytes is past the limit of 1 GiB", text.size);
    e->vocab = &e->tokenizer->vocab, e->start = text.data;
    bool ok = buffer_add(&e->ids, &bos, bos >= 0 ? sizeof bos : 0, e->err) &&
              (!text.size || find_added(e, &e->tokenizer->raw, text, true, encode_stretch));
    free(e->normalized.data), free(e->spaced.data), free(e->symbols.data), free(e->heap.data);
    int32_t *ids = e->ids.data;
    *count = e->ids.size / sizeof *ids;
    if (!ok) return free(ids), NULL;
    if (bos >= 0 && *count > 1 && ids[1] == bos) memmove(ids, ids + 1, --*count * sizeof *ids);
    return ids;
}

int32_t *ph_encode(size_t *count, const ph_tokenizer *tokenizer, const char *text, size_t length,
                   unsigned flags, ph_error *err) {
    Encoder e = {.tokenizer = tokenizer, .special = flags & PH_SPECIAL, .err = err};
    return encode(count, &e, (Span){text, length}, flags & PH_ADD_BOS ? ph_tokenizer_bos(tokenizer) : -1);
}

int32_t *ph_encode_chat(size_t *count, const ph_tokenizer *tokenizer, const ph_message *messages,
                        int n_messages, const ph_chat_options *options, ph_error *err) {
    const Vocab *vocab = &tokenizer->vocab;
    ChatModel model = {vocab->chat_template, token_text(vocab, vocab->bos), token_text(vocab, vocab->eos),
                       ph_tokenizer_chat_format(tokenizer)};
    ChatText chat = {0};
    int32_t *ids = NULL;
    if (chat_render(&chat, &model, messages, n_messages, options, err)) {
        Encoder e = {.tokenizer = tokenizer, .is_trusted = chat.is_trusted.data, .err = err};
        ids = encode(count, &e, (Span){chat.text.data, chat.text.size}, -1);
    }
    free(chat.text.data), free(chat.is_trusted.data);
    return ids;
}

// ---- Decoding

size_t ph_decode(char out[PH_MAX_DECODED], ph_decoder *decoder, int32_t id) {
    const Vocab *vocab = &decoder->tokenizer->vocab;
    Span piece = token_text(vocab, id);
    if (piece.size && vocab->tokens[id].kind == CONTROL) {
        if (!decoder->show_special) piece.size = 0;
        if (id == vocab->bos) decoder->started = false;
    } else if (piece.size && !decoder->started) {
        if (vocab->prefix && !vocab->byte_level) span_take(&piece, " ");
        decoder->started = true;
    }

    char bytes[PH_MAX_PIECE + sizeof decoder->pending];
    size_t total = (size_t)decoder->n_pending + piece.size, length = 0, at = 0;
    memcpy(bytes, decoder->pending, sizeof decoder->pending);
    memcpy(bytes + decoder->n_pending, piece.data, piece.size);
    for (size_t size; at < total; at += size) {
        int32_t c = utf8_read(&size, bytes + at, total - at);
        if (c == UTF8_UNFINISHED && id >= 0) break;
        length += utf8_write(out + length, c < 0 ? 0xFFFD : c);
    }
    memcpy(decoder->pending, bytes + at, total - at);
    decoder->n_pending = (int)(total - at);
    out[length] = 0;
    return length;
}

// ---- Loading

static int by_pattern(const void *a, const void *b) {
    Span x = ((const Added *)a)->pattern, y = ((const Added *)b)->pattern;
    int order = memcmp(x.data, y.data, x.size < y.size ? x.size : y.size);
    return order ? order : (x.size > y.size) - (x.size < y.size);
}

static bool sort_patterns(Patterns *patterns, Vocab *vocab, bool is_raw, ph_error *err) {
    const Added *all = vocab->added.data;
    size_t count = vocab->added.size / sizeof *all;
    Buffer text = {0};
    bool ok = ALLOCATE(patterns->sorted, &vocab->arena, count, err);
    for (size_t i = 0; ok && i < count; i++) {
        Added added = all[i];
        if (!is_raw && !added.normalized) continue;
        if (!is_raw) { // `tokenizers` normalises the pattern too, prefix and all; SentencePiece does not
            char *copy = normalize(&text, vocab, added.pattern, vocab->merges, err)
                             ? arena_alloc(&vocab->arena, text.size, 1, err)
                             : NULL;
            ok = copy;
            if (ok) added.pattern = (Span){memcpy(copy, text.data, text.size), text.size};
        }
        patterns->starts[(uint8_t)added.pattern.data[0]] = true;
        patterns->sorted[patterns->count++] = added;
    }
    if (ok) qsort(patterns->sorted, patterns->count, sizeof *all, by_pattern);
    free(text.data);
    return ok;
}

// Files do not always mark the tokens that frame a chat as special, or list every end of a turn.
static void mark_control_tokens(Vocab *vocab) {
    const Added *added = vocab->added.data;
    if (vocab->eos >= 0) vocab->tokens[vocab->eos].is_end = true;
    for (size_t i = 0; i < vocab->added.size / sizeof *added; i++) {
        Token *token = &vocab->tokens[added[i].id];
        Marker marker = chat_marker(added[i].pattern);
        token->is_end |= marker == END_MARKER;
        if (marker || token->is_end || added[i].id == vocab->bos) token->kind = CONTROL;
    }
}

ph_tokenizer *ph_tokenizer_load(const char *path, ph_error *err) {
    ph_tokenizer *t = calloc(1, sizeof *t);
    if (!t) return fail(err, PH_MEMORY, "out of memory");
    Vocab *vocab = &t->vocab;
    if (!vocab_open(vocab, path, err) || !sort_patterns(&t->raw, vocab, true, err) ||
        !sort_patterns(&t->normalized, vocab, false, err)) {
        ph_tokenizer_free(t);
        return NULL;
    }
    mark_control_tokens(vocab);
    for (const Token *token = vocab->tokens; !vocab->split && token < vocab->tokens + vocab->size; token++)
        for (int i = 1; i < token->size; i++)
            t->joins_space[(uint8_t)token->text[i - 1]] |= token->text[i] == ' ';
    return t;
}

void ph_tokenizer_free(ph_tokenizer *tokenizer) {
    if (tokenizer) vocab_close(&tokenizer->vocab);
    free(tokenizer);
}

int ph_tokenizer_size(const ph_tokenizer *tokenizer) { return tokenizer->vocab.size; }

int32_t ph_tokenizer_bos(const ph_tokenizer *tokenizer) {
    return tokenizer->vocab.adds_bos ? tokenizer->vocab.bos : -1;
}

bool ph_tokenizer_is_end(const ph_tokenizer *tokenizer, int32_t id) {
    return id >= 0 && id < tokenizer->vocab.size && tokenizer->vocab.tokens[id].is_end;
}

const char *ph_piece(size_t *length, const ph_tokenizer *tokenizer, int32_t id) {
    Span text = token_text(&tokenizer->vocab, id);
    *length = text.size;
    return text.data;
}

const char *ph_tokenizer_chat_format(const ph_tokenizer *tokenizer) {
    const Vocab *vocab = &tokenizer->vocab;
    return vocab->chat_template.size ? chat_recognize(vocab->chat_template.data) : vocab->chat_format;
}
