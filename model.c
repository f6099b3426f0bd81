// Loading a model: check that a checkpoint's tensors are exactly those that its config implies, and
// bind each to its place. Matrices stay where they are, in the mapped file.
#include "engine.h"

#include <math.h>
#include <stdlib.h>

static Part *part_of(const ph_model *model, int layer, ph_role role) {
    return role < PH_ATTENTION_NORM ? (Part *)&model->parts[role] : &model->layers[layer].parts[role];
}

static bool has_role(const ph_model *model, ph_role role) {
    if (role == PH_QUERY_NORM || role == PH_KEY_NORM) return model->checkpoint.family->qk_norm;
    if (role == PH_POST_ATTENTION_NORM || role == PH_POST_FFN_NORM) return model->checkpoint.family->gemma;
    return true;
}

static bool check_config(const ph_config *c, ph_error *err) {
    if (!(c->norm_epsilon >= 0 && c->norm_epsilon <= 1))
        return fail(err, PH_FORMAT, "the norm's epsilon is %g, but should be from 0 to 1", c->norm_epsilon);
    if (!(c->score_scale > 0) || !(c->logit_cap >= 0) || !isfinite(c->score_scale + c->logit_cap))
        return fail(err, PH_FORMAT, "the attention scale (%g) and the logit cap (%g) must be positive",
                    c->score_scale, c->logit_cap);
    for (int i = 0; i < c->n_ropes; i++) {
        const char *problem = ph_rope_problem(&c->ropes[i]);
        if (problem) return fail(err, PH_FORMAT, "RoPE: %s", problem);
    }
    return true;
}

// These two variants are switched on in a config that keeps the length from before.
static int scaled_length(const ph_config *c) {
    const ph_rope *rope = &c->ropes[0];
    if (rope->scaling != PH_ROPE_DYNAMIC && rope->scaling != PH_ROPE_YARN) return c->length;
    return (int)fmin(MAX_LENGTH, fmax(c->length, rope->original_length * rope->factor));
}

// ---- Binding

static float *widen_vector(ph_model *model, const Matrix *vector, float offset, ph_error *err) {
    float *floats;
    if (!ALLOCATE(floats, &model->checkpoint.arena, vector->cols, err)) return NULL;
    kernels_available(0)->widen(floats, vector, 0);
    for (int i = 0; i < vector->cols; i++) floats[i] += offset;
    return floats;
}

static bool check_tensor(const ph_model *model, const Tensor *t, ph_error *err) {
    const Checkpoint *checkpoint = &model->checkpoint;
    bool takes_bias = !is_norm(t->role) && t->role != PH_EMBEDDING &&
                      ((checkpoint->needs_bias | checkpoint->allows_bias) >> t->role & 1);
    if (!has_role(model, t->role) || (t->is_bias && !takes_bias))
        return fail(err, PH_UNSUPPORTED, "tensor %.*s has no use in the %s model that the config describes",
                    SHOW(t->name), model->config.family);

    Matrix want = expected_shape(&model->config, t->role);
    for (int i = 1; i < t->n_roles; i++) want.rows += expected_shape(&model->config, t->role + i).rows;
    if (t->is_bias) want.cols = want.rows, want.rows = 1;
    if (t->matrix.rows == want.rows && t->matrix.cols == want.cols) return true;
    return fail(err, PH_FORMAT, "tensor %.*s is %d x %d, but the config implies %d x %d", SHOW(t->name),
                t->matrix.rows, t->matrix.cols, want.rows, want.cols);
}

static bool bind_tensor(ph_model *model, const Tensor *t, ph_error *err) {
    if (!check_tensor(model, t, err)) return false;
    Matrix rest = t->matrix;
    const float *floats = NULL;
    if (t->is_bias || is_norm(t->role)) {
        floats = widen_vector(model, &rest, t->is_bias ? 0 : model->checkpoint.norm_offset, err);
        if (!floats) return false;
        rest.type = F32, rest.data = (const uint8_t *)floats;
    }
    for (ph_role role = t->role; role < t->role + t->n_roles; role++) { // a fused tensor is cut up
        Part *part = part_of(model, t->layer, role);
        if (t->is_bias ? part->bias != NULL : part->matrix.data != NULL)
            return fail(err, PH_FORMAT, "tensor %.*s is given twice", SHOW(t->name));
        rest.rows = expected_shape(&model->config, role).rows;
        if (t->is_bias)
            part->bias = floats, floats += rest.rows;
        else
            part->matrix = rest, rest.data += matrix_bytes(&rest);
    }
    return true;
}

