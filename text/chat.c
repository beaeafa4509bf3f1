/* A conversation to tokens. The messages are quoted before the template sees them, so that only the template's own
 * text can name a control token. */
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/source.h"
#include "format/limits.h"
#include "model/chat_templates.h"
#include "text/template.h"
#include "text/tokenizer.h"

#define NAMED_KEY "tokenizer.chat_template."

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

/* The name of one of the model's further templates; empty for any other key. */
static gk_str template_name(const gk_entry *entry) {
    size_t skip = strlen(NAMED_KEY);
    bool named = gk_str_starts(entry->key, NAMED_KEY) && entry->value.type == GK_STRING;
    return named ? (gk_str){entry->key.ptr + skip, entry->key.len - skip} : gk_cstr("");
}

/* In a key, an underscore stands for any sign of the checkpoint's name. */
static bool answers_to(gk_str name, const char *chosen) {
    bool same = name.len > 0 && name.len == strlen(chosen);
    for (size_t i = 0; same && i < name.len; i++)
        same = tolower((uint8_t)name.ptr[i]) == tolower((uint8_t)chosen[i]) ||
               (name.ptr[i] == '_' && !isalnum((uint8_t)chosen[i]));
    return same;
}

/* Empty if the model has none of that name. */
static gk_str own_template(const gk_tokenizer *tokenizer, const char *chosen) {
    const gk_meta *meta = tokenizer->meta;
    gk_str found = !chosen || answers_to(gk_cstr("default"), chosen) ? tokenizer->vocab.chat_template : gk_cstr("");
    for (const gk_entry *entry = meta->entries; chosen && entry < meta->entries + meta->count; entry++)
        if (gk_str_is(template_name(entry), chosen) || (found.len == 0 && answers_to(template_name(entry), chosen)))
            found = entry->value.s;
    return found;
}

typedef struct {
    char text[300];
} name_list;

static name_list template_names(const gk_tokenizer *tokenizer) {
    name_list list = {GK_CHAT_TEMPLATE_NAMES};
    for (size_t i = 0; i < tokenizer->meta->count; i++) {
        gk_str name = template_name(&tokenizer->meta->entries[i]);
        size_t len = strlen(list.text);
        if (name.len > 0)
            snprintf(list.text + len, sizeof list.text - len, ", %.*s", GK_STR_ARG(name));
    }
    return list;
}

gk_status gk_template_choose(const gk_tokenizer *tokenizer, const char *chosen, gk_str *source, gk_error *err) {
    *source = own_template(tokenizer, chosen);
    if (source->len > 0)
        return GK_OK;
    if (!chosen)
        return gk_fail(err, GK_ERR_UNSUPPORTED,
                       "%s: it has no chat template%s; name the one it was trained on among the built-in templates: %s",
                       tokenizer->path,
                       strcmp(template_names(tokenizer).text, GK_CHAT_TEMPLATE_NAMES) ? " by default" : "",
                       template_names(tokenizer).text);
    const char *named = gk_chat_template_named(chosen);
    *source = gk_cstr(named ? named : chosen);
    if (named || is_jinja(chosen))
        return GK_OK;
    return gk_fail(err, GK_ERR_ARGUMENT, "'%.*s' is neither Jinja nor the name of a chat template; choose one of %s",
                   GK_STR_ARG(*source), template_names(tokenizer).text);
}

static gk_str name_of(const gk_vocab *vocab, int64_t token, gk_str fallback) {
    return (uint64_t)token < vocab->count ? vocab->tokens[token] : fallback;
}

gk_template_input gk_template_input_for(const gk_tokenizer *tokenizer, const gk_message *messages, size_t count) {
    const gk_vocab *vocab = &tokenizer->vocab;
    const gk_meta *meta = tokenizer->meta;
    const gk_str undefined = {0};
    return (gk_template_input){
        .messages = messages,
        .count = count,
        .tokenizer = tokenizer,
        .add_generation_prompt = true,
        .bos_token = name_of(vocab, vocab->bos, gk_cstr("")),
        .eos_token = name_of(vocab, vocab->eos, gk_cstr("")),
        .unk_token = name_of(vocab, vocab->unknown, undefined),
        .pad_token = name_of(vocab, vocab->padding, undefined),
        .sep_token = name_of(vocab, gk_meta_int(meta, "tokenizer.ggml.seperator_token_id", -1), undefined),
        .cls_token = name_of(vocab, gk_meta_int(meta, "tokenizer.ggml.cls_token_id", -1), undefined),
        .mask_token = name_of(vocab, gk_meta_int(meta, "tokenizer.ggml.mask_token_id", -1), undefined)};
}

