/* Unpacking the types whose blocks hold rows of a codebook (format/codebooks.h), as unpack.h does the others. A row's
 * level numbers and its signs are joined into nibbles, which one shuffle turns into codes. Look-ups take most of the
 * time and of the code, so the loops over runs are not unrolled. */
#ifndef GK_RUNTIME_CPU_KERNELS_UNPACK_CODEBOOK_H
#define GK_RUNTIME_CPU_KERNELS_UNPACK_CODEBOOK_H

#include "format/codebooks.h"
#include "runtime/cpu/kernels/fields.h"

/* A sign is the bit above a level number. IQ3_XXS's levels are halved, and IQ1's are times 8, plus or minus 1. */
static const int8_t iq1_levels[16] = {-7, 1, 9, [4] = -9, -1, 7}, iq2_levels[16] = {8, 25, 43, [4] = -8, -25, -43};
static const int8_t iq3_xxs_levels[16] = {2, 6, 10, 14, 18, 22, 26, 31, -2, -6, -10, -14, -18, -22, -26, -31};
static const int8_t iq3_s_levels[16] = {1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15};

/* ---- Fields */

/* `count` words is a multiple of 4. */
INLINE void load_many_words(const row_cursor *at, size_t offset, int count, vu *words) {
    EACH(i, count / 4) {
        load_words(at, offset + 16 * i, words + 4 * i);
    }
}

/* The bits of run r, where each run has `width` of them, and above them those of later runs. */
INLINE vu run_field(const vu *words, int r, int width) {
    return words[r * width / 32] >> r * width % 32;
}

INLINE vu in_both_halves(vu word) {
    return v_shuffle_bytes(word, own_byte(0) + 0x01000100);
}

/* Row numbers l of 0 to 3 have byte l of `low` under `count` bits of `high` from bit l * step. They come out in
 * 16 bits each, in the order 0, 2, 1, 3. */
INLINE void join_row_numbers(vu low, vu high, int step, int count, vu numbers[2]) {
    vu both = in_both_halves(high), factors = (vu){0} + (0x100 | 0x1000000u >> 2 * step);
    EACH(odd, 2) {
        vu raised = (vu)((vu16)(both >> odd * step) * (vu16)factors);
        numbers[odd] = (low >> 8 * odd & 0x00ff00ff) | (raised & ((1u << count) - 1) * 0x01000100);
    }
}

INLINE int joined(int l) {
    return l % 2 * 2 + l / 2;
}

/* A run's rows, from `count` words that hold numbers of `width` bits. Putting each in its lane is quicker than a
 * gather, and than going through memory. Loading a number alone saves an instruction, if loads can be spared. */
INLINE void look_up_rows(const uint32_t *table, const vu *numbers, int count, int width, vu *rows) {
    EACH(i, count) {
        EACH(lane, LANES) {
            bool alone = width == 16 && count == 2 && lane < LANES / 2;
            uint32_t word = alone ? 0 : ((const volatile uint32_t *)&numbers[i])[lane];
            EACH(n, 32 / width) {
                uint16_t number = word >> n * width & ((1u << width) - 1);
                if (alone)
                    memcpy(&number, (const uint8_t *)&numbers[i] + 4 * lane + 2 * n, sizeof number);
                vu *row = &rows[i * 32 / width + n];
                *row = v_add_lane(lane ? *row : (vu){0}, lane, table[number]);
            }
        }
    }
}

/* Adds to the seven signs in each byte the eighth, which makes their count even. */
INLINE vu complete_signs(vu sevens) {
    static const uint8_t odd[16] = {0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0};
    return sevens | v_shuffle_bytes(repeat_quad(odd), bits(sevens ^ sevens >> 4, 0, 4, 0));
}

/* From four fields of seven signs to a byte for each. */
INLINE vu spread_signs(vu word) {
    vu halves = (word & 0x3fff) | (word << 2 & 0x3fff0000);
    return complete_signs(halves + (halves & 0x3f803f80));
}

/* One bit of each nibble is the sign of the value that a codebook's row has there. Adding TO_TOP carries it up. */
INLINE vu sign_nibbles(vu signs, int byte) {
    return v_shuffle_bytes(signs, own_byte(byte)) & 0x88442211;
}

enum { TO_TOP = 0x00446677 };

/* The same in each nibble's third bit. An average adds 1 and halves. */
INLINE vu third_bit_signs(vu signs, int byte) {
    return v_average_bytes(sign_nibbles(signs, byte), (vu){0} + (TO_TOP - 0x010101));
}

/* For rows of eight values of two bits. No byte has its top bit, so the codes need no mask to be shuffled by. */
INLINE void set_eight_codes(weight_run *run, int group, vu rows, vu signs) {
    vu nibbles = rows | (signs & 0x44444444);
    EACH(i, 2) {
        run->codes[2 * group + i] = nibbles >> 4 * i;
    }
}

