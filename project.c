// Matrix products, shared out among threads. Work is split by outputs, a tile of rows at a time, so
// no sum is ever divided between two threads and the thread count cannot change a result.
#include "engine.h"

// ---- The input

static Packing packing(const Worker *w, Input in, Form form, int first_tile) {
    uint8_t *packed = in.packed[form] + (size_t)(first_tile * in.count) * packed_bytes(form);
    return (Packing){packed, form, in.count, .is_shared = w->member->size > 1 && in.count > FEW_ROWS};
}

// Packs x [count][cols], through an RMS norm unless that is NULL, in each form that is needed.
Input prepare_input(Worker *w, const Projection *projection, const float *x, const float *norm, int count) {
    bool needed[FORMS] = {0}, alone = count <= FEW_ROWS;
    for (int i = 0; i < projection->n_parts; i++)
        needed[w->session->forms[projection->parts[i].matrix.type]] = true;
    Input in = alone ? w->own : w->session->activations.input;
    in.count = count;

    // A norm needs whole rows. Otherwise a thread takes the columns of the heads that it attended to.
    int cols = projection->parts[0].matrix.cols;
    Range rows = {0, count}, tiles = {0, divide_up(cols, TILE)};
    if (!alone && norm) rows = team_share(w->member, count);
    if (!alone && !norm) tiles = team_share(w->member, tiles.to);
    int first = tiles.from * TILE, width = min_int(cols, tiles.to * TILE) - first;

    for (int r = rows.from; r < rows.to && width > 0; r++) {
        const float *row = x + (size_t)r * (size_t)cols + first;
        if (norm) {
            w->kernels->normalize(w->row, row, norm, cols, w->session->model->config.norm_epsilon, false);
            row = w->row;
        }
        if (width % TILE) {
            row = memmove(w->row, row, (size_t)width * sizeof *row);
            memset(w->row + width, 0, TILE * sizeof *row);
        }
        for (Form form = 0; form < FORMS; form++)
            if (needed[form])
                w->kernels->pack(packing(w, in, form, tiles.from), r, row, tiles.to - tiles.from, false);
    }
    if (!alone) team_wait(w->member);
    return in;
}

// ---- One tile

typedef struct {
    int part, first, width; // rows first .. first + width - 1 of that part
} Tile;

static inline Tile tile_at(const Projection *projection, int index) {
    int group = index / projection->group_tiles, rest = index % projection->group_tiles, part = 0;
    for (; rest >= projection->part_tiles[part]; part++) rest -= projection->part_tiles[part];
    int first = (group * projection->part_tiles[part] + rest) * TILE;
    return (Tile){part, first, min_int(TILE, projection->parts[part].matrix.rows - first)};
}

// Gate and up are dealt in pairs of tiles.
static int tiles_per_item(const Projection *projection) { return projection->n_parts == 2 ? 2 : 1; }

static int n_items(const Projection *projection) { return projection->n_tiles / tiles_per_item(projection); }

// The weights that this thread will likely read after tile `index`: at the end of its share, the next
// stage's.
static Ahead weights_after(const Worker *w, const Projection *projection, int index, Range share) {
    if (++index == share.to * tiles_per_item(projection) || index == projection->n_tiles) {
        projection = projection->next;
        index = team_share(w->member, n_items(projection)).from * tiles_per_item(projection);
    }
    Tile tile = tile_at(projection, index);
    const Matrix *matrix = &projection->parts[tile.part].matrix;
    return (Ahead){matrix->data + (size_t)tile.first * row_bytes(matrix),
                   (size_t)tile.width * row_bytes(matrix)};
}

// Returns the results [in.count][TILE], which lie in `sums`.
static inline float *multiply_tile(Worker *w, float *sums, const Projection *projection, Tile tile,
                                   const Input *in, Ahead ahead) {
    const Part *part = &projection->parts[tile.part];
    Form form = w->session->forms[part->matrix.type];
    sums = w->kernels->multiply(sums, &part->matrix, tile.first, form, in->packed[form], in->count, &ahead);
    if (part->bias) w->kernels->add_bias(sums, part->bias + tile.first, in->count, tile.width);
    return sums;
}

// ---- The stages

// outputs[part] [in.count][rows] = that part times the input, or with `add`, += that.
void project(Worker *w, float *const *outputs, const Projection *projection, Input in, bool add) {
    Range share = team_deal(w->member, n_items(projection));
    for (int i; (i = team_take(w->member)) >= 0;) {
        Tile tile = tile_at(projection, i);
        const float *sums =
            multiply_tile(w, w->sums[0], projection, tile, &in, weights_after(w, projection, i, share));
        w->kernels->put(outputs[tile.part] + tile.first, (size_t)projection->parts[tile.part].matrix.rows,
                        sums, in.count, tile.width, add);
    }
    team_wait(w->member);
}

// activation(gate x) * (up x). A tile of it is just the size that `down` packs, so it goes straight there.
Input gated_projection(Worker *w, const Layer *layer, Input in) {
    const Projection *both = &layer->gate_up;
    Input hidden = w->session->activations.hidden;
    hidden.count = in.count;
    Form form = w->session->forms[layer->parts[PH_DOWN].matrix.type];
    Range share = team_deal(w->member, n_items(both));
    for (int i; (i = team_take(w->member)) >= 0;) {
        const float *halves[2];
        Tile tile = tile_at(both, 2 * i);
        for (tile.part = 0; tile.part < 2; tile.part++)
            halves[tile.part] = multiply_tile(w, w->sums[tile.part], both, tile, &in,
                                              weights_after(w, both, 2 * i + tile.part, share));
        w->kernels->activate(w->sums[0], halves[0], halves[1], in.count, tile.width,
                             w->session->model->config.gelu);
        w->kernels->pack(packing(w, hidden, form, i), 0, w->sums[0], in.count, true);
    }
    team_wait(w->member);
    return hidden;
}
