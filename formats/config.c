// A Hugging Face config.json, read as transformers reads it. Keys that transformers does not know
// are harmless, as it ignores them too; those that it knows and Phasor cannot honour are refused.
#include "formats/checkpoint.h"

#include <math.h>

static bool wrong(const Json *value, const char *key, const char *wanted, ph_error *err) {
    return fail(err, PH_FORMAT, "%s is %.*s, but should be %s", key, SHOW(json_source(value)), wanted);
}

bool config_real(double *out, const Json *object, const char *key, ph_error *err) {
    const Json *value = json_get(object, key);
    if (value) *out = json_number(value);
    return !value || isfinite(*out) || wrong(value, key, "a number", err);
}

bool config_int(int *out, const Json *object, const char *key, int low, int high, ph_error *err) {
    double value = NAN;
    return !json_get(object, key) ||
           (config_real(&value, object, key, err) && whole_number(out, value, key, low, high, err));
}

bool config_flag(bool *out, const Json *object, const char *key, ph_error *err) {
    const Json *value = json_get(object, key);
    if (value) *out = json_true(value);
    return !value || json_type(value) == JSON_BOOL || wrong(value, key, "true or false", err);
}

static bool required_int(int *out, const Json *config, const char *key, int high, ph_error *err) {
    if (!json_get(config, key)) return fail(err, PH_FORMAT, "%s is missing", key);
    return config_int(out, config, key, 1, high, err);
}

static bool is_family(const Checkpoint *checkpoint, const char *prefix) {
    return span_starts(span_of(checkpoint->family->name), prefix);
}

static bool refuse_extras(const Checkpoint *checkpoint, const Json *config, ph_error *err) {
    static const char *const OFF_ONLY[] = {"quantization_config", "use_bidirectional_attention",
                                           "rope_interleaved", "per_layer_config"};
    for (int i = 0; i < COUNT(OFF_ONLY); i++) {
        const Json *value = json_get(config, OFF_ONLY[i]);
        if (json_true(value) || json_count(value))
            return fail(err, PH_UNSUPPORTED, "%s is not supported", OFF_ONLY[i]);
    }
    if (json_get(config, "is_causal") && !json_true(json_get(config, "is_causal")))
        return fail(err, PH_UNSUPPORTED, "is_causal must be true");
    return checkpoint->family->gemma || !json_get(config, "final_logit_softcapping") ||
           fail(err, PH_UNSUPPORTED, "final_logit_softcapping is supported for gemma3_text only");
}

static bool read_sizes(Checkpoint *checkpoint, const Json *config, ph_error *err) {
    ph_config *c = &checkpoint->config;
    const Family *family = checkpoint->family;
    if (!required_int(&c->dim, config, "hidden_size", MAX_WIDTH, err) ||
        !required_int(&c->hidden_dim, config, "intermediate_size", MAX_WIDTH, err) ||
        !required_int(&c->n_layers, config, "num_hidden_layers", MAX_LAYERS, err) ||
        !required_int(&c->n_heads, config, "num_attention_heads", MAX_HEADS, err) ||
        !required_int(&c->vocab_size, config, "vocab_size", MAX_VOCAB, err))
        return false;
    c->n_kv_heads =
        family->n_kv_heads && !json_find(config, "num_key_value_heads") ? family->n_kv_heads : c->n_heads;
    c->head_dim = family->head_dim, c->length = family->length, c->tied = family->tied;
    return config_int(&c->n_kv_heads, config, "num_key_value_heads", 1, MAX_HEADS, err) &&
           config_int(&c->head_dim, config, "head_dim", 1, PH_MAX_HEAD_DIM, err) &&
           config_int(&c->length, config, "max_position_embeddings", 1, MAX_LENGTH, err) &&
           config_flag(&c->tied, config, "tie_word_embeddings", err);
}

static bool read_arithmetic(Checkpoint *checkpoint, const Json *config, ph_error *err) {
    ph_config *c = &checkpoint->config;
    double epsilon = checkpoint->family->epsilon, cap = 0, scalar = 256;
    bool attention_bias = false, mlp_bias = false;
    if (!config_real(&epsilon, config, "rms_norm_eps", err) ||
        !config_real(&cap, config, "final_logit_softcapping", err) ||
        !config_real(&scalar, config, "query_pre_attn_scalar", err) ||
        !config_flag(&attention_bias, config, "attention_bias", err) ||
        !config_flag(&mlp_bias, config, "mlp_bias", err))
        return false;
    c->norm_epsilon = (float)epsilon, c->logit_cap = (float)cap;
    if (checkpoint->family->gemma) c->score_scale = (float)(1 / sqrt(scalar)), checkpoint->norm_offset = 1;
    if (attention_bias && !checkpoint->family->qkv_bias)
        checkpoint->needs_bias |= 1 << PH_QUERY | 1 << PH_KEY | 1 << PH_VALUE | 1 << PH_OUT;
    if (mlp_bias) checkpoint->needs_bias |= 1 << PH_GATE | 1 << PH_UP | 1 << PH_DOWN;

    const char *key = checkpoint->family->gemma ? "hidden_activation" : "hidden_act";
    const Json *activation = json_get(config, key);
    if (activation) c->gelu = json_is(activation, "gelu_pytorch_tanh") || json_is(activation, "gelu_new");
    if (!activation || c->gelu || json_is(activation, "silu") || json_is(activation, "swish")) return true;
    return fail(err, PH_UNSUPPORTED, "%s %.*s is not supported; silu and gelu_pytorch_tanh are", key,
                SHOW(json_source(activation)));
}

