// How a warp multiplies a record of each quantized layout. quantized_layouts.py writes them.

template <Type TYPE> struct Halves {
    using Sum = float;
    static constexpr int COLUMNS = 64;
    static constexpr unsigned ONE = TYPE == FLOAT16 ? 0x3C00 : 0x3F80;

    // `upper` and `lower` are a lane's 16 columns of its two rows in a tile.
    template <int TILES> static DEVICE void add_rows(float (*sums)[4], const unsigned* upper,
                                                     const unsigned* lower, const Tokens<TILES>& x) {
        UNROLLED for (int at = 0; at < 8; at += 2) {
            unsigned a[4] = {upper[at], lower[at], upper[at + 1], lower[at + 1]};
            UNROLLED for (int batch = 0; batch < TILES; ++batch)
                add_product<TYPE>(sums[batch], a, x.words[batch] + at);
        }
    }
};

// Hopper has no instruction that converts E2M1. But with its sign at bit 15 and the rest at bits 8
// to 6, a code is a bfloat16 of 2^-126 times its value. Three pairs of a word get there by a shift.
template <Type TYPE> struct Nvfp4 : EqualRecords<1152>, Halves<TYPE> {
    using EqualRecords::EqualRecords;
    static constexpr float FACTOR = 128;  // code times scale is exact, and that much too small

    static DEVICE void decode(unsigned* pairs, unsigned word, unsigned scale) {
        pairs[3] = word << 1 & 0x80008000 | word >> 3 & 0x01800180 | word >> 7 & 0x00400040;
        UNROLLED for (int at = 0; at < 4; ++at) {
            if (at < 3) pairs[at] = word << 3 * at & 0x81C081C0;
            if (TYPE == FLOAT16) pairs[at] += (pairs[at] & 0x01C001C0) * 7;  // to bits 11 to 9
            pairs[at] = multiply_pairs<TYPE>(pairs[at], scale);
        }
    }

    template <int TILES>
    static DEVICE void add(float (*sums)[TILES][4], unsigned stage, unsigned, const Tokens<TILES>& x) {
        unsigned scales = load_word(stage + 1024 + 4 * lane());
        UNROLLED for (int tile = 0; tile < 2; ++tile) {
            unsigned words[4], rows[2][8];
            load_words(words, stage + 512 * tile + 16 * lane());
            UNROLLED for (int half = 0; half < 2; ++half) {
                // A scale has five bits of exponent and three of fraction, and is never subnormal.
                unsigned twice = pick_bytes(scales, 0, 0x4040 + 0x0101 * (2 * tile + half));
                unsigned scale = TYPE == FLOAT16 ? twice * 128 : twice * 16 + 0x70007000;
                decode(rows[half], words[2 * half], scale);
                decode(rows[half] + 4, words[2 * half + 1], scale);
            }
            Halves<TYPE>::add_rows(sums[tile], rows[0], rows[1], x);
        }
    }
};

struct Bytes {
    static constexpr int COLUMNS = 128;
    static constexpr unsigned ONE = 1;
};

// Row-major, as the tiled kernel needs it too, so the copy puts it in order.
struct Int8 : EqualRecords<4096>, Bytes {
    using Sum = int;
    static constexpr float FACTOR = 1;
    int pitch;

    DEVICE Int8(const Weight& weight, Walk walk) : EqualRecords(weight, walk), pitch(128 * weight.steps) {
        long long row = walk.band * BAND + lane() / 8;
        next = weight.records + row * pitch + 128 * walk.first + 16 * (lane() % 8);
    }
    DEVICE void fetch(unsigned stage) {
        next = settled(next);
        UNROLLED for (int turn = 0; turn < 8; ++turn)
            start_copy(stage + 16 * (lane() ^ lane() / 8 % 2) + 512 * turn, next + 4 * turn * pitch);
        next += 128 * stride;
    }

