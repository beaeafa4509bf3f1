/* Norms the inputs of a linear step and writes them as F16, in the order that its kernel reads them. Jobs of a stack
 * are first sorted by their matrix, so that each expert's weights are read once for many tokens. */
#include "runtime/cuda/linear.cuh"

namespace gk_cuda {
namespace {

constexpr int THREADS = 512, SLOT_MULTIPLE = 8;

/* One block. The order within a matrix is left to chance, since no job's result depends on its slot. */
__global__ void __launch_bounds__(THREADS) sort_jobs(const __grid_constant__ Linear step, Operands io,
                                                     LinearScratch scratch, int longest_group, int group_limit) {
    int matrices = step.stack.matrices, jobs = io.tokens * step.stack.uses;
    int *counts = (int *)dynamic_shared(), *firsts = counts + matrices;
    for (int i = threadIdx.x; i < matrices; i += THREADS)
        counts[i] = 0;
    take_turn();
    for (int i = threadIdx.x; i < group_limit; i += THREADS)
        scratch.groups[i] = {};
    __syncthreads();
#pragma unroll 4
    for (int job = threadIdx.x; job < jobs; job += THREADS)
        atomicAdd(counts + matrix_of(step, io, job), 1);
    __syncthreads();
    for (int matrix = threadIdx.x; matrix < matrices; matrix += THREADS) {
        int first = 0, group = 0, shift = __ffs(longest_group) - 1;
        for (int i = 0; i < matrix; i++)
            first += round_up(counts[i], SLOT_MULTIPLE), group += (counts[i] + longest_group - 1) >> shift;
        firsts[matrix] = first;
        for (int done = 0; done < counts[matrix]; done += longest_group)
            scratch.groups[group++] = {matrix, first + done, min(longest_group, counts[matrix] - done)};
    }
    __syncthreads();
#pragma unroll 4
    for (int job = threadIdx.x; job < jobs; job += THREADS)
        scratch.slots[job] = atomicAdd(firsts + matrix_of(step, io, job), 1);
}

/* Lane t of each four gets word t of all four. */
DEVICE_FN uint4 transpose_words(uint4 x) {
    auto trade = [](uint32_t &low, uint32_t &high, int distance) {
        bool is_upper = lane_index() & distance;
        uint32_t other = __shfl_xor_sync(ALL_LANES, is_upper ? low : high, distance);
        low = is_upper ? other : low, high = is_upper ? high : other;
    };
    trade(x.x, x.y, 1), trade(x.z, x.w, 1), trade(x.x, x.z, 2), trade(x.y, x.w, 2);
    return x;
}

/* One block per job. `slots` is 0 for matvec's order. */
__global__ void __launch_bounds__(THREADS, 2)
    narrow_kernel(const __grid_constant__ Linear step, Operands io, LinearScratch scratch, int slots) {
    take_turn();
    int job = blockIdx.x, slot = step.stack.matrices > 1 ? scratch.slots[job] : job;
    NarrowRow row(step, input_of(step, io, job));
    if (threadIdx.x == 0)
        scratch.columns[slot] = {output_of(step, io, job), row.scale};
    row.write([&](int piece, uint4 halves, bool exists) {
        if (slots)
            halves = transpose_words(halves);
        if (exists)
            scratch.inputs[slots ? many_input_index(piece, slot, slots) : few_input_index(piece, job, gridDim.x)] =
                halves;
    });
}

void narrow(Queue &queue, const Linear &step, const Operands &io, const LinearScratch &scratch, int slots, int most) {
    int threads = GK_MIN(round_up(divide_up(divide_up(step.cols, TILE) * PIECES, most), WARP), THREADS);
    queue.launch(narrow_kernel, {(unsigned)(io.tokens * step.stack.uses), threads}, step, io, scratch, slots);
}

} // namespace

int slots_needed(const Linear &step, int tokens) {
    int jobs = tokens * step.stack.uses;
    return round_up(jobs + (GK_MIN(step.stack.matrices, jobs) - 1) * (SLOT_MULTIPLE - 1), SLOT_MULTIPLE);
}

int groups_needed(const Linear &step, int tokens, int longest_group) {
    int jobs = tokens * step.stack.uses, used = GK_MIN(step.stack.matrices, jobs);
    return used + (jobs - used) / longest_group;
}

void narrow_few(Queue &queue, const Linear &step, const Operands &io, const LinearScratch &scratch) {
    narrow(queue, step, io, scratch, 0, 1);
}

void narrow_many(Queue &queue, const Linear &step, const Operands &io, const LinearScratch &scratch,
                 int longest_group) {
    if (step.stack.matrices > 1)
        queue.launch(sort_jobs, {1, THREADS, 2 * step.stack.matrices * sizeof(int)}, step, io, scratch, longest_group,
                     groups_needed(step, io.tokens, longest_group));
    /* With several pieces to a thread, the blocks of a batch all fit on the card at once. */
    narrow(queue, step, io, scratch, slots_needed(step, io.tokens), 2);
}

} // namespace gk_cuda
