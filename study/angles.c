// From two arrays to a pairing, frequencies and a starting position.
//
// A rotation keeps each pair's length, which reveals the pairs. Then after / before, as complex
// numbers, is amplitude * e^(i * angle), and a line through each pair's angles has the frequency
// as its slope. The lines meet zero together at position 0.
#include "study/diagnose.h"
#include "study/reference.h"

#include <math.h>

enum { MAX_START = 1 << 21, MAX_ITEMS = 1 << 27 };
static const double LOOSE = 0.03; // above the rounding of bf16 arithmetic, far below a wrong guess

typedef struct {
    double angle, weight; // weight is |before|^2, summed over heads
} Turn;

// angle = phase + frequency * (row - centre), with standard errors.
typedef struct {
    double frequency, phase, centre, scatter, frequency_error, phase_error;
} Line;

typedef struct {
    Rotation *r;
    size_t heads;
    double *before, *after; // [positions][heads][head_dim]
    Turn *turns;            // [pairs][positions]
    double noise;           // of the numbers themselves, as a share of their size
    Line lines[PH_MAX_PAIRS];
} Work;

static double wrap(double angle) { return angle - 2 * M_PI * rint(angle / (2 * M_PI)); }

static bool gather(double *out, const Npy *array, const Dump *dump, size_t heads) {
    for (size_t p = 0; p < array->shape[dump->position_axis]; p++)
        for (size_t h = 0; h < heads; h++) {
            size_t at = p * array->strides[dump->position_axis], rest = h;
            for (int axis = 0; axis < array->rank; axis++)
                if (axis != dump->position_axis && axis != dump->dim_axis)
                    at += rest % array->shape[axis] * array->strides[axis], rest /= array->shape[axis];
            for (size_t d = 0; d < array->shape[dump->dim_axis]; d++) {
                *out = npy_item(array, at + d * array->strides[dump->dim_axis]);
                if (!(fabs(*out++) < 1e60)) return false;
            }
        }
    return true;
}

// ---- The pairs

// How far dimensions x and y are from keeping their joint length, up to one factor.
static double length_misfit(const Work *w, int x, int y) {
    double bb = 0, ab = 0, aa = 0;
    size_t size = (size_t)w->r->head_dim, total = (size_t)w->r->positions * w->heads * size;
    for (const double *b = w->before, *a = w->after; b < w->before + total; a += size, b += size) {
        double old = b[x] * b[x] + b[y] * b[y], new = a[x] * a[x] + a[y] * a[y];
        bb += old, aa += new, ab += sqrt(old * new);
    }
    return aa > 0 && bb > 0 ? sqrt(fmax(0, 1 - ab / aa * ab / bb)) : 1;
}

// Dimension 0 turns fastest, so its partner shows most clearly.
static void find_pairs(Work *w) {
    Rotation *r = w->r;
    int partner = 1, changed = 0;
    double best = INFINITY;
    for (int y = 1; y <= r->head_dim / 2; y++) {
        double misfit = length_misfit(w, 0, y);
        if (misfit < best) best = misfit, partner = y;
    }
    for (size_t i = 0; i < (size_t)r->positions * w->heads * (size_t)r->head_dim; i++)
        if (w->before[i] != w->after[i]) changed = max_int(changed, (int)(i % (size_t)r->head_dim) + 1);
    r->pairing = partner == 1 ? PH_ADJACENT : PH_HALVES;
    r->dims = partner == 1 ? changed + changed % 2 : 2 * partner;

    // If the last pair changed this many numbers, a slower one after it would have changed some too.
    size_t rows = (size_t)r->positions * w->heads, moved = 0;
    for (size_t row = 0, at = (size_t)max_int(changed - 1, 0); row < rows; row++, at += (size_t)r->head_dim)
        moved += w->before[at] != w->after[at];
    r->dims_are_sure = partner > 1 || r->dims == r->head_dim || moved > 60 || moved > rows * 3 / 4;
    r->outcome = !changed                                     ? UNCHANGED
                 : changed > r->dims || r->dims > r->head_dim ? NO_ROTATION
                                                              : NO_PROGRESS;
}

