/* Brings a program's weights to the device. The file's bytes are copied as they are, and a kernel rearranges them
 * into the planes of matrix.cuh. */
#include "runtime/cuda/steps.cuh"

extern "C" {
#include "base/half.h"
#include "base/str.h"
}

namespace gk_cuda {
namespace {

constexpr int THREADS = 256;
constexpr int MAX_SIDE = 1 << 24; /* Keeps the bytes of a row and the rows of a stack within an int. */
constexpr size_t STAGING_BYTES = 32 << 20;

/* ---- The file's blocks. `i` is a weight's index in its block. */

DEVICE_FN int nibble_in_halves(const uint8_t *qs, int i) {
    return qs[i / 32 * 16 + i % 16] >> 4 * (i / 16 % 2) & 15;
}

DEVICE_FN int fifth_bit(const uint8_t *qh, int i) {
    return (qh[i / 8] >> i % 8 & 1) << 4;
}

/* The K types fill the lowest bits of `span` bytes in turn, then the next bits of the same bytes. */
DEVICE_FN int k_field(const uint8_t *bytes, int i, int bits, int span = 32) {
    int per_byte = 8 / bits, layer = i / span;
    return bytes[layer / per_byte * span + i % span] >> bits * (layer % per_byte) & ((1 << bits) - 1);
}

#define AS(type) ((const gk_block_##type *)block)

__device__ int code_in(int type, const uint8_t *block, int i) {
    switch (type) {
    case GK_TYPE_Q4_1: return nibble_in_halves(AS(q4_1)->qs, i);
    case GK_TYPE_Q5_0: return nibble_in_halves(AS(q5_0)->qs, i) | fifth_bit(AS(q5_0)->qh, i);
    case GK_TYPE_Q5_1: return nibble_in_halves(AS(q5_1)->qs, i) | fifth_bit(AS(q5_1)->qh, i);
    case GK_TYPE_Q8_0: return (uint8_t)AS(q8_0)->qs[i];
    case GK_TYPE_Q2_K: return k_field(AS(q2_k)->qs, i, 2);
    case GK_TYPE_Q3_K: return k_field(AS(q3_k)->qs, i, 2) | k_field(AS(q3_k)->qh, i, 1) << 2;
    case GK_TYPE_Q4_K: return k_field(AS(q4_k)->qs, i, 4);
    case GK_TYPE_Q5_K: return k_field(AS(q5_k)->qs, i, 4) | k_field(AS(q5_k)->qh, i, 1) << 4;
    case GK_TYPE_Q6_K: return k_field(AS(q6_k)->ql, i, 4, 64) | k_field(AS(q6_k)->qh, i, 2) << 4;
    case GK_TYPE_IQ4_XS: return nibble_in_halves(AS(iq4_xs)->qs, i);
    default: return nibble_in_halves(AS(q4_0)->qs, i); /* IQ4_NL too. */
    }
}

DEVICE_FN uint32_t two_bytes(int low, int high) {
    return (uint8_t)low | (uint32_t)(uint8_t)high << 8;
}

DEVICE_FN uint32_t two_halves(uint32_t low, uint32_t high) {
    return low | high << 16;
}

__device__ PackedScales scales_in(int type, const uint8_t *block, int run) {
    switch (type) {
    case GK_TYPE_Q4_1:
    case GK_TYPE_Q5_1: return {two_halves(AS(q4_1)->d, AS(q4_1)->m), 0};
    case GK_TYPE_Q2_K:
        return {two_bytes(AS(q2_k)->scales[2 * run], AS(q2_k)->scales[2 * run + 1]),
                two_halves(AS(q2_k)->d, AS(q2_k)->dmin)};
    case GK_TYPE_Q3_K:
        return {two_bytes(gk_q3_k_scale(AS(q3_k)->scales, 2 * run), gk_q3_k_scale(AS(q3_k)->scales, 2 * run + 1)),
                AS(q3_k)->d};
    case GK_TYPE_Q4_K:
    case GK_TYPE_Q5_K:
        return {two_bytes(gk_k4_scale(AS(q4_k)->scales, run), gk_k4_min(AS(q4_k)->scales, run)),
                two_halves(AS(q4_k)->d, AS(q4_k)->dmin)};
    case GK_TYPE_Q6_K: return {two_bytes(AS(q6_k)->scales[2 * run], AS(q6_k)->scales[2 * run + 1]), AS(q6_k)->d};
    case GK_TYPE_IQ4_XS: return {(uint8_t)gk_iq4_xs_scale(AS(iq4_xs), run), AS(iq4_xs)->d};
    default: return {AS(q4_0)->d, 0}; /* Q5_0, Q8_0 and IQ4_NL start the same way. */
    }
}

#undef AS

/* Gathers `bits` bits, from `shift` up, of the 32 codes that start at `first`. */
__device__ void write_plane(uint8_t *plane, int bits, int shift, int type, const uint8_t *block, int first) {
    for (int word = 0; word < bits; word++) {
        uint32_t value = 0;
        for (int k = word; k < 8; k += bits)
#pragma unroll 1
            for (int i = 0; i < 4; i++)
                value |= (code_in(type, block, first + 4 * k + i) >> shift & ((1u << bits) - 1)) << (8 * i + k - word);
        ((uint32_t *)plane)[word] = value;
    }
}

/* One thread per run. Without a bound on blocks, some targets spill registers to fit in more blocks. */
__global__ void __launch_bounds__(THREADS, 2)
    repack(const uint8_t *blocks, int block_bytes, Matrix shape, uint8_t *rows, int row_count) {
    await_previous_kernel();
    const Layout layout = layout_of(shape.type);
    int runs = shape.cols / RUN, index = blockIdx.x * THREADS + threadIdx.x, run = index % runs;
    if (index >= row_count * runs)
        return;
    int per_block = layout.has_supers() ? RUNS_PER_SUPER : 1, first = run % per_block * RUN;
    const uint8_t *block = blocks + (size_t)(index / per_block) * block_bytes;
    uint8_t *row = rows + (size_t)(index / runs) * shape.pitch;
    write_plane(row + layout.low_at(run), layout.low_bits, 0, shape.type, block, first);
    write_plane(row + layout.high_at(runs, run), layout.high_bits, layout.low_bits, shape.type, block, first);
    PackedScales scales = scales_in(shape.type, block, run % per_block);
    for (int i = 0; i < layout.scale_bytes(); i++)
        row[layout.scale_at(runs, run) + i] = (uint8_t)(scales.own >> 8 * i);
    if (layout.has_supers() && first == 0)
        *(uint32_t *)(row + layout.super_at(runs, run)) = scales.supers;
}

/* ---- The host's side */

Matrix shape_of(const gk_matrix &source) {
    int type = (int)source.type->id, cols = (int)source.cols;
    return {nullptr, type, (int)source.rows, cols, row_pitch(type, cols)};
}

size_t bytes_of(const Matrix &matrix) {
    return (size_t)matrix.rows * matrix.pitch;
}

/* A normed row of n values has none above the square root of n. */
bool bounds_to_f16(const gk_norm &norm, int cols) {
    bool fits = norm.kind != GK_NORM_NONE;
    for (int i = 0; fits && i < cols; i++)
        fits = fabsf(norm.gain[i]) * sqrtf(cols) + (norm.bias ? fabsf(norm.bias[i]) : 0) < GK_F16_MAX;
    return fits;
}

class Uploader {
  public:
    explicit Uploader(Queue &queue_) : queue(queue_) {
    }

