/* Block layouts that no current file may hold, as spec/legacy-blocks.md defines them. Their decoders follow that
 * page weight by weight and share nothing with the repacking, which is checked against them. */
#ifndef GK_FORMAT_LEGACY_RETIRED_H
#define GK_FORMAT_LEGACY_RETIRED_H

#include "format/plan.h"

enum { GK_TYPE_Q4_2 = 4, GK_TYPE_Q4_3 = 5 };

/* A block of up to 32 weights, taken apart. What it lacks is 0. */
typedef struct gk_block_fields {
    _Alignas(16) uint8_t q[32]; /* In the order of the weights. */
    uint32_t qh;                /* Bit i is the fifth bit of code i. */
    float d, m;
} gk_block_fields;

typedef struct gk_retired_type {
    gk_type type;
    void (*unpack)(const uint8_t *blocks, gk_block_fields *out, size_t count);
    gk_type_id successor; /* Its twin, or else what to widen it to. */
    bool float_scales;    /* Scale and minimum are F32. */
    bool paired;          /* Byte j holds weights 2j and 2j+1. */
} gk_retired_type;

/* A twin is a current type that holds the same codes in blocks of the same length. */
static inline bool gk_has_twin(const gk_retired_type *old) {
    return old->successor == old->type.id && gk_type_by_id(old->successor)->block_len == old->type.block_len;
}

/* What `id` meant in block generation 1, 2 or 3: a retired type or a current one. NULL if it meant nothing. */
const gk_type *gk_type_of_generation(uint32_t id, int generation);

/* What `id` meant to a build whose K-quant blocks held 64 weights. */
const gk_type *gk_type_of_small_k(uint32_t id);

/* NULL unless `type` is one of the layouts defined here. */
const gk_retired_type *gk_retired(const gk_type *type);

/* Transposes a matrix. A quantized one gets a retired type that holds floats and has no twin, so that it is widened. */
gk_status gk_transpose_old_matrix(gk_plan *plan, gk_tensor *matrix, gk_error *err);

/* For generation 1 tensors under the unversioned magic. If their scales show them to be planar, sets *planar and
 * makes each a view that gathers its rows into blocks. */
gk_status gk_gather_if_planar(gk_plan *plan, bool *planar, gk_error *err);

#endif
