/* Every table of CPU kernels against the scalar back end, a step at a time. Tables that this processor lacks run on
 * emulated instructions (tests/mocks/cpu/). Activations are chosen to round to 8 bits without loss, so that the
 * tolerance is that of floats and a single wrong bit of a weight shows. */
#include "base/half.h"
#include "runtime/cpu/session.h"
#include "runtime/selftest/synthetic.h"

#include <math.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cmocka.h>

__attribute__((weak)) extern const gk_cpu_kernels emulated_avx512, emulated_avxvnni;

static const gk_cpu_kernels *kernels;
static gk_arena arena;
static uint64_t seed;

/* ---- Random data */

static uint32_t random_below(uint32_t bound) {
    seed = seed * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)((seed >> 32) * bound >> 32);
}

static float random_float(void) {
    return (float)random_below(1 << 21) / (1 << 20) - 1;
}

static float *random_floats(int64_t count, float size) {
    float *values = GK_NEW(&arena, float, count);
    for (int64_t i = 0; i < count; i++)
        values[i] = size * random_float();
    return values;
}

/* Eight bits hold these exactly, whichever two groups of 16 within 64 share a scale, and even if the sums of pairs
 * count. The first two tokens are the extremes, which overflow any sum that can. */
static float *exact_activations(int tokens, int64_t cols) {
    float *values = GK_NEW(&arena, float, tokens *cols), scale = 0;
    int last = 0;
    for (int64_t i = 0; i < tokens * cols; i++) {
        int64_t token = i / cols, col = i % cols;
        if (col % (cols % 256 ? 32 : 64) == 0)
            scale = (1.5f + random_float()) / 127;
        int code = col % 16 == (token + col / 16) % 8 * 2 ? 127 : (int)random_below(255) - 127;
        last = code = col % 2 && abs(last + code) > 127 ? -code : code;
        values[i] = scale * (float)(tokens > 2 && token < 2 ? 127 - 254 * token : code);
    }
    return values;
}

typedef struct mapping {
    uint8_t *start;
    size_t size;
} mapping;

static void unmap(void *opaque) {
    munmap(((mapping *)opaque)->start, ((mapping *)opaque)->size);
}

/* Reading past its end crashes. It is aligned no better than its size, which is worse than any file. */
static uint8_t *guarded(size_t size) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE), usable = (size_t)gk_round_up((int64_t)size, (int64_t)page);
    mapping *map = GK_NEW(&arena, mapping, 1);
    *map = (mapping){mmap(NULL, usable + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0), usable + page};
    assert_true(map->start != MAP_FAILED && mprotect(map->start + usable, page, PROT_NONE) == 0);
    assert_true(gk_arena_defer(&arena, unmap, map));
    return map->start + usable - size;
}

/* The first rows have extreme codes; the next has subnormal scales. */
static gk_matrix random_matrix(gk_type_id id, int64_t rows, int64_t cols, bool bias) {
    static const uint8_t extremes[] = {0x00, 0xff, 0x7f, 0x80};
    const gk_type *type = gk_type_by_id(id);
    size_t stride = gk_row_bytes(type, cols);
    uint8_t *data = guarded((size_t)rows * stride);
    for (size_t row = 0; row < (size_t)rows; row++) {
        for (size_t i = 0; i < stride; i++)
            data[row * stride + i] = rows > 4 && row < 4 ? extremes[row] : (uint8_t)random_below(256);
        float size = row == 4 ? 5e-5f : 0.05f;
        for (size_t i = 0; i < stride; i += type->block_bytes)
            gk_synth_set_scales(type, size * random_float(), size * random_float(), data + row * stride + i);
    }
    return (gk_matrix){.name = {"matrix", 6},
                       .type = type,
                       .rows = rows,
                       .cols = cols,
                       .data = data,
                       .bias = bias ? random_floats(rows, 1) : NULL};
}

/* ---- Running */

typedef struct runner {
    const gk_backend *backend;
    const gk_program *program;
    void *session;
} runner;

static runner start(const gk_backend *backend, const gk_program *program, gk_capacity capacity) {
    runner r = {backend, program};
    void *weights = &(gk_cpu_weights){program, kernels};
    if (backend != &gk_cpu_backend)
        assert_int_equal(backend->load(0, program, &weights, NULL), GK_OK);
    assert_int_equal(backend->prepare(weights, &capacity, &r.session, NULL), GK_OK);
    assert_true(gk_arena_defer(&arena, backend->release, r.session));
    return r;
}

