/* Lazy views of tensors. None holds more than the rows being asked for. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "base/half.h"
#include "format/tensor.h"

gk_status gk_tensor_wrap(gk_arena *arena, gk_tensor *tensor, gk_read_rows *read, const void *extra, size_t extra_size,
                         gk_error *err) {
    gk_wrapped *wrapped = GK_NEW(arena, gk_wrapped, 1);
    void *extra_copy = gk_arena_copy(arena, extra, extra_size);
    if (!wrapped || !extra_copy)
        return gk_fail_memory(err);
    *wrapped = (gk_wrapped){*tensor, extra_copy};
    tensor->read = read;
    tensor->state = wrapped;
    tensor->source = NULL;
    tensor->offset = 0;
    return GK_OK;
}

/* Reads `count` rows of `tensor` into new memory. Free *rows whether or not it succeeds. */
static gk_status read_allocated(const gk_tensor *tensor, int64_t row, int64_t count, char **rows, gk_error *err) {
    *rows = malloc((size_t)count * gk_tensor_row_bytes(tensor) + 1);
    return *rows ? gk_tensor_read(tensor, row, count, *rows, err) : gk_fail_memory(err);
}

static gk_status fail_view(const gk_tensor *tensor, const char *verb, gk_error *err) {
    return gk_fail(err, GK_ERR_FORMAT, "tensor %.*s is %s %s, which cannot be %s; the model is misshapen",
                   GK_STR_ARG(tensor->name), tensor->type->name, gk_tensor_shape(tensor).text, verb);
}

/* ---- Gather */

/* Rows that come from nearby places, as when a head is shuffled, are fetched in one read. */
static gk_status read_gathered_rows(const gk_tensor *tensor, int64_t row, int64_t count, void *dst, gk_error *err) {
    enum { SPAN_BYTES = 1 << 20 };
    const gk_wrapped *wrapped = tensor->state;
    const int64_t *order = *(const int64_t *const *)wrapped->extra + row;
    size_t row_bytes = gk_tensor_row_bytes(tensor);
    for (int64_t first = 0, end; first < count; first = end) {
        int64_t low = order[first], high = low;
        for (end = first + 1; end < count; end++) {
            int64_t next_low = GK_MIN(low, order[end]), next_high = GK_MAX(high, order[end]);
            if ((size_t)(next_high - next_low) * row_bytes >= SPAN_BYTES)
                break;
            low = next_low, high = next_high;
        }
        char *span;
        gk_status status = read_allocated(&wrapped->inner, low, high - low + 1, &span, err);
        for (int64_t i = first; status == GK_OK && i < end; i++)
            memcpy((char *)dst + (size_t)i * row_bytes, span + (size_t)(order[i] - low) * row_bytes, row_bytes);
        free(span);
        GK_TRY(status);
    }
    return GK_OK;
}

static gk_status read_gathered_elements(const gk_tensor *tensor, int64_t row, int64_t count, void *dst, gk_error *err) {
    const gk_wrapped *wrapped = tensor->state;
    const int64_t *order = *(const int64_t *const *)wrapped->extra;
    size_t size = tensor->type->block_bytes;
    char *vector;
    gk_status status = read_allocated(&wrapped->inner, row, count, &vector, err);
    for (int64_t i = 0; status == GK_OK && i < tensor->dim[0]; i++)
        memcpy((char *)dst + (size_t)i * size, vector + (size_t)order[i] * size, size);
    free(vector);
    return status;
}

gk_status gk_tensor_gather(gk_arena *arena, gk_tensor *tensor, const int64_t *order, int64_t count, gk_error *err) {
    bool vector = tensor->rank == 1, possible = vector ? tensor->type->block_len == 1 : tensor->rank == 2;
    int axis = vector ? 0 : 1;
    for (int64_t i = 0; possible && i < count; i++)
        possible = order[i] >= 0 && order[i] < tensor->dim[axis];
    if (!possible)
        return fail_view(tensor, "reordered", err);
    GK_TRY(
        gk_tensor_wrap(arena, tensor, vector ? read_gathered_elements : read_gathered_rows, &order, sizeof order, err));
    tensor->dim[axis] = count;
    return GK_OK;
}

/* ---- Transpose */

/* Blocks [column, column + width) of `count` rows, packed. A stored tensor gives just those bytes, which keeps a
 * large transposition from reading everything once per chunk. */
