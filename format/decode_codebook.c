/* The plain decoders of the types with a codebook. A block is 32 groups of 8 weights, and 4 groups make a run. */
#include "format/decode.h"

#include <stdbool.h>

#include "base/half.h"
#include "format/blocks.h"
#include "format/codebooks.h"

static inline uint32_t join(const uint16_t halves[2]) {
    return halves[0] | (uint32_t)halves[1] << 16;
}

static inline unsigned nibble(const uint8_t *bytes, int index) {
    return bytes[index / 2] >> 4 * (index % 2) & 15;
}

static inline float odd_multiple(float unit, unsigned s) {
    return unit * (float)(2 * s + 1);
}

/* The eighth sign makes the count of negative weights even. */
static inline unsigned complete_signs(uint32_t bits) {
    return (bits & 127) | (unsigned)__builtin_parity(bits & 127) << 7;
}

static inline void decode_row(const gk_codebook *book, int width, unsigned row, unsigned signs, float scale,
                              float *restrict dst) {
    for (int j = 0; j < width; j++) {
        float size = scale * (float)gk_codebook_value(book, row, j);
        dst[j] = gk_f32_from_bits(gk_f32_bits(size) ^ signs >> j << 31);
    }
}

void gk_decode_iq2_xxs(const void *restrict src, float *restrict dst, int64_t count) {
    for (const gk_block_iq2_xxs *block = src; count > 0; block++, count -= 256) {
        float unit = gk_f16_to_f32(block->d) / 8;
        for (int g = 0; g < 32; g++, dst += 8) {
            uint32_t word = join(block->runs[g / 4].word);
            decode_row(&gk_iq2_xxs_codebook, 8, block->runs[g / 4].qs[g % 4], complete_signs(word >> 7 * (g % 4)),
                       odd_multiple(unit, word >> 28), dst);
        }
    }
}

void gk_decode_iq2_xs(const void *restrict src, float *restrict dst, int64_t count) {
    for (const gk_block_iq2_xs *block = src; count > 0; block++, count -= 256) {
        float unit = gk_f16_to_f32(block->d) / 8;
        for (int g = 0; g < 32; g++, dst += 8)
            decode_row(&gk_iq2_xs_codebook, 8, block->qs[g] & 511, complete_signs(block->qs[g] >> 9),
                       odd_multiple(unit, nibble(block->scales, g / 2)), dst);
    }
}

void gk_decode_iq2_s(const void *restrict src, float *restrict dst, int64_t count) {
    for (const gk_block_iq2_s *block = src; count > 0; block++, count -= 256) {
        float unit = gk_f16_to_f32(block->d) / 8;
        for (int g = 0; g < 32; g++, dst += 8)
            decode_row(&gk_iq2_s_codebook, 8, block->qs[g] | (block->qh[g / 4] >> 2 * (g % 4) & 3) << 8,
                       block->signs[g], odd_multiple(unit, nibble(block->scales, g / 2)), dst);
    }
}

/* In the IQ3 types a group is two rows of four. */

void gk_decode_iq3_xxs(const void *restrict src, float *restrict dst, int64_t count) {
    for (const gk_block_iq3_xxs *block = src; count > 0; block++, count -= 256) {
        float unit = gk_f16_to_f32(block->d) / 4;
        for (int k = 0; k < 64; k++, dst += 4) {
            uint32_t word = join(block->words[k / 8]);
            decode_row(&gk_iq3_xxs_codebook, 4, block->qs[k], complete_signs(word >> 7 * (k / 2 % 4)) >> 4 * (k % 2),
                       odd_multiple(unit, word >> 28), dst);
        }
    }
}

void gk_decode_iq3_s(const void *restrict src, float *restrict dst, int64_t count) {
    for (const gk_block_iq3_s *block = src; count > 0; block++, count -= 256) {
        float unit = gk_f16_to_f32(block->d);
        for (int k = 0; k < 64; k++, dst += 4)
            decode_row(&gk_iq3_s_codebook, 4, block->qs[k] | (block->qh[k / 8] >> k % 8 & 1) << 8,
                       nibble(block->signs, k), odd_multiple(unit, nibble(block->scales, k / 8)), dst);
    }
}

/* The IQ1 types have no signs. A whole row is moved up or down by an eighth instead. */

static inline void decode_shifted_row(unsigned row, bool down, float scale, float *restrict dst) {
    for (int j = 0; j < 8; j++)
        dst[j] = scale * ((float)gk_codebook_value(&gk_iq1_codebook, row, j) + (down ? -0.125f : 0.125f));
}

void gk_decode_iq1_s(const void *restrict src, float *restrict dst, int64_t count) {
    for (const gk_block_iq1_s *block = src; count > 0; block++, count -= 256) {
        float unit = gk_f16_to_f32(block->d);
        for (int g = 0; g < 32; g++, dst += 8) {
            unsigned word = block->words[g / 4];
            decode_shifted_row(block->qs[g] | (word >> 3 * (g % 4) & 7) << 8, word >> 15,
                               odd_multiple(unit, word >> 12 & 7), dst);
        }
    }
}

void gk_decode_iq1_m(const void *restrict src, float *restrict dst, int64_t count) {
    for (const gk_block_iq1_m *block = src; count > 0; block++, count -= 256) {
        uint16_t d = 0;
        for (int i = 0; i < 4; i++)
            d |= block->words[i] >> 12 << 4 * i;
        float unit = gk_f16_to_f32(d);
        for (int g = 0; g < 32; g++, dst += 8) {
            unsigned high = nibble(block->qh, g), s = block->words[g / 8] >> 3 * (g / 2 % 4) & 7;
            decode_shifted_row(block->qs[g] | (high & 7) << 8, high & 8, odd_multiple(unit, s), dst);
        }
    }
}
