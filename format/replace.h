/* What an output may replace, and what it inherits from the file that it replaces. */
#ifndef GK_FORMAT_REPLACE_H
#define GK_FORMAT_REPLACE_H

#include "format/plan.h"
#include "format/sniff.h"

typedef enum gk_overwrite {
    GK_OVERWRITE_NEVER,
    /* Only what looks like an earlier output. This is for a name that a wildcard could have put in its place. */
    GK_OVERWRITE_OURS,
    GK_OVERWRITE_NAMED, /* Also another program's GGUF, or a file that is no model. */
} gk_overwrite;

/* Lets a caller rule out places for an output. */
typedef gk_status gk_place_check(const char *path, gk_error *err);

typedef struct gk_output {
    const char *path;
    gk_file_kind kind; /* Of what is written. A model of any other kind is never replaced. */
    gk_overwrite overwrite;
    const gk_plan *plan;         /* Its inputs are never replaced. May be NULL. */
    const char *const *inputs;   /* Other files that are never replaced. Ends with NULL, and may be NULL. */
    const gk_source *edited;     /* If set, the output takes the place of exactly this file, as it was when opened. */
    gk_place_check *check_place; /* May be NULL. */
} gk_output;

/* Fails unless the path is absent from a writable folder, or is a regular file that may be replaced. */
gk_status gk_output_check(const gk_output *output, gk_error *err);

/* Gives the new file `fd` the owner, mode and extended attributes of the file at the output's path, if there is one.
 * An edit fails if it cannot keep them; any other output keeps what it can, and is never open to more people. */
gk_status gk_output_inherit(const gk_output *output, int fd, gk_error *err);

/* Whether two paths would name one file, even if it does not exist yet. */
bool gk_same_place(const char *a, const char *b);

#endif
