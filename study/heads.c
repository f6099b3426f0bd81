// What each head does, summed up as the pass goes: no attention map is ever held.
#include "study/inspect.h"

#include <math.h>
#include <stdlib.h>

static const struct {
    const char *key, *title;
    double sign; // which end of the scale is listed first
} MEASURE[MEASURES] = {
    {"previous", "Previous-token heads: weight on the token just before", 1},
    {"induction", "Induction heads: weight on what followed this token earlier", 1},
    {"first", "Sinks: weight on the first token", 1},
    {"distance", "Most local heads: mean distance in tokens", -1},
    {"entropy", "Broadest heads: entropy in nats", 1},
};

static int count_heads(const Study *s) { return size_of(s->layers) * size_of(s->heads); }

bool survey_start(Survey *survey, const Study *s) {
    Job *job = s->job;
    size_t planes = (size_t)(s->config->head_dim + 1) / 2;
    double *norms;
    int *last_seen; // position + 1, by token
    *survey = (Survey){.study = s};
    if (!ALLOCATE(survey->heads, &job->arena, count_heads(s), job->err) ||
        !ALLOCATE(norms, &job->arena, 2 * planes * (size_t)count_heads(s), job->err) ||
        !ALLOCATE(survey->earlier, &job->arena, s->count, job->err) ||
        !ALLOCATE(last_seen, &job->arena, s->config->vocab_size, job->err))
        return false;
    for (int i = 0; i < count_heads(s); i++, norms += 2 * planes)
        survey->heads[i] = (Head){s->layers.from + i / size_of(s->heads),
                                  s->heads.from + i % size_of(s->heads),
                                  {0},
                                  norms,
                                  norms + planes};
    for (int i = 0; i < s->count; i++) {
        survey->earlier[i] = last_seen[job->ids[i]] - 1, last_seen[job->ids[i]] = i + 1;
        survey->n_repeats += survey->earlier[i] >= 0;
    }
    return true;
}

static void add_attention(const Survey *survey, Head *head, const ph_event *event, int row) {
    const Study *s = survey->study;
    int position = event->rows[row].position, window = s->config->layers[head->layer].window;
    const float *weights = s->weights;
    double log_total = ph_attention(s->weights, s->scores, event, row, head->head);

    enum { WAYS = 8 }; // separate sums, which the compiler can do as vectors
    float distance[WAYS] = {0}, score[WAYS] = {0};
    int key = window ? max_int(0, position + 1 - window) : 0;
    for (; key + WAYS <= position + 1; key += WAYS)
        for (int i = 0; i < WAYS; i++)
            distance[i] += weights[key + i] * (float)(position - key - i),
                score[i] += weights[key + i] * s->scores[key + i];
    for (; key <= position; key++)
        distance[0] += weights[key] * (float)(position - key), score[0] += weights[key] * s->scores[key];

    double *measures = head->measures,
           entropy = log_total; // the log of a weight is its scaled score less this
    for (int i = 0; i < WAYS; i++)
        measures[DISTANCE] += distance[i], entropy -= (double)score[i] * s->config->score_scale;
    measures[ENTROPY] += fmax(entropy, 0), measures[PREVIOUS] += weights[position - 1],
        measures[FIRST] += weights[0];
    for (int at = survey->earlier[position]; at >= 0; at = survey->earlier[at])
        measures[INDUCTION] += weights[at + 1];
}

static void add_norms(double *squares, const float *v, const Planes *planes) {
    for (int i = 0; i < planes->count; i++)
        squares[i] +=
            v[planes->x[i]] * v[planes->x[i]] + (planes->y[i] < 0 ? 0 : v[planes->y[i]] * v[planes->y[i]]);
}

// The first token is left out: it has no choice of where to look.
void survey_observe(const ph_event *event, void *user) {
    const Survey *survey = user;
    const Study *s = survey->study;
    if (!contains(s->layers, event->layer) || event->stage == PH_ROTATED) return;
    Planes planes;
    planes_of(&planes, s, event->layer);
    Head *head = survey->heads + (size_t)(event->layer - s->layers.from) * (size_t)size_of(s->heads);
    for (int i = 0; i < size_of(s->heads); i++, head++)
        for (int row = event->rows[0].position == 0; row < event->count; row++) {
            if (event->stage == PH_ATTENDED) {
                add_attention(survey, head, event, row);
                continue;
            }
            add_norms(head->q_norms, q_of(event, s->config, row, head->head), &planes);
            add_norms(head->k_norms, k_of(event, s->config, row, kv_head_of(s->config, head->head)), &planes);
        }
}

