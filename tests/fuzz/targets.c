#include "tests/fuzz/targets.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "convert/about.h"
#include "convert/card.h"
#include "convert/config.h"
#include "convert/convert.h"
#include "convert/weights.h"
#include "format/gguf.h"
#include "format/outfile.h"
#include "ggkit_grammar.h"
#include "ggkit_run.h"
#include "ggkit_tools.h"
#include "migrate/migrate.h"
#include "quantize/imatrix.h"
#include "quantize/rules.h"
#include "runtime/prompt_cache.h"
#include "text/template.h"
#include "text/tokenizer.h"

#define TINY_MODEL "tests/data/models/gqa-q4_0.gguf"

static gk_error err;

/* A view with a stride of 0 can promise any amount of data, so only the start of each tensor is read. */
static void read_tensors(const gk_plan *plan) {
    static float rows[1 << 16];
    for (size_t i = 0; i < plan->tensor_count; i++) {
        const gk_tensor *tensor = &plan->tensors[i];
        uint64_t fitting = sizeof rows / GK_MAX(gk_tensor_row_bytes(tensor), 1);
        gk_tensor_read(tensor, 0, GK_MIN(gk_tensor_rows(tensor), (int64_t)fitting), rows, &err);
    }
}

static void fuzz_gguf(const char *path, const char *scratch) {
    gk_plan *plan;
    if (gk_gguf_open(path, NULL, &plan, &err) != GK_OK)
        return;
    char text[64];
    for (size_t i = 0; i < gk_file_key_count(plan); i++)
        gk_file_describe_value(plan, i, text, sizeof text);
    const gk_finding *findings;
    gk_file_verify(plan, 1, NULL, &findings, &err);
    gk_plan *copy = NULL;
    if (gk_gguf_write(plan, scratch, &(gk_writing){.threads = 1, .overwrite = true}, &err) == GK_OK &&
        gk_gguf_open(scratch, NULL, &copy, &err) != GK_OK)
        abort(); /* What we write, we must read. */
    gk_plan_free(copy);
    gk_plan_free(plan);
}

static void fuzz_migrate(const char *path, const char *scratch) {
    gk_plan *plan = NULL;
    gk_file_open_stored(path, &plan, &err);
    gk_plan_free(plan);
    gk_migrate(path, scratch, &(gk_migrate_options){.threads = 1, .overwrite = true}, &err);
}

static void fuzz_adapter(const char *path, const char *scratch) {
    (void)scratch;
    gk_plan *base = NULL, *adapter = NULL;
    if (gk_gguf_open(TINY_MODEL, NULL, &base, &err) != GK_OK)
        abort();
    if (gk_migrate_open(path, base, &adapter, &err) == GK_OK)
        read_tensors(adapter);
    gk_plan_free(adapter);
    gk_plan_free(base);
}

static void tokenize_samples(const gk_tokenizer *tokenizer, gk_str text) {
    gk_token *tokens;
    size_t count;
    if (gk_tokenize(tokenizer, text.ptr, text.len, GK_TOKENIZE_BOS | GK_TOKENIZE_SPECIAL, &tokens, &count, &err) !=
        GK_OK)
        return;
    for (size_t i = 0; i < count; i++)
        gk_token_text(tokenizer, tokens[i]);
    free(tokens);
}

static void evaluate_on(const char *path, const char *device) {
    gk_model *model;
    gk_context *context;
    if (gk_model_load(path, &(gk_model_options){.device = device}, &model, &err) != GK_OK)
        return;
    tokenize_samples(gk_model_tokenizer(model), gk_cstr("ab  ba's 12\n<s>\xc3\xa9\xff"));
    if (gk_context_create(model, &(gk_context_options){.length = 8, .threads = 1}, &context, &err) == GK_OK) {
        const float *logits;
        gk_context_eval(context, &(gk_token){0}, 1, &logits, &err);
        gk_context_free(context);
    }
    gk_model_free(model);
}

static void fuzz_model(const char *path, const char *scratch) {
    (void)scratch;
    evaluate_on(path, "cpu");
    evaluate_on(path, "scalar");
}

static void fuzz_imatrix(const char *path, const char *scratch) {
    (void)scratch;
    gk_imatrix *imatrix;
    if (gk_imatrix_open(path, &imatrix, &err) == GK_OK)
        gk_imatrix_free(imatrix);
}

