"""The instructions of an sm_90 card that CUDA kernels use, each as a small C++ function."""

import textwrap

# Shared memory is addressed by byte offsets, as the instructions take it.
_INSTRUCTIONS = r"""
#define DEVICE __device__ __forceinline__

DEVICE unsigned shared_start() {
    extern __shared__ __align__(128) unsigned char shared[];
    return (unsigned)__cvta_generic_to_shared(shared);
}
DEVICE void store_shared(unsigned at, float x) {
    asm volatile("st.shared.f32 [%0], %1;" ::"r"(at), "f"(x) : "memory");
}
DEVICE void store_shared(unsigned at, float a, float b) {
    asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(at), "f"(a), "f"(b) : "memory");
}
DEVICE void store_shared(unsigned at, float a, float b, float c, float d) {
    asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};"
                 ::"r"(at), "f"(a), "f"(b), "f"(c), "f"(d) : "memory");
}
DEVICE float load_shared(unsigned at) {
    float x;
    asm volatile("ld.shared.f32 %0, [%1];" : "=f"(x) : "r"(at) : "memory");
    return x;
}
// Tensor cores and bulk copies see a thread's writes to shared memory only after this.
DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void barrier_init(unsigned at, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(at), "r"(arrivals) : "memory");
}
DEVICE void barrier_arrive(unsigned at) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(at) : "memory");
}
DEVICE void barrier_expect(unsigned at, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 ::"r"(at), "r"(bytes) : "memory");
}
DEVICE void barrier_wait(unsigned at, int parity) {
    asm volatile("{ .reg .pred done; again:"
                 " mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
                 " @!done bra again; }" ::"r"(at), "r"(parity) : "memory");
}
DEVICE void bulk_copy(unsigned to, const float* from, int bytes, unsigned barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1], %2, [%3];"
                 ::"r"(to), "l"(from), "r"(bytes), "r"(barrier) : "memory");
}
DEVICE void bulk_store(float* to, unsigned from, int bytes) {
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
                 ::"l"(to), "r"(from), "r"(bytes) : "memory");
}
// Until this thread's have left shared memory.
DEVICE void await_bulk_stores() {
    asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Through a shuffle, the compiler knows that a warp's threads agree on it.
DEVICE int warp_group() { return __shfl_sync(~0u, threadIdx.x / 128, 0); }
DEVICE void sync_group(int group) { asm volatile("bar.sync %0, 128;" ::"r"(group + 1) : "memory"); }
DEVICE float shuffle_xor(float x, int lanes) { return __shfl_xor_sync(~0u, x, lanes); }
template <int COUNT> DEVICE void lower_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT> DEVICE void raise_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int UNFINISHED> DEVICE void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(UNFINISHED) : "memory");
}
// Keeps the compiler from moving a use of the register past the products that write it.
DEVICE void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
// Adds a 64 by 8 matrix times an 8 by COLUMNS one, in TF32, without waiting for the result.
template <int COLUMNS> DEVICE void add_product(float* sums, long long left, long long right);

DEVICE float max_nan(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
DEVICE float min_nan(float a, float b) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
DEVICE float round_tf32(float x) {
    unsigned rounded;
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(x));
    return __uint_as_float(rounded);
}
DEVICE float fast_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
DEVICE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
"""
PRODUCT_WIDTHS = range(8, 257, 8)


def _product(columns: int) -> str:
    count = columns // 2
    sums = ", ".join(f"%{index}" for index in range(count))
    instruction = f"wgmma.mma_async.sync.aligned.m64n{columns}k8.f32.tf32.tf32"
    registers = ", ".join(f'"+f"(sums[{index}])' for index in range(count))
    return textwrap.dedent(f"""
        template <> DEVICE void add_product<{columns}>(float* sums, long long a, long long b) {{
            asm volatile("{instruction} {{{sums}}}, %{count}, %{count + 1}, 1, 1, 1;"
                         : {registers} : "l"(a), "l"(b));
        }}
        """)


HOPPER_INSTRUCTIONS = _INSTRUCTIONS + "".join(map(_product, PRODUCT_WIDTHS))

