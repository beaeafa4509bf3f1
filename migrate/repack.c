/* Retired blocks as current ones. Codes that have a modern twin are moved; only the others are encoded again. */
#include <math.h>
#include <stdlib.h>

#include "base/half.h"
#include "format/legacy/retired.h"
#include "migrate/passes.h"
#include "quantize/encode.h"

enum { STRIP_BYTES = 128 << 10, F16_EXPONENT = 0x7c00 };

gk_status gk_for_strips(const gk_tensor *from, int64_t row, int64_t count, gk_convert_rows *convert, void *state,
                        gk_error *err) {
    size_t row_bytes = GK_MAX(gk_tensor_row_bytes(from), 1);
    /* A view of floats may be a transposition, which costs as much for a few rows as for many. */
    bool at_once = from->read && from->type->block_len == 1;
    int64_t strip = GK_MAX(at_once ? count : GK_MIN((int64_t)(STRIP_BYTES / row_bytes), count), 1);
    uint8_t *rows = malloc(strip * row_bytes);
    gk_status status = rows ? GK_OK : gk_fail_memory(err);
    for (int64_t end = row + count; row < end && status == GK_OK; row += strip) {
        strip = GK_MIN(strip, end - row);
        status = gk_tensor_read(from, row, strip, rows, err);
        if (status == GK_OK)
            status = convert(from, rows, row, strip, state, err);
    }
    free(rows);
    return status;
}

/* Where converted rows go. */
typedef struct sink {
    const char *path;
    const gk_type *type;
    uint8_t *at;
} sink;

/* Weights 0 to 15 are the nibbles of the first eight bytes, and become the low nibbles of all sixteen. */
static inline void pairs_to_halves(const uint8_t *src, uint8_t *dst) {
    typedef uint8_t bytes __attribute__((vector_size(8)));
    typedef uint16_t pairs __attribute__((vector_size(16)));
    bytes first, second;
    memcpy(&first, src, sizeof first);
    memcpy(&second, src + sizeof first, sizeof second);
    pairs low = __builtin_convertvector(first, pairs), high = __builtin_convertvector(second, pairs);
    pairs halves = (low & 0x0f) | (low & 0xf0) << 4 | (high & 0x0f) << 4 | (high & 0xf0) << 8;
    memcpy(dst, &halves, sizeof halves);
}

/* Returns the index of the first block with a scale that F16 cannot hold, or `blocks`. */
static size_t round_scales(const uint8_t *src, size_t src_stride, uint8_t *dst, size_t dst_stride, size_t blocks) {
    float scales[256];
    uint16_t rounded[GK_COUNT(scales)];
    for (size_t first = 0; first < blocks; first += GK_COUNT(scales)) {
        size_t count = GK_MIN(blocks - first, GK_COUNT(scales));
        for (size_t i = 0; i < count; i++)
            memcpy(&scales[i], src + (first + i) * src_stride, sizeof *scales);
        gk_f32_to_f16_row(scales, rounded, count);
        for (size_t i = 0; i < count; i++) {
            if ((rounded[i] & F16_EXPONENT) == F16_EXPONENT)
                return first + i;
            memcpy(dst + (first + i) * dst_stride, &rounded[i], sizeof *rounded);
        }
    }
    return blocks;
}

static gk_status repack(const gk_tensor *from, const uint8_t *src, int64_t row, int64_t count, void *state,
                        gk_error *err) {
    sink *out = state;
    const gk_retired_type *old = gk_retired(from->type);
    size_t per_row = from->dim[0] / old->type.block_len, blocks = count * per_row;
    size_t old_size = old->type.block_bytes, size = out->type->block_bytes;
    uint8_t *dst = out->at;
    out->at += blocks * size;
    if (!old->float_scales)
        memcpy(dst, src, blocks * size);
    size_t scales = (old_size - size) / sizeof(uint16_t); /* Each shrinks from four bytes to two. */
    for (size_t i = 0; i < scales; i++) {
        size_t done = round_scales(src + i * sizeof(float), old_size, dst + i * sizeof(uint16_t), size, blocks);
        if (done < blocks)
            return gk_fail(err, GK_ERR_FORMAT,
                           "%s: row %lld of %.*s has a scale that is too large for F16, or no number; the file is "
                           "probably damaged, so fetch it again",
                           out->path, (long long)(row + done / per_row), GK_STR_ARG(from->name));
    }
    bool paired = old->paired, wide_codes = old->type.id == GK_TYPE_Q8_0;
    for (; blocks > 0; blocks--, src += old_size, dst += size) { /* The codes end every block. */
        if (paired)
            pairs_to_halves(src + old_size - 16, dst + size - 16);
        else if (wide_codes)
            memcpy(dst + size - 32, src + old_size - 32, 32);
        else
            memcpy(dst + size - 16, src + old_size - 16, 16);
    }
    return GK_OK;
}

/* `from` is a view in F32. */
static gk_status encode(const gk_tensor *from, const uint8_t *src, int64_t row, int64_t count, void *state,
                        gk_error *err) {
    sink *out = state;
    const float *weights = (const float *)src;
    for (int64_t i = 0; i < count * from->dim[0]; i++)
        if (!(fabsf(weights[i]) <= GK_F16_MAX))
            return gk_fail(err, GK_ERR_FORMAT,
                           "%s: row %lld of %.*s has a weight that is huge or no number; the file is probably damaged, "
                           "so fetch it again",
                           out->path, (long long)(row + i / from->dim[0]), GK_STR_ARG(from->name));
    gk_encode_row(out->type, weights, out->at, count * from->dim[0]);
    out->at += count * gk_row_bytes(out->type, from->dim[0]);
    return GK_OK;
}

typedef struct conversion {
    gk_convert_rows *convert;
    const char *path;
} conversion;

static gk_status read_converted(const gk_tensor *tensor, int64_t row, int64_t count, void *dst, gk_error *err) {
    const gk_wrapped *wrapped = tensor->state;
    const conversion *how = wrapped->extra;
    return gk_for_strips(&wrapped->inner, row, count, how->convert, &(sink){how->path, tensor->type, dst}, err);
}

static gk_status convert_to(gk_plan *plan, gk_tensor *tensor, const gk_type *type, gk_convert_rows *convert,
                            gk_error *err) {
    conversion how = {convert, plan->path};
    GK_TRY(gk_tensor_wrap(&plan->arena, tensor, read_converted, &how, sizeof how, err));
    tensor->type = type;
    return GK_OK;
}

gk_status gk_repack(gk_plan *plan, gk_tensor *tensor, gk_error *err) {
    return convert_to(plan, tensor, gk_type_by_id(tensor->type->id), repack, err);
}

gk_status gk_widen(gk_plan *plan, gk_tensor *tensor, const gk_type *type, gk_error *err) {
    if (tensor->dim[0] % type->block_len)
        return gk_fail(err, GK_ERR_ARGUMENT,
                       "%s: the rows of %.*s are no multiple of %s's %u weights; try widening to Q8_0", plan->path,
                       GK_STR_ARG(tensor->name), type->name, type->block_len);
    GK_TRY(gk_tensor_cast(&plan->arena, tensor, GK_TYPE_F32, err));
    return gk_type_is(type, GK_TYPE_F32) ? GK_OK : convert_to(plan, tensor, type, encode, err);
}
