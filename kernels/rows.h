// Operations along one row of numbers.

static void add_bias(float *tile, const float *bias, int count, int width) {
    for (int c = 0; c < width; c += LANES) {
        vf b = load_some(bias + c, width - c, 0);
        for (float *p = tile + c; p < tile + (size_t)count * TILE; p += TILE)
            store_some(p, load_some(p, width - c, 0) + b, width - c);
    }
}

static void put(float *out, size_t stride, const float *tile, int count, int width, bool add) {
    for (int t = 0; t < count; t++, out += stride, tile += TILE)
        for (int c = 0; c < width; c += LANES) {
            if (t + CLAIM_AHEAD < count) claim(out + CLAIM_AHEAD * stride + c);
            vf x = load_some(tile + c, width - c, 0);
            store_some(out + c, add ? x + load_some(out + c, width - c, 0) : x, width - c);
        }
}

// SiLU is g * sigmoid(g); tanh-GELU is g * sigmoid of a cubic in g.
static void activate(float *out, const float *gate, const float *up, int count, int width, bool gelu) {
    for (int t = 0; t < count; t++, out += TILE, gate += TILE, up += TILE) UNROLL
    for (int c = 0; c < TILE; c += LANES) {
        vf g = load_some(gate + c, width - c, 0);
        vf z = gelu ? 1.59576912f * vfma(g * g, 0.044715f * g, g) : g;
        vf denominator = 1 + power_of_two(smaller(splat(128), z * -LOG2_E));
        store(out + c, g * load_some(up + c, width - c, 0) / denominator);
    }
}

static void normalize(float *out, const float *x, const float *weight, int n, float epsilon, bool add) {
    vf squares = {0};
    for (int i = 0; i < n; i += LANES) {
        vf v = load_some(x + i, n - i, 0);
        squares = vfma(v, v, squares);
    }
    float scale = 1 / sqrtf(sum_lanes(squares) / (float)n + epsilon);
    if (scale == 0) scale = NAN; // the squares overflowed, and zeros would hide that
    for (int i = 0; i < n; i += LANES) {
        vf v = load_some(x + i, n - i, 0) * scale * load_some(weight + i, n - i, 0);
        store_some(out + i, add ? v + load_some(out + i, n - i, 0) : v, n - i);
    }
}

static float finite_max(const float *x, int n) {
    vf max = splat(x[0]);
    vu bad = {0}; // v * 0 is +0 or -0, unless v is NaN or infinite
    for (int i = 0; i < n; i += LANES) {
        vf v = load_some(x + i, n - i, x[0]);
        max = larger(max, v), bad |= (vu)(v * 0);
    }
    return max_lanes(max) + sum_lanes((vf)bad);
}

static float exponentiate(float *out, const float *x, int n, float max, float scale) {
    enum { RUN = 64 * LANES }; // a float sum stays accurate over this many terms
    double total = 0;
    for (int start = 0; start < n; start += RUN) {
        vf sum = {0};
        for (int i = start; i < n && i < start + RUN; i += LANES) {
            vf term = power_of_two((load_some(x + i, n - i, -INFINITY) - max) * (scale * LOG2_E));
            if (out) store_some(out + i, term, n - i);
            sum += term;
        }
        total += sum_lanes(sum);
    }
    return (float)total;
}

// The same blocks as llama.cpp writes. Q4_0 gives the largest weight, with its sign, the level -8.
static void quantize(uint8_t *out, Type type, const float *x, int cols) {
    for (int c = 0; c < cols; c += TILE, x += TILE, out += LAYOUTS[type].bytes) {
        vf highs = load(x), lows = -highs, zeros = {0};
        UNROLL
        for (int i = 0; i < TILE; i += LANES)
            highs = larger(highs, load(x + i)), lows = larger(lows, -load(x + i)), zeros += load(x + i) * 0;
        float high = max_lanes(highs), low = max_lanes(lows),
              peak = (high >= low ? high : -low) + sum_lanes(zeros);
        float d = type == Q8_0 ? fabsf(peak) / 127 : peak / -8, inverse = fabsf(d) > 1e-36f ? 1 / d : 0;

        uint16_t half[LANES];
        store_halves(half, splat(d));
        memcpy(out, half, 2);
        vi8 levels[TILE / LANES];
        UNROLL
        for (size_t i = 0; i < TILE / LANES; i++) {
            vf v = load(x + i * LANES) * inverse;
            v = type == Q8_0 ? v + choose(v < 0, splat(-0.49999997f), splat(0.49999997f))
                             : smaller(splat(15), v + 8.5f);
            levels[i] = to_bytes(__builtin_convertvector(v, vi));
        }
        const uint8_t *q = (const uint8_t *)levels;
        if (type == Q8_0) memcpy(out + 2, q, TILE);
        for (int i = 0; type == Q4_0 && i < 16; i++) out[2 + i] = (uint8_t)(q[i] | q[i + 16] << 4);
    }
}
