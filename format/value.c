/* Single metadata values. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/escape.h"
#include "base/half.h"
#include "format/meta.h"

static const struct {
    const char *name;
    unsigned size;
} value_types[GK_VALUE_TYPE_END] = {
    {"u8", 1},   {"i8", 1},     {"u16", 2},   {"i16", 2}, {"u32", 4}, {"i32", 4}, {"f32", 4},
    {"bool", 1}, {"string", 0}, {"array", 0}, {"u64", 8}, {"i64", 8}, {"f64", 8},
};

const char *gk_value_type_name(gk_value_type type) {
    return value_types[type].name;
}

unsigned gk_value_type_size(gk_value_type type) {
    return value_types[type].size;
}

static bool is_signed(gk_value_type type) {
    return type == GK_I8 || type == GK_I16 || type == GK_I32 || type == GK_I64;
}

static bool is_unsigned(gk_value_type type) {
    return type == GK_U8 || type == GK_U16 || type == GK_U32 || type == GK_U64;
}

gk_value gk_value_from_bits(gk_value_type type, uint64_t bits) {
    gk_value value = {.type = type, .u = bits}; /* Right as it stands for 64-bit types and unsigned ones. */
    if (type == GK_F32)
        value.f = gk_f32_from_bits((uint32_t)bits);
    else if (is_signed(type)) {
        unsigned spare = 64 - 8 * gk_value_type_size(type);
        value.i = (int64_t)(bits << spare) >> spare;
    }
    return value;
}

uint64_t gk_value_bits(const gk_value *value) {
    if (value->type == GK_F32)
        return gk_f32_bits((float)value->f);
    unsigned size = gk_value_type_size(value->type);
    return size < 8 ? value->u & ((UINT64_C(1) << 8 * size) - 1) : value->u;
}

gk_value gk_value_item(const gk_value *array, size_t index) {
    gk_value_type type = array->array.type;
    if (type == GK_ARRAY)
        return ((const gk_value *)array->array.items)[index];
    if (type == GK_STRING)
        return (gk_value){.type = GK_STRING, .s = ((const gk_str *)array->array.items)[index]};
    uint64_t bits = 0;
    memcpy(&bits, (const char *)array->array.items + index * gk_value_type_size(type), gk_value_type_size(type));
    return gk_value_from_bits(type, bits);
}

bool gk_value_equal(const gk_value *a, const gk_value *b) {
    if (a->type != b->type)
        return false;
    if (a->type == GK_STRING)
        return gk_str_equal(a->s, b->s);
    if (a->type != GK_ARRAY)
        return gk_value_bits(a) == gk_value_bits(b);
    if (a->array.type != b->array.type || a->array.count != b->array.count)
        return false;
    for (size_t i = 0; i < a->array.count; i++) {
        gk_value item_a = gk_value_item(a, i), item_b = gk_value_item(b, i);
        if (!gk_value_equal(&item_a, &item_b))
            return false;
    }
    return true;
}

bool gk_value_int(const gk_value *value, int64_t *out) {
    if (!value || !(is_signed(value->type) || (is_unsigned(value->type) && value->u <= INT64_MAX)))
        return false;
    *out = value->i;
    return true;
}

bool gk_value_float(const gk_value *value, double *out) {
    if (!value || value->type == GK_BOOL || gk_value_type_size(value->type) == 0)
        return false;
    *out = is_signed(value->type) ? (double)value->i : is_unsigned(value->type) ? (double)value->u : value->f;
    return true;
}

/* The shortest digits, from six up, that read back as the same value. */
static void describe_real(gk_buf *out, const gk_value *value) {
    char text[32];
    for (int digits = 6; digits <= 17; digits++) {
        snprintf(text, sizeof text, "%.*g", digits, value->f);
        if (value->type == GK_F32 ? strtof(text, NULL) == (float)value->f : strtod(text, NULL) == value->f)
            break;
    }
    gk_buf_printf(out, "%s", text);
}

static void describe_string(gk_buf *out, gk_str text, size_t width) {
    size_t shown = width && text.len > width ? width : text.len;
    while (shown > 0 && shown < text.len && (text.ptr[shown] & 0xc0) == 0x80)
        shown--;
    gk_buf_printf(out, "\"");
    gk_escape_terminal(out, (gk_str){text.ptr, shown});
    gk_buf_printf(out, "\"");
    if (shown < text.len)
        gk_buf_printf(out, "... (%zu bytes)", text.len);
}

static void describe_array(gk_buf *out, const gk_value *array, size_t width) {
    size_t start = out->len, shown = 0;
    gk_buf_printf(out, "[");
    for (; shown < array->array.count && !out->failed && (!width || out->len - start < width); shown++) {
        gk_value item = gk_value_item(array, shown);
        gk_buf_printf(out, "%s", shown ? ", " : "");
        gk_value_describe(out, &item, width);
    }
    gk_buf_printf(out, "%s]", shown < array->array.count ? ", ..." : "");
}

void gk_value_describe(gk_buf *out, const gk_value *value, size_t width) {
    switch (value->type) {
    case GK_STRING: describe_string(out, value->s, width); break;
    case GK_ARRAY: describe_array(out, value, width); break;
    case GK_BOOL: gk_buf_printf(out, "%s", value->u ? "true" : "false"); break;
    case GK_F32:
    case GK_F64: describe_real(out, value); break;
    default:
        if (is_signed(value->type))
            gk_buf_printf(out, "%" PRId64, value->i);
        else
            gk_buf_printf(out, "%" PRIu64, value->u);
    }
}
