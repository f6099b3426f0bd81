#include "base/team.h"

#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifdef _OPENMP
#include <omp.h>
#endif

// One for each member's items that nobody has taken yet, and one more to count arrivals at the barrier.
struct Slot {
    _Alignas(128) _Atomic uint64_t value; // the items are from + (to << 32)
};

// Spinning longer wakes sooner, but starves a teammate that shares the processor.
enum { SPINS = 20000 };

// A token passes some 200 barriers, and OpenMP's own makes a system call at each.
void team_wait(Member *me) {
    if (me->size == 1) return;
    _Atomic uint64_t *arrivals = &me->slots[me->size].value;
    uint64_t size = (uint64_t)me->size, goal = (atomic_fetch_add(arrivals, 1) / size + 1) * size;
    for (long spins = 0; atomic_load_explicit(arrivals, memory_order_acquire) < goal; spins++)
        if (spins > SPINS) sched_yield();
}

static uint64_t to_word(int from, int to) { return (uint64_t)from + ((uint64_t)to << 32); }

// Taking stalls a thread, so an owner takes half of what it has left at once.
static int half_way(int from, int to) { return from + (to - from) / 2 + (from < to); }

Range team_deal(Member *me, int count) {
    Range share = team_share(me, count);
    me->taken = (Range){share.from, me->size == 1 ? share.to : half_way(share.from, share.to)};
    atomic_store_explicit(&me->slots[me->index].value, to_word(me->taken.to, share.to), memory_order_relaxed);
    return share;
}

// A helper takes a third, but not a last item: its owner has prefetched that, and would be as quick.
static Range take_from(struct Slot *slot, bool is_own) {
    uint64_t items = atomic_load_explicit(&slot->value, memory_order_relaxed);
    for (;;) {
        int from = (int)(uint32_t)items, to = (int)(items >> 32);
        int cut = is_own ? half_way(from, to) : to - (to - from + 1) / 3;
        Range taken = is_own ? (Range){from, cut} : (Range){cut, to};
        if (taken.from == taken.to ||
            atomic_compare_exchange_weak(&slot->value, &items,
                                         is_own ? to_word(cut, to) : to_word(from, cut)))
            return taken;
    }
}

int team_take(Member *me) {
    for (int i = 0; i < me->size && me->taken.from == me->taken.to; i++)
        me->taken = take_from(&me->slots[(me->index + i) % me->size], i == 0);
    return me->taken.from < me->taken.to ? me->taken.from++ : -1;
}

void team_run(int threads, void (*job)(Member *me, void *context), void *context) {
    struct Slot slots[threads + 1];
    memset(slots, 0, sizeof slots);
#ifdef _OPENMP
    if (threads > 1) {
#pragma omp parallel num_threads(threads)
        job(&(Member){omp_get_thread_num(), omp_get_num_threads(), slots}, context);
        return;
    }
#endif
    job(&(Member){0, 1, slots}, context);
}

// The last line of a small file, or "".
static char *read_line(char *line, int size, const char *path) {
    FILE *file = fopen(path, "r");
    line[0] = 0;
    while (file && fgets(line, size, file)) {
    }
    if (file) fclose(file);
    line[strcspn(line, "\n")] = 0;
    return line;
}

int cpu_quota(const char *path, int limit) {
    char line[64], *rest;
    long quota = strtol(read_line(line, sizeof line, path), &rest, 10), period = strtol(rest, NULL, 10);
    if (period <= 0) period = 100000; // version 1 keeps it in another file, and this is its default
    return quota > 0 && (quota - 1) / period < limit ? (int)((quota - 1) / period + 1) : limit;
}

int team_size(int wanted) {
    int size = 1;
#ifdef _OPENMP
    size = omp_get_num_procs();
    if (!wanted && omp_get_max_threads() < size) size = omp_get_max_threads();
#endif
    if (wanted) return wanted < size ? wanted : size;

    // The quota of this process's group, or of any above it, binds.
    char group[1024], path[1100];
    char *name = strchr(read_line(group, sizeof group, "/proc/self/cgroup"), '/');
    for (char *end = name ? name + strlen(name) : NULL; end; end = strrchr(name, '/')) {
        *end = 0;
        snprintf(path, sizeof path, "/sys/fs/cgroup%s/cpu.max", name);
        size = cpu_quota(path, size);
    }
    return cpu_quota("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", size);
}
