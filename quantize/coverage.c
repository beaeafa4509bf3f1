#include "quantize/coverage.h"

#include <math.h>

gk_status gk_imatrix_follow_output(gk_imatrix *imatrix, const gk_plan *plan, gk_error *err) {
    const gk_tensor *output = gk_output_tensor(plan);
    if (!output || gk_imatrix_find(imatrix, output->name))
        return GK_OK;
    bool tied = gk_str_is(output->name, GK_EMBEDDING_NAME);
    gk_str old = gk_cstr(tied ? GK_OUTPUT_NAME : GK_EMBEDDING_NAME);
    const char *name = tied ? GK_EMBEDDING_NAME : GK_OUTPUT_NAME;
    gk_plan *file = imatrix->file;
    for (gk_tensor *part = file->tensors; part < file->tensors + file->tensor_count; part++)
        if (gk_str_starts(part->name, tied ? GK_OUTPUT_NAME ".grad_" : GK_EMBEDDING_NAME ".grad_"))
            part->name = gk_arena_printf(&file->arena, "%s%.*s", name, (int)(part->name.len - old.len),
                                         part->name.ptr + old.len);
    int32_t at = gk_strmap_get(&imatrix->index, old);
    if (at >= 0)
        imatrix->entries[at].name = gk_cstr(name);
    GK_TRY(gk_arena_check(&file->arena, err));
    return gk_imatrix_select(imatrix, NULL, 0, false, err); /* Which indexes the names anew. */
}

/* The older form has no count for each expert, so an expert that saw no token shows only in its sums. */
bool gk_imatrix_covers(const gk_imatrix *imatrix, const gk_tensor *tensor) {
    const gk_imatrix_entry *entry = gk_imatrix_find(imatrix, tensor->name);
    if (!entry || tensor->dim[0] == 0)
        return false;
    int64_t values = entry->columns * entry->experts, experts = 0, unseen = 0;
    for (int64_t first = 0; first < values; first += tensor->dim[0], experts++) {
        bool seen = false;
        for (int64_t i = first; !seen && i < GK_MIN(first + tensor->dim[0], values); i++)
            seen = entry->sums[i] > 0 && entry->counts[i / entry->columns] > 0;
        unseen += !seen;
    }
    return unseen <= experts / 20; /* Calibration rarely reaches every one of hundreds. */
}

/* Entries for layers that the model lacks mean that the others describe another model's too. */
static gk_status check_entries(const gk_imatrix *imatrix, gk_plan *plan, gk_error *err) {
    const gk_strmap *tensors;
    GK_TRY(gk_plan_names(plan, &plan->arena, &tensors, err));
    int layer, last = -1;
    for (size_t i = 0; i < plan->tensor_count; i++) {
        gk_tensor_kind(plan->tensors[i].name, &layer);
        last = GK_MAX(last, layer);
    }
    size_t unused = 0;
    gk_str example = {0};
    for (const gk_imatrix_entry *entry = imatrix->entries; entry < imatrix->entries + imatrix->count; entry++) {
        gk_tensor_kind(entry->name, &layer);
        if (layer > last)
            return gk_fail(err, GK_ERR_FORMAT,
                           "%s: has an entry for %.*s, a layer that %s lacks; collect one for this model",
                           imatrix->file->path, GK_STR_ARG(entry->name), plan->path);
        if (gk_strmap_get(tensors, entry->name) < 0 && unused++ == 0)
            example = entry->name;
    }
    if (unused)
        gk_plan_note(plan, "%s has data for %zu tensors that the model lacks, such as %.*s", imatrix->file->path,
                     unused, GK_STR_ARG(example));
    return GK_OK;
}

gk_status gk_imatrix_fit(const gk_imatrix *imatrix, gk_plan *plan, gk_choice *choices, gk_error *err) {
    size_t covered = 0, missing = 0, changed = 0;
    gk_str example = {0};
    for (size_t i = 0; i < plan->tensor_count; i++) {
        const gk_tensor *tensor = &plan->tensors[i];
        gk_choice *choice = &choices[i];
        if (gk_imatrix_covers(imatrix, tensor)) {
            covered++;
            continue;
        }
        if (choice->uncovered) {
            const gk_type *before = choice->type;
            choice->wanted = choice->uncovered;
            choice->type = gk_type_that_fits(choice->wanted, tensor->dim[0]);
            changed += choice->type != before;
        }
        /* llama.cpp's matrices leave out the embedding and, by default, the output, so those are no gaps. */
        bool gap = choice->uncovered || gk_is_in_layer(tensor);
        if (gap && gk_is_rounded_to_blocks(tensor, choice) && missing++ == 0)
            example = tensor->name;
    }
    if (covered == 0)
        return gk_fail(err, GK_ERR_FORMAT, "%s: covers no tensor of %s; calibrate this very model", imatrix->file->path,
                       plan->path);
    if (missing)
        gk_plan_note(plan,
                     "%s has no data for %zu of the tensors to quantize, such as %.*s; %zu of them get a safer type",
                     imatrix->file->path, missing, GK_STR_ARG(example), changed);
    return check_entries(imatrix, plan, err);
}

/* Adds the squares of the named vector to `sums`, if there is such a vector of that length. */
static gk_status add_squares(gk_plan *plan, const char *name, int64_t count, float *sums, gk_error *err) {
    const gk_tensor *vector = gk_plan_find(plan, gk_cstr(name));
    if (!vector || vector->dim[0] != count || gk_tensor_rows(vector) != 1 || !vector->type->decode)
        return GK_OK;
    float *values = GK_NEW(&plan->arena, float, (size_t)count);
    GK_TRY(values ? gk_tensor_read_f32(vector, 0, 1, values, err) : gk_fail_memory(err));
    for (int64_t i = 0; i < count; i++)
        sums[i] += values[i] * values[i];
    return GK_OK;
}

static void free_imatrix(void *imatrix) {
    gk_imatrix_free(imatrix);
}

/* The output tensor's input is gain * x + bias, where x has a mean square of 1. A large gain is a sure sign of a strong
 * input, but a small one may only offset a large x, so no input counts for less than the mean. */
gk_status gk_imatrix_guess_output(gk_plan *plan, const gk_imatrix **out, gk_error *err) {
    static const float one_token = 1;
    const gk_tensor *output = gk_output_tensor(plan);
    int64_t columns = output->dim[0];
    float *sums = GK_NEW(&plan->arena, float, (size_t)columns), total = 0;
    *out = NULL;
    GK_TRY(gk_arena_check(&plan->arena, err));
    GK_TRY(add_squares(plan, "output_norm.weight", columns, sums, err));
    GK_TRY(add_squares(plan, "output_norm.bias", columns, sums, err));
    for (int64_t i = 0; i < columns; i++)
        total += sums[i];
    if (!isnormal(total) || output->dim[2] != 1)
        return GK_OK;
    for (int64_t i = 0; i < columns; i++)
        sums[i] = GK_MAX(sums[i], total / (float)columns);
    gk_imatrix *guess;
    GK_TRY(gk_imatrix_create(plan->path, 0, &guess, err));
    if (!gk_arena_defer(&plan->arena, free_imatrix, guess))
        return gk_fail_memory(err);
    *out = guess;
    gk_imatrix_entry entry = {
        .name = output->name, .columns = columns, .experts = 1, .sums = sums, .counts = &one_token};
    return gk_imatrix_add(guess, &entry, err);
}
