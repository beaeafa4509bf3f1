#include "base/escape.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <utf8proc.h>

#include "base/str.h"

enum { LONGEST_ESCAPE = 16 };

size_t gk_utf8_decode(gk_str text, uint32_t *code_point) {
    utf8proc_int32_t decoded = 0;
    utf8proc_ssize_t len = utf8proc_iterate((const utf8proc_uint8_t *)text.ptr, (utf8proc_ssize_t)text.len, &decoded);
    *code_point = (uint32_t)decoded;
    return len > 0 ? (size_t)len : 0;
}

/* Controls, line separators and the marks that reorder text. */
static bool acts_on_terminal(uint32_t c) {
    return c < 0x20 || (c >= 0x7f && c < 0xa0) || c == 0x61c || c == 0x200e || c == 0x200f ||
           (c >= 0x2028 && c <= 0x202e) || (c >= 0x2066 && c <= 0x2069);
}

/* Takes one character off *text and returns the length of what it is shown as. */
static size_t escape_next(gk_str *text, char shown[LONGEST_ESCAPE]) {
    uint32_t c;
    size_t len = gk_utf8_decode(*text, &c), shown_len = len;
    if (len && !acts_on_terminal(c))
        memcpy(shown, text->ptr, len);
    else if (len > 1)
        shown_len = (size_t)snprintf(shown, LONGEST_ESCAPE, "\\u%04x", c);
    else if (len && (c == '\n' || c == '\t' || c == '\r'))
        shown_len = (size_t)snprintf(shown, LONGEST_ESCAPE, "\\%c", c == '\n' ? 'n' : c == '\t' ? 't' : 'r');
    else
        shown_len = (size_t)snprintf(shown, LONGEST_ESCAPE, "\\x%02x", (uint8_t)text->ptr[0]);
    len = GK_MAX(len, 1);
    *text = (gk_str){text->ptr + len, text->len - len};
    return shown_len;
}

void gk_escape_terminal(gk_buf *out, gk_str text) {
    char shown[LONGEST_ESCAPE];
    while (text.len)
        gk_buf_append(out, shown, escape_next(&text, shown));
}

void gk_escape_terminal_into(char *out, size_t size, gk_str text) {
    size_t used = 0, cut = 0;
    while (text.len) {
        char shown[LONGEST_ESCAPE];
        size_t len = escape_next(&text, shown);
        if (used + len >= size) {
            memcpy(out + cut, "...", sizeof "...");
            return;
        }
        memcpy(out + used, shown, len);
        used += len;
        if (used + sizeof "..." <= size)
            cut = used;
    }
    out[used] = '\0';
}

void gk_repair_utf8(gk_buf *out, gk_str text) {
    while (text.len) {
        uint32_t c;
        size_t len = gk_utf8_decode(text, &c);
        gk_buf_append(out, len ? text.ptr : "\xef\xbf\xbd", len ? len : 3);
        len = GK_MAX(len, 1);
        text = (gk_str){text.ptr + len, text.len - len};
    }
}

gk_str gk_unescape(gk_arena *arena, gk_str text) {
    static const char names[] = "nrt'\"\\", values[] = "\n\r\t'\"\\";
    char *start = GK_NEW(arena, char, text.len + 1), *out = start;
    if (!start)
        return (gk_str){"", 0};
    for (const char *at = text.ptr, *end = at + text.len; at < end; at++) {
        const char *name = *at == '\\' && end - at > 1 ? memchr(names, at[1], sizeof names - 1) : NULL;
        if (name) {
            *out++ = values[name - names];
            at++;
        } else if (*at == '\\' && end - at > 3 && at[1] == 'x' && isxdigit((uint8_t)at[2]) &&
                   isxdigit((uint8_t)at[3])) {
            *out++ = (char)strtol((char[]){at[2], at[3], 0}, NULL, 16);
            at += 3;
        } else {
            *out++ = *at;
        }
    }
    return (gk_str){start, (size_t)(out - start)};
}

gk_quoted gk_quote_path(gk_str path) {
    gk_quoted out;
    bool plain = strspn(path.ptr, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_./+-") >= path.len;
    char *at = out.text + sprintf(out.text, "%s%s", plain ? "" : "'", gk_str_starts(path, "-") ? "./" : "");
    for (size_t i = 0; i < path.len && at < out.text + sizeof out.text - 8; i++)
        at += sprintf(at, path.ptr[i] == '\'' ? "'\"%c\"'" : "%c", path.ptr[i]);
    sprintf(at, "%s", plain ? "" : "'");
    return out;
}

bool gk_is_utf8(gk_str text) {
    uint32_t code_point;
    for (size_t len; text.len; text = (gk_str){text.ptr + len, text.len - len})
        if ((len = gk_utf8_decode(text, &code_point)) == 0)
            return false;
    return true;
}
