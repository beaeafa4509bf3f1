/* The kernels for 64-bit ARM with the dot-product instructions. */
#include "runtime/cpu/kernels.h"

#ifdef __aarch64__
#define KERNELS gk_cpu_neon
#define LANES 4
#define INT_TILE 4
#define FLOAT_TILE 12
#define HAS_FMA 1
#define HAS_DOT 1
#define SIGNED_DOT 1
#define HAS_SHORT_DOT 0
#include "runtime/cpu/kernels/vector.h"

#include <arm_neon.h>

INLINE vf v_fma(vf a, vf b, vf c) {
    return (vf)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}

INLINE vf v_max(vf a, vf b) {
    return (vf)vmaxq_f32((float32x4_t)a, (float32x4_t)b);
}

INLINE float v_sum(vf a) {
    return vaddvq_f32((float32x4_t)a);
}

INLINE float v_largest(vf a) {
    return vmaxvq_f32((float32x4_t)a);
}

INLINE vu v_load_shorts(const void *src) {
    return (vu)vmovl_u16(vreinterpret_u16_u8(vld1_u8(src)));
}

INLINE vi v_load_bytes(const void *src) {
    return (vi)vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(load_word(src, 0))))));
}

INLINE vf v_load_halves(const void *src) {
    return (vf)vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(src)));
}

INLINE vf v_low_halves(vu words) {
    return (vf)vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32((uint32x4_t)words)));
}

INLINE void v_store_bytes(int8_t *dst, vi values) {
    int16x4_t shorts = vmovn_s32((int32x4_t)values);
    int8x8_t bytes = vmovn_s16(vcombine_s16(shorts, shorts));
    memcpy(dst, &bytes, LANES);
}

INLINE vf v_gather_halves(const row_cursor *at) {
    uint16x4_t halves = {half_of(at, 0), half_of(at, 1), half_of(at, 2), half_of(at, 3)};
    return (vf)vcvt_f32_f16(vreinterpret_f16_u16(halves));
}

INLINE vu v_load_quads(const row_cursor *at, int row) {
    return (vu)vld1q_u8(row_of(at, row));
}

INLINE void v_transpose_quads(vu words[4]) {
    uint32x4x2_t ab = vtrnq_u32((uint32x4_t)words[0], (uint32x4_t)words[1]);
    uint32x4x2_t cd = vtrnq_u32((uint32x4_t)words[2], (uint32x4_t)words[3]);
    EACH(i, 2) {
        words[i] = (vu)vzip1q_u64((uint64x2_t)ab.val[i], (uint64x2_t)cd.val[i]);
        words[i + 2] = (vu)vzip2q_u64((uint64x2_t)ab.val[i], (uint64x2_t)cd.val[i]);
    }
}

INLINE vu v_shuffle_bytes(vu table, vu indices) {
    return (vu)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)(indices & EACH_BYTE(0x8f)));
}

INLINE vu v_min_bytes(vu a, vu b) {
    return (vu)vminq_u8((uint8x16_t)a, (uint8x16_t)b);
}

INLINE vu v_average_bytes(vu a, vu b) {
    return (vu)vrhaddq_u8((uint8x16_t)a, (uint8x16_t)b);
}

INLINE vu v_add_lane(vu words, int lane, uint32_t word) {
    words[lane] = word;
    return words;
}

INLINE vi v_dot(vi sums, vu codes, const int8_t *x, int word) {
    int8x16_t four_words = vld1q_s8(x + word / 4 * 16);
    switch (word % 4) { /* The lane must be a literal. */
    case 0: return (vi)vdotq_laneq_s32((int32x4_t)sums, (int8x16_t)codes, four_words, 0);
    case 1: return (vi)vdotq_laneq_s32((int32x4_t)sums, (int8x16_t)codes, four_words, 1);
    case 2: return (vi)vdotq_laneq_s32((int32x4_t)sums, (int8x16_t)codes, four_words, 2);
    default: return (vi)vdotq_laneq_s32((int32x4_t)sums, (int8x16_t)codes, four_words, 3);
    }
}

#include "runtime/cpu/kernels/table.h"
#endif
