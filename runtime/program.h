/* A model lowers to a flat program of steps over a few buffers, so no back end knows a model's name. A field that is
 * 0 does nothing. runtime/reference/ defines each kind of step.
 *
 * A buffer has one row of floats per token of the batch. Few are live between layers or around experts, so a
 * program can be cut there and its pieces given to different back ends. */
#ifndef GK_RUNTIME_PROGRAM_H
#define GK_RUNTIME_PROGRAM_H

#include "base/cursor.h"
#include "base/error.h"
#include "format/limits.h"
#include "format/types.h"

typedef enum gk_buffer {
    GK_BUF_RESIDUAL,
    GK_BUF_QKV, /* What a mixer works on. For attention: all query heads, then key heads, then value heads. */
    GK_BUF_ATTN,
    GK_BUF_HIDDEN,
    GK_BUF_BRANCH, /* A branch's result, on its way through a norm. */
    GK_BUF_SIDE,
    GK_BUF_SCORES,
    GK_BUF_ROUTES, /* For each expert that a token uses, its number and its weight. */
    GK_BUF_EXPERTS,
    GK_BUF_PARTS,
    GK_BUF_LAYER_INPUTS,
    GK_BUF_LOW_RANK, /* Between an adapter's two factors. */
    GK_BUF_PRODUCTS, /* Adapted products, before their activation. */
    GK_BUF_LOGITS,   /* Its row 0 belongs to the batch's first_output. */
    GK_BUF_COUNT,
} gk_buffer;

/* Columns of a buffer: pieces that start at first, first + stride, and so on. */
typedef struct gk_span {
    gk_buffer buffer;
    int64_t first, stride;
} gk_span;

typedef struct gk_matrix {
    gk_str name;
    const gk_type *type; /* Compare ids, not pointers: a plug-in has its own table. */
    int64_t rows, cols;  /* Any positive numbers, with cols a multiple of the block length. */
    const void *data;    /* Nothing past its end may be read. */
    const float *bias;   /* One per row, or NULL. */
    const float *scale;  /* Multiplies the product before the bias is added, or NULL. */
    int64_t stride;      /* In a stack, the rows from one matrix to the next. Each has its own biases and scale. */
} gk_matrix;

typedef enum gk_norm_kind { GK_NORM_NONE, GK_NORM_RMS, GK_NORM_LAYER } gk_norm_kind;

typedef struct gk_norm {
    gk_norm_kind kind;
    float eps;
    const float *gain, *bias; /* `bias` may be NULL. */
} gk_norm;

typedef enum gk_activation {
    GK_IDENTITY,
    GK_SILU,
    GK_GELU, /* The tanh form. */
    GK_SIGMOID,
    GK_SOFTPLUS,
    GK_RELU_SQUARED,
    GK_CLAMPED_SILU, /* In a gate it also clamps the second product, and adds 1 to it. */
} gk_activation;

/* output = the token's row + the position's row, if positions.data is set, + bias. */
typedef struct gk_embed_step {
    gk_matrix tokens, positions;
    const float *bias;
    gk_buffer output;
} gk_embed_step;

typedef enum gk_finish {
    GK_FINISH_STORE,    /* The products of 1 to 3 matrices, side by side, limited by `clamp` or `softcap`. */
    GK_FINISH_ADD,      /* output += the product of one matrix, and the sum is limited likewise. */
    GK_FINISH_ACTIVATE, /* activation(the product of one matrix). */
    GK_FINISH_GATE,     /* activation(first product) * second product. */
} gk_finish;

/* Several matrices in the place of one, such as experts. Each token has `uses` products: with the matrices that
 * ROUTES names, or else with each in order. */
typedef struct gk_stack {
    int matrices, uses;
    bool routed;
    int64_t input_stride, output_stride; /* From one use to the next. */
} gk_stack;

/* output = finish(scale * (matrix · norm(input) + bias)). The input buffer is unchanged and is never the output. */
typedef struct gk_linear_step {
    gk_buffer input, output;
    gk_norm norm;
    int matrix_count;
    gk_matrix matrix[3]; /* Their types may differ. */
    gk_finish finish;
    gk_activation activation;
    float clamp, softcap, scale;
    int64_t output_first;
    gk_stack stack;
} gk_linear_step;

/* For each of `count` pieces: output = scale * norm(input) * activation(gate). The output may be the input. */
typedef struct gk_map_step {
    int count;
    int64_t width;
    gk_span input, output, gate;
    gk_norm norm;
    int64_t gain_stride; /* 0 if the pieces share their gains. */
    float scale;
    int64_t gate_width; /* `width`, or 1 for a value that serves a whole piece, or 0 for no gate. */
    gk_activation activation;
    bool add; /* To the output. */
} gk_map_step;

/* SCORES, the router's logits, to ROUTES. */
typedef struct gk_route_step {
    int experts, used;
    int groups, groups_used;
    bool sigmoid;      /* Otherwise softmax. */
    const float *bias; /* It sways the choice, but not the weights. */
    bool normed;
    float scale;
} gk_route_step;

