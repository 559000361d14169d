// How a block moves through maps. It takes one direction of a slab of channels, a line at each step.
// A thread has one position of the line. It works in bursts, of one 16-byte vector from each tensor.
#define UNROLLED _Pragma("unroll")

// In PIXELS, for channels-last maps, a vector is channels and a tile is one step. In the planes of
// channels-first maps, whose lines are ROWS or COLUMNS, a vector is steps and a tile is BURSTS of them.
enum Way { PIXELS, ROWS, COLUMNS };

struct Maps { char* start; long long batch, direction, gate, channel, row, column; };  // in bytes
// A block takes `span` steps, a multiple of the chunk and the tile, and `slab` threads share a position.
// In planes, those threads are `pitch` apart.
struct Problem { int height, width, channels, chunk, span, spans, slab, slabs, pitch; };

template <Type TYPE> struct Vector {
    static constexpr int SIZE = TYPE == FLOAT32 ? 4 : 2, COUNT = 16 / SIZE;
    unsigned words[4];

    DEVICE float operator[](int at) const {
        if (TYPE == FLOAT32) return __int_as_float(words[at]);
        if (TYPE == BFLOAT16) return __int_as_float(at % 2 ? words[at / 2] & 0xFFFF0000 : words[at / 2] << 16);
        return widened<TYPE>(words[at / 2] >> at % 2 * 16);
    }
    static DEVICE Vector of(const float* values) {
        Vector v;
        UNROLLED for (int k = 0; k < 4; ++k)
            v.words[k] = TYPE == FLOAT32 ? __float_as_int(values[k]) : narrowed<TYPE>(values[2 * k], values[2 * k + 1]);
        return v;
    }
    DEVICE Vector mirrored_if(bool is_reversed) const {
        Vector v;
        unsigned which = !is_reversed ? 0x3210 : SIZE == 4 ? 0x7654 : 0x5476;
        UNROLLED for (int k = 0; k < 4; ++k) v.words[k] = pick_bytes(words[k], words[3 - k], which);
        return v;
    }
    // The last value drops out, and the last of `before` comes first.
    DEVICE Vector delayed(unsigned before) const {
        Vector v;
        UNROLLED for (int k = 0; k < 4; ++k)
            v.words[k] = pick_bytes(k ? words[k - 1] : before, words[k], SIZE == 4 ? 0x3210 : 0x5432);
        return v;
    }
};

struct Place { int channel, position, step; bool exists; };

