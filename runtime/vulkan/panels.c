/* Rearranging rows into panels. shaders/weights.glsl reads them, and spec/blocks.md defines the file's fields. */
#include "runtime/vulkan/panels.h"

#include <string.h>

#include "format/blocks.h"
#include "format/codebooks.h"
#include "runtime/vulkan/memory.h"
#include "runtime/vulkan/shaders/interface.h"

enum { RUN = 32, UNIT = GK_VK_UNIT, PANEL = GK_VK_PANEL, UNITS_IN_BLOCK = 4, IQ1_ZERO = 10 };

static const gk_vk_layout layouts[GK_TYPE_ID_END] = {
    [GK_TYPE_F32] = {0, 0, 64},
    [GK_TYPE_F16] = {0, 0, 32},
    [GK_TYPE_BF16] = {0, 0, 32},
    [GK_TYPE_F8_E4M3] = {0, 0, 16},
    [GK_TYPE_Q4_0] = {4, 0, 9, 0, 8},
    [GK_TYPE_Q4_1] = {4, 0, 10},
    [GK_TYPE_Q5_0] = {4, 1, 11, 0, 16},
    [GK_TYPE_Q5_1] = {4, 1, 12},
    [GK_TYPE_Q8_0] = {8, 0, 17},
    [GK_TYPE_Q2_K] = {2, 0, 5, 1, 1},
    [GK_TYPE_Q3_K] = {2, 1, 7, 1, 4},
    [GK_TYPE_Q4_K] = {4, 0, 9, 1, 8},
    [GK_TYPE_Q5_K] = {4, 1, 11, 1, 16},
    [GK_TYPE_Q6_K] = {4, 2, 13, 1, 32},
    [GK_TYPE_Q1_0] = {1, 0, 2, 1},
    [GK_TYPE_Q2_0] = {2, 0, 4, 2, 1},
    [GK_TYPE_TQ1_0] = {2, 0, 4, 1, 1}, /* Digits in base 3 are slow to take apart. */
    [GK_TYPE_TQ2_0] = {2, 0, 4, 1, 1},
    [GK_TYPE_IQ4_NL] = {4, 0, 9},
    [GK_TYPE_IQ4_XS] = {4, 0, 8, 2},
    [GK_TYPE_MXFP4] = {4, 0, 8, 2},
    [GK_TYPE_NVFP4] = {4, 0, 9},
    [GK_TYPE_IQ1_S] = {0, 0, 3, 1, IQ1_ZERO},
    [GK_TYPE_IQ1_M] = {0, 0, 3, 2, IQ1_ZERO},
    [GK_TYPE_IQ2_XXS] = {0, 0, 4, 1},
    [GK_TYPE_IQ2_XS] = {0, 0, 4, 3},
    [GK_TYPE_IQ2_S] = {0, 0, 5, 1},
    [GK_TYPE_IQ3_XXS] = {0, 0, 6, 1},
    [GK_TYPE_IQ3_S] = {0, 0, 7, 1},
};

const gk_vk_layout *gk_vk_layout_of(const gk_type *type) {
    return !type->retired && type->id < GK_TYPE_ID_END && layouts[type->id].words ? &layouts[type->id] : NULL;
}

size_t gk_vk_codebook(const gk_type *type, uint8_t *dst) {
    static const int8_t iq4[] = {GK_IQ4_LEVELS}, fp4[] = {GK_FP4_LEVELS};
    static const int order[] = {0, 2, 1, 3};
    const gk_codebook *book = gk_codebook_of(type);
    if (book) {
        for (int i = 0; dst && i < book->count * book->width; i++) {
            int value = gk_codebook_value(book, (unsigned)(i / book->width), i % book->width / 4 * 4 + order[i % 4]);
            dst[i] = (uint8_t)(book == &gk_iq1_codebook ? 8 * value + IQ1_ZERO : value);
        }
        return (size_t)book->count * (size_t)book->width;
    }
    const int8_t *levels = type->id == GK_TYPE_IQ4_NL || type->id == GK_TYPE_IQ4_XS ? iq4
                           : type->id == GK_TYPE_MXFP4 || type->id == GK_TYPE_NVFP4 ? fp4
                                                                                    : NULL;
    for (int i = 0; levels && dst && i < 256; i++, dst += 4)
        memcpy(dst, (int8_t[]){levels[i % 16], 0, levels[i / 16], 0}, 4);
    return levels ? 256 * 4 : 0;
}

/* ---- Taking the file's blocks apart */

#define AS(type) ((const gk_block_##type *)block)

static inline void add_bits(uint8_t *restrict codes, const uint8_t *restrict bytes, int count, int from, int bits,
                            int to) {
    uint64_t mask = ((1u << bits) - 1) * 0x0101010101010101u, eight, sum;
    for (int i = 0; i < count; i += 8) {
        memcpy(&eight, bytes + i, 8);
        memcpy(&sum, codes + i, 8);
        sum |= (eight >> from & mask) << to;
        memcpy(codes + i, &sum, 8);
    }
}