/* For two rows of four values of three bits. */
INLINE void set_two_fours(weight_run *run, int group, vu first, vu second, vu signs) {
    vu tops = sign_nibbles(signs, group) + TO_TOP;
    run->codes[2 * group] = first | bits(tops, 3, 1, 3);
    run->codes[2 * group + 1] = second | bits(tops, 7, 1, 3);
}

INLINE vf odd_multiple(vf unit, vu s) {
    return v_fma(__builtin_convertvector((vi)s, vf), unit * 2, unit);
}

/* Each byte of two words has a nibble for either group of a run. They stand for odd multiples, which get 16 bits each.
 */
INLINE void split_multiples(const vu words[2], vu multiples[8]) {
    EACH(i, 2) {
        vu low = bits(words[i], 0, 4, 1) | EACH_BYTE(1), high = bits(words[i], 4, 4, 1) | EACH_BYTE(1);
        vu pairs[2] = {(low & 0xffff) | high << 16, low >> 16 | (high & 0xffff0000)};
        EACH(r, 4) {
            multiples[4 * i + r] = pairs[r / 2] >> r % 2 * 8 & 0x00ff00ff;
        }
    }
}

/* With int_scales, an offset of 43 times a sum would pass 16 bits, so it counts as a minimum. */
INLINE void set_two_scales(weight_run *run, vf unit, vu multiples, int offset) {
    if (INT_SCALES_PAY) {
        run->scale[0] = unit;
        run->min[0] = unit * (float)-offset;
        run->multiples = run->min_multiples = multiples;
    } else {
        EACH(g, 2) {
            run->scale[g] = unit * byte_value(multiples, 2 * g);
        }
    }
}

#define TWO_SCALES .groups = 2, .has_min = INT_SCALES_PAY, .int_scales = INT_SCALES_PAY

/* ---- Types */

INLINE void unpack_iq2_xxs(const row_cursor *at, run_target to) {
    vu words[16];
    vf unit = v_gather_halves(at) / 8;
    load_many_words(at, offsetof(gk_block_iq2_xxs, runs), 16, words);
    NO_UNROLL for (int r = 0; r < 8; r++) {
        weight_run run = {.scale = {odd_multiple(unit, words[2 * r + 1] >> 28)}};
        vu signs = spread_signs(words[2 * r + 1]);
        vu rows[4];
        look_up_rows(gk_iq2_xxs_rows, words + 2 * r, 1, 8, rows);
        EACH(l, 4) {
            set_eight_codes(&run, l, rows[l], third_bit_signs(signs, l));
        }
        look_up_levels(iq2_levels, 43, &run);
        emit(to, &run);
    }
}
DEFINE_PRODUCT(iq2_xxs, .runs = 8, .bits = 7, .groups = 1, .offset = 43);

INLINE void unpack_iq2_xs(const row_cursor *at, run_target to) {
    vu words[4], numbers[16], signs[8], multiples[8];
    vf unit = v_gather_halves(at) / 8;
    NO_UNROLL for (int r = 0; r < 8; r += 2) {
        load_words(at, offsetof(gk_block_iq2_xs, qs) + 8 * r, words);
        EACH(i, 4) {
            numbers[2 * r + i] = words[i] & 0x01ff01ff;
        }
        EACH(i, 2) {
            signs[r + i] = complete_signs((vu)((vu16)words[2 * i] >> 9) | (words[2 * i + 1] >> 1 & 0x7f007f00));
        }
    }
    load_words(at, sizeof(gk_block_iq2_xs) - 16, words);
    split_multiples(words + 2, multiples);
    NO_UNROLL for (int r = 0; r < 8; r++) {
        weight_run run = {0};
        vu rows[4];
        look_up_rows(gk_iq2_xs_rows, numbers + 2 * r, 2, 16, rows);
        EACH(l, 4) {
            set_eight_codes(&run, l, rows[l], third_bit_signs(signs[r], joined(l)));
        }
        look_up_levels(iq2_levels, 43, &run);
        set_two_scales(&run, unit, multiples[r], 43);
        emit(to, &run);
    }
}
DEFINE_PRODUCT(iq2_xs, .runs = 8, .bits = 7, .offset = 43, TWO_SCALES);

INLINE void unpack_iq2_s(const row_cursor *at, run_target to) {
    vu words[20], numbers[16], multiples[8];
    const vu *signs = words + 8, *high = words + 16;
    vf unit = v_gather_halves(at) / 8;
    load_many_words(at, offsetof(gk_block_iq2_s, qs), 20, words);
    split_multiples(words + 18, multiples);
    EACH(r, 8) {
        join_row_numbers(words[r], run_field(high, r, 8), 2, 2, numbers + 2 * r);
    }
    NO_UNROLL for (int r = 0; r < 8; r++) {
        weight_run run = {0};
        vu rows[4];
        look_up_rows(gk_iq2_s_rows, numbers + 2 * r, 2, 16, rows);
        EACH(l, 4) {
            set_eight_codes(&run, l, rows[joined(l)], third_bit_signs(signs[r], l));
        }
        look_up_levels(iq2_levels, 43, &run);
        set_two_scales(&run, unit, multiples[r], 43);
        emit(to, &run);
    }
}
DEFINE_PRODUCT(iq2_s, .runs = 8, .bits = 7, .offset = 43, TWO_SCALES);

