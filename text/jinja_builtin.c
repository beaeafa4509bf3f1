/* The filters, methods, functions and tests that a template may use. Many filters are also Python methods, so one
 * table serves for both. */
#include <time.h>

#include <utf8proc.h>

#include "text/jinja.h"

typedef struct {
    jinja *j;
    gk_str name;
    int use;
    jinja_value subject;
    const jinja_dict *args;
} call;

jinja_value gk_jinja_argument(jinja *j, const jinja_dict *args, size_t position, gk_str keyword) {
    if (position < args->count && args->entries[position].key.len == 0)
        return args->entries[position].value;
    const jinja_value *found = keyword.len ? gk_jinja_find(j, args, keyword) : NULL;
    return found ? *found : jinja_undefined(keyword.len ? keyword : gk_cstr("a missing argument"));
}

static jinja_value argument(const call *c, size_t position, const char *keyword) {
    return gk_jinja_argument(c->j, c->args, position, gk_cstr(keyword));
}

static bool is_given(jinja_value value) {
    return value.kind != JINJA_UNDEFINED && value.kind != JINJA_NONE;
}

static jinja_value require(const call *c, jinja_value value, jinja_kind kind) {
    if (value.kind != kind)
        gk_jinja_misuse(c->j, c->name, value);
    return value;
}

static gk_str text_argument(const call *c, size_t position, const char *keyword) {
    return require(c, argument(c, position, keyword), JINJA_STRING).text;
}

/* How many times to do something; a negative count, or none, is no limit. */
static uint64_t count_argument(const call *c, size_t position, const char *keyword) {
    jinja_value count = argument(c, position, keyword);
    return is_given(count) ? (uint64_t)require(c, count, JINJA_INT).number : UINT64_MAX;
}

/* ---- Strings */

/* A filter takes anything that can be printed, and a method only a string. */
static gk_str subject_text(const call *c) {
    if (c->subject.kind == JINJA_STRING || c->use == JINJA_AS_METHOD)
        return require(c, c->subject, JINJA_STRING).text;
    size_t start = c->j->out->len;
    gk_jinja_print(c->j, c->subject);
    return gk_jinja_capture(c->j, start).text;
}

static jinja_value to_string(const call *c) {
    return jinja_string(subject_text(c));
}

/* As Python's str.isspace. */
static bool is_space(uint32_t code_point) {
    const utf8proc_property_t *p = utf8proc_get_property((int32_t)code_point);
    return p->category == UTF8PROC_CATEGORY_ZS || p->bidi_class == UTF8PROC_BIDI_CLASS_WS ||
           p->bidi_class == UTF8PROC_BIDI_CLASS_B || p->bidi_class == UTF8PROC_BIDI_CLASS_S;
}

static jinja_value strip(const call *c) {
    gk_str text = subject_text(c), character, unused;
    bool custom = is_given(argument(c, 0, "chars"));
    gk_str chars = custom ? text_argument(c, 0, "chars") : gk_cstr("");
    size_t start = text.len, end = 0;
    gk_jinja_spend(c->j, text.len / 4);
    for (size_t at = 0; at < text.len; at += character.len) {
        uint32_t code_point;
        character = gk_jinja_char(text, at, &code_point);
        if (custom ? !gk_jinja_search(c->j, chars, character, &unused, &unused) : !is_space(code_point)) {
            start = GK_MIN(start, at);
            end = at + character.len;
        }
    }
    start = gk_str_is(c->name, "rstrip") ? 0 : start;
    end = gk_str_is(c->name, "lstrip") ? text.len : GK_MAX(start, end);
    return jinja_string((gk_str){text.ptr + start, end - start});
}

static jinja_value change_case(const call *c) {
    gk_str text = subject_text(c), character;
    size_t start = c->j->out->len;
    bool upper = !gk_str_is(c->name, "lower");
    gk_jinja_spend(c->j, text.len);
    for (size_t at = 0; at < text.len; at += character.len) {
        uint32_t old;
        character = gk_jinja_char(text, at, &old);
        int32_t new = upper ? utf8proc_toupper((int32_t)old) : utf8proc_tolower((int32_t)old);
        char bytes[4];
        gk_jinja_write(c->j, new == (int32_t)old
                                 ? character
                                 : (gk_str){bytes, (size_t)utf8proc_encode_char(new, (uint8_t *)bytes)});
        upper = gk_str_is(c->name, "upper") || (gk_str_is(c->name, "title") && (is_space(old) || old == '-'));
    }
    return gk_jinja_capture(c->j, start);
}

