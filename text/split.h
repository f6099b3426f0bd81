// Pre-tokenizers: cutting text into the words within which BPE may merge.
#ifndef PHASOR_SPLIT_H
#define PHASOR_SPLIT_H

#include "base/utf8.h"

typedef enum {
    SPLIT_NONE,
    SPLIT_SPACES, // before each space
    SPLIT_GPT2,
    SPLIT_SMOLLM, // each digit alone, then as GPT-2
    SPLIT_LLAMA3,
    SPLIT_QWEN, // as Llama 3, but each digit alone
    SPLITS_KNOWN
} Split;

// The regular expression that a split stands for, or NULL.
const char *split_pattern(Split split);

// The length of the first word of text, which is not empty.
size_t split_word(Split split, Span text);

#endif
