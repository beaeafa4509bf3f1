/* ggkit convert: a Hugging Face or Meta checkpoint, or a PEFT adapter, to GGUF. */
#include <inttypes.h>
#include <strings.h>

#include "api/quantize.h"
#include "cli/cli.h"
#include "convert/label.h"
#include "format/gguf.h"
#include "model/adapter.h"

static const cli_option options[] = {
    {"-o --outfile", CLI_OUTPUT, "FILE", "the file to write, in place of OUT"},
    {"--outtype", CLI_TEXT, "TYPE", "f32, f16, bf16 or a recipe of ggkit quantize (default: auto, as stored)"},
    {"--name --model-name", CLI_TEXT, "NAME", "the model's name (default: its folder's or repository's)"},
    {"--metadata", CLI_PATH, "FILE", "JSON of general.* keys, which prevail over the model card"},
    {"--base", CLI_PATH, "MODEL", "an adapter's model (default: the one that its config names)"},
    {"--pre-tokenizer", CLI_TEXT, "NAME", "use this pre-tokenizer in place of the one recognised"},
    {"--vocab-only", CLI_FLAG, NULL, "write the metadata and tokenizer, without weights"},
    {"--dry-run", CLI_FLAG, NULL, "check everything and list the tensors, but write nothing"},
    {0},
};

static void print_tensors(const gk_plan *plan) {
    for (const gk_tensor *tensor = plan->tensors; tensor < plan->tensors + plan->tensor_count; tensor++) {
        cli_print_text(stdout, tensor->name, 32);
        printf(" %-6s %-16s %12s\n", tensor->type->name, gk_tensor_shape(tensor).text,
               gk_format_bytes(gk_tensor_bytes(tensor)).text);
    }
}

typedef struct {
    gk_quantize_job job;
    const char *folder; /* Where the output goes, if the user has not named it: "" or a path that ends in a slash. */
} request;

static void print_summary(const gk_plan *plan, const char *label) {
    const gk_value *tokens = gk_meta_get(&plan->meta, "tokenizer.ggml.tokens");
    gk_str pre = gk_meta_string(&plan->meta, "tokenizer.ggml.pre");
    printf("%s: %.*s", cli_escaped(label).text, GK_STR_ARG(gk_meta_string(&plan->meta, "general.architecture")));
    if (tokens)
        printf(", %zu tokens (%.*s)", tokens->array.count, GK_STR_ARG(pre.len ? pre : gk_cstr("SentencePiece")));
    else
        printf(" adapter");
    if (plan->tensor_count)
        printf(", %zu tensors, %" PRIu64 " parameters, %s, %s", plan->tensor_count, gk_plan_parameters(plan),
               gk_file_type_name((uint32_t)gk_meta_int(&plan->meta, "general.file_type", 0)),
               gk_format_bytes(gk_gguf_size(plan)).text);
    putchar('\n');
}

static const char *default_output(gk_plan *plan, const request *r) {
    const char *stored = gk_file_type_name((uint32_t)gk_meta_int(&plan->meta, "general.file_type", 0));
    const char *name = gk_conventional_name(plan, r->job.recipe ? r->job.recipe->name : stored);
    return gk_arena_printf(&plan->arena, "%s%s", r->folder, name).ptr;
}

/* With no output, a dry run. */
static gk_status write_model(gk_plan *plan, void *state, gk_error *err) {
    request r = *(const request *)state;
    gk_quantize_job *job = &r.job;
    cli_print_notes(plan);
    if (r.folder)
        job->output = default_output(plan, &r);
    GK_TRY(gk_arena_check(&plan->arena, err));
    if (job->recipe && gk_holds_adapter(plan))
        GK_TRY(gk_convert_cast_adapter(plan, job->recipe->base, err));
    if (job->recipe && plan->tensor_count && !gk_holds_adapter(plan))
        GK_TRY(gk_quantize(plan, job, &(gk_quantized){0}, err));
    else if (job->output)
        GK_TRY(gk_gguf_write(plan, job->output, &job->write, err));
    cli_progress_clear();
    if (!job->output)
        print_tensors(plan);
    print_summary(plan, job->output ? job->output : "would write");
    return GK_OK;
}

static gk_status convert(const cli_args *args, const char *out, gk_error *err) {
    const char *type = cli_text(args, "--outtype", "auto");
    request r = {.job = {.keep_mxfp4 = true, .write = cli_write_options(args)}};
    gk_convert_options how = {.name = cli_text(args, "--name", NULL),
                              .pre_tokenizer = cli_text(args, "--pre-tokenizer", NULL),
                              .metadata = cli_text(args, "--metadata", NULL),
                              .base = cli_text(args, "--base", NULL),
                              .vocab_only = cli_has(args, "--vocab-only")};
    if (!cli_has(args, "--dry-run")) {
        r.folder = cli_output_folder(args, out);
        r.job.output = r.folder ? NULL : out;
    }
    /* These come first, so that a typing mistake does not cost a download. */
    GK_TRY(gk_arena_check(cli_arena(args), err));
    GK_TRY(strcasecmp(type, "auto") == 0 ? GK_OK : gk_recipe_find(type, &r.job.recipe, err));
    GK_TRY(r.job.output ? gk_check_output(out, GK_KIND_GGUF, NULL, &r.job.write, err) : GK_OK);
    GK_TRY(cli_make_folder(args, r.folder, err));
    return gk_hub_convert(cli_operand(args, 0), how, cli_hub(args), write_model, &r, err);
}

static int run(const cli_args *args) {
    const char *out = cli_text(args, "--outfile", cli_operand(args, 1));
    if (cli_has(args, "--outfile") && cli_operand(args, 1))
        return cli_usage(args, "give the output as OUT or with --outfile, not both");
    gk_error err;
    return convert(args, out, &err) == GK_OK ? CLI_OK : cli_fail(&err);
}

const cli_command cli_convert = {
    .name = "convert",
    .operands = "SOURCE [OUT]",
    .summary = "convert a Hugging Face or Meta checkpoint, or a PEFT adapter, to GGUF",
    .details = "SOURCE is a checkpoint's folder, a weights file in one, or hf:ORG/REPO[@REVISION], which is\n"
               "downloaded to the Hugging Face cache. HF_TOKEN, HF_ENDPOINT and HF_HOME are honoured.\n"
               "Without OUT, or if it is a folder, the name follows GGUF's convention: Llama-3.2-1B-BF16.gguf.\n"
               "\n"
               "Examples:\n"
               "  ggkit convert hf:openai-community/gpt2 gpt2.gguf\n"
               "  ggkit convert Llama-3.2-1B/ llama-q4_k_m.gguf --outtype q4_k_m\n"
               "  ggkit convert my-lora/ adapter.gguf --base llama-q4_k_m.gguf\n",
    .options = {options, cli_write_table},
    .min_operands = 1,
    .max_operands = 2,
    .run = run,
};
