#include "calibrate/speed.h"

#include <math.h>
#include <stdlib.h>

#include "base/random.h"
#include "base/system.h"

/* Appends tokens: all at once, or one at a time with the logits of each. */
static gk_status feed(gk_context *context, const gk_token *tokens, int count, bool singly, gk_error *err) {
    const float *logits;
    for (int done = 0, size = singly ? 1 : count; done < count; done += size)
        GK_TRY(gk_context_eval(context, tokens + done, (size_t)size, &logits, err));
    return GK_OK;
}

/* Of an embedding, a token reads just one row, so that does not count. */
static double weight_bytes_per_token(const gk_program *program) {
    double bytes = 0;
    for (const gk_step *step = program->steps; step < program->steps + program->step_count; step++)
        for (int i = 0; step->kind == GK_STEP_LINEAR && i < step->linear.matrix_count; i++) {
            const gk_matrix *matrix = &step->linear.matrix[i];
            bytes += (double)gk_row_bytes(matrix->type, matrix->cols) * (double)matrix->rows;
        }
    return bytes;
}

static gk_status time_test(const gk_speed_job *job, gk_context *context, gk_speed t, gk_token *tokens, gk_error *err) {
    const gk_model *model = gk_context_model(context);
    int count = t.prompt + t.generation;
    uint64_t random = 0;
    for (int i = 0; i < t.depth + count; i++)
        tokens[i] = (gk_token)(gk_random(&random) % model->hparams.vocab);
    GK_TRY(feed(context, tokens, t.depth, false, err));
    if (!job->no_warmup)
        GK_TRY(feed(context, tokens + t.depth, t.prompt ? t.prompt : 1, false, err));
    gk_mean rate = {0};
    for (int i = job->repetitions; i > 0; i--) {
        gk_context_truncate(context, (size_t)t.depth);
        double start = gk_seconds();
        GK_TRY(feed(context, tokens + t.depth, count, t.generation > 0, err));
        gk_mean_add(&rate, count / (gk_seconds() - start));
    }
    t.rate = rate.value;
    t.deviation = gk_mean_error(&rate) * sqrt(rate.count);
    t.bandwidth = t.generation ? t.rate * weight_bytes_per_token(&model->program) / 1e9 : NAN;
    job->on_result(job->user, context, &t);
    return GK_OK;
}

typedef struct bench {
    const gk_speed_job *job;
    gk_model *model;
    gk_context_options context;
    int started;
} bench;

static gk_status run_test(bench *b, gk_speed t, gk_error *err) {
    b->context.length = t.depth + t.prompt + t.generation;
    if (b->context.length == t.depth)
        return GK_OK;
    if ((uint32_t)b->context.length > gk_model_positions(b->model))
        return gk_fail(err, GK_ERR_LIMIT, "%s: it has only %u positions; time fewer tokens", b->model->plan->path,
                       gk_model_positions(b->model));
    gk_context *context;
    GK_TRY(gk_context_create(b->model, &b->context, &context, err));
    if (!b->started++)
        b->job->on_start(b->job->user, context);
    gk_token *tokens = malloc((size_t)b->context.length * sizeof *tokens);
    gk_status status = tokens ? time_test(b->job, context, t, tokens, err) : gk_fail_memory(err);
    free(tokens);
    gk_context_free(context);
    return status;
}

static gk_status run_tests(bench *b, gk_error *err) {
    const gk_speed_job *job = b->job;
    for (const int *depth = job->depths.values; depth < job->depths.values + job->depths.count; depth++) {
        for (int i = 0; i < job->prompts.count; i++)
            GK_TRY(run_test(b, (gk_speed){.prompt = job->prompts.values[i], .depth = *depth}, err));
        for (int i = 0; i < job->generations.count; i++)
            GK_TRY(run_test(b, (gk_speed){.generation = job->generations.values[i], .depth = *depth}, err));
    }
    return GK_OK;
}

int gk_counts_largest(const gk_counts *counts) {
    int most = 0;
    for (int i = 0; i < counts->count; i++)
        most = GK_MAX(most, counts->values[i]);
    return most;
}

gk_status gk_measure_speed(const char *path, const gk_speed_job *job, gk_error *err) {
    int longest = GK_MAX(gk_counts_largest(&job->prompts), gk_counts_largest(&job->generations));
    gk_model_options loading = job->loading;
    loading.context = &(gk_context_options){.length = gk_counts_largest(&job->depths) + longest,
                                            .batch = gk_counts_largest(&job->batches)};
    bench b = {job};
    gk_status status = gk_model_load(path, &loading, &b.model, err);
    status = status == GK_OK ? gk_check_predicts(b.model, err) : status;
    for (int i = 0; status == GK_OK && i < job->batches.count * job->threads.count; i++) {
        b.context.batch = job->batches.values[i / job->threads.count];
        b.context.threads = job->threads.values[i % job->threads.count];
        status = run_tests(&b, err);
    }
    gk_model_free(b.model);
    return status;
}
