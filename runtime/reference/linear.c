/* The LINEAR step. A plain matrix is a stack of one. */
#include "runtime/reference/reference.h"

#include <math.h>

#include "base/parallel.h"

static float limit(float x, float bound) {
    return bound > 0 && fabsf(x) > bound ? copysignf(bound, x) : x;
}

/* What an output becomes, given matrix number `which`'s product. A gate takes its two matrices in order. */
static float finish(const gk_linear_step *step, int which, float output, float product) {
    switch (step->finish) {
    case GK_FINISH_ADD: product += output; break;
    case GK_FINISH_ACTIVATE: return gk_scalar_activate(step->activation, product);
    case GK_FINISH_GATE:
        if (which == 0)
            return gk_scalar_activate(step->activation, product);
        return output * (step->activation == GK_CLAMPED_SILU ? limit(product, 7) + 1 : product);
    case GK_FINISH_STORE: break;
    }
    return step->softcap > 0 ? step->softcap * tanhf(product / step->softcap) : limit(product, step->clamp);
}

typedef struct product_job {
    const gk_reference *r;
    const gk_linear_step *step;
    gk_batch_rows rows;
    int which;
    float *output;
} product_job;

static void multiply_row(const product_job *job, int choice, int64_t row, float *weights) {
    const gk_linear_step *step = job->step;
    const gk_frame *frame = &job->r->frame;
    const gk_matrix *matrix = &step->matrix[job->which];
    const int64_t *width = frame->program->width, at = choice * matrix->stride + row;
    bool decoded = false;
    for (int token = 0; token < job->rows.count; token++) {
        for (int use = 0; use < GK_MAX(step->stack.uses, 1); use++) {
            if (gk_stack_choice(frame, &step->stack, job->rows.first + token, use) != choice)
                continue;
            if (!decoded)
                gk_decode_row(matrix, at, weights);
            decoded = true;
            const float *x = job->r->normed + token * width[step->input] + use * step->stack.input_stride;
            float product = gk_scalar_dot(weights, x, matrix->cols) * (matrix->scale ? matrix->scale[choice] : 1);
            float *y = &job->output[token * width[step->output] + use * step->stack.output_stride + row];
            *y = finish(step, job->which, *y,
                        (product + (matrix->bias ? matrix->bias[at] : 0)) * gk_or_one(step->scale));
        }
    }
}

/* A matrix has as many shares of rows as there are threads. */
static void multiply_share(void *state, int64_t share, int worker) {
    const product_job *job = state;
    int64_t rows = job->step->matrix[job->which].rows, shares = job->r->frame.capacity.threads;
    for (int choice = 0; choice < GK_MAX(job->step->stack.matrices, 1); choice++)
        for (int64_t row = rows * share / shares; row < rows * (share + 1) / shares; row++)
            multiply_row(job, choice, row, job->r->scratch + worker * job->r->scratch_len);
}

void gk_reference_linear(const gk_reference *r, const gk_step *whole, const gk_batch *batch) {
    const gk_linear_step *step = &whole->linear;
    const gk_frame *frame = &r->frame;
    product_job job = {.r = r, .step = step, .rows = gk_step_rows(whole, batch)};
    if (job.rows.count == 0)
        return;
    for (int token = 0; token < job.rows.count; token++) {
        for (int use = 0; use < (step->stack.input_stride ? step->stack.uses : 1); use++) {
            int64_t at = use * step->stack.input_stride;
            gk_scalar_norm(&step->norm, gk_frame_row(frame, step->input, job.rows.first + token) + at,
                           r->normed + token * frame->program->width[step->input] + at, step->matrix[0].cols);
        }
    }
    job.output =
        gk_frame_row(frame, step->output, step->output == GK_BUF_LOGITS ? 0 : job.rows.first) + step->output_first;
    for (; job.which < step->matrix_count; job.which++) {
        gk_parallel_for(frame->capacity.threads, frame->capacity.threads, multiply_share, &job);
        if (step->finish == GK_FINISH_STORE)
            job.output += step->matrix[job.which].rows;
    }
}
