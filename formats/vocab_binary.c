// The vocabularies that come in binary files: GGUF, SentencePiece's tokenizer.model, and llama2.c's
// tokenizer.bin.
#include "formats/gguf.h"
#include "formats/vocab.h"

// Sets a token, and makes it a pattern too if it is of a kind that is found whole.
static bool set_token(Vocab *vocab, Added token, double kind, double score, ph_error *err) {
    if (!(kind >= NORMAL && kind <= BYTE)) kind = UNUSED;
    if (!vocab_set(vocab, token.id, token.pattern, (Kind)kind, (float)score, err)) return false;
    return kind < UNKNOWN || kind > ADDED || vocab_add_pattern(vocab, token, (Kind)kind, err);
}

static int32_t id_or_none(const Vocab *vocab, double id) {
    return id >= 0 && id < vocab->size ? (int32_t)id : -1;
}

// ---- GGUF

static const GgufValue *setting(const Gguf *gguf, const char *name) {
    char key[64];
    snprintf(key, sizeof key, "tokenizer.ggml.%s", name);
    return gguf_find(gguf, key);
}

static bool flag(const Gguf *gguf, const char *name, bool fallback) {
    return setting(gguf, name) ? gguf_number(setting(gguf, name), 0) != 0 : fallback;
}

static bool read_pipeline(Vocab *vocab, const Gguf *gguf, ph_error *err) {
    static const struct {
        const char *name;
        Split split;
    } PRE[] = {{"gpt-2", SPLIT_GPT2},           {"smollm", SPLIT_SMOLLM},    {"llama-bpe", SPLIT_LLAMA3},
               {"llama3", SPLIT_LLAMA3},        {"smaug-bpe", SPLIT_LLAMA3}, {"qwen2", SPLIT_QWEN},
               {"deepseek-r1-qwen", SPLIT_QWEN}};
    Span model = gguf_string(setting(gguf, "model")), pre = gguf_string(setting(gguf, "pre"));
    vocab->byte_level = span_is(model, "gpt2");
    vocab->marks_spaces = vocab->byte_fallback = vocab->fuse_unknown = span_is(model, "llama");
    if (!vocab->byte_level && !vocab->marks_spaces)
        return fail(err, PH_UNSUPPORTED, "the tokenizer model \"%.*s\" is not supported; llama and gpt2 are",
                    SHOW(model));
    for (int i = 0; vocab->byte_level && i < COUNT(PRE); i++)
        if (span_is(pre, PRE[i].name)) vocab->split = PRE[i].split;
    if (vocab->byte_level && !vocab->split)
        return fail(err, PH_UNSUPPORTED, "the pre-tokenizer \"%.*s\" is not supported", SHOW(pre));
    if (flag(gguf, "remove_extra_whitespaces", false) || flag(gguf, "add_eos_token", false))
        return fail(err, PH_UNSUPPORTED, "remove_extra_whitespaces and add_eos_token are not supported");

    vocab->nfc = flag(gguf, "normalizer.nfc", false); // export.py writes this
    vocab->ignore_merges = vocab->split == SPLIT_LLAMA3;
    vocab->adds_bos =
        flag(gguf, "add_bos_token",
             vocab->marks_spaces || (vocab->split == SPLIT_LLAMA3 && !span_is(pre, "smaug-bpe")));
    if (vocab->marks_spaces && flag(gguf, "add_space_prefix", true)) vocab->prefix = PREFIX_EACH;
    return true;
}

static bool read_merges(Vocab *vocab, const GgufValue *merges, ph_error *err) {
    if (!merges || merges->type != GGUF_STRING)
        return fail(err, PH_FORMAT, "tokenizer.ggml.merges is missing");
    if (!vocab_reserve_merges(vocab, merges->count, err)) return false;
    Reader reader = merges->items;
    for (uint64_t i = 0; i < merges->count; i++) {
        Span both = gguf_read_string(&reader);
        const char *space = memchr(both.data, ' ', both.size);
        if (!space) return fail(err, PH_FORMAT, "merge %llu is not two tokens", (unsigned long long)i);
        size_t left = (size_t)(space - both.data);
        vocab_add_merge(vocab, (Span){both.data, left}, (Span){space + 1, both.size - left - 1});
    }
    return true;
}

