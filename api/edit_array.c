/* Arrays as people type them: KEY=[...] and KEY=TYPE[]:[...], in JSON. */
#include <strings.h>

#include "api/edit.h"
#include "convert/json.h"
#include "format/gguf.h"

/* Takes "TYPE[]:" off the text; GK_VALUE_TYPE_END if there is none. */
static gk_value_type take_item_type(const char **text) {
    for (gk_value_type type = 0; type < GK_VALUE_TYPE_END; type++) {
        size_t len = strlen(gk_value_type_name(type));
        if (strncasecmp(*text, gk_value_type_name(type), len) == 0 && strncmp(*text + len, "[]:", 3) == 0) {
            *text += len + 3;
            return type;
        }
    }
    return GK_VALUE_TYPE_END;
}

/* A number may become one for each layer, but a string keeps whatever text it is given. */
static gk_value_type implied_item_type(gk_str key, const gk_value *old, const char *text) {
    if (!gk_str_starts(gk_str_trim(gk_cstr(text)), "[") || (old && old->type == GK_STRING))
        return GK_VALUE_TYPE_END;
    if (old)
        return old->type == GK_ARRAY ? old->array.type : old->type;
    return gk_is_listed("general.tags general.languages", key) ? GK_STRING : GK_VALUE_TYPE_END;
}

static gk_status parse_list(gk_arena *arena, gk_str key, const char *text, json_object **list, gk_error *err) {
    *list =
        gk_json_read(arena, gk_cstr(text), JSON_TOKENER_DEFAULT_DEPTH, JSON_TOKENER_STRICT | JSON_TOKENER_VALIDATE_UTF8)
            .value;
    GK_TRY(gk_arena_check(arena, err));
    if (json_object_is_type(*list, json_type_array))
        return GK_OK;
    return gk_fail(err, GK_ERR_ARGUMENT,
                   "%.*s: %.200s is not a JSON array; write one such as [\"a\", \"b\"] or [1, 2], quoted for the shell",
                   GK_STR_ARG(key), text);
}

static bool store_item(json_object *item, gk_value_type type, void *items, size_t index) {
    gk_value value = {.type = type};
    bool is_string = json_object_is_type(item, json_type_string);
    const char *text = json_object_get_string(item);
    if (!text || is_string != (type == GK_STRING) || !gk_value_parse(text, &value))
        return false;
    if (is_string) {
        ((gk_str *)items)[index] = gk_json_str(item);
    } else {
        uint64_t bits = gk_value_bits(&value);
        memcpy((char *)items + index * gk_value_type_size(type), &bits, gk_value_type_size(type));
    }
    return true;
}

gk_status gk_edit_set(gk_meta *meta, const char *assignment, gk_error *err) {
    const char *equals = strchr(assignment, '='), *text = equals ? equals + 1 : "";
    gk_str key = gk_str_trim((gk_str){assignment, equals ? (size_t)(equals - assignment) : 0});
    gk_value_type type = take_item_type(&text);
    if (type == GK_VALUE_TYPE_END)
        type = implied_item_type(key, gk_meta_find(meta, key), text);
    if (type == GK_VALUE_TYPE_END || key.len == 0)
        return gk_meta_assign(meta, assignment, err);
    if (type == GK_ARRAY)
        return gk_fail(err, GK_ERR_ARGUMENT,
                       "%.*s: arrays of arrays cannot be typed in; write TYPE[]:[...] for a flat one", GK_STR_ARG(key));
    json_object *list;
    GK_TRY(parse_list(meta->arena, key, text, &list, err));
    size_t count = gk_json_length(list);
    void *items = gk_arena_alloc(meta->arena, count, type == GK_STRING ? sizeof(gk_str) : gk_value_type_size(type));
    if (!items)
        return gk_fail_memory(err);
    for (size_t i = 0; i < count; i++)
        if (!store_item(gk_json_at(list, i), type, items, i))
            return gk_fail(err, GK_ERR_ARGUMENT,
                           "%.*s: its item %.100s is not a value of type %s; correct it, or write TYPE[]:[...]",
                           GK_STR_ARG(key), json_object_to_json_string(gk_json_at(list, i)), gk_value_type_name(type));
    return gk_meta_set_checked(meta, key, (gk_value){GK_ARRAY, .array = {type, count, items}}, err);
}
