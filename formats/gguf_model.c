// A model in a GGUF file. Each key under the architecture's name is read, or the file is refused.
#include "formats/checkpoint.h"
#include "formats/gguf.h"

#include <math.h>

typedef struct {
    Checkpoint *checkpoint;
    Gguf gguf;
    bool *was_read; // [gguf.n_values]
    Matrix divisors, long_divisors;
} Source;

static const GgufValue *setting(Source *s, const char *name) {
    char key[96];
    snprintf(key, sizeof key, "%s.%s", s->checkpoint->family->gguf_name, name);
    const GgufValue *value = gguf_find(&s->gguf, key);
    if (value) s->was_read[value - s->gguf.values] = true;
    return value;
}

// NaN, which every check refuses, for a string or for a list with different values by layer.
static double number(Source *s, const char *name, double fallback) {
    const GgufValue *value = setting(s, name);
    for (uint64_t i = 1; value && i < value->count; i++)
        if (gguf_number(value, i) != gguf_number(value, 0)) return NAN;
    return value ? gguf_number(value, 0) : fallback;
}

static bool size(int *out, Source *s, const char *name, double fallback, int high, ph_error *err) {
    return whole_number(out, number(s, name, fallback), name, fallback == 0 ? 0 : 1, high, err);
}

static bool read_sizes(Source *s, ph_error *err) {
    Checkpoint *checkpoint = s->checkpoint;
    ph_config *c = &checkpoint->config;
    int window;
    if (!size(&c->dim, s, "embedding_length", NAN, MAX_WIDTH, err) ||
        !size(&c->hidden_dim, s, "feed_forward_length", NAN, MAX_WIDTH, err) ||
        !size(&c->n_layers, s, "block_count", NAN, MAX_LAYERS, err) ||
        !size(&c->length, s, "context_length", NAN, MAX_LENGTH, err) ||
        !size(&c->n_heads, s, "attention.head_count", NAN, MAX_HEADS, err) ||
        !size(&c->n_kv_heads, s, "attention.head_count_kv", c->n_heads, MAX_HEADS, err) ||
        !size(&c->head_dim, s, "attention.key_length", 0, PH_MAX_HEAD_DIM, err) ||
        !size(&window, s, "attention.sliding_window", 0, MAX_LENGTH, err) ||
        !shape_model(checkpoint, checkpoint->family->gguf_pairing, window, err))
        return false;
    c->norm_epsilon = (float)number(s, "attention.layer_norm_rms_epsilon", checkpoint->family->epsilon);
    c->logit_cap = (float)number(s, "final_logit_softcapping", 0);
    if (checkpoint->family->gemma && c->n_layers == 62) // the 27B model; GGUF has no key for this
        c->score_scale = sqrtf((float)c->n_heads / (float)c->dim);
    double scale = number(s, "attention.scale", 0);
    if (scale != 0) c->score_scale = (float)scale;

    const GgufValue *pattern =
        checkpoint->family->full_every ? setting(s, "attention.sliding_window_pattern") : NULL;
    for (int l = 0; pattern && l < c->n_layers; l++) {
        double slides =
            pattern->is_array ? gguf_number(pattern, (uint64_t)l) : fmod(l + 1, gguf_number(pattern, 0));
        if (isnan(slides)) return fail(err, PH_FORMAT, "sliding_window_pattern says nothing of layer %d", l);
        checkpoint->layers[l] = (ph_layer_config){.rope = slides != 0, .window = slides != 0 ? window : 0};
    }
    return true;
}

// ---- Tensors

// | name | rank [4] | sizes, row length first [8 each] | type [4] | offset into the data [8] |
static bool read_entry(Span *name, Matrix *matrix, uint64_t *offset, Reader *list, ph_error *err) {
    *name = gguf_read_string(list);
    uint64_t rank = read_uint(list, 4), sizes[2] = {1, 1};
    bool is_plain = rank >= 1 && rank <= 4;
    for (uint64_t i = 0; is_plain && i < rank; i++) {
        uint64_t length = read_uint(list, 8);
        is_plain = length >= 1 && length <= (i < 2 ? MAX_VOCAB : 1);
        if (i < 2) sizes[i] = length;
    }
    int64_t id = (int64_t)read_uint(list, 4);
    *offset = read_uint(list, 8);
    if (!reader_ok(list, err)) return false;
    if (!is_plain)
        return fail(err, PH_UNSUPPORTED, "tensor %.*s is no vector or matrix of a model", SHOW(*name));

    *matrix = (Matrix){.rows = (int)sizes[1], .cols = (int)sizes[0]};
    while (matrix->type < TYPES && LAYOUTS[matrix->type].gguf_id != id) matrix->type++;
    if (matrix->type == TYPES) {
        static const char *const OTHERS[] = {
            [9] = "Q8_1", "Q2_K",         "Q3_K",  [15] = "Q8_K",  "IQ2_XXS", "IQ2_XS",      "IQ3_XXS",
            "IQ1_S",      [21] = "IQ3_S", "IQ2_S", "IQ4_XS",       "I8",      "I16",         "I32",
            "I64",        "F64",          "IQ1_M", [34] = "TQ1_0", "TQ2_0",   [39] = "MXFP4"};
        return fail(err, PH_UNSUPPORTED,
                    "tensor %.*s has type %u (%s), which is not supported; try a Q8_0, Q4_0, "
                    "Q4_K_M, Q5_K_M or Q6_K file",
                    SHOW(*name), (unsigned)id, id < COUNT(OTHERS) && OTHERS[id] ? OTHERS[id] : "unknown");
    }
    if (matrix->cols % LAYOUTS[matrix->type].columns == 0) return true;
    return fail(err, PH_FORMAT, "tensor %.*s has rows of %d, which are no whole number of %s blocks",
                SHOW(*name), matrix->cols, LAYOUTS[matrix->type].name);
}

