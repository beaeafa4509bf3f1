/* A PEFT adapter as a plan. Its update to a matrix is B A, so whatever conversion does to that matrix's rows is done to
 * B's, and whatever it does to the columns is done to A's. */
#include "convert/peft.h"

#include <math.h>
#include <stdlib.h>

#include "convert/cache.h"
#include "convert/peft_config.h"
#include "convert/views.h"
#include "model/adapter.h"

#define WRONG_BASE "; name the model that it was trained on"

const char *const gk_peft_weight_files[] = {"adapter_model.safetensors", "adapter_model.bin", NULL};

/* The two factors of a module, and the matrix of the GGUF model that they, or some of their rows, update. */
typedef struct update {
    gk_str module;
    gk_tensor a, b;
    gk_weight_part part;
} update;

typedef struct converter {
    gk_plan *plan;
    const gk_plan *base;
    gk_peft_config peft;
    gk_config config; /* Of the base, as far as names and rows go. */
    gk_checkpoint_family family;
    float alpha; /* The one value that GGUF has for all pairs. */
    const gk_strmap *names;
    update *updates;
    size_t update_count;
} converter;

const char *gk_peft_folder(gk_arena *arena, const char *path) {
    bool is_folder = gk_path_is_folder(path);
    gk_str name = gk_cstr(gk_path_name(path));
    if (!is_folder && !gk_str_is(name, GK_PEFT_CONFIG) && !gk_str_is(name, gk_peft_weight_files[0]) &&
        !gk_str_is(name, gk_peft_weight_files[1]))
        return NULL;
    const char *folder = is_folder ? path : gk_path_folder(arena, path);
    return gk_path_exists(gk_path_join(arena, folder, GK_PEFT_CONFIG)) ? folder : NULL;
}

/* ---- Names */

typedef enum { FACTOR_A, FACTOR_B, BASE_WEIGHT, OTHER } tensor_kind;

typedef struct saved_name {
    tensor_kind kind;
    gk_str module;
    const char *partner; /* The ending of the other factor's name. */
    size_t stem;         /* The length of the name without its own ending. */
} saved_name;

static saved_name parse_name(gk_str name) {
    static const char prefix[] = "base_model.model.";
    static const char *const endings[] = {
        ".lora_A.weight",         ".lora_B.weight",         ".lora_embedding_A",  ".lora_embedding_B",
        ".lora_A.default.weight", ".lora_B.default.weight", ".base_layer.weight", ".weight"};
    enum { FACTOR_ENDINGS = 6 };
    size_t skipped = gk_str_starts(name, prefix) ? strlen(prefix) : 0;
    gk_str rest = {name.ptr + skipped, name.len - skipped};
    for (size_t i = 0; i < GK_COUNT(endings); i++)
        if (gk_str_ends(rest, endings[i]))
            return (saved_name){.kind = i < FACTOR_ENDINGS ? (tensor_kind)(i % 2) : BASE_WEIGHT,
                                .module = {rest.ptr, rest.len - strlen(endings[i])},
                                .partner = endings[i ^ 1],
                                .stem = name.len - strlen(endings[i])};
    return (saved_name){.kind = OTHER, .module = rest};
}

static gk_str weight_name(converter *c, gk_str module) {
    return gk_arena_printf(&c->plan->arena, "%.*s.weight", GK_STR_ARG(module));
}

/* A GGUF file names its architecture, which several families may share. They differ in the names of their modules. */
static gk_status choose_family(converter *c, gk_error *err) {
    const gk_checkpoint_family *family, *best = NULL;
    const gk_hparams *h = &c->config.hparams;
    size_t most = 0;
    for (size_t i = 0; (family = gk_checkpoint_family_at(i)); i++) {
        if (strcmp(family->arch, h->arch->name) != 0)
            continue;
        size_t known = 0;
        c->config.family = family;
        for (const gk_tensor *t = c->plan->tensors; t < c->plan->tensors + c->plan->tensor_count; t++)
            known +=
                gk_config_place(&c->config, weight_name(c, parse_name(t->name).module), (gk_weight_part[2]){0}) > 0;
        if (!best || known > most)
            best = family, most = known;
    }
    if (!best)
        return gk_fail(err, GK_ERR_UNSUPPORTED, "%s: ggkit converts no checkpoints of its architecture, %s" WRONG_BASE,
                       c->base->path, h->arch->name);
    c->family = *best;
    if (h->sectioned && h->arch->positions == GK_POSITIONS_ROPE_ADJACENT)
        c->family.layout = GK_LAYOUT_ROPE_ADJACENT;
    c->config.family = &c->family;
    return GK_OK;
}

