/* Whole transfers at an offset. Each returns false with errno set; reading past the end sets it to 0. */
#ifndef GK_BASE_IO_H
#define GK_BASE_IO_H

#include "base/error.h"

bool gk_read_at(int fd, uint64_t offset, void *data, size_t size);
bool gk_write_at(int fd, uint64_t offset, const void *data, size_t size);

#endif
