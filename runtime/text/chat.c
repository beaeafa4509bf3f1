/* A conversation to tokens. The messages are quoted before the template sees them, so that only the template's own
 * text can name a control token. */
#include <stdlib.h>

#include "base/source.h"
#include "format/chat_templates.h"
#include "format/limits.h"
#include "runtime/text/template.h"
#include "runtime/text/tokenizer.h"

static bool is_jinja(const char *text) {
    return strstr(text, "{{") || strstr(text, "{%");
}

gk_status gk_template_read(gk_arena *arena, const char *path, gk_str *source, gk_error *err) {
    gk_str text;
    GK_TRY(gk_read_text(arena, path, GK_MAX_TEMPLATE_BYTES, &text, err));
    gk_str trimmed = gk_str_trim(text);
    if (gk_str_starts(trimmed, "{") && gk_str_starts(gk_str_trim((gk_str){trimmed.ptr + 1, trimmed.len - 1}), "\""))
        return gk_fail(err, GK_ERR_FORMAT,
                       "%s: it is JSON, not Jinja; take the template out with `jq -j .chat_template`", path);
    if (memchr(text.ptr, '\0', text.len) || !is_jinja(text.ptr))
        return gk_fail(err, GK_ERR_FORMAT, "%s: it %s; name a file that holds a Jinja template", path,
                       strlen(text.ptr) < text.len ? "holds NUL bytes" : "has no {{ or {%");
    char *plain = GK_NEW(arena, char, text.len + 1);
    if (!plain)
        return gk_fail_memory(err);
    *source = (gk_str){plain, 0};
    for (size_t i = 0; i < text.len; i++)
        if (text.ptr[i] != '\r' || text.ptr[i + 1] != '\n')
            plain[source->len++] = text.ptr[i] == '\r' ? '\n' : text.ptr[i];
    return GK_OK;
}

gk_status gk_template_choose(const gk_tokenizer *tokenizer, const char *chosen, gk_str *source, gk_error *err) {
    if (!chosen) {
        *source = tokenizer->vocab.chat_template;
        if (source->len > 0)
            return GK_OK;
        return gk_fail(err, GK_ERR_UNSUPPORTED,
                       "%s: it has no chat template; name the one it was trained on with --chat-template: %s",
                       tokenizer->path, GK_CHAT_TEMPLATE_NAMES);
    }
    const char *named = gk_chat_template_named(chosen);
    *source = gk_cstr(named ? named : chosen);
    if (named || is_jinja(chosen))
        return GK_OK;
    return gk_fail(err, GK_ERR_ARGUMENT, "'%.*s' is neither Jinja nor the name of a chat template; choose one of %s",
                   GK_STR_ARG(*source), GK_CHAT_TEMPLATE_NAMES);
}

static gk_str name_of(const gk_vocab *vocab, gk_token token) {
    return token >= 0 ? vocab->tokens[token] : gk_cstr("");
}

static gk_status render(const gk_vocab *vocab, gk_str source, const gk_message *messages, size_t count, gk_buf *out,
                        gk_error *err) {
    gk_template_input input = {messages, count, name_of(vocab, vocab->bos), name_of(vocab, vocab->eos), true};
    out->len = 0;
    return gk_template_render(source, &input, out, err);
}

static gk_status render_quoted(const gk_tokenizer *tokenizer, gk_str source, const gk_message *messages, size_t count,
                               gk_buf *out, gk_error *err) {
    gk_arena arena = {0};
    gk_buf content = {0};
    gk_message *quoted = GK_NEW(&arena, gk_message, count);
    for (size_t i = 0; quoted && i < count; i++) {
        content.len = 0;
        gk_quote(tokenizer, &content, messages[i].content, strcmp(messages[i].role, "assistant") == 0);
        quoted[i] = (gk_message){messages[i].role, gk_arena_str(&arena, gk_buf_str(&content))};
    }
    gk_error cause;
    gk_status status =
        arena.failed || content.failed ? GK_ERR_MEMORY : render(&tokenizer->vocab, source, quoted, count, out, &cause);
    if (status == GK_ERR_FORMAT && count > 1 && strcmp(messages[0].role, "system") == 0) {
        /* Some templates, such as Mistral 7B's, refuse a system message. It then leads the first question. */
        gk_str system = quoted[0].content, question = quoted[1].content;
        content.len = 0;
        gk_buf_append(&content, system.ptr, system.len);
        gk_buf_append(&content, "\n\n", 2);
        gk_buf_append(&content, question.ptr, question.len);
        quoted[1].content = gk_buf_str(&content);
        status = content.failed ? GK_ERR_MEMORY : render(&tokenizer->vocab, source, quoted + 1, count - 1, out, &cause);
    }
    gk_buf_free(&content);
    gk_arena_free(&arena);
    if (status == GK_OK || status == GK_ERR_MEMORY)
        return status == GK_OK ? GK_OK : gk_fail_memory(err);
    if (source.ptr != tokenizer->vocab.chat_template.ptr) /* The model's file is not to blame. */
        return gk_fail(err, status, "%s; correct the template that you gave, or choose another", cause.message);
    return gk_fail(err, status, "%s: %s; choose another with --chat-template: %s", tokenizer->path, cause.message,
                   GK_CHAT_TEMPLATE_NAMES);
}

/* Some templates write the start token themselves, and others leave it to the tokenizer. */
static gk_status ensure_start(gk_token start, gk_token **tokens, size_t *count, gk_error *err) {
    if (start < 0 || (*count > 0 && **tokens == start))
        return GK_OK;
    gk_token *longer = realloc(*tokens, (*count + 1) * sizeof *longer);
    if (!longer) {
        free(*tokens);
        *tokens = NULL;
        return gk_fail_memory(err);
    }
    memmove(longer + 1, longer, (*count)++ * sizeof *longer);
    longer[0] = start;
    *tokens = longer;
    return GK_OK;
}

gk_status gk_chat_tokenize(const gk_tokenizer *tokenizer, const char *chat_template, const gk_message *messages,
                           size_t message_count, gk_token **tokens, size_t *count, gk_error *err) {
    gk_str source;
    GK_TRY(gk_template_choose(tokenizer, chat_template, &source, err));
    gk_buf text = {0};
    gk_status status = render_quoted(tokenizer, source, messages, message_count, &text, err);
    if (status == GK_OK)
        status =
            gk_tokenize(tokenizer, text.data, text.len, GK_TOKENIZE_SPECIAL | GK_TOKENIZE_QUOTED, tokens, count, err);
    gk_buf_free(&text);
    return status == GK_OK ? ensure_start(gk_tokenizer_added_bos(tokenizer), tokens, count, err) : status;
}
