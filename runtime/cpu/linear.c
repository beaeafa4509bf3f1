/* The LINEAR step: norm and encode the input, then share out strips of matrix rows. */
#include "runtime/cpu/session.h"

#include "runtime/lower.h"

#include <string.h>

typedef struct linear_job {
    const gk_cpu_session *session;
    const gk_linear_step *step;
    const gk_cpu_scratch *scratch;
    int first_token, tokens;
    int strip; /* Rows in a task. */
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

static size_t input_bytes(const gk_matrix *matrix) {
    size_t cols = (size_t)matrix->cols;
    return matrix->type->block_len == 1 ? cols * sizeof(float) : cols / GK_CPU_RUN * sizeof(gk_cpu_run);
}

void gk_cpu_prepare_linear(gk_cpu_session *session) {
    size_t input[3] = {0}, last_row = 0;
    for (int i = 0; i < session->program->step_count; i++) {
        const gk_step *step = &session->program->steps[i];
        for (int m = 0; step->kind == GK_STEP_LINEAR && m < step->linear.matrix_count; m++) {
            const gk_matrix *matrix = &step->linear.matrix[m];
            int slot = input_of(&step->linear, m);
            input[slot] = GK_MAX(input[slot], input_bytes(matrix));
            if (matrix->rows % GK_CPU_ROW_GROUP)
                last_row = GK_MAX(last_row, row_bytes(matrix));
        }
    }
    size_t tokens = (size_t)gk_round_up(session->capacity.batch, GK_CPU_TOKEN_GROUP);
    for (int m = 0; m < 3; m++)
        session->inputs[m] = gk_cpu_alloc(session, tokens, input[m]);
    for (int i = 0; i < session->team.size; i++) {
        gk_cpu_scratch *scratch = &session->scratch[i];
        scratch->last_rows = gk_cpu_alloc(session, GK_CPU_STRIP, last_row);
        for (int m = 0; m < 3; m++)
            scratch->inputs[m] = gk_cpu_alloc(session, 1, input[m]);
        for (int m = 0; m < 2; m++)
            scratch->products[m] = gk_cpu_alloc(session, tokens, sizeof *scratch->products[m]);
    }
}

static const gk_cpu_product *product_of(const linear_job *job, int matrix) {
    return &job->session->kernels->products[job->step->matrix[matrix].type->id];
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
    for (int task = gk_first_task(worker, groups); task >= 0; task = gk_next_task(worker))
        for (int token = task * GK_CPU_TOKEN_GROUP; token < GK_MIN(job->tokens, (task + 1) * GK_CPU_TOKEN_GROUP);
             token++)
            encode_token(job, token);
}

static void multiply_strip(const linear_job *job, int m, int64_t first, int rows, float (*out)[GK_CPU_STRIP]) {
    const gk_matrix *matrix = &job->step->matrix[m];
    size_t stride = row_bytes(matrix);
    const uint8_t *weights = gk_matrix_row(matrix, first);
    int padded = (int)gk_round_up(rows, GK_CPU_ROW_GROUP);
    if (padded > rows) {
        weights = memcpy(job->scratch->last_rows, weights, rows * stride);
        memset(job->scratch->last_rows + rows * stride, 0, (padded - rows) * stride);
    }
    product_of(job, m)->multiply(&job->inputs[m], weights, padded, out);
}

static int strips_in(const linear_job *job, int matrix) {
    return (int)gk_ceil_div(job->step->matrix[matrix].rows, job->strip);
}

/* Strips are numbered along the output row. A gate's strip takes the same rows of both its matrices. */
static void run_strip(const linear_job *job, int strip) {
    const gk_linear_step *step = job->step;
    int m = 0;
    int64_t column = 0;
    for (; strip >= strips_in(job, m); m++) {
        strip -= strips_in(job, m);
        column += step->matrix[m].rows;
    }
    int64_t first = (int64_t)strip * job->strip;
    int rows = (int)GK_MIN(job->strip, step->matrix[m].rows - first);
    const float *bias[2] = {0};
    for (int i = 0; i < (step->finish == GK_FINISH_GATE ? 2 : 1); i++) {
        multiply_strip(job, m + i, first, rows, job->scratch->products[i]);
        bias[i] = step->matrix[m + i].bias ? step->matrix[m + i].bias + first : NULL;
    }
    int first_row = step->output == GK_BUF_LOGITS ? 0 : job->first_token;
    for (int token = 0; token < job->tokens; token++) {
        const float *product[2] = {job->scratch->products[0][token], job->scratch->products[1][token]};
        float *dst = gk_cpu_row(job->session, step->output, first_row + token) + column + first;
        job->session->kernels->finish(step, product, bias, dst, rows);
    }
}

void gk_cpu_linear(const gk_cpu_session *session, gk_worker *worker, const gk_batch *batch,
                   const gk_linear_step *step) {
    linear_job job = {session, step, &session->scratch[worker->id]};
    job.first_token = step->outputs_only ? batch->first_output : 0;
    job.tokens = step->outputs_only ? batch->output_count : batch->count;
    if (job.tokens == 0)
        return;
    /* Wide strips read a batch's input less often, but narrow ones share out more evenly. */
    bool wide = job.tokens > 1 && step->matrix[0].rows >= 8 * GK_CPU_STRIP * session->team.size;
    job.strip = wide ? GK_CPU_STRIP : GK_CPU_ROW_GROUP;

    /* One token is quicker for each worker to encode than to wait for. */
    bool encoded = job.tokens > 1;
    int strips = 0;
    for (int m = 0; m < step->matrix_count; m++) {
        void *data = (encoded ? session->inputs : job.scratch->inputs)[input_of(step, m)];
        job.inputs[m] = (gk_cpu_input){data, step->matrix[m].cols, job.tokens};
        if (m == 0 || step->finish != GK_FINISH_GATE)
            strips += strips_in(&job, m);
    }
    if (encoded)
        encode_batch(&job, worker);
    for (int strip = gk_first_task(worker, strips); strip >= 0; strip = gk_next_task(worker)) {
        if (!encoded)
            encode_token(&job, 0);
        encoded = true;
        run_strip(&job, strip);
    }
}
