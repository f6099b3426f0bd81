// llama2.c's checkpoints: seven sizes, then bare tensors, each name covering all layers in turn.
//
//   version 0   | sizes [28] | f32 tensors |                 a negative vocabulary means "untied"
//   version 1   | "24ka" | version [4] | sizes [28] | tied [1] | zeros up to 256 | f32 tensors |
//   version 2   the same, with a group size [4] after `tied`, and matrices as int8 then scales
#include "formats/checkpoint.h"

#define OLD_TABLE PH_ROLES // version 0 stores cos and sin, which are recomputed in double

static const ph_role VERSION_0[] = {PH_EMBEDDING,  PH_ATTENTION_NORM, PH_QUERY,     PH_KEY,  PH_VALUE,
                                    PH_OUT,        PH_FFN_NORM,       PH_GATE,      PH_DOWN, PH_UP,
                                    PH_FINAL_NORM, OLD_TABLE,         PH_CLASSIFIER};
static const ph_role VERSION_1[] = {PH_ATTENTION_NORM, PH_FFN_NORM, PH_FINAL_NORM, PH_EMBEDDING,
                                    PH_QUERY,          PH_KEY,      PH_VALUE,      PH_OUT,
                                    PH_GATE,           PH_DOWN,     PH_UP,         PH_CLASSIFIER};

static bool read_sizes(ph_config *c, Reader *reader, bool is_legacy, ph_error *err) {
    int *sizes[] = {&c->dim,        &c->hidden_dim, &c->n_layers, &c->n_heads,
                    &c->n_kv_heads, &c->vocab_size, &c->length};
    const int limits[] = {MAX_WIDTH, MAX_WIDTH, MAX_LAYERS, MAX_HEADS, MAX_HEADS, MAX_VOCAB, MAX_LENGTH};
    bool plausible = true;
    for (int i = 0; i < COUNT(sizes); i++) {
        int64_t size = (int32_t)read_uint(reader, 4);
        if (sizes[i] == &c->vocab_size && is_legacy) c->tied = size > 0, size = c->tied ? size : -size;
        if (reader->at <= reader->file.size) plausible = plausible && size > 0 && size <= limits[i];
        *sizes[i] = (int)size;
    }
    if (plausible && !reader_ok(reader, err)) return false;
    if (plausible && c->dim % c->n_heads == 0) return true;
    return fail(err, PH_FORMAT, "is not a llama2.c checkpoint, a GGUF file or a safetensors file");
}

static bool read_tensor(Checkpoint *checkpoint, Reader *reader, int layer, ph_role role, int group,
                        ph_error *err) {
    Matrix matrix = expected_shape(&checkpoint->config, role);
    uint64_t count = (uint64_t)matrix.rows * (uint64_t)matrix.cols;
    if (group && !is_norm(role)) {
        if (count % (uint64_t)group)
            return fail(err, PH_FORMAT, "groups of %d do not divide a %d x %d matrix", group, matrix.rows,
                        matrix.cols);
        matrix.type = group % 32 || matrix.cols % 32 ? Q8_RAGGED : Q8_GROUPS;
        matrix.data = (const uint8_t *)read_bytes(reader, count, 1).data;
        matrix.scales = (const uint8_t *)read_bytes(reader, count / (uint64_t)group, sizeof(float)).data;
        matrix.group_bits = __builtin_ctz((unsigned)group);
    } else {
        matrix.data = (const uint8_t *)read_bytes(reader, count, sizeof(float)).data;
    }
    Tensor tensor = {.layer = layer, .role = role, .n_roles = 1, .matrix = matrix};
    return buffer_add(&checkpoint->tensors, &tensor, sizeof tensor, err);
}

bool read_llama2c(Checkpoint *checkpoint, Span file, ph_error *err) {
    ph_config *c = &checkpoint->config;
    *c = (ph_config){.format = "llama2.c", .norm_epsilon = 1e-5f, .n_end_ids = 2, .end_ids = {1, 2}};
    bool is_legacy = !span_starts(file, "24ka");
    Reader reader = {file, is_legacy ? 0 : 4};
    int version = is_legacy ? 0 : (int)read_uint(&reader, 4), group = 0;
    if (!reader_ok(&reader, err)) return false;
    if (!is_legacy && version != 1 && version != 2)
        return fail(err, PH_UNSUPPORTED, "is a llama2.c checkpoint of version %d; 0, 1 and 2 are supported",
                    version);
    if (!read_sizes(c, &reader, is_legacy, err)) return false;
    if (!is_legacy) {
        c->tied = read_uint(&reader, 1);
        if (version == 2) group = (int)read_uint(&reader, 4);
        reader.at = 256;
        if (!reader_ok(&reader, err)) return false;
        if (version == 2 && (group <= 0 || (group & (group - 1))))
            return fail(err, PH_UNSUPPORTED, "has a group size of %d, which is no power of two", group);
    }
    if (!choose_family(checkpoint, span_of("llama"), HUGGING_FACE, err)) return false;
    if (!shape_model(checkpoint, PH_ADJACENT, 0, err)) return false;

    const ph_role *order = is_legacy ? VERSION_0 : VERSION_1;
    for (int i = 0; i < (is_legacy ? COUNT(VERSION_0) : COUNT(VERSION_1)); i++) {
        if (order[i] == OLD_TABLE) read_bytes(&reader, (uint64_t)c->length, (uint64_t)(c->head_dim / 2) * 8);
        if (order[i] == OLD_TABLE || (order[i] == PH_CLASSIFIER && c->tied)) continue;
        for (int l = 0; l < (order[i] < PH_ATTENTION_NORM ? 1 : c->n_layers); l++)
            if (!read_tensor(checkpoint, &reader, l, order[i], group, err)) return false;
    }
    if (reader.at >= file.size) return reader_ok(&reader, err);
    return fail(err, PH_FORMAT, "has %zu bytes, but a llama2.c checkpoint with its header has %llu",
                file.size, (unsigned long long)reader.at);
}
