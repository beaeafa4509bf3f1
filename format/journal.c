/* The journal follows the tensor data, where other readers ignore it and where it travels with the file:
 * signature, new header, then a trailer of the header's length and hash. */
#include "format/journal.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/io.h"
#include "base/str.h"
#include "base/system.h"

static const char signature[8] = "ggkitjnl";
enum { MAGIC_BYTES = 4 };

typedef struct {
    uint64_t length, hash;
} trailer;

bool gk_journal_has_room(const gk_source *source, uint64_t data_end) {
    return source->size >= data_end &&
           memcmp(source->data + data_end, signature, GK_MIN(source->size - data_end, sizeof signature)) == 0;
}

/* Sleeps a moment, or fails once the wait that began at `start` has been too long. */
static gk_status wait_for_lock(const char *path, double start, gk_error *err) {
    enum { PATIENCE_SECONDS = 10 };
    if (gk_seconds() - start > PATIENCE_SECONDS)
        return gk_fail(err, GK_ERR_IO, "%s: another program has it locked; let that finish, and try again", path);
    gk_sleep(0.01);
    return GK_OK;
}

gk_status gk_journal_hold(const gk_source *source, gk_error *err) {
    for (double start = gk_seconds(); !gk_try_lock(source->fd, LOCK_SH);)
        GK_TRY(wait_for_lock(source->path, start, err));
    return GK_OK;
}

gk_status gk_lock_while_unfinished(int fd, const char *path, const char *magic, bool *locked, gk_error *err) {
    for (double start = gk_seconds(); !gk_try_lock(fd, LOCK_EX) && gk_file_starts_with(fd, magic);)
        GK_TRY(wait_for_lock(path, start, err));
    *locked = gk_file_starts_with(fd, magic) && gk_try_lock(fd, LOCK_EX);
    return GK_OK;
}

void gk_journal_release(const gk_plan *plan) {
    for (size_t i = 0; i < plan->input_count; i++)
        flock(plan->inputs[i]->fd, LOCK_UN);
}

static bool write_durably(int fd, uint64_t offset, const void *data, size_t size) {
    return gk_write_at(fd, offset, data, size) && fsync(fd) == 0;
}

/* The steps after the point of no return. They can be repeated any number of times. */
static bool apply(int fd, uint64_t data_end, gk_str header) {
    return write_durably(fd, MAGIC_BYTES, header.ptr + MAGIC_BYTES, header.len - MAGIC_BYTES) &&
           write_durably(fd, 0, header.ptr, MAGIC_BYTES) && ftruncate(fd, (off_t)data_end) == 0;
}

/* Trading the shared lock for the exclusive one leaves a gap, in which another edit may come and go within one tick of
 * the file's clock. So the header itself is compared. */
static gk_status take_over(int fd, const gk_plan *plan, size_t header_bytes, gk_error *err) {
    const gk_source *source = plan->inputs[0];
    uint64_t before = XXH3_64bits(source->data, header_bytes);
    gk_journal_release(plan);
    if (!gk_try_lock(fd, LOCK_EX))
        return gk_fail(err, GK_ERR_IO, "%s: another program is using it; let that finish, or write an edited copy",
                       source->path);
    GK_TRY(gk_source_check_current(source, err));
    if (!gk_path_names(source->path, fd) || XXH3_64bits(source->data, header_bytes) != before)
        return gk_fail(err, GK_ERR_IO, "%s: another program is changing it; try again", source->path);
    return GK_OK;
}

static gk_status replace_locked(int fd, const gk_source *source, uint64_t data_end, gk_str header, gk_error *err) {
    trailer end = {header.len, XXH3_64bits(header.ptr, header.len)};
    uint64_t body = data_end + sizeof signature;
    if (ftruncate(fd, (off_t)data_end) != 0 || !gk_write_at(fd, data_end, signature, sizeof signature) ||
        !gk_write_at(fd, body, header.ptr, header.len) || !write_durably(fd, body + header.len, &end, sizeof end)) {
        gk_status status = gk_fail_errno(err, source->path, "write");
        (void)!ftruncate(fd, (off_t)data_end);
        return status;
    }
    if (!write_durably(fd, 0, GK_JOURNAL_MAGIC, MAGIC_BYTES) || !apply(fd, data_end, header))
        return gk_fail_errno(err, source->path, "finish the edit (the next ggkit command on it will)");
    return GK_OK;
}

gk_status gk_journal_replace_header(const gk_plan *plan, uint64_t data_end, gk_str header, gk_error *err) {
    const gk_source *source = plan->inputs[0];
    int fd = open(source->path, O_RDWR | O_CLOEXEC);
    if (fd < 0)
        return gk_fail_errno(err, source->path, "write");
    gk_status status = take_over(fd, plan, header.len, err);
    if (status == GK_OK)
        status = replace_locked(fd, source, data_end, header, err);
    close(fd);
    return status;
}

static gk_status recover_locked(gk_arena *arena, int fd, const char *path, gk_error *err) {
    const gk_source *source;
    GK_TRY(gk_source_adopt(arena, path, fcntl(fd, F_DUPFD_CLOEXEC, 0), &source, err));
    trailer end = {0};
    uint64_t room = source->size > sizeof end + sizeof signature ? source->size - sizeof end - sizeof signature : 0;
    if (room)
        memcpy(&end, source->data + source->size - sizeof end, sizeof end);
    if (end.length > MAGIC_BYTES && end.length <= room / 2) {
        uint64_t data_end = room - end.length;
        gk_str header = {(const char *)source->data + data_end + sizeof signature, end.length};
        if (gk_str_starts(header, "GGUF") && XXH3_64bits(header.ptr, header.len) == end.hash)
            return apply(fd, data_end, header) ? GK_OK : gk_fail_errno(err, path, "finish an interrupted edit");
    }
    return gk_fail(err, GK_ERR_FORMAT,
                   "%s: an edit was interrupted and the file's end has since been lost; get it again", path);
}

gk_status gk_journal_recover(const char *path, gk_error *err) {
    int fd = open(path, O_RDWR | O_CLOEXEC);
    if (fd < 0)
        return gk_fail_errno(err, path, "finish an interrupted edit");
    gk_arena arena = {0};
    bool locked;
    gk_status status = gk_lock_while_unfinished(fd, path, GK_JOURNAL_MAGIC, &locked, err);
    if (status == GK_OK && locked)
        status = recover_locked(&arena, fd, path, err);
    gk_arena_free(&arena);
    close(fd);
    return status;
}
