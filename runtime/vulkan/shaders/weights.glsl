/* Decoding weights, a run of 32 at a time. spec/blocks.md defines the blocks, and panels.h how they are arranged. */

layout(constant_id = 1) const uint TYPE = 0;
const uint F32 = 0, F16 = 1, Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8, Q2_K = 10, Q3_K = 11, Q4_K = 12,
           Q5_K = 13, Q6_K = 14, IQ4_NL = 20, IQ4_XS = 23, BF16 = 30;

layout(push_constant) uniform Args { gk_vk_matrix_args args; };
layout(binding = 0) readonly buffer Panels { uvec4 chunks[]; };

uint row_at; /* The first chunk of the row that this thread decodes. */

void choose_row(uint row) {
    row_at = row / GK_VK_PANEL * args.panel_stride + row % GK_VK_PANEL;
}

uint run_count() {
    return (args.cols + GK_VK_RUN - 1) / GK_VK_RUN;
}

uvec4 chunk(uint index) {
    return chunks[row_at + index * GK_VK_PANEL];
}

/* The bits of the row from an even byte to the end of its word. */
uint bits_at(uint byte) {
    return chunks[row_at + byte / 16 * GK_VK_PANEL][byte / 4 % 4] >> byte % 4 * 8;
}

uint rest(uint byte) {
    return bits_at(args.rest_at * 16 + byte);
}

/* Scales are often subnormal, and a device may flush those to zero in unpackHalf2x16. */
float scale_of(uint bits) {
    float tiny = float(bits & 0x3ff) * ((bits & 0x8000) == 0 ? 1.0 : -1.0) * (1.0 / 16777216);
    return (bits & 0x7c00) == 0 ? tiny : unpackHalf2x16(bits).x;
}

/* `width` bits out of each of 16 bytes. */
uvec4 field(uvec4 bytes, uint shift, uint width) {
    return bytes >> shift & ((1u << width) - 1) * 0x01010101;
}

/* One of 16 bits into each of 16 bytes. */
uvec4 spread(uint bits) {
    return (uvec4(bits) >> uvec4(0, 4, 8, 12) & 15) * 0x00204081 & 0x01010101;
}

/* Sixteen weights: scale * code + offset, with a code in each byte. */
struct Group {
    uvec4 codes;
    float scale, offset;
};

Group centred(uvec4 codes, float scale, float middle) {
    return Group(codes, scale, -middle * scale);
}

/* `side` is 0 or 1 for the first or second group of the run. */
Group small_block_group(uint run, uint side) {
    if (TYPE == Q8_0)
        return centred(chunk(2 * run + side) ^ 0x80808080, scale_of(rest(2 * run)), 128);
    uvec4 codes = field(chunk(run), 4 * side, 4);
    if (TYPE == Q4_0)
        return centred(codes, scale_of(rest(2 * run)), 8);
    if (TYPE == IQ4_NL)
        return Group(codes, scale_of(rest(2 * run)), 0);
    if (TYPE == Q5_0)
        return centred(codes | spread(rest(6 * run + 2 + 2 * side)) << 4, scale_of(rest(6 * run)), 16);
    if (TYPE == Q5_1)
        codes |= spread(rest(8 * run + 4) >> 16 * side) << 4;
    uint d_m = rest((TYPE == Q5_1 ? 8 : 4) * run);
    return Group(codes, scale_of(d_m), scale_of(d_m >> 16));
}

/* In these, `b` is the run within the block. */
Group q2_k_group(uint block, uint b, uint side) {
    uint at = 5 * block, d_dmin = rest(4 * block), pair = bits_at(16 * at + 2 * b) >> 8 * side;
    uvec4 codes = field(chunk(at + 1 + b / 4 * 2 + side), b % 4 * 2, 2);
    return Group(codes, scale_of(d_dmin) * float(pair & 15), -scale_of(d_dmin >> 16) * float(pair >> 4 & 15));
}

Group q3_k_group(uint block, uint b, uint side) {
    uint at = 6 * block;
    uint low = rest(14 * block + b % 4 * 2) >> 8 * side + b / 4 * 4 & 15;
    uint high = rest(14 * block + 8 + b % 2 * 2) >> 8 * side + b / 2 * 2 & 3;
    uvec4 codes = field(chunk(at + 2 + b / 4 * 2 + side), b % 4 * 2, 2) | field(chunk(at + side), b, 1) << 2;
    return centred(codes, scale_of(rest(14 * block + 12)) * (float(low | high << 4) - 32), 4);
}

