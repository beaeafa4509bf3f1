/* A linear step for up to eight tokens, at the speed of reading its weights once. Tensor cores multiply each tile by
 * all the tokens together. A block takes some whole panels, and its warps take equal stretches of their tiles, so each
 * reads one unbroken range of memory. For one token, each block norms the input for itself, which saves a kernel. */
#include "runtime/cuda/decode.cuh"
#include "runtime/cuda/linear.cuh"

namespace gk_cuda {
namespace {

constexpr int THREADS = 512, WARPS = THREADS / WARP;

/* A processor takes one block. On sm_90 that leaves half the registers to the next kernel; for later cards the
 * compiler needs more. */
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ == 900
constexpr int RESIDENT_BLOCKS = 2;
#else
[[maybe_unused]] constexpr int RESIDENT_BLOCKS = 1;
#endif

constexpr int MOST_PANELS = 32;
constexpr int STATIC_SHARED_BYTES = 1024;

/* A warp asks the L2 cache for its weights this far ahead. As far from its end it admits the next kernel, whose first
 * requests then keep memory busy while this one finishes. */
constexpr int AHEAD_BYTES = 4608;

/* A warp leaves sums for each panel that it has a part in. Its number plus the panel's is different for each. */
constexpr int SUM_WORDS = (WARPS + MOST_PANELS) * WARP;

struct Stretch {
    uint32_t begin, end; /* Tiles of the matrix. */
    int column;          /* The first one's, in its panel. */
    const uint4 *inputs; /* This lane's first. */
    int stride, planes;
    float4 *sums; /* This lane's, for the first panel. */
};

template <int type> DEVICE_FN void multiply_stretch(const Matrix &matrix, Stretch stretch) {
    constexpr Layout layout = layout_of(type);
    constexpr bool LOADS_AHEAD = layout.words() <= 6 && layout.codes != Codes::CODEBOOK; /* As registers allow. */
    constexpr int TILE_BYTES = layout.own_at(WARP);
    constexpr uint32_t AHEAD = GK_MAX(AHEAD_BYTES / TILE_BYTES, 1);
    float sums[4] = {};
    Packed next;
    if (LOADS_AHEAD)
        load_tile<type>(next, matrix.data, stretch.begin);
#pragma unroll 1
    for (uint32_t tile = stretch.begin; tile < stretch.end;) {
        Packed packed;
        if (LOADS_AHEAD) {
            packed = next;
            load_tile<type>(next, matrix.data, min(tile + 1, stretch.end - 1));
        } else {
            load_tile<type>(packed, matrix.data, tile);
        }
        if (tile + AHEAD < stretch.end)
            prefetch(matrix.data + layout.tile_at(tile + AHEAD), TILE_BYTES);
        else
            admit_next_kernel();
#pragma unroll
        for (int quarter = 0; quarter < 4; quarter++) {
            const int planes = layout.codes == Codes::FLOATS ? stretch.planes : 1;
            uint4 first, second;
            decode_quarter<type>(packed, matrix.codebook, quarter, first, second);
#pragma unroll
            for (int plane = 0; plane < 2 && plane < planes; plane++) {
                uint4 x = stretch.inputs[(4 * (stretch.column * planes + plane) + quarter) * stretch.stride];
                multiply_fragments(sums, first, x.x, x.y);
                multiply_fragments(sums, second, x.z, x.w);
            }
        }
        if (++tile < stretch.end && ++stretch.column < matrix.tiles)
            continue;
        *stretch.sums = {sums[0], sums[1], sums[2], sums[3]};
        sums[0] = sums[1] = sums[2] = sums[3] = 0;
        stretch.sums += WARP;
        stretch.column = 0;
    }
}

/* What a block has to do. It waits in shared memory for the end, since the decoders need all the registers. */
struct Task {
    int part, matrix, first_panel, panels;
    int each; /* Tiles in a warp's stretch. */
    Column columns[FEW_TOKENS];
};

DEVICE_FN void finish_task(const Linear &step, const Task &task, int tokens) {
    const Part &part = step.parts[task.part];
    const int tiles = part.matrix.tiles;
    for (int item = threadIdx.x; item < task.panels * tokens * 8; item += THREADS) {
        int panel = item / 8 / tokens, token = item / 8 % tokens, g = item % 8;
        float total[1][4] = {};
        for (int warp = panel * tiles / task.each; warp * task.each < (panel + 1) * tiles; warp++) {
            const float *own = (float *)(dynamic_shared() + (warp + panel) * WARP + 4 * g + token / 2) + token % 2;
            total[0][0] += own[0], total[0][2] += own[2];
        }
        finish<1>(step, part, task.matrix, task.first_panel + panel, g, total,
                  [&](int) { return task.columns[token]; });
    }
}

/* With `tokens` of 1, the grid's second dimension counts jobs. With more, narrow_few has prepared them. */
__global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    matvec_kernel(const __grid_constant__ Linear step, const __grid_constant__ Shares shares, Operands io,
                  LinearScratch scratch, int tokens) {
    __shared__ Task task;
    int block = blockIdx.x, part = shares.find(block), warp = warp_index(), lane = lane_index();
    const Matrix &matrix = step.parts[part].matrix;
    int most = divide_up(matrix.panels, shares.blocks[part]), panels = min(most, matrix.panels - block * most);
    int each = divide_up(panels * matrix.tiles, WARPS);
    if (step.stack.routed)
        await_previous_kernel();
    int chosen = matrix_of(step, io, blockIdx.y);
    uint32_t origin = ((uint32_t)chosen * matrix.panels + block * most) * matrix.tiles;
    uint32_t begin = origin + warp * each, end = origin + min((warp + 1) * each, panels * matrix.tiles);
    if (begin < end)
        prefetch(matrix.data + matrix.layout.tile_at(begin),
                 (int)min(matrix.layout.tile_at(end) - matrix.layout.tile_at(begin), (size_t)AHEAD_BYTES));
    if (warp == 0 && tokens == 1 && step.norm.gain && blockIdx.x == 0)
        prefetch(step.norm.gain, step.cols * sizeof(float));
    if (threadIdx.x == 0)
        task.part = part, task.matrix = chosen, task.first_panel = block * most, task.panels = panels, task.each = each;
    uint4 *staged = dynamic_shared() + SUM_WORDS;
    const Stretch stretch = {begin,
                             end,
                             warp * each % matrix.tiles,
                             (tokens == 1 ? staged : scratch.inputs) + min(lane / 4, tokens - 1) * 4 + lane % 4,
                             4 * tokens,
                             step.planes,
                             (float4 *)dynamic_shared() + (warp + warp * each / matrix.tiles) * WARP + lane};
    await_previous_kernel();

    if (tokens == 1) {
        NarrowRow row(step, input_of(step, io, blockIdx.y));
        row.write([&](int piece, uint4 halves, bool exists) {
            if (exists)
                staged[piece] = halves;
        });
        if (threadIdx.x == 0)
            task.columns[0] = {output_of(step, io, blockIdx.y), row.scale};
        __syncthreads();
    } else if ((int)threadIdx.x < tokens) {
        task.columns[threadIdx.x] = scratch.columns[threadIdx.x];
    }
    if (begin < end)
        with_type(matrix.type, [&](auto type) { multiply_stretch<type.id>(matrix, stretch); });
    admit_next_kernel();
    __syncthreads();
    finish_task(step, task, tokens);
}

size_t shared_bytes(const Linear &step, int tokens) {
    return (SUM_WORDS + (tokens == 1 ? step.input_tiles() * PIECES : 0)) * sizeof(uint4);
}

/* Gives the parts about `blocks` in all, so that the block with the most bytes has as few as it can. */
Shares share_out(const Linear &step, int blocks) {
    int panels = 0;
    size_t bytes = 0, panel_bytes[3], smallest = SIZE_MAX;
    for (int i = 0; i < step.part_count; i++) {
        const Matrix &matrix = step.parts[i].matrix;
        panel_bytes[i] = matrix.layout.tile_at(matrix.tiles);
        smallest = GK_MIN(smallest, panel_bytes[i]);
        panels += matrix.panels, bytes += matrix.panels * panel_bytes[i];
    }
    blocks *= divide_up(divide_up(panels, MOST_PANELS * 3 / 4) + step.part_count, blocks);
    for (size_t allowed = bytes / blocks;; allowed += smallest / 4) {
        Shares shares = {};
        bool can_grow = false;
        for (int i = 0; i < step.part_count; i++) {
            int most = (int)GK_MIN(GK_MAX(allowed / panel_bytes[i], 1), MOST_PANELS);
            shares.blocks[i] = divide_up(step.parts[i].matrix.panels, most);
            can_grow |= most < MOST_PANELS;
        }
        if ((int)shares.total() <= blocks || !can_grow)
            return shares;
    }
}

} // namespace

bool matvec_fits(const Card &card, const Linear &step) {
    return shared_bytes(step, 1) + STATIC_SHARED_BYTES <= card.shared_limit;
}

void matvec(Queue &queue, const Linear &step, const Operands &io, const LinearScratch &scratch) {
    bool together = step.stack.matrices == 1 && step.stack.uses == 1 && io.tokens > 1;
    int tokens = together ? io.tokens : 1, jobs = together ? 1 : io.tokens * step.stack.uses;
    if (together)
        narrow_few(queue, step, io, scratch);
    Shares shares = share_out(step, GK_MAX(queue.card.processors / jobs, 1));
    queue.launch(matvec_kernel, {dim3(shares.total(), jobs), THREADS, shared_bytes(step, tokens)}, step, shares, io,
                 scratch, tokens);
}

} // namespace gk_cuda