/* ---- Whole matrices */

/* The first row in which two matrices differ by more than the rounding of their types, or -1. */
static gk_status find_changed_row(const gk_tensor *saved, const gk_tensor *own, float *rows, int64_t *changed,
                                  gk_error *err) {
    int64_t length = own->dim[0];
    double allowed = own->type->block_len > 1 ? 0.5 : 1e-4;
    for (*changed = 0; *changed < own->dim[1]; ++*changed) {
        double squares = 0, errors = 0;
        GK_TRY(gk_tensor_read_f32(saved, *changed, 1, rows, err));
        GK_TRY(gk_tensor_read_f32(own, *changed, 1, rows + length, err));
        for (int64_t i = 0; i < length; i++) {
            squares += (double)rows[i] * rows[i];
            errors += ((double)rows[i] - rows[length + i]) * ((double)rows[i] - rows[length + i]);
        }
        if (!(errors <= allowed * squares + 1e-12 * (double)length))
            return GK_OK;
    }
    *changed = -1;
    return GK_OK;
}

/* With an adapted embedding or output matrix PEFT saves the matrix too, and loads it in place of the base's. */
static gk_status check_saved_matrix(converter *c, const gk_tensor *saved, gk_role role, gk_error *err) {
    const gk_hparams *h = &c->config.hparams;
    const gk_tensor *own =
        role == GK_ROLE_OUTPUT ? gk_output_tensor(c->base) : gk_plan_find(c->base, gk_cstr(GK_EMBEDDING_NAME));
    if (saved->rank != 2 || saved->dim[0] != h->width || saved->dim[1] != h->vocab)
        return gk_fail(err, GK_ERR_UNSUPPORTED,
                       "%s: its %.*s is %s, but %s has %u tokens and a width of %u; if tokens were added in training, "
                       "merge it with PEFT's merge_and_unload, and convert that model",
                       c->plan->path, GK_STR_ARG(saved->name), gk_tensor_shape(saved).text, c->base->path, h->vocab,
                       h->width);
    if (!own || !gk_tensor_same_shape(own, saved)) {
        gk_plan_note(c->plan, "%.*s is taken for an unchanged copy of the base's, whose weights are not at hand",
                     GK_STR_ARG(saved->name));
        return GK_OK;
    }
    int64_t changed;
    float *rows = GK_NEW(&c->plan->arena, float, 2 * (size_t)h->width);
    GK_TRY(rows ? find_changed_row(saved, own, rows, &changed, err) : gk_fail_memory(err));
    if (changed < 0)
        return GK_OK;
    return gk_fail(err, GK_ERR_UNSUPPORTED,
                   "%s: its %.*s differs from that of %s for token %lld, and a GGUF adapter cannot replace a matrix; "
                   "check the base, or merge it with PEFT's merge_and_unload, and convert that model",
                   c->plan->path, GK_STR_ARG(saved->name), c->base->path, (long long)changed);
}

/* ---- Pairs */

/* Puts into B whatever the module's own scale has beyond GGUF's alpha / rank. */
static gk_status apply_scale(converter *c, update *u, gk_error *err) {
    double rank, alpha;
    GK_TRY(gk_peft_value(&c->peft, &c->peft.rank, u->module, &rank, err));
    GK_TRY(gk_peft_value(&c->peft, &c->peft.alpha, u->module, &alpha, err));
    if (u->a.rank != 2 || u->b.rank != 2 || rank < 1 || rank != (double)u->a.dim[1] || rank != (double)u->b.dim[0])
        return gk_fail(err, GK_ERR_FORMAT,
                       "%s: the factors of %.*s are %s and %s, but " GK_PEFT_CONFIG
                       " makes them matrices of rank %g; check that the two belong together",
                       c->plan->path, GK_STR_ARG(u->module), gk_tensor_shape(&u->a).text, gk_tensor_shape(&u->b).text,
                       rank);
    float wanted = (float)(c->peft.stabilized ? alpha * sqrt(rank) : alpha);
    return wanted == c->alpha ? GK_OK : gk_tensor_scale(&c->plan->arena, &u->b, wanted / c->alpha, err);
}

