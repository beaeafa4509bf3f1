/* Listing local files. */
#ifndef GK_HUB_FOLDER_H
#define GK_HUB_FOLDER_H

#include "base/arena.h"
#include "base/str.h"

/* A list that grows in an arena. `= {0}` is empty. If memory runs out, the arena says so. */
typedef struct gk_names {
    const char **items;
    size_t count, capacity;
} gk_names;

void gk_names_add(gk_arena *arena, gk_names *names, const char *name);

/* "a, b, c", with each name once, and cut short so as to fit in a message. */
const char *gk_names_join(gk_arena *arena, gk_names names);

/* The regular files in `folder` and up to `depth` folders down, as sorted paths relative to it. Links are followed.
 * Hidden names, and what cannot be read, are left out. */
gk_names gk_folder_files(gk_arena *arena, const char *folder, int depth);

#endif
