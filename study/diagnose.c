// diagnose: what did someone's own RoPE code do to q or k, and is that what the model needs?
#include "study/diagnose.h"

#include "commands/job.h"
#include "study/reference.h"

#include <math.h>
#include <stdarg.h>

typedef struct {
    Job *job;
    Dump dump;
    Rotation rotation;
    Variant variant;
    int n_findings, n_differences;
    char findings[16][320];
} Diagnosis;

PRINTF_LIKE(3, 4) static void find(Diagnosis *d, bool is_difference, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(d->findings[d->n_findings++], sizeof *d->findings, format, arguments);
    va_end(arguments);
    d->n_differences += is_difference;
}

// ---- Axes

static bool read_layout(Dump *dump, const char *layout, ph_error *err) {
    int rank = dump->before.rank, axis = 0;
    if (rank < 2)
        return fail(err, PH_FORMAT, "the arrays have %d axes, but need positions and dim at least", rank);
    // By default [batch,] positions, [heads,] dim. Three axes that start with 1 are a batch of one head.
    dump->dim_axis = rank - 1,
    dump->position_axis = rank == 2 || (rank == 3 && dump->before.shape[0] > 1) ? 0 : max_int(1, rank - 3);
    if (!layout) return true;

    dump->dim_axis = dump->position_axis = -1;
    for (const char *at = layout; *at; at += strspn(at, ", "), axis++) {
        Span name = {at, strcspn(at, ", ")};
        int *role = span_is(name, "positions")                          ? &dump->position_axis
                    : span_is(name, "dim") || span_is(name, "head_dim") ? &dump->dim_axis
                                                                        : NULL;
        if (role ? *role >= 0 : !span_is(name, "batch") && !span_is(name, "heads"))
            return fail(err, PH_ARGUMENT,
                        "--layout names batch, heads, positions and dim, the last two once; not \"%s\"",
                        layout);
        if (role) *role = axis;
        at += name.size;
    }
    if (dump->dim_axis < 0 || dump->position_axis < 0 || (axis != rank && axis != rank - 1))
        return fail(err, PH_ARGUMENT, "--layout \"%s\" must name positions and dim among the arrays' %d axes",
                    layout, rank);
    dump->dim_axis += rank - axis, dump->position_axis += rank - axis; // a leading batch axis may go unnamed
    return true;
}

static bool try_other_axes(Diagnosis *d, bool *found) {
    Dump other = d->dump;
    int rank = other.before.rank;
    for (other.dim_axis = rank - 1; other.dim_axis >= 0; other.dim_axis--)
        for (other.position_axis = 0; other.position_axis < rank; other.position_axis++) {
            Rotation rotation;
            if (other.position_axis == other.dim_axis || other.before.shape[other.position_axis] < 3)
                continue;
            if (!measure_rotation(&rotation, &other, d->job->err)) return false;
            if (rotation.outcome != ROPE) continue;
            char layout[96] = "";
            for (int axis = 0, length = 0; axis < rank; axis++)
                length += snprintf(layout + length, sizeof layout - (size_t)length, "%s%s", axis ? "," : "",
                                   axis == other.position_axis ? "positions"
                                   : axis == other.dim_axis    ? "dim"
                                   : axis == 0 && rank > 3     ? "batch"
                                                               : "heads");
            find(d, true, "the axes look swapped: this is RoPE if read with --layout %s", layout);
            return *found = true;
        }
    return true;
}

// ---- Findings

static const char *pairs_text(char text[48], ph_pairing pairing, int dims) {
    snprintf(text, 48, "(0,%d), (%d,%d)...", pair_dim(pairing, dims, 0, 1), pair_dim(pairing, dims, 1, 0),
             pair_dim(pairing, dims, 1, 1));
    return text;
}

static const char *angle_type(const Rotation *r) {
    return r->angle_error > 2e-2 || r->angle_error < 1e-12 ? NULL
           : r->angle_error > 7e-4                         ? "bf16"
           : r->angle_error > 1e-5                         ? "f16"
                                                           : "f32";
}

