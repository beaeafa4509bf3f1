/* Any bytes make a valid block, so long as its F16 scales are finite; so no encoder is needed, and the codes cover
 * more ground than an encoder's would. */
#include "runtime/selftest/synthetic.h"

#include <math.h>
#include <stdlib.h>

#include "base/half.h"
#include "base/random.h"
#include "format/blocks.h"
#include "runtime/lower.h"

typedef struct layout {
    gk_type_id id;
    float spread;    /* Of random weights, when the scale is 1. */
    size_t scale_at; /* A minimum, where there is one, follows the scale. */
    float minimum;   /* The one that centres the weights, in scales. */
} layout;

static const layout layouts[] = {
    {GK_TYPE_F32},
    {GK_TYPE_F16},
    {GK_TYPE_BF16},
    {GK_TYPE_Q4_0, 4.6f},
    {GK_TYPE_Q4_1, 4.6f, 0, -7.5f},
    {GK_TYPE_Q5_0, 9.2f},
    {GK_TYPE_Q5_1, 9.2f, 0, -15.5f},
    {GK_TYPE_Q8_0, 74},
    {GK_TYPE_IQ4_NL, 67},
    {GK_TYPE_Q2_K, 14, offsetof(gk_block_q2_k, d), 1.5f},
    {GK_TYPE_Q3_K, 43, offsetof(gk_block_q3_k, d)},
    {GK_TYPE_Q4_K, 260, 0, 7.5f},
    {GK_TYPE_Q5_K, 530, 0, 15.5f},
    {GK_TYPE_Q6_K, 1370, offsetof(gk_block_q6_k, d)},
    {GK_TYPE_IQ4_XS, 1240},
};

const gk_type *gk_synth_type(size_t index) {
    return index < GK_COUNT(layouts) ? gk_type_by_id(layouts[index].id) : NULL;
}

/* Exactly `size` bytes, so that a sanitizer sees a read past them. */
static void *allocate(gk_synth *synth, size_t size) {
    gk_arena *arena = &synth->plan->arena;
    void *data;
    if (posix_memalign(&data, 32, size) != 0) {
        arena->failed = true;
        return NULL;
    }
    return gk_arena_defer(arena, free, data) ? data : NULL;
}

float *gk_synth_vector(gk_synth *synth, int64_t count, float low, float high) {
    float *values = allocate(synth, (size_t)count * sizeof *values);
    for (int64_t i = 0; values && i < count; i++)
        values[i] = gk_random_between(&synth->random, low, high);
    return values;
}

/* `byte` is negative for random ones. */
static void fill_block(gk_synth *synth, const gk_type *type, float spread, int byte, uint8_t *block) {
    if (type->block_len == 1) {
        float value = gk_random_between(&synth->random, -2 * spread, 2 * spread);
        uint16_t half = type->id == GK_TYPE_F16 ? gk_f32_to_f16(value) : gk_f32_to_bf16(value);
        memcpy(block, type->id == GK_TYPE_F32 ? (void *)&value : (void *)&half, type->block_bytes);
        return;
    }
    const layout *form = layouts;
    while (form->id != type->id)
        form++;
    for (uint32_t i = 0; i < type->block_bytes; i++)
        block[i] = (uint8_t)(byte < 0 ? gk_random(&synth->random) : (uint32_t)byte);
    float scale = gk_random_between(&synth->random, 0.6f, 1.4f) * spread / form->spread;
    if (byte < 0 && gk_random(&synth->random) % 2)
        scale = -scale;
    float minimum = scale * form->minimum * gk_random_between(&synth->random, 0.8f, 1.2f);
    uint16_t halves[2] = {gk_f32_to_f16(scale), gk_f32_to_f16(minimum)};
    memcpy(block + form->scale_at, halves, form->minimum != 0 ? sizeof halves : sizeof *halves);
}

static gk_matrix fill_matrix(gk_synth *synth, const gk_type *type, int64_t rows, int64_t cols, const int *row_bytes) {
    uint8_t *data = allocate(synth, (size_t)rows * gk_row_bytes(type, cols));
    int64_t blocks = cols / type->block_len;
    float spread = 1 / sqrtf((float)cols);
    for (int64_t i = 0; data && i < rows * blocks; i++)
        fill_block(synth, type, spread, row_bytes ? row_bytes[i / blocks] : -1, data + i * type->block_bytes);
    return (gk_matrix){.name = gk_cstr("random"), .type = type, .rows = rows, .cols = cols, .data = data};
}

gk_matrix gk_synth_matrix(gk_synth *synth, const gk_type *type, int64_t rows, int64_t cols) {
    return fill_matrix(synth, type, rows, cols, NULL);
}

gk_matrix gk_synth_extreme_matrix(gk_synth *synth, const gk_type *type, int64_t cols) {
    static const int bytes[] = {0x00, 0xff, 0x80, 0x7f, 0x0f, 0xf0};
    return fill_matrix(synth, type, GK_COUNT(bytes), cols, bytes);
}

static gk_status add_tensor(gk_synth *synth, const gk_hparams *hparams, gk_slot slot, gk_error *err) {
    gk_tensor tensor = {
        .name = gk_slot_name(&synth->plan->arena, slot), .type = gk_type_by_id(GK_TYPE_F32), .dim = {1, 1, 1, 1}};
    tensor.rank = gk_slot_shape(hparams, slot, tensor.dim);
    int64_t count = gk_tensor_elements(&tensor);
    if (slot.bias || slot.role == GK_ROLE_SSM_CONV1D || slot.role == GK_ROLE_SHORTCONV_CONV) {
        tensor.state = gk_synth_vector(synth, count, -0.3f, 0.3f);
    } else if (slot.role == GK_ROLE_ROPE_FREQS) { /* Factors of 1, which leave the other tensors' draws alone. */
        gk_synth aside = *synth;
        tensor.state = gk_synth_vector(&aside, count, 1, 1);
    } else if (slot.role == GK_ROLE_SSM_A) {
        tensor.state = gk_synth_vector(synth, count, -0.1f, -0.001f); /* States that last. */
    } else if (tensor.rank == 1 || slot.role == GK_ROLE_SSM_D || slot.role == GK_ROLE_SSM_NORM) {
        tensor.state = gk_synth_vector(synth, count, 0.5f, 1.5f);
    } else {
        do
            tensor.type = gk_synth_type(synth->floats_only ? 0 : gk_random(&synth->random) % GK_COUNT(layouts));
        while (tensor.dim[0] % tensor.type->block_len != 0);
        tensor.state = gk_synth_matrix(synth, tensor.type, gk_tensor_rows(&tensor), tensor.dim[0]).data;
    }
    GK_TRY(gk_arena_check(&synth->plan->arena, err));
    return gk_plan_add(synth->plan, &tensor, err);
}

gk_status gk_synth_model(gk_synth *synth, const gk_hparams *hparams, gk_program *out, gk_error *err) {
    for (int i = 0; i < 2 * GK_ROLE_COUNT; i++) {
        gk_slot slot = {.role = (gk_role)(i / 2), .bias = i % 2};
        for (; slot.layer < (slot.role < GK_ROLE_ATTN_NORM ? 1 : (int)hparams->layers); slot.layer++)
            if (gk_slot_is_required(hparams, slot))
                GK_TRY(add_tensor(synth, hparams, slot, err));
    }
    return gk_lower(synth->plan, hparams, out, err);
}
