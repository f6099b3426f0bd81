// tokenizer.json and tokenizer_config.json. The file declares a pipeline; each stage is recognised
// exactly or refused.
#include "formats/vocab.h"

static bool refuse(const char *stage, const Json *value, ph_error *err) {
    char text[200];
    size_t size = 0;
    Span source = json_source(value);
    for (size_t i = 0; i < source.size && size < sizeof text; i++) // on one line
        if ((uint8_t)source.data[i] > ' ' || (source.data[i] == ' ' && size && text[size - 1] != ' '))
            text[size++] = source.data[i];
    return fail(err, PH_UNSUPPORTED, "the %s %.*s is not supported", stage, (int)size, text);
}

static bool has_type(const Json *stage, const char *type) { return json_is(json_get(stage, "type"), type); }
static bool is_off(const Json *stage, const char *key) {
    return json_get(stage, key) && !json_true(json_get(stage, key));
}

static bool replaces(const Json *stage, const char *pattern, const char *content) {
    return has_type(stage, "Replace") && json_is(json_get(json_get(stage, "pattern"), "String"), pattern) &&
           json_is(json_get(stage, "content"), content);
}

typedef bool StageReader(Vocab *vocab, const Json *stage, ph_error *err);

static bool read_stages(Vocab *vocab, const Json *stage, const char *list, StageReader *read, ph_error *err) {
    if (!has_type(stage, "Sequence")) return !stage || read(vocab, stage, err);
    JSON_EACH (inner, json_get(stage, list))
        if (!read_stages(vocab, inner, list, read, err)) return false;
    return true;
}

static bool read_normalizer(Vocab *vocab, const Json *stage, ph_error *err) {
    if (has_type(stage, "NFC"))
        vocab->nfc = true;
    else if (has_type(stage, "Prepend") && json_is(json_get(stage, "prepend"), SPACE_MARK) && !vocab->prefix)
        vocab->prefix = PREFIX_EACH;
    else if (replaces(stage, " ", SPACE_MARK))
        vocab->marks_spaces = true;
    else
        return refuse("normalizer", stage, err);
    return true;
}

static bool take_metaspace(Vocab *vocab, const Json *stage) {
    const Json *scheme = json_get(stage, "prepend_scheme");
    if (!json_is(json_get(stage, "replacement"), SPACE_MARK) || vocab->split) return false;
    if (!vocab->prefix && !json_is(scheme, "never") && !is_off(stage, "add_prefix_space"))
        vocab->prefix = json_is(scheme, "first") ? PREFIX_FIRST : PREFIX_MISSING;
    vocab->split = is_off(stage, "split") ? SPLIT_NONE : SPLIT_SPACES;
    return vocab->marks_spaces = true;
}

static bool take_split(Vocab *vocab, const Json *stage) {
    const Json *pattern = json_get(stage, "pattern");
    if (vocab->marks_spaces && json_is(json_get(pattern, "String"), " "))
        return true; // no space is left to split at
    if (vocab->split || vocab->marks_spaces || !json_is(json_get(stage, "behavior"), "Isolated") ||
        json_true(json_get(stage, "invert")))
        return false;
    for (Split split = 0; split < SPLITS_KNOWN; split++)
        if (split_pattern(split) && json_is(json_get(pattern, "Regex"), split_pattern(split)))
            vocab->split = split;
    return vocab->split;
}

static bool take_byte_level(Vocab *vocab, const Json *stage) {
    bool uses_regex = !is_off(stage, "use_regex"), adds_space = !is_off(stage, "add_prefix_space");
    if (vocab->marks_spaces || vocab->prefix || (adds_space && vocab->split)) return false;
    if (vocab->split && uses_regex != (vocab->split == SPLIT_SMOLLM)) return false;
    if (uses_regex && !vocab->split) vocab->split = SPLIT_GPT2;
    if (adds_space) vocab->prefix = PREFIX_MISSING;
    return vocab->byte_level = true;
}

static bool read_pre_tokenizer(Vocab *vocab, const Json *stage, ph_error *err) {
    if (has_type(stage, "Digits") && json_true(json_get(stage, "individual_digits")) && !vocab->split &&
        !vocab->byte_level) {
        vocab->split = SPLIT_SMOLLM;
        return true;
    }
    bool ok = !vocab->byte_level && ((has_type(stage, "Metaspace") && take_metaspace(vocab, stage)) ||
                                     (has_type(stage, "Split") && take_split(vocab, stage)) ||
                                     (has_type(stage, "ByteLevel") && take_byte_level(vocab, stage)));
    return ok || refuse("pre_tokenizer", stage, err);
}

