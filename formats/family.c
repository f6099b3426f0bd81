// The model families, and what their tensors are called.
#include "formats/checkpoint.h"

#include <math.h>

static const Family FAMILIES[] = {
    {"llama", "llama", PH_ADJACENT, .length = 2048, .theta = 1e4, .epsilon = 1e-6},
    {"mistral", "llama", PH_ADJACENT, .n_kv_heads = 8, .window = 4096, .length = 131072, .theta = 1e4,
     .epsilon = 1e-6},
    {"qwen2", "qwen2", PH_HALVES, .qkv_bias = true, .n_kv_heads = 32, .window = 4096, .length = 32768,
     .theta = 1e4, .epsilon = 1e-6},
    {"qwen3", "qwen3", PH_HALVES, .qk_norm = true, .head_dim = 128, .n_kv_heads = 32, .window = 4096,
     .length = 32768, .theta = 1e4, .epsilon = 1e-6},
    {"smollm3", "smollm3", PH_ADJACENT, .unrotated_every = 4, .tied = true, .n_kv_heads = 4, .length = 32768,
     .theta = 2e6, .epsilon = 1e-6},
    {"phi3", "phi3", PH_HALVES, .length = 4096, .theta = 1e4, .epsilon = 1e-5},
    {"gemma3_text", "gemma3", PH_HALVES, .qk_norm = true, .gemma = true, .full_every = 6, .tied = true,
     .head_dim = 256, .n_kv_heads = 4, .window = 4096, .length = 131072, .theta = 1e6, .epsilon = 1e-6},
};

bool choose_family(Checkpoint *checkpoint, Span name, Naming naming, ph_error *err) {
    for (const Family *family = FAMILIES; family < FAMILIES + COUNT(FAMILIES); family++) {
        if (!span_is(name, naming == GGUF ? family->gguf_name : family->name)) continue;
        checkpoint->family = family;
        checkpoint->config.family = family->name;
        checkpoint->config.gelu = family->gemma;
        if (family->qkv_bias) checkpoint->needs_bias = 1 << PH_QUERY | 1 << PH_KEY | 1 << PH_VALUE;
        return true;
    }
    return fail(err, PH_UNSUPPORTED,
                "the architecture \"%.*s\" is not supported; llama, mistral, qwen2, qwen3, smollm3, phi3 and "
                "gemma3_text are",
                SHOW(name));
}

bool whole_number(int *out, double value, const char *name, int low, int high, ph_error *err) {
    if (isnan(value)) return fail(err, PH_FORMAT, "%s is missing, or is not a number", name);
    if (value < low || value > high || value != floor(value))
        return fail(err, PH_FORMAT, "%s is %.12g, but should be a whole number from %d to %d", name, value,
                    low, high);
    *out = (int)value;
    return true;
}

bool shape_model(Checkpoint *checkpoint, ph_pairing pairing, int window, ph_error *err) {
    const Family *family = checkpoint->family;
    ph_config *c = &checkpoint->config;
    if (c->n_heads % c->n_kv_heads)
        return fail(err, PH_FORMAT, "%d query heads cannot share %d KV heads equally", c->n_heads,
                    c->n_kv_heads);
    if (!c->head_dim) c->head_dim = c->dim / c->n_heads;
    if (!whole_number(&c->head_dim, c->head_dim, "the head size", 1, PH_MAX_HEAD_DIM, err)) return false;
    c->score_scale = 1 / sqrtf((float)c->head_dim);
    c->embedding_scale = family->gemma ? sqrtf((float)c->dim) : 1;

    c->n_ropes = family->full_every ? 2 : 1;
    c->ropes[0] = ph_rope_plain(c->head_dim, pairing, family->theta);
    c->ropes[1] = ph_rope_plain(c->head_dim, pairing, 1e4);
    c->ropes[0].original_length = c->ropes[1].original_length = c->length;

    if (!ALLOCATE(checkpoint->layers, &checkpoint->arena, c->n_layers, err)) return false;
    c->layers = checkpoint->layers;
    for (int l = 0; l < c->n_layers; l++) {
        bool is_full = family->full_every && (l + 1) % family->full_every == 0;
        bool is_unrotated = family->unrotated_every && (l + 1) % family->unrotated_every == 0;
        checkpoint->layers[l].window = is_full ? 0 : window;
        checkpoint->layers[l].rope = is_unrotated ? -1 : family->full_every && !is_full;
    }
    return true;
}

bool is_norm(ph_role role) {
    return role == PH_FINAL_NORM || role == PH_ATTENTION_NORM || role == PH_QUERY_NORM ||
           role == PH_KEY_NORM || role == PH_POST_ATTENTION_NORM || role == PH_FFN_NORM ||
           role == PH_POST_FFN_NORM;
}

Matrix expected_shape(const ph_config *c, ph_role role) {
    switch (role) {
    case PH_EMBEDDING:
    case PH_CLASSIFIER: return (Matrix){.rows = c->vocab_size, .cols = c->dim};
    case PH_QUERY: return (Matrix){.rows = c->n_heads * c->head_dim, .cols = c->dim};
    case PH_KEY:
    case PH_VALUE: return (Matrix){.rows = c->n_kv_heads * c->head_dim, .cols = c->dim};
    case PH_OUT: return (Matrix){.rows = c->dim, .cols = c->n_heads * c->head_dim};
    case PH_GATE:
    case PH_UP: return (Matrix){.rows = c->hidden_dim, .cols = c->dim};
    case PH_DOWN: return (Matrix){.rows = c->dim, .cols = c->hidden_dim};
    case PH_QUERY_NORM:
    case PH_KEY_NORM: return (Matrix){.rows = 1, .cols = c->head_dim};
    default: return (Matrix){.rows = 1, .cols = c->dim};
    }
}

