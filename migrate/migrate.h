/* Old and stale files as plans. */
#ifndef GK_MIGRATE_MIGRATE_H
#define GK_MIGRATE_MIGRATE_H

#include "format/plan.h"

/* A pre-GGUF file as it is stored, for listing: its own header fields, tensor names and block layouts. */
gk_status gk_legacy_list(const char *path, gk_plan **out, gk_error *err);

/* Any GGUF as it is stored. Unlike gk_gguf_open, it tells K-quants of 64 weights from today's. */
gk_status gk_open_stale(const char *path, gk_plan **out, gk_error *err);
gk_status gk_open_stale_with(const char *path, const gk_opener *opener, gk_plan **out, gk_error *err);

/* A pre-GGUF file or any GGUF as a canonical model, with the defaults of `ggkit migrate`, except that types with no
 * modern twin become exact F32. Assumptions are in the plan's notes. A canonical file comes back as it is. */
gk_status gk_migrate_open(const char *path, gk_plan **out, gk_error *err);

/* A ggla or GGUF adapter as a GGUF adapter for `base`, a canonical model. */
gk_status gk_migrate_open_adapter(const char *path, const gk_plan *base, gk_plan **out, gk_error *err);

#endif
