/* Continuous batching. One thread runs the model for all requests: each pass takes a token of every reply under way,
 * and as much of the waiting prompts as will not hold those up. */
#ifndef GK_SERVE_ENGINE_H
#define GK_SERVE_ENGINE_H

#include <pthread.h>

#include "serve/choice.h"

typedef struct gk_engine gk_engine;

/* A request with its choices. One for embeddings has a single choice, which only tells how it ended. */
typedef struct gk_job {
    gk_request request;
    gk_choice *choices; /* As of the last gk_job_update. */
    int count;
    float *vectors;

    /* The engine's own. */
    gk_engine *engine;
    struct gk_job *next;
    gk_choice *posted; /* The choices on their way from the slots, so that neither side waits for the other's work. */
    int admitted, running;
    bool cancelled, has_news;
    pthread_cond_t changed;
} gk_job;

typedef struct gk_engine_counts {
    uint64_t prompt_tokens, reused_tokens, generated_tokens, passes, running, waiting;
} gk_engine_counts;

/* Makes `slots` contexts in all. It takes *first, which becomes NULL. Free *out either way. */
gk_status gk_engine_create(gk_context **first, const gk_context_options *options, int slots, gk_engine **out,
                           gk_error *err);

/* No job may be left. */
void gk_engine_free(gk_engine *engine);

gk_engine_counts gk_engine_count(gk_engine *engine);

/* The job's request has been read, and the rest is zero. It fails with GK_ERR_LIMIT if `most_waiting` others wait. */
gk_status gk_job_submit(gk_engine *engine, gk_job *job, int most_waiting, gk_error *err);

/* Waits up to `seconds` for news, and brings the choices up to date. */
void gk_job_update(gk_job *job, double seconds);

/* Cancels what is left of it, which takes at most a pass. */
void gk_job_free(gk_job *job);

#endif
