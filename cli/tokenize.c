/* ggkit tokenize: text to token ids and back. */
#include <stdlib.h>
#include <unistd.h>

#include "base/source.h"
#include "cli/console.h"
#include "text/tokenizer.h"

static const cli_option options[] = {
    CLI_MODEL_OPTIONS("the model or vocabulary: " CLI_MODEL_FORMS),
    {"-p --prompt", CLI_TEXT, "TEXT", "text to tokenize"},
    {"-f --file", CLI_PATH, "FILE", "read the text from a file"},
    {"--stdin", CLI_FLAG, NULL, "read the text from standard input"},
    {"--ids", CLI_FLAG, NULL, "print only the ids, as [1, 2, 3]"},
    {"--count", CLI_FLAG, NULL, "print only the number of tokens"},
    {"--json", CLI_FLAG, NULL, "print the ids and names as JSON"},
    {"--no-bos", CLI_FLAG, NULL, "leave out the start and end tokens that the model asks for"},
    {"--special --parse-special", CLI_FLAG, NULL, "read and write control tokens by their names"},
    {"--decode", CLI_FLAG, NULL, "take a list of ids and print their text"},
    {"--no-escape --no-parse-special --log-disable", CLI_FLAG, NULL, "the default; accepted as llama.cpp takes them"},
    {0},
};

static int print_json(const gk_tokenizer *tokenizer, const gk_token *tokens, size_t count) {
    json_object *root = json_object_new_array();
    for (size_t i = 0; i < count; i++) {
        json_object *item = gk_json_put_object(root, NULL);
        gk_json_put_int(item, "id", tokens[i]);
        gk_json_put_str(item, "name", tokenizer->vocab.tokens[tokens[i]]);
    }
    return cli_json_print(root);
}

static void print_ids(const gk_token *tokens, size_t count) {
    putchar('[');
    for (size_t i = 0; i < count; i++)
        printf(i ? ", %d" : "%d", tokens[i]);
    puts("]");
}

void cli_print_token(FILE *stream, const gk_tokenizer *tokenizer, gk_token token) {
    gk_str text = gk_token_text(tokenizer, token);
    fprintf(stream, "%6d  %s", token, text.len ? "'" : "");
    cli_print_text(stream, text.len ? text : tokenizer->vocab.tokens[token], 0);
    fputs(text.len ? "'\n" : "\n", stream);
}

static int encode(const cli_args *args, const gk_tokenizer *tokenizer, gk_str text, unsigned flags) {
    gk_error err;
    gk_token *tokens;
    size_t count;
    if (gk_tokenize(tokenizer, text.ptr, text.len, flags, &tokens, &count, &err) != GK_OK)
        return cli_fail(&err);
    int status = CLI_OK;
    if (cli_has(args, "--count"))
        printf("%zu\n", count);
    else if (cli_has(args, "--ids"))
        print_ids(tokens, count);
    else if (cli_has(args, "--json"))
        status = print_json(tokenizer, tokens, count);
    else
        for (size_t i = 0; i < count; i++)
            cli_print_token(stdout, tokenizer, tokens[i]);
    free(tokens);
    return status;
}

/* `list` ends in a NUL. */
static gk_status parse_ids(gk_str list, gk_token *tokens, size_t *count, gk_error *err) {
    static const char separators[] = "[], \t\r\n";
    *count = 0;
    for (const char *at = list.ptr; (at += strspn(at, separators)) < list.ptr + list.len;) {
        char *end;
        long long id = strtoll(at, &end, 10);
        gk_str word = {at, strcspn(at, separators)};
        if (end == at || end != at + word.len || id < 0 || id > INT32_MAX)
            return gk_fail(err, GK_ERR_ARGUMENT, "'%.*s' is not a token id; give a list such as [1, 2, 3]",
                           GK_STR_ARG(word));
        tokens[(*count)++] = (gk_token)id;
        at = end;
    }
    return GK_OK;
}

static int decode(gk_arena *arena, const gk_tokenizer *tokenizer, gk_str list, unsigned flags) {
    gk_error err;
    gk_token *tokens = GK_NEW(arena, gk_token, list.len / 2 + 1);
    size_t count, len;
    char *text;
    if (gk_arena_check(arena, &err) != GK_OK || parse_ids(list, tokens, &count, &err) != GK_OK ||
        gk_detokenize(tokenizer, tokens, count, flags, &text, &len, &err) != GK_OK)
        return cli_fail(&err);
    if (isatty(STDOUT_FILENO)) { /* The console escapes what a terminal would act on. */
        cli_console_open(false);
        cli_console_write((gk_str){text, len}, CLI_STYLE_REPLY);
        cli_console_close();
    } else {
        fwrite(text, 1, len, stdout);
    }
    free(text);
    return CLI_OK;
}

static int run(const cli_args *args) {
    int operand = 0;
    const char *model = cli_has(args, "-m") ? cli_text(args, "-m", NULL) : cli_operand(args, operand++);
    if (!model)
        return cli_usage(args, "name a model, as in: ggkit tokenize -m model.gguf -p 'Hello'");
    int sources =
        cli_operand_count(args) - operand + cli_has(args, "-p") + cli_has(args, "-f") + cli_has(args, "--stdin");
    if (sources != 1)
        return cli_usage(args, "give the text once: with -p TEXT, -f FILE or --stdin");
    const char *prompt = cli_text(args, "-p", cli_operand(args, operand));
    unsigned flags =
        (cli_has(args, "--no-bos") ? 0 : GK_TOKENIZE_BOS) | (cli_has(args, "--special") ? GK_TOKENIZE_SPECIAL : 0);

    gk_error err;
    gk_file *file = NULL;
    gk_tokenizer *tokenizer = NULL;
    gk_str text = gk_cstr(prompt ? prompt : "");
    int status;
    if (cli_find(args, model, GK_NEED_VOCAB, &model, &err) != GK_OK || gk_file_open(model, &file, &err) != GK_OK ||
        gk_tokenizer_create(file, &tokenizer, &err) != GK_OK ||
        (!prompt && gk_read_text(cli_arena(args), cli_text(args, "-f", "-"), GK_MAX_TEXT_BYTES, &text, &err) != GK_OK))
        status = cli_fail(&err);
    else if (cli_has(args, "--decode"))
        status = decode(cli_arena(args), tokenizer, text, flags);
    else
        status = encode(args, tokenizer, text, flags);
    gk_tokenizer_free(tokenizer);
    gk_file_close(file);
    return status;
}

const cli_command cli_tokenize = {
    .name = "tokenize",
    .operands = "[MODEL] [TEXT]",
    .summary = "turn text into a model's tokens, or tokens into text",
    .details = "The text is taken literally: no escapes, and no control tokens without --special.\n"
               "The model needs no tensors.\n"
               "\n"
               "  ggkit tokenize -m model.gguf -p 'Hello, world' --ids\n"
               "  ggkit tokenize model.gguf -f book.txt --count\n"
               "  ggkit tokenize model.gguf --decode '[1, 15043]'",
    .options = {options},
    .max_operands = 2,
    .run = run,
};
