// Text generation with the library:  cc generate.c $(pkg-config --cflags --libs phasor)
#include "model.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void need(bool ok, const ph_error *err) {
    if (!ok) fprintf(stderr, "%s\n", err->message), exit(1);
}

int main(int argc, char **argv) {
    ph_error err = {PH_ARGUMENT, "usage: generate MODEL PROMPT"};
    need(argc == 3, &err);
    ph_model *model = ph_model_load(argv[1], NULL, &err);
    ph_tokenizer *tokenizer = model ? ph_model_tokenizer(model, NULL, &err) : NULL;
    ph_session *session = tokenizer ? ph_session_new(model, NULL, &err) : NULL;
    ph_sequence *sequence = session ? ph_sequence_new(session, NULL, &err) : NULL;
    need(sequence, &err);

    int rows = ph_model_config(model)->vocab_size, tokens = ph_tokenizer_size(tokenizer);
    ph_sampling settings = {.temperature = 0.7f, .top_p = 0.9f, .seed = 1};
    ph_sampler *sampler = ph_sampler_new(rows < tokens ? rows : tokens, &settings, &err);
    float *logits = malloc((size_t)rows * sizeof *logits);
    size_t count = 0;
    int32_t *ids = ph_encode(&count, tokenizer, argv[2], strlen(argv[2]), PH_ADD_BOS, &err);
    need(sampler && logits && ids && ph_feed(logits, sequence, ids, (int)count, &err), &err);

    ph_decoder decoder = {.tokenizer = tokenizer};
    char text[PH_MAX_DECODED];
    for (size_t i = 0; i < count; i++) ph_decode(text, &decoder, ids[i]), fputs(text, stdout);
    for (int i = 0; i < 100; i++) {
        int32_t id = ph_sample(sampler, logits);
        if (ph_tokenizer_is_end(tokenizer, id)) break;
        ph_decode(text, &decoder, id), fputs(text, stdout);
        need(ph_feed(logits, sequence, &id, 1, &err), &err);
    }
    ph_decode(text, &decoder, -1), puts(text);

    free(ids), free(logits), ph_sampler_free(sampler), ph_sequence_free(sequence);
    ph_session_free(session), ph_tokenizer_free(tokenizer), ph_model_free(model);
}
