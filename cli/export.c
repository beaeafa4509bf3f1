/* ggkit export: a model in a format that old applications read. */
#include <strings.h>

#include "cli/cli.h"
#include "model/export.h"

static const cli_option export_table[] = {
    {"--format", CLI_TEXT, "NAME", "the format to write: ggjt3"},
    CLI_THREADS_OPTION,
    {"--force", CLI_FLAG, NULL, "replace an existing output"},
    {0},
};

static int run_export(const cli_args *args) {
    if (strcasecmp(cli_text(args, "--format", ""), "ggjt3") != 0)
        return cli_usage(args, "give --format ggjt3, the only format so far");
    const char *output = cli_operand(args, 1);
    gk_plan *plan;
    gk_error err;
    gk_writing options = cli_write_options(args);
    if (cli_open(args, cli_operand(args, 0), GK_FORM_CANONICAL, &plan, &err) != GK_OK)
        return cli_fail(&err);
    gk_status status = gk_export_ggjt(plan, output, &options, &err);
    if (status == GK_OK) {
        cli_progress_clear();
        printf("wrote %s: ggjt v3, %zu tensors\n", cli_escaped(output).text,
               plan->tensor_count + !gk_plan_find(plan, gk_cstr("output.weight")));
    }
    gk_plan_free(plan);
    return status == GK_OK ? CLI_OK : cli_fail(&err);
}

const cli_command cli_export = {
    .name = "export",
    .operands = "IN OUT",
    .summary = "write a LLaMA model as GGJT v3, for applications that read nothing newer",
    .details =
        "Weights are copied as they are. GGJT has no place for most metadata, so the command lists what it left\n"
        "out and what the application must be told. IN may also be hf:ORG/REPO[:TAG] or ollama:NAME[:TAG].\n"
        "\n"
        "  ggkit export --format ggjt3 model.gguf model.ggmlv3.bin\n",
    .options = {export_table},
    .min_operands = 2,
    .max_operands = 2,
    .run = run_export,
};
