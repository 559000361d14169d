// Streams a weight past a few tokens. A block owns bands of 32 rows, and its warps share out the
// steps along them. A step's record is in the order in which tensor cores want it: the rows are the
// instruction's 16-row side, and the tokens its 8 columns.
//
// A lane has rows `lane / 4` and 8 more in each of two tiles, and the `lane % 4`-th quarter of the
// step's columns. That is not the instruction's order of columns, but both factors agree on it.
#define UNROLLED _Pragma("unroll")

constexpr int BAND = 32, TOKEN_BYTES = 128;  // the latter of one step

struct Weight {
    const char* records;
    const unsigned* offsets;  // of each record in units of 16 bytes, where their sizes vary
    const char* group_scales;  // bfloat16, by step and then by row
    const float* row_scales;
    int rows, steps;

    DEVICE int bands() const { return (rows + BAND - 1) / BAND; }
};

// What a lane needs of the activations in a step, for tiles of 8 tokens.
template <int TILES> struct Tokens {
    unsigned words[TILES][8];
    float scales[TILES][2];  // of the step's group, for the tokens of this lane's sums
};

DEVICE int lane() { return threadIdx.x % 32; }
DEVICE int least(int a, int b) { return a < b ? a : b; }

DEVICE unsigned running_sum(unsigned x) {
    UNROLLED for (int distance = 1; distance < 32; distance *= 2) x = add_from_below(x, distance);
    return x;
}

// `from` is this lane's first 16 bytes.
template <int MOST> DEVICE void copy_record(unsigned stage, const char* from, int bytes) {
    UNROLLED for (int at = 0; at < MOST; at += 512)
        if (bytes - 16 * lane() > at) start_copy(stage + 16 * lane() + at, from + at);
}

// A warp's steps in a band: `first`, and then every `stride`-th.
struct Walk { int band, first, stride; };

// Layouts derive from one of these two. Each fetch starts to copy the walk's next record.
template <int BYTES> struct EqualRecords {
    static constexpr int STAGE_BYTES = BYTES, SCRATCH_BYTES = 0;
    static constexpr bool GROUPED = false;
    const char* next;
    int stride;

    DEVICE EqualRecords(const Weight& weight, Walk walk) : stride(walk.stride) {
        next = weight.records + ((long long)walk.band * weight.steps + walk.first) * BYTES + 16 * lane();
    }
    DEVICE void fetch(unsigned stage) {
        copy_record<BYTES>(stage, next = settled(next), BYTES);
        next += stride * BYTES;
    }
};

template <int MOST_BYTES> struct VaryingRecords {
    static constexpr int STAGE_BYTES = MOST_BYTES, SCRATCH_BYTES = 0;
    static constexpr bool GROUPED = false;
    const char* records;
    const unsigned* offsets;
    unsigned begin, end, turn = 0;  // each lane has the offsets of one of the next 32 records
    int own, last, stride;

    DEVICE VaryingRecords(const Weight& weight, Walk walk)
        : records(settled(weight.records + 16 * lane())), offsets(weight.offsets), stride(walk.stride) {
        own = walk.band * weight.steps + walk.first + lane() * stride;
        last = (walk.band + 1) * weight.steps - 1;
    }
    DEVICE void fetch(unsigned stage) {
        if (turn == 0) begin = offsets[least(own, last)], end = offsets[least(own, last) + 1], own += 32 * stride;
        unsigned from = from_lane(begin, turn), to = from_lane(end, turn);
        copy_record<MOST_BYTES>(stage, settled(records + 16ull * from), 16 * (to - from));
        turn = (turn + 1) % 32;
    }
};

// Each load is of the walk's next step. Tokens past the last one repeat it.
template <class Layout, int TILES> struct Activations {
    const char* rows[TILES];
    const float* scales[TILES][2];
    int stride;

    DEVICE Activations(const char* x, const float* x_scales, int first, int last, int steps, Walk walk)
        : stride(walk.stride) {
        UNROLLED for (int tile = 0; tile < TILES; ++tile) {
            long long token = least(first + 8 * tile + lane() / 4, last);
            rows[tile] = x + (token * steps + walk.first) * TOKEN_BYTES + lane() % 4 * 32;
            UNROLLED for (int odd = 0; odd < 2 * Layout::GROUPED; ++odd) {
                token = least(first + 8 * tile + lane() % 4 * 2 + odd, last);
                scales[tile][odd] = x_scales + token * steps + walk.first;
            }
        }
    }
    DEVICE void load(Tokens<TILES>& tokens) {
        UNROLLED for (int tile = 0; tile < TILES; ++tile) {
            load_global_words(tokens.words[tile], rows[tile] = settled(rows[tile]));
            load_global_words(tokens.words[tile] + 4, rows[tile] + 16);
            rows[tile] += stride * TOKEN_BYTES;
            UNROLLED for (int odd = 0; odd < 2 * Layout::GROUPED; ++odd)
                tokens.scales[tile][odd] = *scales[tile][odd], scales[tile][odd] += stride;
        }
    }
};

