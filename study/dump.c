// --dump: attention, q and k as .npy files, written as the pass goes.
#include "base/npy.h"
#include "study/inspect.h"

enum { ATTENTION, Q, K, Q_ROTATED, K_ROTATED, ARRAYS };
static const char *const NAMES[ARRAYS] = {"attention", "q", "k", "q_rotated", "k_rotated"};

typedef struct {
    const Study *study;
    Output *files; // [layers][ARRAYS]
    off_t header;
} Dumper;

static void observe(const ph_event *event, void *user) {
    const Dumper *d = user;
    const Study *s = d->study;
    if (!contains(s->layers, event->layer)) return;
    Output *files = d->files + (size_t)(event->layer - s->layers.from) * ARRAYS;
    size_t size = (size_t)s->config->head_dim * sizeof(float), count = (size_t)s->count;
    for (int r = 0; event->stage != PH_ATTENDED && r < event->count; r++) {
        bool is_rotated = event->stage == PH_ROTATED;
        fwrite(q_of(event, s->config, r, s->heads.from), size, (size_t)size_of(s->heads),
               files[is_rotated ? Q_ROTATED : Q].stream);
        fwrite(k_of(event, s->config, r, kv_heads_of(s).from), size, (size_t)size_of(kv_heads_of(s)),
               files[is_rotated ? K_ROTATED : K].stream);
    }
    for (int head = s->heads.from; event->stage == PH_ATTENDED && head < s->heads.to; head++) {
        size_t first_row = (size_t)(head - s->heads.from) * count + (size_t)event->rows[0].position;
        fseeko(files[ATTENTION].stream, d->header + (off_t)(first_row * count * sizeof(float)), SEEK_SET);
        memset(s->weights, 0, count * sizeof(float));
        for (int r = 0; r < event->count; r++) {
            ph_attention(s->weights, NULL, event, r, head);
            fwrite(s->weights, sizeof(float), count, files[ATTENTION].stream);
        }
    }
}

static bool open_array(Dumper *d, int index) {
    const Study *s = d->study;
    int array = index % ARRAYS;
    char name[48];
    snprintf(name, sizeof name, "layer%d.%s.npy", s->layers.from + index / ARRAYS, NAMES[array]);
    if (!job_open_in_folder(&d->files[index], s->job, s->job->options.dump, name)) return false;
    size_t count = (size_t)s->count,
           heads = (size_t)size_of(array == K || array == K_ROTATED ? kv_heads_of(s) : s->heads);
    npy_write_header(d->files[index].stream, "<f4",
                     array == ATTENTION ? (size_t[]){heads, count, count}
                                        : (size_t[]){count, heads, (size_t)s->config->head_dim},
                     3);
    d->header = ftello(d->files[index].stream);
    return true;
}

static bool write_settings(const Study *s) {
    Job *job = s->job;
    Output file;
    if (!job_open_in_folder(&file, job, job->options.dump, "settings.json")) return false;
    FILE *out = file.stream;
    fprintf(out, "{\"tokens\": "), print_json_tokens(out, s);
    fprintf(out, ", \"ids\": "), print_json_ids(out, job->ids, job->n_ids);
    fprintf(out,
            ", \"first_head\": %d, \"first_kv_head\": %d, \"n_heads\": %d, \"n_kv_heads\": %d, \"precise\": "
            "%s, \"rope_offset\": %lld",
            s->heads.from, kv_heads_of(s).from, s->config->n_heads, s->config->n_kv_heads,
            job->options.session.precise ? "true" : "false", (long long)job->options.session.rope_offset);
    print_json_field(out, "score_scale", s->config->score_scale);
    for (int l = s->layers.from; l < s->layers.to; l++) {
        const ph_layer_config *layer = &s->config->layers[l];
        fprintf(out, "%s{\"layer\": %d, \"window\": %d, \"rope\": %s",
                l > s->layers.from ? ", " : ", \"layers\": [", l, layer->window,
                layer->rope < 0 ? "null" : "{");
        if (layer->rope >= 0)
            print_json_rope(out, &job->ropes[layer->rope], job->options.session.rope_offset + s->count);
        fputs(layer->rope < 0 ? "}" : "}}", out);
    }
    fputs("]}\n", out);
    return output_close(&file, true, job->err);
}

bool write_dump(const Study *s) {
    Job *job = s->job;
    Dumper d = {.study = s};
    int n_files = size_of(s->layers) * ARRAYS;
    if (!ALLOCATE(d.files, &job->arena, n_files, job->err)) return false;
    bool ok = true;
    for (int i = 0; ok && i < n_files; i++) ok = open_array(&d, i);
    ok = ok && study_run(s, observe, &d);
    for (int i = 0; i < n_files; i++) ok = output_close(&d.files[i], ok, job->err);
    ok = ok && write_settings(s);
    if (ok) note("wrote %d arrays and settings.json to %s", n_files, job->options.dump);
    return ok;
}
