/* ggkit embed: texts to vectors. */
#include "base/source.h"
#include "cli/model.h"
#include "text/tokenizer.h"

static const cli_option options[] = {
    {"-p --prompt", CLI_TEXT, "TEXT", "a text; may be repeated"},
    {"-f --file", CLI_PATH, "FILE", "a text on each line that is not blank; - for standard input"},
    {"--json", CLI_FLAG, NULL, "print a JSON list of lists"},
    {0},
};

static gk_status read_texts(const cli_args *args, gk_buf *texts, gk_error *err) {
    gk_texts prompts = cli_all(args, "-p"), files = cli_all(args, "-f");
    for (size_t i = 0; i < prompts.count; i++)
        gk_buf_append(texts, &(gk_str){prompts.items[i], strlen(prompts.items[i])}, sizeof(gk_str));
    for (size_t i = 0; i < files.count; i++) {
        gk_str rest;
        GK_TRY(gk_read_prompt(cli_arena(args), files.items[i], GK_MAX_TEXT_BYTES, &rest, err));
        for (size_t at = 0, end; at < rest.len; at = end + 1) {
            for (end = at; end < rest.len && rest.ptr[end] != '\n' && rest.ptr[end] != '\r';)
                end++;
            gk_str line = gk_str_trim((gk_str){rest.ptr + at, end - at});
            gk_buf_append(texts, &line, line.len ? sizeof line : 0);
        }
    }
    return texts->failed ? gk_fail_memory(err) : GK_OK;
}

static void print_vectors(const float *vectors, size_t count, size_t width, bool json) {
    fputs(json ? "[" : "", stdout);
    for (size_t text = 0; text < count; text++) {
        fputs(!json ? "" : text ? ",\n[" : "[", stdout);
        for (size_t i = 0; i < width; i++)
            printf("%s%.7g", i == 0 ? "" : json ? ", " : " ", vectors[text * width + i]);
        putchar(json ? ']' : '\n');
    }
    fputs(json ? "]\n" : "", stdout);
}

static int embed(const cli_args *args, const gk_str *texts, size_t count) {
    gk_loaded loaded;
    int status = cli_model_open(args, cli_model_path(args), 1, &loaded);
    if (status == CLI_OK) {
        gk_error err;
        size_t width = (size_t)gk_model_embedding_size(loaded.model);
        float *vectors = gk_arena_alloc(cli_arena(args), count, width * sizeof *vectors);
        if (gk_arena_check(cli_arena(args), &err) != GK_OK ||
            gk_context_embed(loaded.context, texts, count, vectors, &err) != GK_OK)
            status = cli_fail(&err);
        else
            print_vectors(vectors, count, width, cli_has(args, "--json"));
    }
    gk_unload(&loaded);
    return status;
}

static int run(const cli_args *args) {
    if (!cli_has(args, "-p -f"))
        return cli_usage(args, "give texts with -p TEXT or -f FILE");
    if (cli_operand_count(args) > cli_model_operands(args))
        return cli_usage(args, "name one model, and give each text with -p");
    gk_buf texts = {0};
    gk_error err;
    int status = read_texts(args, &texts, &err) == GK_OK
                     ? embed(args, (const gk_str *)texts.data, texts.len / sizeof(gk_str))
                     : cli_fail(&err);
    gk_buf_free(&texts);
    return status;
}

const cli_command cli_embed = {
    .name = "embed",
    .operands = "[MODEL]",
    .summary = "turn texts into unit vectors, for search and clustering",
    .details = "Prints a vector on a line for each text: first those of -p, then those of -f. It pools as the model\n"
               "says; if that says nothing, by an encoder's mean or a decoder's last token.\n"
               "\n"
               "  ggkit embed -m model.gguf -p 'A cat' -p 'A kitten' --json\n"
               "  ggkit embed -m model.gguf -f sentences.txt",
    .options = {cli_model_table, options, cli_adapter_table, cli_load_table},
    .max_operands = 1,
    .run = run,
};
