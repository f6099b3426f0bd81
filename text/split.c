// The patterns below, written out as loops: no regular expression engine, and no recursion.
#include "text/split.h"

#include "text/unicode.h"

#define LLAMA3_PATTERN(digits)                                                                               \
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|" digits                                     \
    "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"

const char *split_pattern(Split split) {
    if (split == SPLIT_GPT2)
        return "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+";
    return split == SPLIT_LLAMA3 ? LLAMA3_PATTERN("\\p{N}{1,3}")
           : split == SPLIT_QWEN ? LLAMA3_PATTERN("\\p{N}")
                                 : NULL;
}

static bool is_newline(char c) { return c == '\r' || c == '\n'; }

static bool has_class(Span text, size_t at, CharClass class) {
    size_t size;
    return at < text.size && class_at(&size, text, at) == class;
}

// Where a run of at most `most` characters of one class ends.
static size_t run_end(Span text, size_t at, CharClass class, size_t most) {
    for (size_t size; most > 0 && at < text.size && class_at(&size, text, at) == class; most--) at += size;
    return at;
}

static size_t contraction(Span text, bool any_case) {
    if (text.size < 2 || text.data[0] != '\'') return 0;
    int fold = any_case ? 32 : 0, a = text.data[1] | fold, b = text.size > 2 ? text.data[2] | fold : 0;
    if (text.data[1] >= 'A' && (a == 's' || a == 't' || a == 'm' || a == 'd')) return 2;
    if (((a == 'r' || a == 'v') && b == 'e') || (a == 'l' && b == 'l')) return 3;
    return any_case && span_starts(text, "'\xC5\xBF") ? 3 : 0; // the long s folds to s
}

// \s+(?!\S)|\s+ on the spaces that end at `end`: the last one is left to lead the next word.
static size_t spaces(Span text, size_t end, bool is_last) {
    size_t last = end - 1;
    while ((text.data[last] & 0xC0) == 0x80) last--;
    return is_last || last == 0 ? end : last;
}

static size_t gpt2_word(Span text, bool lone_digits) {
    size_t size = contraction(text, false);
    if (size) return size;
    size_t start = text.data[0] == ' ' && text.size > 1;
    CharClass class = class_at(&size, text, start);
    if (lone_digits && class == NUMBER) return start ? 1 : size;
    if (class != SPACE) return run_end(text, start, class, SIZE_MAX);
    size_t end = run_end(text, 0, SPACE, SIZE_MAX);
    return spaces(text, end, end == text.size || (lone_digits && has_class(text, end, NUMBER)));
}

static size_t llama3_word(Span text, size_t digits) {
    size_t size = contraction(text, true), end;
    if (size) return size;
    CharClass class = class_at(&size, text, 0);
    if (class == NUMBER) return run_end(text, 0, NUMBER, digits);
    if (class == LETTER || (!is_newline(text.data[0]) && has_class(text, size, LETTER)))
        return run_end(text, size, LETTER, SIZE_MAX);
    if (class == OTHER || (text.data[0] == ' ' && has_class(text, 1, OTHER))) {
        for (end = run_end(text, size, OTHER, SIZE_MAX); end < text.size && is_newline(text.data[end]);)
            end++;
        return end;
    }
    end = run_end(text, 0, SPACE, SIZE_MAX);
    for (size_t line_end = end; line_end > 0; line_end--)
        if (is_newline(text.data[line_end - 1])) return line_end;
    return spaces(text, end, end == text.size);
}

size_t split_word(Split split, Span text) {
    if (split == SPLIT_GPT2 || split == SPLIT_SMOLLM) return gpt2_word(text, split == SPLIT_SMOLLM);
    if (split == SPLIT_LLAMA3 || split == SPLIT_QWEN) return llama3_word(text, split == SPLIT_QWEN ? 1 : 3);
    const char *space = split == SPLIT_SPACES ? memchr(text.data + 1, ' ', text.size - 1) : NULL;
    return space ? (size_t)(space - text.data) : text.size;
}
