/* Decoding weights, a group of 16 at a time. panels.h says how they are arranged, and spec/blocks.md what the fields
 * mean. A shader that defines LOADS_AHEAD decodes from `held`, which it fills; in others, `held` is an address. */

layout(constant_id = 1) const uint TYPE = 0;
layout(constant_id = 2) const uint LOW_BITS = 0;
layout(constant_id = 3) const uint HIGH_BITS = 0;
layout(constant_id = 4) const uint WORDS = 0;
layout(constant_id = 5) const uint SUPERS = 0;
layout(constant_id = 6) const uint ZERO = 0;

const uint F32 = 0, F16 = 1, Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8, Q2_K = 10, Q3_K = 11, Q4_K = 12,
           Q5_K = 13, Q6_K = 14, IQ2_XXS = 16, IQ2_XS = 17, IQ3_XXS = 18, IQ1_S = 19, IQ4_NL = 20, IQ3_S = 21,
           IQ2_S = 22, IQ4_XS = 23, IQ1_M = 29, BF16 = 30, MXFP4 = 39, NVFP4 = 40, Q1_0 = 41, Q2_0 = 42, F8_E4M3 = 43;
const bool IS_FLOAT = TYPE == F32 || TYPE == F16 || TYPE == BF16 || TYPE == F8_E4M3;
const bool HAS_LEVELS = TYPE == IQ4_NL || TYPE == IQ4_XS || TYPE == MXFP4 || TYPE == NVFP4;
const bool IS_SIGNED = ZERO == 0 && TYPE != Q4_1 && TYPE != Q5_1 && TYPE != Q1_0;
const uint CHUNKS = WORDS / 4, OWN = 2 * (LOW_BITS + HIGH_BITS);

layout(push_constant) uniform Args { gk_vk_matrix_args args; };
layout(binding = 0) readonly buffer Panels { uvec4 chunks[]; };
layout(binding = 5) readonly buffer Codebook { uvec2 codebook[]; };

uint panel_at, panel_row; /* Of the row that this thread decodes. */

/* `panel` counts from the first that is bound. */
void choose_row(uint panel, uint row) {
    panel_at = panel * args.panel_stride;
    panel_row = row % GK_VK_PANEL;
}

uint unit_count() {
    return (args.cols + GK_VK_UNIT - 1) / GK_VK_UNIT;
}

uvec4 load_chunk(uint unit, uint index) {
    return chunks[panel_at + panel_row + unit * (4 * WORDS) + index * GK_VK_PANEL];
}

/* Single words are interleaved too, and `index` counts them through the row. */
uint load_word(uint index) {
    return chunks[panel_at + panel_row / 4 + 4 * index][panel_row % 4];
}

uint load_super(uint unit, uint index) {
    return load_word(unit_count() * WORDS + unit / 4 * SUPERS + index);
}

#ifdef LOADS_AHEAD
struct Unit {
    uint number;
    uvec4 chunks[8];
    uint tail[3], supers[3];
};

Unit held;

/* F32 would take too many registers, and is read as it is decoded. */
Unit load_unit(uint number) {
    Unit unit;
    unit.number = number;
    [[unroll]] for (uint i = 0; i < (TYPE == F32 ? 0 : CHUNKS); i++)
        unit.chunks[i] = load_chunk(number, i);
    [[unroll]] for (uint i = 0; i < WORDS % 4; i++)
        unit.tail[i] = load_word(number * WORDS + 4 * CHUNKS + i);
    [[unroll]] for (uint i = 0; i < SUPERS; i++)
        unit.supers[i] = load_super(number, i);
    return unit;
}

uvec4 chunk(uint i) {
    return TYPE == F32 ? load_chunk(held.number, i) : held.chunks[i % 8];
}

uint word(uint i) {
    return i < 4 * CHUNKS ? held.chunks[i / 4 % 8][i % 4] : held.tail[i % 4 % 3];
}

uint super(uint i) {
    return i == 0 ? held.supers[0] : i == 1 || SUPERS < 3 ? held.supers[1] : held.supers[2];
}
#else
struct Unit {
    uint number;
} held;

uvec4 chunk(uint i) {
    return load_chunk(held.number, i);
}

uint word(uint i) {
    bool in_chunk = i < 4 * CHUNKS;
    uint at = in_chunk ? i / 4 * GK_VK_PANEL + panel_row : 4 * i + panel_row / 4;
    return chunks[panel_at + held.number * (4 * WORDS) + at][(in_chunk ? i : panel_row) % 4];
}

uint super(uint i) {
    return load_super(held.number, i);
}
#endif

