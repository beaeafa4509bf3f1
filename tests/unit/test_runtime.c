/* The public interface of ggkit_run.h, and nothing else. */
#include "ggkit_run.h"

#include <math.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#define MODEL "tests/data/models/gqa-q4_0.gguf"

enum { LENGTH = 48, MOST_VOCAB = 4096, THREADS = 4 };

typedef struct {
    float values[MOST_VOCAB];
} scores;

static gk_token text[LENGTH];
static gk_error err;

static gk_model *load(gk_model_options options) {
    gk_model *model;
    if (gk_model_load(MODEL, &options, &model, &err) != GK_OK)
        fail_msg("%s", err.message);
    assert_in_range(gk_model_vocab_size(model), 300, MOST_VOCAB);
    return model;
}

static gk_context *create(const gk_model *model, int batch) {
    gk_context *context;
    assert_int_equal(
        gk_context_create(model, &(gk_context_options){.length = LENGTH, .batch = batch, .threads = 1}, &context, &err),
        GK_OK);
    return context;
}

static scores eval(const gk_model *model, gk_context *context, const gk_token *tokens, size_t count) {
    const float *logits;
    scores out = {0};
    assert_int_equal(gk_context_eval(context, tokens, count, &logits, &err), GK_OK);
    memcpy(out.values, logits, (size_t)gk_model_vocab_size(model) * sizeof *logits);
    return out;
}

static scores eval_afresh(gk_model_options options, int batch, const gk_token *tokens, size_t count) {
    gk_model *model = load(options);
    gk_context *context = create(model, batch);
    scores out = eval(model, context, tokens, count);
    gk_context_free(context);
    gk_model_free(model);
    return out;
}

static bool same(scores a, scores b) {
    for (int i = 0; i < MOST_VOCAB; i++)
        if (a.values[i] != b.values[i])
            return false;
    return true;
}

static const gk_model_options scalar = {.device = "scalar"};

static void test_batch_size_does_not_matter(void **state) {
    (void)state;
    scores whole = eval_afresh(scalar, LENGTH, text, LENGTH);
    assert_true(same(whole, eval_afresh(scalar, 1, text, LENGTH)));
    assert_true(same(whole, eval_afresh(scalar, 7, text, LENGTH)));
    assert_false(same(whole, eval_afresh(scalar, 7, text + 1, LENGTH - 1)));
}

static void test_weights_in_private_memory(void **state) {
    (void)state;
    scores mapped = eval_afresh((gk_model_options){0}, 0, text, 9);
    assert_true(same(mapped, eval_afresh((gk_model_options){.no_mmap = true}, 0, text, 9)));
    assert_true(same(mapped, eval_afresh((gk_model_options){.no_mmap = true, .mlock = true}, 0, text, 9)));
}

static void test_truncating_forgets(void **state) {
    (void)state;
    gk_model *model = load(scalar);
    gk_context *context = create(model, 16);
    eval(model, context, text, 10);
    eval(model, context, text + 3, 30);
    gk_context_truncate(context, 10);
    gk_context_truncate(context, 1000);
    assert_true(same(eval(model, context, text + 10, 5), eval_afresh(scalar, 0, text, 15)));
    gk_context_free(context);
    gk_model_free(model);
}

static void test_shifting_equals_never_having_seen(void **state) {
    (void)state;
    gk_token kept[LENGTH];
    memcpy(kept, text, 4 * sizeof *text);
    memcpy(kept + 4, text + 7, (LENGTH - 7) * sizeof *text);
    kept[LENGTH - 3] = 5;

    gk_model *model = load(scalar);
    gk_context *context = create(model, 16);
    eval(model, context, text, LENGTH);
    assert_int_equal(gk_context_shift(context, 4, 3, &err), GK_OK);
    size_t count;
    assert_memory_equal(gk_context_tokens(context, &count), kept, (LENGTH - 3) * sizeof *kept);
    assert_int_equal(count, LENGTH - 3);
    assert_true(same(eval(model, context, kept + count, 1), eval_afresh(scalar, 0, kept, count + 1)));
    assert_int_equal(gk_context_shift(context, 40, SIZE_MAX, &err), GK_ERR_ARGUMENT);
    gk_context_free(context);
    gk_model_free(model);
}

