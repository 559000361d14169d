// The line scan and its gradients. reference.py has the formulas. All state is float32.
struct Tensors { Maps x, gates, scale, h, of_h, of_x, of_gates, of_scale; };

// The shares of the three neighbours in the line before.
struct Weights {
    static constexpr float LEAST_TOTAL = 1e-7f, LOG2_E = 1.4426950408889634f;
    float sigmoids[3], shares[3];
    bool is_floored;

    DEVICE Weights() {}
    DEVICE Weights(const float* logits, const bool* exists) {
        UNROLLED for (int k = 0; k < 3; ++k) sigmoids[k] = exists[k] ? fast_reciprocal(1 + fast_exp2(-LOG2_E * logits[k])) : 0;
        float total = sigmoids[0] + sigmoids[1] + sigmoids[2];
        is_floored = total < LEAST_TOTAL;
        if (is_floored) total = LEAST_TOTAL;
        // A Newton step, since any bias in the shares' sum would add up along the scan.
        float inverse = fast_reciprocal(total);
        inverse = fmaf(fmaf(-total, inverse, 1), inverse, inverse);
        UNROLLED for (int k = 0; k < 3; ++k) shares[k] = sigmoids[k] * inverse;
    }
    DEVICE void to_logits(float* gradients, const bool* exists, bool carries) const {
        // Shares that sum to one leave only differences, and neighbours are often nearly equal.
        float middle = is_floored ? 0 : gradients[1];
        UNROLLED for (int k = 0; k < 3; ++k) gradients[k] -= middle;
        float mean = is_floored ? 0 : shares[0] * gradients[0] + shares[2] * gradients[2];
        UNROLLED for (int k = 0; k < 3; ++k)
            gradients[k] = carries && exists[k] ? shares[k] * (1 - sigmoids[k]) * (gradients[k] - mean) : 0;
    }
};

// What both passes have. `S` holds the settings, and says where things lie in a warp's shared memory.
template <class S, Way WAY> struct Pass {
    using W = Walk<S::TYPE, WAY, S::BURSTS, S::WARP_BYTES, S::WHOLE_LINES>;
    using Values = typename W::Values;
    static constexpr int COUNT = W::COUNT, CHANNELS = W::CHANNELS, STEPS = W::STEPS;
    static constexpr int SLOT = 512 * S::BURSTS, X = 0, SCALE = SLOT, GATES = 2 * SLOT, REST = GATES + S::GATE_SLOTS * SLOT;

    W w;
    Tensors t;
    Exchange<W> exchange;
    int phase;  // the step's place in its chunk
    Values x, scale, logits[3];
    Weights shared_weights;

    DEVICE Pass(const Tensors& tensors, const Problem& p, unsigned zeros)
        : w(p), t(tensors), exchange(w, S::STAGES * S::STAGE_BYTES, zeros) {
        t.x = w.entered(t.x), t.gates = w.entered(t.gates), t.scale = w.entered(t.scale), t.h = w.entered(t.h);
    }
    static DEVICE Maps gate(Maps m, int k) { return m.start += k * m.gate, m; }

    DEVICE void fetch_inputs(int stage, int tile) const {
        w.fetch(stage + X, t.x, tile), w.fetch(stage + SCALE, t.scale, tile);
        UNROLLED for (int k = 0; k < S::GATE_SLOTS; ++k) {
            if (S::SHARES_GATES) w.fetch_gate(stage + GATES, t.gates, tile, k);
            else w.fetch(stage + GATES + k * SLOT, gate(t.gates, k), tile);
        }
    }
    DEVICE void read_inputs(int stage, int tile, int burst) {
        x = w.read(stage + X, burst), scale = w.read(stage + SCALE, burst);
        float shared[3];
        UNROLLED for (int k = 0; k < 3; ++k) {
            if (S::SHARES_GATES) shared[k] = w.read_gate(stage + GATES, t.gates, tile, k);
            else logits[k] = w.read(stage + GATES + k * SLOT, burst);
        }
        if (S::SHARES_GATES) shared_weights = Weights(shared, w.exists);
    }
    DEVICE Weights weights(int at) const {
        if (S::SHARES_GATES) return shared_weights;
        float own[] = {logits[0][at], logits[1][at], logits[2][at]};
        return Weights(own, w.exists);
    }
};

