// A block runs a stretch of its queue: all of it in the persistent runtime, or one stage's tasks in
// a kernel of the graph. Its loaders go through the same tasks ahead of its workers.

DEVICE void embed(Worker& worker, const Step& step, Task task) {
    long long token = least(most(step.state[TOKEN], 0), VOCABULARY - 1);
    auto row = task.pointer<const unsigned>(WEIGHT) + token * (HIDDEN / 2);
    float* target = step.arena + task[TARGET];
    worker.await_inputs(step, task);
    _Pragma("unroll 8") for (int at = threadIdx.x; at < HIDDEN / 2; at += THREADS) {
        unsigned pair = row[at];
        target[2 * at] = widened<TYPE>(pair), target[2 * at + 1] = widened<TYPE>(pair >> 16);
    }
}

// The table ends with a spare task, since the next one is always fetched.
template <class Run> DEVICE void each_task(const unsigned* tasks, int begin, int end, Run run) {
    unsigned next = load_constant(tasks + 32 * begin + lane());
    for (int at = begin; at < end; ++at) {
        Task task = {next};
        next = load_constant(tasks + 32 * (at + 1) + lane());
        run(task);
    }
}

DEVICE void run_queue(const unsigned* tasks, const int* begins, const int* ends, Step step, int context) {
    if (!PERSISTENT) release_next_kernel();
    int begin = begins[blockIdx.x], end = ends[blockIdx.x], warp = from_lane(threadIdx.x / 32, 0);
    if (begin == end) return;
    step.position = least(most(step.state[POSITION], 0), context - 1);
    if (threadIdx.x < PAGES) {
        barrier_init(shared_start() + 16 * threadIdx.x, FILLERS), barrier_init(shared_start() + 16 * threadIdx.x + 8, 1);
        publish_shared();
    }
    __syncthreads();

    if (warp >= WARPS) {
        Loader loader(warp - WARPS);
        return each_task(tasks, begin, end, [&](Task task) {
            int kind = task[KIND];
            if (kind == PRODUCT) Product<LayerWeights>(task).load(loader, task);
            else if (HEAD_DIFFERS && kind == HEAD_PRODUCT) Product<HeadWeights>(task).load(loader, task);
            else if (kind == ATTENTION) Attention(task, step.position).load(loader);
        });
    }
    Worker worker(warp);
    each_task(tasks, begin, end, [&](Task task) {
        int kind = task[KIND], signal = task[SIGNAL];
        if (kind == PRODUCT) Product<LayerWeights>(task).compute(worker, step, task);
        else if (HEAD_DIFFERS && kind == HEAD_PRODUCT) Product<HeadWeights>(task).compute(worker, step, task);
        else if (kind == ATTENTION) Attention(task, step.position).compute(worker, step, task);
        else if (kind == MERGE) merge(worker, step, task);
        else embed(worker, step, task);
        worker.finish(step, signal);
    });
}
