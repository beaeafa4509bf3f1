#include "format/types.h"

#include <stdio.h>
#include <strings.h>

#include "base/error.h"
#include "format/blocks.h"
#include "format/decode.h"

#define CURRENT(id, name, len, bytes, decode) [id] = {id, name, len, bytes, false, decode}
#define BLOCKS(id, name, len, block, scales)                                                                           \
    [id] = {id, name, len, sizeof(gk_block_##block), false, gk_decode_##block, offsetof(gk_block_##block, d), scales}
#define RETIRED(id, name, len, bytes) [id] = {id, name, len, bytes, true, NULL}

static const gk_type types[GK_TYPE_ID_END] = {
    CURRENT(0, "F32", 1, 4, gk_decode_f32),
    CURRENT(1, "F16", 1, 2, gk_decode_f16),
    BLOCKS(2, "Q4_0", 32, q4_0, 1),
    BLOCKS(3, "Q4_1", 32, q4_1, 2),
    RETIRED(4, "Q4_2", 16, 10),
    RETIRED(5, "Q4_3", 16, 12),
    BLOCKS(6, "Q5_0", 32, q5_0, 1),
    BLOCKS(7, "Q5_1", 32, q5_1, 2),
    BLOCKS(8, "Q8_0", 32, q8_0, 1),
    CURRENT(9, "Q8_1", 32, 36, NULL),
    BLOCKS(10, "Q2_K", 256, q2_k, 2),
    BLOCKS(11, "Q3_K", 256, q3_k, 1),
    BLOCKS(12, "Q4_K", 256, q4_k, 2),
    BLOCKS(13, "Q5_K", 256, q5_k, 2),
    BLOCKS(14, "Q6_K", 256, q6_k, 1),
    CURRENT(15, "Q8_K", 256, 292, NULL),
    BLOCKS(16, "IQ2_XXS", 256, iq2_xxs, 1),
    BLOCKS(17, "IQ2_XS", 256, iq2_xs, 1),
    BLOCKS(18, "IQ3_XXS", 256, iq3_xxs, 1),
    BLOCKS(19, "IQ1_S", 256, iq1_s, 1),
    BLOCKS(20, "IQ4_NL", 32, iq4_nl, 1),
    BLOCKS(21, "IQ3_S", 256, iq3_s, 1),
    BLOCKS(22, "IQ2_S", 256, iq2_s, 1),
    BLOCKS(23, "IQ4_XS", 256, iq4_xs, 1),
    CURRENT(24, "I8", 1, 1, NULL),
    CURRENT(25, "I16", 1, 2, NULL),
    CURRENT(26, "I32", 1, 4, NULL),
    CURRENT(27, "I64", 1, 8, NULL),
    CURRENT(28, "F64", 1, 8, NULL),
    CURRENT(29, "IQ1_M", 256, sizeof(gk_block_iq1_m), gk_decode_iq1_m),
    CURRENT(30, "BF16", 1, 2, gk_decode_bf16),
    RETIRED(31, "Q4_0_4_4", 32, 18),
    RETIRED(32, "Q4_0_4_8", 32, 18),
    RETIRED(33, "Q4_0_8_8", 32, 18),
    BLOCKS(34, "TQ1_0", 256, tq1_0, 1),
    BLOCKS(35, "TQ2_0", 256, tq2_0, 1),
    RETIRED(36, "IQ4_NL_4_4", 32, 18),
    RETIRED(37, "IQ4_NL_4_8", 32, 18),
    RETIRED(38, "IQ4_NL_8_8", 32, 18),
    CURRENT(39, "MXFP4", 32, sizeof(gk_block_mxfp4), gk_decode_mxfp4),
    CURRENT(40, "NVFP4", 64, sizeof(gk_block_nvfp4), gk_decode_nvfp4),
    BLOCKS(41, "Q1_0", 128, q1_0, 1),
    BLOCKS(42, "Q2_0", 64, q2_0, 1),
    CURRENT(43, "F8_E4M3", 1, 1, gk_decode_f8_e4m3),
};

static const char *const file_types[] = {
    [0] = "F32",      [1] = "F16",     [2] = "Q4_0",       [3] = "Q4_1",    [7] = "Q8_0",     [8] = "Q5_0",
    [9] = "Q5_1",     [10] = "Q2_K",   [11] = "Q3_K_S",    [12] = "Q3_K_M", [13] = "Q3_K_L",  [14] = "Q4_K_S",
    [15] = "Q4_K_M",  [16] = "Q5_K_S", [17] = "Q5_K_M",    [18] = "Q6_K",   [19] = "IQ2_XXS", [20] = "IQ2_XS",
    [21] = "Q2_K_S",  [22] = "IQ3_XS", [23] = "IQ3_XXS",   [24] = "IQ1_S",  [25] = "IQ4_NL",  [26] = "IQ3_S",
    [27] = "IQ3_M",   [28] = "IQ2_S",  [29] = "IQ2_M",     [30] = "IQ4_XS", [31] = "IQ1_M",   [32] = "BF16",
    [36] = "TQ1_0",   [37] = "TQ2_0",  [38] = "MXFP4_MOE", [39] = "NVFP4",  [40] = "Q1_0",    [41] = "Q2_0",
    [42] = "F8_E4M3",
};

const gk_type *gk_type_by_id(uint32_t id) {
    return id < GK_COUNT(types) ? &types[id] : NULL;
}

const gk_type *gk_type_by_name(const char *name) {
    for (size_t id = 0; id < GK_COUNT(types); id++)
        if (!types[id].retired && strcasecmp(types[id].name, name) == 0)
            return &types[id];
    return NULL;
}

void gk_tally_weights(gk_type_tally *tally, const gk_type *type, int64_t count) {
    if (type->id < GK_TYPE_ID_END && (tally->weights[type->id] += (uint64_t)count) > tally->weights[tally->commonest])
        tally->commonest = type->id;
}

const char *gk_file_type_name(uint32_t file_type) {
    return file_type < GK_COUNT(file_types) ? file_types[file_type] : NULL;
}

int gk_file_type_by_name(const char *name) {
    for (size_t i = 0; i < GK_COUNT(file_types); i++)
        if (file_types[i] && strcasecmp(file_types[i], name) == 0)
            return (int)i;
    return -1;
}

int gk_file_type_of(const gk_type *type) {
    if (gk_type_is(type, GK_TYPE_MXFP4))
        return gk_file_type_by_name("MXFP4_MOE");
    char plainest_recipe[32];
    snprintf(plainest_recipe, sizeof plainest_recipe, "%s_S", type->name);
    int label = gk_file_type_by_name(type->name);
    return label >= 0 ? label : gk_file_type_by_name(plainest_recipe);
}
