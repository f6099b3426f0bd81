// The arithmetic. kernels.c is compiled once for each instruction set, and each time fills one
// table of functions. Nothing here allocates, fails or knows about threads.
#ifndef PHASOR_KERNELS_H
#define PHASOR_KERNELS_H

#include "kernels/matrix.h"

// ---- Matrix products

enum { TILE = 32 }; // matrix rows in one product; also the columns in one Packet

// A product's input is packed beforehand as [run of columns][token][one aligned cache line], in the form
// that the weights call for. A step is eight 32-bit words: half a line of floats, or a Packet's q.
typedef enum {
    FLOATS, // 8 columns a step
    BF16S,  // 16 columns a step
    BYTES,  // 32 columns a step, in a Packet
    FORMS,
    SHORTS // attention's pairs of int16, which no matrix takes
} Form;

// Unpacked weights are unsigned and stand for q - zero. Starting a dot product from
// -zero * sum(x) makes up for that, so a packet has a start for each zero in use.
typedef enum { ZERO_0, ZERO_8, ZERO_16, ZERO_128, ZERO_32_LOW, ZERO_32_HIGH, ZEROS } Zero;

typedef struct {
    int8_t q[TILE]; // x = scale * q
    float scale, sum;
    int32_t start[ZEROS];
} Packet;

// The bytes that TILE columns of one token take.
static inline size_t packed_bytes(Form form) {
    return form == FLOATS ? TILE * sizeof(float) : sizeof(Packet);
}

// Where packed input goes. Overwriting memory that other threads have read costs a round trip to them
// for each line, so what they will read bypasses the caches.
typedef struct {
    uint8_t *packed;
    Form form;
    int count;      // tokens
    bool is_shared; // other threads will read it
} Packing;

// Memory that will be read next, for a kernel to prefetch while it works.
typedef struct {
    const uint8_t *data;
    size_t size;
} Ahead;

// ---- Attention

// The cache comes in segments. Larger ones need fewer merges; smaller ones split better among threads.
// For one layer and KV head a segment holds, in words of one f32 or, if it is narrow, of two int16:
//   scales  [2][SEGMENT], of the keys and of the values; only if it is narrow
//   keys    [SEGMENT / PAGE][words for head_dim][PAGE], so that a lane is a key
//   values  [words for SEGMENT][head_dim]
enum { SEGMENT = 256, PAGE = 32 };

typedef struct {
    uint8_t *data;
    int head_dim;
    bool narrow;
} Segment;

static inline int words_for(Segment segment, int numbers) {
    return segment.narrow ? (numbers + 1) / 2 : numbers;
}

// From the start of a segment to the end of its first `pages` of keys.
static inline size_t key_bytes(Segment segment, int pages) {
    return (size_t)(segment.narrow * 2 * SEGMENT + pages * words_for(segment, segment.head_dim) * PAGE) *
           sizeof(float);
}

static inline size_t segment_bytes(Segment segment) {
    return key_bytes(segment, SEGMENT / PAGE) +
           (size_t)(words_for(segment, SEGMENT) * segment.head_dim) * sizeof(float);
}

// A softmax-weighted sum over some of the keys, not yet divided by the total weight.
typedef struct {
    float max;   // the highest scaled score; weights are e^(score - max)
    float total; // 0 while there has been no key
    float padding[14];
    float sum[]; // [head_dim], rounded up to a PAGE
} Partial;

static inline size_t partial_bytes(int head_dim) {
    return sizeof(Partial) + (size_t)(head_dim + PAGE - 1) / PAGE * PAGE * sizeof(float);
}

typedef struct {
    const float *q; // [head_dim]
    int from, to;   // it sees these slots of the segment; from < to
    Partial *result;
} Query;

typedef struct {
    const char *name;
    bool has_bf16; // native bf16 products

    // Packs x [runs][TILE]: the columns of one token, or else the same columns of each token from there on.
    void (*pack)(Packing to, int token, const float *x, int runs, bool across_tokens);

    // Multiplies TILE rows, from `first` on, by every token. Returns the results [count][TILE],
    // which lie in `sums` [count][TILE]; past the matrix's last row they mean nothing.
    float *(*multiply)(float *sums, const Matrix *matrix, int first, Form form, const uint8_t *packed,
                       int count, const Ahead *ahead);

    void (*widen)(float *out, const Matrix *matrix, int row);
    void (*quantize)(uint8_t *out, Type type, const float *x, int cols); // to Q8_0 or Q4_0

    // These work on `width` columns of results [count][TILE].
    void (*add_bias)(float *tile, const float *bias, int count, int width);
    void (*put)(float *out, size_t stride, const float *tile, int count, int width, bool add);
    // out = activation(gate) * up, and 0 past the width. `out` may start at or before `gate`.
    void (*activate)(float *out, const float *gate, const float *up, int count, int width, bool gelu);

    // out = weight * x / rms(x), or with `add`, out += that.
    void (*normalize)(float *out, const float *x, const float *weight, int n, float epsilon, bool add);
    float (*max)(const float *x, int n); // NaN unless every x is finite
    // Returns the sum of e^((x - max) * scale), and writes the terms to `out` unless that is NULL.
    float (*exponentiate)(float *out, const float *x, int n, float max, float scale);

    void (*remember)(Segment segment, int slot, const float *k, const float *v);
    void (*score)(float scores[SEGMENT], const Query *query, Segment segment);
    // Merges what each query finds in this segment into its result.
    void (*attend)(const Query *queries, int count, Segment segment, float scale, Ahead ahead);
    void (*merge)(Partial *into, const Partial *from, int head_dim);

    // The machine's ceilings: a bare read in several streams, and bare products (returns their count).
    uint32_t (*stream)(Ahead memory, int streams);
    double (*spin)(Form form, int rounds);
} Kernels;

// The tables that this processor can run, best first; NULL past the last.
const Kernels *kernels_available(int index);

#endif
