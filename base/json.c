#include "base/json.h"

#include <math.h>
#include <stdlib.h>

// ---- Parsing

typedef struct {
    const char *start, *at, *end;
    Buffer values;
    ph_error *err;
} Parser;

static const char ESCAPES[] = "\"\\/bfnrt", ESCAPED[] = "\"\\/\b\f\n\r\t";

static bool expected(const Parser *p, const char *what) {
    size_t line = 1, column = 1;
    for (const char *c = p->start; c < p->at; c++) line += *c == '\n', column = *c == '\n' ? 1 : column + 1;
    const char *found = p->at == p->end ? ", where it ends" : "";
    if (line == 1)
        return fail(p->err, PH_FORMAT, "bad JSON: expected %s at column %zu%s", what, column, found);
    return fail(p->err, PH_FORMAT, "bad JSON: expected %s at line %zu, column %zu%s", what, line, column,
                found);
}

static bool take(Parser *p, char c) { return p->at < p->end && *p->at == c && ++p->at; }

static bool take_word(Parser *p, const char *word) {
    return span_starts((Span){p->at, (size_t)(p->end - p->at)}, word) && (p->at += strlen(word));
}

static void skip_space(Parser *p) {
    while (take(p, ' ') || take(p, '\n') || take(p, '\r') || take(p, '\t')) {
    }
}

static bool take_digits(Parser *p) {
    const char *first = p->at;
    while (p->at < p->end && *p->at >= '0' && *p->at <= '9') p->at++;
    return p->at > first;
}

static bool take_number(Parser *p) {
    take(p, '-');
    if (take_word(p, "Infinity") || take_word(p, "NaN")) return true; // Python writes these
    if (!take(p, '0') && !take_digits(p)) return false;
    if (take(p, '.') && !take_digits(p)) return false;
    if (!take(p, 'e') && !take(p, 'E')) return true;
    if (!take(p, '+')) take(p, '-');
    return take_digits(p);
}

// The value of four hex digits, or -1.
static int32_t hex4(const char *text) {
    int32_t value = 0;
    for (int i = 0; i < 4; i++) {
        int c = (uint8_t)text[i], letter = (c | 32) - 'a';
        if (!(c >= '0' && c <= '9') && !(letter >= 0 && letter < 6)) return -1;
        value = value * 16 + (c <= '9' ? c - '0' : letter + 10);
    }
    return value;
}

static bool parse_string(Parser *p) {
    while (p->at < p->end && (uint8_t)*p->at >= ' ') {
        char c = *p->at++;
        if (c == '"') return true;
        if (c != '\\') continue;
        bool simple = p->at < p->end && *p->at && strchr(ESCAPES, *p->at);
        if (!simple && !(p->end - p->at >= 5 && *p->at == 'u' && hex4(p->at + 1) >= 0))
            return expected(p, "an escape such as \\n or \\\\");
        p->at++;
    }
    return expected(p, "a closing quote");
}

static bool parse_value(Parser *p, int depth);

static bool parse_contents(Parser *p, char closing, int depth) {
    if (depth == JSON_MAX_DEPTH) return expected(p, "at most 64 levels of nesting");
    skip_space(p);
    if (take(p, closing)) return true;
    do {
        if (closing == '}') {
            skip_space(p);
            if (p->at == p->end || *p->at != '"') return expected(p, "a key in double quotes");
            if (!parse_value(p, depth + 1)) return false;
            if (!take(p, ':')) return expected(p, "':'");
        }
        if (!parse_value(p, depth + 1)) return false;
    } while (take(p, ','));
    return take(p, closing) || expected(p, closing == '}' ? "',' or '}'" : "',' or ']'");
}

static bool parse_value(Parser *p, int depth) {
    skip_space(p);
    size_t index = p->values.size / sizeof(Json);
    if (!buffer_reserve(&p->values, sizeof(Json), p->err)) return false;
    p->values.size += sizeof(Json);

    const char *text = p->at;
    bool ok = take(p, '"')   ? parse_string(p)
              : take(p, '[') ? parse_contents(p, ']', depth)
              : take(p, '{') ? parse_contents(p, '}', depth)
                             : take_word(p, "true") || take_word(p, "false") || take_word(p, "null") ||
                                   take_number(p) || expected(p, "a value");
    size_t extent = p->values.size / sizeof(Json) - index;
    ((Json *)p->values.data)[index] = (Json){text, (uint32_t)(p->at - text), (uint32_t)extent};
    skip_space(p);
    return ok;
}

Json *json_parse(Span text, ph_error *err) {
    if (text.size > JSON_MAX_BYTES) return fail(err, PH_FORMAT, "JSON is limited to 256 MiB");
    if (span_starts(text, "\xFF\xFE") || span_starts(text, "\xFE\xFF"))
        return fail(err, PH_FORMAT, "is UTF-16; save it as UTF-8");
    span_take(&text, BYTE_ORDER_MARK);
    Parser p = {.start = text.data, .at = text.data, .end = text.data + text.size, .err = err};
    if (parse_value(&p, 0) && (p.at == p.end || expected(&p, "the end"))) return p.values.data;
    free(p.values.data);
    return NULL;
}

