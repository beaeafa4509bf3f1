#include "api/json.h"

#include <json-c/json_visit.h>
#include <math.h>

#include "base/escape.h"

/* A NULL child is JSON's null, unless it has failed. */
static json_object *attach(json_object *parent, const char *key, json_object *child, bool failed) {
    if (parent && !failed &&
        (key ? json_object_object_add(parent, key, child) : json_object_array_add(parent, child)) == 0)
        return child;
    json_object_put(child);
    if (parent)
        json_object_set_userdata(parent, parent, NULL);
    return NULL;
}

static json_object *put(json_object *parent, const char *key, json_object *made) {
    return attach(parent, key, made, !made);
}

json_object *gk_json_put_object(json_object *parent, const char *key) {
    return put(parent, key, json_object_new_object());
}

json_object *gk_json_put_array(json_object *parent, const char *key) {
    return put(parent, key, json_object_new_array());
}

void gk_json_put_str(json_object *parent, const char *key, gk_str value) {
    gk_buf text = {0};
    gk_repair_utf8(&text, value);
    put(parent, key, text.failed ? NULL : json_object_new_string_len(gk_buf_str(&text).ptr, (int)text.len));
    gk_buf_free(&text);
}

void gk_json_put_text(json_object *parent, const char *key, const char *value) {
    if (value)
        gk_json_put_str(parent, key, gk_cstr(value));
    else
        attach(parent, key, NULL, false);
}

void gk_json_put_int(json_object *parent, const char *key, int64_t value) {
    put(parent, key, json_object_new_int64(value));
}

/* With the shortest exact digits, where json-c would print seventeen. */
static void add_real(json_object *parent, const char *key, const gk_value *value) {
    gk_buf digits = {0};
    gk_value_describe(&digits, value, 0);
    if (!digits.failed && !strpbrk(digits.data, ".e"))
        gk_buf_printf(&digits, ".0");
    if (isfinite(value->f))
        put(parent, key, digits.failed ? NULL : json_object_new_double_s(value->f, digits.data));
    else
        gk_json_put_text(parent, key, NULL);
    gk_buf_free(&digits);
}

void gk_json_put_real(json_object *parent, const char *key, double value) {
    add_real(parent, key, &(gk_value){.type = GK_F64, .f = value});
}

void gk_json_put_bool(json_object *parent, const char *key, bool value) {
    put(parent, key, json_object_new_boolean(value));
}

static void add_array(json_object *parent, const char *key, const gk_value *value) {
    json_object *array = gk_json_put_array(parent, key);
    for (size_t i = 0; array && i < value->array.count; i++) {
        gk_value item = gk_value_item(value, i);
        gk_json_put_value(array, NULL, &item);
    }
}

void gk_json_put_value(json_object *parent, const char *key, const gk_value *value) {
    switch (value->type) {
    case GK_ARRAY: add_array(parent, key, value); break;
    case GK_STRING: gk_json_put_str(parent, key, value->s); break;
    case GK_BOOL: gk_json_put_bool(parent, key, value->u != 0); break;
    case GK_F32:
    case GK_F64: add_real(parent, key, value); break;
    case GK_U64: put(parent, key, json_object_new_uint64(value->u)); break;
    default: gk_json_put_int(parent, key, value->i);
    }
}

static int stop_at_mark(json_object *value, int flags, json_object *parent, const char *key, size_t *index,
                        void *user) {
    (void)flags, (void)parent, (void)key, (void)index, (void)user;
    return value && json_object_get_userdata(value) == value ? JSON_C_VISIT_RETURN_ERROR : JSON_C_VISIT_RETURN_CONTINUE;
}

const char *gk_json_render(json_object *root, bool indented) {
    int flags = JSON_C_TO_STRING_NOSLASHESCAPE | (indented ? JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED : 0);
    return root && json_c_visit(root, 0, stop_at_mark, NULL) == 0 ? json_object_to_json_string_ext(root, flags) : NULL;
}
