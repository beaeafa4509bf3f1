/* Packing blocks into the layouts of spec/blocks.md, every lane at once. */
#ifndef GK_QUANTIZE_PACK_H
#define GK_QUANTIZE_PACK_H

#include <stddef.h>

#include "quantize/block.h"

/* Each lane's block, four bytes to a word. */
typedef struct {
    lane_words words[(sizeof(gk_block_q6_k) + 3) / 4];
} packed;

#define AT(type, field) ((unsigned)offsetof(gk_block_##type, field))

/* Puts the low `width` bits of `value` at bit `shift` of byte `byte`. */
static inline void put(packed *out, unsigned byte, unsigned shift, unsigned width, lane_ints value) {
    out->words[byte / 4] |= ((lane_words)value & ((1u << width) - 1)) << (byte % 4 * 8 + shift);
}

static inline void put_half(packed *out, unsigned byte, lanes value) {
    put(out, byte, 0, 16, half_bits(value));
}

/* Puts `width` bits of each code, from bit `from` up, in the order that most fields share: `run` codes go to as many
 * bytes, the next `run` above them in the same bytes, and so on until those are full. */
static inline void put_codes(packed *out, unsigned byte, const lane_ints *codes, unsigned count, unsigned from,
                             unsigned width, unsigned run) {
    for (const lane_ints *end = codes + count; codes < end; codes += run * 8 / width)
        for (unsigned i = 0; i < run; i++) {
            lane_ints bits = {0};
#pragma GCC unroll 8
            for (unsigned k = 0; k < 8 / width; k++)
                bits |= (codes[k * run + i] >> from & ((1 << width) - 1)) << k * width;
            put(out, byte++, 0, 8, bits);
        }
}

static inline lane_ints code_of(const gk_scheme *scheme, lanes level) {
    if (scheme->levels == GK_LEVELS_WHOLE)
        return to_ints(scheme->id == GK_TYPE_Q8_0 ? level : level - scheme->low);
    if (scheme->levels == GK_LEVELS_FP4) {
        lanes size = magnitude(level);
        return to_ints(lesser(size, lesser(size / 2 + 2, size / 4 + 4))) | ((level < 0) & 8);
    }
    lane_ints code = {0};
    for (int i = 1; i < 16; i++)
        code -= level >= uneven_levels[i];
    return code;
}

/* Q4_0 to Q5_1, and IQ4_NL: the fields that a type has follow one another. */
static void pack_small(const gk_scheme *scheme, const block *in, const lane_ints *codes, packed *out) {
    unsigned byte = 2;
    put_half(out, 0, in->unit.scale);
    if (has_offset(scheme)) {
        put_half(out, byte, in->unit.offset);
        byte += 2;
    }
    if (scheme->id == GK_TYPE_Q5_0 || scheme->id == GK_TYPE_Q5_1) {
        put_codes(out, byte, codes, 32, 4, 1, 1);
        byte += 4;
    }
    put_codes(out, byte, codes, 32, 0, 4, 16);
}

static void pack_q8_0(const block *in, const lane_ints *codes, packed *out) {
    put_half(out, AT(q8_0, d), in->unit.scale);
    put_codes(out, AT(q8_0, qs), codes, 32, 0, 8, 32);
}

static void pack_mxfp4(const block *in, const lane_ints *codes, packed *out) {
    put(out, AT(mxfp4, exponent), 0, 8, ((lane_ints)in->unit.scale >> 23) + 1); /* The levels are doubled. */
    put_codes(out, AT(mxfp4, qs), codes, 32, 0, 4, 16);
}

static void pack_q2_k(const block *in, const lane_ints *codes, packed *out) {
    put_half(out, AT(q2_k, d), in->unit.scale);
    put_half(out, AT(q2_k, dmin), -in->unit.offset);
    for (unsigned g = 0; g < 16; g++)
        put(out, AT(q2_k, scales) + g, 0, 8, to_ints(in->multiples[g].scale + in->multiples[g].offset * 16));
    put_codes(out, AT(q2_k, qs), codes, 256, 0, 2, 32);
}

static void pack_q3_k(const block *in, const lane_ints *codes, packed *out) {
    lane_ints scales[16];
    for (int g = 0; g < 16; g++)
        scales[g] = to_ints(in->multiples[g].scale) + 32;
    put_half(out, AT(q3_k, d), in->unit.scale);
    put_codes(out, AT(q3_k, scales), scales, 16, 0, 4, 8);
    put_codes(out, AT(q3_k, scales) + 8, scales, 16, 4, 2, 4);
    put_codes(out, AT(q3_k, qs), codes, 256, 0, 2, 32);
    put_codes(out, AT(q3_k, qh), codes, 256, 2, 1, 32);
}

