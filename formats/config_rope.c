// The RoPE settings of a config.json. transformers 4 has `rope_theta` and `rope_scaling`; version 5
// has both in `rope_parameters`, and nests that by layer type where there are two.
#include "formats/checkpoint.h"

#include <math.h>

// Every key that some variant reads. `finetuned` is a note that nothing reads.
static const char *const KEYS[] = {"rope_type",        "type",
                                   "rope_theta",       "partial_rotary_factor",
                                   "factor",           "original_max_position_embeddings",
                                   "attention_factor", "beta_fast",
                                   "beta_slow",        "truncate",
                                   "mscale",           "mscale_all_dim",
                                   "low_freq_factor",  "high_freq_factor",
                                   "short_factor",     "long_factor",
                                   "finetuned"};

typedef struct {
    Checkpoint *checkpoint;
    const Json *config, *inner; // the whole file, and this RoPE's own object (or NULL)
    ph_rope *rope;
    ph_rope_origin *origin;
    bool is_phi3;
} Source;

static bool check_keys(const Json *inner, ph_error *err) {
    if (inner && json_type(inner) != JSON_OBJECT)
        return fail(err, PH_FORMAT, "the RoPE settings are %.*s, but should be an object",
                    SHOW(json_source(inner)));
    JSON_EACH (key, inner) {
        bool is_known = json_type(key + 1) == JSON_NULL;
        for (int i = 0; i < COUNT(KEYS); i++) is_known = is_known || json_is(key, KEYS[i]);
        if (!is_known)
            return fail(err, PH_UNSUPPORTED, "the RoPE setting %.*s is not supported",
                        SHOW(json_source(key)));
    }
    return true;
}

static bool read_divisors(const double **out, const Source *s, const char *key, ph_error *err) {
    const Json *list = json_get(s->inner, key);
    double *divisors;
    if (json_type(list) != JSON_ARRAY || json_count(list) != (size_t)s->rope->dims / 2)
        return fail(err, PH_FORMAT, "%s has %zu entries, but %d pairs rotate", key, json_count(list),
                    s->rope->dims / 2);
    if (!ALLOCATE(divisors, &s->checkpoint->arena, s->rope->dims / 2, err)) return false;
    *out = divisors;
    JSON_EACH (item, list) *divisors++ = json_number(item);
    return true;
}

static bool read_yarn(const Source *s, ph_error *err) {
    ph_rope *rope = s->rope;
    double mscale = 0, all_dim = 0, growth = 0.1 * log(fmax(rope->factor, 1));
    if (!config_real(&rope->beta_fast, s->inner, "beta_fast", err) ||
        !config_real(&rope->beta_slow, s->inner, "beta_slow", err) ||
        !config_flag(&rope->truncate, s->inner, "truncate", err) ||
        !config_real(&mscale, s->inner, "mscale", err) ||
        !config_real(&all_dim, s->inner, "mscale_all_dim", err))
        return false;
    if (rope->amplitude == 0 && mscale != 0 && all_dim != 0)
        rope->amplitude = (1 + mscale * growth) / (1 + all_dim * growth);
    return true;
}

static bool read_scaling(const Source *s, const Json *type, ph_error *err) {
    ph_rope *rope = s->rope;
    const char *original = "original_max_position_embeddings";
    bool has_amplitude = rope->scaling == PH_ROPE_YARN || rope->scaling == PH_ROPE_LONGROPE;
    if (rope->scaling > PH_ROPE_DYNAMIC) { // the top level wins here, and Phi-3 always has a value there
        if (!config_int(&rope->original_length, s->inner, original, 1, MAX_LENGTH, err)) return false;
        if (s->is_phi3) rope->original_length = 4096;
        if (s->checkpoint->config.n_ropes == 1 &&
            !config_int(&rope->original_length, s->config, original, 1, MAX_LENGTH, err))
            return false;
    }
    if (!has_amplitude && !json_get(s->inner, "factor"))
        return fail(err, PH_FORMAT, "RoPE type %.*s needs a factor", SHOW(json_source(type)));
    rope->factor = (double)s->checkpoint->config.length / rope->original_length;
    if (!config_real(&rope->factor, s->inner, "factor", err)) return false;
    if (has_amplitude && !config_real(&rope->amplitude, s->inner, "attention_factor", err)) return false;

    switch (rope->scaling) {
    case PH_ROPE_YARN: return read_yarn(s, err);
    case PH_ROPE_LLAMA3:
        return config_real(&rope->low_turns, s->inner, "low_freq_factor", err) &&
               config_real(&rope->high_turns, s->inner, "high_freq_factor", err);
    case PH_ROPE_LONGROPE:
        return read_divisors(&rope->divisors, s, "short_factor", err) &&
               read_divisors(&rope->long_divisors, s, "long_factor", err);
    default: return true;
    }
}

