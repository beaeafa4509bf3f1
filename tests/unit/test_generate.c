/* The generator of runtime/generate.h. Its tokens are dictated through the logits that it is asked to accept. */
#include "runtime/generate.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

enum { MOST_VOCAB = 4096 };

static gk_model *model;
static gk_generator g;
static gk_buf sent;

static void collect(void *buf, gk_str text) {
    gk_buf_append(buf, text.ptr, text.len);
}

static int set_up(void **state) {
    (void)state;
    gk_context *context;
    g = (gk_generator){.options = {.max_tokens = 8, .user = &sent, .on_text = collect}};
    g.options.sampling.options = gk_sampler_defaults();
    g.options.sampling.options.temperature = 0;
    assert_int_equal(gk_model_load("tests/data/models/gqa-q4_0.gguf", NULL, &model, NULL), GK_OK);
    assert_in_range(gk_model_vocab_size(model), 320, MOST_VOCAB);
    assert_int_equal(
        gk_context_create(model, &(gk_context_options){.length = 64, .batch = 1, .threads = 1}, &context, NULL), GK_OK);
    return gk_generator_open(&g, &context) != GK_OK;
}

static int tear_down(void **state) {
    (void)state;
    gk_generator_close(&g);
    gk_model_free(model);
    gk_buf_free(&sent);
    return 0;
}

static void stop_at(const char *stop) {
    gk_buf_append(&g.options.stops, (gk_str[]){gk_cstr(stop)}, sizeof(gk_str));
}

/* Makes the model say `text`, a token for each byte, and checks all that has been sent so far. */
static void say(const char *text, const char *expected, gk_finish_reason finish) {
    for (; *text; text++) {
        float logits[MOST_VOCAB] = {0};
        assert_int_equal(g.finish, GK_REPLY_OPEN);
        assert_non_null(gk_generator_evaluate(&g));
        assert_in_range(g.tokenizer->byte_tokens[(uint8_t)*text], 0, MOST_VOCAB - 1);
        logits[g.tokenizer->byte_tokens[(uint8_t)*text]] = 1;
        gk_generator_accept(&g, logits);
    }
    assert_string_equal(sent.len ? sent.data : "", expected);
    assert_int_equal(g.finish, finish);
}

static void a_stop_that_spans_tokens_is_held_back(void **state) {
    (void)state;
    stop_at("aab");
    gk_generator_begin(&g);
    say("xaa", "x", GK_REPLY_OPEN);
    say("c", "xaac", GK_REPLY_OPEN);
    say("aaa", "xaaca", GK_REPLY_OPEN);
    say("b", "xaaca", GK_REPLY_STOP);
}

static void a_whole_stop_prevails_over_the_start_of_another(void **state) {
    (void)state;
    stop_at("abcd");
    stop_at("bc");
    gk_generator_begin(&g);
    say("abc", "a", GK_REPLY_STOP);
}

static void held_text_is_sent_when_the_reply_ends(void **state) {
    (void)state;
    stop_at("ab cd");
    g.options.trim = true;
    gk_generator_begin(&g);
    say(" \nxy ab ", "xy", GK_REPLY_OPEN);
    assert_null(gk_generator_evaluate(&g));
    say("", "xy ab", GK_REPLY_LENGTH);
}

static void a_verbatim_reply_includes_its_stop(void **state) {
    (void)state;
    stop_at("abc");
    g.options.verbatim = true;
    gk_generator_begin(&g);
    say("xab", "xab", GK_REPLY_OPEN);
    say("c", "xabc", GK_REPLY_STOP);
    gk_generator_begin(&g); /* No stop spans two replies. */
    say("ab", "xabcab", GK_REPLY_OPEN);
    gk_generator_begin(&g);
    say("c", "xabcabc", GK_REPLY_OPEN);
}

static void a_grammar_waits_for_open_reasoning(void **state) {
    (void)state;
    gk_grammar *grammar;
    assert_int_equal(gk_grammar_parse(gk_cstr("root ::= \"7\"+"), g.tokenizer, &grammar, NULL), GK_OK);
    g.options.grammar = grammar;
    g.options.max_tokens = 16;
    assert_true(gk_generator_add_prompt(&g, gk_cstr("a<think>\n")));
    gk_generator_begin(&g);
    say("x<</think>x", "x<</think>7", GK_REPLY_OPEN);
    gk_generator_add_text(&g, gk_cstr("<think> b"), 0);
    gk_generator_begin(&g);
    say("x", "x<</think>77", GK_REPLY_OPEN);
    gk_grammar_free(grammar);
}

/* Replies to `tokens`, and gives how many of them had to be evaluated. */
static size_t reply_to(const gk_token *tokens, size_t count) {
    size_t before = g.prompt_time.tokens, held;
    gk_buf_free(&sent);
    gk_generator_set_tokens(&g, tokens, count);
    assert_int_equal(gk_generator_reply(&g), GK_REPLY_LENGTH);
    assert_memory_equal(gk_context_tokens(g.context, &held), tokens, count * sizeof *tokens);
    assert_int_equal(held, count + 7); /* The last token of a reply is only queued. */
    return g.prompt_time.tokens - before;
}

static void only_what_the_cache_lacks_is_evaluated(void **state) {
    (void)state;
    const gk_token first[] = {1, 300, 301, 302, 303, 304}, second[] = {1, 300, 301, 302, 310, 311, 312};
    assert_int_equal(reply_to(first, 6), 6);
    const char *fresh = gk_arena_str(&g.arena, gk_buf_str(&sent)).ptr;
    assert_int_equal(reply_to(second, 7), 3);
    assert_string_not_equal(sent.data, fresh);
    assert_int_equal(reply_to(first, 6), 2);
    assert_string_equal(sent.data, fresh);
    assert_int_equal(reply_to(first, 6), 1);
    assert_string_equal(sent.data, fresh);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(a_stop_that_spans_tokens_is_held_back),  TEST(a_whole_stop_prevails_over_the_start_of_another),
        TEST(held_text_is_sent_when_the_reply_ends),  TEST(a_verbatim_reply_includes_its_stop),
        TEST(only_what_the_cache_lacks_is_evaluated), TEST(a_grammar_waits_for_open_reasoning),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
