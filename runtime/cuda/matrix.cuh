/* How a matrix lies on the device. The file's blocks (18 or 210 bytes, say) defeat aligned loads, so a quantized row
 * is cut into runs of 32 weights and stored as up to four planes, one after another:
 *
 *   low     2, 4 or 8 bits of each code     as many 32-bit words per run
 *   high    0, 1 or 2 more bits             as many 32-bit words per run
 *   scales  1, 2 or 4 bytes per run
 *   supers  two F16 per 8 runs, for the types with blocks of 256
 *
 * Codes 4k to 4k+3 of a run are one byte apart in word k % n of an n-bit plane, from bit k - k % n on, so a shift and
 * a mask yield four at once. A weight is scale * code + offset, and no value changes on the way. */
#ifndef GK_CUDA_MATRIX_CUH
#define GK_CUDA_MATRIX_CUH

#include "format/blocks.h"
#include "runtime/cuda/device.cuh"

namespace gk_cuda {

constexpr int RUN = 32, RUNS_PER_SUPER = 8;

#define GK_CUDA_FLOAT_TYPES(X) X(F32) X(F16) X(BF16)

/* Type, low bits, high bits, kind of scales, and the code that stands for zero. */
#define GK_CUDA_QUANTIZED_TYPES(X)                                                                                     \
    X(Q4_0, 4, 0, HALF, 8)                                                                                             \
    X(Q4_1, 4, 0, HALF_AND_MIN, 0)                                                                                     \
    X(Q5_0, 4, 1, HALF, 16)                                                                                            \
    X(Q5_1, 4, 1, HALF_AND_MIN, 0)                                                                                     \
    X(Q8_0, 8, 0, HALF, 0)                                                                                             \
    X(Q2_K, 2, 0, NIBBLES, 0)                                                                                          \
    X(Q3_K, 2, 1, TWO_BYTES, 4)                                                                                        \
    X(Q4_K, 4, 0, BYTE_AND_MIN, 0)                                                                                     \
    X(Q5_K, 4, 1, BYTE_AND_MIN, 0)                                                                                     \
    X(Q6_K, 4, 2, TWO_BYTES, 32)                                                                                       \
    X(IQ4_NL, 4, 0, HALF, 0)                                                                                           \
    X(IQ4_XS, 4, 0, BYTE, 0)

/* What a run has in the plane of scales. All but HALF and HALF_AND_MIN are multiplied by the supers. */
enum class Scales {
    HALF,
    HALF_AND_MIN,
    BYTE,
    BYTE_AND_MIN,
    TWO_BYTES, /* A scale for each half of the run. */
    NIBBLES,   /* A scale and a minimum for each half. */
};

struct Layout {
    int low_bits, high_bits;
    Scales scales;
    int zero;
    bool has_levels; /* A code picks one of GK_IQ4_LEVELS. */

    COMMON_FN bool has_supers() const {
        return scales != Scales::HALF && scales != Scales::HALF_AND_MIN;
    }
    COMMON_FN int scale_bytes() const {
        return scales == Scales::HALF_AND_MIN ? 4 : scales == Scales::BYTE ? 1 : 2;
    }

    /* Where things are in a row of `runs` runs, in bytes. Unsigned, which makes for shorter address arithmetic. */
    COMMON_FN uint32_t low_at(uint32_t run) const {
        return 4 * low_bits * run;
    }
    COMMON_FN uint32_t high_at(uint32_t runs, uint32_t run) const {
        return low_at(runs) + 4 * high_bits * run;
    }
    COMMON_FN uint32_t scale_at(uint32_t runs, uint32_t run) const {
        return high_at(runs, runs) + scale_bytes() * run;
    }
    COMMON_FN uint32_t super_at(uint32_t runs, uint32_t run) const {
        return scale_at(runs, runs) + (has_supers() ? 4 * (run / RUNS_PER_SUPER) : 0);
    }
};

/* All zeros unless the type is quantized. */
COMMON_FN Layout layout_of(int type) {
    switch (type) {
#define X(name, low, high, scales, zero)                                                                               \
    case GK_TYPE_##name: return {low, high, Scales::scales, zero, type == GK_TYPE_IQ4_NL || type == GK_TYPE_IQ4_XS};
        GK_CUDA_QUANTIZED_TYPES(X)
#undef X
    default: return {};
    }
}

COMMON_FN bool is_float(int type) {
    return type == GK_TYPE_F32 || type == GK_TYPE_F16 || type == GK_TYPE_BF16;
}

COMMON_FN int float_bytes(int type) {
    return type == GK_TYPE_F32 ? 4 : 2;
}

/* Rows start on the 32-byte sectors that memory is read in. */
COMMON_FN int row_pitch(int type, int cols) {
    int runs = cols / RUN;
    return round_up(is_float(type) ? cols * float_bytes(type) : (int)layout_of(type).super_at(runs, runs), 32);
}

struct Matrix {
    const uint8_t *data;
    int type, rows, cols, pitch;

