/* What both attention kernels do with a head: norm and rotate it, put it in the cache or fetch it, and score it. */
#ifndef GK_CUDA_HEAD_CUH
#define GK_CUDA_HEAD_CUH

#include "runtime/cuda/steps.cuh"

namespace gk_cuda {

/* The whole block works out the cosine and sine for each pair. A barrier must follow. */
DEVICE_FN void find_rotations(const gk_attend_step &step, const State &state, int position, float2 *rotations) {
    for (int pair = threadIdx.x; pair < step.rope_pairs; pair += blockDim.x) {
        /* Dropping whole turns here is exact enough for any position, and spares sincosf's slow path. */
        double turns = (double)(position * __ldg(state.rope_freq + pair)) * (0.5 * M_1_PI);
        float sine, cosine;
        sincospif(2 * (float)(turns - rint(turns)), &sine, &cosine);
        rotations[pair] = {cosine * step.rope_gain, sine * step.rope_gain};
    }
}

DEVICE_FN void norm_head(const gk_norm &norm, int size, float *head) {
    float sum = 0, squares = 0;
    for (int i = lane_index(); norm.kind == GK_NORM_LAYER && i < size; i += WARP)
        sum += head[i];
    float mean = norm.kind == GK_NORM_LAYER ? reduce_lanes<Sum>(sum) / size : 0;
    for (int i = lane_index(); i < size; i += WARP)
        squares += (head[i] - mean) * (head[i] - mean);
    float factor = rsqrtf(reduce_lanes<Sum>(squares) / size + norm.eps);
#pragma unroll 4
    for (int i = lane_index(); i < size; i += WARP)
        head[i] = (head[i] - mean) * factor * __ldg(norm.gain + i) + (norm.bias ? __ldg(norm.bias + i) : 0);
}

/* Heads are numbered as QKV has them: queries, then keys, then values. */
DEVICE_FN int head_column(const gk_attend_step &step, int index) {
    int keys = min(max(index - step.heads, 0), step.kv_heads), values = max(index - step.heads - step.kv_heads, 0);
    return min(index, step.heads) * (step.head_size + step.query_gap) + keys * step.head_size +
           values * step.value_size;
}

/* One warp prepares a head in shared memory, padded with zeros to a multiple of 128 values. */
DEVICE_FN void prepare_head(const gk_attend_step &step, const float *qkv, int index, const float2 *rotations,
                            float *head) {
    bool is_value = index >= step.heads + step.kv_heads;
    int size = is_value ? step.value_size : step.head_size;
    const float *src = qkv + head_column(step, index);
    __syncwarp();
    for (int first = lane_index(); first < round_up(size, 4 * WARP); first += 4 * WARP) {
        float x[4];
#pragma unroll
        for (int i = 0; i < 4; i++)
            x[i] = first + i * WARP < size ? src[first + i * WARP] : 0;
#pragma unroll
        for (int i = 0; i < 4; i++)
            head[first + i * WARP] = x[i];
    }
    const gk_norm &norm = index < step.heads ? step.q_norm : step.k_norm;
    if (!is_value && norm.kind != GK_NORM_NONE)
        norm_head(norm, size, head);
    __syncwarp();
    for (int pair = lane_index(); !is_value && pair < step.rope_pairs; pair += WARP) {
        bool adjacent = step.rope == GK_ROPE_ADJACENT;
        float *a = head + (adjacent ? 2 * pair : pair), *b = a + (adjacent ? 1 : step.rope_pairs), x = *a, y = *b;
        float2 rotation = rotations[pair];
        *a = x * rotation.x - y * rotation.y;
        *b = x * rotation.y + y * rotation.x;
    }
    __syncwarp();
}

/* One head's keys or values. */
struct CachedHead {
    uint8_t *data;
    int pitch, size;
    bool is_q8;

    DEVICE_FN CachedHead(const Cached &all, int length, int head, int size_)
        : data(all.data + (size_t)head * length * all.pitch), pitch(all.pitch), size(padded(size_)), is_q8(all.is_q8) {
    }

    DEVICE_FN uint8_t *row(int index) const {
        return data + (size_t)index * pitch;
    }

