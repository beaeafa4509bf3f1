/* Reordering the rows of attention matrices. */
#include "format/rows.h"

/* The stored row that becomes `row`. */
static int64_t source_row(gk_row_layout layout, const gk_hparams *h, int64_t row) {
    int64_t size = h->head_size, half = h->rope_dims / 2, head = row / size, i = row % size;
    if (layout == GK_LAYOUT_QKV_BY_HEAD)
        return (head % h->heads * 3 + head / h->heads) * size + i;
    if (i >= 2 * half)
        return row;
    return head * size + (layout == GK_LAYOUT_ROPE_HALVES ? i % 2 * half + i / 2 : i % half * 2 + i / half);
}

gk_status gk_tensor_reorder(gk_arena *arena, gk_tensor *tensor, gk_role role, gk_row_layout layout, const gk_hparams *h,
                            gk_error *err) {
    bool moves = layout == GK_LAYOUT_QKV_BY_HEAD
                     ? role == GK_ROLE_ATTN_QKV && h->kv_heads == h->heads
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