static void put(runner r, gk_buffer buffer, int rows, const float *values) {
    assert_int_equal(r.backend->write(r.session, buffer, 0, rows, values, NULL), GK_OK);
}

static float *get(runner r, gk_buffer buffer, int rows) {
    float *values = GK_NEW(&arena, float, rows *r.program->width[buffer]);
    assert_int_equal(r.backend->read(r.session, buffer, 0, rows, values, NULL), GK_OK);
    return values;
}

static void run(runner r, gk_batch batch) {
    batch.end_step = r.program->step_count;
    assert_int_equal(r.backend->run(r.session, &batch, NULL), GK_OK);
}

static void assert_near(const char *what, int64_t index, float got, float want, float tolerance) {
    if (!(fabsf(got - want) <= tolerance))
        fail_msg("%s, element %lld: got %.9g, want %.9g within %g", what, (long long)index, got, want, tolerance);
}

static void assert_all_near(const char *what, const float *got, const float *want, int64_t count, float tolerance) {
    for (int64_t i = 0; i < count; i++)
        assert_near(what, i, got[i], want[i], tolerance * (1 + fabsf(want[i])));
}

/* ---- Linear steps */

static const gk_program *linear_program(gk_linear_step linear) {
    gk_step *step = GK_NEW(&arena, gk_step, 1);
    gk_program *program = GK_NEW(&arena, gk_program, 1);
    bool outputs_only = linear.output == GK_BUF_LOGITS || linear.finish == GK_FINISH_ADD;
    *step = (gk_step){.kind = GK_STEP_LINEAR, .outputs_only = outputs_only, .linear = linear};
    *program = (gk_program){step, 1};
    program->width[linear.input] = linear.matrix[0].cols;
    for (int m = 0; m < (linear.finish == GK_FINISH_STORE ? linear.matrix_count : 1); m++)
        program->width[linear.output] += linear.matrix[m].rows;
    return program;
}

static float *run_linear(const gk_backend *backend, gk_linear_step step, gk_batch batch, const float *input,
                         const float *output, int threads) {
    runner r =
        start(backend, linear_program(step),
              (gk_capacity){.context = batch.count, .batch = batch.count, .outputs = batch.count, .threads = threads});
    put(r, step.input, batch.count, input);
    if (output)
        put(r, step.output, batch.count, output);
    run(r, batch);
    return get(r, step.output, batch.count);
}

/* In double: on a row of equal terms, a float sum drifts further than the kernels do. */
static float exact_dot(const float *a, const float *b, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += (double)a[i] * b[i];
    return (float)sum;
}

static void check_product(gk_type_id id, int64_t rows, int64_t cols, int tokens) {
    gk_linear_step step = {.input = GK_BUF_RESIDUAL, .output = GK_BUF_HIDDEN, .matrix_count = 1};
    const gk_matrix *matrix = memcpy(step.matrix, (gk_matrix[]){random_matrix(id, rows, cols, false)}, sizeof *matrix);
    const float *input = exact_activations(tokens, cols);
    const float *got = run_linear(&gk_cpu_backend, step, (gk_batch){.count = tokens}, input, NULL, 1);
    float *weights = GK_NEW(&arena, float, cols);
    for (int64_t row = 0; row < rows; row++) {
        float size = 0;
        matrix->type->decode((const uint8_t *)matrix->data + row * gk_row_bytes(matrix->type, cols), weights, cols);
        for (int64_t i = 0; i < cols; i++)
            size += fabsf(weights[i]);
        for (int64_t i = row; i < tokens * rows; i += rows)
            assert_near(matrix->type->name, i, got[i], exact_dot(weights, input + i / rows * cols, cols), 4e-6f * size);
    }
}

static void every_type_multiplies_exactly(void **state) {
    (void)state;
    int types = 0;
    for (uint32_t id = 0; id < GK_TYPE_ID_END; id++) {
        const gk_type *type = gk_type_by_id(id);
        if (!type || !type->decode)
            continue;
        int64_t block = type->block_len, past_a_panel = gk_round_up(531, block);
        check_product(id, 1, block, 2);
        check_product(id, 32, 3 * block, 1);
        check_product(id, 64, past_a_panel, 1);
        check_product(id, 37, past_a_panel, 13);
        types++;
    }
    assert_int_equal(types, 29);
    check_product(GK_TYPE_Q4_0, 8 * GK_CPU_STRIP + 33, 64, 3); /* Wide strips. */
    check_product(GK_TYPE_Q8_0, 2 * GK_CPU_LONG_STRIP + 1, 32, 1);
    check_product(GK_TYPE_Q4_1, 256, 256, 1); /* Streams a multiple of 1024 bytes apart. */
    check_product(GK_TYPE_F16, 8 * GK_CPU_STRIP + 1, 19, 3);
}

