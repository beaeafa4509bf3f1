/* A template's values and operators, with Python's meanings, and the accounting that bounds them. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "base/escape.h"
#include "text/jinja.h"
#include "text/tokenizer.h"

enum { BYTES_PER_OPERATION = 16 };

/* ---- Failing, and the limits */

void gk_jinja_fail(jinja *j, gk_status status, const char *format, ...) {
    char cause[600];
    va_list args;
    va_start(args, format);
    vsnprintf(cause, sizeof cause, format, args);
    va_end(args);
    j->status = status == GK_ERR_MEMORY ? gk_fail_memory(j->err)
                                        : gk_fail(j->err, status, "line %d of the chat template %s", j->line, cause);
    longjmp(j->escape, 1);
}

void gk_jinja_lacks(jinja *j, const char *kind, gk_str name) {
    gk_jinja_fail(j, GK_ERR_UNSUPPORTED, "uses the %s '%.*s', which ggkit lacks", kind, GK_STR_ARG(name));
}

void gk_jinja_misuse(jinja *j, gk_str operation, jinja_value value) {
    static const char *const kinds[] = {"",       "none",   "a boolean",   "a number",   "a string",
                                        "a list", "a dict", "a namespace", "a function", "a macro"};
    if (value.kind == JINJA_UNDEFINED)
        gk_jinja_fail(j, GK_ERR_FORMAT, "uses '%.*s', which is undefined", GK_STR_ARG(value.text));
    gk_jinja_fail(j, GK_ERR_UNSUPPORTED, "applies '%.*s' to %s, which ggkit cannot do", GK_STR_ARG(operation),
                  kinds[value.kind]);
}

void gk_jinja_spend(jinja *j, size_t operations) {
    if ((j->operations += operations) > JINJA_MAX_OPERATIONS)
        gk_jinja_fail(j, GK_ERR_LIMIT, "passes the limit of %d operations", JINJA_MAX_OPERATIONS);
}

void gk_jinja_enter(jinja *j) {
    gk_jinja_spend(j, 1);
    if (++j->depth > JINJA_MAX_DEPTH)
        gk_jinja_fail(j, GK_ERR_LIMIT, "passes the limit of %d levels of nesting", JINJA_MAX_DEPTH);
}

void *gk_jinja_alloc(jinja *j, size_t count, size_t size) {
    if (count > JINJA_MAX_MEMORY || (j->memory += count * size + sizeof(max_align_t)) > JINJA_MAX_MEMORY)
        gk_jinja_fail(j, GK_ERR_LIMIT, "passes the limit of %d MiB of memory", JINJA_MAX_MEMORY >> 20);
    void *memory = gk_arena_alloc(&j->arena, count, size);
    if (!memory)
        gk_jinja_fail(j, GK_ERR_MEMORY, "ran out of memory");
    return memory;
}

/* ---- Strings */

void gk_jinja_write(jinja *j, gk_str text) {
    if (j->out->len + text.len > JINJA_MAX_OUTPUT)
        gk_jinja_fail(j, GK_ERR_LIMIT, "passes the limit of %d MiB of output", JINJA_MAX_OUTPUT >> 20);
    gk_buf_append(j->out, text.ptr, text.len);
    if (j->out->failed)
        gk_jinja_fail(j, GK_ERR_MEMORY, "ran out of memory");
}

void gk_jinja_print(jinja *j, jinja_value value) {
    char digits[24];
    switch (value.kind) {
    case JINJA_UNDEFINED: break;
    case JINJA_NONE: gk_jinja_write(j, gk_cstr("None")); break;
    case JINJA_BOOL: gk_jinja_write(j, gk_cstr(value.number ? "True" : "False")); break;
    case JINJA_STRING: gk_jinja_write(j, value.text); break;
    case JINJA_INT:
        snprintf(digits, sizeof digits, "%" PRId64, value.number);
        gk_jinja_write(j, gk_cstr(digits));
        break;
    default: gk_jinja_misuse(j, gk_cstr("printing"), value);
    }
}

jinja_value gk_jinja_capture(jinja *j, size_t start) {
    size_t len = j->out->len - start;
    char *text = gk_jinja_alloc(j, len + 1, 1);
    if (len > 0)
        memcpy(text, j->out->data + start, len);
    j->out->len = start;
    return jinja_string((gk_str){text, len});
}

gk_str gk_jinja_char(gk_str text, size_t at, uint32_t *code_point) {
    size_t len = gk_utf8_decode((gk_str){text.ptr + at, text.len - at}, code_point);
    if (len == 0) {
        *code_point = 0;
        len = 1;
    }
    len += at + len < text.len && text.ptr[at + len] == GK_QUOTE; /* A quote stays with its character. */
    return (gk_str){text.ptr + at, len};
}

