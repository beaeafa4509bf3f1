#include "model/adapter.h"

#include <math.h>

#define WRONG_BASE "; name the model that it was trained on"

void gk_adapter_describe(gk_meta *meta, gk_str arch, float alpha) {
    gk_meta_set_string(meta, "general.architecture", arch);
    gk_meta_set_string(meta, "general.type", gk_cstr("adapter"));
    gk_meta_set_string(meta, "adapter.type", gk_cstr("lora"));
    gk_meta_set_f32(meta, "adapter.lora.alpha", alpha);
}

gk_str gk_factor_name(gk_arena *arena, gk_str weight, bool is_a) {
    return gk_arena_printf(arena, "%.*s.lora_%c", GK_STR_ARG(weight), is_a ? 'a' : 'b');
}

bool gk_role_takes_adapter(gk_role role) {
    gk_str name = gk_cstr(gk_role_name(role));
    return !gk_str_contains(name, "norm") && !gk_str_starts(name, "rope_") &&
           !gk_is_listed("position_embd token_types per_layer_token_embd attn_sinks exp_probs_b.bias "
                         "ffn_gate_inp.scale layer_output_scale ssm_conv1d ssm_dt.bias ssm_a ssm_d shortconv.conv",
                         name);
}

/* ---- Fit */

typedef struct pairing {
    gk_plan *adapter;
    const gk_plan *base;
    const gk_strmap *factors, *weights;
    gk_lora_pairs pairs;
} pairing;

static bool fits(const gk_lora_pair *pair) {
    const gk_tensor *w = pair->weight, *a = pair->a, *b = pair->b;
    bool multiply = gk_str_is(pair->name, GK_EMBEDDING_NAME)
                        ? a->dim[1] == w->dim[1] && b->dim[1] == w->dim[0] && a->dim[0] == b->dim[0]
                        : a->dim[0] == w->dim[0] && b->dim[1] == w->dim[1] && a->dim[1] == b->dim[0];
    return multiply && a->dim[2] == w->dim[2] && b->dim[2] == w->dim[2] && a->dim[3] * b->dim[3] == 1;
}

static gk_status pair_factor(pairing *p, gk_tensor *tensor, gk_error *err) {
    const char *path = p->adapter->path;
    bool is_a = gk_str_ends(tensor->name, ".lora_a");
    if (!is_a && !gk_str_ends(tensor->name, ".lora_b"))
        return gk_fail(err, GK_ERR_UNSUPPORTED, "%s: %.*s is no LoRA matrix; ggkit takes plain LoRA adapters only",
                       path, GK_STR_ARG(tensor->name));
    gk_str name = {tensor->name.ptr, tensor->name.len - strlen(".lora_a")};
    int32_t weight = gk_strmap_get(p->weights, name);
    int32_t other = gk_strmap_get(p->factors, gk_factor_name(&p->adapter->arena, name, !is_a));
    GK_TRY(gk_arena_check(&p->adapter->arena, err));
    if (weight < 0 && gk_str_is(name, GK_OUTPUT_NAME))
        weight = gk_strmap_get(p->weights, gk_cstr(GK_EMBEDDING_NAME));
    if (weight < 0)
        return gk_fail(err, GK_ERR_FORMAT, "%s: it adapts %.*s, which %s lacks" WRONG_BASE, path, GK_STR_ARG(name),
                       p->base->path);
    if (other < 0)
        return gk_fail(err, GK_ERR_FORMAT, "%s: %.*s lacks its partner; the file is cut off, so fetch it again", path,
                       GK_STR_ARG(tensor->name));
    if (!is_a)
        return GK_OK;
    gk_lora_pair pair = {name, &p->base->tensors[weight], tensor, &p->adapter->tensors[other]};
    if (!fits(&pair))
        return gk_fail(err, GK_ERR_FORMAT,
                       "%s: its matrices for %.*s, %s and %s, do not fit that tensor's %s in %s" WRONG_BASE, path,
                       GK_STR_ARG(name), gk_tensor_shape(pair.a).text, gk_tensor_shape(pair.b).text,
                       gk_tensor_shape(pair.weight).text, p->base->path);
    p->pairs.items[p->pairs.count++] = pair;
    return GK_OK;
}

