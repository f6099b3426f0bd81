// libFuzzer's entry to each parser. The environment's FUZZ_TARGET picks one, and tools/fuzz.py runs
// them all. What loads is also used, so that a size that was checked wrongly shows up.
#include "base/npy.h"
#include "commands/job.h"

#include <stdlib.h>
#include <unistd.h>

static void write_file(const char *path, Span content) {
    FILE *file = fopen(path, "wb");
    if (!file || fwrite(content.data, 1, content.size, file) != content.size || fclose(file)) abort();
}

static void use_tokenizer(const char *path) {
    static const char TEXT[] = " Once <s> the\n\n ab's 12 e\xCC\x81 \xF0\x9F\xA7\xAD\xFF<|im_end|> ";
    const ph_message messages[] = {
        {PH_SYSTEM, TEXT, 9}, {PH_USER, TEXT, sizeof TEXT - 1}, {PH_ASSISTANT, TEXT, 5}, {PH_USER, "", 0}};
    ph_error err;
    size_t count;
    ph_tokenizer *tokenizer = ph_tokenizer_load(path, &err);
    if (!tokenizer) return;
    free(ph_encode_chat(&count, tokenizer, messages, 4, NULL, &err));
    free(ph_encode_chat(&count, tokenizer, messages + 1, 1, NULL, &err));
    int32_t *ids = ph_encode(&count, tokenizer, TEXT, sizeof TEXT - 1, PH_ADD_BOS | PH_SPECIAL, &err);
    ph_decoder decoder = {.tokenizer = tokenizer, .show_special = true};
    for (size_t i = 0; ids && i < count; i++) ph_decode((char[PH_MAX_DECODED]){0}, &decoder, ids[i]);
    free(ids), ph_tokenizer_free(tokenizer);
}

static void use_model(const char *path) {
    ph_error err;
    ph_model *model = ph_model_load(path, NULL, &err);
    ph_session *session = model ? ph_session_new(model, &(ph_session_options){.threads = 1}, &err) : NULL;
    ph_sequence *sequence = session ? ph_sequence_new(session, NULL, &err) : NULL;
    float *logits = sequence ? malloc((size_t)ph_model_config(model)->vocab_size * sizeof *logits) : NULL;
    if (logits) ph_feed(logits, sequence, (int32_t[]){0, ph_model_config(model)->vocab_size - 1, 0}, 3, &err);
    free(logits), ph_sequence_free(sequence), ph_session_free(session), ph_model_free(model);
}

static void use_json(Span text) {
    Json *root = json_parse(text, &(ph_error){0});
    char *bytes = malloc(text.size + 1);
    for (const Json *value = root; bytes && root && value < root + root->extent; value++) {
        json_write_string(stdout, (Span){bytes, json_unescape(bytes, value)});
        json_write_number(stdout,
                          json_number(json_get(value, "a")) + json_number(value) + (double)json_count(value));
    }
    free(bytes), free(root);
}

// Encoding and then decoding any text must not lose a byte of it.
static void use_text(Span text) {
    static ph_tokenizer *tokenizers[3];
    static const char *const PATHS[] = {"gpt2.json", "llama3.json",
                                        "qwen.json"}; // the last one's NFC may change it
    for (int i = 0; i < COUNT(PATHS); i++) {
        if (!tokenizers[i]) tokenizers[i] = ph_tokenizer_load(PATHS[i], &(ph_error){0});
        size_t count, at = 0, size;
        int32_t *ids = ph_encode(&count, tokenizers[i], text.data, text.size, 0, &(ph_error){0});
        for (size_t j = 0; i < 2 && j < count; j++, at += size) {
            const char *piece = ph_piece(&size, tokenizers[i], ids[j]);
            if (size > text.size - at || memcmp(piece, text.data + at, size) != 0) abort();
        }
        if (i < 2 && at != text.size) abort();
        free(ids);
    }
}

static void use_prompts(void) {
    ph_error err;
    Job job = {.err = &err};
    if (parse_options(&job.options, 10,
                      (char *[]){"", "model", "--prompts", "input", "-c", "12", "-j", "1", "--batch", "2"},
                      &err) &&
        job_load(&job, "model") && job_load_tokenizer(&job, true))
        run_prompts(&job);
    job_close(&job);
}

// A folder's files come one after another, each after a line of the form "@name".
static void write_folder(Span all) {
    static const char *const NAMES[] = {"config.json",
                                        "generation_config.json",
                                        "model.safetensors.index.json",
                                        "model.safetensors",
                                        "shard",
                                        "tokenizer.json",
                                        "tokenizer.model",
                                        "tokenizer_config.json",
                                        "chat_template.jinja"};
    for (int i = 0; i < COUNT(NAMES); i++) {
        char mark[48];
        size_t size = (size_t)snprintf(mark, sizeof mark, "\n@%s\n", NAMES[i]);
        const char *from = memmem(all.data, all.size, mark, size), *end = all.data + all.size;
        const char *to = from ? memmem(from + size, (size_t)(end - from) - size, "\n@", 2) : NULL;
        from ? write_file(NAMES[i], (Span){from + size, (size_t)((to ? to : end) - from) - size})
             : (void)unlink(NAMES[i]);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const char *name = getenv("FUZZ_TARGET");
    Span target = span_of(name ? name : ""), input = {(const char *)data, size};
    Npy array;
    if (span_is(target, "json")) return use_json(input), use_text(input), 0;
    if (span_is(target, "npy")) {
        size_t last = 0;
        if (!npy_parse(&array, input, &(ph_error){0})) return 0;
        for (int axis = 0; axis < array.rank; axis++) last += (array.shape[axis] - 1) * array.strides[axis];
        return json_write_number(stdout, npy_item(&array, last)), 0;
    }
    bool is_folder = span_starts(input, "\n@");
    is_folder ? write_folder(input) : write_file("input", input);
    if (span_is(target, "prompts")) return is_folder ? 0 : (use_prompts(), 0);
    if (!span_is(target, "tokenizers")) use_model(is_folder ? "." : "input");
    if (span_is(target, "tokenizers") || span_is(target, "gguf")) use_tokenizer(is_folder ? "." : "input");
    return 0;
}