static double offset_of(const Diagnosis *d) { return d->rotation.start - d->job->options.first_position; }

static bool describe_failure(Diagnosis *d) {
    const Rotation *r = &d->rotation;
    bool is_swapped = false;
    if (r->outcome != UNCHANGED && !try_other_axes(d, &is_swapped)) return false;
    if (is_swapped)
        d->rotation.outcome = NO_ROTATION;
    else if (r->outcome == UNCHANGED)
        find(d, true,
             "AFTER equals BEFORE, so nothing was rotated; if your code rotates in place, copy the array "
             "first");
    else if (r->outcome == NO_ROTATION)
        find(d, true,
             "this is not a rotation: under neither pairing does each pair keep its length and turn alike in "
             "every head; "
             "check the signs of the sin terms, that cos and sin are laid out as the pairs are, and that "
             "both files hold the same tensor");
    else if (r->positions < 3)
        find(d, true, "%d positions are too few to tell frequencies from an offset; dump 64 or more",
             r->positions);
    else
        find(d, true,
             "pairs rotate, but their angles do not grow evenly from row to row; rows must be consecutive "
             "positions");
    return true;
}

static void describe(Diagnosis *d) {
    const Rotation *r = &d->rotation;
    const Variant *v = &d->variant;
    const char *angles = angle_type(r);
    int lost = 0;
    for (int i = 0; i < r->dims / 2; i++) lost += isinf(r->errors[i]) != 0;
    if (angles && r->angle_error > 1e-5)
        find(d, true,
             "the angles were rounded to low precision (%s), which ruins distant positions; compute position "
             "* frequency in float32 or better",
             angles);
    else if (r->angle_error > 2e-2 || lost)
        find(d, true,
             "the angles stray from position * frequency, and %d pairs cannot be measured; rows must be "
             "consecutive positions",
             lost);
    if (!r->dims_are_sure)
        find(d, false,
             "cannot tell the rotated width, and so theta: slower pairs may turn by too little to show; dump "
             "later positions, or in float32");
    if (isnan(r->start))
        find(
            d, false,
            "cannot tell the position offset: no single whole number stands out as the first row's position");
    if (!v->scaling)
        find(d, false,
             "cannot tell the scaling: too few pairs are measured well enough to separate the variants");
    if (v->scaling && strcmp(v->scaling, "per_pair") == 0)
        find(d, false,
             "the frequencies follow no formula, as with LongRoPE's lists, so the data cannot tell theta or "
             "a factor");
    else if (v->scaling && r->dims_are_sure && (isnan(v->theta) || isnan(v->factor)))
        find(d, false, "cannot tell %s: a range of values fits equally well",
             isnan(v->theta) ? "theta" : "the scaling factor");
    if (fabs(v->factor * M_PI / 180 - 1) < 0.01)
        find(d, true, "every frequency is 180 / pi times too low: radians were treated as degrees");
}

static void compare_frequencies(Diagnosis *d, const ph_rope *rope) {
    const Rotation *r = &d->rotation;
    const Variant *v = &d->variant;
    Rotation needed = *r;
    ph_rope_frequencies(needed.frequencies, rope, (int64_t)d->job->options.first_position + r->positions);
    int worst = 0, wrong = 0;
    double highest = 0;
    for (int i = 0; i < min_int(r->dims, rope->dims) / 2; i++) {
        double miss = fabs(r->frequencies[i] - needed.frequencies[i]) / frequency_tolerance(r, i);
        wrong += miss > 1.5;
        if (miss > highest) highest = miss, worst = i;
    }
    if (!wrong) return;

    // Dynamic NTK past its trained length is plain RoPE with another theta.
    bool is_dynamic = rope->scaling == PH_ROPE_DYNAMIC && rope->dims > 2;
    double theta = is_dynamic ? pow(needed.frequencies[1], -rope->dims / 2.0) : rope->theta;
    const char *scaling = rope->divisors ? "per_pair"
                          : is_dynamic   ? "default"
                                         : ph_rope_scaling_name(rope->scaling);
    if (fabs(v->theta / theta - 1) > 0.02)
        find(d, true, "your theta is %.9g; this model needs %.9g", v->theta, theta);
    if (v->scaling && strcmp(v->scaling, scaling) != 0)
        find(d, true, "your scaling is %s; this model needs %s", v->scaling,
             rope->scaling ? ph_rope_scaling_name(rope->scaling) : scaling);
    else if (!is_dynamic && fabs(v->factor / rope->factor - 1) > 0.02)
        find(d, true, "your scaling factor is %.9g; this model needs %.9g", v->factor, rope->factor);
    find(d, true,
         "%d of %d frequencies differ; pair %d turns by %.6g radians a position, and this model needs %.6g",
         wrong, r->dims / 2, worst, r->frequencies[worst], needed.frequencies[worst]);
}