// Each warp has WARP_BYTES of shared memory. A slot there holds its part of one tensor's tile.
template <Type TYPE, Way WAY, int BURSTS, int WARP_BYTES, bool WHOLE_LINES> struct Walk {
    using Values = Vector<TYPE>;
    static constexpr int SIZE = Values::SIZE, COUNT = Values::COUNT;
    static constexpr int CHANNELS = WAY == PIXELS ? COUNT : 1, STEPS = COUNT / CHANNELS;  // of a burst
    static constexpr int TILE = STEPS * BURSTS;

    Problem p;
    int batch, direction, slab, line, length, begin, end;
    bool is_horizontal, is_reversed, is_on_line;  // the last holds for a slab's spare threads too
    Place own, pieces[BURSTS];  // the pieces are what this thread copies for its warp
    int threads[3];             // those of the position below, its own and above; its own at the ends
    bool exists[3];

    DEVICE Walk(const Problem& problem) : p(problem) {
        // Slabs that share lines of the cache, and directions that share x, run at the same time.
        slab = blockIdx.x % p.slabs, direction = blockIdx.x / p.slabs % 4;
        int part = blockIdx.x / p.slabs / 4;
        batch = part / p.spans, begin = part % p.spans * p.span;
        is_horizontal = WAY == PIXELS ? direction % 2 == 0 : WAY == COLUMNS, is_reversed = direction >= 2;
        line = is_horizontal ? p.height : p.width, length = is_horizontal ? p.width : p.height;
        end = length - begin < p.span ? length : begin + p.span;
        int thread = threadIdx.x, lane = thread % 32, gap = WAY == PIXELS ? p.slab : 1;
        own = place(thread, 0), is_on_line = own.position < line;
        UNROLLED for (int k = 0; k < BURSTS; ++k) {
            if (WAY == ROWS) pieces[k] = place(thread - lane + lane * COUNT % 32, lane * COUNT / 32 + k * COUNT);
            else pieces[k] = place(thread - lane % BURSTS + k, lane % BURSTS * STEPS);
        }
        UNROLLED for (int k = 0; k < 3; ++k) {
            exists[k] = k == 1 || (WAY == PIXELS ? is_on_line : own.exists) && (unsigned)(own.position + k - 1) < line;
            threads[k] = thread + (exists[k] ? (k - 1) * gap : 0);
        }
    }
    DEVICE Place place(int thread, int step) const {
        int member = WAY == PIXELS ? thread % p.slab : thread / p.pitch;
        int position = WAY == PIXELS ? thread / p.slab : thread % p.pitch;
        int channel = (slab * p.slab + member) * CHANNELS;
        return {channel, position, step, member < p.slab && channel < p.channels && position < line};
    }
    // The same maps, starting where this thread's first piece does.
    DEVICE Maps entered(Maps m, int channel) const {
        m.start += batch * m.batch + direction * m.direction + channel * m.channel;
        m.start += pieces[0].position * (is_horizontal ? m.row : WAY == ROWS ? SIZE : m.column);
        m.start = (char*)settled(m.start);
        return m;
    }
    DEVICE Maps entered(const Maps& m) const { return entered(m, pieces[0].channel); }
    DEVICE char* address(const Maps& m, int step, unsigned rows_further = 0) const {
        unsigned along = is_reversed ? length - 1 - step : step;
        return m.start + rows_further * m.row + along * (!is_horizontal ? m.row : WAY == COLUMNS ? SIZE : m.column);
    }
    DEVICE char* piece_address(const Maps& m, int k, int tile) const {
        if (WAY != COLUMNS) return address(m, tile + pieces[k].step);
        return address(m, tile + pieces[0].step + is_reversed * (COUNT - 1), k);
    }
    static DEVICE unsigned room(int thread, int bytes_of_each) {
        return shared_start() + (unsigned)thread / 32 * WARP_BYTES + (unsigned)thread % 32 * bytes_of_each;
    }

    // With a `lag` of 1, each step gets the values of the step before.
    DEVICE void fetch(int slot, const Maps& m, int tile, int lag = 0) const {
        UNROLLED for (int k = 0; k < BURSTS; ++k) {
            int step = tile + pieces[k].step;
            if (pieces[k].exists && step < end && (!lag || step > begin))
                start_vector_copy<WHOLE_LINES>(room(threadIdx.x, 16) + slot + 512 * k, piece_address(m, k, tile - lag));
        }
    }
    // No copy is narrower than a word, so this takes the one that holds the value.
    DEVICE void fetch_word(int slot, const Maps& m, int step) const {
        const char* from = address(m, step, threadIdx.x % BURSTS);
        if (own.exists) start_word_copy(room(threadIdx.x, 4) + slot, from - ((unsigned long long)from & 3));
    }

    // The threads of a position share the work on its three gates. Each copies a whole vector, since
    // words pass through L1, which shared memory leaves too small for a line per position and stage.
    DEVICE int gate_in_turn(int turn) const { return turn * p.slab + (threadIdx.x & p.slab - 1); }
    DEVICE void fetch_gate(int slot, const Maps& m, int step, int turn) const {
        const char* from = address(m, step) + gate_in_turn(turn) * m.gate;
        if (is_on_line && gate_in_turn(turn) < 3)
            start_copy(room(threadIdx.x, 16) + slot + 512 * turn, from - ((unsigned long long)from & 15));
    }
    DEVICE float read_gate(int slot, const Maps& m, int step, int k) const {
        unsigned at = room(threadIdx.x & -p.slab | k & p.slab - 1, 16) + slot + 512 * (p.slab == 1 ? k : k == p.slab);
        at += (unsigned long long)(address(m, step) + k * m.gate) & 15;
        return SIZE == 4 ? __int_as_float(load_word(at)) : widened<TYPE>(load_half(at));
    }

    static DEVICE unsigned burst_at(int slot, int burst, int thread) {
        if (WAY == ROWS) return slot + room(thread, SIZE) + 512 * burst;
        return slot + room(thread, 16) + (unsigned)thread % BURSTS * (512 - 16) + 16 * burst;
    }
    DEVICE Values read(int slot, int burst, int thread = threadIdx.x) const {
        Values v;
        unsigned at = burst_at(slot, burst, thread);
        if (WAY != ROWS) load_words(v.words, at);
        else
            UNROLLED for (int k = 0; k < 4; ++k)
                v.words[k] = SIZE == 4 ? load_word(at + 128 * k)
                                       : pick_bytes(load_half(at + 128 * k), load_half(at + 128 * k + 64), 0x5410);
        return WAY == COLUMNS ? v.mirrored_if(is_reversed) : v;
    }

    // Vectors of COLUMNS cannot start a step early, so the step before the tile comes as a word.
    DEVICE void fetch_earlier(int slot, int word_slot, const Maps& m, int tile) const {
        fetch(slot, m, tile, WAY != COLUMNS);
        if (WAY == COLUMNS && tile > begin) fetch_word(word_slot, m, tile - 1);
    }
    DEVICE Values read_earlier(int slot, int word_slot, int burst, int thread) const {
        Values v = read(slot, burst, thread);
        if (WAY != COLUMNS) return v;
        unsigned word = load_word(burst ? burst_at(slot, burst - 1, thread) + (is_reversed ? 0 : 12) : room(thread, 4) + word_slot);
        return v.delayed(SIZE == 2 && is_reversed ? word << 16 : word);
    }

    // PIXELS go straight out. The others replace what was read, until `flush` stores whole sectors.
    DEVICE void write(int slot, int burst, const Maps& m, int tile, const float* values) const {
        Values v = Values::of(values);
        unsigned at = burst_at(slot, burst, threadIdx.x);
        if (WAY == PIXELS && own.exists) store_settled(address(m, tile), v.words);
        if (WAY == COLUMNS) store_words(at, v.mirrored_if(is_reversed).words);
        UNROLLED for (int k = 0; WAY == ROWS && k < 4; ++k) {
            if (SIZE == 4) store_word(at + 128 * k, v.words[k]);
            else store_half(at + 128 * k, v.words[k]), store_half(at + 128 * k + 64, v.words[k] >> 16);
        }
    }
    DEVICE void flush(int slot, const Maps& m, int tile) const {
        UNROLLED for (int k = 0; WAY != PIXELS && k < BURSTS; ++k) {
            unsigned words[4];
            load_words(words, room(threadIdx.x, 16) + slot + 512 * k);
            if (pieces[k].exists && tile + pieces[k].step < end) store_settled(piece_address(m, k, tile), words);
        }
    }
};

