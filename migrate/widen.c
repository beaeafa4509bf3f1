/* The default type for a matrix whose blocks have no twin. docs/migrate.md has the measurements behind it.
 *
 * A block type costs twice: its weights are rounded again, and runtimes round its input to 8 bits. Most matrices
 * bear that. Those that make logits, of tokens or of attention, may not, because a softmax feels absolute errors. */
#include <math.h>
#include <stdlib.h>

#include "format/legacy/retired.h"
#include "migrate/passes.h"
#include "quantize/recipe.h"

enum { SAMPLED_ROWS = 128 };

/* Queries and keys are about 1 to 2 in most models, and up to 13 in the later layers of a small Pythia. */
#define LARGEST_ORDINARY_PROJECTION 2.0

/* Estimated from evenly spaced rows. */
static gk_status mean_square(const gk_tensor *tensor, double *out, gk_error *err) {
    int64_t rows = gk_tensor_rows(tensor), columns = tensor->dim[0], samples = GK_MIN(rows, (int64_t)SAMPLED_ROWS);
    *out = 0;
    if (samples == 0 || columns == 0)
        return GK_OK;
    float *row = malloc((size_t)columns * sizeof *row);
    gk_status status = row ? GK_OK : gk_fail_memory(err);
    for (int64_t i = 0; status == GK_OK && i < samples; i++) {
        status = gk_tensor_read_f32(tensor, i * rows / samples, 1, row, err);
        for (int64_t j = 0; status == GK_OK && j < columns; j++)
            *out += (double)row[j] * row[j];
    }
    *out /= (double)(samples * columns);
    free(row);
    return status;
}

/* The typical size of what an attention matrix puts out, given the gains and biases of the norm before it. */
static gk_status projection_size(gk_plan *plan, const gk_strmap *names, const gk_tensor *matrix, int layer, double *out,
                                 gk_error *err) {
    double weights, inputs[2] = {1, 0};
    for (int bias = 0; bias < 2; bias++) {
        gk_slot norm = {.role = GK_ROLE_ATTN_NORM, .layer = layer, .bias = bias};
        int32_t at = gk_strmap_get(names, gk_slot_name(&plan->arena, norm));
        if (at >= 0 && plan->tensors[at].type->decode)
            GK_TRY(mean_square(&plan->tensors[at], &inputs[bias], err));
    }
    GK_TRY(mean_square(matrix, &weights, err));
    *out = sqrt((double)matrix->dim[0] * (inputs[0] + inputs[1]) * weights);
    return GK_OK;
}

static bool makes_queries_or_keys(gk_slot slot) {
    return !slot.bias && (slot.role == GK_ROLE_ATTN_Q || slot.role == GK_ROLE_ATTN_K || slot.role == GK_ROLE_ATTN_QKV);
}

gk_status gk_choose_wide_types(gk_plan *plan, const gk_type **types, gk_error *err) {
    const gk_strmap *names;
    GK_TRY(gk_plan_names(plan, &plan->arena, &names, err));
    const gk_tensor *output = gk_output_tensor(plan);
    for (size_t i = 0; i < plan->tensor_count; i++) {
        const gk_tensor *tensor = &plan->tensors[i];
        const gk_retired_type *old = gk_retired(tensor->type);
        if (!old || gk_has_twin(old))
            continue;
        gk_slot slot;
        double size = 0;
        if (gk_slot_parse(tensor->name, &slot) && makes_queries_or_keys(slot))
            GK_TRY(projection_size(plan, names, tensor, slot.layer, &size, err));
        /* A few of the output's inputs can be hundreds of times the rest, and no weight need show it. */
        bool delicate = tensor == output || size > LARGEST_ORDINARY_PROJECTION;
        types[i] = gk_type_that_fits(gk_type_by_id(delicate ? GK_TYPE_F16 : old->successor), tensor->dim[0]);
    }
    return GK_OK;
}