static inline void add_nibbles(uint8_t *codes, const uint8_t *bytes, int count) {
    add_bits(codes, bytes, count, 0, 4, 0);
    add_bits(codes + count, bytes, count, 4, 4, 0);
}

static inline void add_in_order(uint8_t *codes, const uint8_t *bytes, int bits, int to) {
    for (int i = 0; i < RUN; i++)
        codes[i] |= (uint8_t)((bytes[i * bits / 8] >> i * bits % 8 & ((1 << bits) - 1)) << to);
}

/* The K types fill the lowest bits of 32 bytes with one run, and the next bits of the same bytes with the next. */
static inline void add_layer(uint8_t *codes, const uint8_t *bytes, int run, int bits, int to) {
    add_bits(codes, bytes + run * bits / 8 * RUN, RUN, run * bits % 8, bits, to);
}

static uint8_t trit(const gk_block_tq1_0 *block, int i) {
    static const uint8_t powers[] = {1, 3, 9, 27, 81};
    int span = i < 160 ? 32 : i < 240 ? 16 : 4, k = i < 160 ? i : i < 240 ? i - 160 : i - 240;
    const uint8_t *bytes = i < 160 ? block->qs : i < 240 ? block->more : block->last;
    return (uint8_t)((uint8_t)(bytes[k % span] * powers[k / span]) * 3 >> 8);
}

/* Puts a run's codes, a byte each, into zeroed `codes`, and its scales at its half of `own`. */
static void take_run(uint32_t type, const uint8_t *block, int run, uint8_t *codes, uint8_t *own) {
    switch (type) {
    case GK_TYPE_Q4_0:
    case GK_TYPE_IQ4_NL:
        add_nibbles(codes, AS(q4_0)->qs, 16);
        memcpy(own, block, 2);
        break;
    case GK_TYPE_Q4_1:
        add_nibbles(codes, AS(q4_1)->qs, 16);
        memcpy(own, block, 4);
        break;
    case GK_TYPE_Q5_0:
        add_nibbles(codes, AS(q5_0)->qs, 16);
        add_in_order(codes, AS(q5_0)->qh, 1, 4);
        memcpy(own, block, 2);
        break;
    case GK_TYPE_Q5_1:
        add_nibbles(codes, AS(q5_1)->qs, 16);
        add_in_order(codes, AS(q5_1)->qh, 1, 4);
        memcpy(own, block, 4);
        break;
    case GK_TYPE_Q8_0:
        memcpy(codes, AS(q8_0)->qs, RUN);
        memcpy(own, block, 2);
        break;
    case GK_TYPE_Q2_K:
        add_layer(codes, AS(q2_k)->qs, run, 2, 0);
        memcpy(own, AS(q2_k)->scales + 2 * run, 2);
        break;
    case GK_TYPE_Q3_K:
        add_layer(codes, AS(q3_k)->qs, run, 2, 0);
        add_layer(codes, AS(q3_k)->qh, run, 1, 2);
        for (int i = 0; i < 2; i++)
            own[i] = (uint8_t)gk_q3_k_scale(AS(q3_k)->scales, 2 * run + i);
        break;
    case GK_TYPE_Q4_K:
    case GK_TYPE_Q5_K:
        add_layer(codes, type == GK_TYPE_Q4_K ? AS(q4_k)->qs : AS(q5_k)->qs, run, 4, 0);
        if (type == GK_TYPE_Q5_K)
            add_layer(codes, AS(q5_k)->qh, run, 1, 4);
        own[0] = (uint8_t)gk_k4_scale(AS(q4_k)->scales, run);
        own[1] = (uint8_t)gk_k4_min(AS(q4_k)->scales, run);
        break;
    case GK_TYPE_Q6_K:
        add_bits(codes, AS(q6_k)->ql + run / 4 * 64 + run % 2 * RUN, RUN, run / 2 % 2 * 4, 4, 0);
        add_layer(codes, AS(q6_k)->qh, run, 2, 4);
        memcpy(own, AS(q6_k)->scales + 2 * run, 2);
        break;
    case GK_TYPE_Q1_0: add_in_order(codes, AS(q1_0)->qs + 4 * run, 1, 0); break;
    case GK_TYPE_Q2_0: add_in_order(codes, AS(q2_0)->qs + 8 * run, 2, 0); break;
    case GK_TYPE_TQ1_0:
        for (int i = 0; i < RUN; i++)
            codes[i] = trit(AS(tq1_0), RUN * run + i);
        break;
    case GK_TYPE_TQ2_0: add_layer(codes, AS(tq2_0)->qs, run, 2, 0); break;
    case GK_TYPE_IQ4_XS: add_nibbles(codes, AS(iq4_xs)->qs + 16 * run, 16); break;
    case GK_TYPE_MXFP4: add_nibbles(codes, AS(mxfp4)->qs, 16); break;
    default:
        add_nibbles(codes, AS(nvfp4)->qs + 16 * run, 8);
        add_nibbles(codes + 16, AS(nvfp4)->qs + 16 * run + 8, 8);
        memcpy(own, AS(nvfp4)->scales + 2 * run, 2);
    }
}

