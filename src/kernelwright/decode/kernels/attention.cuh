// A bundle of query heads over one split of the cache, and the merge of all splits.
//
// A tile holds 16 tokens' keys and then their values. For each 16 channels, both have a lane's
// fragment of the tensor-core instruction as 16 bytes. cache.py writes the same order.
constexpr int CHUNKS = HEAD_DIM / 16, KEY_BYTES = 16 * HEAD_DIM * 2, TILE_BYTES = 2 * KEY_BYTES;
constexpr int PAGE_TILES = PAGE_BYTES / TILE_BYTES, PARTIAL_WIDTH = BUNDLE * HEAD_DIM + 8;

DEVICE int key_place(int token, int channel) {
    return 2 * (channel / 16 * 256 + token % 8 * 32 + channel % 16 / 4 * 8 + token / 8 * 4 + channel % 4);
}
DEVICE int value_place(int token, int channel) {
    int within = token / 8 * 4 + channel % 16 / 8 * 2 + token % 2;
    return KEY_BYTES + 2 * (channel / 16 * 256 + channel % 8 * 32 + token % 8 / 2 * 8 + within);
}
// A state without any token has a peak of minus infinity, and no weight.
DEVICE float weight_of(float score, float peak) { return score == minus_infinity() ? 0 : fast_exp2(score - peak); }

// One warp's running softmax. A lane has the scores of head `lane / 4`, and the sums of two heads
// from `lane % 4 * 2`: the scores come out as the second product wants them.
struct Softmax {
    unsigned queries[CHUNKS][2];
    float sums[CHUNKS][4] = {}, highest = minus_infinity(), weight = 0;

    // Of the tile's tokens, those from `oldest` to `newest` count.
    DEVICE void add(unsigned tile, int oldest, int newest) {
        float halves[2][4] = {}, scores[4], top = highest;
        UNROLLED for (int chunk = 0; chunk < CHUNKS; ++chunk) {
            unsigned keys[4], a[4] = {queries[chunk][0], 0, queries[chunk][1], 0};
            load_words(keys, tile + 512 * chunk + 16 * lane());
            add_product<TYPE>(halves[0], a, keys), add_product<TYPE>(halves[1], a, keys + 2);
        }
        UNROLLED for (int at = 0; at < 4; ++at) {
            int token = at / 2 * 8 + lane() % 4 * 2 + at % 2;
            bool counts = oldest <= token && token <= newest;
            scores[at] = counts ? halves[at / 2][at % 2] * (SCORE_SCALE * LOG2_E) : minus_infinity();
            top = fmaxf(top, scores[at]);
        }
        top = peak<4>(top);
        float fading = weight_of(highest, top), fadings[2];
        highest = top, weight *= fading;
        UNROLLED for (int at = 0; at < 4; ++at) weight += scores[at] = weight_of(scores[at], top);
        UNROLLED for (int odd = 0; odd < 2; ++odd) fadings[odd] = of_lane(fading, lane() % 4 * 8 + 4 * odd);
        unsigned weights[2] = {narrowed<TYPE>(scores[0], scores[1]), narrowed<TYPE>(scores[2], scores[3])};
        UNROLLED for (int chunk = 0; chunk < CHUNKS; ++chunk) {
            unsigned values[4];
            load_words(values, tile + KEY_BYTES + 512 * chunk + 16 * lane());
            UNROLLED for (int at = 0; at < 4; ++at) sums[chunk][at] *= fadings[at % 2];
            add_product<TYPE>(sums[chunk], values, weights);
        }
    }
};

struct Attention {
    // In scratch: the queries, the key and the value. Then by warp and head, the sums, peak and weight.
    static constexpr int KEY = BUNDLE, VALUE = BUNDLE + 1, RESULT_BYTES = 4 * (HEAD_DIM + 4);
    static DEVICE unsigned vector(int which) { return scratch_start() + 2 * HEAD_DIM * which; }
    static DEVICE unsigned result(int warp, int head) { return vector(VALUE + 1) + RESULT_BYTES * (warp * BUNDLE + head); }

    char* cache;  // of its key head
    int position, oldest, first_page, pages;

