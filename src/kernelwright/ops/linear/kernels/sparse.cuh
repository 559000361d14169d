// How a warp multiplies a record of each sparse layout. sparse_layouts.py writes them.

// A mask for each lane and tile, then the values: by tile, by quartet of columns, and by lane.
// Neighbouring lanes thus read neighbouring words, and no bank is asked twice.
template <Type TYPE, int MOST_BYTES> struct Bitmap : VaryingRecords<MOST_BYTES>, Halves<TYPE> {
    using VaryingRecords<MOST_BYTES>::VaryingRecords;
    static constexpr float FACTOR = 1;

    // For four quartets, what each of their pairs picks from two loaded values, by its two bits.
    // The first pair's values end in the middle of its quartet, and the second's begin there.
    static DEVICE void selectors(unsigned* picks, unsigned mask) {
        unsigned first = mask & 0x3333, second = mask >> 2 & 0x3333;
        unsigned bytes[2][2] = {{pick_bytes(0x10225422, 0, first), pick_bytes(0x54542222, 0, first)},
                                {pick_bytes(0x10221022, 0, second), pick_bytes(0x54102222, 0, second)}};
        UNROLLED for (int at = 0; at < 8; ++at)
            picks[at] = pick_bytes(bytes[at % 2][0], bytes[at % 2][1], 0x40 + 0x11 * (at / 2));
    }

    template <int TILES>
    static DEVICE void add(float (*sums)[TILES][4], unsigned stage, unsigned, const Tokens<TILES>& x) {
        // One sum across the warp serves four quartets, each in a byte.
        unsigned masks[2], middles[2][2], totals[2][2], start = stage + 256;
        UNROLLED for (int tile = 0; tile < 2; ++tile) {
            masks[tile] = load_word(stage + 128 * tile + 4 * lane());
            unsigned by_pair = masks[tile] - (masks[tile] >> 1 & 0x55555555);
            unsigned later = by_pair >> 2 & 0x33333333, counts = (by_pair & 0x33333333) + later;
            UNROLLED for (int odd = 0; odd < 2; ++odd) {
                unsigned own = counts >> 4 * odd & 0x0F0F0F0F, so_far = running_sum(own);
                middles[tile][odd] = so_far - (later >> 4 * odd & 0x0F0F0F0F), totals[tile][odd] = from_lane(so_far, 31);
            }
        }
        UNROLLED for (int tile = 0; tile < 2; ++tile) {
            unsigned pairs[16], picks[16];
            selectors(picks, masks[tile]), selectors(picks + 8, masks[tile] >> 16);
            UNROLLED for (int quartet = 0; quartet < 8; ++quartet) {
                unsigned two_bytes_each = 2 << quartet / 2 * 8;
                unsigned at = add_byte_products(middles[tile][quartet % 2], two_bytes_each, start);
                start = add_byte_products(totals[tile][quartet % 2], two_bytes_each, start);
                UNROLLED for (int pair = 2 * quartet; pair < 2 * quartet + 2; ++pair) {
                    unsigned from = at - 4 + pair % 2 * 4;
                    pairs[pair] = pick_bytes(load_half(from), load_half(from + 2), picks[pair]);
                }
            }
            Halves<TYPE>::add_rows(sums[tile], pairs, pairs + 8, x);
        }
    }
};

