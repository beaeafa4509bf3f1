/* From a checkpoint's tensors to a GGUF model's: renamed, joined across shards, reordered and completed. Nothing is
 * read here but what shows whether shards belong together, and an output matrix that may be a copy of the embedding. */
#include <stdlib.h>

#include "convert/config.h"
#include "convert/shards.h"
#include "convert/views.h"
#include "format/limits.h"

/* A checkpoint's tensor, and what it becomes. */
typedef struct piece {
    gk_slot slot;
    const gk_tensor *tensor;
    size_t shard;
    int expert; /* -1 unless it is one of a stack. */
    unsigned changes;
} piece;

static int slot_order(gk_slot slot) {
    return ((slot.layer + 1) * GK_ROLE_COUNT + (int)slot.role) * 3 + slot.bias + 2 * slot.scale;
}

/* Into the order of the model, with the slices of one tensor in the order of their shards. */
static int compare_pieces(const void *left, const void *right) {
    const piece *a = left, *b = right;
    int order = slot_order(a->slot) - slot_order(b->slot);
    order = order ? order : a->expert - b->expert;
    return order ? order : (a->tensor > b->tensor) - (a->tensor < b->tensor);
}

static bool skip(gk_str *text, const char *prefix) {
    if (!gk_str_starts(*text, prefix))
        return false;
    *text = (gk_str){text->ptr + strlen(prefix), text->len - strlen(prefix)};
    return true;
}

static bool matches(const gk_tensor_rule *rule, gk_str name, piece *p) {
    p->expert = -1;
    for (const char *c = rule->name; *c; c++) {
        for (; *c == '#' && name.len && *name.ptr >= '0' && *name.ptr <= '9' && p->expert < INT16_MAX;
             name.ptr++, name.len--)
            p->expert = GK_MAX(p->expert, 0) * 10 + (*name.ptr - '0');
        if (*c == '#' ? p->expert < 0 : !skip(&name, (char[]){*c, 0}))
            return false;
    }
    p->changes = rule->changes;
    p->slot.role = rule->role;
    p->slot.scale = rule->changes & GK_SIDE_SCALE;
    p->slot.bias = gk_family_lists(".bias _bias .beta", name);
    return (rule->role >= GK_ROLE_ATTN_NORM) == (p->slot.layer >= 0) &&
           (p->slot.bias || !name.len || gk_family_lists(".weight .gamma", name));
}

/* The name that a tensor would have in a checkpoint of the language model alone. */
static gk_str inner_name(const gk_config *config, gk_str name) {
    /* transformers 5 gave GPT-NeoX's head the name that it has in the other models. */
    if (config->family->naming == &gk_neox_naming && gk_str_is(name, "lm_head.weight"))
        return gk_cstr("embed_out.weight");
    /* In memory, and so in adapters, it also calls Nemotron's backbone what it calls the others. */
    if (strcmp(config->family->naming->prefix, "backbone.") == 0)
        skip(&name, "model.");
    if (config->multimodal && !skip(&name, "model.language_model."))
        skip(&name, "language_model.");
    return name;
}

/* Fills in a piece for each part of the tensor, of which there are at most two, and returns how many. */
static size_t parse_name(const gk_config *config, piece whole, piece *out) {
    const gk_checkpoint_family *family = config->family;
    gk_str name = inner_name(config, whole.tensor->name), rest = name;
    whole.slot.layer = gk_naming_layer(family->naming, &rest);
    size_t count = 0;
    if (whole.slot.layer >= (int)config->hparams.layers)
        return 0;
    for (size_t i = 0; !count && i < GK_COUNT(family->tensors); i++)
        for (const gk_tensor_rule *rule = family->tensors[i]; rule && rule->name && count < 2; rule++) {
            piece part = whole;
            if (!matches(rule, rest, &part))
                continue;
            /* Without other experts, a shared one is a plain feed-forward. */
            if (!config->hparams.experts.count && rule->role >= GK_ROLE_FFN_GATE_SHEXP &&
                rule->role <= GK_ROLE_FFN_DOWN_SHEXP)
                part.slot.role -= GK_ROLE_FFN_GATE_SHEXP - GK_ROLE_FFN_GATE;
            out[count++] = part;
        }
    if (count)
        return count;
    *out = whole;
    return gk_naming_parse(family->naming, name, &out->slot);
}