static bool read_decoder(Vocab *vocab, const Json *stage, ph_error *err) {
    bool ok = vocab->byte_level ? has_type(stage, "ByteLevel")
                                : replaces(stage, SPACE_MARK, " ") || has_type(stage, "Metaspace") ||
                                      has_type(stage, "ByteFallback") || has_type(stage, "Fuse") ||
                                      has_type(stage, "Strip");
    return ok || refuse("decoder", stage, err);
}

// A template may put one token before the text, and that is the BOS.
static bool read_post_processor(Vocab *vocab, const Json *stage, ph_error *err) {
    if (has_type(stage, "ByteLevel")) return true; // it moves offsets only
    const Json *single = json_get(stage, "single"), *first = json_next(single, NULL);
    if (!has_type(stage, "TemplateProcessing")) return refuse("post_processor", stage, err);
    if (json_count(single) == 1 && json_get(first, "Sequence")) return true;

    Span name = json_string(&vocab->arena, json_get(json_get(first, "SpecialToken"), "id"), err);
    if (!name.data) return false;
    const Json *ids = json_get(json_get(json_get(stage, "special_tokens"), name.data), "ids");
    int64_t id;
    if (json_count(single) != 2 || !json_get(json_next(single, first), "Sequence") || json_count(ids) != 1 ||
        !json_integer(&id, ids + 1, 0, vocab->size - 1))
        return refuse("post_processor template", single, err);
    vocab->bos = (int32_t)id;
    return vocab->adds_bos = true;
}

// ---- Tokens

// Escapes take at most 6 bytes for 1, so a string that does not fit is too long for a token anyway.
typedef char Spelling[12 * PH_MAX_PIECE];

static Span spelling_of(Spelling out, const Json *string) {
    return (Span){out, json_source(string).size <= sizeof(Spelling) ? json_unescape(out, string)
                                                                    : sizeof(Spelling)};
}

static bool read_added(Vocab *vocab, const Json *entry, int64_t id, ph_error *err) {
    Spelling text;
    bool is_special = json_true(json_get(entry, "special"));
    if (json_true(json_get(entry, "single_word")))
        return refuse("single_word added token", json_get(entry, "content"), err);
    Added added = {spelling_of(text, json_get(entry, "content")), (int32_t)id,
                   json_true(json_get(entry, "lstrip")), json_true(json_get(entry, "rstrip")),
                   json_get(entry, "normalized") ? !is_off(entry, "normalized") : !is_special};
    return vocab_add_pattern(vocab, added, is_special ? CONTROL : ADDED, err);
}

static bool read_merges(Vocab *vocab, const Json *merges, ph_error *err) {
    if (!vocab_reserve_merges(vocab, json_count(merges), err)) return false;
    JSON_EACH (merge, merges) {
        Spelling first, second;
        bool is_pair = json_type(merge) == JSON_ARRAY && merge->extent == 3;
        Span left = spelling_of(first, is_pair ? merge + 1 : merge),
             right = spelling_of(second, is_pair ? merge + 2 : NULL);
        const char *space =
            is_pair || left.size > PH_MAX_PIECE + 1 ? NULL : memchr(left.data, ' ', left.size);
        if (space)
            right = (Span){space + 1, left.size - (size_t)(space + 1 - left.data)},
            left.size = (size_t)(space - left.data);
        if (!vocab_add_merge(vocab, left, right))
            return fail(err, PH_FORMAT, "merge %u does not join two tokens into a third",
                        vocab->n_merges - 1);
    }
    return true;
}

static bool read_model(Vocab *vocab, const Json *model, ph_error *err) {
    if (json_get(model, "type") ? !has_type(model, "BPE") : !json_get(model, "merges"))
        return refuse("tokenizer model", json_get(model, "type"), err);
    static const char *const EMPTY_ONLY[] = {"dropout", "continuing_subword_prefix", "end_of_word_suffix"};
    for (int i = 0; i < COUNT(EMPTY_ONLY); i++) {
        const Json *value = json_get(model, EMPTY_ONLY[i]);
        if (value && !json_is(value, "") && json_number(value) != 0) return refuse(EMPTY_ONLY[i], value, err);
    }
    if (!vocab->byte_level && (vocab->split > SPLIT_SPACES || (vocab->prefix && !vocab->marks_spaces)))
        return fail(
            err, PH_UNSUPPORTED,
            "this normalizer and pre_tokenizer are supported only together with ByteLevel or Metaspace");
    vocab->byte_fallback = !vocab->byte_level && json_true(json_get(model, "byte_fallback"));
    vocab->fuse_unknown = json_true(json_get(model, "fuse_unk"));
    vocab->ignore_merges = json_true(json_get(model, "ignore_merges"));
    return json_type(json_get(model, "vocab")) == JSON_OBJECT ||
           fail(err, PH_FORMAT, "the model has no vocab");
}

