/* A template's values and operators, with Python's meanings, and the accounting that bounds them. */
#include <math.h>
#include <stdarg.h>
#include <stdio.h>

#include "base/escape.h"
#include "text/jinja.h"
#include "text/tokenizer.h"

enum { BYTES_PER_OPERATION = 16, LONG_STRING_BYTES = 4096 };

/* ---- Failing, and the limits */

void gk_jinja_fail(jinja *j, gk_status status, const char *format, ...) {
    char cause[600];
    va_list args;
    va_start(args, format);
    vsnprintf(cause, sizeof cause, format, args);
    va_end(args);
    if (status == GK_ERR_MEMORY)
        j->status = gk_fail_memory(j->err);
    else if (j->line == 0)
        j->status = gk_fail(j->err, status == GK_ERR_LIMIT ? status : GK_ERR_ARGUMENT,
                            "the input for the chat template %s", cause);
    else
        j->status = gk_fail(j->err, status, "line %d of the chat template %s", j->line, cause);
    longjmp(j->escape, 1);
}

void gk_jinja_lacks(jinja *j, const char *kind, gk_str name) {
    gk_jinja_fail(j, GK_ERR_UNSUPPORTED, "uses the %s '%.*s', which ggkit lacks", kind, GK_STR_ARG(name));
}

