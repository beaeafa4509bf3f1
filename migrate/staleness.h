/* Whether a file is canonical, and whether `ggkit migrate` can make it so. */
#ifndef GK_MIGRATE_STALENESS_H
#define GK_MIGRATE_STALENESS_H

#include "format/plan.h"

typedef struct gk_staleness {
    const char *why_stale; /* Why it is not canonical GGUF, or NULL. */
    const char *refusal;   /* Why a migration would fail, or NULL. */
    /* What is wrong with its vocabulary, each with its remedy. */
    const char **vocab_faults;
    size_t vocab_fault_count;
} gk_staleness;

/* `plan` is a local GGUF or older file as it is stored, and owns the texts. Fails only for lack of memory. */
gk_status gk_find_staleness(gk_plan *plan, gk_staleness *out, gk_error *err);

#endif
