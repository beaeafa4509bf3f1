/* 16-bit floats. Narrowing rounds to nearest, ties to even, keeps subnormals and overflows to infinity, so that
 * every machine gives the same bits. */
#ifndef GK_BASE_HALF_H
#define GK_BASE_HALF_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define GK_F16_MAX 65504.0f

static inline uint32_t gk_f32_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float gk_f32_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline float gk_f16_to_f32(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, magnitude = half & 0x7fff;
    if (magnitude < 0x400)
        return gk_f32_from_bits(sign | gk_f32_bits((float)magnitude * 0x1p-24f));
    uint32_t rebias = magnitude < 0x7c00 ? 127 - 15 : 255 - 31;
    return gk_f32_from_bits(sign | ((magnitude << 13) + (rebias << 23)));
}

static inline uint16_t gk_f32_to_f16(float value) {
    uint32_t bits = gk_f32_bits(value), sign = bits >> 16 & 0x8000, magnitude = bits & 0x7fffffff;
    if (magnitude > 0x7f800000)
        return (uint16_t)(sign | 0x7e00 | (magnitude >> 13 & 0x3ff));
    if (magnitude >= gk_f32_bits(65520.0f))
        return (uint16_t)(sign | 0x7c00);
    if (magnitude < gk_f32_bits(0x1p-14f)) /* Floats near 0.5 are 2^-24 apart, so the addition does the rounding. */
        return (uint16_t)(sign | (gk_f32_bits(gk_f32_from_bits(magnitude) + 0.5f) - gk_f32_bits(0.5f)));
    return (uint16_t)(sign | (magnitude - ((127u - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13);
}

static inline float gk_bf16_to_f32(uint16_t half) {
    return gk_f32_from_bits((uint32_t)half << 16);
}

static inline uint16_t gk_f32_to_bf16(float value) {
    uint32_t bits = gk_f32_bits(value);
    if ((bits & 0x7fffffff) > 0x7f800000)
        return (uint16_t)(bits >> 16 | 0x40);
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

/* Conversions of whole rows, with the processor's own instructions where it has them. */
void gk_f16_to_f32_row(const uint16_t *src, float *dst, size_t count);
void gk_f32_to_f16_row(const float *src, uint16_t *dst, size_t count);

#endif
