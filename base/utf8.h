// Spans of text, and UTF-8.
#ifndef PHASOR_UTF8_H
#define PHASOR_UTF8_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

// Bytes that someone else owns; not terminated.
typedef struct {
    const char *data;
    size_t size;
} Span;

// The two arguments of "%.*s", cut to fit a message.
#define SHOW(span) (int)((span).size < 80 ? (span).size : 80), (span).data ? (span).data : ""

static inline Span span_of(const char *text) { return (Span){text, strlen(text)}; }

static inline bool span_starts(Span span, const char *prefix) {
    size_t size = strlen(prefix);
    return span.size >= size && (size == 0 || memcmp(span.data, prefix, size) == 0);
}

static inline bool span_is(Span span, const char *text) {
    return span.size == strlen(text) && span_starts(span, text);
}

// Drops `prefix` if the span starts with it.
static inline bool span_take(Span *span, const char *prefix) {
    if (!span_starts(*span, prefix)) return false;
    *span = (Span){span->data + strlen(prefix), span->size - strlen(prefix)};
    return true;
}

#define BYTE_ORDER_MARK "\xEF\xBB\xBF"
#define REPLACEMENT_CHARACTER "\xEF\xBF\xBD"

enum { UTF8_INVALID = -1, UTF8_UNFINISHED = -2 };

// Reads one character from text [length >= 1], and its size in bytes. Where there is none, `size`
// covers the bytes that one U+FFFD should replace.
static inline int32_t utf8_read(size_t *size, const char *text, size_t length) {
    const uint8_t *bytes = (const uint8_t *)text;
    uint8_t lead = bytes[0];
    *size = 1;
    if (lead < 0x80) return lead;
    if (lead < 0xC2 || lead > 0xF4) return UTF8_INVALID;

    // The second byte's range rules out overlong forms, surrogates and anything past U+10FFFF.
    int low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
    int high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
    size_t needed = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
    int32_t c = lead & (0x7F >> needed);
    for (; *size < needed; ++*size, low = 0x80, high = 0xBF) {
        if (*size == length) return UTF8_UNFINISHED;
        if (bytes[*size] < low || bytes[*size] > high) return UTF8_INVALID;
        c = c << 6 | (bytes[*size] & 0x3F);
    }
    return c;
}

// Writes up to 4 bytes and returns how many.
static inline size_t utf8_write(char *out, int32_t c) {
    size_t size = c < 0x80 ? 1 : c < 0x800 ? 2 : c < 0x10000 ? 3 : 4;
    for (size_t i = size - 1; i > 0; i--, c >>= 6) out[i] = (char)(0x80 | (c & 0x3F));
    out[0] = (char)(size == 1 ? c : 0xF00 >> size | c);
    return size;
}

// C0, DEL and C1: what a terminal would obey and not show.
static inline bool is_control(int32_t c) { return c < 0x20 || (c >= 0x7F && c < 0xA0); }

#endif