/* Moves both strings past what they start with in common. A template must see a message as it was written, so quotes
 * count for nothing. */
static void skip_common(jinja *j, gk_str *a, gk_str *b) {
    size_t i = 0, k = 0;
    for (;; i++, k++) {
        while (i < a->len && a->ptr[i] == GK_QUOTE)
            i++;
        while (k < b->len && b->ptr[k] == GK_QUOTE)
            k++;
        if (i == a->len || k == b->len || a->ptr[i] != b->ptr[k])
            break;
    }
    gk_jinja_spend(j, 1 + GK_MAX(i, k) / BYTES_PER_OPERATION);
    *a = i ? (gk_str){a->ptr + i, a->len - i} : *a; /* An empty one may be NULL. */
    *b = k ? (gk_str){b->ptr + k, b->len - k} : *b;
}

bool gk_jinja_search(jinja *j, gk_str text, gk_str needle, gk_str *before, gk_str *after) {
    for (size_t at = 0;; at++) {
        const char *start = needle.len ? memchr(text.ptr + at, *needle.ptr, text.len - at) : text.ptr;
        size_t found = start ? (size_t)(start - text.ptr) : text.len;
        gk_jinja_spend(j, 1 + (found - at) / BYTES_PER_OPERATION);
        gk_str rest = {text.ptr + found, text.len - found}, unmatched = needle;
        skip_common(j, &rest, &unmatched);
        if (unmatched.len == 0) {
            *before = (gk_str){text.ptr, found};
            *after = rest;
            return true;
        }
        if (!start)
            return false;
        at = found;
    }
}

bool gk_jinja_has_affix(jinja *j, gk_str text, gk_str affix, bool at_end) {
    size_t start = at_end ? text.len : 0;
    gk_jinja_spend(j, affix.len / BYTES_PER_OPERATION);
    for (size_t i = 0; i < affix.len && start > 0; i++)
        if (affix.ptr[i] != GK_QUOTE)
            start -= 1 + (start > 1 && text.ptr[start - 1] == GK_QUOTE);
    text = (gk_str){text.ptr + start, text.len - start};
    skip_common(j, &text, &affix);
    return affix.len == 0;
}

static int compare_text(jinja *j, gk_str a, gk_str b) {
    skip_common(j, &a, &b);
    return a.len && b.len ? (uint8_t)*a.ptr - (uint8_t)*b.ptr : (a.len > 0) - (b.len > 0);
}

/* ---- Lists and dicts */

jinja_value gk_jinja_list(jinja *j, size_t capacity) {
    return (jinja_value){JINJA_LIST, .items = gk_jinja_alloc(j, capacity, sizeof(jinja_value))};
}

jinja_value gk_jinja_dict(jinja *j) {
    return (jinja_value){JINJA_DICT, .dict = gk_jinja_alloc(j, 1, sizeof(jinja_dict))};
}

jinja_value *gk_jinja_find(jinja *j, const jinja_dict *dict, gk_str key) {
    for (size_t i = 0; i < dict->count; i++)
        if (compare_text(j, dict->entries[i].key, key) == 0)
            return &dict->entries[i].value;
    return NULL;
}

void gk_jinja_append(jinja *j, jinja_dict *dict, gk_str key, jinja_value value) {
    if (dict->count == dict->capacity) {
        dict->capacity = 2 * dict->capacity + 3;
        struct jinja_entry *entries = gk_jinja_alloc(j, dict->capacity, sizeof *entries);
        for (size_t i = 0; i < dict->count; i++)
            entries[i] = dict->entries[i];
        dict->entries = entries;
    }
    dict->entries[dict->count++] = (struct jinja_entry){key, value};
}

void gk_jinja_set(jinja *j, jinja_dict *dict, gk_str key, jinja_value value) {
    jinja_value *old = gk_jinja_find(j, dict, key);
    if (old)
        *old = value;
    else
        gk_jinja_append(j, dict, key, value);
}

