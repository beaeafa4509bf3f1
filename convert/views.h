/* What is done to a checkpoint's tensor on its way into GGUF. Each change is a view, which reads only when asked. */
#ifndef GK_CONVERT_VIEWS_H
#define GK_CONVERT_VIEWS_H

#include "convert/config.h"

/* Applies the gk_tensor_change flags of a rule, and gives the tensor the axes that `slot` has in GGUF. */
gk_status gk_view_cut(gk_arena *arena, gk_tensor *tensor, gk_slot slot, unsigned changes, const gk_hparams *hparams,
                      gk_error *err);

/* Reorders heads and recomputes values as the family needs. The tensor must have its slot's shape. */
gk_status gk_view_adapt(gk_arena *arena, gk_tensor *tensor, gk_slot slot, const gk_config *config, gk_error *err);

/* Joins each FP8 or MXFP4 tensor with its scales, as F16 or MXFP4, and empties the names of those that held them. */
gk_status gk_view_unpack(gk_arena *arena, gk_tensor *tensors, size_t count, const gk_config *config, gk_error *err);

#endif
