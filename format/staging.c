#include "format/staging.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <unistd.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/io.h"
#include "base/source.h"
#include "base/str.h"
#include "format/journal.h"
#include "format/parts.h"

#define PREFIX ".ggkit-"
enum { MAGIC_BYTES = 4, STEM_BYTES = sizeof PREFIX - 1 + 16 };

static const char *hidden_path(gk_arena *arena, const char *path, const char *ending) {
    const char *name = gk_path_name(path);
    return gk_arena_printf(arena, "%.*s" PREFIX "%016" PRIx64 "%s", (int)(name - path), path,
                           (uint64_t)XXH3_64bits(name, strlen(name)), ending)
        .ptr;
}

const char *gk_partial_path(gk_arena *arena, const char *output) {
    return hidden_path(arena, output, ".partial");
}

const char *gk_staged_path(gk_arena *arena, const char *first, int number) {
    return hidden_path(arena, first, gk_arena_printf(arena, "-%05d.shard", number).ptr);
}

void gk_sync_folder_of(const char *path) {
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%.*s.", (int)(gk_path_name(path) - path), path);
    int fd = open(folder, O_RDONLY | O_CLOEXEC);
    if (fd >= 0) {
        fsync(fd);
        close(fd);
    }
}

/* ---- Pending sets */

#define FINISH "finish replacing its shards (the next ggkit command on it will)"

static gk_status rename_shards(gk_arena *arena, const char *first, gk_error *err) {
    gk_part_name name;
    if (!gk_shard_name_parse(first, &name) || name.number != 1)
        return gk_fail(
            err, GK_ERR_FORMAT,
            "%s: it is the first shard of a set whose writing was interrupted; give it back its name and folder",
            first);
    while (name.number++ < name.count) {
        const char *staged = gk_staged_path(arena, first, name.number), *final = gk_shard_name(arena, name);
        GK_TRY(gk_arena_check(arena, err));
        if (rename(staged, final) != 0 && errno != ENOENT)
            return gk_fail_errno(err, first, FINISH);
    }
    return GK_OK;
}

gk_status gk_staging_complete(const char *first, int fd, gk_error *err) {
    gk_arena arena = {0};
    gk_status status = rename_shards(&arena, first, err);
    gk_arena_free(&arena);
    GK_TRY(status);
    gk_sync_folder_of(first);
    return gk_write_at(fd, 0, "GGUF", MAGIC_BYTES) && fsync(fd) == 0 ? GK_OK : gk_fail_errno(err, first, FINISH);
}

static bool is_pending(const char *path) {
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    bool pending = fd >= 0 && gk_file_starts_with(fd, GK_PENDING_MAGIC);
    if (fd >= 0)
        close(fd);
    return pending;
}

gk_status gk_staging_recover(const char *first, gk_error *err) {
    char real[PATH_MAX];
    if (!is_pending(first))
        return GK_OK;
    int fd = realpath(first, real) ? open(real, O_RDWR | O_CLOEXEC) : -1;
    if (fd < 0)
        return gk_fail_errno(err, first, "finish replacing its shards, which was interrupted");
    bool locked;
    gk_status status = gk_lock_while_unfinished(fd, first, GK_PENDING_MAGIC, &locked, err);
    if (status == GK_OK && locked)
        status = gk_staging_complete(real, fd, err);
    close(fd);
    return status;
}

/* ---- Leftovers */

/* The file, locked, if it is a leftover; otherwise -1. NFS gives an exclusive lock only to a writer. */
static int take_leftover(const char *path, bool without_locks) {
    int flags = O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC, fd = open(path, O_RDWR | flags);
    if (fd < 0 && (fd = open(path, O_RDONLY | flags)) < 0)
        return -1;
    if ((flock(fd, LOCK_EX | LOCK_NB) == 0 || (without_locks && errno != EWOULDBLOCK)) && gk_path_names(path, fd))
        return fd;
    close(fd);
    return -1;
}

void gk_staging_reclaim(const char *path) {
    int fd = take_leftover(path, true);
    if (fd >= 0) {
        unlink(path);
        close(fd);
    }
}

static int is_of_interest(const struct dirent *entry) {
    gk_str name = gk_cstr(entry->d_name);
    gk_part_name shard;
    if (gk_str_starts(name, PREFIX))
        return gk_str_ends(name, ".partial") || gk_str_ends(name, ".shard");
    return gk_shard_name_parse(name.ptr, &shard) && shard.number == 1;
}

/* Whether a pending set still needs the staged shard `name`, after an attempt at completing that set. The folder is
 * listed anew, since the first shard may have got its name just before its writer died. */
static bool is_awaited(gk_arena *arena, const char *folder, const char *name) {
    struct dirent **entries;
    int count = scandir(folder, &entries, is_of_interest, NULL);
    bool awaited = count < 0;
    for (int i = 0; i < count; free(entries[i++]))
        if (strncmp(hidden_path(arena, entries[i]->d_name, ""), name, STEM_BYTES) == 0)
            awaited |=
                gk_staging_recover(gk_arena_printf(arena, "%s/%s", folder, entries[i]->d_name).ptr, NULL) != GK_OK;
    if (count >= 0)
        free((void *)entries);
    return awaited || arena->failed;
}

static void sweep_entry(const char *folder, const char *name) {
    gk_arena arena = {0};
    const char *path = gk_arena_printf(&arena, "%s/%s", folder, name).ptr;
    int fd = take_leftover(path, false);
    if (fd >= 0) {
        if (!(gk_str_ends(gk_cstr(name), ".shard") && is_awaited(&arena, folder, name)) && gk_path_names(path, fd))
            unlink(path);
        close(fd);
    }
    gk_arena_free(&arena);
}

void gk_staging_sweep(const char *folder) {
    struct dirent **entries;
    int count = scandir(folder, &entries, is_of_interest, NULL);
    for (int i = 0; i < count; free(entries[i++]))
        if (gk_str_starts(gk_cstr(entries[i]->d_name), PREFIX))
            sweep_entry(folder, entries[i]->d_name);
    if (count >= 0)
        free((void *)entries);
}