static jinja_value has_affix(const call *c) {
    gk_str text = subject_text(c);
    jinja_value given = argument(c, 0, "");
    jinja_value affixes = given.kind == JINJA_LIST ? given : (jinja_value){JINJA_LIST, .items = &given, .count = 1};
    for (size_t i = 0; i < affixes.count; i++) {
        gk_str affix = require(c, affixes.items[i], JINJA_STRING).text;
        if (gk_jinja_has_affix(c->j, text, affix, gk_str_is(c->name, "endswith")))
            return jinja_bool(true);
    }
    return jinja_bool(false);
}

/* The parts between the first `limit` separators. */
static jinja_value split_at(const call *c, gk_str separator, uint64_t limit) {
    gk_str text = subject_text(c);
    if (separator.len == 0)
        gk_jinja_lacks(c->j, "construct", gk_cstr("split or replace with no text to find"));
    size_t cuts = 0;
    for (gk_str rest = text, part; cuts < limit && gk_jinja_search(c->j, rest, separator, &part, &rest);)
        cuts++;
    jinja_value parts = gk_jinja_list(c->j, cuts + 1);
    for (gk_str part; parts.count < cuts && gk_jinja_search(c->j, text, separator, &part, &text);)
        parts.items[parts.count++] = jinja_string(part);
    parts.items[parts.count++] = jinja_string(text);
    return parts;
}

static jinja_value join_with(jinja *j, jinja_value list, jinja_value separator) {
    size_t start = j->out->len;
    gk_jinja_spend(j, list.count);
    for (size_t i = 0; i < list.count; i++) {
        if (i > 0)
            gk_jinja_print(j, separator);
        gk_jinja_print(j, list.items[i]);
    }
    return gk_jinja_capture(j, start);
}

static jinja_value split(const call *c) {
    gk_str separator = is_given(argument(c, 0, "sep")) ? text_argument(c, 0, "sep") : gk_cstr("");
    return split_at(c, separator, count_argument(c, 1, "maxsplit"));
}

static jinja_value replace(const call *c) {
    jinja_value parts = split_at(c, text_argument(c, 0, "old"), count_argument(c, 2, "count"));
    return join_with(c->j, parts, jinja_string(text_argument(c, 1, "new")));
}

static jinja_value join(const call *c) {
    jinja_value given = argument(c, 0, "d");
    if (c->use == JINJA_AS_METHOD)
        return join_with(c->j, gk_jinja_items(c->j, given), to_string(c));
    return join_with(c->j, gk_jinja_items(c->j, c->subject), given);
}

/* ---- Lists and dicts */

static jinja_value to_list(const call *c) {
    return gk_jinja_items(c->j, c->subject);
}

static jinja_value length(const call *c) {
    if (c->subject.kind != JINJA_STRING)
        return jinja_int((int64_t)to_list(c).count);
    int64_t count = 0;
    uint32_t code_point;
    gk_jinja_spend(c->j, c->subject.text.len / 4);
    for (size_t at = 0; at < c->subject.text.len; count++)
        at += gk_jinja_char(c->subject.text, at, &code_point).len;
    return jinja_int(count);
}

static jinja_value end_item(const call *c) {
    return gk_jinja_member(c->j, to_list(c), jinja_int(gk_str_is(c->name, "last") ? -1 : 0));
}

static jinja_value reverse(const call *c) {
    jinja_value none = {JINJA_NONE};
    return gk_jinja_slice(c->j, c->subject.kind == JINJA_STRING ? c->subject : to_list(c), none, none, jinja_int(-1));
}

static jinja_value pairs(const call *c) {
    const jinja_dict *dict = require(c, c->subject, JINJA_DICT).dict;
    jinja_value list = gk_jinja_list(c->j, dict->count);
    for (; list.count < dict->count; list.count++) {
        jinja_value pair = gk_jinja_list(c->j, 2);
        pair.items[pair.count++] = jinja_string(dict->entries[list.count].key);
        pair.items[pair.count++] = dict->entries[list.count].value;
        list.items[list.count] = pair;
    }
    return list;
}

static jinja_value get(const call *c) {
    jinja_value found = gk_jinja_member(c->j, require(c, c->subject, JINJA_DICT), argument(c, 0, ""));
    if (found.kind != JINJA_UNDEFINED)
        return found;
    return c->args->count > 1 ? argument(c, 1, "") : (jinja_value){JINJA_NONE};
}