    /* Fetches COUNT pieces of eight values as they are stored. `piece(i)` gives a Piece, counting keys from `first`.
     * One that is not wanted is zeros: a stale NaN would survive a weight of 0. */
    struct Piece {
        int key, at;
        bool is_wanted;
    };
    template <int COUNT, class PieceOf> DEVICE_FN void load(uint4 (&out)[COUNT], int first, PieceOf piece) const {
        const uint8_t *start = row(first);
        const int stride = opaque(pitch);
        auto each = [&](auto fetch) {
#pragma unroll
            for (int i = 0; i < COUNT; i++) {
                const Piece p = piece(i);
                out[i] = p.is_wanted && p.at < size ? fetch(start + p.key * stride, (uint32_t)p.at) : uint4{};
            }
        };
        if (!is_q8)
            return each([](const uint8_t *src, uint32_t at) { return *(const uint4 *)(src + 2 * at); });
        each([&](const uint8_t *src, uint32_t at) {
            uint2 codes = *(const uint2 *)(src + at);
            return uint4{codes.x, codes.y, ((const uint16_t *)(src + size))[at / GK_CACHE_BLOCK], 0};
        });
    }

    /* Apart from loading, so that many loads can be under way first. */
    DEVICE_FN uint4 halves(uint4 x) const {
        if (!is_q8)
            return x;
        auto pair = [scale = x.z * 0x00010001u](uint32_t codes, int selector) {
            uint32_t raised = __byte_perm(codes, integer_base(), selector);
            return multiply_pairs(subtract_pairs(raised, integer_base() + 0x00800080), scale);
        };
        return {pair(x.x, 0x5150), pair(x.x, 0x5352), pair(x.y, 0x5150), pair(x.y, 0x5352)};
    }

    /* By the warp that prepared it. The rounding is gk_round_for_cache's. */
    DEVICE_FN void store(int index, const float *head) const {
        for (int at = 8 * lane_index(); at < round_up(size, 8 * WARP); at += 8 * WARP) {
            Eight x = at < size ? load_eight(head + at) : Eight{};
            if (!is_q8) {
                if (at < size)
                    *(uint4 *)(row(index) + 2 * at) = to_halves(x);
                continue;
            }
            float largest = 0, unusable = 0;
#pragma unroll
            for (int i = 0; i < 8; i++)
                largest = fmaxf(largest, fabsf(x.v[i])), unusable += x.v[i] * 0;
            const int lanes = GK_CACHE_BLOCK / 8;
            float wanted = reduce_lanes<Max>(largest, lanes) * (1.0f / 127) + 0x1p-24f;
            uint32_t scale = to_half_pair(wanted + reduce_lanes<Sum>(unusable, lanes), 0), codes[2] = {};
            float inverse = __fdividef(1, from_half_pair(scale).x);
#pragma unroll
            for (int i = 0; i < 8; i++)
                codes[i / 4] |= ((__float2int_rn(x.v[i] * inverse) + 128u) & 255) << i % 4 * 8;
            if (at < size)
                *(uint2 *)(row(index) + at) = {codes[0], codes[1]};
            if (at < size && at % GK_CACHE_BLOCK == 0)
                ((uint16_t *)(row(index) + size))[at / GK_CACHE_BLOCK] = (uint16_t)scale;
        }
    }
};

/* One warp prepares a key or a value, and appends it. `index` counts keys and then values. */
DEVICE_FN void append_head(const gk_attend_step &step, const State &state, const float *qkv, int index, int position,
                           const float2 *rotations, float *head) {
    prepare_head(step, qkv, step.heads + index, rotations, head);
    bool is_key = index < step.kv_heads;
    CachedHead(is_key ? state.keys : state.values, state.length, is_key ? index : index - step.kv_heads,
               is_key ? step.head_size : step.value_size)
        .store(position % state.length, head);
}

/* What a query sees, and how it scores it. */
struct View {
    int position, begin, end;
    float scale, slope;

    DEVICE_FN View(const gk_attend_step &step, int head, int position_, int segment_end)
        : position(position_), begin(step.window ? max(position - step.window + 1, 0) : 0),
          end(step.bidirectional ? segment_end : position + 1), scale(step.scale),
          slope(step.alibi ? __ldg(step.alibi + head) : 0) {
        if (step.temperature != 0)
            scale *= 1 + step.temperature * log1pf((float)(position / step.trained_length));
    }

    DEVICE_FN float score(float product, int key, float softcap) const {
        float x = softcap > 0 ? soft_limit(scale * product, softcap) : scale * product;
        return key >= begin && key < end ? x - slope * (position - key) : -INFINITY;
    }
};

/* What a softmax's sums are divided by, given weights of exp(score - top) that add up to `total`. */
DEVICE_FN float softmax_divisor(const gk_attend_step &step, int head, float top, float total) {
    return step.sinks ? total + __expf(__ldg(step.sinks + head) - top) : total;
}

} // namespace gk_cuda
#endif
