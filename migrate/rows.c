/* Putting the rows of attention matrices in GGUF's order. Only whole rows move, so no block is ever opened. */
#include "migrate/family.h"

/* Each of these fills in, for every new row, the old one that it is, and returns the number of new rows. */

static int64_t split_by_part(const gk_hparams *hp, int64_t *order) {
    int64_t count = 0;
    for (int64_t part = 0; part < 3; part++)
        for (int64_t head = 0; head < hp->heads; head++)
            for (int64_t i = 0; i < hp->head_size; i++)
                order[count++] = (3 * head + part) * hp->head_size + i;
    return count;
}

static int64_t keep_one_kv_head(const gk_hparams *hp, int64_t *order) {
    int64_t count = 0;
    for (; count < (int64_t)hp->width + hp->head_size; count++)
        order[count] = count;
    for (int64_t i = 0; i < hp->head_size; i++)
        order[count++] = 2 * (int64_t)hp->width + i;
    return count;
}

static int64_t part_rotation_pairs(const gk_hparams *hp, int64_t *order) {
    int64_t half = hp->rope_dims / 2;
    for (int64_t row = 0; row < hp->width; row++) {
        int64_t i = row % hp->head_size;
        order[row] = i < hp->rope_dims ? row - i + 2 * (i % half) + i / half : row;
    }
    return hp->width;
}

static const struct {
    int64_t (*fill)(const gk_hparams *hp, int64_t *order);
    uint32_t roles;
    const char *repair;
} arrangements[] = {
    [GK_ROWS_FUSED_BY_HEAD] = {split_by_part, 1U << GK_ROLE_ATTN_QKV, "fused rows sorted into all Q, all K, all V"},
    [GK_ROWS_REPEATED_KV] = {keep_one_kv_head, 1U << GK_ROLE_ATTN_QKV, "copies of the one K and V head dropped"},
    [GK_ROWS_ADJACENT_PAIRS] = {part_rotation_pairs, 1U << GK_ROLE_ATTN_Q | 1U << GK_ROLE_ATTN_K,
                                "Q and K rows reordered and zero biases added, which makes it exactly a phi2"},
};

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
                       "%s: the K and V heads of %.*s differ, though the first layer's are copies of one; the file is "
                       "damaged, so fetch it again",
                       wrapped->inner.source->path, GK_STR_ARG(tensor->name));
    return gk_tensor_read(&wrapped->inner, row, count, dst, err);
}

gk_status gk_arrange_rows(gk_migration *m, gk_row_order kind, const gk_hparams *hp, gk_error *err) {
    gk_plan *plan = m->plan;
    if (kind == GK_ROWS_AS_GGUF)
        return GK_OK;
    int64_t *order = GK_NEW(&plan->arena, int64_t, 3 * (size_t)hp->width);
    if (!order)
        return gk_fail_memory(err);
    int64_t count = arrangements[kind].fill(hp, order);
    for (gk_tensor *tensor = plan->tensors; tensor < plan->tensors + plan->tensor_count; tensor++) {
        gk_slot slot;
        if (!gk_slot_parse(tensor->name, &slot) || !(arrangements[kind].roles >> slot.role & 1))
            continue;
        if (kind == GK_ROWS_REPEATED_KV)
            GK_TRY(gk_tensor_wrap(&plan->arena, tensor, read_checking_copies, hp, sizeof *hp, err));
        GK_TRY(gk_tensor_gather(&plan->arena, tensor, order, count, err));
    }
    gk_repaired(m, "%s", arrangements[kind].repair);
    return GK_OK;
}
