// decode/kernels/signals.cuh on the CPU. Blocks that cooperate are threads of the process.
// A copy lands at once, which is as early as it may overwrite a page.
#include <unistd.h>

#include "../ops/warp_emulator.h"

template <class T> static const T* checked(const T* from, int bytes) {
    auto holds = [=](auto& each) { return each.first <= (char*)from && (char*)from + bytes <= each.second; };
    require((size_t)from % sizeof(T) == 0 && std::any_of(tensors.begin(), tensors.end(), holds), "outside of every tensor");
    return from;
}
DEVICE float load_coherent(const float* from) { return *(volatile float*)checked(from, 4); }
DEVICE void load_coherent(float* x, const float* from) { load_global_words((unsigned*)x, (const char*)from); }
DEVICE unsigned load_constant(const unsigned* from) { return *checked(from, 4); }
DEVICE unsigned load_constant(const unsigned short* from) { return *checked(from, 2); }
DEVICE void store_pair(unsigned at, unsigned a, unsigned b) { *(size_t*)bytes_at(at, 8) = (size_t)b << 32 | a; }
DEVICE unsigned acquire(const unsigned* counter) {
    is_spinning = true, usleep(20), give_way();
    return __atomic_load_n(checked(counter, 4), __ATOMIC_ACQUIRE);
}
DEVICE void release(unsigned* counter) { __atomic_add_fetch(counter, 1, __ATOMIC_RELEASE); }
DEVICE void set_bits(unsigned* word, unsigned bits) { __atomic_or_fetch(word, bits, __ATOMIC_RELAXED); }
template <int THREADS> DEVICE void sync_first() { meet(1, THREADS); }

template <bool UPPER> DEVICE int add_mixed_products(unsigned halves, unsigned bytes, int sum) {
    bytes >>= 16 * UPPER;
    return sum + (short)halves * (signed char)bytes + (short)(halves >> 16) * (signed char)(bytes >> 8);
}

constexpr int FILLERS = 1;
DEVICE bool is_filler() { return threadIdx.x % 32 == 0; }
DEVICE void begin_page(unsigned barrier, int bytes) { barrier_expect(barrier, bytes); }
DEVICE void copy_piece(unsigned to, const char* from, int bytes, unsigned barrier) {
    bulk_copy(to, (const float*)checked(from, bytes), bytes, barrier);
}
DEVICE void end_page(unsigned) {}
