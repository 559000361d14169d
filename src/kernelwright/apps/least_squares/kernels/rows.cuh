// How passes read and write rows of `Real`. A row of over two values is padded to whole 16 bytes.
#define UNROLLED _Pragma("unroll")

template <int WIDTH> struct Row {
    static constexpr int PIECE = WIDTH > 2 ? 16 / sizeof(Real) : WIDTH, PIECES = (WIDTH + PIECE - 1) / PIECE;
    struct alignas(PIECE * sizeof(Real)) Piece { Real values[PIECE]; };
    Real values[PIECES * PIECE];

    DEVICE Real operator[](int at) const { return values[at]; }
    static DEVICE Row read(const Real* array, int index) {
        Row row;
        UNROLLED for (int k = 0; k < PIECES; ++k) {
            Piece piece = ((const Piece*)array)[(long long)index * PIECES + k];
            UNROLLED for (int at = 0; at < PIECE; ++at) row.values[k * PIECE + at] = piece.values[at];
        }
        return row;
    }
    DEVICE void store(Real* array, int index) const {
        UNROLLED for (int k = 0; k < PIECES; ++k) {
            Piece piece;
            UNROLLED for (int at = 0; at < PIECE; ++at) piece.values[at] = values[k * PIECE + at];
            ((Piece*)array)[(long long)index * PIECES + k] = piece;
        }
    }
    DEVICE void add(Real* array, int index) const {
        Real* to = array + (long long)index * (PIECES * PIECE);
        UNROLLED for (int at = 0; at < WIDTH; at += PIECE == 4 ? 4 : 1) {
            if (PIECE == 4) add_four_atomically((float*)to + at, (const float*)values + at);
            else add_atomically(to + at, values[at]);
        }
    }
    // For a whole warp. Doubles have no atomic add of a vector, so four lanes swap their values, and
    // each row goes to L2 as one request.
    DEVICE void scatter(Real* array, int index, bool is_live) const {
        if constexpr (sizeof(Real) == 4 || WIDTH < 3) {
            if (is_live) add(array, index);
        } else {
            int lane = threadIdx.x % 32, wanted = is_live ? index : -1;
            UNROLLED for (int first = 0; first < WIDTH; first += 4) {
                Real four[4] = {};
                UNROLLED for (int k = 0; k < 4; ++k) if (first + k < WIDTH) four[k] = values[first + k];
                UNROLLED for (int distance = 1; distance < 4; distance *= 2)
                    UNROLLED for (int k = 0; k < 4; ++k) {
                        if (k & distance) continue;
                        Real low = four[k], high = four[k | distance], theirs = from_across(lane & distance ? low : high, distance);
                        four[k] = lane & distance ? theirs : low, four[k | distance] = lane & distance ? high : theirs;
                    }
                UNROLLED for (int k = 0; k < 4; ++k) {
                    int row = from_lane(wanted, lane & ~3 | k), column = first + lane % 4;
                    if (row >= 0 && column < WIDTH) add_atomically(array + (long long)row * (PIECES * PIECE) + column, four[k]);
                }
            }
        }
    }
};

// Adds to rows whose index seldom changes. A lane sums in registers, until some lane's index does.
template <int WIDTH> struct Runs {
    Row<WIDTH> sums = {};
    int held = -1;

    DEVICE void add(Real* array, int index, bool is_live, const Row<WIDTH>& row) {
        if (lanes_where(is_live && held >= 0 && index != held)) flush(array);
        if (!is_live) return;
        held = index;
        UNROLLED for (int at = 0; at < WIDTH; ++at) sums.values[at] += row[at];
    }
    // Neighbouring lanes with one index pass their sums to the first of them.
    DEVICE void flush(Real* array) {
        int lane = threadIdx.x % 32;
        unsigned lasts = lanes_where(from_above(held, 1) != held || lane == 31);
        unsigned above = lasts >> lane;
        int followers = ones_in(~above & above - 1);
#pragma unroll 1
        for (int distance = 1; distance < 32; distance *= 2)
            UNROLLED for (int at = 0; at < WIDTH; ++at) {
                Real theirs = from_above(sums[at], distance);
                if (distance <= followers) sums.values[at] += theirs;
            }
        if (held >= 0 && (lane == 0 || lasts >> lane - 1 & 1)) sums.add(array, held);
        sums = {}, held = -1;
    }
};

// Each warp takes a stretch of items, 32 at a time. Few items are spread over all blocks.
struct Items {
    int first, end;

    DEVICE Items(long long count, int warps_in_block) {
        unsigned warps = gridDim.x * warps_in_block, rounds = ((unsigned)count + 32 * warps - 1) / (32 * warps);
        long long start = (long long)(threadIdx.x / 32 * gridDim.x + blockIdx.x) * rounds * 32;
        first = start < count ? start : count, end = start + rounds * 32 < count ? start + rounds * 32 : count;
    }
    DEVICE operator bool() const { return first < end; }
    DEVICE void operator++() { first += 32; }
    DEVICE bool is_live() const { return first + (int)(threadIdx.x % 32) < end; }
    // Past the end, it is the last one.
    DEVICE int item(int rounds_ahead = 0) const {
        int wanted = first + 32 * rounds_ahead + threadIdx.x % 32;
        return wanted < end ? wanted : end - 1;
    }
};

DEVICE double as_double(long long bits) {
    double x;
    memcpy(&x, &bits, 8);
    return x;
}