// A list with a plain value for each layer, or NULL.
static bool layer_list(const Json **list, const Json *config, const char *key, int n_layers, ph_error *err) {
    *list = json_get(config, key);
    if (!*list || (json_type(*list) == JSON_ARRAY && json_count(*list) >= (size_t)n_layers &&
                   (*list)->extent == json_count(*list) + 1))
        return true;
    return wrong(*list, key, "a list with an entry for each layer", err);
}

// Which layers slide, and which rotate.
static bool read_layers(Checkpoint *checkpoint, const Json *config, ph_error *err) {
    const Family *family = checkpoint->family;
    int n_layers = checkpoint->config.n_layers,
        window = json_find(config, "sliding_window") ? 0 : family->window;
    int first_sliding = 28, full_every = family->full_every, unrotated_every = family->unrotated_every;
    bool is_qwen = is_family(checkpoint, "qwen"), use_window = !is_qwen && !unrotated_every;
    const Json *types = NULL, *rotates = NULL;
    if (is_family(checkpoint, "llama")) return true;
    if (!config_int(&window, config, "sliding_window", 0, MAX_LENGTH, err) ||
        (!use_window && !config_flag(&use_window, config, "use_sliding_window", err)) ||
        !config_int(&first_sliding, config, "max_window_layers", 0, MAX_LENGTH, err) ||
        (full_every && !config_int(&full_every, config, "sliding_window_pattern", 1, MAX_LENGTH, err)) ||
        (unrotated_every &&
         !config_int(&unrotated_every, config, "no_rope_layer_interval", 1, MAX_LENGTH, err)) ||
        (unrotated_every && !layer_list(&rotates, config, "no_rope_layers", n_layers, err)) ||
        (!is_family(checkpoint, "phi3") && !layer_list(&types, config, "layer_types", n_layers, err)))
        return false;

    for (int l = 0; l < n_layers; l++) {
        bool is_unrotated = unrotated_every && (l + 1) % unrotated_every == 0;
        if (rotates)
            is_unrotated =
                !json_true(rotates + 1 + l) && !(json_number(rotates + 1 + l) > 0); // 1 means RoPE on
        bool slides = full_every        ? (l + 1) % full_every != 0
                      : unrotated_every ? use_window && is_unrotated
                                        : use_window && (!is_qwen || l >= first_sliding);
        if (types) slides = json_is(types + 1 + l, "sliding_attention");
        if (types && !slides && !json_is(types + 1 + l, "full_attention"))
            return wrong(types + 1 + l, "an entry of layer_types", "full_attention or sliding_attention",
                         err);
        checkpoint->layers[l].window = slides && (use_window || !is_qwen) ? window : 0;
        checkpoint->layers[l].rope = is_unrotated ? -1 : full_every && slides;
    }
    return true;
}

bool read_end_ids(Checkpoint *checkpoint, const Json *config, ph_error *err) {
    ph_config *c = &checkpoint->config;
    const Json *ids = json_get(config, "eos_token_id");
    bool is_list = json_type(ids) == JSON_ARRAY;
    for (const Json *id = is_list ? json_next(ids, NULL) : ids; id;
         id = is_list ? json_next(ids, id) : NULL) {
        int64_t value;
        if (!json_integer(&value, id, -1, MAX_VOCAB) || c->n_end_ids == PH_MAX_END_IDS)
            return wrong(ids, "eos_token_id", "an id, or a list of up to 8", err);
        c->end_ids[c->n_end_ids++] = (int32_t)value;
    }
    return true;
}

bool read_config(Checkpoint *checkpoint, const Json *config, ph_error *err) {
    const Json *type = json_get(config, "model_type");
    if (!type) return fail(err, PH_FORMAT, "model_type is missing");
    Span name = json_string(&checkpoint->arena, type, err);
    return name.data && choose_family(checkpoint, name, HUGGING_FACE, err) &&
           refuse_extras(checkpoint, config, err) && read_sizes(checkpoint, config, err) &&
           shape_model(checkpoint, PH_HALVES, 0, err) && read_arithmetic(checkpoint, config, err) &&
           read_layers(checkpoint, config, err) && read_rope_config(checkpoint, config, err) &&
           read_end_ids(checkpoint, config, err);
}
