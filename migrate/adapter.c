/* LoRA adapters: ggla as GGUF, and whether an adapter fits a model. */
#include "migrate/family.h"

#define WRONG_BASE "; name the model that it was trained on"

/* One of the two matrices that update a weight. */
typedef struct factor {
    gk_str weight;
    bool is_a;
} factor;

static bool parse_factor(gk_str name, const char *a_suffix, const char *b_suffix, factor *out) {
    out->is_a = gk_str_ends(name, a_suffix);
    if (!out->is_a && !gk_str_ends(name, b_suffix))
        return false;
    out->weight = (gk_str){name.ptr, name.len - strlen(a_suffix)};
    return true;
}

static gk_str factor_name(gk_arena *arena, gk_str weight, bool is_a) {
    return gk_arena_printf(arena, "%.*s.lora_%c", GK_STR_ARG(weight), is_a ? 'a' : 'b');
}

/* ---- ggla */

typedef struct old_adapter {
    gk_migration *migration;
    const gk_plan *base;
    int64_t rank;
    int64_t head_size; /* 0 if Q and K need no reordering. */
} old_adapter;

/* Only llama.cpp's own trainer covered norms, and it worked on rows that were already in GGUF's order. */
static bool covers_norms(const gk_plan *old) {
    for (size_t i = 0; i < old->tensor_count; i++)
        if (gk_str_contains(old->tensors[i].name, "norm.weight"))
            return true;
    return false;
}

static int64_t head_size_of(const gk_plan *base) {
    const gk_tensor *queries = gk_plan_find(base, gk_cstr("blk.0.attn_q.weight"));
    int64_t heads = gk_meta_int(&base->meta, "llama.attention.head_count", 0);
    return queries && heads > 0 ? queries->dim[1] / heads : 0;
}

/* The converter left B's rows in Hugging Face's order. Rows that make no whole heads fail the check of fit later. */
static gk_status reorder_rows(gk_plan *plan, gk_tensor *b, gk_role role, int64_t head_size, gk_error *err) {
    if (head_size == 0 || head_size > UINT32_MAX || b->dim[1] % head_size)
        return GK_OK;
    gk_hparams heads = {.head_size = head_size, .rope_dims = head_size};
    return gk_tensor_reorder(&plan->arena, b, role, GK_LAYOUT_ROPE_HALVES, &heads, err);
}

static gk_status read_scaled(const gk_tensor *tensor, int64_t row, int64_t count, void *dst, gk_error *err) {
    const gk_wrapped *wrapped = tensor->state;
    GK_TRY(gk_tensor_read_f32(&wrapped->inner, row, count, dst, err));
    for (int64_t i = 0; i < count * tensor->dim[0]; i++)
        ((float *)dst)[i] *= *(const float *)wrapped->extra;
    return GK_OK;
}

/* ggla divides alpha by the header's rank, and GGUF by each pair's own. */
static gk_status keep_scale(gk_plan *plan, gk_tensor *b, int64_t rank, gk_error *err) {
    float scale = (float)b->dim[0] / (float)rank;
    if (b->dim[0] == rank)
        return GK_OK;
    GK_TRY(gk_tensor_wrap(&plan->arena, b, read_scaled, &scale, sizeof scale, err));
    b->type = gk_type_by_id(GK_TYPE_F32);
    return GK_OK;
}

static gk_status add_factor(const old_adapter *adapter, gk_tensor tensor, gk_error *err) {
    gk_plan *plan = adapter->migration->plan;
    factor f;
    if (!parse_factor(tensor.name, ".loraA", ".loraB", &f) || tensor.type->block_len != 1)
        return gk_fail(err, GK_ERR_FORMAT, "%s: %.*s is no LoRA matrix; the file is damaged, so fetch it again",
                       plan->path, GK_STR_ARG(tensor.name));
    gk_slot slot;
    if (gk_naming_parse(&gk_meta_naming, f.weight, &slot))
        f.weight = gk_slot_name(&plan->arena, slot);
    bool embedding = gk_str_is(f.weight, GK_EMBEDDING_NAME); /* There GGUF swaps the two, and transposes neither. */
    tensor.rank = 2;
    if (f.is_a && !embedding)
        GK_TRY(gk_tensor_transpose(&plan->arena, &tensor, err));
    if (!f.is_a && gk_slot_parse(f.weight, &slot))
        GK_TRY(reorder_rows(plan, &tensor, slot.role, adapter->head_size, err));
    if (!f.is_a)
        GK_TRY(keep_scale(plan, &tensor, adapter->rank, err));
    tensor.name = factor_name(&plan->arena, f.weight, f.is_a != embedding);
    return gk_plan_add(plan, &tensor, err);
}

