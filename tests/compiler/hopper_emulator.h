// The instructions of runtime/hopper.py on the CPU. Each thread is a fibre, and they take turns in
// a seeded random order. Copies land as early, and products read as late, as a card may do them.
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <random>
#include <utility>
#include <vector>

#define DEVICE inline
#define __global__
#define __launch_bounds__(...)

struct float2 { float x, y; };
struct Index { unsigned x; } threadIdx, blockIdx, gridDim;
struct Barrier { int arrivals, missing, bytes, parity; };
struct Meeting { int waiting = 0, round = 0; };
struct Product { float* sums; int columns; long long left, right; };
struct Store { float* to; unsigned from; int bytes; };
struct Fibre {
    ucontext_t start;
    jmp_buf place;
    std::unique_ptr<char[]> stack{new char[1 << 16]};
    std::deque<std::vector<Product>> groups{1};
    std::vector<Store> stores;
    const int* watched = nullptr;  // it sleeps while this has the value `seen`
    int seen = 0;
    bool started = false, ended = false;
    float offered;
};

static std::vector<float> memory;
static std::map<unsigned, Barrier> barriers;
static Meeting meetings[64];
static std::vector<Fibre> fibres;
static std::function<void()> body;
static jmp_buf scheduler;
static const char* fault;
static bool is_spinning;  // the running warp, which must then let the others run
static unsigned first_block = 0, end_block = ~0u;  // other copies of this library may run the rest

static void give_way() { if (!_setjmp(fibres[threadIdx.x].place)) _longjmp(scheduler, 1); }
static void require(bool condition, const char* otherwise) { if (!condition) fault = otherwise, give_way(); }
static void sleep_while(const int& watched, int seen) {
    fibres[threadIdx.x].watched = &watched, fibres[threadIdx.x].seen = seen;
    give_way();
}
static void meet(int number, int count) {
    Meeting& meeting = meetings[number];
    if (++meeting.waiting < count) return sleep_while(meeting.round, meeting.round);
    meeting.waiting = 0, ++meeting.round;
}
static void meet_warp() { meet(8 + threadIdx.x / 32, 32); }
static float& cell(unsigned at) {
    require(at % 4 == 0 && at / 4 < memory.size(), "shared memory out of bounds");
    return memory[at / 4];
}
static void settle(Barrier& b) { if (!b.missing && !b.bytes) b.missing = b.arrivals, b.parity ^= 1; }

DEVICE float2 make_float2(float x, float y) { return {x, y}; }
DEVICE float __int_as_float(int x) { float y; memcpy(&y, &x, 4); return y; }
DEVICE int __float_as_int(float x) { int y; memcpy(&y, &x, 4); return y; }
DEVICE float round_tf32(float x) {
    int bits = __float_as_int(x);
    return x != x ? x : __int_as_float((bits + 0xfff + (bits >> 13 & 1)) & ~0x1fff);
}
DEVICE float rsqrtf(float x) { return 1 / sqrtf(x); }
DEVICE float fast_reciprocal(float x) { return 1 / x; }
DEVICE float fast_exp2(float x) { return exp2f(x); }
DEVICE float max_nan(float a, float b) { return a != a || a > b ? a : b; }
DEVICE float min_nan(float a, float b) { return a != a || a < b ? a : b; }

DEVICE unsigned shared_start() { return 0; }
DEVICE void store_shared(unsigned at, float x) { cell(at) = x; }
DEVICE void store_shared(unsigned at, float a, float b, float c, float d) {
    require(at % 16 == 0, "misaligned vector");
    cell(at) = a, cell(at + 4) = b, cell(at + 8) = c, cell(at + 12) = d;
}
DEVICE void store_shared(unsigned at, float a, float b) {
    require(at % 8 == 0, "misaligned pair");
    cell(at) = a, cell(at + 4) = b;
}
DEVICE float load_shared(unsigned at) { return cell(at); }
DEVICE void publish_shared() {}
DEVICE void barrier_init(unsigned at, int arrivals) { barriers[at] = {arrivals, arrivals, 0, 0}; }
DEVICE void barrier_arrive(unsigned at) { --barriers.at(at).missing, settle(barriers.at(at)); }
DEVICE void barrier_expect(unsigned at, int bytes) { barriers.at(at).bytes += bytes, barrier_arrive(at); }
DEVICE void barrier_wait(unsigned at, int parity) { sleep_while(barriers.at(at).parity, parity); }
DEVICE void bulk_copy(unsigned to, const float* from, int bytes, unsigned barrier) {
    require((to | (size_t)from | bytes) % 16 == 0, "misaligned copy");
    for (int at = 0; at < bytes; at += 4) cell(to + at) = from[at / 4];
    barriers.at(barrier).bytes -= bytes, settle(barriers.at(barrier));
}
DEVICE void bulk_store(float* to, unsigned from, int bytes) {
    require(((size_t)to | from | bytes) % 16 == 0, "misaligned store");
    fibres[threadIdx.x].stores.push_back({to, from, bytes});
}
DEVICE void await_bulk_stores() {
    for (Store& s : std::exchange(fibres[threadIdx.x].stores, {}))
        for (int at = 0; at < s.bytes; at += 4) s.to[at / 4] = cell(s.from + at);
}

