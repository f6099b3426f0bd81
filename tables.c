// A session's freqs_cis tables. They grow with the positions in use, never to the length that a
// config claims. Two kinds of row are computed as they come instead: positions past a window, which
// have no end, and those of dynamic NTK past its trained length, whose theta changes with each call.
#include "engine.h"

static bool is_shared(const ph_rope *rope, int64_t length) {
    return rope->scaling != PH_ROPE_DYNAMIC || !ph_rope_is_stretched(rope, length);
}

bool tables_reserve(ph_session *session, const ph_sequence *sequence, int end, int64_t length,
                    ph_error *err) {
    if (sequence->options.window) end = min_int(end, sequence->options.window);
    for (int i = 0; i < session->model->config.n_ropes; i++) {
        const ph_rope *rope = &session->ropes[i];
        Buffer *table = &session->tables[i].freqs_cis[ph_rope_is_stretched(rope, length)];
        size_t row_size = (size_t)(rope->dims / 2) * sizeof(ph_complex);
        int have = (int)(table->size / row_size);
        if (have >= end || !is_shared(rope, length)) continue;

        int count = max_int(end - have, 16); // so that decoding does not come here for every token
        ph_complex *rows = buffer_reserve(table, (size_t)count * row_size, err);
        if (!rows) return false;
        ph_rope_table(rows, rope, length, session->options.rope_offset + have, count);
        table->size += (size_t)count * row_size;
    }
    return true;
}

void tables_select(ph_session *session, const Batch *batch) {
    for (int i = 0; i < session->model->config.n_ropes; i++)
        for (int r = 0; r < batch->count; r++) {
            const ph_rope *rope = &session->ropes[i];
            const ph_row *row = &batch->rows[r];
            Table *table = &session->tables[i];
            int64_t length = row->sequence->rope_length;
            size_t pairs = (size_t)rope->dims / 2;
            const ph_complex *freqs_cis = table->freqs_cis[ph_rope_is_stretched(rope, length)].data;

            if (is_shared(rope, length) && !has_rolled(row)) {
                table->of_row[r] = freqs_cis + (size_t)row->position * pairs;
                continue;
            }
            ph_complex *own = table->own_rows + (size_t)r * pairs;
            ph_rope_table(own, rope, length, session->options.rope_offset + row->position, 1);
            table->of_row[r] = own;
            if (has_rolled(row))
                table->at_sinks[r] = freqs_cis + (size_t)(row->sequence->options.window - 1) * pairs;
        }
}