# These are plain C++ on top of the instructions.
HOPPER_HELPERS = r"""
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define INLINED __attribute__((always_inline))

DEVICE float where(bool condition, float a, float b) { return condition ? a : b; }

// A matrix at `offset` from `at`, in units of 16 bytes. A row is two units, `gap` apart.
// Eight rows lie side by side, and the next eight begin `step` further on.
DEVICE long long matrix(unsigned at, int offset, int gap, int step) {
    return (long long)step << 32 | (at / 16 + offset + (gap << 16));
}

// Stores two neighbours at once. The first one waits in `held`.
DEVICE void store_pair(bool is_second, float& held, float* to, float x, bool inside) {
    if (!is_second) held = x;
    else if (inside) *(float2*)(to - 1) = make_float2(held, x);
}

// Four lanes hold eight neighbours. If those lie in two sectors, the lanes in the second store
// theirs along with the next eight, so that each instruction fills a whole sector.
struct Delay {
    float2 waiting = make_float2(0, 0);
    bool is_waiting = false;
};
template <class Index> DEVICE void store_sectors(bool is_second, bool ends, float& held,
                                                 Delay& delay, float* out, Index at, float x,
                                                 bool inside) {
    if (!is_second) { held = x; return; }
    float2 pair = make_float2(held, x);
    bool is_late = (at & 6) < (threadIdx.x & 3) * 2;
    float2* to = (float2*)(out + (at - 1));
    float2 due = make_float2(is_late ? delay.waiting.x : held, is_late ? delay.waiting.y : x);
    if (is_late ? delay.is_waiting : inside) to[is_late ? -4 : 0] = due;
    if (ends && is_late && inside) *to = pair;
    delay.waiting = pair, delay.is_waiting = inside && !ends;
}

DEVICE void stage_pair(bool is_second, float& held, unsigned at, float x, bool inside) {
    if (!is_second) held = x;
    else if (inside) store_shared(at - 4, held, x);
}

// Two buffers of a warp group: results gather in one, and leave the other.
template <int BYTES> struct Staging {
    unsigned start;
    int turn = 0;

    DEVICE unsigned here() { return start + turn * BYTES; }
    DEVICE void filled(int group) {
        publish_shared();
        await_bulk_stores();
        sync_group(group);
    }
    DEVICE void advance() { turn ^= 1; }
};

// Sixteen lanes store a run. They take the broken sectors at its ends, and a bulk copy the rest.
template <class Index> DEVICE void store_run(float* out, Index first, unsigned at, int length) {
    int lane = threadIdx.x % 16, head = -first & 7;
    int whole = length > head ? (length - head) & ~7 : 0;
    int edge = lane < 8 ? lane : head + whole + lane - 8;
    if (edge < length && (lane >= 8 || lane < head)) out[first + edge] = load_shared(at + 4 * edge);
    if (lane == 0 && whole) bulk_store(out + first + head, at + 4 * head, 4 * whole);
}

// Warp groups begin their products in turn, so that one's tail runs under another's products.
template <int GROUPS> struct Baton {
    unsigned barriers;
    int group, lap = group == 0;

    DEVICE void init() {
        for (int each = 0; each < GROUPS; ++each) barrier_init(barriers + 8 * each, 4);
    }
    DEVICE void take() {
        barrier_wait(barriers + 8 * group, lap);
        lap ^= 1;
    }
    DEVICE void hand_on() {
        if (threadIdx.x % 32 == 0) barrier_arrive(barriers + 8 * ((group + 1) % GROUPS));
    }
};

// Stages of shared memory that one side fills and the other empties, in turn.
template <int STAGES, int BYTES> struct Ring {
    unsigned barriers, start;
    int stage = 0, lap = 0, oldest = 0;

    DEVICE void init(int fillers, int emptiers) {
        for (int each = 0; each < STAGES; ++each) {
            barrier_init(barriers + 16 * each, fillers);
            barrier_init(barriers + 16 * each + 8, emptiers);
        }
    }
    DEVICE unsigned here() { return start + stage * BYTES; }
    DEVICE unsigned full() { return barriers + 16 * stage; }
    DEVICE void await_empty() { barrier_wait(full() + 8, lap ^ 1); }
    DEVICE void advance() {
        if (++stage == STAGES) stage = 0, lap ^= 1;
    }
    DEVICE unsigned take() {
        barrier_wait(full(), lap);
        unsigned taken = here();
        advance();
        return taken;
    }
    // Each warp gives back the oldest stage that it has taken.
    DEVICE void release() {
        if (threadIdx.x % 32 == 0) barrier_arrive(barriers + 16 * oldest + 8);
        if (++oldest == STAGES) oldest = 0;
    }
};
"""
