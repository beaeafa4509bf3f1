/* Whatever an architecture remembers, a sequence's logits are the same however it is fed. With arguments, those GGUF
 * files are tried in place of generated models. With "--offload DEVICE LAYERS CPU_EXPERT_LAYERS ARCH", one generated
 * model is tried on a GPU. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include <cmocka.h>

#include "base/random.h"
#include "format/gguf.h"
#include "runtime/generate.h"
#include "runtime/selftest/synthetic.h"

enum { LENGTH = 900, BATCH = 100, REPEAT = 480, MOST_VOCAB = 4096, MOST_WIDTH = 256 };

static gk_error err;

static void ok(gk_status status) {
    if (status != GK_OK)
        fail_msg("%s", err.message);
}

static gk_model_options offload;
static gk_plan *plan;
static gk_model *tried, *scalar;
static gk_token text[LENGTH];
static size_t vocab;
/* After each token of one batch, by the back end that is tried and by the scalar one. */
static float expected[LENGTH * MOST_VOCAB], reference[LENGTH * MOST_VOCAB];

static gk_context *create(const gk_model *model, int batch) {
    gk_context *context;
    ok(gk_context_create(model, &(gk_context_options){.length = LENGTH, .batch = batch, .threads = 1}, &context, &err));
    return context;
}

static double distance(const float *a, const float *b, size_t count) {
    double error = 0, size = 0;
    for (size_t i = 0; i < count; i++) {
        error += pow(a[i] - b[i], 2);
        size += pow(b[i], 2);
    }
    return sqrt(error / size);
}

static void check_bits(const float *logits, size_t count) {
    double off = distance(logits, expected + (count - 1) * vocab, vocab);
    if (gk_model_has(tried, GK_FEATURE_SAME_BITS) ? off != 0 : !(off <= 0.01))
        fail_msg("%s, %s: the logits after %zu tokens are %g off", plan->path, gk_model_target(tried)->backend->name,
                 count, off);
}

/* The CPU's F16 cache rounds. */
static void check(const float *logits, size_t count) {
    double off = distance(logits, reference + (count - 1) * vocab, vocab);
    if (!(off <= 0.01))
        fail_msg("%s: the logits after %zu tokens are %g from the scalar ones", plan->path, count, off);
    check_bits(logits, count);
}

static void extend(gk_context *context, size_t end) {
    size_t count;
    const float *logits;
    gk_context_tokens(context, &count);
    ok(gk_context_eval(context, text + count, end - count, &logits, &err));
    check(logits, end);
}

static void check_feeding(void) {
    gk_context *context = create(tried, 37);
    for (size_t end = 1; end <= 20; end++)
        extend(context, end);
    static const size_t stops[][2] = {{20, 22},   {22, 300},  {295, 296}, {296, 850}, {850, 851},
                                      {851, 852}, {845, 860}, {400, 405}, {3, 9},     {0, 50}};
    for (size_t i = 0; i < GK_COUNT(stops); i++) {
        gk_context_truncate(context, stops[i][0]);
        extend(context, stops[i][1]);
    }
    /* Other tokens are put in, and shifted out again. */
    ok(gk_context_eval(context, text + 700, 40, NULL, &err));
    ok(gk_context_eval(context, text + 50, 30, NULL, &err));
    ok(gk_context_shift(context, 50, 40, &err));
    extend(context, 81);
    gk_context_free(context);
}

static void check_neighbours(void) {
    static const size_t starts[] = {0, 530, 5, 70}, counts[] = {9, 1, 30, 2};
    gk_sequence sequences[4];
    for (int i = 0; i < 4; i++) {
        sequences[i] = (gk_sequence){.context = create(tried, BATCH), .tokens = text + starts[i], .count = counts[i]};
        ok(gk_context_eval(sequences[i].context, text, starts[i], NULL, &err));
    }
    for (int round = 0; round < 2; round++) {
        ok(gk_context_eval_many(sequences, 4, &err));
        for (gk_sequence *s = sequences; s < sequences + 4; s++) {
            s->tokens += s->count;
            check(s->logits, (size_t)(s->tokens - text));
            s->count = 1;
        }
    }
    assert_int_equal(gk_context_evaluated(sequences[0].context), 42 + 4); /* It ran them all together. */
    for (int i = 0; i < 4; i++)
        gk_context_free(sequences[i].context);
}

