// Memory with checked sizes. An arena frees all that it gave out at once, so that a function which
// fails half way has nothing to undo.
#ifndef PHASOR_MEMORY_H
#define PHASOR_MEMORY_H

#include "base/error.h"

typedef struct {
    void *latest; // each block starts with a pointer to the one before
} Arena;

// Zeroed, and aligned to a cache line. Large blocks cost nothing until they are touched.
void *arena_alloc(Arena *arena, size_t count, size_t size, ph_error *err);
PRINTF_LIKE(3, 4) char *arena_printf(Arena *arena, ph_error *err, const char *format, ...);
void arena_free(Arena *arena);

// Points `pointer` at `count` zeroed things of its own type.
#define ALLOCATE(pointer, arena, count, err)                                                                 \
    ((pointer) = arena_alloc(arena, (size_t)(count), sizeof *(pointer), err))

// Bytes that grow. Start from {0}, and free(data) at the end.
typedef struct {
    void *data;
    size_t size, capacity;
} Buffer;

// Makes room for `extra` more bytes and returns where they start. `size` is the caller's to raise.
void *buffer_reserve(Buffer *buffer, size_t extra, ph_error *err);
bool buffer_add(Buffer *buffer, const void *bytes, size_t size, ph_error *err);

static inline int min_int(int a, int b) { return a < b ? a : b; }
static inline int max_int(int a, int b) { return a > b ? a : b; }
static inline int divide_up(int a, int b) { return a / b + (a % b > 0); }

#endif
