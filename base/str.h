/* Strings with a length. */
#ifndef GK_BASE_STR_H
#define GK_BASE_STR_H

#include <string.h>

#include "ggkit_format.h"

/* For "%.*s" in a message; cuts what would crowd out the rest. */
#define GK_STR_ARG(s) (int)((s).len < 200 ? (s).len : 200), ((s).ptr ? (s).ptr : "")

typedef struct gk_texts {
    const char *const *items;
    size_t count;
} gk_texts;

static inline gk_str gk_cstr(const char *text) {
    return (gk_str){text, strlen(text)};
}

static inline bool gk_str_equal(gk_str a, gk_str b) {
    return a.len == b.len && (a.len == 0 || memcmp(a.ptr, b.ptr, a.len) == 0);
}

static inline bool gk_str_is(gk_str a, const char *text) {
    return gk_str_equal(a, gk_cstr(text));
}

static inline bool gk_str_starts(gk_str a, const char *prefix) {
    size_t len = strlen(prefix);
    return a.len >= len && gk_str_equal((gk_str){a.ptr, len}, (gk_str){prefix, len});
}

static inline bool gk_str_ends(gk_str a, const char *suffix) {
    size_t len = strlen(suffix);
    return a.len >= len && (len == 0 || memcmp(a.ptr + a.len - len, suffix, len) == 0);
}

bool gk_str_contains(gk_str a, const char *needle);

/* Bytewise, as for qsort. */
int gk_str_compare(gk_str a, gk_str b);

/* Without the ASCII white space at both ends. */
gk_str gk_str_trim(gk_str a);

/* Takes the next line off *rest, without its LF or CRLF. False at the end. */
bool gk_str_next_line(gk_str *rest, gk_str *line);

/* Takes the first word off a list such as "a b c" or "a|b|c". Empty at the end. */
gk_str gk_take_word(const char **list, const char *separators);

/* Whether `word` is in a list with spaces between. */
bool gk_is_listed(const char *list, gk_str word);

/* "3.56 GiB", for people. Use as gk_format_bytes(n).text, within one expression. */
typedef struct {
    char text[24];
} gk_size_text;
gk_size_text gk_format_bytes(uint64_t bytes);

#endif
