/* A conversation through a chat template. Failures go to the generator's error. */
#ifndef GK_RUNTIME_CONVERSATION_H
#define GK_RUNTIME_CONVERSATION_H

#include "runtime/generate.h"
#include "text/reply.h"

typedef struct gk_conversation {
    gk_generator *g;
    const char *template, *variables;
    gk_buf messages, quoted; /* Of gk_message, with their contents quoted; and the content of the next. */
    gk_buf forgotten;        /* The messages that the context had no room for. */
    size_t first_turn;       /* 1 if a system message comes first. */
    bool skip_reasoning;     /* Set it after opening, to close reasoning that the template has begun. */
    gk_reply opening;        /* An empty reply, in the part where the template leaves off. */
} gk_conversation;

/* `template` is as for gk_chat_tokenize, `variables` is a JSON object for it or NULL, and `system` may be empty. It
 * sets the generator up for replies that are messages, and adds to its stops. False on failure; close it either way. */
bool gk_conversation_open(gk_conversation *c, gk_generator *g, const char *template, const char *variables,
                          gk_str system);
void gk_conversation_close(gk_conversation *c);

void gk_conversation_ask(gk_conversation *c, gk_str question);

/* `on_token` is called after each token and at the end, and may be NULL. */
gk_finish_reason gk_conversation_reply(gk_conversation *c, void (*on_token)(void *user), void *user);

/* Takes back a question that was refused as too long, and the failure with it. */
void gk_conversation_withdraw(gk_conversation *c);

/* Takes back the last reply, and asks its question again. False if there is none. */
bool gk_conversation_ask_again(gk_conversation *c);

/* Takes back the last question and its reply. False if there is none. */
bool gk_conversation_undo(gk_conversation *c);

/* Every message as plain text, the forgotten ones too. Check the arena. */
const gk_message *gk_conversation_transcript(const gk_conversation *c, gk_arena *arena, size_t *count);

#endif
