/* A back end may round the inputs of a quantized matrix to 8 bits, with one scale for up to 256 of them; round any
 * weight, input, key or value to F16 (or to BF16 beside a BF16 matrix); and approximate its activations to F16's
 * precision. Its sums must be F32. Roundings are independent, so their errors add in squares. */
#include "runtime/selftest/tolerance.h"

#include <math.h>
#include <stdlib.h>

#include "base/parallel.h"
#include "runtime/lower.h"
#include "runtime/reference/reference.h"

enum { RUN = 32, SCALE_SPAN = 256 };

#define F16_ERROR 0x1p-11f
#define BF16_ERROR 0x1p-8f
#define SOFTCAP_ERROR 0x1p-18f /* Of the cap, for a tanh made of an exponential. */
#define DEVIATIONS 6.0f        /* Passed by chance once in 500 million values. */
#define STEEPEST_SLOPE 1.13f   /* Of GELU and SiLU. */

static float peak(const float *values, int64_t count) {
    float top = 0;
    for (int64_t i = 0; i < count; i++)
        top = GK_MAX(top, fabsf(values[i]));
    return top;
}

void gk_byte_rounding_errors(const float *values, int64_t count, float *errors) {
    float unit = peak(values, count) / 127;
    for (int64_t i = 0; i < count; i++)
        errors[i] = unit > 0 ? unit * rintf(values[i] / unit) - values[i] : 0;
}

/* Taken as uniform up to the largest error, so 0 for inputs that 8 bits hold exactly. */
static float byte_rounding_variance(const float *x, int64_t count) {
    float errors[SCALE_SPAN];
    gk_byte_rounding_errors(x, count, errors);
    float worst = peak(errors, count);
    return worst * worst / 3;
}

/* For each run of one token's inputs, their sum and the summed variance of their errors. */
static void input_noise(const gk_linear_step *step, const float *x, float *sums, float *noise) {
    bool quantized = false;
    float relative = F16_ERROR;
    for (int i = 0; i < step->matrix_count; i++) {
        quantized |= step->matrix[i].type->block_len > 1;
        if (step->matrix[i].type->id == GK_TYPE_BF16)
            relative = BF16_ERROR;
    }
    int64_t cols = step->matrix[0].cols;
    float rounding = 0;
    for (int64_t i = 0; i < cols; i++) {
        if (quantized && i % SCALE_SPAN == 0)
            rounding = byte_rounding_variance(x + i, GK_MIN(SCALE_SPAN, cols - i));
        sums[i / RUN] += x[i];
        noise[i / RUN] += rounding + relative * relative * x[i] * x[i] / 3;
    }
}

typedef struct linear_work {
    const gk_linear_step *step;
    int tokens;
    int64_t cols, runs;
    float *normed, *sums, *noise; /* A row for each token. */
} linear_work;

/* A decoded row, and each run's largest weight. That stands for the whole run, because a kernel may
 * multiply by codes before their offset is taken off. */
typedef struct weight_row {
    float *weights, *peaks, bias;
} weight_row;

static void load_row(const linear_work *work, const gk_matrix *matrix, int64_t row, weight_row *out) {
    matrix->type->decode(gk_matrix_row(matrix, row), out->weights, work->cols);
    float scale = gk_or_one(work->step->scale), factor = scale * (matrix->scale ? *matrix->scale : 1);
    for (int64_t i = 0; factor != 1 && i < work->cols; i++)
        out->weights[i] *= factor;
    for (int64_t run = 0; run < work->runs; run++)
        out->peaks[run] = peak(out->weights + run * RUN, GK_MIN(RUN, work->cols - run * RUN));
    out->bias = matrix->bias ? matrix->bias[row] * scale : 0;
}

/* Equal weights all round the same way, so against inputs of one sign their errors add outright. */
static float product_tolerance(const linear_work *work, const weight_row *row, int token) {
    const float *noise = work->noise + token * work->runs, *sums = work->sums + token * work->runs;
    float variance = 0;
    for (int64_t run = 0; run < work->runs; run++)
        variance += row->peaks[run] * row->peaks[run] * noise[run];
    return DEVIATIONS * sqrtf(variance) + F16_ERROR * fabsf(gk_scalar_dot(row->peaks, sums, work->runs));
}