INLINE void unpack_iq3_xxs(const row_cursor *at, run_target to) {
    vu words[24];
    vf unit = v_gather_halves(at) / 2;
    load_many_words(at, offsetof(gk_block_iq3_xxs, qs), 24, words);
    NO_UNROLL for (int r = 0; r < 8; r++) {
        weight_run run = {.scale = {odd_multiple(unit, words[16 + r] >> 28)}};
        vu signs = spread_signs(words[16 + r]);
        vu rows[8];
        look_up_rows(gk_iq3_xxs_rows, words + 2 * r, 2, 8, rows);
        EACH(l, 4) {
            set_two_fours(&run, l, rows[2 * l], rows[2 * l + 1], signs);
        }
        look_up_levels(iq3_xxs_levels, 31, &run);
        emit(to, &run);
    }
}
DEFINE_PRODUCT(iq3_xxs, .runs = 8, .bits = 6, .groups = 1, .offset = 31);

INLINE void unpack_iq3_s(const row_cursor *at, run_target to) {
    vu words[24], tail[4], numbers[32];
    const vu *high = words + 16;
    vf unit = v_gather_halves(at);
    load_many_words(at, offsetof(gk_block_iq3_s, qs), 24, words);
    load_words(at, sizeof(gk_block_iq3_s) - 16, tail);
    EACH(i, 16) {
        join_row_numbers(words[i], run_field(high, i, 4), 1, 1, numbers + 2 * i);
    }
    NO_UNROLL for (int r = 0; r < 8; r++) {
        weight_run run = {.scale = {odd_multiple(unit, tail[3] >> 4 * r & 15)}};
        vu signs = r < 6 ? words[18 + r] : tail[r - 5];
        vu rows[8];
        look_up_rows(gk_iq3_s_rows, numbers + 4 * r, 4, 16, rows);
        EACH(l, 4) {
            const vu *pair = rows + l / 2 * 4 + l % 2;
            set_two_fours(&run, l, pair[0], pair[2], signs);
        }
        look_up_levels(iq3_s_levels, 15, &run);
        emit(to, &run);
    }
}
DEFINE_PRODUCT(iq3_s, .runs = 8, .bits = 5, .groups = 1, .offset = 15);

INLINE void unpack_iq1_s(const row_cursor *at, run_target to) {
    vu words[12], numbers[16];
    vf unit = v_gather_halves(at) / 8;
    load_many_words(at, offsetof(gk_block_iq1_s, qs), 12, words);
    EACH(r, 8) {
        join_row_numbers(words[r], run_field(words + 8, r, 16), 3, 3, numbers + 2 * r);
    }
    NO_UNROLL for (int r = 0; r < 8; r++) {
        vu word = run_field(words + 8, r, 16), down = (vu)((vi)(word << 16) >> 31);
        weight_run run = {.scale = {odd_multiple(unit, word >> 12 & 7)}};
        vu rows[4];
        look_up_rows(gk_iq1_rows, numbers + 2 * r, 2, 16, rows);
        EACH(l, 4) {
            set_eight_codes(&run, l, rows[joined(l)], down);
        }
        look_up_levels(iq1_levels, 9, &run);
        emit(to, &run);
    }
}
DEFINE_PRODUCT(iq1_s, .runs = 8, .bits = 5, .groups = 1, .offset = 9);

INLINE void unpack_iq1_m(const row_cursor *at, run_target to) {
    vu words[12], tail[4], numbers[16];
    load_many_words(at, offsetof(gk_block_iq1_m, qs), 12, words);
    load_words(at, sizeof(gk_block_iq1_m) - 16, tail);
    vu tops = (tail[2] >> 12 & 0x000f000f) | (tail[3] >> 4 & 0x0f000f00);
    vf unit = v_low_halves(tops | tops >> 12) / 8;
    EACH(r, 8) {
        join_row_numbers(words[r], run_field(words + 8, r, 16), 4, 3, numbers + 2 * r);
    }
    NO_UNROLL for (int r = 0; r < 8; r++) {
        vu high = run_field(words + 8, r, 16);
        weight_run run = {0};
        vu rows[4];
        look_up_rows(gk_iq1_rows, numbers + 2 * r, 2, 16, rows);
        EACH(l, 4) {
            set_eight_codes(&run, l, rows[joined(l)], (vu)((vi)(high << (28 - 4 * l)) >> 31));
        }
        look_up_levels(iq1_levels, 9, &run);
        vu fields = run_field(tail + 2, r / 2, 16) >> r % 2 * 6;
        set_two_scales(&run, unit, (fields & 7) << 1 | (fields & 56) << 14 | 0x10001, 9);
        emit(to, &run);
    }
}
DEFINE_PRODUCT(iq1_m, .runs = 8, .bits = 5, .offset = 9, TWO_SCALES);

#endif
