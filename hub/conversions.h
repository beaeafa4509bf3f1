/* The cache of converted checkpoints. Each source has a folder, which holds its latest conversion under a name made
 * from the version of ggkit and the sizes and times of the source's files. */
#ifndef GK_HUB_CONVERSIONS_H
#define GK_HUB_CONVERSIONS_H

#include "hub/client.h"

typedef struct gk_conversion {
    const char *checkpoint; /* A folder, or a weights file in one. */
    const char *source;     /* The same for every version of it: a real path, or a repository and revision. */
    const char *label;      /* The start of the file's name. */
    bool vocab_only;
} gk_conversion;

/* *path is NULL if the checkpoint has not been converted as it is now. */
gk_status gk_conversion_find(gk_client *client, const gk_conversion *conversion, const char **path, gk_error *err);

/* Converts it in that case. */
gk_status gk_conversion_get(gk_client *client, const gk_conversion *conversion, const char **path, gk_error *err);

#endif
