/* A ring of command buffers, each with its own descriptors and fence.
 *
 * Vulkan lets the fence of a lost device report success. So the last command of every submission signs a receipt in
 * host memory, and a fence without its receipt counts as a lost device. */
#include "runtime/vulkan/stream.h"

enum { MAX_COMMANDS = 256, MAX_TOUCHED = 256, SIGNED = 1 };

typedef struct {
    gk_vk_view view;
    bool is_written;
} touch;

typedef struct {
    VkCommandBuffer commands;
    VkDescriptorPool descriptors;
    VkFence fence;
    gk_vk_view receipt;
    bool in_flight;
} slot;

struct gk_vk_stream {
    gk_vk_device *device;
    VkCommandPool pool;
    VkResult result;
    slot *slots, *open;
    int depth;
    int used;     /* Submissions of the recording under way. */
    int recorded; /* Those of the one before. */
    int command_count;
    uint64_t work;
    touch touched[MAX_TOUCHED]; /* By the dispatches since the last barrier. */
    int touched_count;          /* MAX_TOUCHED if anything may have been. */
};

/* Notes a failure. False if there has been one. */
static bool ok(gk_vk_stream *stream, VkResult result) {
    if (stream->result == VK_SUCCESS)
        stream->result = result;
    return stream->result == VK_SUCCESS;
}

static bool wait_for(gk_vk_stream *stream, slot *s) {
    if (!s->in_flight)
        return ok(stream, VK_SUCCESS);
    s->in_flight = false;
    VkDevice device = stream->device->handle;
    return ok(stream, vkWaitForFences(device, 1, &s->fence, VK_TRUE, UINT64_MAX)) &&
           ok(stream, *(uint32_t *)s->receipt.mapped == SIGNED ? VK_SUCCESS : VK_ERROR_DEVICE_LOST) &&
           ok(stream, vkResetFences(device, 1, &s->fence));
}

static void send(gk_vk_stream *stream, slot *s) {
    *(uint32_t *)s->receipt.mapped = 0;
    VkSubmitInfo info = {
        .sType = VK_STRUCTURE_TYPE_SUBMIT_INFO, .commandBufferCount = 1, .pCommandBuffers = &s->commands};
    pthread_mutex_lock(&stream->device->lock);
    s->in_flight = ok(stream, vkQueueSubmit(stream->device->queue, 1, &info, s->fence));
    pthread_mutex_unlock(&stream->device->lock);
}

#define ANY_STAGE (VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK_PIPELINE_STAGE_TRANSFER_BIT)

static void barrier(VkCommandBuffer commands, VkPipelineStageFlags stages, VkPipelineStageFlags next_stages,
                    VkAccessFlags next_access) {
    VkAccessFlags transfers = stages & VK_PIPELINE_STAGE_TRANSFER_BIT ? VK_ACCESS_TRANSFER_WRITE_BIT : 0;
    VkMemoryBarrier all = {.sType = VK_STRUCTURE_TYPE_MEMORY_BARRIER,
                           .srcAccessMask = VK_ACCESS_SHADER_WRITE_BIT | transfers,
                           .dstAccessMask = next_access};
    vkCmdPipelineBarrier(commands, stages, next_stages, 0, 1, &all, 0, NULL, 0, NULL);
}

static void barrier_before_transfer(gk_vk_stream *stream, const slot *s) {
    stream->touched_count = MAX_TOUCHED;
    barrier(s->commands, ANY_STAGE, VK_PIPELINE_STAGE_TRANSFER_BIT,
            VK_ACCESS_TRANSFER_READ_BIT | VK_ACCESS_TRANSFER_WRITE_BIT);
}

static bool clashes(touch a, touch b) {
    return (a.is_written || b.is_written) && a.view.buffer == b.view.buffer &&
           a.view.offset < b.view.offset + b.view.size && b.view.offset < a.view.offset + a.view.size;
}

static void barrier_if_needed(gk_vk_stream *stream, const slot *s, const gk_vk_dispatch *dispatch) {
    touch own[GK_VK_BINDINGS];
    int count = 0;
    for (int i = 0; i < GK_VK_BINDINGS; i++)
        if (dispatch->bindings[i].size)
            own[count++] = (touch){dispatch->bindings[i], gk_vk_written(dispatch->kernel.shader) >> i & 1};
    bool needed = stream->touched_count + count > MAX_TOUCHED;
    for (int i = 0; !needed && i < stream->touched_count * count; i++)
        needed = clashes(stream->touched[i / count], own[i % count]);
    if (needed) {
        bool after_transfer = stream->touched_count == MAX_TOUCHED;
        barrier(s->commands, after_transfer ? ANY_STAGE : VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT,
                VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT);
        stream->touched_count = 0;
    }
    for (int i = 0; i < count; i++)
        stream->touched[stream->touched_count++] = own[i];
}

