/* The encoders: the same bytes everywhere, and finite values from any finite weights. */
#include <float.h>
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdlib.h>

#include <cmocka.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/half.h"
#include "quantize/band.h"

#define LANES 4
#pragma GCC diagnostic ignored "-Wunused-function"
#include "quantize/octet.h"

enum { ROWS = 11, COLUMNS = 512, COUNT = ROWS * COLUMNS };

/* The hashes are this encoder's own, from x86-64: they hold every other machine and compiler to the same bytes. */
static const struct {
    const char *name;
    float tolerance; /* Of a weight, relative to the largest. */
    uint32_t hash;
} types[] = {
    {"Q4_0", 0.15f, 0x2118ba0d},  {"Q4_1", 0.15f, 0xaffaa82a},    {"Q5_0", 0.08f, 0x5a519365},
    {"Q5_1", 0.08f, 0x98adb324},  {"Q8_0", 0.01f, 0x0602a450},    {"Q2_K", 0.6f, 0xed72e63d},
    {"Q3_K", 0.3f, 0xd83ce58d},   {"Q4_K", 0.15f, 0xb3cdea38},    {"Q5_K", 0.08f, 0x64336f04},
    {"Q6_K", 0.04f, 0xcbf620ae},  {"IQ4_NL", 0.2f, 0x557b6926},   {"IQ4_XS", 0.2f, 0x1cdc99ac},
    {"F16", 0.001f, 0x388fd690},  {"BF16", 0.004f, 0x3e0a4e58},   {"IQ1_S", 0.01f, 0x8dc41be6},
    {"IQ1_M", 0.01f, 0x63d69a5b}, {"IQ2_XXS", 0.01f, 0xff8480b1}, {"IQ2_XS", 0.01f, 0x1c7692f1},
    {"IQ2_S", 0.01f, 0xd7194f88}, {"IQ3_XXS", 0.01f, 0xcd832208}, {"IQ3_S", 0.01f, 0x03e53f8d},
    {"MXFP4", 0.25f, 0x8e13c0cc},
};

static float weights[COUNT], values[COUNT], sums[COLUMNS], first_input[COLUMNS], products[COLUMNS * (COLUMNS + 1) / 2];
static uint16_t encoded[COUNT], again[COUNT];

typedef enum { PLAIN, WEIGHTED, FED_BACK, MODES } mode;

static float uniform(uint32_t *seed) {
    *seed = *seed * 1664525 + 1013904223;
    return (float)(*seed >> 8) * 0x1p-23f - 1;
}

/* Inputs of uneven strength, one of them overwhelming and one dead, each correlated with all the others. */
static int make_inputs(void **state) {
    (void)state;
    uint32_t seed = 1;
    float size[COLUMNS];
    for (int i = 0, at = 0; i < COLUMNS; i++) {
        size[i] = i == 70 ? 40 : i == 300 ? 0 : 1.2f + uniform(&seed);
        first_input[i] = uniform(&seed) / 256;
        for (int k = 0; k <= i; k++)
            sums[i] = products[at++] = size[i] * size[k] * (k == i ? 1 : 0.5f);
    }
    return 0;
}

/* Encodes `weights` with the given kernel, or the one that gk_encode picks. */
static void encode(const gk_type *type, mode how, gk_encode_kernel *kernel, uint16_t *dst) {
    const gk_scheme *scheme = gk_scheme_of(type);
    gk_imatrix_entry inputs = {.columns = COLUMNS,
                               .experts = 1,
                               .sums = sums,
                               .counts = &(float){1e5f},
                               .products = products,
                               .first = first_input};
    gk_band *band = how == FED_BACK && scheme ? gk_band_create(&inputs, COLUMNS, 0, scheme) : NULL;
    gk_encode_job job = {.type = type,
                         .src = weights,
                         .dst = dst,
                         .rows = ROWS,
                         .columns = COLUMNS,
                         .importance = how == PLAIN ? NULL : sums,
                         .band = band};
    if (kernel && scheme)
        kernel(scheme, &job);
    else
        gk_encode(&job);
    free(band);
}

static void bytes_are_the_same_everywhere(void **state) {
    (void)state;
    uint32_t seed = 2;
    for (int i = 0; i < COUNT; i++) { /* Rows of very different sizes, down to F16's subnormal scales. */
        float a = uniform(&seed), b = uniform(&seed);
        weights[i] = ldexpf(a * b, 4 - 2 * (i / COLUMNS));
    }
    for (size_t t = 0; t < GK_COUNT(types); t++) {
        const gk_type *type = gk_type_by_name(types[t].name);
        size_t size = gk_row_bytes(type, COUNT);
        uint32_t hash = 0;
        for (mode how = PLAIN; how < MODES; how++) {
            encode(type, how, NULL, encoded);
            encode(type, how, gk_encode_baseline, again);
            assert_memory_equal(encoded, again, size);
            hash = XXH32(encoded, size, hash);
        }
        if (hash != types[t].hash)
            fail_msg("%s gives hash 0x%08x", type->name, hash);
        encode(type, PLAIN, NULL, encoded);
        gk_encode_row(type, weights, again, COUNT);
        assert_memory_equal(encoded, again, size);
    }
}