bool read_tokenizer_gguf(Vocab *vocab, Span file, ph_error *err) {
    Gguf gguf;
    if (!gguf_open(&gguf, file, &vocab->arena, err)) return false;
    const GgufValue *tokens = setting(&gguf, "tokens"), *kinds = setting(&gguf, "token_type"),
                    *scores = setting(&gguf, "scores");
    if (!tokens || tokens->type != GGUF_STRING)
        return fail(err, PH_IO, "holds no tokenizer; name one with -z");
    if (!read_pipeline(vocab, &gguf, err) ||
        !vocab_reserve(vocab, tokens->count, gguf.tensors.at - tokens->items.at, err))
        return false;

    // GGUF has no place for it, but Phi-3's role markers swallow the newline after them.
    bool is_phi3 =
        vocab->marks_spaces && span_is(gguf_string(gguf_find(&gguf, "general.architecture")), "phi3");
    Reader reader = tokens->items;
    for (int32_t id = 0; id < vocab->capacity; id++) {
        Added token = {.pattern = gguf_read_string(&reader), .id = id};
        token.rstrip = is_phi3 && id > 1 && !span_is(token.pattern, "<|endoftext|>");
        if (!set_token(vocab, token, kinds ? gguf_number(kinds, (uint64_t)id) : NORMAL,
                       scores ? gguf_number(scores, (uint64_t)id) : 0, err))
            return false;
    }
    const GgufValue *bos = setting(&gguf, "bos_token_id"), *eos = setting(&gguf, "eos_token_id");
    vocab->bos = id_or_none(vocab, bos || vocab->byte_level ? gguf_number(bos, 0) : 1);
    vocab->eos = id_or_none(vocab, eos || vocab->byte_level ? gguf_number(eos, 0) : 2);
    const GgufValue *ends[] = {setting(&gguf, "eot_token_id"), setting(&gguf, "eom_token_id"),
                               setting(&gguf, "eos_token_ids")};
    for (int i = 0; i < COUNT(ends); i++)
        for (uint64_t j = 0; id_or_none(vocab, gguf_number(ends[i], j)) >= 0; j++)
            vocab->tokens[(int32_t)gguf_number(ends[i], j)].is_end = true;

    Span template = gguf_string(gguf_find(&gguf, "tokenizer.chat_template"));
    char *copy = arena_alloc(&vocab->arena, template.size + 1, 1, err);
    if (copy && template.size)
        vocab->chat_template = (Span){memcpy(copy, template.data, template.size), template.size};
    return copy && (!vocab->byte_level || read_merges(vocab, setting(&gguf, "merges"), err));
}

// ---- tokenizer.model: a protocol buffer, which is a run of numbered fields

typedef struct {
    uint64_t number, value;
    Span bytes;
} Field;

static uint64_t read_varint(Reader *reader) {
    uint64_t value = 0, byte = 128;
    for (int shift = 0; shift < 64 && byte >= 128; shift += 7)
        byte = read_uint(reader, 1), value |= (byte & 127) << shift;
    return value;
}

static bool next_field(Field *field, Reader *reader) {
    if (reader->at >= reader->file.size) return false;
    uint64_t tag = read_varint(reader), wire = tag & 7;
    *field = (Field){tag >> 3, wire == 0 || wire == 2 ? read_varint(reader) : 0, {0}};
    field->bytes = read_bytes(reader, wire == 2 ? field->value : wire == 5 ? 4 : wire == 1 ? 8 : 0, 1);
    return field->bytes.data;
}

static Field find_field(Span message, uint64_t number, uint64_t fallback) {
    Field found = {number, fallback, span_of("")}, field;
    for (Reader reader = {message, 0}; next_field(&field, &reader);)
        if (field.number == number) found = field;
    return found;
}

