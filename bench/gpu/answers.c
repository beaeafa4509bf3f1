/* The steps that check a device's answers. */
#include <math.h>
#include <pthread.h>
#include <stdio.h>

#include "base/system.h"
#include "bench/gpu/check.h"
#include "runtime/context.h"
#include "runtime/selftest/selftest.h"

typedef struct tally {
    int passed, failed;
    float worst;
} tally;

static bool count_case(void *user, const char *name, float worst, const gk_error *failure) {
    tally *t = user;
    if (failure)
        printf("\n    %s: %s", name, failure->message);
    ++*(failure ? &t->failed : &t->passed);
    t->worst = GK_MAX(t->worst, worst);
    return t->failed < 10;
}

static gk_status conclude(const tally *t, gk_error *err) {
    if (t->failed || !t->passed)
        return gk_fail(err, GK_ERR_DEVICE, "%d cases disagree with the scalar back end", t->failed);
    printf("%d passed; the largest error was %.0f%% of its tolerance\n", t->passed, 100 * t->worst);
    return GK_OK;
}

gk_status check_kernels(const job *j, gk_error *err) {
    gk_target target;
    tally t = {0};
    GK_TRY(gk_find_device(j->device, &target, err));
    gk_selftest_kernels(&(gk_selftest){gk_thread_count(0), j->rehearses ? "llama" : NULL, count_case, &t}, &target);
    return conclude(&t, err);
}

gk_status check_shape(const job *j, gk_error *err) {
    gk_model *model;
    double seconds;
    tally t = {0};
    GK_TRY(load_shape(j, &model, &seconds, err));
    gk_selftest_model(&(gk_selftest){gk_thread_count(0), NULL, count_case, &t}, model);
    return conclude(&t, err);
}

static gk_status load_tiny(const job *j, const char *device, int gpu_layers, gk_model **out, gk_error *err) {
    char path[4096];
    snprintf(path, sizeof path, "%s/tiny.gguf", j->folder);
    return gk_model_load(path, &(gk_model_options){.device = device, .gpu_layers = gpu_layers}, out, err);
}

/* ---- A trained model from end to end */

static gk_status mean_loss(const gk_model *model, int batch, int count, double *out, gk_error *err) {
    gk_context *context;
    GK_TRY(gk_context_create(model, &(gk_context_options){.length = count, .batch = batch}, &context, err));
    const gk_token *tokens = some_tokens(model);
    *out = 0;
    for (int done = 0; done < count; done += batch) {
        float losses[256];
        GK_TRY(gk_context_advance(context, tokens + done, batch, 0, NULL, err));
        GK_TRY(gk_context_losses(context, 0, batch, tokens + done + 1, losses, err));
        for (int i = 0; i < batch; i++)
            *out += losses[i] / count;
    }
    return GK_OK;
}

gk_status check_losses(const job *j, gk_error *err) {
    int count = j->rehearses ? 12 : 256;
    /* The CPU's share of a partial offload rounds activations to 8 bits. */
    const struct {
        const char *name;
        int batch, gpu_layers;
        double tolerance;
    } ways[] = {{"in one batch", count, -1, 0.002},
                {"by fours", 4, -1, 0.002},
                {"singly", 1, -1, 0.002},
                {"partly offloaded", count, 1, 0.02}};
    gk_model *model;
    double expected, found;
    GK_TRY(load_tiny(j, "scalar", 0, &model, err));
    GK_TRY(mean_loss(model, count, count, &expected, err));
    printf("scalar %.4f", expected);
    for (size_t i = 0; i < GK_COUNT(ways); i++) {
        GK_TRY(load_tiny(j, j->device, ways[i].gpu_layers, &model, err));
        GK_TRY(mean_loss(model, ways[i].batch, count, &found, err));
        printf(", %s %.4f", ways[i].name, found);
        if (!(fabs(found - expected) <= ways[i].tolerance))
            return gk_fail(err, GK_ERR_DEVICE, "they differ by more than %g", ways[i].tolerance);
    }
    putchar('\n');
    return GK_OK;
}

/* ---- Each context must get exactly the logits that it gets alone, while others come and go. */

enum { THREADS = 3, ROUNDS = 2, PROMPT = 10, GENERATED = 2 };

typedef struct worker {
    const gk_model *model;
    const gk_token *tokens;
    double digests[ROUNDS];
    gk_error err;
} worker;

static gk_status generate(const worker *w, double *digest, gk_error *err) {
    gk_context *context;
    GK_TRY(gk_context_create(w->model, &(gk_context_options){.length = PROMPT + GENERATED}, &context, err));
    *digest = 0;
    for (int done = 0, count = PROMPT; done < PROMPT + GENERATED; done += count, count = 1) {
        const float *logits;
        GK_TRY(gk_context_eval(context, w->tokens + done, (size_t)count, &logits, err));
        for (int i = 0; i < gk_model_vocab_size(w->model); i++)
            *digest += logits[i] * (i + 1.0);
    }
    gk_context_free(context);
    return GK_OK;
}

static void *work(void *state) {
    worker *w = state;
    for (int round = 0; round < ROUNDS; round++)
        if (generate(w, &w->digests[round], &w->err) != GK_OK)
            return &w->err;
    return NULL;
}

gk_status check_threads(const job *j, gk_error *err) {
    static worker workers[THREADS];
    pthread_t threads[THREADS];
    gk_model *model;
    GK_TRY(load_tiny(j, j->device, 0, &model, err));
    const gk_token *tokens = some_tokens(model);
    for (int i = 0; i < THREADS; i++) {
        workers[i] = (worker){model, tokens + 20 * i};
        if (pthread_create(&threads[i], NULL, work, &workers[i]) != 0)
            return gk_fail(err, GK_ERR_MEMORY, "cannot start a thread");
    }
    for (int i = 0; i < THREADS; i++) {
        void *failure;
        pthread_join(threads[i], &failure);
        if (failure)
            return gk_fail(err, GK_ERR_DEVICE, "%s", workers[i].err.message);
    }
    for (int i = 0; i < THREADS; i++) {
        double alone;
        GK_TRY(generate(&workers[i], &alone, err));
        for (int round = 0; round < ROUNDS; round++)
            if (workers[i].digests[round] != alone)
                return gk_fail(err, GK_ERR_DEVICE, "a context's logits differ from those that it gets alone");
    }
    printf("%d runs agree\n", THREADS * ROUNDS);
    return GK_OK;
}
