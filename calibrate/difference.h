/* How one model's weights differ from another's. */
#ifndef GK_CALIBRATE_DIFFERENCE_H
#define GK_CALIBRATE_DIFFERENCE_H

#include "format/plan.h"

typedef enum gk_likeness {
    GK_IDENTICAL,   /* The same type and bytes. */
    GK_MEASURED,    /* The errors say how far apart they are, which may be 0. */
    GK_UNDECODABLE, /* They differ, in a type that has no decoder. */
    GK_OTHER_SHAPE,
    GK_ONLY_IN_BASE,
    GK_ONLY_IN_OTHER,
} gk_likeness;

typedef struct gk_difference {
    const gk_tensor *base, *other; /* One may be NULL. */
    gk_likeness likeness;
    double squared_error, squared_weights, largest_error;
} gk_difference;

/* Gives one entry for each tensor name in either, the base's first. They live in the other's arena. */
gk_status gk_compare_tensors(const gk_plan *base, gk_plan *other, int threads, const gk_progress *progress,
                             gk_difference **out, size_t *count, gk_error *err);

#endif
