// A team of threads that all run the same function. Without OpenMP it has one member.
#ifndef PHASOR_TEAM_H
#define PHASOR_TEAM_H

#include <stdint.h>

typedef struct {
    int from, to;
} Range;

typedef struct {
    int index, size;
    struct Slot *slots; // what the team shares
    Range taken;        // items that are this member's to do
} Member;

// Runs `job` on up to `threads` threads. Member 0 is the caller's.
void team_run(int threads, void (*job)(Member *me, void *context), void *context);

// Returns once every member has called it.
void team_wait(Member *me);

// This member's part of 0 .. count - 1.
static inline Range team_share(const Member *me, int count) {
    return (Range){(int)((int64_t)count * me->index / me->size),
                   (int)((int64_t)count * (me->index + 1) / me->size)};
}

// For work whose pace differs between threads. Each member takes the items of the share it is dealt in
// order, and then helps the others from the end of theirs. team_take returns -1 when none is
// left, and the team must then wait before it deals again.
Range team_deal(Member *me, int count);
int team_take(Member *me);

// How many threads to use when asked for at most `wanted`. With 0, what affinity, OMP_NUM_THREADS
// and the CPU quota allow.
int team_size(int wanted);

// The processors that a cgroup's cpu.max file allows, rounded up, and at most `limit`.
int cpu_quota(const char *path, int limit);

#endif
