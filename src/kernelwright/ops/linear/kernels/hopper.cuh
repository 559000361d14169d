// The int8 product for many tokens on sm_90. Triton waits for each integer product before it starts
// the next, where this keeps one in flight. A warp loads; two warp groups each sum 64 by 256.
struct alignas(64) TensorMap { char bytes[128]; };

constexpr int TILE_TOKENS = 128, TILE_ROWS = 256, STAGES = 4, SUMMING_WARPS = 8;
constexpr int TOKENS_BYTES = TILE_TOKENS * 128, STAGE_BYTES = TOKENS_BYTES + TILE_ROWS * 128;
constexpr int BOX_BYTES = 16 * 128;  // a warp's results leave through two of these, in turn
constexpr int BOXES = STAGES * STAGE_BYTES, FACTORS = BOXES + SUMMING_WARPS * 2 * BOX_BYTES;
constexpr int FULL = FACTORS + 8 * TILE_ROWS, EMPTY = FULL + 8 * STAGES;
constexpr int TOKENS_TOGETHER = 2048;  // tiles that run at once then cover a square

DEVICE void await_phase(unsigned barrier, int parity) {
    asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
                 " @!done bra again; }" ::"r"(barrier), "r"(parity) : "memory");
}
DEVICE void arrive_in_block(unsigned barrier, int rank) {
    asm volatile("{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;"
                 " mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(barrier), "r"(rank) : "memory");
}
DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }
DEVICE void sync_summing_warps() { asm volatile("bar.sync 1, 256;" ::: "memory"); }

// With two BLOCKS, the box lands in both.
template <int BLOCKS>
DEVICE void load_box(unsigned to, const TensorMap& map, int column, int row, unsigned barrier) {
#define LOAD "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
#define OPERANDS "r"(to), "l"(&map), "r"(column), "r"(row), "r"(barrier), "h"((unsigned short)3)
    if (BLOCKS == 1) asm volatile(LOAD " [%0], [%1, {%2, %3}], [%4];" ::OPERANDS : "memory");
    else asm volatile(LOAD ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::OPERANDS : "memory");
}

// Rows of 128 bytes, swizzled, in eights that are 1024 bytes apart.
DEVICE unsigned long long factor(unsigned at) { return 0x4000004000010000ull | (at & 0x3FFFF) >> 4; }

#define TIMES_4(F, AT) F(AT), F(AT + 1), F(AT + 2), F(AT + 3)
#define TIMES_16(F, AT) TIMES_4(F, AT), TIMES_4(F, AT + 4), TIMES_4(F, AT + 8), TIMES_4(F, AT + 12)
#define TIMES_64(F, AT) TIMES_16(F, AT), TIMES_16(F, AT + 16), TIMES_16(F, AT + 32), TIMES_16(F, AT + 48)
#define SUM(AT) "+r"(sums[AT])
#define TEN(TENS) "%" #TENS "0, %" #TENS "1, %" #TENS "2, %" #TENS "3, %" #TENS "4, %" #TENS "5, %" \
    #TENS "6, %" #TENS "7, %" #TENS "8, %" #TENS "9, "

DEVICE void start_product(int* sums, unsigned long long a, unsigned long long b, int adds) {
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %130, 0;"
                 " wgmma.mma_async.sync.aligned.m64n256k32.s32.s8.s8 {" TEN() TEN(1) TEN(2) TEN(3)
                 TEN(4) TEN(5) TEN(6) TEN(7) TEN(8) TEN(9) TEN(10) TEN(11)
                 "%120, %121, %122, %123, %124, %125, %126, %127}, %128, %129, adds; }"
                 : TIMES_64(SUM, 0), TIMES_64(SUM, 64) : "l"(a), "l"(b), "r"(adds));
}

// The BLOCKS of a cluster have other tokens and the same rows, and each loads a share of those.
template <int BLOCKS> struct Tiles {
    int down, across, number = blockIdx.x / BLOCKS, token, row;

    DEVICE Tiles(int tokens, int rows)
        : down((tokens - 1) / (BLOCKS * TILE_TOKENS) + 1), across((rows - 1) / TILE_ROWS + 1) {}
    DEVICE bool next() {
        if (number >= down * across) return false;
        constexpr int MOST = TOKENS_TOGETHER / (BLOCKS * TILE_TOKENS);
        int top = number / (MOST * across) * MOST, within = number % (MOST * across);
        int height = least(down - top, MOST);
        token = ((top + within % height) * BLOCKS + blockIdx.x % BLOCKS) * TILE_TOKENS;
        row = within / height * TILE_ROWS, number += gridDim.x / BLOCKS;
        return true;
    }
};

