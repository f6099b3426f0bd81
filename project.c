// Matrix products, shared out among threads. Work is split by outputs, a tile of rows at a time, so
// no sum is ever divided between two threads and the thread count cannot change a result.
#include "engine.h"

typedef struct {
    int part, first, width; // rows first .. first + width - 1 of that part
} Tile;

// Gate and up alternate, so that one thread has both halves of each product.
static bool is_gated(const Projection *projection) { return projection->n_parts == 2; }

static Range share_of(const Worker *w, const Projection *projection) {
    int unit = is_gated(projection) ? 2 : 1;
    Range share = team_share(w->member, projection->n_tiles / unit);
    return (Range){share.from * unit, share.to * unit};
}

static inline Tile tile_at(const Projection *projection, int index) {
    int part = is_gated(projection) ? index % 2 : 0,
        first = (is_gated(projection) ? index / 2 : index) * TILE;
    for (; first >= projection->parts[part].matrix.rows; part++)
        first -= divide_up(projection->parts[part].matrix.rows, TILE) * TILE;
    return (Tile){part, first, min_int(TILE, projection->parts[part].matrix.rows - first)};
}

// The weights that this thread reads after tile `index`: at the end of its share, those of the next stage.
static Ahead weights_after(const Worker *w, const Projection *projection, int index, Range share) {
    if (++index == share.to) projection = projection->next, index = share_of(w, projection).from;
    Tile tile = tile_at(projection, index);
    const Matrix *matrix = &projection->parts[tile.part].matrix;
    return (Ahead){matrix->data + (size_t)tile.first * row_bytes(matrix),
                   (size_t)tile.width * row_bytes(matrix)};
}

// Returns the results [in.count][TILE].
static inline float *multiply_tile(Worker *w, const Projection *projection, int index, Range share,
                                   Input in) {
    Tile tile = tile_at(projection, index);
    const Part *part = &projection->parts[tile.part];
    Form form = w->session->forms[part->matrix.type];
    Ahead ahead = weights_after(w, projection, index, share);
    float *sums = w->kernels->multiply(w->sums[is_gated(projection) && index % 2], &part->matrix, tile.first,
                                       form, in.packed[form], in.count, &ahead);
    if (part->bias) w->kernels->add_bias(sums, part->bias + tile.first, in.count, tile.width);
    return sums;
}

// Packs x [count][cols], through an RMS norm unless that is NULL, in each form that is needed.
Input prepare_input(Worker *w, const Projection *projection, const float *x, const float *norm, int count) {
    bool needed[FORMS] = {0}, alone = count <= FEW_ROWS;
    for (int i = 0; i < projection->n_parts; i++)
        needed[w->session->forms[projection->parts[i].matrix.type]] = true;
    Input in = alone ? w->own : w->session->activations.input;
    in.count = count;

    int cols = projection->parts[0].matrix.cols;
    Range share = alone ? (Range){0, count} : team_share(w->member, count);
    for (int r = share.from; r < share.to; r++) {
        const float *row = x + (size_t)r * (size_t)cols;
        if (norm)
            w->kernels->normalize(w->row, row, norm, cols, w->session->model->config.norm_epsilon, false);
        for (Form form = 0; form < FORMS; form++)
            if (needed[form]) w->kernels->pack(in.packed[form], form, r, count, norm ? w->row : row, cols);
    }
    if (!alone) team_wait(w->member);
    return in;
}

// outputs[part] [in.count][rows] = that part times the input, or with `add`, += that.
void project(Worker *w, float *const *outputs, const Projection *projection, Input in, bool add) {
    Range share = share_of(w, projection);
    for (int i = share.from; i < share.to; i++) {
        Tile tile = tile_at(projection, i);
        const float *sums = multiply_tile(w, projection, i, share, in);
        w->kernels->put(outputs[tile.part] + tile.first, (size_t)projection->parts[tile.part].matrix.rows,
                        sums, in.count, tile.width, add);
    }
    team_wait(w->member);
}

// activation(gate x) * (up x). A tile of it is just the size that `down` packs, so it goes straight there.
Input gated_projection(Worker *w, const Layer *layer, Input in) {
    Input hidden = w->session->activations.hidden;
    hidden.count = in.count;
    Form form = w->session->forms[layer->parts[PH_DOWN].matrix.type];
    Range share = share_of(w, &layer->gate_up);
    for (int i = share.from; i < share.to; i += 2) {
        float *gate = multiply_tile(w, &layer->gate_up, i, share, in);
        const float *up = multiply_tile(w, &layer->gate_up, i + 1, share, in);
        int width = tile_at(&layer->gate_up, i).width;
        w->kernels->activate(gate, up, in.count, width, w->session->model->config.gelu);
        uint8_t *packed = hidden.packed[form] + (size_t)(i / 2 * in.count) * packed_bytes(form);
        for (int r = 0; r < in.count; r++)
            w->kernels->pack(packed, form, r, in.count, gate + (size_t)r * TILE, width);
    }
    team_wait(w->member);
    return hidden;
}
