/* What the host and the shaders agree on. It is compiled both as C and as GLSL.
 *
 * Only the shaders whose names end in _dot or _cooperative ask for more than core Vulkan 1.1, and each has a twin that
 * does not. Specialization constant 0 is the workgroup size. Outside the cooperative shaders none may size an array,
 * which Metal cannot do. A stride or an offset counts elements of the array that it indexes. */
#ifndef GK_RUNTIME_VULKAN_SHADERS_INTERFACE_H
#define GK_RUNTIME_VULKAN_SHADERS_INTERFACE_H

#ifdef VULKAN
#extension GL_EXT_control_flow_attributes : require
#define uint32_t uint
layout(local_size_x_id = 0) in;
layout(constant_id = 15) const uint THREADS = 1; /* The same, in a form that constant expressions may use. */
#else
#include <stdint.h>
#endif

#define GK_VK_MAX_THREADS 512u /* In a workgroup. */

#define GK_VK_PANEL 16u /* Rows of weights that are interleaved. */
#define GK_VK_UNIT 64u  /* Weights of a row that a thread loads at once, and decodes in four groups. */

/* Chunks of 16 bytes in which matvec and matvec_dot keep inputs. */
#define GK_VK_MATVEC_ROOM 512u
#define GK_VK_MATVEC_DOT_ROOM 1024u

/* A matmul workgroup is a grid of threads, each of which sums a square of rows by tokens. */
#define GK_VK_ROW_LANES 16u
#define GK_VK_TOKEN_LANES 8u

#define GK_VK_KEY_TILE 64u
#define GK_VK_COOPERATIVE_KEYS 32u /* What attend_cooperative takes of a tile at a time. */
#define GK_VK_MAX_HEAD 640u
#define GK_VK_ATTEND_ROOM 5u    /* Quads of queries, key and value that attention holds, for each of its threads. */
#define GK_VK_NO_SCORE (-1e30f) /* Finite, so that the difference of two is 0. */

#define GK_VK_MAX_EXPERTS 1024u
#define GK_VK_MAX_TAPS 4u
#define GK_VK_SCAN_THREADS 128u
#define GK_VK_SCAN_SHARE 32u /* Numbers of a column of the state that a thread keeps. */
#define GK_VK_MAX_SCAN_KEY 256u

/* As gk_norm_kind. */
#define GK_VK_NORM_NONE 0u
#define GK_VK_NORM_RMS 1u
#define GK_VK_NORM_LAYER 2u

/* As gk_activation. */
#define GK_VK_IDENTITY 0u
#define GK_VK_GELU 2u
#define GK_VK_SIGMOID 3u
#define GK_VK_SOFTPLUS 4u
#define GK_VK_RELU_SQUARED 5u
#define GK_VK_CLAMPED_SILU 6u

#define GK_VK_STORE 0u
#define GK_VK_ADD 1u
#define GK_VK_ACTIVATE 2u
#define GK_VK_GATE_PAIRS 3u  /* Even rows gate the odd ones. */
#define GK_VK_GATE_STORED 4u /* The output already holds the activation that gates the product. */

#define GK_VK_NO_STACK 0u
#define GK_VK_IN_ORDER 1u
#define GK_VK_ROUTED 2u

/* For embed, matvec, prepare, sort and matmul. A job is one use of a stack by one token. */
struct gk_vk_matrix_args {
    uint32_t first_bound, bound; /* Panels, counted through the whole stack. */
    uint32_t first_panel;        /* Where in a matrix the workgroups begin. */
    uint32_t panel_stride, matrix_panels, rows, cols;
    uint32_t affine_at; /* Where a panel has each row's scale and bias, or 0. */
    uint32_t stack, matrices, uses, tokens, routes_stride;
    uint32_t tile_jobs, tiles; /* The most jobs in a tile, and the most tiles that there can be. */
    uint32_t in_stride, in_use_stride, prepared_stride, prepared_use_stride, out_stride, out_use_stride, out_at;
    uint32_t norm, norm_has_bias, finish, activation, first_token;
    float eps, scale, clamp, softcap;
};

/* For append and attend. The constants are the gain and bias for queries, the same for keys, then each head's ALiBi
 * slope and sink, and then the RoPE tables. */
struct gk_vk_attend_args {
    uint32_t first_token, tokens;
    uint32_t tokens_ahead; /* From the first token to the end of the segment if all see that far, or else 0. */
    uint32_t group, first_kv_head, cache_stride, slots, window, splits;
    uint32_t qkv_stride, query_stride, keys_at, values_at, out_stride;
    uint32_t rope_pairs, rope_halves, rope_at, trained_length, q_norm, k_norm;
    float q_eps, k_eps, rope_gain, scale, temperature, softcap;
};

struct gk_vk_span {
    uint32_t first, piece_stride, row_stride;
};

struct gk_vk_map_args {
#ifdef VULKAN
    gk_vk_span from, gate, to;
#else
    struct gk_vk_span from, gate, to;
#endif
    uint32_t width, gate_width, norm, gain_stride, bias_at, activation, adds;
    float eps, scale;
};

struct gk_vk_route_args {
    uint32_t experts, used, groups, groups_used, sigmoid, normed, in_stride, out_stride;
    float scale;
};

struct gk_vk_mix_args {
    uint32_t width, routes_stride, in_stride, out_stride, adds;
    float scale;
};

struct gk_vk_convolve_args {
    uint32_t first_token, tokens, stride, first, channels, taps, activation;
};

struct gk_vk_scan_args {
    uint32_t first_token, tokens, in_stride, out_stride, state_stride;
    uint32_t first_head, heads, key_heads, key_size, value_size, grouped, is_delta;
    uint32_t queries, keys, values, times, betas;
    float scale;
};

struct gk_vk_score_args {
    uint32_t width, stride;
};

#endif
