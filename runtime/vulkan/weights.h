/* A program on the device: each step's weights and constants. */
#ifndef GK_RUNTIME_VULKAN_WEIGHTS_H
#define GK_RUNTIME_VULKAN_WEIGHTS_H

#include "runtime/vulkan/kernels.h"
#include "runtime/vulkan/memory.h"
#include "runtime/vulkan/panels.h"

typedef struct gk_vk_product {
    gk_vk_bundle bundle;
    gk_vk_table panels;
    bool borrowed; /* The panels are an embedding's. */
    uint32_t finish, out_at;
} gk_vk_product;

typedef struct gk_vk_step {
    gk_vk_product products[3];
    int product_count;
    gk_vk_view constants;
} gk_vk_step;

typedef struct gk_vk_weights {
    gk_arena arena;
    gk_vk_pool pool;
    const gk_program *program;
    gk_vk_step *steps;
    gk_vk_view codebooks[GK_TYPE_ID_END];
} gk_vk_weights;

/* Fills a zeroed *weights; freeing its arena undoes that, also after a failure. */
gk_status gk_vk_weights_load(gk_vk_weights *weights, gk_vk_device *device, const gk_program *program, gk_error *err);

/* Works out weights->pool.bytes as gk_vk_weights_load would, and loads nothing. */
gk_status gk_vk_weights_count(gk_vk_weights *weights, gk_vk_device *device, const gk_program *program, gk_error *err);

/* A step's vectors, in the order that its shader takes them. Fills zeroed `dst` unless it is NULL, and counts them. */
uint64_t gk_vk_constants(const gk_step *step, float *dst);

/* Where some of those begin. */
static inline uint64_t gk_vk_map_bias_at(const gk_map_step *step) {
    return (uint64_t)((step->count - 1) * step->gain_stride + step->width);
}

static inline uint64_t gk_vk_rope_at(const gk_attend_step *step, bool is_long) {
    return 4 * (uint64_t)step->head_size + 2 * (uint64_t)step->heads + (is_long ? (uint64_t)step->rope_pairs : 0);
}

/* Fills the tables that were laid out. */
gk_status gk_vk_upload(const gk_vk_weights *weights, gk_error *err);

#endif
