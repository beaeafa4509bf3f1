/* An output that gets its name only when whole. Until then a crash, even a kill, leaves nothing that builds up. */
#ifndef GK_FORMAT_OUTFILE_H
#define GK_FORMAT_OUTFILE_H

#include "format/plan.h"

typedef struct gk_outfile gk_outfile;

/* Fails if `path` is an input of `plan` (which may be NULL), by any link, or exists without `overwrite`, or if its
 * folder is missing. For a refusal before long work; gk_outfile_create checks the same. */
gk_status gk_outfile_check(const char *path, const gk_plan *plan, bool overwrite, gk_error *err);

/* Also fails if the disk has less than `size` bytes free. */
gk_status gk_outfile_create(const char *path, const gk_plan *plan, bool overwrite, uint64_t size, gk_outfile **out,
                            gk_error *err);

/* Any thread may call these. Bytes never written are zero. */
gk_status gk_outfile_write(gk_outfile *file, uint64_t offset, const void *data, size_t size, gk_error *err);
gk_status gk_outfile_read(gk_outfile *file, uint64_t offset, void *data, size_t size, gk_error *err);

/* Puts the data on disk. Commit does it too; call it first when several files should appear together. */
gk_status gk_outfile_sync(gk_outfile *file, gk_error *err);
gk_status gk_outfile_commit(gk_outfile *file, gk_error *err);

/* Always the last call. It discards a file that was not committed. NULL is allowed. */
void gk_outfile_close(gk_outfile *file);

/* All of the above for bytes in memory. */
gk_status gk_outfile_save(const char *path, const gk_plan *plan, bool overwrite, gk_str content, gk_error *err);

#endif
