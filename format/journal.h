/* Replacing a GGUF header in place, so that being cut off at any write loses nothing. spec/gguf.md has the protocol. */
#ifndef GK_FORMAT_JOURNAL_H
#define GK_FORMAT_JOURNAL_H

#include "format/plan.h"

/* Stands in for "GGUF" while the header is being replaced, so that no reader trusts half of one. */
#define GK_JOURNAL_MAGIC "GGUJ"

/* Whether nothing but the remains of a journal follows `data_end`, the padded end of the last tensor. */
bool gk_journal_has_room(const gk_source *source, uint64_t data_end);

/* A reader's strings point into its mapping, so it holds off edits in place until it is closed, or released. It waits
 * some seconds for an edit that is under way, and then fails. */
gk_status gk_journal_hold(const gk_source *source, gk_error *err);
void gk_journal_release(const gk_plan *plan);

/* Takes the exclusive lock of a file that starts with `magic`, waiting in the same way. *locked is false if the magic
 * changes first: whoever finished the work may go on to hold the file for hours. */
gk_status gk_lock_while_unfinished(int fd, const char *path, const char *magic, bool *locked, gk_error *err);

/* Overwrites the start of the plan's first file, which the plan alone must hold. Values that point into the mapping
 * are garbage afterwards. */
gk_status gk_journal_replace_header(const gk_plan *plan, uint64_t data_end, gk_str header, gk_error *err);

/* Completes the replacement in a file that starts with GK_JOURNAL_MAGIC. The file gets shorter: open it again. */
gk_status gk_journal_recover(const char *path, gk_error *err);

#endif
