/* The plain decoders, which define what each block means. Inner loops have a fixed length and shift, so compilers
 * vectorize them. */
#include "format/decode.h"

#include <math.h>

#include "base/half.h"
#include "format/blocks.h"

static const int8_t iq4_levels[16] = {GK_IQ4_LEVELS}, fp4_levels[16] = {GK_FP4_LEVELS};

void gk_decode_f32(const void *restrict src, float *restrict dst, int64_t count) {
    memcpy(dst, src, (size_t)count * sizeof *dst);
}

void gk_decode_f16(const void *restrict src, float *restrict dst, int64_t count) {
    gk_f16_to_f32_row(src, dst, (size_t)count);
}

void gk_decode_bf16(const void *restrict src, float *restrict dst, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        dst[i] = gk_bf16_to_f32(((const uint16_t *)src)[i]);
}

/* The 32 codes of a block, with a fifth bit if there is a `qh`. */
static inline void unpack_codes(const uint8_t *restrict qs, const uint8_t *restrict qh, uint8_t *restrict codes) {
#pragma GCC unroll 1 /* Unrolled, as at -O3, it is no longer vectorized. */
    for (int i = 0; i < 16; i++) {
        codes[i] = qs[i] & 15;
        codes[i + 16] = qs[i] >> 4;
    }
    for (int i = 0; qh && i < 32; i++)
        codes[i] |= (qh[i / 8] >> i % 8 & 1) << 4;
}

static inline void decode_centred(uint16_t d, const uint8_t *qs, const uint8_t *qh, float *restrict dst) {
    uint8_t codes[32];
    unpack_codes(qs, qh, codes);
    float scale = gk_f16_to_f32(d);
    for (int i = 0; i < 32; i++)
        dst[i] = scale * (float)(codes[i] - (qh ? 16 : 8));
}

static inline void decode_offset(uint16_t d, uint16_t m, const uint8_t *qs, const uint8_t *qh, float *restrict dst) {
    uint8_t codes[32];
    unpack_codes(qs, qh, codes);
    float scale = gk_f16_to_f32(d), min = gk_f16_to_f32(m);
    for (int i = 0; i < 32; i++)
        dst[i] = scale * (float)codes[i] + min;
}

/* The low nibbles of `bytes` bytes, and then their high ones. */
static inline void decode_levels(const int8_t levels[16], float scale, const uint8_t *qs, int bytes,
                                 float *restrict dst) {
    for (int i = 0; i < bytes; i++) {
        dst[i] = scale * (float)levels[qs[i] & 15];
        dst[i + bytes] = scale * (float)levels[qs[i] >> 4];
    }
}

void gk_decode_q4_0(const void *restrict src, float *restrict dst, int64_t count) {
    for (const gk_block_q4_0 *block = src; count > 0; block++, dst += 32, count -= 32)
        decode_centred(block->d, block->qs, NULL, dst);
}

void gk_decode_q4_1(const void *restrict src, float *restrict dst, int64_t count) {
    for (const gk_block_q4_1 *block = src; count > 0; block++, dst += 32, count -= 32)
        decode_offset(block->d, block->m, block->qs, NULL, dst);
}

void gk_decode_q5_0(const void *restrict src, float *restrict dst, int64_t count) {
    for (const gk_block_q5_0 *block = src; count > 0; block++, dst += 32, count -= 32)
        decode_centred(block->d, block->qs, block->qh, dst);
}

void gk_decode_q5_1(const void *restrict src, float *restrict dst, int64_t count) {
    for (const gk_block_q5_1 *block = src; count > 0; block++, dst += 32, count -= 32)
        decode_offset(block->d, block->m, block->qs, block->qh, dst);
}

void gk_decode_q8_0(const void *restrict src, float *restrict dst, int64_t count) {
    for (const gk_block_q8_0 *block = src; count > 0; block++, dst += 32, count -= 32) {
        float scale = gk_f16_to_f32(block->d);
        for (int i = 0; i < 32; i++)
            dst[i] = scale * (float)block->qs[i];
    }
}

