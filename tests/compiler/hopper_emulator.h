// The instructions of runtime/hopper.py on the CPU. Each thread is a fibre, and they take turns in
// a seeded random order. Copies land as early, and products read as late, as a card may do them.
// What is only declared here is in emulator.cc.
#include <algorithm>
#include <cmath>
#include <cstring>

#define DEVICE inline
#define __global__
#define __launch_bounds__(...)

struct float2 { float x, y; };
struct Index { unsigned x; };
extern Index threadIdx, blockIdx, blockDim, gridDim;
struct TensorBounds { const char *first, *second; };
extern struct AllTensorBounds {
    const TensorBounds* all;
    int count;
    const TensorBounds* begin() const { return all; }
    const TensorBounds* end() const { return all + count; }
} tensors;
extern bool is_spinning;  // the running warp, which must then let the others run

// Runs the blocks from `first` to `end`, and returns what went wrong, if anything did.
const char* emulate(int first, int end, int threads, int shared_bytes, void (*kernel)());
void give_way();
void require(bool condition, const char* otherwise);
void meet(int number, int count);
void meet_warp();
char* bytes_at(unsigned at, int size);
DEVICE float& cell(unsigned at) { return *(float*)bytes_at(at, 4); }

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
void barrier_init(unsigned at, int arrivals);
void barrier_arrive(unsigned at);
void barrier_expect(unsigned at, int bytes);
void barrier_wait(unsigned at, int parity);
void bulk_copy(unsigned to, const float* from, int bytes, unsigned barrier);
void bulk_store(float* to, unsigned from, int bytes);
void await_bulk_stores();

DEVICE int warp_group() { return threadIdx.x / 128; }
DEVICE void __syncthreads() { meet(0, blockDim.x); }
DEVICE void sync_group(int group) { meet(1 + group, 128); }
float shuffle_xor(float x, int lanes);
template <int> DEVICE void lower_registers() {}
template <int> DEVICE void raise_registers() {}

DEVICE void pin(float&) {}
DEVICE void begin_products() {}
void commit_products();
void queue_product(float* sums, int columns, long long left, long long right);
void finish_products(int unfinished);
template <int COLUMNS> DEVICE void add_product(float* sums, long long left, long long right) {
    queue_product(sums, COLUMNS, left, right);
}
template <int UNFINISHED> DEVICE void await_products() { finish_products(UNFINISHED); }
