/* The CONVOLVE and SCAN steps. A thread keeps its part of the state in registers while it goes through a sequence's
 * tokens, and fetches them a chunk at a time, since it would otherwise wait for each. */
#include "runtime/cuda/steps.cuh"

namespace gk_cuda {
namespace {

constexpr int THREADS = 128, CHUNK = 16, TAPS = GK_COMMON_TAPS;

/* One thread per channel. A shorter kernel is taken to start with zeros. */
__global__ void __launch_bounds__(THREADS, 4) convolve_kernel(gk_convolve_step step, Sequences batch) {
    const int channel = min((int)(blockIdx.y * THREADS + threadIdx.x), (int)step.channels - 1);
    const int first_row = blockIdx.x * batch.count, missing = TAPS - step.taps;
    const Token token = batch.tokens[first_row];
    float *history = token.states[batch.step].numbers + channel;
    float kernel[TAPS], inputs[TAPS - 1 + CHUNK], bias = step.bias ? __ldg(step.bias + channel) : 0;
#pragma unroll
    for (int i = 0; i < TAPS; i++)
        kernel[i] = i < missing ? 0 : __ldg(step.kernel + (i - missing) * step.channels + channel);
    take_turn();
    if (blockIdx.y * THREADS + threadIdx.x >= step.channels)
        return;
#pragma unroll
    for (int i = 0; i < TAPS - 1; i++)
        inputs[i] = i < missing || token.position == 0 ? 0 : history[(i - missing) * step.channels];
    for (int done = 0; done < batch.count; done += CHUNK) {
        float *column = batch.qkv[first_row + done] + step.first + channel;
        const int left = batch.count - done;
#pragma unroll
        for (int i = 0; i < CHUNK; i++)
            inputs[TAPS - 1 + i] = i < left ? column[(size_t)i * batch.qkv.pitch] : 0;
#pragma unroll
        for (int i = 0; i < CHUNK; i++) {
            if (i >= left)
                break;
            float sum = bias, next = inputs[TAPS - 1 + i];
#pragma unroll
            for (int tap = 0; tap < TAPS - 1; tap++) {
                sum += kernel[tap] * inputs[tap];
                inputs[tap] = tap < TAPS - 2 ? inputs[tap + 1] : next;
            }
            column[(size_t)i * batch.qkv.pitch] = activate(step.activation, sum + kernel[TAPS - 1] * next);
        }
    }
#pragma unroll
    for (int i = 0; i < TAPS - 1; i++)
        if (i >= missing)
            history[(i - missing) * step.channels] = inputs[i];
}

/* The columns of a head's state are independent. Eight lanes share one, and each has every eighth four of it. */
constexpr int LANES = 8, COLUMNS = THREADS / LANES;

template <int SIZE> struct Chunk {
    __align__(16) float keys[CHUNK][SIZE], queries[CHUNK][SIZE];
    float values[CHUNK][COLUMNS], decays[CHUNK], strengths[CHUNK];

    DEVICE_FN void fill(const gk_scan_step &step, const float *qkv, int pitch, int count, int head, int first_column) {
        int key_head = step.grouped ? head / (step.heads / step.key_heads) : head % step.key_heads;
#pragma unroll
        for (int at = threadIdx.x; at < SIZE; at += THREADS) {
            const float *own = qkv + key_head * step.key_size + at;
            float key[CHUNK], query[CHUNK];
#pragma unroll
            for (int i = 0; i < CHUNK; i++) {
                bool exists = i < count && at < step.key_size;
                key[i] = exists ? own[(size_t)i * pitch + step.keys] : 0;
                query[i] = exists ? own[(size_t)i * pitch + step.queries] : 0;
            }
#pragma unroll
            for (int i = 0; i < CHUNK; i++)
                keys[i][at] = key[i], queries[i][at] = query[i];
        }
        for (int i = threadIdx.x; i < count * COLUMNS; i += THREADS)
            values[i / COLUMNS][i % COLUMNS] =
                qkv[(size_t)(i / COLUMNS) * pitch + step.values + head * step.value_size +
                    min(first_column + i % COLUMNS, step.value_size - 1)];
        if ((int)threadIdx.x < count) {
            const float *row = qkv + (size_t)threadIdx.x * pitch + head;
            float time = activate(GK_SOFTPLUS, row[step.times] + __ldg(step.time_bias + head));
            float rate = __ldg(step.decay + head) * time;
            decays[threadIdx.x] = expf(rate < -30 ? -30 : rate);
            strengths[threadIdx.x] = step.skip ? time : activate(GK_SIGMOID, row[step.betas]);
        }
    }
};

DEVICE_FN int state_index(int i) {
    return i / 4 * 4 * LANES + threadIdx.x % LANES * 4 + i % 4;
}

template <int COUNT> DEVICE_FN float state_dot(const float (&state)[COUNT], const float *vector) {
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        sums[i % 4] += state[i] * vector[state_index(i)];
    return reduce_lanes<Sum>(sums[0] + sums[1] + (sums[2] + sums[3]), LANES);
}

/* The grid is sequences, by heads, by sets of columns. */
template <int SIZE> __global__ void __launch_bounds__(THREADS) scan_kernel(gk_scan_step step, Sequences batch) {
    __shared__ Chunk<SIZE> chunk;
    const int head = blockIdx.y, column = blockIdx.z * COLUMNS + threadIdx.x / LANES,
              first_row = blockIdx.x * batch.count;
    const int at = head * step.value_size + min(column, step.value_size - 1);
    const Token token = batch.tokens[first_row];
    float *kept = token.states[batch.step].numbers + (size_t)at * step.key_size, state[SIZE / LANES];
    const float skip = step.skip ? __ldg(step.skip + head) : 0;
    if (4 * (int)(threadIdx.x % LANES * LANES) < step.key_size)
        prefetch_line(kept + 4 * (threadIdx.x % LANES * LANES));
    take_turn();
#pragma unroll
    for (int i = 0; i < SIZE / LANES; i++)
        state[i] = token.position && state_index(i) < step.key_size ? kept[state_index(i)] : 0;
    for (int done = 0; done < batch.count; done += CHUNK) {
        int count = min(CHUNK, batch.count - done);
        chunk.fill(step, batch.qkv[first_row + done], batch.qkv.pitch, count, head, blockIdx.z * COLUMNS);
        __syncthreads();
#pragma unroll 2
        for (int t = 0; t < count; t++) {
            float value = chunk.values[t][threadIdx.x / LANES], decay = chunk.decays[t];
            float change = chunk.strengths[t] * (step.skip ? value : value - decay * state_dot(state, chunk.keys[t]));
#pragma unroll
            for (int i = 0; i < SIZE / LANES; i++)
                state[i] = decay * state[i] + chunk.keys[t][state_index(i)] * change;
            float result = state_dot(state, chunk.queries[t]) * step.scale + skip * value;
            if (threadIdx.x % LANES == 0 && column < step.value_size)
                batch.output[first_row + done + t][at] = result;
        }
        __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < SIZE / LANES; i++)
        if (column < step.value_size && state_index(i) < step.key_size)
            kept[state_index(i)] = state[i];
}

} // namespace

void convolve(Queue &queue, const gk_convolve_step &step, const Sequences &batch) {
    queue.launch(convolve_kernel, {dim3(batch.sequences, divide_up((int)step.channels, THREADS)), THREADS}, step,
                 batch);
}

void scan(Queue &queue, const gk_scan_step &step, const Sequences &batch) {
    auto kernel = step.key_size <= 128 ? scan_kernel<128> : scan_kernel<GK_COMMON_SCAN_KEY>;
    queue.launch(kernel, {dim3(batch.sequences, step.heads, divide_up(step.value_size, COLUMNS)), THREADS}, step,
                 batch);
}

} // namespace gk_cuda
