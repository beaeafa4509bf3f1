/* How a matrix lies on the device: in the order that tensor cores take it, in about as many bytes as the file has.
 *
 * A panel is 16 rows, and is cut into tiles of 128 columns. A warp takes a tile at a time. Lane 4g + t gets run t,
 * which is 32 weights, of row g (side 0) and of row g + 8 (side 1). A tile has, each for all lanes in turn:
 *
 *   words    the two sides' words of codes, alternating; four at a time, and then any last two
 *   own      the two sides' scales for this run, of 0 to 4 bytes each
 *
 * Types with blocks of 256 also have `supers`, one or two F16 scales a row, between each pair of tiles.
 *
 * Codes are split into a low plane and a high one. A word of an n-bit plane has 16/n pairs of neighbors, with the first
 * of each pair in its low half and the second in its high half, so one mask yields a pair as tensor cores want it. The
 * types with a codebook keep the file's own words. No value changes on the way, and the padding is all zeros. */
#ifndef GK_CUDA_MATRIX_CUH
#define GK_CUDA_MATRIX_CUH

#include "runtime/cuda/device.cuh"

namespace gk_cuda {

constexpr int RUN = 32, PANEL = 16, TILE = 128;

enum class Codes {
    FLOATS,
    INTEGERS, /* Less the layout's `zero`. */
    IQ4,      /* Each picks one of GK_IQ4_LEVELS. */
    FP4,      /* Each picks one of GK_FP4_LEVELS. */
    CODEBOOK,
};

/* Type, kind of codes, bits of the low and high planes, bytes of own scales and of supers, and the middle code. */
#define GK_CUDA_TYPES(X)                                                                                               \
    X(F32, FLOATS, 32, 0, 0, 0, 0)                                                                                     \
    X(F16, FLOATS, 16, 0, 0, 0, 0)                                                                                     \
    X(BF16, FLOATS, 16, 0, 0, 0, 0)                                                                                    \
    X(F8_E4M3, FLOATS, 8, 0, 0, 0, 0)                                                                                  \
    X(Q4_0, INTEGERS, 4, 0, 2, 0, 8)                                                                                   \
    X(Q4_1, INTEGERS, 4, 0, 4, 0, 0)                                                                                   \
    X(Q5_0, INTEGERS, 4, 1, 2, 0, 16)                                                                                  \
    X(Q5_1, INTEGERS, 4, 1, 4, 0, 0)                                                                                   \
    X(Q8_0, INTEGERS, 8, 0, 2, 0, 128)                                                                                 \
    X(Q2_K, INTEGERS, 2, 0, 2, 4, 1)                                                                                   \
    X(Q3_K, INTEGERS, 2, 1, 2, 2, 4)                                                                                   \
    X(Q4_K, INTEGERS, 4, 0, 2, 4, 8)                                                                                   \
    X(Q5_K, INTEGERS, 4, 1, 2, 4, 16)                                                                                  \
    X(Q6_K, INTEGERS, 4, 2, 2, 2, 32)                                                                                  \
    X(Q1_0, INTEGERS, 1, 0, 2, 0, 0)                                                                                   \
    X(Q2_0, INTEGERS, 2, 0, 2, 0, 1)                                                                                   \
    X(TQ2_0, INTEGERS, 2, 0, 0, 2, 1)                                                                                  \
    X(IQ4_NL, IQ4, 4, 0, 2, 0, 0)                                                                                      \
    X(IQ4_XS, IQ4, 4, 0, 1, 2, 0)                                                                                      \
    X(MXFP4, FP4, 4, 0, 1, 0, 0)                                                                                       \
    X(NVFP4, FP4, 4, 0, 2, 0, 0)                                                                                       \
    X(IQ1_S, CODEBOOK, 1, 0, 2, 2, 0)                                                                                  \
    X(IQ1_M, CODEBOOK, 2, 0, 0, 2, 0)                                                                                  \
    X(IQ2_XXS, CODEBOOK, 2, 0, 0, 2, 0)                                                                                \
    X(IQ2_XS, CODEBOOK, 2, 0, 1, 2, 0)                                                                                 \
    X(IQ2_S, CODEBOOK, 2, 0, 2, 2, 0)                                                                                  \
    X(IQ3_XXS, CODEBOOK, 3, 0, 0, 2, 0)                                                                                \
    X(IQ3_S, CODEBOOK, 3, 0, 2, 2, 0)

/* TQ1_0's digits in base 3 are slow to take apart, so it becomes its two-bit twin. */
COMMON_FN int device_type(int type) {
    return type == GK_TYPE_TQ1_0 ? GK_TYPE_TQ2_0 : type;
}

struct Layout {
    Codes codes;
    int low_bits, high_bits, own_bytes, super_bytes, zero;

    /* Of a run. */
    COMMON_FN int words() const {
        return low_bits + high_bits;
    }

    /* Where things are for a lane, in bytes from the start of its tile or of the supers. */
    COMMON_FN uint32_t word_at(uint32_t lane, int index) const {
        bool in_last_two = index / 4 == words() / 2;
        return index / 4 * 16 * WARP + (in_last_two ? 8 : 16) * lane + index % 4 * 4;
    }
    COMMON_FN uint32_t own_at(uint32_t lane) const {
        return 8 * words() * WARP + 2 * own_bytes * lane;
    }
    COMMON_FN uint32_t super_at(uint32_t lane) const {
        return 2 * super_bytes * (lane / 4);
    }

    /* Tiles are numbered through the whole matrix, panel after panel. */
    COMMON_FN size_t tile_at(uint32_t tile) const {
        return (size_t)tile * own_at(WARP) + (size_t)((tile + 1) / 2) * super_at(WARP);
    }
    COMMON_FN int supers_from(uint32_t tile) const {
        return tile % 2 ? -(int)super_at(WARP) : (int)own_at(WARP);
    }
};

/* No words if the device has no such type. */
COMMON_FN Layout layout_of(int type) {
    switch (type) {
#define X(name, codes, ...)                                                                                            \
    case GK_TYPE_##name: return {Codes::codes, __VA_ARGS__};
        GK_CUDA_TYPES(X)
#undef X
    default: return {};
    }
}

/* The matrices of a stack follow one another, each with its own whole panels. */
struct Matrix {
    const uint8_t *data;
    const uint32_t *codebook; /* Its rows in F16. */
    Layout layout;
    int type, panels, tiles; /* Tiles in a panel. */
};

template <int value> struct Type { static constexpr int id = value; };

/* Calls `visit` with the type as a constant. */
template <class Visit> DEVICE_FN void with_type(int type, Visit visit) {
    switch (type) {
#define X(name, ...)                                                                                                   \
    case GK_TYPE_##name: return visit(Type<GK_TYPE_##name>());
        GK_CUDA_TYPES(X)
#undef X
    default: __builtin_unreachable();
    }
}

} // namespace gk_cuda
#endif