static gk_linear_step one_product(gk_type_id id, int64_t rows, int64_t cols, gk_buffer output) {
    return (gk_linear_step){.input = GK_BUF_RESIDUAL,
                            .output = output,
                            .matrix_count = 1,
                            .matrix = {random_matrix(id, rows, cols, false)}};
}

static float *multiply(const gk_backend *backend, gk_linear_step step, const float *input, int tokens) {
    return run_linear(backend, step, (gk_batch){.count = tokens, .output_count = tokens}, input, NULL, 1);
}

/* Every other token has an outlier. */
static void check_batch_sizes(gk_type_id id, int64_t cols, gk_buffer output, int most) {
    enum { ROWS = 32 };
    gk_linear_step step = one_product(id, ROWS, cols, output);
    float *input = random_floats(most * cols, 1);
    for (int token = 1; token < most; token += 2)
        input[token * cols + random_below((uint32_t)cols)] = 300;
    const float *all = multiply(&gk_cpu_backend, step, input, most);
    for (int tokens = 1; tokens <= 5; tokens++)
        for (int first = 0; first < 2; first++)
            assert_all_near("a smaller batch", multiply(&gk_cpu_backend, step, input + first * cols, tokens),
                            all + first * ROWS, tokens * ROWS, 0);
}

static void no_batch_changes_a_bit(void **state) {
    (void)state;
    for (uint32_t id = 0; id < GK_TYPE_ID_END; id++)
        if (gk_type_by_id(id) && gk_type_by_id(id)->decode)
            check_batch_sizes(id, gk_round_up(531, gk_type_by_id(id)->block_len), GK_BUF_HIDDEN, 7);
    check_batch_sizes(GK_TYPE_Q8_0, 544, GK_BUF_HIDDEN, 67); /* Past what counts as a few. */
    check_batch_sizes(GK_TYPE_F16, 1531, GK_BUF_HIDDEN, 67);
    check_batch_sizes(GK_TYPE_Q6_K, 512, GK_BUF_LOGITS, 7);
}

/* Rounded beside such an outlier, the 31 other values of its run would all be 0. */
static void outliers_spare_their_neighbours(void **state) {
    (void)state;
    enum { ROWS = 32, COLS = 1024 };
    const gk_linear_step steps[] = {one_product(GK_TYPE_Q8_0, ROWS, COLS, GK_BUF_HIDDEN),
                                    one_product(GK_TYPE_Q4_0, ROWS, COLS, GK_BUF_LOGITS)};
    float input[2][COLS] = {[0][40] = 500, [1][40] = 500};
    memcpy(input[1], random_floats(40, 1), 40 * sizeof(float));
    memset(input[1], 0, 32 * sizeof(float));
    for (const gk_linear_step *step = steps; step < steps + GK_COUNT(steps); step++) {
        const float *got = multiply(&gk_cpu_backend, *step, input[0], 2),
                    *want = multiply(&gk_scalar_backend, *step, input[0], 2);
        float error = 0, share = 0;
        for (int row = 0; row < ROWS; row++) {
            error += fabsf(got[ROWS + row] - want[ROWS + row]);
            share += fabsf(want[ROWS + row] - want[row]);
        }
        assert_true(error < 0.02f * share);
    }
}

static void check_linear(const char *what, gk_linear_step step) {
    int64_t width = linear_program(step)->width[step.output];
    const gk_batch batches[] = {{.count = 1, .output_count = 1},
                                {.count = 26, .first_output = 3, .output_count = 14},
                                {.count = 3, .first_output = 2, .output_count = 1},
                                {.count = 2}};
    for (const gk_batch *batch = batches; batch < batches + GK_COUNT(batches); batch++) {
        const float *input = exact_activations(batch->count, step.matrix[0].cols);
        const float *before = random_floats(batch->count * width, 1);
        assert_all_near(what, run_linear(&gk_cpu_backend, step, *batch, input, before, 3),
                        run_linear(&gk_scalar_backend, step, *batch, input, before, 1), batch->count * width, 2e-4f);
    }
}

