/* The parts of `ggkit quantize`. */
#ifndef GK_CLI_QUANTIZE_H
#define GK_CLI_QUANTIZE_H

#include "cli/cli.h"
#include "quantize/apply.h"

typedef struct cli_quantize_job {
    const cli_args *args;
    gk_arena arena;
    const char *output; /* NULL for a dry run. */
    const gk_recipe *recipe;
    bool mix; /* Types are to be chosen for a size. */
    gk_rules rules;
    gk_writing write;
    /* What cli_quantize_plan adds: */
    gk_plan *plan;
    gk_imatrix *imatrix;
    gk_choice *choices;
    double divergence; /* Estimated, for a mix. */
                       /* What cli_quantize_prepare_report adds: */
    uint64_t bytes;
    struct cli_quantize_link *links;
} cli_quantize_job;

/* Opens the inputs and makes the plan that is to be written. */
gk_status cli_quantize_plan(cli_quantize_job *job, gk_error *err);

/* Gets what the summary needs, so that a file once written is not followed by a failure. */
gk_status cli_quantize_prepare_report(cli_quantize_job *job, gk_error *err);

/* Names the tensors that kept their types for their weights' range. */
void cli_note_kept_types(const gk_plan *plan, const gk_choice *choices);

/* Prints the result, and returns the exit status. */
int cli_quantize_report(const cli_quantize_job *job);

#endif
