// What makes RoPE work, measured on random vectors at near and far positions.
// R(p) is the rotation for position p: the engine's table row, applied by the engine's rotation.
#include "study/check.h"

#include <math.h>

typedef struct {
    float at[PH_MAX_HEAD_DIM];
} Vector;

// The identities are about rotations, so they are checked without the variant's amplitude.
static Vector rotated(Vector x, const ph_rope *rope, int64_t position) {
    ph_complex freqs_cis[PH_MAX_PAIRS];
    ph_rope_table(freqs_cis, rope, 1, position, 1);
    ph_rope_rotate(x.at, freqs_cis, rope->dims, rope->pairing);
    return x;
}

static double dot(const Vector *a, const Vector *b, int dims) {
    double sum = 0;
    for (int i = 0; i < dims; i++) sum += (double)a->at[i] * b->at[i];
    return sum;
}

static double distance(Vector a, Vector b, int dims) {
    double largest = 0;
    for (int i = 0; i < dims; i++) largest = fmax(largest, fabs((double)a.at[i] - b.at[i]));
    return largest;
}

// Entry (row, column) of the block-diagonal matrix, whose blocks are [cos -sin; sin cos].
static double matrix_entry(const ph_rope *rope, const double *frequencies, int64_t position, int row,
                           int column) {
    int half = rope->dims / 2, pair = rope->pairing == PH_ADJACENT ? row / 2 : row < half ? row : row - half;
    int x = pair_dim(rope->pairing, rope->dims, pair, 0), y = pair_dim(rope->pairing, rope->dims, pair, 1);
    if (column != x && column != y) return 0;
    double angle = (double)position * frequencies[pair];
    return row == column ? cos(angle) : row == y ? sin(angle) : -sin(angle);
}

static void check_forms(Results *results, const ph_rope *rope, Vector x, int64_t position) {
    double frequencies[PH_MAX_PAIRS], by_pairs[PH_MAX_HEAD_DIM], error = 0;
    ph_rope_frequencies(frequencies, rope, 1);
    for (int i = 0; i < rope->dims; i++) by_pairs[i] = x.at[i];
    reference_rotate(by_pairs, rope, 1, (double)position);
    Vector by_complex = rotated(x, rope, position);
    for (int row = 0; row < rope->dims; row++) {
        double by_matrix = 0;
        for (int column = 0; column < rope->dims; column++)
            by_matrix += matrix_entry(rope, frequencies, position, row, column) * x.at[column];
        error =
            fmax(error, fmax(fabs(by_complex.at[row] - by_pairs[row]), fabs(by_complex.at[row] - by_matrix)));
    }
    record(results, "forms", "complex product = 2x2 matrices = block-diagonal matrix", error, 1e-6);
}

// Column i of R is R applied to unit vector i.
static void check_orthogonal(Results *results, const ph_rope *rope, int64_t position) {
    ph_complex freqs_cis[PH_MAX_PAIRS];
    ph_rope_table(freqs_cis, rope, 1, position, 1);
    double error = 0;
    for (int i = 0; i < rope->dims; i++)
        for (int j = i; j < rope->dims; j++) {
            Vector a = {{0}}, b = {{0}};
            a.at[i] = b.at[j] = 1;
            ph_rope_rotate(a.at, freqs_cis, rope->dims, rope->pairing);
            ph_rope_rotate(b.at, freqs_cis, rope->dims, rope->pairing);
            error = fmax(error, fabs(dot(&a, &b, rope->dims) - (i == j)));
        }
    record(results, "orthogonal", "R^T R = I", error, 1e-6);
}

// Converters between the two pairings move each pair's rows to where the other looks for them.
static Vector permuted(Vector x, int dims, ph_pairing from, ph_pairing to) {
    Vector moved = x;
    for (int i = 0; i < dims; i++)
        moved.at[pair_dim(to, dims, i / 2, i % 2)] = x.at[pair_dim(from, dims, i / 2, i % 2)];
    return moved;
}

static void check_table(Results *results, const ph_rope *rope, const ph_rope *truth) {
    enum { FAR = 1000000 };
    ph_complex row[PH_MAX_PAIRS];
    double frequencies[PH_MAX_PAIRS], amplitude = ph_rope_amplitude(truth), error = 0;
    ph_rope_table(row, rope, FAR + 1, FAR, 1);
    ph_rope_frequencies(frequencies, truth, FAR + 1);
    for (int i = 0; i < rope->dims / 2; i++) {
        long double angle = (long double)frequencies[i] * FAR;
        error = fmax(
            error, (double)hypotl(row[i].re / amplitude - cosl(angle), row[i].im / amplitude - sinl(angle)));
    }
    record(results, "table", "freqs_cis is true at position 1,000,000", error, 1e-6);
}

void check_identities(Results *results, const ph_rope *rope, const ph_rope *truth) {
    static const int64_t POSITIONS[][2] = {{1, 2}, {5, 37}, {300, 17}, {4096, 131071}, {999000, 1000000}};
    ph_rope unit = *rope, other;
    unit.amplitude = 1;
    other = unit, other.pairing = rope->pairing == PH_ADJACENT ? PH_HALVES : PH_ADJACENT;
    int dims = rope->dims;
    uint64_t seed = 1;
    for (int trial = 0; trial < COUNT(POSITIONS); trial++) {
        int64_t m = POSITIONS[trial][0], n = POSITIONS[trial][1];
        Vector q = {{0}}, k = {{0}};
        for (int i = 0; i < dims; i++)
            q.at[i] = (float)next_random(&seed), k.at[i] = (float)next_random(&seed);
        Vector q_m = rotated(q, &unit, m), k_n = rotated(k, &unit, n), k_apart = rotated(k, &unit, n - m);
        Vector converted = rotated(permuted(q, dims, unit.pairing, other.pairing), &other, m);

        check_forms(results, &unit, q, n);
        check_orthogonal(results, &unit, n);
        record(results, "lengths", "|R x| = |x|", fabs(sqrt(dot(&q_m, &q_m, dims) / dot(&q, &q, dims)) - 1),
               1e-6);
        record(results, "composition", "R(a) R(b) = R(a + b)",
               distance(rotated(q_m, &unit, n), rotated(q, &unit, m + n), dims), 1e-6);
        record(results, "inverse", "R(-a) undoes R(a)", distance(rotated(q_m, &unit, -m), q, dims), 1e-6);
        record(results, "relative", "<R(m) q, R(n) k> = <q, R(n - m) k>",
               fabs(dot(&q_m, &k_n, dims) - dot(&q, &k_apart, dims)) /
                   sqrt(dot(&q, &q, dims) * dot(&k, &k, dims)),
               1e-6);
        record(results, "pairings", "the two pairings agree under the row permutation",
               distance(permuted(converted, dims, other.pairing, unit.pairing), q_m, dims), 1e-6);
    }
    check_table(results, rope, truth);
    unit.dims--;
    record(results, "odd-width", "an odd rotated width is refused", !ph_rope_problem(&unit), 0);
}
