/* From a choice of types to a plan that encodes them. */
#include "tools/quantize.h"

#include "quantize/stage.h"

static bool is_rounded_to_blocks(const gk_tensor *tensor, const gk_choice *choice) {
    return choice->type != tensor->type && choice->type->block_len > 1;
}

gk_status gk_refuse_requantizing(const gk_plan *plan, const gk_choice *choices, gk_error *err) {
    for (size_t i = 0; i < plan->tensor_count; i++)
        if (choices[i].from->block_len > 1 && is_rounded_to_blocks(&plan->tensors[i], &choices[i]))
            return gk_fail(err, GK_ERR_UNSUPPORTED,
                           "%s: tensor %.*s is already %s, and rounding it again to %s loses quality; start from an "
                           "F16 model, keep it (with TYPE COPY or --leave-output-tensor), or pass --allow-requantize",
                           plan->path, GK_STR_ARG(plan->tensors[i].name), choices[i].from->name, choices[i].type->name);
    return GK_OK;
}

/* llama.cpp's matrices leave out the embedding and, by default, the output, so only layers count as gaps. */
static gk_status check_coverage(gk_plan *plan, const gk_choice *choices, const gk_imatrix *imatrix, gk_error *err) {
    size_t covered = 0, missing = 0;
    gk_str example = {0};
    for (size_t i = 0; i < plan->tensor_count; i++) {
        const gk_tensor *tensor = &plan->tensors[i];
        const gk_imatrix_entry *entry = gk_imatrix_find(imatrix, tensor->name);
        bool seen = false;
        for (int64_t expert = 0; entry && expert < entry->experts; expert++)
            seen = seen || entry->counts[expert] > 0;
        if (seen)
            covered++;
        else if (is_rounded_to_blocks(tensor, &choices[i]) && gk_str_starts(tensor->name, "blk.") && missing++ == 0)
            example = tensor->name;
    }
    if (covered == 0)
        return gk_fail(err, GK_ERR_FORMAT,
                       "%s: covers no tensor of %s; collect one for this model with `ggkit imatrix`",
                       imatrix->file->path, plan->path);
    if (missing)
        gk_plan_note(plan, "%s has no data for %zu of the tensors to quantize, such as %.*s; they are rounded without",
                     imatrix->file->path, missing, GK_STR_ARG(example));
    return GK_OK;
}

static void record_imatrix(gk_meta *meta, const gk_imatrix *imatrix) {
    const gk_meta *source = &imatrix->file->meta;
    const gk_value *datasets = gk_meta_get(source, "imatrix.datasets");
    int64_t chunks = gk_meta_int(source, "imatrix.chunk_count", 0);
    gk_meta_set_string(meta, "quantize.imatrix.file", gk_cstr(gk_path_name(imatrix->file->path)));
    if (datasets && datasets->type == GK_ARRAY && datasets->array.type == GK_STRING && datasets->array.count > 0)
        gk_meta_set_string(meta, "quantize.imatrix.dataset", gk_value_item(datasets, 0).s);
    gk_meta_set_u32(meta, "quantize.imatrix.entries_count", (uint32_t)imatrix->count);
    if (chunks > 0)
        gk_meta_set_u32(meta, "quantize.imatrix.chunks_count", (uint32_t)chunks);
}

/* The type of most weights in the layers, before or after. */
static const gk_type *commonest_type(const gk_plan *plan, const gk_choice *choices, bool before) {
    uint64_t weights[GK_TYPE_ID_END] = {0};
    uint32_t best = GK_TYPE_F32;
    for (size_t i = 0; i < plan->tensor_count; i++) {
        uint32_t id = (before ? choices[i].from : choices[i].type)->id;
        if (id < GK_TYPE_ID_END && gk_str_starts(plan->tensors[i].name, "blk.")) {
            weights[id] += (uint64_t)gk_tensor_elements(&plan->tensors[i]);
            best = weights[id] > weights[best] ? id : best;
        }
    }
    return gk_type_by_id(best);
}

void gk_quantize_describe(gk_plan *plan, const gk_choice *choices, const gk_quantize_options *options) {
    const gk_recipe *recipe = options->recipe;
    const gk_type *commonest = commonest_type(plan, choices, false);
    if (!recipe && (commonest != commonest_type(plan, choices, true) || options->imatrix))
        recipe = gk_recipe_for(commonest);
    if (recipe)
        gk_meta_set_u32(&plan->meta, "general.file_type", (uint32_t)gk_file_type_by_name(recipe->name));
    gk_meta_set_u32(&plan->meta, "general.quantization_version", 2);
    if (options->imatrix)
        record_imatrix(&plan->meta, options->imatrix);
}

gk_status gk_quantize_apply(gk_plan *plan, gk_choice *choices, const gk_quantize_options *options, gk_error *err) {
    if (options->recipe && options->recipe->needs_imatrix && !options->imatrix)
        return gk_fail(err, GK_ERR_ARGUMENT,
                       "%s is too coarse without an importance matrix; use `ggkit quantize` with "
                       "--imatrix or --calibrate",
                       options->recipe->name);
    if (!options->allow_requantize)
        GK_TRY(gk_refuse_requantizing(plan, choices, err));
    if (options->imatrix)
        GK_TRY(check_coverage(plan, choices, options->imatrix, err));
    gk_quantize_describe(plan, choices, options);
    for (size_t i = 0; i < plan->tensor_count; i++) {
        gk_choice *choice = &choices[i];
        if (choice->type != plan->tensors[i].type || choice->type != choice->from)
            choice->error = GK_NEW(&plan->arena, gk_encode_error, 1);
        GK_TRY(gk_tensor_encode(&plan->arena, &plan->tensors[i], choice->type, options->imatrix, plan->path,
                                choice->error, err));
    }
    return gk_arena_check(&plan->arena, err);
}

gk_status gk_quantize_as(gk_plan *plan, const char *recipe, gk_choice **choices, gk_error *err) {
    gk_quantize_options options = {0};
    GK_TRY(gk_recipe_find(recipe, &options.recipe, err));
    GK_TRY(gk_choose_types(plan, &(gk_choose_options){.recipe = options.recipe}, choices, err));
    return gk_quantize_apply(plan, *choices, &options, err);
}
