// Which variant has these frequencies? Each is fitted by least squares, simplest first. Where
// several of equal standing fit, only what they agree on is reported.
#include "study/diagnose.h"

#include <math.h>

enum { LOG_THETA, LOG_FACTOR, FROM, WIDTH, PARAMETERS };

// Frequencies are theta^(-2i / dims) * (1 - r + r / factor), where r climbs from 0 to 1: for YaRN
// over pairs FROM to FROM + WIDTH, and for Llama 3 as the frequency falls from e^FROM by e^WIDTH times.
typedef struct {
    ph_rope_scaling scaling;
    int n_free; // the first so many parameters are fitted
    double p[PARAMETERS], errors[PARAMETERS];
    double worst; // the largest misfit, in tolerances
} Fit;

double shortest_within(double value, double error) {
    for (int digits = 0; digits < 14 && value > 0; digits++) {
        double unit = pow(10, floor(log10(value)) - digits),
               rounded = unit < 1 ? rint(value / unit) / rint(1 / unit) : rint(value / unit) * unit;
        if (fabs(rounded - value) <= error) return rounded;
    }
    return value;
}

static double predict(const Fit *fit, int pair, int dims) {
    const double *p = fit->p;
    double plain = exp(-2.0 * pair / dims * p[LOG_THETA]), ramp = fit->scaling == PH_ROPE_LINEAR;
    if (fit->scaling == PH_ROPE_YARN) ramp = (pair - p[FROM]) / p[WIDTH];
    if (fit->scaling == PH_ROPE_LLAMA3) ramp = (1 - plain * exp(-p[FROM])) / (1 - exp(-p[WIDTH]));
    ramp = fmin(fmax(ramp, 0), 1);
    return plain * (1 - ramp + ramp * exp(-p[LOG_FACTOR]));
}

// In tolerances. A ratio's logarithm is nearly linear in the parameters, so it is used where it can be.
static double misfit(const Fit *fit, const Rotation *r, int pair) {
    double measured = r->frequencies[pair], tolerance = frequency_tolerance(r, pair),
           predicted = predict(fit, pair, r->dims);
    if (measured > 2 * tolerance) return log(predicted / measured) * measured / tolerance;
    return (predicted - measured) / tolerance;
}

// Gauss-Jordan elimination, in place.
static void invert(double m[PARAMETERS][PARAMETERS], int n) {
    for (int k = 0; k < n; k++) {
        double pivot = m[k][k];
        m[k][k] = 1;
        for (int j = 0; j < n; j++) m[k][j] /= pivot;
        for (int i = 0; i < n; i++) {
            if (i == k) continue;
            double factor = m[i][k];
            m[i][k] = 0;
            for (int j = 0; j < n; j++) m[i][j] -= factor * m[k][j];
        }
    }
}

// Gauss-Newton steps, until they no longer help.
static Fit refine(Fit fit, const Rotation *r) {
    static const double NUDGE = 1e-7;
    double last = INFINITY;
    for (int step = 0;; step++) {
        double normal[PARAMETERS][PARAMETERS] = {{0}}, gradient[PARAMETERS] = {0}, squares = 0;
        fit.worst = 0;
        for (int pair = 0; pair < r->dims / 2; pair++) {
            if (isinf(r->errors[pair])) continue;
            double z = misfit(&fit, r, pair), slopes[PARAMETERS];
            for (int a = 0; a < fit.n_free; a++) {
                Fit nudged = fit;
                nudged.p[a] += NUDGE;
                slopes[a] = (misfit(&nudged, r, pair) - z) / NUDGE;
            }
            for (int a = 0; a < fit.n_free; a++)
                for (int b = 0; b < fit.n_free; b++)
                    normal[a][b] += slopes[a] * slopes[b], gradient[a] += (a == b) * slopes[a] * z;
            squares += z * z, fit.worst = isnan(z) ? INFINITY : fmax(fit.worst, fabs(z));
        }
        for (int a = 0; a < fit.n_free; a++)
            normal[a][a] += 1e-3 + 1e-13 * normal[a][a]; // for a parameter with no effect
        invert(normal, fit.n_free);
        for (int a = 0; a < fit.n_free; a++) fit.errors[a] = sqrt(fabs(normal[a][a]));
        if (step == 40 || !(squares < 0.9 * last || step < 3)) return fit;
        last = squares;
        for (int a = 0; a < fit.n_free; a++)
            for (int b = 0; b < fit.n_free; b++) fit.p[a] -= normal[a][b] * gradient[b];
        fit.p[LOG_FACTOR] = fmin(fmax(fit.p[LOG_FACTOR], -10), 10);
    }
}

