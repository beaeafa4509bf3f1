/* Reading the fields of a block, for the unpacking of every type. Each value is a vector with a lane per matrix row. */
#ifndef GK_RUNTIME_CPU_KERNELS_FIELDS_H
#define GK_RUNTIME_CPU_KERNELS_FIELDS_H

#include "format/blocks.h"
#include "runtime/cpu/kernels/integer.h"

INLINE vu word_at(const row_cursor *at, size_t offset, int index) {
    vu words[4];
    load_words(at, offset, words);
    return words[index];
}

INLINE void load_32_bytes(const row_cursor *at, size_t offset, vu words[RUN_WORDS]) {
    load_words(at, offset, words);
    load_words(at, offset + 16, words + 4);
}

/* `count` bits of each byte, moved from bit `from` to bit `to`. */
INLINE vu bits(vu word, int from, int count, int to) {
    return (from > to ? word >> (from - to) : word << (to - from)) & EACH_BYTE(((1u << count) - 1) << to);
}

INLINE vu repeat_quad(const void *bytes) {
    row_cursor at = rows_at(bytes, 0);
    return v_load_quads(&at, 0);
}

INLINE vf byte_value(vu word, int index) {
    vu byte = index % 3 ? v_shuffle_bytes(word, own_byte(index) | 0x80808000) : word >> 8 * index & 255;
    return __builtin_convertvector((vi)byte, vf);
}

INLINE vf signed_byte_value(vu word, int index) {
    return __builtin_convertvector((vi)(word << (24 - 8 * index)) >> 24, vf);
}

/* Sixteen bytes with weights 0 to 15 in their low nibbles and 16 to 31 in their high ones. */
INLINE void load_nibbles(const row_cursor *at, size_t offset, weight_run *run) {
    vu words[4];
    load_words(at, offset, words);
    EACH(w, RUN_WORDS) {
        run->codes[w] = bits(words[w % 4], w / 4 * 4, 4, 0);
    }
}

/* Bit i of `high` is the fifth bit of weight i. */
INLINE void add_fifth_bits(vu high, weight_run *run) {
    EACH(w, RUN_WORDS) {
        vu spread = v_shuffle_bytes(w % 2 ? high : high << 4, own_byte(w / 2));
        run->codes[w] |= v_min_bytes(spread & 0x80402010, (vu){0} + EACH_BYTE(16));
    }
}

/* Replaces codes of four bits by the levels that they stand for, plus `offset`. */
INLINE void look_up_levels(const int8_t levels[16], int offset, weight_run *run) {
    vu table = (vu)((vu8)repeat_quad(levels) + (uint8_t)offset);
    EACH(w, RUN_WORDS) {
        run->codes[w] = v_shuffle_bytes(table, run->codes[w]);
    }
}

INLINE void set_scale_and_min(vu halves, weight_run *run) {
    run->scale[0] = v_low_halves(halves);
    run->min[0] = v_low_halves(halves >> 16);
}

#endif
