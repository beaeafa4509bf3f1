/* The embedded shaders, and the pipelines that are made of them as programs ask. */
#ifndef GK_RUNTIME_VULKAN_KERNELS_H
#define GK_RUNTIME_VULKAN_KERNELS_H

#include "runtime/vulkan/device.h"
#include "runtime/vulkan/shaders/interface.h"

/* All kernels share one layout: this many storage buffers, and push constants. */
enum { GK_VK_BINDINGS = 5 };

typedef union gk_vk_args {
    struct gk_vk_matrix_args matrix;
    struct gk_vk_norm_args norm;
    struct gk_vk_attend_args attend;
    struct gk_vk_score_args score;
} gk_vk_args;

typedef enum gk_vk_shader {
    GK_VK_EMBED,
    GK_VK_NORM,
    GK_VK_MATVEC,
    GK_VK_MATMUL4,
    GK_VK_MATMUL8,
    GK_VK_APPEND,
    GK_VK_ATTEND,
    GK_VK_MERGE,
    GK_VK_SCORE,
} gk_vk_shader;

typedef struct gk_vk_kernel {
    gk_vk_shader shader;
    uint32_t constants[2]; /* Threads in a workgroup, then the shader's own specialization constant. */
} gk_vk_kernel;

/* One to a device. */
typedef struct gk_vk_kernels {
    VkDescriptorSetLayout bindings;
    VkPipelineLayout layout;
    VkPipelineCache cache;
    uint64_t saved_hash; /* Of what the cache's file holds. */
    struct gk_vk_made *made;
} gk_vk_kernels;

/* Sets device->kernels, if no earlier call has. */
gk_status gk_vk_kernels_open(gk_vk_device *device, gk_error *err);

/* The pipeline lasts as long as the device. */
gk_status gk_vk_pipeline(gk_vk_device *device, gk_vk_kernel kernel, VkPipeline *out, gk_error *err);

/* Keeps the pipelines made so far for the next process. Failing to costs only time, so it is not an error. */
void gk_vk_kernels_save(gk_vk_device *device);

#endif
