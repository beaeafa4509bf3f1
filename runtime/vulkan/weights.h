/* A program on the device: each step's weights, constants and pipelines. */
#ifndef GK_RUNTIME_VULKAN_WEIGHTS_H
#define GK_RUNTIME_VULKAN_WEIGHTS_H

#include "runtime/vulkan/kernels.h"
#include "runtime/vulkan/memory.h"
#include "runtime/vulkan/panels.h"

/* For so few tokens, it is faster to read the weights once for each than to fill a tile, and attention has so few
 * queries that it splits the context to keep the device busy. */
enum { GK_VK_FEW_TOKENS = 8 };

typedef struct gk_vk_product {
    gk_vk_stack stack;
    gk_vk_table panels, biases;
    bool borrowed; /* The panels are the token embedding's. */
    uint32_t finish, out_at;
    VkPipeline for_few, for_many; /* An embedding has only for_few. */
} gk_vk_product;

typedef struct gk_vk_step {
    gk_vk_product products[3];
    int product_count;
    gk_vk_table constants; /* A linear step's norm, or all of an attention step's. */
    VkPipeline norm, append, attend_one_team, attend, merge;
} gk_vk_step;

typedef struct gk_vk_weights {
    gk_arena arena;
    gk_vk_pool pool;
    const gk_program *program;
    gk_vk_step *steps;
    uint32_t square; /* matmul.glsl's SQUARE. */
    VkPipeline score;
} gk_vk_weights;

/* Fills a zeroed *weights; freeing its arena undoes that, also after a failure. */
gk_status gk_vk_weights_load(gk_vk_weights *weights, gk_vk_device *device, const gk_program *program, gk_error *err);

/* Works out weights->pool.bytes as gk_vk_weights_load would, and loads nothing. */
gk_status gk_vk_weights_count(gk_vk_weights *weights, gk_vk_device *device, const gk_program *program, gk_error *err);

/* Fills the tables that were laid out. */
gk_status gk_vk_upload(const gk_vk_weights *weights, gk_error *err);

#endif
