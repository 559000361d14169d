// Some rows of a matrix times a vector, with the norm before it and the gate or residual after.

// Pages go by matrix, then by rows, then along those rows.
template <class Format> struct Product {
    int first, count, columns, padded, line_bytes, chunks, pages_each, matrices;
    unsigned inverse;

    DEVICE Product(Task task) : first(task[FIRST]), count(task[COUNT]), columns(task[COLUMNS]), matrices(task[MATRICES]) {
        padded = (columns + Format::PADDING - 1) / Format::PADDING * Format::PADDING;
        line_bytes = Format::line_bytes(padded);
        chunks = (line_bytes + Format::CHUNK_BYTES - 1) / Format::CHUNK_BYTES;
        pages_each = (count + Format::ROWS - 1) / Format::ROWS * chunks;
        inverse = ((1 << 20) + chunks - 1) / chunks;
    }
    // A task has at most 2^10 pages, so this divides exactly.
    DEVICE unsigned rows_of(unsigned page) const { return page * inverse >> 20; }
    DEVICE unsigned chunk_of(unsigned page) const { return page - rows_of(page) * chunks; }
    DEVICE int bytes_of(int chunk) const { return least(Format::CHUNK_BYTES, line_bytes - chunk * Format::CHUNK_BYTES); }

    DEVICE void load(Loader& loader, Task task) const {
        constexpr int LINE_ROWS = Format::ROWS / Format::LINES;
        long long skipped = (long long)(first / LINE_ROWS) * line_bytes;
        const char *one = task.pointer<const char>(WEIGHT) + skipped, *other = task.pointer<const char>(WEIGHT + 2) + skipped;
        unsigned last = (count - 1) / LINE_ROWS * line_bytes;
        loader.each_of(matrices * pages_each, [&](int index) {
            unsigned within = index < pages_each ? index : index - pages_each, chunk = chunk_of(within);
            unsigned line = rows_of(within) * Format::LINES * line_bytes;
            const char* from = (index < pages_each ? one : other) + chunk * Format::CHUNK_BYTES;
            // Past the last line, that one again.
            auto piece = [&](int at) { return from + (unsigned)least(line + at * line_bytes, last); };
            loader.fill<Format::LINES, Format::CHUNK_BYTES>(bytes_of(chunk), piece);
        });
    }

    static DEVICE unsigned input_start() { return scratch_start() + 4 * MOST_SUMS; }

    // A thread has four columns in each turn.
    template <int TURNS> DEVICE void read(float (*x)[4], const float* source, int column) const {
        UNROLLED for (int turn = 0; turn < TURNS; ++turn, column += 4 * THREADS) {
            x[turn][0] = x[turn][1] = x[turn][2] = x[turn][3] = 0;
            if (column < columns) load_coherent(x[turn], source + column);
        }
    }
    template <int TURNS> DEVICE void write(float (*x)[4], int column) const {
        UNROLLED for (int turn = 0; turn < TURNS; ++turn, column += 4 * THREADS)
            Format::stage(input_start(), padded, column, x[turn]);
    }

    DEVICE void stage_plain(Worker& worker, const Step& step, Task task, const float* source) const {
        constexpr int TURNS = 8;
        worker.await_inputs(step, task);
        for (int column = 4 * threadIdx.x; column < padded; column += 4 * THREADS * TURNS) {
            float x[TURNS][4];
            read<TURNS>(x, source, column), write<TURNS / 2>(x, column);
            if (int later = column + 2 * THREADS * TURNS; later < padded) write<TURNS / 2>(x + TURNS / 2, later);
        }
    }

    DEVICE void stage_normed(Worker& worker, const Step& step, Task task, const float* source, const unsigned* gain) const {
        constexpr int TURNS = (HIDDEN + 4 * THREADS - 1) / (4 * THREADS);
        unsigned gains[TURNS][2];
        UNROLLED for (int turn = 0; turn < TURNS; ++turn)
            UNROLLED for (int at = 0; at < 2; ++at)
                gains[turn][at] = load_constant(gain + least(2 * (threadIdx.x + turn * THREADS) + at, HIDDEN / 2 - 1));
        worker.await_inputs(step, task);
        float x[TURNS][4], squares = 0;
        read<TURNS>(x, source, 4 * threadIdx.x);
        UNROLLED for (int at = 0; at < 4 * TURNS; ++at) squares += x[at / 4][at % 4] * x[at / 4][at % 4];
        squares = total<32>(squares);
        if (lane() == 0) store_float(squares_start() + 4 * worker.warp, squares);
        sync_workers();
        squares = 0;
        UNROLLED for (int warp = 0; warp < WARPS; ++warp) squares += load_float(squares_start() + 4 * warp);
        float factor = rsqrtf(squares * (1.0f / HIDDEN) + EPSILON);
        UNROLLED for (int at = 0; at < 4 * TURNS; ++at)
            x[at / 4][at % 4] *= factor * widened<TYPE>(gains[at / 4][at / 2 % 2] >> at % 2 * 16);
        write<TURNS>(x, 4 * threadIdx.x);
    }

    // In a fixed order, so that results repeat.
    DEVICE float sum_of_row(int matrix) const {
        int page = matrix * pages_each + threadIdx.x / Format::ROWS * chunks;
        unsigned from = scratch_start() + 4 * (page * Format::ROWS + threadIdx.x % Format::ROWS);
        float sum = 0;
        _Pragma("unroll 4") for (int chunk = 0; chunk < chunks; ++chunk) sum += load_float(from + 4 * Format::ROWS * chunk);
        return sum;
    }

    DEVICE void compute(Worker& worker, const Step& step, Task task) const {
        int row = first + least(threadIdx.x, count - 1), residual = task[SECOND_SOURCE];
        unsigned scales[2], biases[2];
        UNROLLED for (int at = 0; at < 2; ++at) {
            auto scale = task.pointer<const unsigned>(SCALES + 2 * at);
            auto bias = task.pointer<const unsigned short>(BIAS + 2 * at);
            scales[at] = scale ? load_constant(scale + row) : bits_of(1.0f), biases[at] = bias ? load_constant(bias + row) : 0;
        }
        const float* source = step.arena + task[SOURCE];
        float* target = step.arena + task[TARGET];
        if (auto gain = task.pointer<const unsigned>(GAIN)) stage_normed(worker, step, task, source, gain);
        else stage_plain(worker, step, task, source);
        float before = residual < 0 ? 0 : load_coherent(step.arena + residual + row);
        sync_workers();

        worker.use_each_of(matrices * pages_each, [&](unsigned index, unsigned page) {
            int chunk = chunk_of(index);
            Format::multiply(scratch_start() + 4 * Format::ROWS * index, page, bytes_of(chunk), input_start(), padded, chunk);
        });
        sync_workers();

        if (threadIdx.x >= count) return;
        auto result = [&](int at) { return sum_of_row(at) * __int_as_float(scales[at]) + widened<TYPE>(biases[at]); };
        float y = result(0);
        if (matrices == 2) y = y / (1 + fast_exp2(-LOG2_E * y)) * result(1);
        target[row] = before + y;
    }
};