static gk_status collect(converter *c, const gk_tensor *tensor, const char **left_out, gk_error *err) {
    gk_plan *plan = c->plan;
    saved_name name = parse_name(tensor->name);
    gk_str weight = weight_name(c, name.module);
    gk_weight_part parts[2];
    const char *other = gk_config_other_part(&c->config, weight);
    size_t count = other ? 0 : gk_config_place(&c->config, weight, parts);
    int32_t partner = name.kind > FACTOR_B
                          ? -1
                          : gk_strmap_get(c->names, gk_arena_printf(&plan->arena, "%.*s%s", (int)name.stem,
                                                                    tensor->name.ptr, name.partner));
    GK_TRY(gk_arena_check(&plan->arena, err));
    if (other) {
        *left_out = other;
        return GK_OK;
    }
    if (name.kind == BASE_WEIGHT && count &&
        (parts->slot.role == GK_ROLE_TOKEN_EMBD || parts->slot.role == GK_ROLE_OUTPUT))
        return check_saved_matrix(c, tensor, parts->slot.role, err);
    if (name.kind > FACTOR_B || !tensor->type->decode || (count && !gk_role_takes_adapter(parts->slot.role)))
        return gk_fail(err, GK_ERR_UNSUPPORTED,
                       "%s: tensor %.*s is no LoRA factor that GGUF has a place for; merge the adapter with PEFT's "
                       "merge_and_unload, and convert that model",
                       plan->path, GK_STR_ARG(tensor->name));
    if (!count)
        return gk_fail(err, GK_ERR_FORMAT, "%s: it adapts %.*s, which %s, a %s model of %u layers, lacks" WRONG_BASE,
                       plan->path, GK_STR_ARG(name.module), c->base->path, c->family.arch, c->config.hparams.layers);
    if (partner < 0)
        return gk_fail(err, GK_ERR_FORMAT, "%s: %.*s lacks its partner; save the adapter again", plan->path,
                       GK_STR_ARG(tensor->name));
    for (size_t i = 0; name.kind == FACTOR_A && i < count; i++) {
        update *u = &c->updates[c->update_count++];
        *u = (update){name.module, *tensor, plan->tensors[partner], parts[i]};
        GK_TRY(apply_scale(c, u, err));
    }
    return GK_OK;
}

static gk_status repeat(gk_arena *arena, gk_tensor *tensor, size_t count, gk_error *err) {
    gk_tensor *copies = GK_NEW(arena, gk_tensor, count);
    for (size_t i = 0; copies && i < count; i++)
        copies[i] = *tensor;
    return copies ? gk_tensor_join(arena, copies, count, 2, tensor, err) : gk_fail_memory(err);
}

/* Latent attention has a matrix for each head, and they share A. Those for keys are transposed: (B A)ᵀ = Aᵀ Bᵀ. */
static gk_status cut_by_head(converter *c, update *u, gk_error *err) {
    gk_arena *arena = &c->plan->arena;
    gk_hparams thin = c->config.hparams;
    thin.latent.rank = (uint32_t)u->b.dim[0];
    GK_TRY(gk_view_cut(arena, &u->b, u->part.slot, 0, &thin, err));
    if (u->part.slot.role == GK_ROLE_ATTN_V_B)
        return repeat(arena, &u->a, thin.heads, err);
    gk_tensor shared = u->a;
    u->a = u->b;
    u->b = shared;
    GK_TRY(gk_tensor_transpose(arena, &u->b, err));
    return repeat(arena, &u->b, thin.heads, err);
}

