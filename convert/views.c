/* Cutting, regrouping and recomputing tensors. */
#include "convert/views.h"

#include <math.h>
#include <stdlib.h>

static gk_status misshapen(const gk_tensor *tensor, gk_error *err) {
    return gk_fail(err, GK_ERR_FORMAT,
                   "tensor %.*s is %s, which does not suit the config; check that the two belong together",
                   GK_STR_ARG(tensor->name), gk_tensor_shape(tensor).text);
}

/* ---- The same weights in another shape */

static gk_status read_run(const gk_tensor *tensor, int64_t row, int64_t count, void *dst, gk_error *err) {
    const gk_wrapped *wrapped = tensor->state;
    const gk_tensor *inner = &wrapped->inner;
    int64_t length = inner->dim[0], start = *(const int64_t *)wrapped->extra + row * tensor->dim[0];
    if (length == tensor->dim[0] && start % length == 0)
        return gk_tensor_read(inner, start / length, count, dst, err);
    int64_t weights = count * tensor->dim[0], rows = (start % length + weights + length - 1) / length;
    size_t size = tensor->type->block_bytes;
    char *buffer = malloc((size_t)(rows * length) * size + 1);
    gk_status status = buffer ? gk_tensor_read(inner, start / length, rows, buffer, err) : gk_fail_memory(err);
    if (status == GK_OK)
        memcpy(dst, buffer + (size_t)(start % length) * size, (size_t)weights * size);
    free(buffer);
    return status;
}

/* The weights from `start` on, which must be enough for the shape. */
static gk_status reshape(gk_arena *arena, gk_tensor *tensor, int64_t start, int rank, const int64_t *dim,
                         gk_error *err) {
    if (tensor->source && !tensor->read)
        tensor->offset += (uint64_t)start * tensor->type->block_bytes;
    else
        GK_TRY(gk_tensor_wrap(arena, tensor, read_run, &start, sizeof start, err));
    tensor->rank = rank;
    for (int axis = 0; axis < 4; axis++)
        tensor->dim[axis] = axis < rank ? dim[axis] : 1;
    return GK_OK;
}

static gk_status take_rows(gk_arena *arena, gk_tensor *tensor, int64_t first, int64_t count, gk_error *err) {
    return reshape(arena, tensor, first * tensor->dim[0], 2, (int64_t[]){tensor->dim[0], count}, err);
}

/* ---- Another order */

static gk_status read_gathered_columns(const gk_tensor *tensor, int64_t row, int64_t count, void *dst, gk_error *err) {
    const gk_wrapped *wrapped = tensor->state;
    const int64_t *order = *(const int64_t *const *)wrapped->extra;
    size_t size = tensor->type->block_bytes, stride = gk_tensor_row_bytes(&wrapped->inner);
    char *rows = malloc((size_t)count * stride + 1), *out = dst;
    gk_status status = rows ? gk_tensor_read(&wrapped->inner, row, count, rows, err) : gk_fail_memory(err);
    for (size_t i = 0; status == GK_OK && i < (size_t)count; i++)
        for (int64_t column = 0; column < tensor->dim[0]; column++, out += size)
            memcpy(out, rows + i * stride + (size_t)order[column] * size, size);
    free(rows);
    return status;
}

/* `order` is NULL if there was no memory for it. */
static gk_status gather(gk_arena *arena, gk_tensor *tensor, int axis, const int64_t *order, int64_t count,
                        gk_error *err) {
    if (!order)
        return gk_fail_memory(err);
    if (axis == 1)
        return gk_tensor_gather(arena, tensor, order, count, err);
    GK_TRY(gk_tensor_wrap(arena, tensor, read_gathered_columns, &order, sizeof order, err));
    tensor->dim[0] = count;
    return GK_OK;
}

