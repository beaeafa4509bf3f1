/* Each option of `ggkit quantize` adds a stage to the input's plan. Whatever can be refused is, before the long work.
 */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "api/open.h"
#include "calibrate/mix.h"
#include "cli/calibrate.h"
#include "cli/model.h"
#include "cli/quantize.h"
#include "format/gguf.h"
#include "migrate/migrate.h"
#include "quantize/coverage.h"
#include "quantize/lora.h"
#include "quantize/surgery.h"

static gk_status open_source(cli_quantize_job *j, const char *source, gk_plan **out, gk_error *err) {
    const char *path;
    GK_TRY(cli_resolve_source(&j->arena, source, false, &path, err));
    return gk_open_model(path, j->output ? &j->write.progress : NULL, out, err);
}

static gk_status open_model(cli_quantize_job *j, bool **taken, gk_error *err) {
    GK_TRY(open_source(j, cli_operand(j->args, 0), &j->plan, err));
    if (cli_has(j->args, "--untie"))
        GK_TRY(gk_untie_output(j->plan, err));
    *taken = GK_NEW(&j->arena, bool, j->plan->tensor_count);
    const char *text;
    for (int i = 0; (text = cli_nth(j->args, "--take", i)); i++) {
        const char *equals = strchr(text, '=');
        if (!equals || equals == text || !equals[1])
            return gk_fail(err, GK_ERR_ARGUMENT, "--take: '%s' lacks a pattern or a file; write REGEX=FILE", text);
        const char *pattern = gk_arena_str(&j->arena, (gk_str){text, (size_t)(equals - text)}).ptr;
        gk_plan *donor;
        GK_TRY(gk_arena_check(&j->arena, err));
        GK_TRY(open_source(j, equals + 1, &donor, err));
        cli_print_notes(donor);
        GK_TRY(gk_take_tensors(j->plan, pattern, donor, *taken, err));
    }
    return gk_arena_check(&j->arena, err);
}

static gk_status merge_adapters(cli_quantize_job *j, gk_error *err) {
    const char *text;
    for (int i = 0; (text = cli_nth(j->args, "--lora", i)); i++) {
        const char *colon = gk_path_exists(text) ? NULL : strrchr(text, ':');
        char *end = NULL;
        float scale = colon ? strtof(colon + 1, &end) : 1;
        if (colon && (end == colon + 1 || *end || !isfinite(scale)))
            return gk_fail(err, GK_ERR_ARGUMENT, "--lora: '%s' is no file, and '%s' no scale; write ADAPTER:0.5", text,
                           colon + 1);
        const char *path = colon ? gk_arena_str(&j->arena, (gk_str){text, (size_t)(colon - text)}).ptr : text;
        gk_plan *adapter;
        GK_TRY(gk_arena_check(&j->arena, err));
        GK_TRY(gk_migrate_open_adapter(path, j->plan, &adapter, err));
        cli_print_notes(adapter);
        GK_TRY(gk_lora_merge(j->plan, adapter, scale, err));
    }
    return GK_OK;
}

static gk_status check_outputs(cli_quantize_job *j, gk_error *err) {
    const char *recipe = cli_text(j->args, "--save-recipe", NULL);
    if (recipe && j->output && gk_same_place(recipe, j->output))
        return gk_fail(err, GK_ERR_ARGUMENT, "%s: is both the model and --save-recipe; name two files", recipe);
    if (recipe)
        GK_TRY(cli_check_output(&j->write, recipe, GK_KIND_OTHER, j->plan, err));
    bool in_parts = j->write.split_max_bytes || (cli_has(j->args, "--keep-split") && j->plan->origin.parts > 1);
    return j->output && !in_parts ? cli_check_output(&j->write, j->output, GK_KIND_GGUF, j->plan, err) : GK_OK;
}

/* Until there is an importance matrix, this only checks the options. */
static gk_status select_weights(cli_quantize_job *j, gk_error *err) {
    bool include = cli_has(j->args, "--include-weights");
    const char *flag = include ? "--include-weights" : "--exclude-weights";
    int count = 0;
    for (int at = 0; cli_next(j->args, flag, &at);)
        count++;
    const char **parts = GK_NEW(&j->arena, const char *, (size_t)count);
    if (!parts)
        return gk_fail_memory(err);
    for (int i = 0, at = 0; i < count; i++) {
        parts[i] = cli_next(j->args, flag, &at);
        size_t t = 0;
        while (t < j->plan->tensor_count && !gk_str_contains(j->plan->tensors[t].name, parts[i]))
            t++;
        if (t == j->plan->tensor_count)
            return gk_fail(err, GK_ERR_ARGUMENT,
                           "%s: no tensor has '%s' in its name; give plain text, as --dry-run lists it", flag,
                           parts[i]);
    }
    if (!j->imatrix)
        return GK_OK;
    return gk_imatrix_select(j->imatrix, parts, (size_t)count, include, err);
}

