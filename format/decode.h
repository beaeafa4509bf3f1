/* The decoders behind gk_type.decode. */
#ifndef GK_FORMAT_DECODE_H
#define GK_FORMAT_DECODE_H

#include <stdint.h>

typedef void gk_decoder(const void *restrict src, float *restrict dst, int64_t count);

gk_decoder gk_decode_f32, gk_decode_f16, gk_decode_bf16;
gk_decoder gk_decode_q4_0, gk_decode_q4_1, gk_decode_q5_0, gk_decode_q5_1, gk_decode_q8_0;
gk_decoder gk_decode_q2_k, gk_decode_q3_k, gk_decode_q4_k, gk_decode_q5_k, gk_decode_q6_k;
gk_decoder gk_decode_iq4_nl, gk_decode_iq4_xs;
gk_decoder gk_decode_q1_0, gk_decode_q2_0, gk_decode_tq1_0, gk_decode_tq2_0;
gk_decoder gk_decode_mxfp4, gk_decode_nvfp4, gk_decode_f8_e4m3;
gk_decoder gk_decode_iq1_s, gk_decode_iq1_m, gk_decode_iq2_xxs, gk_decode_iq2_xs, gk_decode_iq2_s, gk_decode_iq3_xxs,
    gk_decode_iq3_s;

#endif
