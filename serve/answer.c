#include "serve/answer.h"

#include <openssl/evp.h>
#include <openssl/rand.h>
#include <stdlib.h>
#include <time.h>

#include "serve/calls.h"
#include "serve/fields.h"
#include "text/tokenizer.h"

enum { CALL_ID_LENGTH = 9 }; /* Mistral's templates refuse any other. */

void gk_append_json(gk_buf *out, json_object *value) {
    const char *text = gk_json_render(value, false);
    gk_buf_append(out, text, text ? strlen(text) : 0);
    out->failed |= !text;
    json_object_put(value);
}

/* A client is not told where the model's file is. */
void gk_answer_error(const gk_served *served, unsigned status, const char *code, const char *message, gk_buf *out) {
    const char *path = served->model->plan->path;
    json_object *root = json_object_new_object(), *error = gk_json_put_object(root, "error");
    gk_json_put_text(error, "message",
                     gk_str_starts(gk_cstr(message), path) ? message + (gk_path_name(path) - path) : message);
    gk_json_put_text(error, "type",
                     status == 401   ? "authentication_error"
                     : status == 403 ? "permission_error"
                     : status >= 500 ? "server_error"
                                     : "invalid_request_error");
    gk_json_put_text(error, "param", NULL);
    gk_json_put_text(error, "code", code);
    gk_append_json(out, root);
}

