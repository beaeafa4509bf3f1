/* What the encoders need to know of a block type. In all of them a group of weights shares a grid, on which a weight
 * is scale * level + offset. A block of one group stores its scale and offset as F16. A block of several stores two F16
 * units, and for each group which whole multiples of them its scale and offset are. */
#ifndef GK_QUANTIZE_SCHEME_H
#define GK_QUANTIZE_SCHEME_H

#include "quantize/encode.h"

enum { GK_MAX_BLOCK = 256, GK_MAX_GROUP = 32, GK_MAX_GROUPS = 16 };

typedef struct gk_scheme {
    gk_type_id id;
    int groups, group_len;
    float low, high;                     /* The extreme levels. Where the lowest is 0, the grid has an offset. */
    float low_multiples, high_multiples; /* The range of a group's multiples. */
    /* The search lays a group's extreme weights up to `inside` levels short of the grid's ends, or up to `outside`
     * levels past them. It tries so many grids without and with an importance matrix. */
    float inside, outside;
    int plain_tries, weighted_tries;
    bool uneven; /* The levels are GK_IQ4_LEVELS, not every whole number. */
} gk_scheme;

/* NULL unless `type` is a block type that we encode. */
const gk_scheme *gk_scheme_of(const gk_type *type);

/* One source, quantize/kernel.h, built for each instruction set. */
typedef gk_encode_error gk_encode_kernel(const gk_scheme *scheme, const gk_encode_job *job);
gk_encode_kernel gk_encode_baseline, gk_encode_avx2;

#endif
