// One head's attention map in the terminal. A row is a query, and a column a key.
#include "study/inspect.h"

#include <math.h>
#include <stdlib.h>
#include <unistd.h>

enum { MOST_CELLS = 80, LABEL = 12 }; // a longer text is drawn with several tokens to a cell

typedef struct {
    const Study *study;
    int per_cell, cells;
    float *grid;                // [cells][cells]
    int strongest[MOST_CELLS];  // for a row's last query: the key with the most weight,
    float strength[MOST_CELLS]; // and that weight
} Map;

static void observe(const ph_event *event, void *user) {
    Map *map = user;
    const Study *s = map->study;
    int first = s->job->options.hide_first;
    for (int r = 0; event->stage == PH_ATTENDED && event->layer == s->layers.from && r < event->count; r++) {
        int query = event->rows[r].position, row = query / map->per_cell;
        ph_attention(s->weights, NULL, event, r, s->heads.from);
        if (query < first) continue;
        float rest = 0, queries = (float)min_int(map->per_cell, s->count - row * map->per_cell);
        for (int key = first; key <= query; key++) rest += s->weights[key];
        rest = first ? fmaxf(rest, 1e-30f) : 1; // without the first token, the others add up to 1
        for (int key = first; key <= query; key++)
            map->grid[row * map->cells + key / map->per_cell] += s->weights[key] / rest / queries;
        map->strongest[row] = first + likeliest(s->weights + first, query + 1 - first);
        map->strength[row] = s->weights[map->strongest[row]] / rest;
    }
}

// Ten shades: each a tenth of the weight, or on the log scale a third of a decade.
static void draw_cell(float weight, bool log_scale, int width, bool in_colour) {
    static const char SHADES[] = ".,:-=+*%#@";
    static const int COLOURS[] = {236, 17, 18, 25, 31, 37, 42, 113, 185, 226};
    int shade = (int)fmin(9, fmax(0, log_scale ? 10 + 3 * log10((double)weight) : 10.0 * weight));
    if (in_colour) printf("\033[48;5;%dm%*s\033[0m", COLOURS[shade], width, "");
    for (int i = 0; !in_colour && i < width; i++) putchar(i && !shade ? ' ' : SHADES[shade]);
}

static void draw(const Map *map) {
    const Study *s = map->study;
    const Options *o = &s->job->options;
    bool in_colour = isatty(STDOUT_FILENO) && !getenv("NO_COLOR");
    int width = map->cells <= 32 ? 2 : 1, first = o->hide_first && map->per_cell == 1, step = 10 / width;
    char text[8 * LABEL];
    printf("Layer %d, head %d: each query (row) over its keys (columns)", s->layers.from, s->heads.from);
    map->per_cell > 1 ? printf(", %d tokens a cell\n", map->per_cell) : putchar('\n');
    printf("%*s", LABEL + 8, "");
    for (int key = first; key < map->cells; key += step)
        printf("%-*d", key + step < map->cells ? 10 : 1, key * map->per_cell);
    putchar('\n');

    for (int row = first; row < map->cells; row++) {
        int columns = escape_piece(text, sizeof text, s->job->tokenizer,
                                   s->job->ids[(size_t)row * (size_t)map->per_cell], LABEL);
        printf("%5d %s%*s |", row * map->per_cell, text, max_int(0, LABEL - columns), "");
        for (int key = first; key <= row; key++)
            draw_cell(map->grid[row * map->cells + key], o->log_scale, width, in_colour);
        if (map->per_cell == 1) {
            escape_piece(text, sizeof text, s->job->tokenizer, s->job->ids[map->strongest[row]], LABEL);
            printf("%*s %.2f on %d \"%s\"", (map->cells - 1 - row) * width, "", map->strength[row],
                   map->strongest[row], text);
        }
        putchar('\n');
    }
    printf("\nweight  %s ", o->log_scale ? "0.001" : "0");
    for (int i = 0; i < 10; i++)
        draw_cell(o->log_scale ? powf(10, ((float)i - 9.5f) / 3) : ((float)i + 0.5f) / 10, o->log_scale,
                  width, in_colour);
    printf(" 1%s%s\n", o->log_scale ? ", on a log scale" : "",
           o->hide_first ? ", as a share of what the first token leaves" : "");
}

// Rows come in order, so JSON needs no grid.
static void print_json_rows(const ph_event *event, void *user) {
    const Study *s = user;
    for (int r = 0; event->stage == PH_ATTENDED && event->layer == s->layers.from && r < event->count; r++) {
        int query = event->rows[r].position;
        ph_attention(s->weights, NULL, event, r, s->heads.from);
        fputs(query ? ", [" : "[", stdout);
        for (int key = 0; key < s->count; key++)
            fputs(key ? ", " : "", stdout), json_write_number(stdout, key <= query ? s->weights[key] : 0);
        putchar(']');
    }
}

bool draw_map(const Study *s) {
    if (s->job->options.json) {
        printf("{\"layer\": %d, \"head\": %d, \"tokens\": ", s->layers.from, s->heads.from),
            print_json_tokens(stdout, s);
        printf(", \"attention\": [");
        return study_run(s, print_json_rows, (void *)s) && (puts("]}"), true);
    }
    Map map = {.study = s, .per_cell = divide_up(s->count, MOST_CELLS)};
    map.cells = divide_up(s->count, map.per_cell);
    return ALLOCATE(map.grid, &s->job->arena, map.cells * map.cells, s->job->err) &&
           study_run(s, observe, &map) && (draw(&map), true);
}
