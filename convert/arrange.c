/* From a checkpoint's tensors to a GGUF model's: renamed, joined across shards, reordered and completed. Nothing is
 * read here but what shows whether shards belong together, and an output matrix that may be a copy of the embedding. */
#include <stdlib.h>

#include "convert/config.h"
#include "convert/shards.h"
#include "format/limits.h"

/* A checkpoint's tensor, and what it becomes. */
typedef struct piece {
    gk_slot slot;
    const gk_tensor *tensor;
    size_t shard;
} piece;

static int slot_order(gk_slot slot) {
    return ((slot.layer + 1) * GK_ROLE_COUNT + (int)slot.role) * 2 + slot.bias;
}

/* Into the order of the model, with the slices of one tensor in the order of their shards. */
static int compare_pieces(const void *left, const void *right) {
    const piece *a = left, *b = right;
    int order = slot_order(a->slot) - slot_order(b->slot);
    return order ? order : (a->tensor > b->tensor) - (a->tensor < b->tensor);
}

static bool parse_name(const gk_config *config, gk_str name, gk_slot *slot) {
    /* transformers 5 gave GPT-NeoX's head the name that it has in the other models. */
    if (config->family->naming == &gk_neox_naming && gk_str_is(name, "lm_head.weight"))
        name = gk_cstr("embed_out.weight");
    return gk_naming_parse(config->family->naming, name, slot) && slot->layer < (int)config->hparams.layers;
}

static gk_status identify_tensor(const gk_config *config, const char *path, const gk_tensor *tensor, gk_slot *slot,
                                 gk_error *err) {
    if (!tensor->type->decode)
        return gk_fail(err, GK_ERR_UNSUPPORTED,
                       "%s: tensor %.*s has type %s, as in a quantized checkpoint; convert the original, in F32, F16 "
                       "or BF16",
                       path, GK_STR_ARG(tensor->name), tensor->type->name);
    if (!parse_name(config, tensor->name, slot))
        return gk_fail(err, GK_ERR_UNSUPPORTED,
                       "%s: tensor %.*s is no part of a %s language model of %u layers; check that %s belongs to these "
                       "weights",
                       path, GK_STR_ARG(tensor->name), config->family->model_type, config->hparams.layers,
                       gk_path_name(config->path));
    if (slot->bias && !(((config->biases & ~config->zero_biases) | config->optional_biases) >> slot->role & 1))
        return gk_fail(err, GK_ERR_FORMAT,
                       "%s: it has the bias %.*s, but the %s model of %s has none there; check model_type, and "
                       "attention_bias, mlp_bias or no_bias",
                       path, GK_STR_ARG(tensor->name), config->family->model_type, gk_path_name(config->path));
    return GK_OK;
}

static gk_status identify(const gk_config *config, gk_plan *plan, const gk_weight_shards *shards, piece **out,
                          size_t *count, gk_error *err) {
    const gk_tensor *tensors = gk_arena_copy(&plan->arena, plan->tensors, plan->tensor_count * sizeof *tensors);
    piece *pieces = *out = GK_NEW(&plan->arena, piece, plan->tensor_count);
    if (!tensors || !pieces)
        return gk_fail_memory(err);
    for (size_t shard = 0, i = 0; shard < shards->count; shard++)
        for (; i < shards->ends[shard]; i++) {
            if (gk_naming_is_buffer(tensors[i].name))
                continue;
            pieces[*count] = (piece){.tensor = &tensors[i], .shard = shard};
            GK_TRY(identify_tensor(config, shards->paths[shard], &tensors[i], &pieces[(*count)++].slot, err));
        }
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

/* Meta's shards each hold all of a vector, and a slice of a matrix along one axis or the other. */
static gk_status join(const gk_config *config, gk_plan *plan, const gk_weight_shards *shards, const piece *pieces,
                      size_t count, gk_tensor *out, gk_error *err) {
    *out = *pieces->tensor;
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
    /* One that has no place in the model is refused by name once all are added. */
    if (wanted.rank == 0 || (wanted.rank == tensor->rank && gk_tensor_same_shape(tensor, &wanted)))
        return GK_OK;
    return gk_fail(err, GK_ERR_FORMAT, "%s: tensor %.*s is %s, but %s makes it %s; check that the two belong together",
                   plan->path, GK_STR_ARG(tensor->name), gk_tensor_shape(tensor).text, gk_path_name(config->path),
                   gk_tensor_shape(&wanted).text);
}

static gk_status add(gk_plan *plan, gk_slot slot, gk_tensor tensor, gk_error *err) {
    tensor.name = gk_slot_name(&plan->arena, slot);
    if ((tensor.rank == 1 || slot.role == GK_ROLE_POSITION_EMBD) && !gk_type_is(tensor.type, GK_TYPE_F32))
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
    GK_TRY(check_shape(config, plan, slot, &tensor, err));
    GK_TRY(gk_tensor_reorder(&plan->arena, &tensor, slot.role, config->family->layout, &config->hparams, err));
    GK_TRY(add(plan, slot, tensor, err));

    if (!slot.bias && config->zero_biases & 1u << slot.role)
        return add_vector(config, plan, (gk_slot){slot.role, slot.layer, true}, NULL, err);
    return GK_OK;
}

/* Some of these biases are optional in GGUF, so a missing one would pass unnoticed. */
static gk_status check_biases(const gk_config *config, const gk_plan *plan, gk_error *err) {
    uint32_t wanted = config->biases & ~config->hparams.arch->biases;
    for (size_t i = 0; i < plan->tensor_count; i++) {
        gk_slot slot, next;
        if (!gk_slot_parse(plan->tensors[i].name, &slot) || slot.bias || !(wanted & 1u << slot.role))
            continue;
        if (i + 1 == plan->tensor_count || !gk_slot_parse(plan->tensors[i + 1].name, &next) ||
            slot_order(next) != slot_order(slot) + 1)
            return gk_fail(err, GK_ERR_FORMAT, "%s: the bias of %s in layer %d is missing; download the model again",
                           plan->path, config->family->naming->roles[slot.role], slot.layer);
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
    if (config->rope_freqs)
        GK_TRY(add_vector(config, plan, (gk_slot){GK_ROLE_ROPE_FREQS}, config->rope_freqs, err));
    for (size_t first = 0, end = 0; first < count; first = end) {
        while (end < count && slot_order(pieces[end].slot) == slot_order(pieces[first].slot))
            end++;
        GK_TRY(add_pieces(config, plan, shards, pieces + first, end - first, err));
    }
    GK_TRY(tie(config, plan, err));
    GK_TRY(check_biases(config, plan, err));
    return gk_arch_check_tensors(plan, &config->hparams, err);
}
