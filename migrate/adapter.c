/* LoRA adapters: ggla as GGUF, and opening one of any kind. */
#include "model/adapter.h"

#include "convert/peft.h"
#include "migrate/family.h"
#include "migrate/migrate.h"

/* One of the two matrices that update a weight. */
typedef struct factor {
    gk_str weight;
    bool is_a;
} factor;

static bool parse_factor(gk_str name, factor *out) {
    out->is_a = gk_str_ends(name, ".loraA");
    if (!out->is_a && !gk_str_ends(name, ".loraB"))
        return false;
    out->weight = (gk_str){name.ptr, name.len - strlen(".loraA")};
    return true;
}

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

/* ggla divides alpha by the header's rank, and GGUF by each pair's own. */
static gk_status keep_scale(gk_plan *plan, gk_tensor *b, int64_t rank, gk_error *err) {
    return b->dim[0] == rank ? GK_OK : gk_tensor_scale(&plan->arena, b, (float)b->dim[0] / (float)rank, err);
}

static gk_status add_factor(const old_adapter *adapter, gk_tensor tensor, gk_error *err) {
    gk_plan *plan = adapter->migration->plan;
    factor f;
    if (!parse_factor(tensor.name, &f) || tensor.type->block_len != 1)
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
    tensor.name = gk_factor_name(&plan->arena, f.weight, f.is_a != embedding);
    return gk_plan_add(plan, &tensor, err);
}

gk_status gk_plan_old_adapter(gk_migration *m, const gk_legacy *legacy, const gk_plan *base, gk_error *err) {
    const gk_plan *old = legacy->plan;
    old_adapter adapter = {.migration = m,
                           .base = base,
                           .rank = gk_meta_int(&old->meta, "rank", 0),
                           .head_size = covers_norms(old) ? 0 : head_size_of(base)};
    if (adapter.rank == 0)
        return gk_fail(err, GK_ERR_FORMAT, "%s: its rank is 0; the file is damaged, so fetch it again", old->path);
    gk_adapter_describe(&m->plan->meta, gk_arch_name(&base->meta), (float)gk_meta_int(&old->meta, "alpha", 0));
    for (size_t i = 0; i < old->tensor_count; i++)
        GK_TRY(add_factor(&adapter, old->tensors[i], err));
    gk_repaired(m, "A matrices transposed%s", adapter.head_size ? ", and Q and K rows put in the model's order" : "");
    if (covers_norms(old))
        gk_plan_note(m->plan,
                     "it also adapts norms, which llama.cpp ignores; merging it into its model takes them too");
    return GK_OK;
}

gk_status gk_open_adapter(const char *path, const gk_plan *base, gk_plan **out, gk_error *err) {
    gk_arena arena = {0};
    bool from_peft = gk_peft_folder(&arena, path) != NULL;
    gk_status status = gk_arena_check(&arena, err);
    gk_arena_free(&arena);
    GK_TRY(status);
    if (!from_peft && gk_path_is_folder(path))
        return gk_fail(err, GK_ERR_IO, "%s: it has no " GK_PEFT_CONFIG "; name an adapter's folder or GGUF file", path);
    return (from_peft ? gk_peft_open : gk_migrate_open)(path, base, out, err);
}