jinja_value gk_jinja_items(jinja *j, jinja_value value) {
    if (value.kind == JINJA_LIST)
        return value;
    if (value.kind == JINJA_UNDEFINED)
        return gk_jinja_list(j, 0);
    if (value.kind != JINJA_DICT && value.kind != JINJA_STRING)
        gk_jinja_misuse(j, gk_cstr("iteration"), value);
    jinja_value list = gk_jinja_list(j, value.kind == JINJA_DICT ? value.dict->count : value.text.len);
    uint32_t code_point;
    for (size_t i = 0; value.kind == JINJA_DICT && i < value.dict->count; i++)
        list.items[list.count++] = jinja_string(value.dict->entries[i].key);
    for (size_t at = 0; value.kind == JINJA_STRING && at < value.text.len; at += list.items[list.count++].text.len)
        list.items[list.count] = jinja_string(gk_jinja_char(value.text, at, &code_point));
    return list;
}

static bool is_number(jinja_value value) {
    return value.kind == JINJA_INT || value.kind == JINJA_BOOL;
}

static bool is_sequence(jinja_value value) {
    return value.kind == JINJA_LIST || value.kind == JINJA_STRING;
}

jinja_value gk_jinja_member(jinja *j, jinja_value value, jinja_value key) {
    if (value.kind == JINJA_UNDEFINED)
        gk_jinja_misuse(j, gk_cstr("[]"), value);
    if (is_sequence(value) && is_number(key)) {
        jinja_value list = gk_jinja_items(j, value);
        uint64_t index = (uint64_t)key.number + (key.number < 0 ? list.count : 0);
        if (index < list.count)
            return list.items[index];
    }
    if (key.kind != JINJA_STRING)
        return jinja_undefined(gk_cstr("an item that is not there"));
    bool has_keys = value.kind == JINJA_DICT || value.kind == JINJA_NAMESPACE;
    jinja_value *found = has_keys ? gk_jinja_find(j, value.dict, key.text) : NULL;
    return found ? *found : jinja_undefined(key.text);
}

static int64_t slice_bound(jinja *j, jinja_value bound, int64_t count, int64_t step, int64_t fallback) {
    if (bound.kind == JINJA_NONE)
        return fallback;
    if (!is_number(bound))
        gk_jinja_misuse(j, gk_cstr("[:]"), bound);
    int64_t index = bound.number + (bound.number < 0 ? count : 0), backward = step < 0;
    return GK_MAX(-backward, GK_MIN(index, count - backward));
}

jinja_value gk_jinja_slice(jinja *j, jinja_value value, jinja_value start, jinja_value stop, jinja_value step) {
    if (!is_sequence(value))
        gk_jinja_misuse(j, gk_cstr("[:]"), value);
    if (step.kind != JINJA_NONE && (!is_number(step) || step.number == 0))
        gk_jinja_fail(j, GK_ERR_FORMAT, "has a slice whose step is zero or no number");
    jinja_value all = gk_jinja_items(j, value), part = gk_jinja_list(j, all.count);
    int64_t count = (int64_t)all.count, by = step.kind == JINJA_NONE ? 1 : GK_MIN(step.number, count + 1);
    int64_t at = slice_bound(j, start, count, by, by > 0 ? 0 : count - 1);
    int64_t end = slice_bound(j, stop, count, by, by > 0 ? count : -1);
    for (; by > 0 ? at < end : at > end; at += by)
        part.items[part.count++] = all.items[at];
    if (value.kind == JINJA_LIST)
        return part;
    size_t mark = j->out->len;
    for (size_t i = 0; i < part.count; i++)
        gk_jinja_write(j, part.items[i].text);
    return gk_jinja_capture(j, mark);
}

/* ---- Operators */

bool gk_jinja_truth(jinja_value value) {
    switch (value.kind) {
    case JINJA_UNDEFINED:
    case JINJA_NONE: return false;
    case JINJA_BOOL:
    case JINJA_INT: return value.number != 0;
    case JINJA_STRING: return value.text.len > 0;
    case JINJA_LIST: return value.count > 0;
    case JINJA_DICT: return value.dict->count > 0;
    default: return true;
    }
}

static bool equal(jinja *j, jinja_value a, jinja_value b) {
    if (is_number(a) && is_number(b))
        return a.number == b.number;
    if (a.kind != b.kind)
        return false;
    gk_jinja_enter(j);
    bool same = true;
    if (a.kind == JINJA_STRING || a.kind == JINJA_FUNCTION) {
        same = compare_text(j, a.text, b.text) == 0;
    } else if (a.kind == JINJA_LIST) {
        same = a.count == b.count;
        gk_jinja_spend(j, a.count);
        for (size_t i = 0; same && i < a.count; i++)
            same = equal(j, a.items[i], b.items[i]);
    } else if (a.kind == JINJA_DICT) {
        same = a.dict->count == b.dict->count;
        for (size_t i = 0; same && i < a.dict->count; i++) {
            const jinja_value *other = gk_jinja_find(j, b.dict, a.dict->entries[i].key);
            same = other && equal(j, a.dict->entries[i].value, *other);
        }
    } else if (a.kind == JINJA_NAMESPACE || a.kind == JINJA_MACRO) {
        same = a.kind == JINJA_MACRO ? a.macro == b.macro : a.dict == b.dict;
    }
    j->depth--;
    return same;
}

