/* Any bytes make a valid block, so long as its scales are finite; so no encoder is needed, and the codes cover
 * more ground than an encoder's would. */
#include "runtime/selftest/synthetic.h"

#include <math.h>
#include <stdlib.h>

#include "base/half.h"
#include "base/random.h"
#include "format/blocks.h"
#include "runtime/lower.h"

const gk_type *gk_synth_type(size_t index) {
    for (uint32_t id = 0; id < GK_TYPE_ID_END; id++)
        if (gk_type_by_id(id)->decode && index-- == 0)
            return gk_type_by_id(id);
    return NULL;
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

/* Near a value from 2^-9 to 448. F16 has the same fields with more bits, and a bias that is greater by 8. */
static uint8_t e4m3_bits(float value) {
    uint16_t half = gk_f32_to_f16(value / 256);
    return (uint8_t)((half >> 8 & 128) | (half >> 7 & 127));
}

void gk_synth_set_scales(const gk_type *type, float scale, float minimum, uint8_t *block) {
    uint16_t halves[2] = {type->id == GK_TYPE_BF16 ? gk_f32_to_bf16(scale) : gk_f32_to_f16(scale),
                          gk_f32_to_f16(minimum)};
    switch (type->id) {
    case GK_TYPE_F32: memcpy(block, &scale, sizeof scale); break;
    case GK_TYPE_F8_E4M3: *block = e4m3_bits(scale); break;
    case GK_TYPE_MXFP4: *block = (uint8_t)(gk_f32_bits(scale) >> 23); break;
    case GK_TYPE_NVFP4:
        for (int i = 0; i < 4; i++)
            block[i] = e4m3_bits(fabsf(scale)) ^ (block[i] & 3);
        break;
    case GK_TYPE_IQ1_M:
        for (int i = 0; i < 4; i++) {
            uint8_t *top = block + offsetof(gk_block_iq1_m, words) + 2 * i + 1;
            *top = (uint8_t)((*top & 15) | halves[0] >> 4 * i << 4);
        }
        break;
    default: memcpy(block + type->scale_offset, halves, GK_MAX(type->scale_count, 1) * sizeof *halves);
    }
}

/* Of the weights in random blocks. */
typedef struct moments {
    float mean, square;
} moments;

static moments measure(const gk_type *type, float scale, float minimum) {
    enum { WEIGHTS = 4 * GK_LONGEST_BLOCK };
    _Alignas(float) uint8_t block[GK_LONGEST_BLOCK] = {0};
    float weights[GK_LONGEST_BLOCK];
    uint64_t random = 1;
    moments found = {0};
    for (uint32_t done = 0; done < WEIGHTS; done += type->block_len) {
        for (uint32_t i = 0; i < type->block_bytes; i++)
            block[i] = (uint8_t)gk_random(&random);
        gk_synth_set_scales(type, scale, minimum, block);
        type->decode(block, weights, type->block_len);
        for (uint32_t i = 0; i < type->block_len; i++)
            found = (moments){found.mean + weights[i] / WEIGHTS, found.square + weights[i] * weights[i] / WEIGHTS};
    }
    return found;
}

/* `byte` is negative for random ones. `centring` is the minimum that centres the weights, in scales. */
static void fill_block(gk_synth *synth, const gk_type *type, float unit, float centring, int byte, uint8_t *block) {
    if (type->block_len == 1) {
        gk_synth_set_scales(type, gk_random_between(&synth->random, -2 * unit, 2 * unit), 0, block);
        return;
    }
    for (uint32_t i = 0; i < type->block_bytes; i++)
        block[i] = (uint8_t)(byte < 0 ? gk_random(&synth->random) : (uint32_t)byte);
    float scale = gk_random_between(&synth->random, 0.6f, 1.4f) * unit;
    if (byte < 0 && gk_random(&synth->random) % 2)
        scale = -scale;
    gk_synth_set_scales(type, scale, scale * centring * gk_random_between(&synth->random, 0.8f, 1.2f), block);
}

static gk_matrix fill_matrix(gk_synth *synth, const gk_type *type, int64_t rows, int64_t cols, const int *row_bytes) {
    uint8_t *data = allocate(synth, (size_t)rows * gk_row_bytes(type, cols));
    int64_t blocks = cols / type->block_len;
    float centring = type->scale_count == 2 ? -measure(type, 1, 0).mean / measure(type, 0, 1).mean : 0;
    float unit = 1 / sqrtf((float)cols) / (type->block_len > 1 ? sqrtf(measure(type, 1, centring).square) : 1);
    for (int64_t i = 0; data && i < rows * blocks; i++)
        fill_block(synth, type, unit, centring, row_bytes ? row_bytes[i / blocks] : -1, data + i * type->block_bytes);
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
    } else if (synth->make_matrix) {
        synth->make_matrix(synth, slot, &tensor);
    } else {
        do
            tensor.type = gk_type_by_id(synth->floats_only ? GK_TYPE_F32 : gk_random(&synth->random) % GK_TYPE_ID_END);
        while (!gk_type_is_basic(tensor.type) || tensor.dim[0] % tensor.type->block_len != 0);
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
    return gk_lower(synth->plan, hparams, NULL, out, err);
}
