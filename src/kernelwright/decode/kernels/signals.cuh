// The instructions that a step needs beyond the library's, for sm_80 and later.

// Other blocks write activations during the kernel, so they are never read from L1.
DEVICE float load_coherent(const float* from) {
    float x;
    asm volatile("ld.global.cg.f32 %0, [%1];" : "=f"(x) : "l"(from) : "memory");
    return x;
}
DEVICE void load_coherent(float* x, const float* from) {
    asm volatile("ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(x[0]), "=f"(x[1]), "=f"(x[2]), "=f"(x[3]) : "l"(from) : "memory");
}
// Being volatile, these stay ahead of the wait that is to hide them.
DEVICE unsigned load_constant(const unsigned* from) {
    unsigned x;
    asm volatile("ld.global.u32 %0, [%1];" : "=r"(x) : "l"(from));
    return x;
}
DEVICE unsigned load_constant(const unsigned short* from) {
    unsigned x;
    asm volatile("ld.global.u16 %0, [%1];" : "=r"(x) : "l"(from));
    return x;
}
DEVICE void store_pair(unsigned at, unsigned a, unsigned b) {
    asm volatile("st.shared.v2.u32 [%0], {%1, %2};" ::"r"(at), "r"(a), "r"(b) : "memory");
}
DEVICE unsigned acquire(const unsigned* counter) {
    unsigned x;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(x) : "l"(counter) : "memory");
    return x;
}
DEVICE void release(unsigned* counter) {
    asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}
DEVICE void set_bits(unsigned* word, unsigned bits) { atomicOr(word, bits); }
template <int THREADS> DEVICE void sync_first() { asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory"); }

// Two 16-bit integers times the lower or the upper two bytes.
template <bool UPPER> DEVICE int add_mixed_products(unsigned halves, unsigned bytes, int sum) {
    if (UPPER) asm("dp2a.hi.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(halves), "r"(bytes));
    else asm("dp2a.lo.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(halves), "r"(bytes));
    return sum;
}

DEVICE void barrier_init(unsigned at, int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(at), "r"(arrivals) : "memory");
}
DEVICE void barrier_arrive(unsigned at) {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(at) : "memory");
}
#if __CUDA_ARCH__ >= 900
#define BARRIER_TEST "mbarrier.try_wait"
#else
#define BARRIER_TEST "mbarrier.test_wait"
#endif
DEVICE bool has_passed(unsigned at, int parity) {
    unsigned passed;
    asm volatile("{ .reg .pred p; " BARRIER_TEST ".parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(passed) : "r"(at), "r"(parity) : "memory");
    return passed;
}
// Only the block's own warps can hold this up, and their waits for others end far sooner.
DEVICE void barrier_wait(unsigned at, int parity) {
    constexpr long long MOST_CYCLES = 1ll << 37;  // over a minute
    if (has_passed(at, parity)) return;
    for (long long began = clock64(); !has_passed(at, parity);)
        if (clock64() - began > MOST_CYCLES) __trap();
}

// A warp's fillers begin a page, copy its pieces and end it. The barrier passes when all is there.
#if __CUDA_ARCH__ >= 900 && !defined(SMALL_COPIES)
constexpr int FILLERS = 1;
// Bulk copies see a thread's writes to shared memory, and may overwrite them, only after this.
DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
// Told by a lane's number instead, the compiler would put a loop around each copy.
DEVICE bool is_filler() {
    unsigned is_elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }" : "=r"(is_elected));
    return is_elected;
}
DEVICE void begin_page(unsigned barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}
// On sm_120, a copy to a cluster's memory compiles to a call into the driver. The other name is
// newer than some toolkits for sm_90.
#if __CUDA_ARCH__ >= 1200
#define OWN_MEMORY "shared::cta"
#else
#define OWN_MEMORY "shared::cluster"
#endif
// What is read once must not push the activations and the tasks out of L2.
DEVICE void copy_piece(unsigned to, const char* from, int bytes, unsigned barrier) {
    constexpr unsigned long long EVICT_FIRST = 0x12F0000000000000;
    asm volatile("cp.async.bulk." OWN_MEMORY ".global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1], %2, [%3], %4;"
                 ::"r"(to), "l"(from), "r"(bytes), "r"(barrier), "l"(EVICT_FIRST) : "memory");
}
DEVICE void end_page(unsigned) {}
#else
constexpr int FILLERS = 32;
DEVICE void publish_shared() {}
DEVICE bool is_filler() { return true; }
DEVICE void begin_page(unsigned, int) {}
DEVICE void copy_piece(unsigned to, const char* from, int bytes, unsigned) {
    for (int at = threadIdx.x % 32 * 16; at < bytes; at += 512) start_copy(to + at, from + at);
}
DEVICE void end_page(unsigned barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}
#endif