/* A reply is generated, and then the template rewrites it and the end of its prompt. */
static void check_chat(void) {
    gk_context *context = create(tried, BATCH);
    const float *logits;
    extend(context, 500);
    for (int i = 0; i < 380; i++)
        ok(gk_context_eval(context, text + i, 1, &logits, &err));
    uint64_t before = gk_context_evaluated(context);
    gk_context_truncate(context, 497);
    extend(context, 540);
    assert_in_range(gk_context_evaluated(context) - before, 43, 43 + 8);
    gk_context_free(context);
}

/* The text is dictated. It repeats an earlier part with changes, so some guesses are right and some wrong. */
static void check_drafts(void) {
    gk_context *context = create(tried, BATCH);
    gk_generator g = {.options = {.max_tokens = -1, .fixed_length = true, .longest_draft = 12}};
    g.options.sampling.options = gk_sampler_defaults();
    g.options.sampling.options.temperature = 0;
    assert_int_equal(gk_generator_open(&g, &context), GK_OK);
    gk_generator_set_tokens(&g, text, REPEAT + 20);
    g.finish = GK_REPLY_END;
    for (size_t i = REPEAT + 20; i < REPEAT + 100; i++) {
        float dictated[MOST_VOCAB] = {0};
        dictated[text[i]] = 1;
        if (g.finish != GK_REPLY_OPEN)
            gk_generator_begin(&g);
        const float *logits = gk_generator_evaluate(&g);
        assert_non_null(logits);
        check_bits(logits, i);
        gk_generator_accept(&g, dictated);
    }
    assert_in_range(g.confirmed, 1, g.drafted - 1);
    gk_generator_close(&g);
}

/* Returns how many tokens a new context took from the file. */
static size_t resume(const char *path, size_t count, int batch) {
    gk_arena arena = {0};
    gk_prompt_cache *cache;
    gk_context *context = create(tried, batch);
    ok(gk_prompt_cache_open(&arena, path, context, false, &cache, &err));
    size_t restored = gk_prompt_cache_restore(cache, context, text, count);
    extend(context, count + 3);
    assert_int_equal(gk_context_evaluated(context), count + 3 - restored);
    gk_context_free(context);
    gk_arena_free(&arena);
    return restored;
}

static void check_prompt_cache(void) {
    char path[4096];
    snprintf(path, sizeof path, "%s/ggkit-cache-XXXXXX", getenv("TMPDIR") ? getenv("TMPDIR") : P_tmpdir);
    assert_int_equal(close(mkstemp(path)), 0);
    gk_arena arena = {0};
    gk_prompt_cache *cache;
    gk_context *context = create(tried, BATCH);
    ok(gk_prompt_cache_open(&arena, path, context, true, &cache, &err));
    extend(context, 333);
    ok(gk_prompt_cache_save(cache, context, text + 333, 2, &err));
    assert_int_equal(resume(path, 340, BATCH), 333);
    bool rewinds = !(tried->program.needs & (GK_FEATURE_WINDOWS | GK_FEATURE_RECURRENCE));
    assert_in_range(resume(path, 45, BATCH), rewinds ? 45 : 0, 45);
    assert_in_range(resume(path, 333, 500), rewinds ? 333 : 0, 333);
    unlink(path);
    gk_context_free(context);
    gk_arena_free(&arena);
}

/* With a batch as long as the context, no cache is a ring. */
static gk_status evaluate_whole(const gk_model *model, float *logits) {
    gk_context *whole = create(model, LENGTH);
    gk_status status = gk_context_eval_all(whole, text, LENGTH, logits, &err);
    gk_context_free(whole);
    return status;
}

static void check_embedding(void) {
    const gk_str texts[] = {gk_cstr("The king"), gk_cstr("is dead, and long may the next one reign over us all"),
                            gk_cstr("No")};
    size_t width = (size_t)gk_model_embedding_size(tried);
    float together[3 * MOST_WIDTH], alone[MOST_WIDTH];
    assert_in_range(width, 1, MOST_WIDTH);
    gk_context *wide = create(tried, BATCH), *narrow = create(scalar, 4);
    ok(gk_context_embed(wide, texts, 3, together, &err));
    for (size_t i = 0; i < 3; i++) {
        ok(gk_context_embed(narrow, &texts[i], 1, alone, &err));
        assert_true(distance(together + i * width, alone, width) < 0.01);
    }
    assert_true(distance(together, together + width, width) > 0.01);
    gk_context_free(wide);
    gk_context_free(narrow);
}

