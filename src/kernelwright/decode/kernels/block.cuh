// What all tasks share: their words, the ring of pages, and the counters. build.py gives the
// constants, and schedule/launch.py the sizes of shared memory's parts.
constexpr int THREADS = 32 * WARPS;  // that compute; the loaders come after them
constexpr float LOG2_E = 1.4426950408889634f;

DEVICE unsigned squares_start() { return shared_start() + 16 * PAGES; }
DEVICE unsigned scratch_start() { return shared_start() + BARRIER_BYTES; }
DEVICE float load_float(unsigned at) { return __int_as_float(load_word(at)); }
DEVICE void store_float(unsigned at, float x) { store_word(at, bits_of(x)); }
DEVICE float of_partner(float x, int distance) { return __int_as_float(from_partner(bits_of(x), distance)); }
DEVICE float of_lane(float x, int lane) { return __int_as_float(from_lane(bits_of(x), lane)); }
DEVICE float minus_infinity() { return __int_as_float(0xFF800000); }
DEVICE int most(int a, int b) { return a > b ? a : b; }
DEVICE void sync_workers() { sync_first<THREADS>(); }

// Over each run of so many lanes.
template <int LANES> DEVICE float total(float x) {
    UNROLLED for (int distance = LANES / 2; distance; distance /= 2) x += of_partner(x, distance);
    return x;
}
template <int LANES> DEVICE float peak(float x) {
    UNROLLED for (int distance = LANES / 2; distance; distance /= 2) x = fmaxf(x, of_partner(x, distance));
    return x;
}

// A lane holds each word, so that one load fetches a task while the one before it runs.
struct Task {
    unsigned word;

    DEVICE int operator[](int field) const { return from_lane(word, field); }
    template <class T> DEVICE T* pointer(int field) const {
        return (T*)(from_lane(word, field) | (unsigned long long)from_lane(word, field + 1) << 32);
    }
};

// A warp's view of the ring. All warps number the pages alike, and each takes every STRIDE-th.
// STRIDE divides PAGES, so a slot always has the same loader and the same worker.
template <int STRIDE> struct Ring {
    int next;  // its next page, counted from the first of the present task
    int slot, lap = 0;

    DEVICE Ring(int own) : next(own), slot(own) {}
    DEVICE unsigned page() const { return scratch_start() + SCRATCH_BYTES + slot * PAGE_BYTES; }
    DEVICE unsigned full() const { return shared_start() + 16 * slot; }
    DEVICE unsigned empty() const { return full() + 8; }

    template <class Visit> DEVICE void each_of(int pages, Visit visit) {
        for (; next < pages; next += STRIDE) {
            visit(next);
            if ((slot += STRIDE) >= PAGES) slot -= PAGES, lap ^= 1;
        }
        next -= pages;
    }
};

struct Step {
    float* arena;
    unsigned *counters, *state;
    const float* turns;
    int position, patience;
};

// It waits for free pages, and never for another block.
struct Loader : Ring<LOADERS> {
    using Ring::Ring;

    // So many pieces of `bytes`, which lie PITCH apart in the page.
    template <int PIECES, int PITCH, class From> DEVICE void fill(int bytes, From from) {
        barrier_wait(empty(), lap ^ 1);
        if (int earlier = slot - FLIGHT * LOADERS; FLIGHT)
            barrier_wait(shared_start() + 16 * (earlier + PAGES * (earlier < 0)), lap ^ (earlier < 0));
        sync_warp();  // no lane may still be waiting when a barrier's next lap begins
        if (!is_filler()) return;
        begin_page(full(), PIECES * bytes);
        UNROLLED for (int at = 0; at < PIECES; ++at) copy_piece(page() + at * PITCH, from(at), bytes, full());
        end_page(full());
    }
};

struct Worker : Ring<WARPS> {
    int warp;

    DEVICE Worker(int warp) : Ring(warp), warp(warp) {}

    template <class Use> DEVICE void use_each_of(int pages, Use use) {
        each_of(pages, [&](int index) {
            barrier_wait(full(), lap);
            use(index, page());
            sync_warp();
            if (lane() == 0) barrier_arrive(empty());
        });
    }

    // Out of patience, a wait marks the step as void and goes on, and so do all others then.
    DEVICE void await_inputs(const Step& step, Task task) const {
        if (!PERSISTENT) return await_previous_kernel();
        if (threadIdx.x < MOST_WAITS && task.word) {
            const unsigned* counter = step.counters + (task.word >> 16) * COUNTER_WORDS;
            for (int polls = 1; acquire(counter) < (task.word & 0xFFFF); ++polls)
                if (polls % 256 == 0 && (polls >= step.patience || acquire(step.state + FAULT) & STALLED)) {
                    set_bits(step.state + FAULT, STALLED);
                    break;
                }
        }
        sync_warp(), sync_workers();
    }
    DEVICE void finish(const Step& step, int signal) const {
        sync_workers();
        if (PERSISTENT && threadIdx.x == THREADS - 32) release(step.counters + signal * COUNTER_WORDS);
    }
};
