/* The mix of types with the least estimated divergence that fits a size. */
#ifndef GK_CALIBRATE_MIX_H
#define GK_CALIBRATE_MIX_H

#include "quantize/choose.h"
#include "quantize/imatrix.h"

typedef struct gk_mix_options {
    const gk_imatrix *imatrix; /* With sensitivities. */
    uint64_t bytes;            /* For the data of all tensors, each padded as in a file. */
    int threads;
    gk_progress progress;
} gk_mix_options;

/* Fixes a middling type for the tensors that running the model does not use, such as draft layers, and so cannot price.
 */
void gk_mix_fix_unused(const gk_plan *plan, gk_choice *choices);

/* The size of the data if every choice that is not fixed took its smallest type. */
uint64_t gk_mix_least_bytes(const gk_plan *plan, const gk_choice *choices);

/* Replaces the type of every choice that is not fixed; options->bytes must be at least gk_mix_least_bytes. *divergence
 * becomes the estimate for those tensors. */
gk_status gk_mix_choose(const gk_plan *plan, gk_choice *choices, const gk_mix_options *options, double *divergence,
                        gk_error *err);

#endif
