/* What a device may have beyond core Vulkan 1.1, and the kernels use where it does. */
#ifndef GK_RUNTIME_VULKAN_EXTRAS_H
#define GK_RUNTIME_VULKAN_EXTRAS_H

#include "runtime/vulkan/device.h"

/* The extensions and the chain of features to create a device with. It points into itself. */
typedef struct gk_vk_extras {
    const char *names[8];
    uint32_t count;
    void *features;
    VkPhysicalDeviceShaderIntegerDotProductFeaturesKHR dot;
#ifdef VK_KHR_cooperative_matrix
    VkPhysicalDeviceCooperativeMatrixFeaturesKHR matrices;
    VkPhysicalDeviceVulkanMemoryModelFeatures memory_model;
    VkPhysicalDeviceShaderFloat16Int8Features halves;
    VkPhysicalDeviceSubgroupSizeControlFeatures subgroups;
#endif
} gk_vk_extras;

/* `physical` is NULL to ask about the instance. */
bool gk_vk_has_extension(VkPhysicalDevice physical, const char *name);

/* Sets the device's `dot` and `matrices` limits, the shape of its matrices, and its count of processors. */
void gk_vk_find_extras(VkInstance instance, VkPhysicalDevice physical, gk_vk_device *device);

/* Asks for what the device's limits allow. */
void gk_vk_enable_extras(const gk_vk_device *device, gk_vk_extras *extras);

#endif
