#include "hub/cache.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/io.h"
#include "format/gguf.h"
#include "hub/env.h"

gk_status gk_cache_make_parents(gk_arena *arena, const char *path, gk_error *err) {
    const char *folder = gk_path_folder(arena, path);
    GK_TRY(gk_arena_check(arena, err));
    if (gk_path_is_folder(folder) || strcmp(folder, path) == 0)
        return GK_OK;
    GK_TRY(gk_cache_make_parents(arena, folder, err));
    return mkdir(folder, 0777) == 0 || errno == EEXIST ? GK_OK : gk_fail_errno(err, folder, "create");
}

/* A free name beside `path`. */
static gk_status prepare(gk_arena *arena, const char *path, const char **temporary, gk_error *err) {
    *temporary = gk_arena_printf(arena, "%s.%ld.tmp", path, (long)getpid()).ptr;
    GK_TRY(gk_cache_make_parents(arena, path, err));
    unlink(*temporary);
    return GK_OK;
}

static gk_status finish(bool made, const char *temporary, const char *path, gk_error *err) {
    if (made && rename(temporary, path) == 0)
        return GK_OK;
    gk_error_set_errno(err, path, "write");
    unlink(temporary);
    return GK_ERR_IO;
}

gk_status gk_cache_save(gk_arena *arena, const char *path, gk_str content, gk_error *err) {
    const char *temporary;
    GK_TRY(prepare(arena, path, &temporary, err));
    int fd = open(temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (fd < 0)
        return gk_fail_errno(err, path, "create");
    bool written = gk_write_at(fd, 0, content.ptr, content.len) && (!content.len || fsync(fd) == 0);
    gk_status status = finish(written, temporary, path, err);
    close(fd);
    return status;
}

gk_status gk_cache_lock(gk_client *client, const char *path, const char *doing, const char *what, int *fd,
                        gk_error *err) {
    GK_TRY(gk_cache_make_parents(&client->arena, path, err));
    if ((*fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0664)) < 0 && errno == EACCES)
        *fd = open(path, O_RDONLY | O_CREAT | O_CLOEXEC, 0664); /* It may be another user's. */
    if (*fd < 0)
        return gk_fail_errno(err, path, "create");
    (void)fchmod(*fd, 0664); /* A group may share the cache. */
    gk_status status = GK_OK;
    for (bool told = false; status == GK_OK; told = true) {
        if (flock(*fd, LOCK_EX | LOCK_NB) == 0)
            return GK_OK;
        if (errno != EWOULDBLOCK)
            break;
        if (!told)
            gk_client_note(client, "waiting for another program that is %s %s", doing, what);
        status = gk_client_pause(client, 0.05, err);
    }
    close(*fd);
    *fd = -1;
    return status;
}

gk_status gk_cache_link(gk_arena *arena, const char *blob, const char *target, const char *path, bool fresh,
                        gk_error *err) {
    const char *temporary;
    GK_TRY(prepare(arena, path, &temporary, err));
    if (!gk_env_flag("HF_HUB_DISABLE_SYMLINKS") && symlink(target, temporary) == 0)
        return finish(true, temporary, path, err);
    if (fresh)
        return rename(blob, path) == 0 ? GK_OK : gk_fail_errno(err, path, "write");
    const gk_source *source;
    GK_TRY(gk_source_open(arena, blob, &source, err));
    gk_status status = gk_cache_save(arena, path, (gk_str){(const char *)source->data, source->size}, err);
    gk_source_drop_pages(source);
    return status;
}

bool gk_cache_is_whole_gguf(const char *path) {
    gk_plan *plan = NULL;
    bool whole = gk_gguf_open(path, NULL, &plan, &(gk_error){0}) == GK_OK;
    gk_plan_free(plan);
    return whole;
}