// "proportional" pairs up the whole head, but only the fastest pairs turn.
static bool read_proportional(const Source *s, double share, ph_error *err) {
    double *divisors;
    if (!ALLOCATE(divisors, &s->checkpoint->arena, s->rope->dims / 2, err)) return false;
    for (int i = 0; i < s->rope->dims / 2; i++)
        divisors[i] = i < floor(share * s->rope->dims / 2) ? 1 : INFINITY;
    s->rope->divisors = divisors, s->rope->scaling = PH_ROPE_LINEAR;
    return config_real(&s->rope->factor, s->inner, "factor", err);
}

static bool read_one(const Source *s, const char *theta_key, ph_error *err) {
    ph_rope *rope = s->rope;
    double share = 1;
    if (!check_keys(s->inner, err) || !config_real(&rope->theta, s->config, theta_key, err)) return false;
    double outer_theta = rope->theta;
    if (!config_real(&rope->theta, s->inner, "rope_theta", err) ||
        !config_real(&share, s->config, "partial_rotary_factor", err) ||
        !config_real(&share, s->inner, "partial_rotary_factor", err))
        return false;
    if (json_get(s->config, theta_key) || json_get(s->inner, "rope_theta")) s->origin->theta = PH_FROM_FILE;
    if (json_get(s->config, theta_key) && outer_theta != rope->theta)
        s->origin->overruled_theta = outer_theta;
    if (!(share > 0 && share <= 1))
        return fail(err, PH_FORMAT, "partial_rotary_factor is %g, but should be in (0, 1]", share);

    const Json *type =
        json_get(s->inner, "rope_type") ? json_get(s->inner, "rope_type") : json_get(s->inner, "type");
    if (type) s->origin->scaling = PH_FROM_FILE;
    if (json_is(type, "proportional")) return read_proportional(s, share, err);
    if (share != 1 && !s->is_phi3)
        return fail(err, PH_UNSUPPORTED,
                    "partial_rotary_factor is %g, but transformers applies that to phi3 alone; "
                    "remove it if whole heads should rotate",
                    share);
    if (share != 1) rope->dims = (int)(rope->dims * share), s->origin->dims = PH_FROM_FILE;
    if (!type && json_get(s->inner, "factor"))
        return fail(err, PH_FORMAT, "the RoPE settings have a factor, but no rope_type");

    while (type && !json_is(type, ph_rope_scaling_name(rope->scaling)) &&
           ++rope->scaling < PH_ROPE_SCALINGS) {
    }
    if (s->is_phi3 && (json_is(type, "su") || json_is(type, "yarn"))) rope->scaling = PH_ROPE_LONGROPE;
    if (rope->scaling == PH_ROPE_SCALINGS)
        return fail(err, PH_UNSUPPORTED,
                    "RoPE type %.*s is not supported; default, linear, dynamic, yarn, llama3, "
                    "longrope and proportional are",
                    SHOW(json_source(type)));
    return rope->scaling == PH_ROPE_DEFAULT || read_scaling(s, type, err);
}

bool read_rope_config(Checkpoint *checkpoint, const Json *config, ph_error *err) {
    ph_config *c = &checkpoint->config;
    const Json *old = json_get(config, "rope_scaling"), *new = json_get(config, "rope_parameters");
    if (json_type(old) == JSON_OBJECT && !json_count(old)) old = NULL;
    Source full = {checkpoint,          config,
                   old ? old : new,     &c->ropes[0],
                   &c->rope_origins[0], strcmp(c->family, "phi3") == 0};
    if (c->n_ropes == 1) return read_one(&full, "rope_theta", err);

    Source sliding = {checkpoint,          config, json_get(new, "sliding_attention"), &c->ropes[1],
                      &c->rope_origins[1], false};
    if (json_get(new, "full_attention") || sliding.inner) {
        if (old)
            return fail(err, PH_FORMAT, "rope_scaling and a nested rope_parameters are both given; keep one");
        full.inner = json_get(new, "full_attention");
    }
    return read_one(&full, "rope_theta", err) && read_one(&sliding, "rope_local_base_freq", err);
}