/* ---- Codes. Each word has four, a byte each, in the order 0, 2, 1, 3: one mask then gives a pair of neighbours. */

const uint EACH_BYTE = 0x01010101;

/* Group `g`'s part of a plane of `bits` that starts at word `first`. */
uvec4 plane(uint first, uint bits, uint g) {
    if (bits == 1)
        return uvec4(word(first + g / 2)) >> g % 2 * 4 + uvec4(0, 1, 2, 3) & EACH_BYTE;
    return chunk(first / 4 + g * bits / 8) >> g * bits % 8 & ((1u << bits) - 1) * EACH_BYTE;
}

uint codebook_word(uint index) {
    return codebook[index / 2][index % 2];
}

/* The codebook has the levels of both halves of every byte, so a run's two groups share their lookups. */
uint levels(uint bytes, uint side) {
    uint a = codebook_word(bytes & 255) | codebook_word(bytes >> 8 & 255) << 8;
    uint b = codebook_word(bytes >> 16 & 255) | codebook_word(bytes >> 24) << 8;
    return side == 0 ? a & 0xffff | b << 16 : a >> 16 | b & 0xffff0000;
}

uvec2 with_signs(uvec2 magnitudes, uint signs) {
    uvec2 ones = (uvec2(signs, signs >> 4) & 15) * 0x00208041 & EACH_BYTE;
    return (magnitudes ^ ones * 255) + ones;
}

uint complete_signs(uint bits) {
    return bits & 127 | bitCount(bits & 127) << 7;
}

uint byte_of(uint first, uint i) {
    return word(first + i / 4) >> i % 4 * 8 & 255;
}

/* An IQ1 row is kept as 8 times its values, plus 10. */
uvec2 shifted(uint row, uint is_down) {
    return codebook[row] + (1 - 2 * (is_down & 1)) * EACH_BYTE;
}

uvec2 rows_of_four(uint first, uint second) {
    return uvec2(codebook_word(first), codebook_word(second));
}

uvec2 octet(uint o) {
    uint run = o / 4, l = o % 4;
    if (TYPE == IQ1_S)
        return shifted(byte_of(0, o) | (word(2) >> 16 * run + 3 * l & 7) << 8, word(2) >> 16 * run + 15);
    if (TYPE == IQ1_M)
        return shifted(byte_of(0, o) | (word(2) >> 4 * o & 7) << 8, word(2) >> 4 * o + 3);
    if (TYPE == IQ2_XXS)
        return with_signs(codebook[byte_of(2 * run, l)], complete_signs(word(2 * run + 1) >> 7 * l));
    if (TYPE == IQ2_XS) {
        uint bits = word(o / 2) >> o % 2 * 16;
        return with_signs(codebook[bits & 511], complete_signs(bits >> 9));
    }
    if (TYPE == IQ2_S)
        return with_signs(codebook[byte_of(0, o) | (word(4) >> 2 * o & 3) << 8], byte_of(2, o));
    if (TYPE == IQ3_XXS)
        return with_signs(rows_of_four(byte_of(0, 2 * o), byte_of(0, 2 * o + 1)),
                          complete_signs(word(4 + run) >> 7 * l));
    uint high = word(6) >> 2 * o;
    return with_signs(rows_of_four(byte_of(0, 2 * o) | (high & 1) << 8, byte_of(0, 2 * o + 1) | (high & 2) << 7),
                      byte_of(4, o));
}

uvec4 codes_of(uint g) {
    if (LOW_BITS == 0) {
        uvec4 codes;
        [[unroll]] for (uint i = 0; i < 2; i++)
            codes = uvec4(codes.zw, octet(2 * g + i));
        return codes;
    }
    if (HAS_LEVELS) {
        uvec4 bytes = chunk(g / 2), codes;
        [[unroll]] for (uint i = 0; i < 4; i++)
            codes[i] = levels(bytes[i], g % 2);
        return codes;
    }
    uvec4 low = plane(0, LOW_BITS, g);
    return HIGH_BITS == 0 ? low : low | plane(2 * LOW_BITS, HIGH_BITS, g) << LOW_BITS;
}

/* ---- Scales */

float e4m3_magnitude(uint byte) {
    return (byte & 0x78) == 0 ? float(byte & 7) / 512 : uintBitsToFloat(((byte & 127) << 20) + (120 << 23));
}

