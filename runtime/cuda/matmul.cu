/* A linear step for many tokens. A block multiplies eight panels, one for each warp, by a group of up to N jobs.
 * Weights go from memory through registers to the tensor cores, decoded on the way, so none is ever written out as F16.
 * Only the inputs pass through shared memory, a tile's worth to a stage. */
#include "runtime/cuda/decode.cuh"
#include "runtime/cuda/hopper.cuh"
#include "runtime/cuda/linear.cuh"

namespace gk_cuda {
namespace {

constexpr int WARPS = 8, THREADS = WARPS * WARP, LONGEST_GROUP = 256, MOST_STAGES = 4;
constexpr int STATIC_SHARED_BYTES = 5 << 10;

constexpr int AHEAD = 3; /* Tiles that a warp has asked the L2 cache for. */

/* A group's inputs in global memory. */
struct Inputs {
    const uint4 *first;
    size_t half_stride;
    int words; /* In half a tile. */
    int tiles;

    DEVICE_FN const uint4 *half(int tile, int which) const {
        return first + (2 * tile + which) * half_stride;
    }
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

/* The copy engine fills the stages, and the warp that is last to leave one refills it. The two groups of four warps
 * take turns at the tensor cores, so that one decodes while the other multiplies. */
template <int N> class Pipeline {
  public:
    DEVICE_FN Pipeline(const Inputs &inputs_, int stages_) : inputs(inputs_), stages(stages_), group(warp_index() / 4) {
        __shared__ uint64_t all_filled[MOST_STAGES];
        __shared__ unsigned all_left[MOST_STAGES];
        filled = all_filled, left = all_left;
        for (int i = 0; threadIdx.x == 0 && i < min(stages, inputs.tiles); i++) {
            create_barrier(filled + i);
            left[i] = 0;
            fill(i, i);
        }
        __syncthreads();
        if (group == 1)
            give_turn(0);
    }

    DEVICE_FN void multiply(int tile, const uint4 (&weights)[8], float (&sums)[N / 8][4]) {
        uint32_t start = shared_address(dynamic_shared()) + stage * N * TILE * 2;
        await_phase(filled + stage, parity);
        await_turn(group);
        begin_group_products();
#pragma unroll
        for (int k = 0; k < 8; k++)
#pragma unroll
            for (int n = 0; n < N; n += 64)
                start_group_product(sums + n / 8, weights[k], start + (k / 4 * N + n) * TILE + k % 4 * 32);
        commit_group_products();
        if (group == 0 || tile + 1 < inputs.tiles)
            give_turn(1 - group);
        await_group_products(sums);
        if (lane_index() == 0 && tile + stages < inputs.tiles && atomicAdd(left + stage, 1) % WARPS == WARPS - 1)
            fill(stage, tile + stages);
        __syncwarp();
        if (++stage == stages)
            stage = 0, parity ^= 1;
    }

  private:
    DEVICE_FN void fill(int into, int tile) {
        announce_bytes(filled + into, 2 * inputs.words * sizeof(uint4));
        for (int half = 0; half < 2; half++)
            start_bulk_copy(dynamic_shared() + (2 * into + half) * N * HALF_TILE_WORDS, inputs.half(tile, half),
                            inputs.words * sizeof(uint4), filled + into);
    }

    const Inputs inputs;
    const int stages, group;
    uint64_t *filled;
    unsigned *left;
    int stage = 0, parity = 0;
};

#else

/* All threads fill one of two stages while they multiply by the other. */
template <int N> class Pipeline {
  public:
    DEVICE_FN Pipeline(const Inputs &inputs_, int) : inputs(inputs_) {
        fill(0);
    }

    DEVICE_FN void multiply(int tile, const uint4 (&weights)[8], float (&sums)[N / 8][4]) {
        await_copies();
        __syncthreads();
        if (tile + 1 < inputs.tiles)
            fill(tile + 1);
        int lane = lane_index();
#pragma unroll
        for (int n = 0; n < N; n += 32) {
            if (n * HALF_TILE_WORDS >= inputs.words)
                break;
#pragma unroll
            for (int i = 0; i < 16; i++) {
                int k = i / 2, first = n + i % 2 * 16;
                uint32_t b[4];
                load_fragments<false>(
                    b, stage(tile) + many_input_index(2 * k + lane / 8 % 2, first + lane / 16 * 8 + lane % 8, N));
                multiply_fragments(sums[first / 8], weights[k], b[0], b[1]);
                multiply_fragments(sums[first / 8 + 1], weights[k], b[2], b[3]);
            }
        }
    }

  private:
    static DEVICE_FN uint4 *stage(int tile) {
        return dynamic_shared() + tile % 2 * N * PIECES;
    }
    DEVICE_FN void fill(int tile) {
        for (int i = threadIdx.x; i < inputs.words; i += THREADS)
            for (int half = 0; half < 2; half++)
                start_copy(stage(tile) + half * N * HALF_TILE_WORDS + i, inputs.half(tile, half) + i);
    }

    const Inputs inputs;
};

#endif

/* Blocks with the shortest groups that share a processor. sm_75 has shared memory for only one. */
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
constexpr int SHORT_BLOCKS = 1;
#else
[[maybe_unused]] constexpr int SHORT_BLOCKS = 2;
#endif

/* Whether there are registers for the next tile while one is multiplied. */
COMMON_FN bool loads_ahead(int type, int n) {
    return layout_of(type).words() <= (n == SHORTEST_GROUP ? 8 : 16);
}

/* The grid is groups by blocks of panels, so that blocks which share weights run together. */
template <int N>
__global__ void __launch_bounds__(THREADS, N == SHORTEST_GROUP ? SHORT_BLOCKS : 1)
    matmul_kernel(const __grid_constant__ Linear step, Shares shares, LinearScratch scratch, int jobs, int slots,
                  int stages) {
    __shared__ __align__(16) Column columns[N];
    __shared__ int kept[3]; /* For the end, since until then the decoders need all the registers. */
    int block = blockIdx.y, part = shares.find(block);
    const Matrix &matrix = step.parts[part].matrix;
    take_turn();
    Group group = {0, (int)blockIdx.x * N, min(N, jobs - (int)blockIdx.x * N)};
    if (step.stack.matrices > 1)
        group = scratch.groups[blockIdx.x];
    if (group.count == 0)
        return;

    /* A warp past the last panel repeats it, and finds no rows to finish. */
    int panel = block * WARPS + warp_index();
    uint32_t origin = ((uint32_t)group.matrix * matrix.panels + min(panel, matrix.panels - 1)) * matrix.tiles;
    Packed packed = {};
    with_type(matrix.type, [&](auto type) {
        if (loads_ahead(type.id, N))
            load_tile<type.id>(packed, matrix.data, origin);
    });
    prefetch(matrix.data + matrix.layout.tile_at(origin), (int)matrix.layout.tile_at(min(AHEAD, matrix.tiles)));
    if ((int)threadIdx.x < N)
        columns[threadIdx.x] = (int)threadIdx.x < group.count ? scratch.columns[group.first + threadIdx.x] : Column{};
    if (threadIdx.x == 0)
        kept[0] = part, kept[1] = group.matrix, kept[2] = block * WARPS;
    Pipeline<N> pipeline({scratch.inputs + (size_t)group.first * HALF_TILE_WORDS, (size_t)slots * HALF_TILE_WORDS,
                          group.count * HALF_TILE_WORDS, step.input_tiles()},
                         stages);
    float sums[N / 8][4] = {};
#pragma unroll 1
    for (int tile = 0; tile < matrix.tiles; tile++) {
        uint4 weights[8];
        with_type(matrix.type, [&](auto type) {
            Packed late;
            if (!loads_ahead(type.id, N))
                load_tile<type.id>(late, matrix.data, origin + tile);
#pragma unroll
            for (int quarter = 0; quarter < 4; quarter++)
                decode_quarter<type.id>(loads_ahead(type.id, N) ? packed : late, matrix.codebook, quarter,
                                        weights[2 * quarter], weights[2 * quarter + 1]);
            if (loads_ahead(type.id, N))
                load_tile<type.id>(packed, matrix.data, origin + min(tile + 1, matrix.tiles - 1));
        });
        if (tile + AHEAD < matrix.tiles)
            prefetch(matrix.data + matrix.layout.tile_at(origin + tile + AHEAD), matrix.layout.own_at(WARP));
#pragma unroll 1
        for (int plane = 0; plane < step.planes; plane++)
            pipeline.multiply(tile * step.planes + plane, weights, sums);
    }
    int lane = opaque(threadIdx.x) % WARP;
    finish<N / 4>(step, step.parts[kept[0]], kept[1], kept[2] + threadIdx.x / WARP, lane / 4, sums,
                  [&](int i) { return columns[i / 2 * 8 + lane % 4 * 2 + i % 2]; });
}

int stage_bytes(int longest_group) {
    return longest_group * TILE * sizeof(__half);
}

/* Long groups decode each weight less often, but short ones fill the card's last wave of blocks better. */
int choose_group(const Card &card, const Linear &step, int tokens, int row_blocks) {
    int jobs = tokens * step.stack.uses, used = GK_MIN(step.stack.matrices, jobs);
    const int DECODING_COST = 32; /* In jobs. */
    int best = SHORTEST_GROUP;
    int64_t least = INT64_MAX;
    for (int n = best; n <= LONGEST_GROUP && 2 * stage_bytes(n) + STATIC_SHARED_BYTES <= (int)card.shared_limit;
         n *= 2) {
        int64_t blocks = (int64_t)row_blocks * used * divide_up(divide_up(jobs, used), n);
        int64_t cost = (blocks + card.processors - 1) / card.processors * (n + DECODING_COST);
        if (cost < least)
            best = n, least = cost;
    }
    return best;
}

} // namespace

void matmul(Queue &queue, const Linear &step, const Operands &io, const LinearScratch &scratch) {
    Shares shares = {};
    for (int i = 0; i < step.part_count; i++)
        shares.blocks[i] = divide_up(step.parts[i].matrix.panels, WARPS);
    int n = choose_group(queue.card, step, io.tokens, shares.total());
    int room = (int)queue.card.shared_limit / (n == SHORTEST_GROUP ? 2 : 1) - STATIC_SHARED_BYTES;
    int stages = queue.card.generation == 90 ? GK_MAX(GK_MIN(room / stage_bytes(n), MOST_STAGES), 2) : 2;
    narrow_many(queue, step, io, scratch, n);
    auto kernel = n == 64 ? matmul_kernel<64> : n == 128 ? matmul_kernel<128> : matmul_kernel<256>;
    queue.launch(
        kernel,
        {dim3(groups_needed(step, io.tokens, n), shares.total()), THREADS, (size_t)stages * stage_bytes(n), true}, step,
        shares, scratch, io.tokens * step.stack.uses, slots_needed(step, io.tokens), stages);
}

} // namespace gk_cuda