typedef struct {
    double before, after, re, im; // sums of |before|^2, |after|^2 and after * conj(before)
} Sums;

static Sums sums_at(const Work *w, int pair, int position) {
    const Rotation *r = w->r;
    int x = pair_dim(r->pairing, r->dims, pair, 0), y = pair_dim(r->pairing, r->dims, pair, 1);
    Sums s = {0};
    for (size_t h = 0; h < w->heads; h++) {
        size_t at = ((size_t)position * w->heads + h) * (size_t)r->head_dim;
        const double *b = w->before + at, *a = w->after + at;
        s.before += b[x] * b[x] + b[y] * b[y], s.after += a[x] * a[x] + a[y] * a[y];
        s.re += a[x] * b[x] + a[y] * b[y], s.im += a[y] * b[x] - a[x] * b[y];
    }
    return s;
}

// The share of AFTER that is left over when each pair is turned by its angle.
static double residual_of(const Work *w, bool by_lines) {
    const Rotation *r = w->r;
    double left = 0, total = 1e-300;
    for (int i = 0; i < r->dims / 2; i++)
        for (int p = 0; p < r->positions; p++) {
            const Line *line = &w->lines[i];
            double angle = by_lines ? line->phase + line->frequency * (p - line->centre)
                                    : w->turns[(size_t)i * (size_t)r->positions + (size_t)p].angle;
            double c = r->amplitude * cos(angle), s = r->amplitude * sin(angle);
            int x = pair_dim(r->pairing, r->dims, i, 0), y = pair_dim(r->pairing, r->dims, i, 1);
            for (size_t h = 0; h < w->heads; h++) {
                size_t at = ((size_t)p * w->heads + h) * (size_t)r->head_dim;
                const double *b = w->before + at, *a = w->after + at;
                left += pow(a[x] - c * b[x] + s * b[y], 2) + pow(a[y] - s * b[x] - c * b[y], 2),
                    total += a[x] * a[x] + a[y] * a[y];
            }
        }
    return sqrt(left / total);
}

static void measure_turns(Work *w) {
    Rotation *r = w->r;
    double before = 1e-300, after = 0;
    Turn *turn = w->turns;
    for (int i = 0; i < r->dims / 2; i++)
        for (int p = 0; p < r->positions; p++) {
            Sums s = sums_at(w, i, p);
            *turn++ = (Turn){atan2(s.im, s.re), s.before};
            before += s.before, after += s.after;
        }
    r->amplitude = sqrt(after / before);
    r->residual = residual_of(w, false);
    w->noise = fmax(r->residual, 1e-16);
    r->amplitude_error = w->noise / 2 + 1e-12; // a rounded cos table is biased, so more rows do not help
    r->amplitude = shortest_within(r->amplitude, r->amplitude_error / 4);
    if (!(r->residual < LOOSE) || after == 0) r->outcome = NO_ROTATION;
}

// ---- The lines

static double misfit(const Turn *turns, int p, const Line *line) {
    return wrap(turns[p].angle - line->phase - line->frequency * (p - line->centre));
}

// The mean direction of e^(i * angle) after taking out `frequency`; with a lag, of its steps.
static double mean_angle(const Turn *turns, int count, int lag, double frequency, double centre) {
    double re = 0, im = 0;
    for (int p = lag; p < count; p++) {
        double angle =
            turns[p].angle - (lag ? turns[p - lag].angle + frequency * lag : frequency * (p - centre));
        double weight = sqrt(turns[p].weight * turns[p - lag].weight);
        re += weight * cos(angle), im += weight * sin(angle);
    }
    return atan2(im, re);
}