static void close_slot(gk_vk_stream *stream) {
    slot *s = stream->open;
    if (!s)
        return;
    stream->open = NULL;
    barrier_before_transfer(stream, s);
    vkCmdFillBuffer(s->commands, s->receipt.buffer, s->receipt.offset, sizeof(uint32_t), SIGNED);
    barrier(s->commands, ANY_STAGE, VK_PIPELINE_STAGE_HOST_BIT, VK_ACCESS_HOST_READ_BIT | VK_ACCESS_HOST_WRITE_BIT);
    if (ok(stream, vkEndCommandBuffer(s->commands)))
        send(stream, s);
}

static void open_slot(gk_vk_stream *stream) {
    slot *s = &stream->slots[stream->used++ % stream->depth];
    VkCommandBufferBeginInfo begin = {.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
    if (wait_for(stream, s) && ok(stream, vkResetDescriptorPool(stream->device->handle, s->descriptors, 0)) &&
        ok(stream, vkBeginCommandBuffer(s->commands, &begin)))
        stream->open = s;
    stream->touched_count = MAX_TOUCHED;
    stream->command_count = 0;
    stream->work = 0;
}

/* The slot that has room for one more command. NULL after a failure. */
static slot *make_room(gk_vk_stream *stream, uint64_t work) {
    if (stream->command_count == MAX_COMMANDS || stream->work + work > stream->device->limits.work)
        close_slot(stream);
    if (!stream->open)
        open_slot(stream);
    stream->command_count++;
    stream->work += work;
    return stream->result == VK_SUCCESS ? stream->open : NULL;
}

static bool bind_buffers(gk_vk_stream *stream, const slot *s, const gk_vk_view *views) {
    const gk_vk_device *device = stream->device;
    VkDescriptorSetAllocateInfo info = {.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_ALLOCATE_INFO,
                                        .descriptorPool = s->descriptors,
                                        .descriptorSetCount = 1,
                                        .pSetLayouts = &device->kernels->bindings};
    VkDescriptorSet set;
    if (!ok(stream, vkAllocateDescriptorSets(device->handle, &info, &set)))
        return false;
    VkDescriptorBufferInfo buffers[GK_VK_BINDINGS];
    VkWriteDescriptorSet writes[GK_VK_BINDINGS];
    for (uint32_t i = 0; i < GK_VK_BINDINGS; i++) {
        const gk_vk_view *view = views[i].size ? &views[i] : &views[0]; /* Not every driver skips an unused one. */
        buffers[i] = (VkDescriptorBufferInfo){view->buffer, view->offset, view->size};
        writes[i] = (VkWriteDescriptorSet){.sType = VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET,
                                           .dstSet = set,
                                           .dstBinding = i,
                                           .descriptorCount = 1,
                                           .descriptorType = VK_DESCRIPTOR_TYPE_STORAGE_BUFFER,
                                           .pBufferInfo = &buffers[i]};
    }
    vkUpdateDescriptorSets(device->handle, GK_VK_BINDINGS, writes, 0, NULL);
    vkCmdBindDescriptorSets(s->commands, VK_PIPELINE_BIND_POINT_COMPUTE, device->kernels->layout, 0, 1, &set, 0, NULL);
    return true;
}

void gk_vk_run(gk_vk_stream *stream, const gk_vk_dispatch *dispatch, uint64_t x, uint64_t y, uint64_t z) {
    if (GK_MAX(GK_MAX(x, y), z) > GK_VK_MAX_GROUPS)
        ok(stream, VK_ERROR_TOO_MANY_OBJECTS);
    slot *s = make_room(stream, dispatch->work);
    VkPipeline pipeline;
    if (!s || !ok(stream, gk_vk_pipeline(stream->device, &dispatch->kernel, &pipeline)) ||
        !bind_buffers(stream, s, dispatch->bindings))
        return;
    barrier_if_needed(stream, s, dispatch);
    vkCmdBindPipeline(s->commands, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline);
    vkCmdPushConstants(s->commands, stream->device->kernels->layout, VK_SHADER_STAGE_COMPUTE_BIT, 0,
                       sizeof dispatch->args, &dispatch->args);
    vkCmdDispatch(s->commands, (uint32_t)x, (uint32_t)y, (uint32_t)z);
}

void gk_vk_copy(gk_vk_stream *stream, gk_vk_view dst, gk_vk_view src) {
    slot *s = make_room(stream, src.size);
    if (!s)
        return;
    barrier_before_transfer(stream, s);
    vkCmdCopyBuffer(s->commands, src.buffer, dst.buffer, 1, &(VkBufferCopy){src.offset, dst.offset, src.size});
}

void gk_vk_clear(gk_vk_stream *stream, gk_vk_view view) {
    slot *s = view.size ? make_room(stream, view.size) : NULL;
    if (!s)
        return;
    barrier_before_transfer(stream, s);
    vkCmdFillBuffer(s->commands, view.buffer, view.offset, view.size, 0);
}

gk_status gk_vk_submit(gk_vk_stream *stream, gk_error *err) {
    close_slot(stream);
    if (stream->used)
        stream->recorded = stream->used;
    stream->used = 0;
    return gk_vk_check(stream->device, stream->result, "run its commands", err);
}

bool gk_vk_replay(gk_vk_stream *stream) {
    if (stream->recorded > stream->depth)
        return false;
    for (int i = 0; i < stream->recorded && wait_for(stream, &stream->slots[i]); i++)
        send(stream, &stream->slots[i]);
    return true;
}

gk_status gk_vk_wait(gk_vk_stream *stream, gk_error *err) {
    close_slot(stream);
    for (int i = 0; i < stream->depth; i++)
        wait_for(stream, &stream->slots[i]);
    return gk_vk_submit(stream, err);
}

static void destroy_stream(void *object) {
    gk_vk_stream *stream = object;
    VkDevice device = stream->device->handle;
    for (slot *s = stream->slots; s < stream->slots + stream->depth; s++) {
        wait_for(stream, s);
        vkDestroyFence(device, s->fence, NULL);
        vkDestroyDescriptorPool(device, s->descriptors, NULL);
    }
    vkDestroyCommandPool(device, stream->pool, NULL);
}

static bool create_slot(gk_vk_stream *stream, slot *s) {
    VkDevice device = stream->device->handle;
    VkCommandBufferAllocateInfo commands = {
        .sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, .commandPool = stream->pool, .commandBufferCount = 1};
    VkDescriptorPoolSize buffers = {VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, MAX_COMMANDS * GK_VK_BINDINGS};
    VkDescriptorPoolCreateInfo descriptors = {.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_POOL_CREATE_INFO,
                                              .maxSets = MAX_COMMANDS,
                                              .poolSizeCount = 1,
                                              .pPoolSizes = &buffers};
    VkFenceCreateInfo fence = {.sType = VK_STRUCTURE_TYPE_FENCE_CREATE_INFO};
    return ok(stream, vkAllocateCommandBuffers(device, &commands, &s->commands)) &&
           ok(stream, vkCreateDescriptorPool(device, &descriptors, NULL, &s->descriptors)) &&
           ok(stream, vkCreateFence(device, &fence, NULL, &s->fence));
}

gk_status gk_vk_stream_create(gk_vk_pool *host, int depth, gk_vk_stream **out, gk_error *err) {
    gk_vk_table receipts;
    GK_TRY(gk_vk_table_create(host, (uint64_t)depth, sizeof(uint32_t), "a receipt", &receipts, err));
    gk_vk_stream *stream = *out = GK_NEW(host->arena, gk_vk_stream, 1);
    slot *slots = GK_NEW(host->arena, slot, (size_t)depth);
    if (!stream || !slots)
        return gk_fail_memory(err);
    *stream = (gk_vk_stream){.device = host->device, .slots = slots, .depth = depth};
    if (!gk_arena_defer(host->arena, destroy_stream, stream))
        return gk_fail_memory(err);
    VkCommandPoolCreateInfo info = {.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                                    .flags = VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT,
                                    .queueFamilyIndex = host->device->queue_family};
    bool going = ok(stream, vkCreateCommandPool(host->device->handle, &info, NULL, &stream->pool));
    for (int i = 0; i < depth && going; i++) {
        slots[i].receipt = gk_vk_rows(&receipts, (uint64_t)i, 1);
        going = create_slot(stream, &slots[i]);
    }
    return gk_vk_check(host->device, stream->result, "create command buffers", err);
}
