/* Each part of the job adds a stage to the plan. */
#include "api/quantize.h"

#include "api/edit.h"
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "calibrate/mix.h"
#include "format/gguf.h"
#include "ggkit_tools.h"
#include "migrate/migrate.h"
#include "quantize/coverage.h"
#include "quantize/lora.h"
#include "quantize/surgery.h"

typedef struct {
    gk_plan *plan;
    const gk_quantize_job *job;
    gk_quantized *result;
    gk_imatrix *imatrix;
    gk_choice *choices;
} quantizer;

static void free_imatrix(void *imatrix) {
    gk_imatrix_free(imatrix);
}

/* The encoders read it for as long as the plan lasts. `status` is that of making it. */
static gk_status keep_imatrix(quantizer *q, gk_status status, gk_error *err) {
    if (!gk_arena_defer(&q->plan->arena, free_imatrix, q->imatrix))
        return gk_fail_memory(err);
    return status == GK_OK ? gk_plan_add_inputs(q->plan, q->imatrix->file, err) : status;
}

static gk_status take_tensors(quantizer *q, bool *taken, gk_error *err) {
    const gk_quantize_job *job = q->job;
    gk_open_options opening = {
        .no_trial = !job->output || job->only_check, .threads = job->write.threads, .progress = job->write.progress};
    for (size_t i = 0; i < job->donor_count; i++) {
        gk_plan *donor;
        GK_TRY(gk_file_open_with(job->donors[i].path, &opening, &donor, err));
        gk_plan_take_notes(q->plan, donor);
        GK_TRY(gk_take_tensors(q->plan, job->donors[i].pattern, donor, taken, err));
    }
    return GK_OK;
}

/* Experts that are published in MXFP4 have no finer original. More bits would add only size, and fewer round twice. */
static void spare_mxfp4_experts(const quantizer *q, bool *spared) {
    const gk_quantize_job *job = q->job;
    bool rounds = job->recipe ? gk_type_by_id(job->recipe->base)->block_len > 1 : job->mix;
    if (job->allow_requantize || !(rounds || job->keep_mxfp4))
        return;
    size_t count = 0;
    for (size_t i = 0; i < q->plan->tensor_count; i++)
        if (gk_type_is(q->plan->tensors[i].type, GK_TYPE_MXFP4) && q->plan->tensors[i].rank == 3) {
            spared[i] = true;
            count++;
        }
    if (count)
        gk_plan_note(q->plan, "%zu tensors of experts stay MXFP4, since no other type would make them more exact",
                     count);
}

static gk_status merge_adapters(quantizer *q, gk_error *err) {
    for (size_t i = 0; i < q->job->adapter_count; i++) {
        gk_plan *adapter;
        GK_TRY(gk_open_adapter(q->job->adapters[i].path, q->plan, &adapter, err));
        gk_plan_take_notes(q->plan, adapter);
        GK_TRY(gk_lora_merge(q->plan, adapter, q->job->adapters[i].scale, err));
    }
    return GK_OK;
}

static gk_writing writing_of(const quantizer *q) {
    gk_writing write = q->job->write;
    if (q->job->keep_split && q->plan->origin.parts > 1)
        write.split_parts = (size_t)q->plan->origin.parts;
    return write;
}

static gk_status check_outputs(const quantizer *q, gk_error *err) {
    const char *recipe = q->job->recipe_output, *model = q->job->output;
    gk_writing write = writing_of(q);
    if (recipe && model && gk_same_place(recipe, model))
        return gk_fail(err, GK_ERR_ARGUMENT, "%s: is both the model and the saved recipe; name two files", recipe);
    if (recipe)
        GK_TRY(gk_check_output(recipe, GK_KIND_OTHER, q->plan,
                               &(gk_writing){.overwrite = write.overwrite, .inputs = write.inputs}, err));
    return model ? gk_check_output(model, GK_KIND_GGUF, q->plan, &write, err) : GK_OK;
}

static gk_status check_weights(const quantizer *q, gk_error *err) {
    for (size_t i = 0; i < q->job->weights.count; i++) {
        size_t t = 0;
        while (t < q->plan->tensor_count && !gk_str_contains(q->plan->tensors[t].name, q->job->weights.items[i]))
            t++;
        if (t == q->plan->tensor_count)
            return gk_fail(err, GK_ERR_ARGUMENT, "%s: no tensor has '%s' in its name; give plain text from a name",
                           q->plan->path, q->job->weights.items[i]);
    }
    return GK_OK;
}