static bool bind_all(ph_model *model, ph_error *err) {
    const Checkpoint *checkpoint = &model->checkpoint;
    const Tensor *tensors = checkpoint->tensors.data;
    for (size_t i = 0; i < checkpoint->tensors.size / sizeof *tensors; i++)
        if (!bind_tensor(model, &tensors[i], err)) return false;

    // As in transformers, a classifier that is stored is used, whatever the config says.
    model->config.tied = model->config.tied && !model->parts[PH_CLASSIFIER].matrix.data;
    if (model->config.tied) model->parts[PH_CLASSIFIER].matrix = model->parts[PH_EMBEDDING].matrix;

    for (int l = 0; l < model->config.n_layers; l++)
        for (ph_role role = 0; role < PH_ROLES; role++) {
            const Part *part = part_of(model, l, role);
            bool lacks_bias = (checkpoint->needs_bias >> role & 1) && !part->bias;
            if (!has_role(model, role) || (part->matrix.data && !lacks_bias)) continue;
            char name[96];
            name_tensor(name, sizeof name, checkpoint, l, role, part->matrix.data != NULL);
            return fail(err, PH_FORMAT, "tensor %s is missing", name);
        }
    return true;
}

static Projection projection_of(const Part *parts, int n_parts, int n_groups, const Projection *next) {
    Projection projection = {parts, n_parts, .next = next};
    for (int i = 0; i < n_parts; i++)
        projection.group_tiles += projection.part_tiles[i] = divide_up(parts[i].matrix.rows, TILE) / n_groups;
    projection.n_tiles = n_groups * projection.group_tiles;
    return projection;
}

static void link_projections(ph_model *model) {
    const ph_config *c = &model->config;
    model->classifier = projection_of(&model->parts[PH_CLASSIFIER], 1, 1, &model->layers[0].qkv);
    for (int l = 0; l < model->config.n_layers; l++) {
        Layer *layer = &model->layers[l];
        layer->qkv =
            projection_of(&layer->parts[PH_QUERY], 3, c->head_dim % TILE ? 1 : c->n_kv_heads, &layer->out);
        layer->out = projection_of(&layer->parts[PH_OUT], 1, 1, &layer->gate_up);
        layer->gate_up =
            projection_of(&layer->parts[PH_GATE], 2, divide_up(c->hidden_dim, TILE), &layer->down);
        layer->down = projection_of(&layer->parts[PH_DOWN], 1, 1,
                                    l + 1 < model->config.n_layers ? &layer[1].qkv : &model->classifier);
    }
}

// ---- Quantising at load

typedef struct {
    const Matrix *from, *to;
} Conversion;

static void convert(Member *me, void *context) {
    enum { PIECE = 1024 };
    const Conversion *job = context;
    const Kernels *kernels = kernels_available(0);
    size_t weights = (size_t)job->from->rows * (size_t)job->from->cols; // blocks do not care about rows
    Range share = team_share(me, (int)((weights + PIECE - 1) / PIECE));
    for (size_t at = (size_t)share.from * PIECE; at < (size_t)share.to * PIECE; at += PIECE) {
        float floats[PIECE];
        Matrix piece = {
            .type = job->from->type, .rows = 1, .cols = weights - at < PIECE ? (int)(weights - at) : PIECE};
        piece.data = job->from->data + at * (size_t)LAYOUTS[piece.type].bytes;
        kernels->widen(floats, &piece, 0);
        kernels->quantize((uint8_t *)job->to->data + at / TILE * (size_t)LAYOUTS[job->to->type].bytes,
                          job->to->type, floats, piece.cols);
    }
}

