/* Reading a model's adapters into memory, sorted by the matrices that they update. */
#include <float.h>
#include <math.h>

#include "base/system.h"
#include "format/gguf.h"
#include "model/adapter.h"
#include "runtime/model.h"

static gk_status open_gguf(const char *path, const gk_plan *base, gk_plan **out, gk_error *err) {
    (void)base;
    GK_TRY(gk_gguf_open(path, NULL, out, err));
    const char *why_stale = gk_gguf_why_stale(*out);
    if (gk_holds_adapter(*out) && !why_stale)
        return GK_OK;
    gk_plan_free(*out);
    if (why_stale)
        return gk_fail(err, GK_ERR_UNSUPPORTED, "%s: %s; upgrade it with its base model", path, why_stale);
    return gk_fail(err, GK_ERR_ARGUMENT, "%s: it is a model, not a LoRA adapter; name an adapter", path);
}

/* Factors are small, so they are kept in F32, which no back end multiplies with rounded inputs. */
static gk_status read_factor(gk_model *model, const gk_plan *adapter, const gk_tensor *factor, gk_matrix *out,
                             gk_error *err) {
    size_t count = (size_t)gk_tensor_elements(factor), bytes = count * sizeof(float) + GK_GGUF_ALIGNMENT;
    if ((model->pinned_bytes += bytes) > gk_usable_memory())
        return gk_fail(err, GK_ERR_MEMORY, "%s: it does not fit in memory; merge the two by quantizing", adapter->path);
    char *block = GK_NEW(&model->plan->arena, char, bytes);
    if (!block)
        return gk_fail_memory(err);
    float *values = (float *)(block + -(uintptr_t)block % GK_GGUF_ALIGNMENT);
    GK_TRY(gk_error_within(err, gk_tensor_read_f32(factor, 0, gk_tensor_rows(factor), values, err), adapter->path));
    for (size_t i = 0; i < count; i++)
        if (!isfinite(values[i]))
            return gk_fail(err, GK_ERR_FORMAT, "%s: tensor %.*s has a NaN or an infinity; use a sound copy of it",
                           adapter->path, GK_STR_ARG(factor->name));
    *out = (gk_matrix){.name = gk_arena_str(&model->plan->arena, factor->name),
                       .type = gk_type_by_id(GK_TYPE_F32),
                       .rows = factor->dim[1],
                       .cols = factor->dim[0],
                       .data = values,
                       .stride = factor->dim[1]};
    return GK_OK;
}

static gk_status add_pair(gk_model *model, const gk_plan *adapter, const gk_lora_pair *pair, gk_error *err) {
    gk_slot slot;
    if (!gk_slot_parse(pair->name, &slot) || slot.bias || slot.scale || !gk_role_takes_adapter(slot.role))
        return gk_fail(err, GK_ERR_UNSUPPORTED,
                       "%s: it adapts %.*s, which is not multiplied as a matrix; merge the two by quantizing",
                       adapter->path, GK_STR_ARG(pair->name));
    if (!isfinite(pair->scale))
        return gk_fail(err, GK_ERR_ARGUMENT, "%s: its scale is out of range; give a smaller one", adapter->path);
    /* A step takes a scale of 0 for none, and layers for speculative decoding are not run. */
    if (fabsf(pair->scale) < FLT_EPSILON * FLT_EPSILON || slot.layer >= (int)model->hparams.layers)
        return GK_OK;
    gk_update *update = GK_NEW(&model->plan->arena, gk_update, 1);
    if (!update)
        return gk_fail_memory(err);
    gk_update **first = &model->updates.by_layer[slot.layer + 1][slot.role];
    *update = (gk_update){.next = *first, .stacked = pair->a->dim[2], .scale = pair->scale};
    *first = update;
    model->updates.count++;
    GK_TRY(read_factor(model, adapter, pair->a, &update->a, err));
    return read_factor(model, adapter, pair->b, &update->b, err);
}

static gk_status add_adapter(gk_model *model, gk_plan *adapter, float scale, gk_error *err) {
    gk_lora_pairs pairs;
    gk_plan_take_notes(model->plan, adapter);
    GK_TRY(gk_adapter_pairs(adapter, model->plan, scale, &pairs, err));
    for (size_t i = 0; i < pairs.count; i++)
        GK_TRY(add_pair(model, adapter, &pairs.items[i], err));
    return GK_OK;
}

gk_status gk_model_read_adapters(gk_model *model, const gk_model_options *options, gk_adapter_opener *open,
                                 gk_error *err) {
    if (options->adapter_count == 0)
        return GK_OK;
    GK_REQUIRE(options->adapters);
    model->updates.by_layer = GK_NEW(&model->plan->arena, gk_layer_updates, (size_t)model->hparams.layers + 1);
    GK_TRY(gk_arena_check(&model->plan->arena, err));
    for (const gk_adapter *given = options->adapters; given < options->adapters + options->adapter_count; given++) {
        gk_plan *adapter;
        GK_REQUIRE(given->path);
        GK_TRY((open ? open : open_gguf)(given->path, model->plan, &adapter, err));
        gk_status status = add_adapter(model, adapter, gk_or_one(given->scale), err);
        gk_plan_free(adapter);
        GK_TRY(status);
    }
    return GK_OK;
}
