/* An adapter's update to a weight matrix is the product of two thin ones, added to each row as it is read. */
#include "quantize/lora.h"

#include <stdlib.h>

#include "quantize/recipe.h"

typedef struct {
    gk_tensor left;  /* A row of `rank` factors for each row of the weight. */
    gk_tensor right; /* `rank` rows as long as the weight's. */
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

static gk_status add_update(const update *u, int64_t row, int64_t count, float *scratch, float *dst, gk_error *err) {
    int64_t rank = u->left.dim[0], columns = u->right.dim[0];
    float *left = scratch, *right = scratch + count * rank;
    GK_TRY(gk_tensor_read_f32(&u->left, row, count, left, err));
    GK_TRY(gk_tensor_read_f32(&u->right, 0, rank, right, err));
    for (int64_t r = 0; r < count; r++)
        for (int64_t k = 0; k < rank; k++)
            add_multiple(dst + r * columns, right + k * columns, u->scale * left[r * rank + k], columns);
    return GK_OK;
}

static gk_status read_merged(const gk_tensor *tensor, int64_t row, int64_t count, void *dst, gk_error *err) {
    const gk_wrapped *view = tensor->state;
    const update *u = view->extra;
    GK_TRY(gk_tensor_read_f32(&view->inner, row, count, dst, err));
    float *scratch = malloc((size_t)((count + tensor->dim[0]) * u->left.dim[0]) * sizeof *scratch);
    gk_status status = scratch ? add_update(u, row, count, scratch, dst, err) : gk_fail_memory(err);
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

static gk_status merge_all(gk_plan *plan, const gk_plan *adapter, gk_strmap *parts, float scale, gk_error *err) {
    double alpha = 0;
    gk_value_float(gk_meta_get(&adapter->meta, "adapter.lora.alpha"), &alpha);
    GK_TRY(gk_plan_index(adapter, parts, err));
    for (gk_tensor *weight = plan->tensors; weight < plan->tensors + plan->tensor_count; weight++) {
        int32_t a = gk_strmap_get(parts, gk_arena_printf(&plan->arena, "%.*s.lora_a", GK_STR_ARG(weight->name)));
        int32_t b = gk_strmap_get(parts, gk_arena_printf(&plan->arena, "%.*s.lora_b", GK_STR_ARG(weight->name)));
        if (a >= 0 && b >= 0)
            GK_TRY(
                merge_pair(&plan->arena, weight, &adapter->tensors[a], &adapter->tensors[b], (float)alpha, scale, err));
    }
    return gk_arena_check(&plan->arena, err);
}

gk_status gk_lora_merge(gk_plan *plan, gk_plan *adapter, float scale, gk_error *err) {
    GK_TRY(gk_plan_adopt(plan, adapter, err));
    gk_strmap parts = {0};
    gk_status status = merge_all(plan, adapter, &parts, scale, err);
    gk_strmap_free(&parts);
    return status;
}