static jinja_value or_default(const call *c) {
    bool if_false = gk_jinja_truth(argument(c, 1, "boolean"));
    bool missing = c->subject.kind == JINJA_UNDEFINED || (if_false && !gk_jinja_truth(c->subject));
    return !missing ? c->subject : c->args->count ? argument(c, 0, "default_value") : jinja_string(gk_cstr(""));
}

/* As in Jinja, the filters that use this take none, or anything else that is false, for an empty list. */
static jinja_value items_if_any(const call *c) {
    return gk_jinja_truth(c->subject) ? to_list(c) : gk_jinja_list(c->j, 0);
}

static jinja_value select_items(const call *c) {
    jinja_value all = items_if_any(c), kept = gk_jinja_list(c->j, all.count);
    size_t by_member = gk_str_ends(c->name, "attr");
    for (size_t i = 0; i < all.count; i++) {
        jinja_value value = by_member ? gk_jinja_member(c->j, all.items[i], argument(c, 0, "")) : all.items[i];
        bool passes = c->args->count > by_member
                          ? gk_jinja_test(c->j, text_argument(c, by_member, ""), value, argument(c, by_member + 1, ""))
                          : gk_jinja_truth(value);
        if (passes == gk_str_starts(c->name, "select"))
            kept.items[kept.count++] = all.items[i];
    }
    return kept;
}

static jinja_value map(const call *c) {
    jinja_value all = items_if_any(c), mapped = gk_jinja_list(c->j, all.count);
    const jinja_value *member = gk_jinja_find(c->j, c->args, gk_cstr("attribute"));
    for (; mapped.count < all.count; mapped.count++) {
        jinja_value item = all.items[mapped.count];
        mapped.items[mapped.count] =
            member ? gk_jinja_member(c->j, item, *member)
                   : gk_jinja_builtin(c->j, text_argument(c, 0, ""), JINJA_AS_FILTER, item, &(jinja_dict){0});
    }
    return mapped;
}

/* ---- Functions */

static int64_t range_argument(const call *c, size_t position) {
    int64_t number = require(c, argument(c, position, ""), JINJA_INT).number;
    if (number < INT32_MIN || number > INT32_MAX || (position == 2 && number == 0))
        gk_jinja_fail(c->j, GK_ERR_LIMIT, "has a range with a step of zero or a number past 32 bits");
    return number;
}

static jinja_value range(const call *c) {
    size_t given = c->args->count;
    int64_t start = given > 1 ? range_argument(c, 0) : 0, stop = range_argument(c, given > 1);
    int64_t step = given > 2 ? range_argument(c, 2) : 1;
    int64_t count = GK_MAX(0, (stop - start + step - (step > 0 ? 1 : -1)) / step);
    jinja_value list = gk_jinja_list(c->j, (size_t)count);
    for (int64_t i = 0; i < count; i++)
        list.items[list.count++] = jinja_int(start + i * step);
    return list;
}

static jinja_value make_namespace(const call *c) {
    jinja_value result = {JINJA_NAMESPACE, .dict = gk_jinja_dict(c->j).dict};
    for (size_t i = 0; i < c->args->count; i++)
        gk_jinja_set(c->j, result.dict, c->args->entries[i].key, c->args->entries[i].value);
    return result;
}

static jinja_value raise_exception(const call *c) {
    gk_str message = text_argument(c, 0, "message");
    gk_jinja_fail(c->j, GK_ERR_FORMAT, "refuses the conversation: %.*s", GK_STR_ARG(message));
}

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wformat-nonliteral" /* strftime takes no arguments that a format could misread. */
static jinja_value strftime_now(const call *c) {
    enum { SIZE = 256 };
    size_t start = c->j->out->len;
    gk_jinja_write(c->j, text_argument(c, 0, "format"));
    const char *format = gk_jinja_capture(c->j, start).text.ptr;
    char *text = gk_jinja_alloc(c->j, SIZE, 1);
    struct tm now = {0};
    localtime_r(&(time_t){time(NULL)}, &now);
    return jinja_string((gk_str){text, strftime(text, SIZE, format, &now)});
}
#pragma GCC diagnostic pop

/* ---- The tables */

enum { FILTER = JINJA_AS_FILTER, METHOD = JINJA_AS_METHOD, FUNCTION = JINJA_AS_FUNCTION };

typedef struct {
    const char *name;
    int uses;
    size_t max_arguments; /* Python or Jinja may take more, which are refused and not ignored. */
    jinja_value (*run)(const call *);
} builtin;