/* One of the two sets of eight 6-bit multiples in Q4_K and Q5_K: 0 for scales, 1 for minimums. */
static void put_k4_multiples(packed *out, unsigned set, unsigned g, lanes multiples) {
    unsigned byte = AT(q4_k, scales) + 4 * set + g % 4;
    if (g < 4) {
        put(out, byte, 0, 6, to_ints(multiples));
    } else {
        put(out, AT(q4_k, scales) + 4 + g, 4 * set, 4, to_ints(multiples));
        put(out, byte, 6, 2, to_ints(multiples) >> 4);
    }
}

static void pack_q4_k_or_q5_k(bool fifth_bit, const block *in, const lane_ints *codes, packed *out) {
    put_half(out, AT(q4_k, d), in->unit.scale);
    put_half(out, AT(q4_k, dmin), -in->unit.offset);
    for (unsigned g = 0; g < 8; g++) {
        put_k4_multiples(out, 0, g, in->multiples[g].scale);
        put_k4_multiples(out, 1, g, in->multiples[g].offset);
    }
    put_codes(out, fifth_bit ? AT(q5_k, qs) : AT(q4_k, qs), codes, 256, 0, 4, 32);
    if (fifth_bit)
        put_codes(out, AT(q5_k, qh), codes, 256, 4, 1, 32);
}

static void pack_q6_k(const block *in, const lane_ints *codes, packed *out) {
    put_half(out, AT(q6_k, d), in->unit.scale);
    for (unsigned g = 0; g < 16; g++)
        put(out, AT(q6_k, scales) + g, 0, 8, to_ints(in->multiples[g].scale));
    put_codes(out, AT(q6_k, ql), codes, 256, 0, 4, 64);
    put_codes(out, AT(q6_k, qh), codes, 256, 4, 2, 32);
}

static void pack_iq4_xs(const block *in, const lane_ints *codes, packed *out) {
    lane_ints scales[8];
    for (int g = 0; g < 8; g++)
        scales[g] = to_ints(in->multiples[g].scale) + 32;
    put_half(out, AT(iq4_xs, d), in->unit.scale);
    put_codes(out, AT(iq4_xs, scales_low), scales, 8, 0, 4, 1);
    put_codes(out, AT(iq4_xs, scales_high), scales, 8, 4, 2, 1);
    put_codes(out, AT(iq4_xs, qs), codes, 256, 0, 4, 16);
}

static void pack_fields(const gk_scheme *scheme, const block *in, packed *out) {
    lane_ints codes[GK_MAX_BLOCK];
    for (int i = 0; i < scheme->groups * scheme->group_len; i++)
        codes[i] = code_of(scheme, in->levels[i]);
    switch (scheme->id) {
    case GK_TYPE_Q8_0: pack_q8_0(in, codes, out); break;
    case GK_TYPE_MXFP4: pack_mxfp4(in, codes, out); break;
    case GK_TYPE_Q2_K: pack_q2_k(in, codes, out); break;
    case GK_TYPE_Q3_K: pack_q3_k(in, codes, out); break;
    case GK_TYPE_Q4_K: pack_q4_k_or_q5_k(false, in, codes, out); break;
    case GK_TYPE_Q5_K: pack_q4_k_or_q5_k(true, in, codes, out); break;
    case GK_TYPE_Q6_K: pack_q6_k(in, codes, out); break;
    case GK_TYPE_IQ4_XS: pack_iq4_xs(in, codes, out); break;
    default: pack_small(scheme, in, codes, out); break;
    }
}

/* Writes the first `count` lanes' blocks of `size` bytes, `stride` apart. */
static void write_blocks(const packed *in, size_t size, int count, uint8_t *dst, size_t stride) {
    for (int lane = 0; lane < count; lane++, dst += stride) {
        for (size_t w = 0; w < size / 4; w++)
            memcpy(dst + 4 * w, &(uint32_t){in->words[w][lane]}, 4);
        if (size % 4 == 1)
            dst[size - 1] = (uint8_t)in->words[size / 4][lane];
        if (size % 4 == 2)
            memcpy(dst + size - 2, &(uint16_t){(uint16_t)in->words[size / 4][lane]}, 2);
    }
}

#endif