static void check_model(gk_model_options options) {
    ok(gk_model_load_plan(plan, &(gk_model_options){.device = "scalar"}, &scalar, &err));
    ok(gk_model_load_plan(plan, &options, &tried, &err));
    assert_int_equal(tried->gpu_layers, options.gpu_layers);
    vocab = (size_t)gk_model_vocab_size(tried);
    assert_in_range(vocab, 1, MOST_VOCAB);
    uint64_t random = 1;
    for (size_t i = 0; i < LENGTH; i++)
        text[i] = i > REPEAT && i < REPEAT + 100 && (i - REPEAT) % 23 ? text[i - 300]
                                                                      : (gk_token)(gk_random(&random) % vocab);
    check_embedding();
    gk_status status = evaluate_whole(scalar, reference);
    assert_int_equal(status, tried->hparams.arch->encoder ? GK_ERR_UNSUPPORTED : GK_OK);
    if (status == GK_OK) {
        if (gk_model_target(tried)->backend == &gk_scalar_backend)
            memcpy(expected, reference, LENGTH * vocab * sizeof(float));
        else
            ok(evaluate_whole(tried, expected));
        assert_true(distance(expected, reference, LENGTH * vocab) <= 0.01);
        check_feeding();
        check_neighbours();
        check_chat();
        if (gk_model_has(tried, GK_FEATURE_SAME_BITS))
            check_drafts();
        if (gk_model_saves_states(tried))
            check_prompt_cache();
    }
    gk_model_free(tried);
    gk_model_free(scalar);
}

/* Rounding may rightly give a token other experts, so for the CPU every token has them all. */
static void check_both_devices(void) {
    if (!offload.device)
        check_model((gk_model_options){.device = "scalar"});
    static const char *const keys[][2] = {{".expert_used_count", ".expert_count"},
                                          {".expert_group_used_count", ".expert_group_count"}};
    for (size_t i = 0; i < GK_COUNT(keys); i++)
        gk_meta_set_u32(&plan->meta, gk_arch_key(&plan->meta, keys[i][0]).text,
                        (uint32_t)gk_meta_int(&plan->meta, gk_arch_key(&plan->meta, keys[i][1]).text, 0));
    check_model(offload.device ? offload : (gk_model_options){.device = "cpu"});
    gk_plan_free(plan);
}

static void generated(void **state) {
    ok(gk_gguf_open("tests/data/models/gqa-q4_0.gguf", NULL, &plan, &err)); /* For its tokenizer. */
    gk_plan *source = plan;
    ok(gk_plan_create(((const gk_synth_family *)*state)->arch, &plan, &err));
    for (size_t i = 0; i < source->meta.count; i++)
        if (gk_str_starts(source->meta.entries[i].key, "tokenizer."))
            gk_meta_set(&plan->meta, source->meta.entries[i].key, source->meta.entries[i].value);
    gk_program program;
    ok(gk_synth_family_model(&(gk_synth){.plan = plan, .random = 5, .floats_only = true}, *state, &program, &err));
    check_both_devices();
    gk_plan_free(source);
}

static void stored(void **state) {
    ok(gk_gguf_open(*state, NULL, &plan, &err));
    check_both_devices();
}

static void a_window_keeps_only_a_window(void **state) {
    (void)state;
    gk_hparams h = {.arch = gk_arch_by_name(gk_cstr("gemma2")),
                    .layers = 2,
                    .width = 64,
                    .ffn = 64,
                    .heads = 4,
                    .kv_heads = 2,
                    .head_size = 16,
                    .window = {.size = 512, .period = 2, .head_size = 16}};
    assert_int_equal(gk_cache_bytes(&h, 100000), (100000 + 512 + 256) * 2 * 2 * 16 * sizeof(uint16_t));
}

int main(int argc, char **argv) {
    struct CMUnitTest tests[64] = {cmocka_unit_test(a_window_keeps_only_a_window)};
    size_t count = 1;
    if (argc == 6 && strcmp(argv[1], "--offload") == 0)
        offload = (gk_model_options){.device = argv[2],
                                     .gpu_layers = (int)strtol(argv[3], NULL, 10),
                                     .cpu_expert_layers = (int)strtol(argv[4], NULL, 10)};
    for (const gk_synth_family *family = gk_synth_families; family->arch; family++)
        if (offload.device ? strcmp(family->arch, argv[5]) == 0 : argc == 1)
            tests[count++] =
                (struct CMUnitTest){.name = family->arch, .test_func = generated, .initial_state = (void *)family};
    for (int i = 1; !offload.device && i < argc && count < GK_COUNT(tests); i++)
        tests[count++] = (struct CMUnitTest){.name = argv[i], .test_func = stored, .initial_state = argv[i]};
    return _cmocka_run_group_tests("families", tests, count, NULL, NULL);
}