DEVICE unsigned bits_of(float x) { return __float_as_int(x); }
DEVICE unsigned bits_of(int x) { return x; }
DEVICE void add_bits(float& sum, unsigned bits) { sum += __int_as_float(bits); }
DEVICE void add_bits(int& sum, unsigned bits) { sum += (int)bits; }

template <Type TYPE> DEVICE float element(const char* array, int at) {
    if (TYPE == FLOAT32) return ((const float*)array)[at];
    return widened<TYPE>(((const unsigned short*)array)[at]);
}

// out = x * weight' + bias. Blocks that share their bands are neighbours, and so share them in L2.
// With two BANDS, a warp uses the activations that it has loaded twice.
//
// It does not release the next kernel early: those blocks would crowd onto the multiprocessors
// that are free first, which on an H200 cost up to 30% of the speed.
template <class Layout, Type OUT, int TILES, int BANDS, int WARPS, int STAGES, int WARP_BYTES>
DEVICE void multiply(char* out, const char* x, const float* x_scales, const char* bias, Weight weight, int tokens) {
    constexpr int STAGE_BYTES = BANDS * Layout::STAGE_BYTES, ROWS = BANDS * BAND;
    static_assert(WARP_BYTES >= STAGES * STAGE_BYTES + Layout::SCRATCH_BYTES, "the ring");
    static_assert(WARP_BYTES >= 8 * TILES * ROWS * 4, "the sums take the ring's place");
    int batches = (tokens + 8 * TILES - 1) / (8 * TILES);
    int warp = from_lane(threadIdx.x / 32, 0);  // so that the compiler knows the lanes to agree
    int band = blockIdx.x / batches * BANDS, first = blockIdx.x % batches * 8 * TILES;
    await_previous_kernel();

    Walk walk = {band, warp, WARPS}, second = {least(band + 1, weight.bands() - 1), warp, WARPS};
    Layout layouts[2] = {{weight, walk}, {weight, second}};
    unsigned ring = shared_start() + warp * WARP_BYTES, scratch = ring + STAGES * STAGE_BYTES;
    auto fetch = [&](unsigned stage, int step) {
        if (step < weight.steps)
            UNROLLED for (int at = 0; at < BANDS; ++at) layouts[at].fetch(stage + at * Layout::STAGE_BYTES);
        commit_copies();
    };
    UNROLLED for (int at = 0; at < STAGES; ++at) fetch(ring + at * STAGE_BYTES, warp + at * WARPS);

    Activations<Layout, TILES> activations(x, x_scales, first, tokens - 1, weight.steps, walk);
    Tokens<TILES> even, odd;
    if (warp < weight.steps) activations.load(even);
    // The last lines need these, and would wait for memory with nothing else to do.
    constexpr int AT_ONCE = 32 * WARPS / ROWS, TURNS = (8 * TILES + AT_ONCE - 1) / AT_ONCE;
    int row = band * BAND + threadIdx.x % ROWS, known = least(row, weight.rows - 1);
    float row_scale = weight.row_scales ? weight.row_scales[known] : 1, token_scales[TURNS];
    float offset = bias ? element<OUT>(bias, known) : 0;
    UNROLLED for (int turn = 0; turn < TURNS; ++turn) {
        int token = least(first + threadIdx.x / ROWS + turn * AT_ONCE, tokens - 1);
        token_scales[turn] = x_scales && !Layout::GROUPED ? x_scales[token] : 1;
    }

    typename Layout::Sum sums[2 * BANDS][TILES][4] = {};
    unsigned stage = ring;
    auto take = [&](int step, Tokens<TILES>& now, Tokens<TILES>& next) {
        if (step + WARPS < weight.steps) activations.load(next);
        await_copies<STAGES - 1>(), sync_warp();
        UNROLLED for (int at = 0; at < BANDS; ++at) {
            Layout::template add<TILES>(sums + 2 * at, stage + at * Layout::STAGE_BYTES, scratch, now);
            sync_warp();
        }
        fetch(stage, step + STAGES * WARPS);
        stage = stage + STAGE_BYTES == scratch ? ring : stage + STAGE_BYTES;
    };
    for (int step = warp; step < weight.steps; step += 2 * WARPS) {
        take(step, even, odd);
        if (step + WARPS < weight.steps) take(step + WARPS, odd, even);
    }

    UNROLLED for (int at = 0; at < 8 * BANDS * TILES; ++at) {
        int tile = at / (4 * TILES), batch = at / 4 % TILES, part = at % 4;
        int token = 8 * batch + lane() % 4 * 2 + part % 2, own = 16 * tile + part / 2 * 8 + lane() / 4;
        // A token's rows are permuted, which spares a conflict of banks.
        store_word(ring + 4 * (token * ROWS + (own ^ token / 2 % 4 * 8)), bits_of(sums[tile][batch][part]));
    }
    __syncthreads();
    UNROLLED for (int turn = 0; turn < TURNS; ++turn) {
        int token = threadIdx.x / ROWS + turn * AT_ONCE;
        if (token >= least(8 * TILES, tokens - first) || row >= weight.rows) break;
        unsigned own = shared_start() + 4 * (token * ROWS + (threadIdx.x % ROWS ^ token / 2 % 4 * 8));
        typename Layout::Sum sum = 0;  // in a fixed order, so that results repeat
        UNROLLED for (int each = 0; each < WARPS; ++each) add_bits(sum, load_word(own + each * WARP_BYTES));
        float y = sum * Layout::FACTOR * token_scales[turn] * row_scale + offset;
        long long at = (long long)(first + token) * weight.rows + row;
        if (OUT == FLOAT32) ((float*)out)[at] = y;
        else ((unsigned short*)out)[at] = narrowed<OUT>(y, 0);
    }
}

