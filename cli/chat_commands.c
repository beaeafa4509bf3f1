#include "cli/chat_commands.h"

#include <ctype.h>
#include <stdlib.h>
#include <strings.h>

#include "base/source.h"
#include "base/spelling.h"
#include "format/outfile.h"
#include "text/jinja.h"

typedef struct {
    cli_chat_state *chat;
    const char *path;
    gk_arena arena;
    gk_error err;
    cli_chat_step next;
} request;

/* ---- Files */

/* A name as it is typed, or as a terminal writes that of a dropped file: in quotes, or with backslashes. */
static const char *read_path(gk_arena *arena, gk_str typed) {
    const char *home = getenv("HOME");
    bool quoted = typed.len > 2 && strchr("'\"", typed.ptr[0]) && typed.ptr[typed.len - 1] == typed.ptr[0];
    gk_str name = gk_arena_str(arena, quoted ? (gk_str){typed.ptr + 1, typed.len - 2} : typed);
    char *plain = quoted || gk_path_exists(name.ptr) ? NULL : GK_NEW(arena, char, name.len + 1);
    for (size_t i = 0, len = 0; plain && i < name.len; i++) {
        i += name.ptr[i] == '\\' && i + 1 < name.len;
        plain[len++] = name.ptr[i];
    }
    const char *path = plain ? plain : name.ptr;
    if (home && gk_str_starts(gk_cstr(path), "~/"))
        return gk_path_join(arena, home, path + 2);
    return strcmp(path, "-") == 0 ? "./-" : path;
}

/* Whether the file is as /save left it. */
static bool is_saved(const cli_chat_state *chat, const struct stat *file) {
    const struct stat *saved = &chat->saved;
    return saved->st_size > 0 && file->st_dev == saved->st_dev && file->st_ino == saved->st_ino &&
           file->st_size == saved->st_size && file->st_mtime == saved->st_mtime;
}

static gk_status attach(request *r) {
    struct stat file = {0};
    gk_str text;
    if (stat(r->path, &file) == 0 && !S_ISREG(file.st_mode))
        return gk_fail(&r->err, GK_ERR_IO, "%s: it is a %s; name a text file", r->path,
                       S_ISDIR(file.st_mode) ? "folder" : "pipe or a device");
    GK_TRY(gk_read_prompt(&r->arena, r->path, JINJA_MAX_OUTPUT, &text, &r->err));
    if (gk_str_trim(text).len == 0)
        return gk_fail(&r->err, GK_ERR_FORMAT, "%s: it is empty; name a file with text in it", r->path);
    if (!gk_is_utf8(text))
        return gk_fail(&r->err, GK_ERR_FORMAT, "%s: it is not UTF-8 text; save it as UTF-8", r->path);
    if (is_saved(r->chat, &file)) /* It is an input now. */
        r->chat->saved.st_size = 0;
    gk_buf_append(&r->chat->attached, "\n\n", 2);
    gk_buf_append(&r->chat->attached, text.ptr, text.len);
    cli_note("%s (%s) will follow your next message", r->path, gk_format_bytes(text.len).text);
    return GK_OK;
}

static void write_text(gk_buf *out, const gk_message *messages, size_t count) {
    for (size_t i = 0; i < count; i++) {
        gk_buf_printf(out, "%s[%s]\n", i ? "\n" : "", messages[i].role);
        gk_buf_append(out, messages[i].content.ptr, messages[i].content.len);
        gk_buf_append(out, "\n", 1);
    }
}

static void write_json(gk_buf *out, const gk_message *messages, size_t count) {
    json_object *root = json_object_new_array();
    for (size_t i = 0; i < count; i++) {
        json_object *message = gk_json_put_object(root, NULL);
        gk_json_put_text(message, "role", messages[i].role);
        gk_json_put_str(message, "content", messages[i].content);
    }
    const char *text = gk_json_render(root, true);
    out->failed = !text;
    gk_buf_printf(out, "%s\n", text ? text : "");
    json_object_put(root);
}

static gk_status save(request *r) {
    size_t count;
    struct stat file;
    const gk_message *messages = gk_conversation_transcript(&r->chat->conversation, &r->arena, &count);
    GK_TRY(gk_arena_check(&r->arena, &r->err));
    if (count == 0)
        return gk_fail(&r->err, GK_ERR_ARGUMENT, "there is nothing to save yet");
    bool exists = lstat(r->path, &file) == 0;
    if (exists && !is_saved(r->chat, &file))
        return gk_fail(&r->err, GK_ERR_IO, "%s: it already exists; choose another name", r->path);
    GK_TRY(gk_hub_check_output(r->path, &r->err));
    const char *extension = strrchr(r->path, '.');
    gk_buf text = {0};
    (extension && strcasecmp(extension, ".json") == 0 ? write_json : write_text)(&text, messages, count);
    gk_status status =
        text.failed ? gk_fail_memory(&r->err) : gk_outfile_save(r->path, NULL, exists, gk_buf_str(&text), &r->err);
    gk_buf_free(&text);
    GK_TRY(status);
    if (lstat(r->path, &file) == 0)
        r->chat->saved = file;
    cli_note("saved %zu message%s in %s", count, count == 1 ? "" : "s", r->path);
    return GK_OK;
}

