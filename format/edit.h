/* Changing the metadata of an existing GGUF file. */
#ifndef GK_FORMAT_EDIT_H
#define GK_FORMAT_EDIT_H

#include "format/plan.h"

/* Replaces the plan's tokenizer with that of a GGUF, an old file, a checkpoint or a tokenizer file. The chat template
 * stays unless the source has one. */
gk_status gk_edit_take_tokenizer(gk_plan *plan, const char *source, gk_error *err);

/* Puts the plan's metadata into the file that it was read from (the first part of a split model): in place if the
 * header still fits, otherwise by an atomic rewrite, which is announced first by calling `will_rewrite`. Afterwards
 * the plan may only be freed. */
gk_status gk_edit_save(gk_plan *plan, gk_progress progress, void (*will_rewrite)(const gk_plan *), gk_error *err);

#endif
