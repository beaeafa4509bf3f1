/* A zip archive's members as stretches of a file, so that any thread can read any part of one. */
#ifndef GK_CONVERT_ZIP_H
#define GK_CONVERT_ZIP_H

#include "base/source.h"

typedef struct gk_member {
    gk_str name;
    const gk_source *source; /* The archive; or, if the member was compressed, a temporary file that has no name. */
    uint64_t offset, size;
} gk_member;

/* Declares the members' CRCs as checksums of the archive, so `arena`, which owns the result, must last as long as that.
 * A message does not name the archive. */
gk_status gk_zip_list(gk_arena *arena, const gk_source *archive, gk_member **members, size_t *count, gk_error *err);

#endif
