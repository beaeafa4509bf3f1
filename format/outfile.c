/* Where the system allows, the file has no name at all until it is committed. Elsewhere it has a hidden one that is
 * the same for every attempt at that output, so a later attempt reuses what a killed one left. */
#include "format/outfile.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/io.h"

struct gk_outfile {
    gk_arena arena;
    const char *path, *folder, *hidden_path;
    int fd;
    bool overwrite;
    bool hidden; /* hidden_path names this file. */
};

static gk_status fail_exists(const char *path, gk_error *err) {
    return gk_fail(err, GK_ERR_IO, "%s: it already exists; choose another name, or replace it with --force", path);
}

gk_status gk_outfile_check(const char *path, const gk_plan *plan, bool overwrite, gk_error *err) {
    struct stat info;
    if (stat(path, &info) != 0) {
        if (errno != ENOENT)
            return gk_fail_errno(err, path, "create");
        if (!*gk_path_name(path))
            return gk_fail(err, GK_ERR_IO, "'%s' is not a file name; name the output", path);
        gk_arena arena = {0};
        bool writable = access(gk_path_folder(&arena, path), W_OK | X_OK) == 0;
        gk_status status = writable ? GK_OK : arena.failed ? gk_fail_memory(err) : gk_fail_errno(err, path, "create");
        gk_arena_free(&arena);
        return status;
    }
    for (size_t i = 0; plan && i < plan->input_count; i++)
        if (plan->inputs[i]->device == (uint64_t)info.st_dev && plan->inputs[i]->inode == info.st_ino)
            return gk_fail(err, GK_ERR_IO, "%s: it is the same file as the input %s; choose another name", path,
                           plan->inputs[i]->path);
    if (!S_ISREG(info.st_mode))
        return gk_fail(err, GK_ERR_IO, "%s: it is a %s; name a file to write", path,
                       S_ISDIR(info.st_mode) ? "folder" : "pipe or a device");
    return overwrite ? GK_OK : fail_exists(path, err);
}

static gk_status check_space(const gk_outfile *file, uint64_t size, gk_error *err) {
    struct statvfs disk;
    if (statvfs(file->folder, &disk) != 0 || disk.f_blocks == 0)
        return GK_OK;
    uint64_t available = (uint64_t)(geteuid() == 0 ? disk.f_bfree : disk.f_bavail) * disk.f_frsize;
    if (size > available)
        return gk_fail(err, GK_ERR_IO,
                       "%s: it needs %s but the disk has %s free; free some space or choose another disk", file->path,
                       gk_format_bytes(size).text, gk_format_bytes(available).text);
    return GK_OK;
}

