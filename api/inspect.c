#include "api/inspect.h"

#include "format/gguf.h"
#include "migrate/staleness.h"
#include "quantize/match.h"
#include "runtime/model.h"

static gk_str key_at(const gk_plan *plan, size_t index) {
    return plan->meta.entries[index].key;
}

static gk_str tensor_name_at(const gk_plan *plan, size_t index) {
    return plan->tensors[index].name;
}

/* Marks the names that `pattern` matches; with no pattern, marks all as `otherwise`. */
static gk_status select_names(gk_plan *plan, const char *pattern, bool otherwise, size_t count, gk_name_fn *name_at,
                              const bool **out, gk_error *err) {
    bool *marks = GK_NEW(&plan->arena, bool, count);
    if (!marks)
        return gk_fail_memory(err);
    *out = memset(marks, otherwise, count);
    return pattern ? gk_mark_matches(pattern, plan, name_at, count, marks, err) : GK_OK;
}

/* With the runtime's defaults: a context, and a batch's rows of floats through one layer. */
static void estimate_memory(const gk_hparams *h, int64_t context, gk_inspection *found) {
    enum { BATCH = 512 };
    found->context = gk_context_length_for(h, context == 0 ? h->context : (uint64_t)GK_MAX(context, 0));
    found->cache_bytes = gk_cache_bytes(h, found->context);
    uint64_t row = (uint64_t)h->width + h->ffn + 2 * (uint64_t)(h->heads + h->kv_heads) * h->head_size;
    found->work_bytes = sizeof(float) * (GK_MIN(found->context, BATCH) * row + h->vocab);
}

/* Fails with what would keep the model from running. */
static gk_status check_model(const gk_plan *plan, int64_t context, gk_inspection *found, gk_error *err) {
    gk_hparams h = {0};
    if (plan->tensor_count == 0)
        return gk_hparams_read(plan, &h, err);
    gk_status status = gk_check_weights_run(plan, &h, err);
    if (h.arch)
        estimate_memory(&h, context, found);
    return status == GK_OK ? gk_check_tokenizer_runs(plan, err) : status;
}

static gk_status judge(gk_plan *plan, const gk_inspect_job *job, gk_inspection *found, gk_error *err) {
    for (const gk_tensor *tensor = plan->tensors; tensor < plan->tensors + plan->tensor_count; tensor++)
        if (!tensor->type->retired && !gk_type_by_id(tensor->type->id)) {
            found->obstacle =
                gk_arena_printf(&plan->arena,
                                "tensor %.*s has the unknown %s, from a newer or forked ggml, and its size is a guess",
                                GK_STR_ARG(tensor->name), tensor->type->name)
                    .ptr;
            return GK_OK;
        }
    bool is_gguf = strcmp(plan->origin.container, "gguf") == 0, local = !job->header_only;
    gk_staleness staleness = {.why_stale = is_gguf ? gk_gguf_why_stale(plan) : NULL};
    if (local)
        GK_TRY(gk_find_staleness(plan, &staleness, err));
    found->why_stale = staleness.why_stale;
    found->obstacle = staleness.refusal;
    found->can_upgrade = local && staleness.why_stale && !staleness.refusal;
    gk_error why;
    gk_status status = is_gguf ? check_model(plan, job->context, found, &why) : GK_OK;
    if (status != GK_OK && !found->obstacle)
        found->obstacle = gk_arena_str(&plan->arena, gk_cstr(gk_error_cause(&why, plan->path))).ptr;
    return status == GK_ERR_MEMORY ? gk_fail_memory(err) : GK_OK;
}

static gk_status measure_tensors(gk_plan *plan, gk_progress progress, gk_inspection *found, gk_error *err) {
    gk_tensor_stats *stats = GK_NEW(&plan->arena, gk_tensor_stats, plan->tensor_count);
    if (!stats)
        return gk_fail_memory(err);
    found->stats = stats;
    return gk_plan_stats(plan, found->show_tensor, progress, stats, err);
}

gk_status gk_inspect(gk_plan *plan, const gk_inspect_job *job, gk_inspection *found, gk_error *err) {
    *found = (gk_inspection){
        .plan = plan,
        .architecture = plan->origin.family ? gk_cstr(plan->origin.family) : gk_arch_name(&plan->meta),
        .file_type = gk_file_type_name((uint32_t)gk_meta_int(&plan->meta, "general.file_type", -1)),
        .parameters = gk_plan_parameters(plan),
        .weight_bytes = gk_plan_tensor_bytes(plan),
    };
    GK_TRY(judge(plan, job, found, err));
    GK_TRY(select_names(plan, job->keys, job->show_all, plan->meta.count, key_at, &found->show_key, err));
    GK_TRY(
        select_names(plan, job->tensors, job->show_all, plan->tensor_count, tensor_name_at, &found->show_tensor, err));
    if (job->stats)
        GK_TRY(measure_tensors(plan, job->progress, found, err));
    return gk_arena_check(&plan->arena, err);
}
