/* All that the kernels know of each quantized type: how to turn a block (spec/blocks.md) into runs of unsigned codes
 * with their scales. Each value here is a vector with a lane per matrix row. No load goes past its block. */
#ifndef GK_RUNTIME_CPU_KERNELS_UNPACK_H
#define GK_RUNTIME_CPU_KERNELS_UNPACK_H

#include "runtime/cpu/kernels/fields.h"

static const int8_t iq4_levels[16] = {GK_IQ4_LEVELS}, fp4_levels[16] = {GK_FP4_LEVELS};

/* ---- Blocks of 32 */

INLINE void unpack_q4_0(const row_cursor *at, run_target to) {
    weight_run run = {.scale = {v_gather_halves(at)}};
    load_nibbles(at, offsetof(gk_block_q4_0, qs), &run);
    emit(to, &run);
}
DEFINE_PRODUCT(q4_0, .runs = 1, .bits = 4, .groups = 1, .offset = 8);

INLINE void unpack_q4_1(const row_cursor *at, run_target to) {
    weight_run run = {0};
    set_scale_and_min(word_at(at, 0, 0), &run);
    load_nibbles(at, offsetof(gk_block_q4_1, qs), &run);
    emit(to, &run);
}
DEFINE_PRODUCT(q4_1, .runs = 1, .bits = 4, .groups = 1, .has_min = true);

INLINE void unpack_q5_0(const row_cursor *at, run_target to) {
    vu head[4];
    load_words(at, 0, head);
    weight_run run = {.scale = {v_low_halves(head[0])}};
    load_nibbles(at, offsetof(gk_block_q5_0, qs), &run);
    add_fifth_bits(head[0] >> 16 | head[1] << 16, &run);
    emit(to, &run);
}
DEFINE_PRODUCT(q5_0, .runs = 1, .bits = 5, .groups = 1, .offset = 16);

INLINE void unpack_q5_1(const row_cursor *at, run_target to) {
    vu head[4];
    load_words(at, 0, head);
    weight_run run = {0};
    set_scale_and_min(head[0], &run);
    load_nibbles(at, offsetof(gk_block_q5_1, qs), &run);
    add_fifth_bits(head[1], &run);
    emit(to, &run);
}
DEFINE_PRODUCT(q5_1, .runs = 1, .bits = 5, .groups = 1, .has_min = true);

INLINE void unpack_q8_0(const row_cursor *at, run_target to) {
    weight_run run = {.scale = {v_gather_halves(at)}};
    load_32_bytes(at, offsetof(gk_block_q8_0, qs), run.codes);
    EACH(w, RUN_WORDS) {
        run.codes[w] ^= EACH_BYTE(WIDE_OFFSET);
    }
    emit(to, &run);
}
DEFINE_PRODUCT(q8_0, .runs = 1, .bits = 8, .groups = 1, .offset = WIDE_OFFSET, .exact = true);

INLINE void unpack_iq4_nl(const row_cursor *at, run_target to) {
    weight_run run = {.scale = {v_gather_halves(at)}};
    load_nibbles(at, offsetof(gk_block_iq4_nl, qs), &run);
    look_up_levels(iq4_levels, WIDE_OFFSET, &run);
    emit(to, &run);
}
DEFINE_PRODUCT(iq4_nl, .runs = 1, .bits = 8, .groups = 1, .offset = WIDE_OFFSET);

INLINE void unpack_mxfp4(const row_cursor *at, run_target to) {
    weight_run run = {.scale = {(vf)(word_at(at, 0, 0) << 24 >> 1) / 2}};
    load_nibbles(at, offsetof(gk_block_mxfp4, qs), &run);
    look_up_levels(fp4_levels, 12, &run);
    emit(to, &run);
}
DEFINE_PRODUCT(mxfp4, .runs = 1, .bits = 5, .groups = 1, .offset = 12);

/* ---- Blocks of 64 and 128 */

INLINE void unpack_nvfp4(const row_cursor *at, run_target to) {
    vu scales = word_at(at, 0, 0), words[4];
    scales &= (vu)((vu8)scales != 127);
    EACH(r, 2) {
        weight_run run = {0};
        load_words(at, offsetof(gk_block_nvfp4, qs) + 16 * r, words);
        EACH(w, RUN_WORDS) {
            run.codes[w] = bits(words[w / 4 * 2 + w % 2], w / 2 % 2 * 4, 4, 0);
        }
        EACH(g, 2) { /* In the place of F16's fields, E4M3's give a number 256 times too small. */
            run.scale[g] = v_low_halves((scales >> 8 * (2 * r + g) & 127) << 7) * 128;
        }
        look_up_levels(fp4_levels, 12, &run);
        emit(to, &run);
    }
}
DEFINE_PRODUCT(nvfp4, .runs = 2, .bits = 5, .groups = 2, .offset = 12);

