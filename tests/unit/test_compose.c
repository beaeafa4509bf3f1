/* The text that a model writes for its own calibration. */
#include "calibrate/compose.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

#include "calibrate/prompts.h"

enum { CHUNK = 96, CHUNKS = 34 }; /* More chunks than lanes, so that some lanes take a second. */

static gk_model *model;
static gk_context *context;
static gk_corpus corpus;

static int set_up(void **state) {
    (void)state;
    return gk_model_load("tests/data/models/gqa-q4_0.gguf", NULL, &model, NULL) != GK_OK ||
           gk_context_create(model, &(gk_context_options){.length = CHUNK, .threads = 1}, &context, NULL) != GK_OK ||
           gk_compose_prepare(context, "text", CHUNKS, &corpus, NULL) != GK_OK ||
           gk_compose(context, 7, NULL, &corpus, NULL) != GK_OK;
}

static int tear_down(void **state) {
    (void)state;
    gk_corpus_free(&corpus);
    gk_context_free(context);
    gk_model_free(model);
    return 0;
}

static void each_chunk_starts_with_its_opening(void **state) {
    (void)state;
    const gk_tokenizer *tokenizer = gk_model_tokenizer(model);
    for (int i = 0; i < CHUNKS; i++) {
        char *text;
        size_t len;
        gk_prompt prompt = gk_prompt_for(7, i, 0);
        assert_int_equal(gk_corpus_chunk(&corpus, i)[0], gk_tokenizer_added_bos(tokenizer));
        assert_int_equal(gk_detokenize(tokenizer, gk_corpus_chunk(&corpus, i), CHUNK, 0, &text, &len, NULL), GK_OK);
        size_t skip = prompt.is_question ? strlen("Question: ") : 0;
        assert_memory_equal(text + skip, prompt.text, GK_MIN(strlen(prompt.text), len - skip));
        free(text);
    }
}

/* A token drawn from another lane's logits, or after another chunk's state, would be in the tail that is cut off. */
static void each_chunk_ends_in_tokens_that_the_model_could_choose(void **state) {
    (void)state;
    int vocab = gk_model_vocab_size(model), checked = 0;
    float *logits = malloc((size_t)(CHUNK * vocab) * sizeof *logits);
    for (int i = 0; i < CHUNKS; i++) {
        const gk_token *tokens = gk_corpus_chunk(&corpus, i);
        bool is_own = strlen(gk_prompt_for(7, i, 0).text) < CHUNK / 2;
        gk_context_truncate(context, 0);
        assert_int_equal(gk_context_eval_all(context, tokens, CHUNK, logits, NULL), GK_OK);
        for (int at = 1; is_own && at < CHUNK; at++) {
            const float *row = logits + (at - 1) * vocab;
            float best = row[0];
            for (int token = 1; token < vocab; token++)
                best = GK_MAX(best, row[token]);
            assert_true(at < CHUNK * 3 / 4 || row[tokens[at]] > best - 7.5f);
            checked += at >= CHUNK * 3 / 4;
            is_own = !gk_token_is_end(gk_model_tokenizer(model), tokens[at]);
        }
    }
    assert_true(checked > 200);
    free(logits);
}

static void openings_are_varied_at_every_stride(void **state) {
    (void)state;
    for (int i = 0; i < 32; i++)
        for (int earlier = 0; earlier < i; earlier++)
            assert_string_not_equal(gk_prompt_for(3, i, 0).text, gk_prompt_for(3, earlier, 0).text);
    for (int stride = 1; stride <= 8; stride *= 2) {
        int questions = 0;
        for (int i = 0; i < 16; i++)
            questions += gk_prompt_for(0, i * stride, 0).is_question;
        assert_in_range(questions, 2, 4);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_chunk_starts_with_its_opening),
        cmocka_unit_test(each_chunk_ends_in_tokens_that_the_model_could_choose),
        cmocka_unit_test(openings_are_varied_at_every_stride),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