DEVICE int warp_group() { return threadIdx.x / 128; }
DEVICE void __syncthreads() { meet(0, fibres.size()); }
DEVICE void sync_group(int group) { meet(1 + group, 128); }
DEVICE float shuffle_xor(float x, int lanes) {
    fibres[threadIdx.x].offered = x, meet_warp();
    x = fibres[threadIdx.x ^ lanes].offered, meet_warp();
    return x;
}
template <int> DEVICE void lower_registers() {}
template <int> DEVICE void raise_registers() {}

static float entry(long long matrix, int row, int k) {
    int start = matrix & 0x3fff, gap = matrix >> 16 & 0x3fff, step = matrix >> 32 & 0x3fff;
    float x = cell((start + row / 8 * step + row % 8 + k / 4 * gap) * 16 + k % 4 * 4);
    return __int_as_float(__float_as_int(x) & ~0x1fff);
}
DEVICE void pin(float&) {}
DEVICE void begin_products() {}
DEVICE void commit_products() { fibres[threadIdx.x].groups.emplace_back(); }
template <int COLUMNS> DEVICE void add_product(float* sums, long long left, long long right) {
    fibres[threadIdx.x].groups.back().push_back({sums, COLUMNS, left, right});
}
template <int UNFINISHED> DEVICE void await_products() {
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
    for (auto& groups = fibres[threadIdx.x].groups; groups.size() > UNFINISHED + 1; groups.pop_front())
        for (Product& p : groups.front())
            for (int at = 0; at < p.columns / 2; ++at) {
                int row = 16 * warp + at / 2 % 2 * 8 + lane / 4, column = at / 4 * 8 + lane % 4 * 2 + at % 2;
                for (int k = 0; k < 8; ++k) p.sums[at] += entry(p.left, row, k) * entry(p.right, column, k);
            }
    meet_warp();
}

static void run_fibre() { body(), fibres[threadIdx.x].ended = true, give_way(); }

__attribute__((noinline)) static void resume(Fibre& fibre) {
    if (_setjmp(scheduler)) return;
    if (fibre.started) _longjmp(fibre.place, 1);
    getcontext(&fibre.start);
    fibre.start.uc_stack = {fibre.stack.get(), 0, 1 << 16}, fibre.started = true;
    makecontext(&fibre.start, run_fibre, 0), setcontext(&fibre.start);
}

// Returns what went wrong, if anything did.
static const char* emulate(int programs, int threads, int shared_bytes, std::function<void()> kernel) {
    std::mt19937 random(programs + first_block);
    body = kernel, gridDim.x = programs, fault = nullptr;
    for (blockIdx.x = first_block; blockIdx.x < std::min(gridDim.x, end_block); ++blockIdx.x) {
        memory.assign(shared_bytes / 4, NAN), barriers.clear();
        std::fill_n(meetings, 64, Meeting{});
        fibres = std::vector<Fibre>(threads);
        auto is_ready = [](Fibre& f) { return !f.ended && !(f.watched && *f.watched == f.seen); };
        while (std::any_of(fibres.begin(), fibres.end(), is_ready)) {
            // One warp runs as far ahead as it can.
            Fibre* warp = &fibres[random() % (threads / 32) * 32];
            while (!std::exchange(is_spinning, false) && std::any_of(warp, warp + 32, is_ready))
                for (Fibre* fibre = warp; fibre < warp + 32; ++fibre)
                    if (is_ready(*fibre)) {
                        threadIdx.x = fibre - fibres.data(), fibre->watched = nullptr;
                        if (resume(*fibre), fault) return fault;
                    }
        }
        for (Fibre& fibre : fibres) if (!fibre.ended) return "deadlock";
    }
    return nullptr;
}