static const builtin builtins[] = {
    {"trim", FILTER, 1, strip},
    {"strip", METHOD, 1, strip},
    {"lstrip", METHOD, 1, strip},
    {"rstrip", METHOD, 1, strip},
    {"upper", FILTER | METHOD, 0, change_case},
    {"lower", FILTER | METHOD, 0, change_case},
    {"capitalize", FILTER | METHOD, 0, change_case},
    {"title", FILTER | METHOD, 0, change_case},
    {"startswith", METHOD, 1, has_affix},
    {"endswith", METHOD, 1, has_affix},
    {"split", METHOD, 2, split},
    {"replace", FILTER | METHOD, 3, replace},
    {"join", FILTER | METHOD, 1, join},
    {"string", FILTER, 0, to_string},
    {"safe", FILTER, 0, to_string},
    {"list", FILTER, 0, to_list},
    {"length", FILTER, 0, length},
    {"count", FILTER, 0, length},
    {"first", FILTER, 0, end_item},
    {"last", FILTER, 0, end_item},
    {"reverse", FILTER, 0, reverse},
    {"items", FILTER | METHOD, 0, pairs},
    {"get", METHOD, 2, get},
    {"default", FILTER, 2, or_default},
    {"select", FILTER, 2, select_items},
    {"reject", FILTER, 2, select_items},
    {"selectattr", FILTER, 3, select_items},
    {"rejectattr", FILTER, 3, select_items},
    {"map", FILTER, 1, map},
    {"range", FUNCTION, 3, range},
    {"namespace", FUNCTION, SIZE_MAX, make_namespace},
    {"raise_exception", FUNCTION, 1, raise_exception},
    {"strftime_now", FUNCTION, 1, strftime_now},
};

static const builtin *find_builtin(gk_str name, int use) {
    for (size_t i = 0; i < GK_COUNT(builtins); i++)
        if ((builtins[i].uses & use) && gk_str_is(name, builtins[i].name))
            return &builtins[i];
    return NULL;
}

bool gk_jinja_has_builtin(gk_str name, int use) {
    return find_builtin(name, use);
}

jinja_value gk_jinja_builtin(jinja *j, gk_str name, int use, jinja_value subject, const jinja_dict *args) {
    const builtin *found = find_builtin(name, use);
    if (!found)
        gk_jinja_lacks(j, use == FILTER ? "filter" : use == METHOD ? "method" : "function", name);
    if (args->count > found->max_arguments)
        gk_jinja_lacks(j, "further arguments of", name);
    return found->run(&(call){.j = j, .name = name, .use = use, .subject = subject, .args = args});
}

#define KIND(name) (1u << JINJA_##name)
#define ITERABLE (KIND(UNDEFINED) | KIND(STRING) | KIND(LIST) | KIND(DICT))

/* A test asks for a kind of value, or is an operator. */
static const struct {
    const char *name;
    unsigned kinds;
    const char *operation;
} tests[] = {
    {"defined", ~KIND(UNDEFINED)},
    {"undefined", KIND(UNDEFINED)},
    {"none", KIND(NONE)},
    {"boolean", KIND(BOOL)},
    {"integer", KIND(INT)},
    {"number", KIND(INT) | KIND(BOOL)},
    {"string", KIND(STRING)},
    {"mapping", KIND(DICT)},
    {"iterable", ITERABLE},
    {"sequence", ITERABLE},
    {"equalto", 0, "=="},
    {"eq", 0, "=="},
    {"==", 0, "=="},
    {"ne", 0, "!="},
    {"!=", 0, "!="},
    {"in", 0, "in"},
};

bool gk_jinja_test(jinja *j, gk_str name, jinja_value subject, jinja_value argument) {
    if (gk_str_is(name, "true") || gk_str_is(name, "false"))
        return subject.kind == JINJA_BOOL && subject.number == gk_str_is(name, "true");
    if (gk_str_is(name, "odd") || gk_str_is(name, "even"))
        return gk_jinja_binary(j, gk_cstr("%"), subject, jinja_int(2)).number == gk_str_is(name, "odd");
    for (size_t i = 0; i < GK_COUNT(tests); i++) {
        if (!gk_str_is(name, tests[i].name))
            continue;
        if (tests[i].operation)
            return gk_jinja_binary(j, gk_cstr(tests[i].operation), subject, argument).number;
        return tests[i].kinds >> subject.kind & 1;
    }
    gk_jinja_lacks(j, "test", name);
}
