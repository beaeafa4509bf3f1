/* Renders chat templates for tests/cli/test_templates.py. A case is NUL-terminated fields on standard input: the
 * template or a built-in one's name, its variables as JSON, then a role and a content for each message, then an empty
 * role. Each gives "+OUTPUT" or "-ERROR", and a NUL. With an argument, every character of the input is quoted. */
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

/* One in which every byte begins a control token. */
static const gk_tokenizer *wary_tokenizer(void) {
    static char names[256][2];
    static gk_prefix specials[256];
    static uint8_t traits[] = {GK_TRAIT_CONTROL};
    static gk_tokenizer tokenizer = {.traits = traits, .specials = {.items = specials, .count = 256}};
    for (int byte = 0; byte < 256; byte++) {
        names[byte][0] = (char)byte;
        specials[byte].text = (gk_str){names[byte], 2};
    }
    gk_prefixes_sort(&tokenizer.specials);
    return &tokenizer;
}

static gk_str quote(const gk_tokenizer *tokenizer, gk_arena *arena, gk_str text) {
    if (!tokenizer)
        return text;
    gk_buf out = {0};
    gk_quote(tokenizer, &out, text, false);
    text = gk_arena_str(arena, gk_buf_str(&out));
    gk_buf_free(&out);
    return text;
}

int main(int argc, char **argv) {
    (void)argv;
    gk_arena arena = {0};
    const gk_tokenizer *tokenizer = argc > 1 ? wary_tokenizer() : NULL;
    gk_error err;
    gk_str cases;
    if (gk_read_text(&arena, "-", 1 << 30, &cases, &err) != GK_OK)
        return 1;
    for (const char *at = cases.ptr; at < cases.ptr + cases.len;) {
        gk_str source = next_field(&at);
        const char *named = gk_chat_template_named(source.ptr);
        gk_message messages[64];
        gk_template_input input = {.messages = messages,
                                   .variables = next_field(&at),
                                   .tokenizer = tokenizer,
                                   .bos_token = gk_cstr("<s>"),
                                   .eos_token = gk_cstr("</s>"),
                                   .add_generation_prompt = true};
        for (gk_str role; (role = next_field(&at)).len > 0 && input.count < GK_COUNT(messages);)
            messages[input.count++] = (gk_message){role.ptr, quote(tokenizer, &arena, next_field(&at))};
        gk_buf out = {0};
        bool ok = gk_template_render(named ? gk_cstr(named) : source, &input, &out, &err) == GK_OK;
        gk_str result = ok ? gk_buf_str(&out) : gk_cstr(err.message);
        printf("%c%.*s%c", ok ? '+' : '-', (int)result.len, result.ptr, 0);
        gk_buf_free(&out);
    }
    gk_arena_free(&arena);
    return 0;
}
