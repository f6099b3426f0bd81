// An observer: for each head, which token does the last one attend to most?
#include "model.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    int n_heads, last;
    float *weights; // [last + 1]
} Watcher;

static void watch(const ph_event *event, void *user) {
    Watcher *w = user;
    int row = event->count - 1; // a long text comes in pieces, and only the final one matters here
    if (event->stage != PH_ATTENDED || event->rows[row].position != w->last) return;
    printf("layer %2d:", event->layer);
    for (int head = 0; head < w->n_heads; head++) {
        ph_attention(w->weights, NULL, event, row, head);
        int best = 0;
        for (int key = 1; key <= w->last; key++)
            if (w->weights[key] > w->weights[best]) best = key;
        printf("  %3d (%.2f)", best, w->weights[best]);
    }
    putchar('\n');
}

int main(int argc, char **argv) {
    ph_error err = {PH_ARGUMENT, "usage: observe MODEL TEXT"};
    size_t count = 0;
    ph_model *model = argc == 3 ? ph_model_load(argv[1], NULL, &err) : NULL;
    ph_tokenizer *tokenizer = model ? ph_model_tokenizer(model, NULL, &err) : NULL;
    int32_t *ids =
        tokenizer ? ph_encode(&count, tokenizer, argv[2], strlen(argv[2]), PH_ADD_BOS, &err) : NULL;
    ph_session *session = ids ? ph_session_new(model, NULL, &err) : NULL;
    ph_sequence *sequence = session ? ph_sequence_new(session, NULL, &err) : NULL;

    Watcher watcher = {model ? ph_model_config(model)->n_heads : 0, (int)count - 1,
                       calloc(count + 1, sizeof(float))};
    if (sequence) ph_observe(session, watch, &watcher);
    bool ok = sequence && watcher.weights && ph_feed(NULL, sequence, ids, (int)count, &err);
    if (!ok) fprintf(stderr, "%s\n", err.message);

    free(watcher.weights), free(ids), ph_sequence_free(sequence);
    ph_session_free(session), ph_tokenizer_free(tokenizer), ph_model_free(model);
    return !ok;
}