static gk_status read_blocks(const gk_tensor *tensor, int64_t row, int64_t count, int64_t column, int64_t width,
                             char *dst, gk_error *err) {
    size_t size = tensor->type->block_bytes, row_bytes = gk_tensor_row_bytes(tensor);
    size_t skip = (size_t)column * size, take = (size_t)width * size;
    if (tensor->source && !tensor->read && row_bytes - take > 4096) {
        for (int64_t i = 0; i < count; i++)
            GK_TRY(gk_source_read(tensor->source, tensor->offset + (uint64_t)(row + i) * row_bytes + skip, take,
                                  dst + (size_t)i * take, err));
        return GK_OK;
    }
    char *rows;
    gk_status status = read_allocated(tensor, row, count, &rows, err);
    for (int64_t i = 0; status == GK_OK && i < count; i++)
        memcpy(dst + (size_t)i * take, rows + (size_t)i * row_bytes + skip, take);
    free(rows);
    return status;
}

/* Weights [column, column + width) of `count` rows, packed. Of a quantized tensor, only the blocks that hold them are
 * decoded. */
static gk_status read_columns(const gk_tensor *tensor, int64_t row, int64_t count, int64_t column, int64_t width,
                              char *dst, gk_error *err) {
    const gk_type *type = tensor->type;
    if (type->block_len == 1)
        return read_blocks(tensor, row, count, column, width, dst, err);
    int64_t len = type->block_len, first = column / len, blocks = (column + width + len - 1) / len - first;
    size_t run_bytes = (size_t)blocks * type->block_bytes, take = (size_t)width * sizeof(float);
    char *runs = malloc((size_t)count * run_bytes);
    float *weights = malloc((size_t)(blocks * len) * sizeof *weights);
    gk_status status =
        runs && weights ? read_blocks(tensor, row, count, first, blocks, runs, err) : gk_fail_memory(err);
    for (int64_t i = 0; status == GK_OK && i < count; i++) {
        type->decode(runs + (size_t)i * run_bytes, weights, blocks * len);
        memcpy(dst + (size_t)i * take, weights + column % len, take);
    }
    free(runs);
    free(weights);
    return status;
}

static inline void transpose_band(const char *src, int64_t rows, int64_t cols, char *dst, int64_t dst_stride,
                                  size_t size) {
    for (int64_t col = 0; col < cols; col++)
        for (int64_t row = 0; row < rows; row++)
            memcpy(dst + (size_t)(col * dst_stride + row) * size, src + (size_t)(row * cols + col) * size, size);
}

static gk_status read_transposed(const gk_tensor *tensor, int64_t row, int64_t count, void *dst, gk_error *err) {
    enum { BAND = 32 };
    const gk_tensor *inner = &((const gk_wrapped *)tensor->state)->inner;
    size_t size = tensor->type->block_bytes;
    char *band = calloc(BAND * (size_t)count, size);
    if (!band)
        return gk_fail_memory(err);
    gk_status status = GK_OK;
    for (int64_t first = 0; status == GK_OK && first < tensor->dim[0]; first += BAND) {
        int64_t rows = GK_MIN(BAND, tensor->dim[0] - first);
        char *out = (char *)dst + (size_t)first * size;
        status = read_columns(inner, first, rows, row, count, band, err);
        /* With a constant size, the copies become single moves. */
        if (size == 2)
            transpose_band(band, rows, count, out, tensor->dim[0], 2);
        else if (size == 4)
            transpose_band(band, rows, count, out, tensor->dim[0], 4);
        else
            transpose_band(band, rows, count, out, tensor->dim[0], size);
    }
    free(band);
    return status;
}

gk_status gk_tensor_transpose(gk_arena *arena, gk_tensor *tensor, gk_error *err) {
    if (tensor->rank != 2 || (tensor->type->block_len > 1 && !tensor->type->decode))
        return fail_view(tensor, "transposed", err);
    GK_TRY(gk_tensor_wrap(arena, tensor, read_transposed, NULL, 0, err));
    if (tensor->type->block_len > 1)
        tensor->type = gk_type_by_id(GK_TYPE_F32);
    int64_t cols = tensor->dim[0];
    tensor->dim[0] = tensor->dim[1];
    tensor->dim[1] = cols;
    return GK_OK;
}

/* ---- Cast */

static gk_status narrow(const gk_tensor *tensor, int64_t row, const float *wide, uint16_t *dst, size_t count,
                        gk_error *err) {
    bool f16 = tensor->type->id == GK_TYPE_F16;
    if (f16)
        gk_f32_to_f16_row(wide, dst, count);
    else
        for (size_t i = 0; i < count; i++)
            dst[i] = gk_f32_to_bf16(wide[i]);

    uint16_t infinity = f16 ? 0x7c00 : 0x7f80, any_infinite = 0;
    for (size_t i = 0; i < count; i++)
        any_infinite |= (dst[i] & 0x7fff) == infinity;
    for (size_t i = 0; any_infinite && i < count; i++)
        if ((dst[i] & 0x7fff) == infinity && isfinite(wide[i]))
            return gk_fail(err, GK_ERR_FORMAT, "tensor %.*s, row %" PRId64 ": %g is too large for %s; use %s",
                           GK_STR_ARG(tensor->name), row + (int64_t)i / tensor->dim[0], wide[i], tensor->type->name,
                           f16 ? "BF16 or F32" : "F32");
    return GK_OK;
}

