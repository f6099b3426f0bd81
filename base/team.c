#include "base/team.h"

#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifdef _OPENMP
#include <omp.h>
#endif

// A token passes some 200 barriers, and OpenMP's own makes a system call at each.
struct Barrier {
    _Alignas(64) atomic_uint arrivals;
};

// Spinning longer wakes sooner, but starves a teammate that shares the processor.
enum { SPINS = 20000 };

void team_wait(Member *me) {
    if (me->size == 1) return;
    unsigned goal =
        (atomic_fetch_add(&me->barrier->arrivals, 1) / (unsigned)me->size + 1) * (unsigned)me->size;
    for (long spins = 0; atomic_load_explicit(&me->barrier->arrivals, memory_order_acquire) < goal; spins++)
        if (spins > SPINS) sched_yield();
}

void team_run(int threads, void (*job)(Member *me, void *context), void *context) {
#ifdef _OPENMP
    if (threads > 1) {
        struct Barrier barrier = {0};
#pragma omp parallel num_threads(threads)
        job(&(Member){omp_get_thread_num(), omp_get_num_threads(), &barrier}, context);
        return;
    }
#endif
    (void)threads;
    job(&(Member){.size = 1}, context);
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
