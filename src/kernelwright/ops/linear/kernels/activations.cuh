// Quantizes activations, with the arithmetic of reference.py to the bit. A thread holds pieces of
// 16 columns, so a block of NVFP4 is one piece, and a group of 128 lies in eight lanes.
enum Scaling { BY_TOKEN, BY_GROUP, AS_NVFP4 };

constexpr int PIECE = 16, GROUP = 128;
constexpr float LEAST_SCALE = 0x1p-100f;

template <Type TYPE> DEVICE void load_piece(float* x, const char* row, int column) {
    constexpr int WORDS = TYPE == FLOAT32 ? PIECE : PIECE / 2;
    unsigned words[WORDS];
    UNROLLED for (int at = 0; at < WORDS; at += 4)
        load_global_words(words + at, row + 4 * (column / PIECE * WORDS + at));
    UNROLLED for (int at = 0; at < PIECE; ++at)
        if constexpr (TYPE == FLOAT32) x[at] = __int_as_float(words[at]);
        else x[at] = widened<TYPE>(words[at / 2] >> at % 2 * 16);
}

template <Type TYPE> DEVICE float rounded_to(float x) {
    return TYPE == FLOAT32 ? x : widened<TYPE>(narrowed<TYPE>(x, 0));
}

// To nearest even, with that many bits of fraction and a least exponent. `x` is not negative.
template <int FRACTION, int LEAST_EXPONENT> DEVICE float rounded_short(float x) {
    int exponent = __float_as_int(fmaxf(x, 1.0f / (1 << -LEAST_EXPONENT))) & 0x7F800000;
    float large = __int_as_float(exponent + (23 - FRACTION << 23));
    return __fadd_rn(x, large) - large;
}

// Sizes are compared as integers, among which a NaN is the largest.
DEVICE unsigned larger(unsigned a, unsigned b) { return a > b ? a : b; }
DEVICE unsigned peak_of(const float* x) {
    unsigned peak = 0;
    UNROLLED for (int at = 0; at < PIECE; ++at) peak = larger(peak, bits_of(x[at]) & 0x7FFFFFFF);
    return peak;
}
// A value that is not finite makes it a NaN, which the product then spreads.
DEVICE float scale_for(unsigned peak, float inverse_of_largest) {
    float size = __int_as_float(peak);
    return fmaxf(__fmul_rn(size, inverse_of_largest), LEAST_SCALE) + (size - size);
}

template <int LANES, class Join> DEVICE unsigned across_lanes(unsigned x, Join join) {
    UNROLLED for (int distance = 1; distance < LANES; distance *= 2) x = join(x, from_partner(x, distance));
    return x;
}
template <int WARPS, class Join> DEVICE unsigned across_block(unsigned x, unsigned slots, Join join) {
    store_word(slots + threadIdx.x / 32 * 4, across_lanes<32>(x, join));
    __syncthreads();
    return across_lanes<32>(lane() < WARPS ? load_word(slots + 4 * lane()) : 0, join);
}

DEVICE void rotate(float* x) {
    UNROLLED for (int distance = 1; distance < PIECE; distance *= 2)
        UNROLLED for (int at = 0; at < PIECE; ++at)
            if (!(at & distance)) {
                float sum = __fadd_rn(x[at], x[at + distance]);
                x[at + distance] = __fadd_rn(x[at], -x[at + distance]), x[at] = sum;
            }
    UNROLLED for (int distance = 1; distance < GROUP / PIECE; distance *= 2)
        UNROLLED for (int at = 0; at < PIECE; ++at)
            x[at] = fmaf(x[at], lane() & distance ? -1 : 1, __int_as_float(from_partner(bits_of(x[at]), distance)));
    UNROLLED for (int at = 0; at < PIECE; ++at) x[at] = __fmul_rn(x[at], 0.08838834764831845f);
}

DEVICE void store_integers(char* to, const float* x, float scale) {
    float inverse = __frcp_rn(scale);
    unsigned words[4];
    UNROLLED for (int word = 0; word < 4; ++word) {
        unsigned codes[4];  // in the last byte, once 1.5 * 2^23 is added
        UNROLLED for (int at = 0; at < 4; ++at)
            codes[at] = bits_of(__fadd_rn(__fmul_rn(x[4 * word + at], inverse), 12582912));
        words[word] = pick_bytes(pick_bytes(codes[0], codes[1], 0x40), pick_bytes(codes[2], codes[3], 0x40), 0x5410);
    }
    store_global_words(to, words);
}

