/* Loading a checkpoint's text files, and looking into JSON without trusting its shape. */
#include "convert/json.h"

#include <stdio.h>

#include "format/limits.h"
#include "format/sniff.h"

gk_status gk_input_text(gk_plan *plan, gk_arena *scratch, const char *path, uint64_t limit, gk_str *out,
                        gk_error *err) {
    const gk_source *source;
    GK_TRY(gk_plan_open_source(plan, path, &source, err));
    GK_TRY(gk_read_text(scratch, path, limit, out, err));
    if (gk_str_starts(*out, "version https://git-lfs") || gk_str_starts(*out, "<!"))
        return gk_fail_wrong_file(err, source, "the file itself");
    return GK_OK;
}

static size_t line_at(gk_str text, size_t offset) {
    size_t line = 1;
    for (size_t i = 0; i < offset && i < text.len; i++)
        line += text.ptr[i] == '\n';
    return line;
}

gk_status gk_json_parse(gk_arena *scratch, const char *path, gk_str text, json_object **out, gk_error *err) {
    if (text.len > GK_MAX_JSON_BYTES)
        return gk_fail(err, GK_ERR_LIMIT, "%s: its JSON is past the limit of %s", path,
                       gk_format_bytes(GK_MAX_JSON_BYTES).text);
    gk_json_reading read = gk_json_read(scratch, text, GK_MAX_JSON_DEPTH, 0);
    *out = read.value;
    GK_TRY(gk_arena_check(scratch, err));
    if (read.too_deep)
        return gk_fail(err, GK_ERR_LIMIT, "%s: its JSON nests deeper than the limit of %d", path, GK_MAX_JSON_DEPTH);
    if (!json_object_is_type(*out, json_type_object))
        return gk_fail(err, GK_ERR_FORMAT, "%s: invalid JSON at line %zu (%s); correct it or download it again", path,
                       line_at(text, read.end), read.fault ? read.fault : "an object was expected");
    return GK_OK;
}

gk_status gk_json_load(gk_plan *plan, gk_arena *scratch, const char *path, json_object **out, gk_error *err) {
    *out = NULL;
    GK_TRY(gk_arena_check(&plan->arena, err)); /* A path that could not be built must not pass for an absent file. */
    if (!gk_path_exists(path))
        return GK_OK;
    gk_str text;
    GK_TRY(gk_input_text(plan, scratch, path, GK_MAX_JSON_BYTES, &text, err));
    return gk_json_parse(scratch, path, text, out, err);
}

json_object *gk_json_find(json_object *root, const char *keys, gk_str *found) {
    json_object *value = root;
    for (const char *start = keys, *at = keys;; at++) {
        char key[64];
        size_t len = strcspn(at, ".|");
        snprintf(key, sizeof key, "%.*s", (int)len, at);
        value = json_object_object_get(value, key);
        at += len;
        if (*at == '.')
            continue;
        if (value && found)
            *found = (gk_str){start, (size_t)(at - start)};
        if (value || !*at)
            return value;
        value = root;
        start = at + 1;
    }
}

json_object *gk_json_get(json_object *root, const char *keys) {
    return gk_json_find(root, keys, NULL);
}

bool gk_json_flag(json_object *root, const char *keys, bool fallback) {
    json_object *value = gk_json_get(root, keys);
    return json_object_is_type(value, json_type_boolean) ? json_object_get_boolean(value) : fallback;
}

gk_str gk_json_text(json_object *root, const char *keys) {
    return gk_json_str(gk_json_get(root, keys));
}

gk_str gk_json_str(json_object *value) {
    if (!json_object_is_type(value, json_type_string))
        return gk_cstr("");
    return (gk_str){json_object_get_string(value), (size_t)json_object_get_string_len(value)};
}

int64_t gk_json_index(json_object *value) {
    return json_object_is_type(value, json_type_int) ? GK_MAX(json_object_get_int64(value), -1) : -1;
}

size_t gk_json_length(json_object *array) {
    return json_object_is_type(array, json_type_array) ? json_object_array_length(array) : 0;
}

size_t gk_json_size(json_object *value) {
    return json_object_is_type(value, json_type_object) ? (size_t)json_object_object_length(value)
                                                        : gk_json_length(value);
}

json_object *gk_json_at(json_object *array, size_t index) {
    return index < gk_json_length(array) ? json_object_array_get_idx(array, index) : NULL;
}

gk_json_member gk_json_members(json_object *object) {
    struct lh_table *table = json_object_get_object(object);
    return (gk_json_member){.next = table ? lh_table_head(table) : NULL};
}

bool gk_json_next(gk_json_member *member) {
    struct lh_entry *entry = member->next;
    if (entry)
        *member = (gk_json_member){lh_entry_k(entry), lh_entry_v(entry), lh_entry_next(entry)};
    return entry != NULL;
}
