/* Half floats, maps, escaping and tensor views. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "base/escape.h"
#include "base/half.h"
#include "model/arch.h"
#include "model/vocab.h"

static gk_error err;

/* From the definition in IEEE 754. */
static double half_value(uint16_t bits) {
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    return (bits >> 15 ? -1 : 1) * (exponent ? ldexp(1024 + fraction, exponent - 25) : ldexp(fraction, -24));
}

static void assert_narrows(float value, uint16_t expected) {
    float row[9] = {value, 0, 0, 0, 0, 0, 0, 0, -value};
    uint16_t halves[9];
    gk_f32_to_f16_row(row, halves, 9);
    assert_int_equal(halves[0], expected);
    assert_int_equal(halves[8], expected ^ 0x8000);
}

static void every_half_widens_exactly_and_ties_go_to_even(void **state) {
    (void)state;
    for (uint16_t bits = 0; bits < 0x7c00; bits++) {
        assert_true(gk_f16_to_f32(bits) == half_value(bits));
        assert_true(gk_f16_to_f32(bits | 0x8000) == half_value(bits | 0x8000));
        float tie = (float)((half_value(bits) + half_value(bits + 1)) / 2);
        assert_narrows(gk_f16_to_f32(bits), bits);
        assert_narrows(nextafterf(tie, 0), bits);
        assert_narrows(tie, bits + (bits & 1));
        assert_narrows(nextafterf(tie, INFINITY), bits + 1);
    }
    assert_narrows(1e30f, 0x7c00);
    assert_true(isinf(gk_f16_to_f32(0x7c00)) && isnan(gk_f16_to_f32(gk_f32_to_f16(NAN))));
    assert_int_equal(gk_f32_to_bf16(1 + 0x1p-8f), 0x3f80);
    assert_int_equal(gk_f32_to_bf16(1 + 0x3p-8f), 0x3f82);
    assert_true(isnan(gk_bf16_to_f32(gk_f32_to_bf16(gk_f32_from_bits(0x7f800001)))));
}

static void keys_stay_found_and_in_order_through_removals(void **state) {
    (void)state;
    gk_plan *plan;
    assert_int_equal(gk_plan_create("test", &plan, &err), GK_OK);
    for (uint32_t i = 0; i < 1000; i++)
        gk_meta_set_u32(&plan->meta, gk_arena_printf(&plan->arena, "key%u", i).ptr, i);
    for (uint32_t i = 0; i < 1000; i += 3)
        assert_true(gk_meta_remove(&plan->meta, gk_arena_printf(&plan->arena, "key%u", i)));
    gk_meta_set_u32(&plan->meta, "key3", 3);
    for (int i = 0; i < 1000; i++)
        assert_int_equal(gk_meta_int(&plan->meta, gk_arena_printf(&plan->arena, "key%d", i).ptr, -1),
                         i % 3 || i == 3 ? i : -1);
    assert_string_equal(plan->meta.entries[2].key.ptr, "key4");
    assert_string_equal(plan->meta.entries[plan->meta.count - 1].key.ptr, "key3");
    gk_plan_free(plan);
}

static void escaping_keeps_text_and_disarms_the_rest(void **state) {
    (void)state;
    char out[64];
    gk_escape_terminal_into(out, sizeof out, gk_cstr("\xc3\xa9\n\033[2J\xc2\x9b\xff\xed\xa0\x80"));
    assert_string_equal(out, "\xc3\xa9\\n\\x1b[2J\\u009b\\xff\\xed\\xa0\\x80");
    gk_escape_terminal_into(out, 7, gk_cstr("ab\xc3\xa9\xc3\xa9z"));
    assert_string_equal(out, "ab...");
    gk_escape_terminal_into(out, 8, gk_cstr("ab\xc3\xa9\xc3\xa9z"));
    assert_string_equal(out, "ab\xc3\xa9\xc3\xa9z");
}

static void bytes_are_spelled_as_in_gpt2(void **state) {
    (void)state;
    uint32_t next = 256;
    for (int byte = 0; byte < 256; byte++) {
        bool visible = (byte >= '!' && byte <= '~') || (byte >= 0xa1 && byte != 0xad);
        uint32_t c = visible ? (uint32_t)byte : next++;
        assert_int_equal(gk_byte_to_char((uint8_t)byte), c);
        assert_int_equal(gk_char_to_byte(c), byte);
    }
    assert_int_equal(gk_char_to_byte(' '), -1);
    assert_int_equal(gk_char_to_byte(next), -1);
}