static bool read_tensors(Source *s, ph_error *err) {
    ph_config *c = &s->checkpoint->config;
    Span name;
    Matrix matrix;
    uint64_t offset;
    Reader data = s->gguf.tensors, list = data;
    for (size_t i = 0; i < s->gguf.n_tensors; i++)
        if (!read_entry(&name, &matrix, &offset, &data, err)) return false;
    int alignment = 32;
    const GgufValue *given = gguf_find(&s->gguf, "general.alignment");
    if (given && !whole_number(&alignment, gguf_number(given, 0), "general.alignment", 1, 1 << 30, err))
        return false;
    data.at = (data.at + (uint64_t)alignment - 1) / (uint64_t)alignment * (uint64_t)alignment;

    Reader furthest = list;
    c->tied = true;
    for (size_t i = 0; i < s->gguf.n_tensors; i++) {
        if (!read_entry(&name, &matrix, &offset, &list, err)) return false;
        Reader reader = data;
        read_bytes(&reader, offset, 1);
        matrix.data = (const uint8_t *)read_bytes(&reader, 1, matrix_bytes(&matrix)).data;
        if (reader.at > furthest.at) furthest = reader;
        if (span_is(name, "token_embd.weight")) c->vocab_size = matrix.rows;
        if (span_is(name, "rope_freqs.weight") || span_is(name, "rope_factors_short.weight"))
            s->divisors = matrix;
        else if (span_is(name, "rope_factors_long.weight"))
            s->long_divisors = matrix;
        else if (!add_tensor(s->checkpoint, name, GGUF, matrix, err))
            return false;
    }
    return reader_ok(&furthest, err) &&
           (c->vocab_size || fail(err, PH_FORMAT, "tensor token_embd.weight is missing"));
}

// ---- RoPE

static bool read_divisors(const double **out, Source *s, const Matrix *matrix, ph_error *err) {
    int pairs = s->checkpoint->config.ropes[0].dims / 2;
    double *divisors;
    if (!matrix->data) return true;
    if (matrix->type != F32 || matrix->rows != 1 || matrix->cols != pairs)
        return fail(err, PH_FORMAT,
                    "the RoPE factors are %d x %d %s, but should be %d f32, one for each pair", matrix->rows,
                    matrix->cols, LAYOUTS[matrix->type].name, pairs);
    if (!ALLOCATE(divisors, &s->checkpoint->arena, pairs, err)) return false;
    Reader reader = {{(const char *)matrix->data, matrix_bytes(matrix)}, 0};
    for (int i = 0; i < pairs; i++) divisors[i] = read_float(&reader);
    *out = divisors;
    return true;
}

