/* Tensor types. A type is a description of a block, so a retired layout is just one more gk_type. */
#ifndef GK_FORMAT_TYPES_H
#define GK_FORMAT_TYPES_H

#include "ggkit_format.h"

/* The GGUF ids that code needs by name; types.c knows them all. */
typedef enum gk_type_id {
    GK_TYPE_F32 = 0,
    GK_TYPE_F16 = 1,
    GK_TYPE_Q4_0 = 2,
    GK_TYPE_Q4_1 = 3,
    GK_TYPE_Q5_0 = 6,
    GK_TYPE_Q5_1 = 7,
    GK_TYPE_Q8_0 = 8,
    GK_TYPE_Q2_K = 10,
    GK_TYPE_Q3_K = 11,
    GK_TYPE_Q4_K = 12,
    GK_TYPE_Q5_K = 13,
    GK_TYPE_Q6_K = 14,
    GK_TYPE_IQ2_XXS = 16,
    GK_TYPE_IQ2_XS = 17,
    GK_TYPE_IQ3_XXS = 18,
    GK_TYPE_IQ1_S = 19,
    GK_TYPE_IQ4_NL = 20,
    GK_TYPE_IQ3_S = 21,
    GK_TYPE_IQ2_S = 22,
    GK_TYPE_IQ4_XS = 23,
    GK_TYPE_IQ1_M = 29,
    GK_TYPE_BF16 = 30,
    GK_TYPE_TQ1_0 = 34,
    GK_TYPE_TQ2_0 = 35,
    GK_TYPE_MXFP4 = 39,
    GK_TYPE_NVFP4 = 40,
    GK_TYPE_Q1_0 = 41,
    GK_TYPE_Q2_0 = 42,
    GK_TYPE_F8_E4M3 = 43,
    GK_TYPE_ID_END = 44,
} gk_type_id;

enum { GK_LONGEST_BLOCK = 256 }; /* In weights. */

typedef struct gk_type {
    uint32_t id;
    const char *name;
    uint32_t block_len, block_bytes;
    bool retired; /* No current file may hold it, whatever its id says. */
    /* Expands `count` weights, whole blocks aligned to their scales. NULL for a type that can only be listed and
     * copied. The current types that have one are those that the runtime runs. */
    void (*decode)(const void *src, float *dst, int64_t count);
    /* A block's F16 scale, and then any F16 minimum, lie from byte `scale_offset`. `scale_count` is 0 if it has none.
     */
    uint32_t scale_offset, scale_count;
} gk_type;

/* NULL if unknown. GGUF's retired ids are known, without a decoder. */
const gk_type *gk_type_by_id(uint32_t id);

/* In any letter case; current types only. */
const gk_type *gk_type_by_name(const char *name);

/* Whether `type` is today's layout of `id`. */
static inline bool gk_type_is(const gk_type *type, gk_type_id id) {
    return !type->retired && type->id == (uint32_t)id;
}

static inline uint64_t gk_row_bytes(const gk_type *type, int64_t len) {
    return (uint64_t)len / type->block_len * type->block_bytes;
}

/* Weights by type. It starts as all zeros, where the commonest is F32. */
typedef struct gk_type_tally {
    uint64_t weights[GK_TYPE_ID_END];
    uint32_t commonest;
} gk_type_tally;

void gk_tally_weights(gk_type_tally *tally, const gk_type *type, int64_t count);

/* The labels of general.file_type: NULL and -1 if unknown. Names in any letter case. */
const char *gk_file_type_name(uint32_t file_type);
int gk_file_type_by_name(const char *name);
int gk_file_type_of(const gk_type *type); /* The label of the plainest recipe for it. */

#endif
