/* From a choice of types to a plan that encodes them. */
#include "quantize/apply.h"

#include "quantize/coverage.h"
#include "quantize/stage.h"

gk_status gk_refuse_requantizing(const gk_plan *plan, const gk_choice *choices, gk_error *err) {
    for (size_t i = 0; i < plan->tensor_count; i++)
        if (choices[i].from->block_len > 1 && gk_is_rounded_to_blocks(&plan->tensors[i], &choices[i]))
            return gk_fail(err, GK_ERR_UNSUPPORTED,
                           "%s: tensor %.*s is already %s, and rounding it again to %s loses quality; start from an "
                           "F16 model, keep its type, or allow requantizing",
                           plan->path, GK_STR_ARG(plan->tensors[i].name), choices[i].from->name, choices[i].type->name);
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

void gk_quantize_describe(gk_plan *plan, const gk_choice *choices, const gk_encoding *options) {
    gk_type_tally before = {0}, after = {0};
    for (size_t i = 0; i < plan->tensor_count; i++)
        if (gk_is_in_layer(&plan->tensors[i])) {
            gk_tally_weights(&before, choices[i].from, gk_tensor_elements(&plan->tensors[i]));
            gk_tally_weights(&after, choices[i].type, gk_tensor_elements(&plan->tensors[i]));
        }
    const gk_recipe *recipe = options->recipe;
    if (!recipe && (after.commonest != before.commonest || options->imatrix))
        recipe = gk_recipe_for(gk_type_by_id(after.commonest));
    if (recipe)
        gk_meta_set_u32(&plan->meta, "general.file_type", (uint32_t)gk_file_type_by_name(gk_recipe_label(recipe)));
    gk_meta_set_u32(&plan->meta, "general.quantization_version", 2);
    if (options->imatrix)
        record_imatrix(&plan->meta, options->imatrix);
}

static gk_status encode_tensors(gk_plan *plan, gk_choice *choices, const gk_imatrix *imatrix, gk_error *err) {
    const gk_tensor *output = gk_output_tensor(plan);
    const gk_imatrix *for_output = imatrix;
    if (output && gk_is_rounded_to_blocks(output, &choices[output - plan->tensors]) &&
        !(imatrix && gk_imatrix_covers(imatrix, output)))
        GK_TRY(gk_imatrix_guess_output(plan, &for_output, err));
    for (size_t i = 0; i < plan->tensor_count; i++) {
        gk_tensor *tensor = &plan->tensors[i];
        gk_choice *choice = &choices[i];
        if (choice->type != tensor->type || choice->type != choice->from)
            choice->error = GK_NEW(&plan->arena, gk_encode_error, 1);
        GK_TRY(gk_tensor_encode(&plan->arena, tensor, choice->type, tensor == output ? for_output : imatrix, plan->path,
                                choice->error, err));
    }
    return gk_arena_check(&plan->arena, err);
}

/* Only a rule can ask for this. */
static void note_blind_rounding(gk_plan *plan, const gk_choice *choices) {
    for (size_t i = 0; i < plan->tensor_count; i++)
        if (gk_is_rounded_to_blocks(&plan->tensors[i], &choices[i]) && gk_type_needs_importances(choices[i].type) &&
            gk_is_in_layer(&plan->tensors[i])) {
            gk_plan_note(plan, "%s, as for %.*s, loses much without an importance matrix; supply one, or calibrate",
                         choices[i].type->name, GK_STR_ARG(plan->tensors[i].name));
            return;
        }
}

gk_status gk_quantize_apply(gk_plan *plan, gk_choice *choices, const gk_encoding *options, gk_error *err) {
    if (options->recipe && options->recipe->needs_imatrix && !options->imatrix)
        return gk_fail(err, GK_ERR_ARGUMENT, "%s is too coarse without an importance matrix; supply one, or calibrate",
                       options->recipe->name);
    if (options->imatrix)
        GK_TRY(gk_imatrix_fit(options->imatrix, plan, choices, err));
    else
        note_blind_rounding(plan, choices);
    if (!options->allow_requantize)
        GK_TRY(gk_refuse_requantizing(plan, choices, err));
    size_t rounded = 0, matrices = 0, fp4 = 0;
    for (size_t i = 0; i < plan->tensor_count; i++) {
        rounded += gk_is_rounded_to_blocks(&plan->tensors[i], &choices[i]);
        fp4 += gk_type_is(choices[i].type, GK_TYPE_MXFP4);
        matrices += gk_is_weight_matrix(&plan->tensors[i]);
    }
    if (options->recipe && matrices == 0)
        gk_plan_note(plan, "%s has no effect: %s has no weight matrices", options->recipe->name, plan->path);
    else if (options->recipe && options->recipe->base == GK_TYPE_MXFP4 && fp4 == 0)
        gk_plan_note(plan, "%s gives MXFP4 only to experts, so no tensor of %s gets it", options->recipe->name,
                     plan->path);
    if (options->imatrix && rounded == 0)
        gk_plan_note(plan, "%s has no effect: no tensor is rounded to a block type", options->imatrix->file->path);
    gk_quantize_describe(plan, choices, &(gk_encoding){options->recipe, rounded ? options->imatrix : NULL});
    return encode_tensors(plan, choices, options->imatrix, err);
}

static gk_status find_peaks(const gk_plan *plan, gk_choice *choices, gk_arena *scratch, const gk_writing *options,
                            gk_error *err) {
    gk_tensor *views = GK_NEW(scratch, gk_tensor, plan->tensor_count);
    GK_TRY(gk_arena_check(scratch, err));
    size_t count = 0;
    for (size_t i = 0; i < plan->tensor_count; i++) {
        views[count] = gk_tensor_unencoded(&plan->tensors[i]);
        if (gk_may_exceed(views[count].type, choices[i].type))
            GK_TRY(gk_tensor_watch(scratch, &views[count++], choices[i].type, plan->path, &choices[i].peak, err));
    }
    gk_walk walk = {.threads = options->threads, .stage = "checking ranges", .progress = options->progress};
    return count ? gk_tensors_walk(views, count, &walk, err) : GK_OK;
}

gk_status gk_keep_out_of_range(gk_plan *plan, gk_choice *choices, const gk_writing *options, gk_error *err) {
    gk_arena scratch = {0};
    gk_status status = find_peaks(plan, choices, &scratch, options, err);
    gk_arena_free(&scratch);
    for (size_t i = 0; status == GK_OK && i < plan->tensor_count; i++) {
        gk_choice *choice = &choices[i];
        if (choice->error)
            *choice->error = (gk_encode_error){0};
        if (choice->peak == 0)
            continue;
        plan->tensors[i] = gk_tensor_unencoded(&plan->tensors[i]);
        choice->type = plan->tensors[i].type;
        choice->fixed = true;
        if (choice->type == choice->from)
            choice->error = NULL;
    }
    return status;
}

void gk_note_kept_types(gk_plan *plan, const gk_choice *choices) {
    float widest = gk_type_range(gk_type_by_id(GK_TYPE_BF16));
    for (size_t i = 0; i < plan->tensor_count; i++)
        if (choices[i].peak > 0)
            gk_plan_note(plan, "%.*s stays %s: it has a weight of size %g, beyond the range of %s",
                         GK_STR_ARG(plan->tensors[i].name), choices[i].type->name, choices[i].peak,
                         choices[i].peak > widest ? "every smaller type" : "F16 and the block types");
}

bool gk_stopped_at_range(gk_status status, const gk_plan *plan, const gk_choice *choices) {
    for (size_t i = 0; status == GK_ERR_LIMIT && i < plan->tensor_count; i++)
        if (choices[i].error && choices[i].error->peak > 0)
            return true;
    return false;
}
