/* Checking everything about a GGUF file that can be checked without running it. */
#ifndef GK_API_VERIFY_H
#define GK_API_VERIFY_H

#include "format/plan.h"

typedef enum gk_verdict {
    GK_VERDICT_OK,
    GK_VERDICT_SKIPPED,
    GK_VERDICT_WARNING,
    GK_VERDICT_FAILED,
} gk_verdict;

typedef struct gk_finding {
    struct gk_finding *next;
    const char *check; /* "structure", "model", "tokenizer", "values", "hashes" or "llama.cpp". */
    gk_verdict verdict;
    gk_str tensor; /* Empty unless the finding is about one. */
    gk_str text;
} gk_finding;

/* Gives at least one finding for each check, owned by the plan. It fails only if it cannot finish. */
gk_status gk_verify(gk_plan *plan, int threads, gk_progress progress, const gk_finding **findings, gk_error *err);

#endif
