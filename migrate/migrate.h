/* Old and stale files as plans. */
#ifndef GK_MIGRATE_MIGRATE_H
#define GK_MIGRATE_MIGRATE_H

#include "format/plan.h"

/* A model as canonical, with no trial, and with exact F32 for types that have no modern twin; or, given a canonical
 * `base`, an adapter for that. Assumptions are in the plan's notes. */
gk_status gk_migrate_open(const char *path, const gk_plan *base, gk_plan **out, gk_error *err);

/* An adapter for `base`: a GGUF or ggla file, or PEFT's folder. */
gk_status gk_open_adapter(const char *path, const gk_plan *base, gk_plan **out, gk_error *err);

#endif
