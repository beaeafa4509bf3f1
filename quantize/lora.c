/* An adapter's update to a weight matrix is the product of two thin ones, added to each row as it is read. */
#include "quantize/lora.h"

#include <stdlib.h>

#include "model/adapter.h"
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

static gk_status merge_pair(gk_arena *arena, const gk_lora_pair *pair, gk_error *err) {
    update u = {*pair->b, *pair->a, pair->scale};
    if (gk_str_is(pair->name, GK_EMBEDDING_NAME)) { /* Its rows are inputs, not outputs. */
        u = (update){*pair->a, *pair->b, pair->scale};
        GK_TRY(gk_tensor_cast(arena, &u.right, GK_TYPE_F32, err));
        GK_TRY(gk_tensor_transpose(arena, &u.right, err));
    }
    GK_TRY(gk_tensor_wrap(arena, pair->weight, read_merged, &u, sizeof u, err));
    pair->weight->type = gk_type_by_id(GK_TYPE_F32);
    return GK_OK;
}

/* Why the update cannot be added to the weight as it is stored, or NULL. */
static const char *find_obstacle(const gk_plan *plan, const gk_tensor *weight) {
    if (!weight->type->decode || weight->dim[3] != 1)
        return "ggkit cannot decode it as a matrix; start from the F16 model";
    if (!gk_str_is(weight->name, GK_EMBEDDING_NAME) || weight != gk_output_tensor(plan))
        return NULL;
    const gk_value *causal = gk_meta_get(&plan->meta, gk_arch_key(&plan->meta, ".attention.causal").text);
    bool has_output = !causal || causal->type != GK_BOOL || causal->u;
    return has_output ? "it is both the embedding and the output tensor, which are adapted apart; untie the two" : NULL;
}

gk_status gk_lora_merge(gk_plan *plan, gk_plan *adapter, float scale, gk_error *err) {
    gk_lora_pairs pairs;
    GK_TRY(gk_plan_adopt(plan, adapter, err));
    GK_TRY(gk_adapter_pairs(adapter, plan, scale, &pairs, err));
    /* Each factor is checked as it is read, so that a NaN is blamed on the adapter. */
    for (gk_tensor *factor = adapter->tensors; factor < adapter->tensors + adapter->tensor_count; factor++)
        GK_TRY(gk_tensor_encode(&adapter->arena, factor, factor->type, NULL, adapter->path, NULL, err));
    for (const gk_lora_pair *pair = pairs.items; pair < pairs.items + pairs.count; pair++) {
        const char *obstacle = find_obstacle(plan, pair->weight);
        if (obstacle)
            return gk_fail(err, GK_ERR_UNSUPPORTED, "%s: cannot merge %s into %.*s: %s", plan->path, adapter->path,
                           GK_STR_ARG(pair->weight->name), obstacle);
        GK_TRY(merge_pair(&plan->arena, pair, err));
    }
    return gk_arena_check(&plan->arena, err);
}
