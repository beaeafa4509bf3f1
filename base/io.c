#include "base/io.h"

#include <errno.h>
#include <unistd.h>

static bool transfer(int fd, uint64_t offset, char *data, size_t size, bool writing) {
    while (size > 0) {
        size_t step = GK_MIN(size, 1u << 30); /* Some systems refuse 2 GiB at once. */
        errno = 0;
        ssize_t moved = writing ? pwrite(fd, data, step, (off_t)offset) : pread(fd, data, step, (off_t)offset);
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
