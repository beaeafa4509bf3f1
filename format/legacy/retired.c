/* The table of retired block layouts, and a plain decoder for each. */
#include "format/legacy/retired.h"

#include "base/half.h"
#include "format/decode.h"

static inline float f16_at(const uint8_t *bytes) {
    return gk_f16_to_f32((uint16_t)(bytes[0] | bytes[1] << 8));
}

static inline uint32_t u32_at(const uint8_t *bytes) {
    uint32_t value;
    memcpy(&value, bytes, sizeof value);
    return value;
}

static inline float f32_at(const uint8_t *bytes) {
    return gk_f32_from_bits(u32_at(bytes));
}

static inline int bits(uint8_t byte, int first, int count) {
    return byte >> first & ((1 << count) - 1);
}

/* The 4-bit codes of a block, from either order. */
static inline void pairs(const uint8_t *restrict bytes, uint8_t *restrict codes, int count) {
    for (int j = 0; j < count / 2; j++) {
        codes[2 * j] = bits(bytes[j], 0, 4);
        codes[2 * j + 1] = bits(bytes[j], 4, 4);
    }
}

static inline void halves(const uint8_t *restrict bytes, uint8_t *restrict codes) {
    for (int j = 0; j < 16; j++) {
        codes[j] = bits(bytes[j], 0, 4);
        codes[j + 16] = bits(bytes[j], 4, 4);
    }
}

static inline int five_bits(const gk_block_fields *f, int i) {
    return f->q[i] + 16 * (int)(f->qh >> i & 1);
}

/* The 1-, 2- and 4-bit planes of a 64-weight K-quant block. */
static inline int one(const uint8_t *plane, int i) {
    return bits(plane[i % 8], i / 8, 1);
}

static inline int two(const uint8_t *plane, int i) {
    return bits(plane[i % 16], 2 * (i / 16), 2);
}

static inline int four(const uint8_t *plane, int i) {
    return bits(plane[i % 32], 4 * (i / 32), 4);
}

/* Defines a layout by its block at `b`: where its fields are, and the value of weight `i` given those fields, `f`. */
#define LAYOUT(symbol, type_id, weights, bytes, scale, minimum, fifth_bits, codes, value, ...)                         \
    static inline void unpack_##symbol(const uint8_t *restrict b, gk_block_fields *restrict f, size_t count) {         \
        for (; count > 0; count--, b += (bytes), f++) {                                                                \
            f->d = (scale), f->m = (minimum), f->qh = (fifth_bits);                                                    \
            (void)(codes);                                                                                             \
        }                                                                                                              \
    }                                                                                                                  \
    static void decode_##symbol(const void *restrict src, float *restrict dst, int64_t count) {                        \
        for (const uint8_t *b = src; count > 0; count -= (weights), b += (bytes), dst += (weights)) {                  \
            gk_block_fields f[1];                                                                                      \
            unpack_##symbol(b, f, 1);                                                                                  \
            for (int i = 0; i < (weights); i++)                                                                        \
                dst[i] = (value);                                                                                      \
        }                                                                                                              \
    }                                                                                                                  \
    static const gk_retired_type symbol = {.type.id = (type_id),                                                       \
                                           .type.name = #symbol,                                                       \
                                           .type.block_len = (weights),                                                \
                                           .type.block_bytes = (bytes),                                                \
                                           .type.retired = true,                                                       \
                                           .type.decode = decode_##symbol,                                             \
                                           .unpack = unpack_##symbol,                                                  \
                                           .successor = __VA_ARGS__}
#define SCALES(offset, count) .type.scale_offset = (offset), .type.scale_count = (count)

// clang-format off
LAYOUT(Q4_0_V1, GK_TYPE_Q4_0, 32, 20, f32_at(b), 0, 0, pairs(b + 4, f->q, 32),
       f->d * (f->q[i] - 8), GK_TYPE_Q4_0, .float_scales = true, .paired = true);
LAYOUT(Q4_1_V1, GK_TYPE_Q4_1, 32, 24, f32_at(b), f32_at(b + 4), 0, pairs(b + 8, f->q, 32),
       f->d * f->q[i] + f->m, GK_TYPE_Q4_1, .float_scales = true, .paired = true);
LAYOUT(Q5_0_V1, GK_TYPE_Q5_0, 32, 22, f16_at(b), 0, u32_at(b + 2), pairs(b + 6, f->q, 32),
       f->d * (five_bits(f, i) - 16), GK_TYPE_Q5_0, .paired = true);
LAYOUT(Q5_1_V1, GK_TYPE_Q5_1, 32, 24, f16_at(b), f16_at(b + 2), u32_at(b + 4), pairs(b + 8, f->q, 32),
       f->d * five_bits(f, i) + f->m, GK_TYPE_Q5_1, .paired = true);
LAYOUT(Q8_0_V1, GK_TYPE_Q8_0, 32, 36, f32_at(b), 0, 0, memcpy(f->q, b + 4, 32),
       f->d * (int8_t)f->q[i], GK_TYPE_Q8_0, .float_scales = true);
