/* What reaches the server from a client or from a model. The first byte of an input chooses its kind. */
#include <stdlib.h>

#include "base/source.h"
#include "serve/calls.h"
#include "serve/request.h"
#include "tests/fuzz/targets.h"

static gk_str read_input(gk_arena *arena, const char *path, unsigned *kind) {
    const gk_source *source;
    if (gk_source_open(arena, path, &source, NULL) != GK_OK || source->size == 0)
        return gk_cstr("");
    *kind = source->data[0];
    return gk_arena_str(arena, (gk_str){(const char *)source->data + 1, source->size - 1});
}

void fuzz_request(const char *path, const char *scratch) {
    (void)scratch;
    gk_arena arena = {0};
    unsigned kind = 0;
    gk_str body = read_input(&arena, path, &kind);
    gk_model *model;
    if (gk_model_load("tests/data/models/gqa-q4_0.gguf", NULL, &model, NULL) != GK_OK)
        abort();
    gk_served served = {.model = model,
                        .chat_template = "{# [TOOL_CALLS] #}{{ messages | tojson }}{{ tools }}<think>",
                        .max_tokens = -1,
                        .length = 4096};
    gk_request request;
    gk_request_read(&served, kind % (GK_REQUEST_DETOKENIZE + 1), body, &request, NULL);
    gk_request_free(&request);
    gk_model_free(model);
    gk_arena_free(&arena);
}

static bool same(const gk_buf *a, const gk_buf *b) {
    return gk_str_equal(gk_buf_str(a), gk_buf_str(b));
}

void fuzz_reply(const char *path, const char *scratch) {
    (void)scratch;
    gk_arena arena = {0};
    unsigned kind = 0;
    gk_str text = read_input(&arena, path, &kind);
    gk_call_form form = kind % (GK_CALLS_HARMONY + 1);
    text.len = GK_MIN(text.len, 4096);
    gk_reply whole = gk_reply_start(gk_cstr(form == GK_CALLS_HARMONY ? "<|start|>assistant" : ""), form), cut = whole;
    gk_reply_add(&whole, text);
    for (size_t i = 0; i < text.len; i++)
        gk_reply_add(&cut, (gk_str){text.ptr + i, 1});
    gk_reply_finish(&whole);
    gk_reply_finish(&cut);
    if (!same(&whole.reasoning, &cut.reasoning) || !same(&whole.content, &cut.content) ||
        !same(&whole.calls, &cut.calls))
        abort(); /* How it is cut must not matter. */
    json_object *tools =
        json_tokener_parse("[{'function': {'name': 'f', 'parameters': {'properties': {'s': {'type': 'string'}}}}}]");
    json_object *calls = gk_read_calls(form, gk_buf_str(&whole.calls), tools);
    gk_sort_members(&arena, calls);
    json_object_put(calls);
    json_object_put(tools);
    gk_reply_free(&whole);
    gk_reply_free(&cut);
    gk_arena_free(&arena);
}