static void compare(Diagnosis *d, const ph_rope *rope) {
    const Rotation *r = &d->rotation;
    char yours[48], its[48];
    if (r->head_dim != d->job->config->head_dim)
        return find(d, true, "your heads have %d dimensions; this model's have %d", r->head_dim,
                    d->job->config->head_dim);
    if (r->pairing != rope->pairing && rope->dims > 2)
        find(d, true, "you rotate pairs %s; this model needs %s", pairs_text(yours, r->pairing, r->dims),
             pairs_text(its, rope->pairing, rope->dims));
    if (r->direction < 0)
        find(d, true,
             "you rotate clockwise, by -position * frequency; this model needs the opposite sign of sin");
    if (r->dims_are_sure ? r->dims != rope->dims : r->dims > rope->dims)
        find(d, true, "you rotate %d dimensions of each head; this model needs %d", r->dims, rope->dims);
    if (fabs(offset_of(d)) > 0)
        find(d, true, "your first row is at position %.0f, not %d; --first-position says where it should be",
             r->start, d->job->options.first_position);
    if (fabs(r->amplitude - ph_rope_amplitude(rope)) > 2 * r->amplitude_error + 1e-6)
        find(d, true, "you scale by an amplitude of %.6g; this model needs %.6g", r->amplitude,
             ph_rope_amplitude(rope));
    compare_frequencies(d, rope);
}

// Without --layer, a model with two RoPEs is compared by the one that fits better.
static bool compare_with_model(Diagnosis *d) {
    const Job *job = d->job;
    int layer = job->options.layer;
    if (layer >= job->config->n_layers)
        return fail(job->err, PH_ARGUMENT, "--layer %d: the model has layers 0 to %d", layer,
                    job->config->n_layers - 1);
    if (layer != ABSENT && job->config->layers[layer].rope < 0) {
        d->n_differences = 0;
        if (d->rotation.outcome != UNCHANGED)
            find(d, true, "layer %d of this model does not rotate at all", layer);
        return true;
    }
    Diagnosis start = *d;
    for (int i = 0, tried = 0; d->rotation.outcome == ROPE && i < job->config->n_ropes; i++) {
        if (layer != ABSENT && job->config->layers[layer].rope != i) continue;
        Diagnosis attempt = start;
        compare(&attempt, &job->ropes[i]);
        if (!tried++ || attempt.n_differences < d->n_differences) *d = attempt;
    }
    return true;
}

// ---- Reports

static void print_json_name(const char *key, const char *name) {
    printf(name ? "\"%s\": \"%s\"" : "\"%s\": null", key, name);
}

