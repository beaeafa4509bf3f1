/* A linear step for up to eight tokens, at the speed of reading its weights once. Tensor cores multiply each tile by
 * all the tokens together. A block takes some whole panels, and its warps take equal stretches of their tiles, so each
 * reads one unbroken range of memory. For one token, each block norms the input for itself, which saves a kernel. */
#include "runtime/cuda/decode.cuh"
#include "runtime/cuda/linear.cuh"

namespace gk_cuda {
namespace {

/* Two blocks fill a processor's registers. Where kernels overlap, the second place is left to the next kernel. */
constexpr int THREADS = 512, WARPS = THREADS / WARP, BLOCKS_PER_PROCESSOR = 2;
constexpr int MOST_PANELS = 32;
constexpr int STATIC_SHARED_BYTES = 1024;

struct Tuning { // TUNE
    int ahead, first, admit, bulk, late;
};

/* A warp leaves sums for each panel that it has a part in. Its number plus the panel's is different for each. */
COMMON_FN int sum_floats(int tokens) {
    return (WARPS + MOST_PANELS) * tokens * PANEL;
}

struct Stretch {
    uint32_t begin, end; /* Tiles of the matrix. */
    const uint4 *inputs; /* This lane's first. */
    int tokens, planes;
    float *sums; /* For its first panel, as [token][row]. */
};

template <int type> DEVICE_FN void multiply_stretch(const Matrix &matrix, Stretch stretch, const Tuning &tuning) {
    constexpr Layout layout = layout_of(type);
    constexpr bool LOADS_AHEAD = layout.words() <= 6 && layout.codes != Codes::CODEBOOK; /* As registers allow. */
    constexpr int TILE_BYTES = (int)layout.tile_at(2) / 2;
    const uint32_t ahead = tuning.ahead / TILE_BYTES;
    const int lane = lane_index(), stride = 4 * stretch.tokens;
    int column = stretch.begin % matrix.tiles;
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
        if (ahead && tile + ahead < stretch.end) {
            if (!tuning.bulk)
                prefetch(matrix.data + layout.tile_at(tile + ahead), TILE_BYTES);
            else if (lane == 0)
                prefetch_bulk(matrix.data + layout.tile_at(tile + ahead), TILE_BYTES);
        }
        if ((stretch.end - tile) * TILE_BYTES <= (uint32_t)tuning.admit)
            admit_next_kernel();
#pragma unroll
        for (int quarter = 0; quarter < 4; quarter++) {
            const int planes = layout.codes == Codes::FLOATS ? stretch.planes : 1;
            uint4 first, second;
            decode_quarter<type>(packed, matrix.codebook, quarter, first, second);
#pragma unroll
            for (int plane = 0; plane < 2 && plane < planes; plane++) {
                uint4 x = stretch.inputs[(4 * (column * planes + plane) + quarter) * stride];
                multiply_fragments(sums, first, x.x, x.y);
                multiply_fragments(sums, second, x.z, x.w);
            }
        }
        if (++tile < stretch.end && ++column < matrix.tiles)
            continue;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            if (int token = lane % 4 * 2 + i % 2; token < stretch.tokens)
                stretch.sums[token * PANEL + i / 2 * 8 + lane / 4] = sums[i];
            sums[i] = 0;
        }
        stretch.sums += stretch.tokens * PANEL;
        column = 0;
    }
}

