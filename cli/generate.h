/* What run and chat share: their options, and a generator that is wired to the console. */
#ifndef GK_CLI_GENERATE_H
#define GK_CLI_GENERATE_H

#include "cli/console.h"
#include "cli/model.h"
#include "runtime/generate.h"

extern const cli_option cli_generate_table[], cli_sampling_table[];

/* What standard input holds: turns in a text, the messages of a chat, or the prompt unless one is given. */
typedef enum cli_input { CLI_INPUT_TURNS, CLI_INPUT_CHAT, CLI_INPUT_PROMPT } cli_input;

typedef struct cli_session {
    const cli_args *args;
    cli_input input;
    gk_generator g;
    gk_str prompt, system, piped;
    const char *template; /* Unless an option names another; NULL for the model's own. */
} cli_session;

/* Reads the options, loads the model, calls `talk`, and prints the error or the timings. Returns the exit status. */
int cli_generate(const cli_args *args, cli_input input, void (*talk)(cli_session *));

/* The text of an option, with its escapes expanded under -e. */
gk_str cli_expand(cli_session *s, const char *text);

/* sampling.c. Reading needs no model, so a mistake is found before one is loaded. Printing says what the file set. */
gk_status cli_read_sampling(const cli_args *args, gk_sampling *sampling, gk_error *err);
void cli_print_sampling(const gk_sampling *sampling);

/* chat.c: a conversation, in which the prompt is the first message. */
void cli_converse(cli_session *s);
int cli_check_reasoning(const cli_args *args); /* Returns the exit status. */

#endif