static void linear_steps_norm_and_finish(void **state) {
    (void)state;
    gk_matrix q = random_matrix(GK_TYPE_Q4_0, 45, 64, true), k = random_matrix(GK_TYPE_F16, 7, 64, false);
    gk_matrix up = random_matrix(GK_TYPE_Q5_1, 45, 64, true), odd = random_matrix(GK_TYPE_F32, 45, 51, true);
    gk_norm rms = {.kind = GK_NORM_RMS, .eps = 0.1f, .gain = random_floats(51, 2)},
            layer = {.kind = GK_NORM_LAYER, .eps = 0.1f, .gain = rms.gain, .bias = random_floats(51, 1)};
    gk_buffer in = GK_BUF_RESIDUAL, out = GK_BUF_HIDDEN;
    check_linear("three types",
                 (gk_linear_step){
                     .input = in, .output = out, .matrix_count = 3, .matrix = {q, k, up}, .finish = GK_FINISH_STORE});
    check_linear("clamp", (gk_linear_step){.input = in,
                                           .output = out,
                                           .matrix_count = 3,
                                           .matrix = {k, q, q},
                                           .finish = GK_FINISH_STORE,
                                           .clamp = 1.5f});
    check_linear(
        "add", (gk_linear_step){.input = in, .output = out, .matrix_count = 1, .matrix = {q}, .finish = GK_FINISH_ADD});
    check_linear("gelu", (gk_linear_step){.input = in,
                                          .output = out,
                                          .matrix_count = 1,
                                          .matrix = {up},
                                          .finish = GK_FINISH_ACTIVATE,
                                          .activation = GK_GELU});
    check_linear("gate", (gk_linear_step){.input = in,
                                          .output = out,
                                          .matrix_count = 2,
                                          .matrix = {q, up},
                                          .finish = GK_FINISH_GATE,
                                          .activation = GK_SILU});
    check_linear(
        "layer norm",
        (gk_linear_step){
            .input = in, .output = out, .norm = layer, .matrix_count = 1, .matrix = {odd}, .finish = GK_FINISH_STORE});
    check_linear("logits", (gk_linear_step){.input = in,
                                            .output = GK_BUF_LOGITS,
                                            .norm = rms,
                                            .matrix_count = 1,
                                            .matrix = {odd},
                                            .finish = GK_FINISH_STORE});
}

static void zeros_stay_zero_and_nans_stay_nan(void **state) {
    (void)state;
    gk_linear_step step = {.input = GK_BUF_RESIDUAL,
                           .output = GK_BUF_HIDDEN,
                           .matrix_count = 1,
                           .matrix = {random_matrix(GK_TYPE_Q4_0, 8, 64, false)}};
    float input[3][64] = {[1][3] = NAN, [2][63] = INFINITY};
    const float *got = run_linear(&gk_cpu_backend, step, (gk_batch){.count = 3}, input[0], NULL, 1);
    for (int row = 0; row < 8; row++)
        assert_true(got[row] == 0 && isnan(got[8 + row]) && !isfinite(got[16 + row]));
}

/* ---- Other steps */

/* `batches` holds positions and counts. The tolerance is that of an F16 cache. */
static void check_attention(gk_attend_step attend, gk_capacity capacity, const int (*batches)[2], size_t batch_count) {
    attend.scale = 3 / sqrtf((float)attend.head_size);
    attend.rope_freq = random_floats(attend.rope_pairs, 1);
    gk_program *program = GK_NEW(&arena, gk_program, 1);
    *program = (gk_program){gk_arena_copy(&arena, &(gk_step){GK_STEP_ATTEND, .attend = attend}, sizeof(gk_step)), 1};
    int64_t in = program->width[GK_BUF_QKV] = (attend.heads + 2 * attend.kv_heads) * attend.head_size;
    int64_t out = program->width[GK_BUF_ATTN] = attend.heads * attend.head_size;
    runner runners[3];
    for (int i = 0; i < 3; i++) {
        capacity.threads = i == 2 ? 3 : 1;
        runners[i] = start(i ? &gk_cpu_backend : &gk_scalar_backend, program, capacity);
    }
    for (size_t b = 0; b < batch_count; b++) {
        int count = batches[b][1];
        const float *qkv = random_floats(count * in, 1), *results[3];
        for (int i = 0; i < 3; i++) {
            put(runners[i], GK_BUF_QKV, count, qkv);
            run(runners[i], (gk_batch){.position = batches[b][0], .count = count});
            results[i] = get(runners[i], GK_BUF_ATTN, count);
        }
        assert_all_near("attention", results[1], results[0], count * out, 1e-3f);
        assert_all_near("three threads and one", results[2], results[1], count * out, 0);
        put(runners[2], GK_BUF_QKV, 1, qkv + (count - 1) * in);
        run(runners[2], (gk_batch){.position = batches[b][0] + count - 1, .count = 1});
        assert_all_near("alone and in a batch", get(runners[2], GK_BUF_ATTN, 1), results[1] + (count - 1) * out, out,
                        0);
    }
}

