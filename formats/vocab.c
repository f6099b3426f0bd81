// Building a vocabulary, and choosing the reader for a path.
#include "formats/vocab.h"

#include "formats/gguf.h"
#include "text/unicode.h"

#include <stdlib.h>

// ---- Tokens and merges

static size_t table_mask(size_t entries) {
    size_t size = 16;
    while (size < entries + entries / 2) size *= 2;
    return size - 1;
}

bool vocab_reserve(Vocab *vocab, size_t count, size_t text_bytes, ph_error *err) {
    if (count < 1 || count > MAX_TOKENS)
        return fail(err, PH_FORMAT, "has %zu tokens; from 1 to %d are supported", count, MAX_TOKENS);
    vocab->capacity = (int)count, vocab->slot_mask = table_mask(count);
    return ALLOCATE(vocab->tokens, &vocab->arena, count, err) &&
           ALLOCATE(vocab->slots, &vocab->arena, vocab->slot_mask + 1, err) &&
           ALLOCATE(vocab->free_text, &vocab->arena, text_bytes, err);
}

bool vocab_reserve_merges(Vocab *vocab, size_t count, ph_error *err) {
    if (count > (size_t)4 * MAX_TOKENS)
        return fail(err, PH_FORMAT, "has %zu merges; the limit is %d", count, 4 * MAX_TOKENS);
    vocab->merge_mask = table_mask(count);
    return ALLOCATE(vocab->merges, &vocab->arena, vocab->merge_mask + 1, err);
}

static int32_t *slot_for(const Vocab *vocab, Span text) {
    uint64_t hash = text.size;
    for (size_t i = 0; i < text.size; i++) hash = hash * 257 + (uint8_t)text.data[i];
    for (size_t at = (hash ^ hash >> 29) * 0x9E3779B97F4A7C15u >> 36;; at++) {
        int32_t *slot = &vocab->slots[at & vocab->slot_mask];
        const Token *token = &vocab->tokens[*slot ? *slot - 1 : 0];
        if (!*slot || (token->size == text.size && memcmp(token->text, text.data, text.size) == 0))
            return slot;
    }
}

int32_t vocab_find(const Vocab *vocab, Span text) { return *slot_for(vocab, text) - 1; }

// Byte-level files let printable Latin-1 stand for itself, and number the other bytes from U+0100.
static int byte_for(int32_t c) {
    if (c < 0x100) return (c > 32 && c < 127) || (c > 160 && c != 173) ? c : -1;
    return c <= 0x120 ? c - 0x100 : c <= 0x142 ? c - 0x121 + 127 : c == 0x143 ? 173 : -1;
}

// Writes at most spelling.size bytes. False if no text can ever be spelled this way.
static bool unspell(char *out, size_t *length, const Vocab *vocab, Span spelling) {
    bool is_reachable = true;
    *length = 0;
    for (size_t at = 0, size; at < spelling.size; at += size) {
        int32_t c = utf8_read(&size, spelling.data + at, spelling.size - at);
        int byte = vocab->byte_level ? byte_for(c) : vocab->marks_spaces && c == 0x2581 ? ' ' : -1;
        if (byte >= 0) {
            out[(*length)++] = (char)byte;
            continue;
        }
        if (vocab->byte_level || (vocab->marks_spaces && c == ' ')) is_reachable = false;
        for (size_t i = 0; i < size; i++) out[(*length)++] = spelling.data[at + i];
    }
    return is_reachable;
}

// The byte that "<0x41>" stands for, or -1.
static int named_byte(Span text) {
    if (text.size != 6 || !span_starts(text, "<0x") || text.data[5] != '>') return -1;
    char digits[] = {text.data[3], text.data[4], 0};
    return strspn(digits, "0123456789ABCDEF") == 2 ? (int)strtol(digits, NULL, 16) : -1;
}

bool vocab_set(Vocab *vocab, int32_t id, Span spelling, Kind kind, float score, ph_error *err) {
    if (spelling.size > PH_MAX_PIECE)
        return fail(err, PH_FORMAT, "token %d has %zu bytes; the limit is %d", id, spelling.size,
                    PH_MAX_PIECE);
    if (vocab->tokens[id].kind != MISSING) return fail(err, PH_FORMAT, "two tokens have the id %d", id);
    char *text = vocab->free_text;
    size_t size = spelling.size;
    bool is_literal = vocab->byte_level && kind != NORMAL, is_reachable = false;
    int byte = vocab->byte_fallback && (kind == NORMAL || kind == BYTE) ? named_byte(spelling) : -1;
    if (byte >= 0)
        kind = BYTE, *text = (char)byte, size = 1;
    else if (is_literal)
        memcpy(text, spelling.data, size);
    else
        is_reachable = unspell(text, &size, vocab, spelling);

    vocab->free_text += size;
    vocab->tokens[id] = (Token){text, (uint16_t)size, (uint8_t)kind, false, score};
    vocab->size = max_int(vocab->size, id + 1);
    if (is_reachable && size) *slot_for(vocab, (Span){text, size}) = id + 1;
    if (byte >= 0 || (vocab->byte_level && is_reachable && size == 1)) vocab->byte_ids[(uint8_t)*text] = id;
    if (kind == UNKNOWN && vocab->unknown < 0) vocab->unknown = id;
    return true;
}

