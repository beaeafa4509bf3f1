/* Device memory, as tables of equal rows. A table too large for one buffer is split between rows, so a row is the
 * only thing that has to fit the device's limits. */
#ifndef GK_RUNTIME_VULKAN_MEMORY_H
#define GK_RUNTIME_VULKAN_MEMORY_H

#include "base/arena.h"
#include "runtime/vulkan/device.h"

/* No device needs a binding to be aligned to more. */
#define GK_VK_ALIGNMENT 256

/* Workgroups along one side of a dispatch, and rows of a table that may lie together. */
enum { GK_VK_MAX_GROUPS = 65535, GK_VK_MAX_PIECE_ROWS = 1 << 15 };

static inline uint64_t gk_vk_ceil_div(uint64_t value, uint64_t unit) {
    return (value + unit - 1) / unit;
}

static inline uint64_t gk_vk_round_up(uint64_t value, uint64_t unit) {
    return gk_vk_ceil_div(value, unit) * unit;
}

typedef struct gk_vk_view {
    VkBuffer buffer;
    uint64_t offset, size;
    uint8_t *mapped; /* Its first byte, if the host can reach it. */
} gk_vk_view;

typedef struct gk_vk_table {
    uint64_t stride, rows, rows_per_piece;
    gk_vk_view *pieces;
} gk_vk_table;

/* Memory that lasts until an arena is freed. */
typedef struct gk_vk_pool {
    gk_vk_device *device;
    gk_arena *arena;
    gk_vk_place place;
    bool counts_only; /* Allocates nothing on the device, which need not be open. */
    uint64_t bytes;
    gk_vk_view spare; /* What small tables have left of the block that they share. */
} gk_vk_pool;

/* The contents are undefined. `what` names a row, for the refusal of one that is too large. */
gk_status gk_vk_table_create(gk_vk_pool *pool, uint64_t rows, uint64_t row_bytes, const char *what, gk_vk_table *out,
                             gk_error *err);

/* A table of one row, or nothing for 0 bytes. */
gk_status gk_vk_view_create(gk_vk_pool *pool, uint64_t bytes, const char *what, gk_vk_view *out, gk_error *err);

/* One buffer of `wanted` bytes if the device allows that, and of `least` in any case. */
gk_status gk_vk_staging_create(gk_vk_pool *host, uint64_t wanted, uint64_t least, gk_vk_view *out, gk_error *err);

/* How many of the rows from `first` up to `end` lie together. It is few enough to have a workgroup each. */
static inline uint64_t gk_vk_together(const gk_vk_table *table, uint64_t first, uint64_t end) {
    return GK_MIN(end - first, table->rows_per_piece - first % table->rows_per_piece);
}

static inline gk_vk_view gk_vk_part(gk_vk_view view, uint64_t offset, uint64_t size) {
    return (gk_vk_view){.buffer = view.buffer,
                        .offset = view.offset + offset,
                        .size = size,
                        .mapped = view.mapped ? view.mapped + offset : NULL};
}

/* Rows that lie together. */
static inline gk_vk_view gk_vk_rows(const gk_vk_table *table, uint64_t first, uint64_t count) {
    gk_vk_view piece = table->pieces[first / table->rows_per_piece];
    return gk_vk_part(piece, first % table->rows_per_piece * table->stride, count * table->stride);
}

#endif
