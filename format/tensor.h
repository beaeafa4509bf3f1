/* A tensor is a promise of rows: nothing is read until someone asks. Its state is immutable, so any thread may read
 * any range. */
#ifndef GK_FORMAT_TENSOR_H
#define GK_FORMAT_TENSOR_H

#include "base/source.h"
#include "base/str.h"
#include "format/types.h"

typedef struct gk_tensor gk_tensor;

/* Fills `dst`, which is aligned for floats, with `count` rows of the tensor's type, starting at `row`. */
typedef gk_status gk_read_rows(const gk_tensor *tensor, int64_t row, int64_t count, void *dst, gk_error *err);

struct gk_tensor {
    gk_str name;
    const gk_type *type;
    int rank;
    int64_t dim[4]; /* dim[0] is the row length; unused ones are 1. */
    /* If `read` is NULL, the rows lie one after another: in `source` from `offset`, or else in memory at `state`. */
    gk_read_rows *read;
    const void *state;
    const gk_source *source;
    uint64_t offset;
};

static inline int64_t gk_tensor_rows(const gk_tensor *tensor) {
    return tensor->dim[1] * tensor->dim[2] * tensor->dim[3];
}

static inline int64_t gk_tensor_elements(const gk_tensor *tensor) {
    return tensor->dim[0] * gk_tensor_rows(tensor);
}

static inline uint64_t gk_tensor_row_bytes(const gk_tensor *tensor) {
    return gk_row_bytes(tensor->type, tensor->dim[0]);
}

static inline uint64_t gk_tensor_bytes(const gk_tensor *tensor) {
    return gk_tensor_row_bytes(tensor) * (uint64_t)gk_tensor_rows(tensor);
}

/* Whether the dimensions are non-negative, rows are whole blocks and its counts of rows, weights and bytes fit with
 * room to spare. Check this once for a shape taken from a file. */
bool gk_tensor_shape_is_valid(const gk_tensor *tensor);

bool gk_tensor_same_shape(const gk_tensor *a, const gk_tensor *b);

/* "[4096, 32000]". Use as gk_tensor_shape(t).text, within one expression. */
typedef struct {
    char text[96];
} gk_shape_text;
gk_shape_text gk_tensor_shape(const gk_tensor *tensor);

/* The stored bytes, mapped or in memory; NULL if the rows are computed. */
const void *gk_tensor_data(const gk_tensor *tensor);

gk_status gk_tensor_read(const gk_tensor *tensor, int64_t row, int64_t count, void *dst, gk_error *err);

/* Fails by name for a type with no decoder. */
gk_status gk_tensor_read_f32(const gk_tensor *tensor, int64_t row, int64_t count, float *dst, gk_error *err);

/* Adapters. Each turns *tensor into a view of what it was, keeping its name; `arena` holds the state. */

/* The general one: afterwards `read` supplies the rows, and finds in tensor->state a gk_wrapped. Change the type and
 * shape as needed. `extra` is copied. */
typedef struct gk_wrapped {
    gk_tensor inner;
    const void *extra;
} gk_wrapped;
gk_status gk_tensor_wrap(gk_arena *arena, gk_tensor *tensor, gk_read_rows *read, const void *extra, size_t extra_size,
                         gk_error *err);

/* New row i is old row order[i], for i < count; for a vector, the same with elements, so a bias can follow its
 * matrix. `order` must last as long as the arena. Rank 1 or 2. */
gk_status gk_tensor_gather(gk_arena *arena, gk_tensor *tensor, const int64_t *order, int64_t count, gk_error *err);

/* Rank 2. Blocks run along rows, so a quantized tensor becomes F32. */
gk_status gk_tensor_transpose(gk_arena *arena, gk_tensor *tensor, gk_error *err);

/* To F32, F16 or BF16 from any type with a decoder. Reading fails if a finite value overflows. */
gk_status gk_tensor_cast(gk_arena *arena, gk_tensor *tensor, gk_type_id id, gk_error *err);

/* Every weight times `factor`, in F32. */
gk_status gk_tensor_scale(gk_arena *arena, gk_tensor *tensor, float factor, gk_error *err);

/* Sets *out to `parts` joined along `axis`: 0 side by side, 1 one below another, 2 as a new third dimension. It takes
 * the first one's name. The parts are copied, and must agree in type and in the other dimensions. */
gk_status gk_tensor_join(gk_arena *arena, const gk_tensor *parts, size_t count, int axis, gk_tensor *out,
                         gk_error *err);

#endif