static void make_id(char *id, size_t length) {
    static const char letters[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";
    memset(id, 0, length + 1);
    RAND_bytes((uint8_t *)id, (int)length);
    for (size_t i = 0; i < length; i++)
        id[i] = letters[(uint8_t)id[i] % (sizeof letters - 1)];
}

const gk_error *gk_answer_failure(const gk_answer *a) {
    for (int i = 0; i < a->job->count; i++)
        if (a->job->choices[i].ending == GK_ENDING_FAILED)
            return &a->job->choices[i].err;
    return NULL;
}

unsigned gk_failure_status(const gk_error *failure) {
    gk_status status = failure->status;
    return status == GK_ERR_ARGUMENT || status == GK_ERR_UNSUPPORTED || status == GK_ERR_LIMIT ? 400 : 500;
}

bool gk_answer_ready(const gk_answer *a) {
    for (int i = 0; i < a->job->count; i++)
        if (a->job->choices[i].ending == GK_ENDING_NONE)
            return false;
    return true;
}

static bool is_chat(const gk_answer *a) {
    return a->job->request.kind == GK_REQUEST_CHAT;
}

static json_object *start_root(gk_answer *a) {
    if (!a->created) {
        strcpy(a->id, is_chat(a) ? "chatcmpl-" : "cmpl-"); // NOLINT(clang-analyzer-security.insecureAPI.strcpy)
        make_id(a->id + strlen(a->id), 20);
        a->created = time(NULL);
    }
    json_object *root = json_object_new_object();
    gk_json_put_text(root, "id", a->id);
    gk_json_put_text(root, "object",
                     !is_chat(a)              ? "text_completion"
                     : a->job->request.stream ? "chat.completion.chunk"
                                              : "chat.completion");
    gk_json_put_int(root, "created", a->created);
    gk_json_put_text(root, "model", a->served->name);
    return root;
}

static void put_usage(const gk_answer *a, json_object *root) {
    const gk_request *r = &a->job->request;
    int64_t prompt = 0, generated = 0, reused = 0;
    for (size_t i = 0; i < r->prompt_count; i++)
        prompt += (int64_t)r->prompts[i].count;
    for (int i = 0; i < a->job->count; i++) {
        generated += (int64_t)a->job->choices[i].generated;
        reused += i % r->copies ? 0 : (int64_t)a->job->choices[i].reused;
    }
    json_object *usage = gk_json_put_object(root, "usage");
    gk_json_put_int(usage, "prompt_tokens", prompt);
    gk_json_put_int(usage, "total_tokens", prompt + generated);
    if (r->kind == GK_REQUEST_EMBEDDING)
        return;
    gk_json_put_int(usage, "completion_tokens", generated);
    gk_json_put_int(gk_json_put_object(usage, "prompt_tokens_details"), "cached_tokens", reused);
}

/* ---- Log probabilities */

static void put_float(json_object *parent, const char *key, float value) {
    gk_json_put_value(parent, key, &(gk_value){.type = GK_F32, .f = value});
}

static json_object *put_scored(const gk_tokenizer *tokenizer, json_object *list, gk_scored scored) {
    gk_str text = gk_token_text_or_name(tokenizer, scored.token);
    json_object *item = gk_json_put_object(list, NULL);
    gk_json_put_str(item, "token", text);
    put_float(item, "logprob", scored.logprob);
    json_object *bytes = gk_json_put_array(item, "bytes");
    for (size_t i = 0; i < text.len; i++)
        gk_json_put_int(bytes, NULL, (uint8_t)text.ptr[i]);
    return item;
}

static void put_chat_scores(const gk_choice *c, const gk_scored *at, const gk_scored *end, json_object *to) {
    json_object *list = gk_json_put_array(to, "content");
    for (int top = c->request->top_logprobs; at < end && !gk_token_is_end(c->model->tokenizer, at->token);
         at += 1 + top) {
        json_object *best = gk_json_put_array(put_scored(c->model->tokenizer, list, *at), "top_logprobs");
        for (int i = 1; i <= top && at[i].token >= 0; i++)
            put_scored(c->model->tokenizer, best, at[i]);
    }
}

/* As a key, part of a character is spelled out, or several tokens would share one. */
static const char *spell(gk_buf *room, const gk_tokenizer *tokenizer, gk_token token) {
    gk_str text = gk_token_text_or_name(tokenizer, token);
    bool plain = gk_is_utf8(text) && !memchr(text.ptr, 0, text.len);
    room->len = 0;
    gk_buf_printf(room, "%.*s", plain ? (int)text.len : 6, plain ? text.ptr : "bytes:");
    for (size_t i = 0; !plain && i < text.len; i++)
        gk_buf_printf(room, "\\x%02x", (uint8_t)text.ptr[i]);
    return gk_buf_str(room).ptr;
}

/* The first token of an echo has no score. */
static void put_text_scores(const gk_choice *c, gk_sent *sent, const gk_scored *at, const gk_scored *end,
                            json_object *to) {
    const gk_tokenizer *tokenizer = c->model->tokenizer;
    json_object *tokens = gk_json_put_array(to, "tokens"), *logprobs = gk_json_put_array(to, "token_logprobs");
    json_object *tops = gk_json_put_array(to, "top_logprobs"), *offsets = gk_json_put_array(to, "text_offset");
    gk_buf room = {0};
    for (bool first = c->request->echo && !sent->began; first || at < end; first = false) {
        gk_token token = first ? c->prompt.tokens[0] : at->token;
        gk_str text = gk_token_text(tokenizer, token);
        gk_json_put_text(tokens, NULL, spell(&room, tokenizer, token));
        gk_json_put_int(offsets, NULL, (int64_t)sent->offset);
        for (size_t i = 0; i < text.len; i++)
            sent->offset += ((uint8_t)text.ptr[i] & 0xc0) != 0x80;
        if (first) {
            gk_json_put_text(logprobs, NULL, NULL);
            gk_json_put_text(tops, NULL, NULL);
            continue;
        }
        put_float(logprobs, NULL, at->logprob);
        json_object *best = gk_json_put_object(tops, NULL);
        for (int i = 1; i <= c->request->top_logprobs + 1; i++) { /* The best, and then the token itself. */
            const gk_scored *scored = &at[i % (c->request->top_logprobs + 1)];
            if (scored->token >= 0 && !json_object_object_get(best, spell(&room, tokenizer, scored->token)))
                put_float(best, gk_buf_str(&room).ptr, scored->logprob);
        }
        at += 1 + c->request->top_logprobs;
    }
    gk_buf_free(&room);
}

static void put_scores(const gk_choice *c, gk_sent *sent, json_object *choice) {
    const gk_scored *all = (const void *)gk_buf_str(&c->scores).ptr;
    const gk_scored *at = all + sent->scores, *end = all + (sent->scores = c->scores.len / sizeof *all);
    if (c->request->top_logprobs < 0)
        gk_json_put_text(choice, "logprobs", NULL);
    else if (c->request->kind == GK_REQUEST_CHAT)
        put_chat_scores(c, at, end, gk_json_put_object(choice, "logprobs"));
    else
        put_text_scores(c, sent, at, end, gk_json_put_object(choice, "logprobs"));
}

/* ---- Choices */

/* The bytes from *sent up to `end`, less the start of a character that has more to come. */
static gk_str take_new(const gk_choice *c, const gk_buf *text, size_t end, size_t *sent) {
    const uint8_t *bytes = (const uint8_t *)gk_buf_str(text).ptr;
    size_t start = *sent, lead = end;
    while (lead > start && end - lead < 3 && (bytes[lead - 1] & 0xc0) == 0x80)
        lead--;
    if (c->ending == GK_ENDING_NONE && lead > start && bytes[--lead] >= 0xc0 &&
        end - lead < 2u + (bytes[lead] >= 0xe0) + (bytes[lead] >= 0xf0))
        end = lead;
    *sent = end;
    return (gk_str){(const char *)bytes + start, end - start};
}

static void put_calls(const gk_choice *c, json_object *calls, json_object *message) {
    json_object *list = gk_json_put_array(message, "tool_calls");
    for (size_t i = 0; i < (c->request->one_call ? 1 : gk_json_length(calls)); i++) {
        json_object *call = json_object_array_get_idx(calls, i), *item = gk_json_put_object(list, NULL);
        char id[CALL_ID_LENGTH + 1];
        make_id(id, CALL_ID_LENGTH);
        if (c->request->stream)
            gk_json_put_int(item, "index", (int64_t)i);
        gk_json_put_text(item, "id", id);
        gk_json_put_text(item, "type", "function");
        json_object *function = gk_json_put_object(item, "function");
        gk_json_put_str(function, "name", gk_json_str(json_object_object_get(call, "name")));
        gk_json_put_text(function, "arguments", gk_json_render(json_object_object_get(call, "arguments"), false));
    }
}

/* Calls come at the end. What only looked like one is content. Returns whether there are any. */
static bool put_message(const gk_choice *c, gk_sent *sent, gk_buf *content, json_object *message) {
    const gk_request *r = c->request;
    gk_str written = gk_buf_str(&c->reply.calls);
    json_object *calls = written.len ? gk_read_calls(c->bare_call ? GK_CALLS_NONE : r->form, written, r->tools) : NULL;
    gk_str reasoning = take_new(c, &c->reply.reasoning, c->reply.reasoning.len, &sent->reasoning);
    gk_buf_append(content, written.ptr, calls ? 0 : written.len);
    if (!sent->began)
        gk_json_put_text(message, "role", "assistant");
    if (reasoning.len > 0)
        gk_json_put_str(message, "reasoning_content", reasoning);
    if (content->len > 0 || (!sent->began && !calls))
        gk_json_put_str(message, "content", gk_buf_str(content));
    else if (!r->stream)
        gk_json_put_text(message, "content", NULL);
    if (calls)
        put_calls(c, calls, message);
    json_object_put(calls);
    return calls != NULL;
}

static bool append_echo(const gk_choice *c, gk_buf *out) {
    gk_str given = c->request->texts[c->index / c->request->copies];
    char *text = NULL;
    if (!given.ptr &&
        gk_detokenize(c->model->tokenizer, c->prompt.tokens, c->prompt.count, 0, &text, &given.len, NULL) != GK_OK)
        return false;
    gk_buf_append(out, text ? text : given.ptr, given.len);
    free(text);
    return true;
}

/* All that has not been sent. False if memory runs out. */
static bool put_choice(const gk_choice *c, gk_sent *sent, json_object *list) {
    const gk_request *r = c->request;
    json_object *choice = gk_json_put_object(list, NULL);
    gk_buf text = {0};
    bool whole = !r->echo || sent->began || append_echo(c, &text), calls = false;
    gk_str content = take_new(c, &c->reply.content, c->settled, &sent->content);
    gk_buf_append(&text, content.ptr, content.len);
    gk_json_put_int(choice, "index", c->index);
    if (r->kind == GK_REQUEST_CHAT)
        calls = put_message(c, sent, &text, gk_json_put_object(choice, r->stream ? "delta" : "message"));
    else
        gk_json_put_str(choice, "text", gk_buf_str(&text));
    put_scores(c, sent, choice);
    gk_json_put_text(choice, "finish_reason",
                     !c->ending                      ? NULL
                     : c->ending == GK_ENDING_LENGTH ? "length"
                     : calls                         ? "tool_calls"
                                                     : "stop");
    sent->began = true;
    sent->ended = c->ending != GK_ENDING_NONE;
    whole &= !text.failed;
    gk_buf_free(&text);
    return whole;
}

static bool has_news(const gk_choice *c, const gk_sent *sent) {
    bool grown = c->settled > sent->content || c->reply.reasoning.len > sent->reasoning;
    return !sent->ended && (c->ending || grown || (!sent->began && c->generated > 0));
}

static void append_event(gk_buf *out, json_object *value) {
    gk_buf_printf(out, "data: ");
    gk_append_json(out, value);
    gk_buf_printf(out, "\n\n");
}

bool gk_answer_events(gk_answer *a, gk_buf *out) {
    const gk_error *failure = gk_answer_failure(a);
    if (failure) {
        gk_buf_printf(out, "data: ");
        gk_answer_error(a->served, gk_failure_status(failure), NULL, failure->message, out);
        gk_buf_printf(out, "\n\n");
        return true;
    }
    for (int i = 0; i < a->job->count; i++)
        if (has_news(&a->job->choices[i], &a->sent[i])) {
            json_object *root = start_root(a);
            out->failed |= !put_choice(&a->job->choices[i], &a->sent[i], gk_json_put_array(root, "choices"));
            append_event(out, root);
        }
    if (!gk_answer_ready(a))
        return false;
    if (a->job->request.stream_usage) {
        json_object *root = start_root(a);
        gk_json_put_array(root, "choices");
        put_usage(a, root);
        append_event(out, root);
    }
    gk_buf_printf(out, "data: [DONE]\n\n");
    return true;
}

/* ---- Whole answers */

static json_object *describe_vector(const gk_request *r, const float *vector, int size, size_t index, gk_buf *out) {
    json_object *item = json_object_new_object();
    gk_json_put_text(item, "object", "embedding");
    gk_json_put_int(item, "index", (int64_t)index);
    json_object *numbers = r->base64 ? NULL : gk_json_put_array(item, "embedding");
    for (int i = 0; numbers && i < size; i++)
        put_float(numbers, NULL, vector[i]);
    uint8_t *text = r->base64 ? malloc((size_t)size * 6 + 8) : NULL;
    out->failed |= r->base64 && !text;
    if (text && EVP_EncodeBlock(text, (const uint8_t *)vector, size * (int)sizeof *vector) > 0)
        gk_json_put_text(item, "embedding", (char *)text);
    free(text);
    return item;
}

/* json-c takes a hundred bytes for a number, so the items of a long list become text one by one. */
static void open_list(gk_buf *out, json_object *root, const char *key) {
    gk_append_json(out, root);
    out->len -= !out->failed;
    gk_buf_printf(out, ",\"%s\":[", key);
}

static void append_conversion(const gk_answer *a, gk_buf *out) {
    gk_prompt prompt = a->job->request.prompts[0];
    if (a->job->request.kind == GK_REQUEST_TOKENIZE) {
        gk_buf_printf(out, "{\"tokens\":[");
        for (size_t i = 0; i < prompt.count; i++)
            gk_buf_printf(out, "%s%d", i ? "," : "", prompt.tokens[i]);
        gk_buf_printf(out, "]}");
        return;
    }
    json_object *root = json_object_new_object();
    char *text = NULL;
    size_t len;
    if (gk_detokenize(a->served->model->tokenizer, prompt.tokens, prompt.count, GK_TOKENIZE_SPECIAL, &text, &len,
                      NULL) == GK_OK)
        gk_json_put_str(root, "content", (gk_str){text, len});
    out->failed |= !text;
    free(text);
    gk_append_json(out, root);
}

void gk_answer_whole(gk_answer *a, gk_buf *out) {
    const gk_request *r = &a->job->request;
    if (r->kind > GK_REQUEST_EMBEDDING) {
        append_conversion(a, out);
        return;
    }
    bool embeds = r->kind == GK_REQUEST_EMBEDDING;
    int size = gk_model_embedding_size(a->served->model);
    json_object *root = embeds ? json_object_new_object() : start_root(a);
    if (embeds) {
        gk_json_put_text(root, "object", "list");
        gk_json_put_text(root, "model", a->served->name);
    }
    put_usage(a, root);
    open_list(out, root, embeds ? "data" : "choices");
    for (size_t i = 0; i < (embeds ? r->prompt_count : (size_t)a->job->count); i++) {
        json_object *holder = embeds ? NULL : json_object_new_array();
        out->failed |= !embeds && !(put_choice(&a->job->choices[i], &a->sent[i], holder) && gk_json_length(holder));
        gk_buf_append(out, ",", i > 0);
        if (embeds || gk_json_length(holder))
            gk_append_json(out, embeds ? describe_vector(r, a->job->vectors + i * (size_t)size, size, i, out)
                                       : json_object_get(json_object_array_get_idx(holder, 0)));
        json_object_put(holder);
    }
    gk_buf_printf(out, "]}");
}