/* Checks that the values are finite and, unless `largest` is negative, close to the weights. */
static void check_round_trips(float largest) {
    for (size_t t = 0; t < GK_COUNT(types); t++)
        for (mode how = PLAIN; how < MODES; how++) {
            const gk_type *type = gk_type_by_name(types[t].name);
            encode(type, how, NULL, encoded);
            type->decode(encoded, values, COUNT);
            float allowed = largest < 0 || (how != PLAIN && largest > 0) ? INFINITY : largest * types[t].tolerance;
            for (int i = 0; i < COUNT; i++)
                if (!isfinite(values[i]) || fabsf(values[i] - weights[i]) > allowed)
                    fail_msg("%s in mode %d turns %g into %g", type->name, how, weights[i], values[i]);
        }
}

static void constant_blocks_are_kept(void **state) {
    (void)state;
    static const float constants[] = {0, -0.0f, 1, -0.37f, 900};
    for (size_t c = 0; c < GK_COUNT(constants); c++) {
        for (int i = 0; i < COUNT; i++)
            weights[i] = constants[c];
        check_round_trips(fabsf(constants[c]));
    }
}

static void extreme_weights_stay_finite(void **state) {
    (void)state;
    static const float sizes[ROWS] = {FLT_TRUE_MIN, 1e-39f, 1e-25f, 1e-19f, 1e-12f, 1e-7f,
                                      7e4f,         1e7f,   1e12f,  1e25f,  FLT_MAX};
    uint32_t seed = 3;
    for (int pattern = 0; pattern < 3; pattern++) {
        for (int i = 0; i < COUNT; i++) {
            float size = sizes[i / COLUMNS], spike = i % 37 ? uniform(&seed) : -size;
            weights[i] = pattern == 0 ? size : pattern == 1 ? size * uniform(&seed) : spike;
        }
        check_round_trips(-1);
    }
}

/* The cost of the errors in the output: e'He for every row. */
static double output_error(const gk_type *type, mode how) {
    encode(type, how, NULL, encoded);
    type->decode(encoded, values, COUNT);
    double total = 0;
    for (int row = 0; row < COUNT; row += COLUMNS)
        for (int i = row, at = 0; i < row + COLUMNS; i++)
            for (int k = row; k <= i; k++)
                total += (k < i ? 2.0 : 1.0) * products[at++] * (values[i] - weights[i]) * (values[k] - weights[k]);
    return total;
}

static void feedback_lowers_a_codebook_s_output_error(void **state) {
    (void)state;
    uint32_t seed = 4;
    for (int i = 0; i < COUNT; i++) {
        float a = uniform(&seed), b = uniform(&seed);
        weights[i] = a + b;
    }
    for (size_t t = 0; t < GK_COUNT(types); t++) {
        const gk_type *type = gk_type_by_name(types[t].name);
        double share = output_error(type, FED_BACK) / output_error(type, WEIGHTED);
        if (gk_scheme_of(type) && gk_scheme_of(type)->codebook.book && share > 0.9)
            fail_msg("%s keeps %.2f of its error", type->name, share);
    }
}

static double distance(const gk_codebook *book, unsigned row, const lanes *target, const lanes *cost, int lane) {
    double sum = 0;
    for (int i = 0; i < book->width; i++)
        sum += cost[i][lane] * pow((double)target[i][lane] - gk_codebook_value(book, row, i), 2);
    return sum;
}

static void check_search(const gk_codebook *book, uint32_t *seed) {
    lanes target[8], cost[8], found[8];
    float top = book->levels[book->width == 8 ? 2 : 7];
    for (int i = 0; i < 8; i++)
        for (int lane = 0; lane < LANES; lane++) {
            target[i][lane] = (book->levels[0] + top) / 2 + (top - book->levels[0]) * 0.7f * uniform(seed);
            cost[i][lane] = expf(3 * uniform(seed));
        }
    lane_ints rows = nearest_row(gk_halves_of(book), target, cost, found);
    for (int lane = 0; lane < LANES; lane++) {
        double least = INFINITY;
        for (unsigned row = 0; row < (unsigned)book->count; row++)
            least = fmin(least, distance(book, row, target, cost, lane));
        assert_true(distance(book, (unsigned)rows[lane], target, cost, lane) <= least * 1.0001);
        for (int i = 0; i < book->width; i++)
            assert_int_equal((int)found[i][lane], gk_codebook_value(book, (unsigned)rows[lane], i));
    }
}

static void the_search_finds_the_nearest_row(void **state) {
    (void)state;
    uint32_t seed = 5;
    for (size_t t = 0; t < GK_COUNT(types); t++) {
        const gk_scheme *scheme = gk_scheme_of(gk_type_by_name(types[t].name));
        for (int n = 0; scheme && scheme->codebook.book && n < 50; n++)
            check_search(scheme->codebook.book, &seed);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bytes_are_the_same_everywhere),    cmocka_unit_test(constant_blocks_are_kept),
        cmocka_unit_test(extreme_weights_stay_finite),      cmocka_unit_test(feedback_lowers_a_codebook_s_output_error),
        cmocka_unit_test(the_search_finds_the_nearest_row),
    };
    return cmocka_run_group_tests(tests, make_inputs, NULL);
}