void gk_jinja_misuse(jinja *j, gk_str operation, jinja_value value) {
    static const char *const kinds[] = {"",       "none",   "a boolean",   "a number",   "a fraction", "a string",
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

jinja_value gk_jinja_capture(jinja *j, size_t start) {
    size_t len = j->out->len - start;
    char *text = gk_jinja_alloc(j, len + 1, 1);
    if (len > 0)
        memcpy(text, j->out->data + start, len);
    j->out->len = start;
    return jinja_string((gk_str){text, len});
}

gk_str gk_jinja_unquote(jinja *j, gk_str text) {
    char *copy = gk_jinja_alloc(j, text.len + 1, 1);
    size_t len = 0;
    for (size_t i = 0; i < text.len; i++)
        if (text.ptr[i] != GK_QUOTE)
            copy[len++] = text.ptr[i];
    return (gk_str){copy, len};
}

jinja_value gk_jinja_quote(jinja *j, gk_str text, bool keep_tags) {
    if (!j->tokenizer)
        return jinja_string(text);
    size_t start = j->out->len;
    gk_jinja_spend(j, 1 + j->tokenizer->specials.count / 256);
    j->scratch.len = 0;
    gk_quote(j->tokenizer, &j->scratch, text, keep_tags);
    if (j->scratch.failed)
        gk_jinja_fail(j, GK_ERR_MEMORY, "ran out of memory");
    gk_jinja_write(j, gk_buf_str(&j->scratch));
    return gk_jinja_capture(j, start);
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
    jinja_list *list = gk_jinja_alloc(j, 1, sizeof *list);
    *list = (jinja_list){.items = gk_jinja_alloc(j, capacity, sizeof(jinja_value)), .capacity = capacity};
    return (jinja_value){JINJA_LIST, .list = list};
}

/* An array with room for one more item. */
static void *with_room(jinja *j, void *items, size_t size, size_t count, size_t *capacity) {
    if (count < *capacity)
        return items;
    *capacity = 2 * *capacity + 3;
    void *larger = gk_jinja_alloc(j, *capacity, size);
    return count ? memcpy(larger, items, count * size) : larger;
}

void gk_jinja_push(jinja *j, jinja_value list, jinja_value item) {
    list.list->items = with_room(j, list.list->items, sizeof item, list.list->count, &list.list->capacity);
    list.list->items[list.list->count++] = item;
}

jinja_value gk_jinja_dict(jinja *j) {
    return (jinja_value){JINJA_DICT, .dict = gk_jinja_alloc(j, 1, sizeof(jinja_dict))};
}

static bool equal(jinja *j, jinja_value a, jinja_value b);

jinja_value *gk_jinja_find_key(jinja *j, const jinja_dict *dict, jinja_value key) {
    for (size_t i = 0; i < dict->count; i++)
        if (equal(j, dict->entries[i].key, key))
            return &dict->entries[i].value;
    return NULL;
}

jinja_value *gk_jinja_find(jinja *j, const jinja_dict *dict, gk_str key) {
    return gk_jinja_find_key(j, dict, jinja_string(key));
}

static void append_entry(jinja *j, jinja_dict *dict, jinja_value key, jinja_value value) {
    dict->entries = with_room(j, dict->entries, sizeof *dict->entries, dict->count, &dict->capacity);
    dict->entries[dict->count++] = (struct jinja_entry){key, value};
}

void gk_jinja_append(jinja *j, jinja_dict *dict, gk_str key, jinja_value value) {
    append_entry(j, dict, jinja_string(key), value);
}

void gk_jinja_set_key(jinja *j, jinja_dict *dict, jinja_value key, jinja_value value) {
    jinja_value *old = gk_jinja_find_key(j, dict, key);
    if (old)
        *old = value;
    else
        append_entry(j, dict, key, value);
}

void gk_jinja_set(jinja *j, jinja_dict *dict, gk_str key, jinja_value value) {
    gk_jinja_set_key(j, dict, jinja_string(key), value);
}

jinja_value gk_jinja_pairs(jinja *j, const jinja_dict *dict) {
    jinja_value list = gk_jinja_list(j, dict->count);
    for (size_t i = 0; i < dict->count; i++) {
        jinja_value pair = gk_jinja_list(j, 2);
        pair.list->tuple = true;
        gk_jinja_push(j, pair, dict->entries[i].key);
        gk_jinja_push(j, pair, dict->entries[i].value);
        gk_jinja_push(j, list, pair);
    }
    return list;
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
        list.list->items[list.list->count++] = value.dict->entries[i].key;
    for (size_t at = 0; value.kind == JINJA_STRING && at < value.text.len;
         at += list.list->items[list.list->count++].text.len)
        list.list->items[list.list->count] = jinja_string(gk_jinja_char(value.text, at, &code_point));
    return list;
}

static bool is_integer(jinja_value value) {
    return value.kind == JINJA_INT || value.kind == JINJA_BOOL;
}

static bool is_sequence(jinja_value value) {
    return value.kind == JINJA_LIST || value.kind == JINJA_STRING;
}

jinja_value gk_jinja_member(jinja *j, jinja_value value, jinja_value key, bool dotted) {
    if (value.kind == JINJA_UNDEFINED)
        gk_jinja_misuse(j, gk_cstr("[]"), value);
    if (is_sequence(value) && is_integer(key)) {
        const jinja_list *list = gk_jinja_items(j, value).list;
        uint64_t index = (uint64_t)key.number + (key.number < 0 ? list->count : 0);
        if (index < list->count)
            return list->items[index];
    }
    gk_str name = key.kind == JINJA_STRING ? key.text : gk_cstr("an item that is not there");
    bool has_keys = value.kind == JINJA_DICT || value.kind == JINJA_NAMESPACE;
    jinja_value *found = has_keys ? gk_jinja_find_key(j, value.dict, key) : NULL;
    static const char *const methods[] = {"get", "items", "keys", "values"};
    for (size_t i = 0; value.kind == JINJA_DICT && (dotted || !found) && i < GK_COUNT(methods); i++)
        if (compare_text(j, name, gk_cstr(methods[i])) == 0)
            return (jinja_value){JINJA_FUNCTION, .text = name};
    return found ? *found : jinja_undefined(name);
}

static int64_t slice_bound(jinja *j, jinja_value bound, int64_t count, int64_t step, int64_t fallback) {
    if (bound.kind == JINJA_NONE)
        return fallback;
    if (!is_integer(bound))
        gk_jinja_misuse(j, gk_cstr("[:]"), bound);
    int64_t index = bound.number + (bound.number < 0 ? count : 0), backward = step < 0;
    return GK_MAX(-backward, GK_MIN(index, count - backward));
}

jinja_value gk_jinja_slice(jinja *j, jinja_value value, jinja_value start, jinja_value stop, jinja_value step) {
    if (!is_sequence(value))
        gk_jinja_misuse(j, gk_cstr("[:]"), value);
    if (step.kind != JINJA_NONE && (!is_integer(step) || step.number == 0))
        gk_jinja_fail(j, GK_ERR_FORMAT, "has a slice whose step is zero or no number");
    jinja_value all = gk_jinja_items(j, value), part = gk_jinja_list(j, all.list->count);
    int64_t count = (int64_t)all.list->count, by = step.kind == JINJA_NONE ? 1 : GK_MIN(step.number, count + 1);
    int64_t at = slice_bound(j, start, count, by, by > 0 ? 0 : count - 1);
    int64_t end = slice_bound(j, stop, count, by, by > 0 ? count : -1);
    for (; by > 0 ? at < end : at > end; at += by)
        part.list->items[part.list->count++] = all.list->items[at];
    part.list->tuple = all.list->tuple;
    if (value.kind == JINJA_LIST)
        return part;
    size_t mark = j->out->len;
    for (size_t i = 0; i < part.list->count; i++)
        gk_jinja_write(j, part.list->items[i].text);
    return gk_jinja_capture(j, mark);
}

/* ---- Operators */

bool gk_jinja_truth(jinja_value value) {
    switch (value.kind) {
    case JINJA_UNDEFINED:
    case JINJA_NONE: return false;
    case JINJA_BOOL:
    case JINJA_INT: return value.number != 0;
    case JINJA_FLOAT: return value.real != 0;
    case JINJA_STRING: return value.text.len > 0;
    case JINJA_LIST: return value.list->count > 0;
    case JINJA_DICT: return value.dict->count > 0;
    default: return true;
    }
}

static bool equal(jinja *j, jinja_value a, jinja_value b) {
    if (a.kind == b.kind && (a.kind == JINJA_STRING || a.kind == JINJA_FUNCTION))
        return compare_text(j, a.text, b.text) == 0;
    gk_jinja_spend(j, 1);
    if (jinja_is_number(a) && jinja_is_number(b))
        return is_integer(a) && is_integer(b) ? a.number == b.number : jinja_real(a) == jinja_real(b);
    if (a.kind != b.kind)
        return false;
    gk_jinja_enter(j);
    bool same = true;
    if (a.kind == JINJA_LIST) {
        same = a.list->count == b.list->count && a.list->tuple == b.list->tuple;
        gk_jinja_spend(j, a.list->count);
        for (size_t i = 0; same && i < a.list->count; i++)
            same = equal(j, a.list->items[i], b.list->items[i]);
    } else if (a.kind == JINJA_DICT) {
        same = a.dict->count == b.dict->count;
        for (size_t i = 0; same && i < a.dict->count; i++) {
            const jinja_value *other = gk_jinja_find_key(j, b.dict, a.dict->entries[i].key);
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
    gk_jinja_spend(j, list.list->count);
    for (size_t i = 0; i < list.list->count; i++)
        if (equal(j, list.list->items[i], part))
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
    } else if (gk_str_is(operation, "**")) {
        result = 1, overflow = false;
        for (int64_t i = GK_MIN(b, 64 + b % 2); i > 0; i--) /* Beyond that, only 0, 1 and -1 have powers that fit. */
            overflow |= __builtin_mul_overflow(result, a, &result);
    } else {
        overflow = b == 0 || a == INT64_MIN;
        if (!overflow) {
            bool rounded_up = a % b != 0 && (a < 0) != (b < 0); /* Python rounds down, and C toward zero. */
            result = quotient ? a / b - rounded_up : a % b + rounded_up * b;
        }
    }
    if (overflow)
        gk_jinja_fail(j, GK_ERR_LIMIT, "divides by zero or makes a number past 64 bits");
    return jinja_int(result);
}

static jinja_value real_arithmetic(jinja *j, gk_str operation, double a, double b) {
    char sign = operation.ptr[0];
    if (b == 0 && (sign == '/' || sign == '%'))
        gk_jinja_fail(j, GK_ERR_LIMIT, "divides by zero");
    if (gk_str_is(operation, "**"))
        return jinja_float(pow(a, b));
    if (sign == '%' || gk_str_is(operation, "//")) {
        double rest = fmod(a, b);
        rest = rest == 0 ? copysign(0, b) : rest + ((rest < 0) != (b < 0) ? b : 0);
        return jinja_float(sign == '%' ? rest : round((a - rest) / b));
    }
    return jinja_float(sign == '+' ? a + b : sign == '-' ? a - b : sign == '*' ? a * b : a / b);
}

static int order_of(jinja *j, gk_str operation, jinja_value a, jinja_value b) {
    if (is_integer(a) && is_integer(b))
        return (a.number > b.number) - (a.number < b.number);
    if (jinja_is_number(a) && jinja_is_number(b))
        return (jinja_real(a) > jinja_real(b)) - (jinja_real(a) < jinja_real(b));
    if (a.kind == JINJA_STRING && b.kind == JINJA_STRING)
        return compare_text(j, a.text, b.text);
    gk_jinja_misuse(j, operation, jinja_is_number(a) || a.kind == JINJA_STRING ? b : a);
}

/* By insertion, with a binary search: the lists are short, and the limit on operations stops a long one. */
jinja_value gk_jinja_sorted(jinja *j, jinja_value list, jinja_value keys, bool reverse) {
    size_t count = list.list->count, *order = gk_jinja_alloc(j, count, sizeof *order);
    for (size_t i = 0; i < count; i++) {
        size_t low = 0, high = i;
        while (low < high) {
            size_t middle = (low + high) / 2;
            int sign = order_of(j, gk_cstr("sort"), keys.list->items[i], keys.list->items[order[middle]]);
            if (reverse ? sign > 0 : sign < 0)
                high = middle;
            else
                low = middle + 1;
        }
        gk_jinja_spend(j, 1 + (i - low) / BYTES_PER_OPERATION);
        memmove(order + low + 1, order + low, (i - low) * sizeof *order);
        order[low] = i;
    }
    jinja_value sorted = gk_jinja_list(j, count);
    for (size_t i = 0; i < count; i++)
        gk_jinja_push(j, sorted, list.list->items[order[i]]);
    return sorted;
}

static void write_as_html(jinja *j, jinja_value string) {
    static const char signs[] = "&<>\"'", *const names[] = {"&amp;", "&lt;", "&gt;", "&#34;", "&#39;"};
    for (size_t i = 0; i < string.text.len; i++) {
        const char *sign = string.markup ? NULL : memchr(signs, string.text.ptr[i], GK_COUNT(names));
        gk_jinja_write(j, sign ? gk_cstr(names[sign - signs]) : (gk_str){string.text.ptr + i, 1});
    }
}

/* Some templates add their whole output to one string, piece by piece. Growing it in place keeps the memory linear. */
static jinja_value extend(jinja *j, gk_str a, gk_str b) {
    if (a.ptr != j->sum.data || a.len != j->sum.len || a.len + b.len > j->sum.capacity) {
        j->sum.capacity = a.len + b.len + a.len / 4;
        j->sum.data = memcpy(gk_jinja_alloc(j, j->sum.capacity, 1), a.ptr, a.len);
    }
    if (b.len > 0)
        memcpy(j->sum.data + a.len, b.ptr, b.len);
    j->sum.len = a.len + b.len;
    return jinja_string((gk_str){j->sum.data, j->sum.len});
}

static jinja_value join_lists(jinja *j, const jinja_list *a, const jinja_list *b) {
    jinja_value list = gk_jinja_list(j, a->count + b->count);
    list.list->tuple = a->tuple;
    for (size_t i = 0; i < a->count + b->count; i++)
        gk_jinja_push(j, list, i < a->count ? a->items[i] : b->items[i - a->count]);
    return list;
}

jinja_value gk_jinja_binary(jinja *j, gk_str operation, jinja_value a, jinja_value b) {
    bool plus = gk_str_is(operation, "+");
    size_t start = j->out->len;
    if (gk_str_is(operation, "==") || gk_str_is(operation, "!="))
        return jinja_bool(equal(j, a, b) == gk_str_is(operation, "=="));
    if (gk_str_is(operation, "in") || gk_str_is(operation, "not in"))
        return jinja_bool(contains(j, b, a) == gk_str_is(operation, "in"));
    if (gk_str_starts(operation, "<") || gk_str_starts(operation, ">")) {
        int order = order_of(j, operation, a, b);
        return jinja_bool(order == 0 ? gk_str_ends(operation, "=") : (order < 0) == gk_str_starts(operation, "<"));
    }
    if (plus && a.kind == JINJA_STRING && b.kind == JINJA_STRING && (a.markup || b.markup)) {
        write_as_html(j, a);
        write_as_html(j, b);
        return (jinja_value){JINJA_STRING, .markup = true, .text = gk_jinja_capture(j, start).text};
    }
    if (gk_str_is(operation, "~") || (plus && a.kind == JINJA_STRING && b.kind == JINJA_STRING)) {
        if (a.kind == JINJA_STRING && b.kind == JINJA_STRING && a.text.len >= LONG_STRING_BYTES)
            return extend(j, a.text, b.text);
        gk_jinja_print(j, a);
        gk_jinja_print(j, b);
        return gk_jinja_capture(j, start);
    }
    if (plus && a.kind == JINJA_LIST && b.kind == JINJA_LIST)
        return join_lists(j, a.list, b.list);
    if (gk_str_is(operation, "*") && a.kind == JINJA_STRING && is_integer(b)) {
        for (int64_t i = 0; i < b.number && a.text.len > 0; i++)
            gk_jinja_write(j, a.text);
        return gk_jinja_capture(j, start);
    }
    if (!jinja_is_number(a) || !jinja_is_number(b))
        gk_jinja_misuse(j, operation, jinja_is_number(a) || (plus && is_sequence(a)) ? b : a);
    if (!is_integer(a) || !is_integer(b) || gk_str_is(operation, "/") || (gk_str_is(operation, "**") && b.number < 0))
        return real_arithmetic(j, operation, jinja_real(a), jinja_real(b));
    return arithmetic(j, operation, a.number, b.number);
}
