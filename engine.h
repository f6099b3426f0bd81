// What stands behind model.h's opaque types, for model.c, session.c, cache.c and the forward pass.
#ifndef PHASOR_ENGINE_H
#define PHASOR_ENGINE_H

#include "base/team.h"
#include "formats/checkpoint.h"
#include "kernels/kernels.h"

// ---- The model (model.c)

typedef struct {
    Matrix matrix;     // no data if the model has no such part
    const float *bias; // [rows] or NULL
} Part;

// Matrices that take the same input. Threads share out their tiles of TILE rows, which are counted
// group by group, so that what belongs together falls to one thread: a tile of gate and its tile of
// up, or a KV head and its queries.
typedef struct Projection {
    const Part *parts; // q, k, v; gate, up; or just one
    int n_parts, n_tiles;
    int group_tiles, part_tiles[3]; // in one group: all its tiles, and each part's
    const struct Projection *next;  // in the pass, so that it can be prefetched
} Projection;

typedef struct {
    Part parts[PH_ROLES];
    Projection qkv, out, gate_up, down;
} Layer;

// Norms are widened to f32 at load. NULL if there is no such norm.
static inline const float *norm_of(const Part *parts, ph_role role) {
    return (const void *)parts[role].matrix.data;
}

struct ph_model {
    Checkpoint checkpoint; // owns all the memory
    ph_config config;
    Part parts[PH_ATTENTION_NORM];
    Projection classifier;
    Layer *layers;
};

// ---- Sequences (cache.c)

// A longer call goes through the layers this many rows at a time. More would spread the cost of
// unpacking the weights further, but push the sums and the input out of the processor's caches.
enum { PASS_ROWS = 128 };

struct ph_sequence {
    Arena arena;
    ph_session *session;
    ph_sequence_options options;
    int length;
    int written;         // positions up to here have been cached since the last fresh start
    int planned;         // see ph_sequence_plan
    int64_t rope_length; // the length that chose the frequencies of the latest call
    int ring;            // with a window: the segments that positions cycle through
    Buffer segments;     // of uint8_t *, each [n_layers][n_kv_heads] Segments; any sinks' come first
    Buffer tokens;       // of int32_t: as many as LongRoPE may have to run again
    uint64_t last_call;
};

// The keys that one query sees. Once a window has rolled, the sinks are a range of their own.
typedef struct {
    Range sinks, recent;
} Visible;

bool cache_reserve(ph_sequence *sequence, int length, ph_error *err);
Visible cache_visible(const ph_sequence *sequence, int layer, int position);
Segment cache_segment(const ph_sequence *sequence, int layer, int kv_head, int position, bool is_sink);

static inline bool has_rolled(const ph_row *row) {
    return row->sequence->options.window && row->position >= row->sequence->options.window;
}

// ---- Sessions (session.c, tables.c)

// The rows of one pass.
typedef struct {
    int count;
    ph_row rows[PASS_ROWS];
    int source[PASS_ROWS]; // where each stood in the full batch
} Batch;

// A product's input in each form that its matrices call for.
typedef struct {
    uint8_t *packed[FORMS];
    int count;
} Input;

// Up to this many rows, every thread packs the whole input for itself, which saves a barrier.
enum { FEW_ROWS = 2 };

typedef struct {
    Member *member;
    ph_session *session;
    const Kernels *kernels;
    float *row;     // [the widest input]
    float *sums[2]; // [PASS_ROWS][TILE]
    Input own;      // for FEW_ROWS
} Worker;

typedef struct {
    float *x, *delta; // [rows][dim]: the residual stream, and what a block adds to it
    float *q, *heads; // [rows][n_heads][head_dim]
    float *sink_q;    // q as it is rotated to meet the sinks
    float *k, *v;     // [rows][n_kv_heads][head_dim]
    Input input, hidden;
    Buffer partials; // of Partial [segments, if they are split among threads][rows][n_heads]
} Activations;

typedef struct {
    Buffer freqs_cis[2];  // [position][pair], as far as positions have been used; LongRoPE has two
    ph_complex *own_rows; // [PASS_ROWS][pair]: for positions that no table covers
    const ph_complex *of_row[PASS_ROWS], *at_sinks[PASS_ROWS];
} Table;

struct ph_session {
    Arena arena;
    const ph_model *model;
    ph_session_options options;
    const Kernels *kernels;
    Form forms[TYPES];
    Segment cache; // how a segment of it is laid out; no data
    ph_rope ropes[PH_MAX_ROPES];
    Table tables[PH_MAX_ROPES];
    Worker *workers; // [options.threads]
    Activations activations;
    Batch batch, wanted; // the pass in progress, and those of its rows that want logits
    float *logits;
    uint64_t calls;
    ph_observer *observer;
    void *user;
};

// Grows the tables for a call that takes `sequence` to position `end`, with the frequencies of `length`.
bool tables_reserve(ph_session *session, const ph_sequence *sequence, int end, int64_t length, ph_error *err);

// Points each row of the batch at its freqs_cis.
void tables_select(ph_session *session, const Batch *batch);

// ---- The pass (forward.c, project.c, attention.c)

// Runs session->batch on this member's thread, and writes session->logits.
void forward(Member *member, void *session);

// These are stages: every thread calls them, and each returns when its results are whole.
Input prepare_input(Worker *w, const Projection *projection, const float *x, const float *norm, int count);
void project(Worker *w, float *const *outputs, const Projection *projection, Input in, bool add);
Input gated_projection(Worker *w, const Layer *layer, Input in);
void attend(Worker *w, int layer, const Batch *batch);

// Makes room for attention's partial results, for a call whose rows see up to `keys` keys.
bool attention_reserve(ph_session *session, int count, int keys, ph_error *err);

#endif
