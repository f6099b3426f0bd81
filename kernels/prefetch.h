// Asking for memory before it is needed. A tile's rows are too many and too short for the processor
// to foresee, and without this decode takes four times as long.

enum { LINE = 64 };

typedef struct {
    const uint8_t *at, *end;
} Prefetch;

INLINE Prefetch prefetch_start(Ahead ahead) {
    return (Prefetch){ahead.data, ahead.size ? ahead.data + ahead.size : ahead.data};
}

// Into the second-level cache, which can wait for more lines at once than the first. A busy processor
// drops such requests, so each line is asked for twice: once LEAD bytes early, and then in its turn.
// To `wait` for the first of them as well slows a loop that would outrun memory, and fewer are dropped.
INLINE void prefetch(Prefetch *p, size_t bytes, bool wait) {
    enum { LEAD = 4096 };
    if (p->at >= p->end) return;
#pragma GCC unroll 32 // not UNROLL, which with clang demands a constant count
    for (size_t i = 0; i < bytes; i += LINE) {
        __builtin_prefetch(p->at + i + LEAD, 0, 2);
        __builtin_prefetch(p->at + i, 0, 2);
    }
    if (wait) (void)*(const volatile uint8_t *)p->at;
    p->at += bytes;
}

INLINE void prefetch_rest(Prefetch *p) {
    while (p->at < p->end) prefetch(p, LINE, false);
}

// Other threads hold what is about to be overwritten, so it is asked for this many tokens early.
enum { CLAIM_AHEAD = 8 };
INLINE void claim(const void *p) { __builtin_prefetch(p, 1); }
