#include "base/memory.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ALIGNMENT = 64 };

void *arena_alloc(Arena *arena, size_t count, size_t size, ph_error *err) {
    size_t bytes;
    bool fits = !__builtin_mul_overflow(count, size, &bytes) && bytes < SIZE_MAX / 2;
    void **block = fits ? calloc(1, bytes + ALIGNMENT) : NULL;
    if (!block) return fail(err, PH_MEMORY, "out of memory: %zu x %zu bytes were needed", count, size);
    *block = arena->latest;
    arena->latest = block;
    return (char *)block + ALIGNMENT - (uintptr_t)block % ALIGNMENT;
}

char *arena_printf(Arena *arena, ph_error *err, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    size_t size = (size_t)vsnprintf(NULL, 0, format, arguments) + 1;
    va_end(arguments);

    char *text = arena_alloc(arena, size, 1, err);
    va_start(arguments, format);
    if (text) vsnprintf(text, size, format, arguments);
    va_end(arguments);
    return text;
}

void arena_free(Arena *arena) {
    void **block = arena->latest; // the arena itself may live in one of its blocks
    arena->latest = NULL;
    while (block) {
        void **earlier = *block;
        free(block);
        block = earlier;
    }
}

void *buffer_reserve(Buffer *buffer, size_t extra, ph_error *err) {
    if (!buffer->data || extra > buffer->capacity - buffer->size) {
        size_t capacity = 2 * buffer->size + extra + 64;
        void *data = extra < SIZE_MAX / 4 ? realloc(buffer->data, capacity) : NULL;
        if (!data) return fail(err, PH_MEMORY, "out of memory: %zu bytes were needed", capacity);
        buffer->data = data;
        buffer->capacity = capacity;
    }
    return (char *)buffer->data + buffer->size;
}

bool buffer_add(Buffer *buffer, const void *bytes, size_t size, ph_error *err) {
    void *end = buffer_reserve(buffer, size, err);
    if (!end) return false;
    if (size) memcpy(end, bytes, size);
    buffer->size += size;
    return true;
}
