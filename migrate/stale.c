/* Stale GGUF files, of any architecture: the container and the tensor table. No weight changes here. */
#include <stdlib.h>

#include "format/gguf.h"
#include "format/legacy/retired.h"
#include "migrate/migrate.h"
#include "migrate/passes.h"

/* ---- One tensor per expert */

typedef struct expert {
    gk_str stem; /* "blk.0.ffn_gate" */
    long number;
    size_t index;
} expert;

/* "blk.N.ffn_gate.E.weight", and likewise for ffn_up and ffn_down. */
static bool parse_expert(gk_str name, expert *out) {
    if (!gk_str_starts(name, "blk.") || !gk_str_ends(name, ".weight"))
        return false;
    size_t end = name.len - strlen(".weight"), start = end;
    while (name.ptr[start - 1] >= '0' && name.ptr[start - 1] <= '9')
        start--;
    gk_str head = {name.ptr, start};
    if (start == end || end - start > 6 ||
        !(gk_str_ends(head, ".ffn_gate.") || gk_str_ends(head, ".ffn_up.") || gk_str_ends(head, ".ffn_down.")))
        return false;
    out->stem = (gk_str){name.ptr, start - 1};
    out->number = strtol(name.ptr + start, NULL, 10);
    return true;
}

static int compare_experts(const void *left, const void *right) {
    const expert *a = left, *b = right;
    int order = gk_str_compare(a->stem, b->stem);
    return order ? order : (a->number > b->number) - (a->number < b->number);
}

/* Puts the stack in the place of expert 0, and leaves the others without a type. */
static gk_status stack(gk_plan *plan, const expert *experts, size_t count, gk_error *err) {
    gk_tensor *parts = GK_NEW(&plan->arena, gk_tensor, count), *first = &plan->tensors[experts[0].index];
    if (!parts)
        return gk_fail_memory(err);
    bool complete =
        gk_meta_int(&plan->meta, gk_arch_key(&plan->meta, ".expert_count").text, (int64_t)count) == (int64_t)count;
    for (size_t i = 0; i < count; i++) {
        parts[i] = plan->tensors[experts[i].index];
        plan->tensors[experts[i].index].type = NULL;
        complete &= experts[i].number == (long)i && parts[i].rank <= 2 && parts[i].type == parts[0].type &&
                    gk_tensor_same_shape(&parts[i], &parts[0]);
    }
    if (!complete)
        return gk_fail(err, GK_ERR_FORMAT,
                       "%s: the experts of %.*s are incomplete or differ in type or shape, so they cannot be stacked; "
                       "convert the model again from its checkpoint",
                       plan->path, GK_STR_ARG(experts[0].stem));
    GK_TRY(gk_tensor_join(&plan->arena, parts, count, 2, first, err));
    first->name = gk_arena_printf(&plan->arena, "%.*s_exps.weight", GK_STR_ARG(experts[0].stem));
    return GK_OK;
}

static gk_status stack_experts(gk_migration *m, gk_error *err) {
    gk_plan *plan = m->plan;
    expert *experts = GK_NEW(&plan->arena, expert, plan->tensor_count);
    if (!experts)
        return gk_fail_memory(err);
    size_t count = 0, kept = 0;
    for (size_t i = 0; i < plan->tensor_count; i++)
        if (parse_expert(plan->tensors[i].name, &experts[count]))
            experts[count++].index = i;
    qsort(experts, count, sizeof *experts, compare_experts);
    for (size_t first = 0, end = 0; first < count; first = end) {
        while (end < count && gk_str_equal(experts[end].stem, experts[first].stem))
            end++;
        GK_TRY(stack(plan, experts + first, end - first, err));
    }
    for (size_t i = 0; i < plan->tensor_count; i++)
        if (plan->tensors[i].type)
            plan->tensors[kept++] = plan->tensors[i];
    if (count)
        gk_repaired(m, "%zu tensors of single experts stacked into %zu", count, count - (plan->tensor_count - kept));
    plan->tensor_count = kept;
    return GK_OK;
}

/* ---- The whole */

static void report_container(gk_migration *m) {
    const gk_origin *origin = &m->plan->origin;
    if (origin->version < 3)
        gk_repaired(m, "header rewritten as version 3");
    if (origin->nul_strings)
        gk_repaired(m, "the NUL at the end of every string dropped");
    if (origin->big_endian)
        gk_repaired(m, "big-endian numbers swapped");
    if (origin->alignment != GK_GGUF_ALIGNMENT)
        gk_repaired(m, "alignment changed from %llu to %d", (unsigned long long)origin->alignment, GK_GGUF_ALIGNMENT);
    const gk_value *alignment = gk_meta_get(&m->plan->meta, "general.alignment");
    if (alignment && alignment->type != GK_U32)
        gk_repaired(m, "general.alignment, which was not a u32, dropped");
    if (!origin->packed)
        gk_repaired(m, "tensors put in table order, without gaps");
}

gk_status gk_plan_stale(gk_migration *m, gk_error *err) {
    report_container(m);
    GK_TRY(gk_repair_keys(m, err));
    GK_TRY(gk_repair_tokenizer(m, err));
    if (m->plan->origin.version < 3)
        GK_TRY(gk_choose_early_gguf_settings(m, err));
    return stack_experts(m, err);
}
