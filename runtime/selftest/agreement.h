/* Running one program on a device and on the scalar back end, and holding the device to the scalar answers. */
#ifndef GK_RUNTIME_SELFTEST_AGREEMENT_H
#define GK_RUNTIME_SELFTEST_AGREEMENT_H

#include "runtime/device.h"

/* What a program that does not begin with an embedding is fed. */
typedef enum gk_case_input {
    GK_INPUT_RANDOM,
    GK_INPUT_BYTES,   /* Values that survive rounding to 8 bits, so that nearly no error is allowed. */
    GK_INPUT_EXTREME, /* The largest such value throughout a token. */
    GK_INPUT_SMALL,   /* A twentieth of the random ones. */
} gk_case_input;

enum { GK_CASE_SEQUENCES = 3, GK_CASE_SEGMENTS = 5 };

typedef struct gk_case_batch {
    int count, position, first_output, output_count;
    /* If there are any, they share out the count. Sequence 0 is the one that runs the batch. */
    struct {
        int sequence, count, position;
    } segments[GK_CASE_SEGMENTS];
} gk_case_batch;

typedef struct gk_case {
    const gk_program *program;
    const gk_case_batch *batches; /* Ends with a count of 0. */
    gk_case_input input;
    int slice; /* Rows of LOGITS. */
    int threads;
    bool q8_keys, q8_values;
} gk_case;

/* Each step starts from the scalar back end's inputs, so a fault shows where it is; the program is also run whole.
 * A disagreement is GK_ERR_DEVICE. *worst becomes the largest error, as a fraction of its tolerance. */
gk_status gk_case_run(const gk_case *test_case, const gk_backend *backend, void *weights, float *worst, gk_error *err);

#endif
