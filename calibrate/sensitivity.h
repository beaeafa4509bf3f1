/* What an error in a tensor costs the model's output. It is measured once and kept in the importance matrix, as
 * docs/calibrate.md describes, and then prices any encoding of the tensor without running the model. */
#ifndef GK_CALIBRATE_SENSITIVITY_H
#define GK_CALIBRATE_SENSITIVITY_H

#include "calibrate/corpus.h"
#include "quantize/imatrix.h"

/* A tensor is multiplied by, or has rows looked up in it; a tied embedding has both uses. Each is stored as two
 * tensors whose names add a suffix to the weight's. */
typedef enum gk_use { GK_USE_PRODUCT, GK_USE_LOOKUP, GK_USE_COUNT } gk_use;
#define GK_ROWS_SUFFIX(use) ((use) == GK_USE_PRODUCT ? ".grad_rows" : ".lookup_rows")
#define GK_SKETCH_SUFFIX(use) ((use) == GK_USE_PRODUCT ? ".grad_sketch" : ".lookup_sketch")

enum { GK_SKETCH_ROWS = 32 };

/* A runtime rounds a quantized matrix's input to 8 bits, with a scale for as many values as the type's block has.
 * A third tensor holds the divergence that this causes, for blocks of 32 and of 256. */
#define GK_ROUNDING_SUFFIX ".grad_rounding"
enum { GK_SHORT_BLOCK = 32, GK_LONG_BLOCK = 256 };

typedef struct gk_sensitivity {
    float *rows, *sketch, *rounding; /* A lookup has no rounding. */
} gk_sensitivity;

/* Adds to `file` the tensors for one use of a weight, as zeros that are still to be filled in. */
gk_status gk_add_sensitivity(gk_plan *file, gk_str weight, gk_use use, int64_t rows, int64_t cols, gk_sensitivity *out,
                             gk_error *err);

/* Whether a tensor of an importance matrix is any of these, and whether it is a sketch. */
bool gk_is_sensitivity(gk_str name);
bool gk_is_sketch(gk_str name);

/* Makes the sketches BF16. Each is a random sample, whose own noise is far larger than that rounding. */
gk_status gk_narrow_sketches(gk_plan *file, gk_error *err);

/* Whether the backward pass knows every step. */
bool gk_has_gradients(const gk_program *program);

/* Runs about `tokens` of the corpus forwards and backwards, and adds the tensors to imatrix->file. The program must
 * have gradients. */
gk_status gk_measure_sensitivities(gk_context *context, const gk_corpus *corpus, int tokens,
                                   const gk_progress *progress, gk_imatrix *imatrix, gk_error *err);

/* Estimates the KL divergence that each of `types` would cause if `tensor` alone were encoded so. `index` is of
 * imatrix->file. Any thread may call this. */
gk_status gk_estimate_divergence(const gk_tensor *tensor, const char *path, const gk_imatrix *imatrix,
                                 const gk_strmap *index, const gk_type *const *types, int count, double *divergence,
                                 gk_error *err);

#endif