// Each code times its block's scale, in the input's own type.
template <Type TYPE> DEVICE void store_nvfp4(char* to, float* x, float outer_scale) {
    float inverse = __frcp_rn(outer_scale);
    UNROLLED for (int at = 0; at < PIECE; ++at) x[at] = __fmul_rn(x[at], inverse);
    float scale = rounded_short<3, -6>(fminf(__fmul_rn(__int_as_float(peak_of(x)), (float)(1.0 / 6)), 448));
    UNROLLED for (int at = 0; at < PIECE; ++at)
        x[at] = copysignf(rounded_short<1, 0>(fminf(__fdiv_rn(fabsf(x[at]), scale), 6)) * scale, x[at]);
    constexpr int WORDS = TYPE == FLOAT32 ? PIECE : PIECE / 2;
    unsigned words[WORDS];
    UNROLLED for (int at = 0; at < WORDS; ++at)
        if constexpr (TYPE == FLOAT32) words[at] = bits_of(x[at]);
        else words[at] = narrowed<TYPE>(x[2 * at], x[2 * at + 1]);
    UNROLLED for (int at = 0; at < WORDS; at += 4) store_global_words(to + 4 * at, words + at);
}

struct Before {
    const char *gate, *gain, *smoothing;  // the last in float32
    float epsilon, inverse_of_columns;
};

// A block has a token, or a part of one if nothing needs the whole. Its input has `columns`, a
// multiple of 16, and its output `padded` ones.
template <Type TYPE, Scaling SCALING, int LARGEST, bool GATES, bool NORMS, bool SMOOTHS, bool ROTATES,
          int WARPS, int PIECES>
DEVICE void quantize(char* out, float* scales, const char* in, const float* fixed_scale, Before before,
                     int columns, int padded, bool releases) {
    constexpr int BYTES = TYPE == FLOAT32 ? 4 : 2, STRIDE = 32 * WARPS * PIECE;
    int parts = (padded + PIECES * STRIDE - 1) / (PIECES * STRIDE);
    int first = blockIdx.x % parts * PIECES * STRIDE + threadIdx.x * PIECE;
    long long token = blockIdx.x / parts;
    if (releases) release_next_kernel();
    await_previous_kernel();

    float x[PIECES][PIECE] = {}, other[PIECE], squares = 0, inverse_root = 0;
    UNROLLED for (int piece = 0; piece < PIECES; ++piece)
        if (first + piece * STRIDE < columns) load_piece<TYPE>(x[piece], in + token * columns * BYTES, first + piece * STRIDE);
    UNROLLED for (int piece = 0; piece < PIECES; ++piece) {
        if (GATES && first + piece * STRIDE < columns) {
            load_piece<TYPE>(other, before.gate + token * columns * BYTES, first + piece * STRIDE);
            UNROLLED for (int at = 0; at < PIECE; ++at)
                x[piece][at] = rounded_to<TYPE>(x[piece][at] * rounded_to<TYPE>(other[at] / (1 + expf(-other[at]))));
        }
        UNROLLED for (int at = 0; at < PIECE * NORMS; ++at) squares += x[piece][at] * x[piece][at];
    }
    if (NORMS) {
        auto add = [](unsigned a, unsigned b) { return bits_of(__int_as_float(a) + __int_as_float(b)); };
        squares = __int_as_float(across_block<WARPS>(bits_of(squares), shared_start(), add));
        inverse_root = rsqrtf(squares * before.inverse_of_columns + before.epsilon);
    }
    unsigned peaks[PIECES], peak = 0;
    UNROLLED for (int piece = 0; piece < PIECES; ++piece) {
        int column = first + piece * STRIDE;
        if (NORMS && column < columns) {
            load_piece<TYPE>(other, before.gain, column);
            UNROLLED for (int at = 0; at < PIECE; ++at) x[piece][at] = rounded_to<TYPE>(x[piece][at] * inverse_root * other[at]);
        }
        if (SMOOTHS && column < columns) {
            load_piece<FLOAT32>(other, before.smoothing, column);
            UNROLLED for (int at = 0; at < PIECE; ++at) x[piece][at] = __fmul_rn(x[piece][at], other[at]);
        }
        if (ROTATES) rotate(x[piece]);
        peak = larger(peak, peaks[piece] = peak_of(x[piece]));
    }

    auto join = [](unsigned a, unsigned b) { return larger(a, b); };
    float scale = 0;
    if (SCALING != BY_GROUP) {
        peak = across_block<WARPS>(peak, shared_start() + 128, join);
        scale = scale_for(peak, 1.0 / LARGEST);
        if (SCALING == AS_NVFP4 && fixed_scale) scale = *fixed_scale + (scale - scale);
        if (threadIdx.x == 0) scales[token] = scale;
    }
    UNROLLED for (int piece = 0; piece < PIECES; ++piece) {
        int column = first + piece * STRIDE;
        long long at = token * padded + column;
        if (SCALING == BY_GROUP) scale = scale_for(across_lanes<GROUP / PIECE>(peaks[piece], join), 1.0 / LARGEST);
        if (column >= padded) continue;
        if (SCALING == BY_GROUP && column % GROUP == 0) scales[at / GROUP] = scale;
        if (SCALING == AS_NVFP4) store_nvfp4<TYPE>(out + at * BYTES, x[piece], scale);
        else store_integers(out + at, x[piece], scale);
    }
}
