/* The cases of the self-test. Sizes are small, and chosen to be awkward: they leave a remainder in any tile, and
 * cross the batch sizes at which back ends change kernels. */
#include "runtime/selftest/selftest.h"

#include <math.h>
#include <stdio.h>

#include "runtime/selftest/agreement.h"
#include "runtime/selftest/synthetic.h"

static const gk_case_batch all_sizes[] = {{1}, {2}, {3}, {8}, {13}, {33}, {70}, {0}};
static const gk_case_batch three_sizes[] = {{1, 0}, {5, 1}, {41, 6}, {0}};
static const gk_case_batch two_sizes[] = {{1}, {18}, {0}};
static const gk_case_batch large_batch[] = {{139}, {0}};
static const gk_case_batch some_outputs[] = {{1, 0, 0, 1}, {9, 0, 8, 1}, {9, 0, 0, 0}, {60, 0, 7, 45}, {0}};
static const gk_case_batch rewound_cache[] = {{1, 0},   {36, 1}, {1, 37}, {5, 38}, {1, 20},
                                              {50, 21}, {1, 71}, {2, 0},  {0}};
static const gk_case_batch long_cache[] = {{256, 0},  {256, 256}, {1, 512}, {256, 513}, {256, 769}, {1, 1025},
                                           {3, 1026}, {1, 1029},  {1, 511}, {1, 255},   {0}};
/* With batches of up to 90, a window of up to 166 has a ring of 256, which these go round twice. */
static const gk_case_batch round_ring[] = {{90, 0},   {90, 90},  {75, 180}, {1, 255}, {1, 256}, {4, 257},
                                           {90, 261}, {90, 351}, {80, 441}, {1, 521}, {0}};
/* Prompts and single tokens side by side; then one sequence twice, which starts it again. */
static const gk_case_batch several_sequences[] = {
    {28, .output_count = 0, .segments = {{1, 19, 0}, {0, 1, 0}, {2, 8, 0}}},
    {3, .output_count = 3, .segments = {{0, 1, 1}, {2, 1, 8}, {1, 1, 19}}},
    {14, .first_output = 12, .output_count = 2, .segments = {{2, 1, 9}, {1, 1, 20}, {0, 10, 2}, {0, 1, 0}, {0, 1, 0}}},
    {0}};
/* A prompt in two batches, generation, a rewind, and then scoring. */
static const gk_case_batch conversation[] = {{6, 0, 0, 0},  {34, 6, 33, 1}, {1, 40, 0, 1},
                                             {1, 41, 0, 1}, {1, 42, 0, 0},  {1, 43, 0, 1},
                                             {1, 17, 0, 1}, {20, 0, 9, 10}, {0}};

typedef struct suite {
    const gk_selftest *test;
    const gk_target *target;
    bool stopped;
    char name[96]; /* `name` and `synth` belong to the current case. */
    gk_synth synth;
} suite;

static void report(suite *s, gk_status status, float worst, const gk_error *err) {
    s->stopped = !s->test->report(s->test->user, s->name, worst, status == GK_OK ? NULL : err);
}

/* True if the case is to run, and must then be ended. Its weights do not depend on which others have run. */
static bool begin(suite *s, const char *subject, const char *detail) {
    snprintf(s->name, sizeof s->name, "%s: %s", subject, detail);
    if (s->stopped || (s->test->only && !strcasestr(s->name, s->test->only)))
        return false;
    s->synth = (gk_synth){0};
    for (const char *c = s->name; *c; c++)
        s->synth.random = s->synth.random * 31 + (uint8_t)*c;
    gk_error err;
    gk_status status = gk_plan_create(s->name, &s->synth.plan, &err);
    if (status != GK_OK)
        report(s, status, 0, &err);
    return status == GK_OK;
}

/* Layers that need what a device lacks go to the CPU, so they are no case for it. */
static bool lacks(const suite *s, unsigned features) {
    return features & ~s->target->backend->features;
}

static gk_status load_and_try(const suite *s, gk_case test_case, float *worst, gk_error *err) {
    const gk_backend *backend = s->target->backend;
    void *weights;
    GK_TRY(gk_arena_check(&s->synth.plan->arena, err));
    GK_TRY(backend->load(s->target->index, test_case.program, &weights, err));
    test_case.threads = s->test->threads;
    gk_status status = gk_case_run(&test_case, backend, weights, worst, err);
    backend->unload(weights);
    return status;
}

