#include "cli/json.h"

#include <math.h>

#include "base/escape.h"
#include "cli/cli.h"

static bool out_of_memory;

/* A NULL child is JSON's null. */
static json_object *attach(json_object *parent, const char *key, json_object *child) {
    if (parent && (key ? json_object_object_add(parent, key, child) : json_object_array_add(parent, child)) == 0)
        return child;
    json_object_put(child);
    out_of_memory = true;
    return NULL;
}

static json_object *checked(json_object *made) {
    out_of_memory |= !made;
    return made;
}

json_object *cli_json_object(json_object *parent, const char *key) {
    json_object *object = out_of_memory ? NULL : checked(json_object_new_object());
    return parent ? attach(parent, key, object) : object;
}

json_object *cli_json_array(json_object *parent, const char *key) {
    json_object *array = out_of_memory ? NULL : checked(json_object_new_array());
    return parent ? attach(parent, key, array) : array;
}

void cli_json_str(json_object *parent, const char *key, gk_str value) {
    gk_buf text = {0};
    gk_repair_utf8(&text, value);
    out_of_memory |= text.failed;
    attach(parent, key, checked(json_object_new_string_len(gk_buf_str(&text).ptr, (int)text.len)));
    gk_buf_free(&text);
}

void cli_json_text(json_object *parent, const char *key, const char *value) {
    if (value)
        cli_json_str(parent, key, gk_cstr(value));
    else
        attach(parent, key, NULL);
}

void cli_json_int(json_object *parent, const char *key, int64_t value) {
    attach(parent, key, checked(json_object_new_int64(value)));
}

/* With the shortest exact digits, where json-c would print seventeen. */
static void add_real(json_object *parent, const char *key, const gk_value *value) {
    gk_buf digits = {0};
    gk_value_describe(&digits, value, 0);
    if (!digits.failed && !strpbrk(digits.data, ".e"))
        gk_buf_printf(&digits, ".0");
    out_of_memory |= digits.failed;
    bool number = isfinite(value->f) && !digits.failed;
    attach(parent, key, number ? checked(json_object_new_double_s(value->f, digits.data)) : NULL);
    gk_buf_free(&digits);
}

void cli_json_real(json_object *parent, const char *key, double value) {
    add_real(parent, key, &(gk_value){.type = GK_F64, .f = value});
}

void cli_json_bool(json_object *parent, const char *key, bool value) {
    attach(parent, key, checked(json_object_new_boolean(value)));
}

static void add_array(json_object *parent, const char *key, const gk_value *value) {
    json_object *array = cli_json_array(parent, key);
    for (size_t i = 0; i < value->array.count && !out_of_memory; i++) {
        gk_value item = gk_value_item(value, i);
        cli_json_value(array, NULL, &item);
    }
}

void cli_json_value(json_object *parent, const char *key, const gk_value *value) {
    switch (value->type) {
    case GK_ARRAY: add_array(parent, key, value); break;
    case GK_STRING: cli_json_str(parent, key, value->s); break;
    case GK_BOOL: cli_json_bool(parent, key, value->u != 0); break;
    case GK_F32:
    case GK_F64: add_real(parent, key, value); break;
    case GK_U64: attach(parent, key, checked(json_object_new_uint64(value->u))); break;
    default: cli_json_int(parent, key, value->i);
    }
}

int cli_json_print(json_object *root) {
    int flags = JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED | JSON_C_TO_STRING_NOSLASHESCAPE;
    const char *text = out_of_memory ? NULL : json_object_to_json_string_ext(root, flags);
    cli_progress_clear();
    int status = text ? (puts(text), CLI_OK) : cli_failf("out of memory; close other programs and try again");
    json_object_put(root);
    return status;
}