void survey_finish(Survey *survey) {
    const Study *s = survey->study;
    for (Head *head = survey->heads; head < survey->heads + count_heads(s); head++) {
        for (int m = 0; m < MEASURES; m++)
            head->measures[m] /= m == INDUCTION ? survey->n_repeats : s->count - 1; // NaN if there were none
        for (int i = 0; i < (s->config->head_dim + 1) / 2; i++)
            head->q_norms[i] = sqrt(head->q_norms[i] / (s->count - 1)),
            head->k_norms[i] = sqrt(head->k_norms[i] / (s->count - 1));
    }
}

void survey_print_json(FILE *out, const Survey *survey) {
    int planes = (survey->study->config->head_dim + 1) / 2;
    for (const Head *head = survey->heads; head < survey->heads + count_heads(survey->study); head++) {
        fprintf(out, "%s{\"layer\": %d, \"head\": %d", head == survey->heads ? "[" : ", ", head->layer,
                head->head);
        for (int m = 0; m < MEASURES; m++) print_json_field(out, MEASURE[m].key, head->measures[m]);
        fprintf(out, ", \"q_norms\": "), print_json_numbers(out, head->q_norms, planes);
        fprintf(out, ", \"k_norms\": "), print_json_numbers(out, head->k_norms, planes), fputc('}', out);
    }
    fputc(']', out);
}

// ---- The ranking

// |q| |k| bounds what a pair can add to a score. One bar stands for one pair, or for a few.
static void draw_spectrum(const Head *head, int planes) {
    static const char *const BARS[] = {"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
    double sizes[PH_MAX_PAIRS] = {0}, highest = 1e-30;
    int per_bar = divide_up(planes, 32);
    for (int i = 0; i < planes; i++)
        highest = fmax(highest, sizes[i / per_bar] += head->q_norms[i] * head->k_norms[i]);
    for (int i = 0; i < divide_up(planes, per_bar); i++)
        fputs(BARS[(int)fmin(7, fmax(0, 8 * sizes[i] / highest))], stdout);
}

typedef struct {
    double key;
    const Head *head;
} Place;

static int by_key(const void *a, const void *b) {
    const Place *x = a, *y = b;
    return x->key != y->key ? (x->key < y->key) - (x->key > y->key)
                            : (x->head > y->head) - (x->head < y->head);
}

static void print_list(const Survey *survey, Place *places, Measure by) {
    const Study *s = survey->study;
    printf("\n%s\n", MEASURE[by].title);
    if (by == INDUCTION && !survey->n_repeats)
        return (void)puts("  no token repeats; try a text that says the same thing twice");
    for (int i = 0; i < count_heads(s); i++)
        places[i] = (Place){survey->heads[i].measures[by] * MEASURE[by].sign, &survey->heads[i]};
    qsort(places, (size_t)count_heads(s), sizeof *places, by_key);
    for (int i = 0; i < min_int(s->job->options.top, count_heads(s)); i++) {
        const Head *head = places[i].head;
        printf("  %3d.%-2d", head->layer, head->head);
        for (int m = 0; m < MEASURES; m++)
            isnan(head->measures[m]) ? printf(" %9s", "-") : printf(" %9.2f", head->measures[m]);
        printf("  "), draw_spectrum(head, (s->config->head_dim + 1) / 2), putchar('\n');
    }
}

bool rank_heads(const Study *s) {
    Survey survey;
    Place *places;
    if (s->count < 2) return fail(s->job->err, PH_ARGUMENT, "ranking heads takes at least 2 tokens");
    if (!survey_start(&survey, s) || !ALLOCATE(places, &s->job->arena, count_heads(s), s->job->err) ||
        !study_run(s, survey_observe, &survey))
        return false;
    survey_finish(&survey);
    if (s->job->options.json) {
        printf("{\"tokens\": "), print_json_tokens(stdout, s);
        printf(", \"heads\": "), survey_print_json(stdout, &survey), puts("}");
        return true;
    }
    printf("%d heads on %d tokens\n\n    head", count_heads(s), s->count);
    for (int m = 0; m < MEASURES; m++) printf(" %9s", MEASURE[m].key);
    puts("  |q||k| by pair, fast to slow");
    for (Measure m = 0; m < MEASURES; m++) print_list(&survey, places, m);
    return true;
}
