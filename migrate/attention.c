/* Putting the rows of attention matrices in GGUF's order. Only whole rows move, so no block is ever opened. */
#include "migrate/family.h"

/* Passes rows through. Whoever reads the K head also proves that the rows about to be dropped are only copies. */
static gk_status read_checking_copies(const gk_tensor *tensor, int64_t row, int64_t count, void *dst, gk_error *err) {
    const gk_wrapped *wrapped = tensor->state;
    const gk_hparams *hp = wrapped->extra;
    bool repeat = true;
    if (tensor->rank == 1 || (row <= hp->width && hp->width < row + count))
        for (int64_t part = 1; part <= 2 && repeat; part++)
            GK_TRY(gk_heads_repeat(&wrapped->inner, part * hp->width, hp->head_size, hp->heads, &repeat, err));
    if (!repeat)
        return gk_fail(err, GK_ERR_FORMAT,
                       "%s: the K or V heads of %.*s differ, though StarCoder's are copies of one; the file is "
                       "damaged, so fetch it again",
                       wrapped->inner.source->path, GK_STR_ARG(tensor->name));
    return gk_tensor_read(&wrapped->inner, row, count, dst, err);
}

/* Keeps all of Q, and the first head of K and of V. */
static gk_status drop_copies(gk_arena *arena, gk_tensor *fused, const gk_hparams *hp, gk_error *err) {
    int64_t width = hp->width, count = width + 2 * (int64_t)hp->head_size, *kept = GK_NEW(arena, int64_t, count);
    if (!kept)
        return gk_fail_memory(err);
    for (int64_t row = 0; row < count; row++)
        kept[row] = row < width + hp->head_size ? row : row + width - hp->head_size;
    GK_TRY(gk_tensor_wrap(arena, fused, read_checking_copies, hp, sizeof *hp, err));
    return gk_tensor_gather(arena, fused, kept, count, err);
}

gk_status gk_arrange_attention(gk_migration *m, const gk_family_rules *rules, gk_hparams *hp, gk_error *err) {
    gk_plan *plan = m->plan;
    for (gk_tensor *tensor = plan->tensors; tensor < plan->tensors + plan->tensor_count; tensor++) {
        gk_slot slot;
        if (!gk_slot_parse(tensor->name, &slot))
            continue;
        GK_TRY(gk_tensor_reorder(&plan->arena, tensor, slot.role, rules->rows, hp, err));
        if (rules->repeats_kv && slot.role == GK_ROLE_ATTN_QKV)
            GK_TRY(drop_copies(&plan->arena, tensor, hp, err));
    }
    if (rules->rows == GK_LAYOUT_QKV_BY_HEAD)
        gk_repaired(m, "fused rows sorted into all Q, all K, all V");
    if (rules->rows == GK_LAYOUT_ROPE_ADJACENT)
        gk_repaired(m, "Q and K rows reordered and zero biases added, which makes it exactly a phi2");
    if (rules->repeats_kv) {
        gk_repaired(m, "copies of the one K and V head dropped");
        hp->kv_heads = 1;
    }
    return GK_OK;
}
