/* From a checkpoint's tensors to a GGUF model's: renamed, joined across shards, reordered and completed. Nothing is
 * read here but an output matrix that may be a copy of the embedding. */
#include <stdlib.h>

#include "convert/config.h"
#include "format/limits.h"

/* A checkpoint's tensor, and what it becomes. */
typedef struct piece {
    gk_slot slot;
    const gk_tensor *tensor;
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

static gk_status identify(const gk_config *config, gk_plan *plan, piece **out, size_t *count, gk_error *err) {
    const gk_tensor *tensors = gk_arena_copy(&plan->arena, plan->tensors, plan->tensor_count * sizeof *tensors);
    piece *pieces = *out = GK_NEW(&plan->arena, piece, plan->tensor_count);
    if (!tensors || !pieces)
        return gk_fail_memory(err);
    for (const gk_tensor *tensor = tensors; tensor < tensors + plan->tensor_count; tensor++) {
        gk_slot slot;
        if (gk_naming_is_buffer(tensor->name))
            continue;
        if (!tensor->type->decode)
            return gk_fail(err, GK_ERR_UNSUPPORTED,
                           "%s: tensor %.*s has type %s, as in a quantized checkpoint; convert the original, in F32, "
                           "F16 or BF16",
                           plan->path, GK_STR_ARG(tensor->name), tensor->type->name);
        if (!gk_naming_parse(config->family->naming, tensor->name, &slot) || slot.layer >= (int)config->hparams.layers)
            return gk_fail(err, GK_ERR_UNSUPPORTED,
                           "%s: tensor %.*s is no part of a %s language model of %u layers; check that %s belongs to "
                           "these weights",
                           plan->path, GK_STR_ARG(tensor->name), config->family->model_type, config->hparams.layers,
                           gk_path_name(config->path));
        pieces[(*count)++] = (piece){slot, tensor};
    }
    qsort(pieces, *count, sizeof *pieces, compare_pieces);
    return GK_OK;
}

/* Meta's shards each hold all of a vector, and a slice of a matrix along one axis or the other. */
static gk_status join(const gk_config *config, gk_plan *plan, const piece *pieces, size_t count, gk_tensor *out,
                      gk_error *err) {
    *out = *pieces->tensor;
    if (config->family != &gk_meta_family)
        return count == 1 ? GK_OK
                          : gk_fail(err, GK_ERR_FORMAT, "%s: tensor %.*s occurs twice; do not mix shards of two models",
                                    plan->path, GK_STR_ARG(out->name));
    if (out->rank == 1)
        return GK_OK;
    int64_t dim[2];
    gk_slot_shape(&config->hparams, pieces->slot, dim);
    int axis = out->dim[0] == dim[0] ? 1 : 0;
    int64_t slice = out->dim[axis];
    if (slice > 0 && dim[axis] % slice == 0 && dim[axis] / slice > (int64_t)count)
        return gk_fail(err, GK_ERR_FORMAT,
                       "%s: its tensors are cut into %d shards, but consolidated.%02zu.pth is missing; download it "
                       "into the same folder",
                       plan->path, (int)(dim[axis] / slice), count);
    if (count == 1)
        return GK_OK;
    gk_tensor *slices = GK_NEW(&plan->arena, gk_tensor, count);
    if (!slices)
        return gk_fail_memory(err);
    for (size_t i = 0; i < count; i++)
        slices[i] = *pieces[i].tensor;
    return gk_error_within(err, gk_tensor_join(&plan->arena, slices, count, axis, out, err), plan->path);
}

static gk_status check_shape(const gk_config *config, gk_plan *plan, gk_slot slot, const gk_tensor *tensor,
                             gk_error *err) {
    gk_tensor wanted = {.dim = {1, 1, 1, 1}};
    wanted.rank = gk_slot_shape(&config->hparams, slot, wanted.dim);
    if (wanted.rank == tensor->rank && gk_tensor_same_shape(tensor, &wanted))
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

static gk_status add_pieces(gk_config *config, gk_plan *plan, const piece *pieces, size_t count, gk_error *err) {
    gk_slot slot = pieces->slot;
    gk_tensor tensor;
    GK_TRY(join(config, plan, pieces, count, &tensor, err));
    if (config->family->transposed && slot.layer >= 0 && tensor.rank == 2)
        GK_TRY(gk_tensor_transpose(&plan->arena, &tensor, err));
    if (!config->hparams.vocab && (slot.role == GK_ROLE_TOKEN_EMBD || slot.role == GK_ROLE_OUTPUT))
        config->hparams.vocab = (uint32_t)GK_MIN(tensor.dim[1], GK_MAX_TOKENS);
    GK_TRY(check_shape(config, plan, slot, &tensor, err));
    GK_TRY(gk_tensor_reorder(&plan->arena, &tensor, slot.role, config->family->layout, &config->hparams, err));
    GK_TRY(add(plan, slot, tensor, err));

    if (config->unbiased && !slot.bias && config->biases & 1u << slot.role)
        return add_vector(config, plan, (gk_slot){slot.role, slot.layer, true}, NULL, err);
    return GK_OK;
}

/* Some of these biases are optional in GGUF, so a missing one would pass unnoticed. */
static gk_status check_biases(const gk_config *config, const gk_plan *plan, gk_error *err) {
    for (size_t i = 0; i < plan->tensor_count; i++) {
        gk_slot slot, next;
        if (!gk_slot_parse(plan->tensors[i].name, &slot) || slot.bias || !(config->biases & 1u << slot.role))
            continue;
        if (i + 1 == plan->tensor_count || !gk_slot_parse(plan->tensors[i + 1].name, &next) ||
            slot_order(next) != slot_order(slot) + 1)
            return gk_fail(err, GK_ERR_FORMAT, "%s: the bias of %s in layer %d is missing; download the model again",
                           plan->path, config->family->naming->roles[slot.role], slot.layer);
    }
    return GK_OK;
}

static gk_status compare(gk_arena *arena, const gk_tensor *a, const gk_tensor *b, bool *same, gk_error *err) {
    *same = a->type == b->type;
    if (a->read == b->read && a->state == b->state && a->source == b->source && a->offset == b->offset)
        return GK_OK;
    size_t size = gk_tensor_row_bytes(a);
    void *left = gk_arena_alloc(arena, size, 1), *right = gk_arena_alloc(arena, size, 1);
    if (!left || !right)
        return gk_fail_memory(err);
    for (int64_t row = 0; *same && row < a->dim[1]; row++) {
        GK_TRY(gk_tensor_read(a, row, 1, left, err));
        GK_TRY(gk_tensor_read(b, row, 1, right, err));
        *same = memcmp(left, right, size) == 0;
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
    if (config->hparams.arch->optional_weights & 1u << GK_ROLE_OUTPUT)
        GK_TRY(compare(&plan->arena, embedding, output, &same, err));
    if (same)
        memmove(output, output + 1, (size_t)(plan->tensors + --plan->tensor_count - output) * sizeof *output);
    return GK_OK;
}

gk_status gk_config_arrange(gk_config *config, gk_plan *plan, gk_error *err) {
    piece *pieces;
    size_t count = 0;
    GK_TRY(identify(config, plan, &pieces, &count, err));
    plan->tensor_count = 0;
    if (config->rope_freqs)
        GK_TRY(add_vector(config, plan, (gk_slot){GK_ROLE_ROPE_FREQS}, config->rope_freqs, err));
    for (size_t first = 0, end = 0; first < count; first = end) {
        while (end < count && slot_order(pieces[end].slot) == slot_order(pieces[first].slot))
            end++;
        GK_TRY(add_pieces(config, plan, pieces + first, end - first, err));
    }
    GK_TRY(tie(config, plan, err));
    GK_TRY(check_biases(config, plan, err));
    return gk_arch_check_tensors(plan, &config->hparams, err);
}
