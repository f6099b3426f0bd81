// Tests that need the C API or the kernels. tests/test_unit.py makes their models and runs them by name.
#ifndef PHASOR_UNIT_H
#define PHASOR_UNIT_H

#include "base/memory.h"
#include "study/reference.h"

#include <math.h>
#include <string.h>

#define EXPECT(condition) expect(condition, #condition, 0, 0, __FILE__, __LINE__)
#define EXPECT_NEAR(got, want, tolerance)                                                                    \
    expect(fabs((double)(got) - (want)) <= (tolerance), #got, got, want, __FILE__, __LINE__)
void expect(bool holds, const char *what, double got, double want, const char *file, int line);

// Zeroed memory that lasts until the test ends.
void *scratch(size_t count, size_t size);

typedef void Test(const char *model_path);
Test rope_values, kernel_corners, sampling, dealing, quotas, agreement, same_bits, misuse, shared_model,
    rolling_window, longrope, print_weights;

#endif
