/* Where the system allows, the file has no name at all until it is committed. Elsewhere it has a hidden one. */
#include "format/outfile.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/io.h"
#include "base/system.h"
#include "format/staging.h"

struct gk_outfile {
    gk_arena arena;
    gk_output output;
    const char *folder;
    const char *hidden; /* Its name until it is committed; NULL while it has none. */
    int fd;
};

static gk_status check_space(const gk_outfile *file, uint64_t size, gk_error *err) {
    struct statvfs disk;
    gk_staging_sweep(file->folder);
    if (statvfs(file->folder, &disk) != 0 || disk.f_blocks == 0)
        return GK_OK;
    uint64_t available = (uint64_t)(geteuid() == 0 ? disk.f_bfree : disk.f_bavail) * disk.f_frsize;
    if (size > available)
        return gk_fail(err, GK_ERR_IO,
                       "%s: it needs %s but the disk has %s free; free some space or choose another disk",
                       file->output.path, gk_format_bytes(size).text, gk_format_bytes(available).text);
    return GK_OK;
}

/* ---- Hidden names */

static bool link_nameless(const gk_outfile *file, const char *path) {
    char handle[32];
    snprintf(handle, sizeof handle, "/proc/self/fd/%d", file->fd);
    return linkat(AT_FDCWD, handle, AT_FDCWD, path, AT_SYMLINK_FOLLOW) == 0;
}

/* A new file is private if it will inherit a mode. A sweep can take it for a leftover before it is locked. */
static bool create_locked(gk_outfile *file, const char *path) {
    int fd = open(path, O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, gk_path_exists(file->output.path) ? 0600 : 0666);
    if (fd < 0)
        return false;
    if (gk_try_lock(fd, LOCK_EX) && gk_path_names(path, fd)) {
        file->fd = fd;
        return true;
    }
    close(fd);
    errno = EEXIST;
    return false;
}

/* Gives the file a hidden name, creating it if it is not open yet. False with errno set; EEXIST if the name is taken.
 */
static bool take_name(gk_outfile *file, const char *path) {
    if (!file->hidden)
        return file->fd < 0 ? create_locked(file, path) : link_nameless(file, path);
    errno = EEXIST;
    return access(path, F_OK) != 0 && rename(file->hidden, path) == 0;
}

static gk_status claim(gk_outfile *file, const char *path, gk_error *err) {
    enum { TRIES = 20 };
    GK_TRY(gk_arena_check(&file->arena, err));
    for (int try = 0; try < TRIES; try++) {
        gk_staging_reclaim(path);
        if (take_name(file, path)) {
            file->hidden = path;
            return GK_OK;
        }
        if (errno != EEXIST)
            return gk_fail_errno(err, file->output.path, "create");
        gk_sleep(0.01);
    }
    return gk_fail(err, GK_ERR_IO,
                   "%s: another ggkit is writing it; wait for that one to finish, or if there is none, delete %s",
                   file->output.path, path);
}

/* From here on no other ggkit can give a file the output's name, so what is there is checked for the last time. */
static gk_status claim_output(gk_outfile *file, gk_error *err) {
    if (!file->hidden)
        GK_TRY(claim(file, gk_partial_path(&file->arena, file->output.path), err));
    return gk_output_check(&file->output, err);
}

/* ---- Writing */

static gk_status start(gk_outfile *file, uint64_t size, gk_error *err) {
    file->output.path = gk_arena_str(&file->arena, gk_cstr(file->output.path)).ptr;
    file->folder = gk_path_folder(&file->arena, file->output.path);
    GK_TRY(gk_arena_check(&file->arena, err));
    if (size > 0)
        GK_TRY(check_space(file, size, err));
#ifdef O_TMPFILE
    if (gk_path_is_folder("/proc/self/fd") &&
        (file->fd = open(file->folder, O_TMPFILE | O_RDWR | O_CLOEXEC, 0666)) >= 0)
        gk_try_lock(file->fd, LOCK_EX);
#endif
    if (file->fd < 0)
        GK_TRY(claim_output(file, err));
    return gk_output_inherit(&file->output, file->fd, err);
}

gk_status gk_outfile_create(const gk_output *output, uint64_t size, gk_outfile **out, gk_error *err) {
    GK_TRY(gk_output_check(output, err));
    gk_outfile *file = malloc(sizeof *file);
    if (!file)
        return gk_fail_memory(err);
    *file = (gk_outfile){.output = *output, .fd = -1};
    gk_status status = start(file, size, err);
    if (status == GK_OK)
        *out = file;
    else
        gk_outfile_close(file);
    return status;
}

static void close_outfile(void *file) {
    gk_outfile_close(file);
}

gk_status gk_outfile_scratch(gk_arena *arena, const char *folder, uint64_t size, gk_outfile **out, gk_error *err) {
    const char *temporary = getenv("TMPDIR");
    folder = folder ? folder : temporary && *temporary ? temporary : "/var/tmp"; /* /tmp is often in memory. */
    void *unique = GK_NEW(arena, char, 1);
    gk_output output = {.path = gk_arena_printf(arena, "%s/ggkit-scratch-%ld-%p", folder, (long)getpid(), unique).ptr};
    const char *label = gk_arena_printf(arena, "a scratch file in %s", folder).ptr;
    GK_TRY(gk_arena_check(arena, err));
    gk_error why;
    gk_status status = gk_outfile_create(&output, size, out, &why);
    if (status != GK_OK)
        return gk_fail(err, status, "%s: %s", label, gk_error_cause(&why, output.path));
    (*out)->output.path = label; /* It never gets its name, which would tell a user nothing. */
    return gk_arena_defer(arena, close_outfile, *out) ? GK_OK : gk_fail_memory(err);
}

