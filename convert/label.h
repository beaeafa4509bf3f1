/* GGUF's naming convention: BASENAME-SIZE-FINETUNE-VERSION-ENCODING-TYPE.gguf, and the keys that hold its parts. */
#ifndef GK_CONVERT_LABEL_H
#define GK_CONVERT_LABEL_H

#include "format/plan.h"

/* Sets those of the base name, size label, fine-tune and version that the plan lacks. They come from general.name, and
 * the size, if that has none, from the weights of `model`: the plan itself, or an adapter's base. */
void gk_label_model(gk_plan *plan, const gk_plan *model);

/* A name without any folder, in the plan's arena. `encoding` is a type or a recipe. */
const char *gk_conventional_name(gk_plan *plan, const char *encoding);

#endif
