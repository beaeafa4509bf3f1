/* Preloaded by tests/cli/test_vulkan.py between the plug-in and the Vulkan loader. It fills new memory with NaNs, since
 * a software device's is kindly zeroed; reports at exit what the plug-in did; and injects the fault that the
 * environment names:
 *
 *   SPY_LOSE=N        submission N reports a lost device
 *   SPY_DROP=N        submission N does nothing, and its fence says all is well
 *   SPY_SKIP=N        dispatch N is left out
 *   SPY_NO_MEMORY=N   allocation N fails
 *   SPY_NO_BARRIERS=1 barriers are left out */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <vulkan/vulkan.h>

#define REAL(name) ((PFN_##name)dlsym(dlopen("libvulkan.so.1", RTLD_NOW), #name))

static unsigned long submissions, recordings, allocations, live, allocated, largest, copied, cached;
static unsigned long dispatches, cooperative, opened, still_open;

static unsigned long setting(const char *name) {
    const char *text = getenv(name);
    return text ? strtoul(text, NULL, 10) : 0;
}

VkResult vkQueueSubmit(VkQueue queue, uint32_t count, const VkSubmitInfo *infos, VkFence fence) {
    if (++submissions == setting("SPY_LOSE"))
        return VK_ERROR_DEVICE_LOST;
    return REAL(vkQueueSubmit)(queue, submissions == setting("SPY_DROP") ? 0 : count, infos, fence);
}

VkResult vkBeginCommandBuffer(VkCommandBuffer commands, const VkCommandBufferBeginInfo *info) {
    recordings++;
    return REAL(vkBeginCommandBuffer)(commands, info);
}

VkResult vkAllocateMemory(VkDevice device, const VkMemoryAllocateInfo *info, const VkAllocationCallbacks *allocator,
                          VkDeviceMemory *memory) {
    if (++allocations == setting("SPY_NO_MEMORY"))
        return VK_ERROR_OUT_OF_DEVICE_MEMORY;
    void *data;
    if (REAL(vkAllocateMemory)(device, info, allocator, memory) != VK_SUCCESS ||
        REAL(vkMapMemory)(device, *memory, 0, VK_WHOLE_SIZE, 0, &data) != VK_SUCCESS)
        abort();
    memset(data, 0xff, info->allocationSize);
    REAL(vkUnmapMemory)(device, *memory);
    live++;
    allocated += info->allocationSize;
    largest = info->allocationSize > largest ? info->allocationSize : largest;
    return VK_SUCCESS;
}

void vkFreeMemory(VkDevice device, VkDeviceMemory memory, const VkAllocationCallbacks *allocator) {
    live -= memory != VK_NULL_HANDLE;
    REAL(vkFreeMemory)(device, memory, allocator);
}

void vkCmdDispatch(VkCommandBuffer commands, uint32_t x, uint32_t y, uint32_t z) {
    if (++dispatches != setting("SPY_SKIP"))
        REAL(vkCmdDispatch)(commands, x, y, z);
}

void vkCmdCopyBuffer(VkCommandBuffer commands, VkBuffer src, VkBuffer dst, uint32_t count, const VkBufferCopy *spans) {
    copied += spans->size;
    REAL(vkCmdCopyBuffer)(commands, src, dst, count, spans);
}

void vkCmdPipelineBarrier(VkCommandBuffer commands, VkPipelineStageFlags before, VkPipelineStageFlags after,
                          VkDependencyFlags flags, uint32_t count, const VkMemoryBarrier *barriers,
                          uint32_t buffer_count, const VkBufferMemoryBarrier *buffers, uint32_t image_count,
                          const VkImageMemoryBarrier *images) {
    PFN_vkCmdPipelineBarrier real = REAL(vkCmdPipelineBarrier);
    if (!setting("SPY_NO_BARRIERS"))
        real(commands, before, after, flags, count, barriers, buffer_count, buffers, image_count, images);
}

VkResult vkCreatePipelineCache(VkDevice device, const VkPipelineCacheCreateInfo *info,
                               const VkAllocationCallbacks *allocator, VkPipelineCache *cache) {
    cached = info->initialDataSize;
    return REAL(vkCreatePipelineCache)(device, info, allocator, cache);
}

VkResult vkCreateComputePipelines(VkDevice device, VkPipelineCache cache, uint32_t count,
                                  const VkComputePipelineCreateInfo *infos, const VkAllocationCallbacks *allocator,
                                  VkPipeline *pipelines) {
    cooperative += infos->stage.flags != 0; /* No other asks for full subgroups. */
    return REAL(vkCreateComputePipelines)(device, cache, count, infos, allocator, pipelines);
}

VkResult vkCreateInstance(const VkInstanceCreateInfo *info, const VkAllocationCallbacks *allocator,
                          VkInstance *instance) {
    VkResult result = REAL(vkCreateInstance)(info, allocator, instance);
    still_open += result == VK_SUCCESS;
    return result;
}

void vkDestroyInstance(VkInstance instance, const VkAllocationCallbacks *allocator) {
    still_open -= instance != VK_NULL_HANDLE;
    REAL(vkDestroyInstance)(instance, allocator);
}

VkResult vkCreateDevice(VkPhysicalDevice physical, const VkDeviceCreateInfo *info,
                        const VkAllocationCallbacks *allocator, VkDevice *device) {
    opened++, still_open++;
    return REAL(vkCreateDevice)(physical, info, allocator, device);
}

void vkDestroyDevice(VkDevice device, const VkAllocationCallbacks *allocator) {
    still_open--;
    REAL(vkDestroyDevice)(device, allocator);
}

__attribute__((destructor)) static void report(void) {
    fprintf(stderr,
            "spy: submissions=%lu recordings=%lu allocations=%lu live=%lu allocated=%lu largest=%lu copied=%lu "
            "cached=%lu dispatches=%lu cooperative=%lu opened=%lu still_open=%lu\n",
            submissions, recordings, allocations, live, allocated, largest, copied, cached, dispatches, cooperative,
            opened, still_open);
}