INLINE void unpack_q1_0(const row_cursor *at, run_target to) {
    vu words[4];
    weight_run run = {.scale = {v_gather_halves(at)}};
    load_words(at, offsetof(gk_block_q1_0, qs), words);
    EACH(r, 4) {
        EACH(w, RUN_WORDS) {
            run.codes[w] = bits(words[r], w, 1, 1);
        }
        emit(to, &run);
    }
}
DEFINE_PRODUCT(q1_0, .runs = 4, .bits = 2, .groups = 1, .order = EIGHT_IN_A_BYTE, .offset = 1);

INLINE void unpack_q2_0(const row_cursor *at, run_target to) {
    vu words[4];
    weight_run run = {.scale = {v_gather_halves(at)}};
    load_words(at, offsetof(gk_block_q2_0, qs), words);
    EACH(r, 2) {
        EACH(w, RUN_WORDS) {
            run.codes[w] = bits(words[2 * r + w / 4], w % 4 * 2, 2, 0);
        }
        emit(to, &run);
    }
}
DEFINE_PRODUCT(q2_0, .runs = 2, .bits = 2, .groups = 1, .order = FOUR_IN_A_BYTE, .offset = 1);

/* ---- Blocks of 256 */

INLINE void unpack_tq2_0(const row_cursor *at, run_target to) {
    vu words[RUN_WORDS];
    weight_run run = {.scale = {v_low_halves(word_at(at, sizeof(gk_block_tq2_0) - 16, 3) >> 16)}};
    for (int half = 0; half < 2; half++) {
        load_32_bytes(at, offsetof(gk_block_tq2_0, qs) + 32 * half, words);
        EACH(r, 4) {
            EACH(w, RUN_WORDS) {
                run.codes[w] = bits(words[w], 2 * r, 2, 0);
            }
            emit(to, &run);
        }
    }
}
DEFINE_PRODUCT(tq2_0, .runs = 8, .bits = 2, .groups = 1, .offset = 1);

/* Q2_K, Q3_K and Q6_K have two groups in a run, as split_run_start says. These find the scale of group g of run r
 * among the block's sixteen bytes of them. */
INLINE int scale_word(int r) {
    return r / 4 * 2 + r % 2;
}

INLINE int scale_byte(int r, int g) {
    return r / 2 % 2 + 2 * g;
}

INLINE void unpack_q2_k(const row_cursor *at, run_target to) {
    vu scales[4], low[4], halves = word_at(at, sizeof(gk_block_q2_k) - 16, 3);
    vf d = v_low_halves(halves) / 4, dmin = -v_low_halves(halves >> 16);
    load_words(at, offsetof(gk_block_q2_k, scales), scales);
    EACH(r, 8) {
        weight_run run = {.scale = {d}, .min = {dmin}};
        if (r % 2 == 0)
            load_words(at, offsetof(gk_block_q2_k, qs) + 8 * r, low);
        EACH(w, RUN_WORDS) { /* The second group's codes stay four times too large, to save a shift. */
            run.codes[w] = bits(low[w % 4], r % 2 * 4 + w / 4 * 2, 2, w / 4 * 2);
        }
        vu word = scales[scale_word(r)];
        if (INT_SCALES_PAY) {
            vu multiples = word >> 8 * scale_byte(r, 0) & 0x000f000f;
            run.multiples = (vu)((vu16)multiples * (vu16)((vu){0} + 0x00010004));
            run.min_multiples = word >> (8 * scale_byte(r, 0) + 4) & 0x000f000f;
        } else {
            EACH(g, 2) {
                run.scale[g] = (g ? d : d * 4) * byte_value(bits(word, 0, 4, 0), scale_byte(r, g));
                run.min[g] = dmin * byte_value(bits(word, 4, 4, 0), scale_byte(r, g));
            }
        }
        emit(to, &run);
    }
}
DEFINE_PRODUCT(q2_k, .runs = 8, .bits = 4, .groups = 2, .order = SPLIT_RUNS, .has_min = true,
               .int_scales = INT_SCALES_PAY);

INLINE void unpack_q3_k(const row_cursor *at, run_target to) {
    vu tail[4], scales[4], low[4], high[RUN_WORDS];
    load_words(at, offsetof(gk_block_q3_k, scales) - 2, tail);
    EACH(i, 4) {
        vu nibbles = tail[i % 2] >> 16 | tail[i % 2 + 1] << 16, tops = tail[2] >> 16 | tail[3] << 16;
        scales[i] = ((bits(nibbles, i / 2 * 4, 4, 0) | bits(tops, i * 2, 2, 4)) + EACH_BYTE(128 - 32)) ^ EACH_BYTE(128);
    }
    vf d = v_low_halves(tail[3] >> 16);
    EACH(r, 8) {
        weight_run run = {0};
        if (r == 0 || r == 2)
            load_words(at, offsetof(gk_block_q3_k, qh) + 8 * r, high + 2 * r);
        if (r % 2 == 0)
            load_words(at, offsetof(gk_block_q3_k, qs) + 8 * r, low);
        EACH(w, RUN_WORDS) {
            run.codes[w] = bits(low[w % 4], r % 2 * 4 + w / 4 * 2, 2, 0) |
                           bits(high[r / 2 % 2 * 4 + w % 4], scale_word(r) * 2 + w / 4, 1, 2);
        }
        run.multiples =
            scales[scale_word(r)] << (8 - 8 * scale_byte(r, 0)) & 0xff00ff00; /* Times 256, for their signs. */
        EACH(g, 2) {
            run.scale[g] = INT_SCALES_PAY ? d / 256 : d * signed_byte_value(scales[scale_word(r)], scale_byte(r, g));
        }
        emit(to, &run);
    }
}
DEFINE_PRODUCT(q3_k, .runs = 8, .bits = 3, .groups = 2, .order = SPLIT_RUNS, .offset = 4, .int_scales = INT_SCALES_PAY);