// ---- Reading

JsonType json_type(const Json *value) {
    switch (value ? value->text[0] : 'n') {
    case 'n': return JSON_NULL;
    case 't':
    case 'f': return JSON_BOOL;
    case '"': return JSON_STRING;
    case '[': return JSON_ARRAY;
    case '{': return JSON_OBJECT;
    default: return JSON_NUMBER;
    }
}

const Json *json_next(const Json *parent, const Json *child) {
    if (!parent) return NULL;
    if (child && parent->text[0] == '{') child++;
    const Json *next = child ? child + child->extent : parent + 1;
    return next < parent + parent->extent ? next : NULL;
}

size_t json_count(const Json *parent) {
    size_t count = 0;
    JSON_EACH (child, parent) count++;
    return count;
}

const Json *json_find(const Json *object, const char *key) {
    const Json *found = NULL;
    if (json_type(object) != JSON_OBJECT) return NULL;
    JSON_EACH (name, object)
        if (json_is(name, key)) found = name + 1;
    return found;
}

const Json *json_get(const Json *object, const char *key) {
    const Json *value = json_find(object, key);
    return json_type(value) == JSON_NULL ? NULL : value;
}

// Writes the 1 to 4 bytes of the string's next character, and moves `*at` past it.
static inline size_t unescape_next(char *out, const char **at) {
    const char *text = *at;
    if (text[0] != '\\') return *out = *(*at)++, 1;
    if (text[1] != 'u') return *out = ESCAPED[strchr(ESCAPES, text[1]) - ESCAPES], *at += 2, 1;
    int32_t c = hex4(text + 2), low = text[6] == '\\' && text[7] == 'u' ? hex4(text + 8) : 0;
    *at += 6;
    if (c >> 10 == 0xD800 >> 10 && low >> 10 == 0xDC00 >> 10) {
        c = 0x10000 + ((c & 0x3FF) << 10 | (low & 0x3FF));
        *at += 6;
    }
    return utf8_write(out, c >= 0xD800 && c < 0xE000 ? 0xFFFD : c);
}

size_t json_unescape(char *out, const Json *value) {
    size_t size = 0;
    if (json_type(value) != JSON_STRING) return 0;
    for (const char *at = value->text + 1; *at != '"';) size += unescape_next(out + size, &at);
    return size;
}

Span json_string(Arena *arena, const Json *value, ph_error *err) {
    char *text = arena_alloc(arena, json_source(value).size, 1, err);
    return (Span){text, text ? json_unescape(text, value) : 0};
}

bool json_is(const Json *value, const char *string) {
    if (json_type(value) != JSON_STRING) return false;
    for (const char *at = value->text + 1; *at != '"';) {
        char bytes[4];
        size_t size = unescape_next(bytes, &at);
        for (size_t i = 0; i < size; i++)
            if (!*string || *string++ != bytes[i]) return false;
    }
    return !*string;
}

bool json_true(const Json *value) { return value && value->text[0] == 't'; }

// strtod follows the host program's locale, so it is given no decimal point: 1.25e3 becomes 125e1.
double json_number(const Json *value) {
    char digits[128];
    if (json_type(value) != JSON_NUMBER || value->size > 100) return NAN;
    memcpy(digits, value->text, value->size);
    digits[value->size] = 0;
    char *point = strchr(digits, '.');
    if (point) {
        size_t decimals = strspn(point + 1, "0123456789");
        const char *e = point + 1 + decimals;
        double exponent = *e ? fmax(fmin(strtod(e + 1, NULL), 9999), -9999) : 0;
        memmove(point, point + 1, decimals);
        snprintf(point + decimals, 16, "e%d", (int)exponent - (int)decimals);
    }
    return strtod(digits, NULL);
}

bool json_integer(int64_t *out, const Json *value, int64_t low, int64_t high) {
    double number = json_number(value);
    if (!(fabs(number) <= 0x1p53) || number != floor(number)) return false;
    if ((int64_t)number < low || (int64_t)number > high) return false;
    *out = (int64_t)number;
    return true;
}

// ---- Writing

void json_write_string(FILE *out, Span text) {
    fputc('"', out);
    for (size_t at = 0, size; at < text.size; at += size) {
        int32_t c = utf8_read(&size, text.data + at, text.size - at);
        const char *escaped = c > 0 && c < 0x80 && c != '/' ? strchr(ESCAPED, c) : NULL;
        if (c < 0)
            fputs(REPLACEMENT_CHARACTER, out);
        else if (escaped)
            fprintf(out, "\\%c", ESCAPES[escaped - ESCAPED]);
        else if (is_control(c) || c == '<' || c == 0x2028 || c == 0x2029)
            fprintf(out, "\\u%04x", (unsigned)c);
        else
            fwrite(text.data + at, 1, size, out);
    }
    fputc('"', out);
}

void json_write_number(FILE *out, double number) {
    if (isfinite(number))
        fprintf(out, "%.15g", number);
    else
        fputs("null", out);
}
