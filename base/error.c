#include "base/error.h"

#include "base/utf8.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void set_error(ph_error *err, ph_status status, const char *format, ...) {
    char line[sizeof err->message]; // an argument may be the old message
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);

    size_t length = strlen(line);
    for (size_t at = 0, size; at < length; at += size) {
        int32_t c = utf8_read(&size, line + at, length - at);
        if (c < 0 || is_control(c)) memset(line + at, '?', size);
    }
    memcpy(err->message, line, length + 1);
    err->status = status;
}

void prefix_error(ph_error *err, const char *subject) {
    size_t length = strlen(subject), room = 200; // the end of a long path says the most
    set_error(err, err->status, "%s%s: %s", length > room ? "..." : "",
              subject + (length > room ? length - room : 0), err->message);
}