    DEVICE Attention(Task task, int position) : cache(task.pointer<char>(CACHE)), position(position) {
        oldest = most(position + 1 - task[WINDOW], 0);
        first_page = oldest / (16 * PAGE_TILES) + task[FIRST] % SPLITS;
        pages = (position / (16 * PAGE_TILES) - first_page + SPLITS) / SPLITS;
    }
    DEVICE int first_tile(int index) const { return (first_page + index * SPLITS) * PAGE_TILES; }
    DEVICE int tiles_from(int tile) const { return least(PAGE_TILES, position / 16 + 1 - tile); }

    DEVICE void load(Loader& loader) const {
        loader.each_of(pages, [&](int index) {
            int tile = first_tile(index), bytes = tiles_from(tile) * TILE_BYTES;
            loader.fill<1, 0>(bytes, [&](int) { return cache + (long long)tile * TILE_BYTES; });
        });
    }

    // A warp norms and rotates a head. A lane has channels of the first half, and their partners.
    DEVICE void stage(Worker& worker, const Step& step, Task task) const {
        constexpr int HALF = HEAD_DIM / 2, TURNS = (HALF + 31) / 32;
        const unsigned short* gain_of[2] = {task.pointer<unsigned short>(GAIN), task.pointer<unsigned short>(KEY_GAIN)};
        unsigned turns[TURNS][2], gains[2][TURNS][2];
        UNROLLED for (int at = 0; at < 2 * TURNS; ++at) {
            int channel = least(at / 2 * 32 + lane(), HALF - 1) + at % 2 * HALF;
            turns[at / 2][at % 2] = load_constant((const unsigned*)step.turns + (long long)position * HEAD_DIM + channel);
            UNROLLED for (int of = 0; of < 2; ++of) gains[of][at / 2][at % 2] = gain_of[of] ? load_constant(gain_of[of] + channel) : 0;
        }
        int queries = task[SOURCE], key = task[SECOND_SOURCE], value = task[THIRD_SOURCE];
        worker.await_inputs(step, task);
        for (int which = worker.warp; which <= VALUE; which += WARPS) {
            const float* source = step.arena + (which < KEY ? queries + which * HEAD_DIM : which == KEY ? key : value);
            float x[TURNS][2], squares = 0;
            UNROLLED for (int at = 0; at < 2 * TURNS; ++at) {
                int pair = at / 2 * 32 + lane();
                x[at / 2][at % 2] = pair < HALF ? load_coherent(source + pair + at % 2 * HALF) : 0;
            }
            if (which != VALUE && (which == KEY ? gain_of[1] : gain_of[0])) {
                UNROLLED for (int at = 0; at < 2 * TURNS; ++at) squares += x[at / 2][at % 2] * x[at / 2][at % 2];
                float factor = rsqrtf(total<32>(squares) * (1.0f / HEAD_DIM) + EPSILON);
                UNROLLED for (int at = 0; at < 2 * TURNS; ++at)
                    x[at / 2][at % 2] *= factor * widened<TYPE>(which == KEY ? gains[1][at / 2][at % 2] : gains[0][at / 2][at % 2]);
            }
            UNROLLED for (int turn = 0; turn < TURNS; ++turn) {
                float cos = __int_as_float(turns[turn][0]), sin = __int_as_float(turns[turn][1]), a = x[turn][0], b = x[turn][1];
                unsigned pair = which == VALUE ? narrowed<TYPE>(a, b) : narrowed<TYPE>(a * cos - b * sin, b * cos + a * sin);
                unsigned to = vector(which) + 2 * (32 * turn + lane());
                if (32 * turn + lane() < HALF) store_half(to, pair), store_half(to + HEAD_DIM, pair >> 16);
            }
        }
        sync_workers();
    }

    // The page was loaded before this token's key and value were known. Every bundle puts them into
    // its own copy, and the first of its key head into the cache too.
    DEVICE void append(unsigned tile, bool is_first) const {
        char* kept = cache + (long long)(position / 16) * TILE_BYTES;
        for (int channel = lane(); channel < HEAD_DIM; channel += 32)
            UNROLLED for (int which = KEY; which <= VALUE; ++which) {
                int place = which == KEY ? key_place(position % 16, channel) : value_place(position % 16, channel);
                unsigned half = load_half(vector(which) + 2 * channel);
                store_half(tile + place, half);
                if (is_first) *(unsigned short*)(kept + place) = half;
            }
        sync_warp();
    }

