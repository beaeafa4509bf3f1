/* The arithmetic of the CPU back end. The source in kernels/ is compiled once per instruction set, by the isa_*.c
 * files, and each exports one table. Kernels know nothing of threads and allocate nothing. */
#ifndef GK_RUNTIME_CPU_KERNELS_H
#define GK_RUNTIME_CPU_KERNELS_H

#include "runtime/reference/reference.h"

enum {
    GK_CPU_ROW_GROUP = 32,   /* Matrix rows, cached positions and cached head sizes come in multiples of this. */
    GK_CPU_STRIP = 64,       /* The most rows in one product with a batch. */
    GK_CPU_LONG_STRIP = 768, /* The most rows in one product with a single token. */
    GK_CPU_TOKEN_GROUP = 12, /* Inputs and outputs of products have room for a multiple of this many tokens. */
    GK_CPU_KEY_BLOCK = 256,  /* Positions that attention scores at a time. */
};

static inline int64_t gk_ceil_div(int64_t n, int64_t unit) {
    return (n + unit - 1) / unit;
}

static inline int64_t gk_round_up(int64_t n, int64_t unit) {
    return gk_ceil_div(n, unit) * unit;
}

/* The rows of a batch in the form that one type of weights wants. */
typedef struct gk_cpu_input {
    const gk_type *type;
    void *data;
    int64_t cols;
    int tokens;
} gk_cpu_input;

typedef struct gk_cpu_product {
    size_t (*input_size)(int64_t cols); /* In bytes, for each token. */
    void (*encode)(const gk_cpu_input *input, int token, const float *row);
    /* out[token * GK_CPU_STRIP + r] = row r of `weights` · the token's input. */
    void (*multiply)(const gk_cpu_input *input, const uint8_t *weights, int rows, float *out);
} gk_cpu_product;

/* One head's keys or values: F16, or with `scales`, signed bytes. */
typedef struct gk_cpu_plane {
    uint8_t *data;
    uint16_t *scales; /* [dimension / GK_CACHE_BLOCK][position] */
} gk_cpu_plane;

/* One head's cache. Both planes are cut into panels of gk_cpu_kernels.panel columns, the way products read them. */
typedef struct gk_cpu_cache {
    gk_cpu_plane keys;   /* [position / panel][dimension][position % panel] */
    gk_cpu_plane values; /* [dimension / panel][position][dimension % panel] */
    int capacity;        /* Position p is at p % capacity. If that can wrap, it is a multiple of GK_CPU_KEY_BLOCK. */
    int head_size, value_size;
    float softcap;
} gk_cpu_cache;

/* One head of one token, and its softmax so far: the answer is out / sum. */
typedef struct gk_cpu_query {
    _Alignas(64) float q[GK_MAX_HEAD_SIZE];
    float out[GK_MAX_HEAD_SIZE];
    float max, sum, slope;
    int first, position; /* The first and last that it sees. */
} gk_cpu_query;

/* One head's part in a SCAN, for consecutive tokens. */
typedef struct gk_cpu_scan {
    float *state; /* [column / panel][key dimension][column % panel] */
    const float *queries, *keys, *values;
    float *results;
    int64_t stride, result_stride; /* From one token to the next. */
    const gk_scan_rates *rates;
    int tokens;
    float skip;
} gk_cpu_scan;

typedef struct gk_cpu_kernels {
    int panel;
    const gk_cpu_product *products[GK_TYPE_ID_END];
    const gk_cpu_product *decoded; /* For any other type: its decoder, and then floats. */

    /* In scale and norm, `dst` may be `src`. */
    void (*scale)(const float *src, float factor, float *dst, int count);
    void (*norm)(const gk_norm *norm, const float *src, float *dst, int64_t count);
    /* Turns one token's products, with their biases, into part of its output row. */
    void (*finish)(const gk_linear_step *step, const float *const product[2], const float *const bias[2], float *dst,
                   int count);
    /* Takes in positions first to end - 1. `first` is a multiple of GK_CPU_KEY_BLOCK; queries are in position order. */
    void (*attend)(const gk_cpu_cache *cache, int first, int end, gk_cpu_query *queries, int count);
    /* One piece of a MAP, after its norm. `dst` may be `src`. */
    void (*map)(const gk_map_step *step, const float *src, const float *gate, float *dst);
    void (*mix)(const gk_mix_step *step, const float *routes, const float *parts, float *dst);
    /* One token's channels from `first` to `end` - 1. */
    void (*convolve)(const gk_convolve_step *step, float *history, float *x, int64_t first, int64_t end);
    void (*scan)(const gk_scan_step *step, const gk_cpu_scan *head);
    float (*log_sum_exp)(const float *row, int64_t count);
} gk_cpu_kernels;

static inline const gk_cpu_product *gk_cpu_product_for(const gk_cpu_kernels *kernels, const gk_type *type) {
    return kernels->products[type->id] ? kernels->products[type->id] : kernels->decoded;
}

_Static_assert(GK_RING_MULTIPLE % GK_CPU_KEY_BLOCK == 0, "a block of keys never wraps");

extern const gk_cpu_kernels gk_cpu_portable, gk_cpu_avx2, gk_cpu_avxvnni, gk_cpu_avx512, gk_cpu_neon;

#endif
