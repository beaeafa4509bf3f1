#include "cli/chat_view.h"

#include "cli/console.h"

typedef struct {
    const gk_generator *g;
    gk_reply parts;
    size_t token, token_start; /* The first token that has not been split whole, and its place in the reply's text. */
    size_t split;              /* Bytes of that text. */
    size_t reasoning, content; /* Bytes shown of each. */
    bool reasons;              /* What was shown last is reasoning. */
} view;

static void show_part(view *v, const gk_buf *part, size_t *shown) {
    bool reasons = part == &v->parts.reasoning;
    if (part->len <= *shown)
        return;
    gk_str text = {part->data + *shown, part->len - *shown};
    if (reasons != v->reasons && v->reasoning + v->content > 0 && text.ptr[0] != '\n')
        cli_console_write(gk_cstr("\n\n"), CLI_STYLE_REPLY);
    cli_console_write(text, reasons ? CLI_STYLE_REASONING : CLI_STYLE_REPLY);
    *shown = part->len;
    v->reasons = reasons;
}

static void show(view *v) {
    show_part(v, &v->parts.reasoning, &v->reasoning);
    show_part(v, &v->parts.content, &v->content);
}

/* The generator's text lacks control tokens, which may be tags, and its end is held back while that may be a stop. */
static void catch_up(void *user) {
    view *v = user;
    const gk_generator *g = v->g;
    const gk_token *tokens = (const gk_token *)g->reply_tokens.data;
    for (; v->token < g->reply_tokens.len / sizeof *tokens; v->token++) {
        size_t end = v->token_start + gk_token_text(g->tokenizer, tokens[v->token]).len, sent = GK_MIN(end, g->sent);
        if (end == v->token_start)
            gk_reply_add_token(&v->parts, g->tokenizer, tokens[v->token]);
        else if (sent > v->split)
            gk_reply_add(&v->parts, (gk_str){g->reply.data + v->split, sent - v->split});
        v->split = sent;
        show(v);
        if (sent < end)
            break;
        v->token_start = end;
    }
}

gk_finish_reason cli_chat_show_reply(gk_conversation *c) {
    view v = {.g = c->g, .parts = c->opening};
    c->g->options.on_text = NULL;
    gk_finish_reason finish = gk_conversation_reply(c, catch_up, &v);
    gk_reply_finish(&v.parts);
    show(&v);
    c->g->arena.failed |= v.parts.reasoning.failed || v.parts.content.failed;
    gk_reply_free(&v.parts);
    return gk_generator_ok(c->g) ? finish : GK_REPLY_FAILED;
}