    DEVICE void compute(Worker& worker, const Step& step, Task task) const {
        int unit = task[FIRST];
        float* target = step.arena + task[TARGET] + unit * PARTIAL_WIDTH;
        stage(worker, step, task);
        Softmax softmax;
        UNROLLED for (int at = 0; at < 2 * CHUNKS; ++at)  // spare columns repeat the last head
            softmax.queries[at / 2][at % 2] = load_word(vector(least(lane() / 4, BUNDLE - 1)) + at / 2 * 32 + lane() % 4 * 8 + at % 2 * 4);
        worker.use_each_of(pages, [&](int index, unsigned page) {
            int first = first_tile(index), end = first + tiles_from(first);
            for (int tile = first; tile < end; ++tile, page += TILE_BYTES) {
                if (tile == position / 16) append(page, unit / SPLITS % (GROUP / BUNDLE) == 0);
                softmax.add(page, oldest - 16 * tile, position - 16 * tile);
                if (tile == position / 16) publish_shared();
            }
        });

        float weight = total<4>(softmax.weight);
        if (lane() % 4 == 0 && lane() / 4 < BUNDLE)
            store_pair(result(worker.warp, lane() / 4) + 4 * HEAD_DIM, bits_of(softmax.highest), bits_of(weight));
        UNROLLED for (int at = 0; at < 4 * CHUNKS; ++at)
            if (int head = lane() % 4 * 2 + at % 2; head < BUNDLE)
                store_float(result(worker.warp, head) + 4 * (at / 2 * 8 + lane() / 4), softmax.sums[at / 4][at % 4]);
        sync_workers();
        for (int at = 4 * threadIdx.x; at < BUNDLE * HEAD_DIM; at += 4 * THREADS) join(target, at / HEAD_DIM, at % HEAD_DIM);
    }

    // Four channels of all warps' results.
    static DEVICE void join(float* target, int head, int channel) {
        float peaks[WARPS], top = minus_infinity(), weight = 0, sums[4] = {};
        UNROLLED for (int warp = 0; warp < WARPS; ++warp) top = fmaxf(top, peaks[warp] = load_float(result(warp, head) + 4 * HEAD_DIM));
        UNROLLED for (int warp = 0; warp < WARPS; ++warp) {
            unsigned words[4];
            load_words(words, result(warp, head) + 4 * channel);
            float fading = weight_of(peaks[warp], top);
            weight += fading * load_float(result(warp, head) + 4 * HEAD_DIM + 4);
            UNROLLED for (int at = 0; at < 4; ++at) sums[at] += fading * __int_as_float(words[at]);
        }
        unsigned means[4];
        float factor = weight == 0 ? 0 : 1 / weight;
        UNROLLED for (int at = 0; at < 4; ++at) means[at] = bits_of(sums[at] * factor);
        store_global_words((char*)(target + head * HEAD_DIM + channel), means);
        if (channel == 0) target[BUNDLE * HEAD_DIM + head] = top + log2f(weight);
    }
};

// A warp takes 32 channels of a head, and a lane also the weight of one split.
DEVICE void merge(Worker& worker, const Step& step, Task task) {
    constexpr int PIECES = (HEAD_DIM + 31) / 32;
    int first = task[FIRST], count = task[COUNT];
    const float* source = step.arena + task[SOURCE];
    float* target = step.arena + task[TARGET];
    worker.await_inputs(step, task);
    for (int piece = worker.warp; piece < count * PIECES; piece += WARPS) {
        int head = first + piece / PIECES, channel = least(piece % PIECES * 32 + lane(), HEAD_DIM - 1);
        const float* partials = source + head / BUNDLE * SPLITS * PARTIAL_WIDTH;
        float score = minus_infinity(), means[SPLITS], sum = 0;
        if (lane() < SPLITS) score = load_coherent(partials + lane() * PARTIAL_WIDTH + BUNDLE * HEAD_DIM + head % BUNDLE);
        UNROLLED for (int split = 0; split < SPLITS; ++split)
            means[split] = load_coherent(partials + split * PARTIAL_WIDTH + head % BUNDLE * HEAD_DIM + channel);
        float weight = weight_of(score, peak<32>(score));
        UNROLLED for (int split = 0; split < SPLITS; ++split) sum += of_lane(weight, split) * means[split];
        sum /= total<32>(weight);
        if (piece % PIECES * 32 + lane() < HEAD_DIM) target[head * HEAD_DIM + channel] = sum;
    }
}