static void attention_has_every_option(void **state) {
    (void)state;
    static const int batches[][2] = {{0, 1}, {1, 29}, {30, 1}, {31, 4}, {5, 2}, {7, 1}};
    gk_norm norm = {.kind = GK_NORM_RMS, .eps = 1e-5f, .gain = random_floats(64, 1)};
    const gk_attend_step steps[] = {
        {8, 1, 64, .rope = GK_ROPE_ADJACENT, .rope_pairs = 32},  {6, 2, 64, norm, norm, GK_ROPE_HALVES, 32},
        {2, 2, 80, .rope = GK_ROPE_HALVES, .rope_pairs = 10},    {7, 1, 6, .rope = GK_ROPE_ADJACENT, .rope_pairs = 1},
        {3, 3, 50, .alibi = (const float[]){0.5f, 0.1f, 0.01f}}, {2, 1, GK_BASIC_HEAD_SIZE},
    };
    for (size_t i = 0; i < GK_COUNT(steps); i++)
        check_attention(steps[i], (gk_capacity){35, 35, 1}, batches, GK_COUNT(batches));
    for (int q8 = 1; q8 < 4; q8++) /* Without RoPE or norms, so that both back ends round the very same keys. */
        for (size_t i = 4; i < GK_COUNT(steps); i++)
            check_attention(steps[i], (gk_capacity){35, 35, 1, .q8_keys = q8 & 1, .q8_values = q8 & 2}, batches,
                            GK_COUNT(batches));
}

static void attention_spans_a_long_cache(void **state) {
    (void)state;
    static const int batches[][2] = {{0, 250}, {250, 261}, {511, 1}, {512, 1}, {513, 520}, {1033, 1}, {256, 1}};
    gk_attend_step step = {.heads = 4, .kv_heads = 2, .head_size = 6, .alibi = (const float[]){0, 0.001f, 0.01f, 0.5f}};
    check_attention(step, (gk_capacity){1034, 520, 1}, batches, GK_COUNT(batches));
    step.window = 600;
    step.sinks = (const float[]){-1, 0, 5, 200};
    check_attention(step, (gk_capacity){1034, 520, 1, .q8_keys = true, .q8_values = true}, batches, GK_COUNT(batches));
    /* More spans than are shared out at once. Both caches start as zeros. */
    check_attention((gk_attend_step){2, 1, 6}, (gk_capacity){8500, 300, 1},
                    (const int[][2]){{0, 300}, {8190, 9}, {8199, 1}}, 3);
}

static void embeds_and_scores(void **state) {
    (void)state;
    gk_step step = {GK_STEP_EMBED,
                    .embed = {random_matrix(GK_TYPE_Q8_0, 9, 64, false), random_matrix(GK_TYPE_F16, 8, 64, false)}};
    gk_program program = {&step, 1, {[GK_BUF_RESIDUAL] = 64, [GK_BUF_LOGITS] = 1001}};
    runner cpu = start(&gk_cpu_backend, &program, (gk_capacity){.context = 8, .batch = 3, .outputs = 3, .threads = 2});
    runner scalar =
        start(&gk_scalar_backend, &program, (gk_capacity){.context = 8, .batch = 3, .outputs = 3, .threads = 1});
    gk_batch batch = {.tokens = (const int32_t[]){8, 0, 5}, .count = 3, .position = 5};
    run(cpu, batch);
    run(scalar, batch);
    assert_all_near("embedding", get(cpu, GK_BUF_RESIDUAL, 3), get(scalar, GK_BUF_RESIDUAL, 3), 3 * 64, 0);

    const int32_t targets[] = {0, 1000, 77};
    float loss[3], *logits = random_floats(3 * 1001, 100);
    put(cpu, GK_BUF_LOGITS, 3, logits);
    assert_int_equal(gk_cpu_backend.score(cpu.session, targets, 3, loss, NULL), GK_OK);
    for (int i = 0; i < 3; i++, logits += 1001) {
        double total = 0;
        for (int token = 0; token < 1001; token++)
            total += exp((double)logits[token]);
        assert_near("loss", i, loss[i], (float)(log(total) - logits[targets[i]]), 3e-5f);
    }
}

