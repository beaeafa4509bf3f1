/* ggkit chat: a conversation through a chat template. */
#include "cli/chat_commands.h"
#include "cli/chat_view.h"
#include "cli/generate.h"
#include "text/template.h"

/* Makes `line` the next input that is not blank. */
static bool read_question(gk_buf *line, gk_error *err) {
    if (cli_console_attended())
        fputc('\n', stderr);
    while (cli_console_read("> ", line, err))
        if (gk_str_trim(gk_buf_str(line)).len > 0)
            return true;
    return false;
}

/* Gives the conversation a message to reply to, after any commands. False at the end. */
static bool ask_next(cli_chat_state *chat, gk_buf *question, bool commands) {
    cli_chat_step step = question->len > 0 ? CLI_CHAT_ASK : CLI_CHAT_READ;
    while (step == CLI_CHAT_READ && read_question(question, &chat->conversation.g->err))
        step = commands ? cli_chat_interpret(chat, question) : CLI_CHAT_ASK;
    if (step == CLI_CHAT_ASK)
        gk_conversation_ask(&chat->conversation, gk_buf_str(question));
    question->len = 0;
    return step == CLI_CHAT_ASK || step == CLI_CHAT_REPLY;
}

static void take_turns(cli_chat_state *chat, gk_buf *question, bool once, bool dim) {
    gk_conversation *c = &chat->conversation;
    gk_error *err = &c->g->err;
    bool commands = !(once && question->len > 0) && cli_console_edit(!once) && !once;
    if (cli_console_attended() && !once)
        fprintf(stderr, "Ctrl-C interrupts a reply and Ctrl-D exits. %s\n",
                commands ? "/help lists the commands." : "End a line with \\ to add another.");
    while (ask_next(chat, question, commands)) {
        if (err->status == GK_ERR_LIMIT && cli_console_attended() && !once) { /* The user may try a shorter one. */
            cli_note("%s", cli_advise(err->message).text);
            gk_conversation_withdraw(c);
            continue;
        }
        gk_finish_reason finish = dim ? cli_chat_show_reply(c) : gk_conversation_reply(c, NULL, NULL);
        if (finish != GK_REPLY_FAILED)
            cli_console_write(gk_cstr("\n"), CLI_STYLE_REPLY);
        if (finish >= GK_REPLY_FULL || once || ferror(stdout))
            break;
        cli_console_forgive();
    }
}

int cli_check_reasoning(const cli_args *args) {
    const char *word = cli_text(args, "--reasoning", "auto");
    if (!gk_is_listed("on off auto", gk_cstr(word)))
        return cli_usage(args, "--reasoning takes on, off or auto, not '%s'", word);
    return CLI_OK;
}

static bool reasoning_is(const cli_args *args, const char *word) {
    return strcmp(cli_int(args, "--reasoning-budget", -1) == 0 ? "off" : cli_text(args, "--reasoning", "auto"), word) ==
           0;
}

/* --chat-template-kwargs, with the variable that --reasoning stands for. Of two members with one name, the last counts.
 */
static const char *template_variables(cli_session *s) {
    const char *given = cli_text(s->args, "--chat-template-kwargs", NULL);
    gk_str object = gk_str_trim(gk_cstr(given ? given : "{}"));
    if (reasoning_is(s->args, "auto") || !gk_str_starts(object, "{") || !gk_str_ends(object, "}"))
        return given;
    gk_str members = gk_str_trim((gk_str){object.ptr + 1, object.len - 2});
    return gk_arena_printf(&s->g.arena, "{%.*s%s\"enable_thinking\": %s}", (int)members.len, members.ptr,
                           members.len ? ", " : "", reasoning_is(s->args, "on") ? "true" : "false")
        .ptr;
}

void cli_converse(cli_session *s) {
    const char *path = cli_text(s->args, "--chat-template-file", NULL);
    gk_str source = {cli_text(s->args, "--chat-template", s->template)};
    if (path && gk_template_read(&s->g.arena, path, &source, &s->g.err) != GK_OK)
        return;
    gk_buf question = {0}; /* The instruction, a blank line, and the piped text that it is about. */
    gk_buf_append(&question, s->prompt.ptr, s->prompt.len);
    if (gk_str_trim(s->piped).len > 0) {
        gk_buf_append(&question, "\n\n", s->prompt.len > 0 ? 2 : 0);
        gk_buf_append(&question, s->piped.ptr, s->piped.len);
    }
    s->g.arena.failed |= question.failed;
    bool dim = cli_use_color(stdout) && strcmp(cli_text(s->args, "--color", ""), "off") != 0;
    cli_chat_state chat = {0};
    if (gk_conversation_open(&chat.conversation, &s->g, source.ptr, template_variables(s), s->system)) {
        chat.conversation.skip_reasoning = reasoning_is(s->args, "off");
        take_turns(&chat, &question, cli_has(s->args, "--single-turn"), dim);
    }
    gk_conversation_close(&chat.conversation);
    gk_buf_free(&chat.attached);
    gk_buf_free(&question);
}

static int run(const cli_args *args) {
    int status = cli_check_reasoning(args);
    return status == CLI_OK ? cli_generate(args, CLI_INPUT_CHAT, cli_converse) : status;
}

const cli_command cli_chat = {
    .name = "chat",
    .operands = "[MODEL] [MESSAGE]",
    .summary = "hold a conversation with a model",
    .details = "It uses the model's own chat template. For a model that has none, name the one it was trained on.\n"
               "A prompt is the first message. Piped, each line is a message, and only the replies are printed.\n"
               "With --single-turn, the prompt and all that is piped in make one message.\n"
               "On a terminal, a pasted block is one message, and /help lists the commands.\n"
               "\n"
               "  ggkit chat model.gguf --system 'Answer in one sentence.'\n"
               "  ggkit chat vicuna-7b.gguf --chat-template vicuna\n"
               "  ggkit chat model.gguf 'Summarize this:' --single-turn < report.txt > summary.txt",
    .options = {cli_model_table, cli_generate_table, cli_sampling_table, cli_adapter_table, cli_load_table},
    .max_operands = 2,
    .run = run,
};