// The first layer has two slots for each quartet, for its first two values. The surplus can then
// only lie in a quartet's last two columns, so it is a 2:4 matrix too, which is built in `scratch`:
// from the first layer's idle slots, and from a residual list of what found no slot.
template <Type TYPE, int MOST_BYTES> struct ThreeLayers : VaryingRecords<MOST_BYTES>, Halves<TYPE> {
    using VaryingRecords<MOST_BYTES>::VaryingRecords;
    static constexpr int SCRATCH_BYTES = 2048, POSITIONS = 2048, FILLINGS = 2304, RESIDUAL = 2560;
    static constexpr unsigned FIRST_TWO = 0x44444444, LAST_TWO = 0xEEEEEEEE;
    static constexpr float FACTOR = 1;

    static DEVICE void gather_surplus(unsigned stage, unsigned scratch) {
        UNROLLED for (int at = 0; at < SCRATCH_BYTES; at += 512) clear_words(scratch + at + 16 * lane());
        sync_warp();
        UNROLLED for (int tile = 0; tile < 2; ++tile) {
            // Three moves: in each half of the word, the distances from the last move's slots.
            unsigned word = load_word(stage + FILLINGS + 128 * tile + 4 * lane()), steps[3];
            UNROLLED for (int at = 0; at < 3; ++at) steps[at] = word >> 5 * at & 0x001F001F;
            unsigned own = steps[0] + steps[1] + steps[2], slots = running_sum(own) - own;
            unsigned from[3], to[3], values[3];
            UNROLLED for (int at = 0; at < 3; ++at) {
                slots += steps[at];
                from[at] = stage + 1024 * tile + 2 * (slots & 0xFFFF) - 2;
                to[at] = scratch + 1024 * tile + 2 * (slots >> 16) - 2;
                if (steps[at]) values[at] = load_half(from[at]);
            }
            UNROLLED for (int at = 0; at < 3; ++at)
                if (steps[at]) store_half(from[at], 0), store_half(to[at], values[at]);
        }
        int count = load_word(stage + RESIDUAL);
        _Pragma("unroll 1") for (int at = lane(); at < count; at += 32) {
            unsigned entry = load_word(stage + RESIDUAL + 4 + 4 * at);
            store_half(scratch + 2 * (entry >> 16), entry);
        }
        sync_warp();
    }

    // The instruction takes a quartet from two lanes, where each has loaded whole ones.
    static DEVICE void share_quartets(unsigned* shared, const unsigned* own) {
        bool is_odd = lane() % 2;
        UNROLLED for (int at = 0; at < 4; ++at) {
            unsigned other = from_partner(is_odd ? own[2 * at] : own[2 * at + 1], 1);
            shared[at] = is_odd ? other : own[2 * at];
            shared[4 + at] = is_odd ? own[2 * at + 1] : other;
        }
    }

    template <int TILES>
    static DEVICE void add(float (*sums)[TILES][4], unsigned stage, unsigned scratch, const Tokens<TILES>& x) {
        gather_surplus(stage, scratch);
        unsigned first[4][4], surplus[4][4], positions[2], zeros[4] = {};
        UNROLLED for (int at = 0; at < 4; ++at) {
            load_words(first[at], stage + 512 * at + 16 * lane());
            load_words(surplus[at], scratch + 512 * at + 16 * lane());
            if (at < 2) positions[at] = load_word(stage + POSITIONS + 128 * at + 4 * lane());
        }
        UNROLLED for (int batch = 0; batch < TILES; ++batch) {
            unsigned b[8];
            share_quartets(b, x.words[batch]);
            // A dense layer spreads a NaN through its zeros too. The surplus covers the last two.
            float spread[4] = {};
            add_sparse_product<TYPE, 0>(spread, zeros, b, FIRST_TWO);
            add_sparse_product<TYPE, 0>(spread, zeros, b + 4, FIRST_TWO);
            UNROLLED for (int tile = 0; tile < 2; ++tile) {
                float* own = sums[tile][batch];
                add_sparse_product<TYPE, 0>(own, first[2 * tile], b, positions[tile]);
                add_sparse_product<TYPE, 1>(own, first[2 * tile + 1], b + 4, positions[tile]);
                add_sparse_product<TYPE, 0>(own, surplus[2 * tile], b, LAST_TWO);
                add_sparse_product<TYPE, 0>(own, surplus[2 * tile + 1], b + 4, LAST_TWO);
                UNROLLED for (int at = 0; at < 4; ++at) own[at] += spread[at];
            }
        }
    }
};