static gk_status assign_keys(const quantizer *q, gk_error *err) {
    for (size_t i = 0; i < q->job->assignments.count; i++)
        GK_TRY(gk_edit_set(&q->plan->meta, q->job->assignments.items[i], err));
    return GK_OK;
}

/* The bytes that the file will hold besides tensor data: exactly, or with room for what calibration will record. */
static uint64_t header_bytes(const quantizer *q) {
    gk_quantize_describe(q->plan, q->choices, &(gk_encoding){.imatrix = q->imatrix});
    uint64_t bytes =
        gk_gguf_size(q->plan) + (q->job->calibration ? 256 + 2 * strlen(q->job->calibration->reading.text) : 0);
    for (size_t i = 0; i < q->plan->tensor_count; i++)
        bytes -= gk_align_up(gk_tensor_bytes(&q->plan->tensors[i]), GK_GGUF_ALIGNMENT);
    return bytes;
}

/* The bytes of tensor data that the target allows. */
static gk_status find_budget(const quantizer *q, uint64_t *budget, gk_error *err) {
    uint64_t header = header_bytes(q), size = q->job->target_bytes;
    double bytes_per_bit = (double)gk_plan_parameters(q->plan) / 8;
    *budget = size > header ? size - header : (uint64_t)(q->job->target_bits * bytes_per_bit);
    uint64_t least = gk_mix_least_bytes(q->plan, q->choices);
    if (*budget >= least)
        return GK_OK;
    return gk_fail(err, GK_ERR_LIMIT,
                   "%s: no mix of types is that small; the smallest is a target size of %" PRIu64
                   " (%s), or a target in bits per weight of %.3f",
                   q->plan->path, least + header, gk_format_bytes(least + header).text,
                   ceil((double)least / bytes_per_bit * 1000) / 1000);
}

/* The long work: calibration, and choosing a mix. */
static gk_status calibrate_and_mix(quantizer *q, gk_error *err) {
    const gk_quantize_job *job = q->job;
    gk_mix_options mix = {.threads = job->write.threads, .progress = job->write.progress};
    if (job->mix) {
        gk_mix_fix_unused(q->plan, q->choices);
        /* A low type stands in for the mix, so that requantizing and weights out of range show in good time. */
        for (size_t i = 0; i < q->plan->tensor_count; i++)
            if (!q->choices[i].fixed)
                q->choices[i].type = gk_type_that_fits(gk_type_by_id(GK_TYPE_Q2_K), q->plan->tensors[i].dim[0]);
        GK_TRY(gk_keep_out_of_range(q->plan, q->choices, &job->write, err));
        GK_TRY(find_budget(q, &mix.bytes, err));
    }
    if (!job->allow_requantize)
        GK_TRY(gk_refuse_requantizing(q->plan, q->choices, err));
    GK_TRY(check_weights(q, err));
    if (job->collected) {
        q->imatrix = job->collected;
        GK_TRY(gk_plan_add_inputs(q->plan, q->imatrix->file, err));
    } else if (job->calibration && !job->only_check) {
        GK_TRY(keep_imatrix(q, gk_calibrate(q->plan, job->calibration, &q->imatrix, err), err));
    }
    q->result->imatrix = q->imatrix;
    if (q->imatrix)
        GK_TRY(gk_imatrix_select(q->imatrix, job->weights.items, job->weights.count, job->include_weights, err));
    mix.imatrix = q->imatrix;
    return job->mix ? gk_mix_choose(q->plan, q->choices, &mix, &q->result->divergence, err) : GK_OK;
}

/* GGUF has no label for a mix, so it gets that of the recipe whose layers usually have as many bits per weight. */
static void label_mix(gk_plan *plan) {
    static const struct {
        const char *name;
        double bits;
    } usual[] = {{"IQ1_S", 1.6},   {"IQ1_M", 1.8},   {"IQ2_XXS", 2.1}, {"IQ2_XS", 2.35}, {"IQ2_M", 2.65},
                 {"Q2_K", 2.95},   {"IQ3_XXS", 3.1}, {"Q3_K_S", 3.45}, {"Q3_K_M", 3.85}, {"IQ4_XS", 4.25},
                 {"Q4_K_S", 4.55}, {"Q4_K_M", 4.85}, {"Q5_K_S", 5.5},  {"Q5_K_M", 5.7},  {"Q6_K", 6.55},
                 {"Q8_0", 8.5},    {"F16", 16}};
    double bits = 0, weights = 0;
    for (const gk_tensor *t = plan->tensors; t < plan->tensors + plan->tensor_count; t++)
        if (gk_is_in_layer(t) && gk_is_weight_matrix(t)) {
            bits += 8 * (double)gk_tensor_bytes(t);
            weights += (double)gk_tensor_elements(t);
        }
    size_t best = 0;
    while (best + 1 < GK_COUNT(usual) && bits > weights * (usual[best].bits + usual[best + 1].bits) / 2)
        best++;
    if (weights > 0)
        gk_meta_set_u32(&plan->meta, "general.file_type", (uint32_t)gk_file_type_by_name(usual[best].name));
}