/* A weight is x * (code - ZERO) + y. Counting from the middle code keeps y small, should it be rounded to F16. */
vec2 affine_of(uint g) {
    uint run = g / 2, unit = held.number % 4;
    if (TYPE == Q4_0 || TYPE == Q5_0 || TYPE == Q8_0 || TYPE == IQ4_NL)
        return vec2(scale_of(word(OWN) >> 16 * run), 0);
    if (TYPE == Q4_1 || TYPE == Q5_1)
        return vec2(scale_of(word(OWN + run)), scale_of(word(OWN + run) >> 16));
    if (TYPE == Q1_0)
        return scale_of(super(0) >> unit / 2 * 16) * vec2(2, -1);
    if (TYPE == Q2_0)
        return vec2(scale_of(super(unit / 2) >> unit % 2 * 16), 0);
    if (TYPE == MXFP4)
        return vec2(0.5 * uintBitsToFloat(max(super(unit / 2) >> unit % 2 * 16 + 8 * run << 24 >> 1, 1u << 22)), 0);
    if (TYPE == NVFP4)
        return vec2(byte_of(OWN, g) == 127 ? 0 : 0.5 * e4m3_magnitude(byte_of(OWN, g)), 0);
    if (TYPE == IQ1_M) {
        uint a = super(0), b = super(1), d = a >> 12 & 15 | a >> 28 << 4 | b >> 4 & 0xf00 | b >> 28 << 12;
        return vec2(scale_of(d) / 8 * float(2 * (super(unit / 2) >> unit % 2 * 16 + 3 * g & 7) + 1), 0);
    }
    float d = scale_of(super(0));
    if (TYPE == Q2_K || TYPE == Q4_K || TYPE == Q5_K) {
        uvec2 own = TYPE == Q2_K ? uvec2(word(OWN)) >> 8 * g + uvec2(0, 4) & 15
                                 : uvec2(word(OWN)) >> 16 * run + uvec2(0, 8) & 255;
        float scale = d * float(own.x);
        return vec2(scale, scale * float(ZERO) - scale_of(super(0) >> 16) * float(own.y));
    }
    if (TYPE == Q3_K || TYPE == Q6_K)
        return vec2(d * float(bitfieldExtract(int(word(OWN)), int(8 * g), 8)), 0);
    if (TYPE == IQ4_XS) {
        uint r = 2 * unit + run;
        return vec2(d * (float(super(1) >> 4 * r & 15 | (super(0) >> 16 + 2 * r & 3) << 4) - 32), 0);
    }
    if (LOW_BITS > 0)
        return vec2(d, 0);
    uint s = TYPE == IQ1_S     ? word(2) >> 16 * run + 12 & 7
             : TYPE == IQ2_XXS ? word(2 * run + 1) >> 28
             : TYPE == IQ2_XS  ? super(1 + unit / 2) >> unit % 2 * 16 + 4 * g & 15
             : TYPE == IQ2_S   ? word(4) >> 16 + 4 * g & 15
             : TYPE == IQ3_XXS ? word(4 + run) >> 28
                               : word(6) >> 16 + 4 * run & 15;
    return vec2(d * (TYPE == IQ3_S ? 1 : TYPE == IQ3_XXS ? 0.25 : 0.125) * float(2 * s + 1), 0);
}

/* ---- Weights */

float e4m3(uint byte) {
    uint magnitude = (byte & 127) == 127 ? 0x7fc00000 : floatBitsToUint(e4m3_magnitude(byte));
    return uintBitsToFloat(magnitude | byte >> 7 << 31);
}

vec4 float_quad(uint g, uint i) {
    if (TYPE == F32)
        return uintBitsToFloat(chunk(4 * g + i));
    if (TYPE == F8_E4M3) {
        uint bytes = chunk(g)[i];
        return vec4(e4m3(bytes), e4m3(bytes >> 8), e4m3(bytes >> 16), e4m3(bytes >> 24));
    }
    uvec4 eight = chunk(2 * g + i / 2);
    uvec2 four = i % 2 == 0 ? eight.xy : eight.zw;
    return TYPE == BF16 ? uintBitsToFloat(uvec4(four << 16, four & 0xffff0000).xzyw) : widen(four);
}

/* Group `g` of the held unit, in columns of four. */
mat4 decode(uint g) {
    mat4 w;
    if (IS_FLOAT) {
        [[unroll]] for (uint i = 0; i < 4; i++)
            w[i] = float_quad(g, i);
        return w;
    }
    uvec4 codes = codes_of(g);
    vec2 affine = affine_of(g);
    [[unroll]] for (uint i = 0; i < 4; i++)
        w[i] = (signed_bytes(codes[i]).xzyw - float(ZERO)) * affine.x + affine.y;
    return w;
}
