// The little of Unicode that tokenizers need: four classes of character, and NFC.
#ifndef PHASOR_UNICODE_H
#define PHASOR_UNICODE_H

#include "base/memory.h"
#include "base/utf8.h"

typedef enum { OTHER, LETTER, NUMBER, SPACE } CharClass;

// OTHER for a negative `c`, which is what utf8_read makes of broken text.
CharClass unicode_class(int32_t c);

// The class of the character at text[at], and its size.
static inline CharClass class_at(size_t *size, Span text, size_t at) {
    int32_t c = utf8_read(size, text.data + at, text.size - at);
    if ((c | 32) >= 'a' && (c | 32) <= 'z') return LETTER;
    return c == ' ' ? SPACE : unicode_class(c);
}

Span trim_start(Span text);
Span trim_end(Span text);

// Appends the composed form of `text`. Bytes that are not UTF-8 pass through.
bool append_nfc(Buffer *out, Span text, ph_error *err);

#endif
