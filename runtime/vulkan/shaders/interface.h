/* What the host and the shaders agree on. It is compiled both as C and as GLSL.
 *
 * The shaders ask for nothing beyond core Vulkan 1.1: no subgroup operations, and no 8- or 16-bit types.
 * Specialization constant 0 is the workgroup size, and 1 is each kernel's own. Neither may size an array, which Metal
 * cannot do. A stride or an offset counts elements of the array that it indexes. */
#ifndef GK_RUNTIME_VULKAN_SHADERS_INTERFACE_H
#define GK_RUNTIME_VULKAN_SHADERS_INTERFACE_H

#ifdef VULKAN
#extension GL_EXT_control_flow_attributes : require
#define uint32_t uint
layout(local_size_x_id = 0) in;
#else
#include <stdint.h>
#endif

#define GK_VK_MAX_THREADS 256u /* In a workgroup. */

#define GK_VK_RUN 32u   /* Weights decoded at once. Rows of weights and of floats are padded to this with zeros. */
#define GK_VK_PANEL 16u /* Rows of weights that are interleaved, 16 bytes at a time. */

/* A matmul workgroup is a grid of threads, each of which sums a square of rows by tokens. */
#define GK_VK_ROW_LANES 16u
#define GK_VK_TOKEN_LANES 8u

/* A team of threads attends for four queries at once, a tile of keys at a time. */
#define GK_VK_TEAM 32u
#define GK_VK_TEAMS 4u /* A workgroup has this many, or one. */
#define GK_VK_TEAM_QUERIES 4u
#define GK_VK_KEY_TILE 128u
#define GK_VK_MAX_HEAD 256u

/* The words of token_info, which is what the host tells the device about one token of a batch. */
#define GK_VK_INFO_TOKEN 0u
#define GK_VK_INFO_POSITION 1u
#define GK_VK_INFO_ROTATIONS 2u /* The cosine and sine for each rotated pair. */

/* An attention step's constants: gain and bias for queries, the same for keys, then each head's ALiBi slope. */
#define GK_VK_KEY_NORM_AT (2u * GK_VK_MAX_HEAD)
#define GK_VK_SLOPES_AT (4u * GK_VK_MAX_HEAD)

#define GK_VK_NORM_NONE 0u
#define GK_VK_NORM_RMS 1u
#define GK_VK_NORM_LAYER 2u

#define GK_VK_STORE 0u
#define GK_VK_ADD 1u
#define GK_VK_GELU 2u
#define GK_VK_GATE_PAIRS 3u  /* Even rows gate the odd ones. */
#define GK_VK_GATE_STORED 4u /* What the output already holds gates the product. */

/* For embed, matvec and matmul. */
struct gk_vk_matrix_args {
    uint32_t first_row, rows; /* The part of the matrix that is bound. */
    uint32_t cols, panel_stride;
    uint32_t rest_at; /* The chunk of a row at which the rests of its blocks begin. */
    uint32_t tokens, in_stride, out_stride, out_at;
    uint32_t finish;
    float limit;
};

struct gk_vk_norm_args {
    uint32_t kind, width, in_stride, out_stride;
    float eps;
};

/* For append, attend and merge. */
struct gk_vk_attend_args {
    uint32_t tokens, heads, kv_heads, head_size;
    uint32_t first_kv_head; /* Of those whose caches are bound. */
    uint32_t values_at;     /* In chunks, as is cache_stride. */
    uint32_t cache_stride, info_stride, query_stride, qkv_stride, partial_stride, out_stride;
    uint32_t splits, span; /* The context is attended to in `splits` stretches of `span` keys. */
    uint32_t rope_pairs, rope_halves;
    uint32_t q_norm, k_norm;
    float q_eps, k_eps, scale;
};

struct gk_vk_score_args {
    uint32_t width, stride;
};

#endif