// FACTORS holds, for each pair of rows, their scales and then their biases.
template <Type OUT> DEVICE void store_sums(const TensorMap& out, const int* sums, const float* token_scales,
                                           int token, int row, unsigned start, int warp) {
    UNROLLED for (int quarter = 0; quarter < 4; ++quarter) {
        unsigned box = start + BOXES + (2 * warp + quarter % 2) * BOX_BYTES;
        if (lane() == 0) asm volatile("cp.async.bulk.wait_group.read 1;" ::: "memory");
        sync_warp();
        UNROLLED for (int piece = 0; piece < 8; piece += 2) {
            unsigned pairs[4], factors[4];
            UNROLLED for (int at = 0; at < 4; ++at) {
                int eight = 8 * quarter + piece + at / 2;
                if (at % 2 == 0) load_words(factors, start + FACTORS + 64 * eight + lane() % 4 * 16);
                auto y = [&](int odd) {
                    float scaled = sums[4 * eight + at % 2 * 2 + odd] * token_scales[at % 2];
                    return scaled * __int_as_float(factors[odd]) + __int_as_float(factors[2 + odd]);
                };
                pairs[at] = narrowed<OUT>(y(0), y(1));
            }
            unsigned to = box + lane() % 16 * 128 + 16 * (piece + lane() / 16 ^ lane() % 8);
            asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                         ::"r"(to), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) : "memory");
        }
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        sync_warp();
        if (lane() == 0)
            asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
                         " cp.async.bulk.commit_group;"
                         ::"l"(&out), "r"(row + 64 * quarter), "r"(token), "r"(box) : "memory");
    }
}

template <Type OUT, int BLOCKS>
DEVICE void multiply_tiles(const TensorMap& out, const TensorMap& x, const TensorMap& weight,
                           const float* x_scales, const float* row_scales, const char* bias,
                           int tokens, int rows, int steps) {
    unsigned start = shared_start(), turn = 0;  // a turn has a stage, and then a lap's parity
    int warp = from_lane(threadIdx.x / 32, 0);
    if (threadIdx.x < 2 * STAGES) {
        int arrivals = threadIdx.x < STAGES ? 1 : BLOCKS * SUMMING_WARPS;
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.mbarrier_init.release.cluster;"
                     ::"r"(start + FULL + 8 * threadIdx.x), "r"(arrivals) : "memory");
    }
    sync_cluster(), await_previous_kernel();

    Tiles<BLOCKS> tile(tokens, rows);
    if (warp == SUMMING_WARPS) {
        int share = blockIdx.x % BLOCKS * TILE_ROWS / BLOCKS;
        while (lane() == 0 && tile.next())
            for (int step = 0; step < steps; ++step, ++turn) {
                unsigned stage = start + turn % STAGES * STAGE_BYTES, full = start + FULL + turn % STAGES * 8;
                await_phase(start + EMPTY + turn % STAGES * 8, turn / STAGES % 2 ^ 1);
                asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                             ::"r"(full), "n"(STAGE_BYTES) : "memory");
                load_box<1>(stage, x, 128 * step, tile.token, full);
                load_box<BLOCKS>(stage + TOKENS_BYTES + 128 * share, weight, 128 * step, tile.row + share, full);
            }
    } else {
        auto release = [&](unsigned turn) {
            if (lane() < BLOCKS) arrive_in_block(start + EMPTY + turn % STAGES * 8, lane());
        };
        int sums[128];
        while (tile.next()) {
            int row = least(tile.row + threadIdx.x, rows - 1), token = tile.token + 16 * warp;
            float row_scale = row_scales[row], offset = bias ? element<OUT>(bias, row) : 0, token_scales[2];
            UNROLLED for (int half = 0; half < 2; ++half)
                token_scales[half] = x_scales[least(token + 8 * half + lane() / 4, tokens - 1)];
            _Pragma("unroll 1") for (int step = 0; step < steps; ++step, ++turn) {
                unsigned stage = start + turn % STAGES * STAGE_BYTES;
                await_phase(start + FULL + turn % STAGES * 8, turn / STAGES % 2);
                asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
                UNROLLED for (int part = 0; part < 4; ++part)
                    start_product(sums, factor(stage + warp / 4 * 64 * 128) + 2 * part,
                                  factor(stage + TOKENS_BYTES) + 2 * part, step || part);
                asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory");
                if (step) release(turn - 1);
            }
            sync_summing_warps();  // all have read the last tile's factors
            unsigned own = start + FACTORS + threadIdx.x / 2 * 16 + threadIdx.x % 2 * 4;
            store_word(own, bits_of(row_scale)), store_word(own + 8, bits_of(offset));
            sync_summing_warps();
            asm volatile("wgmma.wait_group.sync.aligned 0;" : TIMES_64(SUM, 0), TIMES_64(SUM, 64)::"memory");
            release(turn - 1);
            store_sums<OUT>(out, sums, token_scales, token, tile.row, start, warp);
        }
        if (lane() == 0) asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
    }
    sync_warp(), sync_cluster();  // the other block may still arrive at this one's barriers
}
