/* JSON and numbers to a template's values. Every string is quoted: whatever comes as JSON is text, and never a control
 * token. */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "format/limits.h"
#include "text/jinja.h"
#include "text/json.h"

#define DIGITS "0123456789"

jinja_value gk_jinja_read_number(jinja *j, const char **at) {
    const char *start = *at, *end = start + strspn(start, DIGITS);
    gk_str whole = {start, (size_t)(end - start)},
           fraction = {end + (*end == '.'), *end == '.' ? strspn(end + 1, DIGITS) : 0};
    end += fraction.len + (fraction.len > 0);
    bool has_exponent = (*end == 'e' || *end == 'E') && strspn(end + 1 + (end[1] == '+' || end[1] == '-'), DIGITS);
    char *after, power[32];
    int64_t exponent = has_exponent ? strtoll(end + 1, &after, 10) : 0;
    *at = has_exponent ? after : end;
    if (!fraction.len && !has_exponent) {
        errno = 0;
        int64_t number = strtoll(start, NULL, 10);
        return errno ? jinja_undefined(whole) : jinja_int(number);
    }
    size_t mark = j->out->len; /* Written with no decimal point, it reads the same in every locale. */
    snprintf(power, sizeof power, "e%" PRId64, GK_MAX(exponent, INT32_MIN) - (int64_t)fraction.len);
    gk_jinja_write(j, whole);
    gk_jinja_write(j, fraction);
    gk_jinja_write(j, gk_cstr(power));
    return jinja_float(strtod(gk_jinja_capture(j, mark).text.ptr, NULL));
}

static jinja_value text_of(jinja *j, const char *text, size_t len) {
    size_t start = j->out->len;
    gk_jinja_write(j, (gk_str){text, len});
    return gk_jinja_quote(j, gk_jinja_capture(j, start).text, false);
}

static jinja_value value_of(jinja *j, json_object *json) {
    gk_jinja_spend(j, 1);
    jinja_value value = {JINJA_NONE};
    switch (json_object_get_type(json)) {
    case json_type_null: break;
    case json_type_boolean: return jinja_bool(json_object_get_boolean(json));
    case json_type_double: return jinja_float(json_object_get_double(json));
    case json_type_string: return text_of(j, json_object_get_string(json), (size_t)json_object_get_string_len(json));
    case json_type_int: /* json-c puts a larger number at the end of the range. */
        value = jinja_int(json_object_get_int64(json));
        if (value.number == INT64_MAX || value.number == INT64_MIN)
            gk_jinja_fail(j, GK_ERR_FORMAT, "has a number in JSON that is past 64 bits");
        break;
    case json_type_array:
        value = gk_jinja_list(j, 0);
        for (size_t i = 0; i < json_object_array_length(json); i++)
            gk_jinja_push(j, value, value_of(j, json_object_array_get_idx(json, i)));
        break;
    case json_type_object:
        value = gk_jinja_dict(j);
        json_object_iter item;
        json_object_object_foreachC(json, item) {
            jinja_value key = text_of(j, item.key, strlen(item.key));
            gk_jinja_set_key(j, value.dict, key, value_of(j, item.val));
        }
        break;
    }
    return value;
}

jinja_value gk_jinja_read_json(jinja *j, gk_str text) {
    text = gk_jinja_unquote(j, text);
    size_t bom = gk_str_starts(text, "\xef\xbb\xbf") ? 3 : 0;
    /* What json-c allocates is outside the engine's limit on memory, so it is paid for in operations. */
    gk_jinja_spend(j, 8 * text.len);
    gk_json_reading read =
        gk_json_read(&j->arena, (gk_str){text.ptr + bom, text.len - bom}, GK_MAX_JSON_DEPTH, JSON_TOKENER_STRICT);
    if (j->arena.failed)
        gk_jinja_fail(j, GK_ERR_MEMORY, "ran out of memory");
    if (read.too_deep)
        gk_jinja_fail(j, GK_ERR_LIMIT, "has JSON past the limit of %d levels of nesting", GK_MAX_JSON_DEPTH);
    if (read.fault)
        gk_jinja_fail(j, GK_ERR_FORMAT, "has invalid JSON at byte %zu (%s)", bom + read.end + 1, read.fault);
    return value_of(j, read.value);
}
