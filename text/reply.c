#include "text/reply.h"

#include <ctype.h>

#include "text/tokenizer.h"

#define MESSAGE_END "<|end|>"

static const char *const reasoning_tags[][2] = {{"<think>", "</think>"},
                                                {"[THINK]", "[/THINK]"},
                                                {"<seed:think>", "</seed:think>"},
                                                {"<|START_THINKING|>", "<|END_THINKING|>"},
                                                {"<|channel>thought", "<channel|>"}};

static const char *const call_tags[GK_CALLS_HARMONY + 1] = {[GK_CALLS_JSON] = "<tool_call>",
                                                            [GK_CALLS_XML] = "<tool_call>",
                                                            [GK_CALLS_LLAMA] = "<|python_tag|>",
                                                            [GK_CALLS_MISTRAL] = "[TOOL_CALLS]",
                                                            [GK_CALLS_GEMMA] = "<|tool_call>"};

gk_call_form gk_call_form_of(gk_str source) {
    static const struct {
        const char *marks[2];
        gk_call_form form;
    } forms[] = {
        {{"<|channel|>", "functions."}, GK_CALLS_HARMONY}, {{"<|tool_call>", "call:"}, GK_CALLS_GEMMA},
        {{"<tool_call>", "<function="}, GK_CALLS_XML},     {{"<tool_call>", "args-json-object"}, GK_CALLS_JSON},
        {{"<tool_call>", "\"arguments\""}, GK_CALLS_JSON}, {{"[TOOL_CALLS]", "tools"}, GK_CALLS_MISTRAL},
        {{"ipython", "\"parameters\""}, GK_CALLS_LLAMA}};
    for (size_t i = 0; i < GK_COUNT(forms); i++)
        if (gk_str_contains(source, forms[i].marks[0]) && gk_str_contains(source, forms[i].marks[1]))
            return forms[i].form;
    return GK_CALLS_NONE;
}

static void enter(gk_reply *r, gk_reply_part part) {
    r->part = part;
    r->fresh = true;
}

gk_reply gk_reply_start(gk_str prompt_end, gk_call_form form) {
    gk_reply r = {.form = form, .fresh = true};
    prompt_end = gk_str_trim(prompt_end);
    r.harmony = gk_str_ends(prompt_end, "<|start|>assistant") || gk_str_ends(prompt_end, GK_MESSAGE_TAG);
    if (r.harmony)
        r.part = gk_str_ends(prompt_end, GK_MESSAGE_TAG) ? GK_PART_CONTENT : GK_PART_HEADER;
    for (size_t i = 0; i < GK_COUNT(reasoning_tags); i++)
        if (gk_str_ends(prompt_end, reasoning_tags[i][0])) {
            r.part = GK_PART_REASONING;
            r.closing = reasoning_tags[i][1];
        }
    return r;
}

gk_reply gk_reply_after(const gk_tokenizer *tokenizer, const gk_token *prompt, size_t count, gk_call_form form) {
    gk_buf end = {0};
    for (size_t i = count - GK_MIN(count, (size_t)GK_PROMPT_END_TOKENS); i < count; i++) {
        gk_str text = gk_token_text_or_name(tokenizer, prompt[i]);
        gk_buf_append(&end, text.ptr, text.len);
    }
    gk_reply r = gk_reply_start(gk_buf_str(&end), form);
    r.content.failed = end.failed;
    gk_buf_free(&end);
    return r;
}

void gk_reply_free(gk_reply *r) {
    gk_buf_free(&r->reasoning);
    gk_buf_free(&r->content);
    gk_buf_free(&r->calls);
    gk_buf_free(&r->held);
}

static gk_str after(gk_str text, size_t count) {
    return (gk_str){text.ptr + count, text.len - count};
}

static bool may_become(gk_str text, const char *tag) {
    return text.len < strlen(tag) && memcmp(text.ptr, tag, text.len) == 0;
}

/* Each of these takes what it can from the start of *text, and returns whether the next part has begun. */

static bool read_start(gk_reply *r, gk_str *text) {
    for (size_t i = 0; i < GK_COUNT(reasoning_tags) && !r->closing; i++) {
        if (may_become(*text, reasoning_tags[i][0]))
            return false;
        if (gk_str_starts(*text, reasoning_tags[i][0])) {
            *text = after(*text, strlen(reasoning_tags[i][0]));
            r->closing = reasoning_tags[i][1];
            enter(r, GK_PART_REASONING);
            return true;
        }
    }
    enter(r, r->form == GK_CALLS_LLAMA && *text->ptr == '{' ? GK_PART_CALLS : GK_PART_CONTENT);
    return true;
}

