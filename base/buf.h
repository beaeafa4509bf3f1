/* A growing run of bytes. `= {0}` is empty. After a failed allocation appends do nothing, so check `failed` once. */
#ifndef GK_BASE_BUF_H
#define GK_BASE_BUF_H

#include "base/error.h"

typedef struct gk_buf {
    char *data; /* NUL-terminated once anything has been appended. */
    size_t len, capacity;
    bool failed;
} gk_buf;

void gk_buf_append(gk_buf *buf, const void *data, size_t size);
void gk_buf_printf(gk_buf *buf, const char *format, ...) GK_PRINTF(2, 3);

/* Appends `size` zero bytes and returns them, or NULL. */
void *gk_buf_extend(gk_buf *buf, size_t size);

gk_str gk_buf_str(const gk_buf *buf);
void gk_buf_free(gk_buf *buf);

#endif