/* ---- Threads */

static void *run_often(void *opaque) {
    const runner *r = opaque;
    for (int i = 0; i < 20; i++)
        r->backend->run(r->session, &(gk_batch){.count = i % 2 ? 1 : 14, .end_step = 2}, NULL);
    return NULL;
}

/* Both steps add, so a task that ran twice, never or early would show. */
static void any_team_gives_the_same_bits(void **state) {
    (void)state;
    gk_linear_step there = {.input = GK_BUF_RESIDUAL,
                            .output = GK_BUF_HIDDEN,
                            .matrix_count = 1,
                            .matrix = {random_matrix(GK_TYPE_Q4_0, 160, 96, true)}};
    gk_linear_step back = {.input = GK_BUF_HIDDEN,
                           .output = GK_BUF_RESIDUAL,
                           .matrix_count = 1,
                           .matrix = {random_matrix(GK_TYPE_F16, 96, 160, true)}};
    there.finish = back.finish = GK_FINISH_ADD;
    gk_step steps[] = {{GK_STEP_LINEAR, .linear = there}, {GK_STEP_LINEAR, .linear = back}};
    gk_program program = {steps, 2, {[GK_BUF_RESIDUAL] = 96, [GK_BUF_HIDDEN] = 160}};
    enum { TEAMS = 4 };
    runner runners[TEAMS];
    pthread_t threads[TEAMS - 1];
    for (int i = 0; i < TEAMS; i++) {
        runners[i] = start(&gk_cpu_backend, &program,
                           (gk_capacity){.context = 14, .batch = 14, .outputs = 1, .threads = 1 + 2 * i});
        gk_cpu_prepare_team(runners[i].session, 1 + 2 * i); /* However few processors there are. */
    }
    for (int i = 0; i < TEAMS - 1; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, run_often, &runners[i]), 0);
    run_often(&runners[TEAMS - 1]);
    for (int i = 0; i < TEAMS - 1; i++)
        assert_int_equal(pthread_join(threads[i], NULL), 0);
    for (int i = 1; i < TEAMS; i++)
        assert_all_near("team", get(runners[i], GK_BUF_RESIDUAL, 14), get(runners[0], GK_BUF_RESIDUAL, 14), 14 * 96, 0);
}

/* ---- Each table in turn */

static int reset(void **state) {
    (void)state;
    gk_arena_free(&arena);
    seed = 0;
    return 0;
}

static int test_table(const char *name, const gk_cpu_kernels *emulated) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(every_type_multiplies_exactly, reset),
        cmocka_unit_test_teardown(linear_steps_norm_and_finish, reset),
        cmocka_unit_test_teardown(no_batch_changes_a_bit, reset),
        cmocka_unit_test_teardown(outliers_spare_their_neighbours, reset),
        cmocka_unit_test_teardown(zeros_stay_zero_and_nans_stay_nan, reset),
        cmocka_unit_test_teardown(attention_has_every_option, reset),
        cmocka_unit_test_teardown(attention_spans_a_long_cache, reset),
        cmocka_unit_test_teardown(embeds_and_scores, reset),
        cmocka_unit_test_teardown(any_team_gives_the_same_bits, reset),
    };
    setenv("GGKIT_CPU", name, 1);
    bool native = gk_cpu_choose(&kernels, &name, NULL) == GK_OK;
    printf("%s: %s\n", name, native ? "native" : emulated ? "emulated" : "skipped");
    if (!native)
        kernels = emulated;
    return kernels ? cmocka_run_group_tests_name(name, tests, NULL, NULL) : 0;
}

int main(void) {
    int failures = test_table("portable", NULL) + test_table("avx2", NULL) + test_table("neon", NULL);
    return failures + test_table("avxvnni", &emulated_avxvnni) + test_table("avx512", &emulated_avx512) > 0;
}
