/* The steps of runtime/backend.h as the device holds them, and the functions that queue their kernels. */
#ifndef GK_CUDA_STEPS_CUH
#define GK_CUDA_STEPS_CUH

#include "runtime/cuda/matrix.cuh"
#include "runtime/cuda/queue.cuh"

namespace gk_cuda {

struct Embed {
    Matrix tokens, positions; /* `positions` may have no rows. */
};

/* The step's matrices lie end to end in memory, and are numbered as one stack of rows. */
struct Linear {
    Matrix matrix[3];
    int rows, cols;
    const float *bias; /* For the whole stack, or null. */
    gk_norm norm;
    gk_finish finish;
    float clamp;
    bool has_floats, has_quantized, is_all_f16;
    bool input_fits_f16; /* Its norm sees to that. */

    COMMON_FN int outputs() const {
        return finish == GK_FINISH_GATE ? rows / 2 : rows;
    }
};

struct StackRow {
    const uint8_t *data;
    int type, pitch;
};

DEVICE_FN StackRow row_of(const Linear &step, int row) {
    const Matrix &a = step.matrix[0], &b = step.matrix[1], &c = step.matrix[2];
    if (row < a.rows)
        return {a[row], a.type, a.pitch};
    if (row < a.rows + b.rows)
        return {b[row - a.rows], b.type, b.pitch};
    return {c[row - a.rows - b.rows], c.type, c.pitch};
}

DEVICE_FN float bias_of(const Linear &step, int row) {
    return step.bias ? __ldg(step.bias + row) : 0;
}

/* `other` is the second product of a gate, or what the output held before an addition. GELU's (1 + tanh u) / 2 is
 * written as 1 / (1 + exp -2u). */
DEVICE_FN float finish(const Linear &step, float x, float other) {
    switch (step.finish) {
    case GK_FINISH_ADD: return x + other;
    case GK_FINISH_GATE: return __fdividef(x, 1 + __expf(-x)) * other;
    case GK_FINISH_ACTIVATE: return __fdividef(x, 1 + __expf(-1.5957691216f * (x + 0.044715f * x * x * x)));
    default: return step.clamp > 0 && fabsf(x) > step.clamp ? copysignf(step.clamp, x) : x;
    }
}

union Step {
    Embed embed;
    Linear linear;
    gk_attend_step attend; /* With the device's pointers. */
};

/* F16, laid out as [head][position][padded head size]. */
struct Cache {
    __half *keys, *values;
    int context;
};

/* The batch in device memory, so that a recorded graph needs no patching. Only the host writes it. */
struct Cursor {
    int32_t *position, *tokens;
};

/* weights.cu. Fills `steps`, one for each of the program's. */
gk_status check_program(const gk_program &program, gk_error *err);
void upload_program(Queue &queue, const gk_program &program, Step *steps);

/* tokens.cu */
void embed(Queue &queue, const Embed &step, Cursor cursor, Rows output, int count);
void score_rows(Queue &queue, Rows logits, int vocab, const int32_t *targets, float *loss, int count);

/* matvec.cu: for a few tokens. */
void configure_matvec(Queue &queue, Card &card);
bool matvec_fits(const Card &card, const Linear &step);
void matvec(Queue &queue, const Card &card, const Linear &step, Rows input, Rows output, int count);

/* matmul.cu: for many. */
struct MatmulScratch {
    cublasHandle_t blas;
    __half *inputs, *slab;
    float *input_scales, *products;
};
int slab_rows(const Card &card, const Linear &step);
int product_pitch(const Linear &step); /* 0 if the products go straight to the output. */
void matmul(Queue &queue, const Card &card, const MatmulScratch &scratch, const Linear &step, Rows input, Rows output,
            int count);

/* attend_one.cu: for one token. */
struct SplitScratch {
    float *partials;
    unsigned *spans_done; /* One per head, zero between kernels. */
};
void configure_attend_one(Queue &queue, const Card &card);
size_t partial_floats(const gk_attend_step &step, int context);
void attend_one(Queue &queue, const gk_attend_step &step, Cache cache, SplitScratch scratch, Cursor cursor,
                const float *qkv, float *output);

/* attend_many.cu */
void attend_many(Queue &queue, const gk_attend_step &step, Cache cache, int position, Rows qkv, Rows output, int count);

/* Kernels share a processor only if they divide its memory between L1 and shared alike. */
constexpr int SHARED_PERCENT = 50;

} // namespace gk_cuda
#endif
