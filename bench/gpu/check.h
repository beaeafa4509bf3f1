/* The parts of gpu-check. Each step runs in a process of its own, so that a crash or a hang stops no other. */
#ifndef GK_BENCH_GPU_CHECK_H
#define GK_BENCH_GPU_CHECK_H

#include "runtime/model.h"

typedef enum shape_id { DENSE_7B, GROUPED_8B, EXPERTS_30B } shape_id;

/* A model with random weights. */
typedef struct shape {
    shape_id id;
    const char *type; /* Of its matrices, or Q4_K_M. */
    int layers;       /* 0 for all. */
} shape;

typedef struct speeds {
    double prefill, decode; /* Tokens a second. */
} speeds;

/* What steps leave for later ones, in memory that all the processes share. 0 for what was not measured. */
typedef struct figures {
    double bytes_per_second, flops;
    speeds cuda[8]; /* By the step's place among the shapes. */
    int misses;
} figures;

typedef struct job {
    const char *folder, *device;
    bool rehearses; /* With toy sizes. */
    shape shape;
    int place;
    figures *figures;
} job;

/* A step ends its line of the report, unless it fails. */
typedef gk_status step_fn(const job *job, gk_error *err);

step_fn check_kernels, check_threads, check_losses, check_shape; /* answers.c */
step_fn time_shape, time_depth, time_sequences, time_perplexity; /* speed.c */

/* shapes.c. Nothing is ever freed, since the step's process ends. */
gk_status load_shape(const job *job, gk_model **out, double *loading_seconds, gk_error *err);
const char *shape_name(shape_id id);
const gk_token *some_tokens(const gk_model *model); /* As many as any step needs. */

#endif