/* Q5_K is Q4_K with a plane of fifth bits before the nibbles. */
INLINE void unpack_q4_k_or_q5_k(const row_cursor *at, run_target to, bool five) {
    vu head[4], low[RUN_WORDS], high[RUN_WORDS] = {0};
    load_words(at, 0, head);
    vf d = v_low_halves(head[0]), dmin = -v_low_halves(head[0] >> 16);
    vu scales[2] = {bits(head[1], 0, 6, 0), bits(head[3], 0, 4, 0) | bits(head[1], 6, 2, 4)};
    vu mins[2] = {bits(head[2], 0, 6, 0), bits(head[3], 4, 4, 0) | bits(head[2], 6, 2, 4)};
    if (five)
        load_32_bytes(at, offsetof(gk_block_q5_k, qh), high);
    EACH(r, 8) {
        weight_run run = {.scale = {d * byte_value(scales[r / 4], r % 4)},
                          .min = {dmin * byte_value(mins[r / 4], r % 4)}};
        if (r % 2 == 0)
            load_32_bytes(at, (five ? offsetof(gk_block_q5_k, qs) : offsetof(gk_block_q4_k, qs)) + 16 * r, low);
        EACH(w, RUN_WORDS) {
            run.codes[w] = bits(low[w], r % 2 * 4, 4, 0) | bits(high[w], r, 1, 4);
        }
        emit(to, &run);
    }
}

INLINE void unpack_q4_k(const row_cursor *at, run_target to) {
    unpack_q4_k_or_q5_k(at, to, false);
}
DEFINE_PRODUCT(q4_k, .runs = 8, .bits = 4, .groups = 1, .has_min = true);

INLINE void unpack_q5_k(const row_cursor *at, run_target to) {
    unpack_q4_k_or_q5_k(at, to, true);
}
DEFINE_PRODUCT(q5_k, .runs = 8, .bits = 5, .groups = 1, .has_min = true);

INLINE void unpack_q6_k(const row_cursor *at, run_target to) {
    vu scales[4], low[RUN_WORDS], high[4];
    vf d = v_low_halves(word_at(at, sizeof(gk_block_q6_k) - 16, 3) >> 16);
    load_words(at, offsetof(gk_block_q6_k, scales), scales);
    EACH(r, 8) {
        weight_run run = {0};
        if (r % 2 == 0) {
            load_words(at, offsetof(gk_block_q6_k, qh) + 8 * r, high);
            EACH(g, 2) {
                load_words(at, offsetof(gk_block_q6_k, ql) + r / 4 * 64 + r % 4 * 8 + g * 32, low + 4 * g);
            }
        }
        EACH(w, RUN_WORDS) {
            run.codes[w] = bits(low[w], r % 2 * 4, 4, 0) | bits(high[w % 4], r % 2 * 4 + w / 4 * 2, 2, 4);
        }
        EACH(g, 2) {
            run.scale[g] = d * signed_byte_value(scales[scale_word(r)], scale_byte(r, g));
        }
        emit(to, &run);
    }
}
DEFINE_PRODUCT(q6_k, .runs = 8, .bits = 6, .groups = 2, .order = SPLIT_RUNS, .offset = 32);

INLINE void unpack_iq4_xs(const row_cursor *at, run_target to) {
    vu head[4];
    load_words(at, 0, head);
    vf d = v_low_halves(head[0]);
    EACH(r, 8) {
        vu scale = (head[1] >> 4 * r & 15) | (head[0] >> (12 + 2 * r) & 48);
        weight_run run = {.scale = {v_fma(d, __builtin_convertvector((vi)scale, vf), d * -32)}};
        load_nibbles(at, offsetof(gk_block_iq4_xs, qs) + 16 * r, &run);
        look_up_levels(iq4_levels, WIDE_OFFSET, &run);
        emit(to, &run);
    }
}
DEFINE_PRODUCT(iq4_xs, .runs = 8, .bits = 8, .groups = 1, .offset = WIDE_OFFSET);

#endif