Group q4_q5_k_group(uint block, uint b, uint side) {
    uint at = (TYPE == Q5_K ? 11 : 9) * block;
    uvec4 head = chunk(at), codes = field(chunk(at + (TYPE == Q5_K ? 3 : 1) + b / 2 * 2 + side), b % 2 * 4, 4);
    if (TYPE == Q5_K)
        codes |= field(chunk(at + 1 + side), b, 1) << 4;
    uvec3 s = head.yzw >> b % 4 * 8;
    uvec2 scale_min = b < 4 ? s.xy & 63 : uvec2(s.z, s.z >> 4) & 15 | s.xy >> 2 & 48;
    return Group(codes, scale_of(head.x) * float(scale_min.x), -scale_of(head.x >> 16) * float(scale_min.y));
}

Group q6_k_group(uint block, uint b, uint side) {
    uint at = 13 * block;
    uvec4 low = field(chunk(at + b / 4 * 4 + b % 2 * 2 + side), b / 2 % 2 * 4, 4);
    uvec4 high = field(chunk(at + 8 + b / 4 * 2 + side), b % 4 * 2, 2);
    int scale = bitfieldExtract(int(bits_at(16 * (at + 12) + 2 * b)), int(8 * side), 8);
    return centred(low | high << 4, scale_of(rest(2 * block)) * float(scale), 32);
}

Group iq4_xs_group(uint block, uint b, uint side) {
    uint d_high = rest(8 * block), scale = rest(8 * block + 4) >> 4 * b & 15 | (d_high >> 16 + 2 * b & 3) << 4;
    return Group(field(chunk(8 * block + b), 4 * side, 4), scale_of(d_high) * (float(scale) - 32), 0);
}

Group group_of(uint run, uint side) {
    switch (TYPE) {
    case Q2_K: return q2_k_group(run / 8, run % 8, side);
    case Q3_K: return q3_k_group(run / 8, run % 8, side);
    case Q4_K:
    case Q5_K: return q4_q5_k_group(run / 8, run % 8, side);
    case Q6_K: return q6_k_group(run / 8, run % 8, side);
    case IQ4_XS: return iq4_xs_group(run / 8, run % 8, side);
    default: return small_block_group(run, side);
    }
}

/* GK_IQ4_LEVELS, plus 128, as bytes of four words: selecting among registers spares a lookup in memory. */
vec4 iq4_levels(uvec4 codes) {
    bvec4 odd = notEqual(codes & 4, uvec4(0));
    uvec4 negative = mix(uvec4(0x3f2d1801), uvec4(0x766a5d4f), odd);
    uvec4 positive = mix(uvec4(0xa6998d81), uvec4(0xf1d9c5b5), odd);
    return vec4(mix(negative, positive, greaterThan(codes, uvec4(7))) >> (codes & 3) * 8 & 255) - 128;
}

vec4 expand(Group group, uint word) {
    uvec4 codes = uvec4(group.codes[word]) >> uvec4(0, 8, 16, 24) & 255;
    if (TYPE == IQ4_NL || TYPE == IQ4_XS)
        return iq4_levels(codes) * group.scale;
    return vec4(codes) * group.scale + group.offset;
}

vec4 widen(uvec2 words) {
    if (TYPE == BF16)
        return uintBitsToFloat(uvec4(words << 16, words & 0xffff0000).xzyw);
    return vec4(unpackHalf2x16(words.x), unpackHalf2x16(words.y));
}

/* Half a run, in columns of four. */
mat4 decode(uint run, uint side) {
    if (TYPE == F32) {
        uint at = 8 * run + 4 * side;
        return mat4(uintBitsToFloat(chunk(at)), uintBitsToFloat(chunk(at + 1)), uintBitsToFloat(chunk(at + 2)),
                    uintBitsToFloat(chunk(at + 3)));
    }
    if (TYPE == F16 || TYPE == BF16) {
        uvec4 a = chunk(4 * run + 2 * side), b = chunk(4 * run + 2 * side + 1);
        return mat4(widen(a.xy), widen(a.zw), widen(b.xy), widen(b.zw));
    }
    Group group = group_of(run, side);
    return mat4(expand(group, 0), expand(group, 1), expand(group, 2), expand(group, 3));
}
