// Filling in a ph_error.
#ifndef PHASOR_ERROR_H
#define PHASOR_ERROR_H

#include "model.h"

#define PRINTF_LIKE(string, first) __attribute__((format(printf, string, first)))
#define COUNT(array) ((int)(sizeof(array) / sizeof *(array))) // NOLINT(bugprone-sizeof-expression)

// Control characters and broken UTF-8, which may come from a file, become '?'.
PRINTF_LIKE(3, 4) void set_error(ph_error *err, ph_status status, const char *format, ...);

// Puts "subject: " before the message.
void prefix_error(ph_error *err, const char *subject);

// Both are NULL, so `return fail(...)` serves functions that return a pointer or a bool.
#define fail(...) (set_error(__VA_ARGS__), (void *)0)
#define blame(err, subject) (prefix_error(err, subject), (void *)0)

#endif