/* Some templates, such as Mistral 7B's, refuse a system message. It then leads the first question. */
static gk_status render(gk_str source, gk_template_input input, gk_buf *out, gk_error *err) {
    gk_status status = gk_template_render(source, &input, out, err);
    if (status != GK_ERR_FORMAT || input.count < 2 || strcmp(input.messages[0].role, "system") != 0)
        return status;
    gk_buf messages = {0}, first = {0};
    gk_buf_append(&first, input.messages[0].content.ptr, input.messages[0].content.len);
    gk_buf_append(&first, "\n\n", 2);
    gk_buf_append(&first, input.messages[1].content.ptr, input.messages[1].content.len);
    gk_buf_append(&messages, &(gk_message){input.messages[1].role, gk_buf_str(&first)}, sizeof(gk_message));
    gk_buf_append(&messages, input.messages + 2, (input.count - 2) * sizeof(gk_message));
    input.messages = (const gk_message *)messages.data;
    input.count--;
    out->len = 0;
    status = first.failed || messages.failed ? gk_fail_memory(err) : gk_template_render(source, &input, out, err);
    gk_buf_free(&messages);
    gk_buf_free(&first);
    return status;
}

/* Blames the right party for a failure to render. */
static gk_status explain(const gk_tokenizer *tokenizer, const char *chosen, const gk_template_input *input,
                         const gk_error *cause, gk_error *err) {
    size_t bytes = input->variables.len;
    for (size_t i = 0; i < input->count; i++)
        bytes += input->messages[i].content.len;
    if (cause->status == GK_ERR_MEMORY)
        return gk_fail_memory(err);
    if (cause->status == GK_ERR_ARGUMENT)
        return gk_fail(err, GK_ERR_ARGUMENT, "%s; correct the template's variables", cause->message);
    if (cause->status == GK_ERR_LIMIT && bytes > GK_MAX_TEMPLATE_BYTES)
        return gk_fail(err, GK_ERR_LIMIT, "with a conversation of %s, %s; shorten it", gk_format_bytes(bytes).text,
                       cause->message);
    if (own_template(tokenizer, chosen).len == 0)
        return gk_fail(err, cause->status, "%s; correct the template that you gave, or choose another", cause->message);
    return gk_fail(err, cause->status, "%s: %s; choose another among the built-in templates: %s", tokenizer->path,
                   cause->message, template_names(tokenizer).text);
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

gk_str gk_chat_answer(const gk_tokenizer *tokenizer, gk_str reply) {
    if (gk_string_index_find(&tokenizer->ids, gk_cstr(GK_MESSAGE_TAG)) < 0)
        return reply;
    for (const char *tag;
         (tag = reply.len ? memmem(reply.ptr, reply.len, GK_MESSAGE_TAG, strlen(GK_MESSAGE_TAG)) : NULL);) {
        size_t skipped = (size_t)(tag - reply.ptr) + strlen(GK_MESSAGE_TAG);
        reply = (gk_str){reply.ptr + skipped, reply.len - skipped};
    }
    return reply;
}

gk_status gk_chat_tokenize_quoted(const gk_tokenizer *tokenizer, const char *chat_template, const char *variables,
                                  const gk_message *messages, size_t message_count, gk_token **tokens, size_t *count,
                                  gk_error *err) {
    gk_str source;
    GK_TRY(gk_template_choose(tokenizer, chat_template, &source, err));
    gk_template_input input = gk_template_input_for(tokenizer, messages, message_count);
    if (variables)
        input.variables = gk_cstr(variables);
    gk_buf text = {0};
    gk_error cause;
    gk_status status =
        render(source, input, &text, &cause) == GK_OK
            ? gk_tokenize(tokenizer, text.data, text.len, GK_TOKENIZE_SPECIAL | GK_TOKENIZE_QUOTED, tokens, count, err)
            : explain(tokenizer, chat_template, &input, &cause, err);
    gk_buf_free(&text);
    return status == GK_OK ? ensure_start(gk_tokenizer_added_bos(tokenizer), tokens, count, err) : status;
}

gk_status gk_chat_tokenize(const gk_tokenizer *tokenizer, const char *chat_template, const gk_message *messages,
                           size_t message_count, gk_token **tokens, size_t *count, gk_error *err) {
    gk_arena arena = {0};
    gk_buf content = {0};
    gk_message *quoted = GK_NEW(&arena, gk_message, message_count);
    for (size_t i = 0; quoted && i < message_count; i++) {
        content.len = 0;
        gk_quote(tokenizer, &content, messages[i].content, strcmp(messages[i].role, "assistant") == 0);
        quoted[i] =
            (gk_message){messages[i].role, gk_arena_str(&arena, gk_chat_answer(tokenizer, gk_buf_str(&content)))};
    }
    gk_status status =
        !quoted || arena.failed || content.failed
            ? gk_fail_memory(err)
            : gk_chat_tokenize_quoted(tokenizer, chat_template, NULL, quoted, message_count, tokens, count, err);
    gk_buf_free(&content);
    gk_arena_free(&arena);
    return status;
}