/* output = scale * the sum of the pieces of PARTS, weighted by ROUTES. */
typedef struct gk_mix_step {
    int used;
    int64_t width;
    gk_buffer output;
    float scale;
    bool add;
} gk_mix_step;

typedef enum gk_rope { GK_ROPE_NONE, GK_ROPE_ADJACENT, GK_ROPE_HALVES } gk_rope;

/* QKV to ATTN: norm each query and key head, rotate them, append keys and values to the cache, then attend. Query
 * head h reads cache head h / (heads / kv_heads). It may overwrite queries, keys and values. */
typedef struct gk_attend_step {
    int heads, kv_heads;
    int head_size; /* Even, and at most GK_MAX_HEAD_SIZE. */
    gk_norm q_norm, k_norm;
    gk_rope rope;
    int rope_pairs;         /* Pair i is (2i, 2i+1), or (i, i + rope_pairs). The rest of the head stays. */
    const float *rope_freq; /* Pair i rotates by position * rope_freq[i]. */
    const float *alibi;     /* If set, head h's score loses alibi[h] * (query position - key position). */
    float scale;            /* Multiplies q·k. */

    int value_size;              /* If it is less than head_size. */
    int query_gap;               /* Columns after each query head that are not attention's. */
    float rope_gain;             /* Multiplies the pairs as they rotate. */
    const float *long_rope_freq; /* Replaces rope_freq in a context longer than trained_length. */
    int trained_length;
    float temperature; /* Queries grow by this times ln(1 + floor(position / trained_length)). */
    int window;        /* A query sees this many positions, its own included. */
    float softcap;
    const float *sinks; /* For each head, one more score in its softmax, which has no value. */
    bool bidirectional; /* A query sees its whole segment. */
    int cache_from;     /* It reads the cache of the step that is this many before it, and QKV has only queries. */
} gk_attend_step;

/* In place, for each of `channels` columns of QKV: a causal convolution over tokens, then the activation. */
typedef struct gk_convolve_step {
    int64_t first, channels;
    int taps;
    const float *kernel; /* [tap][channel], oldest first. */
    const float *bias;
    gk_activation activation;
} gk_convolve_step;

/* QKV to ATTN, through a state M of key_size by value_size for each head. With t = softplus(time + time_bias):
 *   the delta rule: M *= exp(decay * t);  M += key ⊗ sigmoid(beta) * (value - Mᵀ key);  result = scale * Mᵀ query
 *   Mamba-2:        M *= exp(decay * t);  M += key ⊗ t * value;                  result = Mᵀ query + skip * value */
typedef struct gk_scan_step {
    int heads, key_heads, key_size, value_size;
    bool grouped;                                /* Heads share a key head in runs; otherwise h has h % key_heads. */
    int64_t queries, keys, values, times, betas; /* Their first columns. */
    const float *decay, *time_bias;
    const float *skip; /* NULL for the delta rule. */
    float scale;
} gk_scan_step;

typedef enum gk_step_kind {
    GK_STEP_EMBED,
    GK_STEP_LINEAR,
    GK_STEP_MAP,
    GK_STEP_ROUTE,
    GK_STEP_MIX,
    GK_STEP_ATTEND, /* From here on, a token's result depends on other tokens. */
    GK_STEP_CONVOLVE,
    GK_STEP_SCAN,
    GK_STEP_KINDS,
} gk_step_kind;

typedef struct gk_step {
    gk_step_kind kind;
    int layer;         /* -1 before the first; the layer count after the last. */
    bool outputs_only; /* Only the batch's output tokens need this step. Always so for LOGITS. */
    union {
        gk_embed_step embed;
        gk_linear_step linear;
        gk_map_step map;
        gk_route_step route;
        gk_mix_step mix;
        gk_attend_step attend;
        gk_convolve_step convolve;
        gk_scan_step scan;
    };
} gk_step;

/* What a program may ask of a back end beyond the basics. Those are EMBED into RESIDUAL; LINEAR between whole rows,
 * with GELU or a SiLU gate; and causal ATTEND with one table for RoPE, and heads of up to GK_BASIC_HEAD_SIZE. */
typedef enum gk_feature {
    GK_FEATURE_RECURRENCE = 1 << 0,
    GK_FEATURE_STACKS = 1 << 1,
    GK_FEATURE_WINDOWS = 1 << 2,
    GK_FEATURE_MAPS = 1 << 3,
    GK_FEATURE_ATTENTION_FORMS = 1 << 4,
    GK_FEATURE_ROPE_TABLES = 1 << 5,
    GK_FEATURE_SCALES = 1 << 6,
    GK_FEATURE_ACTIVATIONS = 1 << 7,
    GK_FEATURE_SPANS = 1 << 8,
    GK_FEATURE_MORE_TYPES = 1 << 9,   /* Those beyond gk_type_is_basic. */
    GK_FEATURE_SEGMENTS = 1 << 10,    /* Asked for by a batch, not a program. */
    GK_FEATURE_Q8_CACHE = 1 << 11,    /* Asked for by a capacity. */
    GK_FEATURE_SAME_BITS = 1 << 12,   /* A token's results do not depend on the batch that it is in. */
    GK_FEATURE_RARE_SHAPES = 1 << 13, /* Past the GK_COMMON_ limits, or a product with an activation of a MAP's. */
    GK_ALL_FEATURES = (1 << 14) - 1,
} gk_feature;

