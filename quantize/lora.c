/* An adapter's update to a weight matrix is the product of two thin ones, added to each row as it is read. */
#include "quantize/lora.h"

#include <math.h>
#include <stdlib.h>

#include "model/arch.h"
#include "quantize/stage.h"

typedef struct {
    gk_tensor left;  /* A row of `rank` factors for each row of the weight. */
    gk_tensor right; /* For each expert, `rank` rows as long as the weight's. */
    float scale;
} update;

static void add_multiple(float *restrict row, const float *restrict other, float factor, int64_t count) {
    enum { RUN = 16 }; /* A loop of fixed length is vectorized at any optimization level. */
    int64_t i = 0;
    for (; i + RUN <= count; i += RUN)
        for (int k = 0; k < RUN; k++)
            row[i + k] += factor * other[i + k];
    for (; i < count; i++)
        row[i] += factor * other[i];
}

/* For rows of one expert. */
static gk_status add_update(const update *u, int64_t row, int64_t count, float *scratch, float *dst, gk_error *err) {
    int64_t rank = u->left.dim[0], columns = u->right.dim[0];
    float *left = scratch, *right = scratch + count * rank;
    GK_TRY(gk_tensor_read_f32(&u->left, row, count, left, err));
    GK_TRY(gk_tensor_read_f32(&u->right, row / u->left.dim[1] * rank, rank, right, err));
    for (int64_t r = 0; r < count; r++)
        for (int64_t k = 0; k < rank; k++)
            add_multiple(dst + r * columns, right + k * columns, u->scale * left[r * rank + k], columns);
    return GK_OK;
}

static gk_status read_merged(const gk_tensor *tensor, int64_t row, int64_t count, void *dst, gk_error *err) {
    const gk_wrapped *view = tensor->state;
    const update *u = view->extra;
    GK_TRY(gk_tensor_read_f32(&view->inner, row, count, dst, err));
    float *scratch = malloc((size_t)((count + tensor->dim[0]) * u->left.dim[0] + 1) * sizeof *scratch);
    gk_status status = scratch ? GK_OK : gk_fail_memory(err);
    for (int64_t done = 0, rows; status == GK_OK && done < count; done += rows) {
        rows = GK_MIN(count - done, tensor->dim[1] - (row + done) % tensor->dim[1]);
        status = add_update(u, row + done, rows, scratch, (float *)dst + done * tensor->dim[0], err);
    }
    free(scratch);
    return status;
}

static gk_status merge_pair(gk_arena *arena, gk_tensor *weight, const gk_tensor *a, const gk_tensor *b, float alpha,
                            float scale, gk_error *err) {
    update u = {*b, *a, scale};
    if (gk_str_is(weight->name, GK_EMBEDDING_NAME)) { /* Its rows are inputs, not outputs. */
        u = (update){*a, *b, scale};
        GK_TRY(gk_tensor_cast(arena, &u.right, GK_TYPE_F32, err));
        GK_TRY(gk_tensor_transpose(arena, &u.right, err));
    }
    if (alpha != 0)
        u.scale *= alpha / (float)u.left.dim[0];
    GK_TRY(gk_tensor_wrap(arena, weight, read_merged, &u, sizeof u, err));
    weight->type = gk_type_by_id(GK_TYPE_F32);
    return GK_OK;
}

