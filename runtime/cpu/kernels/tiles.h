/* How products move through memory: cursors over matrix rows, prefetching, and the tiles of a batch. */
#ifndef GK_RUNTIME_CPU_KERNELS_TILES_H
#define GK_RUNTIME_CPU_KERNELS_TILES_H

#include "runtime/cpu/kernels/vector.h"

enum {
    PANEL = 2 * LANES, /* Matrix rows that a product keeps in registers. */
    FEW_TOKENS = 64,   /* Up to here, the wait for weights matters more than that for inputs. */
    CACHE_LINE = 64,
    STREAMS = 4,       /* Memory is fastest read as several long streams. */
    STREAM_LEAD = 256, /* How far ahead to fetch each of several streams. */
};

_Static_assert(GK_CPU_ROW_GROUP % PANEL == 0, "rows come in whole panels");
_Static_assert(GK_CPU_TOKEN_GROUP % INT_TILE == 0 && GK_CPU_TOKEN_GROUP % FLOAT_TILE == 0, "room for whole tiles");

/* Hides a value from the optimizer, which would otherwise precompute more addresses than there are registers. */
#define OPAQUE(value) __asm__("" : "+r"(value))

INLINE row_cursor rows_at(const uint8_t *first, size_t stride) {
    row_cursor at = {.stride = stride, .three_strides = 3 * stride};
    EACH(i, LANES / 4) {
        at.quad[i] = first + 4 * i * stride;
    }
    return at;
}

INLINE void advance(row_cursor *at, size_t bytes) {
    EACH(i, LANES / 4) {
        at->quad[i] += bytes;
        OPAQUE(at->quad[i]);
    }
    OPAQUE(at->stride);
    OPAQUE(at->three_strides);
}

/* Four consecutive 32-bit words of every row. */
INLINE void load_words(const row_cursor *at, size_t offset, vu words[4]) {
    row_cursor here = *at;
    advance(&here, 0); /* The offset comes after, so that it becomes part of each load's address. */
    EACH(i, LANES / 4) {
        here.quad[i] += offset;
    }
    EACH(i, 4) {
        words[i] = v_load_quads(&here, i);
    }
    v_transpose_quads(words);
}

INLINE void prefetch(const uint8_t *start, size_t bytes) {
    UNROLL for (size_t i = 0; i < bytes; i += CACHE_LINE) {
        __builtin_prefetch(start + i);
    }
}

/* While tiles pass over a panel, each fetches one row of the next `span` bytes. */
INLINE void prefetch_later_panel(const uint8_t *panel_start, size_t stride, size_t span, int tile) {
    if (tile < PANEL)
        prefetch(panel_start + tile * stride + span, span + CACHE_LINE - 1);
}

/* A few tokens wait for memory unless it is kept busy. So the next panel's rows are fetched in small steps, all through
 * the work on this one's. */
typedef struct read_ahead {
    const uint8_t *next;
    size_t step, gap;
} read_ahead;

INLINE void fetch_steps(read_ahead *ahead, int count) {
    EACH(i, count) {
        EACH(s, STREAMS) {
            __builtin_prefetch(ahead->next + s * ahead->gap, 0, 2);
        }
        ahead->next += ahead->step;
    }
}

INLINE void prefetch_rows(const row_cursor *at, size_t offset, size_t bytes) {
    UNROLL for (size_t line = 0; line < bytes; line += CACHE_LINE) {
        row_cursor ahead = *at;
        advance(&ahead, offset + line);
        EACH(i, LANES) {
            __builtin_prefetch(row_of(&ahead, i));
        }
    }
}

/* A tile of results, held in registers as a pair of vectors for each of its lines. */
INLINE void load_totals(vf *totals, int lines, bool resume, const float *src, int stride) {
    EACH(i, 2 * lines) {
        totals[i] = resume ? v_load(src + i / 2 * stride + i % 2 * LANES) : (vf){0};
    }
}

INLINE void store_totals(const vf *totals, int lines, float *dst, int stride) {
    EACH(i, 2 * lines) {
        v_store(dst + i / 2 * stride + i % 2 * LANES, totals[i]);
    }
}

/* Where the inputs of `token` begin for the `depth` columns from `first` on. A tile's tokens are interleaved, and
 * tiles follow in the order in which products read them, as one stream. */
INLINE int64_t tiled_index(const gk_cpu_input *input, int tile, int token, int64_t first, int64_t depth) {
    return first * gk_round_up(input->tokens, tile) + token / tile * tile * depth + token % tile;
}

/* The last token also fills the rest of its tile, so that products never read what was not written. */
INLINE int end_of_copies(const gk_cpu_input *input, int tile, int token) {
    return token + 1 < input->tokens ? token + 1 : (int)gk_round_up(input->tokens, tile);
}

#endif