static void each_tensor_has_one_spelling(void **state) {
    (void)state;
    gk_slot slot;
    assert_true(gk_slot_parse(gk_cstr("blk.12.attn_q_norm.bias"), &slot));
    assert_true(slot.role == GK_ROLE_ATTN_Q_NORM && slot.layer == 12 && slot.bias);
    assert_true(gk_slot_parse(gk_cstr("output_norm.weight"), &slot));
    assert_true(slot.role == GK_ROLE_OUTPUT_NORM && slot.layer == -1 && !slot.bias);
    const char *others[] = {
        "", "blk.", "blk.01.attn_q.weight", "blk.1.output.weight", "attn_q.weight", "output", "blk..attn_q.weight"};
    for (size_t i = 0; i < GK_COUNT(others); i++)
        assert_false(gk_slot_parse(gk_cstr(others[i]), &slot));
}

/* Element (row, column) is base + 100 * row + column. */
static gk_tensor numbered(gk_arena *arena, int64_t cols, int64_t rows, int base) {
    float *data = GK_NEW(arena, float, (size_t)(cols * rows));
    for (int64_t row = 0; row < rows; row++)
        for (int64_t col = 0; col < cols; col++)
            data[row * cols + col] = (float)(base + 100 * row + col);
    return (gk_tensor){
        .name = gk_cstr("t"), .type = gk_type_by_id(GK_TYPE_F32), .rank = 2, .dim = {cols, rows, 1, 1}, .state = data};
}

static void assert_rows(const gk_tensor *tensor, int64_t row, int64_t count, const float *expected) {
    float got[64];
    assert_int_equal(gk_tensor_read_f32(tensor, row, count, got, &err), GK_OK);
    assert_memory_equal(got, expected, (size_t)(count * tensor->dim[0]) * sizeof *got);
}

static void views_give_the_right_rows(void **state) {
    (void)state;
    gk_arena arena = {0};
    gk_tensor parts[2] = {numbered(&arena, 2, 3, 0), numbered(&arena, 2, 3, 50)}, view;
    assert_int_equal(gk_tensor_join(&arena, parts, 2, 0, &view, &err), GK_OK);
    assert_rows(&view, 1, 2, (float[]){100, 101, 150, 151, 200, 201, 250, 251});
    assert_int_equal(gk_tensor_join(&arena, parts, 2, 2, &view, &err), GK_OK);
    assert_string_equal(gk_tensor_shape(&view).text, "[2, 3, 2]");
    assert_int_equal(gk_tensor_join(&arena, parts, 2, 1, &view, &err), GK_OK);
    assert_rows(&view, 2, 2, (float[]){200, 201, 50, 51});
    assert_int_equal(gk_tensor_gather(&arena, &view, (int64_t[]){6}, 1, &err), GK_ERR_FORMAT);
    static const int64_t order[] = {5, 0, 3};
    assert_int_equal(gk_tensor_gather(&arena, &view, order, 3, &err), GK_OK);
    assert_int_equal(gk_tensor_cast(&arena, &view, GK_TYPE_F16, &err), GK_OK);
    assert_int_equal(gk_tensor_transpose(&arena, &view, &err), GK_OK);
    assert_rows(&view, 1, 1, (float[]){251, 1, 51});

    view = numbered(&arena, 2, 3, 65400);
    uint16_t halves[6];
    assert_int_equal(gk_tensor_cast(&arena, &view, GK_TYPE_F16, &err), GK_OK);
    assert_int_equal(gk_tensor_read(&view, 0, 3, halves, &err), GK_ERR_FORMAT);
    assert_non_null(strstr(err.message, "row 2: 65600 is too large for F16"));
    gk_arena_free(&arena);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_half_widens_exactly_and_ties_go_to_even),
        cmocka_unit_test(keys_stay_found_and_in_order_through_removals),
        cmocka_unit_test(escaping_keeps_text_and_disarms_the_rest),
        cmocka_unit_test(bytes_are_spelled_as_in_gpt2),
        cmocka_unit_test(each_tensor_has_one_spelling),
        cmocka_unit_test(views_give_the_right_rows),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