/* The rest need only a plan to own what they make. */
#define WITH_PLAN(name)                                                                                                \
    static void name##_into(gk_plan *plan, const gk_source *source);                                                   \
    static void name(const char *path, const char *scratch) {                                                          \
        (void)scratch;                                                                                                 \
        with_plan(path, name##_into);                                                                                  \
    }                                                                                                                  \
    static void name##_into(gk_plan *plan, const gk_source *source)

static void with_plan(const char *path, void (*parse)(gk_plan *, const gk_source *)) {
    gk_plan *plan;
    const gk_source *source;
    if (gk_plan_create(path, &plan, &err) != GK_OK || gk_plan_open_source(plan, path, &source, &err) != GK_OK)
        abort();
    parse(plan, source);
    gk_plan_free(plan);
}

WITH_PLAN(fuzz_card) {
    json_object *card;
    gk_card_read(plan, &plan->arena, source->path, &card, &err);
    gk_about_from_file(plan, source->path, &err);
}

WITH_PLAN(fuzz_safetensors) {
    if (gk_safetensors_read(plan, source, &err) == GK_OK)
        read_tensors(plan);
}

WITH_PLAN(fuzz_torch) {
    if (gk_torch_read(plan, source, &err) == GK_OK)
        read_tensors(plan);
}

WITH_PLAN(fuzz_config) {
    gk_config config;
    gk_config_read(plan, source->path, &config, &err);
}

static void parse_vocab(gk_plan *plan, const gk_source *source) {
    gk_vocab vocab;
    gk_tokenizer *tokenizer;
    if (gk_convert_vocab(plan, source->path, 0, &vocab, &err) != GK_OK)
        return;
    gk_vocab_write(&plan->meta, &vocab);
    if (gk_tokenizer_create(plan, &tokenizer, &err) != GK_OK)
        return;
    tokenize_samples(tokenizer, (gk_str){(const char *)source->data, GK_MIN(source->size, 512)});
    gk_tokenizer_free(tokenizer);
}

/* A tokenizer file is read as JSON only under such a name. */
static void fuzz_vocab(const char *path, const char *scratch) {
    char json_name[4096];
    snprintf(json_name, sizeof json_name, "%s.json", scratch);
    with_plan(path, parse_vocab);
    if (symlink(path, json_name) != 0)
        abort();
    with_plan(json_name, parse_vocab);
    unlink(json_name);
}

WITH_PLAN(fuzz_recipe) {
    gk_rules by_line = {&plan->arena}, by_word = {&plan->arena};
    gk_rules_read(&by_line, source->path, false, &err);
    gk_rules_read(&by_word, source->path, true, &err);
    gk_meta_assign(&plan->meta, gk_arena_str(&plan->arena, (gk_str){(const char *)source->data, source->size}).ptr,
                   &err);
}

WITH_PLAN(fuzz_template) {
    (void)plan;
    const gk_message messages[] = {{"system", gk_cstr(" Be brief. ")},
                                   {"user", gk_cstr("h\xc3\xa9llo\n")},
                                   {"assistant", gk_cstr("<think>a</think>b")},
                                   {"user", gk_cstr("")}};
    gk_template_input input = {messages, GK_COUNT(messages), gk_cstr("<s>"), gk_cstr("</s>"), true};
    gk_buf out = {0};
    gk_template_render((gk_str){(const char *)source->data, source->size}, &input, &out, &err);
    gk_buf_free(&out);
}

static void follow_grammar(const gk_grammar *grammar, const gk_tokenizer *tokenizer, int top_k, bool is_json) {
    static const float logits[1 << 12];
    gk_sampler_options options = gk_sampler_defaults();
    options.top_k = top_k;
    gk_sampler *sampler;
    gk_buf reply = {0};
    gk_token token = -1;
    if (gk_sampler_create((int)tokenizer->vocab.count, &options, &sampler, &err) != GK_OK)
        abort();
    bool started = gk_sampler_constrain(sampler, grammar, &err) == GK_OK;
    for (int i = 0; started && i < 64 && (token = gk_sample(sampler, logits, NULL, 0)) >= 0; i++)
        gk_buf_append(&reply, gk_token_text(tokenizer, token).ptr, gk_token_text(tokenizer, token).len);
    if (gk_token_is_end(tokenizer, token) && (!gk_is_utf8(gk_buf_str(&reply)) || (is_json && reply.len == 0)))
        abort();
    if (is_json && gk_sampler_check(sampler, &err) == GK_ERR_ARGUMENT)
        abort(); /* With a token for every byte, there is no dead end. */
    gk_buf_free(&reply);
    gk_sampler_free(sampler);
}

WITH_PLAN(fuzz_grammar) {
    (void)plan;
    gk_str text = {(const char *)source->data, source->size};
    gk_plan *file;
    gk_tokenizer *tokenizer;
    if (gk_gguf_open(TINY_MODEL, NULL, &file, &err) != GK_OK || gk_tokenizer_create(file, &tokenizer, &err) != GK_OK)
        abort();
    for (int is_json = 0; is_json < 2; is_json++) {
        gk_grammar *grammar;
        if ((is_json ? gk_grammar_from_schema : gk_grammar_parse)(text, tokenizer, &grammar, &err) == GK_OK)
            follow_grammar(grammar, tokenizer, text.len % 2 ? 4 : 0, is_json);
        gk_grammar_free(grammar);
    }
    gk_tokenizer_free(tokenizer);
    gk_plan_free(file);
}

/* Flips the input's bits in the start of a true file, and makes its hash right again. An input of odd size also
 * cuts that many bytes from the end. */
static void distort_prompt_cache(gk_arena *arena, const char *path, const gk_source *flips) {
    const gk_source *saved;
    uint64_t hash;
    if (gk_source_open(arena, path, &saved, &err) != GK_OK)
        abort();
    char *bytes = gk_arena_copy(arena, saved->data, saved->size);
    if (!bytes)
        abort();
    size_t size = saved->size - sizeof hash;
    size -= GK_MIN(size, flips->size % 2 * flips->size);
    for (size_t i = 0; i < GK_MIN(size, flips->size); i++)
        bytes[i] = (char)(bytes[i] ^ flips->data[i]);
    hash = XXH3_64bits(bytes, size);
    memcpy(bytes + size, &hash, sizeof hash);
    if (gk_outfile_save(path, NULL, true, (gk_str){bytes, size + sizeof hash}, &err) != GK_OK)
        abort();
}

static void fuzz_prompt_cache(const char *path, const char *scratch) {
    static const gk_token prompt[] = {1, 300, 301, 302};
    gk_arena arena = {0};
    const gk_source *flips;
    gk_model *model;
    gk_context *context;
    gk_prompt_cache *cache;
    unlink(scratch);
    if (gk_source_open(&arena, path, &flips, &err) != GK_OK || gk_model_load(TINY_MODEL, NULL, &model, &err) != GK_OK ||
        gk_context_create(model, &(gk_context_options){.length = 8, .threads = 1}, &context, &err) != GK_OK ||
        gk_context_eval(context, prompt, 3, NULL, &err) != GK_OK ||
        gk_prompt_cache_open(&arena, scratch, context, true, &cache, &err) != GK_OK ||
        gk_prompt_cache_save(cache, context, prompt + 3, 1, &err) != GK_OK)
        abort();
    distort_prompt_cache(&arena, scratch, flips);
    gk_context_truncate(context, 0);
    size_t count, restored = 0;
    if (gk_prompt_cache_open(&arena, scratch, context, false, &cache, &err) == GK_OK) {
        const gk_token *tokens = gk_prompt_cache_tokens(cache, &count);
        const float *logits;
        restored = gk_prompt_cache_restore(cache, context, tokens, count);
        gk_context_eval(context, prompt, 1, &logits, &err);
    }
    if (flips->size == 0 && restored != 3)
        abort(); /* What we write, we must read. */
    gk_context_free(context);
    gk_model_free(model);
    gk_arena_free(&arena);
}

fuzz_target *fuzz_target_named(const char *name) {
    static const struct {
        const char *name;
        fuzz_target *run;
    } targets[] = {
        {"gguf", fuzz_gguf},         {"migrate", fuzz_migrate},
        {"adapter", fuzz_adapter},   {"model", fuzz_model},
        {"imatrix", fuzz_imatrix},   {"safetensors", fuzz_safetensors},
        {"torch", fuzz_torch},       {"config", fuzz_config},
        {"vocab", fuzz_vocab},       {"recipe", fuzz_recipe},
        {"template", fuzz_template}, {"card", fuzz_card},
        {"request", fuzz_request},   {"reply", fuzz_reply},
        {"grammar", fuzz_grammar},   {"prompt-cache", fuzz_prompt_cache},
    };
    for (size_t i = 0; i < GK_COUNT(targets); i++)
        if (strcmp(name, targets[i].name) == 0)
            return targets[i].run;
    return NULL;
}
