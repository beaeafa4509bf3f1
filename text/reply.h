/* Splits a chat model's reply, as it arrives, into reasoning, content and the text of its tool calls. The result does
 * not depend on how the reply is cut into pieces. */
#ifndef GK_TEXT_REPLY_H
#define GK_TEXT_REPLY_H

#include "base/buf.h"
#include "ggkit_text.h"

/* How a family writes a tool call. docs/serve.md shows each. */
typedef enum gk_call_form {
    GK_CALLS_NONE,
    GK_CALLS_JSON,
    GK_CALLS_XML,
    GK_CALLS_LLAMA,
    GK_CALLS_MISTRAL,
    GK_CALLS_GEMMA,
    GK_CALLS_HARMONY,
} gk_call_form;

gk_call_form gk_call_form_of(gk_str template_source);

typedef enum gk_reply_part {
    GK_PART_START, /* It may yet begin with reasoning. */
    GK_PART_REASONING,
    GK_PART_CONTENT,
    GK_PART_CALLS,
    GK_PART_HEADER, /* Of one of Harmony's messages. */
} gk_reply_part;

/* The three texts only grow, and hold no tags but those of calls. Check their `failed`. */
typedef struct gk_reply {
    gk_buf reasoning, content, calls;
    gk_reply_part part;
    gk_call_form form;
    bool harmony;
    const char *closing; /* Of the reasoning. */
    gk_buf held;         /* What may become a tag, and white space before it. */
    bool fresh;          /* The part has no text yet. */
} gk_reply;

enum { GK_PROMPT_END_TOKENS = 32 }; /* All that counts of a prompt. A tag may be spelled a byte at a time. */

/* The prompt's end may have opened the reasoning. Calls are looked for only if `form` says how. */
gk_reply gk_reply_start(gk_str prompt_end, gk_call_form form);
gk_reply gk_reply_after(const gk_tokenizer *tokenizer, const gk_token *prompt, size_t count, gk_call_form form);
void gk_reply_free(gk_reply *reply);

void gk_reply_add(gk_reply *reply, gk_str text);

/* A control token counts by its name if that is a tag, and is otherwise left out. */
void gk_reply_add_token(gk_reply *reply, const gk_tokenizer *tokenizer, gk_token token);

/* Lets go of what was held back. */
void gk_reply_finish(gk_reply *reply);

#endif
