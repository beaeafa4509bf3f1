/* Values as text: as Python prints them, and as its json module does. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include <utf8proc.h>

#include "text/jinja.h"
#include "text/tokenizer.h"

/* Throughout this file, a NULL style is Python's own. */
typedef const jinja_json_style *style;

static void write_c(jinja *j, const char *text) {
    gk_jinja_write(j, gk_cstr(text));
}

/* The fewest digits that read back as the number. Returns the power of ten of the first. No locale affects it. */
static int shortest_digits(double real, char digits[static 40]) {
    for (int decimals = 0;; decimals++) {
        char text[40];
        snprintf(text, sizeof text, "%.*e", decimals, real);
        const char *e = strchr(text, 'e');
        int exponent = (int)strtol(e + 1, NULL, 10);
        snprintf(digits, 40, "%c%.*se%d", text[0], decimals, e - decimals, exponent - decimals);
        if (decimals == 16 || strtod(digits, NULL) == real) {
            digits[decimals + 1] = 0;
            return exponent;
        }
    }
}

static void print_float(jinja *j, double real, style json) {
    static const char zeros[] = "0000000000000000";
    char digits[40], text[100];
    write_c(j, signbit(real) && !isnan(real) ? "-" : "");
    if (!isfinite(real)) {
        write_c(j, isnan(real) ? (json ? "NaN" : "nan") : (json ? "Infinity" : "inf"));
        return;
    }
    gk_jinja_spend(j, 100);
    int exponent = shortest_digits(fabs(real), digits), count = (int)strlen(digits);
    if (exponent < -4 || exponent >= 16)
        snprintf(text, sizeof text, "%c%s%se%+03d", digits[0], count > 1 ? "." : "", digits + 1, exponent);
    else if (exponent < 0)
        snprintf(text, sizeof text, "0.%.*s%s", -exponent - 1, zeros, digits);
    else if (exponent + 1 >= count)
        snprintf(text, sizeof text, "%s%.*s.0", digits, exponent + 1 - count, zeros);
    else
        snprintf(text, sizeof text, "%.*s.%s", exponent + 1, digits, digits + exponent + 1);
    write_c(j, text);
}

static bool python_prints(uint32_t c) {
    utf8proc_category_t category = utf8proc_category((utf8proc_int32_t)c);
    return c == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

/* Leaves `text` empty if the character stands for itself. */
static void escape(uint32_t c, char delimiter, style json, char text[static 16]) {
    static const char plain[] = "\n\r\t\\\b\f", letters[] = "nrt\\bf";
    const char *simple = c < 0x80 ? memchr(plain, (int)c, json ? 6 : 4) : NULL;
    text[0] = 0;
    if (simple || c == (uint32_t)delimiter)
        snprintf(text, 16, "\\%c", simple ? letters[simple - plain] : delimiter);
    else if (json && json->ensure_ascii && c > 0xffff)
        snprintf(text, 16, "\\u%04x\\u%04x", 0xd800 | ((c - 0x10000) >> 10 & 0x3ff), 0xdc00 | (c & 0x3ff));
    else if (json && (c < ' ' || (json->ensure_ascii && c > '~')))
        snprintf(text, 16, "\\u%04x", c);
    else if (!json && !python_prints(c))
        snprintf(text, 16, c < 0x100 ? "\\x%02x" : c < 0x10000 ? "\\u%04x" : "\\U%08x", c);
}

static void print_string(jinja *j, gk_str text, style json) {
    char delimiter = json || (gk_str_contains(text, "'") && !gk_str_contains(text, "\"")) ? '"' : '\'', escaped[16];
    gk_jinja_spend(j, text.len / 16);
    gk_jinja_write(j, (gk_str){&delimiter, 1});
    gk_str character;
    for (size_t at = 0; at < text.len; at += character.len) {
        uint32_t c;
        character = gk_jinja_char(text, at, &c);
        escape(c || !*character.ptr ? c : 0xfffd, delimiter, json, escaped);
        write_c(j, escaped);
        /* An escaped character keeps its quote. */
        gk_jinja_write(j, !escaped[0] ? character
                                      : (gk_str){&(char){GK_QUOTE}, character.ptr[character.len - 1] == GK_QUOTE});
    }
    gk_jinja_write(j, (gk_str){&delimiter, 1});
}

static void print_inside(jinja *j, jinja_value value, style json, size_t level);

static void begin_line(jinja *j, style json, size_t level) {
    for (size_t i = 0; json && json->indent.ptr && i <= level; i++)
        gk_jinja_write(j, i ? json->indent : gk_cstr("\n"));
}

static void print_entry(jinja *j, const jinja_list *pair, style json, size_t level) {
    const char *delimiter = json && pair->items[0].kind != JINJA_STRING ? "\"" : "";
    write_c(j, delimiter);
    print_inside(j, pair->items[0], json, level);
    write_c(j, delimiter);
    gk_jinja_write(j, json ? json->colon : gk_cstr(": "));
    print_inside(j, pair->items[1], json, level);
}

static void print_container(jinja *j, jinja_value value, style json, size_t level) {
    bool dict = value.kind == JINJA_DICT, tuple = !dict && !json && value.list->tuple;
    jinja_value items = dict ? gk_jinja_pairs(j, value.dict) : value;
    if (dict && json && json->sort_keys)
        items = gk_jinja_sorted(j, items, gk_jinja_items(j, value), false);
    write_c(j, dict ? "{" : tuple ? "(" : "[");
    for (size_t i = 0; i < items.list->count; i++) {
        if (i > 0)
            gk_jinja_write(j, json ? json->comma : gk_cstr(", "));
        begin_line(j, json, level + 1);
        if (dict)
            print_entry(j, items.list->items[i].list, json, level + 1);
        else
            print_inside(j, items.list->items[i], json, level + 1);
    }
    if (items.list->count > 0)
        begin_line(j, json, level);
    write_c(j, dict ? "}" : !tuple ? "]" : items.list->count == 1 ? ",)" : ")");
}

static void print_inside(jinja *j, jinja_value value, style json, size_t level) {
    char digits[24];
    gk_jinja_enter(j);
    switch (value.kind) {
    case JINJA_NONE: write_c(j, json ? "null" : "None"); break;
    case JINJA_BOOL: write_c(j, value.number ? (json ? "true" : "True") : (json ? "false" : "False")); break;
    case JINJA_FLOAT: print_float(j, value.real, json); break;
    case JINJA_STRING: print_string(j, value.text, json); break;
    case JINJA_LIST:
    case JINJA_DICT: print_container(j, value, json, level); break;
    case JINJA_INT:
        snprintf(digits, sizeof digits, "%" PRId64, value.number);
        write_c(j, digits);
        break;
    default:
        if (json || value.kind != JINJA_UNDEFINED)
            gk_jinja_misuse(j, gk_cstr(json ? "tojson" : "printing"), value);
        write_c(j, "Undefined");
    }
    j->depth--;
}

void gk_jinja_print(jinja *j, jinja_value value) {
    if (value.kind == JINJA_STRING)
        gk_jinja_write(j, value.text);
    else if (value.kind != JINJA_UNDEFINED)
        print_inside(j, value, NULL, 0);
}

void gk_jinja_print_json(jinja *j, jinja_value value, const jinja_json_style *json) {
    print_inside(j, value, json, 0);
}
