/* How one model's keys and weights differ from another's. */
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
    double squared_error, squared_weights, largest_error, relative_error;
} gk_difference;

typedef struct gk_key_difference {
    gk_str key;
    const gk_value *base, *other; /* One may be NULL. */
    int64_t item;                 /* The first in which two arrays differ, or -1. */
} gk_key_difference;

/* The keys that differ, and every tensor name in either; the base's first. They live in the other's arena. */
typedef struct gk_differences {
    gk_key_difference *keys;
    gk_difference *tensors;
    size_t key_count, tensor_count, different_tensors;
} gk_differences;

gk_status gk_compare_files(const gk_plan *base, gk_plan *other, int threads, const gk_progress *progress,
                           gk_differences *out, gk_error *err);

#endif
