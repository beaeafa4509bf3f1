/* What `ggkit inspect` has found out about a file, and its two ways of showing it. */
#ifndef GK_CLI_INSPECT_H
#define GK_CLI_INSPECT_H

#include "cli/cli.h"
#include "format/stats.h"

typedef struct cli_inspection {
    const gk_plan *plan;
    gk_str architecture;
    const char *file_type; /* NULL if the file states none that we know. */
    uint64_t parameters, weight_bytes;
    const char *departure; /* Why it is not canonical GGUF, or NULL. */
    const char *upgrade;   /* The command that makes it so, or NULL. */
    const char *obstacle;  /* What else keeps it from running, or NULL. */
    uint64_t context;      /* 0 if there is no memory estimate. */
    uint64_t cache_bytes, work_bytes;
    const bool *show_key, *show_tensor;
    const gk_tensor_stats *stats; /* NULL unless asked for. */
} cli_inspection;

/* `width` is that of gk_value_describe. Each returns the exit status. */
int cli_inspect_print_text(const cli_inspection *found, size_t width);
int cli_inspect_print_json(const cli_inspection *found);

#endif
