/* Metadata as people type it: KEY=VALUE and KEY=TYPE:VALUE. */
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <strings.h>

#include "format/gguf.h"
#include "format/keys.h"

static bool take_prefix(const char **text, const char *name) {
    size_t len = strlen(name);
    if (strncasecmp(*text, name, len) != 0 || (*text)[len] != ':')
        return false;
    *text += len + 1;
    return true;
}

/* Takes "TYPE:" off the text; GK_VALUE_TYPE_END if there is none. The loose names int and float keep the width of
 * the existing value, since readers refuse any other. */
static gk_value_type take_type(const char **text, const gk_value *old) {
    int64_t integer;
    if (take_prefix(text, "int"))
        return gk_value_int(old, &integer) ? old->type : **text == '-' ? GK_I32 : GK_U32;
    if (take_prefix(text, "float"))
        return old && old->type == GK_F64 ? GK_F64 : GK_F32;
    if (take_prefix(text, "str"))
        return GK_STRING;
    gk_value_type type = 0;
    while (type < GK_VALUE_TYPE_END && !take_prefix(text, gk_value_type_name(type)))
        type++;
    return type;
}

static bool parse_integer(const char *text, gk_value *value) {
    char *end;
    errno = 0;
    bool negative = strchr(text, '-') != NULL;
    uint64_t bits = negative ? (uint64_t)strtoll(text, &end, 10) : strtoull(text, &end, 10);
    value->u = bits;
    *value = gk_value_from_bits(value->type, gk_value_bits(value));
    double stored = 0;
    gk_value_float(value, &stored);
    return end != text && !*end && errno == 0 && value->u == bits && (stored < 0) == (negative && bits != 0);
}

bool gk_value_parse(const char *text, gk_value *value) {
    char *end;
    switch (value->type) {
    case GK_STRING: value->s = gk_cstr(text); return true;
    case GK_BOOL:
        value->u = strcasecmp(text, "true") == 0 || strcmp(text, "1") == 0;
        return value->u || strcasecmp(text, "false") == 0 || strcmp(text, "0") == 0;
    case GK_F32: value->f = strtof(text, &end); return end != text && !*end && isfinite(value->f);
    case GK_F64: value->f = strtod(text, &end); return end != text && !*end && isfinite(value->f);
    default: return parse_integer(text, value);
    }
}

gk_status gk_refuse_writer_key(gk_str key, gk_error *err) {
    if (gk_gguf_is_writer_key(key))
        return gk_fail(err, GK_ERR_ARGUMENT,
                       "%.*s describes the file's own layout, and is set as the file is written; leave it out",
                       GK_STR_ARG(key));
    return GK_OK;
}

gk_status gk_meta_set_checked(gk_meta *meta, gk_str key, gk_value value, gk_error *err) {
    GK_TRY(gk_refuse_writer_key(key, err));
    GK_TRY(gk_key_check(meta, key, &value, err));
    gk_meta_set(meta, key, value);
    return gk_arena_check(meta->arena, err);
}

gk_status gk_meta_assign(gk_meta *meta, const char *assignment, gk_error *err) {
    const char *equals = strchr(assignment, '=');
    gk_str key = gk_str_trim((gk_str){assignment, equals ? (size_t)(equals - assignment) : 0});
    if (!equals || key.len == 0)
        return gk_fail(err, GK_ERR_ARGUMENT, "'%s' sets no key; write KEY=VALUE or KEY=TYPE:VALUE", assignment);
    GK_TRY(gk_refuse_writer_key(key, err));

    const char *text = equals + 1;
    const gk_value *old = gk_meta_find(meta, key);
    gk_value value = {.type = take_type(&text, old)};
    if (value.type == GK_VALUE_TYPE_END && !old)
        return gk_fail(err, GK_ERR_ARGUMENT,
                       "there is no key %.*s; to add it, write KEY=TYPE:VALUE with a type such as string, u32, f32, "
                       "bool or string[]",
                       GK_STR_ARG(key));
    if (value.type == GK_VALUE_TYPE_END)
        value.type = old->type;
    if (value.type == GK_ARRAY)
        return gk_fail(err, GK_ERR_ARGUMENT, "%.*s: it is an array; write it as JSON, such as [\"a\", \"b\"] or [1, 2]",
                       GK_STR_ARG(key));
    if (!gk_value_parse(text, &value))
        return gk_fail(err, GK_ERR_ARGUMENT, "%.*s: '%s' is not a value of type %s; correct it, or write TYPE:VALUE",
                       GK_STR_ARG(key), text, gk_value_type_name(value.type));
    return gk_meta_set_checked(meta, key, value, err);
}
