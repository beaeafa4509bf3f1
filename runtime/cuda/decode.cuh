/* Decoding the tiles of matrix.cuh in registers. A weight is scale * code + offset, where F16 holds the code exactly.
 * spec/blocks.md defines the fields. */
#ifndef GK_CUDA_DECODE_CUH
#define GK_CUDA_DECODE_CUH

#include "format/blocks.h"
#include "runtime/cuda/matrix.cuh"

namespace gk_cuda {

/* A lane's share of a tile, as it was loaded. Nothing is done to it until it is decoded, so loads can run ahead. */
struct Packed {
    static constexpr int OWN = 16, SUPERS = 18; /* Only quantized types have them, and those have few words. */
    uint32_t words[32];
    const uint4 *floats; /* F32 would not fit, and is read as it is decoded. */
};

template <int bytes> DEVICE_FN void load_small(uint32_t *words, const uint8_t *src) {
    if constexpr (bytes == 2) {
        words[0] = __ldg((const uint16_t *)src);
    } else if constexpr (bytes == 4) {
        words[0] = __ldg((const uint32_t *)src);
    } else if constexpr (bytes == 8) {
        uint2 two = __ldg((const uint2 *)src);
        words[0] = two.x, words[1] = two.y;
    }
}

template <int type> DEVICE_FN void load_tile(Packed &packed, const uint8_t *data, uint32_t index) {
    constexpr Layout layout = layout_of(type);
    constexpr int count = 2 * layout.words();
    const uint8_t *tile = data + layout.tile_at(index);
    const uint32_t lane = opaque(threadIdx.x) % (uint32_t)WARP;
    const uint4 *fours = (const uint4 *)tile + lane;
    if constexpr (type == GK_TYPE_F32) {
        packed.floats = fours;
    } else {
#pragma unroll
        for (int i = 0; i + 4 <= count; i += 4) {
            uint4 x = load_once(fours + i / 4 * WARP);
            packed.words[i] = x.x, packed.words[i + 1] = x.y, packed.words[i + 2] = x.z, packed.words[i + 3] = x.w;
        }
        load_small<count % 4 * 4>(packed.words + count - 2, tile + 8 * lane + layout.word_at(0, count - 2));
        load_small<2 * layout.own_bytes>(packed.words + Packed::OWN,
                                         tile + 2 * layout.own_bytes * lane + layout.own_at(0));
        load_small<2 * layout.super_bytes>(packed.words + Packed::SUPERS,
                                           tile + layout.supers_from(index) + layout.super_at(lane));
    }
}

/* Four of sixteen levels, each plus 128. */
COMMON_FN uint32_t four_levels(Codes codes, int first) {
    const int8_t iq4[] = {GK_IQ4_LEVELS}, fp4[] = {GK_FP4_LEVELS};
    uint32_t word = 0;
    for (int i = 0; i < 4; i++)
        word |= (uint32_t)((codes == Codes::IQ4 ? iq4 : fp4)[first + i] + 128) << 8 * i;
    return word;
}

/* A byte permutation looks four nibbles up in eight levels at once; a third one chooses between two such lookups. */
template <Codes codes> DEVICE_FN uint32_t levels_of(uint32_t nibbles) {
    constexpr uint32_t a = four_levels(codes, 0), b = four_levels(codes, 4), c = four_levels(codes, 8),
                       d = four_levels(codes, 12);
    uint32_t index = nibbles & 0x7777;
    return __byte_perm(__byte_perm(a, b, index), __byte_perm(c, d, index), 0x3210 | (nibbles & 0x8888) >> 1);
}

/* F16 has the same fields with more bits, and a bias that is greater by 8. */
DEVICE_FN uint32_t e4m3_magnitudes_over_256(uint32_t pair) {
    return (pair & 0x007f007f) << 7;
}

struct Affine {
    float scale, offset;
};

/* One side of a lane's share. A quarter is eight weights, and a half sixteen. */
template <int type> class Run {
  public:
    DEVICE_FN Run(const Packed &packed_, int side_, const uint32_t *codebook_)
        : packed(packed_), side(side_), codebook(codebook_) {
    }

    /* Rounded to F16. */
    DEVICE_FN uint4 halves(int quarter) const {
        if constexpr (type == GK_TYPE_F32 || type == GK_TYPE_BF16) {
            return to_halves(floats(quarter));
        } else {
            uint4 x = codes(quarter);
            if constexpr (CODES == Codes::FLOATS)
                return x;
            Affine a = affine(quarter / 2);
            uint32_t scale = to_half_pair(a.scale, a.scale), offset = to_half_pair(a.offset, a.offset);
            auto scaled = [&](uint32_t pair) {
                return HAS_OFFSET ? multiply_add_pairs(pair, scale, offset) : multiply_pairs(pair, scale);
            };
            return {scaled(x.x), scaled(x.y), scaled(x.z), scaled(x.w)};
        }
    }

    /* Exact. */
    DEVICE_FN Eight floats(int quarter) const {
        Eight x;
        if constexpr (type == GK_TYPE_F32) {
#pragma unroll
            for (int i = 0; i < 8; i++)
                x.v[i] =
                    __uint_as_float(word_of(__ldg(packed.floats + (4 * quarter + i / 2) * WARP), i % 2 * 2 + side));
        } else if constexpr (type == GK_TYPE_BF16) {
#pragma unroll
            for (int i = 0; i < 8; i++)
                x.v[i] = __uint_as_float(word(4 * quarter + i / 2) >> 16 * (i % 2) << 16);
        } else {
            Affine a = affine(quarter / 2);
            x = from_halves(codes(quarter));
#pragma unroll
            for (int i = 0; i < 8; i++)
                x.v[i] = x.v[i] * a.scale + a.offset;
        }
        return x;
    }

  private:
    static constexpr Codes CODES = layout_of(type).codes;
    static constexpr int LOW = layout_of(type).low_bits, HIGH = layout_of(type).high_bits, ZERO = layout_of(type).zero;
    static constexpr int OWN = layout_of(type).own_bytes, SUPERS = layout_of(type).super_bytes;
    static constexpr bool HAS_OFFSET = OWN == 4 || SUPERS == 4 || type == GK_TYPE_Q1_0;

    DEVICE_FN uint32_t word(int i) const {
        return packed.words[2 * i + side];
    }
    DEVICE_FN uint32_t byte(int i) const {
        return word(i / 4) >> i % 4 * 8 & 255;
    }
    /* Bits above the field's own may be the other side's. */
    DEVICE_FN uint32_t field(int first, int bytes) const {
        return bytes == 4 ? packed.words[first + side] : packed.words[first] >> 8 * bytes * side;
    }
    DEVICE_FN uint32_t own() const {
        return field(Packed::OWN, OWN);
    }

    DEVICE_FN Affine affine(int half) const {
        if constexpr (CODES == Codes::FLOATS)
            return {1, 0};
        float2 d = from_half_pair(SUPERS ? field(Packed::SUPERS, SUPERS) : own());
        uint32_t of_half = own() >> 8 * half;
        /* Counting from the middle code keeps the offset small, and with it the error of rounding that to F16. */
        auto centered = [&](uint32_t scale, uint32_t minimum) {
            return Affine{d.x * scale, d.x * scale * ZERO - d.y * minimum};
        };
        auto odd = [&](uint32_t s, float unit) { return Affine{d.x * unit * (2 * s + 1), 0}; };
        switch (type) {
        case GK_TYPE_Q4_1:
        case GK_TYPE_Q5_1: return {d.x, d.y};
        case GK_TYPE_Q1_0: return {2 * d.x, -d.x};
        case GK_TYPE_Q2_K: return centered(of_half & 15, of_half >> 4 & 15);
        case GK_TYPE_Q4_K:
        case GK_TYPE_Q5_K: return centered(own() & 255, own() >> 8 & 255);
        case GK_TYPE_Q3_K:
        case GK_TYPE_Q6_K: return {d.x * (int8_t)of_half, 0};
        case GK_TYPE_IQ4_XS: return {d.x * (int8_t)own(), 0};
        case GK_TYPE_MXFP4: return {0.5f * __uint_as_float(max(own() << 24 >> 1, 1u << 22)), 0};
        case GK_TYPE_NVFP4:
            return {(of_half & 255) == 127 ? 0 : 128 * from_half_pair(e4m3_magnitudes_over_256(of_half)).x, 0};
        case GK_TYPE_IQ1_S: return odd(own() >> 12 & 7, 1);
        case GK_TYPE_IQ1_M: return odd(word(1) >> (16 + 3 * half) & 7, 1);
        case GK_TYPE_IQ2_XXS: return odd(word(1) >> 28, 0.125f);
        case GK_TYPE_IQ2_XS: return odd(own() >> 4 * half & 15, 0.125f);
        case GK_TYPE_IQ2_S: return odd(own() >> (8 + 4 * half) & 15, 0.125f);
        case GK_TYPE_IQ3_XXS: return odd(word(2) >> 28, 0.25f);
        case GK_TYPE_IQ3_S: return odd(own() >> 8 & 15, 1);
        default: return {d.x, 0};
        }
    }

    DEVICE_FN uint4 codes(int quarter) const {
        if constexpr (CODES == Codes::CODEBOOK)
            return codebook_codes(quarter);
        else
            return {pair(4 * quarter), pair(4 * quarter + 1), pair(4 * quarter + 2), pair(4 * quarter + 3)};
    }

    DEVICE_FN uint32_t pair(int index) const {
        constexpr uint32_t BOTH = 0x00010001;
        uint32_t low = word(index * LOW / 16);
        int at = index * LOW % 16;
        if constexpr (type == GK_TYPE_F16) {
            return low;
        } else if constexpr (type == GK_TYPE_F8_E4M3) {
            uint32_t small = e4m3_magnitudes_over_256(low >> at), nan = (small + 0x80 * BOTH) & 0x4000 * BOTH;
            return multiply_pairs(small | nan | (low << (8 - at) & 0x8000 * BOTH), 0x5c00 * BOTH);
        } else if constexpr (CODES == Codes::INTEGERS) {
            int shift = at % 8; /* A field may stay where it is within its byte. */
            uint32_t bits = mask_and_set(low >> (at - shift), ((1u << LOW) - 1) * BOTH << shift, integer_base(shift));
            if constexpr (HIGH > 0) {
                uint32_t high = word(LOW + index * HIGH / 16);
                int move = shift + LOW - index * HIGH % 16;
                bits = mask_and_set(move < 0 ? high >> -move : high << move, ((1u << HIGH) - 1) * BOTH << (shift + LOW),
                                    bits);
            }
            return subtract_pairs(bits, integer_base(shift) + (ZERO * BOTH << shift));
        } else {
            uint32_t levels = __byte_perm(levels_of<CODES>(low), levels_of<CODES>(low >> 16), 0x400 + 0x101 * (at / 4));
            return subtract_pairs(mask_and_set(levels, 0xff * BOTH, integer_base()), integer_base() + 128 * BOTH);
        }
    }

    DEVICE_FN uint4 codebook_codes(int q) const {
        switch (type) {
        case GK_TYPE_IQ1_S: return shifted(byte(q) | (own() >> 3 * q & 7) << 8, own() >> 15 & 1);
        case GK_TYPE_IQ1_M: return shifted(byte(q) | (word(1) >> 4 * q & 7) << 8, word(1) >> (4 * q + 3) & 1);
        case GK_TYPE_IQ2_XXS: return with_signs(row_of_eight(byte(q)), complete_signs(word(1) >> 7 * q));
        case GK_TYPE_IQ2_XS: {
            uint32_t bits = word(q / 2) >> q % 2 * 16;
            return with_signs(row_of_eight(bits & 511), complete_signs(bits >> 9));
        }
        case GK_TYPE_IQ2_S: return with_signs(row_of_eight(byte(q) | (own() >> 2 * q & 3) << 8), byte(4 + q));
        case GK_TYPE_IQ3_XXS:
            return with_signs(rows_of_four(byte(2 * q), byte(2 * q + 1)), complete_signs(word(2) >> 7 * q));
        default:
            return with_signs(rows_of_four(byte(2 * q) | (own() >> 2 * q & 1) << 8,
                                           byte(2 * q + 1) | (own() >> (2 * q + 1) & 1) << 8),
                              byte(8 + q));
        }
    }

    DEVICE_FN uint4 row_of_eight(uint32_t row) const {
        return __ldg((const uint4 *)codebook + row);
    }
    DEVICE_FN uint4 rows_of_four(uint32_t first, uint32_t second) const {
        uint2 a = __ldg((const uint2 *)codebook + first), b = __ldg((const uint2 *)codebook + second);
        return {a.x, a.y, b.x, b.y};
    }
    DEVICE_FN uint4 shifted(uint32_t row, uint32_t is_down) const {
        uint4 x = row_of_eight(row);
        uint32_t eighth = is_down ? 0x30003000 : 0xb000b000;
        return {subtract_pairs(x.x, eighth), subtract_pairs(x.y, eighth), subtract_pairs(x.z, eighth),
                subtract_pairs(x.w, eighth)};
    }
    static DEVICE_FN uint32_t complete_signs(uint32_t bits) {
        return (bits & 127) | (__popc(bits & 127) & 1) << 7;
    }
    /* The product puts two neighboring bits of the eight on the signs of a pair. */
    static DEVICE_FN uint4 with_signs(uint4 x, uint32_t signs) {
        auto flips = [&](int i) { return signs * (0x40008000u >> 2 * i) & 0x80008000u; };
        return {x.x ^ flips(0), x.y ^ flips(1), x.z ^ flips(2), x.w ^ flips(3)};
    }

    const Packed &packed;
    const int side;
    const uint32_t *codebook;
};

/* The two operands of multiply_fragments that a quarter of each lane's runs makes. Tensor cores thus meet the columns
 * of a tile out of order, and linear.cuh puts the inputs in the same one. */
template <int type>
DEVICE_FN void decode_quarter(const Packed &packed, const uint32_t *codebook, int quarter, uint4 &first,
                              uint4 &second) {
    uint4 a = Run<type>(packed, 0, codebook).halves(quarter), b = Run<type>(packed, 1, codebook).halves(quarter);
    first = {a.x, b.x, a.y, b.y};
    second = {a.z, b.z, a.w, b.w};
}

} // namespace gk_cuda
#endif