static void end_with_case(suite *s, gk_step step, gk_case test_case) {
    gk_program program = gk_program_of(&step, 1);
    test_case.program = &program, test_case.slice = 19;
    gk_error err;
    float worst = 0;
    if (!lacks(s, program.needs | (test_case.q8_keys || test_case.q8_values ? GK_FEATURE_Q8_CACHE : 0))) {
        gk_status status = load_and_try(s, test_case, &worst, &err);
        report(s, status, worst, &err);
    }
    gk_plan_free(s->synth.plan);
}

static void end_with_step(suite *s, gk_step step, const gk_case_batch *batches, gk_case_input input) {
    end_with_case(s, step, (gk_case){.batches = batches, .input = input});
}

static void end_with_linear(suite *s, gk_linear_step linear, const gk_case_batch *batches, gk_case_input input) {
    end_with_step(s,
                  (gk_step){.kind = GK_STEP_LINEAR, .outputs_only = linear.output == GK_BUF_LOGITS, .linear = linear},
                  batches, input);
}

/* The first row length from `least` that is an odd number of blocks. */
static int64_t odd_length(const gk_type *type, int64_t least) {
    return ((least + type->block_len - 1) / type->block_len | 1) * type->block_len;
}

static gk_matrix biased_matrix(suite *s, const gk_type *type, int64_t rows, int64_t cols) {
    gk_matrix matrix = gk_synth_matrix(&s->synth, type, rows, cols);
    matrix.bias = gk_synth_vector(&s->synth, rows, -1, 1);
    return matrix;
}

/* The epsilon is large enough to be missed if it is left out. */
static gk_norm random_norm(suite *s, gk_norm_kind kind, bool bias, int64_t count) {
    const float *gain = gk_synth_vector(&s->synth, count, 0.5f, 1.5f);
    return (gk_norm){
        .kind = kind, .eps = 0.2f, .gain = gain, .bias = bias ? gk_synth_vector(&s->synth, count, -0.5f, 0.5f) : NULL};
}

static void end_with_product(suite *s, gk_matrix matrix, const gk_case_batch *batches, gk_case_input input) {
    end_with_linear(
        s, (gk_linear_step){.input = GK_BUF_RESIDUAL, .output = GK_BUF_QKV, .matrix_count = 1, .matrix = {matrix}},
        batches, input);
}

static void test_products(suite *s, const gk_type *type) {
    gk_synth *synth = &s->synth;
    if (begin(s, type->name, "batch sizes"))
        end_with_product(s, gk_synth_matrix(synth, type, 37, odd_length(type, 530)), all_sizes, GK_INPUT_BYTES);
    if (begin(s, type->name, "many rows"))
        end_with_product(s, gk_synth_matrix(synth, type, 131, GK_MAX(type->block_len, 64)), large_batch,
                         GK_INPUT_BYTES);
    if (begin(s, type->name, "long rows"))
        end_with_product(s, gk_synth_matrix(synth, type, 3, 11008), two_sizes, GK_INPUT_BYTES);
    if (type->block_len > 1 && begin(s, type->name, "extreme codes"))
        end_with_product(s, gk_synth_extreme_matrix(synth, type, 512), three_sizes, GK_INPUT_EXTREME);
}

