/* ggkit edit */
#include "api/edit.h"
#include "cli/cli.h"
#include "model/chat_templates.h"

static int run(const cli_args *args) {
    if (!cli_has(args, "--set --remove --chat-template --chat-template-file --pre-tokenizer --tokenizer-from -o"))
        return cli_usage(args, "nothing to change; try --set KEY=VALUE");
    if (gk_hub_is_managed(cli_operand(args, 0)) && !cli_has(args, "--output") && !cli_has(args, "--dry-run"))
        return cli_usage(
            args, "a download, or a file in a cache or store, is shared and so is not edited; write a copy with -o");
    if (cli_has(args, "--split-max-size") && !cli_has(args, "--output"))
        return cli_usage(args, "--split-max-size needs -o");

    gk_edit_job job = {.tokenizer_from = cli_text(args, "--tokenizer-from", NULL),
                       .template_name = cli_text(args, "--chat-template", NULL),
                       .template_path = cli_text(args, "--chat-template-file", NULL),
                       .pre_tokenizer = cli_text(args, "--pre-tokenizer", NULL),
                       .removals = cli_all(args, "--remove"),
                       .assignments = cli_all(args, "--set"),
                       .output = cli_text(args, "--output", NULL),
                       .dry_run = cli_has(args, "--dry-run"),
                       .write = cli_write_options(args)};
    gk_plan *plan = NULL;
    gk_buf changes = {0};
    gk_error err;
    bool done = cli_open(args, cli_operand(args, 0), GK_FORM_GGUF, &plan, &err) == GK_OK &&
                (!job.tokenizer_from ||
                 cli_find(args, job.tokenizer_from, GK_NEED_TOKENIZER, &job.tokenizer_from, &err) == GK_OK) &&
                gk_edit(plan, &job, &changes, &err) == GK_OK;
    if (done)
        fputs(gk_buf_str(&changes).ptr, stdout);
    gk_buf_free(&changes);
    gk_plan_free(plan);
    return done ? CLI_OK : cli_fail(&err);
}

static const cli_option options[] = {
    {"--set", CLI_TEXT, "KEY=VALUE",
     "change a value, keeping its type; KEY=TYPE:VALUE adds a key or changes its type (repeatable)"},
    {"--remove", CLI_TEXT, "KEY", "remove a key (repeatable)"},
    {"--chat-template", CLI_TEXT, "NAME", "store a built-in chat template: " GK_CHAT_TEMPLATE_NAMES},
    {"--chat-template-file", CLI_PATH, "FILE", "store this Jinja template as the chat template"},
    {"--pre-tokenizer", CLI_TEXT, "NAME", "set tokenizer.ggml.pre"},
    {"--tokenizer-from", CLI_PATH, "SOURCE",
     "take the tokenizer from a model, a checkpoint, a tokenizer file, or an hf: or ollama: name"},
    {"-o --output", CLI_OUTPUT, "OUT", "write a new file and leave FILE as it is"},
    {"--dry-run", CLI_FLAG, NULL, "show the changes and write nothing"},
    {0},
};

const cli_command cli_edit = {
    .name = "edit",
    .operands = "FILE",
    .summary = "change the metadata of a GGUF file",
    .details = "Edits in place when the header still fits, and otherwise rewrites the file atomically.\n"
               "With -o, FILE may be hf:ORG/REPO[:TAG] or ollama:NAME[:TAG].\n"
               "TYPE is string, bool, u8 to u64, i8 to i64, f32 or f64. An array is written as JSON, and its type as "
               "TYPE[].\n\n"
               "  ggkit edit model.gguf --set llama.context_length=4096 --set general.author=string:Me\n"
               "  ggkit edit model.gguf --set 'general.tags=[\"chat\", \"code\"]'",
    .options = {options, cli_write_table},
    .min_operands = 1,
    .max_operands = 1,
    .run = run,
};
