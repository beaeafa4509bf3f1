/* The LINEAR step: norm and encode the input, then share out strips of matrix rows. */
#include "runtime/cpu/session.h"

#include <assert.h>
#include <math.h>
#include <string.h>

enum {
    OUTPUT_LEAD = 8,                       /* Tokens. */
    STACK_TOKENS = 8 * GK_CPU_TOKEN_GROUP, /* The most that go through one matrix of a stack together. */
    OWN_TOKENS = GK_CPU_TOKEN_GROUP,       /* So few are quicker for each worker to encode than to wait for. */
    OUTLIER = 16,                          /* Times the mean size in its row. */
};

_Static_assert(GK_CPU_LONG_STRIP <= GK_CPU_TOKEN_GROUP * GK_CPU_STRIP, "room for a single token's products");

/* A token's use of a matrix in a stack. */
typedef struct stack_use {
    int row, use;
} stack_use;

typedef struct linear_job {
    const gk_cpu_session *session;
    const gk_linear_step *step;
    const gk_cpu_scratch *scratch;
    int first_token, tokens;
    gk_cpu_input inputs[3];
    bool apart;            /* Each token goes in as two: without its outliers, and with nothing else. */
    int choice;            /* The matrix of a stack. */
    const stack_use *uses; /* With a stack, in place of consecutive tokens. */
} linear_job;

static size_t row_bytes(const gk_matrix *matrix) {
    return gk_row_bytes(matrix->type, matrix->cols);
}

/* Matrices of one type share the input of the first. */
static int input_of(const gk_linear_step *step, int matrix) {
    int first = 0;
    while (step->matrix[first].type->id != step->matrix[matrix].type->id)
        first++;
    return first;
}

void gk_cpu_prepare_linear(gk_cpu_session *session) {
    gk_frame *frame = &session->frame;
    size_t input[3] = {0}, own_input[3] = {0}, last_row = 0;
    size_t tokens = (size_t)gk_round_up(GK_MAX(frame->capacity.batch, 2 * frame->capacity.outputs), GK_CPU_TOKEN_GROUP);
    for (const gk_step *step = frame->program->steps; step < frame->program->steps + frame->program->step_count;
         step++) {
        for (int m = 0; step->kind == GK_STEP_LINEAR && m < step->linear.matrix_count; m++) {
            const gk_matrix *matrix = &step->linear.matrix[m];
            int slot = input_of(&step->linear, m);
            size_t size = gk_cpu_product_for(session->kernels, matrix->type)->input_size(matrix->cols);
            input[slot] = GK_MAX(input[slot], size);
            own_input[slot] = GK_MAX(own_input[slot], size * (step->linear.stack.matrices ? STACK_TOKENS : OWN_TOKENS));
            if (matrix->rows % GK_CPU_ROW_GROUP)
                last_row = GK_MAX(last_row, row_bytes(matrix));
        }
    }
    for (int m = 0; m < 3; m++)
        session->inputs[m] = gk_frame_alloc(frame, tokens, input[m]);
    for (int i = 0; i < session->team.running; i++) {
        gk_cpu_scratch *scratch = &session->scratch[i];
        scratch->part = gk_frame_alloc(frame, (size_t)gk_program_widest(frame->program), sizeof(float));
        scratch->last_rows = gk_frame_alloc(frame, GK_CPU_ROW_GROUP, last_row);
        for (int m = 0; m < 3; m++)
            scratch->inputs[m] = gk_frame_alloc(frame, 1, own_input[m]);
        for (int m = 0; m < 2; m++)
            scratch->products[m] = gk_frame_alloc(frame, GK_MAX(tokens, STACK_TOKENS), GK_CPU_STRIP * sizeof(float));
    }
}

