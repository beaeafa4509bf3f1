/* The range and mean of each tensor's weights. */
#ifndef GK_FORMAT_STATS_H
#define GK_FORMAT_STATS_H

#include "format/stream.h"

typedef struct gk_tensor_stats {
    bool known; /* False for a type with no decoder. */
    uint64_t finite, nans, infinities;
    double min, max, sum; /* Of the finite weights. */
} gk_tensor_stats;

/* Fills one entry of `stats` for each of the plan's tensors, reading only those that are `wanted`. */
gk_status gk_plan_stats(const gk_plan *plan, const bool *wanted, gk_progress progress, gk_tensor_stats *stats,
                        gk_error *err);

#endif