static gk_status override_keys(cli_quantize_job *j, gk_error *err) {
    const char *text;
    for (int i = 0; (text = cli_nth(j->args, "--override-kv", i)); i++)
        GK_TRY(gk_meta_assign(&j->plan->meta, text, err));
    return GK_OK;
}

/* The bytes that the file will hold besides tensor data: exactly, or with room for what calibration will record. */
static uint64_t header_bytes(cli_quantize_job *j) {
    const char *text = cli_text(j->args, "--calibrate", NULL);
    gk_quantize_describe(j->plan, j->choices, &(gk_encoding){.imatrix = j->imatrix});
    uint64_t bytes = gk_gguf_size(j->plan) + (text ? 256 + 2 * strlen(text) : 0);
    for (size_t i = 0; i < j->plan->tensor_count; i++)
        bytes -= gk_align_up(gk_tensor_bytes(&j->plan->tensors[i]), GK_GGUF_ALIGNMENT);
    return bytes;
}

/* The bytes of tensor data that the target allows. */
static gk_status find_budget(cli_quantize_job *j, uint64_t *budget, gk_error *err) {
    uint64_t header = header_bytes(j), size = (uint64_t)cli_int(j->args, "--target-size", 0);

    double bytes_per_bit = (double)gk_plan_parameters(j->plan) / 8;
    *budget = size > header ? size - header : (uint64_t)(cli_real(j->args, "--target-bpw", 0) * bytes_per_bit);
    uint64_t least = gk_mix_least_bytes(j->plan, j->choices);
    if (*budget >= least)
        return GK_OK;
    return gk_fail(err, GK_ERR_LIMIT,
                   "%s: no mix of types is that small; the smallest is --target-size %" PRIu64
                   " (%s), or --target-bpw %.3f",
                   j->plan->path, least + header, gk_format_bytes(least + header).text,
                   ceil((double)least / bytes_per_bit * 1000) / 1000);
}

/* Until a mix is chosen, a low type stands in for it, so that requantizing is refused in good time, and weights
 * out of range are found. */
static void assume_low_types(cli_quantize_job *j) {
    for (size_t i = 0; i < j->plan->tensor_count; i++)
        if (!j->choices[i].fixed)
            j->choices[i].type = gk_type_that_fits(gk_type_by_id(GK_TYPE_Q2_K), j->plan->tensors[i].dim[0]);
}

/* The long work: calibration, and choosing a mix. */
static gk_status calibrate_and_mix(cli_quantize_job *j, gk_error *err) {
    gk_mix_options mix = {.threads = j->write.threads, .progress = j->write.progress};
    if (j->mix) {
        assume_low_types(j);
        GK_TRY(gk_keep_out_of_range(j->plan, j->choices, &j->write, err));
        GK_TRY(find_budget(j, &mix.bytes, err));
    }
    if (!cli_has(j->args, "--allow-requantize"))
        GK_TRY(gk_refuse_requantizing(j->plan, j->choices, err));
    const char *text = cli_text(j->args, "--calibrate", NULL);
    GK_TRY(select_weights(j, err));
    if (text) {
        GK_TRY(cli_calibrate(j->args, j->plan, text, j->mix, &j->imatrix, err));
        GK_TRY(select_weights(j, err));
    }
    mix.imatrix = j->imatrix;
    return j->mix ? gk_mix_choose(j->plan, j->choices, &mix, &j->divergence, err) : GK_OK;
}

gk_status cli_quantize_plan(cli_quantize_job *j, gk_error *err) {
    const char *imatrix = cli_text(j->args, "--imatrix", NULL), *pruned = cli_text(j->args, "--prune-layers", NULL);
    bool *taken;
    if (imatrix)
        GK_TRY(gk_imatrix_open(imatrix, &j->imatrix, err));
    GK_TRY(open_model(j, &taken, err));
    if (imatrix)
        GK_TRY(gk_imatrix_follow_output(j->imatrix, j->plan, err));
    gk_choose_options choose = {j->recipe, cli_has(j->args, "--pure"), imatrix || cli_has(j->args, "--calibrate"),
                                &j->rules, taken};
    GK_TRY(gk_choose_types(j->plan, &choose, &j->choices, err));
    GK_TRY(merge_adapters(j, err));
    GK_TRY(check_outputs(j, err));
    GK_TRY(override_keys(j, err));
    GK_TRY(calibrate_and_mix(j, err));
    gk_encoding options = {j->recipe, j->imatrix, cli_has(j->args, "--allow-requantize")};
    GK_TRY(gk_quantize_apply(j->plan, j->choices, &options, err));
    if (pruned)
        GK_TRY(gk_prune_layers(j->plan, pruned, j->choices, err));
    GK_TRY(override_keys(j, err)); /* Again, to have the last word. */
    return gk_arena_check(&j->plan->arena, err);
}
