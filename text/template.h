/* Chat templates: the part of Jinja that docs/run.md lists, set up as transformers sets it up. */
#ifndef GK_TEXT_TEMPLATE_H
#define GK_TEXT_TEMPLATE_H

#include "base/arena.h"
#include "base/buf.h"
#include "ggkit_text.h"

typedef struct gk_template_input {
    const gk_message *messages;
    size_t count;
    gk_str bos_token, eos_token;
    bool add_generation_prompt;
    gk_str unk_token, pad_token, sep_token, cls_token, mask_token; /* Undefined where the pointer is NULL. */
    /* A JSON object of further variables, such as `tools`, or NULL. If `count` is 0 it may hold `messages`, which can
     * then have tool calls and results. */
    gk_str variables;
    const gk_tokenizer *tokenizer; /* Unless NULL, it quotes every string that comes as JSON. */
} gk_template_input;

/* The input for a conversation that awaits a reply, with this tokenizer's special tokens. */
gk_template_input gk_template_input_for(const gk_tokenizer *tokenizer, const gk_message *messages, size_t count);

/* Writes to `out`, which starts empty. The error names the template's line, but no file. */
gk_status gk_template_render(gk_str source, const gk_template_input *input, gk_buf *out, gk_error *err);

/* The template in a file, with LF line ends and a NUL after it. */
gk_status gk_template_read(gk_arena *arena, const char *path, gk_str *source, gk_error *err);

/* The template that `chosen` stands for in gk_chat_tokenize. */
gk_status gk_template_choose(const gk_tokenizer *tokenizer, const char *chosen, gk_str *source, gk_error *err);

/* Of a quoted reply in the Harmony format, the text of its last message, since the template writes the header and
 * wants no reasoning. Any other quoted text comes back whole. */
gk_str gk_chat_answer(const gk_tokenizer *tokenizer, gk_str reply);

/* As gk_chat_tokenize, for contents that come from gk_quote. Control tokens may be named between quoted parts.
 * `variables` is as in gk_template_input. */
gk_status gk_chat_tokenize_quoted(const gk_tokenizer *tokenizer, const char *chat_template, const char *variables,
                                  const gk_message *messages, size_t message_count, gk_token **tokens, size_t *count,
                                  gk_error *err);

/* turns.c. An older model may not end its reply but go on to write the user's part. This appends to `stops`, as gk_str,
 * the lines that the template puts between a reply and the next question, such as "### Instruction:". */
void gk_chat_find_stops(const gk_tokenizer *tokenizer, const char *chat_template, const char *variables,
                        gk_arena *arena, gk_buf *stops);

/* Whether a text names a control token that prints, as Harmony's do. gk_quote keeps those among the tags. */
bool gk_names_visible_control(const gk_tokenizer *tokenizer, gk_str text);

/* If a prompt, from malloc, ends inside the reasoning, this takes it on to the answer. A failure leaves NULL. */
gk_status gk_chat_close_reasoning(const gk_tokenizer *tokenizer, gk_token **tokens, size_t *count, gk_error *err);

#endif
