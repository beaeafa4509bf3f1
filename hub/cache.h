/* Writing to the hub's cache, which other programs use at the same time. convert/cache.h has its layout. */
#ifndef GK_HUB_CACHE_H
#define GK_HUB_CACHE_H

#include "hub/client.h"

/* Each of these makes the folders that it needs. */
gk_status gk_cache_make_parents(gk_arena *arena, const char *path, gk_error *err);

/* Replaces the file in one step. */
gk_status gk_cache_save(gk_arena *arena, const char *path, gk_str content, gk_error *err);

/* Waits for the lock that the Python client takes too; `doing` and `what` are for the note. Closing *fd releases it.
 * *fd is -1 where the file system has no locks. */
gk_status gk_cache_lock(gk_client *client, const char *path, const char *doing, const char *what, int *fd,
                        gk_error *err);

/* Makes `path` a link with the text `target`, which leads to `blob`. Where links cannot be made, a `fresh` blob, which
 * nothing links to yet, is moved there, and any other is copied. */
gk_status gk_cache_link(gk_arena *arena, const char *blob, const char *target, const char *path, bool fresh,
                        gk_error *err);

/* Whether the file opens as GGUF. No weights are read. */
bool gk_cache_is_whole_gguf(const char *path);

#endif
