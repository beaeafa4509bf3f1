/* The user's own choices: rules that give a type to the tensors whose names match a regular expression. */
#ifndef GK_QUANTIZE_RULES_H
#define GK_QUANTIZE_RULES_H

#include "format/plan.h"

typedef struct gk_rule {
    const char *pattern;
    const gk_type *type; /* NULL leaves the type as it is. */
    const char *origin;  /* For messages: an option, or a file and line. */
    struct gk_rule *next;
} gk_rule;

/* In order; a tensor follows the first that matches. `= {arena}` is empty. */
typedef struct gk_rules {
    gk_arena *arena;
    gk_rule *first, *last;
    size_t count;
} gk_rules;

enum { GK_MAX_RULES = 8192, GK_MAX_RULES_BYTES = 1 << 20 };

/* `type` is the name of one that we encode, in any letter case, or COPY. */
gk_status gk_rules_add(gk_rules *rules, gk_str pattern, gk_str type, const char *origin, gk_error *err);

/* "REGEX=TYPE". */
gk_status gk_rules_parse(gk_rules *rules, gk_str text, const char *origin, gk_error *err);

/* A file with a rule on each line or, if `by_word`, in each word. Comments run from # to the end of the line. */
gk_status gk_rules_read(gk_rules *rules, const char *path, bool by_word, gk_error *err);

/* Appends the line that gives exactly this tensor this type. */
void gk_rule_format(gk_buf *out, gk_str tensor, const gk_type *type);

#endif