static gk_status read_keys(gk_plan *plan, const gk_plan *adapter, float *alpha, gk_error *err) {
    for (const gk_entry *entry = adapter->meta.entries; entry < adapter->meta.entries + adapter->meta.count; entry++) {
        const gk_value *value = &entry->value;
        bool understood = !gk_str_starts(entry->key, "adapter.") || gk_str_is(entry->key, "adapter.lora.task_name");
        double number;
        if (gk_str_is(entry->key, "adapter.type")) {
            understood = value->type == GK_STRING && gk_str_is(value->s, "lora");
        } else if (gk_str_is(entry->key, "adapter.lora.alpha")) {
            understood = gk_value_float(value, &number) && isfinite(*alpha = (float)number);
        } else if (gk_str_is(entry->key, "adapter.lora.prompt_prefix")) {
            if ((understood = value->type == GK_STRING) && value->s.len)
                gk_plan_note(plan, "%s expects prompts to start with '%.*s'", adapter->path, GK_STR_ARG(value->s));
        } else if (gk_str_is(entry->key, "adapter.alora.invocation_tokens")) {
            if (!(understood = value->type == GK_ARRAY && value->array.count == 0))
                return gk_fail(err, GK_ERR_UNSUPPORTED,
                               "%s: it applies only after its %.*s, which merged weights cannot do; load it beside the "
                               "model instead",
                               adapter->path, GK_STR_ARG(entry->key));
        }
        if (!understood)
            return gk_fail(err, GK_ERR_UNSUPPORTED,
                           "%s: its %.*s is not that of a plain LoRA adapter; merge it with the tool that made it",
                           adapter->path, GK_STR_ARG(entry->key));
    }
    return GK_OK;
}

/* Why the update cannot be added to the weight as it is stored, or NULL. */
static const char *find_obstacle(gk_plan *plan, const gk_strmap *weights, const gk_tensor *weight) {
    gk_str name = weight->name;
    gk_str stem = {name.ptr, name.len - (gk_str_ends(name, "weight") ? strlen("weight") : 0)};
    if (!weight->type->decode || weight->dim[3] != 1)
        return "ggkit cannot decode it as a matrix; start from the F16 model";
    if (gk_strmap_get(weights, gk_arena_printf(&plan->arena, "%.*sscale", GK_STR_ARG(stem))) >= 0 ||
        gk_meta_get(&plan->meta, "prism.hadamard.version"))
        return "it is stored scaled or rotated; start from a plain F16 model";
    if (!gk_str_is(name, GK_EMBEDDING_NAME) || weight != gk_output_tensor(plan))
        return NULL;
    const gk_value *causal = gk_meta_get(&plan->meta, gk_arch_key(&plan->meta, ".attention.causal").text);
    bool has_output = !causal || causal->type != GK_BOOL || causal->u;
    return has_output ? "it is also the output tensor, which the adapter leaves alone; untie the two" : NULL;
}

/* So that a NaN is blamed on the adapter. */
static gk_status check_factors(gk_plan *adapter, gk_error *err) {
    if (adapter->tensor_count == 0)
        return gk_fail(err, GK_ERR_FORMAT, "%s: it has no matrices; convert the adapter again", adapter->path);
    for (gk_tensor *factor = adapter->tensors; factor < adapter->tensors + adapter->tensor_count; factor++)
        GK_TRY(gk_tensor_encode(&adapter->arena, factor, factor->type, NULL, adapter->path, NULL, err));
    return GK_OK;
}

gk_status gk_lora_merge(gk_plan *plan, gk_plan *adapter, float scale, gk_error *err) {
    GK_TRY(gk_plan_adopt(plan, adapter, err));
    const gk_strmap *parts, *weights;
    float alpha = 0;
    GK_TRY(read_keys(plan, adapter, &alpha, err));
    GK_TRY(check_factors(adapter, err));
    GK_TRY(gk_plan_names(adapter, &plan->arena, &parts, err));
    GK_TRY(gk_plan_names(plan, &plan->arena, &weights, err));
    for (gk_tensor *weight = plan->tensors; weight < plan->tensors + plan->tensor_count; weight++) {
        int32_t a = gk_strmap_get(parts, gk_arena_printf(&plan->arena, "%.*s.lora_a", GK_STR_ARG(weight->name)));
        int32_t b = gk_strmap_get(parts, gk_arena_printf(&plan->arena, "%.*s.lora_b", GK_STR_ARG(weight->name)));
        if (a < 0 || b < 0)
            continue;
        const char *obstacle = find_obstacle(plan, weights, weight);
        if (obstacle)
            return gk_fail(err, GK_ERR_UNSUPPORTED, "%s: cannot merge %s into %.*s: %s", plan->path, adapter->path,
                           GK_STR_ARG(weight->name), obstacle);
        GK_TRY(merge_pair(&plan->arena, weight, &adapter->tensors[a], &adapter->tensors[b], alpha, scale, err));
    }
    return gk_arena_check(&plan->arena, err);
}
