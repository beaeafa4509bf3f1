/* The LINEAR step: norm and encode the input, then share out strips of matrix rows. */
#include "runtime/cpu/session.h"

#include "runtime/lower.h"

#include <assert.h>
#include <string.h>

enum { OUTPUT_LEAD = 8 }; /* Tokens. */

_Static_assert(GK_CPU_LONG_STRIP <= GK_CPU_TOKEN_GROUP * GK_CPU_STRIP, "room for a single token's products");

typedef struct linear_job {
    const gk_cpu_session *session;
    const gk_linear_step *step;
    const gk_cpu_scratch *scratch;
    int first_token, tokens;
    gk_cpu_input inputs[3];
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
    size_t input[3] = {0}, last_row = 0;
    for (int i = 0; i < session->program->step_count; i++) {
        const gk_step *step = &session->program->steps[i];
        for (int m = 0; step->kind == GK_STEP_LINEAR && m < step->linear.matrix_count; m++) {
            const gk_matrix *matrix = &step->linear.matrix[m];
            int slot = input_of(&step->linear, m);
            input[slot] = GK_MAX(input[slot], session->kernels->products[matrix->type->id]->input_size(matrix->cols));
            if (matrix->rows % GK_CPU_ROW_GROUP)
                last_row = GK_MAX(last_row, row_bytes(matrix));
        }
    }
    size_t tokens = (size_t)gk_round_up(session->capacity.batch, GK_CPU_TOKEN_GROUP);
    for (int m = 0; m < 3; m++)
        session->inputs[m] = gk_cpu_alloc(session, tokens, input[m]);
    for (int i = 0; i < session->team.size; i++) {
        gk_cpu_scratch *scratch = &session->scratch[i];
        scratch->last_rows = gk_cpu_alloc(session, GK_CPU_ROW_GROUP, last_row);
        for (int m = 0; m < 3; m++)
            scratch->inputs[m] = gk_cpu_alloc(session, 1, input[m]);
        for (int m = 0; m < 2; m++)
            scratch->products[m] = gk_cpu_alloc(session, tokens, GK_CPU_STRIP * sizeof(float));
    }
}

static const gk_cpu_product *product_of(const linear_job *job, int matrix) {
    return job->session->kernels->products[job->step->matrix[matrix].type->id];
}

static void encode_token(const linear_job *job, int token) {
    const gk_linear_step *step = job->step;
    const float *row = gk_cpu_row(job->session, step->input, job->first_token + token);
    if (step->norm.kind != GK_NORM_NONE) {
        job->session->kernels->norm(&step->norm, row, job->scratch->row, step->matrix[0].cols);
        row = job->scratch->row;
    }
    for (int m = 0; m < step->matrix_count; m++)
        if (input_of(step, m) == m)
            product_of(job, m)->encode(&job->inputs[m], token, row);
}

static void encode_batch(const linear_job *job, gk_worker *worker) {
    int groups = (int)gk_ceil_div(job->tokens, GK_CPU_TOKEN_GROUP);
    for (int task = gk_first_task(worker, groups); task >= 0; task = gk_next_task(worker)) {
        int first = task * GK_CPU_TOKEN_GROUP;
        for (int token = first; token < GK_MIN(job->tokens, first + GK_CPU_TOKEN_GROUP); token++)
            encode_token(job, token);
    }
}

/* `rows` is whole groups, or else the part of a group that ends the matrix. */
static void multiply_strip(const linear_job *job, int m, int64_t first, int rows, float *out) {
    const gk_matrix *matrix = &job->step->matrix[m];
    const uint8_t *weights = gk_matrix_row(matrix, first);
    if (rows < GK_CPU_ROW_GROUP) {
        size_t stride = row_bytes(matrix);
        weights = memcpy(job->scratch->last_rows, weights, rows * stride);
        memset(job->scratch->last_rows + rows * stride, 0, (GK_CPU_ROW_GROUP - rows) * stride);
        rows = GK_CPU_ROW_GROUP;
    }
    product_of(job, m)->multiply(&job->inputs[m], weights, rows, out);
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
        bias[i] = step->matrix[m + i].bias ? step->matrix[m + i].bias + first : NULL;
    }
    int64_t column = first;
    for (int i = 0; i < m; i++)
        column += step->matrix[i].rows;
    int64_t width = job->session->program->width[step->output];
    float *dst = gk_cpu_row(job->session, step->output, step->output == GK_BUF_LOGITS ? 0 : job->first_token) + column;
    for (int token = 0; token < job->tokens; token++) {
        const float *product[2] = {job->scratch->products[0] + token * GK_CPU_STRIP,
                                   job->scratch->products[1] + token * GK_CPU_STRIP};
        if (token + OUTPUT_LEAD < job->tokens)
            prefetch_output(dst + (token + OUTPUT_LEAD) * width, rows);
        job->session->kernels->finish(step, product, bias, dst + token * width, rows);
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
    if (job->tokens == 1)
        return (int)GK_MIN(groups, gk_round_up(gk_ceil_div(groups * GK_CPU_ROW_GROUP, GK_CPU_LONG_STRIP), threads));
    int64_t wide = gk_ceil_div(groups * GK_CPU_ROW_GROUP, GK_CPU_STRIP);
    return (int)(wide >= 8 * threads ? wide : groups);
}

void gk_cpu_linear(const gk_cpu_session *session, gk_worker *worker, const gk_batch *batch,
                   const gk_linear_step *step) {
    linear_job job = {.session = session, .step = step, .scratch = &session->scratch[worker->id]};
    job.first_token = step->outputs_only ? batch->first_output : 0;
    job.tokens = step->outputs_only ? batch->output_count : batch->count;
    if (job.tokens == 0)
        return;

    bool encoded = job.tokens > 1; /* One token is quicker for each worker to encode than to wait for. */
    int64_t groups = 0;
    for (int m = 0; m < step->matrix_count; m++) {
        void *data = (encoded ? session->inputs : job.scratch->inputs)[input_of(step, m)];
        job.inputs[m] = (gk_cpu_input){data, step->matrix[m].cols, job.tokens};
        groups += groups_in(step, m);
    }
    if (encoded)
        encode_batch(&job, worker);
    int tasks = count_tasks(&job, groups);
    assert(tasks > 0);
    for (int task = gk_first_task(worker, tasks); task >= 0; task = gk_next_task(worker)) {
        if (!encoded)
            encode_token(&job, 0);
        encoded = true;
        run_groups(&job, groups * task / tasks, groups * (task + 1) / tasks);
    }
}