static float *token_row(const linear_job *job, gk_buffer buffer, int64_t use_stride, int token) {
    const gk_frame *frame = &job->session->frame;
    if (job->uses)
        return gk_frame_row(frame, buffer, job->uses[token].row) + job->uses[token].use * use_stride;
    return gk_frame_row(frame, buffer, buffer == GK_BUF_LOGITS ? token : job->first_token + token);
}

static const gk_cpu_product *product_of(const linear_job *job, int matrix) {
    return gk_cpu_product_for(job->session->kernels, job->step->matrix[matrix].type);
}

static const float *input_row(const linear_job *job, int token) {
    const gk_linear_step *step = job->step;
    const float *row = token_row(job, step->input, step->stack.input_stride, token);
    if (step->norm.kind == GK_NORM_NONE)
        return row;
    job->session->kernels->norm(&step->norm, row, job->scratch->row, step->matrix[0].cols);
    return job->scratch->row;
}

/* The size above which a value is an outlier, or infinity if none is. */
static float outlier_bound(const float *row, int64_t count) {
    float sum = 0, largest = 0;
#pragma omp simd reduction(+ : sum) reduction(max : largest)
    for (int64_t i = 0; i < count; i++) {
        sum += fabsf(row[i]);
        largest = GK_MAX(largest, fabsf(row[i]));
    }
    float bound = OUTLIER * sum / (float)count;
    return largest > bound ? bound : INFINITY;
}

/* An outlier coarsens the rounding of its whole run, and before the logits no later layer makes up for that. Q8_0's
 * kernels see to it themselves. */
static bool takes_outliers_apart(const linear_job *job) {
    const gk_matrix *matrix = job->step->matrix;
    bool rounds = matrix->type->block_len > 1 && !gk_type_is(matrix->type, GK_TYPE_Q8_0);
    for (int token = 0; rounds && job->step->output == GK_BUF_LOGITS && token < job->tokens; token++)
        if (outlier_bound(input_row(job, token), matrix->cols) < INFINITY)
            return true;
    return false;
}

static void encode_row(const linear_job *job, int place, const float *row) {
    for (int m = 0; m < job->step->matrix_count; m++)
        if (input_of(job->step, m) == m)
            product_of(job, m)->encode(&job->inputs[m], place, row);
}

static void encode_token(const linear_job *job, int token) {
    const float *row = input_row(job, token);
    if (!job->apart) {
        encode_row(job, token, row);
        return;
    }
    int64_t cols = job->step->matrix[0].cols;
    float bound = outlier_bound(row, cols), *part = job->scratch->part;
    for (int outliers = 0; outliers < 2; outliers++) {
        for (int64_t i = 0; i < cols; i++)
            part[i] = (fabsf(row[i]) > bound) == outliers ? row[i] : 0;
        encode_row(job, 2 * token + outliers, part);
    }
}

static void encode_batch(const linear_job *job, gk_worker *worker) {
    int groups = (int)gk_ceil_div(job->tokens, GK_CPU_TOKEN_GROUP);
    for (int task = gk_first_task(worker, groups); task >= 0; task = gk_next_task(worker)) {
        int first = task * GK_CPU_TOKEN_GROUP;
        for (int token = first; token < GK_MIN(job->tokens, first + GK_CPU_TOKEN_GROUP); token++)
            encode_token(job, token);
    }
}

static void add_parts(const float *parts, float *dst, int rows) {
#pragma omp simd
    for (int i = 0; i < rows; i++)
        dst[i] = parts[i] + parts[GK_CPU_STRIP + i];
}

