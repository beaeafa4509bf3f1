/* An output that gets its name only when whole. Until then a crash, even a kill, leaves nothing that builds up. */
#ifndef GK_FORMAT_OUTFILE_H
#define GK_FORMAT_OUTFILE_H

#include "format/replace.h"

typedef struct gk_outfile gk_outfile;

/* Fails as gk_output_check does, or if the disk lacks `size` bytes once leftovers are gone. What `output` points to,
 * but for the path, must outlast the file. */
gk_status gk_outfile_create(const gk_output *output, uint64_t size, gk_outfile **out, gk_error *err);

/* A file that is never committed, and lasts as long as `arena`. `folder` may be NULL for $TMPDIR or /var/tmp. */
gk_status gk_outfile_scratch(gk_arena *arena, const char *folder, uint64_t size, gk_outfile **out, gk_error *err);

/* Any thread may call these. Bytes never written are zero. */
gk_status gk_outfile_write(gk_outfile *file, uint64_t offset, const void *data, size_t size, gk_error *err);
gk_status gk_outfile_read(gk_outfile *file, uint64_t offset, void *data, size_t size, gk_error *err);

/* Writes `size` bytes of a source, from `start`, at `offset`. Progress is the end of what is written, out of `total`.
 */
gk_status gk_outfile_copy(gk_outfile *file, uint64_t offset, const gk_source *source, uint64_t start, uint64_t size,
                          const gk_progress *progress, uint64_t total, gk_error *err);

/* Opens what has been written so far as an input that is called `name`. */
gk_status gk_outfile_as_source(gk_outfile *file, gk_arena *arena, const char *name, const gk_source **out,
                               gk_error *err);

/* Puts the data on disk. Committing does it too. */
gk_status gk_outfile_sync(gk_outfile *file, gk_error *err);
gk_status gk_outfile_commit(gk_outfile *file, gk_error *err);

/* Commits the GGUF shards of one model, in order, so that they change as one. */
gk_status gk_outfile_commit_shards(gk_outfile *const *files, size_t count, gk_error *err);

/* Always the last call. It discards a file that was not committed. NULL is allowed. */
void gk_outfile_close(gk_outfile *file);

/* Creates, writes and commits a file, for bytes in memory that are no model. */
gk_status gk_outfile_save(const char *path, const gk_plan *plan, bool overwrite, gk_str content, gk_error *err);

#endif
