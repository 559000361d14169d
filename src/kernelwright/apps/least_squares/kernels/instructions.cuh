// What passes need beyond the instructions of ops/linear.
DEVICE void add_atomically(double* to, double x) { atomicAdd(to, x); }
DEVICE void add_four_atomically(float* to, const float* x) {
#if __CUDA_ARCH__ >= 900
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]) : "memory");
#else
    for (int at = 0; at < 4; ++at) atomicAdd(to + at, x[at]);
#endif
}
template <class T> DEVICE T from_above(T x, int distance) { return __shfl_down_sync(~0u, x, distance); }
template <class T> DEVICE T from_across(T x, int distance) { return __shfl_xor_sync(~0u, x, distance); }
// What a block wrote before it arrived is seen by whoever has seen it arrive.
DEVICE unsigned arrive(unsigned* counter, unsigned by) {
    unsigned before;
    asm volatile("atom.add.release.gpu.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(by) : "memory");
    return before;
}
DEVICE unsigned arrivals(const unsigned* counter) {
    unsigned now;
    asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(now) : "l"(counter) : "memory");
    return now;
}
