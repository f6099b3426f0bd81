// vectors: a conformance kit. For each variant and pairing, at near and far positions, it writes an
// input and the float64 answer, so that anyone can test a RoPE kernel without Phasor.
#include "base/npy.h"
#include "commands/job.h"
#include "study/reference.h"

enum {
    POSITIONS = 64,
    HEADS = 2,
    HEAD_DIM = 64,
    PAIRS = HEAD_DIM / 2,
    ORIGINAL = 4096,
    PARTIAL = PH_ROPE_SCALINGS
};

static bool write_array(Job *job, const char *name, const char *type, const void *data, size_t size) {
    Output file;
    if (!job_open_in_folder(&file, job, job->options.paths[0], name)) return false;
    npy_write_header(file.stream, type, (size_t[]){POSITIONS, HEADS, HEAD_DIM}, 3);
    fwrite(data, 1, size, file.stream);
    return output_close(&file, true, job->err);
}

static bool write_case(FILE *list, Job *job, const float *input, const char *variant, const ph_rope *rope,
                       int64_t first) {
    char name[96];
    double answer[POSITIONS * HEADS * HEAD_DIM];
    for (int i = 0; i < COUNT(answer); i++) answer[i] = input[i];
    for (size_t position = 0; position < POSITIONS; position++)
        for (size_t head = 0; head < HEADS; head++)
            reference_rotate(answer + (position * HEADS + head) * HEAD_DIM, rope, first + POSITIONS,
                             (double)first + (double)position);
    snprintf(name, sizeof name, "%s-%s-%lld.npy", variant, pairing_name(rope->pairing), (long long)first);

    fprintf(list, "{\"answer\": \"%s\", \"first_position\": %lld, ", name, (long long)first);
    print_json_rope(list, rope, first + POSITIONS);
    if (rope->long_divisors) {
        fprintf(list, ", \"short_factor\": "), print_json_numbers(list, rope->divisors, PAIRS);
        fprintf(list, ", \"long_factor\": "), print_json_numbers(list, rope->long_divisors, PAIRS);
    }
    fputc('}', list);
    return write_array(job, name, "<f8", answer, sizeof answer);
}

bool vectors(Job *job) {
    static const int64_t FIRST[] = {0, 30000, 1000000};
    float input[POSITIONS * HEADS * HEAD_DIM];
    double short_factors[PAIRS], long_factors[PAIRS];
    uint64_t seed = 1;
    for (int i = 0; i < COUNT(input); i++) input[i] = (float)next_random(&seed);
    for (int i = 0; i < PAIRS; i++) short_factors[i] = 1 + i % 3 / 16.0, long_factors[i] = 1 + i * i / 32.0;

    Output list;
    if (!write_array(job, "input.npy", "<f4", input, sizeof input) ||
        !job_open_in_folder(&list, job, job->options.paths[0], "cases.json"))
        return false;
    fprintf(list.stream, "{\"input\": \"input.npy\", \"layout\": \"positions,heads,dim\", \"cases\": [");
    bool ok = true;
    int count = 0;
    for (int variant = 0; variant <= PARTIAL; variant++)
        for (int i = 0; ok && i < 2 * COUNT(FIRST); i++) {
            ph_rope rope = ph_rope_plain(variant == PARTIAL ? HEAD_DIM / 2 : HEAD_DIM,
                                         i % 2 ? PH_HALVES : PH_ADJACENT, 1e4);
            rope.scaling = variant == PARTIAL ? PH_ROPE_DEFAULT : (ph_rope_scaling)variant;
            rope.factor = rope.scaling ? 8 : 1, rope.original_length = ORIGINAL;
            if (rope.scaling == PH_ROPE_LONGROPE)
                rope.divisors = short_factors, rope.long_divisors = long_factors;
            fputs(count++ ? ",\n" : "\n", list.stream);
            ok = write_case(list.stream, job, input,
                            variant == PARTIAL ? "partial" : ph_rope_scaling_name(rope.scaling), &rope,
                            FIRST[i / 2]);
        }
    fputs("\n]}\n", list.stream);
    if (!output_close(&list, ok, job->err)) return false;
    printf(job->options.json ? "{\"cases\": %d}\n" : "%d cases written; cases.json lists them\n", count);
    return true;
}
