/* Arithmetic that several kernels need. */

float activate(uint kind, float x) {
    if (kind == GK_VK_IDENTITY)
        return x;
    if (kind == GK_VK_RELU_SQUARED)
        return x < 0 ? 0 : x * x;
    if (kind == GK_VK_SOFTPLUS) { /* Near 1, a logarithm has only absolute precision. */
        float e = exp(-abs(x));
        return max(x, 0) + (e < 0.03 ? e * (1 - e * (0.5 - e * (1.0 / 3 - e / 4))) : log(1 + e));
    }
    float y = kind == GK_VK_CLAMPED_SILU && x > 7 ? 7 : x;
    float slope = kind == GK_VK_GELU ? 1.5957691216 * (1 + 0.044715 * x * x) : kind == GK_VK_CLAMPED_SILU ? 1.702 : 1;
    return (kind == GK_VK_SIGMOID ? 1 : y) / (1 + exp(min(-slope * y, 80)));
}

/* Like clamp(), but sure to keep a NaN. */
float limited(float x, float bound) {
    return x > bound ? bound : x < -bound ? -bound : x;
}

/* Some devices' tanh overflows. */
float capped(float x, float cap) {
    return cap - 2 * cap / (exp(limited(2 * x / cap, 40)) + 1);
}

/* Scales are often subnormal, and a device may flush those to zero in unpackHalf2x16. */
float scale_of(uint bits) {
    float tiny = uintBitsToFloat(floatBitsToUint(float(bits & 0x3ff) * (1.0 / 16777216)) | bits >> 15 << 31);
    return (bits & 0x7c00) == 0 ? tiny : unpackHalf2x16(bits).x;
}

vec4 widen(uvec2 halves) {
    return vec4(unpackHalf2x16(halves.x), unpackHalf2x16(halves.y));
}

/* Rounds to nearest first, since packHalf2x16 may truncate. */
uvec2 narrow(vec4 x) {
    uvec4 bits = floatBitsToUint(x);
    x = mix(uintBitsToFloat(bits + 0xfff + (bits >> 13 & 1) & ~0x1fffu), x, isnan(x));
    return uvec2(packHalf2x16(x.xy), packHalf2x16(x.zw));
}

/* The bits of the largest magnitude, among which a NaN counts as largest. */
uint peak_bits(vec4 x) {
    uvec4 bits = floatBitsToUint(x) & 0x7fffffff;
    return max(max(bits.x, bits.y), max(bits.z, bits.w));
}

/* Between floats and integers in the same order, either way. */
int reordered(int bits) {
    return bits ^ bits >> 31 & 0x7fffffff;
}

float sum_of(vec4 x) {
    return x.x + x.y + (x.z + x.w);
}

float max_of(vec4 x) {
    return max(max(x.x, x.y), max(x.z, x.w));
}

vec4 signed_bytes(uint word) {
    return vec4(ivec4(word) << ivec4(24, 16, 8, 0) >> 24);
}
