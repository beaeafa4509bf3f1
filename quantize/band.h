/* Error feedback. Where a matrix's inputs correlate, weights not yet rounded can make up for the errors of those
 * before them (GPTQ; Frantar et al., 2022).
 *
 * If H holds the inputs' summed products, a row's errors e cost e'He in the output. Factored as H = L'DL, with L unit
 * lower triangular, that is the sum over i of D[i] (e[i] + the sum over k < i of L[i][k] e[k])^2. So weight i should
 * be rounded as if that inner sum were added to it, and what then remains costs only D[i]. */
#ifndef GK_QUANTIZE_BAND_H
#define GK_QUANTIZE_BAND_H

#include "quantize/imatrix.h"
#include "quantize/scheme.h"

/* The factors for one band of columns, indexed by a column's place in the order of rounding. */
typedef struct gk_band {
    int64_t first;
    int width, stride;
    int *order;   /* The column at each place, counted from `first`. Blocks, groups and octets stay whole. */
    float *cost;  /* D */
    float *lower; /* L, in rows `stride` apart. Only what lies below the diagonal counts. NULL if H is damaged. */
} gk_band;

/* Whether the entry has correlations, from enough text to be of use. */
bool gk_bands_help(const gk_imatrix_entry *inputs, int64_t band);

/* Whether two types have the same order and factors. */
bool gk_bands_serve_both(const gk_scheme *a, const gk_scheme *b);

/* Factors the band that starts at column `first`. Returns one allocation, to free(), or NULL if memory runs out. */
gk_band *gk_band_create(const gk_imatrix_entry *inputs, int64_t band, int64_t first, const gk_scheme *scheme);

#endif
