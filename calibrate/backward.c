/* The derivative of each kind of step, in the order of runtime/scalar.c. Only a step's input is kept from the forward
 * pass; whatever else the derivative needs is worked out again. */
#include "calibrate/backward.h"

#include <math.h>
#include <string.h>

#include "base/parallel.h"
#include "runtime/lower.h"
#include "runtime/reference/reference.h"

/* Weights are decoded a square at a time. Its side is whole blocks of every type. */
enum { SIDE = 256 };

static int64_t scratch_len(const gk_backward *pass) {
    return GK_MAX(SIDE * SIDE, 2 * (int64_t)pass->tokens * pass->tokens);
}

static void clear(float *values, int64_t count) {
    memset(values, 0, (size_t)count * sizeof *values);
}

/* Turns the gradient of a norm's output into that of its input `x`. */
static void norm_backward(const gk_norm *norm, const float *x, float *gradient, int64_t count) {
    if (norm->kind == GK_NORM_NONE)
        return;
    double mean = 0, drift = 0, squares = 0, along = 0, n = (double)count;
    for (int64_t i = 0; i < count; i++) {
        gradient[i] *= norm->gain[i];
        mean += x[i];
        drift += gradient[i];
    }
    mean = norm->kind == GK_NORM_LAYER ? mean / n : 0;
    drift = norm->kind == GK_NORM_LAYER ? drift / n : 0;
    for (int64_t i = 0; i < count; i++) {
        squares += (x[i] - mean) * (x[i] - mean);
        along += (x[i] - mean) * gradient[i];
    }
    double variance = squares / n + norm->eps, scale = 1 / sqrt(variance), slope = along / n / variance;
    for (int64_t i = 0; i < count; i++)
        gradient[i] = (float)(scale * (gradient[i] - drift - slope * (x[i] - mean)));
}

typedef struct product_job {
    const gk_backward *pass;
    const gk_matrix *matrix;
    bool transposed;
    gk_view src;
    float *dst;
    int64_t stride;
} product_job;

static void multiply_strip(void *state, int64_t number, int worker) {
    const product_job *job = state;
    const gk_matrix *matrix = job->matrix;
    bool transposed = job->transposed;
    int64_t width = transposed ? matrix->rows : matrix->cols, depth = transposed ? matrix->cols : matrix->rows;
    float *square = job->pass->scratch + worker * scratch_len(job->pass);
    for (int64_t strip = number * SIDE, level = 0; level < depth; level += SIDE) {
        int64_t top = transposed ? strip : level, left = transposed ? level : strip;
        for (int64_t row = top; row < GK_MIN(top + SIDE, matrix->rows); row++)
            matrix->type->decode((const char *)gk_matrix_row(matrix, row) + gk_row_bytes(matrix->type, left),
                                 square + (row - top) * SIDE, GK_MIN(SIDE, matrix->cols - left));
        gk_gemm(job->pass->tokens, GK_MIN(SIDE, width - strip), GK_MIN(SIDE, depth - level),
                (gk_view){job->src.data + level, job->src.down, 1},
                (gk_view){square, transposed ? 1 : SIDE, transposed ? SIDE : 1}, job->dst + strip, job->stride);
    }
}

/* dst += src · matrix if `transposed` is false, or src · its transpose. Each thread takes whole strips of `dst`. */
static void multiply(const gk_backward *pass, const gk_matrix *matrix, bool transposed, gk_view src, float *dst,
                     int64_t stride) {
    gk_parallel_for(
        pass->threads, ((transposed ? matrix->rows : matrix->cols) + SIDE - 1) / SIDE, multiply_strip,
        &(product_job){
            .pass = pass, .matrix = matrix, .transposed = transposed, .src = src, .dst = dst, .stride = stride});
}

typedef struct step_job {
    const gk_backward *pass;
    const gk_step *step;
    const float *input;
} step_job;

static void for_each_token(step_job *job, gk_item_fn *work) {
    gk_parallel_for(job->pass->threads, job->pass->tokens, work, job);
}

/* The rows of all the step's matrices. */
static int64_t product_width(const gk_linear_step *step) {
    return gk_linear_width(step) * (step->finish == GK_FINISH_GATE ? 2 : 1);
}

static void repeat_products(const gk_backward *pass, const gk_linear_step *step) {
    int64_t width = product_width(step);
    float *products = pass->products;
    for (const gk_matrix *matrix = step->matrix; matrix < step->matrix + step->matrix_count; matrix++) {
        for (int token = 0; token < pass->tokens; token++)
            for (int64_t row = 0; row < matrix->rows; row++)
                products[token * width + row] = matrix->bias ? matrix->bias[row] : 0;
        multiply(pass, matrix, true, (gk_view){pass->normed, matrix->cols, 1}, products, width);
        products += matrix->rows;
    }
}