size_t gk_config_place(const gk_config *config, gk_str name, gk_weight_part parts[2]) {
    piece pieces[2];
    size_t count = parse_name(config, (piece){.tensor = &(gk_tensor){.name = name}, .expert = -1}, pieces);
    for (size_t i = 0; i < count; i++)
        parts[i] = (gk_weight_part){pieces[i].slot, pieces[i].expert, pieces[i].changes};
    return count;
}

const char *gk_config_other_part(const gk_config *config, gk_str name) {
    name = inner_name(config, name);
    int layer = gk_naming_layer(config->family->naming, &name) - (int)config->hparams.layers;
    gk_str first = {name.ptr, strcspn(name.ptr, "._")};
    if (layer >= 0)
        return layer < (int)config->draft_layers ? "layers for speculative decoding" : NULL;
    if (gk_str_starts(name, "mtp."))
        return "layers for speculative decoding";
    if (config->hparams.arch->encoder && gk_family_lists("pooler cls", first))
        return "heads for pretraining";
    bool senses = gk_family_lists("visual vision audio", first) || gk_str_starts(name, "multi_modal_projector.") ||
                  gk_str_starts(name, "embed_vision.") || gk_str_starts(name, "embed_audio.");
    return config->multimodal && senses ? "parts for images and sound" : NULL;
}

static gk_status identify_tensor(const gk_config *config, const char *path, piece whole, piece *out, size_t *count,
                                 gk_error *err) {
    const gk_tensor *tensor = whole.tensor;
    const gk_slot *slot = &out->slot;
    size_t parts = parse_name(config, whole, out);
    *count += parts;
    if (!tensor->type->decode)
        return gk_fail(err, GK_ERR_UNSUPPORTED,
                       "%s: tensor %.*s has type %s, as in a quantized checkpoint; convert the original, in F32, F16 "
                       "or BF16",
                       path, GK_STR_ARG(tensor->name), tensor->type->name);
    if (!parts && config->hparams.arch->encoder && gk_str_starts(tensor->name, "classifier."))
        return gk_fail(
            err, GK_ERR_UNSUPPORTED,
            "%s: it has the head of a classifier or reranker, and ggkit runs encoders only to embed; convert "
            "an embedding model",
            path);
    if (!parts)
        return gk_fail(err, GK_ERR_UNSUPPORTED,
                       "%s: tensor %.*s is no part of a %s language model of %u layers; check that %s belongs to these "
                       "weights",
                       path, GK_STR_ARG(tensor->name), config->family->model_type, config->hparams.layers,
                       gk_path_name(config->path));
    gk_roles biases = (config->biases & ~config->zero_biases) | config->optional_biases;
    if (slot->bias && !(slot->role == GK_ROLE_SSM_CONV1D ? config->conv_bias : (biases & GK_ROLE_BIT(slot->role)) != 0))
        return gk_fail(err, GK_ERR_FORMAT,
                       "%s: it has the bias %.*s, but the %s model of %s has none there; check model_type, and "
                       "attention_bias, mlp_bias or no_bias",
                       path, GK_STR_ARG(tensor->name), config->family->model_type, gk_path_name(config->path));
    return GK_OK;
}

