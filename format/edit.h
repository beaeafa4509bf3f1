/* Changing the metadata of an existing GGUF file. */
#ifndef GK_FORMAT_EDIT_H
#define GK_FORMAT_EDIT_H

#include "format/plan.h"

/* Fails unless the plan is a GGUF file with the tensors that it has on disk. */
gk_status gk_require_own_tensors(const gk_plan *plan, gk_error *err);

/* Removes a key for a user. Of the writer's own, only the hashes may go, which accepts what they would report. */
gk_status gk_edit_remove(gk_plan *plan, gk_str key, gk_error *err);

/* Puts the plan's metadata into the file that it was read from (the first part of a split model): in place if the
 * header still fits, otherwise by an atomic rewrite, which a note announces. Afterwards
 * the plan may only be freed. */
gk_status gk_edit_save(gk_plan *plan, gk_progress progress, gk_error *err);

#endif
