/* What both attention kernels do to a head before they use it: norm it, rotate it, and find its place in the cache. */
#ifndef GK_CUDA_HEAD_CUH
#define GK_CUDA_HEAD_CUH

#include "runtime/cuda/steps.cuh"

namespace gk_cuda {

constexpr int MAX_HEAD = 8 * WARP;
static_assert(MAX_HEAD == GK_BASIC_HEAD_SIZE, "a warp holds a head, eight values to a lane");

DEVICE_FN size_t cache_offset(const gk_attend_step &step, const Cache &cache, int kv_head, int position) {
    return ((size_t)kv_head * cache.context + position) * padded(step.head_size);
}

/* Each lane holds every 32nd value of the head, and zeros past its end. */
DEVICE_FN void norm_head(const gk_norm &norm, int size, Eight &x) {
    int lane = threadIdx.x % WARP;
    float mean = norm.kind == GK_NORM_LAYER ? reduce_lanes<Sum>(reduce_eight<Sum>(x)) / size : 0;
#pragma unroll
    for (int i = 0; i < 8; i++)
        x.v[i] = lane + i * WARP < size ? x.v[i] - mean : 0;
    float factor = rsqrtf(reduce_lanes<Sum>(dot(x, x)) / size + norm.eps);
#pragma unroll
    for (int i = 0; i < 8; i++) {
        int at = lane + i * WARP;
        if (at < size)
            x.v[i] = x.v[i] * factor * __ldg(norm.gain + at) + (norm.bias ? __ldg(norm.bias + at) : 0);
    }
}

DEVICE_FN void rotate_head(const gk_attend_step &step, int position, float *head) {
    for (int pair = threadIdx.x % WARP; pair < step.rope_pairs; pair += WARP) {
        /* Dropping whole rotations here is exact enough for any position, and spares sincosf's slow path. */
        double rotations = (double)(position * __ldg(step.rope_freq + pair)) * (0.5 * M_1_PI);
        float sine, cosine;
        sincospif(2 * (float)(rotations - rint(rotations)), &sine, &cosine);
        bool adjacent = step.rope == GK_ROPE_ADJACENT;
        float *a = head + (adjacent ? 2 * pair : pair), *b = a + (adjacent ? 1 : step.rope_pairs), x = *a, y = *b;
        *a = x * cosine - y * sine;
        *b = x * sine + y * cosine;
    }
}

/* One warp prepares head `index` of a QKV row (queries, then keys, then values) in MAX_HEAD floats of shared memory,
 * padded with zeros. */
DEVICE_FN void prepare_head(const gk_attend_step &step, const float *qkv, int index, int position, float *head) {
    int lane = threadIdx.x % WARP;
    bool is_value = index >= step.heads + step.kv_heads;
    Eight x;
#pragma unroll
    for (int i = 0; i < 8; i++)
        x.v[i] = lane + i * WARP < step.head_size ? qkv[index * step.head_size + lane + i * WARP] : 0;
    gk_norm norm = step.k_norm;
    if (index < step.heads)
        norm = step.q_norm;
    if (!is_value && norm.kind != GK_NORM_NONE)
        norm_head(norm, step.head_size, x);
#pragma unroll
    for (int i = 0; i < 8; i++)
        head[lane + i * WARP] = x.v[i];
    __syncwarp();
    if (!is_value)
        rotate_head(step, position, head);
    __syncwarp();
}

/* By the same warp. */
DEVICE_FN void store_head(const gk_attend_step &step, const float *head, __half *dst) {
    int at = 8 * (threadIdx.x % WARP);
    if (at < step.head_size)
        *(uint4 *)(dst + at) = to_halves(load_eight(head + at));
}

} // namespace gk_cuda
#endif