/* GGUF's value heads take their key heads in turns, and a checkpoint's in runs. They lie at the end of the axis. */
static gk_status deal_value_heads(gk_arena *arena, gk_tensor *tensor, gk_role role, const gk_hparams *h,
                                  gk_error *err) {
    bool by_value =
        role == GK_ROLE_ATTN_QKV || role == GK_ROLE_ATTN_GATE || role == GK_ROLE_SSM_CONV1D || role == GK_ROLE_SSM_OUT;
    bool by_head =
        role == GK_ROLE_SSM_ALPHA || role == GK_ROLE_SSM_BETA || role == GK_ROLE_SSM_A || role == GK_ROLE_SSM_DT_BIAS;
    if (!(by_value || by_head) || h->ssm.heads == h->ssm.groups)
        return GK_OK;
    int axis = tensor->rank == 1 || role == GK_ROLE_SSM_OUT ? 0 : 1;
    int64_t count = tensor->dim[axis], size = by_value ? h->ssm.state : 1, first = count - h->ssm.heads * size;
    int64_t groups = h->ssm.groups, run = h->ssm.heads / groups, *order = GK_NEW(arena, int64_t, (size_t)count);
    if (first < 0)
        return misshapen(tensor, err);
    for (int64_t i = 0; order && i < count; i++) {
        int64_t head = (i - first) / size;
        order[i] = i < first ? i : first + (head % groups * run + head / groups) * size + (i - first) % size;
    }
    return gather(arena, tensor, axis, order, count, err);
}

/* The matrix holds Q, K, V and Z for each key head in turn. */
static gk_status ungroup(gk_arena *arena, gk_tensor *tensor, bool gate, const gk_hparams *h, gk_error *err) {
    int64_t groups = h->ssm.groups, keys = h->ssm.state, values = h->ssm.inner / groups, stride = 2 * (keys + values);
    const int64_t starts[] = {0, keys, 2 * keys, 2 * keys + values, stride};
    if (tensor->rank != 2 || tensor->dim[1] != groups * stride)
        return misshapen(tensor, err);
    int64_t count = 0, *order = GK_NEW(arena, int64_t, (size_t)tensor->dim[1]);
    for (int part = gate ? 3 : 0; order && part < (gate ? 4 : 3); part++)
        for (int64_t group = 0; group < groups; group++)
            for (int64_t i = starts[part]; i < starts[part + 1]; i++)
                order[count++] = group * stride + i;
    return gather(arena, tensor, 1, order, count, err);
}

/* ---- Parts of each matrix of a stack */

static gk_status cut_matrices(gk_arena *arena, gk_tensor *tensor, bool bias, unsigned changes, const gk_hparams *h,
                              gk_error *err) {
    int64_t count = tensor->dim[2], rows = tensor->dim[1];
    int64_t outputs = bias || changes & GK_TRANSPOSED ? tensor->dim[0] : rows, half = outputs / 2, *order = NULL;
    if (tensor->rank > 3 || !gk_tensor_elements(tensor) || (tensor->rank == 3 && count != h->experts.count) ||
        (changes != GK_TRANSPOSED && outputs % 2) ||
        half > h->experts.width + (int64_t)h->experts.shared_width + h->ffn + h->width)
        return misshapen(tensor, err);
    if (changes & (GK_EVEN_ROWS | GK_ODD_ROWS) && (order = GK_NEW(arena, int64_t, (size_t)half)))
        for (int64_t i = 0; i < half; i++)
            order[i] = 2 * i + ((changes & GK_ODD_ROWS) != 0);
    gk_tensor *parts = GK_NEW(arena, gk_tensor, (size_t)count);
    GK_TRY(gk_arena_check(arena, err));
    for (int64_t i = 0; i < count; i++) {
        parts[i] = *tensor;
        GK_TRY(take_rows(arena, &parts[i], i * rows, rows, err));
        if (changes & GK_TRANSPOSED && !bias)
            GK_TRY(gk_tensor_transpose(arena, &parts[i], err));
        if (order)
            GK_TRY(gather(arena, &parts[i], !bias, order, half, err));
        if (changes & (GK_FIRST_HALF | GK_SECOND_HALF))
            GK_TRY(take_rows(arena, &parts[i], changes & GK_SECOND_HALF ? half : 0, half, err));
    }
    return gk_tensor_join(arena, parts, (size_t)count, tensor->rank == 3 ? 2 : 1, tensor, err);
}

