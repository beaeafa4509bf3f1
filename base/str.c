#include "base/str.h"

#include <stdio.h>

#include "base/error.h"

bool gk_str_contains(gk_str a, const char *needle) {
    return a.len > 0 && memmem(a.ptr, a.len, needle, strlen(needle)) != NULL;
}

int gk_str_compare(gk_str a, gk_str b) {
    int order = a.len && b.len ? memcmp(a.ptr, b.ptr, GK_MIN(a.len, b.len)) : 0;
    return order ? order : (a.len > b.len) - (a.len < b.len);
}

gk_str gk_take_word(const char **list, const char *separators) {
    gk_str word = {*list, strcspn(*list, separators)};
    *list += word.len + strspn(*list + word.len, separators);
    return word;
}

bool gk_is_listed(const char *list, gk_str word) {
    while (*list)
        if (gk_str_equal(gk_take_word(&list, " "), word))
            return true;
    return false;
}

static bool is_space(char c) {
    return c == ' ' || (c >= '\t' && c <= '\r');
}

gk_str gk_str_trim(gk_str a) {
    while (a.len && is_space(a.ptr[0]))
        a.ptr++, a.len--;
    while (a.len && is_space(a.ptr[a.len - 1]))
        a.len--;
    return a;
}

bool gk_str_next_line(gk_str *rest, gk_str *line) {
    if (rest->len == 0)
        return false;
    const char *newline = memchr(rest->ptr, '\n', rest->len);
    *line = (gk_str){rest->ptr, newline ? (size_t)(newline - rest->ptr) : rest->len};
    size_t taken = line->len + (newline != NULL);
    *rest = (gk_str){rest->ptr + taken, rest->len - taken};
    if (gk_str_ends(*line, "\r"))
        line->len--;
    return true;
}

gk_size_text gk_format_bytes(uint64_t bytes) {
    static const char *const units[] = {"bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    double value = (double)bytes;
    int unit = 0;
    while (value >= 1024)
        value /= 1024, unit++;
    gk_size_text size;
    snprintf(size.text, sizeof size.text, "%.*f %s", unit == 0 ? 0 : value < 10 ? 2 : 1, value, units[unit]);
    return size;
}