static gk_status identify(const gk_config *config, gk_plan *plan, const gk_weight_shards *shards, piece **out,
                          size_t *count, gk_error *err) {
    gk_tensor *tensors = gk_arena_copy(&plan->arena, plan->tensors, plan->tensor_count * sizeof *tensors);
    piece *pieces = *out = GK_NEW(&plan->arena, piece, 2 * plan->tensor_count);
    if (!tensors || !pieces)
        return gk_fail_memory(err);
    GK_TRY(gk_error_within(err, gk_view_unpack(&plan->arena, tensors, plan->tensor_count, config, err), plan->path));
    const char *left_out = "";
    for (size_t shard = 0, i = 0; shard < shards->count; shard++)
        for (; i < shards->ends[shard]; i++) {
            if ((config->packing && !tensors[i].name.len) || gk_naming_is_buffer(tensors[i].name))
                continue;
            const char *part = gk_config_other_part(config, tensors[i].name);
            piece whole = {.tensor = &tensors[i], .shard = shard, .expert = -1};
            if (!part) {
                GK_TRY(identify_tensor(config, shards->paths[shard], whole, pieces + *count, count, err));
            } else if (!strstr(left_out, part)) {
                left_out = gk_arena_printf(&plan->arena, "%s%s%s", left_out, *left_out ? "; " : "", part).ptr;
            }
        }
    if (*left_out)
        gk_plan_note(plan, "left out: the checkpoint's %s", left_out);
    qsort(pieces, *count, sizeof *pieces, compare_pieces);
    return GK_OK;
}

/* A tensor is in each of Meta's shards once, and otherwise in one shard. */
static gk_status check_places(const gk_weight_shards *shards, const piece *pieces, size_t count, gk_error *err) {
    for (size_t i = 1; i < count; i++)
        if (!shards->sliced || pieces[i].shard == pieces[i - 1].shard)
            return gk_fail(err, GK_ERR_FORMAT, "%s: its tensor %.*s repeats %.*s of %s; remove one of the two",
                           shards->paths[pieces[i].shard], GK_STR_ARG(pieces[i].tensor->name),
                           GK_STR_ARG(pieces[i - 1].tensor->name), gk_path_name(shards->paths[pieces[i - 1].shard]));
    if (!shards->sliced || count == shards->count)
        return GK_OK;
    size_t without = 0;
    while (without < count && pieces[without].shard == without)
        without++;
    bool extra = 2 * count < shards->count;
    return gk_fail(err, GK_ERR_FORMAT, "%s: it %s tensor %.*s, unlike %s; download the shards of one model",
                   shards->paths[extra ? pieces->shard : without], extra ? "has" : "lacks",
                   GK_STR_ARG(pieces->tensor->name), gk_path_name(shards->paths[extra ? without : pieces->shard]));
}

static gk_status stack(const gk_config *config, gk_plan *plan, const gk_weight_shards *shards, const piece *pieces,
                       size_t count, gk_tensor *out, gk_error *err) {
    gk_tensor *experts = GK_NEW(&plan->arena, gk_tensor, count);
    if (!experts)
        return gk_fail_memory(err);
    size_t found = 0;
    for (; found < count && pieces[found].expert == (int)found; found++)
        experts[found] = *pieces[found].tensor;
    if (found && found < count && pieces[found].expert < (int)found)
        GK_TRY(check_places(shards, pieces + found - 1, 2, err));
    if (found < count || found < config->hparams.experts.count)
        return gk_fail(err, GK_ERR_FORMAT, "%s: expert %zu of %s in layer %d is missing; download the model again",
                       plan->path, found, gk_role_name(pieces->slot.role), pieces->slot.layer);
    return gk_error_within(err, gk_tensor_join(&plan->arena, experts, count, 2, out, err), plan->path);
}

