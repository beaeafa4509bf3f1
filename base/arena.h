/* Memory that is freed all at once. `= {0}` is an empty arena. Not for several threads at a time. */
#ifndef GK_BASE_ARENA_H
#define GK_BASE_ARENA_H

#include "base/error.h"

typedef struct gk_arena {
    struct gk_arena_block *blocks;
    struct gk_arena_cleanup *cleanups;
    bool failed; /* Set for good by the first allocation that fails, so a run of them needs one check. */
} gk_arena;

/* Zeroed and aligned for any scalar. NULL if memory runs out or the product overflows; never for a count of 0. */
void *gk_arena_alloc(gk_arena *arena, size_t count, size_t size);
#define GK_NEW(arena, type, count) ((type *)gk_arena_alloc(arena, count, sizeof(type)))

void *gk_arena_copy(gk_arena *arena, const void *data, size_t size);

/* Makes room for one more item in an array that holds `count`. Returns the array, or a copy with room for at least
 * `least`, or NULL if memory runs out. */
void *gk_arena_grow(gk_arena *arena, void *items, size_t count, size_t *capacity, size_t least, size_t size);

/* The strings end in a NUL that `len` does not count. On failure they give "" and set `failed`. */
gk_str gk_arena_str(gk_arena *arena, gk_str text);
gk_str gk_arena_printf(gk_arena *arena, const char *format, ...) GK_PRINTF(2, 3);
gk_str gk_arena_unix_text(gk_arena *arena, gk_str text); /* With LF for each CRLF. */

/* Calls release(object) when the arena is freed, latest first; or at once, returning false, if memory runs out. */
bool gk_arena_defer(gk_arena *arena, void (*release)(void *), void *object);

/* Fails if any allocation has. */
gk_status gk_arena_check(const gk_arena *arena, gk_error *err);

void gk_arena_free(gk_arena *arena);

#endif