void gk_decode_iq4_nl(const void *restrict src, float *restrict dst, int64_t count) {
    for (const gk_block_iq4_nl *block = src; count > 0; block++, dst += 32, count -= 32)
        decode_levels(iq4_levels, gk_f16_to_f32(block->d), block->qs, 16, dst);
}

void gk_decode_iq4_xs(const void *restrict src, float *restrict dst, int64_t count) {
    for (const gk_block_iq4_xs *block = src; count > 0; block++, count -= 256)
        for (int run = 0; run < 8; run++, dst += 32)
            decode_levels(iq4_levels, gk_f16_to_f32(block->d) * (float)gk_iq4_xs_scale(block, run),
                          block->qs + 16 * run, 16, dst);
}

/* Without its sign, and with no thought for NaN. */
static inline float e4m3_magnitude(uint8_t bits) {
    uint32_t low = bits & 127;
    return low < 8 ? (float)low * 0x1p-9f : gk_f32_from_bits((low << 20) + ((127 - 7) << 23));
}

void gk_decode_f8_e4m3(const void *restrict src, float *restrict dst, int64_t count) {
    for (const uint8_t *bits = src; count > 0; bits++, count--) {
        float magnitude = (*bits & 127) == 127 ? NAN : e4m3_magnitude(*bits);
        *dst++ = *bits & 128 ? -magnitude : magnitude;
    }
}

/* The levels are doubled, so the next two halve their scales. */

void gk_decode_mxfp4(const void *restrict src, float *restrict dst, int64_t count) {
    for (const gk_block_mxfp4 *block = src; count > 0; block++, dst += 32, count -= 32) {
        uint32_t e = block->exponent;
        decode_levels(fp4_levels, gk_f32_from_bits(e < 2 ? 0x200000u << e : (e - 1) << 23), block->qs, 16, dst);
    }
}

void gk_decode_nvfp4(const void *restrict src, float *restrict dst, int64_t count) {
    for (const gk_block_nvfp4 *block = src; count > 0; block++, count -= 64)
        for (int group = 0; group < 4; group++, dst += 16) {
            float scale = block->scales[group] == 127 ? 0 : e4m3_magnitude(block->scales[group]) / 2;
            decode_levels(fp4_levels, scale, block->qs + 8 * group, 8, dst);
        }
}

void gk_decode_q1_0(const void *restrict src, float *restrict dst, int64_t count) {
    for (const gk_block_q1_0 *block = src; count > 0; block++, dst += 128, count -= 128) {
        float scale = gk_f16_to_f32(block->d);
        for (int i = 0; i < 128; i++)
            dst[i] = block->qs[i / 8] >> i % 8 & 1 ? scale : -scale;
    }
}

void gk_decode_q2_0(const void *restrict src, float *restrict dst, int64_t count) {
    for (const gk_block_q2_0 *block = src; count > 0; block++, dst += 64, count -= 64) {
        float scale = gk_f16_to_f32(block->d);
        for (int i = 0; i < 64; i++)
            dst[i] = scale * (float)((block->qs[i / 4] >> 2 * (i % 4) & 3) - 1);
    }
}

/* A byte is a fraction of 256, whose digits in base 3 are codes. Returns the end of what it wrote. */
static inline float *decode_trits(float scale, const uint8_t *qs, int bytes, int digits, float *restrict dst) {
    for (int digit = 0, power = 1; digit < digits; digit++, power *= 3)
        for (int i = 0; i < bytes; i++)
            *dst++ = scale * (float)(((uint8_t)(qs[i] * power) * 3 >> 8) - 1);
    return dst;
}

void gk_decode_tq1_0(const void *restrict src, float *restrict dst, int64_t count) {
    for (const gk_block_tq1_0 *block = src; count > 0; block++, count -= 256) {
        float scale = gk_f16_to_f32(block->d);
        dst = decode_trits(scale, block->qs, 32, 5, dst);
        dst = decode_trits(scale, block->more, 16, 5, dst);
        dst = decode_trits(scale, block->last, 4, 4, dst);
    }
}