static bool read_scaling(Source *s, ph_rope *rope, ph_error *err) {
    const GgufValue *given = setting(s, "rope.scaling.type");
    Span type = given ? gguf_string(given) : span_of("linear");
    double factor = number(s, "rope.scaling.factor", number(s, "rope.scale_linear", 0));
    if (!size(&rope->original_length, s, "rope.scaling.original_context_length", rope->original_length,
              MAX_LENGTH, err) ||
        !read_divisors(&rope->divisors, s, &s->divisors, err) ||
        !read_divisors(&rope->long_divisors, s, &s->long_divisors, err))
        return false;

    if (rope->long_divisors || span_is(type, "longrope"))
        rope->scaling = PH_ROPE_LONGROPE,
        factor = (double)s->checkpoint->config.length / rope->original_length;
    else if (span_is(type, "yarn"))
        rope->scaling = PH_ROPE_YARN;
    else if (span_is(type, "linear"))
        rope->scaling = factor == 0 || factor == 1 ? PH_ROPE_DEFAULT : PH_ROPE_LINEAR;
    else if (!span_is(type, "none"))
        return fail(err, PH_UNSUPPORTED,
                    "RoPE type \"%.*s\" is not supported; none, linear, yarn and longrope are", SHOW(type));
    if (rope->scaling != PH_ROPE_DEFAULT && factor != 0) rope->factor = factor;

    rope->beta_fast = number(s, "rope.scaling.yarn_beta_fast", rope->beta_fast);
    rope->beta_slow = number(s, "rope.scaling.yarn_beta_slow", rope->beta_slow);
    double own = number(s, "rope.scaling.yarn_attn_factor", ph_rope_amplitude(rope));
    rope->amplitude = (rope->scaling == PH_ROPE_YARN ? own : 1) * number(s, "rope.scaling.attn_factor", 1);
    double mix = number(s, "rope.scaling.yarn_ext_factor", 1);
    return mix == 1 || mix < 0 ||
           fail(err, PH_UNSUPPORTED, "rope.scaling.yarn_ext_factor is %g; only 1 is supported", mix);
}

static bool read_rope(Source *s, ph_error *err) {
    ph_config *c = &s->checkpoint->config;
    for (int i = 0; i < c->n_ropes; i++) {
        const char *theta = i ? "rope.freq_base_swa" : "rope.freq_base";
        c->ropes[i].theta = number(s, theta, 1e4);
        if (!size(&c->ropes[i].dims, s, "rope.dimension_count", c->head_dim, c->head_dim, err)) return false;
        if (setting(s, theta)) c->rope_origins[i].theta = PH_FROM_FILE;
        if (setting(s, "rope.dimension_count")) c->rope_origins[i].dims = PH_FROM_FILE;
    }
    if (!read_scaling(s, &c->ropes[0], err)) return false;
    if (c->ropes[0].scaling || c->ropes[0].divisors) c->rope_origins[0].scaling = PH_FROM_FILE;
    return true;
}

// ---- The whole

static bool refuse_the_rest(Source *s, ph_error *err) {
    static const char *const HARMLESS[] = {"vocab_size", "rope.scaling.finetuned", "tensor_data_layout"};
    const char *family = s->checkpoint->family->gguf_name;
    for (int i = 0; i < COUNT(HARMLESS); i++) setting(s, HARMLESS[i]);
    if (s->checkpoint->family->gemma) setting(s, "attn_logit_softcapping"); // Gemma 3 does not use it
    if (number(s, "attention.value_length", s->checkpoint->config.head_dim) != s->checkpoint->config.head_dim)
        return fail(err, PH_UNSUPPORTED, "attention.value_length differs from the key length");
    if (number(s, "attention.causal", 1) != 1)
        return fail(err, PH_UNSUPPORTED, "attention.causal must be true");

    for (size_t i = 0; i < s->gguf.n_values; i++) {
        const GgufValue *value = &s->gguf.values[i];
        Span rest = value->key;
        bool is_off = !value->is_array && gguf_number(value, 0) == 0; // such as expert_count
        if (!s->was_read[i] && !is_off && span_take(&rest, family) && span_take(&rest, "."))
            return fail(err, PH_UNSUPPORTED, "the setting %.*s is not supported", SHOW(value->key));
    }
    return true;
}

bool read_gguf(Checkpoint *checkpoint, Span file, ph_error *err) {
    Source s = {.checkpoint = checkpoint};
    checkpoint->config.format = "gguf";
    checkpoint->allows_bias = ~0u; // GGUF has no setting for biases: they are there or not
    if (!gguf_open(&s.gguf, file, &checkpoint->arena, err) ||
        !ALLOCATE(s.was_read, &checkpoint->arena, s.gguf.n_values, err))
        return false;
    if (gguf_number(gguf_find(&s.gguf, "split.count"), 0) > 1)
        return fail(err, PH_UNSUPPORTED,
                    "is one part of a split GGUF; join them with `llama-gguf-split --merge`");
    if (!s.gguf.n_tensors)
        return fail(err, PH_FORMAT, "holds no tensors, so it can serve only as a tokenizer");

    double end = gguf_number(gguf_find(&s.gguf, "tokenizer.ggml.eos_token_id"), 0);
    if (end >= 0 && end < MAX_VOCAB)
        checkpoint->config.end_ids[checkpoint->config.n_end_ids++] = (int32_t)end;
    return choose_family(checkpoint, gguf_string(gguf_find(&s.gguf, "general.architecture")), GGUF, err) &&
           read_sizes(&s, err) && read_tensors(&s, err) && read_rope(&s, err) && refuse_the_rest(&s, err);
}
