// From a path to the right readers. Files are known by their content, never by their extension.
#include "formats/checkpoint.h"

#include "formats/gguf.h"

#include <stdlib.h>

static bool keep_mapped(Span *file, Checkpoint *checkpoint, const char *path, ph_error *err) {
    if (!buffer_reserve(&checkpoint->files, sizeof *file, err) || !file_map(file, path, err)) return false;
    return buffer_add(&checkpoint->files, file, sizeof *file, err);
}

static bool is_safetensors(Span file) {
    return file.size > 8 && memcmp(file.data + 4, "\0\0\0\0{", 5) == 0; // a header's length, then JSON
}

static const char *beside(Checkpoint *checkpoint, const char *path, const char *name, ph_error *err) {
    const char *slash = strrchr(path, '/');
    return arena_printf(&checkpoint->arena, err, "%.*s%s", slash ? (int)(slash - path + 1) : 0, path, name);
}

// ---- A Hugging Face folder

static Json *map_json(Checkpoint *checkpoint, const char *path, ph_error *err) {
    Span file;
    Json *json = keep_mapped(&file, checkpoint, path, err) ? json_parse(file, err) : NULL;
    if (!json || json_type(json) == JSON_OBJECT) return json;
    free(json);
    return fail(err, PH_FORMAT, "should hold a JSON object");
}

static bool read_settings(Checkpoint *checkpoint, const char *path,
                          bool (*read)(Checkpoint *, const Json *, ph_error *), ph_error *err) {
    Json *json = map_json(checkpoint, path, err);
    bool ok = json && read(checkpoint, json, err);
    free(json);
    return ok || blame(err, path);
}

static bool read_shard(Checkpoint *checkpoint, const char *path, ph_error *err) {
    Span file;
    return (keep_mapped(&file, checkpoint, path, err) && read_safetensors(checkpoint, file, err)) ||
           blame(err, path);
}

static bool read_shards(Checkpoint *checkpoint, const char *index_path, const Json *index, ph_error *err) {
    enum { MAX_SHARDS = 1024 };
    const char *done[MAX_SHARDS];
    int n_done = 0;
    const Json *map = json_get(index, "weight_map");
    if (json_type(map) != JSON_OBJECT) return fail(err, PH_FORMAT, "%s: has no weight_map", index_path);
    JSON_EACH (tensor, map) {
        bool is_new = true;
        for (int i = n_done; i > 0 && is_new; i--) is_new = !json_is(tensor + 1, done[i - 1]);
        if (!is_new) continue;
        Span name = json_string(&checkpoint->arena, tensor + 1, err);
        if (!name.data) return false;
        if (!name.size || strchr(name.data, '/') || n_done == MAX_SHARDS)
            return fail(err, PH_FORMAT, "%s: the shard %.*s is not one of at most %d files in this folder",
                        index_path, SHOW(json_source(tensor + 1)), MAX_SHARDS);
        done[n_done++] = name.data;
        const char *path = beside(checkpoint, index_path, name.data, err);
        if (!path || !read_shard(checkpoint, path, err)) return false;
    }
    return true;
}

// `weights` is model.safetensors, whether or not it exists, or the file that the user named.
static bool read_folder(Checkpoint *checkpoint, const char *weights, ph_error *err) {
    const char *config = beside(checkpoint, weights, "config.json", err);
    const char *generation = beside(checkpoint, weights, "generation_config.json", err);
    const char *index = beside(checkpoint, weights, "model.safetensors.index.json", err);
    checkpoint->tokenizer_path = beside(checkpoint, weights, strchr(weights, '/') ? "" : ".", err);
    if (!config || !generation || !index || !checkpoint->tokenizer_path) return false;
    checkpoint->config.format = "safetensors";
    if (!read_settings(checkpoint, config, read_config, err)) return false;
    if (file_exists(generation) && !read_settings(checkpoint, generation, read_end_ids, err)) return false;

    bool is_whole = file_exists(weights) && !strstr(weights + strlen(config) - strlen("config.json"), "-of-");
    if (is_whole || !file_exists(index)) {
        if (file_exists(weights)) return read_shard(checkpoint, weights, err);
        return fail(err, PH_IO, "%s is missing; export.py converts a folder with pytorch_model.bin", weights);
    }
    Json *json = map_json(checkpoint, index, err);
    bool ok = json ? read_shards(checkpoint, index, json, err) : blame(err, index) != NULL;
    free(json);
    return ok;
}

// ---- One file

static bool read_file(Checkpoint *checkpoint, Span file, const char *path, ph_error *err) {
    if (is_gguf(file)) {
        checkpoint->tokenizer_path = arena_printf(&checkpoint->arena, err, "%s", path);
        return checkpoint->tokenizer_path && read_gguf(checkpoint, file, err);
    }
    if (span_starts(file, "PK\3\4"))
        return fail(err, PH_UNSUPPORTED, "is a PyTorch pickle; convert it with export.py");
    if (span_starts(file, "{\n") || span_starts(file, "{\r") || span_starts(file, "{\""))
        return fail(err, PH_FORMAT, "is JSON, not a checkpoint; name the model's folder");

    const char *tokenizer = beside(checkpoint, path, "tokenizer.bin", err);
    if (!tokenizer) return false;
    checkpoint->tokenizer_path = file_exists(tokenizer) ? tokenizer : "tokenizer.bin";
    return read_llama2c(checkpoint, file, err);
}

bool checkpoint_open(Checkpoint *checkpoint, const char *path, ph_error *err) {
    if (is_folder(path)) {
        const char *slash = path[strlen(path) - 1] == '/' ? "" : "/";
        const char *weights = arena_printf(&checkpoint->arena, err, "%s%smodel.safetensors", path, slash);
        return weights && read_folder(checkpoint, weights, err);
    }
    Span file;
    if (!keep_mapped(&file, checkpoint, path, err)) return blame(err, path);
    if (is_safetensors(file)) return read_folder(checkpoint, path, err);
    return read_file(checkpoint, file, path, err) || blame(err, path);
}

void checkpoint_close(Checkpoint *checkpoint) {
    Span *files = checkpoint->files.data;
    for (size_t i = 0; i < checkpoint->files.size / sizeof *files; i++) file_unmap(&files[i]);
    free(checkpoint->files.data);
    free(checkpoint->tensors.data);
    arena_free(&checkpoint->arena);
}
