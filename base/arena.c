#include "base/arena.h"

#include <stdalign.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifndef __has_feature
#define __has_feature(feature) 0
#endif
#if defined(__SANITIZE_ADDRESS__) || __has_feature(address_sanitizer)
enum { BLOCK_BYTES = 0 }; /* A block to each allocation, so that the sanitizer sees its bounds. */
#else
enum { BLOCK_BYTES = 64 << 10 };
#endif

struct gk_arena_block {
    struct gk_arena_block *next;
    size_t used, size;
    alignas(max_align_t) char data[];
};

struct gk_arena_cleanup {
    struct gk_arena_cleanup *next;
    void (*release)(void *);
    void *object;
};

/* A large allocation gets its own block behind the first, whose free space stays in use. */
static void *alloc_in_new_block(gk_arena *arena, size_t bytes) {
    bool large = bytes > BLOCK_BYTES / 4;
    size_t size = large ? bytes : BLOCK_BYTES;
    struct gk_arena_block *block = calloc(1, sizeof *block + size);
    if (!block) {
        arena->failed = true;
        return NULL;
    }
    struct gk_arena_block **link = large && arena->blocks ? &arena->blocks->next : &arena->blocks;
    *block = (struct gk_arena_block){.next = *link, .used = bytes, .size = size};
    *link = block;
    return block->data;
}

void *gk_arena_alloc(gk_arena *arena, size_t count, size_t size) {
    size_t bytes;
    if (__builtin_mul_overflow(count, size, &bytes) || bytes > SIZE_MAX / 4) {
        arena->failed = true;
        return NULL;
    }
    struct gk_arena_block *block = arena->blocks;
    size_t start = block ? (block->used + alignof(max_align_t) - 1) & ~(alignof(max_align_t) - 1) : 0;
    if (!block || start + bytes > block->size)
        return alloc_in_new_block(arena, bytes);
    block->used = start + bytes;
    return block->data + start;
}

void *gk_arena_copy(gk_arena *arena, const void *data, size_t size) {
    void *copy = gk_arena_alloc(arena, size, 1);
    return copy && size ? memcpy(copy, data, size) : copy;
}

void *gk_arena_grow(gk_arena *arena, void *items, size_t count, size_t *capacity, size_t least, size_t size) {
    if (count < *capacity)
        return items;
    void *larger = gk_arena_alloc(arena, GK_MAX(2 * count, least), size);
    if (larger)
        *capacity = GK_MAX(2 * count, least);
    return larger && count ? memcpy(larger, items, count * size) : larger;
}

gk_str gk_arena_str(gk_arena *arena, gk_str text) {
    char *copy = gk_arena_alloc(arena, text.len + 1, 1);
    if (!copy || text.len == 0)
        return (gk_str){"", 0};
    return (gk_str){memcpy(copy, text.ptr, text.len), text.len};
}

gk_str gk_arena_printf(gk_arena *arena, const char *format, ...) {
    va_list args;
    va_start(args, format);
    size_t len = (size_t)vsnprintf(NULL, 0, format, args);
    va_end(args);
    char *text = len == SIZE_MAX ? NULL : gk_arena_alloc(arena, len + 1, 1);
    if (!text) {
        arena->failed = true;
        return (gk_str){"", 0};
    }
    va_start(args, format);
    vsnprintf(text, len + 1, format, args);
    va_end(args);
    return (gk_str){text, len};
}

gk_str gk_arena_unix_text(gk_arena *arena, gk_str text) {
    char *copy = GK_NEW(arena, char, text.len + 1);
    size_t len = 0;
    for (size_t i = 0; copy && i < text.len; i++)
        if (text.ptr[i] != '\r' || i + 1 == text.len || text.ptr[i + 1] != '\n')
            copy[len++] = text.ptr[i];
    return (gk_str){copy ? copy : "", len};
}

bool gk_arena_defer(gk_arena *arena, void (*release)(void *), void *object) {
    struct gk_arena_cleanup *cleanup = GK_NEW(arena, struct gk_arena_cleanup, 1);
    if (!cleanup) {
        release(object);
        return false;
    }
    *cleanup = (struct gk_arena_cleanup){arena->cleanups, release, object};
    arena->cleanups = cleanup;
    return true;
}

gk_status gk_arena_check(const gk_arena *arena, gk_error *err) {
    return arena->failed ? gk_fail_memory(err) : GK_OK;
}

void gk_arena_free(gk_arena *arena) {
    for (struct gk_arena_cleanup *cleanup = arena->cleanups; cleanup; cleanup = cleanup->next)
        cleanup->release(cleanup->object);
    for (struct gk_arena_block *block = arena->blocks, *next; block; block = next) {
        next = block->next;
        free(block);
    }
    *arena = (gk_arena){0};
}