static gk_status cut(converter *c, update *u, gk_error *err) {
    gk_role role = u->part.slot.role;
    if (role == GK_ROLE_ATTN_K_B || role == GK_ROLE_ATTN_V_B)
        return cut_by_head(c, u, err);
    if (role == GK_ROLE_TOKEN_EMBD)
        return gk_tensor_transpose(&c->plan->arena, &u->a, err);
    return gk_view_cut(&c->plan->arena, &u->b, u->part.slot, u->part.changes, &c->config.hparams, err);
}

/* `updates` are those of one matrix: one, or one for each expert. */
static gk_status stack(converter *c, update *updates, size_t count, gk_error *err) {
    bool experts = updates->part.expert >= 0, whole = count == (experts ? c->config.hparams.experts.count : 1);
    gk_tensor *factors = GK_NEW(&c->plan->arena, gk_tensor, 2 * count);
    if (!factors)
        return gk_fail_memory(err);
    for (size_t i = 0; i < count; i++) {
        whole &= !experts || (updates[i].part.expert == (int)i && updates[i].b.dim[0] == updates->b.dim[0]);
        factors[i] = updates[i].a;
        factors[count + i] = updates[i].b;
    }
    if (!whole)
        return gk_fail(err, GK_ERR_UNSUPPORTED,
                       "%.*s: a GGUF adapter has one pair for a matrix, or one of the same rank for every expert; "
                       "merge it with PEFT's merge_and_unload, and convert that model",
                       GK_STR_ARG(updates->module));
    if (!experts)
        return GK_OK;
    for (size_t i = 0; i < 2 * count; i++) /* Those that were scaled are F32 already. */
        GK_TRY(gk_tensor_cast(&c->plan->arena, &factors[i], GK_TYPE_F32, err));
    GK_TRY(gk_tensor_join(&c->plan->arena, factors, count, 2, &updates->a, err));
    return gk_tensor_join(&c->plan->arena, factors + count, count, 2, &updates->b, err);
}

static gk_status check_shape(const converter *c, const update *u, gk_error *err) {
    gk_tensor wanted = {.dim = {1, 1, 1, 1}};
    gk_slot slot = u->part.slot;
    const gk_hparams *h = &c->config.hparams;
    wanted.rank = gk_slot_shape(h, slot, wanted.dim);
    gk_tensor found = {.rank = u->b.rank, .dim = {u->a.dim[0], u->b.dim[1], u->b.dim[2], 1}};
    if (slot.role == GK_ROLE_TOKEN_EMBD)
        found.dim[0] = u->b.dim[1], found.dim[1] = u->a.dim[1];
    if (slot.role == GK_ROLE_ATTN_GATE && h->arch->output_gate == GK_GATE_SOFTPLUS)
        wanted.dim[1] = found.dim[1]; /* It has two forms. */
    if (wanted.rank && gk_tensor_same_shape(&found, &wanted))
        return GK_OK;
    return gk_fail(err, GK_ERR_FORMAT, "its update to %.*s is %s, but %s has %s there" WRONG_BASE,
                   GK_STR_ARG(u->module), gk_tensor_shape(&found).text, c->base->path,
                   wanted.rank ? gk_tensor_shape(&wanted).text : "nothing");
}

static gk_status add_pair(converter *c, update *u, size_t count, gk_error *err) {
    gk_arena *arena = &c->plan->arena;
    gk_slot slot = u->part.slot;
    GK_TRY(stack(c, u, count, err));
    GK_TRY(cut(c, u, err));
    GK_TRY(check_shape(c, u, err));
    GK_TRY(gk_view_adapt(arena, slot.role == GK_ROLE_SSM_OUT ? &u->a : &u->b, slot, &c->config, err));
    u->a.name = gk_factor_name(arena, gk_slot_name(arena, slot), true);
    u->b.name = gk_factor_name(arena, gk_slot_name(arena, slot), false);
    GK_TRY(gk_plan_add(c->plan, &u->a, err));
    return gk_plan_add(c->plan, &u->b, err);
}

static int matrix_order(const update *u) {
    return (u->part.slot.layer + 1) * GK_ROLE_COUNT + (int)u->part.slot.role;
}

