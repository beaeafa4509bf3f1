/* Allocating tables. A device may allow only 4096 allocations, so small pieces share blocks. */
#include "runtime/vulkan/memory.h"

#include "base/str.h"

enum { BLOCK_BYTES = 2 << 20 };

typedef struct {
    VkDevice device;
    VkBuffer buffer;
    VkDeviceMemory memory;
} allocation;

static void free_allocation(void *object) {
    allocation *a = object;
    vkDestroyBuffer(a->device, a->buffer, NULL);
    vkFreeMemory(a->device, a->memory, NULL);
}

static gk_status back_buffer(const gk_vk_pool *pool, allocation *a, void **mapped, gk_error *err) {
    gk_vk_device *device = pool->device;
    VkMemoryRequirements needs;
    vkGetBufferMemoryRequirements(a->device, a->buffer, &needs);
    int type = gk_vk_memory_type(device, pool->place, needs.memoryTypeBits); /* Vulkan promises one. */
    VkMemoryAllocateInfo info = {.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO,
                                 .allocationSize = needs.size,
                                 .memoryTypeIndex = (uint32_t)type};
    VkDeviceMemory memory;
    GK_TRY(gk_vk_check(device, vkAllocateMemory(a->device, &info, NULL, &memory), "allocate a buffer", err));
    a->memory = memory;
    VkResult result = vkBindBufferMemory(a->device, a->buffer, memory, 0);
    if (result == VK_SUCCESS && (pool->place == GK_VK_ON_HOST || device->limits.unified))
        result = vkMapMemory(a->device, memory, 0, VK_WHOLE_SIZE, 0, mapped);
    return gk_vk_check(device, result, "map a buffer", err);
}

static gk_status allocate(gk_vk_pool *pool, uint64_t size, gk_vk_view *out, gk_error *err) {
    pool->bytes += size;
    *out = (gk_vk_view){.size = size};
    if (pool->counts_only)
        return GK_OK;
    allocation *a = GK_NEW(pool->arena, allocation, 1);
    if (!a)
        return gk_fail_memory(err);
    a->device = pool->device->handle;
    if (!gk_arena_defer(pool->arena, free_allocation, a))
        return gk_fail_memory(err);
    VkBufferCreateInfo info = {.sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
                               .size = size,
                               .usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_TRANSFER_SRC_BIT |
                                        VK_BUFFER_USAGE_TRANSFER_DST_BIT};
    GK_TRY(gk_vk_check(pool->device, vkCreateBuffer(a->device, &info, NULL, &out->buffer), "create a buffer", err));
    a->buffer = out->buffer;
    void *mapped = NULL;
    GK_TRY(back_buffer(pool, a, &mapped, err));
    out->mapped = mapped;
    return GK_OK;
}

static gk_status take(gk_vk_pool *pool, uint64_t size, gk_vk_view *out, gk_error *err) {
    uint64_t block = GK_MIN(BLOCK_BYTES, pool->device->limits.buffer);
    if (size > block / 4)
        return allocate(pool, size, out, err);
    if (size > pool->spare.size)
        GK_TRY(allocate(pool, block, &pool->spare, err));
    *out = gk_vk_part(pool->spare, 0, size);
    pool->spare = gk_vk_part(pool->spare, size, pool->spare.size - size);
    return GK_OK;
}

gk_status gk_vk_table_create(gk_vk_pool *pool, uint64_t rows, uint64_t row_bytes, const char *what, gk_vk_table *out,
                             gk_error *err) {
    uint64_t stride = gk_vk_round_up(GK_MAX(row_bytes, 1), GK_VK_ALIGNMENT), limit = pool->device->limits.buffer;
    if (stride > limit && !pool->counts_only)
        return gk_fail(err, GK_ERR_UNSUPPORTED, "%s: %s needs %s, but a buffer there holds %s; use another device",
                       pool->device->name, what, gk_format_bytes(stride).text, gk_format_bytes(limit).text);
    uint64_t per_piece = GK_MIN(GK_MAX(limit / stride, 1), GK_VK_MAX_PIECE_ROWS),
             count = gk_vk_ceil_div(rows, per_piece);
    *out = (gk_vk_table){
        .stride = stride, .rows = rows, .rows_per_piece = per_piece, .pieces = GK_NEW(pool->arena, gk_vk_view, count)};
    if (!out->pieces)
        return gk_fail_memory(err);
    for (uint64_t i = 0; i < count; i++)
        GK_TRY(take(pool, gk_vk_together(out, i * per_piece, rows) * stride, &out->pieces[i], err));
    return GK_OK;
}

gk_status gk_vk_view_create(gk_vk_pool *pool, uint64_t bytes, const char *what, gk_vk_view *out, gk_error *err) {
    gk_vk_table table;
    GK_TRY(gk_vk_table_create(pool, bytes > 0, bytes, what, &table, err));
    *out = bytes > 0 ? table.pieces[0] : (gk_vk_view){0};
    return GK_OK;
}

gk_status gk_vk_staging_create(gk_vk_pool *host, uint64_t wanted, uint64_t least, gk_vk_view *out, gk_error *err) {
    return allocate(host, GK_MAX(GK_MIN(wanted, host->device->limits.buffer), least), out, err);
}