gk_status gk_outfile_write(gk_outfile *file, uint64_t offset, const void *data, size_t size, gk_error *err) {
    if (!gk_write_at(file->fd, offset, data, size))
        return gk_fail_errno(err, file->output.path, "write");
#ifdef SYNC_FILE_RANGE_WRITE
    /* Start the disk on the window behind this one, so that it works while we do and the final sync is short. */
    enum { WINDOW = 16 << 20 };
    if (offset >= WINDOW && offset / WINDOW != (offset + size) / WINDOW)
        sync_file_range(file->fd, (off_t)(offset / WINDOW - 1) * WINDOW, WINDOW, SYNC_FILE_RANGE_WRITE);
#endif
    return GK_OK;
}

gk_status gk_outfile_read(gk_outfile *file, uint64_t offset, void *data, size_t size, gk_error *err) {
    return gk_read_at(file->fd, offset, data, size) ? GK_OK : gk_fail_errno(err, file->output.path, "read back");
}

gk_status gk_outfile_copy(gk_outfile *file, uint64_t offset, const gk_source *source, uint64_t start, uint64_t size,
                          const gk_progress *progress, uint64_t total, gk_error *err) {
    enum { PIECE_BYTES = 1 << 20 };
    char *bytes = malloc(PIECE_BYTES);
    gk_status status = bytes ? GK_OK : gk_fail_memory(err);
    for (uint64_t at = 0; status == GK_OK && at < size; at += PIECE_BYTES) {
        size_t len = GK_MIN(PIECE_BYTES, size - at);
        if ((status = gk_source_read(source, start + at, len, bytes, err)) == GK_OK &&
            (status = gk_outfile_write(file, offset + at, bytes, len, err)) == GK_OK)
            status = gk_progress_report(progress, "copying", offset + at + len, total, err);
    }
    free(bytes);
    return status;
}

gk_status gk_outfile_as_source(gk_outfile *file, gk_arena *arena, const char *name, const gk_source **out,
                               gk_error *err) {
    return gk_source_adopt(arena, name, fcntl(file->fd, F_DUPFD_CLOEXEC, 0), out, err);
}

gk_status gk_outfile_sync(gk_outfile *file, gk_error *err) {
    return fsync(file->fd) == 0 ? GK_OK : gk_fail_errno(err, file->output.path, "write");
}

/* ---- Committing */

static gk_status move_into_place(gk_outfile *file, gk_error *err) {
    if (rename(file->hidden, file->output.path) != 0)
        return gk_fail_errno(err, file->output.path, "create");
    file->hidden = NULL;
    return GK_OK;
}

gk_status gk_outfile_commit(gk_outfile *file, gk_error *err) {
    GK_TRY(gk_outfile_sync(file, err));
    /* A link cannot replace anything, so it needs no claim. Only rename replaces a file atomically, and takes a name.
     */
    if (file->hidden || file->output.edited || !link_nameless(file, file->output.path)) {
        GK_TRY(claim_output(file, err));
        GK_TRY(move_into_place(file, err));
    }
    flock(file->fd, LOCK_UN);
    gk_sync_folder_of(file->output.path);
    return GK_OK;
}

gk_status gk_outfile_commit_shards(gk_outfile *const *files, size_t count, gk_error *err) {
    gk_outfile *first = files[0];
    if (count == 1)
        return gk_outfile_commit(first, err);
    GK_TRY(gk_outfile_write(first, 0, GK_PENDING_MAGIC, strlen(GK_PENDING_MAGIC), err));
    for (size_t i = 0; i < count; i++)
        GK_TRY(gk_outfile_sync(files[i], err));
    GK_TRY(claim_output(first, err));
    GK_TRY(gk_staging_recover(first->output.path, err));
    for (size_t i = 1; i < count; i++) {
        GK_TRY(gk_output_check(&files[i]->output, err));
        GK_TRY(claim(files[i], gk_staged_path(&files[i]->arena, first->output.path, (int)i + 1), err));
    }
    gk_sync_folder_of(first->output.path);
    GK_TRY(move_into_place(first, err));

    /* There is no way back now, so the staged shards stay even if this fails. */
    for (size_t i = 1; i < count; i++)
        files[i]->hidden = NULL;
    gk_sync_folder_of(first->output.path);
    return gk_staging_complete(first->output.path, first->fd, err);
}

void gk_outfile_close(gk_outfile *file) {
    if (!file)
        return;
    if (file->hidden)
        unlink(file->hidden);
    if (file->fd >= 0)
        close(file->fd);
    gk_arena_free(&file->arena);
    free(file);
}

gk_status gk_outfile_save(const char *path, const gk_plan *plan, bool overwrite, gk_str content, gk_error *err) {
    gk_output output = {.path = path, .overwrite = overwrite ? GK_OVERWRITE_NAMED : GK_OVERWRITE_NEVER, .plan = plan};
    gk_outfile *file;
    GK_TRY(gk_outfile_create(&output, content.len, &file, err));
    gk_status status = gk_outfile_write(file, 0, content.ptr, content.len, err);
    if (status == GK_OK)
        status = gk_outfile_commit(file, err);
    gk_outfile_close(file);
    return status;
}
