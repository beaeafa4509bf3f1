/* Reading and writing GGUF, as spec/gguf.md defines it. */
#ifndef GK_FORMAT_GGUF_H
#define GK_FORMAT_GGUF_H

#include "format/plan.h"
#include "format/stream.h"

enum { GK_GGUF_ALIGNMENT = 32 };

typedef struct gk_gguf_options {
    /* Gives the layout that a type id stands for. Default: gk_type_by_id. */
    const gk_type *(*resolve_type)(uint32_t id);
    const gk_opener *opener;
    bool one_part;       /* Take a part of a split model by itself. */
    bool audit;          /* For a file that may be copied: note its trailing bytes, and see gk_audit_stored_hashes. */
    bool unknown_types;  /* For listing only: give an unknown id a type whose block is a row, of the size that fits. */
    bool *found_small_k; /* If given, it is set when the file is refused for its 64-weight K-quants. */
} gk_gguf_options;

/* Reads version 1 to 3, in either byte order, joining the parts of a split model. Every count, size and offset is
 * checked, so later code may trust them. For another kind of file the error says what it is. `options` may be NULL. */
gk_status gk_gguf_open(const char *path, const gk_gguf_options *options, gk_plan **out, gk_error *err);

/* gk_gguf_open with an audit, which also tells K-quants of 64 weights from today's. `opener` may be NULL. */
gk_status gk_gguf_open_stored(const char *path, const gk_opener *opener, gk_plan **out, gk_error *err);

/* gk_file_open_stored, or else a plan with `unknown_types`. */
gk_status gk_open_for_listing(const char *path, gk_plan **out, gk_error *err);

/* NULL if the file's container and tensor types are canonical; otherwise why not, such as "it is GGUF version 2". */
const char *gk_gguf_why_stale(const gk_plan *plan);

/* For whatever takes tensor data as it is stored. */
gk_status gk_gguf_require_little_endian(const gk_plan *plan, gk_error *err);

/* Where the last tensor of a single file ends, with canonical padding. */
uint64_t gk_gguf_data_end(const gk_plan *part);

/* Writes a canonical file atomically. general.alignment, split.* and our hash and padding keys are the writer's
 * own: any in the plan are left out. `options` may be NULL. */
gk_status gk_gguf_write(const gk_plan *plan, const char *path, const gk_writing *options, gk_error *err);

/* The exact size that gk_gguf_write would give as one file. */
uint64_t gk_gguf_size(const gk_plan *plan);

/* Whether the key is one of the writer's own. */
bool gk_gguf_is_writer_key(gk_str key);
gk_status gk_refuse_writer_key(gk_str key, gk_error *err);

#endif
