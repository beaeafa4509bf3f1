/* Open files. */
#ifndef GK_BASE_IO_H
#define GK_BASE_IO_H

#include "base/error.h"

/* Whole transfers at an offset. Each returns false with errno set; reading past the end sets it to 0. */
bool gk_read_at(int fd, uint64_t offset, void *data, size_t size);
bool gk_write_at(int fd, uint64_t offset, const void *data, size_t size);

/* `magic` has four bytes. */
bool gk_file_starts_with(int fd, const char *magic);

/* Whether `path` still names the open file. */
bool gk_path_names(const char *path, int fd);

/* Takes LOCK_SH or LOCK_EX without waiting. A file system that has no locks counts as having granted it. */
bool gk_try_lock(int fd, int kind);

#endif
