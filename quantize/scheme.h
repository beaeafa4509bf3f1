/* What the encoders need to know of a block type. In all of them a group of weights shares a grid, on which a weight
 * is scale * level + offset. A block of one group stores its scale and offset as F16. A block of several stores two F16
 * units, and for each group which whole multiples of them its scale and offset are. */
#ifndef GK_QUANTIZE_SCHEME_H
#define GK_QUANTIZE_SCHEME_H

#include "format/codebooks.h"
#include "quantize/encode.h"

enum { GK_MAX_BLOCK = 256, GK_MAX_GROUP = 32, GK_MAX_GROUPS = 16 };

typedef enum gk_levels { GK_LEVELS_WHOLE, GK_LEVELS_IQ4, GK_LEVELS_FP4 } gk_levels;

/* What a codebook's rows get: any signs, an even number of minus signs in each octet, or a shift by an eighth that each
 * octet or each group chooses. */
typedef enum gk_signs { GK_SIGNS_ALL, GK_SIGNS_EVEN, GK_SHIFT_OCTETS, GK_SHIFT_GROUPS } gk_signs;

typedef struct gk_scheme {
    gk_type_id id;
    int groups, group_len;
    float low, high;                     /* The extreme levels. Where the lowest is 0, the grid has an offset. */
    float low_multiples, high_multiples; /* The range of a group's multiples. */
    /* The search lays a group's extreme weights up to `inside` levels short of the grid's ends, or up to `outside`
     * levels past them. It tries so many grids without and with an importance matrix. */
    float inside, outside;
    int plain_tries, weighted_tries;
    gk_levels levels;
    /* For a type whose levels come in rows of a codebook. A group's scale is then `fraction` of the unit times 2n + 1,
     * for n up to `high_multiples`, and the tries count such scales. */
    struct {
        const gk_codebook *book;
        gk_signs signs;
        float fraction;
        float typical; /* The level on which the search first lays a group's larger weights. */
        int fed_tries; /* With error feedback. */
    } codebook;
} gk_scheme;

/* NULL unless `type` is a block type that we encode. */
const gk_scheme *gk_scheme_of(const gk_type *type);

/* One source, quantize/kernel.h, built for each instruction set. */
typedef gk_encode_error gk_encode_kernel(const gk_scheme *scheme, const gk_encode_job *job);
gk_encode_kernel gk_encode_baseline, gk_encode_avx2;

#endif