/* The types that need no feature: F32, F16, BF16, Q4_0 to Q8_0, Q2_K to Q6_K, IQ4_NL and IQ4_XS. */
bool gk_type_is_basic(const gk_type *type);

enum {
    GK_BASIC_HEAD_SIZE = 256,
    GK_COMMON_VALUE_SIZE = 512,
    GK_COMMON_TAPS = 4,
    GK_COMMON_SCAN_KEY = 256,
    GK_COMMON_EXPERTS = 1024
};

/* It outlives the weights loaded from it, as does all that it points to. */
typedef struct gk_program {
    const gk_step *steps;
    int step_count;
    int64_t width[GK_BUF_COUNT]; /* Floats in a row; the most that the steps read and write. 0 if unused. */
    unsigned needs;              /* A set of gk_feature. */
} gk_program;

typedef struct gk_capacity {
    int context; /* Positions in each cache. */
    int batch;   /* Rows of each buffer but LOGITS. */
    int outputs; /* Rows of LOGITS. */
    int threads;
    bool q8_keys, q8_values; /* With GK_FEATURE_Q8_CACHE, they are cached as gk_round_for_cache has them. */
} gk_capacity;

/* What a step remembers of one sequence: `length` rows of `width` numbers. */
typedef struct gk_state {
    enum {
        GK_STATE_NONE,
        GK_STATE_CACHE,     /* A row for each position. */
        GK_STATE_RING,      /* Position p is in row p % length. */
        GK_STATE_RECURRENT, /* In F32. It starts from zeros at position 0, and cannot be rewound. */
    } kind;
    int64_t width, length;
} gk_state;

enum { GK_RING_MULTIPLE = 256, GK_CACHE_BLOCK = 32 };

gk_state gk_step_state(const gk_step *step, const gk_capacity *capacity);

/* The program made of these steps, with the buffer widths and features that they need. */
gk_program gk_program_of(const gk_step *steps, int count);

/* The first of the steps that turn RESIDUAL into LOGITS; the step count if there are none. */
int gk_logits_step(const gk_program *program);

/* The first of a set of features, in a user's words. */
const char *gk_feature_name(unsigned features);

/* Floats in the widest row of any buffer but LOGITS. */
int64_t gk_program_widest(const gk_program *program);

/* Floats that one use of the step writes. */
int64_t gk_linear_width(const gk_linear_step *step);

/* Whether a product's inputs deserve more than F16. Unquantized weights leave their rounding as the only error, and a
 * router can make a large one of it. */
bool gk_rounding_sways_routes(const gk_program *program, const gk_linear_step *step);

gk_buffer gk_step_output(const gk_step *step);

/* A bit for each buffer that it reads. */
unsigned gk_step_inputs(const gk_step *step);

/* For LINEAR and ATTEND. */
static inline gk_buffer gk_step_input(const gk_step *step) {
    return step->kind == GK_STEP_LINEAR ? step->linear.input : GK_BUF_QKV;
}

static inline const void *gk_matrix_row(const gk_matrix *matrix, int64_t row) {
    return (const char *)matrix->data + (uint64_t)row * gk_row_bytes(matrix->type, matrix->cols);
}

static inline void gk_decode_row(const gk_matrix *matrix, int64_t row, float *dst) {
    matrix->type->decode(gk_matrix_row(matrix, row), dst, matrix->cols);
}

static inline int gk_head_value_size(const gk_attend_step *step) {
    return step->value_size ? step->value_size : step->head_size;
}

/* The RoPE table for a context of this length. */
static inline const float *gk_rope_freq(const gk_attend_step *step, int context) {
    return step->long_rope_freq && context > step->trained_length ? step->long_rope_freq : step->rope_freq;
}

/* Where heads start in a row of QKV. */
static inline int64_t gk_query_column(const gk_attend_step *step, int head) {
    return (int64_t)head * (step->head_size + step->query_gap);
}

static inline int64_t gk_key_column(const gk_attend_step *step, int kv_head) {
    return gk_query_column(step, step->heads) + (int64_t)kv_head * step->head_size;
}

static inline int64_t gk_value_column(const gk_attend_step *step, int kv_head) {
    return gk_key_column(step, step->kv_heads) + (int64_t)kv_head * gk_head_value_size(step);
}

/* For the factors in which 0 means none. */
static inline float gk_or_one(float factor) {
    return factor != 0 ? factor : 1;
}

#endif