static void test_refusals_change_nothing(void **state) {
    (void)state;
    gk_model *model = load(scalar);
    gk_context *context = create(model, 4), *other;
    const float *logits;
    eval(model, context, text, 2);
    assert_int_equal(gk_context_eval(context, text, LENGTH - 1, NULL, &err), GK_ERR_LIMIT);
    assert_int_equal(gk_context_eval(context, text, 0, &logits, &err), GK_ERR_ARGUMENT);
    assert_int_equal(gk_context_eval(context, (gk_token[]){1, 2, 3, 4, 5, -1}, 6, NULL, &err), GK_ERR_ARGUMENT);
    assert_int_equal(gk_context_eval(context, (gk_token[]){gk_model_vocab_size(model)}, 1, NULL, NULL),
                     GK_ERR_ARGUMENT);
    assert_true(same(eval(model, context, text + 2, 1), eval_afresh(scalar, 0, text, 3)));
    assert_int_equal(gk_context_create(model, &(gk_context_options){.length = -1}, &other, &err), GK_ERR_ARGUMENT);
    assert_null(other);
    gk_context_free(context);
    gk_model_free(model);

    assert_int_equal(gk_model_load(MODEL, &(gk_model_options){.rope_freq_base = NAN}, &model, &err), GK_ERR_ARGUMENT);
    assert_int_equal(gk_model_load("no such file", NULL, &model, &err), GK_ERR_IO);
    assert_null(model);
}

typedef struct {
    const gk_model *model;
    int first;
    gk_status status;
    gk_token generated[LENGTH / 2];
} worker;

/* cmocka's assertions belong to the main thread. */
static void *generate(void *state) {
    worker *w = state;
    gk_context *context;
    const float *logits;
    w->status = gk_context_create(w->model, &(gk_context_options){.length = LENGTH, .threads = 1 + w->first % 2},
                                  &context, NULL);
    if (w->status == GK_OK)
        w->status = gk_context_eval(context, text + w->first, LENGTH / 2, &logits, NULL);
    for (gk_token *next = w->generated; w->status == GK_OK && next < w->generated + LENGTH / 2; next++) {
        for (gk_token token = 0; token < gk_model_vocab_size(w->model); token++)
            *next = logits[token] > logits[*next] ? token : *next;
        w->status = gk_context_eval(context, next, 1, &logits, NULL);
    }
    gk_context_free(context);
    return NULL;
}

static void test_threads_share_a_model(void **state) {
    (void)state;
    gk_model *model = load((gk_model_options){0});
    worker workers[THREADS];
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) {
        workers[i] = (worker){.model = model, .first = i};
        assert_int_equal(pthread_create(&threads[i], NULL, generate, &workers[i]), 0);
    }
    for (int i = 0; i < THREADS; i++) {
        worker alone = {.model = model, .first = i};
        generate(&alone);
        pthread_join(threads[i], NULL);
        assert_int_equal(workers[i].status, GK_OK);
        assert_memory_equal(workers[i].generated, alone.generated, sizeof alone.generated);
    }
    gk_model_free(model);
}

int main(void) {
    for (int i = 0; i < LENGTH; i++)
        text[i] = 1 + i * 37 % 293;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_batch_size_does_not_matter), cmocka_unit_test(test_weights_in_private_memory),
        cmocka_unit_test(test_truncating_forgets),         cmocka_unit_test(test_shifting_equals_never_having_seen),
        cmocka_unit_test(test_refusals_change_nothing),    cmocka_unit_test(test_threads_share_a_model),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