static Line fit_line(const Turn *turns, int count, double noise) {
    Line line = {0};
    double total = 1e-300, squares = 1e-300, spread = 1e-300, slope = 0, shift = 0, scatter = 0;
    for (int p = 0; p < count; p++)
        total += turns[p].weight, squares += pow(turns[p].weight, 2), line.centre += turns[p].weight * p;
    line.centre /= total;
    for (int lag = 1; lag <= (count + 1) / 2;
         lag *= 2) // each lag refines the last without losing count of the turns
        line.frequency += mean_angle(turns, count, lag, line.frequency, 0) / lag;
    line.phase = mean_angle(turns, count, 0, line.frequency, line.centre);

    for (int p = 0; p < count; p++) {
        double x = p - line.centre, y = misfit(turns, p, &line);
        spread += turns[p].weight * x * x, slope += turns[p].weight * x * y, shift += turns[p].weight * y;
    }
    line.frequency += slope / spread, line.phase += shift / total;
    for (int p = 0; p < count; p++) scatter += turns[p].weight * pow(misfit(turns, p, &line), 2);
    line.scatter = sqrt(scatter / total);
    // Averaging shrinks only the error that is random. A turn too faint for the numbers leaves them
    // as they were, and the rounding of evenly spaced angles can lean one way for many rows.
    bool is_faint = fabs(line.phase) + fabs(line.frequency) * count < 30 * noise;
    double bias = is_faint ? 0.5 : line.scatter > 3 * noise ? 0.3 : 0;
    line.phase_error = fmax(line.scatter, noise) * fmax(sqrt(squares) / total, bias);
    line.frequency_error = line.phase_error / sqrt(spread / total);
    return line;
}

// Where a line is noise, or a coarse staircase of rounded angles, it says nothing.
static bool is_usable(const Line *line) { return line->scatter < 0.35 && line->frequency_error < 1; }

// How badly a first position explains the pairs' phases; infinite once that reaches `limit`.
// A few pairs may be far off, as rounding can tilt a line without scattering it.
static double cost_of_start(const Work *w, double start, double limit) {
    static const double FAR_OFF = 16;
    double cost = 0;
    int usable = 0, outliers = 0;
    for (const Line *line = w->lines + w->r->dims / 2; line-- > w->lines;) {
        if (!is_usable(line)) continue;
        double position = start + line->centre, miss = wrap(line->phase - line->frequency * position);
        double near = pow(line->phase_error, 2) + pow(line->frequency_error * line->centre, 2);
        double variance = near + pow(line->frequency_error * start, 2) + pow(1e-15 * position, 2);
        double z = miss * miss / (4 * variance); // errors are doubled, for safety
        usable++, outliers += z > FAR_OFF;
        if (outliers > w->r->dims / 16 || (cost += fmin(z, FAR_OFF)) >= limit) return INFINITY;
        cost += log(variance / near); // a vaguer prediction is a worse one
    }
    return 4 * outliers < usable ? cost : INFINITY;
}

// The one whole number that stands out as the first row's position.
static double find_start(const Work *w) {
    static const double MARGIN = 12; // by which the best must beat the next
    double best = INFINITY, second = INFINITY, found = NAN;
    for (int n = 0; n < 2 * MAX_START; n++) {
        int start = n % 2 ? (n + 1) / 2 : -n / 2;
        double cost = cost_of_start(w, start, best + MARGIN);
        second = fmin(second, fmax(cost, best));
        if (cost < best) best = cost, found = start;
    }
    return second < best + MARGIN ? NAN : found;
}

// With the start known, a line must pass through position 0, which pins its slope far better.
static void anchor(Line *line, double start) {
    double lever = start + line->centre, miss = wrap(line->phase - line->frequency * lever);
    double by_slope = pow(line->frequency_error, -2), by_phase = pow(lever / line->phase_error, 2);
    if (is_usable(line) && fabs(line->frequency_error * lever) < 0.5 && lever != 0) {
        line->frequency += miss / lever * by_phase / (by_slope + by_phase);
        line->frequency_error = 1 / sqrt(by_slope + by_phase);
    }
    line->phase = line->frequency * lever;
}