static gk_status read_cast(const gk_tensor *tensor, int64_t row, int64_t count, void *dst, gk_error *err) {
    const gk_tensor *inner = &((const gk_wrapped *)tensor->state)->inner;
    if (tensor->type->id == GK_TYPE_F32)
        return gk_tensor_read_f32(inner, row, count, dst, err);
    size_t elements = (size_t)(count * tensor->dim[0]);
    float *wide = malloc(elements * sizeof *wide);
    if (!wide)
        return gk_fail_memory(err);
    gk_status status = gk_tensor_read_f32(inner, row, count, wide, err);
    if (status == GK_OK)
        status = narrow(tensor, row, wide, dst, elements, err);
    free(wide);
    return status;
}

gk_status gk_tensor_cast(gk_arena *arena, gk_tensor *tensor, gk_type_id id, gk_error *err) {
    if (gk_type_is(tensor->type, id))
        return GK_OK;
    GK_TRY(gk_tensor_wrap(arena, tensor, read_cast, NULL, 0, err));
    tensor->type = gk_type_by_id(id);
    return GK_OK;
}

/* ---- Scale */

static gk_status read_scaled(const gk_tensor *tensor, int64_t row, int64_t count, void *dst, gk_error *err) {
    const gk_wrapped *wrapped = tensor->state;
    GK_TRY(gk_tensor_read_f32(&wrapped->inner, row, count, dst, err));
    for (int64_t i = 0; i < count * tensor->dim[0]; i++)
        ((float *)dst)[i] *= *(const float *)wrapped->extra;
    return GK_OK;
}

gk_status gk_tensor_scale(gk_arena *arena, gk_tensor *tensor, float factor, gk_error *err) {
    GK_TRY(gk_tensor_wrap(arena, tensor, read_scaled, &factor, sizeof factor, err));
    tensor->type = gk_type_by_id(GK_TYPE_F32);
    return GK_OK;
}

/* ---- Join */

typedef struct {
    const gk_tensor *parts;
    size_t count;
} joined;

static gk_status read_side_by_side(const gk_tensor *tensor, int64_t row, int64_t count, void *dst, gk_error *err) {
    const joined *join = tensor->state;
    size_t row_bytes = gk_tensor_row_bytes(tensor), start = 0;
    for (const gk_tensor *part = join->parts; part < join->parts + join->count; part++) {
        size_t part_bytes = gk_tensor_row_bytes(part);
        char *rows;
        gk_status status = read_allocated(part, row, count, &rows, err);
        for (size_t i = 0; status == GK_OK && i < (size_t)count; i++)
            memcpy((char *)dst + i * row_bytes + start, rows + i * part_bytes, part_bytes);
        free(rows);
        GK_TRY(status);
        start += part_bytes;
    }
    return GK_OK;
}

static gk_status read_stacked(const gk_tensor *tensor, int64_t row, int64_t count, void *dst, gk_error *err) {
    const joined *join = tensor->state;
    for (const gk_tensor *part = join->parts; count > 0; part++) {
        int64_t rows = gk_tensor_rows(part), take = GK_MIN(count, rows - row);
        if (take > 0) {
            GK_TRY(gk_tensor_read(part, row, take, dst, err));
            dst = (char *)dst + (size_t)take * gk_tensor_row_bytes(tensor);
            count -= take;
        }
        row = GK_MAX(row - rows, 0);
    }
    return GK_OK;
}

gk_status gk_tensor_join(gk_arena *arena, const gk_tensor *parts, size_t count, int axis, gk_tensor *out,
                         gk_error *err) {
    gk_tensor whole = {.name = parts[0].name,
                       .type = parts[0].type,
                       .rank = GK_MAX(parts[0].rank, axis + 1),
                       .read = axis == 0 ? read_side_by_side : read_stacked};
    memcpy(whole.dim, parts[0].dim, sizeof whole.dim);
    whole.dim[axis] = 0;
    for (const gk_tensor *part = parts; part < parts + count; part++) {
        bool fits = part->type == whole.type && (axis == 0 || part->rank <= axis + 1);
        for (int i = 0; i < 4; i++)
            fits = fits && (i == axis || part->dim[i] == whole.dim[i]);
        whole.dim[axis] += part->dim[axis];
        if (!fits || !gk_tensor_shape_is_valid(&whole))
            return fail_view(part, "joined to its other parts", err);
    }
    joined join = {gk_arena_copy(arena, parts, count * sizeof *parts), count};
    whole.state = gk_arena_copy(arena, &join, sizeof join);
    GK_TRY(gk_arena_check(arena, err));
    *out = count == 1 && parts[0].rank > axis ? parts[0] : whole;
    return GK_OK;
}
