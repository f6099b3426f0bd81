// Any processor: the compiler maps these vectors to whatever it has. vec.h says what each name means.
#define TABLE KERNELS_PORTABLE
#define TABLE_NAME "portable"
enum { GROUPS = 1, TOKENS = 2, QUERIES = 4, FUSED = 0, UNSIGNED_BYTES = 0 };

INLINE vf vfma(vf a, vf b, vf c) { return a * b + c; }
INLINE vf larger(vf a, vf b) { return choose(a > b, a, b); }
INLINE vf smaller(vf a, vf b) { return choose(a < b, a, b); }
INLINE vi larger_int(vi a, vi b) { return (vi)choose(a > b, (vf)a, (vf)b); }

// f16 is a sign, 5 bits of exponent and 10 of fraction. The product moves the exponent's bias.
INLINE vf from_half(vu half) {
    vu magnitude = (half & 0x7FFF) << 13, is_special = (vu)(magnitude >= 0x0F800000);
    return (vf)((vu)((vf)magnitude * 0x1p112f) | (is_special & 0x7F800000) | (half & 0x8000) << 16);
}

INLINE void store_through(void *p, vf x) { store(p, x); }

INLINE vf load_halves(const void *p) {
    vu16 halves;
    memcpy(&halves, p, sizeof halves);
    return from_half(__builtin_convertvector(halves, vu));
}

INLINE void store_halves(void *p, vf x) {
    vu bits = (vu)x & 0x7FFFFFFF;
    vu normal = (bits - (112u << 23) + 0xFFF + (bits >> 13 & 1)) >> 13; // ties go to even
    vu tiny = (vu)((vf)bits + 0.5f) - 0x3F000000;                       // whole multiples of 2^-24
    vu special = 0x7C00 | ((vu)(bits > 0x7F800000) & 0x200);
    vf half = choose(bits < 113u << 23, (vf)tiny, choose(bits < 143u << 23, (vf)normal, (vf)special));
    vu16 halves = __builtin_convertvector((vu)half | ((vu)x >> 16 & 0x8000), vu16);
    memcpy(p, &halves, sizeof halves);
}

INLINE void split_halves(vf *low, vf *high, vu words) {
    *low = from_half(words), *high = from_half(words >> 16);
}

INLINE void load_rows(vu w[4], const uint8_t *p, size_t stride) {
    vu rows[LANES];
    UNROLL
    for (size_t i = 0; i < LANES; i++) rows[i] = (vu)load(p + i * stride);
    UNROLL
    for (int j = 0; j < 4; j++) w[j] = (vu){rows[0][j], rows[1][j], rows[2][j], rows[3][j]};
}

static vu look_up(const int8_t table[16], vu q) {
    uint8_t bytes[sizeof q];
    store(bytes, (vf)q);
    for (size_t i = 0; i < sizeof q; i++) bytes[i] = (uint8_t)table[bytes[i]];
    return (vu)load(bytes);
}

INLINE vu add_fifth_bits(vu q, vu high, int j) {
    return q | ((high >> 4 * j & 15) * 0x02040810 & 0x10101010);
}

// Even bytes, then odd ones, in 16-bit lanes, where two products fit.
INLINE Dot dot_bytes(Dot dot, vu w, vu x, int bits, int j) {
    typedef int16_t pairs __attribute__((vector_size(sizeof(vu))));
    (void)bits, (void)j;
    vu sums = (vu)(((pairs)(w << 8) >> 8) * ((pairs)(x << 8) >> 8) + ((pairs)w >> 8) * ((pairs)x >> 8));
    dot.sum += ((vi)(sums << 16) >> 16) + ((vi)sums >> 16);
    return dot;
}

INLINE Dot dot_shorts(Dot dot, vu w, vu x) {
    vi low = ((vi)(w << 16) >> 16) * ((vi)(x << 16) >> 16), high = ((vi)w >> 16) * ((vi)x >> 16);
    return (Dot){.sum = (vi)((vu)dot.sum + (vu)low + (vu)high)}; // unsigned, as spare lanes may overflow
}

INLINE vi shorts_total(Dot dot) { return dot.sum; }