static void test_finishes(suite *s, const gk_type *type, const gk_type *other) {
    int64_t cols = odd_length(type, 70);
    if (begin(s, type->name, "add, with a bias")) {
        gk_linear_step step = {
            .input = GK_BUF_HIDDEN, .output = GK_BUF_RESIDUAL, .matrix_count = 1, .finish = GK_FINISH_ADD};
        step.matrix[0] = biased_matrix(s, type, 19, cols);
        end_with_linear(s, step, three_sizes, GK_INPUT_BYTES);
    }
    if (begin(s, type->name, "LayerNorm and GELU")) {
        gk_linear_step step = {.input = GK_BUF_RESIDUAL,
                               .output = GK_BUF_HIDDEN,
                               .norm = random_norm(s, GK_NORM_LAYER, true, cols),
                               .matrix_count = 1};
        step.matrix[0] = biased_matrix(s, type, 21, cols);
        step.finish = GK_FINISH_ACTIVATE;
        step.activation = GK_GELU;
        end_with_linear(s, step, three_sizes, GK_INPUT_RANDOM);
    }
    if (begin(s, type->name, "RMS norm and gate")) {
        gk_linear_step step = {.input = GK_BUF_RESIDUAL,
                               .output = GK_BUF_HIDDEN,
                               .norm = random_norm(s, GK_NORM_RMS, false, cols),
                               .matrix_count = 2};
        for (int i = 0; i < 2; i++)
            step.matrix[i] = gk_synth_matrix(&s->synth, type, 35, cols);
        step.finish = GK_FINISH_GATE;
        step.activation = GK_SILU;
        end_with_linear(s, step, three_sizes, GK_INPUT_RANDOM);
    }
    if (begin(s, type->name, "gate of mixed types, with biases")) {
        gk_linear_step step = {.input = GK_BUF_RESIDUAL,
                               .output = GK_BUF_HIDDEN,
                               .matrix_count = 2,
                               .finish = GK_FINISH_GATE,
                               .activation = GK_SILU};
        for (int i = 0; i < 2; i++)
            step.matrix[i] = biased_matrix(s, i ? other : type, 9, 256);
        end_with_linear(s, step, three_sizes, GK_INPUT_BYTES);
    }
    if (begin(s, type->name, "three matrices of mixed types, clamped")) {
        gk_linear_step step = {.input = GK_BUF_RESIDUAL,
                               .output = GK_BUF_QKV,
                               .norm = random_norm(s, GK_NORM_LAYER, false, 256),
                               .matrix_count = 3,
                               .clamp = 1.5f};
        step.matrix[0] = biased_matrix(s, type, 18, 256);
        step.matrix[1] = gk_synth_matrix(&s->synth, type, 1, 256);
        step.matrix[2] = biased_matrix(s, other, 7, 256);
        end_with_linear(s, step, three_sizes, GK_INPUT_RANDOM);
    }
}

static void test_ends(suite *s, const gk_type *type, const gk_type *other) {
    int64_t cols = odd_length(type, 70);
    if (begin(s, type->name, "embedding")) {
        gk_step step = {GK_STEP_EMBED, -1, .embed = {gk_synth_matrix(&s->synth, type, 11, odd_length(type, 300))}};
        end_with_step(s, step, three_sizes, GK_INPUT_RANDOM);
    }
    if (begin(s, type->name, "embedding with positions")) {
        gk_step step = {GK_STEP_EMBED, -1, .embed = {gk_synth_matrix(&s->synth, other, 11, 256)}};
        step.embed.positions = gk_synth_matrix(&s->synth, type, 47, 256);
        end_with_step(s, step, three_sizes, GK_INPUT_RANDOM);
    }
    if (begin(s, type->name, "logits in slices")) {
        gk_linear_step step = {.input = GK_BUF_RESIDUAL,
                               .output = GK_BUF_LOGITS,
                               .norm = random_norm(s, GK_NORM_RMS, false, cols),
                               .matrix_count = 1};
        step.matrix[0] = biased_matrix(s, type, 45, cols);
        end_with_linear(s, step, some_outputs, GK_INPUT_RANDOM);
    }
}

static void test_scoring(suite *s) {
    if (!begin(s, "scoring", "many logits, too large to exponentiate"))
        return;
    gk_linear_step step = {.input = GK_BUF_RESIDUAL, .output = GK_BUF_LOGITS, .matrix_count = 1};
    step.matrix[0] = gk_synth_matrix(&s->synth, gk_type_by_id(GK_TYPE_F32), 2503, 8);
    step.matrix[0].bias = gk_synth_vector(&s->synth, 2503, 100, 110);
    end_with_linear(s, step, some_outputs, GK_INPUT_BYTES);
}

static gk_matrix stacked_matrix(suite *s, const gk_type *type, int matrices, int64_t rows, int64_t cols) {
    gk_matrix matrix = biased_matrix(s, type, matrices * (rows + 2), cols);
    matrix.rows = rows, matrix.stride = rows + 2;
    matrix.scale = gk_synth_vector(&s->synth, matrices, 0.5f, 2);
    return matrix;
}

static void test_experts(suite *s, const gk_type *gate, const gk_type *up) {
    static const gk_case_batch batches[] = {{1}, {3}, {9}, {190}, {0}};
    char name[48];
    snprintf(name, sizeof name, "a gate in %s and %s", gate->name, up->name);
    if (!begin(s, "experts", name))
        return;
    gk_linear_step step = {.input = GK_BUF_RESIDUAL,
                           .output = GK_BUF_EXPERTS,
                           .norm = random_norm(s, GK_NORM_RMS, false, 256),
                           .matrix_count = 2,
                           .finish = GK_FINISH_GATE,
                           .activation = GK_CLAMPED_SILU,
                           .scale = 2,
                           .stack = {.matrices = 7, .uses = 3, .routed = true, .output_stride = 23}};
    for (int i = 0; i < 2; i++)
        step.matrix[i] = stacked_matrix(s, i ? up : gate, 7, 21, 256);
    end_with_linear(s, step, batches, GK_INPUT_RANDOM);
}

