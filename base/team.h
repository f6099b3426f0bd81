// A team of threads that all run the same function. Without OpenMP it has one member.
#ifndef PHASOR_TEAM_H
#define PHASOR_TEAM_H

#include <stdint.h>

typedef struct {
    int index, size;
    struct Barrier *barrier;
} Member;

typedef struct {
    int from, to;
} Range;

// Runs `job` on up to `threads` threads. Member 0 is the caller's.
void team_run(int threads, void (*job)(Member *me, void *context), void *context);

// Returns once every member has called it.
void team_wait(Member *me);

// This member's part of 0 .. count - 1.
static inline Range team_share(const Member *me, int count) {
    return (Range){(int)((int64_t)count * me->index / me->size),
                   (int)((int64_t)count * (me->index + 1) / me->size)};
}

// How many threads to use when asked for at most `wanted`. With 0, what affinity, OMP_NUM_THREADS
// and the CPU quota allow.
int team_size(int wanted);

// The processors that a cgroup's cpu.max file allows, rounded up, and at most `limit`.
int cpu_quota(const char *path, int limit);

#endif
