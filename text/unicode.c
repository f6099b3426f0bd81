#include "text/unicode.h"

#include "text/unicode_tables.h"

#include <stdlib.h>

// The value of the last run that starts at or before c.
static int run_value(const uint32_t *runs, int count, int32_t c) {
    for (int half; (half = count / 2); count -= half)
        if ((int32_t)(runs[half] >> 8) <= c) runs += half;
    return (int)(*runs & 255);
}

CharClass unicode_class(int32_t c) { return (CharClass)run_value(CLASSES, c < 128 ? 16 : COUNT(CLASSES), c); }

Span trim_start(Span text) {
    size_t at = 0, size;
    while (at < text.size && class_at(&size, text, at) == SPACE) at += size;
    return (Span){text.data + at, text.size - at};
}

Span trim_end(Span text) {
    while (text.size) {
        size_t start = text.size - 1, size;
        while (start > 0 && text.size - start < 4 && (text.data[start] & 0xC0) == 0x80) start--;
        if (class_at(&size, text, start) != SPACE || start + size != text.size) break;
        text.size = start;
    }
    return text;
}

// ---- NFC: take characters apart, put their marks in order, and join what can be joined.

enum { POINT_BITS = 21, POINT_MASK = (1 << POINT_BITS) - 1, RAW_BYTE = 0x110000, FIRST_MARK = 0x300 };

// The entry whose bits above `shift` are `key`, or 0.
static uint64_t find_entry(const uint64_t *entries, int count, uint64_t key, int shift) {
    for (int half; (half = count / 2); count -= half)
        if (entries[half] >> shift <= key) entries += half;
    return *entries >> shift == key ? *entries : 0;
}

// Sorting these as numbers is a stable sort by combining class: class << 56 | order << 21 | code point.
typedef uint64_t Mark;

static int class_of(Mark mark) { return (int)(mark >> 56); }

static int by_value(const void *a, const void *b) {
    return (*(const Mark *)a > *(const Mark *)b) - (*(const Mark *)a < *(const Mark *)b);
}

// Appends at most 4.
static void decompose(Mark *marks, size_t *count, int32_t c) {
    uint64_t entry = c < 0xC0 ? 0 : find_entry(SPLITS, COUNT(SPLITS), (uint64_t)c, 2 * POINT_BITS);
    if (entry) {
        decompose(marks, count, (int32_t)(entry >> POINT_BITS & POINT_MASK));
        if (entry & POINT_MASK) decompose(marks, count, (int32_t)(entry & POINT_MASK));
        return;
    }
    Mark class = c < FIRST_MARK ? 0 : (Mark)run_value(COMBINING, COUNT(COMBINING), c);
    marks[*count] = class << 56 | (Mark)*count << POINT_BITS | (Mark)c;
    ++*count;
}

// The character that these two make, or 0. Hangul goes by arithmetic: lead, vowel, tail.
static int32_t compose(int32_t a, int32_t b) {
    if (b < FIRST_MARK) return 0;
    if (a >= 0x1100 && a < 0x1113 && b >= 0x1161 && b < 0x1176)
        return 0xAC00 + ((a - 0x1100) * 21 + b - 0x1161) * 28;
    if (a >= 0xAC00 && a < 0xD7A4 && (a - 0xAC00) % 28 == 0 && b > 0x11A7 && b < 0x11C3)
        return a + b - 0x11A7;
    return (int32_t)(find_entry(JOINS, COUNT(JOINS), (uint64_t)a << POINT_BITS | (uint64_t)b, POINT_BITS) &
                     POINT_MASK);
}

static size_t recompose(Mark *marks, size_t count) {
    for (size_t from = 0, to; from < count; from = to + 1) {
        for (to = from; to < count && class_of(marks[to]);) to++;
        if (to - from > 1) qsort(marks + from, to - from, sizeof *marks, by_value);
    }
    size_t kept = 0;
    Mark *starter = NULL;
    for (size_t i = 0; i < count; i++) {
        bool reaches =
            starter && (starter == &marks[kept - 1] || class_of(marks[kept - 1]) < class_of(marks[i]));
        int32_t whole =
            reaches ? compose((int32_t)(*starter & POINT_MASK), (int32_t)(marks[i] & POINT_MASK)) : 0;
        if (whole) {
            *starter = (Mark)whole;
            continue;
        }
        if (!class_of(marks[i])) starter = &marks[kept];
        marks[kept++] = marks[i];
    }
    return kept;
}

static bool append_composed(Buffer *out, Buffer *scratch, Span text, ph_error *err) {
    Mark *marks = buffer_reserve(scratch, 2 * text.size * sizeof *marks, err); // at most 2 for each byte
    if (!marks || !buffer_reserve(out, 3 * text.size, err)) return false;
    size_t count = 0;
    for (size_t at = 0, size; at < text.size; at += size) {
        int32_t c = utf8_read(&size, text.data + at, text.size - at);
        if (c < 0) c = RAW_BYTE + (uint8_t)text.data[at], size = 1;
        decompose(marks, &count, c);
    }
    count = recompose(marks, count);
    for (size_t i = 0; i < count; i++) {
        int32_t c = (int32_t)(marks[i] & POINT_MASK);
        char *end = (char *)out->data + out->size;
        out->size += c >= RAW_BYTE ? (*end = (char)c, 1) : utf8_write(end, c);
    }
    return true;
}

// ASCII never joins what is before it, so only the stretches between need any work.
bool append_nfc(Buffer *out, Span text, ph_error *err) {
    Buffer scratch = {0};
    bool ok = true;
    for (size_t at = 0, from, to; ok && at < text.size; at = to) {
        for (from = at; from < text.size && (uint8_t)text.data[from] < 0x80;) from++;
        for (to = from; to < text.size && (uint8_t)text.data[to] >= 0x80;) to++;
        if (from > at) from--; // a mark may join the last letter
        ok = buffer_add(out, text.data + at, from - at, err) &&
             append_composed(out, &scratch, (Span){text.data + from, to - from}, err);
    }
    free(scratch.data);
    return ok;
}