    template <int TILES>
    static DEVICE void add(int (*sums)[TILES][4], unsigned stage, unsigned, const Tokens<TILES>& x) {
        UNROLLED for (int tile = 0; tile < 2; ++tile)
            UNROLLED for (int piece = 0; piece < 2; ++piece) {
                // Odd rows have their pieces swapped, which spares a conflict of banks.
                unsigned at = stage + 2048 * tile + 32 * lane() + 16 * (piece ^ lane() / 4 % 2);
                unsigned upper[4], lower[4];
                load_words(upper, at), load_words(lower, at + 1024);
                UNROLLED for (int word = 0; word < 4; word += 2) {
                    unsigned a[4] = {upper[word], lower[word], upper[word + 1], lower[word + 1]};
                    UNROLLED for (int batch = 0; batch < TILES; ++batch)
                        add_int8_product(sums[tile][batch], a, x.words[batch] + 4 * piece + word);
                }
            }
    }
};

template <bool IS_GROUPED> struct Int4Sum { using Type = float; };
template <> struct Int4Sum<false> { using Type = int; };

// A word has four columns in its high nibbles, and the next four in its low ones. Masked as int8,
// each is 16 times its value. NATIVE needs activations of four bits, and multiplies the nibbles.
template <bool IS_GROUPED, bool NATIVE> struct Int4 : EqualRecords<2048>, Bytes {
    using Sum = typename Int4Sum<IS_GROUPED>::Type;
    static constexpr bool GROUPED = IS_GROUPED;
    static constexpr int STAGE_BYTES = 2048 + 2 * BAND * GROUPED;
    static constexpr float FACTOR = NATIVE ? 1 : 1.0f / 16;
    static constexpr unsigned HIGH = 0xF0F0F0F0;
    const char* next_scales;
    int pitch;

    DEVICE Int4(const Weight& weight, Walk walk) : EqualRecords(weight, walk), pitch(2 * BAND * weight.bands()) {
        next_scales = weight.group_scales + (long long)walk.first * pitch + 2 * BAND * walk.band + 16 * lane();
    }
    DEVICE void fetch(unsigned stage) {
        EqualRecords::fetch(stage);
        if (GROUPED) copy_record<2 * BAND>(stage + 2048, next_scales = settled(next_scales), 2 * BAND);
        next_scales += stride * pitch;
    }

    static DEVICE void add_step(int* sums, const unsigned* upper, const unsigned* lower, const unsigned* x) {
        UNROLLED for (int at = 0; at < 4; at += NATIVE ? 2 : 1)
            if constexpr (NATIVE) {
                unsigned a[4] = {upper[at], lower[at], upper[at + 1], lower[at + 1]}, b[2];
                UNROLLED for (int next = 0; next < 2; ++next)
                    b[next] = x[2 * (at + next)] << 4 & HIGH | x[2 * (at + next) + 1] & ~HIGH;
                add_int4_product(sums, a, b);
            } else {
                unsigned a[4] = {upper[at] & HIGH, lower[at] & HIGH, upper[at] << 4 & HIGH, lower[at] << 4 & HIGH};
                add_int8_product(sums, a, x + 2 * at);
            }
    }

    template <int TILES>
    static DEVICE void add(Sum (*sums)[TILES][4], unsigned stage, unsigned, const Tokens<TILES>& x) {
        UNROLLED for (int tile = 0; tile < 2; ++tile) {
            unsigned rows[2][4];
            float scales[2];
            UNROLLED for (int half = 0; half < 2; ++half) {
                load_words(rows[half], stage + 512 * (2 * tile + half) + 16 * lane());
                unsigned at = stage + 2048 + 2 * (16 * tile + 8 * half + lane() / 4);
                if (GROUPED) scales[half] = widened<BFLOAT16>(load_half(at));
            }
            UNROLLED for (int batch = 0; batch < TILES; ++batch)
                if constexpr (GROUPED) {
                    int group[4] = {};
                    add_step(group, rows[0], rows[1], x.words[batch]);
                    UNROLLED for (int at = 0; at < 4; ++at)
                        sums[tile][batch][at] += group[at] * x.scales[batch][at % 2] * scales[at / 2];
                } else {
                    add_step(sums[tile][batch], rows[0], rows[1], x.words[batch]);
                }
        }
    }
};
