/* The terminal of run and chat: streamed text, edited input and Ctrl-C. Piped, both are plain bytes. */
#ifndef GK_CLI_CONSOLE_H
#define GK_CLI_CONSOLE_H

#include "cli/cli.h"

typedef enum cli_style { CLI_STYLE_REPLY, CLI_STYLE_PROMPT, CLI_STYLE_INPUT, CLI_STYLE_REASONING } cli_style;

/* While it is open, Ctrl-C is only counted. Closing ends the line, but adds nothing to piped text. */
void cli_console_open(bool color);
void cli_console_close(void);

/* Writes to stdout at once. A terminal gets whole characters only, and none that would control it. */
void cli_console_write(gk_str text, cli_style style);

/* Whether someone is typing at a terminal. */
bool cli_console_attended(void);

/* Takes the keyboard over, before any reply during which someone may type or paste. False unless input and output are
 * both a terminal. With `commands`, pasted text that would begin an input with a slash gets a space before it. */
bool cli_console_edit(bool commands);

/* Reads one input into `out`, joining lines that end in a backslash. `prompt` is shown only to someone typing. False
 * at the end of input, on Ctrl-C, and on a failure, which alone sets `err`. */
bool cli_console_read(const char *prompt, gk_buf *out, gk_error *err);

/* Whether the last character of that input was pasted, and so has no special meaning. */
bool cli_console_ends_pasted(void);

/* Presses of Ctrl-C that have not been forgiven. */
int cli_console_interrupts(void);
void cli_console_forgive(void);

#endif
