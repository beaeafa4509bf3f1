/* ggkit split */
#include "cli/cli.h"
#include "format/gguf.h"
#include "format/parts.h"

enum { DEFAULT_TENSORS = 128 };

static gk_status split(const cli_args *args, gk_plan *plan, gk_error *err) {
    gk_writing writing = cli_write_options(args);
    writing.keep_non_finite = true;
    writing.split_max_tensors =
        (size_t)cli_int(args, "--split-max-tensors", writing.split_max_bytes ? 0 : DEFAULT_TENSORS);
    const char *prefix = cli_operand(args, 1);
    gk_part_name name;
    const char *base = gk_hub_output_base(&plan->arena, cli_operand(args, 0));
    if (!prefix)
        prefix = gk_shard_name_parse(base, &name) ? gk_arena_str(&plan->arena, name.prefix).ptr : base;
    GK_TRY(gk_gguf_require_little_endian(plan, err));
    GK_TRY(gk_gguf_write(plan, prefix, &writing, err));
    cli_note("wrote shards of %s; name the one numbered 00001 to use them", prefix);
    return GK_OK;
}

static int run(const cli_args *args) {
    gk_plan *plan = NULL;
    gk_error err;
    bool done =
        cli_open(args, cli_operand(args, 0), GK_FORM_GGUF, &plan, &err) == GK_OK && split(args, plan, &err) == GK_OK;
    gk_plan_free(plan);
    return done ? CLI_OK : cli_fail(&err);
}

static const cli_option options[] = {
    {"--split-max-tensors", CLI_INT, "N", "put at most N tensors in a shard (default: 128, if no size is given)", 1,
     1 << 20},
    {0},
};

const cli_command cli_split = {
    .name = "split",
    .operands = "IN [PREFIX]",
    .summary = "cut a GGUF file into shards",
    .details = "Writes PREFIX-00001-of-0000N.gguf and so on, which llama.cpp loads too. PREFIX defaults to IN's name.\n"
               "IN may also be hf:ORG/REPO[:TAG] or ollama:NAME[:TAG].\n\n"
               "  ggkit split model.gguf --split-max-size 4G",
    .options = {options, cli_write_table},
    .min_operands = 1,
    .max_operands = 2,
    .run = run,
};