static void test_routing(suite *s) {
    if (!begin(s, "experts", "routing among 160"))
        return;
    gk_route_step route = {.experts = 160, .used = 6, .groups = 8, .groups_used = 3, .sigmoid = true, .normed = true};
    route.bias = gk_synth_vector(&s->synth, route.experts, -0.1f, 0.1f);
    end_with_step(s, (gk_step){GK_STEP_ROUTE, .route = route}, two_sizes, GK_INPUT_RANDOM);
}

static void test_scan(suite *s, int size) {
    static const gk_case_batch batches[] = {{1, 0}, {21, 1}, {1, 22}, {0}};
    if (!begin(s, "recurrence", size == 128 ? "the delta rule, keys of 128" : "Mamba-2, keys of 256"))
        return;
    gk_scan_step scan = {.heads = 2, .key_heads = 1, .key_size = size, .value_size = 19, .scale = 0.5f};
    scan.keys = size, scan.values = 2 * size, scan.times = scan.values + 38, scan.betas = scan.times + 2;
    scan.decay = gk_synth_vector(&s->synth, 2, -1, -0.1f);
    scan.time_bias = gk_synth_vector(&s->synth, 2, -1, 1);
    scan.skip = size == 128 ? NULL : gk_synth_vector(&s->synth, 2, -1, 1);
    /* The delta rule is stable only if keys have a length of about 1. */
    end_with_step(s, (gk_step){GK_STEP_SCAN, .scan = scan}, batches, GK_INPUT_SMALL);
}

typedef struct attention_case {
    const char *name;
    gk_attend_step shape;
    bool alibi, norms, sinks, q8_keys, q8_values;
    const gk_case_batch *batches;
} attention_case;

static const attention_case attention_cases[] = {
    {"heads of 64, no positions", {2, 2, 64}},
    {"heads of 64 in groups of 8", {8, 1, 64, .rope = GK_ROPE_ADJACENT, 32}},
    {"heads of 80, RoPE on 32", {3, 3, 80, .rope = GK_ROPE_HALVES, 16}},
    {"heads of 128 in groups of 2, normed", {4, 2, 128, .rope = GK_ROPE_HALVES, 64}, .norms = true},
    {"heads of 256", {1, 1, 256, .rope = GK_ROPE_ADJACENT, 32}},
    {"heads of 100, ALiBi", {3, 3, 100}, .alibi = true},
    {"heads of 6 in groups of 3", {9, 3, 6, .rope = GK_ROPE_ADJACENT, 3}},
    {"heads of 18 in a group of 19, ALiBi", {19, 1, 18, .rope = GK_ROPE_HALVES, 5}, .alibi = true},
    {"long cache", {2, 1, 16, .rope = GK_ROPE_ADJACENT, 8}, .batches = long_cache},
    {"a window round its ring", {2, 1, 32, .rope = GK_ROPE_HALVES, 16, .window = 70}, .batches = round_ring},
    {"sinks and a cap, long cache", {1, 1, 16, .softcap = 3}, .sinks = true, .batches = long_cache},
    {"heads of 512", {2, 1, 512, .rope = GK_ROPE_HALVES, 64}, .norms = true},
    {"heads of 576, values of 512", {1, 1, 576, .rope = GK_ROPE_ADJACENT, 32, .value_size = 512}},
    {"q8_0 cache, heads of 80", {4, 2, 80, .rope = GK_ROPE_HALVES, 16}, .q8_keys = true, .q8_values = true},
    {"q8_0 keys, heads of 128", {2, 1, 128}, .q8_keys = true},
    {"q8_0 values, a window", {2, 2, 18, .window = 9}, .q8_values = true},
    {"several sequences", {6, 2, 32, .rope = GK_ROPE_ADJACENT, 16}, .batches = several_sequences},
};