gk_status gk_plan_old_adapter(gk_migration *m, const gk_legacy *legacy, const gk_plan *base, gk_error *err) {
    gk_meta *meta = &m->plan->meta;
    const gk_plan *old = legacy->plan;
    old_adapter adapter = {.migration = m,
                           .base = base,
                           .rank = gk_meta_int(&old->meta, "rank", 0),
                           .head_size = covers_norms(old) ? 0 : head_size_of(base)};
    if (adapter.rank == 0)
        return gk_fail(err, GK_ERR_FORMAT, "%s: its rank is 0; the file is damaged, so fetch it again", old->path);
    gk_meta_set_string(meta, "general.architecture", gk_arch_name(&base->meta));
    gk_meta_set_string(meta, "general.type", gk_cstr("adapter"));
    gk_meta_set_string(meta, "adapter.type", gk_cstr("lora"));
    gk_meta_set_f32(meta, "adapter.lora.alpha", (float)gk_meta_int(&old->meta, "alpha", 0));
    for (size_t i = 0; i < old->tensor_count; i++)
        GK_TRY(add_factor(&adapter, old->tensors[i], err));
    gk_repaired(m, "A matrices transposed%s", adapter.head_size ? ", and Q and K rows put in the model's order" : "");
    if (covers_norms(old))
        gk_plan_note(m->plan,
                     "it also adapts norms, which llama.cpp ignores; merging it into its model takes them too");
    return GK_OK;
}

/* ---- Fit */

typedef struct pairing {
    gk_plan *adapter;
    const gk_plan *base;
    const gk_strmap *factors, *weights;
} pairing;

static gk_status check_factor(const pairing *p, const gk_tensor *tensor, gk_error *err) {
    const char *path = p->adapter->path;
    factor f;
    if (!parse_factor(tensor->name, ".lora_a", ".lora_b", &f))
        return gk_fail(err, GK_ERR_UNSUPPORTED, "%s: %.*s is no LoRA matrix; ggkit takes plain LoRA adapters only",
                       path, GK_STR_ARG(tensor->name));
    int32_t weight = gk_strmap_get(p->weights, f.weight);
    int32_t other = gk_strmap_get(p->factors, factor_name(&p->adapter->arena, f.weight, !f.is_a));
    if (weight < 0)
        return gk_fail(err, GK_ERR_FORMAT, "%s: it adapts %.*s, which %s lacks" WRONG_BASE, path, GK_STR_ARG(f.weight),
                       p->base->path);
    if (other < 0)
        return gk_fail(err, GK_ERR_FORMAT, "%s: %.*s lacks its partner; the file is cut off, so fetch it again", path,
                       GK_STR_ARG(tensor->name));
    const gk_tensor *w = &p->base->tensors[weight], *a = tensor, *b = &p->adapter->tensors[other];
    bool fits = gk_str_is(f.weight, GK_EMBEDDING_NAME)
                    ? a->dim[1] == w->dim[1] && b->dim[1] == w->dim[0] && a->dim[0] == b->dim[0]
                    : a->dim[0] == w->dim[0] && b->dim[1] == w->dim[1] && a->dim[1] == b->dim[0];
    if (f.is_a && !(fits && a->dim[2] == w->dim[2] && b->dim[2] == w->dim[2] && a->dim[3] * b->dim[3] == 1))
        return gk_fail(err, GK_ERR_FORMAT,
                       "%s: its matrices for %.*s, %s and %s, do not fit that tensor's %s in %s" WRONG_BASE, path,
                       GK_STR_ARG(f.weight), gk_tensor_shape(a).text, gk_tensor_shape(b).text, gk_tensor_shape(w).text,
                       p->base->path);
    return GK_OK;
}

gk_status gk_check_adapter(gk_plan *adapter, const gk_plan *base, gk_error *err) {
    gk_str made_for = gk_arch_name(&adapter->meta);
    gk_str arch = gk_arch_name(&base->meta);
    if (!gk_str_equal(made_for, arch))
        return gk_fail(err, GK_ERR_FORMAT, "%s: it is for a %.*s model, but %s is a %.*s" WRONG_BASE, adapter->path,
                       GK_STR_ARG(made_for), base->path, GK_STR_ARG(arch));
    pairing p = {.adapter = adapter, .base = base};
    GK_TRY(gk_plan_names(adapter, &adapter->arena, &p.factors, err));
    GK_TRY(gk_plan_names(base, &adapter->arena, &p.weights, err));
    for (size_t i = 0; i < adapter->tensor_count; i++)
        GK_TRY(check_factor(&p, &adapter->tensors[i], err));
    return GK_OK;
}
