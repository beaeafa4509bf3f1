/* Compiles every kernel over the operations of the including file, and exports them as the table named KERNELS. */
#include "runtime/cpu/kernels/attention.h"
#include "runtime/cpu/kernels/floating.h"
#include "runtime/cpu/kernels/rowwise.h"
#include "runtime/cpu/kernels/unpack.h"

const gk_cpu_kernels KERNELS = {
    .panel = PANEL,
    .products[GK_TYPE_F32] = {encode_floats, multiply_f32},
    .products[GK_TYPE_F16] = {encode_floats, multiply_f16},
    .products[GK_TYPE_BF16] = {encode_floats, multiply_bf16},
    .products[GK_TYPE_Q4_0] = {encode_q4_0, multiply_q4_0},
    .products[GK_TYPE_Q4_1] = {encode_q4_1, multiply_q4_1},
    .products[GK_TYPE_Q5_0] = {encode_q5_0, multiply_q5_0},
    .products[GK_TYPE_Q5_1] = {encode_q5_1, multiply_q5_1},
    .products[GK_TYPE_Q8_0] = {encode_q8_0, multiply_q8_0},
    .products[GK_TYPE_Q2_K] = {encode_q2_k, multiply_q2_k},
    .products[GK_TYPE_Q3_K] = {encode_q3_k, multiply_q3_k},
    .products[GK_TYPE_Q4_K] = {encode_q4_k, multiply_q4_k},
    .products[GK_TYPE_Q5_K] = {encode_q5_k, multiply_q5_k},
    .products[GK_TYPE_Q6_K] = {encode_q6_k, multiply_q6_k},
    .products[GK_TYPE_IQ4_NL] = {encode_iq4_nl, multiply_iq4_nl},
    .products[GK_TYPE_IQ4_XS] = {encode_iq4_xs, multiply_iq4_xs},
    .scale = scale_row,
    .norm = norm_row,
    .finish = finish_row,
    .attend = attend,
    .log_sum_exp = log_sum_exp,
};
