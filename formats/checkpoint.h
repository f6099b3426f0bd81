// What every checkpoint reader produces: a config, and tensors that know their role. A format's
// quirks end in its reader, and model.c checks that the two agree.
#ifndef PHASOR_CHECKPOINT_H
#define PHASOR_CHECKPOINT_H

#include "base/file.h"
#include "base/json.h"
#include "kernels/matrix.h"

// Far above any real model, and low enough that products of two fit an int where they must.
enum { MAX_LAYERS = 1024, MAX_HEADS = 1024, MAX_WIDTH = 1 << 18, MAX_VOCAB = 1 << 22, MAX_LENGTH = 1 << 30 };

typedef struct {
    Span name; // for messages
    int layer;
    ph_role role;
    int n_roles; // more than 1 where this role's rows are followed by the next ones' (q, k, v; gate, up)
    bool is_bias;
    Matrix matrix; // inside the file; a vector is one row
} Tensor;

// All that sets one family apart from Llama.
typedef struct {
    const char *name, *gguf_name;
    ph_pairing gguf_pairing; // Hugging Face always pairs halves
    bool qk_norm;            // q and k are normalised head by head
    bool qkv_bias;
    bool gemma;          // norms after each block too, GELU, and a scaled embedding
    int full_every;      // every nth layer sees all keys, and the others slide with a RoPE of their own
    int unrotated_every; // every nth layer has no RoPE
    // What transformers assumes where config.json is silent. 0 for a size that follows from others.
    bool tied;
    int head_dim, n_kv_heads, window, length;
    double theta, epsilon;
} Family;

typedef struct {
    Arena arena;
    Buffer files;   // of Span: the mappings
    Buffer tensors; // of Tensor
    const Family *family;
    ph_config config;
    ph_layer_config *layers;
    unsigned needs_bias, allows_bias; // a bit for each role
    float norm_offset;                // to add to each norm's weights
    const char *tokenizer_path;
} Checkpoint;

// Starts from a zeroed Checkpoint, which needs checkpoint_close even if this fails.
bool checkpoint_open(Checkpoint *checkpoint, const char *path, ph_error *err);
void checkpoint_close(Checkpoint *checkpoint);

// The f32 matrix, without data, that the config implies for a role. A norm is one row.
Matrix expected_shape(const ph_config *config, ph_role role);
bool is_norm(ph_role role);

// ---- The readers

bool read_llama2c(Checkpoint *checkpoint, Span file, ph_error *err);
bool read_gguf(Checkpoint *checkpoint, Span file, ph_error *err);
bool read_safetensors(Checkpoint *checkpoint, Span file, ph_error *err); // tensors only
bool read_config(Checkpoint *checkpoint, const Json *config, ph_error *err);
bool read_rope_config(Checkpoint *checkpoint, const Json *config, ph_error *err);
bool read_end_ids(Checkpoint *checkpoint, const Json *config, ph_error *err);

// ---- For the readers

typedef enum { HUGGING_FACE, GGUF } Naming;

// Sets the family, and what follows from it alone.
bool choose_family(Checkpoint *checkpoint, Span name, Naming naming, ph_error *err);

// Once the sizes are known: checks them, and makes the layers and plain RoPE settings.
bool shape_model(Checkpoint *checkpoint, ph_pairing pairing, int window, ph_error *err);

// Adds a tensor under the role that its name stands for. Refuses a name that has none.
bool add_tensor(Checkpoint *checkpoint, Span name, Naming naming, Matrix matrix, ph_error *err);

// What a tensor is called in this checkpoint's format.
void name_tensor(char *name, size_t size, const Checkpoint *checkpoint, int layer, ph_role role,
                 bool is_bias);

// Accepts a whole number in low .. high. Names the setting otherwise.
bool whole_number(int *out, double value, const char *name, int low, int high, ph_error *err);

// A setting of config.json. Where it is absent or null, `out` stays as it is.
bool config_int(int *out, const Json *object, const char *key, int low, int high, ph_error *err);
bool config_real(double *out, const Json *object, const char *key, ph_error *err);
bool config_flag(bool *out, const Json *object, const char *key, ph_error *err);

#endif
