/* Where a template's turns end, and where its reasoning does. */
#include <ctype.h>
#include <stdlib.h>

#include "text/reply.h"
#include "text/template.h"
#include "text/tokenizer.h"

static bool has_sign(gk_str text) {
    for (size_t i = 0; i < text.len; i++)
        if (ispunct((uint8_t)text.ptr[i]))
            return true;
    return false;
}

void gk_chat_find_stops(const gk_tokenizer *tokenizer, const char *chat_template, const char *variables,
                        gk_arena *arena, gk_buf *stops) {
    const gk_message probe[] = {{"user", gk_cstr("?")}, {"assistant", gk_cstr("\1")}, {"user", gk_cstr("\2")}};
    gk_template_input input = gk_template_input_for(tokenizer, probe, GK_COUNT(probe));
    input.bos_token = input.eos_token = gk_cstr("\n");
    input.add_generation_prompt = false;
    if (variables)
        input.variables = gk_cstr(variables);
    gk_str source, line;
    gk_buf text = {0};
    if (gk_template_choose(tokenizer, chat_template, &source, NULL) == GK_OK) {
        gk_status status = gk_template_render(source, &input, &text, NULL);
        const char *start = status == GK_OK && text.len ? memchr(text.data, '\1', text.len) : NULL;
        const char *end = start ? memchr(start, '\2', text.len - (size_t)(start - text.data)) : NULL;
        for (gk_str rest = {end ? start + 1 : "", end ? (size_t)(end - start - 1) : 0}; gk_str_next_line(&rest, &line);)
            if (has_sign(line))
                gk_buf_append(stops, (gk_str[]){gk_arena_str(arena, gk_str_trim(line))}, sizeof(gk_str));
        stops->failed |= status == GK_ERR_MEMORY;
    }
    gk_buf_free(&text);
}

bool gk_names_visible_control(const gk_tokenizer *tokenizer, gk_str text) {
    const gk_prefixes *set = &tokenizer->specials;
    for (const gk_prefix *special = set->items; special < set->items + set->count; special++)
        if (tokenizer->traits[special->token] & GK_TRAIT_ADDED &&
            tokenizer->traits[special->token] & GK_TRAIT_CONTROL &&
            memmem(text.ptr, text.len, special->text.ptr, special->text.len))
            return true;
    return false;
}

/* What takes a reply that would begin so straight to its answer, or NULL. */
static const char *way_to_answer(const gk_reply *opening) {
    if (opening->part == GK_PART_REASONING)
        return strcmp(opening->closing, "</think>") == 0 ? "\n</think>\n\n" : opening->closing;
    return opening->part == GK_PART_HEADER ? "<|channel|>final" GK_MESSAGE_TAG : NULL;
}

gk_status gk_chat_close_reasoning(const gk_tokenizer *tokenizer, gk_token **tokens, size_t *count, gk_error *err) {
    gk_reply opening = gk_reply_after(tokenizer, *tokens, *count, GK_CALLS_NONE);
    const char *text = way_to_answer(&opening);
    if (!text && !opening.content.failed)
        return GK_OK;
    gk_token *more = NULL;
    size_t added = 0;
    gk_buf all = {0};
    gk_status status = text ? gk_tokenize(tokenizer, text, strlen(text), GK_TOKENIZE_SPECIAL | GK_TOKENIZE_CONTINUE,
                                          &more, &added, err)
                            : gk_fail_memory(err);
    gk_buf_append(&all, *tokens, *count * sizeof *more);
    gk_buf_append(&all, more, added * sizeof *more);
    free(*tokens);
    free(more);
    status = all.failed ? gk_fail_memory(err) : status;
    if (status != GK_OK)
        gk_buf_free(&all);
    *tokens = (gk_token *)all.data;
    *count += added;
    return status;
}
