/* Bounds-checked reading of untrusted bytes. A read past the end gives zero and sets `overrun` for good. */
#ifndef GK_BASE_CURSOR_H
#define GK_BASE_CURSOR_H

#include <string.h>

#include "base/half.h"
#include "ggkit_format.h"

typedef struct gk_cursor {
    const uint8_t *data;
    uint64_t size, at;
    bool big_endian;
    bool overrun;
} gk_cursor;

static inline uint64_t gk_cursor_left(const gk_cursor *cursor) {
    return cursor->size - cursor->at;
}

/* The next `size` bytes, or NULL. */
static inline const uint8_t *gk_cursor_take(gk_cursor *cursor, uint64_t size) {
    if (cursor->overrun || size > gk_cursor_left(cursor)) {
        cursor->overrun = true;
        return NULL;
    }
    cursor->at += size;
    return cursor->data + cursor->at - size;
}

/* An unsigned integer of 1 to 8 bytes. */
static inline uint64_t gk_cursor_uint(gk_cursor *cursor, unsigned size) {
    const uint8_t *bytes = gk_cursor_take(cursor, size);
    uint64_t value = 0;
    if (bytes)
        memcpy(&value, bytes, size);
    return cursor->big_endian ? __builtin_bswap64(value) >> (64 - 8 * size) : value;
}

static inline uint32_t gk_cursor_u32(gk_cursor *cursor) {
    return (uint32_t)gk_cursor_uint(cursor, 4);
}

static inline float gk_cursor_f32(gk_cursor *cursor) {
    return gk_f32_from_bits(gk_cursor_u32(cursor));
}

static inline gk_str gk_cursor_str(gk_cursor *cursor, uint64_t len) {
    const uint8_t *bytes = gk_cursor_take(cursor, len);
    return bytes ? (gk_str){(const char *)bytes, len} : (gk_str){"", 0};
}

/* `alignment` is a power of two. */
static inline uint64_t gk_align_up(uint64_t value, uint64_t alignment) {
    return (value + alignment - 1) & ~(alignment - 1);
}

#endif
