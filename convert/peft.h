/* LoRA adapters as the PEFT library saves them. */
#ifndef GK_CONVERT_PEFT_H
#define GK_CONVERT_PEFT_H

#include "format/plan.h"

#define GK_PEFT_CONFIG "adapter_config.json"

/* The names under which a folder may hold an adapter's weights, best first. Ends with NULL. */
extern const char *const gk_peft_weight_files[];

/* The folder of the adapter that `path` stands for: a folder with an adapter's config, or an adapter's file in one.
 * Otherwise NULL. */
const char *gk_peft_folder(gk_arena *arena, const char *path);

/* What the adapter's config calls its base model, and the revision; each is empty if it does not say. */
gk_status gk_peft_base_name(gk_arena *arena, const char *folder, const char **name, const char **revision,
                            gk_error *err);

/* The adapter as GGUF would hold it. `base` is a canonical model, which may be without its tensors. */
gk_status gk_peft_open(const char *path, const gk_plan *base, gk_plan **out, gk_error *err);

#endif
