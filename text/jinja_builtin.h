/* What the two files of built-ins share. Many filters are also Python methods, so one table serves for both. */
#ifndef GK_TEXT_JINJA_BUILTIN_H
#define GK_TEXT_JINJA_BUILTIN_H

#include "text/jinja.h"

typedef struct {
    jinja *j;
    gk_str name;
    int use;
    jinja_value subject;
    const jinja_dict *args;
} call;

enum { FILTER = JINJA_AS_FILTER, METHOD = JINJA_AS_METHOD, FUNCTION = JINJA_AS_FUNCTION };

typedef struct {
    const char *name;
    int uses;
    size_t max_arguments; /* Python or Jinja may take more, which are refused and not ignored. */
    const char *keywords; /* Likewise; with a space after each. NULL for any. */
    jinja_value (*run)(const call *);
} builtin;

extern const builtin gk_jinja_list_builtins[]; /* Ends with a NULL name. */

/* Undefined if it was not given. */
static inline jinja_value argument(const call *c, size_t position, const char *keyword) {
    const jinja_value *given = gk_jinja_argument(c->j, c->args, position, gk_cstr(keyword));
    return given ? *given : jinja_undefined(gk_cstr(*keyword ? keyword : "a missing argument"));
}

static inline bool flag_argument(const call *c, size_t position, const char *keyword) {
    return gk_jinja_truth(argument(c, position, keyword));
}

static inline bool is_given(jinja_value value) {
    return value.kind != JINJA_UNDEFINED && value.kind != JINJA_NONE;
}

static inline jinja_value require(const call *c, jinja_value value, jinja_kind kind) {
    if (value.kind != kind)
        gk_jinja_misuse(c->j, c->name, value);
    return value;
}

static inline gk_str text_argument(const call *c, size_t position, const char *keyword) {
    return require(c, argument(c, position, keyword), JINJA_STRING).text;
}

#endif
