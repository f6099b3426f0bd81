// info: what was loaded, and where each RoPE setting came from.
#include "commands/job.h"

#include <math.h>

static const char *const ORIGINS[] = {
    [PH_FROM_DEFAULT] = "default", [PH_FROM_FILE] = "file", [PH_FROM_CALLER] = "flag"};

typedef struct {
    int n_types;
    struct {
        const char *name;
        double parameters;
    } types[16];
    double parameters, bytes;
} Census;

static Census take_census(const Job *job) {
    Census census = {0};
    for (int l = 0; l < job->config->n_layers; l++)
        for (ph_role role = l ? PH_ATTENTION_NORM : 0; role < PH_ROLES; role++) {
            ph_weights w = ph_model_weights(job->model, l, role);
            if (!w.type || (role == PH_EMBEDDING && job->config->tied)) continue;
            double parameters = (double)w.rows * (w.cols + !!w.bias);
            census.parameters += parameters, census.bytes += (double)w.bytes;
            int i = 0;
            while (i < census.n_types && strcmp(census.types[i].name, w.type) != 0) i++;
            if (w.rows > 1)
                census.types[i].name = w.type, census.types[i].parameters += parameters,
                census.n_types += i == census.n_types;
        }
    return census;
}

double count_parameters(const Job *job) { return take_census(job).parameters; }

static ph_rope_origin origin_of(const Job *job, int index) {
    ph_rope_origin origin = job->config->rope_origins[index];
    origin.pairing = job->options.pairing ? PH_FROM_CALLER : PH_FROM_FILE; // by its format and family
    if (job->options.theta > 0 && index == 0) origin.theta = PH_FROM_CALLER;
    if (job->options.scaling && index == 0) origin.scaling = PH_FROM_CALLER;
    return origin;
}

static const char *scaling_name(const ph_rope *rope) {
    return rope->divisors && !rope->scaling ? "per_pair" : ph_rope_scaling_name(rope->scaling);
}

void print_json_rope(FILE *out, const ph_rope *rope, int64_t length) {
    double frequencies[PH_MAX_PAIRS];
    ph_rope_frequencies(frequencies, rope, length);
    fprintf(out, "\"pairing\": \"%s\", \"rotated_dims\": %d, \"scaling\": \"%s\", \"original_length\": %d",
            pairing_name(rope->pairing), rope->dims, scaling_name(rope), rope->original_length);
    print_json_field(out, "theta", rope->theta), print_json_field(out, "factor", rope->factor);
    print_json_field(out, "amplitude", ph_rope_amplitude(rope));
    fprintf(out, ", \"frequencies\": "), print_json_numbers(out, frequencies, rope->dims / 2);
}

static void print_json(const Job *job, const Census *census) {
    const ph_config *c = job->config;
    const ph_session_options *session = ph_session_settings(job->session);
    printf("{\"format\": \"%s\", \"architecture\": \"%s\", \"dim\": %d, \"hidden_dim\": %d, \"n_layers\": "
           "%d, \"n_heads\": %d, \"n_kv_heads\": %d, "
           "\"head_dim\": %d, \"vocab_size\": %d, \"length\": %d, \"tied\": %s, \"parameters\": %.0f, "
           "\"weight_bytes\": %.0f, "
           "\"cache_bytes_per_token\": %zu, \"isa\": \"%s\", \"threads\": %d, \"rope_offset\": %lld",
           c->format, c->family, c->dim, c->hidden_dim, c->n_layers, c->n_heads, c->n_kv_heads, c->head_dim,
           c->vocab_size, c->length, c->tied ? "true" : "false", census->parameters, census->bytes,
           ph_cache_bytes(job->session), session->isa, session->threads, (long long)session->rope_offset);
    print_json_field(stdout, "norm_epsilon", c->norm_epsilon);
    printf(", \"types\": {");
    for (int i = 0; i < census->n_types; i++)
        printf("%s\"%s\": %.0f", i ? ", " : "", census->types[i].name, census->types[i].parameters);
    printf("}, \"layers\": [");
    for (int l = 0; l < c->n_layers; l++)
        printf("%s{\"rope\": %d, \"window\": %d}", l ? ", " : "", c->layers[l].rope, c->layers[l].window);
    printf("], \"rope\": [");
    for (int i = 0; i < c->n_ropes; i++) {
        ph_rope_origin origin = origin_of(job, i);
        fputs(i ? ", {" : "{", stdout), print_json_rope(stdout, &job->ropes[i], 1);
        if (origin.overruled_theta != 0) print_json_field(stdout, "overruled_theta", origin.overruled_theta);
        printf(", \"origin\": {\"theta\": \"%s\", \"pairing\": \"%s\", \"rotated_dims\": \"%s\", "
               "\"scaling\": \"%s\"}}",
               ORIGINS[origin.theta], ORIGINS[origin.pairing], ORIGINS[origin.dims], ORIGINS[origin.scaling]);
    }
    const char *format = job->tokenizer ? ph_tokenizer_chat_format(job->tokenizer) : NULL;
    printf("], \"chat_format\": "), format ? printf("\"%s\"}\n", format) : puts("null}");
}

