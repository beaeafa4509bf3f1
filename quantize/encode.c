/* The types that we encode, and the choice of encoder for each. */
#include "quantize/encode.h"

#include <float.h>

#include "base/error.h"
#include "base/half.h"
#include "base/processor.h"
#include "quantize/scheme.h"

/* clang-format off */
static const gk_scheme schemes[] = {
    /*               groups    levels   multiples    overshoot     tries */
    {GK_TYPE_Q4_0,    1, 32,   -8,   7,    1,   1,   1.0f, 1.5f,   2, 16},
    {GK_TYPE_Q4_1,    1, 32,    0,  15,    1,   1,   0.9f, 1.2f,   1, 24},
    {GK_TYPE_Q5_0,    1, 32,  -16,  15,    1,   1,   3.0f, 1.0f,   2, 16},
    {GK_TYPE_Q5_1,    1, 32,    0,  31,    1,   1,   1.4f, 1.2f,   1, 24},
    {GK_TYPE_Q8_0,    1, 32, -127, 127,    1,   1,   8.0f, 0.5f,   1,  2},
    {GK_TYPE_IQ4_NL,  1, 32, -127, 113,    1,   1,   20,   25,     8, 12, GK_LEVELS_IQ4},
    {GK_TYPE_IQ4_XS,  8, 32, -127, 113,  -32,  31,   20,   25,     8, 12, GK_LEVELS_IQ4},
    {GK_TYPE_Q2_K,   16, 16,    0,   3,    0,  15,   0.3f, 1.1f,  12, 24},
    {GK_TYPE_Q3_K,   16, 16,   -4,   3,  -32,  31,   0.6f, 1.4f,  12, 16},
    {GK_TYPE_Q4_K,    8, 32,    0,  15,    0,  63,   0.9f, 1.0f,  16, 24},
    {GK_TYPE_Q5_K,    8, 32,    0,  31,    0,  63,   1.4f, 1.0f,  16, 24},
    {GK_TYPE_Q6_K,   16, 16,  -32,  31, -128, 127,   8.0f, 1.0f,  16, 20},
    {GK_TYPE_MXFP4,   1, 32,  -12,  12,    1,   1,   0,    0,      2,  3, GK_LEVELS_FP4},

#define CODED(type, len, steps, tries, ...) {.id = GK_TYPE_##type, .groups = GK_MAX_BLOCK / (len), .group_len = (len), \
    .high_multiples = (steps) - 1, .plain_tries = (tries), .weighted_tries = (tries), .codebook = {__VA_ARGS__}}
    /*           group steps tries                                 fraction typical fed tries */
    CODED(IQ1_S,   32,  8, 3, &gk_iq1_codebook,     GK_SHIFT_GROUPS, 1,      1.25f, 3),
    CODED(IQ1_M,   16,  8, 3, &gk_iq1_codebook,     GK_SHIFT_OCTETS, 1,      1.25f, 3),
    CODED(IQ2_XXS, 32, 16, 5, &gk_iq2_xxs_codebook, GK_SIGNS_EVEN,   0.125f, 36,    6),
    CODED(IQ2_XS,  16, 16, 5, &gk_iq2_xs_codebook,  GK_SIGNS_EVEN,   0.125f, 36,    6),
    CODED(IQ2_S,   16, 16, 3, &gk_iq2_s_codebook,   GK_SIGNS_ALL,    0.125f, 36,    6),
    CODED(IQ3_XXS, 32, 16, 6, &gk_iq3_xxs_codebook, GK_SIGNS_EVEN,   0.25f,  42,    6),
    CODED(IQ3_S,   32, 16, 4, &gk_iq3_s_codebook,   GK_SIGNS_ALL,    1,      10.3f, 6),
};
/* clang-format on */

const gk_scheme *gk_scheme_of(const gk_type *type) {
    for (size_t i = 0; i < GK_COUNT(schemes); i++)
        if (gk_type_is(type, schemes[i].id))
            return &schemes[i];
    return NULL;
}

bool gk_can_encode(const gk_type *type) {
    return gk_type_is(type, GK_TYPE_F32) || gk_type_is(type, GK_TYPE_F16) || gk_type_is(type, GK_TYPE_BF16) ||
           gk_scheme_of(type);
}

float gk_type_range(const gk_type *type) {
    return gk_type_is(type, GK_TYPE_F32)    ? FLT_MAX
           : gk_type_is(type, GK_TYPE_BF16) ? gk_bf16_to_f32(0x7f7f)
                                            : GK_F16_MAX;
}

bool gk_may_exceed(const gk_type *from, const gk_type *to) {
    float reach = from->block_len > 1 ? 0x1p13f : 1; /* No block has a weight of more times its scale. */
    return from != to && gk_type_range(from) * reach > gk_type_range(to);
}

enum { FLOAT_RUN = 256 };

/* Narrows up to FLOAT_RUN weights to F16 or BF16, and gives what they have become. */
static void narrow(const gk_type *type, const float *src, uint16_t *dst, float *result, size_t count) {
    float largest = gk_type_range(type);
    for (size_t i = 0; i < count; i++) {
        float floored = GK_MAX(src[i], -largest);
        result[i] = GK_MIN(floored, largest);
    }
    if (gk_type_is(type, GK_TYPE_BF16)) {
        for (size_t i = 0; i < count; i++)
            result[i] = gk_bf16_to_f32(dst[i] = gk_f32_to_bf16(result[i]));
    } else {
        gk_f32_to_f16_row(result, dst, count);
        gk_f16_to_f32_row(dst, result, count);
    }
}

static gk_encode_error encode_floats(const gk_encode_job *job) {
    gk_encode_error total = {0};
    size_t count = (size_t)(job->rows * job->columns);
    for (size_t at = 0; at < count; at += FLOAT_RUN) {
        size_t len = GK_MIN(count - at, (size_t)FLOAT_RUN);
        const float *src = job->src + at, *result = src;
        float narrowed[FLOAT_RUN];
        if (job->type->id == GK_TYPE_F32) {
            memcpy((float *)job->dst + at, src, len * sizeof *src);
        } else {
            narrow(job->type, src, (uint16_t *)job->dst + at, narrowed, len);
            result = narrowed;
        }
        for (size_t i = 0; i < len; i++) {
            double error = src[i] - result[i];
            total.squared_error += error * error;
            total.squared_weights += (double)src[i] * src[i];
        }
    }
    return total;
}

gk_encode_error gk_encode(const gk_encode_job *job) {
    const gk_scheme *scheme = gk_scheme_of(job->type);
    if (!scheme)
        return encode_floats(job);
#ifdef __x86_64__
    if (gk_processor_has(GK_ISA_AVX2))
        return gk_encode_avx2(scheme, job);
#endif
    return gk_encode_baseline(scheme, job);
}

void gk_encode_row(const gk_type *type, const float *src, void *dst, int64_t count) {
    /* As rows of their own, the blocks fill the lanes. */
    gk_encode(&(gk_encode_job){
        .type = type, .src = src, .dst = dst, .rows = count / type->block_len, .columns = type->block_len});
}
