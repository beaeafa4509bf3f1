/* The backward pass against finite differences of the scalar back end, and the multiplication under it. */
#include "base/random.h"
#include "calibrate/backward.h"
#include "runtime/lower.h"
#include "runtime/selftest/synthetic.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

enum { TOKENS = 9, VOCAB = 301, MOST_STEPS = 12, MOST_ROWS = 512 };

static gk_error err;

static void test_gemm_with_any_sizes_and_strides(void **state) {
    (void)state;
    gk_synth synth = {0};
    assert_int_equal(gk_plan_create("", &synth.plan, &err), GK_OK);
    for (int round = 0; round < 24; round++) {
        int64_t m = 1 + gk_random(&synth.random) % 20, n = 1 + gk_random(&synth.random) % 230;
        int64_t k = 1 + gk_random(&synth.random) % 300, stride = n + 3;
        gk_view a = {gk_synth_vector(&synth, m * k, -1, 1), round & 1 ? k : 1, round & 1 ? 1 : m};
        gk_view b = {gk_synth_vector(&synth, k * n, -1, 1), round & 2 ? n : 1, round & 2 ? 1 : k};
        float *c = gk_synth_vector(&synth, m * stride, 5, 5);
        gk_gemm(m, n, k, a, b, c, stride);
        for (int64_t i = 0; i < m; i++)
            for (int64_t j = 0; j < stride; j++) {
                double expected = 5;
                for (int64_t d = 0; j < n && d < k; d++)
                    expected += (double)a.data[i * a.down + d * a.across] * b.data[d * b.down + j * b.across];
                assert_true(fabs(c[i * stride + j] - expected) < 1e-4);
            }
    }
    gk_plan_free(synth.plan);
}

typedef struct experiment {
    gk_program program;
    gk_backward pass;
    void *session;
    double slopes[MOST_STEPS][3][MOST_ROWS]; /* Of the loss, by each matrix's bias. */
} experiment;

/* The loss is the logits, weighted by what the backward pass is given as their gradient. */
static double loss(experiment *e, bool keep_inputs) {
    static const int32_t tokens[TOKENS] = {3, 300, 7, 7, 0, 150, 3, 42, 99};
    static float logits[TOKENS * VOCAB];
    for (int i = 0; i < e->program.step_count; i++) {
        if (keep_inputs && i > 0)
            gk_scalar_backend.read(e->session, gk_step_input(&e->program.steps[i]), 0, TOKENS, e->pass.inputs[i], &err);
        gk_scalar_backend.run(
            e->session,
            &(gk_batch){.tokens = tokens, .count = TOKENS, .output_count = TOKENS, .first_step = i, .end_step = i + 1},
            &err);
    }
    gk_scalar_backend.read(e->session, GK_BUF_LOGITS, 0, TOKENS, logits, &err);
    double sum = 0;
    for (int i = 0; i < TOKENS * VOCAB; i++)
        sum += (double)logits[i] * e->pass.gradients[GK_BUF_LOGITS][i];
    return sum;
}

static void sum_over_tokens(void *state, const gk_matrix_gradient *found) {
    experiment *e = state;
    gk_view gradient = found->output_gradient;
    for (int token = 0; token < TOKENS; token++)
        for (int64_t row = 0; row < e->program.steps[found->step].linear.matrix[found->which].rows; row++)
            e->slopes[found->step][found->which][row] += gradient.data[token * gradient.down + row];
}

/* Moves the bias a little each way in a random direction. */
static void check_slope(experiment *e, gk_synth *synth, gk_matrix *matrix, const double *slopes) {
    const float delta = 2e-4f, *bias = matrix->bias, *direction = gk_synth_vector(synth, matrix->rows, -1, 1);
    float moved[MOST_ROWS];
    double measured = 0, expected = 0, squares = 0;
    matrix->bias = moved;
    for (int sign = -1; sign <= 1; sign += 2) {
        for (int64_t row = 0; row < matrix->rows; row++)
            moved[row] = (bias ? bias[row] : 0) + (float)sign * delta * direction[row];
        measured += sign * loss(e, false) / (2 * delta);
    }
    matrix->bias = bias;
    for (int64_t row = 0; row < matrix->rows; row++) {
        expected += slopes[row] * direction[row];
        squares += slopes[row] * slopes[row];
    }
    if (!(fabs(measured - expected) < 0.01 * sqrt(squares) + 0.1)) /* The constant is F32's rounding, over delta. */
        fail_msg("%s: the slope is %g, not %g", matrix->name.ptr, measured, expected);
}

static void check_model(const char *arch, gk_hparams hparams) {
    hparams.arch = gk_arch_by_name(gk_cstr(arch));
    hparams.vocab = VOCAB, hparams.context = TOKENS, hparams.layers = 2, hparams.width = 64, hparams.ffn = 288;
    hparams.eps = 1e-3f, hparams.rope_base = 100;
    gk_synth synth = {0};
    assert_int_equal(gk_plan_create(arch, &synth.plan, &err), GK_OK);
    experiment *e = GK_NEW(&synth.plan->arena, experiment, 1);
    assert_int_equal(gk_synth_model(&synth, &hparams, &e->program, &err), GK_OK);
    assert_int_equal(gk_backward_init(&synth.plan->arena, &e->program, TOKENS, 2, &e->pass, &err), GK_OK);
    assert_int_equal(
        gk_scalar_backend.prepare(&e->program,
                                  &(gk_capacity){.context = TOKENS, .batch = TOKENS, .outputs = TOKENS, .threads = 1},
                                  &e->session, &err),
        GK_OK);

    e->pass.gradients[GK_BUF_LOGITS] = gk_synth_vector(&synth, TOKENS * VOCAB, -1, 1);
    loss(e, true);
    gk_backward_run(&e->pass, sum_over_tokens, e);
    for (int i = 0; i < e->program.step_count; i++) {
        gk_step *step = (gk_step *)&e->program.steps[i];
        for (int which = 0; step->kind == GK_STEP_LINEAR && which < step->linear.matrix_count; which++)
            check_slope(e, &synth, &step->linear.matrix[which], e->slopes[i][which]);
    }
    gk_scalar_backend.release(e->session);
    gk_plan_free(synth.plan);
}

static void test_gradients_are_slopes(void **state) {
    (void)state;
    check_model("llama", (gk_hparams){.heads = 4, .kv_heads = 2, .head_size = 16, .rope_dims = 16});
    check_model("qwen3", (gk_hparams){.heads = 3, .kv_heads = 1, .head_size = 32, .rope_dims = 32});
    check_model("phi2", (gk_hparams){.heads = 2, .kv_heads = 2, .head_size = 32, .rope_dims = 8});
    check_model("starcoder", (gk_hparams){.heads = 2, .kv_heads = 1, .head_size = 32});
    check_model("mpt", (gk_hparams){.heads = 4, .kv_heads = 4, .head_size = 16, .alibi_max = 8, .clamp = 2});
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_gemm_with_any_sizes_and_strides),
        cmocka_unit_test(test_gradients_are_slopes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