LAYOUT(Q4_0_V2, GK_TYPE_Q4_0, 32, 20, f32_at(b), 0, 0, halves(b + 4, f->q),
       f->d * (f->q[i] - 8), GK_TYPE_Q4_0, .float_scales = true);
LAYOUT(Q4_1_V2, GK_TYPE_Q4_1, 32, 24, f32_at(b), f32_at(b + 4), 0, halves(b + 8, f->q),
       f->d * f->q[i] + f->m, GK_TYPE_Q4_1, .float_scales = true);

/* No twins. Q6_K has a scale for every 16 weights, so it holds such grids almost exactly, unless they have a minimum.
 * docs/migrate.md has the figures. */
LAYOUT(Q4_2, GK_TYPE_Q4_2, 16, 10, f16_at(b), 0, 0, pairs(b + 2, f->q, 16),
       f->d * (f->q[i] - 8), GK_TYPE_Q6_K);
LAYOUT(Q4_3, GK_TYPE_Q4_3, 16, 12, f16_at(b), f16_at(b + 2), 0, pairs(b + 4, f->q, 16),
       f->d * f->q[i] + f->m, GK_TYPE_Q8_0);
LAYOUT(Q2_K_64, GK_TYPE_Q2_K, 64, 24, f16_at(b + 20), f16_at(b + 22), 0, 0,
       f->d * bits(b[i / 16], 0, 4) * two(b + 4, i) - f->m * bits(b[i / 16], 4, 4), GK_TYPE_Q8_0, SCALES(20, 2));
LAYOUT(Q3_K_64, GK_TYPE_Q3_K, 64, 28, f16_at(b + 26), 0, 0, pairs(b + 24, f->q, 4),
       f->d * (f->q[i >> 4] - 8) * (two(b + 8, i) + 4 * one(b, i) - 4), GK_TYPE_Q6_K, SCALES(26, 1));
LAYOUT(Q4_K_64, GK_TYPE_Q4_K, 64, 38, f16_at(b), f16_at(b + 2), 0, 0,
       f->d * bits(b[4 + i / 32], 0, 4) * four(b + 6, i) - f->m * bits(b[4 + i / 32], 4, 4), GK_TYPE_Q8_0, SCALES(0, 2));
LAYOUT(Q5_K_64, GK_TYPE_Q5_K, 64, 46, f16_at(b), 0, 0, 0,
       f->d * (int8_t)b[2 + i / 16] * (four(b + 14, i) + 16 * one(b + 6, i) - 16), GK_TYPE_Q6_K, SCALES(0, 1));
LAYOUT(Q6_K_64, GK_TYPE_Q6_K, 64, 54, f16_at(b + 52), 0, 0, 0,
       f->d * (int8_t)b[48 + i / 16] * (four(b, i) + 16 * two(b + 32, i) - 32), GK_TYPE_Q6_K, SCALES(52, 1));
// clang-format on

/* Each list ends with NULL. An id that a list lacks had today's layout. */
static const gk_retired_type *const generation_1[] = {&Q4_0_V1, &Q4_1_V1, &Q4_2,    &Q4_3,
                                                      &Q5_0_V1, &Q5_1_V1, &Q8_0_V1, NULL};
static const gk_retired_type *const generation_2[] = {&Q4_0_V2, &Q4_1_V2, &Q8_0_V1, NULL};
static const gk_retired_type *const small_k[] = {&Q2_K_64, &Q3_K_64, &Q4_K_64, &Q5_K_64, &Q6_K_64, NULL};

static const gk_type *find(const gk_retired_type *const *list, uint32_t id) {
    for (; *list; list++)
        if ((*list)->type.id == id)
            return &(*list)->type;
    return gk_type_by_id(id);
}

const gk_type *gk_type_of_generation(uint32_t id, int generation) {
    if (id > (generation < 3 ? GK_TYPE_Q8_0 : GK_TYPE_Q6_K))
        return NULL;
    const gk_type *type = generation < 3 ? find(generation == 1 ? generation_1 : generation_2, id) : gk_type_by_id(id);
    return type && type->decode ? type : NULL;
}

const gk_type *gk_type_of_small_k(uint32_t id) {
    return find(small_k, id);
}

const gk_retired_type *gk_retired(const gk_type *type) {
    return type->retired && type->decode ? (const gk_retired_type *)type : NULL;
}

/* Each new block takes its weights from as many old grids, so none of the old codes helps it. */
static const gk_retired_type transposed_blocks = {.type = {.id = GK_TYPE_F32,
                                                           .name = "transposed blocks",
                                                           .block_len = 1,
                                                           .block_bytes = sizeof(float),
                                                           .retired = true,
                                                           .decode = gk_decode_f32},
                                                  .successor = GK_TYPE_Q8_0};

gk_status gk_transpose_old_matrix(gk_plan *plan, gk_tensor *matrix, gk_error *err) {
    bool quantized = matrix->type->block_len > 1;
    GK_TRY(gk_tensor_transpose(&plan->arena, matrix, err));
    if (quantized)
        matrix->type = &transposed_blocks.type;
    return GK_OK;
}