// What all the fits that are good enough have in common.
typedef struct {
    unsigned scalings; // a bit for each
    double low[2], high[2];
    Fit best;
} Agreement;

static void consider(Agreement *all, Fit fit, const Rotation *r) {
    fit = refine(fit, r);
    if (fit.worst < all->best.worst) all->best = fit;
    if (!(fit.worst <= 1) || (fit.scaling > PH_ROPE_LINEAR && fit.p[LOG_FACTOR] <= 0)) return;
    for (int a = LOG_THETA; a <= LOG_FACTOR; a++) {
        all->low[a] = fmin(all->scalings ? all->low[a] : INFINITY, fit.p[a] - fit.errors[a]);
        all->high[a] = fmax(all->scalings ? all->high[a] : -INFINITY, fit.p[a] + fit.errors[a]);
    }
    all->scalings |= 1u << fit.scaling;
}

// Ramps as configs usually set them (whole pairs; from 4 turns to 1), or with `is_free`, any ramp.
static void consider_ramps(Agreement *all, const Rotation *r, double log_theta, bool is_free) {
    int pairs = r->dims / 2, stride = 1 + pairs / 32;
    bool may_be_llama3 = fabs(r->amplitude - 1) <= r->amplitude_error;
    for (int from = 0; from < pairs; from++) {
        for (int to = from + 1; to < r->dims && !is_free; to++)
            consider(all, (Fit){PH_ROPE_YARN, 2, {log_theta, 1, from, to - from}}, r);
        for (int width = 2; width < pairs && is_free; width += stride + width / 3)
            consider(all, (Fit){PH_ROPE_YARN, 4, {log_theta, 1, from + 0.5, width}}, r);
        double log_frequency = -2 * (from + 0.5) / r->dims * log_theta;
        for (int octaves = is_free ? 1 : 2; may_be_llama3 && octaves <= (is_free ? 5 : 2); octaves++)
            consider(all,
                     (Fit){PH_ROPE_LLAMA3, is_free ? 4 : 3, {log_theta, 2, log_frequency, octaves * M_LN2}},
                     r);
    }
}

// A ramp that runs past the last pair hides the factor, but YaRN's amplitude gives it away.
static void consider_usual_yarn(Agreement *all, const Rotation *r, double log_theta) {
    double log_factor = 10 * (r->amplitude - 1);
    for (int from = 0; from < r->dims / 2 && log_factor > 0.05; from++)
        for (int to = from + 1; to < r->dims; to++)
            consider(all,
                     (Fit){PH_ROPE_YARN,
                           1,
                           {log_theta, log_factor, from, to - from},
                           {0, 10 * r->amplitude_error + 1e-6}},
                     r);
}

static double agreed(const Agreement *all, int a) {
    double middle = exp((all->low[a] + all->high[a]) / 2), error = (all->high[a] - all->low[a]) / 2;
    return error < 0.02 ? shortest_within(middle, middle * error) : NAN;
}

Variant identify_variant(const Rotation *r) {
    int pairs = r->dims / 2, clear = 0;
    bool has_gaps = false; // among the pairs fast enough for a scaling to be hiding there
    for (int i = 0; i < pairs; i++)
        clear += frequency_tolerance(
                     r, i)<0.2 * fabs(r->frequencies[i]), has_gaps |= frequency_tolerance(r, i)> 1e-4 +
                 0.2 * fabs(r->frequencies[i]);
    if (clear < 2) return (Variant){NULL, NAN, NAN};

    Agreement all = {.best.worst = INFINITY};
    consider(&all, (Fit){PH_ROPE_DEFAULT, 1, {9}}, r);
    bool has_start = r->frequencies[1] > 0 && !isinf(r->errors[1]);
    double log_theta = has_start ? -pairs * log(r->frequencies[1]) : all.best.p[LOG_THETA];
    if (!all.scalings) consider(&all, (Fit){PH_ROPE_LINEAR, 2, {9}}, r);
    if (!all.scalings && clear >= 4) consider_usual_yarn(&all, r, log_theta);
    if (!all.scalings && clear >= 4) consider_ramps(&all, r, log_theta, false);
    if (!all.scalings && clear >= 8) consider_ramps(&all, r, log_theta, true);
    if (!all.scalings) return (Variant){has_gaps ? NULL : "per_pair", NAN, NAN};

    ph_rope_scaling scaling = (ph_rope_scaling)__builtin_ctz(all.scalings);
    bool is_sure = all.scalings == 1u << scaling && !(has_gaps && scaling == PH_ROPE_LINEAR);
    return (Variant){is_sure ? ph_rope_scaling_name(scaling) : NULL,
                     r->dims_are_sure ? agreed(&all, LOG_THETA) : NAN, agreed(&all, LOG_FACTOR)};
}