static bool read_header(gk_reply *r, gk_str *text) {
    const char *tag = memmem(text->ptr, text->len, GK_MESSAGE_TAG, strlen(GK_MESSAGE_TAG));
    if (!tag)
        return false;
    gk_str header = {text->ptr, (size_t)(tag - text->ptr)};
    bool calls = r->form == GK_CALLS_HARMONY && gk_str_contains(header, "to=functions.");
    enter(r, calls ? GK_PART_CALLS : gk_str_contains(header, "analysis") ? GK_PART_REASONING : GK_PART_CONTENT);
    gk_buf *part = r->part == GK_PART_REASONING ? &r->reasoning : &r->content;
    gk_buf_append(part, "\n\n", part->len && !calls ? 2 : 0);
    *text = calls ? *text : after(*text, header.len + strlen(GK_MESSAGE_TAG));
    return true;
}

static bool read_body(gk_reply *r, gk_str *text) {
    bool reasons = r->part == GK_PART_REASONING;
    const char *tag = r->harmony ? MESSAGE_END : reasons ? r->closing : call_tags[r->form];
    size_t end = 0;
    while (end < text->len && !(tag && (may_become(after(*text, end), tag) || gk_str_starts(after(*text, end), tag))))
        end++;
    bool found = tag && gk_str_starts(after(*text, end), tag);
    size_t sure = end;
    while (sure > 0 && isspace((uint8_t)text->ptr[sure - 1]))
        sure--;
    gk_buf_append(reasons ? &r->reasoning : &r->content, text->ptr, sure);
    r->fresh &= sure == 0;
    bool leaves = found && (r->harmony || reasons);
    *text = after(*text, leaves ? end + strlen(tag) : sure);
    if (leaves)
        enter(r, r->harmony ? GK_PART_HEADER : GK_PART_START);
    else if (found) /* With the white space before them, in case they turn out to be content. */
        r->part = GK_PART_CALLS;
    return found;
}

void gk_reply_add(gk_reply *r, gk_str piece) {
    gk_buf_append(&r->held, piece.ptr, piece.len);
    gk_str text = gk_buf_str(&r->held);
    for (bool more = true; more;) {
        while (r->fresh && text.len > 0 && isspace((uint8_t)*text.ptr))
            text = after(text, 1);
        if (r->part == GK_PART_CALLS) {
            gk_buf_append(&r->calls, text.ptr, text.len);
            r->fresh &= text.len == 0;
            text.len = 0;
        }
        more = text.len > 0 && (r->part == GK_PART_START    ? read_start
                                : r->part == GK_PART_HEADER ? read_header
                                                            : read_body)(r, &text);
    }
    if (text.len > 0)
        memmove(r->held.data, text.ptr, text.len);
    r->held.len = text.len;
    r->content.failed |= r->held.failed;
}

static bool is_tag(const gk_reply *r, gk_str name) {
    for (size_t i = 0; i < GK_COUNT(reasoning_tags); i++)
        if (r->part == GK_PART_START && !r->closing &&
            (gk_str_is(name, reasoning_tags[i][0]) || may_become(name, reasoning_tags[i][0])))
            return true;
    const char *next = r->harmony ? MESSAGE_END : r->part == GK_PART_REASONING ? r->closing : call_tags[r->form];
    return r->part == GK_PART_CALLS || r->part == GK_PART_HEADER || (next && gk_str_is(name, next));
}

void gk_reply_add_token(gk_reply *r, const gk_tokenizer *tokenizer, gk_token token) {
    gk_str text = gk_token_text(tokenizer, token), name = gk_token_text_or_name(tokenizer, token);
    gk_reply_add(r, text.len == 0 && is_tag(r, name) ? name : text);
}

/* A header that never ends was no header, unless it has a header's tags. */
void gk_reply_finish(gk_reply *r) {
    gk_str rest = gk_buf_str(&r->held);
    if (r->part != GK_PART_HEADER || !gk_str_contains(rest, "<|"))
        gk_buf_append(r->part == GK_PART_REASONING ? &r->reasoning : &r->content, rest.ptr, rest.len);
    r->held.len = 0;
}