// Passes float32 values to the neighbouring positions, who may read them after the next barrier.
// Beyond the ends of a line they are zeros, which lie at `zeros` from the start of shared memory.
template <class W> struct Exchange {
    static constexpr int WIDTH = W::CHANNELS == 1 ? 4 : 16, PARTS = 4 * W::CHANNELS / WIDTH;
    unsigned places[3];

    DEVICE Exchange(const W& w, int slot, unsigned zeros) {
        UNROLLED for (int k = 0; k < 3; ++k) places[k] = w.exists[k] ? W::room(w.threads[k], WIDTH) + slot : shared_start() + zeros;
        if (threadIdx.x < 4) clear_words(shared_start() + zeros + 32 * WIDTH * threadIdx.x);
    }
    // Single values alternate between two buffers. Vectors have room for one, and wait for its readers.
    static DEVICE int offset(int which, int turn, int part) { return 32 * WIDTH * (WIDTH == 4 ? 2 * which + turn % 2 : PARTS * which + part); }
    DEVICE void await_readers() const { if (WIDTH != 4) __syncthreads(); }

    DEVICE void send(int which, int turn, const float* values) const {
        if (WIDTH == 4) return store_word(places[1] + offset(which, turn, 0), __float_as_int(*values));
        UNROLLED for (int part = 0; part < PARTS; ++part)
            store_words(places[1] + offset(which, turn, part), Vector<FLOAT32>::of(values + 4 * part).words);
    }
    DEVICE void receive(int neighbour, int which, int turn, float* values) const {
        UNROLLED for (int part = 0; part < PARTS; ++part) {
            unsigned words[4], at = places[neighbour] + offset(which, turn, part);
            if (WIDTH == 4) words[0] = load_word(at);
            else load_words(words, at);
            UNROLLED for (int k = 0; k < WIDTH / 4; ++k) values[4 * part + k] = __int_as_float(words[k]);
        }
    }
};