bool read_tokenizer_model(Vocab *vocab, Span file, size_t spare, ph_error *err) {
    enum { PIECE = 1, TRAINER, NORMALIZER };                                     // in the file
    enum { TEXT = 1, SCORE, KIND };                                              // in a piece
    enum { MODEL_TYPE = 3, SPACE_LAST = 24, BOS_ID = 41, EOS_ID = 42, BPE = 2 }; // in the trainer
    enum { CHARACTER_MAP = 2, DUMMY_PREFIX, SQUEEZE_SPACES, ESCAPE_SPACES };     // in the normalizer
    Reader reader = {file, 0};
    Field field;
    size_t count = 0;
    while (next_field(&field, &reader)) count += field.number == PIECE;
    if (!reader_ok(&reader, err)) return false;

    Span trainer = find_field(file, TRAINER, 0).bytes, normalizer = find_field(file, NORMALIZER, 0).bytes;
    if (!trainer.size) return fail(err, PH_FORMAT, "is not a whole SentencePiece model");
    const char *problem = find_field(trainer, MODEL_TYPE, 1).value != BPE ? "a model_type other than BPE"
                          : find_field(trainer, SPACE_LAST, 0).value      ? "treat_whitespace_as_suffix"
                          : find_field(normalizer, CHARACTER_MAP, 0).bytes.size
                              ? "a normalization rule other than identity"
                          : find_field(normalizer, SQUEEZE_SPACES, 1).value ? "remove_extra_whitespaces"
                          : !find_field(normalizer, ESCAPE_SPACES, 1).value ? "escape_whitespaces=false"
                                                                            : NULL;
    if (problem) return fail(err, PH_UNSUPPORTED, "%s is not supported", problem);
    vocab->marks_spaces = vocab->byte_fallback = vocab->fuse_unknown = vocab->adds_bos = true;
    vocab->prefix = find_field(normalizer, DUMMY_PREFIX, 1).value ? PREFIX_EACH : PREFIX_NEVER;
    if (!vocab_reserve(vocab, count + SPARE_IDS, file.size + spare, err)) return false;

    for (reader.at = 0; next_field(&field, &reader);) {
        if (field.number != PIECE) continue;
        uint64_t kind = find_field(field.bytes, KIND, NORMAL).value;
        Added token = {.pattern = find_field(field.bytes, TEXT, 0).bytes,
                       .id = vocab->size,
                       .normalized = kind == ADDED};
        if (!set_token(vocab, token, (double)kind,
                       read_float(&(Reader){find_field(field.bytes, SCORE, 0).bytes, 0}), err))
            return false;
    }
    vocab->bos = id_or_none(vocab, (double)find_field(trainer, BOS_ID, 1).value);
    vocab->eos = id_or_none(vocab, (double)find_field(trainer, EOS_ID, 2).value);
    return true;
}

// ---- tokenizer.bin: | longest token [4] |, then for each token | score [4] | length [4] | bytes |

bool read_tokenizer_bin(Vocab *vocab, Span file, ph_error *err) {
    Reader reader = {file, 4};
    size_t count = 0;
    for (; reader.at < file.size; count++) {
        read_float(&reader);
        uint64_t size = read_uint(&reader, 4);
        if (reader.at <= file.size && (size < 1 || size > PH_MAX_PIECE))
            return fail(err, PH_FORMAT,
                        "is not a tokenizer; for a llama2.c checkpoint, name its tokenizer.bin");
        read_bytes(&reader, size, 1);
    }
    if (!reader_ok(&reader, err) || !vocab_reserve(vocab, count, file.size, err)) return false;
    if (count < 3) return fail(err, PH_FORMAT, "has only %zu tokens", count);
    vocab->byte_fallback = vocab->adds_bos = true;
    vocab->prefix = PREFIX_EACH, vocab->bos = 1, vocab->eos = 2, vocab->chat_format = "llama2";

    for (reader.at = 4; reader.at < file.size;) {
        float score = read_float(&reader);
        Added token = {.pattern = read_bytes(&reader, read_uint(&reader, 4), 1), .id = vocab->size};
        Kind kind = token.id == 0 ? UNKNOWN : token.id < 3 ? CONTROL : NORMAL;
        if (kind == CONTROL && token.pattern.size > 2 && span_take(&token.pattern, "\n"))
            token.pattern.size--; // "\n<s>\n"
        if (!set_token(vocab, token, kind, score, err)) return false;
    }
    return true;
}