static gk_status open_temporary(gk_outfile *file, gk_error *err) {
#ifdef O_TMPFILE
    if (gk_path_is_folder("/proc/self/fd") &&
        (file->fd = open(file->folder, O_TMPFILE | O_RDWR | O_CLOEXEC, 0666)) >= 0)
        return GK_OK;
#endif
    file->fd = open(file->hidden_path, O_CREAT | O_RDWR | O_NOFOLLOW | O_CLOEXEC, 0666);
    if (file->fd < 0)
        return gk_fail_errno(err, file->path, "create");
    /* The second test catches a writer that renamed the file between our opening and locking it. */
    struct stat ours, named;
    if ((flock(file->fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) || fstat(file->fd, &ours) != 0 ||
        stat(file->hidden_path, &named) != 0 || ours.st_ino != named.st_ino)
        return gk_fail(err, GK_ERR_IO, "%s: another ggkit is writing it; wait for that one to finish", file->path);
    file->hidden = true;
    return ftruncate(file->fd, 0) == 0 ? GK_OK : gk_fail_errno(err, file->path, "create");
}

static gk_status start(gk_outfile *file, const char *path, uint64_t size, gk_error *err) {
    const char *name = gk_path_name(path);
    file->path = gk_arena_str(&file->arena, gk_cstr(path)).ptr;
    file->folder = gk_path_folder(&file->arena, path);
    file->hidden_path = gk_arena_printf(&file->arena, "%s/.ggkit-%016" PRIx64 ".partial", file->folder,
                                        (uint64_t)XXH3_64bits(name, strlen(name)))
                            .ptr;
    GK_TRY(gk_arena_check(&file->arena, err));
    GK_TRY(check_space(file, size, err));
    GK_TRY(open_temporary(file, err));
    struct stat replaced;
    if (stat(path, &replaced) == 0)
        fchmod(file->fd, replaced.st_mode & 0777);
    return GK_OK;
}

gk_status gk_outfile_create(const char *path, const gk_plan *plan, bool overwrite, uint64_t size, gk_outfile **out,
                            gk_error *err) {
    GK_TRY(gk_outfile_check(path, plan, overwrite, err));
    gk_outfile *file = malloc(sizeof *file);
    if (!file)
        return gk_fail_memory(err);
    *file = (gk_outfile){.fd = -1, .overwrite = overwrite};
    gk_status status = start(file, path, size, err);
    if (status == GK_OK)
        *out = file;
    else
        gk_outfile_close(file);
    return status;
}

gk_status gk_outfile_write(gk_outfile *file, uint64_t offset, const void *data, size_t size, gk_error *err) {
    if (!gk_write_at(file->fd, offset, data, size))
        return gk_fail_errno(err, file->path, "write");
#ifdef SYNC_FILE_RANGE_WRITE
    /* Start the disk on the window behind this one, so that it works while we do and the final sync is short. */
    enum { WINDOW = 16 << 20 };
    if (offset >= WINDOW && offset / WINDOW != (offset + size) / WINDOW)
        sync_file_range(file->fd, (off_t)(offset / WINDOW - 1) * WINDOW, WINDOW, SYNC_FILE_RANGE_WRITE);
#endif
    return GK_OK;
}

gk_status gk_outfile_read(gk_outfile *file, uint64_t offset, void *data, size_t size, gk_error *err) {
    return gk_read_at(file->fd, offset, data, size) ? GK_OK : gk_fail_errno(err, file->path, "read back");
}

gk_status gk_outfile_sync(gk_outfile *file, gk_error *err) {
    return fsync(file->fd) == 0 ? GK_OK : gk_fail_errno(err, file->path, "write");
}

static bool link_nameless(const gk_outfile *file, const char *path) {
    char handle[32];
    snprintf(handle, sizeof handle, "/proc/self/fd/%d", file->fd);
    return linkat(AT_FDCWD, handle, AT_FDCWD, path, AT_SYMLINK_FOLLOW) == 0;
}

static gk_status give_name(gk_outfile *file, gk_error *err) {
    if (!file->hidden && link_nameless(file, file->path))
        return GK_OK;
    if (!file->overwrite && gk_path_exists(file->path))
        return fail_exists(file->path, err);
    /* Only rename replaces a file atomically, and it takes a name. */
    if (!file->hidden) {
        unlink(file->hidden_path);
        file->hidden = link_nameless(file, file->hidden_path);
    }
    if (!file->hidden || rename(file->hidden_path, file->path) != 0)
        return gk_fail_errno(err, file->path, "create");
    file->hidden = false;
    return GK_OK;
}

gk_status gk_outfile_commit(gk_outfile *file, gk_error *err) {
    GK_TRY(gk_outfile_sync(file, err));
    GK_TRY(give_name(file, err));
    /* The output is whole and in place by now, and some file systems cannot sync a folder. */
    int folder = open(file->folder, O_RDONLY | O_CLOEXEC);
    if (folder >= 0) {
        fsync(folder);
        close(folder);
    }
    return GK_OK;
}

void gk_outfile_close(gk_outfile *file) {
    if (!file)
        return;
    if (file->hidden)
        unlink(file->hidden_path);
    if (file->fd >= 0)
        close(file->fd);
    gk_arena_free(&file->arena);
    free(file);
}

gk_status gk_outfile_save(const char *path, const gk_plan *plan, bool overwrite, gk_str content, gk_error *err) {
    gk_outfile *file;
    GK_TRY(gk_outfile_create(path, plan, overwrite, content.len, &file, err));
    gk_status status = gk_outfile_write(file, 0, content.ptr, content.len, err);
    if (status == GK_OK)
        status = gk_outfile_commit(file, err);
    gk_outfile_close(file);
    return status;
}
