/* The command line's machinery, for main and for what is generated from the option tables. */
#ifndef GK_CLI_OPTIONS_H
#define GK_CLI_OPTIONS_H

#include "base/spelling.h"
#include "cli/cli.h"

/* Ends with NULL. */
extern const cli_command *const cli_commands[];

/* Parses the words after the command's name and runs it. Returns the exit status. */
int cli_run_command(const cli_command *command, int count, char **words);

/* The command's options through all its tables; NULL past the last. */
const cli_option *cli_option_at(const cli_command *command, int index);

/* llama_options.c: llama.cpp's other options, for the commands that run a model. Neither appears in --help. */
extern const cli_option cli_ignored_table[], cli_lacking_table[];

void cli_print_overview(FILE *stream);
void cli_print_help(const cli_command *command);

#endif