static gk_status add_stages(quantizer *q, gk_error *err) {
    gk_plan *plan = q->plan;
    const gk_quantize_job *job = q->job;
    if (job->untie)
        GK_TRY(gk_untie_output(plan, err));
    bool *taken = GK_NEW(&plan->arena, bool, plan->tensor_count);
    GK_TRY(taken ? take_tensors(q, taken, err) : gk_fail_memory(err));
    spare_mxfp4_experts(q, taken);
    if (job->imatrix) {
        GK_TRY(keep_imatrix(q, gk_imatrix_open(job->imatrix, &q->imatrix, err), err));
        GK_TRY(gk_imatrix_follow_output(q->imatrix, plan, err));
    }
    gk_choose_options choose = {.recipe = job->recipe,
                                .pure = job->pure,
                                .with_imatrix = job->imatrix || job->calibration,
                                .rules = job->rules,
                                .spared = taken};
    GK_TRY(gk_choose_types(plan, &choose, &q->choices, err));
    GK_TRY(merge_adapters(q, err));
    GK_TRY(check_outputs(q, err));
    gk_plan *before = NULL;
    if (job->assignments.count) {
        GK_TRY(gk_plan_view(plan, &before, err));
        GK_TRY(gk_plan_adopt(plan, before, err));
    }
    GK_TRY(assign_keys(q, err));
    GK_TRY(calibrate_and_mix(q, err));
    if (job->only_check && job->calibration)
        return GK_OK;
    GK_TRY(gk_quantize_apply(plan, q->choices, &(gk_encoding){job->recipe, q->imatrix, job->allow_requantize}, err));
    if (job->mix)
        label_mix(plan);
    if (job->pruned_layers)
        GK_TRY(gk_prune_layers(plan, job->pruned_layers, q->choices, err));
    return before ? gk_edit_assign(plan, before, job->assignments, err) : GK_OK; /* Again, to have the last word. */
}

/* ---- Writing */

static int compare_groups(const void *a, const void *b) {
    const gk_tensor_group *x = a, *y = b;
    return x->first_of_kind != y->first_of_kind ? (x->first_of_kind > y->first_of_kind ? 1 : -1)
                                                : (x->first > y->first) - (x->first < y->first);
}

/* Sets group_of[i] for each tensor. It comes before writing, so that a file once written is followed by no failure. */
static gk_status make_groups(const quantizer *q, size_t *group_of, gk_error *err) {
    gk_plan *plan = q->plan;
    gk_quantized *result = q->result;
    gk_strmap kinds = {0}, groups = {0};
    result->groups = GK_NEW(&plan->arena, gk_tensor_group, plan->tensor_count);
    result->group_count = 0;
    bool stored = result->groups != NULL;
    for (size_t i = 0; stored && i < plan->tensor_count; i++) {
        const gk_tensor *tensor = &plan->tensors[i];
        bool copied = !q->choices[i].error;
        gk_str kind =
            copied && !gk_is_weight_matrix(tensor) ? gk_cstr("(vectors)") : gk_tensor_kind(tensor->name, NULL);
        gk_str key = gk_arena_printf(&plan->arena, "%s %d %.*s", tensor->type->name, copied, GK_STR_ARG(kind));
        int32_t group = gk_strmap_get(&groups, key), first = gk_strmap_get(&kinds, kind);
        if (group < 0) {
            group = (int32_t)result->group_count++;
            result->groups[group] = (gk_tensor_group){.kind = kind,
                                                      .type = tensor->type,
                                                      .copied = copied,
                                                      .first = i,
                                                      .first_of_kind = first < 0 ? i : (size_t)first};
            stored = gk_strmap_put(&groups, key, group) && (first >= 0 || gk_strmap_put(&kinds, kind, (int32_t)i));
        }
        group_of[i] = (size_t)group;
    }
    gk_strmap_free(&kinds);
    gk_strmap_free(&groups);
    return stored ? gk_arena_check(&plan->arena, err) : gk_fail_memory(err);
}