/* With `tokens` of 1, the grid's second dimension counts jobs. With more, narrow_few has prepared them. */
__global__ void __launch_bounds__(THREADS, BLOCKS_PER_PROCESSOR)
    matvec_kernel(const __grid_constant__ Linear step, const __grid_constant__ Shares shares, Operands io,
                  LinearScratch scratch, int tokens, const __grid_constant__ Tuning tuning) {
    __shared__ Column columns[FEW_TOKENS];
    int block = blockIdx.x, which = shares.find(block), warp = warp_index(), lane = lane_index();
    const Part &part = step.parts[which];
    const Matrix &matrix = part.matrix;
    int most = divide_up(matrix.panels, shares.blocks[which]), first_panel = block * most;
    int panels = min(most, matrix.panels - first_panel), each = divide_up(panels * matrix.tiles, WARPS);
    if (step.stack.routed)
        await_previous_kernel();
    int chosen = matrix_of(step, io, blockIdx.y);
    uint32_t origin = ((uint32_t)chosen * matrix.panels + first_panel) * matrix.tiles;
    uint32_t begin = origin + warp * each, end = origin + min((warp + 1) * each, panels * matrix.tiles);
    auto fetch = [&](int from, int to) {
        size_t start = matrix.layout.tile_at(begin);
        int bytes = min((int)(matrix.layout.tile_at(end) - start), to) - from;
        if (begin >= end || bytes <= 0)
            return;
        if (!tuning.bulk)
            prefetch(matrix.data + start + from, bytes);
        else if (lane == 0)
            prefetch_bulk(matrix.data + start + from, bytes);
    };
    fetch(0, tuning.first);
    if (warp == 0 && tokens == 1 && step.norm.gain && blockIdx.x == 0)
        prefetch(step.norm.gain, step.cols * sizeof(float));
    await_previous_kernel();
    if (tuning.admit < 0)
        admit_next_kernel();
    fetch(tuning.first, tuning.late);

    float *sums = (float *)dynamic_shared();
    uint4 *staged = (uint4 *)(sums + sum_floats(1));
    if (tokens == 1) {
        NarrowRow row(step, input_of(step, io, blockIdx.y));
        row.write([&](int piece, uint4 halves, bool exists) {
            if (exists)
                staged[piece] = halves;
        });
        if (threadIdx.x == 0)
            columns[0] = {output_of(step, io, blockIdx.y), row.scale};
        __syncthreads();
    } else if ((int)threadIdx.x < tokens) {
        columns[threadIdx.x] = scratch.columns[threadIdx.x];
    }
    if (begin < end) {
        const uint4 *inputs = (tokens == 1 ? staged : scratch.inputs) + min(lane / 4, tokens - 1) * 4 + lane % 4;
        Stretch stretch = {begin,  end,         inputs,
                           tokens, step.planes, sums + (warp + warp * each / matrix.tiles) * tokens * PANEL};
        with_type(matrix.type, [&](auto type) { multiply_stretch<type.id>(matrix, stretch, tuning); });
    }
    admit_next_kernel();
    __syncthreads();

    for (int item = threadIdx.x; item < panels * tokens * 8; item += THREADS) {
        int panel = item / 8 / tokens, token = item / 8 % tokens, g = item % 8;
        float total[1][4] = {};
        for (int from = panel * matrix.tiles / each; from * each < (panel + 1) * matrix.tiles; from++) {
            const float *own = sums + ((from + panel) * tokens + token) * PANEL + g;
            total[0][0] += own[0], total[0][2] += own[8];
        }
        finish<1>(step, part, chosen, first_panel + panel, g, total, [&](int) { return columns[token]; });
    }
}

size_t shared_bytes(const Linear &step, int tokens) {
    return sum_floats(tokens) * sizeof(float) + (tokens == 1 ? step.input_tiles() * PIECES * sizeof(uint4) : 0);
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
    int places = queue.card.processors * TUNE("BLOCKS", queue.card.may_overlap ? 1 : BLOCKS_PER_PROCESSOR);
    Shares shares = share_out(step, GK_MAX(places / jobs, 1));
    Tuning tuning = {TUNE("AHEAD", 4608), TUNE("FIRST", 4608), TUNE("ADMIT", 4608), TUNE("BULK", 1), TUNE("LATE", 0)};
    queue.launch(matvec_kernel, {dim3(shares.total(), jobs), THREADS, shared_bytes(step, tokens)}, step, shares, io,
                 scratch, tokens, tuning);
}

} // namespace gk_cuda