/* Meta's shards each hold all of a vector, and a slice of a matrix along one axis or the other. */
static gk_status join(const gk_config *config, gk_plan *plan, const gk_weight_shards *shards, const piece *pieces,
                      size_t count, gk_tensor *out, gk_error *err) {
    *out = *pieces->tensor;
    if (pieces->expert >= 0)
        return stack(config, plan, shards, pieces, count, out, err);
    GK_TRY(check_places(shards, pieces, count, err));
    if (!shards->sliced)
        return GK_OK;
    gk_tensor *slices = GK_NEW(&plan->arena, gk_tensor, count);
    if (!slices)
        return gk_fail_memory(err);
    for (size_t i = 0; i < count; i++)
        slices[i] = *pieces[i].tensor;
    bool shared_heads = pieces->slot.role == GK_ROLE_ATTN_K || pieces->slot.role == GK_ROLE_ATTN_V;
    GK_TRY(gk_shards_check(slices, shards->paths, count, shared_heads, err));
    if (out->rank == 1)
        return GK_OK;
    int64_t dim[3];
    gk_slot_shape(&config->hparams, pieces->slot, dim);
    int axis = out->dim[0] == dim[0] ? 1 : 0;
    int64_t slice = out->dim[axis];
    if (slice > 0 && dim[axis] % slice == 0 && dim[axis] / slice > (int64_t)count)
        return gk_fail(err, GK_ERR_FORMAT,
                       "%s: its tensors are cut into %d shards, but consolidated.%02zu.pth is missing; download it "
                       "into the same folder",
                       plan->path, (int)(dim[axis] / slice), count);
    return gk_error_within(err, gk_tensor_join(&plan->arena, slices, count, axis, out, err), plan->path);
}

static gk_status check_shape(const gk_config *config, gk_plan *plan, gk_slot slot, const gk_tensor *tensor,
                             gk_error *err) {
    gk_tensor wanted = {.dim = {1, 1, 1, 1}};
    wanted.rank = gk_slot_shape(&config->hparams, slot, wanted.dim);
    if (slot.role == GK_ROLE_ATTN_GATE && config->hparams.arch->output_gate == GK_GATE_SOFTPLUS)
        return GK_OK; /* It has two forms, which the last check knows. */
    /* One that has no place in the model is refused by name once all are added. */
    if (wanted.rank == 0 || (wanted.rank == tensor->rank && gk_tensor_same_shape(tensor, &wanted)))
        return GK_OK;
    return gk_fail(err, GK_ERR_FORMAT, "%s: tensor %.*s is %s, but %s makes it %s; check that the two belong together",
                   plan->path, GK_STR_ARG(tensor->name), gk_tensor_shape(tensor).text, gk_path_name(config->path),
                   gk_tensor_shape(&wanted).text);
}

/* What is not multiplied as a matrix, or chooses experts. */
static bool stays_f32(gk_slot slot, const gk_tensor *tensor) {
    gk_role role = slot.role;
    return tensor->rank == 1 || slot.bias || role == GK_ROLE_POSITION_EMBD || role == GK_ROLE_TOKEN_TYPES ||
           role == GK_ROLE_FFN_GATE_INP || role == GK_ROLE_FFN_GATE_INP_SHEXP || role == GK_ROLE_SHORTCONV_CONV ||
           (role >= GK_ROLE_SSM_CONV1D && role <= GK_ROLE_SSM_NORM);
}

static gk_status add(gk_plan *plan, gk_slot slot, gk_tensor tensor, gk_error *err) {
    tensor.name = gk_slot_name(&plan->arena, slot);
    if (stays_f32(slot, &tensor))
        GK_TRY(gk_tensor_cast(&plan->arena, &tensor, GK_TYPE_F32, err));
    return gk_plan_add(plan, &tensor, err);
}

static gk_status add_vector(const gk_config *config, gk_plan *plan, gk_slot slot, const float *values, gk_error *err) {
    gk_tensor tensor = {.type = gk_type_by_id(GK_TYPE_F32), .rank = 1, .dim = {1, 1, 1, 1}};
    gk_slot_shape(&config->hparams, slot, tensor.dim);
    tensor.state = values ? values : GK_NEW(&plan->arena, float, (size_t)tensor.dim[0]);
    return tensor.state ? add(plan, slot, tensor, err) : gk_fail_memory(err);
}

