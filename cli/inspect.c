/* ggkit inspect */
#include <unistd.h>

#include "base/spelling.h"
#include "cli/report.h"
#include "format/gguf.h"

static void print_raw(const gk_value *value, gk_buf *scratch) {
    if (value->type == GK_ARRAY) {
        for (size_t i = 0; i < value->array.count; i++) {
            gk_value item = gk_value_item(value, i);
            print_raw(&item, scratch);
        }
    } else if (value->type != GK_STRING) {
        scratch->len = 0;
        gk_value_describe(scratch, value, 0);
        puts(gk_buf_str(scratch).ptr);
    } else if (!isatty(STDOUT_FILENO)) {
        fwrite(value->s.ptr, 1, value->s.len, stdout);
        putchar('\n');
    } else {
        gk_str rest = value->s, line;
        while (gk_str_next_line(&rest, &line)) {
            cli_print_text(stdout, line, 0);
            putchar('\n');
        }
    }
}

static int print_one_value(const gk_plan *plan, const char *key, bool json) {
    const gk_value *value = gk_meta_get(&plan->meta, key);
    if (!value) {
        gk_guess guess = {gk_cstr(key)};
        for (size_t i = 0; i < plan->meta.count; i++)
            gk_consider(&guess, plan->meta.entries[i].key);
        if (guess.best.len)
            return cli_failf("%s: it has no key %s; did you mean %.*s?", plan->path, key, GK_STR_ARG(guess.best));
        return cli_failf("%s: it has no key %s; leave out --get to list them", plan->path, key);
    }
    if (json) {
        json_object *root = json_object_new_object();
        gk_json_put_value(root, key, value);
        return cli_json_print(root);
    }
    gk_buf scratch = {0};
    print_raw(value, &scratch);
    int status = scratch.failed ? cli_failf("out of memory") : CLI_OK;
    gk_buf_free(&scratch);
    return status;
}

static int run(const cli_args *args) {
    enum { VALUE_WIDTH = 48 };
    const char *source = cli_operand(args, 0);
    gk_inspect_job job = {.keys = cli_text(args, "--keys", NULL),
                          .tensors = cli_text(args, "--tensors", NULL),
                          .context = cli_int(args, "--ctx-size", -1),
                          .header_only = gk_is_remote(source),
                          .stats = cli_has(args, "--stats"),
                          .progress = cli_has(args, "--stats") ? cli_progress() : (gk_progress){0}};
    job.show_all = !job.keys && !job.tensors && !cli_has(args, "--summary");
    gk_plan *plan = NULL;
    gk_inspection found;
    gk_error err;
    gk_status opened = gk_path_exists(source) ? gk_open_for_listing(source, &plan, &err)
                                              : gk_hub_open_stored(source, cli_hub(args), &plan, &err);
    if (opened == GK_OK)
        cli_print_notes(plan);
    int status;
    if (opened == GK_OK && cli_has(args, "--get"))
        status = print_one_value(plan, cli_text(args, "--get", ""), cli_has(args, "--json"));
    else if (opened != GK_OK || gk_inspect(plan, &job, &found, &err) != GK_OK)
        status = cli_fail(&err);
    else if (cli_has(args, "--json"))
        status = cli_inspect_print_json(&found);
    else
        status = cli_inspect_print_text(&found, cli_has(args, "--full") ? 0 : VALUE_WIDTH);
    gk_plan_free(plan);
    return status;
}

static const cli_option options[] = {
    {"--json", CLI_FLAG, NULL, "print one object, with every value in full"},
    {"--get", CLI_TEXT, "KEY", "print just this value, raw; an array gives a line for each item"},
    {"--keys", CLI_TEXT, "REGEX", "list only the keys that match"},
    {"--tensors", CLI_TEXT, "REGEX", "list only the tensors that match"},
    {"--summary", CLI_FLAG, NULL, "list neither keys nor tensors"},
    {"--full", CLI_FLAG, NULL, "do not shorten long values"},
    {"--stats", CLI_FLAG, NULL, "read the weights, and show each tensor's range, mean and NaN count"},
    {"-c --ctx-size", CLI_INT, "N", "estimate memory for this context; 0 for the trained one", 0, 1 << 26},
    {0},
};

const cli_command cli_inspect = {
    .name = "inspect",
    .operands = "FILE",
    .summary = "show a model file's format, metadata and tensors",
    .details = "FILE is a GGUF file or any older one, or ollama:NAME[:TAG]. For a URL, hf:ORG/REPO[:TAG] or\n"
               "hf:ORG/REPO/FILE.gguf, only the header is fetched.\n\n"
               "  ggkit inspect model.gguf --get general.architecture\n"
               "  ggkit inspect model.gguf --tensors 'blk\\.0\\.' --stats",
    .options = {options},
    .min_operands = 1,
    .max_operands = 1,
    .run = run,
};
