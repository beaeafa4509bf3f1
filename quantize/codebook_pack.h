/* Packing the blocks of the codebook types, in the terms of spec/blocks.md. */
#ifndef GK_QUANTIZE_CODEBOOK_PACK_H
#define GK_QUANTIZE_CODEBOOK_PACK_H

#include "quantize/pack.h"

/* Puts the low `width` bits of `value` at bit `bit` of the array that starts at `byte`. */
static inline void put_bits(packed *out, unsigned byte, unsigned bit, unsigned width, lane_ints value) {
    lane_words field = (lane_words)value & ((1u << width) - 1);
    bit += 8 * byte;
    out->words[bit / 32] |= field << bit % 32;
    if (bit % 32 + width > 32)
        out->words[bit / 32 + 1] |= field >> (32 - bit % 32);
}

/* Sets A<width>[k], where A starts at `byte`. */
static inline void put_field(packed *out, unsigned byte, unsigned width, unsigned k, lane_ints value) {
    put_bits(out, byte, width * k, width, value);
}

/* An octet's fields. Its group's step comes with each of the group's octets, and setting it again does no harm. */
typedef struct {
    lane_ints row, second_row, signs, step;
} octet_fields;

static octet_fields fields_of(const gk_scheme *scheme, const block *in, unsigned o) {
    const lanes *levels = in->levels + 8 * o;
    lanes odd = in->multiples[8 * o / (unsigned)scheme->group_len].scale / scheme->codebook.fraction;
    octet_fields f = {.row = in->rows[o][0], .second_row = in->rows[o][1], .step = to_ints(odd) >> 1};
    if (scheme->codebook.signs == GK_SHIFT_OCTETS || scheme->codebook.signs == GK_SHIFT_GROUPS)
        f.signs = levels[0] < nearest(levels[0]);
    else
        for (int i = 0; i < 8; i++)
            f.signs |= (levels[i] < 0) & 1 << i;
    return f;
}

static void pack_octet(gk_type_id type, unsigned o, octet_fields f, packed *out) {
    const unsigned r = o / 4, l = o % 4;
    switch (type) {
    case GK_TYPE_IQ2_XXS:
        put_field(out, AT(iq2_xxs, runs[0].qs) + 8 * r, 8, l, f.row);
        put_field(out, AT(iq2_xxs, runs[0].word) + 8 * r, 7, l, f.signs);
        put_field(out, AT(iq2_xxs, runs[0].word) + 8 * r, 4, 7, f.step);
        break;
    case GK_TYPE_IQ2_XS:
        put_field(out, AT(iq2_xs, qs), 16, o, f.row | f.signs << 9);
        put_field(out, AT(iq2_xs, scales), 4, o / 2, f.step);
        break;
    case GK_TYPE_IQ2_S:
        put_field(out, AT(iq2_s, qs), 8, o, f.row);
        put_field(out, AT(iq2_s, qh), 2, o, f.row >> 8);
        put_field(out, AT(iq2_s, signs), 8, o, f.signs);
        put_field(out, AT(iq2_s, scales), 4, o / 2, f.step);
        break;
    case GK_TYPE_IQ3_XXS:
        put_field(out, AT(iq3_xxs, qs), 16, o, f.row | f.second_row << 8);
        put_field(out, AT(iq3_xxs, words) + 4 * r, 7, l, f.signs);
        put_field(out, AT(iq3_xxs, words) + 4 * r, 4, 7, f.step);
        break;
    case GK_TYPE_IQ3_S:
        put_field(out, AT(iq3_s, qs), 16, o, (f.row & 255) | f.second_row << 8);
        put_field(out, AT(iq3_s, qh), 2, o, f.row >> 8 | f.second_row >> 8 << 1);
        put_field(out, AT(iq3_s, signs), 8, o, f.signs);
        put_field(out, AT(iq3_s, scales), 4, r, f.step);
        break;
    case GK_TYPE_IQ1_S:
        put_field(out, AT(iq1_s, qs), 8, o, f.row);
        put_field(out, AT(iq1_s, words) + 2 * r, 3, l, f.row >> 8);
        put_field(out, AT(iq1_s, words) + 2 * r, 4, 3, f.step | (f.signs & 8));
        break;
    default:
        put_field(out, AT(iq1_m, qs), 8, o, f.row);
        put_field(out, AT(iq1_m, qh), 4, o, f.row >> 8 | (f.signs & 8));
        put_field(out, AT(iq1_m, words) + o / 8 * 2, 3, o / 2 % 4, f.step);
        break;
    }
}

static void pack_coded(const gk_scheme *scheme, const block *in, packed *out) {
    if (scheme->id == GK_TYPE_IQ1_M)
        for (unsigned k = 0; k < 4; k++)
            put_field(out, AT(iq1_m, words) + 2 * k, 4, 3, half_bits(in->unit.scale) >> 4 * k);
    else
        put_half(out, 0, in->unit.scale);
    for (unsigned o = 0; o < GK_MAX_BLOCK / 8; o++)
        pack_octet(scheme->id, o, fields_of(scheme, in, o), out);
}

#endif
