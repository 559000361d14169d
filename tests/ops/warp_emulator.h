// ops/linear/kernels/instructions.cuh on the CPU, with the fibres of the halos' emulator.
// A copy spoils its destination at once, and lands only when it is waited for.
#include "../compiler/hopper_emulator.h"

enum Type { BFLOAT16, FLOAT16, FLOAT32, INT8 };
struct alignas(16) float4 { float x, y, z, w; };
static unsigned offered[1024][9];

void* in_a_tensor(const char* at);
DEVICE unsigned load_half(unsigned at) { return *(unsigned short*)bytes_at(at, 2); }
DEVICE unsigned load_word(unsigned at) { return *(unsigned*)bytes_at(at, 4); }
DEVICE void load_words(unsigned* x, unsigned at) { memcpy(x, bytes_at(at, 16), 16); }
DEVICE void store_half(unsigned at, unsigned x) { *(unsigned short*)bytes_at(at, 2) = x; }
DEVICE void store_word(unsigned at, unsigned x) { *(unsigned*)bytes_at(at, 4) = x; }
DEVICE void store_words(unsigned at, const unsigned* x) { memcpy(bytes_at(at, 16), x, 16); }
DEVICE void clear_words(unsigned at) { memset(bytes_at(at, 16), 0, 16); }
DEVICE void load_global_words(unsigned* x, const char* from) { memcpy(x, in_a_tensor(from), 16); }
DEVICE void store_global_words(char* to, const unsigned* x) { memcpy(in_a_tensor(to), x, 16); }
void start_copy(unsigned to, const char* from);
void commit_copies();
void finish_copies(int unfinished);
template <int UNFINISHED> DEVICE void await_copies() { finish_copies(UNFINISHED); }
DEVICE void await_previous_kernel() {}
DEVICE void release_next_kernel() {}

template <class T> DEVICE const T* settled(const T* pointer) { return pointer; }
DEVICE void sync_warp() { meet_warp(); }
static unsigned* of_lane(int lane) { return offered[threadIdx.x / 32 * 32 + lane]; }
DEVICE unsigned from_lane(unsigned x, int lane) {
    offered[threadIdx.x][0] = x, meet_warp();
    return x = of_lane(lane)[0], meet_warp(), x;
}
DEVICE unsigned from_partner(unsigned x, int distance) { return from_lane(x, threadIdx.x % 32 ^ distance); }
DEVICE unsigned lanes_where(bool holds) {
    unsigned votes = 0;
    offered[threadIdx.x][0] = holds, meet_warp();
    for (int lane = 0; lane < 32; ++lane) votes |= of_lane(lane)[0] << lane;
    return meet_warp(), votes;
}
DEVICE bool any_in_block(bool holds) {
    offered[threadIdx.x][0] = holds, __syncthreads();
    holds = std::any_of(offered, offered + blockDim.x, [](unsigned* each) { return each[0]; });
    return __syncthreads(), holds;
}
DEVICE int ones_in(unsigned x) { return __builtin_popcount(x); }
DEVICE void add_atomically(float* to, float x) { *to += x; }
DEVICE unsigned add_from_below(unsigned x, int distance) {
    int below = threadIdx.x % 32 - distance;
    return x + from_lane(x, std::max(below, 0)) * (below >= 0);
}
DEVICE unsigned pick_bytes(unsigned a, unsigned b, unsigned which) {
    unsigned picked = 0;
    for (int at = 0; at < 4; ++at) picked |= (((size_t)b << 32 | a) >> 8 * (which >> 4 * at & 7) & 255) << 8 * at;
    return picked;
}
DEVICE unsigned add_byte_products(unsigned a, unsigned b, unsigned sum) {
    for (int at = 0; at < 32; at += 8) sum += (a >> at & 255) * (b >> at & 255);
    return sum;
}