static float product_size(const linear_work *work, const weight_row *row, int token) {
    return fabsf(gk_scalar_dot(row->weights, work->normed + token * work->cols, work->cols) + row->bias);
}

static float output_tolerance(const linear_work *work, const weight_row rows[2], int token) {
    float first = product_tolerance(work, &rows[0], token);
    if (work->step->activation == GK_RELU_SQUARED)
        return first * (2 * product_size(work, &rows[0], token) + first);
    if (work->step->finish == GK_FINISH_ACTIVATE)
        return STEEPEST_SLOPE * first + F16_ERROR * fabsf(rows[0].bias);
    if (work->step->finish != GK_FINISH_GATE)
        return first + SOFTCAP_ERROR * work->step->softcap;
    float second = product_tolerance(work, &rows[1], token);
    return STEEPEST_SLOPE * first *
               (product_size(work, &rows[1], token) + second + (work->step->activation == GK_CLAMPED_SILU)) +
           product_size(work, &rows[0], token) * second;
}

typedef struct column_job {
    const linear_work *work;
    float *scratch; /* Two weight rows for each thread. */
    float *tolerance;
} column_job;

static void column_tolerances(void *state, int64_t column, int worker) {
    const column_job *job = state;
    const linear_work *work = job->work;
    int64_t size = work->cols + work->runs;
    float *own = job->scratch + 2 * size * worker;
    weight_row rows[2] = {{own, own + work->cols}, {own + size, own + size + work->cols}};
    const gk_linear_step *step = work->step;
    const gk_matrix *matrix = step->matrix;
    int64_t row = column, width = gk_linear_width(step);
    for (; row >= matrix->rows; matrix++)
        row -= matrix->rows;
    load_row(work, matrix, row, &rows[0]);
    if (step->finish == GK_FINISH_GATE)
        load_row(work, matrix + 1, row, &rows[1]);
    for (int token = 0; token < work->tokens; token++)
        job->tolerance[token * width + column] = output_tolerance(work, rows, token);
}

bool gk_linear_tolerance(const gk_linear_step *step, const float *input, const float *expected, int tokens, int threads,
                         float *tolerance) {
    int64_t cols = step->matrix[0].cols, runs = (cols + RUN - 1) / RUN, width = gk_linear_width(step);
    int64_t shared = tokens * (cols + 2 * runs), each = 2 * (cols + runs);
    float *memory = calloc((size_t)(shared + threads * each), sizeof *memory);
    if (!memory)
        return false;
    linear_work work = {.step = step,
                        .tokens = tokens,
                        .cols = cols,
                        .runs = runs,
                        .normed = memory,
                        .sums = memory + tokens * cols,
                        .noise = memory + tokens * (cols + runs)};
    for (int token = 0; token < tokens; token++) {
        gk_scalar_norm(&step->norm, input + token * cols, work.normed + token * cols, cols);
        input_noise(step, work.normed + token * cols, work.sums + token * runs, work.noise + token * runs);
    }
    gk_parallel_for(threads, width, column_tolerances, &(column_job){&work, memory + shared, tolerance});
    free(memory);
    for (int64_t i = 0; i < tokens * width; i++)
        tolerance[i] += 2 * F16_ERROR * fabsf(expected[i]);
    return true;
}

void gk_attend_tolerance(const gk_attend_step *step, const float *qkv, int tokens, gk_cache_peaks *peaks,
                         float *tolerance) {
    int size = step->head_size, queries = step->heads * size, keys = step->kv_heads * size;
    for (int token = 0; token < tokens; token++, qkv += queries + 2 * keys) {
        for (int i = 0; i < keys; i++)
            peaks->keys[i % size] = GK_MAX(peaks->keys[i % size], fabsf(qkv[queries + i]));
        peaks->values = GK_MAX(peaks->values, peak(qkv + queries + keys, keys));
        for (const float *query = qkv; query < qkv + queries; query += size) {
            float squares = 0;
            for (int i = 0; i < size; i++)
                squares += query[i] * query[i] * peaks->keys[i] * peaks->keys[i];
            /* An error in a score changes its key's probability by the same fraction. Values and probabilities are
             * also rounded themselves. */
            float score_error = 2 * F16_ERROR * step->scale * sqrtf(squares);
            for (int i = 0; i < size; i++)
                *tolerance++ = peaks->values * (score_error + 2 * F16_ERROR);
        }
    }
}