/* A block of a type with a codebook is a series of arrays. These are their starts, and the bytes that a unit has of
 * each. */
static const uint8_t codebook_fields[GK_TYPE_ID_END][4][2] = {
    [GK_TYPE_IQ1_S] = {{offsetof(gk_block_iq1_s, qs), 8}, {offsetof(gk_block_iq1_s, words), 4}},
    [GK_TYPE_IQ1_M] = {{offsetof(gk_block_iq1_m, qs), 8}, {offsetof(gk_block_iq1_m, qh), 4}},
    [GK_TYPE_IQ2_XXS] = {{offsetof(gk_block_iq2_xxs, runs), 16}},
    [GK_TYPE_IQ2_XS] = {{offsetof(gk_block_iq2_xs, qs), 16}},
    [GK_TYPE_IQ2_S] = {{offsetof(gk_block_iq2_s, qs), 8},
                       {offsetof(gk_block_iq2_s, signs), 8},
                       {offsetof(gk_block_iq2_s, qh), 2},
                       {offsetof(gk_block_iq2_s, scales), 2}},
    [GK_TYPE_IQ3_XXS] = {{offsetof(gk_block_iq3_xxs, qs), 16}, {offsetof(gk_block_iq3_xxs, words), 8}},
    [GK_TYPE_IQ3_S] = {{offsetof(gk_block_iq3_s, qs), 16},
                       {offsetof(gk_block_iq3_s, signs), 8},
                       {offsetof(gk_block_iq3_s, qh), 2},
                       {offsetof(gk_block_iq3_s, scales), 1}},
};

/* For the 256 weights from `block` on, of which the row has `count`. */
static void take_supers(const gk_type *type, const uint8_t *block, int64_t count, uint8_t *supers) {
    if (type->block_len < GK_LONGEST_BLOCK) { /* Short blocks start with their scale. */
        size_t size = type->id == GK_TYPE_MXFP4 ? 1 : 2;
        for (int64_t i = 0; i < count / type->block_len; i++)
            memcpy(supers + (size_t)i * size, block + i * type->block_bytes, size);
    } else if (type->id == GK_TYPE_IQ1_M) {
        memcpy(supers, AS(iq1_m)->words, 8);
    } else if (type->id == GK_TYPE_IQ4_XS) {
        memcpy(supers, block, 8);
    } else {
        memcpy(supers, block + type->scale_offset, 2 * (size_t)type->scale_count);
        if (type->id == GK_TYPE_IQ2_XS)
            memcpy(supers + 4, AS(iq2_xs)->scales, 8);
    }
}

#undef AS

/* ---- Putting units together */

/* Packs bits `from` to `from + bits` of each code. Group g has codes[4 g] to codes[4 g + 3]. */
static inline void put_plane(uint32_t *restrict words, const uint32_t *restrict codes, uint32_t from, uint32_t bits) {
    uint32_t mask = ((1u << bits) - 1) * 0x01010101u;
    for (uint32_t g = 0; g < 4; g++) {
        for (uint32_t i = 0; i < 4; i++) {
            if (bits == 1)
                words[g / 2] |= (codes[4 * g + i] >> from & mask) << (g % 2 * 4 + i);
            else
                words[g * bits / 8 * 4 + i] |= (codes[4 * g + i] >> from & mask) << g * bits % 8;
        }
    }
}

/* Fills zeroed `words` from the `count` weights of a row that start at `column`. */
static void take_unit(const gk_type *type, const uint8_t *row, uint32_t column, uint32_t count, uint32_t *words) {
    const gk_vk_layout *layout = &layouts[type->id];
    const uint8_t *block = row + (size_t)(column / type->block_len) * type->block_bytes;
    if (type->block_len == 1) {
        memcpy(words, block, (size_t)count * type->block_bytes);
        return;
    }
    if (layout->low_bits == 0) {
        uint8_t *dst = (uint8_t *)words;
        for (int i = 0; i < 4; i++) {
            const uint8_t *field = codebook_fields[type->id][i];
            memcpy(dst, block + field[0] + column / UNIT % UNITS_IN_BLOCK * field[1], field[1]);
            dst += field[1];
        }
        return;
    }
    uint32_t codes[UNIT / 4] = {0}, planes = 2 * (layout->low_bits + layout->high_bits);
    for (uint32_t i = 0; i < count / RUN; i++)
        take_run(type->id, type->block_len == RUN ? block + i * type->block_bytes : block,
                 (int)((column / RUN + i) & (type->block_len / RUN - 1)), (uint8_t *)codes + i * RUN,
                 (uint8_t *)(words + planes) + i * 2 * (layout->words - planes));
    for (int i = 0; i < UNIT / 4; i++)
        codes[i] = (codes[i] & 0xff0000ff) | (codes[i] >> 8 & 0xff00) | (codes[i] << 8 & 0xff0000);
    if (layout->low_bits == 4) /* The commonest, which is worth a copy with constant shifts. */
        put_plane(words, codes, 0, 4);
    else
        put_plane(words, codes, 0, layout->low_bits);
    if (layout->high_bits)
        put_plane(words + 2 * layout->low_bits, codes, layout->low_bits, layout->high_bits);
}

