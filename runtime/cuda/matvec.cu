/* A whole linear step for one token in one kernel: norm, products, bias and finish. Its speed is that of reading the
 * weights. Each block norms the input for itself into shared memory, and each warp then takes two rows at a time.
 * Quantized rows meet the input as 16-bit integers with a scale per run, which is nearly as exact as floats. */
#include "runtime/cuda/steps.cuh"

namespace gk_cuda {
namespace {

/* Two blocks fill a processor's registers. Where kernels overlap, the second place is left to the next kernel. */
constexpr int THREADS = 512, WARPS = THREADS / WARP, BLOCKS_PER_PROCESSOR = 2;

/* Of each row. With every warp of two kernels that far ahead, half of an H100's L2 cache is in use. */
constexpr int PREFETCH_BYTES = 3072;

/* The input in shared memory, in the forms that the step needs. Lanes read neighboring 16-byte words. */
struct Staged {
    int eights, runs; /* 0 for a form that is absent. */

    COMMON_FN explicit Staged(const Linear &step)
        : eights(step.has_floats ? divide_up(step.cols, 8) : 0), runs(step.has_quantized ? step.cols / RUN : 0) {
    }
    size_t bytes() const {
        return (2 * (size_t)eights + 5 * (size_t)runs) * sizeof(uint4);
    }
    DEVICE_FN float4 &floats(int eight, int which) const {
        return ((float4 *)dynamic_shared())[which * eights + eight];
    }
    DEVICE_FN uint4 &integers(int run, int quarter) const {
        return dynamic_shared()[2 * eights + quarter * runs + run];
    }
    /* x is the scale of the integers; y and z are the scaled sums of each half of them. */
    DEVICE_FN float4 &summary(int run) const {
        return ((float4 *)dynamic_shared())[2 * eights + 4 * runs + run];
    }
};

/* Four neighboring lanes hold a run. */
DEVICE_FN void stage_integers(Staged staged, int at, const Eight &x) {
    float largest = reduce_lanes<MaxMagnitude>(reduce_eight<MaxMagnitude>(x), 4);
    float scale = largest * (1.0f / INT16_MAX), inverse = __fdividef(INT16_MAX, largest);
    uint32_t pair[4];
    int sum = 0;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        int low = __float2int_rn(x.v[2 * i] * inverse), high = __float2int_rn(x.v[2 * i + 1] * inverse);
        pair[i] = __byte_perm(low, high, 0x5410);
        sum += (int16_t)low + (int16_t)high;
    }
    float own_half = reduce_lanes<Sum>(scale * sum, 2), other_half = __shfl_xor_sync(ALL_LANES, own_half, 2);
    int run = at / RUN, quarter = at % RUN / 8;
    if (run >= staged.runs)
        return;
    staged.integers(run, quarter) = {pair[0], pair[1], pair[2], pair[3]};
    if (quarter == 0)
        staged.summary(run) = {scale, own_half, other_half, 0};
}

DEVICE_FN void stage_input(const Linear &step, Staged staged, const float *input) {
    NormedRow row(step.norm, input, step.cols);
    Eight next = row.eight(8 * threadIdx.x);
    for (int at = 8 * threadIdx.x; at < round_up(step.cols, 8 * WARP); at += 8 * THREADS) {
        Eight x = next;
        next = row.eight(at + 8 * THREADS);
        if (at / 8 < staged.eights) {
            staged.floats(at / 8, 0) = {x.v[0], x.v[1], x.v[2], x.v[3]};
            staged.floats(at / 8, 1) = {x.v[4], x.v[5], x.v[6], x.v[7]};
        }
        if (staged.runs)
            stage_integers(staged, at, x);
    }
    __syncthreads();
}

/* ---- Pieces of a row in registers. Each kind can load itself, and multiply two of its kind by the input. */

template <int type> struct FloatPiece {
    static constexpr int DEPTH = type == GK_TYPE_F32 ? 1 : 3;
    PackedFloats packed;

    static DEVICE_FN int count(Staged staged) {
        return staged.eights;
    }
    DEVICE_FN void load(const uint8_t *row, int, int eight) {
        packed = load_floats(type, row, 8 * eight);
    }
    static DEVICE_FN float2 multiply(const FloatPiece &a, const FloatPiece &b, Staged staged, int eight) {
        Eight x = join(staged.floats(eight, 0), staged.floats(eight, 1));
        return {dot(widen(type, a.packed), x), dot(widen(type, b.packed), x)};
    }
};

template <int count> DEVICE_FN void load_words(uint32_t *words, const uint8_t *src) {
    if constexpr (count == 1) {
        words[0] = __ldg((const uint32_t *)src);
    } else if constexpr (count == 2) {
        uint2 two = __ldg((const uint2 *)src);
        words[0] = two.x, words[1] = two.y;
    } else if constexpr (count >= 4) {
        uint4 four = __ldg((const uint4 *)src);
        words[0] = four.x, words[1] = four.y, words[2] = four.z, words[3] = four.w;
        load_words<count - 4>(words + 4, src + sizeof four);
    }
}

template <int type> struct RunPiece {
    static constexpr int LOW = layout_of(type).low_bits, HIGH = layout_of(type).high_bits;
    static constexpr int DEPTH = LOW + HIGH > 4 || layout_of(type).has_levels ? 1 : 2; /* As registers allow. */
    uint32_t low[LOW], high[2];
    PackedScales scales;

    static DEVICE_FN int count(Staged staged) {
        return staged.runs;
    }

    DEVICE_FN void load(const uint8_t *row, int runs, int run) {
        constexpr Layout layout = layout_of(type);
        load_words<LOW>(low, row + layout.low_at(run));
        load_words<HIGH>(high, row + layout.high_at(runs, run));
        scales = load_scales(layout, row, runs, run);
    }

    static DEVICE_FN float2 multiply(const RunPiece &a, const RunPiece &b, Staged staged, int run) {
        int sums_a[2] = {0, 0}, sums_b[2] = {0, 0};
#pragma unroll
        for (int quarter = 0; quarter < 4; quarter++) {
            uint4 x = staged.integers(run, quarter);
            sums_a[quarter / 2] = a.accumulate(quarter, x, sums_a[quarter / 2]);
            sums_b[quarter / 2] = b.accumulate(quarter, x, sums_b[quarter / 2]);
        }
        float4 summary = staged.summary(run);
        return {a.scaled(sums_a, summary), b.scaled(sums_b, summary)};
    }

    /* Adds the product of eight codes and eight integers. */
    DEVICE_FN int accumulate(int quarter, uint4 x, int sum) const {
        int first = codes(2 * quarter), second = codes(2 * quarter + 1);
        sum = __dp2a_hi((int)x.y, first, __dp2a_lo((int)x.x, first, sum));
        return __dp2a_hi((int)x.w, second, __dp2a_lo((int)x.z, second, sum));
    }

    DEVICE_FN float scaled(const int (&sums)[2], float4 summary) const {
        constexpr Layout layout = layout_of(type);
        Affine first = affine_of(layout, scales, 0), second = affine_of(layout, scales, 1);
        if (layout.scales != Scales::TWO_BYTES && layout.scales != Scales::NIBBLES)
            return summary.x * first.scale * (sums[0] + sums[1]) + first.offset * (summary.y + summary.z);
        return summary.x * (first.scale * sums[0] + second.scale * sums[1]) + first.offset * summary.y +
               second.offset * summary.z;
    }

    DEVICE_FN int codes(int k) const {
        constexpr Layout layout = layout_of(type);
        return (int)four_codes(layout, low[k % LOW], HIGH ? high[k & (HIGH - 1)] : 0, k);
    }
};

/* One lane's share of the products of two rows. An iteration's loads must all be in flight together. So they come at
 * the end of the one before, where the compiler cannot spread them among the arithmetic; and a lane that runs past the
 * end repeats the last piece with a weight of 0 instead of branching. */
template <class Piece> DEVICE_FN float2 lane_products(const uint8_t *a, const uint8_t *b, Staged staged) {
    Piece of_a[Piece::DEPTH], of_b[Piece::DEPTH];
    int first = threadIdx.x % WARP, count = Piece::count(staged);
    auto load_next = [&] {
#pragma unroll
        for (int i = 0; i < Piece::DEPTH; i++) {
            of_a[i].load(a, count, min(first + i * WARP, count - 1));
            of_b[i].load(b, count, min(first + i * WARP, count - 1));
        }
    };
    float2 sum = {0, 0};
    load_next();
#pragma unroll 1
    do {
#pragma unroll
        for (int i = 0; i < Piece::DEPTH; i++, first += WARP) {
            float2 product = Piece::multiply(of_a[i], of_b[i], staged, min(first, count - 1));
            float weight = first < count;
            sum = {sum.x + weight * product.x, sum.y + weight * product.y};
        }
        load_next();
    } while (first < count);
    return sum;
}

DEVICE_FN float2 products(int type, const uint8_t *a, const uint8_t *b, Staged staged) {
    switch (type) {
#define X(name)                                                                                                        \
    case GK_TYPE_##name: return lane_products<FloatPiece<GK_TYPE_##name>>(a, b, staged);
        GK_CUDA_FLOAT_TYPES(X)
#undef X
#define X(name, ...)                                                                                                   \
    case GK_TYPE_##name: return lane_products<RunPiece<GK_TYPE_##name>>(a, b, staged);
        GK_CUDA_QUANTIZED_TYPES(X)
#undef X
    default: return {NAN, NAN};
    }
}

/* ---- The kernel */

/* Neighbors, or a gate's two rows. An odd row at the end is paired with itself. */
DEVICE_FN int row_in_pair(const Linear &step, int pair, int which) {
    return step.finish == GK_FINISH_GATE ? pair + which * (step.rows / 2) : min(2 * pair + which, step.rows - 1);
}

DEVICE_FN void prefetch_pair(const Linear &step, int pair) {
    int lane = threadIdx.x % WARP;
    if (lane < 2 && 2 * pair < step.rows) {
        StackRow row = row_of(step, row_in_pair(step, pair, lane));
        prefetch(row.data, min(row.pitch, PREFETCH_BYTES));
    }
}

/* Even lanes get the first row's product, odd lanes the second's. */
DEVICE_FN float multiply_pair(const Linear &step, int pair, Staged staged) {
    bool odd = threadIdx.x % 2;
    float own = 0;
    /* Rows of two types take a pass each. A loop keeps to one copy of the code for all types. */
#pragma unroll 1
    for (int pass = 0; pass < 2; pass++) {
        StackRow a = row_of(step, row_in_pair(step, pair, pass)), b = row_of(step, row_in_pair(step, pair, 1 - pass));
        bool alike = a.type == b.type;
        float2 sum = products(a.type, a.data, alike ? b.data : a.data, staged);
        float both = (odd ? sum.y : sum.x) + __shfl_xor_sync(ALL_LANES, odd ? sum.x : sum.y, 1);
        own += alike || odd == pass ? both : 0;
        if (alike)
            break;
    }
#pragma unroll
    for (int distance = 2; distance < WARP; distance *= 2)
        own += __shfl_xor_sync(ALL_LANES, own, distance);
    return own;
}

DEVICE_FN void finish_pair(const Linear &step, int pair, float product, float *output) {
    int lane = threadIdx.x % WARP, row = row_in_pair(step, pair, lane % 2);
    float value = product + bias_of(step, row), partner = __shfl_xor_sync(ALL_LANES, value, 1);
    if (lane > 1 || (lane == 1 && (step.finish == GK_FINISH_GATE || row % 2 == 0)))
        return;
    if (step.finish == GK_FINISH_ADD)
        atomicAdd(output + row, value); /* No other thread adds here, but this way the warp waits for no load. */
    else
        output[row] = finish(step, value, partner);
}

/* For sm_100 the compiler needs more registers than two blocks would leave it. */
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ / 100 == 10
constexpr int RESIDENT_BLOCKS = 1;
#else
[[maybe_unused]] constexpr int RESIDENT_BLOCKS = BLOCKS_PER_PROCESSOR;
#endif

__global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) matvec_kernel(Linear step, Rows input, Rows output) {
    const Staged staged(step);
    /* The shuffle tells the compiler that all lanes agree, which saves registers. */
    int pair = __shfl_sync(ALL_LANES, (int)threadIdx.x / WARP, 0) * gridDim.x + blockIdx.x;
    prefetch_pair(step, pair);
    if (threadIdx.x == 0 && blockIdx.x == 0 && step.norm.gain)
        prefetch(step.norm.gain, padded(step.cols) * sizeof(float));
    await_previous_kernel();
    stage_input(step, staged, input[blockIdx.y]);
    for (; 2 * pair < step.rows; pair += WARPS * gridDim.x) {
        prefetch_pair(step, pair + WARPS * gridDim.x);
        finish_pair(step, pair, multiply_pair(step, pair, staged), output[blockIdx.y]);
    }
}

} // namespace

void configure_matvec(Queue &queue, Card &card) {
    cudaFuncAttributes built;
    if (!queue.check(cudaFuncGetAttributes(&built, matvec_kernel)))
        return;
    /* A new card may be running code built for an old one, which does not wait. Graphs record overlap since 12.3. */
    card.overlaps = built.ptxVersion >= 90 && CUDART_VERSION >= 12030;
    card.shared_limit -= built.sharedSizeBytes;
    queue.check(cudaFuncSetAttribute(matvec_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, card.shared_limit));
    if (card.overlaps)
        queue.check(
            cudaFuncSetAttribute(matvec_kernel, cudaFuncAttributePreferredSharedMemoryCarveout, SHARED_PERCENT));
}

bool matvec_fits(const Card &card, const Linear &step) {
    return Staged(step).bytes() <= card.shared_limit;
}

void matvec(Queue &queue, const Card &card, const Linear &step, Rows input, Rows output, int count) {
    int blocks = GK_MIN(card.processors * (card.overlaps ? 1 : BLOCKS_PER_PROCESSOR), divide_up(step.rows, 2));
    queue.launch(matvec_kernel, {dim3(blocks, count), THREADS, Staged(step).bytes()}, step, input, output);
}

} // namespace gk_cuda