    Embed embed(const gk_embed_step &source) {
        tied_source = &source.tokens;
        tied = lone_matrix(source.tokens);
        return {tied, source.positions.data ? lone_matrix(source.positions) : Matrix{}};
    }

    Linear linear(const gk_linear_step &source) {
        Linear step = {};
        step.cols = (int)source.matrix[0].cols;
        step.norm = norm(source.norm, step.cols);
        step.finish = source.finish;
        step.clamp = source.finish == GK_FINISH_STORE ? source.clamp : 0;
        step.input_fits_f16 = bounds_to_f16(source.norm, step.cols);
        step.is_all_f16 = true;
        for (int i = 0; i < source.matrix_count; i++) {
            const Matrix &matrix = step.matrix[i] = shape_of(source.matrix[i]);
            step.rows += matrix.rows;
            (is_float(matrix.type) ? step.has_floats : step.has_quantized) = true;
            step.is_all_f16 &= matrix.type == GK_TYPE_F16;
        }
        if (source.matrix_count == 1 && is_tied(source.matrix[0]))
            step.matrix[0] = tied;
        else
            stack(source.matrix, step.matrix, source.matrix_count);
        step.bias = stacked_bias(source, step.rows);
        return step;
    }

    gk_attend_step attend(gk_attend_step step) {
        step.q_norm = norm(step.q_norm, step.head_size);
        step.k_norm = norm(step.k_norm, step.head_size);
        step.rope_pairs = step.rope == GK_ROPE_NONE ? 0 : step.rope_pairs;
        step.rope_freq = floats(step.rope_freq, step.rope_pairs);
        step.alibi = floats(step.alibi, step.heads);
        return step;
    }

  private:
    /* Many models use their token table as the output matrix too. */
    bool is_tied(const gk_matrix &source) const {
        return tied_source && source.data == tied_source->data && source.type->id == tied_source->type->id &&
               source.rows == tied_source->rows && source.cols == tied_source->cols;
    }

    const float *floats(const float *source, int count) {
        if (!source || count == 0)
            return nullptr;
        float *copy = queue.take<float>(padded(count));
        queue.upload(copy, source, count * sizeof(float));
        return copy;
    }

    gk_norm norm(const gk_norm &source, int count) {
        if (source.kind == GK_NORM_NONE)
            return {};
        return {source.kind, source.eps, floats(source.gain, count), floats(source.bias, count)};
    }