static gk_status add_pieces(gk_config *config, gk_plan *plan, const gk_weight_shards *shards, const piece *pieces,
                            size_t count, gk_error *err) {
    gk_slot slot = pieces->slot;
    gk_tensor tensor;
    GK_TRY(join(config, plan, shards, pieces, count, &tensor, err));
    if (config->family->transposed && slot.layer >= 0 && tensor.rank == 2)
        GK_TRY(gk_tensor_transpose(&plan->arena, &tensor, err));
    if (!config->hparams.vocab && (slot.role == GK_ROLE_TOKEN_EMBD || slot.role == GK_ROLE_OUTPUT))
        config->hparams.vocab = (uint32_t)GK_MIN(tensor.dim[1], GK_MAX_TOKENS);
    gk_status cut = gk_view_cut(&plan->arena, &tensor, slot, pieces->changes, &config->hparams, err);
    GK_TRY(gk_error_within(err, cut, plan->path));
    GK_TRY(check_shape(config, plan, slot, &tensor, err));
    GK_TRY(gk_view_adapt(&plan->arena, &tensor, slot, config, err));
    GK_TRY(add(plan, slot, tensor, err));

    if (!slot.bias && config->zero_biases & GK_ROLE_BIT(slot.role))
        return add_vector(config, plan, (gk_slot){slot.role, slot.layer, true}, NULL, err);
    return GK_OK;
}

/* Some of these biases are optional in GGUF, so a missing one would pass unnoticed. */
static gk_status check_biases(const gk_config *config, const gk_plan *plan, gk_error *err) {
    gk_roles wanted = config->biases & ~config->hparams.arch->biases;
    for (size_t i = 0; i < plan->tensor_count; i++) {
        gk_slot slot, next;
        if (!gk_slot_parse(plan->tensors[i].name, &slot) || slot.bias || !(wanted & GK_ROLE_BIT(slot.role)))
            continue;
        if (i + 1 == plan->tensor_count || !gk_slot_parse(plan->tensors[i + 1].name, &next) ||
            slot_order(next) != slot_order(slot) + 1)
            return gk_fail(err, GK_ERR_FORMAT, "%s: the bias of %s in layer %d is missing; download the model again",
                           plan->path, config->family->naming->roles[slot.role], slot.layer);
    }
    return GK_OK;
}

/* Whether the config calls for a tensor that GGUF leaves optional: 1 if so, 0 if it rules it out, -1 if neither. */
static int demand(const gk_config *config, gk_slot slot) {
    const gk_hparams *h = &config->hparams;
    if (slot.role == GK_ROLE_SSM_CONV1D)
        return config->conv_bias ? 1 : -1;
    if (slot.role == GK_ROLE_ATTN_V && h->arch->value_norm) {
        gk_layer layer = gk_layer_at(h, slot.layer);
        return layer.cache_layer != slot.layer ? -1 : layer.window || !config->values_are_keys;
    }
    if (slot.role == GK_ROLE_FFN_DOWN_EXPS)
        return h->arch->experts.beside_dense ? 1 : -1;
    return config->needed & GK_ROLE_BIT(slot.role) ? 1 : config->unwanted & GK_ROLE_BIT(slot.role) ? 0 : -1;
}

static gk_status check_optional(const gk_config *config, gk_plan *plan, gk_error *err) {
    for (int layer = -1; layer < (int)config->hparams.layers; layer++)
        for (gk_role role = layer < 0 ? 0 : GK_ROLE_ATTN_NORM; role < (layer < 0 ? GK_ROLE_ATTN_NORM : GK_ROLE_COUNT);
             role++) {
            gk_slot slot = {role, layer, .bias = role == GK_ROLE_SSM_CONV1D, .scale = role == GK_ROLE_FFN_DOWN_EXPS};
            int64_t dim[3];
            int wanted = demand(config, slot);
            if (wanted < 0 || !gk_slot_shape(&config->hparams, slot, dim))
                continue;
            gk_str name = gk_slot_name(&plan->arena, slot);
            if (wanted != (gk_plan_find(plan, name) != NULL))
                return gk_fail(err, GK_ERR_FORMAT,
                               "%s: it %s tensor for %s, unlike the model of %s; check that the two belong together",
                               plan->path, wanted ? "has no" : "has a", name.ptr, gk_path_name(config->path));
        }
    return GK_OK;
}