static gk_status pair_factors(pairing *p, gk_error *err) {
    gk_plan *adapter = p->adapter;
    gk_str made_for = gk_arch_name(&adapter->meta), arch = gk_arch_name(&p->base->meta);
    if (!gk_str_equal(made_for, arch))
        return gk_fail(err, GK_ERR_FORMAT, "%s: it is for a %.*s model, but %s is a %.*s" WRONG_BASE, adapter->path,
                       GK_STR_ARG(made_for), p->base->path, GK_STR_ARG(arch));
    if (!(p->pairs.items = GK_NEW(&adapter->arena, gk_lora_pair, adapter->tensor_count)))
        return gk_fail_memory(err);
    GK_TRY(gk_plan_names(adapter, &adapter->arena, &p->factors, err));
    GK_TRY(gk_plan_names(p->base, &adapter->arena, &p->weights, err));
    for (size_t i = 0; i < adapter->tensor_count; i++)
        GK_TRY(pair_factor(p, &adapter->tensors[i], err));
    return GK_OK;
}

gk_status gk_check_adapter(gk_plan *adapter, const gk_plan *base, gk_error *err) {
    return pair_factors(&(pairing){.adapter = adapter, .base = base}, err);
}

/* ---- Meaning */

static gk_status read_keys(gk_plan *base, const gk_plan *adapter, float *alpha, gk_error *err) {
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
                gk_plan_note(base, "%s expects prompts to start with '%.*s'", adapter->path, GK_STR_ARG(value->s));
        } else if (gk_str_is(entry->key, "adapter.alora.invocation_tokens")) {
            if (!(understood = value->type == GK_ARRAY && value->array.count == 0))
                return gk_fail(err, GK_ERR_UNSUPPORTED,
                               "%s: it applies only after its %.*s, and ggkit adapts every token; use it with a "
                               "runtime that has activated LoRA",
                               adapter->path, GK_STR_ARG(entry->key));
        }
        if (!understood)
            return gk_fail(err, GK_ERR_UNSUPPORTED,
                           "%s: its %.*s is not that of a plain LoRA adapter; merge it with the tool that made it",
                           adapter->path, GK_STR_ARG(entry->key));
    }
    return GK_OK;
}

/* No file says whether the update comes before or after a weight's own scale or rotation. */
static bool is_transformed(const pairing *p, gk_str name) {
    gk_str stem = {name.ptr, name.len - (gk_str_ends(name, "weight") ? strlen("weight") : 0)};
    gk_slot slot;
    gk_str scale = gk_arena_printf(&p->adapter->arena, "%.*sscale", GK_STR_ARG(stem));
    return (gk_strmap_get(p->weights, scale) >= 0 && (!gk_slot_parse(scale, &slot) || slot.scale)) ||
           gk_meta_get(&p->base->meta, "prism.hadamard.version");
}

gk_status gk_adapter_pairs(gk_plan *adapter, gk_plan *base, float scale, gk_lora_pairs *out, gk_error *err) {
    pairing p = {.adapter = adapter, .base = base};
    float alpha = 0;
    GK_TRY(pair_factors(&p, err));
    GK_TRY(read_keys(base, adapter, &alpha, err));
    if (p.pairs.count == 0)
        return gk_fail(err, GK_ERR_FORMAT, "%s: it has no matrices; convert the adapter again", adapter->path);
    for (gk_lora_pair *pair = p.pairs.items; pair < p.pairs.items + p.pairs.count; pair++) {
        if (is_transformed(&p, pair->name))
            return gk_fail(err, GK_ERR_UNSUPPORTED,
                           "%s: cannot add %s to %.*s: it is stored scaled or rotated; start from a plain F16 model",
                           base->path, adapter->path, GK_STR_ARG(pair->name));
        int64_t rank = pair->b->dim[0];
        pair->scale = rank == 0 ? 0 : alpha != 0 ? scale * (alpha / (float)rank) : scale;
    }
    *out = p.pairs;
    return gk_arena_check(&adapter->arena, err);
}
