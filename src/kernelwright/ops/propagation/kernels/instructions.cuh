// What the scan needs beyond the instructions of ops/linear.
// With WHOLE_LINES, L2 fetches all 128 bytes, for the next tile or a neighbouring block.
template <bool WHOLE_LINES> DEVICE void start_vector_copy(unsigned to, const char* from) {
    if (!WHOLE_LINES) return start_copy(to, from);
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}
DEVICE void start_word_copy(unsigned to, const char* from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}
// For the blocks of a cluster, from sm_90. They exchange no data.
DEVICE void signal_siblings() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
DEVICE void await_siblings() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }
// The compiler no longer knows that a settled pointer is into global memory.
DEVICE void store_settled(char* to, const unsigned* x) {
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]) : "memory");
}
DEVICE void store_settled(char* to, float x) { asm volatile("st.global.f32 [%0], %1;" ::"l"(to), "f"(x) : "memory"); }
