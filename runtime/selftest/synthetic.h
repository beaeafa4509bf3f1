/* Made-up weights, for testing back ends without a file. All of it lives in a plan's arena. */
#ifndef GK_RUNTIME_SELFTEST_SYNTHETIC_H
#define GK_RUNTIME_SELFTEST_SYNTHETIC_H

#include "model/arch.h"
#include "runtime/backend.h"

typedef struct gk_synth {
    gk_plan *plan;
    uint64_t random;
    bool floats_only; /* For the matrices of a whole model. */
    /* If set, it gives each of those its type and its data instead. */
    void (*make_matrix)(struct gk_synth *synth, gk_slot slot, gk_tensor *tensor);
} gk_synth;

/* Every type that the runtime runs; NULL past the last. */
const gk_type *gk_synth_type(size_t index);

/* Every gk_synth_ function that allocates marks the arena if memory runs out. */
float *gk_synth_vector(gk_synth *synth, int64_t count, float low, float high);

/* Gives a block of random bytes these scales, or the nearest that it can hold. A plain float is its own scale. */
void gk_synth_set_scales(const gk_type *type, float scale, float minimum, uint8_t *block);

/* Random codes and scales, sized so that products are about as large as inputs. */
gk_matrix gk_synth_matrix(gk_synth *synth, const gk_type *type, int64_t rows, int64_t cols);

/* Each row repeats one byte, chosen to give the largest and smallest codes and sub-scales. */
gk_matrix gk_synth_extreme_matrix(gk_synth *synth, const gk_type *type, int64_t cols);

/* Adds a whole model's tensors to the plan, in a mix of the basic types, and lowers it. */
gk_status gk_synth_model(gk_synth *synth, const gk_hparams *hparams, gk_program *out, gk_error *err);

/* families.c: small models that between them have every part that an architecture can have. */
typedef struct gk_synth_family {
    const char *arch, *keys;
} gk_synth_family;

extern const gk_synth_family gk_synth_families[]; /* Up to one with no name. */

/* Gives the plan its keys, and a vocabulary if it has none, and then does as gk_synth_model. */
gk_status gk_synth_family_model(gk_synth *synth, const gk_synth_family *family, gk_program *out, gk_error *err);

#endif
