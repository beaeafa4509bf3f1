/* What an input says about its own bytes: our tensor hashes, a zip's CRCs, the hash that names a download.
 *
 * A reader declares them and does no more. The writer turns them on, so that gk_source_read hashes the bytes as they
 * pass, and settles the rest before the output gets its name. Only ranges that were used count, which lets a damaged
 * tensor be dropped or taken from another file. */
#ifndef GK_BASE_CHECKSUM_H
#define GK_BASE_CHECKSUM_H

#include "base/source.h"

enum { GK_DIGEST_BYTES = 32 };

typedef struct gk_digest {
    void *(*start)(uint64_t size); /* The state for hashing `size` bytes, or NULL if memory runs out. */
    void (*add)(void *state, const void *data, size_t size);
    void (*finish)(void *state, uint8_t *out); /* Frees the state. `out` is GK_DIGEST_BYTES of zeros beforehand. */
} gk_digest;

typedef struct gk_checksum {
    uint64_t offset, size;
    gk_str name; /* Of the tensor or member; may be empty. */
    uint8_t expected[GK_DIGEST_BYTES];
} gk_checksum;

/* A mismatch reads "PATH: SUBJECT NAME COMPLAINT", and the complaint ends with what to do. */
typedef struct gk_checksum_kind {
    gk_digest digest;
    const char *subject, *complaint;
} gk_checksum_kind;

/* The list is copied. `kind`, the names and `arena` must last as long as the source. */
gk_status gk_checksums_declare(gk_arena *arena, const gk_source *source, const gk_checksum_kind *kind,
                               const gk_checksum *list, size_t count, gk_error *err);

/* For a user who accepts the source as it is. */
void gk_checksums_forget(const gk_source *source);

/* Counts a range as used, for code that reads it through the mapping. Any thread may call this. */
void gk_checksums_touch(const gk_source *source, uint64_t offset, uint64_t size);

/* From now on, a read that completes a damaged range fails. */
void gk_checksums_enforce(const gk_source *source);

/* For gk_source_read, with the bytes that it got. */
gk_status gk_checksums_feed(const gk_source *source, uint64_t offset, const void *data, size_t size, gk_error *err);

/* Reads what is left of every range that was used, and fails on the first that is damaged. */
gk_status gk_checksums_settle(const gk_source *source, const gk_progress *progress, gk_error *err);

#endif
