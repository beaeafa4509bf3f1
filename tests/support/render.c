/* Renders chat templates for tests/cli/test_templates.py. A case is NUL-terminated fields on standard input: the
 * template or a built-in one's name, then a role and a content for each message, then an empty role. Each gives
 * "+OUTPUT" or
 * "-ERROR", and a NUL. With an argument, every character of the contents is quoted, as if it began a control token. */
#include <stdio.h>

#include "base/source.h"
#include "base/str.h"
#include "model/chat_templates.h"
#include "text/template.h"
#include "text/tokenizer.h"

static gk_str next_field(const char **at) {
    gk_str field = gk_cstr(*at);
    *at += field.len + 1;
    return field;
}

static gk_str quote_all(gk_arena *arena, gk_str text) {
    char *out = GK_NEW(arena, char, 2 * text.len + 1);
    size_t len = 0;
    for (size_t i = 0; i < text.len; i++) {
        out[len++] = text.ptr[i];
        if ((text.ptr[i + 1] & 0xc0) != 0x80)
            out[len++] = GK_QUOTE;
    }
    return (gk_str){out, len};
}

int main(int argc, char **argv) {
    (void)argv;
    gk_arena arena = {0};
    gk_error err;
    gk_str cases;
    if (gk_read_text(&arena, "-", 1 << 30, &cases, &err) != GK_OK)
        return 1;
    for (const char *at = cases.ptr; at < cases.ptr + cases.len;) {
        gk_str source = next_field(&at);
        const char *named = gk_chat_template_named(source.ptr);
        gk_message messages[64];
        gk_template_input input = {.messages = messages,
                                   .bos_token = gk_cstr("<s>"),
                                   .eos_token = gk_cstr("</s>"),
                                   .add_generation_prompt = true};
        for (gk_str role; (role = next_field(&at)).len > 0 && input.count < GK_COUNT(messages);)
            messages[input.count++] =
                (gk_message){role.ptr, argc > 1 ? quote_all(&arena, next_field(&at)) : next_field(&at)};
        gk_buf out = {0};
        bool ok = gk_template_render(named ? gk_cstr(named) : source, &input, &out, &err) == GK_OK;
        gk_str result = ok ? gk_buf_str(&out) : gk_cstr(err.message);
        printf("%c%.*s%c", ok ? '+' : '-', (int)result.len, result.ptr, 0);
        gk_buf_free(&out);
    }
    gk_arena_free(&arena);
    return 0;
}