static void print_layers(const ph_config *c, int rope) {
    int count = 0;
    for (int l = 0; l < c->n_layers; l++) count += c->layers[l].rope == rope;
    printf(count == c->n_layers ? "every layer" : count ? "layers" : "no layer");
    for (int l = 0; l < c->n_layers && count < c->n_layers; l++)
        if (c->layers[l].rope == rope) printf(" %d", l);
    putchar('\n');
}

static void print_rope(const Job *job, int index) {
    const ph_rope *rope = &job->ropes[index];
    ph_rope_origin origin = origin_of(job, index);
    double frequencies[PH_MAX_PAIRS], turn = 2 * acos(-1);
    ph_rope_frequencies(frequencies, rope, 1);
    printf("\nRoPE in "), print_layers(job->config, index);
    printf("  pairing       %s (%s)\n", pairing_name(rope->pairing), ORIGINS[origin.pairing]);
    printf("  rotated dims  %d of %d (%s)\n", rope->dims, job->config->head_dim, ORIGINS[origin.dims]);
    printf("  theta         %.9g (%s)", rope->theta, ORIGINS[origin.theta]);
    if (origin.overruled_theta != 0)
        printf("; the top-level rope_theta of %.9g is overruled", origin.overruled_theta);
    printf("\n  scaling       %s", rope->scaling || rope->divisors ? scaling_name(rope) : "none");
    if (rope->scaling) printf(", factor %g", rope->factor);
    if (rope->scaling > PH_ROPE_LINEAR) printf(", original length %d", rope->original_length);
    if (rope->scaling == PH_ROPE_YARN)
        printf(", betas %g and %g%s", rope->beta_fast, rope->beta_slow,
               rope->truncate ? "" : ", not truncated");
    if (rope->scaling == PH_ROPE_LLAMA3) printf(", from %g to %g turns", rope->low_turns, rope->high_turns);
    printf(" (%s)\n  amplitude     %.7g\n", ORIGINS[origin.scaling], ph_rope_amplitude(rope));
    printf("  offset        %lld (%s)\n", (long long)job->options.session.rope_offset,
           job->options.session.rope_offset ? "flag" : "default");
    printf("  wavelengths   %.1f to %.0f positions\n", turn / frequencies[0],
           turn / frequencies[rope->dims / 2 - 1]);
}

bool info(Job *job) {
    if (!job_load(job, job->options.paths[0]) || !job_load_tokenizer(job, false)) return false;
    const ph_config *c = job->config;
    Census census = take_census(job);
    if (job->options.json) return print_json(job, &census), true;

    printf("architecture  %s, from %s\n", c->family, c->format);
    printf("layers        %d, of width %d and hidden width %d\n", c->n_layers, c->dim, c->hidden_dim);
    printf("heads         %d query and %d KV, of size %d\n", c->n_heads, c->n_kv_heads, c->head_dim);
    int sliding = 0, window = 0, unrotated = 0;
    for (int l = 0; l < c->n_layers; l++)
        sliding += c->layers[l].window > 0, window = max_int(window, c->layers[l].window),
                                            unrotated += c->layers[l].rope < 0;
    if (sliding) printf("sliding       %d layers see only the last %d tokens\n", sliding, window);
    printf("length        %d positions\n", c->length);
    printf("vocabulary    %d, %s classifier\n", c->vocab_size, c->tied ? "with a tied" : "with its own");
    printf("parameters    %.0f:", census.parameters);
    for (int i = 0; i < census.n_types; i++)
        printf("%s %.0f%% %s", i ? "," : "", 100 * census.types[i].parameters / census.parameters,
               census.types[i].name);
    double per_token = (double)ph_cache_bytes(job->session);
    printf("\nmemory        %.1f MiB of weights; the cache takes %.1f KiB a token, %.1f MiB for %d\n",
           census.bytes / 0x1p20, per_token / 1024, per_token * job->context / 0x1p20, job->context);
    printf("kernels       %s, on up to %d threads\n", ph_session_settings(job->session)->isa,
           ph_session_settings(job->session)->threads);
    const char *format = job->tokenizer ? ph_tokenizer_chat_format(job->tokenizer) : NULL;
    if (job->tokenizer)
        printf("tokenizer     %d tokens; chat format %s\n", ph_tokenizer_size(job->tokenizer),
               format ? format : "unknown");
    else
        printf("tokenizer     none: %s\n", job->err->message);
    for (int i = 0; i < c->n_ropes; i++) print_rope(job, i);
    if (unrotated) printf("\nNo RoPE in "), print_layers(c, -1);
    return true;
}
