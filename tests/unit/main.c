#include "tests/unit/unit.h"

#include <stdio.h>
#include <stdlib.h>

static Arena arena;

void expect(bool holds, const char *what, double got, double want, const char *file, int line) {
    if (holds) return;
    fprintf(stderr, "%s:%d: failed: %s (%.9g, %.9g)\n", file, line, what, got, want);
    exit(1);
}

void *scratch(size_t count, size_t size) {
    void *memory = arena_alloc(&arena, count, size, &(ph_error){0});
    if (!memory) abort();
    return memory;
}

int main(int argc, char **argv) {
    static const struct {
        const char *name;
        Test *run;
    } TESTS[] = {{"rope", rope_values},      {"kernels", kernel_corners}, {"sampling", sampling},
                 {"dealing", dealing},       {"quotas", quotas},          {"agreement", agreement},
                 {"same-bits", same_bits},   {"misuse", misuse},          {"shared-model", shared_model},
                 {"window", rolling_window}, {"longrope", longrope},      {"weights", print_weights}};
    for (int i = 0; argc > 1 && i < COUNT(TESTS); i++)
        if (strcmp(argv[1], TESTS[i].name) == 0) return TESTS[i].run(argv[2]), arena_free(&arena), 0;
    fputs("usage: unit TEST [MODEL]\n", stderr);
    return 2;
}
