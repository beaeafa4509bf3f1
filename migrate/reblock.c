/* Giving every tensor a current type. Codes that have a modern twin are moved, never re-quantized. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/half.h"
#include "format/legacy/retired.h"
#include "migrate/steps.h"
#include "quantize/encode.h"

enum { STRIP_BYTES = 128 << 10, F16_EXPONENT = 0x7c00, GPTQ_FILE_TYPE = 4 };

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

static gk_status widen(gk_plan *plan, gk_tensor *tensor, const gk_type *type, gk_error *err) {
    if (tensor->dim[0] % type->block_len)
        return gk_fail(err, GK_ERR_ARGUMENT,
                       "%s: the rows of %.*s are no multiple of %s's %u weights; try --widen Q8_0", plan->path,
                       GK_STR_ARG(tensor->name), type->name, type->block_len);
    if (type->block_len == 1)
        return gk_tensor_cast(&plan->arena, tensor, type->id, err);
    GK_TRY(gk_tensor_cast(&plan->arena, tensor, GK_TYPE_F32, err));
    return convert_to(plan, tensor, type, encode, err);
}

/* llama.cpp aborts on a norm or bias that is not F32. */
static bool must_be_f32(const gk_plan *plan, const gk_tensor *tensor) {
    gk_slot slot;
    if (tensor->type->block_len > 1 || !tensor->type->decode || gk_type_is(tensor->type, GK_TYPE_F32) ||
        !gk_slot_parse(tensor->name, &slot))
        return false;
    return tensor->rank == 1 || (slot.role == GK_ROLE_POSITION_EMBD && plan->origin.family);
}

/* Converts the tensor; `witness` starts as a copy of it. */
static gk_status modernize(gk_plan *plan, const gk_type *wide, gk_tensor *tensor, gk_tensor *witness,
                           gk_treatment *treatment, gk_error *err) {
    const gk_retired_type *old = gk_retired(tensor->type);
    *treatment = GK_REPACKED;
    if (old && old->successor == old->type.id) {
        *treatment = old->float_scales ? GK_ROUNDED : GK_REPACKED;
        return convert_to(plan, tensor, gk_type_by_id(old->type.id), repack, err);
    }
    if (old) {
        *treatment = GK_WIDENED;
        return widen(plan, tensor, wide ? wide : gk_type_by_id(old->successor), err);
    }
    if (gk_is_interleaved(tensor->type))
        return gk_deinterleave(plan, tensor, witness, err);
    if (tensor->type->retired)
        return gk_fail(err, GK_ERR_UNSUPPORTED,
                       "%s: %.*s is %s, a layout that ggkit does not know; quantize the model again", plan->path,
                       GK_STR_ARG(tensor->name), tensor->type->name);
    if (must_be_f32(plan, tensor))
        return gk_tensor_cast(&plan->arena, tensor, GK_TYPE_F32, err);
    *treatment = plan->origin.big_endian ? GK_REPACKED : GK_COPIED;
    return GK_OK;
}

static gk_change *count_change(gk_migration *m, const gk_type *from, const gk_type *to, gk_treatment treatment) {
    gk_change *change = m->changes;
    while (change < m->changes + m->change_count && (change->from != from || change->to != to))
        change++;
    m->change_count += change->tensors++ == 0;
    change->from = from;
    change->to = to;
    change->treatment = treatment;
    return change;
}

int gk_file_type_of(const gk_type *type) {
    char plainest_recipe[32];
    snprintf(plainest_recipe, sizeof plainest_recipe, "%s_S", type->name);
    int label = gk_file_type_by_name(type->name);
    return label >= 0 ? label : gk_file_type_by_name(plainest_recipe);
}

/* Sets general.file_type from the commonest kind of matrix, where the old label is missing or names what is gone. */
static void label_file(gk_migration *m) {
    gk_plan *plan = m->plan;
    const gk_change *commonest = NULL;
    for (size_t i = 0; i < plan->tensor_count; i++)
        if (plan->tensors[i].rank > 1 && (!commonest || m->witnesses[i].change->tensors > commonest->tensors))
            commonest = m->witnesses[i].change;
    if (!commonest || !(plan->origin.family || plan->origin.version < 3 || commonest->from->retired))
        return;
    int64_t label = gk_meta_int(&plan->meta, "general.file_type", -1);
    if (label < 0 || label == GPTQ_FILE_TYPE || commonest->treatment == GK_WIDENED ||
        gk_is_interleaved(commonest->from))
        label = gk_file_type_of(commonest->to);
    if (label >= 0)
        gk_meta_set_u32(&plan->meta, "general.file_type", label);
    if (commonest->to->block_len > 1)
        gk_meta_set_u32(&plan->meta, "general.quantization_version", 2);
}

static gk_status find_wide_type(const char *name, const gk_type **out, gk_error *err) {
    *out = name ? gk_type_by_name(name) : NULL;
    if (!name || (*out && gk_can_encode(*out) && 8 * (*out)->block_bytes > 5 * (*out)->block_len))
        return GK_OK;
    return gk_fail(err, GK_ERR_ARGUMENT, "cannot widen to %s; choose Q5_0, Q5_1, Q5_K, Q6_K, Q8_0, F16, BF16 or F32",
                   name);
}

gk_status gk_reblock(gk_migration *m, gk_error *err) {
    gk_plan *plan = m->plan;
    const gk_type *wide;
    GK_TRY(find_wide_type(m->request.options.widen, &wide, err));
    m->witnesses = GK_NEW(&plan->arena, gk_witness, plan->tensor_count);
    if (!m->witnesses)
        return gk_fail_memory(err);
    for (size_t i = 0; i < plan->tensor_count; i++) {
        gk_tensor *tensor = &plan->tensors[i];
        const gk_type *from = tensor->type;
        gk_treatment treatment;
        if (plan->origin.big_endian)
            GK_TRY(gk_swap_bytes(plan, tensor, err));
        m->witnesses[i].tensor = *tensor;
        GK_TRY(modernize(plan, wide, tensor, &m->witnesses[i].tensor, &treatment, err));
        m->witnesses[i].change = count_change(m, from, tensor->type, treatment);
    }
    label_file(m);
    return GK_OK;
}
