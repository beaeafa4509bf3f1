/* ggkit chat: a conversation through a chat template. */
#include "cli/generate.h"
#include "runtime/conversation.h"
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

static void take_turns(gk_conversation *c, gk_buf *question, bool once) {
    gk_error *err = &c->g->err;
    if (cli_console_attended() && !once)
        fputs("Ctrl-C interrupts a reply and Ctrl-D exits. End a line with \\ to add another.\n", stderr);
    for (; question->len > 0 || read_question(question, err); question->len = 0) {
        gk_conversation_ask(c, gk_buf_str(question));
        if (err->status == GK_ERR_LIMIT && cli_console_attended() && !once) { /* The user may try a shorter one. */
            cli_note("%s", cli_advise(err->message).text);
            gk_conversation_withdraw(c);
            continue;
        }
        gk_finish_reason finish = gk_conversation_reply(c);
        if (finish != GK_REPLY_FAILED)
            cli_console_write(gk_cstr("\n"), CLI_STYLE_REPLY);
        if (finish >= GK_REPLY_FULL || once || ferror(stdout))
            break;
        cli_console_forgive();
    }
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
    gk_conversation c;
    if (gk_conversation_open(&c, &s->g, source.ptr, cli_text(s->args, "--chat-template-kwargs", NULL), s->system))
        take_turns(&c, &question, cli_has(s->args, "--single-turn"));
    gk_conversation_close(&c);
    gk_buf_free(&question);
}

static int run(const cli_args *args) {
    return cli_generate(args, CLI_INPUT_CHAT, cli_converse);
}

const cli_command cli_chat = {
    .name = "chat",
    .operands = "[MODEL] [MESSAGE]",
    .summary = "hold a conversation with a model",
    .details = "It uses the model's own chat template. For a model that has none, name the one it was trained on.\n"
               "A prompt is the first message. Piped, each line is a message, and only the replies are printed.\n"
               "With --single-turn, the prompt and all that is piped in make one message.\n"
               "\n"
               "  ggkit chat model.gguf --system 'Answer in one sentence.'\n"
               "  ggkit chat vicuna-7b.gguf --chat-template vicuna\n"
               "  ggkit chat model.gguf 'Summarize this:' --single-turn < report.txt > summary.txt",
    .options = {cli_model_table, cli_generate_table, cli_sampling_table, cli_adapter_table, cli_load_table},
    .max_operands = 2,
    .run = run,
};
