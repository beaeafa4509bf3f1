#include "calibrate/speed.h"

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

static gk_status time_test(gk_context *context, gk_speed_test t, gk_token *tokens, gk_mean *speed, gk_error *err) {
    int count = t.prompt + t.generation;
    uint64_t random = 0;
    for (int i = 0; i < t.depth + count; i++)
        tokens[i] = (gk_token)(gk_random(&random) % gk_context_model(context)->hparams.vocab);
    GK_TRY(feed(context, tokens, t.depth, false, err));
    if (!t.no_warmup)
        GK_TRY(feed(context, tokens + t.depth, t.prompt ? t.prompt : 1, false, err));
    for (int i = t.repetitions; i > 0; i--) {
        gk_context_truncate(context, (size_t)t.depth);
        double start = gk_seconds();
        GK_TRY(feed(context, tokens + t.depth, count, t.generation > 0, err));
        gk_mean_add(speed, count / (gk_seconds() - start));
    }
    return GK_OK;
}

gk_status gk_measure_speed(gk_context *context, const gk_speed_test *test, gk_mean *speed, gk_error *err) {
    gk_token *tokens = malloc((size_t)gk_context_length(context) * sizeof *tokens);
    gk_status status = tokens ? time_test(context, *test, tokens, speed, err) : gk_fail_memory(err);
    free(tokens);
    return status;
}

double gk_weight_bytes_per_token(const gk_program *program) {
    double bytes = 0;
    for (const gk_step *step = program->steps; step < program->steps + program->step_count; step++)
        for (int i = 0; step->kind == GK_STEP_LINEAR && i < step->linear.matrix_count; i++) {
            const gk_matrix *matrix = &step->linear.matrix[i];
            bytes += (double)gk_row_bytes(matrix->type, matrix->cols) * (double)matrix->rows;
        }
    return bytes;
}