    const float *stacked_bias(const gk_linear_step &source, int rows) {
        bool any = false;
        for (int i = 0; i < source.matrix_count; i++)
            any |= source.matrix[i].bias != nullptr;
        float *bias = any ? queue.take<float>(rows) : nullptr;
        for (int i = 0, first = 0; bias && i < source.matrix_count; first += (int)source.matrix[i++].rows)
            if (source.matrix[i].bias)
                queue.upload(bias + first, source.matrix[i].bias, source.matrix[i].rows * sizeof(float));
        return bias;
    }

    Matrix lone_matrix(const gk_matrix &source) {
        Matrix matrix = shape_of(source);
        stack(&source, &matrix, 1);
        return matrix;
    }

    void stack(const gk_matrix *sources, Matrix *matrices, int count) {
        size_t bytes = 0;
        for (int i = 0; i < count; i++)
            bytes += bytes_of(matrices[i]);
        uint8_t *next = queue.take<uint8_t>(bytes);
        for (int i = 0; i < count; i++) {
            matrices[i].data = next;
            fill(next, matrices[i], sources[i]);
            next = next ? next + bytes_of(matrices[i]) : nullptr;
        }
    }

    void fill(uint8_t *rows, const Matrix &matrix, const gk_matrix &source) {
        size_t row_bytes = gk_row_bytes(source.type, source.cols);
        if (is_float(matrix.type))
            return queue.copy_rows(rows, matrix.pitch, source.data, row_bytes, row_bytes, matrix.rows,
                                   cudaMemcpyHostToDevice);
        reserve_staging(GK_MIN(row_bytes * matrix.rows, STAGING_BYTES));
        int at_once = (int)(staging_bytes / row_bytes);
        for (int first = 0; queue.is_live() && first < matrix.rows; first += at_once) {
            int count = GK_MIN(at_once, matrix.rows - first);
            queue.upload(staging, (const uint8_t *)source.data + first * row_bytes, count * row_bytes);
            queue.launch(repack, {(unsigned)divide_up(count * (matrix.cols / RUN), THREADS), THREADS}, staging,
                         (int)source.type->block_bytes, matrix, rows + (size_t)first * matrix.pitch, count);
        }
    }

    /* Outgrown areas stay until the weights go, so it grows by doubling. */
    void reserve_staging(size_t bytes) {
        if (bytes <= staging_bytes)
            return;
        staging_bytes = GK_MIN(GK_MAX(bytes, 2 * staging_bytes), STAGING_BYTES);
        staging = queue.take<uint8_t>(staging_bytes);
    }

    Queue &queue;
    uint8_t *staging = nullptr;
    size_t staging_bytes = 0;
    const gk_matrix *tied_source = nullptr;
    Matrix tied = {};
};

gk_status check_matrix(const gk_matrix &matrix, gk_error *err) {
    int type = (int)matrix.type->id;
    if (matrix.type->retired || (!is_float(type) && layout_of(type).low_bits == 0))
        return gk_fail(err, GK_ERR_UNSUPPORTED, "%.*s: CUDA cannot run type %s; quantize the model to another type",
                       GK_STR_ARG(matrix.name), matrix.type->name);
    if (matrix.rows > MAX_SIDE || matrix.cols > MAX_SIDE)
        return gk_fail(err, GK_ERR_LIMIT, "%.*s: CUDA takes at most %d rows or columns; use the device cpu",
                       GK_STR_ARG(matrix.name), MAX_SIDE);
    return GK_OK;
}

} // namespace

gk_status check_program(const gk_program &program, gk_error *err) {
    for (const gk_step *step = program.steps; step < program.steps + program.step_count; step++) {
        if (step->kind != GK_STEP_EMBED && step->kind != GK_STEP_LINEAR && step->kind != GK_STEP_ATTEND)
            return gk_fail(err, GK_ERR_UNSUPPORTED, "CUDA has no kernel for a step of layer %d", step->layer);
        if (step->kind == GK_STEP_EMBED)
            GK_TRY(check_matrix(step->embed.tokens, err));
        if (step->kind == GK_STEP_EMBED && step->embed.positions.data)
            GK_TRY(check_matrix(step->embed.positions, err));
        for (int i = 0; step->kind == GK_STEP_LINEAR && i < step->linear.matrix_count; i++)
            GK_TRY(check_matrix(step->linear.matrix[i], err));
    }
    return GK_OK;
}

void upload_program(Queue &queue, const gk_program &program, Step *steps) {
    Uploader uploader(queue);
    for (int i = 0; i < program.step_count; i++) {
        const gk_step &source = program.steps[i];
        switch (source.kind) {
        case GK_STEP_EMBED: steps[i].embed = uploader.embed(source.embed); break;
        case GK_STEP_LINEAR: steps[i].linear = uploader.linear(source.linear); break;
        case GK_STEP_ATTEND: steps[i].attend = uploader.attend(source.attend); break;
        default: break; /* check_program refused it. */
        }
    }
}

} // namespace gk_cuda
