/* Merging a LoRA adapter into a model's weights. */
#ifndef GK_QUANTIZE_LORA_H
#define GK_QUANTIZE_LORA_H

#include "format/plan.h"

/* Each tensor that the adapter covers becomes an F32 view of weight + scale * alpha / rank * B A. `plan` owns the
 * adapter afterwards, even on failure. One that no change of weights can stand for is refused. */
gk_status gk_lora_merge(gk_plan *plan, gk_plan *adapter, float scale, gk_error *err);

#endif
