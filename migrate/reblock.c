/* Choosing a current type for every tensor, and labelling the file by them. */
#include <stdio.h>

#include "format/legacy/retired.h"
#include "migrate/passes.h"
#include "quantize/encode.h"

/* llama.cpp aborts on a norm or bias that is not F32. */
static bool must_be_f32(const gk_plan *plan, const gk_tensor *tensor) {
    gk_slot slot;
    if (tensor->type->block_len > 1 || !tensor->type->decode || gk_type_is(tensor->type, GK_TYPE_F32) ||
        !gk_slot_parse(tensor->name, &slot))
        return false;
    return tensor->rank == 1 || (slot.role == GK_ROLE_POSITION_EMBD && plan->origin.family);
}

/* Converts the tensor; `reference` starts as a copy of it. */
static gk_status modernize(gk_plan *plan, const gk_type *wide, gk_tensor *tensor, gk_tensor *reference,
                           gk_treatment *treatment, gk_error *err) {
    const gk_retired_type *old = gk_retired(tensor->type);
    *treatment = GK_REPACKED;
    if (old && gk_has_twin(old)) {
        *treatment = old->float_scales ? GK_ROUNDED : GK_REPACKED;
        return gk_repack(plan, tensor, err);
    }
    if (old) {
        *treatment = GK_WIDENED;
        return gk_widen(plan, tensor, wide, err);
    }
    if (gk_is_interleaved(tensor->type))
        return gk_deinterleave(plan, tensor, reference, err);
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

/* Sets general.file_type from the commonest kind of matrix, where the old label is missing or names what is gone. */
static void label_file(gk_migration *m) {
    gk_plan *plan = m->plan;
    const gk_change *commonest = NULL;
    for (size_t i = 0; i < plan->tensor_count; i++)
        if (plan->tensors[i].rank > 1 && (!commonest || m->references[i].change->tensors > commonest->tensors))
            commonest = m->references[i].change;
    if (!commonest || !(plan->origin.family || plan->origin.version < 3 || commonest->from->retired))
        return;
    int64_t label = gk_meta_int(&plan->meta, "general.file_type", -1);
    if (!gk_file_type_name((uint32_t)label) || commonest->treatment == GK_WIDENED || gk_is_interleaved(commonest->from))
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
    m->references = GK_NEW(&plan->arena, gk_reference, plan->tensor_count);
    m->changes = GK_NEW(&plan->arena, gk_change, 2 * (size_t)GK_TYPE_ID_END);
    const gk_type **defaults = GK_NEW(&plan->arena, const gk_type *, plan->tensor_count);
    if (!m->references || !m->changes || !defaults)
        return gk_fail_memory(err);
    for (size_t i = 0; plan->origin.big_endian && i < plan->tensor_count; i++)
        if (!gk_is_interleaved(plan->tensors[i].type))
            GK_TRY(gk_swap_bytes(plan, &plan->tensors[i], err));
    if (!wide)
        GK_TRY(gk_choose_wide_types(plan, defaults, err));
    for (size_t i = 0; i < plan->tensor_count; i++) {
        gk_tensor *tensor = &plan->tensors[i];
        const gk_type *from = tensor->type;
        gk_treatment treatment;
        m->references[i].tensor = *tensor;
        GK_TRY(modernize(plan, wide ? wide : defaults[i], tensor, &m->references[i].tensor, &treatment, err));
        m->references[i].change = count_change(m, from, tensor->type, treatment);
    }
    label_file(m);
    return GK_OK;
}
