/* Every checkpoint in tests/data/convert/models, converted and run, gives the logits that transformers gave; and with
 * every adapter in tests/data/adapters, those that PEFT gave. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <glob.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "api/quantize.h"
#include "convert/convert.h"
#include "format/gguf.h"
#include "ggkit_run.h"

enum { PROMPT = 40, OUTPUTS = 4, VOCAB = 352, MODELS = 18, ADAPTERS = 14 };

/* Logits have a spread of about 1.2. The scalar device differs only by the form of GELU; the other also rounds its
 * cache to F16. */
typedef struct device {
    const char *name;
    float tolerance;
} device;
static device scalar = {"scalar", 0.001f}, cpu = {"cpu", 0.01f};

static gk_error err;

static void succeeds(gk_status status) {
    if (status != GK_OK)
        fail_msg("%s", err.message);
}

static void convert(const char *folder, const char *path) {
    gk_plan *plan;
    succeeds(gk_convert_open(folder, NULL, &plan, &err));
    succeeds(gk_gguf_write(plan, path, &(gk_writing){.threads = 1, .overwrite = true}, &err));
    gk_plan_free(plan);
}

/* One batch, then a token at a time. */
static float largest_difference(const char *path, gk_model_options options, const float *expected) {
    gk_token prompt[PROMPT];
    for (int i = 0; i < PROMPT; i++)
        prompt[i] = (7 + 37 * i) % 300;
    gk_model *model;
    gk_context *context;
    succeeds(gk_model_load(path, &options, &model, &err));
    succeeds(gk_context_create(model, &(gk_context_options){.length = PROMPT, .threads = 1}, &context, &err));
    assert_int_equal(gk_model_vocab_size(model), VOCAB);
    float largest = 0;
    for (size_t done = 0, end = PROMPT - OUTPUTS + 1; end <= PROMPT; done = end++, expected += VOCAB) {
        const float *logits;
        succeeds(gk_context_eval(context, prompt + done, end - done, &logits, &err));
        for (int i = 0; i < VOCAB; i++)
            largest = fmaxf(largest, isnan(logits[i]) ? INFINITY : fabsf(logits[i] - expected[i]));
    }
    gk_context_free(context);
    gk_model_free(model);
    return largest;
}

static void logits_are_those_of_transformers(void **state) {
    const device *on = *state;
    char path[] = "/tmp/ggkit-convert-XXXXXX";
    assert_int_equal(close(mkstemp(path)), 0);
    glob_t found;
    assert_int_equal(glob("tests/data/convert/models/*/logits.f32", 0, NULL, &found), 0);
    assert_int_equal(found.gl_pathc, MODELS);
    int wrong = 0;
    for (size_t i = 0; i < found.gl_pathc; i++) {
        gk_arena arena = {0};
        const gk_source *expected;
        succeeds(gk_source_open(&arena, found.gl_pathv[i], &expected, &err));
        assert_int_equal(expected->size, sizeof(float[OUTPUTS][VOCAB]));
        const char *folder = gk_path_folder(&arena, expected->path);
        convert(folder, path);
        float difference =
            largest_difference(path, (gk_model_options){.device = on->name}, (const float *)expected->data);
        print_message("%-8s %-20s %.1e\n", on->name, gk_path_name(folder), difference);
        wrong += difference > on->tolerance;
        gk_arena_free(&arena);
    }
    globfree(&found);
    unlink(path);
    assert_int_equal(wrong, 0);
}

static void convert_adapter(const char *folder, const char *model, const char *path) {
    gk_plan *base, *plan;
    succeeds(gk_gguf_open(model, NULL, &base, &err));
    succeeds(gk_convert_adapter(folder, base, &(gk_convert_options){0}, &plan, &err));
    succeeds(gk_gguf_write(plan, path, &(gk_writing){.threads = 1, .overwrite = true}, &err));
    gk_plan_free(plan);
}

static void merge(const char *model, const char *adapter, const char *path) {
    gk_plan *plan;
    gk_quantize_job job = {.adapters = &(gk_adapter){adapter, 1},
                           .adapter_count = 1,
                           .output = path,
                           .write = {.threads = 1, .overwrite = true}};
    succeeds(gk_gguf_open(model, NULL, &plan, &err));
    job.untie = !gk_plan_find(plan, gk_cstr(GK_OUTPUT_NAME));
    succeeds(gk_recipe_find("F32", &job.recipe, &err));
    succeeds(gk_quantize(plan, &job, &(gk_quantized){0}, &err));
    gk_plan_free(plan);
}

static void logits_are_those_of_peft(void **state) {
    const device *on = *state;
    char model[] = "/tmp/ggkit-base-XXXXXX", lora[] = "/tmp/ggkit-lora-XXXXXX", merged[] = "/tmp/ggkit-merged-XXXXXX";
    assert_int_equal(close(mkstemp(model)) | close(mkstemp(lora)) | close(mkstemp(merged)), 0);
    glob_t found;
    assert_int_equal(glob("tests/data/adapters/*/logits.f32", 0, NULL, &found), 0);
    assert_int_equal(found.gl_pathc, ADAPTERS);
    int wrong = 0;
    for (size_t i = 0; i < found.gl_pathc; i++) {
        gk_arena arena = {0};
        const gk_source *source;
        succeeds(gk_source_open(&arena, found.gl_pathv[i], &source, &err));
        assert_int_equal(source->size, sizeof(float[OUTPUTS][VOCAB]));
        const char *folder = gk_path_folder(&arena, source->path), *name = gk_path_name(folder);
        convert(gk_arena_printf(&arena, "tests/data/convert/models/%.*s", (int)strcspn(name, "+"), name).ptr, model);
        convert_adapter(folder, model, lora);
        merge(model, folder, merged);

        const float *expected = (const float *)source->data;
        const gk_adapter whole = {lora}, parts[] = {{lora, 1.5f}, {lora, -0.5f}};
        const gk_model_options plain = {.device = on->name};
        float without = largest_difference(model, plain, expected);
        float within = largest_difference(merged, plain, expected);
        float beside = largest_difference(
            model, (gk_model_options){.device = on->name, .adapters = &whole, .adapter_count = 1}, expected);
        float in_parts = largest_difference(
            model, (gk_model_options){.device = on->name, .adapters = parts, .adapter_count = 2}, expected);
        print_message("%-8s %-28s merged %.1e, applied %.1e, in two parts %.1e, left out %.1e\n", on->name, name,
                      within, beside, in_parts, without);
        wrong += fmaxf(within, fmaxf(beside, in_parts)) > on->tolerance || without < 0.5f;
        gk_arena_free(&arena);
    }
    globfree(&found);
    unlink(model);
    unlink(lora);
    unlink(merged);
    assert_int_equal(wrong, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(logits_are_those_of_transformers, &scalar),
        cmocka_unit_test_prestate(logits_are_those_of_transformers, &cpu),
        cmocka_unit_test_prestate(logits_are_those_of_peft, &scalar),
        cmocka_unit_test_prestate(logits_are_those_of_peft, &cpu),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
