#include "base/io.h"

#include <errno.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

static bool transfer(int fd, uint64_t offset, char *data, size_t size, bool writing) {
    while (size > 0) {
        size_t piece = GK_MIN(size, 1u << 30); /* Some systems refuse 2 GiB at once. */
        errno = 0;
        ssize_t moved = writing ? pwrite(fd, data, piece, (off_t)offset) : pread(fd, data, piece, (off_t)offset);
        if (moved <= 0 && errno != EINTR)
            return false;
        if (moved > 0)
            offset += (size_t)moved, data += moved, size -= (size_t)moved;
    }
    return true;
}

bool gk_read_at(int fd, uint64_t offset, void *data, size_t size) {
    return transfer(fd, offset, data, size, false);
}

bool gk_write_at(int fd, uint64_t offset, const void *data, size_t size) {
    return transfer(fd, offset, (char *)data, size, true);
}

bool gk_file_starts_with(int fd, const char *magic) {
    char start[4];
    return gk_read_at(fd, 0, start, sizeof start) && memcmp(start, magic, sizeof start) == 0;
}

bool gk_path_names(const char *path, int fd) {
    struct stat named, opened;
    return stat(path, &named) == 0 && fstat(fd, &opened) == 0 && named.st_dev == opened.st_dev &&
           named.st_ino == opened.st_ino;
}

bool gk_try_lock(int fd, int kind) {
    return flock(fd, kind | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}