static void test_attention(suite *s, const attention_case *c) {
    if ((c->batches == several_sequences && lacks(s, GK_FEATURE_SEGMENTS)) || !begin(s, "attention", c->name))
        return;
    gk_attend_step step = c->shape;
    step.scale = 1 / sqrtf((float)step.head_size);
    if (step.rope != GK_ROPE_NONE)
        step.rope_freq = gk_synth_vector(&s->synth, step.rope_pairs, 0, 1);
    if (c->alibi)
        step.alibi = gk_synth_vector(&s->synth, step.heads, 0, 0.3f);
    if (c->sinks)
        step.sinks = gk_synth_vector(&s->synth, step.heads, 0, 5);
    if (c->norms) {
        step.q_norm = random_norm(s, GK_NORM_RMS, false, step.head_size);
        step.k_norm = random_norm(s, GK_NORM_RMS, false, step.head_size);
    }
    end_with_case(s, (gk_step){GK_STEP_ATTEND, .attend = step},
                  (gk_case){.batches = c->batches ? c->batches : rewound_cache,
                            .q8_keys = c->q8_keys,
                            .q8_values = c->q8_values});
}

/* Small cases leave most of a large card idle, and so never reach the code that shares work out among its processors
 * or sends them round again. These grow with the card. */
static void test_whole_card(suite *s, int processors) {
    static const gk_case_batch few[] = {{1}, {3}, {0}}, prompts[] = {{1}, {8}, {130}, {512}, {0}};
    static const gk_case_batch deep[] = {{300, 0}, {300, 300}, {1, 600}, {2, 601}, {0}};
    const gk_type *q4_k = gk_type_by_id(GK_TYPE_Q4_K), *q6_k = gk_type_by_id(GK_TYPE_Q6_K);
    if (begin(s, "whole card", "a vocabulary"))
        end_with_product(s, gk_synth_matrix(&s->synth, gk_type_by_id(GK_TYPE_Q4_0), 601 * processors + 3, 64), few,
                         GK_INPUT_BYTES);
    if (begin(s, "whole card", "three matrices at a 7B model's width")) {
        gk_linear_step step = {.input = GK_BUF_RESIDUAL,
                               .output = GK_BUF_QKV,
                               .norm = random_norm(s, GK_NORM_RMS, false, 4096),
                               .matrix_count = 3};
        for (int i = 0; i < 3; i++)
            step.matrix[i] = gk_synth_matrix(&s->synth, i < 2 ? q4_k : q6_k, (i ? 8 : 33) * processors, 4096);
        end_with_linear(s, step, few, GK_INPUT_RANDOM);
    }
    if (begin(s, "whole card", "rows past shared memory"))
        end_with_product(s, gk_synth_matrix(&s->synth, q6_k, 2, 53248), few, GK_INPUT_BYTES);
    if (begin(s, "whole card", "prompts"))
        end_with_product(s, biased_matrix(s, q4_k, 61 * processors + 1, 1024), prompts, GK_INPUT_BYTES);
    int kv_heads = GK_MAX(processors / 16, 1);
    gk_attend_step grouped = {4 * kv_heads,           kv_heads, processors > 16 ? 128 : 16,
                              .rope = GK_ROPE_HALVES, 8,        .scale = 0.1f};
    if (begin(s, "whole card", "attention with grouped heads")) {
        grouped.rope_freq = gk_synth_vector(&s->synth, grouped.rope_pairs, 0, 1);
        end_with_step(s, (gk_step){GK_STEP_ATTEND, .attend = grouped}, deep, GK_INPUT_RANDOM);
    }
}

static void test_model(suite *s, const char *arch, gk_hparams hparams) {
    if (!begin(s, "whole models", arch))
        return;
    hparams.arch = gk_arch_by_name(gk_cstr(arch));
    hparams.vocab = 101, hparams.context = 44, hparams.layers = 2, hparams.width = 64, hparams.ffn = 96;
    hparams.parallel_residual = hparams.arch->norms == GK_NORMS_SHARED;
    hparams.eps = 1e-5f, hparams.rope_base = 10000;
    gk_program program;
    gk_error err;
    float worst = 0;
    gk_status status = gk_synth_model(&s->synth, &hparams, &program, &err);
    if (status == GK_OK)
        status = load_and_try(s, (gk_case){.program = &program, .batches = conversation, .slice = 4}, &worst, &err);
    report(s, status, worst, &err);
    gk_plan_free(s->synth.plan);
}