/* `rows` is whole groups, or else the part of a group that ends the matrix. */
static void multiply_strip(const linear_job *job, int m, int64_t first, int rows, float *out) {
    const gk_matrix *matrix = &job->step->matrix[m];
    const uint8_t *weights = gk_matrix_row(matrix, job->choice * matrix->stride + first);
    if (rows < GK_CPU_ROW_GROUP) {
        size_t stride = row_bytes(matrix);
        weights = memcpy(job->scratch->last_rows, weights, rows * stride);
        memset(job->scratch->last_rows + rows * stride, 0, (GK_CPU_ROW_GROUP - rows) * stride);
        rows = GK_CPU_ROW_GROUP;
    }
    product_of(job, m)->multiply(&job->inputs[m], weights, rows, out);
    for (int token = 0; job->apart && token < job->tokens; token++)
        add_parts(out + 2 * token * GK_CPU_STRIP, out + token * GK_CPU_STRIP, rows);
    for (int token = 0; matrix->scale && token < job->tokens; token++)
        job->session->kernels->scale(out + token * GK_CPU_STRIP, matrix->scale[job->choice], out + token * GK_CPU_STRIP,
                                     rows);
}

/* Tokens' rows are too far apart for the hardware to foresee. */
static void prefetch_output(const float *dst, int count) {
    for (int i = 0; i < count; i += 16)
        __builtin_prefetch(dst + i, 1);
}

/* A gate's strip takes the same rows of both its matrices. */
static void run_strip(const linear_job *job, int m, int64_t first, int rows) {
    const gk_linear_step *step = job->step;
    const float *bias[2] = {0};
    for (int i = 0; i < (step->finish == GK_FINISH_GATE ? 2 : 1); i++) {
        multiply_strip(job, m + i, first, rows, job->scratch->products[i]);
        bias[i] = step->matrix[m + i].bias ? step->matrix[m + i].bias + job->choice * step->matrix[m + i].stride + first
                                           : NULL;
    }
    int64_t column = step->output_first + first, stride = step->stack.output_stride;
    for (int i = 0; i < m; i++)
        column += step->matrix[i].rows;
    for (int token = 0; token < job->tokens; token++) {
        const float *product[2] = {job->scratch->products[0] + token * GK_CPU_STRIP,
                                   job->scratch->products[1] + token * GK_CPU_STRIP};
        if (token + OUTPUT_LEAD < job->tokens)
            prefetch_output(token_row(job, step->output, stride, token + OUTPUT_LEAD) + column, rows);
        job->session->kernels->finish(step, product, bias, token_row(job, step->output, stride, token) + column, rows);
    }
}

/* Groups of rows are numbered along the output row. */
static int64_t groups_in(const gk_linear_step *step, int m) {
    return m > 0 && step->finish == GK_FINISH_GATE ? 0 : gk_ceil_div(step->matrix[m].rows, GK_CPU_ROW_GROUP);
}

static void run_groups(const linear_job *job, int64_t first_group, int64_t end_group) {
    for (int m = 0; end_group > 0; m++) {
        int64_t first = GK_MAX(first_group, 0) * GK_CPU_ROW_GROUP;
        int64_t rows = GK_MIN(end_group * GK_CPU_ROW_GROUP, job->step->matrix[m].rows) - first;
        int odd = (int)(rows % GK_CPU_ROW_GROUP);
        if (rows >= GK_CPU_ROW_GROUP)
            run_strip(job, m, first, (int)rows - odd);
        if (odd > 0)
            run_strip(job, m, first + rows - odd, odd);
        first_group -= groups_in(job->step, m);
        end_group -= groups_in(job->step, m);
    }
}

/* A single token wants long streams, and so the fewest tasks that share out evenly. For a batch, wide strips read the
 * input less often, but narrow ones share out better. */
static int count_tasks(const linear_job *job, int64_t groups) {
    int threads = job->session->team.running;
    if (job->inputs->tokens == 1)
        return (int)GK_MIN(groups, gk_round_up(gk_ceil_div(groups * GK_CPU_ROW_GROUP, GK_CPU_LONG_STRIP), threads));
    int64_t wide = gk_ceil_div(groups * GK_CPU_ROW_GROUP, GK_CPU_STRIP);
    return (int)(wide >= 8 * threads ? wide : groups);
}