/* Each head has its key rows, which GGUF keeps transposed, and then its value rows. */
static gk_status cut_latent(gk_arena *arena, gk_tensor *tensor, bool for_keys, const gk_hparams *h, gk_error *err) {
    int64_t keys = h->latent.key_size - h->rope_dims, values = h->latent.value_size;
    if (tensor->rank != 2 || tensor->dim[0] != h->latent.rank || tensor->dim[1] != h->heads * (keys + values))
        return misshapen(tensor, err);
    gk_tensor *parts = GK_NEW(arena, gk_tensor, h->heads);
    GK_TRY(gk_arena_check(arena, err));
    for (int64_t i = 0; i < h->heads; i++) {
        parts[i] = *tensor;
        GK_TRY(take_rows(arena, &parts[i], i * (keys + values) + (for_keys ? 0 : keys), for_keys ? keys : values, err));
        if (for_keys)
            GK_TRY(gk_tensor_transpose(arena, &parts[i], err));
    }
    return gk_tensor_join(arena, parts, h->heads, 2, tensor, err);
}

gk_status gk_view_cut(gk_arena *arena, gk_tensor *tensor, gk_slot slot, unsigned changes, const gk_hparams *h,
                      gk_error *err) {
    if (slot.role == GK_ROLE_ATTN_K_B || slot.role == GK_ROLE_ATTN_V_B)
        return cut_latent(arena, tensor, slot.role == GK_ROLE_ATTN_K_B, h, err);
    if (changes & GK_BY_KEY_HEAD)
        return ungroup(arena, tensor, slot.role == GK_ROLE_ATTN_GATE, h, err);
    if (changes & GK_RESHAPED) {
        int64_t dim[3];
        int rank = gk_slot_shape(h, slot, dim);
        bool fits =
            gk_tensor_elements(tensor) == dim[0] * dim[1] * dim[2] && (tensor->rank == 1 || tensor->dim[0] == dim[0]);
        return rank && fits ? reshape(arena, tensor, 0, rank, dim, err) : GK_OK;
    }
    return changes & ~GK_SIDE_SCALE ? cut_matrices(arena, tensor, slot.bias, changes, h, err) : GK_OK;
}

/* ---- Other values */

typedef struct {
    bool exponential;
    float offset, factor;
} formula;

static gk_status read_computed(const gk_tensor *tensor, int64_t row, int64_t count, void *dst, gk_error *err) {
    const gk_wrapped *wrapped = tensor->state;
    const formula *f = wrapped->extra;
    float *values = dst;
    GK_TRY(gk_tensor_read_f32(&wrapped->inner, row, count, values, err));
    for (int64_t i = 0; i < count * tensor->dim[0]; i++)
        values[i] = (f->exponential ? expf(values[i]) : values[i] + f->offset) * f->factor;
    return GK_OK;
}

gk_status gk_view_adapt(gk_arena *arena, gk_tensor *tensor, gk_slot slot, const gk_config *config, gk_error *err) {
    const gk_hparams *h = &config->hparams;
    GK_TRY(gk_tensor_reorder(arena, tensor, slot.role, config->family->layout, h, err));
    if (h->arch->mixer == GK_MIXER_DELTA_NET && !h->arch->grouped_value_heads)
        GK_TRY(deal_value_heads(arena, tensor, slot.role, h, err));

    formula f = {.offset = config->family->plus_one & GK_ROLE_BIT(slot.role) ? 1 : 0, .factor = 1};
    if (slot.role == GK_ROLE_SSM_A)
        f = (formula){.exponential = true, .factor = -1};
    if (slot.role == (h->arch->qk_norm ? GK_ROLE_ATTN_Q_NORM : GK_ROLE_ATTN_Q))
        f.factor = config->query_factor;
    if (f.offset == 0 && f.factor == 1)
        return GK_OK;
    GK_TRY(gk_tensor_wrap(arena, tensor, read_computed, &f, sizeof f, err));
    tensor->type = gk_type_by_id(GK_TYPE_F32);
    return GK_OK;
}
