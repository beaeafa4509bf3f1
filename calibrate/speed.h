/* Tokens per second, measured as llama-bench measures them. */
#ifndef GK_CALIBRATE_SPEED_H
#define GK_CALIBRATE_SPEED_H

#include "calibrate/corpus.h"

enum { GK_MAX_COUNTS = 64, GK_MOST_SEQUENCES = 256 };

typedef struct gk_counts {
    int values[GK_MAX_COUNTS], count;
} gk_counts;

int gk_counts_largest(const gk_counts *counts);

typedef struct gk_speed {
    int prompt, generation; /* Tokens evaluated at once, or one by one. One of the two is 0. */
    int depth;              /* Tokens already in the cache. */
    int sequences;          /* That generate together. */
    double rate, deviation; /* Tokens per second, of all sequences. */
    double bandwidth;       /* GB of weights per second; NaN for a prompt or several sequences. */
} gk_speed;

typedef struct gk_speed_job {
    gk_counts prompts, generations, depths, threads, batches, sequences;
    const char *key_type, *value_type;
    int repetitions;
    bool no_warmup;
    gk_model_options loading;
    void (*on_start)(void *user, const gk_context *context); /* Before the first test. */
    void (*on_result)(void *user, const gk_context *context, const gk_speed *speed);
    void *user;
} gk_speed_job;

/* Times every combination of the job's counts. */
gk_status gk_measure_speed(const char *path, const gk_speed_job *job, gk_error *err);

#endif