static void put_row(const gk_matrix *matrix, int64_t index, uint32_t *panel, size_t place) {
    const gk_type *type = matrix->type;
    const gk_vk_layout *layout = &layouts[type->id];
    const uint8_t *row = gk_matrix_row(matrix, index);
    uint32_t cols = (uint32_t)matrix->cols, words[UNIT];
    for (uint32_t column = 0; column < cols; column += UNIT, panel += PANEL * layout->words) {
        for (size_t i = 0; i < layout->words; i += 4)
            memset(words + i, 0, GK_VK_CHUNK);
        take_unit(type, row, column, GK_MIN(UNIT, cols - column), words);
        size_t i = 0;
        for (; i + 4 <= layout->words; i += 4)
            memcpy(panel + i * PANEL + 4 * place, words + i, GK_VK_CHUNK);
        for (; i < layout->words; i++)
            panel[i * PANEL + place] = words[i];
    }
    for (uint32_t column = 0; layout->supers && column < cols; column += GK_LONGEST_BLOCK) {
        memset(words, 0, GK_VK_CHUNK);
        take_supers(type, row + gk_row_bytes(type, column), GK_MIN(GK_LONGEST_BLOCK, cols - column), (uint8_t *)words);
        for (size_t i = 0; i < layout->supers; i++, panel += PANEL)
            panel[place] = words[i];
    }
}

uint64_t gk_vk_bundle_rows(const gk_vk_bundle *bundle) {
    uint64_t rows = 0;
    for (int i = 0; i < bundle->count; i++)
        rows += (uint64_t)bundle->matrices[i].rows;
    return rows;
}

uint64_t gk_vk_bundle_panels(const gk_vk_bundle *bundle) {
    return gk_vk_ceil_div(gk_vk_bundle_rows(bundle), PANEL);
}

static uint64_t weight_chunks(const gk_matrix *matrix) {
    const gk_vk_layout *layout = &layouts[matrix->type->id];
    uint64_t units = gk_vk_ceil_div((uint64_t)matrix->cols, UNIT);
    return (units * layout->words + gk_vk_ceil_div(units, UNITS_IN_BLOCK) * layout->supers) * PANEL / 4;
}

uint64_t gk_vk_affine_at(const gk_vk_bundle *bundle) {
    for (int i = 0; i < bundle->count; i++)
        if (bundle->matrices[i].bias || bundle->matrices[i].scale)
            return weight_chunks(bundle->matrices);
    return 0;
}

uint64_t gk_vk_panel_bytes(const gk_vk_bundle *bundle) {
    return weight_chunks(bundle->matrices) * GK_VK_CHUNK + (gk_vk_affine_at(bundle) ? PANEL * 2 * sizeof(float) : 0);
}

void gk_vk_pack_panel(const gk_vk_bundle *bundle, uint64_t panel, uint32_t *dst) {
    /* NOLINTNEXTLINE(clang-analyzer-core.DivideZero): a matrix has rows. */
    uint64_t panels = gk_vk_bundle_panels(bundle), first = panel % panels * PANEL, affine_at = gk_vk_affine_at(bundle);
    int64_t choice = (int64_t)(panel / panels);
    memset(dst, 0, gk_vk_panel_bytes(bundle));
    for (size_t place = 0; place < GK_MIN(PANEL, gk_vk_bundle_rows(bundle) - first); place++) {
        int64_t row = (int64_t)(first + place);
        const gk_matrix *matrix = bundle->matrices + (bundle->alternates ? row % 2 : 0);
        for (row /= bundle->alternates ? 2 : 1; row >= matrix->rows; matrix++)
            row -= matrix->rows;
        row += choice * matrix->stride;
        put_row(matrix, row, dst, place);
        float affine[] = {matrix->scale ? matrix->scale[choice] : 1, matrix->bias ? matrix->bias[row] : 0};
        if (affine_at)
            memcpy(dst + 4 * affine_at + 2 * place, affine, sizeof affine);
    }
}