/* K-quants keep a bit field of weight `i` of run `run` (of 32 weights) in one of these places. */

static inline int one_bit(const uint8_t *bytes, int run, int i) {
    return bytes[i] >> run & 1;
}

static inline int two_bits(const uint8_t *bytes, int run, int i) {
    return bytes[32 * (run / 4) + i] >> 2 * (run % 4) & 3;
}

static inline int four_bits(const uint8_t *bytes, int run, int i) {
    return bytes[32 * (run / 2) + i] >> 4 * (run % 2) & 15;
}

void gk_decode_tq2_0(const void *restrict src, float *restrict dst, int64_t count) {
    for (const gk_block_tq2_0 *block = src; count > 0; block++, count -= 256)
        for (int run = 0; run < 8; run++, dst += 32) {
            float scale = gk_f16_to_f32(block->d);
            for (int i = 0; i < 32; i++)
                dst[i] = scale * (float)(two_bits(block->qs, run, i) - 1);
        }
}

void gk_decode_q2_k(const void *restrict src, float *restrict dst, int64_t count) {
    for (const gk_block_q2_k *block = src; count > 0; block++, count -= 256)
        for (int group = 0; group < 16; group++, dst += 16) {
            float scale = gk_f16_to_f32(block->d) * (float)(block->scales[group] & 15);
            float min = gk_f16_to_f32(block->dmin) * (float)(block->scales[group] >> 4);
            for (int i = 0; i < 16; i++)
                dst[i] = scale * (float)two_bits(block->qs, group / 2, 16 * (group % 2) + i) - min;
        }
}

void gk_decode_q3_k(const void *restrict src, float *restrict dst, int64_t count) {
    for (const gk_block_q3_k *block = src; count > 0; block++, count -= 256)
        for (int group = 0; group < 16; group++, dst += 16) {
            float scale = gk_f16_to_f32(block->d) * (float)gk_q3_k_scale(block->scales, group);
            int run = group / 2, first = 16 * (group % 2);
            for (int i = 0; i < 16; i++)
                dst[i] =
                    scale * (float)(two_bits(block->qs, run, first + i) + 4 * one_bit(block->qh, run, first + i) - 4);
        }
}

void gk_decode_q4_k(const void *restrict src, float *restrict dst, int64_t count) {
    for (const gk_block_q4_k *block = src; count > 0; block++, count -= 256)
        for (int run = 0; run < 8; run++, dst += 32) {
            float scale = gk_f16_to_f32(block->d) * (float)gk_k4_scale(block->scales, run);
            float min = gk_f16_to_f32(block->dmin) * (float)gk_k4_min(block->scales, run);
            for (int i = 0; i < 32; i++)
                dst[i] = scale * (float)four_bits(block->qs, run, i) - min;
        }
}

void gk_decode_q5_k(const void *restrict src, float *restrict dst, int64_t count) {
    for (const gk_block_q5_k *block = src; count > 0; block++, count -= 256)
        for (int run = 0; run < 8; run++, dst += 32) {
            float scale = gk_f16_to_f32(block->d) * (float)gk_k4_scale(block->scales, run);
            float min = gk_f16_to_f32(block->dmin) * (float)gk_k4_min(block->scales, run);
            for (int i = 0; i < 32; i++)
                dst[i] = scale * (float)(four_bits(block->qs, run, i) + 16 * one_bit(block->qh, run, i)) - min;
        }
}

void gk_decode_q6_k(const void *restrict src, float *restrict dst, int64_t count) {
    for (const gk_block_q6_k *block = src; count > 0; block++, count -= 256)
        for (int group = 0; group < 16; group++, dst += 16) {
            float scale = gk_f16_to_f32(block->d) * (float)block->scales[group];
            const uint8_t *low = block->ql + 64 * (group / 8) + 16 * (group % 4);
            int run = group / 2, first = 16 * (group % 2), shift = 4 * (group / 4 % 2);
            for (int i = 0; i < 16; i++)
                dst[i] = scale * (float)((low[i] >> shift & 15) + 16 * two_bits(block->qh, run, first + i) - 32);
        }
}
