/* The table of retired block layouts, and a plain decoder for each. */
#include "format/legacy/retired.h"

#include "base/half.h"

static inline float f16_at(const uint8_t *bytes) {
    return gk_f16_to_f32((uint16_t)(bytes[0] | bytes[1] << 8));
}

static inline float f32_at(const uint8_t *bytes) {
    float value;
    memcpy(&value, bytes, sizeof value);
    return value;
}

static inline int bits(uint8_t byte, int first, int count) {
    return byte >> first & ((1 << count) - 1);
}

/* The 4-bit code of weight i, in the two orders. */
static inline int paired(const uint8_t *codes, int i) {
    return bits(codes[i / 2], 4 * (i % 2), 4);
}

static inline int halved(const uint8_t *codes, int i) {
    return bits(codes[i % 16], 4 * (i / 16), 4);
}

static inline int fifth_bit(const uint8_t *high, int i) {
    return 16 * bits(high[i / 8], i % 8, 1);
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

/* Defines a layout by the value of weight `i` of the block at `b`. */
#define LAYOUT(symbol, type_id, label, weights, bytes, value, ...)                                                     \
    static void decode_##symbol(const void *restrict src, float *restrict dst, int64_t count) {                        \
        for (const uint8_t *b = src; count > 0; count -= (weights), b += (bytes), dst += (weights))                    \
            for (int i = 0; i < (weights); i++)                                                                        \
                dst[i] = (value);                                                                                      \
    }                                                                                                                  \
    static const gk_retired_type symbol = {{type_id, label, weights, bytes, true, decode_##symbol}, __VA_ARGS__}

#define TWIN .has_twin = true
#define NO_TWIN .has_twin = false

// clang-format off
LAYOUT(q4_0_v1, GK_TYPE_Q4_0, "Q4_0_V1", 32, 20, f32_at(b) * (paired(b + 4, i) - 8),
       TWIN, .float_scales = true, .paired = true);
LAYOUT(q4_1_v1, GK_TYPE_Q4_1, "Q4_1_V1", 32, 24, f32_at(b) * paired(b + 8, i) + f32_at(b + 4),
       TWIN, .float_scales = true, .paired = true);
LAYOUT(q5_0_v1, GK_TYPE_Q5_0, "Q5_0_V1", 32, 22, f16_at(b) * (paired(b + 6, i) + fifth_bit(b + 2, i) - 16),
       TWIN, .paired = true);
LAYOUT(q5_1_v1, GK_TYPE_Q5_1, "Q5_1_V1", 32, 24, f16_at(b) * (paired(b + 8, i) + fifth_bit(b + 4, i)) + f16_at(b + 2),
       TWIN, .paired = true);
LAYOUT(q8_0_v1, GK_TYPE_Q8_0, "Q8_0_V1", 32, 36, f32_at(b) * (int8_t)b[4 + i],
       TWIN, .float_scales = true);
LAYOUT(q4_0_v2, GK_TYPE_Q4_0, "Q4_0_V2", 32, 20, f32_at(b) * (halved(b + 4, i) - 8),
       TWIN, .float_scales = true);
LAYOUT(q4_1_v2, GK_TYPE_Q4_1, "Q4_1_V2", 32, 24, f32_at(b) * halved(b + 8, i) + f32_at(b + 4),
       TWIN, .float_scales = true);

LAYOUT(q4_2, GK_TYPE_Q4_2, "Q4_2", 16, 10, f16_at(b) * (paired(b + 2, i) - 8), NO_TWIN);
LAYOUT(q4_3, GK_TYPE_Q4_3, "Q4_3", 16, 12, f16_at(b) * paired(b + 4, i) + f16_at(b + 2), NO_TWIN);

LAYOUT(q2_k_64, GK_TYPE_Q2_K, "Q2_K_64", 64, 24,
       f16_at(b + 20) * bits(b[i / 16], 0, 4) * two(b + 4, i) - f16_at(b + 22) * bits(b[i / 16], 4, 4), NO_TWIN);
LAYOUT(q3_k_64, GK_TYPE_Q3_K, "Q3_K_64", 64, 28,
       f16_at(b + 26) * (paired(b + 24, i / 16) - 8) * (two(b + 8, i) + 4 * one(b, i) - 4), NO_TWIN);
LAYOUT(q4_k_64, GK_TYPE_Q4_K, "Q4_K_64", 64, 38,
       f16_at(b) * bits(b[4 + i / 32], 0, 4) * four(b + 6, i) - f16_at(b + 2) * bits(b[4 + i / 32], 4, 4), NO_TWIN);
LAYOUT(q5_k_64, GK_TYPE_Q5_K, "Q5_K_64", 64, 46,
       f16_at(b) * (int8_t)b[2 + i / 16] * (four(b + 14, i) + 16 * one(b + 6, i) - 16), NO_TWIN);
LAYOUT(q6_k_64, GK_TYPE_Q6_K, "Q6_K_64", 64, 54,
       f16_at(b + 52) * (int8_t)b[48 + i / 16] * (four(b, i) + 16 * two(b + 32, i) - 32), NO_TWIN);
// clang-format on

/* Each list ends with NULL. An id that a list lacks had today's layout. */
static const gk_retired_type *const generation_1[] = {&q4_0_v1, &q4_1_v1, &q4_2,    &q4_3,
                                                      &q5_0_v1, &q5_1_v1, &q8_0_v1, NULL};
static const gk_retired_type *const generation_2[] = {&q4_0_v2, &q4_1_v2, &q8_0_v1, NULL};
static const gk_retired_type *const small_k[] = {&q2_k_64, &q3_k_64, &q4_k_64, &q5_k_64, &q6_k_64, NULL};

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