/* Batches only go forward or start again, since a recurrent state cannot be rewound. */
static void test_family(suite *s, const gk_synth_family *family, bool several) {
    static const gk_case_batch forward[] = {{6, 0, 0, 0},  {34, 6, 33, 1}, {1, 40, 0, 1},
                                            {2, 41, 0, 2}, {20, 0, 9, 10}, {0}};
    if (!begin(s, several ? "several sequences" : "steps of a model", family->arch))
        return;
    gk_program program;
    gk_error err;
    float worst = 0;
    gk_status status = gk_synth_family_model(&s->synth, family, &program, &err);
    bool skipped = status == GK_OK && lacks(s, program.needs | (several ? GK_FEATURE_SEGMENTS : 0));
    if (status == GK_OK && !skipped)
        status = load_and_try(
            s, (gk_case){.program = &program, .batches = several ? several_sequences : forward, .slice = 4}, &worst,
            &err);
    if (!skipped)
        report(s, status, worst, &err);
    gk_plan_free(s->synth.plan);
}

static void test_all(const gk_selftest *test, const gk_target *target) {
    suite s = {.test = test, .target = target};
    const gk_type *types[GK_TYPE_ID_END];
    size_t count = 0;
    for (size_t i = 0; gk_synth_type(i); i++)
        if (gk_type_is_basic(gk_synth_type(i)) || target->backend->features & GK_FEATURE_MORE_TYPES)
            types[count++] = gk_synth_type(i);
    for (size_t i = 0; i < count; i++) {
        const gk_type *type = types[i], *other = types[(i + 4) % count];
        test_products(&s, type);
        test_finishes(&s, type, other);
        test_ends(&s, type, other);
    }
    test_scoring(&s);
    test_experts(&s, gk_type_by_id(GK_TYPE_MXFP4), gk_type_by_id(GK_TYPE_MXFP4));
    test_experts(&s, gk_type_by_id(GK_TYPE_Q4_K), gk_type_by_id(GK_TYPE_IQ2_XS));
    test_routing(&s);
    test_scan(&s, 128);
    test_scan(&s, GK_COMMON_SCAN_KEY);
    for (size_t i = 0; i < GK_COUNT(attention_cases); i++)
        test_attention(&s, &attention_cases[i]);
    test_model(&s, "llama", (gk_hparams){.heads = 4, .kv_heads = 2, .head_size = 16, .rope_dims = 16});
    test_model(&s, "qwen3", (gk_hparams){.heads = 3, .kv_heads = 1, .head_size = 32, .rope_dims = 32});
    test_model(&s, "phi2", (gk_hparams){.heads = 2, .kv_heads = 2, .head_size = 32, .rope_dims = 8});
    test_model(&s, "gpt2", (gk_hparams){.heads = 2, .kv_heads = 2, .head_size = 32});
    test_model(&s, "mpt", (gk_hparams){.heads = 4, .kv_heads = 4, .head_size = 16, .alibi_max = 8, .clamp = 2});
    for (const gk_synth_family *family = gk_synth_families; family->arch; family++)
        test_family(&s, family, false);
    test_family(&s, gk_synth_families, true);
    if (target->backend->processors && target->backend->processors(target->index) > 0)
        test_whole_card(&s, target->backend->processors(target->index));
}

/* A device may close with its last program, and opening it for every case would take far longer than the cases do. If
 * this one does not load, they will say why. */
void gk_selftest_kernels(const gk_selftest *test, const gk_target *target) {
    static const float row[8];
    gk_step step = {GK_STEP_EMBED,
                    .embed.tokens = {.type = gk_type_by_id(GK_TYPE_F32), .rows = 1, .cols = 8, .data = row}};
    gk_program program = gk_program_of(&step, 1);
    void *weights;
    gk_error err;
    bool holds = target->backend->load(target->index, &program, &weights, &err) == GK_OK;
    test_all(test, target);
    if (holds)
        target->backend->unload(weights);
}

void gk_selftest_model(const gk_selftest *test, const gk_model *model) {
    /* Enough for the kernels of both prompts and generation; the scalar back end is slow on a large model. */
    int prompt = (int)GK_MIN(model->hparams.context - 1, 33);
    const gk_case_batch batches[] = {{prompt, 0, prompt / 2, GK_MIN(prompt, 2)}, {1, prompt, 0, 1}, {0}};
    suite s = {.test = test};
    for (const gk_piece *piece = model->pieces; !s.stopped && piece < model->pieces + model->piece_count; piece++) {
        gk_case test_case = {.program = &piece->program, .batches = batches, .slice = 2, .threads = test->threads};
        gk_error err;
        float worst;
        gk_status status = gk_case_run(&test_case, piece->target.backend, piece->weights, &worst, &err);
        snprintf(s.name, sizeof s.name, "model: %d steps on %s", piece->program.step_count, piece->target.device.name);
        report(&s, status, worst, &err);
    }
}