static void print_json(const Diagnosis *d) {
    const Rotation *r = &d->rotation;
    bool is_rope = r->outcome == ROPE, turns = r->outcome >= NO_PROGRESS;
    double frequencies[PH_MAX_PAIRS];
    for (int i = 0; i < r->dims / 2 && is_rope; i++)
        frequencies[i] = isinf(r->errors[i]) ? NAN : r->frequencies[i];
    printf("{\"is_rotation\": %s, ", turns ? "true" : "false"),
        print_json_name("pairing", turns ? pairing_name(r->pairing) : NULL);
    print_json_field(stdout, "direction", is_rope ? (double)r->direction : NAN);
    print_json_field(stdout, "rotated_dims", turns && r->dims_are_sure ? (double)r->dims : NAN),
        print_json_field(stdout, "theta", d->variant.theta);
    printf(", \"scaling\": {"), print_json_name("type", d->variant.scaling),
        print_json_field(stdout, "factor", d->variant.factor), putchar('}');
    print_json_field(stdout, "position_offset", offset_of(d)),
        print_json_field(stdout, "amplitude", turns ? r->amplitude : NAN);
    printf(", "), print_json_name("angle_precision", angle_type(r));
    printf(", \"frequencies\": "),
        is_rope ? print_json_numbers(stdout, frequencies, r->dims / 2) : (void)printf("null");
    print_json_field(stdout, "residual", r->residual), printf(", \"findings\": [");
    for (int i = 0; i < d->n_findings; i++)
        fputs(i ? ", " : "", stdout), json_write_string(stdout, span_of(d->findings[i]));
    printf("], \"matches_model\": %s}\n", !d->job->model ? "null" : d->n_differences ? "false" : "true");
}

static void print_value(const char *label, double value) {
    isnan(value) ? printf("%-14s unknown\n", label) : printf("%-14s %.9g\n", label, value);
}

static void print_table(const Diagnosis *d) {
    const Rotation *r = &d->rotation;
    char pairs[48];
    if (r->outcome >= NO_PROGRESS)
        printf("pairing        %s: %s\n", pairing_name(r->pairing), pairs_text(pairs, r->pairing, r->dims));
    if (r->outcome == ROPE) {
        printf("direction      %s\n", r->direction > 0 ? "1 (the usual)" : "-1 (clockwise)");
        print_value("rotated dims", r->dims_are_sure ? (double)r->dims : NAN),
            print_value("theta", d->variant.theta);
        printf("scaling        %s\n", d->variant.scaling ? d->variant.scaling : "unknown"),
            print_value("factor", d->variant.factor);
        print_value("offset", offset_of(d)), print_value("amplitude", r->amplitude);
        printf("angles         %s\nresidual       %.1e\n",
               angle_type(r) ? angle_type(r) : "no rounding shows", r->residual);
    }
    if (r->outcome >= NO_PROGRESS && (d->n_findings || d->job->model)) putchar('\n');
    for (int i = 0; i < d->n_findings; i++) printf("- %s\n", d->findings[i]);
    if (d->job->model && !d->n_differences) puts("This is what the model needs.");
}

static bool examine(Diagnosis *d, Span files[2]) {
    Job *job = d->job;
    const Options *o = &job->options;
    Npy *arrays[] = {&d->dump.before, &d->dump.after};
    for (int i = 0; i < 2; i++)
        if (!file_map(&files[i], o->paths[i], job->err) || !npy_parse(arrays[i], files[i], job->err))
            return blame(job->err, o->paths[i]);
    if (arrays[0]->rank != arrays[1]->rank ||
        memcmp(arrays[0]->shape, arrays[1]->shape, sizeof arrays[0]->shape) != 0)
        return fail(
            job->err, PH_FORMAT,
            "%s and %s differ in shape; dump the same tensor before and after, without a transpose between",
            o->paths[0], o->paths[1]);
    if (!o->model && (o->theta > 0 || o->pairing || o->scaling || o->layer != ABSENT))
        return fail(job->err, PH_ARGUMENT, "--layer and the --rope options need --model");
    if ((o->model && !job_load(job, o->model)) || !read_layout(&d->dump, o->layout, job->err) ||
        !measure_rotation(&d->rotation, &d->dump, job->err))
        return false;

    if (d->rotation.outcome == ROPE) d->variant = identify_variant(&d->rotation), describe(d);
    return (d->rotation.outcome == ROPE || describe_failure(d)) && (!o->model || compare_with_model(d));
}

bool diagnose(Job *job) {
    Span files[2] = {{0}};
    Diagnosis d = {.job = job, .variant = {NULL, NAN, NAN}};
    bool ok = examine(&d, files);
    if (ok) job->options.json ? print_json(&d) : print_table(&d);
    job->found_fault = job->model && d.n_differences;
    file_unmap(&files[0]), file_unmap(&files[1]);
    return ok;
}
