#include "convert/settings.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

static const char *spelled(json_object *value) {
    const char *text = json_object_to_json_string_ext(value, JSON_C_TO_STRING_PLAIN);
    return text ? text : "set";
}

static bool is_number(json_object *value) {
    return json_object_is_type(value, json_type_int) || json_object_is_type(value, json_type_double);
}

double gk_setting_number(gk_settings *s, const char *keys, double fallback, double max) {
    gk_str key;
    json_object *value = gk_json_find(s->root, keys, &key);
    if (!value && fallback == GK_REQUIRED)
        GK_REFUSE(s, GK_ERR_FORMAT, "%.*s is missing; add it", (int)strcspn(keys, "|"), keys);
    if (!value)
        return fabs(fallback);
    double number = is_number(value) ? json_object_get_double(value) : NAN;
    if ((number >= FLT_MIN || (number == 0 && fallback == 0)) && number <= max) /* GGUF would store less as 0. */
        return number;
    GK_REFUSE(s, number > max ? GK_ERR_LIMIT : GK_ERR_FORMAT,
              "%.*s is %.200s; it must be a number above 0 and at most %.9g", GK_STR_ARG(key), spelled(value), max);
    return 1;
}

uint32_t gk_setting_count(gk_settings *s, const char *keys, double fallback, double max) {
    gk_str key = {keys, strcspn(keys, "|")};
    gk_json_find(s->root, keys, &key);
    double number = gk_setting_number(s, keys, fallback, max);
    if (number == floor(number) && number <= max)
        return (uint32_t)number;
    GK_REFUSE(s, GK_ERR_FORMAT, "%.*s comes to %g; it must be a whole number, at most %.9g", GK_STR_ARG(key), number,
              max);
    return 1;
}

bool gk_setting_is_null(const gk_settings *s, const char *key) {
    json_object *value;
    return json_object_object_get_ex(s->root, key, &value) && !value;
}

json_object *gk_setting_typed(gk_settings *s, const char *keys, json_type type) {
    gk_str key;
    json_object *value = gk_json_find(s->root, keys, &key);
    if (!value || json_object_is_type(value, type))
        return value;
    GK_REFUSE(s, GK_ERR_FORMAT, "%.*s is %.200s; it must be a JSON %s", GK_STR_ARG(key), spelled(value),
              json_type_to_name(type));
    return NULL;
}

bool gk_setting_flag(gk_settings *s, const char *keys, bool fallback) {
    if (fallback && gk_setting_is_null(s, keys)) /* Python takes it for false. */
        GK_REFUSE(s, GK_ERR_FORMAT, "%s is null; it must be a JSON boolean", keys);
    json_object *value = gk_setting_typed(s, keys, json_type_boolean);
    return value ? json_object_get_boolean(value) : fallback;
}

static bool is_one_of(json_object *value, const char *choices) {
    while (*choices) {
        char *end;
        gk_str choice = gk_take_word(&choices, "|");
        if (is_number(value) ? strtod(choice.ptr, &end) == json_object_get_double(value) && end != choice.ptr
                             : gk_str_is(choice, spelled(value)))
            return true;
    }
    return false;
}

void gk_setting_require(gk_settings *s, const char *keys, const char *choices) {
    while (*keys) {
        char key[64];
        gk_str name = gk_take_word(&keys, "|");
        snprintf(key, sizeof key, "%.*s", GK_STR_ARG(name));
        json_object *value = gk_json_get(s->root, key);
        if (value && !is_one_of(value, choices))
            GK_REFUSE(s, GK_ERR_UNSUPPORTED, "%s is %.200s, which GGUF cannot express for this model; supported: %s",
                      key, spelled(value), choices);
    }
}