// Rounded angles scatter in proportion to their size; rounded numbers do not.
static double measure_angle_error(const Work *w) {
    double sum = 0;
    int count = 0;
    for (const Line *line = w->lines; line < w->lines + w->r->dims / 2; line++) {
        if (!is_usable(line) || line->scatter < 3 * w->noise || line->frequency == 0) continue;
        double size = fabs(line->frequency) * hypot(line->centre + (isnan(w->r->start) ? 0 : w->r->start),
                                                    w->r->positions / sqrt(12));
        sum += log(line->scatter / size), count++;
    }
    return count ? exp(sum / count) : 0;
}

static void fit_lines(Work *w) {
    Rotation *r = w->r;
    int pairs = r->dims / 2, moving = 0, vote = 0;
    for (int i = 0; i < pairs; i++) {
        const Line *line = &w->lines[i];
        w->lines[i] = fit_line(w->turns + (size_t)i * (size_t)r->positions, r->positions, w->noise);
        if (!is_usable(line) || fabs(line->frequency) < 10 * line->frequency_error ||
            fabs(line->frequency) * r->positions < 10 * line->scatter)
            continue;
        moving++, vote += line->frequency > 0 ? 1 : -1;
    }
    if (moving < max_int(1, pairs / 8) || r->positions < 3) return;
    r->outcome = ROPE;
    r->direction = vote < 0 ? -1 : 1;
    r->start = find_start(w);
    r->angle_error = measure_angle_error(w);
    for (int i = 0; i < pairs; i++) {
        if (!isnan(r->start)) anchor(&w->lines[i], r->start);
        r->frequencies[i] = w->lines[i].frequency * r->direction;
        r->errors[i] = is_usable(&w->lines[i]) ? w->lines[i].frequency_error : INFINITY;
    }
    r->residual = residual_of(w, true);
}

double frequency_tolerance(const Rotation *r, int pair) {
    // float32 frequencies are off by up to 2e-6; whoever rounds angles may round frequencies too.
    return 6 * r->errors[pair] +
           fabs(r->frequencies[pair]) * (3e-6 + (r->angle_error > 1e-5 ? 4 * r->angle_error : 0));
}

bool measure_rotation(Rotation *r, const Dump *dump, ph_error *err) {
    size_t total = 1, positions = dump->before.shape[dump->position_axis],
           head_dim = dump->before.shape[dump->dim_axis];
    for (int axis = 0; axis < dump->before.rank; axis++) total *= dump->before.shape[axis];
    if (total > MAX_ITEMS)
        return fail(err, PH_UNSUPPORTED,
                    "the arrays hold %zu numbers; the limit is %d, and one head is enough", total, MAX_ITEMS);
    *r = (Rotation){.outcome = NO_ROTATION,
                    .positions = (int)positions,
                    .head_dim = (int)head_dim,
                    .start = NAN,
                    .residual = NAN};
    if (head_dim < 2 || head_dim > PH_MAX_HEAD_DIM) return true;

    Arena arena = {0};
    Work w = {.r = r, .heads = total / positions / head_dim};
    bool ok =
        ALLOCATE(w.before, &arena, total, err) && ALLOCATE(w.after, &arena, total, err) &&
        ALLOCATE(w.turns, &arena, positions * head_dim / 2, err) &&
        ((gather(w.before, &dump->before, dump, w.heads) && gather(w.after, &dump->after, dump, w.heads)) ||
         fail(err, PH_FORMAT, "the arrays hold a NaN or an infinity"));
    if (ok) find_pairs(&w);
    if (ok && r->outcome == NO_PROGRESS) measure_turns(&w);
    if (ok && r->outcome == NO_PROGRESS) fit_lines(&w);
    arena_free(&arena);
    return ok;
}
