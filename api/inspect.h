/* What there is to say of a file, besides its keys and tensors. */
#ifndef GK_API_INSPECT_H
#define GK_API_INSPECT_H

#include "format/stats.h"

typedef struct gk_inspect_job {
    const char *keys, *tensors; /* Regular expressions for the names to show, or NULL. */
    bool show_all;              /* Whether names without one are shown. */
    int64_t context;            /* For the memory estimate: 0 for the trained length, -1 for the default. */
    bool header_only;           /* The rest of the file is not at hand. */
    bool stats;
    gk_progress progress;
} gk_inspect_job;

/* The plan owns it all. */
typedef struct gk_inspection {
    const gk_plan *plan;
    gk_str architecture;
    const char *file_type; /* NULL if the file states none that we know. */
    uint64_t parameters, weight_bytes;
    const char *why_stale; /* Why it is not canonical GGUF, or NULL. */
    bool can_upgrade;
    const char *obstacle; /* What else keeps it from running, or NULL. */
    uint64_t context;     /* 0 if there is no memory estimate. */
    uint64_t cache_bytes, work_bytes;
    const bool *show_key, *show_tensor;
    const gk_tensor_stats *stats; /* NULL unless asked for. */
} gk_inspection;

gk_status gk_inspect(gk_plan *plan, const gk_inspect_job *job, gk_inspection *out, gk_error *err);

#endif