template <class S, Way WAY> struct Forward : Pass<S, WAY> {
    using P = Pass<S, WAY>;
    using P::exchange, P::phase, P::t, P::w, P::CHANNELS, P::COUNT, P::STEPS;
    float state[CHANNELS] = {};

    DEVICE Forward(const Tensors& tensors, const Problem& p, unsigned zeros) : P(tensors, p, zeros) { phase = 0; }
    DEVICE int tile(int number, int) const { return w.begin + number * w.TILE; }
    DEVICE void fetch(int stage, int tile) const { P::fetch_inputs(stage, tile); }
    DEVICE void flush(int stage, int tile) const { w.flush(stage + P::X, t.h, tile); }

    DEVICE void work(int stage, int tile, int burst) {
        P::read_inputs(stage, tile, burst);
        float h[COUNT], lower[CHANNELS], upper[CHANNELS];
        UNROLLED for (int step = 0; step < STEPS; ++step) {
            if (step || burst) __syncthreads();
            exchange.receive(0, 0, step, lower), exchange.receive(2, 0, step, upper);
            exchange.await_readers();
            UNROLLED for (int c = 0; c < CHANNELS; ++c) {
                int at = step * CHANNELS + c;
                Weights g = P::weights(at);
                float carried = g.shares[1] * state[c] + g.shares[0] * lower[c] + g.shares[2] * upper[c];
                h[at] = state[c] = fmaf(P::scale[at], P::x[at], phase ? carried : 0);
            }
            exchange.send(0, step + 1, state);
            if (++phase == w.p.chunk) phase = 0;
        }
        w.write(stage + P::X, burst, t.h, tile, h);
    }
};

template <class S, Way WAY> struct Backward : Pass<S, WAY> {
    using P = Pass<S, WAY>;
    using P::exchange, P::phase, P::t, P::w, P::CHANNELS, P::COUNT, P::STEPS;
    static constexpr int OF_H = P::REST, H = OF_H + P::SLOT, H_WORD = H + P::SLOT;
    enum { DOWNWARDS, UPWARDS };
    float kept[CHANNELS] = {};  // what the later step passes to its own position

    DEVICE Backward(const Tensors& tensors, const Problem& p, unsigned zeros) : P(tensors, p, zeros) {
        phase = ((w.end - w.begin + w.TILE - 1) / w.TILE * w.TILE - 1) % p.chunk;
        t.of_h = w.entered(t.of_h), t.of_x = w.entered(t.of_x), t.of_scale = w.entered(t.of_scale);
        t.of_gates = S::SHARES_GATES ? w.entered(t.of_gates, w.slab) : w.entered(t.of_gates);
        exchange.send(DOWNWARDS, 0, kept), exchange.send(UPWARDS, 0, kept);
    }
    DEVICE int tile(int number, int tiles) const { return w.begin + (tiles - 1 - number) * w.TILE; }
    DEVICE void fetch(int stage, int tile) const {
        P::fetch_inputs(stage, tile);
        w.fetch(stage + OF_H, t.of_h, tile), w.fetch_earlier(stage + H, stage + H_WORD, t.h, tile);
    }
    DEVICE void flush(int stage, int tile) const {
        w.flush(stage + P::X, t.of_x, tile), w.flush(stage + P::SCALE, t.of_scale, tile);
        UNROLLED for (int k = 0; k < 3; ++k) w.flush(stage + P::GATES + k * P::SLOT, P::gate(t.of_gates, k), tile);
    }

    DEVICE void work(int stage, int tile, int bursts_done) {
        int burst = S::BURSTS - 1 - bursts_done;
        P::read_inputs(stage, tile, burst);
        typename P::Values of_h = w.read(stage + OF_H, burst), before[3];
        UNROLLED for (int k = 0; k < 3; ++k) before[k] = w.read_earlier(stage + H, stage + H_WORD, burst, w.threads[k]);
        float of_x[COUNT], of_scale[COUNT], of_logits[3][COUNT], of_shared[3] = {}, lower[CHANNELS], upper[CHANNELS];
        bool carries;
        UNROLLED for (int turn = 0; turn < STEPS; ++turn) {
            int step = STEPS - 1 - turn;
            carries = phase && tile + burst * STEPS + step < w.end;
            if (turn || bursts_done) __syncthreads();
            exchange.receive(0, UPWARDS, turn, lower), exchange.receive(2, DOWNWARDS, turn, upper);
            exchange.await_readers();
            UNROLLED for (int c = 0; c < CHANNELS; ++c) {
                int at = step * CHANNELS + c;
                Weights g = P::weights(at);
                float adjoint = of_h[at] + kept[c] + lower[c] + upper[c], of_shares[3];
                of_x[at] = adjoint * P::scale[at], of_scale[at] = adjoint * P::x[at];
                lower[c] = carries ? g.shares[0] * adjoint : 0;
                kept[c] = carries ? g.shares[1] * adjoint : 0;
                upper[c] = carries ? g.shares[2] * adjoint : 0;
                UNROLLED for (int k = 0; k < 3; ++k) of_shared[k] += of_shares[k] = adjoint * before[k][at];
                g.to_logits(of_shares, w.exists, carries);
                UNROLLED for (int k = 0; k < 3; ++k) of_logits[k][at] = of_shares[k];
            }
            exchange.send(DOWNWARDS, turn + 1, lower), exchange.send(UPWARDS, turn + 1, upper);
            phase = (phase ? phase : w.p.chunk) - 1;
        }
        w.write(stage + P::X, burst, t.of_x, tile, of_x), w.write(stage + P::SCALE, burst, t.of_scale, tile, of_scale);
        if (S::SHARES_GATES) return write_shared(of_shared, tile, carries);
        UNROLLED for (int k = 0; k < 3; ++k) w.write(stage + P::GATES + k * P::SLOT, burst, P::gate(t.of_gates, k), tile, of_logits[k]);
    }

    // The slab's part of the sum over channels, in float32. Its threads are neighbours in a warp.
    DEVICE void write_shared(float* sums, int step, bool carries) const {
        UNROLLED for (int k = 0; k < 3; ++k) sums[k] = w.own.exists ? sums[k] : 0;
#pragma unroll 1
        for (int distance = 1; distance < w.p.slab; distance *= 2)
            UNROLLED for (int k = 0; k < 3; ++k) sums[k] += __int_as_float(from_partner(__float_as_int(sums[k]), distance));
        P::shared_weights.to_logits(sums, w.exists, carries);
        UNROLLED for (int turn = 0; turn < S::GATE_SLOTS; ++turn) {
            int k = w.gate_in_turn(turn);
            if (w.is_on_line && k < 3) store_settled(w.address(t.of_gates, step) + 4 * k, k == 0 ? sums[0] : k == 1 ? sums[1] : sums[2]);
        }
    }
};

