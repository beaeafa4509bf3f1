#include "serve/fields.h"

#include <inttypes.h>
#include <math.h>

static json_object *of_type(gk_fields *f, json_object *value, const char *name, json_type type) {
    if (value && !json_object_is_type(value, type))
        gk_refuse(f, "'%s' must be of the type %s", name, type == json_type_int ? "integer" : json_type_to_name(type));
    return json_object_is_type(value, type) ? value : NULL;
}

json_object *gk_member(gk_fields *f, json_object *object, const char *name, json_type type) {
    return of_type(f, json_object_object_get(object, name), name, type);
}

json_object *gk_field(gk_fields *f, const char *name) {
    gk_buf_printf(&f->read, " %s", name);
    return json_object_object_get(f->body, name);
}

json_object *gk_field_of(gk_fields *f, const char *name, json_type type) {
    return of_type(f, gk_field(f, name), name, type);
}

bool gk_field_flag(gk_fields *f, const char *name, bool fallback) {
    json_object *value = gk_field_of(f, name, json_type_boolean);
    return value ? json_object_get_boolean(value) : fallback;
}

double gk_field_real(gk_fields *f, const char *name, double least, double most, double fallback) {
    json_object *value = gk_field(f, name);
    bool numeric = json_object_is_type(value, json_type_double) || json_object_is_type(value, json_type_int);
    double number = numeric ? json_object_get_double(value) : NAN;
    if (value && !(number >= least && number <= most))
        gk_refuse(f, "'%s' must be a number from %g to %g", name, least, most);
    return number >= least && number <= most ? number : fallback;
}

int64_t gk_field_int(gk_fields *f, const char *name, int64_t least, int64_t most, int64_t fallback) {
    json_object *value = gk_field_of(f, name, json_type_int);
    int64_t number = json_object_get_int64(value);
    if (value && (number < least || number > most))
        gk_refuse(f, "'%s' must be from %" PRId64 " to %" PRId64, name, least, most);
    return value && number >= least && number <= most ? number : fallback;
}
