/* ggkit hash */
#include <inttypes.h>

#include "cli/cli.h"
#include "format/gguf.h"
#include "format/scan.h"

static void print_line(uint64_t hash, const char *path, const gk_tensor *tensor) {
    printf("xxh64     %016" PRIx64 "  %s", hash, cli_escaped(path).text);
    if (tensor) {
        putchar(':');
        cli_print_text(stdout, tensor->name, 0);
    }
    putchar('\n');
}

static gk_status print_hashes(gk_plan *plan, gk_error *err) {
    uint64_t *hashes = GK_NEW(&plan->arena, uint64_t, plan->tensor_count + 1);
    GK_TRY(hashes ? gk_scan_xxh64(plan, cli_progress(), hashes, err) : gk_fail_memory(err));
    for (size_t i = 0; i < plan->tensor_count; i++)
        print_line(hashes[i], plan->path, &plan->tensors[i]);
    print_line(hashes[plan->tensor_count], plan->path, NULL);
    return GK_OK;
}

static int run(const cli_args *args) {
    int status = CLI_OK;
    const char *path;
    for (int i = 0; (path = cli_operand(args, i)) && !cli_interrupted(); i++) {
        gk_plan *plan = NULL;
        gk_error err;
        gk_status opened = cli_find(args, path, GK_NEED_GGUF, &path, &err);
        if (opened == GK_OK)
            opened = cli_has(args, "--one-part") ? gk_gguf_open(path, &(gk_gguf_options){.one_part = true}, &plan, &err)
                                                 : cli_open(args, path, GK_FORM_GGUF, &plan, &err);
        if (opened != GK_OK || print_hashes(plan, &err) != GK_OK)
            status = cli_fail(&err);
        gk_plan_free(plan);
    }
    return cli_interrupted() ? CLI_FAILED : status;
}

static const cli_option options[] = {
    {"--one-part", CLI_FLAG, NULL, "hash a shard by itself, instead of the whole split model"},
    {0},
};

const cli_command cli_hash = {
    .name = "hash",
    .operands = "FILE...",
    .summary = "print the XXH64 of each tensor and of all together",
    .details = "The lines are those of llama-gguf-hash. Metadata does not count, so an edit leaves them unchanged.\n"
               "FILE may also be hf:ORG/REPO[:TAG] or ollama:NAME[:TAG].",
    .options = {options},
    .min_operands = 1,
    .max_operands = -1,
    .run = run,
};
