/* Tokens per second, measured as llama-bench measures them. */
#ifndef GK_CALIBRATE_SPEED_H
#define GK_CALIBRATE_SPEED_H

#include "calibrate/corpus.h"

typedef struct gk_speed_test {
    int prompt, generation; /* Tokens to evaluate at once, or one by one. One of the two is 0. */
    int depth;              /* Tokens already in the cache. */
    int repetitions;
    bool no_warmup;
} gk_speed_test;

/* The context is empty, and has room for the test. */
gk_status gk_measure_speed(gk_context *context, const gk_speed_test *test, gk_mean *speed, gk_error *err);

/* Of an embedding, a token reads just one row, so that does not count. */
double gk_weight_bytes_per_token(const gk_program *program);

#endif
