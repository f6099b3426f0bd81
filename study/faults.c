// Mistakes that RoPE code really makes. The engine knows nothing of them: each is either a wrong
// setting, or an observer that tampers with q, k or v.
#include "study/check.h"

#include <math.h>

const char *const FAULT_NAMES[FAULTS] = {"no fault",
                                         "wrong pairing",
                                         "wrong theta",
                                         "wrong direction",
                                         "k not rotated",
                                         "v rotated",
                                         "cached positions off by one",
                                         "degrees for radians",
                                         "bf16 angles",
                                         "scaling dropped",
                                         "YaRN amplitude dropped"};

void saboteur_prepare(Saboteur *s, const ph_rope *truth) {
    for (int i = 0; i < s->config->n_ropes; i++) {
        ph_rope *rope = &s->ropes[i];
        *rope = truth[i];
        if (s->fault == WRONG_PAIRING) rope->pairing = rope->pairing == PH_ADJACENT ? PH_HALVES : PH_ADJACENT;
        if (s->fault == WRONG_THETA) rope->theta *= 10;
        if (s->fault == AMPLITUDE_DROPPED) rope->amplitude = 1;
        if (s->fault == SCALING_DROPPED)
            *rope = ph_rope_plain(rope->dims, rope->pairing, rope->theta),
            rope->amplitude = ph_rope_amplitude(&truth[i]);

        const double **lists[] = {&rope->divisors, &rope->long_divisors};
        for (int list = 0; list < 2 && (s->fault == WRONG_DIRECTION || s->fault == DEGREES); list++) {
            for (int pair = 0; pair < rope->dims / 2; pair++)
                s->divisors[i][list][pair] =
                    (*lists[list] ? (*lists[list])[pair] : 1) * (s->fault == DEGREES ? 180 / M_PI : -1);
            *lists[list] = s->divisors[i][list];
        }
    }
}

static void rotate_heads(float *heads, int count, int head_dim, const ph_rope *rope,
                         const ph_complex *freqs_cis) {
    for (int h = 0; h < count; h++, heads += head_dim)
        ph_rope_rotate(heads, freqs_cis, rope->dims, rope->pairing);
}

static void fill_bf16_row(ph_complex *row, const ph_rope *rope, int64_t position) {
    double frequencies[PH_MAX_PAIRS], amplitude = ph_rope_amplitude(rope);
    ph_rope_frequencies(frequencies, rope, position + 1);
    for (int i = 0; i < rope->dims / 2; i++) {
        int exponent;
        double fraction = frexp((double)position * frequencies[i], &exponent);
        double angle = ldexp(rint(fraction * 256), exponent - 8); // bf16 keeps 8 bits
        row[i] = (ph_complex){(float)(amplitude * cos(angle)), (float)(amplitude * sin(angle))};
    }
}

void saboteur_observe(const ph_event *event, void *user) {
    const Saboteur *s = user;
    const ph_config *c = s->config;
    size_t q_width = (size_t)c->n_heads * (size_t)c->head_dim,
           k_width = (size_t)c->n_kv_heads * (size_t)c->head_dim;
    size_t q_bytes = (size_t)event->count * q_width * sizeof(float),
           k_bytes = (size_t)event->count * k_width * sizeof(float);
    if (event->stage == PH_PROJECTED) memcpy(s->q, event->q, q_bytes), memcpy(s->k, event->k, k_bytes);
    if (event->stage != PH_ROTATED || !event->freqs_cis) return;
    if (s->fault == K_NOT_ROTATED || s->fault == BF16_ANGLES) memcpy(event->k, s->k, k_bytes);
    if (s->fault == BF16_ANGLES) memcpy(event->q, s->q, q_bytes);

    ph_rope rope = s->ropes[c->layers[event->layer].rope];
    for (size_t r = 0; r < (size_t)event->count; r++) {
        ph_complex row[PH_MAX_PAIRS];
        if (s->fault == V_ROTATED)
            rotate_heads(event->v + r * k_width, c->n_kv_heads, c->head_dim, &rope, event->freqs_cis[r]);
        if (s->fault == BF16_ANGLES) {
            fill_bf16_row(row, &rope,
                          ph_session_settings(event->session)->rope_offset + event->rows[r].position);
        } else if (s->fault == CACHE_OFF_BY_ONE &&
                   event->rows[0].position > 0) { // a call that finds a cache counts one too many
            rope.amplitude = 1;
            ph_rope_table(row, &rope, 1, 1, 1);
        } else {
            continue;
        }
        rotate_heads(event->q + r * q_width, c->n_heads, c->head_dim, &rope, row);
        rotate_heads(event->k + r * k_width, c->n_kv_heads, c->head_dim, &rope, row);
    }
}
