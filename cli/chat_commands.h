/* The commands that someone can type in place of a message. */
#ifndef GK_CLI_CHAT_COMMANDS_H
#define GK_CLI_CHAT_COMMANDS_H

#include <sys/stat.h>

#include "cli/cli.h"
#include "runtime/conversation.h"

typedef struct cli_chat_state {
    gk_conversation conversation;
    gk_buf attached;   /* What /read has for the next message, each file after a blank line. */
    struct stat saved; /* The file that /save last wrote, which it may write again; or zeros. */
} cli_chat_state;

typedef enum cli_chat_step {
    CLI_CHAT_ASK,   /* The line is a message. */
    CLI_CHAT_REPLY, /* The last message awaits a reply again. */
    CLI_CHAT_READ,
    CLI_CHAT_EXIT,
} cli_chat_step;

/* Carries out `line` if it is a command, and says why if that fails. Otherwise makes it the message to send. */
cli_chat_step cli_chat_interpret(cli_chat_state *chat, gk_buf *line);

#endif
