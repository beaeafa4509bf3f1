/* What a back end does. A model lowers to a flat program of three kinds of step over five buffers, so no back end
 * knows a model's name. The scalar back end defines the answer.
 *
 * A buffer has one row of floats per token of the batch. Only RESIDUAL is live from one layer to the next, so a
 * program can be cut there and its pieces given to different back ends. */
#ifndef GK_RUNTIME_BACKEND_H
#define GK_RUNTIME_BACKEND_H

#include "base/error.h"
#include "format/types.h"
#include "ggkit_run.h"

#define GK_BACKEND_ABI 1
#define GK_MAX_HEAD_SIZE 256

typedef enum gk_buffer {
    GK_BUF_RESIDUAL,
    GK_BUF_QKV, /* All query heads, then key heads, then value heads. */
    GK_BUF_ATTN,
    GK_BUF_HIDDEN,
    GK_BUF_LOGITS, /* Its row 0 belongs to the batch's first_output. */
    GK_BUF_COUNT,
} gk_buffer;

typedef struct gk_matrix {
    gk_str name;
    const gk_type *type; /* Compare ids, not pointers: a plug-in has its own table. */
    int64_t rows, cols;  /* Any positive numbers, with cols a multiple of the block length. */
    const void *data;    /* Aligned to 32 bytes. Nothing past its end may be read. */
    const float *bias;   /* One per row, or NULL. */
} gk_matrix;

typedef enum gk_norm_kind { GK_NORM_NONE, GK_NORM_RMS, GK_NORM_LAYER } gk_norm_kind;

typedef struct gk_norm {
    gk_norm_kind kind;
    float eps;
    const float *gain, *bias; /* `bias` may be NULL. */
} gk_norm;

/* RESIDUAL = the token's row, plus the position's row if positions.data is set. */
typedef struct gk_embed_step {
    gk_matrix tokens, positions;
} gk_embed_step;

typedef enum gk_finish {
    GK_FINISH_STORE, /* The products of 1 to 3 matrices, side by side; limited to ±clamp if that is positive. */
    GK_FINISH_ADD,   /* output += the product of one matrix. */
    GK_FINISH_GELU,  /* The tanh form, of one matrix's product. */
    GK_FINISH_GATE,  /* SiLU(first product) * second product. */
} gk_finish;

/* output = finish(matrix · norm(input) + bias). The input buffer is unchanged and is never the output. */
typedef struct gk_linear_step {
    gk_buffer input, output;
    gk_norm norm;
    int matrix_count;
    gk_matrix matrix[3]; /* Their types may differ. */
    gk_finish finish;
    float clamp;
    bool outputs_only; /* Only the batch's output tokens need this step. Always so for LOGITS. */
} gk_linear_step;

typedef enum gk_rope { GK_ROPE_NONE, GK_ROPE_ADJACENT, GK_ROPE_HALVES } gk_rope;

/* QKV to ATTN: norm each query and key head, rotate them, append keys and values to this step's own cache, then
 * attend causally. Query head h reads cache head h / (heads / kv_heads). It may overwrite QKV. */
typedef struct gk_attend_step {
    int heads, kv_heads;
    int head_size; /* Even, and at most GK_MAX_HEAD_SIZE. */
    gk_norm q_norm, k_norm;
    gk_rope rope;
    int rope_pairs;         /* Pair i is (2i, 2i+1), or (i, i + rope_pairs). The rest of the head stays. */
    const float *rope_freq; /* Pair i rotates by position * rope_freq[i]. One table serves all layers. */
    const float *alibi;     /* If set, head h's score loses alibi[h] * (query position - key position). */
    float scale;            /* Multiplies q·k. */
} gk_attend_step;

typedef enum gk_step_kind { GK_STEP_EMBED, GK_STEP_LINEAR, GK_STEP_ATTEND } gk_step_kind;

typedef struct gk_step {
    gk_step_kind kind;
    int layer; /* -1 before the first; the layer count after the last. */
    union {
        gk_embed_step embed;
        gk_linear_step linear;
        gk_attend_step attend;
    };
} gk_step;

/* It outlives the weights loaded from it, as does all that it points to. */
typedef struct gk_program {
    const gk_step *steps;
    int step_count;
    int64_t width[GK_BUF_COUNT]; /* Floats in a row; exactly what the steps read and write. 0 if unused. */
} gk_program;

typedef struct gk_capacity {
    int context; /* Positions in each cache. */
    int batch;   /* Rows of each buffer but LOGITS. */
    int outputs; /* Rows of LOGITS. */
    int threads;
} gk_capacity;

/* Consecutive tokens of one sequence, already checked against the capacity and the vocabulary. The cache holds
 * positions below `position`; what it held from there on is overwritten. */
typedef struct gk_batch {
    const int32_t *tokens;
    int count, position;
    /* The tokens for outputs_only steps; output_count may be 0. It exceeds capacity.outputs only if the steps stop
     * short of LOGITS, which the caller then fills a slice at a time by running that step alone. */
    int first_output, output_count;
    int first_step, end_step;
} gk_batch;

typedef struct gk_backend {
    uint32_t abi;
    const char *name;
    int batch; /* The batch size that it does best with. */

    /* Fills at most `capacity` entries and returns how many. With none, it says why in `err`. */
    int (*list_devices)(gk_device *devices, int capacity, gk_error *err);

    /* Device memory for the weights and one session, without allocating any. NULL if it uses the host's. */
    uint64_t (*memory_needed)(int device, const gk_program *program, const gk_capacity *capacity);

    /* Refuses by name what it cannot do. Weights are immutable, and sessions in any threads may share them. */
    gk_status (*load)(int device, const gk_program *program, void **weights, gk_error *err);
    void (*unload)(void *weights);

    /* Allocates the caches, buffers and scratch space. */
    gk_status (*prepare)(void *weights, const gk_capacity *capacity, void **session, gk_error *err);
    void (*release)(void *session);

    /* Allocates nothing. It may return before the device finishes; a failure then comes from a later call. */
    gk_status (*run)(void *session, const gk_batch *batch, gk_error *err);

    /* Copy whole rows, packed. Buffers keep their contents between calls. Reading 0 rows just waits for the device. */
    gk_status (*read)(void *session, gk_buffer buffer, int first_row, int count, float *dst, gk_error *err);
    gk_status (*write)(void *session, gk_buffer buffer, int first_row, int count, const float *src, gk_error *err);

    /* loss[i] = -log softmax(LOGITS row i)[targets[i]]. If NULL, the caller reads the rows and works it out. */
    gk_status (*score)(void *session, const int32_t *targets, int count, float *loss, gk_error *err);
} gk_backend;

extern const gk_backend gk_scalar_backend, gk_cpu_backend;

/* The one symbol that a plug-in (ggkit-cuda.so, ggkit-vulkan.so) exports. */
GK_API const gk_backend *gk_plugin_backend(void);

#endif