    COMMON_FN const uint8_t *operator[](int row) const {
        return data + (size_t)row * pitch;
    }
};

/* ---- Reading it. The layout may be a constant, which folds the branches away, or a variable. */

DEVICE_FN uint32_t four_fields(uint32_t word, int bits, int k) {
    return word >> (k & -bits) & 0x01010101u * ((1u << bits) - 1);
}

COMMON_FN uint32_t four_levels(int first) {
    const int8_t levels[] = {GK_IQ4_LEVELS};
    uint32_t word = 0;
    for (int i = 0; i < 4; i++)
        word |= (uint32_t)(uint8_t)levels[first + i] << 8 * i;
    return word;
}

/* A byte permutation looks four codes up in eight levels at once; a third one chooses between two such lookups. */
DEVICE_FN uint32_t levels_of(uint32_t codes) {
    constexpr uint32_t a = four_levels(0), b = four_levels(4), c = four_levels(8), d = four_levels(12);
    uint32_t nibbles = __byte_perm(codes | codes >> 4, 0, 0x4420), index = nibbles & 0x7777;
    return __byte_perm(__byte_perm(a, b, index), __byte_perm(c, d, index), 0x3210 | (nibbles & 0x8888) >> 1);
}

/* Codes 4k to 4k+3 as signed bytes, given the word of each plane that holds them. */
DEVICE_FN uint32_t four_codes(Layout layout, uint32_t low, uint32_t high, int k) {
    uint32_t codes = four_fields(low, layout.low_bits, k);
    if (layout.high_bits)
        codes |= four_fields(high, layout.high_bits, k) << layout.low_bits;
    return layout.has_levels ? levels_of(codes) : codes;
}

struct PackedScales {
    uint32_t own, supers;
};

DEVICE_FN PackedScales load_scales(Layout layout, const uint8_t *row, int runs, int run) {
    const uint8_t *own = row + layout.scale_at(runs, run);
    return {layout.scale_bytes() == 4   ? __ldg((const uint32_t *)own)
            : layout.scale_bytes() == 2 ? __ldg((const uint16_t *)own)
                                        : __ldg(own),
            layout.has_supers() ? __ldg((const uint32_t *)(row + layout.super_at(runs, run))) : 0};
}

struct Affine {
    float scale, offset;
};

/* For the first or second sixteen weights of a run. */
DEVICE_FN Affine affine_of(Layout layout, PackedScales packed, int which) {
    float2 d = from_half_pair(layout.has_supers() ? packed.supers : packed.own);
    uint32_t own = packed.own, of_half = own >> 8 * which;
    float scale = d.x;
    switch (layout.scales) {
    case Scales::HALF_AND_MIN: return {d.x, d.y};
    case Scales::BYTE_AND_MIN: return {d.x * (own & 255), -d.y * (own >> 8)};
    case Scales::NIBBLES: return {d.x * (of_half & 15), -d.y * (of_half >> 4 & 15)};
    case Scales::BYTE: scale *= (int8_t)own; break;
    case Scales::TWO_BYTES: scale *= (int8_t)of_half; break;
    case Scales::HALF: break;
    }
    return {scale, scale * -layout.zero};
}

/* Eight weights of a float type as they are stored. Only F32 needs the second word. */
struct PackedFloats {
    uint4 word[2];
};

DEVICE_FN PackedFloats load_floats(int type, const uint8_t *row, uint32_t at) {
    const uint4 *src = (const uint4 *)(row + at * float_bytes(type));
    return {{__ldg(src), type == GK_TYPE_F32 ? __ldg(src + 1) : uint4{}}};
}

DEVICE_FN Eight widen(int type, const PackedFloats &packed) {
    if (type == GK_TYPE_F16)
        return from_halves(packed.word[0]);
    uint4 a = packed.word[0], b = packed.word[1];
    const uint32_t words[8] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
    Eight x;
#pragma unroll
    for (int i = 0; i < 8; i++)
        x.v[i] = __uint_as_float(type == GK_TYPE_F32 ? words[i] : words[i / 2] >> 16 * (i % 2) << 16);
    return x;
}

/* Eight weights of any type, from column `at`, a multiple of 8. */
DEVICE_FN Eight decode_eight(int type, const uint8_t *row, int cols, int at) {
    if (is_float(type))
        return widen(type, load_floats(type, row, at));
    Layout layout = layout_of(type);
    int runs = cols / RUN, run = at / RUN;
    const uint32_t *low = (const uint32_t *)(row + layout.low_at(run));
    const uint32_t *high = (const uint32_t *)(row + layout.high_at(runs, run));
    Affine affine = affine_of(layout, load_scales(layout, row, runs, run), at % RUN / 16);
    Eight x;
#pragma unroll
    for (int word = 0; word < 2; word++) {
        int k = at % RUN / 4 + word;
        uint32_t codes = four_codes(layout, __ldg(low + (k & (layout.low_bits - 1))),
                                    layout.high_bits ? __ldg(high + (k & (layout.high_bits - 1))) : 0, k);
#pragma unroll
        for (int i = 0; i < 4; i++)
            x.v[4 * word + i] = affine.scale * (int8_t)(codes >> 8 * i) + affine.offset;
    }
    return x;
}

} // namespace gk_cuda
#endif