static void point_inputs(linear_job *job, void *const memory[3]) {
    for (int m = 0; m < job->step->matrix_count; m++)
        job->inputs[m] = (gk_cpu_input){.type = job->step->matrix[m].type,
                                        .data = memory[input_of(job->step, m)],
                                        .cols = job->step->matrix[m].cols,
                                        .tokens = job->tokens * (1 + job->apart)};
}

static void run_matrices(linear_job *job, gk_worker *worker, int64_t groups) {
    job->apart = takes_outliers_apart(job);
    bool encoded = job->tokens * (1 + job->apart) > OWN_TOKENS;
    point_inputs(job, encoded ? job->session->inputs : job->scratch->inputs);
    if (encoded)
        encode_batch(job, worker);
    int tasks = count_tasks(job, groups);
    assert(tasks > 0);
    for (int task = gk_first_task(worker, tasks); task >= 0; task = gk_next_task(worker)) {
        for (int token = 0; !encoded && token < job->tokens; token++)
            encode_token(job, token);
        encoded = true;
        run_groups(job, groups * task / tasks, groups * (task + 1) / tasks);
    }
}

/* ---- Stacks */

static void run_uses(linear_job job, const stack_use *uses, int count, int64_t first_group, int64_t end_group) {
    int64_t strip = (count == 1 ? GK_CPU_LONG_STRIP : GK_CPU_STRIP) / GK_CPU_ROW_GROUP;
    job.tokens = count;
    job.uses = uses;
    point_inputs(&job, job.scratch->inputs);
    for (int token = 0; token < count; token++)
        encode_token(&job, token);
    for (int64_t group = first_group; count > 0 && group < end_group; group += strip)
        run_groups(&job, group, GK_MIN(group + strip, end_group));
}

/* A task is some rows of one matrix, and finds its own tokens: that costs far less than multiplying them, and spares
 * the workers a wait. With one token, the tasks go by its uses, so that each worker's share is as heavy. */
static void run_stack(linear_job *job, gk_worker *worker, int64_t groups) {
    const gk_frame *frame = &job->session->frame;
    const gk_stack *stack = &job->step->stack;
    int choices = job->tokens == 1 ? stack->uses : stack->matrices, threads = job->session->team.running;
    int parts =
        (int)GK_MIN(groups, stack->uses % threads ? gk_ceil_div(4 * threads, (int64_t)job->tokens * stack->uses) : 1);
    assert(parts > 0);
    for (int task = gk_first_task(worker, choices * parts); task >= 0; task = gk_next_task(worker)) {
        int64_t first_group = groups * (task % parts) / parts, end_group = groups * (task % parts + 1) / parts;
        job->choice = job->tokens == 1 ? gk_stack_choice(frame, stack, job->first_token, task / parts) : task / parts;
        stack_use uses[STACK_TOKENS];
        int count = 0;
        for (int row = job->first_token; row < job->first_token + job->tokens; row++) {
            for (int use = 0; use < stack->uses; use++) {
                if (job->tokens == 1 ? use == task / parts : gk_stack_choice(frame, stack, row, use) == job->choice)
                    uses[count++] = (stack_use){row, use};
                if (count == STACK_TOKENS) {
                    run_uses(*job, uses, count, first_group, end_group);
                    count = 0;
                }
            }
        }
        run_uses(*job, uses, count, first_group, end_group);
    }
}

void gk_cpu_linear(gk_cpu_run *run, const gk_step *step) {
    gk_batch_rows rows = gk_step_rows(step, run->batch);
    linear_job job = {.session = run->session,
                      .step = &step->linear,
                      .scratch = run->scratch,
                      .first_token = rows.first,
                      .tokens = rows.count};
    int64_t groups = 0;
    for (int m = 0; m < job.step->matrix_count; m++)
        groups += groups_in(job.step, m);
    if (job.tokens > 0)
        (job.step->stack.matrices ? run_stack : run_matrices)(&job, run->worker, groups);
}