static bool quantize_matrix(ph_model *model, Matrix *matrix, Type type, int threads, ph_error *err) {
    if (!is_float(matrix->type) || matrix->cols % TILE) return true;
    Matrix smaller = {.type = type, .rows = matrix->rows, .cols = matrix->cols};
    smaller.data = arena_alloc(&model->checkpoint.arena, matrix_bytes(&smaller), 1, err);
    if (!smaller.data) return false;
    team_run(threads, convert, &(Conversion){matrix, &smaller});
    *matrix = smaller;
    return true;
}

static bool quantize(ph_model *model, const char *name, ph_error *err) {
    Type type = strcmp(name, "q4_0") == 0 ? Q4_0 : Q8_0;
    if (strcmp(name, LAYOUTS[type].name) != 0)
        return fail(err, PH_ARGUMENT, "cannot quantise to \"%s\"; choose q8_0 or q4_0", name);
    if (!is_float(model->layers[0].parts[PH_QUERY].matrix.type))
        return fail(err, PH_ARGUMENT,
                    "is quantised already, and only float weights can be quantised at load");
    int threads = team_size(0);
    for (int l = 0; l < model->config.n_layers; l++)
        for (ph_role role = PH_QUERY; role < PH_ROLES; role++)
            if (!is_norm(role) &&
                !quantize_matrix(model, &part_of(model, l, role)->matrix, type, threads, err))
                return false;
    // Four bits cost the most in the classifier. The embedding is read a row at a time, and stays.
    return quantize_matrix(model, &model->parts[PH_CLASSIFIER].matrix, Q8_0, threads, err);
}

// ---- The API

ph_model *ph_model_load(const char *path, const ph_model_options *options, ph_error *err) {
    ph_model *model = calloc(1, sizeof *model);
    if (!model) return fail(err, PH_MEMORY, "out of memory");
    if (checkpoint_open(&model->checkpoint, path, err)) {
        model->config = model->checkpoint.config;
        if (check_config(&model->config, err) &&
            ALLOCATE(model->layers, &model->checkpoint.arena, model->config.n_layers, err) &&
            bind_all(model, err) &&
            (!options || !options->quantize || quantize(model, options->quantize, err))) {
            model->config.length = scaled_length(&model->config);
            link_projections(model);
            return model;
        }
        prefix_error(err, path);
    }
    ph_model_free(model);
    return NULL;
}

void ph_model_free(ph_model *model) {
    if (model) checkpoint_close(&model->checkpoint);
    free(model);
}

const ph_config *ph_model_config(const ph_model *model) { return &model->config; }

ph_weights ph_model_weights(const ph_model *model, int layer, ph_role role) {
    const Part *part = part_of(model, layer, role);
    const Matrix *m = &part->matrix;
    if (!m->data) return (ph_weights){0};
    size_t scales = m->scales ? (matrix_bytes(m) >> m->group_bits) * sizeof(float) : 0;
    return (ph_weights){LAYOUTS[m->type].name,    m->rows, m->cols,
                        matrix_bytes(m) + scales, m->data, part->bias};
}

void ph_model_read(float *out, const ph_model *model, int layer, ph_role role, int first, int count) {
    const Matrix *matrix = &part_of(model, layer, role)->matrix;
    for (int row = first; row < first + count; row++, out += matrix->cols)
        kernels_available(0)->widen(out, matrix, row);
}

ph_tokenizer *ph_model_tokenizer(const ph_model *model, const char *path, ph_error *err) {
    if (!path && !file_exists(model->checkpoint.tokenizer_path))
        return fail(err, PH_IO,
                    "there is no tokenizer.bin beside the model or in this folder; name one with -z");
    if (!path) path = model->checkpoint.tokenizer_path;
    ph_tokenizer *tokenizer = ph_tokenizer_load(path, err);
    if (!tokenizer) return NULL;

    // Embeddings are often padded, and added tokens may lack a row. But another size is another model.
    int tokens = ph_tokenizer_size(tokenizer), rows = model->config.vocab_size;
    if (abs(tokens - rows) <= max_int(64, rows / 16)) return tokenizer;
    ph_tokenizer_free(tokenizer);
    return fail(err, PH_FORMAT,
                "%s: has %d tokens, but the model has %d; name the model's own tokenizer with -z", path,
                tokens, rows);
}
