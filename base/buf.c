#include "base/buf.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Lengthens the buffer and returns the new bytes, which are not set. */
static char *grow(gk_buf *buf, size_t size) {
    if (buf->failed || size > SIZE_MAX / 4 - buf->len) {
        buf->failed = true;
        return NULL;
    }
    if (buf->len + size >= buf->capacity) {
        size_t capacity = GK_MAX(buf->len + size + 1, 2 * buf->capacity + 64);
        char *data = realloc(buf->data, capacity);
        if (!data) {
            buf->failed = true;
            return NULL;
        }
        buf->data = data;
        buf->capacity = capacity;
    }
    buf->len += size;
    buf->data[buf->len] = '\0';
    return buf->data + buf->len - size;
}

void gk_buf_append(gk_buf *buf, const void *data, size_t size) {
    char *room = grow(buf, size);
    if (room && size)
        memcpy(room, data, size);
}

void gk_buf_printf(gk_buf *buf, const char *format, ...) {
    va_list args;
    va_start(args, format);
    size_t len = (size_t)vsnprintf(NULL, 0, format, args);
    va_end(args);
    char *room = grow(buf, len);
    if (!room)
        return;
    va_start(args, format);
    vsnprintf(room, len + 1, format, args);
    va_end(args);
}

void *gk_buf_extend(gk_buf *buf, size_t size) {
    char *room = grow(buf, size);
    return room ? memset(room, 0, size) : NULL;
}

gk_str gk_buf_str(const gk_buf *buf) {
    return (gk_str){buf->data ? buf->data : "", buf->len};
}

void gk_buf_free(gk_buf *buf) {
    free(buf->data);
    *buf = (gk_buf){0};
}
