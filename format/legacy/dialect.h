/* The ways in which an old file can be laid out. Nothing in a file says which it is, so the reader tries each. */
#ifndef GK_FORMAT_LEGACY_DIALECT_H
#define GK_FORMAT_LEGACY_DIALECT_H

#include "format/legacy/legacy.h"

/* The containers whose magic says nothing of what they hold. */
#define GK_SHARED_CONTAINERS "ggml ggmf ggjt"

typedef struct gk_legacy_container {
    const char *name;
    uint32_t magic, version; /* Version 0: there is no version word. */
    int generation;          /* Of the blocks, unless ftype says otherwise. */
    bool scored;             /* Each token is followed by a score. */
    bool aligned;            /* Tensor data is padded. */
} gk_legacy_container;

typedef struct gk_dialect {
    gk_family family;
    const char *containers; /* The names of those that it occurs in. */
    const char *fields;     /* The header's words. A name that occurs twice must hold one value, other than 0. */
    const char *marker;     /* How the name of a tensor that proves the family ends. NULL: the header must do. */
    bool unscored;          /* Its tokens have no scores, whatever the container. */
} gk_dialect;

/* One guess at how a file is laid out. */
typedef struct gk_reading {
    const gk_legacy_container *container;
    const gk_dialect *dialect;
    uint64_t vocab_offset, records_offset;
    uint32_t token_count, ftype;
    int generation;
    bool aligned, small_k;
} gk_reading;

const char *gk_family_name(gk_family family);

/* Whether a tensor of that name could be the first in a file of the family. */
bool gk_family_may_start_with(gk_family family, gk_str name);

/* Finds the one reading under which the whole file parses. If there is none, the error is that of the reading which
 * got furthest, or says that the file resembles no known kind. */
gk_status gk_reading_find(const gk_source *source, gk_reading *out, gk_error *err);

/* Each fills in its part of `legacy` under a reading that was found for the file, or for another part of it. */
void gk_reading_header(const gk_reading *reading, const gk_source *source, gk_legacy *legacy);
gk_status gk_reading_tokens(const gk_reading *reading, const gk_source *source, gk_legacy *legacy, gk_error *err);
gk_status gk_reading_tensors(const gk_reading *reading, const gk_source *source, gk_legacy *legacy, gk_error *err);

/* NULL past the last. */
const gk_legacy_container *gk_container_at(size_t index);
const gk_dialect *gk_dialect_at(size_t index);

#endif
