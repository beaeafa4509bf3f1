/* Checks that contexts in several threads can share a model on a GPU: each must get exactly the logits that it gets
 * alone, while the others come and go. Usage: gpu-threads MODEL DEVICE */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "ggkit_run.h"

enum { THREADS = 3, ROUNDS = 2, PROMPT = 6, GENERATED = 2 };

typedef struct job {
    const gk_model *model;
    gk_token first;
    double digests[ROUNDS];
} job;

static void check(gk_status status, const gk_error *err) {
    if (status == GK_OK)
        return;
    fprintf(stderr, "gpu-threads: %s\n", err->message);
    _Exit(1);
}

static double generate(const gk_model *model, gk_token first) {
    gk_error err;
    gk_context *context;
    check(gk_context_create(model, &(gk_context_options){.length = PROMPT + GENERATED}, &context, &err), &err);
    gk_token tokens[PROMPT + GENERATED];
    for (int i = 0; i < PROMPT + GENERATED; i++)
        tokens[i] = first + i;
    double digest = 0;
    for (int done = 0, count = PROMPT; done < PROMPT + GENERATED; done += count, count = 1) {
        const float *logits;
        check(gk_context_eval(context, tokens + done, (size_t)count, &logits, &err), &err);
        for (int i = 0; i < gk_model_vocab_size(model); i++)
            digest += logits[i] * (i + 1.0);
    }
    gk_context_free(context);
    return digest;
}

static void *work(void *state) {
    job *own = state;
    for (int round = 0; round < ROUNDS; round++)
        own->digests[round] = generate(own->model, own->first);
    return NULL;
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fputs("usage: gpu-threads MODEL DEVICE\n", stderr);
        return 2;
    }
    gk_error err;
    gk_model *model;
    check(gk_model_load(argv[1], &(gk_model_options){.device = argv[2]}, &model, &err), &err);
    job jobs[THREADS];
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) {
        jobs[i] = (job){model, 10 * i};
        if (pthread_create(&threads[i], NULL, work, &jobs[i]) != 0)
            check(GK_ERR_MEMORY, &(gk_error){.message = "cannot start a thread"});
    }
    int agreed = 0;
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    for (int i = 0; i < THREADS; i++) {
        double alone = generate(model, jobs[i].first);
        for (int round = 0; round < ROUNDS; round++)
            agreed += jobs[i].digests[round] == alone;
    }
    gk_model_free(model);
    printf("%d of %d runs agree\n", agreed, THREADS * ROUNDS);
    return agreed != THREADS * ROUNDS;
}