static int compare_updates(const void *left, const void *right) {
    const update *a = left, *b = right;
    return matrix_order(a) != matrix_order(b) ? matrix_order(a) - matrix_order(b) : a->part.expert - b->part.expert;
}

static gk_status arrange(converter *c, gk_error *err) {
    gk_plan *plan = c->plan;
    const char *left_out = NULL;
    if (!(c->updates = GK_NEW(&plan->arena, update, 2 * plan->tensor_count)))
        return gk_fail_memory(err);
    GK_TRY(gk_plan_names(plan, &plan->arena, &c->names, err));
    for (size_t i = 0; i < plan->tensor_count; i++)
        GK_TRY(collect(c, &plan->tensors[i], &left_out, err));
    if (c->update_count == 0)
        return gk_fail(err, GK_ERR_FORMAT, "%s: it has no LoRA factors for the language model; save the adapter again",
                       plan->path);
    if (left_out)
        gk_plan_note(plan, "left out: what the adapter has for the %s", left_out);
    qsort(c->updates, c->update_count, sizeof *c->updates, compare_updates);
    plan->tensor_count = 0;
    for (size_t first = 0, end = 0; first < c->update_count; first = end) {
        while (end < c->update_count && matrix_order(&c->updates[end]) == matrix_order(&c->updates[first]))
            end++;
        GK_TRY(gk_error_within(err, add_pair(c, c->updates + first, end - first, err), plan->path));
    }
    return GK_OK;
}

static gk_status read_weights(gk_plan *plan, const char *folder, gk_error *err) {
    const char *file = gk_weights_named(plan->path) && !gk_path_is_folder(plan->path) ? plan->path : NULL;
    for (const char *const *name = gk_peft_weight_files; *name && !(file && gk_path_exists(file)); name++)
        file = gk_path_join(&plan->arena, folder, *name);
    GK_TRY(gk_arena_check(&plan->arena, err));
    if (!file || !gk_path_exists(file))
        return gk_fail(err, GK_ERR_IO, "%s: it has no %s or %s; download one into the same folder", folder,
                       gk_peft_weight_files[0], gk_peft_weight_files[1]);
    return gk_weights_read(plan, folder, file, false, &(gk_weight_shards){0}, err);
}

static gk_status build(converter *c, gk_error *err) {
    gk_plan *plan = c->plan;
    const char *folder = gk_peft_folder(&plan->arena, plan->path);
    if (!folder)
        return gk_fail_memory(err); /* The caller has found it once. */
    GK_TRY(gk_peft_config_read(plan, folder, &c->peft, err));
    GK_TRY(read_weights(plan, folder, err));
    GK_TRY(gk_hparams_read(c->base, &c->config.hparams, err));
    double query_factor = 1;
    gk_value_float(gk_meta_get(&c->base->meta, GK_KEY_QUERY_FACTOR), &query_factor);
    c->config.query_factor = (float)query_factor;
    c->config.draft_layers = c->config.hparams.draft_layers;
    c->config.multimodal = true;
    GK_TRY(choose_family(c, err));

    /* To GGUF an alpha of 0 means a scale of 1. */
    double alpha = c->peft.alpha.usual * (c->peft.stabilized ? sqrt(fabs(c->peft.rank.usual)) : 1);
    c->alpha = fabs(alpha) > 1e-9 ? (float)alpha : 1;
    gk_adapter_describe(&plan->meta, gk_arch_name(&c->base->meta), c->alpha);
    GK_TRY(arrange(c, err));
    GK_TRY(gk_cache_check_inputs(plan, 0, err));
    GK_TRY(gk_arena_check(&plan->arena, err));
    return c->base->tensor_count ? gk_check_adapter(plan, c->base, err) : GK_OK;
}

gk_status gk_peft_open(const char *path, const gk_plan *base, gk_plan **out, gk_error *err) {
    converter c = {.base = base};
    GK_TRY(gk_plan_create(path, &c.plan, err));
    gk_status status = build(&c, err);
    if (status == GK_OK)
        *out = c.plan;
    else
        gk_plan_free(c.plan);
    return status;
}