static float sigmoid(float x) {
    return 1 / (1 + expf(-x));
}

/* Replaces one token's products by their gradients. GELU is x · sigmoid(a x + b x³). */
static void finish_backward(void *state, int64_t token, int worker) {
    (void)worker;
    const step_job *job = state;
    const gk_linear_step *step = &job->step->linear;
    int64_t width = gk_linear_width(step);
    const float *gradient = job->pass->gradients[step->output] + token * width;
    float *products = job->pass->products + token * product_width(step);
    for (int64_t i = 0; i < width; i++) {
        float x = products[i];
        if (step->finish == GK_FINISH_GATE) {
            float s = sigmoid(x);
            products[i] = gradient[i] * products[width + i] * s * (1 + x * (1 - s));
            products[width + i] = gradient[i] * x * s;
        } else if (step->finish == GK_FINISH_ACTIVATE) {
            float a = 1.5957691216f, b = a * 0.044715f, s = sigmoid(x * (a + b * x * x));
            products[i] = gradient[i] * s * (1 + x * (1 - s) * (a + 3 * b * x * x));
        } else {
            products[i] = fabsf(x) > step->clamp ? 0 : gradient[i];
        }
    }
}

/* The gradients of the step's products, side by side. */
static gk_view product_gradients(step_job *job) {
    const gk_linear_step *step = &job->step->linear;
    if (step->finish == GK_FINISH_ADD || (step->finish == GK_FINISH_STORE && step->clamp <= 0))
        return (gk_view){job->pass->gradients[step->output], gk_linear_width(step), 1};
    repeat_products(job->pass, step);
    for_each_token(job, finish_backward);
    return (gk_view){job->pass->products, product_width(step), 1};
}

static void add_input_gradient(void *state, int64_t token, int worker) {
    (void)worker;
    const step_job *job = state;
    const gk_linear_step *step = &job->step->linear;
    int64_t cols = step->matrix[0].cols, at = token * cols;
    float *gradient = job->pass->normed_gradient + at, *result = job->pass->gradients[step->input] + at;
    norm_backward(&step->norm, job->input + at, gradient, cols);
    for (int64_t i = 0; i < cols; i++)
        result[i] += gradient[i];
}

static void linear_backward(step_job *job, int index, gk_gradient_fn *visit, void *state) {
    const gk_backward *pass = job->pass;
    const gk_linear_step *step = &job->step->linear;
    int64_t cols = step->matrix[0].cols;
    for (int token = 0; token < pass->tokens; token++)
        gk_scalar_norm(&step->norm, job->input + token * cols, pass->normed + token * cols, cols);

    gk_view gradient = product_gradients(job);
    if (step->input != GK_BUF_RESIDUAL) /* That is read by many steps, and each other buffer by one. */
        clear(pass->gradients[step->input], pass->tokens * cols);
    for (int which = 0; which < step->matrix_count; which++) {
        clear(pass->normed_gradient, pass->tokens * cols);
        multiply(pass, &step->matrix[which], false, gradient, pass->normed_gradient, cols);
        visit(state, &(gk_matrix_gradient){.step = index,
                                           .which = which,
                                           .input = pass->normed,
                                           .input_gradient = pass->normed_gradient,
                                           .output_gradient = gradient});
        gradient.data += step->matrix[which].rows;
        for_each_token(job, add_input_gradient);
    }
}

/* For one query: turns q·k into probabilities, and the gradients of the probabilities into those of q·k. */
static void softmax_backward(const gk_attend_step *step, int head, int position, int tokens, float *scores,
                             float *gradient) {
    float top = -INFINITY, total = 0, mean = 0;
    for (int past = 0; past <= position; past++) {
        scores[past] = scores[past] * step->scale - (step->alibi ? step->alibi[head] * (float)(position - past) : 0);
        top = GK_MAX(top, scores[past]);
    }
    for (int past = 0; past <= position; past++)
        total += scores[past] = gk_normal_exp(scores[past] - top);
    for (int past = 0; past < tokens; past++) {
        scores[past] = past <= position ? scores[past] / total : 0;
        mean += scores[past] * gradient[past];
    }
    for (int past = 0; past < tokens; past++)
        gradient[past] = scores[past] * (gradient[past] - mean) * step->scale;
}

