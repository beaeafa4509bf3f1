/* A conversation through a chat template. Failures go to the generator's error. */
#ifndef GK_RUNTIME_CONVERSATION_H
#define GK_RUNTIME_CONVERSATION_H

#include "runtime/generate.h"

typedef struct gk_conversation {
    gk_generator *g;
    const char *template, *variables;
    gk_buf messages, quoted; /* Of gk_message, with their contents quoted; and the content of the next. */
    size_t first_turn;       /* 1 if a system message comes first. */
} gk_conversation;

/* `template` is as for gk_chat_tokenize, `variables` is a JSON object for it or NULL, and `system` may be empty. It
 * sets the generator up for replies that are messages, and adds to its stops. False on failure; close it either way. */
bool gk_conversation_open(gk_conversation *c, gk_generator *g, const char *template, const char *variables,
                          gk_str system);
void gk_conversation_close(gk_conversation *c);

void gk_conversation_ask(gk_conversation *c, gk_str question);
gk_finish_reason gk_conversation_reply(gk_conversation *c);

/* Takes back a question that was refused as too long, and the failure with it. */
void gk_conversation_withdraw(gk_conversation *c);

#endif