// Writes the weight as a padded, row-major matrix: its product with the identity. A warp has a
// record. The identity is permuted so that a lane's sums are neighbours.
template <class Layout, Type OUT, int WARPS> DEVICE void expand(char* out, Weight weight) {
    constexpr int PER_WORD = Layout::COLUMNS / 32, TILES = Layout::COLUMNS / 8;
    constexpr int BYTES = OUT == INT8 ? 1 : OUT == FLOAT32 ? 4 : 2, WORDS = TILES * BYTES / 2;
    int warp = threadIdx.x / 32, record = blockIdx.x * WARPS + warp;
    int band = record / weight.steps, step = record % weight.steps;
    if (band >= weight.bands()) return;
    unsigned stage = shared_start() + warp * (Layout::STAGE_BYTES + Layout::SCRATCH_BYTES);
    Layout(weight, {band, step, 0}).fetch(stage), commit_copies();

    Tokens<TILES> identity = {};
    UNROLLED for (int tile = 0; tile < TILES; ++tile) {
        unsigned one = Layout::ONE << (2 * tile % PER_WORD + lane() / 4 % 2) * (32 / PER_WORD);
        identity.words[tile][2 * tile / PER_WORD] = lane() / 8 == lane() % 4 ? one : 0;
        identity.scales[tile][0] = identity.scales[tile][1] = 1;
    }
    typename Layout::Sum sums[2][TILES][4] = {};
    await_copies<0>(), sync_warp();
    Layout::template add<TILES>(sums, stage, stage + Layout::STAGE_BYTES, identity);

    UNROLLED for (int eighth = 0; eighth < 4; ++eighth) {
        int row = band * BAND + 8 * eighth + lane() / 4;
        float scale = weight.row_scales ? weight.row_scales[least(row, weight.rows - 1)] : 1;
        unsigned words[WORDS] = {};
        UNROLLED for (int tile = 0; tile < TILES; ++tile) {
            auto pair = sums[eighth / 2][tile] + eighth % 2 * 2;
            float a = pair[0] * Layout::FACTOR * scale, b = pair[1] * Layout::FACTOR * scale;
            if constexpr (OUT == INT8) words[tile / 2] |= ((int)a & 255 | ((int)b & 255) << 8) << tile % 2 * 16;
            else if constexpr (OUT == FLOAT32) words[2 * tile] = bits_of(a), words[2 * tile + 1] = bits_of(b);
            else words[tile] = narrowed<OUT>(a, b);
        }
        char* to = out + (((long long)row * weight.steps + step) * 4 + lane() % 4) * 4 * WORDS;
        UNROLLED for (int at = 0; at < WORDS; at += 4) store_global_words(to + 4 * at, words + at);
    }
}
