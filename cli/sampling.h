/* The sampling options of run and chat. */
#ifndef GK_CLI_SAMPLING_H
#define GK_CLI_SAMPLING_H

#include "cli/cli.h"
#include "ggkit_run.h"

extern const cli_option cli_sampling_table[];

/* Appends a gk_logit_bias for each --logit-bias. It needs no model, so a mistake is found before one is loaded. */
gk_status cli_parse_biases(const cli_args *args, gk_buf *biases, gk_error *err);

uint32_t cli_choose_seed(const cli_args *args);

/* Flags override the file's keys, and those the defaults. It says on stderr what the file decided. */
gk_status cli_create_sampler(const cli_args *args, const gk_model *model, gk_buf *biases, uint32_t seed,
                             gk_sampler **out, gk_error *err);

#endif