/* pass->normed holds QKV as attention used it. */
static void head_backward(const gk_backward *pass, const gk_attend_step *step, int head, float *scratch) {
    int64_t n = pass->tokens, size = step->head_size, width = pass->program->width[GK_BUF_QKV];
    int64_t q = head * size, k = (step->heads + head / (step->heads / step->kv_heads)) * size;
    int64_t v = k + step->kv_heads * size;
    const float *x = pass->normed;
    float *result = pass->gradients[GK_BUF_QKV], *probabilities = scratch, *slopes = scratch + n * n;
    gk_view output = {pass->gradients[GK_BUF_ATTN] + q, step->heads * size, 1};

    clear(scratch, 2 * n * n);
    gk_gemm(n, n, size, (gk_view){x + q, width, 1}, (gk_view){x + k, 1, width}, probabilities, n);
    gk_gemm(n, n, size, output, (gk_view){x + v, 1, width}, slopes, n);
    for (int token = 0; token < n; token++)
        softmax_backward(step, head, token, (int)n, probabilities + token * n, slopes + token * n);
    gk_gemm(n, size, n, (gk_view){slopes, n, 1}, (gk_view){x + k, width, 1}, result + q, width);
    gk_gemm(n, size, n, (gk_view){slopes, 1, n}, (gk_view){x + q, width, 1}, result + k, width);
    gk_gemm(n, size, n, (gk_view){probabilities, 1, n}, output, result + v, width);
}

static void place_token(void *state, int64_t token, int worker) {
    (void)worker;
    const step_job *job = state;
    gk_scalar_place(&job->step->attend, job->pass->normed + token * job->pass->program->width[GK_BUF_QKV], (int)token);
}

/* A group's heads add to the same keys and values. */
static void group_backward(void *state, int64_t kv_head, int worker) {
    const step_job *job = state;
    const gk_attend_step *step = &job->step->attend;
    int group = step->heads / step->kv_heads;
    for (int i = 0; i < group; i++)
        head_backward(job->pass, step, (int)kv_head * group + i, job->pass->scratch + worker * scratch_len(job->pass));
}

static void place_backward(void *state, int64_t token, int worker) {
    (void)worker;
    const step_job *job = state;
    const gk_attend_step *step = &job->step->attend;
    int64_t size = step->head_size, at = token * job->pass->program->width[GK_BUF_QKV];
    float *result = job->pass->gradients[GK_BUF_QKV];
    gk_scalar_rotate(step, result + at, -(int)token);
    for (int head = 0; head < step->heads + step->kv_heads; head++, at += size)
        norm_backward(head < step->heads ? &step->q_norm : &step->k_norm, job->input + at, result + at, size);
}

static void attend_backward(step_job *job) {
    const gk_backward *pass = job->pass;
    int64_t count = pass->tokens * pass->program->width[GK_BUF_QKV];
    memcpy(pass->normed, job->input, (size_t)count * sizeof *job->input);
    clear(pass->gradients[GK_BUF_QKV], count);
    for_each_token(job, place_token);
    gk_parallel_for(pass->threads, job->step->attend.kv_heads, group_backward, job);
    for_each_token(job, place_backward);
}

void gk_backward_run(const gk_backward *pass, gk_gradient_fn *visit, void *state) {
    const gk_program *program = pass->program;
    clear(pass->gradients[GK_BUF_RESIDUAL], pass->tokens * program->width[GK_BUF_RESIDUAL]);
    for (int i = program->step_count - 1; i >= 0; i--) {
        step_job job = {pass, &program->steps[i], pass->inputs[i]};
        if (job.step->kind == GK_STEP_LINEAR)
            linear_backward(&job, i, visit, state);
        else if (job.step->kind == GK_STEP_ATTEND)
            attend_backward(&job);
    }
}

gk_status gk_backward_init(gk_arena *arena, const gk_program *program, int tokens, int threads, gk_backward *out,
                           gk_error *err) {
    *out = (gk_backward){.program = program,
                         .tokens = tokens,
                         .threads = threads,
                         .inputs = GK_NEW(arena, float *, (size_t)program->step_count)};
    for (int i = 0; out->inputs && i < program->step_count; i++)
        if (program->steps[i].kind != GK_STEP_EMBED)
            out->inputs[i] = GK_NEW(arena, float, (size_t)(tokens * program->width[gk_step_input(&program->steps[i])]));
    for (int i = 0; i < GK_BUF_COUNT; i++)
        out->gradients[i] = GK_NEW(arena, float, (size_t)(tokens * program->width[i]));
    size_t size = (size_t)(tokens * gk_program_widest(program));
    out->normed = GK_NEW(arena, float, size);
    out->normed_gradient = GK_NEW(arena, float, size);
    out->products = GK_NEW(arena, float, 2 * size);
    out->scratch = GK_NEW(arena, float, (size_t)(threads * scratch_len(out)));
    return gk_arena_check(arena, err);
}
