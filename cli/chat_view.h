/* A chat's replies on a terminal, with their reasoning dimmed and its tags left out. */
#ifndef GK_CLI_CHAT_VIEW_H
#define GK_CLI_CHAT_VIEW_H

#include "runtime/conversation.h"

/* As gk_conversation_reply, in place of the generator's own printing. */
gk_finish_reason cli_chat_show_reply(gk_conversation *c);

#endif
