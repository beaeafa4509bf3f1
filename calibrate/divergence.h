/* How far models' predictions stray from a base model's, on the same text. */
#ifndef GK_CALIBRATE_DIVERGENCE_H
#define GK_CALIBRATE_DIVERGENCE_H

#include "calibrate/corpus.h"

/* Each error is one standard error. */
typedef struct gk_divergence {
    double perplexity, perplexity_error;
    double change, change_error; /* In perplexity from the base's, paired token by token. */
    double kl, kl_error, kl_p99; /* In nats. */
    double same_top;             /* The fraction of positions where the likeliest token is the base's. */
} gk_divergence;

/* Fills one result for each context; the first is the base. The models go through the text side by side, so logits
 * are never stored. */
gk_status gk_measure_divergence(gk_context *const *contexts, int count, const gk_corpus *corpus,
                                const gk_progress *progress, gk_divergence *results, gk_error *err);

#endif
