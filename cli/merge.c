/* ggkit merge */
#include "api/merge.h"
#include "cli/cli.h"
#include "format/parts.h"

static int run(const cli_args *args) {
    const char *first = cli_operand(args, 0), *output = cli_operand(args, 1);
    gk_part_name name;
    gk_error err;
    if (cli_find(args, first, GK_NEED_GGUF, &first, &err) != GK_OK)
        return cli_fail(&err);
    const char *base = gk_hub_output_base(cli_arena(args), first);
    bool shard = gk_shard_name_parse(base, &name);
    if (!output && !shard && !gk_byte_part_name_parse(base, &name))
        return cli_usage(args, "the name of %s suggests none for the output; give OUT", cli_operand(args, 0));

    gk_writing writing = cli_write_options(args);
    /* Joined byte parts bear no mark of ours, but a name that comes from theirs can only be the same model's. */
    if (!output && !shard && writing.overwrite)
        writing.overwrite = GK_OVERWRITE_NAMED;
    if (!output)
        output =
            gk_arena_printf(cli_arena(args), "%.*s%s", (int)name.prefix.len, name.prefix.ptr, shard ? ".gguf" : "").ptr;
    writing.keep_non_finite = true;
    gk_plan *plan = NULL;
    bool done = gk_merge(first, output, &writing, &plan, &err) == GK_OK;
    if (done) {
        cli_print_notes(plan);
        cli_note("wrote %s%s", writing.split_max_bytes ? "shards of " : "", output);
    }
    gk_plan_free(plan);
    return done ? CLI_OK : cli_fail(&err);
}

const cli_command cli_merge = {
    .name = "merge",
    .operands = "FIRST [OUT]",
    .summary = "join a model's shards or byte parts into one file",
    .details = "FIRST is NAME-00001-of-0000N.gguf, NAME.part1ofN, or a file of shards joined with cat.\n"
               "It may also be hf:ORG/REPO[:TAG]. "
               "OUT defaults to the name without its numbers.",
    .options = {cli_write_table},
    .min_operands = 1,
    .max_operands = 2,
    .run = run,
};