bool read_tokenizer_json(Vocab *vocab, const Json *root, size_t spare, ph_error *err) {
    const Json *model = json_get(root, "model"), *words = json_get(model, "vocab"),
               *added = json_get(root, "added_tokens");
    if (!model) return fail(err, PH_FORMAT, "is JSON, but no tokenizer: it has no \"model\"");
    if (!read_stages(vocab, json_get(root, "normalizer"), "normalizers", read_normalizer, err) ||
        !read_stages(vocab, json_get(root, "pre_tokenizer"), "pretokenizers", read_pre_tokenizer, err) ||
        !read_stages(vocab, json_get(root, "decoder"), "decoders", read_decoder, err) ||
        !read_model(vocab, model, err))
        return false;

    size_t count = json_count(words) + json_count(added) + SPARE_IDS;
    if (!vocab_reserve(vocab, count, json_source(words).size + json_source(added).size + spare, err))
        return false;
    Spelling text;
    int64_t id;
    JSON_EACH (word, words) {
        if (!json_integer(&id, word + 1, 0, vocab->capacity - 1)) return refuse("token id", word + 1, err);
        if (!vocab_set(vocab, (int32_t)id, spelling_of(text, word), NORMAL, 0, err)) return false;
    }
    if (!read_merges(vocab, json_get(model, "merges"), err)) return false;
    Span unknown = spelling_of(text, json_get(model, "unk_token"));
    if (unknown.size <= PH_MAX_PIECE) vocab->unknown = vocab_find(vocab, unknown);
    JSON_EACH (entry, added) {
        if (!json_integer(&id, json_get(entry, "id"), 0, vocab->capacity - 1))
            return refuse("token id", json_get(entry, "id"), err);
        if (!read_added(vocab, entry, id, err)) return false;
    }
    return read_stages(vocab, json_get(root, "post_processor"), "processors", read_post_processor, err);
}

// ---- tokenizer_config.json

// The id of the added token that `name` (a string, or an object with "content") stands for.
static int32_t named_token(const Vocab *vocab, const Json *name, int32_t fallback) {
    Spelling text;
    Span wanted = spelling_of(text, json_type(name) == JSON_OBJECT ? json_get(name, "content") : name);
    const Added *added = vocab->added.data;
    for (size_t i = 0; i < vocab->added.size / sizeof *added; i++)
        if (added[i].pattern.size == wanted.size &&
            memcmp(added[i].pattern.data, wanted.data, wanted.size) == 0)
            return added[i].id;
    return fallback;
}

bool read_tokenizer_config(Vocab *vocab, const Json *root, bool is_json, ph_error *err) {
    const Json *added = json_get(root, "added_tokens_decoder"), *template = json_get(root, "chat_template");
    JSON_EACH (key, json_type(added) == JSON_OBJECT ? added : NULL) {
        int64_t id;
        Json number = {key->text + 1, key->size - 2, 1};
        if (strspn(number.text, "0123456789") != number.size ||
            !json_integer(&id, &number, 0, vocab->capacity - 1))
            return refuse("token id", key, err);
        bool is_listed = vocab->tokens[id].kind == CONTROL || vocab->tokens[id].kind == ADDED;
        if (!is_listed && !read_added(vocab, key + 1, id, err)) return false;
    }
    if (!vocab->adds_bos) vocab->bos = named_token(vocab, json_get(root, "bos_token"), vocab->bos);
    vocab->eos = named_token(vocab, json_get(root, "eos_token"), vocab->eos);
    if (!is_json && is_off(root, "add_bos_token")) vocab->adds_bos = false; // tokenizer.json has its own say

    JSON_EACH (entry, json_get(root, "chat_template"))
        if (json_is(json_get(entry, "name"), "default")) template = json_get(entry, "template");
    if (template) vocab->chat_template = json_string(&vocab->arena, template, err);
    return !template || vocab->chat_template.data;
}
