#include "calibrate/speed.h"

#include <math.h>
#include <stdlib.h>

#include "base/random.h"
#include "base/system.h"

typedef struct bench {
    const gk_speed_job *job;
    gk_model *model;
    gk_context_options context;
    int started;
    gk_sequence sequences[GK_MOST_SEQUENCES];
} bench;

/* Appends tokens to the first `width` sequences, `size` at a time. Each has the text from another place on. */
static gk_status feed(bench *b, int width, const gk_token *tokens, int count, int size, gk_error *err) {
    for (int done = 0; done < count; done += size) {
        for (int i = 0; i < width; i++)
            b->sequences[i] = (gk_sequence){b->sequences[i].context, tokens + done + i, (size_t)size};
        GK_TRY(gk_context_eval_many(b->sequences, (size_t)width, err));
    }
    return GK_OK;
}

static gk_status time_test(bench *b, gk_speed t, gk_token *tokens, gk_error *err) {
    int count = t.prompt + t.generation, size = GK_MAX(t.prompt, 1);
    uint64_t random = 0;
    for (int i = 0; i < t.depth + count + t.sequences; i++)
        tokens[i] = (gk_token)(gk_random(&random) % b->model->hparams.vocab);
    GK_TRY(feed(b, t.sequences, tokens, t.depth, t.depth, err));
    if (!b->job->no_warmup)
        GK_TRY(feed(b, t.sequences, tokens + t.depth, size, size, err));
    gk_mean rate = {0};
    for (int i = b->job->repetitions; i > 0; i--) {
        for (int s = 0; s < t.sequences; s++)
            gk_context_truncate(b->sequences[s].context, (size_t)t.depth);
        double start = gk_seconds();
        GK_TRY(feed(b, t.sequences, tokens + t.depth, count, size, err));
        gk_mean_add(&rate, count * t.sequences / (gk_seconds() - start));
    }
    t.rate = rate.value;
    t.deviation = gk_mean_error(&rate) * sqrt(rate.count);
    t.bandwidth = t.generation && t.sequences == 1 ? t.rate * gk_model_bytes_per_token(b->model) / 1e9 : NAN;
    b->job->on_result(b->job->user, b->sequences[0].context, &t);
    return GK_OK;
}

static gk_status run_test(bench *b, gk_speed t, gk_error *err) {
    if (t.prompt + t.generation == 0 || t.sequences == 0)
        return GK_OK;
    b->context.length = GK_MAX(t.depth + t.prompt + t.generation, t.sequences); /* A batch is at most that long. */
    if ((uint32_t)b->context.length > gk_model_positions(b->model))
        return gk_fail(err, GK_ERR_LIMIT, "%s: it has only %u positions; time fewer tokens", b->model->plan->path,
                       gk_model_positions(b->model));
    gk_token *tokens = malloc(((size_t)b->context.length + (size_t)t.sequences) * sizeof *tokens);
    gk_status status = tokens ? GK_OK : gk_fail_memory(err);
    int made = 0;
    for (; status == GK_OK && made < t.sequences; made++)
        status = gk_context_create(b->model, &b->context, &b->sequences[made].context, err);
    if (status == GK_OK && !b->started++)
        b->job->on_start(b->job->user, b->sequences[0].context);
    status = status == GK_OK ? time_test(b, t, tokens, err) : status;
    while (made > 0)
        gk_context_free(b->sequences[--made].context);
    free(tokens);
    return status;
}

static gk_status run_tests(bench *b, gk_error *err) {
    const gk_speed_job *job = b->job;
    for (const int *depth = job->depths.values; depth < job->depths.values + job->depths.count; depth++) {
        for (int i = 0; i < job->prompts.count; i++)
            GK_TRY(run_test(b, (gk_speed){.prompt = job->prompts.values[i], .depth = *depth, .sequences = 1}, err));
        for (int i = 0; i < job->generations.count * job->sequences.count; i++)
            GK_TRY(run_test(b,
                            (gk_speed){.generation = job->generations.values[i / job->sequences.count],
                                       .depth = *depth,
                                       .sequences = job->sequences.values[i % job->sequences.count]},
                            err));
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
                                            .batch = gk_counts_largest(&job->batches),
                                            .key_type = job->key_type,
                                            .value_type = job->value_type};
    bench b = {job, .context = {.key_type = job->key_type, .value_type = job->value_type}};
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