bool vocab_add_merge(Vocab *vocab, Span left, Span right) {
    char text[PH_MAX_PIECE];
    size_t left_size, right_size;
    if (left.size + right.size > sizeof text) return false;
    if (!unspell(text, &left_size, vocab, left) || !unspell(text + left_size, &right_size, vocab, right))
        return true;
    Merge merge = {vocab_find(vocab, (Span){text, left_size}),
                   vocab_find(vocab, (Span){text + left_size, right_size}),
                   vocab_find(vocab, (Span){text, left_size + right_size}), ++vocab->n_merges};
    if (merge.left < 0 || merge.right < 0 || merge.id < 0) return false;
    *vocab_merge(vocab, merge.left, merge.right) = merge;
    return true;
}

bool vocab_add_pattern(Vocab *vocab, Added added, Kind kind, ph_error *err) {
    if (added.pattern.size > PH_MAX_PIECE)
        return fail(err, PH_FORMAT, "added token %d is longer than %d bytes", added.id, PH_MAX_PIECE);
    if (vocab->tokens[added.id].kind == MISSING && !vocab_set(vocab, added.id, added.pattern, kind, 0, err))
        return false;
    vocab->tokens[added.id].kind = (uint8_t)kind;
    char *copy = arena_alloc(&vocab->arena, added.pattern.size, 1, err);
    if (!copy) return false;
    added.pattern.data = memcpy(copy, added.pattern.data, added.pattern.size);
    return !added.pattern.size || buffer_add(&vocab->added, &added, sizeof added, err);
}

// ---- Files

// `spare` is the size of a tokenizer_config.json that may add tokens afterwards.
static bool read_any(Vocab *vocab, Span file, size_t spare, ph_error *err) {
    Span text = file;
    span_take(&text, BYTE_ORDER_MARK);
    if (is_gguf(file)) return read_tokenizer_gguf(vocab, file, err);
    if (file.size >= 4 && !file.data[2] && !file.data[3]) return read_tokenizer_bin(vocab, file, err);
    if (span_starts(trim_start(text), "{") || span_starts(file, "\xFF\xFE")) {
        Json *root = json_parse(file, err);
        bool ok = root && read_tokenizer_json(vocab, root, spare, err);
        free(root);
        return ok;
    }
    if (file.data[0] == '\n') return read_tokenizer_model(vocab, file, spare, err);
    return fail(err, PH_FORMAT, "is not a tokenizer.json, tokenizer.model, tokenizer.bin or GGUF file");
}

static bool read_path(Vocab *vocab, const char *path, size_t spare, ph_error *err) {
    Span file;
    bool ok = file_map(&file, path, err) && read_any(vocab, file, spare, err);
    file_unmap(&file);
    return ok || blame(err, path);
}

static bool read_template(Vocab *vocab, const char *path, ph_error *err) {
    Span file;
    if (!file_map(&file, path, err)) return blame(err, path);
    char *text = arena_alloc(&vocab->arena, file.size + 1, 1, err);
    size_t size = 0;
    for (size_t i = 0; text && i < file.size; i++)
        if (file.data[i] != '\r') text[size++] = file.data[i];
    vocab->chat_template = (Span){text, size};
    file_unmap(&file);
    return text;
}

static bool read_folder(Vocab *vocab, const char *folder, ph_error *err) {
    enum { JSON, MODEL, BIN, CONFIG, TEMPLATE, NAMES };
    const char *paths[NAMES] = {"tokenizer.json", "tokenizer.model", "tokenizer.bin", "tokenizer_config.json",
                                "chat_template.jinja"};
    for (int i = 0; i < NAMES; i++) {
        paths[i] = arena_printf(&vocab->arena, err, "%s%s%s", folder,
                                folder[strlen(folder) - 1] == '/' ? "" : "/", paths[i]);
        if (!paths[i]) return false;
    }
    int chosen = file_exists(paths[JSON]) ? JSON : file_exists(paths[MODEL]) ? MODEL : BIN;
    if (!file_exists(paths[chosen]))
        return fail(err, PH_IO, "%s is missing, and so is tokenizer.model; name a tokenizer with -z",
                    paths[JSON]);

    Span text = {0};
    Json *config = NULL;
    bool ok = chosen == BIN || !file_exists(paths[CONFIG]) ||
              (file_map(&text, paths[CONFIG], err) && (config = json_parse(text, err))) ||
              blame(err, paths[CONFIG]);
    ok = ok && read_path(vocab, paths[chosen], text.size, err);
    ok = ok && (read_tokenizer_config(vocab, config, chosen == JSON, err) || blame(err, paths[CONFIG]));
    free(config);
    file_unmap(&text);
    return ok && (!file_exists(paths[TEMPLATE]) || read_template(vocab, paths[TEMPLATE], err));
}

bool vocab_open(Vocab *vocab, const char *path, ph_error *err) {
    vocab->bos = vocab->eos = vocab->unknown = -1;
    memset(vocab->byte_ids, -1, sizeof vocab->byte_ids);
    return is_folder(path) ? read_folder(vocab, path, err) : read_path(vocab, path, 0, err);
}

void vocab_close(Vocab *vocab) {
    free(vocab->added.data);
    arena_free(&vocab->arena);
}