// No input depends on the state, so STAGES - 1 tiles are on their way while one is worked on.
template <class S, class P> DEVICE void run(P& pass) {
    if (pass.w.begin >= pass.w.end) return;  // the shorter side has fewer spans
    int tiles = (pass.w.end - pass.w.begin + pass.w.TILE - 1) / pass.w.TILE;
#pragma unroll 1
    for (int number = 0; number < S::STAGES - 1; ++number) {
        if (number < tiles) pass.fetch(number * S::STAGE_BYTES, pass.tile(number, tiles));
        commit_copies();
    }
    int stage = 0, spent = (S::STAGES - 1) * S::STAGE_BYTES;
#pragma unroll 1
    for (int number = 0;; ++number) {
        await_copies<S::STAGES - 2>();
        __syncthreads();
        if (number) pass.flush(spent, pass.tile(number - 1, tiles));
        if constexpr (S::SIBLINGS > 1) if (number) await_siblings();
        if (number == tiles) return;
        if constexpr (S::SIBLINGS > 1) signal_siblings();
        if (number + S::STAGES - 1 < tiles) pass.fetch(spent, pass.tile(number + S::STAGES - 1, tiles));
        commit_copies();
#pragma unroll 1
        for (int burst = 0; burst < S::BURSTS; ++burst) pass.work(stage, pass.tile(number, tiles), burst);
        spent = stage;
        stage = stage == (S::STAGES - 1) * S::STAGE_BYTES ? 0 : stage + S::STAGE_BYTES;
    }
}

template <class S, template <class, Way> class P> DEVICE void scan(const Tensors& t, const Problem& p, unsigned zeros) {
    if constexpr (!S::IS_PLANAR) {
        P<S, PIXELS> pass(t, p, zeros);
        run<S>(pass);
    } else if (blockIdx.x / p.slabs % 2) {
        P<S, ROWS> pass(t, p, zeros);
        run<S>(pass);
    } else {
        P<S, COLUMNS> pass(t, p, zeros);
        run<S>(pass);
    }
}

// The gradient of an x that the directions share. `parts` is [outer, 4, inner] in vectors.
template <Type TYPE> DEVICE void sum_directions(const char* parts, char* sums, long long inner, long long vectors) {
    long long at = (long long)blockIdx.x * 256 + threadIdx.x;
    if (at >= vectors) return;
    Vector<TYPE> each[4];
    UNROLLED for (int k = 0; k < 4; ++k) load_global_words(each[k].words, parts + 16 * (at + (at / inner * 3 + k) * inner));
    float total[Vector<TYPE>::COUNT];
    UNROLLED for (int c = 0; c < Vector<TYPE>::COUNT; ++c) total[c] = each[0][c] + each[1][c] + (each[2][c] + each[3][c]);
    store_global_words(sums + 16 * at, Vector<TYPE>::of(total).words);
}
