/* The embedded shaders, and the pipelines that are made of them as batches first ask. */
#ifndef GK_RUNTIME_VULKAN_KERNELS_H
#define GK_RUNTIME_VULKAN_KERNELS_H

#include "runtime/vulkan/device.h"
#include "runtime/vulkan/shaders/interface.h"

/* All kernels share one layout: this many storage buffers, and push constants. */
enum { GK_VK_BINDINGS = 7 };

typedef union gk_vk_args {
    struct gk_vk_matrix_args matrix;
    struct gk_vk_attend_args attend;
    struct gk_vk_map_args map;
    struct gk_vk_route_args route;
    struct gk_vk_mix_args mix;
    struct gk_vk_convolve_args convolve;
    struct gk_vk_scan_args scan;
    struct gk_vk_score_args score;
} gk_vk_args;

typedef enum gk_vk_shader {
    GK_VK_EMBED,
    GK_VK_MATVEC,
    GK_VK_MATVEC_DOT,
    GK_VK_PREPARE,
    GK_VK_SORT,
    GK_VK_MATMUL4,
    GK_VK_MATMUL8,
    GK_VK_MATMUL_COOPERATIVE,
    GK_VK_MAP,
    GK_VK_ROUTE,
    GK_VK_MIX,
    GK_VK_APPEND,
    GK_VK_ATTEND,
    GK_VK_ATTEND_SMALL,
    GK_VK_ATTEND_COOPERATIVE,
    GK_VK_CONVOLVE,
    GK_VK_SCAN,
    GK_VK_SCORE,
} gk_vk_shader;

typedef struct gk_vk_kernel {
    gk_vk_shader shader;
    uint32_t constants[13]; /* Threads in a workgroup, then the shader's own specialization constants. */
} gk_vk_kernel;

/* One to an open device. */
typedef struct gk_vk_kernels {
    VkDescriptorSetLayout bindings;
    VkPipelineLayout layout;
    VkPipelineCache cache;
    uint64_t saved_hash; /* Of what the cache's file holds. */
    bool has_news;       /* For that file. */
    struct gk_vk_made *made;
} gk_vk_kernels;

/* False if the build's compiler was too old for it. */
bool gk_vk_has_shader(gk_vk_shader shader);

/* A bit for each binding that the shader may write. */
unsigned gk_vk_written(gk_vk_shader shader);

/* Set and clear device->kernels. Destroying is safe after a failure to create. */
VkResult gk_vk_kernels_create(gk_vk_device *device);
void gk_vk_kernels_destroy(gk_vk_device *device);

/* The pipeline lasts until the device closes. */
VkResult gk_vk_pipeline(gk_vk_device *device, const gk_vk_kernel *kernel, VkPipeline *out);

/* Keeps the pipelines made so far for the next process. Failing to costs only time, so it is not an error. */
void gk_vk_kernels_save(gk_vk_device *device);

#endif
