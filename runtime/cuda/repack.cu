/* Rearranges rows of the file's blocks into the tiles of matrix.cuh, on the card. */
#include "format/blocks.h"
#include "runtime/cuda/steps.cuh"

namespace gk_cuda {
namespace {

constexpr int THREADS = 256;

/* ---- The file's blocks. `i` is a weight's index in its block, and `run` a run's. */

DEVICE_FN uint32_t nibble_in_halves(const uint8_t *qs, int i, int half = 16) {
    return qs[i / (2 * half) * half + i % half] >> 4 * (i / half % 2) & 15;
}

DEVICE_FN uint32_t field_in_order(const uint8_t *bytes, int i, int bits) {
    return bytes[i * bits / 8] >> i * bits % 8 & ((1 << bits) - 1);
}

/* The K types fill the lowest bits of `span` bytes in turn, then the next bits of the same bytes. */
DEVICE_FN uint32_t k_field(const uint8_t *bytes, int i, int bits, int span = 32) {
    int per_byte = 8 / bits, layer = i / span;
    return bytes[layer / per_byte * span + i % span] >> bits * (layer % per_byte) & ((1 << bits) - 1);
}

DEVICE_FN uint32_t trit(const uint8_t *bytes, int i, int span) {
    uint8_t fraction = bytes[i % span];
    for (int digit = 0; digit < i / span; digit++)
        fraction *= 3;
    return fraction * 3 >> 8;
}

DEVICE_FN uint32_t join_bytes(const void *start, int count) {
    uint32_t word = 0;
    for (int i = 0; i < count; i++)
        word |= (uint32_t)((const uint8_t *)start)[i] << 8 * i;
    return word;
}

#define AS(type) ((const gk_block_##type *)block)

__device__ uint32_t code_in(int type, const uint8_t *block, int i) {
    switch (type) {
    case GK_TYPE_F32: return ((const uint32_t *)block)[i];
    case GK_TYPE_F16:
    case GK_TYPE_BF16: return ((const uint16_t *)block)[i];
    case GK_TYPE_F8_E4M3: return block[i];
    case GK_TYPE_Q4_1: return nibble_in_halves(AS(q4_1)->qs, i);
    case GK_TYPE_Q5_0: return nibble_in_halves(AS(q5_0)->qs, i) | field_in_order(AS(q5_0)->qh, i, 1) << 4;
    case GK_TYPE_Q5_1: return nibble_in_halves(AS(q5_1)->qs, i) | field_in_order(AS(q5_1)->qh, i, 1) << 4;
    case GK_TYPE_Q8_0: return AS(q8_0)->qs[i] + 128;
    case GK_TYPE_Q2_K: return k_field(AS(q2_k)->qs, i, 2);
    case GK_TYPE_Q3_K: return k_field(AS(q3_k)->qs, i, 2) | k_field(AS(q3_k)->qh, i, 1) << 2;
    case GK_TYPE_Q4_K: return k_field(AS(q4_k)->qs, i, 4);
    case GK_TYPE_Q5_K: return k_field(AS(q5_k)->qs, i, 4) | k_field(AS(q5_k)->qh, i, 1) << 4;
    case GK_TYPE_Q6_K: return k_field(AS(q6_k)->ql, i, 4, 64) | k_field(AS(q6_k)->qh, i, 2) << 4;
    case GK_TYPE_Q1_0: return field_in_order(AS(q1_0)->qs, i, 1);
    case GK_TYPE_Q2_0: return field_in_order(AS(q2_0)->qs, i, 2);
    case GK_TYPE_TQ1_0:
        return i < 160   ? trit(AS(tq1_0)->qs, i, 32)
               : i < 240 ? trit(AS(tq1_0)->more, i - 160, 16)
                         : trit(AS(tq1_0)->last, i - 240, 4);
    case GK_TYPE_TQ2_0: return k_field(AS(tq2_0)->qs, i, 2);
    case GK_TYPE_IQ4_XS: return nibble_in_halves(AS(iq4_xs)->qs, i);
    case GK_TYPE_MXFP4: return nibble_in_halves(AS(mxfp4)->qs, i);
    case GK_TYPE_NVFP4: return nibble_in_halves(AS(nvfp4)->qs, i, 8);
    default: return nibble_in_halves(AS(q4_0)->qs, i); /* IQ4_NL too. */
    }
}

__device__ uint32_t codebook_word(int type, const uint8_t *block, int run, int index) {
    switch (type) {
    case GK_TYPE_IQ1_S: return join_bytes(AS(iq1_s)->qs + 4 * run, 4);
    case GK_TYPE_IQ1_M:
        return index == 0
                   ? join_bytes(AS(iq1_m)->qs + 4 * run, 4)
                   : join_bytes(AS(iq1_m)->qh + 2 * run, 2) | (AS(iq1_m)->words[run / 2] >> run % 2 * 6 & 63) << 16;
    case GK_TYPE_IQ2_XXS:
    case GK_TYPE_IQ2_XS: return join_bytes(AS(iq2_xs)->qs + 4 * run + 2 * index, 4);
    case GK_TYPE_IQ2_S: return join_bytes((index == 0 ? AS(iq2_s)->qs : AS(iq2_s)->signs) + 4 * run, 4);
    case GK_TYPE_IQ3_XXS:
        return index < 2 ? join_bytes(AS(iq3_xxs)->qs + 8 * run + 4 * index, 4)
                         : join_bytes(AS(iq3_xxs)->words[run], 4);
    default: return join_bytes(index < 2 ? AS(iq3_s)->qs + 8 * run + 4 * index : AS(iq3_s)->signs + 4 * run, 4);
    }
}

DEVICE_FN uint32_t two_bytes(int low, int high) {
    return (uint8_t)low | (uint32_t)(uint8_t)high << 8;
}

__device__ uint32_t own_scales(int type, const uint8_t *block, int run) {
    switch (type) {
    case GK_TYPE_Q2_K: return join_bytes(AS(q2_k)->scales + 2 * run, 2);
    case GK_TYPE_Q3_K:
        return two_bytes(gk_q3_k_scale(AS(q3_k)->scales, 2 * run), gk_q3_k_scale(AS(q3_k)->scales, 2 * run + 1));
    case GK_TYPE_Q4_K:
    case GK_TYPE_Q5_K: return two_bytes(gk_k4_scale(AS(q4_k)->scales, run), gk_k4_min(AS(q4_k)->scales, run));
    case GK_TYPE_Q6_K: return join_bytes(AS(q6_k)->scales + 2 * run, 2);
    case GK_TYPE_IQ4_XS: return gk_iq4_xs_scale(AS(iq4_xs), run);
    case GK_TYPE_NVFP4: return join_bytes(AS(nvfp4)->scales + 2 * run, 2);
    case GK_TYPE_IQ1_S: return AS(iq1_s)->words[run];
    case GK_TYPE_IQ2_XS: return AS(iq2_xs)->scales[run];
    case GK_TYPE_IQ2_S: return two_bytes(AS(iq2_s)->qh[run], AS(iq2_s)->scales[run]);
    case GK_TYPE_IQ3_S: return two_bytes(AS(iq3_s)->qh[run], field_in_order(AS(iq3_s)->scales, run, 4));
    default: return join_bytes(block, 4); /* The small blocks start with theirs. */
    }
}

DEVICE_FN uint32_t super_scales(const SourceRows &source, const uint8_t *block, int bytes) {
    if (source.type != GK_TYPE_IQ1_M)
        return join_bytes(block + source.scale_offset, bytes);
    uint32_t d = 0;
    for (int i = 0; i < 4; i++)
        d |= AS(iq1_m)->words[i] >> 12 << 4 * i;
    return d;
}

#undef AS

/* Word `index` of the run whose first weight is `first` in its block. Only floats can have fewer than 32 `present`. */
__device__ uint32_t plane_word(int type, const Layout &layout, const uint8_t *block, int first, int present,
                               int index) {
    if (type == GK_TYPE_F32)
        return index < present ? code_in(type, block, index) : 0;
    bool is_high = index >= layout.low_bits;
    int bits = is_high ? layout.high_bits : layout.low_bits, shift = is_high ? layout.low_bits : 0;
    int start = (index - shift) * 32 / bits;
    uint32_t word = 0;
#pragma unroll 1
    for (int i = 0; i < 32 / bits && start + i < present; i++)
        word |= (code_in(type, block, first + start + i) >> shift & ((1u << bits) - 1)) << (i % 2 * 16 + i / 2 * bits);
    return word;
}

DEVICE_FN void put_bytes(uint8_t *dst, uint32_t value, int count) {
    for (int i = 0; i < count; i++)
        dst[i] = (uint8_t)(value >> 8 * i);
}

/* One thread per run. Without a bound on blocks, some targets spill registers to fit in more blocks. */
__global__ void __launch_bounds__(THREADS, 2) repack_kernel(SourceRows source, Matrix matrix, Placement place) {
    take_turn();
    const Layout layout = matrix.layout;
    int runs = divide_up(source.cols, RUN), index = blockIdx.x * THREADS + threadIdx.x, column = index % runs * RUN;
    if (index >= source.count * runs)
        return;
    const uint8_t *block = source.data + (size_t)(index / runs) * source.row_bytes +
                           (size_t)(column / source.block_len) * source.block_bytes;
    int first = column % source.block_len, run = first / RUN;

    int row = place.first_row + index / runs;
    int panel = row / (place.side < 0 ? PANEL : PANEL / 2), side = place.side < 0 ? row / 8 % 2 : place.side;
    int lane = row % 8 * 4 + column % TILE / RUN;
    uint32_t number = ((uint32_t)place.matrix * matrix.panels + panel) * matrix.tiles + column / TILE;
    uint8_t *tile = const_cast<uint8_t *>(matrix.data) + layout.tile_at(number);
#pragma unroll 1
    for (int i = 0; i < layout.words(); i++)
        *(uint32_t *)(tile + layout.word_at(lane, 2 * i + side)) =
            layout.codes == Codes::CODEBOOK ? codebook_word(source.type, block, run, i)
                                            : plane_word(source.type, layout, block, first, source.cols - column, i);
    if (layout.own_bytes)
        put_bytes(tile + layout.own_at(lane) + side * layout.own_bytes, own_scales(source.type, block, run),
                  layout.own_bytes);
    if (layout.super_bytes && first == 0)
        put_bytes(tile + layout.supers_from(number) + layout.super_at(lane) + side * layout.super_bytes,
                  super_scales(source, block, layout.super_bytes), layout.super_bytes);
}

} // namespace

void repack(Queue &queue, const SourceRows &source, const Matrix &matrix, Placement place) {
    int runs = source.count * divide_up(source.cols, RUN);
    queue.launch(repack_kernel, {(unsigned)divide_up(runs, THREADS), THREADS}, source, matrix, place);
}

} // namespace gk_cuda