static bool contains(jinja *j, jinja_value whole, jinja_value part) {
    if (whole.kind == JINJA_STRING && part.kind != JINJA_STRING)
        gk_jinja_misuse(j, gk_cstr("in"), part);
    if (whole.kind == JINJA_STRING)
        return gk_jinja_search(j, whole.text, part.text, &(gk_str){0}, &(gk_str){0});
    jinja_value list = gk_jinja_items(j, whole);
    gk_jinja_spend(j, list.count);
    for (size_t i = 0; i < list.count; i++)
        if (equal(j, list.items[i], part))
            return true;
    return false;
}

static jinja_value arithmetic(jinja *j, gk_str operation, int64_t a, int64_t b) {
    bool quotient = gk_str_is(operation, "//"), overflow;
    int64_t result = 0;
    if (gk_str_is(operation, "+")) {
        overflow = __builtin_add_overflow(a, b, &result);
    } else if (gk_str_is(operation, "-")) {
        overflow = __builtin_sub_overflow(a, b, &result);
    } else if (gk_str_is(operation, "*")) {
        overflow = __builtin_mul_overflow(a, b, &result);
    } else if (quotient || gk_str_is(operation, "%")) {
        overflow = b == 0 || a == INT64_MIN;
        if (!overflow) {
            bool rounded_up = a % b != 0 && (a < 0) != (b < 0); /* Python rounds down, and C toward zero. */
            result = quotient ? a / b - rounded_up : a % b + rounded_up * b;
        }
    } else {
        gk_jinja_lacks(j, "operator", operation);
    }
    if (overflow)
        gk_jinja_fail(j, GK_ERR_LIMIT, "divides by zero or makes a number past 64 bits");
    return jinja_int(result);
}

static jinja_value compare(jinja *j, gk_str operation, jinja_value a, jinja_value b) {
    int order;
    if (is_number(a) && is_number(b)) {
        order = (a.number > b.number) - (a.number < b.number);
    } else if (a.kind == JINJA_STRING && b.kind == JINJA_STRING) {
        order = compare_text(j, a.text, b.text);
    } else {
        gk_jinja_misuse(j, operation, is_number(a) || a.kind == JINJA_STRING ? b : a);
    }
    return jinja_bool(order == 0 ? gk_str_ends(operation, "=") : (order < 0) == gk_str_starts(operation, "<"));
}

static jinja_value join_lists(jinja *j, jinja_value a, jinja_value b) {
    jinja_value list = gk_jinja_list(j, a.count + b.count);
    for (; list.count < a.count + b.count; list.count++)
        list.items[list.count] = list.count < a.count ? a.items[list.count] : b.items[list.count - a.count];
    return list;
}

jinja_value gk_jinja_binary(jinja *j, gk_str operation, jinja_value a, jinja_value b) {
    bool plus = gk_str_is(operation, "+");
    size_t start = j->out->len;
    if (gk_str_is(operation, "==") || gk_str_is(operation, "!="))
        return jinja_bool(equal(j, a, b) == gk_str_is(operation, "=="));
    if (gk_str_is(operation, "in") || gk_str_is(operation, "not in"))
        return jinja_bool(contains(j, b, a) == gk_str_is(operation, "in"));
    if (gk_str_starts(operation, "<") || gk_str_starts(operation, ">"))
        return compare(j, operation, a, b);
    if (gk_str_is(operation, "~") || (plus && a.kind == JINJA_STRING && b.kind == JINJA_STRING)) {
        gk_jinja_print(j, a);
        gk_jinja_print(j, b);
        return gk_jinja_capture(j, start);
    }
    if (plus && a.kind == JINJA_LIST && b.kind == JINJA_LIST)
        return join_lists(j, a, b);
    if (gk_str_is(operation, "*") && a.kind == JINJA_STRING && is_number(b)) {
        for (int64_t i = 0; i < b.number && a.text.len > 0; i++)
            gk_jinja_write(j, a.text);
        return gk_jinja_capture(j, start);
    }
    if (!is_number(a) || !is_number(b))
        gk_jinja_misuse(j, operation, is_number(a) || (plus && is_sequence(a)) ? b : a);
    return arithmetic(j, operation, a.number, b.number);
}
