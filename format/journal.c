/* The journal follows the tensor data, where other readers ignore it and where it travels with the file:
 * signature, new header, then a trailer of the header's length and hash. */
#include "format/journal.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/io.h"
#include "base/str.h"

static const char signature[8] = "ggkitjnl";
enum { MAGIC_BYTES = 4 };

typedef struct {
    uint64_t length, hash;
} trailer;

bool gk_journal_has_room(const gk_source *source, uint64_t data_end) {
    return source->size >= data_end &&
           memcmp(source->data + data_end, signature, GK_MIN(source->size - data_end, sizeof signature)) == 0;
}

/* A file system that has no locks counts as having granted this one. */
static bool try_lock(int fd, int kind) {
    return flock(fd, kind | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

void gk_journal_hold(const gk_source *source) {
    try_lock(source->fd, LOCK_SH);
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

static gk_status replace_locked(int fd, const gk_source *source, uint64_t data_end, gk_str header, gk_error *err) {
    struct stat info;
    if (!try_lock(fd, LOCK_EX))
        return gk_fail(err, GK_ERR_IO, "%s: another program is using it; let that finish, or write a copy with -o",
                       source->path);
    if (fstat(fd, &info) != 0 || info.st_ino != source->inode || (uint64_t)info.st_size != source->size)
        return gk_fail(err, GK_ERR_IO, "%s: another program is changing it; try again", source->path);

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

gk_status gk_journal_replace_header(const gk_source *source, uint64_t data_end, gk_str header, gk_error *err) {
    int fd = open(source->path, O_RDWR | O_CLOEXEC);
    if (fd < 0)
        return gk_fail_errno(err, source->path, "write");
    gk_status status = replace_locked(fd, source, data_end, header, err);
    close(fd);
    return status;
}

static gk_status recover_locked(gk_arena *arena, int fd, const char *path, gk_error *err) {
    const gk_source *source;
    GK_TRY(gk_source_open(arena, path, &source, err));
    if (!gk_str_starts((gk_str){(const char *)source->data, source->size}, GK_JOURNAL_MAGIC))
        return GK_OK; /* Whoever held the lock has finished. */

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

/* False if the edit is finished meanwhile: whoever did that may go on to hold the file for hours. */
static bool lock_while_unfinished(int fd) {
    char magic[MAGIC_BYTES];
    while (!try_lock(fd, LOCK_EX)) {
        if (!gk_read_at(fd, 0, magic, sizeof magic) || memcmp(magic, GK_JOURNAL_MAGIC, sizeof magic) != 0)
            return false;
        nanosleep(&(struct timespec){.tv_nsec = 10 * 1000 * 1000}, NULL);
    }
    return true;
}

gk_status gk_journal_recover(const char *path, gk_error *err) {
    int fd = open(path, O_RDWR | O_CLOEXEC);
    if (fd < 0)
        return gk_fail_errno(err, path, "finish an interrupted edit");
    gk_arena arena = {0};
    gk_status status = lock_while_unfinished(fd) ? recover_locked(&arena, fd, path, err) : GK_OK;
    gk_arena_free(&arena);
    close(fd);
    return status;
}
