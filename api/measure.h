/* The whole jobs of scoring models on a text. Free the results' corpus either way. */
#ifndef GK_API_MEASURE_H
#define GK_API_MEASURE_H

#include "calibrate/divergence.h"
#include "calibrate/load.h"
#include "format/stream.h"

typedef struct gk_perplexity {
    gk_corpus corpus;
    int chunks; /* Scored so far. */
    double value, error, seconds;
} gk_perplexity;

/* `on_chunk` gets the reading's `user`, and cancels by returning false. */
gk_status gk_measure_perplexity(const char *path, const gk_reading *reading,
                                bool (*on_chunk)(const void *user, const gk_perplexity *so_far), gk_perplexity *out,
                                gk_error *err);

typedef struct gk_comparison {
    gk_plan **plans; /* The first is the base. */
    int count;
    gk_reading reading;
    const char *plot; /* Where to draw divergence against size, or NULL. */
    gk_writing write;

    gk_corpus corpus;
    gk_divergence *results; /* One for each plan, in the base's arena. */
} gk_comparison;

gk_status gk_compare_models(gk_comparison *c, gk_error *err);

#endif
