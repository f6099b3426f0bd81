// Makes each of the library's allocations fail in turn. The Makefile compiles the library into this
// program with calloc, realloc and free renamed to the test_ functions below.
#undef calloc
#undef realloc
#undef free
#include "model.h"

#include <stdio.h>
#include <stdlib.h>

static long countdown, outstanding;

void *test_calloc(size_t count, size_t size) {
    return --countdown == 0 ? NULL : (outstanding++, calloc(count, size));
}
void *test_realloc(void *old, size_t size) {
    return --countdown == 0 ? NULL : (outstanding += !old, realloc(old, size));
}
void test_free(void *memory) { outstanding -= memory != NULL, free(memory); }

static bool use_everything(const char *path, const char *quantize, ph_error *err) {
    static float logits[4096];
    static const char TEXT[] = "Once upon a time <s> cafe\xCC\x81 \xF0\x9F\xA7\xAD";
    size_t count = 0;
    int32_t *ids = NULL, *chat = NULL, tokens[300] = {0};
    ph_tokenizer *tokenizer = NULL;
    ph_session *session = NULL;
    ph_sequence *sequence = NULL;
    ph_sampler *sampler = NULL;
    ph_model *model = ph_model_load(path, &(ph_model_options){quantize}, err);
    bool ok = model && (tokenizer = ph_model_tokenizer(model, NULL, err)) &&
              (chat = ph_encode_chat(&count, tokenizer, &(ph_message){PH_USER, TEXT, sizeof TEXT - 1}, 1,
                                     &(ph_chat_options){"llama2"}, err)) &&
              (ids = ph_encode(&count, tokenizer, TEXT, sizeof TEXT - 1, PH_ADD_BOS | PH_SPECIAL, err)) &&
              (session = ph_session_new(model, &(ph_session_options){.threads = 1}, err)) &&
              (sequence = ph_sequence_new(session, &(ph_sequence_options){.context = 400}, err)) &&
              (sampler = ph_sampler_new(100, NULL, err)) && ph_feed(logits, sequence, ids, (int)count, err) &&
              ph_feed(logits, sequence, tokens, 300, err);
    if (sequence && ph_sequence_length(sequence) != (ok ? 300 : 0) + (int)count &&
        ph_sequence_length(sequence) != 0)
        abort();
    test_free(ids), test_free(chat);
    ph_sampler_free(sampler), ph_sequence_free(sequence), ph_session_free(session),
        ph_tokenizer_free(tokenizer), ph_model_free(model);
    return ok;
}

int main(int argc, char **argv) {
    for (long failing = 1; argc > 1; failing++) {
        ph_error err = {0};
        countdown = failing;
        bool ok = use_everything(argv[1], argv[2], &err), has_failed = countdown <= 0;
        if (outstanding || ok == has_failed || (has_failed && err.status != PH_MEMORY))
            return fprintf(stderr, "allocation %ld: %ld leaked; \"%s\"\n", failing, outstanding, err.message),
                   1;
        if (ok) return printf("%ld\n", failing - 1), 0;
    }
    return 2;
}
