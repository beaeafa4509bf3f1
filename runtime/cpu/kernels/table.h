/* Compiles every kernel over the operations of the including file, and exports them as the table named KERNELS. */
#include "runtime/cpu/kernels/attention.h"
#include "runtime/cpu/kernels/floating.h"
#include "runtime/cpu/kernels/recurrent.h"
#include "runtime/cpu/kernels/rowwise.h"
#include "runtime/cpu/kernels/unpack.h"
#include "runtime/cpu/kernels/unpack_codebook.h"

const gk_cpu_kernels KERNELS = {
    .panel = PANEL,
    .products[GK_TYPE_F32] = &product_f32,
    .products[GK_TYPE_F16] = &product_f16,
    .products[GK_TYPE_BF16] = &product_bf16,
    .products[GK_TYPE_Q4_0] = &product_q4_0,
    .products[GK_TYPE_Q4_1] = &product_q4_1,
    .products[GK_TYPE_Q5_0] = &product_q5_0,
    .products[GK_TYPE_Q5_1] = &product_q5_1,
    .products[GK_TYPE_Q8_0] = &product_q8_0,
    .products[GK_TYPE_Q2_K] = &product_q2_k,
    .products[GK_TYPE_Q3_K] = &product_q3_k,
    .products[GK_TYPE_Q4_K] = &product_q4_k,
    .products[GK_TYPE_Q5_K] = &product_q5_k,
    .products[GK_TYPE_Q6_K] = &product_q6_k,
    .products[GK_TYPE_IQ4_NL] = &product_iq4_nl,
    .products[GK_TYPE_IQ4_XS] = &product_iq4_xs,
    .products[GK_TYPE_IQ1_S] = &product_iq1_s,
    .products[GK_TYPE_IQ1_M] = &product_iq1_m,
    .products[GK_TYPE_IQ2_XXS] = &product_iq2_xxs,
    .products[GK_TYPE_IQ2_XS] = &product_iq2_xs,
    .products[GK_TYPE_IQ2_S] = &product_iq2_s,
    .products[GK_TYPE_IQ3_XXS] = &product_iq3_xxs,
    .products[GK_TYPE_IQ3_S] = &product_iq3_s,
    .products[GK_TYPE_MXFP4] = &product_mxfp4,
    .products[GK_TYPE_NVFP4] = &product_nvfp4,
    .products[GK_TYPE_Q1_0] = &product_q1_0,
    .products[GK_TYPE_Q2_0] = &product_q2_0,
    .products[GK_TYPE_TQ2_0] = &product_tq2_0,
    .decoded = &product_decoded,
    .scale = scale_row,
    .norm = norm_row,
    .finish = finish_row,
    .attend = attend,
    .map = map_row,
    .mix = mix_row,
    .convolve = convolve,
    .scan = scan,
    .log_sum_exp = log_sum_exp,
};
