/* Reordering the rows of attention matrices. */
#include "model/rows.h"

/* The stored row that becomes `row`. */
static int64_t source_row(gk_row_layout layout, const gk_hparams *h, int64_t row) {
    int64_t size = h->head_size, half = h->rope_dims / 2, head = row / size, i = row % size;
    if (layout == GK_LAYOUT_QKV_BY_HEAD) {
        int64_t group = h->heads / h->kv_heads, other = head - h->heads;
        return (other < 0 ? head / group * (group + 2) + head % group
                          : other % h->kv_heads * (group + 2) + group + other / h->kv_heads) *
                   size +
               i;
    }
    if (i >= 2 * half)
        return row;
    return head * size + (layout == GK_LAYOUT_ROPE_HALVES ? i % 2 * half + i / 2 : i % half * 2 + i / half);
}

gk_status gk_tensor_reorder(gk_arena *arena, gk_tensor *tensor, gk_role role, gk_row_layout layout, const gk_hparams *h,
                            gk_error *err) {
    bool moves = layout == GK_LAYOUT_QKV_BY_HEAD
                     ? role == GK_ROLE_ATTN_QKV && h->kv_heads > 1 && h->heads % h->kv_heads == 0
                     : layout != GK_LAYOUT_SAME && (role == GK_ROLE_ATTN_Q || role == GK_ROLE_ATTN_K);
    if (!moves)
        return GK_OK;
    int64_t rows = tensor->dim[tensor->rank - 1], *order = GK_NEW(arena, int64_t, (size_t)rows);
    if (!order)
        return gk_fail_memory(err);
    for (int64_t row = 0; row < rows; row++)
        order[row] = source_row(layout, h, row);
    return gk_tensor_gather(arena, tensor, order, rows, err);
}

bool gk_keys_may_be_scrambled(const gk_hparams *h) {
    uint64_t groups = h->kv_heads ? h->heads / h->kv_heads : 0;
    return groups > 1 && groups != h->kv_heads && (uint64_t)h->kv_heads * h->head_size % (2 * groups) == 0;
}

gk_status gk_unscramble_keys(gk_arena *arena, gk_tensor *tensor, const gk_hparams *h, gk_error *err) {
    gk_slot slot;
    if (!gk_slot_parse(tensor->name, &slot) || slot.role != GK_ROLE_ATTN_K)
        return GK_OK;
    gk_hparams mistaken = *h;
    mistaken.head_size = mistaken.rope_dims = h->kv_heads * h->head_size / (h->heads / h->kv_heads);
    int64_t rows = tensor->dim[tensor->rank - 1], *order = GK_NEW(arena, int64_t, (size_t)rows);
    if (!order)
        return gk_fail_memory(err);
    for (int64_t row = 0; row < rows; row++)
        order[row] = source_row(GK_LAYOUT_ROPE_ADJACENT, &mistaken, source_row(GK_LAYOUT_ROPE_HALVES, h, row));
    return gk_tensor_gather(arena, tensor, order, rows, err);
}
