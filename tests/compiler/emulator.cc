// The emulators' scheduler and queues. Their containers take longer to compile than a kernel does,
// so they are compiled once.
#include <setjmp.h>
#include <ucontext.h>

#include <deque>
#include <map>
#include <memory>
#include <random>
#include <utility>
#include <vector>

#include "../ops/warp_emulator.h"

struct Barrier { int arrivals, missing, bytes, parity; };
struct Meeting { int waiting = 0, round = 0; };
struct Product { float* sums; int columns; long long left, right; };
struct Store { float* to; unsigned from; int bytes; };
struct Copy { unsigned to; const char* from; };
struct Fibre {
    ucontext_t start;
    jmp_buf place;
    std::unique_ptr<char[]> stack{new char[1 << 16]};
    std::deque<std::vector<Product>> groups{1};
    std::deque<std::vector<Copy>> copies{1};
    std::vector<Store> stores;
    const int* watched = nullptr;  // it sleeps while this has the value `seen`
    int seen = 0;
    bool started = false, ended = false;
    float offered;
};

Index threadIdx, blockIdx, blockDim, gridDim;
AllTensorBounds tensors;
bool is_spinning;
static std::vector<float> memory;
static std::map<unsigned, Barrier> barriers;
static Meeting meetings[64];
static std::vector<Fibre> fibres;
static void (*body)();
static jmp_buf scheduler;
static const char* fault;

void give_way() { if (!_setjmp(fibres[threadIdx.x].place)) _longjmp(scheduler, 1); }
void require(bool condition, const char* otherwise) { if (!condition) fault = otherwise, give_way(); }
static void sleep_while(const int& watched, int seen) {
    fibres[threadIdx.x].watched = &watched, fibres[threadIdx.x].seen = seen;
    give_way();
}
void meet(int number, int count) {
    Meeting& meeting = meetings[number];
    if (++meeting.waiting < count) return sleep_while(meeting.round, meeting.round);
    meeting.waiting = 0, ++meeting.round;
}
void meet_warp() { meet(8 + threadIdx.x / 32, 32); }
float shuffle_xor(float x, int lanes) {
    fibres[threadIdx.x].offered = x, meet_warp();
    x = fibres[threadIdx.x ^ lanes].offered, meet_warp();
    return x;
}

char* bytes_at(unsigned at, int size) {
    require(at % size == 0 && (size_t)at + size <= 4 * memory.size(), "shared memory misaligned or out of bounds");
    return (char*)memory.data() + at;
}
void* in_a_tensor(const char* at) {
    auto holds = [=](auto& each) { return each.first <= at && at + 16 <= each.second; };
    require((size_t)at % 16 == 0 && std::any_of(tensors.begin(), tensors.end(), holds), "outside of every tensor");
    return (void*)at;
}

static void settle(Barrier& b) { if (!b.missing && !b.bytes) b.missing = b.arrivals, b.parity ^= 1; }
void barrier_init(unsigned at, int arrivals) { barriers[at] = {arrivals, arrivals, 0, 0}; }
void barrier_arrive(unsigned at) { --barriers.at(at).missing, settle(barriers.at(at)); }
void barrier_expect(unsigned at, int bytes) { barriers.at(at).bytes += bytes, barrier_arrive(at); }
void barrier_wait(unsigned at, int parity) { sleep_while(barriers.at(at).parity, parity); }
void bulk_copy(unsigned to, const float* from, int bytes, unsigned barrier) {
    require((to | (size_t)from | bytes) % 16 == 0, "misaligned copy");
    for (int at = 0; at < bytes; at += 4) cell(to + at) = from[at / 4];
    barriers.at(barrier).bytes -= bytes, settle(barriers.at(barrier));
}
void bulk_store(float* to, unsigned from, int bytes) {
    require(((size_t)to | from | bytes) % 16 == 0, "misaligned store");
    fibres[threadIdx.x].stores.push_back({to, from, bytes});
}
void await_bulk_stores() {
    for (Store& s : std::exchange(fibres[threadIdx.x].stores, {}))
        for (int at = 0; at < s.bytes; at += 4) s.to[at / 4] = cell(s.from + at);
}

void start_copy(unsigned to, const char* from) {
    memset(bytes_at(to, 16), 0xFF, 16), fibres[threadIdx.x].copies.back().push_back({to, from});
}
void commit_copies() { fibres[threadIdx.x].copies.emplace_back(); }
void finish_copies(int unfinished) {
    for (auto& groups = fibres[threadIdx.x].copies; groups.size() > unfinished + 1; groups.pop_front())
        for (Copy& copy : groups.front()) memcpy(bytes_at(copy.to, 16), in_a_tensor(copy.from), 16);
}

static float entry(long long matrix, int row, int k) {
    int start = matrix & 0x3fff, gap = matrix >> 16 & 0x3fff, step = matrix >> 32 & 0x3fff;
    float x = cell((start + row / 8 * step + row % 8 + k / 4 * gap) * 16 + k % 4 * 4);
    return __int_as_float(__float_as_int(x) & ~0x1fff);
}
void commit_products() { fibres[threadIdx.x].groups.emplace_back(); }
void queue_product(float* sums, int columns, long long left, long long right) {
    fibres[threadIdx.x].groups.back().push_back({sums, columns, left, right});
}
void finish_products(int unfinished) {
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
    for (auto& groups = fibres[threadIdx.x].groups; groups.size() > unfinished + 1; groups.pop_front())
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

const char* emulate(int first, int end, int threads, int shared_bytes, void (*kernel)()) {
    std::mt19937 random(gridDim.x + first);
    body = kernel, blockDim.x = threads, fault = nullptr;
    for (blockIdx.x = first; blockIdx.x < end; ++blockIdx.x) {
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