static void add_up_groups(const quantizer *q, const size_t *group_of) {
    for (size_t i = 0; i < q->plan->tensor_count; i++) {
        gk_tensor_group *group = &q->result->groups[group_of[i]];
        group->count++;
        group->bytes += gk_tensor_bytes(&q->plan->tensors[i]);
        if (!group->copied)
            gk_add_error(&group->error, *q->choices[i].error);
    }
    qsort(q->result->groups, q->result->group_count, sizeof(gk_tensor_group), compare_groups);
}

static gk_status write_recipe(const quantizer *q, gk_outfile **file, gk_error *err) {
    gk_buf text = {0};
    gk_buf_printf(&text, "# Tensor types for `ggkit quantize IN OUT --recipe FILE`.\n");
    for (size_t i = 0; i < q->plan->tensor_count; i++)
        if (gk_is_quantized_by_recipes(q->plan, &q->plan->tensors[i]) || q->choices[i].type != q->choices[i].from)
            gk_rule_format(&text, q->plan->tensors[i].name, q->choices[i].type);
    gk_output output = gk_output_for(q->job->recipe_output, GK_KIND_OTHER, q->plan, &q->job->write);
    gk_status status = text.failed ? gk_fail_memory(err) : gk_outfile_create(&output, text.len, file, err);
    if (status == GK_OK)
        status = gk_outfile_write(*file, 0, text.data, text.len, err);
    gk_buf_free(&text);
    return status;
}

/* The recipe gets its name only if the model does. */
static gk_status write_outputs(const quantizer *q, gk_error *err) {
    size_t *group_of = GK_NEW(&q->plan->arena, size_t, q->plan->tensor_count);
    gk_note_kept_types(q->plan, q->choices);
    q->result->choices = q->choices;
    q->result->bytes = gk_gguf_size(q->plan);
    GK_TRY(group_of ? make_groups(q, group_of, err) : gk_fail_memory(err));
    gk_writing write = writing_of(q);
    gk_outfile *recipe = NULL;
    gk_status status = q->job->recipe_output ? write_recipe(q, &recipe, err) : GK_OK;
    if (status == GK_OK && q->job->output)
        status = gk_gguf_write(q->plan, q->job->output, &write, err);
    if (status == GK_OK && recipe)
        status = gk_outfile_commit(recipe, err);
    gk_outfile_close(recipe);
    if (status == GK_OK)
        add_up_groups(q, group_of);
    return status;
}

gk_status gk_quantize(gk_plan *plan, const gk_quantize_job *job, gk_quantized *out, gk_error *err) {
    quantizer q = {.plan = plan, .job = job, .result = out};
    *out = (gk_quantized){0};
    plan->tensors_changed = true;
    GK_TRY(gk_gguf_require_little_endian(plan, err));
    GK_TRY(add_stages(&q, err));
    if (job->only_check)
        return GK_OK;
    if (job->output || job->mix) { /* A mix has seen the ranges already. */
        gk_status status = write_outputs(&q, err);
        if (!gk_stopped_at_range(status, plan, q.choices))
            return status;
    }
    GK_TRY(gk_keep_out_of_range(plan, q.choices, &job->write, err));
    return write_outputs(&q, err);
}

gk_status gk_file_quantize(gk_file *file, const gk_quantize_options *options, gk_error *err) {
    if (!options)
        return GK_OK;
    gk_rules rules = {.arena = &file->arena};
    if (options->self_calibrate && options->imatrix)
        return gk_fail(err, GK_ERR_ARGUMENT,
                       "self-calibration takes the place of an importance matrix; give one of the two");
    gk_calibration calibration = {
        .reading = {.text = GK_OWN_TEXT ", seed 0",
                    .loading.context = {.length = GK_DEFAULT_CHUNK, .threads = options->threads}},
        .own_text = true,
        .band = GK_BAND_DEFAULT,
        .progress = options->progress};
    gk_quantize_job job = {.rules = &rules,
                           .pure = options->pure,
                           .allow_requantize = options->allow_requantize,
                           .imatrix = options->imatrix,
                           .calibration = options->self_calibrate ? &calibration : NULL,
                           .write = {.threads = options->threads, .progress = options->progress}};
    GK_TRY(options->recipe ? gk_recipe_find(options->recipe, &job.recipe, err) : GK_OK);
    for (size_t i = 0; i < options->rule_count; i++) {
        GK_REQUIRE(options->rules);
        GK_REQUIRE(options->rules[i]);
        GK_TRY(gk_rules_parse(&rules, gk_cstr(options->rules[i]), options->rules[i], err));
    }
    return gk_quantize(file, &job, &(gk_quantized){0}, err);
}
