/* The orders in which other formats keep the rows of attention matrices. */
#ifndef GK_MODEL_ROWS_H
#define GK_MODEL_ROWS_H

#include "model/arch.h"

typedef enum gk_row_layout {
    GK_LAYOUT_SAME,
    GK_LAYOUT_ROPE_HALVES,   /* Q and K rotate pairs (i, i + rope_dims/2), and the architecture rotates neighbours. */
    GK_LAYOUT_ROPE_ADJACENT, /* The reverse. */
    GK_LAYOUT_QKV_BY_HEAD,   /* For each key head in turn: its queries, its key and its value. */
} gk_row_layout;

/* Puts a matrix or bias of `role` in GGUF's order, if the layout concerns that role. Only whole rows move. */
gk_status gk_tensor_reorder(gk_arena *arena, gk_tensor *tensor, gk_role role, gk_row_layout layout,
                            const gk_hparams *hparams, gk_error *err);

/* From July to September 2023, the converter from Hugging Face reordered a grouped K matrix as if it had
 * heads / kv_heads heads. Says whether that differs from the right order. */
bool gk_keys_may_be_scrambled(const gk_hparams *hparams);

/* Undoes that converter's order, if `tensor` is a grouped K matrix. */
gk_status gk_unscramble_keys(gk_arena *arena, gk_tensor *tensor, const gk_hparams *hparams, gk_error *err);

#endif
