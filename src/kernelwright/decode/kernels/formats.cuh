// For each format of a weight: how its input is staged, and a warp's sums over one page.
// A line is a row, or in NVFP4 a band of rows. A page has a chunk of each of LINES lines.

// Every lane has a part of each row's sum. The first steps also share out the rows.
template <int ROWS> DEVICE void store_totals(unsigned to, float* parts) {
    UNROLLED for (int kept = ROWS / 2, distance = 16; kept; kept /= 2, distance /= 2)
        UNROLLED for (int row = 0; row < kept; ++row) {
            bool is_upper = lane() & distance;
            float given = is_upper ? parts[row] : parts[kept + row];
            parts[row] = (is_upper ? parts[kept + row] : parts[row]) + of_partner(given, distance);
        }
    float sum = total<32 / ROWS>(parts[0]);
    if (lane() % (32 / ROWS) == 0) store_float(to + 4 * (lane() / (32 / ROWS)), sum);
}

struct RowMajor {
    static constexpr int ROWS = PAGE_ROWS, LINES = PAGE_ROWS, CHUNK_BYTES = PAGE_BYTES / PAGE_ROWS;
};

struct HalfInput {
    static DEVICE void stage(unsigned x, int columns, int column, const float* four) {
        if (column < columns) store_pair(x + 2 * column, narrowed<TYPE>(four[0], four[1]), narrowed<TYPE>(four[2], four[3]));
    }
};

// Rows are read as they lie. The instruction sees eight pieces of a row as eight rows, and the same
// pieces of the input as its columns, so that the sum is that of its result's diagonal.
struct DenseWeights : RowMajor, HalfInput {
    static constexpr int PADDING = 8;
    static DEVICE int line_bytes(int columns) { return 2 * columns; }

    static DEVICE void multiply(unsigned to, unsigned page, int bytes, unsigned x, int, int chunk) {
        float sums[ROWS / 2][2][4] = {}, parts[ROWS];
        UNROLLED for (int at = 16 * lane(), turn = 0; turn < CHUNK_BYTES / 512; ++turn, at += 512) {
            unsigned inputs[4] = {}, rows[ROWS][4] = {};
            if (at < bytes) {
                load_words(inputs, x + chunk * CHUNK_BYTES + at);
                UNROLLED for (int row = 0; row < ROWS; ++row) load_words(rows[row], page + row * CHUNK_BYTES + at);
            }
            UNROLLED for (int row = 0; row < ROWS; row += 2)
                UNROLLED for (int word = 0; word < 4; word += 2) {
                    unsigned a[4] = {rows[row][word], rows[row + 1][word], rows[row][word + 1], rows[row + 1][word + 1]};
                    add_product<TYPE>(sums[row / 2][word / 2], a, inputs + word);
                }
        }
        UNROLLED for (int row = 0; row < ROWS; ++row) {
            auto both = [&](int odd) { return sums[row / 2][0][row % 2 * 2 + odd] + sums[row / 2][1][row % 2 * 2 + odd]; };
            float even = both(0), odd = both(1), own = lane() / 4 % 2 ? odd : even;
            parts[row] = lane() % 4 == lane() / 8 ? own : 0;
        }
        store_totals<ROWS>(to, parts);
    }
};

// The input becomes 16-bit integers with a scale for each 16, which spares converting the weights.
// Those 16 lie in two planes of eight, so that lanes read neighbouring words.
struct Int8Weights : RowMajor {
    static constexpr int PADDING = 128;
    static DEVICE int line_bytes(int columns) { return columns; }

    static DEVICE void stage(unsigned x, int columns, int column, const float* four) {
        // As integers, sizes keep their order and a NaN is the largest.
        int size = bits_of(1e-30f);
        UNROLLED for (int at = 0; at < 4; ++at) size = most(size, bits_of(four[at]) & 0x7FFFFFFF);
        size = most(size, from_partner(size, 1)), size = most(size, from_partner(size, 2));
        float factor = 32767 * fast_reciprocal(__int_as_float(size));
        unsigned rounded[4];  // in the low bits, by adding 1.5 * 2^23
        UNROLLED for (int at = 0; at < 4; ++at) rounded[at] = bits_of(fmaf(four[at], factor, 12582912.0f));
        unsigned to = x + column / 8 % 2 * columns + column / 16 * 16 + column % 8 * 2;
        if (column < columns) store_pair(to, pick_bytes(rounded[0], rounded[1], 0x5410), pick_bytes(rounded[2], rounded[3], 0x5410));
        if (column < columns && column % 16 == 0) store_float(x + 2 * columns + column / 4, __int_as_float(size) * (1.0f / 32767));
    }

    static DEVICE void multiply(unsigned to, unsigned page, int bytes, unsigned x, int columns, int chunk) {
        float parts[ROWS] = {};
        UNROLLED for (int at = 16 * lane(), turn = 0; turn < CHUNK_BYTES / 512; ++turn, at += 512) {
            unsigned column = chunk * CHUNK_BYTES + at, inputs[8] = {}, rows[ROWS][4] = {};
            float scale = 0;
            if (at < bytes) {
                load_words(inputs, x + column), load_words(inputs + 4, x + columns + column);
                scale = load_float(x + 2 * columns + column / 4);
                UNROLLED for (int row = 0; row < ROWS; ++row) load_words(rows[row], page + row * CHUNK_BYTES + at);
            }
            UNROLLED for (int row = 0; row < ROWS; ++row) {
                int sum = 0;
                UNROLLED for (int word = 0; word < 4; ++word) {
                    sum = add_mixed_products<false>(inputs[2 * word], rows[row][word], sum);
                    sum = add_mixed_products<true>(inputs[2 * word + 1], rows[row][word], sum);
                }
                parts[row] += sum * scale;
            }
        }
        store_totals<ROWS>(to, parts);
    }
};

// The library's records and its decoding, with the one token in all eight columns.
struct Nvfp4Weights : HalfInput {
    using Records = Nvfp4<TYPE>;
    static constexpr int ROWS = BAND, LINES = 1, PADDING = Records::COLUMNS, RECORD_BYTES = Records::STAGE_BYTES;
    static constexpr int STEPS = PAGE_BYTES / RECORD_BYTES, CHUNK_BYTES = STEPS * RECORD_BYTES;
    static DEVICE int line_bytes(int columns) { return columns / PADDING * RECORD_BYTES; }

    static DEVICE void multiply(unsigned to, unsigned page, int bytes, unsigned x, int, int chunk) {
        float sums[2][1][4] = {};
        x += chunk * STEPS * TOKEN_BYTES + lane() % 4 * 32;
        _Pragma("unroll 2") for (int at = 0; at < bytes; at += RECORD_BYTES, x += TOKEN_BYTES) {
            Tokens<1> token;
            load_words(token.words[0], x), load_words(token.words[0] + 4, x + 16);
            Records::add<1>(sums, page + at, 0, token);
        }
        UNROLLED for (int eighth = 0; eighth < 4; ++eighth)
            if (lane() % 4 == eighth)
                store_float(to + 4 * (8 * eighth + lane() / 4), sums[eighth / 2][0][eighth % 2 * 2] * Records::FACTOR);
    }
};
