// The parts of `inspect`. Each is an observer of the ordinary forward pass.
#ifndef PHASOR_INSPECT_H
#define PHASOR_INSPECT_H

#include "commands/job.h"

typedef struct {
    int from, to;
} Indices;

typedef struct {
    Job *job;
    const ph_config *config;
    int count;               // tokens
    Indices layers, heads;   // those that --layer and --head leave
    float *weights, *scores; // [count]: room for one query's attention
} Study;

static inline int size_of(Indices indices) { return indices.to - indices.from; }
static inline bool contains(Indices indices, int i) { return i >= indices.from && i < indices.to; }
static inline int kv_head_of(const ph_config *c, int head) { return head / (c->n_heads / c->n_kv_heads); }
static inline Indices kv_heads_of(const Study *s) {
    return (Indices){kv_head_of(s->config, s->heads.from), kv_head_of(s->config, s->heads.to - 1) + 1};
}

static inline const float *q_of(const ph_event *event, const ph_config *c, int row, int head) {
    return event->q + (size_t)(row * c->n_heads + head) * (size_t)c->head_dim;
}

static inline const float *k_of(const ph_event *event, const ph_config *c, int row, int kv_head) {
    return event->k + (size_t)(row * c->n_kv_heads + kv_head) * (size_t)c->head_dim;
}

// Runs the text under an observer.
bool study_run(const Study *study, ph_observer *observer, void *user);

// A head as planes: first the pairs that rotate, then any other dimensions two by two.
typedef struct {
    int count;
    int x[PH_MAX_PAIRS], y[PH_MAX_PAIRS]; // y is -1 for a last dimension that is alone
    double frequencies[PH_MAX_PAIRS], amplitudes[PH_MAX_PAIRS];
} Planes;

void planes_of(Planes *planes, const Study *study, int layer);

// Writes the tokens as a JSON list of visible text.
void print_json_tokens(FILE *out, const Study *study);

// ---- What each head does (heads.c)

typedef enum { PREVIOUS, INDUCTION, FIRST, DISTANCE, ENTROPY, MEASURES } Measure;

typedef struct {
    int layer, head;
    double measures[MEASURES];
    double *q_norms, *k_norms; // [planes]: root mean squares
} Head;

typedef struct {
    const Study *study;
    Head *heads;  // [layers][heads]
    int *earlier; // [count]: where the same token last occurred, or -1
    int n_repeats;
} Survey;

bool survey_start(Survey *survey, const Study *study);
ph_observer survey_observe;
void survey_finish(Survey *survey);
void survey_print_json(FILE *out, const Survey *survey); // a list

// ---- The views

bool rank_heads(const Study *study), draw_map(const Study *study), explain_score(const Study *study);
bool write_dump(const Study *study), write_page(const Study *study);

#endif