/* ---- Turns */

static gk_status clear(request *r) {
    while (gk_conversation_undo(&r->chat->conversation))
        continue;
    r->chat->attached.len = 0;
    r->chat->saved.st_size = 0; /* That file holds another conversation. */
    cli_note("the conversation starts again");
    return GK_OK;
}

static gk_status regenerate(request *r) {
    if (!gk_conversation_ask_again(&r->chat->conversation))
        return gk_fail(&r->err, GK_ERR_ARGUMENT, "there is no reply to write again");
    r->next = CLI_CHAT_REPLY;
    return GK_OK;
}

static gk_status undo(request *r) {
    if (r->chat->attached.len == 0 && !gk_conversation_undo(&r->chat->conversation))
        return gk_fail(&r->err, GK_ERR_ARGUMENT, "there is nothing to take back");
    cli_note("took back %s", r->chat->attached.len ? "what was read" : "the last message and its reply");
    r->chat->attached.len = 0;
    return GK_OK;
}

static gk_status leave(request *r) {
    r->next = CLI_CHAT_EXIT;
    return GK_OK;
}

/* ---- Choosing one */

static gk_status help(request *r);

typedef struct {
    const char *name, *operand, *help;
    gk_status (*run)(request *r);
} command;

static const command commands[] = {
    {"/help", "", "list these commands", help},
    {"/clear", "", "start again, with the same system message", clear},
    {"/regen", "", "write the last reply again", regenerate},
    {"/undo", "", "take back the last exchange, or what was just read", undo},
    {"/read", "FILE", "add a text file to the next message", attach},
    {"/save", "FILE", "write the conversation to a new file, as text or as FILE.json", save},
    {"/exit", "", "leave, as Ctrl-D does", leave},
};

static gk_status help(request *r) {
    (void)r;
    for (const command *c = commands; c < commands + GK_COUNT(commands); c++)
        cli_note("  %-6s%-6s%s", c->name, c->operand, c->help);
    cli_note("Ctrl-C interrupts a reply. End a line with \\ to add another.");
    cli_note("To begin a message with a slash, put a space before it.");
    return GK_OK;
}

static gk_status carry_out(request *r, gk_str name, gk_str operand) {
    gk_guess guess = {name};
    for (const command *c = commands; c < commands + GK_COUNT(commands); c++) {
        gk_consider(&guess, gk_cstr(c->name));
        if (name.len != strlen(c->name) || strncasecmp(name.ptr, c->name, name.len) != 0)
            continue;
        if (*c->operand && (operand.len == 0 || memchr(operand.ptr, '\n', operand.len)))
            return gk_fail(&r->err, GK_ERR_ARGUMENT, "name one file: %s %s", c->name, c->operand);
        if (!*c->operand && operand.len > 0)
            return gk_fail(&r->err, GK_ERR_ARGUMENT, "%s stands alone; to send this as a message, put a space first",
                           c->name);
        r->path = read_path(&r->arena, operand);
        GK_TRY(gk_arena_check(&r->arena, &r->err));
        return c->run(r);
    }
    if (guess.best.len)
        return gk_fail(&r->err, GK_ERR_ARGUMENT, "unknown command %.*s; did you mean %.*s?", GK_STR_ARG(name),
                       GK_STR_ARG(guess.best));
    return gk_fail(&r->err, GK_ERR_ARGUMENT, "unknown command %.*s; see /help, or put a space first to send it",
                   GK_STR_ARG(name));
}

cli_chat_step cli_chat_interpret(cli_chat_state *chat, gk_buf *line) {
    size_t word = 1;
    while (isalpha((uint8_t)line->data[word]))
        word++;
    /* A path such as /etc/hosts, or a comment, is no attempt at a command. */
    if (line->data[0] == '/' && (word == line->len || (word > 1 && isspace((uint8_t)line->data[word])))) {
        request r = {.chat = chat, .next = CLI_CHAT_READ};
        if (carry_out(&r, (gk_str){line->data, word}, gk_str_trim((gk_str){line->data + word, line->len - word})) !=
            GK_OK)
            cli_note("%s", r.err.message);
        gk_arena_free(&r.arena);
        return r.next;
    }
    if (line->data[0] == ' ' && line->data[strspn(line->data, " ")] == '/')
        memmove(line->data, line->data + 1, line->len--);
    gk_buf_append(line, chat->attached.data, chat->attached.len);
    chat->conversation.g->arena.failed |= line->failed || chat->attached.failed;
    chat->attached.len = 0;
    return CLI_CHAT_ASK;
}
