// A sequence and its KV cache: the rotated keys and the values of every token so far.
//
// The cache grows a segment at a time, so memory follows use. With a window, positions cycle through
// a ring of segments and the sinks keep a copy of their own. No key is ever moved or rotated again:
// scores depend only on distance, so recent keys are right as they are, and for the sinks it is the
// query that is rotated as if it stood at the window's end.
#include "engine.h"

#include <limits.h>
#include <stdlib.h>

ph_sequence *ph_sequence_new(ph_session *session, const ph_sequence_options *options, ph_error *err) {
    ph_sequence_options o = options ? *options : (ph_sequence_options){0};
    if (o.context < 0 || o.context > MAX_LENGTH || o.window < 0 || o.window > MAX_LENGTH)
        return fail(err, PH_ARGUMENT, "the context and the window must be from 0 to %d", MAX_LENGTH);
    if (o.window && (o.sinks < 0 || o.sinks >= o.window))
        return fail(err, PH_ARGUMENT, "a window of %d has no room for %d sinks and the current token",
                    o.window, o.sinks);
    for (int i = 0; o.window && i < session->model->config.n_ropes; i++)
        if (session->ropes[i].scaling == PH_ROPE_DYNAMIC)
            return fail(
                err, PH_UNSUPPORTED,
                "a window cannot be used with dynamic RoPE scaling, whose frequencies follow the length");
    if (!o.context) o.context = session->model->config.length;
    if (o.window) o.context = INT_MAX - 2 * SEGMENT;
    if (!o.window) o.sinks = 0;

    Arena arena = {0};
    ph_sequence *sequence;
    if (!ALLOCATE(sequence, &arena, 1, err)) return NULL;
    *sequence = (ph_sequence){.arena = arena, .session = session, .options = o};
    // A pass caches all its rows before the first one attends, so the ring needs that much slack.
    if (o.window) sequence->ring = divide_up(o.window + PASS_ROWS, SEGMENT);
    return sequence;
}

void ph_sequence_free(ph_sequence *sequence) {
    if (!sequence) return;
    free(sequence->segments.data);
    free(sequence->tokens.data);
    arena_free(&sequence->arena);
}

int ph_sequence_length(const ph_sequence *sequence) { return sequence->length; }

void ph_sequence_plan(ph_sequence *sequence, int length) { sequence->planned = length; }

bool ph_sequence_can_resume(const ph_sequence *sequence, int position) {
    if (position < 0 || position > sequence->length) return false;
    int oldest_needed = max_int(0, position - sequence->options.window + 1);
    return !sequence->ring || position == 0 || sequence->written - oldest_needed <= sequence->ring * SEGMENT;
}

static int sink_segments(const ph_sequence *sequence) { return divide_up(sequence->options.sinks, SEGMENT); }

size_t ph_cache_bytes(const ph_session *session) {
    const ph_config *c = &session->model->config;
    return (size_t)(c->n_layers * c->n_kv_heads) * segment_bytes(session->cache) / SEGMENT;
}

bool cache_reserve(ph_sequence *sequence, int length, ph_error *err) {
    int recent = divide_up(length, SEGMENT);
    int needed = sink_segments(sequence) + (sequence->ring ? min_int(recent, sequence->ring) : recent);
    size_t bytes = SEGMENT * ph_cache_bytes(sequence->session);
    while (sequence->segments.size < (size_t)needed * sizeof(uint8_t *)) {
        // The kernels read whole vectors, and so a little past the last value.
        uint8_t *segment = arena_alloc(&sequence->arena, bytes + PAGE * sizeof(float), 1, err);
        if (!segment || !buffer_add(&sequence->segments, &segment, sizeof segment, err)) return false;
    }
    return true;
}

Segment cache_segment(const ph_sequence *sequence, int layer, int kv_head, int position, bool is_sink) {
    int index = position / SEGMENT, head = layer * sequence->session->model->config.n_kv_heads + kv_head;
    if (sequence->ring && !is_sink) index = sink_segments(sequence) + index % sequence->ring;
    Segment segment = sequence->session->cache;
    segment.data = ((uint8_t **)sequence->segments.data)[index] + (size_t)head * segment_bytes(segment);
    return segment;
}

Visible cache_visible(const ph_sequence *sequence, int layer, int position) {
    int window = sequence->options.window, sinks = sequence->options.sinks;
    int reach = sequence->session->model->config.layers[layer].window; // the layer's own sliding window
    if (!reach) reach = INT_MAX;
    if (!window || position < window)
        return (Visible){.recent = {max_int(0, position + 1 - reach), position + 1}};
    return (Visible){.sinks = {min_int(sinks, max_int(0, window - reach)), sinks},
                     .recent = {position + 1 - min_int(reach, window - sinks), position + 1}};
}
