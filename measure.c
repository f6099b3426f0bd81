// The machine's ceilings, for judging how much of them the engine reaches.
#include "engine.h"

#include <math.h>
#include <time.h>

typedef struct {
    const ph_session *session;
    int streams; // 0 to multiply and not read
    Form form;
    double amount; // bytes or operations, of the whole team
} Trial;

// Reads this member's share of each matrix that a token passes through.
static double read_weights(Member *me, const Trial *trial) {
    const ph_model *model = trial->session->model;
    const Projection *projection = &model->classifier;
    double bytes = 0;
    do {
        for (int i = 0; i < projection->n_parts; i++) {
            const Matrix *matrix = &projection->parts[i].matrix;
            Range rows = team_share(me, matrix->rows);
            Ahead share = {matrix->data + (size_t)rows.from * row_bytes(matrix),
                           (size_t)(rows.to - rows.from) * row_bytes(matrix)};
            trial->session->kernels->stream(share, trial->streams);
            bytes += (double)matrix_bytes(matrix);
        }
        projection = projection->next;
    } while (projection != &model->classifier);
    return bytes;
}

static void run_trial(Member *me, void *context) {
    Trial *trial = context;
    double amount = trial->streams ? read_weights(me, trial)
                                   : trial->session->kernels->spin(trial->form, 1 << 20) * me->size;
    if (me->index == 0) trial->amount = amount;
}

static double best_rate(Trial trial) {
    double best = 0;
    for (int i = 0; i < 5; i++) {
        struct timespec start, end;
        clock_gettime(CLOCK_MONOTONIC, &start);
        team_run(trial.session->options.threads, run_trial, &trial);
        clock_gettime(CLOCK_MONOTONIC, &end);
        best = fmax(best, trial.amount / ((double)(end.tv_sec - start.tv_sec) +
                                          1e-9 * (double)(end.tv_nsec - start.tv_nsec)));
    }
    return best;
}

ph_ceilings ph_measure_ceilings(ph_session *session) {
    ph_ceilings ceilings = {0};
    for (int streams = 1; streams <= 16; streams *= 2) // processors differ in how many they like
        ceilings.bytes_per_second =
            fmax(ceilings.bytes_per_second, best_rate((Trial){.session = session, .streams = streams}));
    ceilings.float_ops = best_rate((Trial){.session = session, .form = FLOATS});
    Form form = session->forms[session->model->layers[0].parts[PH_GATE].matrix.type];
    ceilings.weight_ops =
        form == FLOATS ? ceilings.float_ops : best_rate((Trial){.session = session, .form = form});
    return ceilings;
}

double ph_measure_cache_ops(ph_session *session) {
    return best_rate((Trial){.session = session, .form = session->cache.narrow ? SHORTS : FLOATS});
}
