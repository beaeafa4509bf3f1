/* JSON to a template's values. It is read here, and not by json-c, so that running a model needs no such library. Every
 * string is quoted: whatever comes as JSON is text, and never a control token. */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include <utf8proc.h>

#include "text/jinja.h"

#define DIGITS "0123456789"

jinja_value gk_jinja_read_number(jinja *j, const char **at) {
    const char *start = *at, *end = start + strspn(start, DIGITS);
    gk_str whole = {start, (size_t)(end - start)},
           fraction = {end + (*end == '.'), *end == '.' ? strspn(end + 1, DIGITS) : 0};
    end += fraction.len + (fraction.len > 0);
    bool has_exponent = (*end == 'e' || *end == 'E') && strspn(end + 1 + (end[1] == '+' || end[1] == '-'), DIGITS);
    char *after, power[32];
    int64_t exponent = has_exponent ? strtoll(end + 1, &after, 10) : 0;
    *at = has_exponent ? after : end;
    if (!fraction.len && !has_exponent) {
        errno = 0;
        int64_t number = strtoll(start, NULL, 10);
        return errno ? jinja_undefined(whole) : jinja_int(number);
    }
    size_t mark = j->out->len; /* Written with no decimal point, it reads the same in every locale. */
    snprintf(power, sizeof power, "e%" PRId64, GK_MAX(exponent, INT32_MIN) - (int64_t)fraction.len);
    gk_jinja_write(j, whole);
    gk_jinja_write(j, fraction);
    gk_jinja_write(j, gk_cstr(power));
    return jinja_float(strtod(gk_jinja_capture(j, mark).text.ptr, NULL));
}

typedef struct {
    jinja *j;
    const char *at; /* The text ends in a NUL. */
} reader;

_Noreturn static void expected(const reader *r, const char *what) {
    if (!*r->at)
        gk_jinja_fail(r->j, GK_ERR_FORMAT, "has JSON that ends where it needs %s", what);
    gk_jinja_fail(r->j, GK_ERR_FORMAT, "has JSON that needs %s before '%.20s'", what, r->at);
}

static bool accept(reader *r, const char *text) {
    r->at += strspn(r->at, " \t\r\n");
    bool found = strncmp(r->at, text, strlen(text)) == 0;
    r->at += found ? strlen(text) : 0;
    return found;
}

/* The four digits after \u, or -1. */
static int32_t code_unit(const char *at) {
    char digits[5] = {0};
    if (at[0] == '\\' && at[1] == 'u')
        memcpy(digits, at + 2, strnlen(at + 2, 4));
    return strspn(digits, DIGITS "abcdefABCDEF") == 4 ? (int32_t)strtol(digits, NULL, 16) : -1;
}

static void write_escape(reader *r) {
    static const char names[] = "\"\\/bfnrt", values[] = "\"\\/\b\f\n\r\t";
    const char *simple = memchr(names, r->at[1], sizeof names - 1);
    int32_t c = simple ? values[simple - names] : code_unit(r->at);
    if (c < 0)
        expected(r, "a valid escape");
    r->at += simple ? 2 : 6;
    if (c >> 10 == 0xd800 >> 10 && code_unit(r->at) / 1024 == 0xdc00 >> 10) {
        c = 0x10000 + ((c & 0x3ff) << 10 | (code_unit(r->at) & 0x3ff));
        r->at += 6;
    }
    utf8proc_uint8_t bytes[4];
    size_t len = (size_t)utf8proc_encode_char(utf8proc_codepoint_valid(c) ? c : 0xfffd, bytes);
    gk_jinja_write(r->j, (gk_str){(const char *)bytes, len});
}

/* After the opening quotation mark. */
static jinja_value read_string(reader *r) {
    size_t start = r->j->out->len;
    while (*r->at != '"') {
        if ((uint8_t)*r->at < ' ')
            expected(r, "a closing quote");
        if (*r->at == '\\')
            write_escape(r);
        else
            gk_jinja_write(r->j, (gk_str){r->at++, 1});
    }
    r->at++;
    return gk_jinja_quote(r->j, gk_jinja_capture(r->j, start).text, false);
}

static jinja_value read_value(reader *r);

static void read_item(reader *r, jinja_value container) {
    if (container.kind == JINJA_LIST) {
        gk_jinja_push(r->j, container, read_value(r));
        return;
    }
    if (!accept(r, "\""))
        expected(r, "a name in double quotes");
    jinja_value key = read_string(r);
    if (!accept(r, ":"))
        expected(r, "a colon");
    gk_jinja_set_key(r->j, container.dict, key, read_value(r));
}

static jinja_value read_container(reader *r, jinja_value container, const char *close) {
    gk_jinja_enter(r->j);
    for (bool first = true; !accept(r, close); first = false) {
        if (!first && !accept(r, ","))
            expected(r, *close == '}' ? "a comma or }" : "a comma or ]");
        read_item(r, container);
    }
    r->j->depth--;
    return container;
}

static jinja_value read_value(reader *r) {
    gk_jinja_spend(r->j, 1);
    if (accept(r, "\""))
        return read_string(r);
    if (accept(r, "{"))
        return read_container(r, gk_jinja_dict(r->j), "}");
    if (accept(r, "["))
        return read_container(r, gk_jinja_list(r->j, 0), "]");
    if (accept(r, "null"))
        return (jinja_value){JINJA_NONE};
    if (accept(r, "true"))
        return jinja_bool(true);
    if (accept(r, "false"))
        return jinja_bool(false);
    bool negative = accept(r, "-");
    if (!strspn(r->at, DIGITS))
        expected(r, "a value");
    jinja_value number = gk_jinja_read_number(r->j, &r->at);
    if (number.kind == JINJA_UNDEFINED)
        gk_jinja_fail(r->j, GK_ERR_FORMAT, "has the number %.*s, which is past 64 bits", GK_STR_ARG(number.text));
    return !negative ? number : number.kind == JINJA_INT ? jinja_int(-number.number) : jinja_float(-number.real);
}

jinja_value gk_jinja_read_json(jinja *j, gk_str text) {
    text = gk_jinja_unquote(j, text);
    reader r = {j, text.ptr};
    accept(&r, "\xef\xbb\xbf");
    jinja_value value = read_value(&r);
    if (accept(&r, "") && r.at != text.ptr + text.len)
        expected(&r, "to end");
    return value;
}
