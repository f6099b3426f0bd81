// One attention score, taken apart. In each pair's plane, with the query at m and the key at n,
//
//   contribution = |q| |k| cos(content angle + (n - m) * frequency)
//
// where the content angle is the one from q to k before anything rotates.
#include "study/inspect.h"

#include <math.h>

typedef struct {
    const Study *study;
    int query, key;
    float q[PH_MAX_HEAD_DIM], k[PH_MAX_HEAD_DIM];
    float score, weight; // the engine's own
} Capture;

static void observe(const ph_event *event, void *user) {
    Capture *c = user;
    const Study *s = c->study;
    size_t size = (size_t)s->config->head_dim * sizeof(float);
    for (int r = 0; event->layer == s->layers.from && r < event->count; r++) {
        int position = event->rows[r].position, head = s->heads.from;
        if (event->stage == PH_PROJECTED && position == c->query)
            memcpy(c->q, q_of(event, s->config, r, head), size);
        if (event->stage == PH_PROJECTED && position == c->key)
            memcpy(c->k, k_of(event, s->config, r, kv_head_of(s->config, head)), size);
        if (event->stage != PH_ATTENDED || position != c->query) continue;
        ph_attention(s->weights, s->scores, event, r, head);
        c->score = s->scores[c->key], c->weight = s->weights[c->key];
    }
}

enum { FREQUENCY, Q_NORM, K_NORM, CONTENT, POSITIONAL, CONTRIBUTION, UNROTATED, COLUMNS };
static const char *const KEYS[COLUMNS] = {"frequency",        "q_norm",       "k_norm",   "content_angle",
                                          "positional_angle", "contribution", "unrotated"};

static void take_apart(double v[COLUMNS], const Capture *c, const Planes *planes, int i) {
    int x = planes->x[i], y = planes->y[i];
    double qx = c->q[x], qy = y < 0 ? 0 : c->q[y], kx = c->k[x], ky = y < 0 ? 0 : c->k[y];
    v[FREQUENCY] = planes->frequencies[i];
    v[Q_NORM] = hypot(qx, qy) * planes->amplitudes[i], v[K_NORM] = hypot(kx, ky) * planes->amplitudes[i];
    v[CONTENT] = atan2(qx * ky - qy * kx, qx * kx + qy * ky),
    v[POSITIONAL] = (c->key - c->query) * v[FREQUENCY] + 0.0;
    v[CONTRIBUTION] = v[Q_NORM] * v[K_NORM] * cos(v[CONTENT] + v[POSITIONAL]);
    v[UNROTATED] = v[Q_NORM] * v[K_NORM] * cos(v[CONTENT]);
}

static void print_json(const Capture *c, const Planes *planes) {
    const Study *s = c->study;
    printf("{\"layer\": %d, \"head\": %d, \"query\": %d, \"key\": %d", s->layers.from, s->heads.from,
           c->query, c->key);
    print_json_field(stdout, "score", c->score), print_json_field(stdout, "scale", s->config->score_scale),
        print_json_field(stdout, "weight", c->weight);
    for (int i = 0; i < planes->count; i++) {
        double v[COLUMNS];
        take_apart(v, c, planes, i);
        printf("%s{\"pair\": %d, \"dims\": ", i ? ", " : ", \"pairs\": [", i),
            print_json_ids(stdout, (int32_t[]){planes->x[i], planes->y[i]}, 1 + (planes->y[i] >= 0));
        for (int column = 0; column < COLUMNS; column++) print_json_field(stdout, KEYS[column], v[column]);
        putchar('}');
    }
    puts("]}");
}

static void print_table(const Capture *c, const Planes *planes) {
    const Study *s = c->study;
    char query[128], key[128];
    escape_piece(query, sizeof query, s->job->tokenizer, s->job->ids[c->query], 24);
    escape_piece(key, sizeof key, s->job->tokenizer, s->job->ids[c->key], 24);
    printf("Layer %d, head %d: query %d \"%s\" looks at key %d \"%s\". Angles are in radians.\n\n",
           s->layers.from, s->heads.from, c->query, query, c->key, key);
    puts("pair  frequency      |q|      |k|  content  positional  contribution  unrotated");
    double sum = 0, unrotated = 0, v[COLUMNS];
    for (int i = 0; i < planes->count; i++, sum += v[CONTRIBUTION], unrotated += v[UNROTATED]) {
        take_apart(v, c, planes, i);
        printf("%4d %10.3e %8.3f %8.3f %8.3f %11.3f %13.3f %10.3f\n", i, v[FREQUENCY], v[Q_NORM], v[K_NORM],
               v[CONTENT], v[POSITIONAL], v[CONTRIBUTION], v[UNROTATED]);
    }
    printf("%-54s %13.3f %10.3f\n\n", " sum", sum, unrotated);
    printf("the engine's score  %.3f\ntimes %-13.4g %.3f\nsoftmax weight      %.4f\n", c->score,
           s->config->score_scale, c->score * s->config->score_scale, c->weight);
}

bool explain_score(const Study *s) {
    Capture c = {.study = s};
    ph_error *err = s->job->err;
    int window = s->config->layers[s->layers.from].window;
    const char *text = s->job->options.explain, *rest = parse_pair(&c.query, &c.key, text, ',');
    if (!rest || *rest || c.query >= s->count || c.key > c.query)
        return fail(err, PH_ARGUMENT, "--explain takes QUERY,KEY with KEY <= QUERY < %d, not \"%s\"",
                    s->count, text);
    if (window && c.query - c.key >= window)
        return fail(err, PH_ARGUMENT, "layer %d sees only the last %d tokens, so it has no such score",
                    s->layers.from, window);
    if (!study_run(s, observe, &c)) return false;
    Planes planes;
    planes_of(&planes, s, s->layers.from);
    s->job->options.json ? print_json(&c, &planes) : print_table(&c, &planes);
    return true;
}
