/* Vulkan devices. Each is open only while weights are on it, and the instance only while it lists them or one is open.
 */
#ifndef GK_RUNTIME_VULKAN_DEVICE_H
#define GK_RUNTIME_VULKAN_DEVICE_H

#include <pthread.h>
#include <stdatomic.h>
#include <vulkan/vulkan.h>

#include "base/arena.h"
#include "runtime/backend.h"

/* What the device allows, or less if GGKIT_VULKAN_LIMITS says so. docs/vulkan.md lists them. */
typedef struct gk_vk_limits {
    uint64_t buffer; /* Bytes in one allocation and in one binding. */
    uint64_t shared, threads;
    uint64_t work; /* Multiplications in one submission. */
    uint64_t memory;
    uint64_t unified;       /* 1 if the host can write straight into the device's memory. */
    uint64_t dot, matrices; /* 1 if it has fast products of bytes, and cooperative matrices. */
} gk_vk_limits;

typedef struct gk_vk_device {
    char name[32];
    uint32_t index; /* In the instance's list. */
    VkPhysicalDeviceProperties properties;
    VkPhysicalDeviceMemoryProperties memory;
    uint32_t queue_family;
    gk_vk_limits limits;
    bool is_mobile;
    uint32_t processors;            /* A guess if the driver does not say, and 0 for software. */
    uint32_t matrix_side, subgroup; /* With cooperative matrices. */

    pthread_mutex_t lock; /* For the queue and the kernels. */
    int users;
    VkDevice handle;
    VkQueue queue;
    struct gk_vk_kernels *kernels;
    atomic_bool lost;
} gk_vk_device;

int gk_vk_list_devices(gk_device *list, int capacity, gk_error *err);

/* `index` is one that gk_vk_list_devices gave. */
gk_vk_device *gk_vk_device_at(int index);

/* It stays open until `arena` is freed. */
gk_status gk_vk_open(gk_vk_device *device, gk_arena *arena, gk_error *err);

static inline bool gk_vk_is_software(const gk_vk_device *device) {
    return device->properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU;
}

typedef enum gk_vk_place { GK_VK_ON_DEVICE, GK_VK_ON_HOST } gk_vk_place;

/* The best of the memory types whose bits are set in `allowed`, or -1. */
int gk_vk_memory_type(const gk_vk_device *device, gk_vk_place place, uint32_t allowed);

/* Turns a result into an error that says "cannot ACTION". Once the device has been lost, every result is a failure. */
gk_status gk_vk_check(gk_vk_device *device, VkResult result, const char *action, gk_error *err);

#endif
