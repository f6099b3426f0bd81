// Chat formats. A model's Jinja template is never run: it is recognised by what it contains.
#ifndef PHASOR_CHAT_H
#define PHASOR_CHAT_H

#include "base/memory.h"
#include "base/utf8.h"

typedef struct {
    Span template;      // terminated, or empty
    Span bos, eos;      // those tokens' names
    const char *format; // the model's own, or NULL
} ChatModel;

typedef struct {
    Buffer text;
    Buffer is_trusted; // a bool for each byte: true for the format's, false for a message's
} ChatText;

// The name of the format that a template implements, or NULL.
const char *chat_recognize(const char *template);

// Lays out a conversation. The caller frees both buffers, even if this fails.
bool chat_render(ChatText *out, const ChatModel *model, const ph_message *messages, int count,
                 const ph_chat_options *options, ph_error *err);

// Whether a token's name frames a turn in some format.
typedef enum { NO_MARKER, START_MARKER, END_MARKER } Marker;
Marker chat_marker(Span name);

#endif