DEVICE float __fadd_rn(float a, float b) { return a + b; }
DEVICE float __fmul_rn(float a, float b) { return a * b; }
DEVICE float __fdiv_rn(float a, float b) { return a / b; }
DEVICE float __fsqrt_rn(float x) { return sqrtf(x); }
DEVICE float __frcp_rn(float x) { return 1 / x; }
template <Type TYPE> DEVICE float widened(unsigned short half) {
    if (TYPE != FLOAT16) return __int_as_float(half << 16);
    int exponent = half >> 10 & 31, fraction = half & 1023;
    float size = exponent == 31 ? fraction ? NAN : INFINITY : ldexpf(fraction + 1024 * !!exponent, std::max(exponent, 1) - 25);
    return half >> 15 ? -size : size;
}
template <Type TYPE> static unsigned short narrowed_one(float x) {
    unsigned bits = __float_as_int(x), sign = bits >> 16 & 0x8000;
    if (x != x) return 0x7FFF;
    if (TYPE != FLOAT16) return bits + 0x7FFF + (bits >> 16 & 1) >> 16;
    if (fabsf(x) >= 65520) return sign | 0x7C00;
    int exponent = std::max((int)(bits >> 23 & 255) - 127, -14);
    return sign | (exponent + 14 << 10) + (int)rintf(ldexpf(fabsf(x), 10 - exponent));
}
template <Type TYPE> DEVICE unsigned narrowed(float low, float high) {
    return narrowed_one<TYPE>(low) | narrowed_one<TYPE>(high) << 16;
}
template <Type TYPE> DEVICE unsigned multiply_pairs(unsigned a, unsigned b) {
    return narrowed<TYPE>(widened<TYPE>(a) * widened<TYPE>(b), widened<TYPE>(a >> 16) * widened<TYPE>(b >> 16));
}

// The fragments are those of the PTX manual. A row has eight words: two in each of four lanes.
// `add` gets a word of the left factor, its place in the row, the row and the column.
template <class Sum, class Add> static void each_word(Sum* sums, const unsigned* a, const unsigned* b, int words, unsigned positions, Add add) {
    unsigned* own = offered[threadIdx.x];
    std::copy_n(a, 4, own), std::copy_n(b, words, own + 4), own[8] = positions, meet_warp();
    for (int at = 0, lane = threadIdx.x % 32; at < 4; ++at)
        for (int word = 0; word < 8; ++word)
            sums[at] += add(of_lane(lane / 4 * 4 + word % 4)[word / 4 * 2 + at / 2], word, lane / 4 + at / 2 * 8, lane % 4 * 2 + at % 2);
    meet_warp();
}
static unsigned right_word(int column, int word) { return of_lane(4 * column + word % 4)[4 + word / 4]; }
template <Type TYPE> DEVICE void add_product(float* sums, const unsigned* a, const unsigned* b) {
    each_word(sums, a, b, 2, 0, [](unsigned left, int word, int, int column) {
        unsigned right = right_word(column, word);
        return widened<TYPE>(left) * widened<TYPE>(right) + widened<TYPE>(left >> 16) * widened<TYPE>(right >> 16);
    });
}
template <int BITS> static void add_integers(int* sums, const unsigned* a, const unsigned* b) {
    each_word(sums, a, b, 2, 0, [](unsigned left, int word, int, int column) {
        int sum = 0, right = right_word(column, word);
        for (int at = 0; at < 32; at += BITS) sum += ((int)left << at >> 32 - BITS) * (right << at >> 32 - BITS);
        return sum;
    });
}
DEVICE void add_int8_product(int* sums, const unsigned* a, const unsigned* b) { add_integers<8>(sums, a, b); }
DEVICE void add_int4_product(int* sums, const unsigned* a, const unsigned* b) { add_integers<4>(sums, a, b); }
template <Type TYPE, int LANES> DEVICE void add_sparse_product(float* sums, const unsigned* a, const unsigned* b, unsigned positions) {
    each_word(sums, a, b, 4, positions, [](unsigned left, int quartet, int row, int column) {
        unsigned nibble = of_lane(row % 8 * 4 + 2 * LANES + quartet / 4)[8] >> row / 8 * 16 + quartet % 4 * 4 & 15;
        require(nibble % 4 < nibble / 4, "positions out of order");
        auto right = [=](int at) { return widened<TYPE>(right_word(column, 2 * quartet + at / 2) >> at % 2 * 16); };
        return widened<TYPE>(left) * right(nibble % 4) + widened<TYPE>(left >> 16) * right(nibble / 4);
    });
}