// ---- Tensor names

static const char *const LAYER_PREFIX[] = {[HUGGING_FACE] = "model.layers.", [GGUF] = "blk."};

typedef struct {
    const char *names[2]; // by Naming
    ph_role role;
    int n_roles;
    bool gemma_only;
} Name;

// The first that fits wins.
static const Name NAMES[] = {
    {{"post_attention_layernorm", "post_attention_norm"}, PH_POST_ATTENTION_NORM, 1, true},
    {{"pre_feedforward_layernorm", "ffn_norm"}, PH_FFN_NORM, 1, true},
    {{"post_feedforward_layernorm", "post_ffw_norm"}, PH_POST_FFN_NORM, 1, true},
    {{"model.embed_tokens", "token_embd"}, PH_EMBEDDING, 1, false},
    {{"model.norm", "output_norm"}, PH_FINAL_NORM, 1, false},
    {{"lm_head", "output"}, PH_CLASSIFIER, 1, false},
    {{"input_layernorm", "attn_norm"}, PH_ATTENTION_NORM, 1, false},
    {{"self_attn.q_proj", "attn_q"}, PH_QUERY, 1, false},
    {{"self_attn.k_proj", "attn_k"}, PH_KEY, 1, false},
    {{"self_attn.v_proj", "attn_v"}, PH_VALUE, 1, false},
    {{"self_attn.qkv_proj", "attn_qkv"}, PH_QUERY, 3, false},
    {{"self_attn.q_norm", "attn_q_norm"}, PH_QUERY_NORM, 1, false},
    {{"self_attn.k_norm", "attn_k_norm"}, PH_KEY_NORM, 1, false},
    {{"self_attn.o_proj", "attn_output"}, PH_OUT, 1, false},
    {{"post_attention_layernorm", "ffn_norm"}, PH_FFN_NORM, 1, false},
    {{"mlp.gate_proj", "ffn_gate"}, PH_GATE, 1, false},
    {{"mlp.up_proj", "ffn_up"}, PH_UP, 1, false},
    {{"mlp.gate_up_proj", "ffn_gate_up"}, PH_GATE, 2, false},
    {{"mlp.down_proj", "ffn_down"}, PH_DOWN, 1, false},
};

static bool applies(const Name *name, const Checkpoint *checkpoint) {
    return !name->gemma_only || checkpoint->family->gemma;
}

// Takes "blk.12." off the front and returns 12; -1 if there is no such thing.
static int take_layer(Span *name, Naming naming) {
    if (!span_take(name, LAYER_PREFIX[naming])) return -1;
    int layer = 0;
    for (; name->size && *name->data >= '0' && *name->data <= '9' && layer < MAX_LAYERS;
         name->data++, name->size--)
        layer = 10 * layer + (*name->data - '0');
    return span_take(name, ".") ? layer : MAX_LAYERS;
}

bool add_tensor(Checkpoint *checkpoint, Span name, Naming naming, Matrix matrix, ph_error *err) {
    Span stem = name;
    int layer = take_layer(&stem, naming);
    if (span_is(stem, "self_attn.rotary_emb.inv_freq")) return true; // transformers recomputes it too

    for (const Name *known = NAMES; known < NAMES + COUNT(NAMES) && layer < checkpoint->config.n_layers;
         known++) {
        Span suffix = stem;
        if (!applies(known, checkpoint) || (known->role >= PH_ATTENTION_NORM) != (layer >= 0)) continue;
        if (!span_take(&suffix, known->names[naming])) continue;
        if (!span_is(suffix, ".weight") && !span_is(suffix, ".bias")) continue;
        Tensor tensor = {name, layer, known->role, known->n_roles, span_is(suffix, ".bias"), matrix};
        if (naming == GGUF && known->role == PH_UP && matrix.rows == 2 * checkpoint->config.hidden_dim)
            tensor.role = PH_GATE,
            tensor.n_roles = 2; // Phi-3's fused pair goes by the name of its second half
        return buffer_add(&checkpoint->tensors, &tensor, sizeof tensor, err);
    }
    return fail(err, PH_UNSUPPORTED, "tensor %.*s has no use in a %s model of %d layers", SHOW(name),
                checkpoint->family->name, checkpoint->config.n_layers);
}

void name_tensor(char *name, size_t size, const Checkpoint *checkpoint, int layer, ph_role role,
                 bool is_bias) {
    Naming naming = strcmp(checkpoint->config.format, "gguf") == 0 ? GGUF : HUGGING_FACE;
    const Name *known = NAMES;
    while (known->role != role || !applies(known, checkpoint)) known++;
    int prefix = role < PH_ATTENTION_NORM ? 0 : snprintf(name, size, "%s%d.", LAYER_PREFIX[naming], layer);
    snprintf(name + prefix, size - (size_t)prefix, "%s.%s", known->names[naming],
             is_bias ? "bias" : "weight");
}
