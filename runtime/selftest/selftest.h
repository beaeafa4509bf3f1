/* Proving a device against the scalar back end. */
#ifndef GK_RUNTIME_SELFTEST_SELFTEST_H
#define GK_RUNTIME_SELFTEST_SELFTEST_H

#include "runtime/model.h"

typedef struct gk_selftest {
    int threads;
    const char *only; /* If set, just the cases with this in their name, in any letter case. */
    /* Called after each case. `worst` is its largest error as a fraction of the tolerance; `failure` is NULL if it
     * passed. Returning false ends the test. */
    bool (*report)(void *user, const char *name, float worst, const gk_error *failure);
    void *user;
} gk_selftest;

/* Made-up programs that between them reach every kernel. */
void gk_selftest_kernels(const gk_selftest *test, const gk_target *target);

/* A case for each device that the model is loaded on. */
void gk_selftest_model(const gk_selftest *test, const gk_model *model);

#endif
