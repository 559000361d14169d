// One step of Levenberg-Marquardt in three launches, whose blocks all run at once.
// `W` has a method for each of the stages in stages.py. plain.py takes the same steps.
enum { COST, PREDICTED, ROUNDING, GRADIENT, ITERATIONS };

struct Grid {
    unsigned* counter;
    double* shares;  // two sets of one for each block, since a fast block may be one sum ahead
    int warps, turn = 0;

    // The arrivals of all blocks add up to a flip of the counter's top bit, so it is never reset.
    DEVICE void await_others() const {
        unsigned before = arrive(counter, blockIdx.x ? 1 : 0x80000000u - (gridDim.x - 1));
        while (!((arrivals(counter) ^ before) >> 31)) {}
    }
    DEVICE void meet() const {
        __syncthreads();
        if (threadIdx.x == 0) await_others();
        __syncthreads();
    }
    static DEVICE double warp_sum(double x) {
        UNROLLED for (int distance = 16; distance; distance /= 2) x += from_above(x, distance);
        return x;
    }
    // A meeting that gives every thread the same sum of their shares, and clears those.
    DEVICE double total(double& share) {
        __shared__ double of_warps[32], whole;
        double* of_blocks = shares + turn * gridDim.x;
        double sum = warp_sum(share);
        share = 0, turn ^= 1;
        if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = sum;
        __syncthreads();
        if (threadIdx.x < 32) {
            sum = warp_sum((int)threadIdx.x < warps ? of_warps[threadIdx.x] : 0);
            if (threadIdx.x == 0) of_blocks[blockIdx.x] = sum, await_others();
            sync_warp();
            sum = 0;
            for (int block = threadIdx.x; block < gridDim.x; block += 32) sum += of_blocks[block];
            sum = warp_sum(sum);
            if (threadIdx.x == 0) whole = sum;
        }
        __syncthreads();
        return whole;
    }
};

DEVICE void tell(double* report, int what, double value) {
    if (blockIdx.x == 0 && threadIdx.x == 0) report[what] = value;
}

template <class W> DEVICE void prepare(W& w, Grid grid, double* report, double, int) {
    if (W::ELIMINATES) w.linearize_eliminated(), grid.meet(), w.invert_eliminated(), grid.meet();
    w.linearize(), grid.meet(), w.invert();
    tell(report, ROUNDING, grid.total(w.rounding));
}

template <class W> DEVICE void iterate(W& w, Grid grid, double* report, double tolerance, int most) {
    double alpha = 0, beta = 0, first = 0, before = 0;
    int done = 0;
#pragma unroll 1
    for (;; ++done) {
        w.alpha = alpha, w.beta = beta, w.advance();
        double remaining = grid.total(w.remaining);
        if (!done) first = remaining;
        if (done == most || !(remaining > tolerance * first)) break;
        if (W::ELIMINATES) w.multiply_eliminated(), grid.meet(), w.solve_eliminated(), grid.meet();
        w.multiply();
        beta = done ? remaining / before : 0;
        double curvature = grid.total(w.curvature) - (done ? beta * remaining / alpha : 0);
        if (!(curvature > 0 && curvature <= 1.7976931348623157e308)) break;
        alpha = remaining / curvature, before = remaining;
    }
    tell(report, GRADIENT, first), tell(report, ITERATIONS, done);
}

template <class W> DEVICE void finish(W& w, Grid grid, double* report, double, int) {
    w.move(), grid.meet();
    if (W::ELIMINATES) w.multiply_eliminated(), grid.meet(), w.move_eliminated(), grid.meet();
    w.judge();
    tell(report, COST, grid.total(w.cost)), tell(report, PREDICTED, grid.total(w.predicted));
}
