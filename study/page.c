// --html: report.html, with this run's data in place of its marker. The page gets q and k as they
// were before the rotation, and turns them itself; that is what lets its sliders move tokens.
#include "study/inspect.h"

enum { MOST_TOKENS = 512, MOST_BYTES = 14000000 };
static const char MARKER[] = "{\"marker\": null}";

static const unsigned char PAGE[] = {
#include "report.inc" // the Makefile makes this from report.html
    0};

typedef struct {
    Survey survey;
    float *vectors; // [layers][tokens][heads, then KV heads][head_dim]
} Recorder;

static size_t floats_per_token(const Study *s) {
    return (size_t)(size_of(s->heads) + size_of(kv_heads_of(s))) * (size_t)s->config->head_dim;
}

static void observe(const ph_event *event, void *user) {
    Recorder *recorder = user;
    const Study *s = recorder->survey.study;
    survey_observe(event, &recorder->survey);
    for (int r = 0; event->stage == PH_PROJECTED && contains(s->layers, event->layer) && r < event->count;
         r++) {
        float *out = recorder->vectors +
                     (size_t)((event->layer - s->layers.from) * s->count + event->rows[r].position) *
                         floats_per_token(s);
        size_t q_floats = (size_t)size_of(s->heads) * (size_t)s->config->head_dim;
        memcpy(out, q_of(event, s->config, r, s->heads.from), q_floats * sizeof *out);
        memcpy(out + q_floats, k_of(event, s->config, r, kv_heads_of(s).from),
               (floats_per_token(s) - q_floats) * sizeof *out);
    }
}

static void write_base64(FILE *out, const uint8_t *bytes, size_t size) {
    static const char DIGITS[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    for (size_t at = 0; at < size; at += 3) {
        uint32_t group = 0;
        for (size_t i = at; i < at + 3; i++) group = group << 8 | (i < size ? bytes[i] : 0);
        for (size_t i = 0; i < 4; i++)
            putc_unlocked(at + i <= size ? DIGITS[group >> (18 - 6 * i) & 63] : '=', out);
    }
}

static void write_layer(FILE *out, const Study *s, int l) {
    const ph_layer_config *layer = &s->config->layers[l];
    Planes planes;
    planes_of(&planes, s, l);
    fprintf(out, "{\"layer\": %d, \"window\": %d, \"x\": ", l, layer->window),
        print_json_ids(out, planes.x, planes.count);
    fprintf(out, ", \"y\": "), print_json_ids(out, planes.y, planes.count);
    fprintf(out, ", \"frequencies\": "), print_json_numbers(out, planes.frequencies, planes.count);
    fprintf(out, ", \"amplitudes\": "), print_json_numbers(out, planes.amplitudes, planes.count);
    fprintf(out, ", \"rope\": %d}", layer->rope);
}

static void write_data(FILE *out, const Study *s, const Recorder *recorder, size_t bytes) {
    const Job *job = s->job;
    Span name = span_of(job->options.paths[0]); // without its folders, which are nobody else's business
    while (name.size > 1 && name.data[name.size - 1] == '/') name.size--;
    for (const char *slash; (slash = memchr(name.data, '/', name.size));)
        name = (Span){slash + 1, name.size - (size_t)(slash + 1 - name.data)};

    fprintf(out, "{\"model\": "), json_write_string(out, name);
    fprintf(out, ", \"headDim\": %d, \"group\": %d, \"offset\": %lld, \"scale\": %.9g, \"tokens\": ",
            s->config->head_dim, s->config->n_heads / s->config->n_kv_heads,
            (long long)job->options.session.rope_offset, s->config->score_scale);
    print_json_tokens(out, s);
    for (int i = 0; i < s->config->n_ropes; i++)
        fputs(i ? ", {" : ", \"ropes\": [{", out), print_json_rope(out, &job->ropes[i], 1), fputc('}', out);
    for (int l = s->layers.from; l < s->layers.to; l++)
        fputs(l > s->layers.from ? ", " : "], \"layers\": [", out), write_layer(out, s, l);
    fprintf(out, "], \"heads\": "), survey_print_json(out, &recorder->survey);
    fprintf(out, ", \"vectors\": \""), write_base64(out, (const uint8_t *)recorder->vectors, bytes),
        fputs("\"}", out);
}

bool write_page(const Study *s) {
    Job *job = s->job;
    size_t per_token = (size_t)size_of(s->layers) * floats_per_token(s) * sizeof(float),
           bytes = per_token * (size_t)s->count;
    size_t fitting = (size_t)MOST_BYTES / 4 * 3 / per_token;
    if (s->count < 2) return fail(job->err, PH_ARGUMENT, "a page takes at least 2 tokens");
    if (s->count > MOST_TOKENS || (size_t)s->count > fitting)
        return fail(job->err, PH_UNSUPPORTED,
                    "a page of %d tokens would take %.1f MB; shorten the text to %zu tokens, or narrow it "
                    "with --layer or --head (%d tokens at most)",
                    s->count, (double)bytes * 4 / 3e6, fitting < MOST_TOKENS ? fitting : MOST_TOKENS,
                    MOST_TOKENS);

    Recorder recorder;
    Output file;
    if (!survey_start(&recorder.survey, s) ||
        !ALLOCATE(recorder.vectors, &job->arena, bytes / sizeof(float), job->err) ||
        !study_run(s, observe, &recorder) || !output_open(&file, job->options.html, job->err))
        return false;
    survey_finish(&recorder.survey);
    const char *page = (const char *)PAGE, *marker = strstr(page, MARKER);
    fwrite(page, 1, (size_t)(marker - page), file.stream);
    write_data(file.stream, s, &recorder, bytes);
    fputs(marker + strlen(MARKER), file.stream);
    return output_close(&file, true, job->err) && (note("wrote %s", job->options.html), true);
}
