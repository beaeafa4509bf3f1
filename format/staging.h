/* The hidden names that outputs have on their way into place, and what to do about those that a killed run left.
 * A live writer holds an exclusive lock on each of its files, so one that can be locked is a leftover. spec/gguf.md
 * has the protocol by which a set of shards changes as one. */
#ifndef GK_FORMAT_STAGING_H
#define GK_FORMAT_STAGING_H

#include "base/arena.h"

/* Stands in for "GGUF" in a first shard until the other shards have their names. */
#define GK_PENDING_MAGIC "GGUS"

/* The same for every attempt at an output, so that whoever has this name is the one writer that may replace it. */
const char *gk_partial_path(gk_arena *arena, const char *output);

/* Where shard `number` of the set that starts with `first` waits. */
const char *gk_staged_path(gk_arena *arena, const char *first, int number);

/* Removes a hidden file unless its writer is alive. */
void gk_staging_reclaim(const char *path);

/* Completes the pending sets in a folder and removes all other leftovers, as far as it is allowed to. */
void gk_staging_sweep(const char *folder);

/* Gives the staged shards their names and then the first its magic. `fd` is the first, locked. */
gk_status gk_staging_complete(const char *first, int fd, gk_error *err);

/* gk_staging_complete for a first shard that someone else left pending; or waits while they do it. */
gk_status gk_staging_recover(const char *first, gk_error *err);

/* Puts changes of names on disk, where the file system can. */
void gk_sync_folder_of(const char *path);

#endif
