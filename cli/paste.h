/* Bracketed paste: the terminal marks what is pasted, and the line editor takes it as text instead of keys. */
#ifndef GK_CLI_PASTE_H
#define GK_CLI_PASTE_H

#include <histedit.h>

#include "base/buf.h"

/* From here until the stop, or a signal that ends or suspends the program, the terminal marks pastes and echoes
 * nothing, so that what arrives during a reply waits for the editor. With `guard_slash`, a paste that would begin the
 * line with a slash gets a space before it. */
void cli_paste_start(EditLine *editor, bool guard_slash);
void cli_paste_stop(void); /* Safe in a signal handler. */

/* Call it after each line that the editor returns. True if the line's last character was pasted. */
bool cli_paste_end_line(EditLine *editor);

/* A block that would not fit on the screen is a label in the line. This appends the line with such blocks in place. */
void cli_paste_unfold(gk_buf *out, gk_str line);
void cli_paste_free(void);

#endif
