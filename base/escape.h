/* Keeping text from a model file inert. */
#ifndef GK_BASE_ESCAPE_H
#define GK_BASE_ESCAPE_H

#include "base/arena.h"
#include "base/buf.h"

/* For a terminal: control and direction characters and invalid UTF-8 become \n, \t, \xNN or \uNNNN. */
void gk_escape_terminal(gk_buf *out, gk_str text);

/* The same into a fixed array, ending in "..." if cut. `size` is at least 4. */
void gk_escape_terminal_into(char *out, size_t size, gk_str text);

/* Safe to paste into a shell, whatever the file is called. */
enum { GK_QUOTED_PATH = 5 * 4096 };
typedef struct {
    char text[GK_QUOTED_PATH];
} gk_quoted;
gk_quoted gk_quote_path(gk_str path);

/* Expands \n, \r, \t, \', \", \\ and \xNN, and leaves any other backslash. */
gk_str gk_unescape(gk_arena *arena, gk_str text);

/* Valid UTF-8: each invalid byte becomes U+FFFD. */
void gk_repair_utf8(gk_buf *out, gk_str text);

/* The length of the valid UTF-8 character that starts `text`, or 0. */
size_t gk_utf8_decode(gk_str text, uint32_t *code_point);

bool gk_is_utf8(gk_str text);

#endif