/* The tensors that come from the config. */
static gk_status add_settings(const gk_config *config, gk_plan *plan, gk_error *err) {
    const gk_hparams *h = &config->hparams;
    if (config->rope_freqs)
        GK_TRY(add_vector(config, plan, (gk_slot){GK_ROLE_ROPE_FREQS}, config->rope_freqs, err));
    if (config->long_factors) {
        GK_TRY(add_vector(config, plan, (gk_slot){GK_ROLE_ROPE_FACTORS_LONG}, config->long_factors, err));
        GK_TRY(add_vector(config, plan, (gk_slot){GK_ROLE_ROPE_FACTORS_SHORT}, config->short_factors, err));
    }
    if (!config->family->gainless_qk_norm)
        return GK_OK;
    float *gains = GK_NEW(&plan->arena, float, 2 * (size_t)h->head_size);
    GK_TRY(gk_arena_check(&plan->arena, err));
    for (uint32_t i = 0; i < 2 * h->head_size; i++)
        gains[i] = i < h->head_size ? config->query_factor : 1;
    for (int layer = 0; layer < (int)h->layers; layer++) {
        GK_TRY(add_vector(config, plan, (gk_slot){GK_ROLE_ATTN_Q_NORM, layer}, gains, err));
        GK_TRY(add_vector(config, plan, (gk_slot){GK_ROLE_ATTN_K_NORM, layer}, gains + h->head_size, err));
    }
    return GK_OK;
}

static gk_tensor *find(gk_plan *plan, gk_role role) {
    return gk_plan_find(plan, gk_slot_name(&plan->arena, (gk_slot){role}));
}

/* A checkpoint may store a tied matrix under either name or both. GGUF stores it once where it can. */
static gk_status tie(const gk_config *config, gk_plan *plan, gk_error *err) {
    gk_tensor *embedding = find(plan, GK_ROLE_TOKEN_EMBD), *output = find(plan, GK_ROLE_OUTPUT);
    if (!embedding || !output) {
        gk_role absent = embedding ? GK_ROLE_OUTPUT : GK_ROLE_TOKEN_EMBD;
        if (!config->tied || (!embedding && !output))
            return gk_fail(
                err, GK_ERR_FORMAT,
                "%s: %s.weight is missing, and is not tied to another matrix; convert the whole language model",
                plan->path, config->family->naming->roles[absent]);
        GK_TRY(add(plan, (gk_slot){absent}, embedding ? *embedding : *output, err));
        embedding = find(plan, GK_ROLE_TOKEN_EMBD);
        output = find(plan, GK_ROLE_OUTPUT);
        GK_TRY(gk_arena_check(&plan->arena, err));
    }
    bool same = false;
    if (!config->hparams.arch->untied)
        GK_TRY(gk_tensors_equal(embedding, output, &same, err));
    if (same)
        memmove(output, output + 1, (size_t)(plan->tensors + --plan->tensor_count - output) * sizeof *output);
    return GK_OK;
}

gk_status gk_config_arrange(gk_config *config, gk_plan *plan, const gk_weight_shards *shards, gk_error *err) {
    piece *pieces;
    size_t count = 0;
    GK_TRY(identify(config, plan, shards, &pieces, &count, err));
    plan->tensor_count = 0;
    GK_TRY(add_settings(config, plan, err));
    for (size_t first = 0, end = 0; first < count; first = end) {
        while (end < count && slot_order(pieces[end].slot) == slot_order(pieces[first].slot))
            end++;
        GK_TRY(add_pieces(config, plan, shards, pieces + first, end - first, err));
    }
    if (!config->hparams.arch->encoder)
        GK_TRY(tie(config, plan, err));
    GK_TRY(check_biases(config, plan, err));
    GK_TRY(gk_arch_check_tensors(plan, &config->hparams, err));
    return check_optional(config, plan, err);
}
