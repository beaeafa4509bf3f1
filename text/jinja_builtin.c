/* The built-ins for strings and numbers, the functions, and the tests. */
#include <math.h>
#include <time.h>

#include <utf8proc.h>

#include "text/jinja_builtin.h"

const jinja_value *gk_jinja_argument(jinja *j, const jinja_dict *args, size_t position, gk_str keyword) {
    if (position < args->count && args->entries[position].key.text.len == 0)
        return &args->entries[position].value;
    return keyword.len ? gk_jinja_find(j, args, keyword) : NULL;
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
    return (jinja_value){JINJA_STRING, .markup = c->subject.markup || gk_str_is(c->name, "safe"),
                         .text = subject_text(c)};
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
    return (jinja_value){JINJA_STRING, .markup = c->subject.markup, .text = {text.ptr + start, end - start}};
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
    jinja_list affixes = given.kind == JINJA_LIST ? *given.list : (jinja_list){.items = &given, .count = 1};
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
    for (gk_str part; parts.list->count < cuts && gk_jinja_search(c->j, text, separator, &part, &text);)
        parts.list->items[parts.list->count++] = jinja_string(part);
    parts.list->items[parts.list->count++] = jinja_string(text);
    return parts;
}

static jinja_value join_with(jinja *j, jinja_value list, jinja_value separator) {
    size_t start = j->out->len;
    gk_jinja_spend(j, list.list->count);
    for (size_t i = 0; i < list.list->count; i++) {
        if (i > 0)
            gk_jinja_print(j, separator);
        gk_jinja_print(j, list.list->items[i]);
    }
    return gk_jinja_capture(j, start);
}

/* The end of the run that starts at `at`: of white space, or of anything else. */
static size_t run_end(gk_str text, size_t at, bool of_space) {
    for (uint32_t code_point; at < text.len;) {
        size_t len = gk_jinja_char(text, at, &code_point).len;
        if (is_space(code_point) != of_space)
            break;
        at += len;
    }
    return at;
}

static jinja_value split(const call *c) {
    uint64_t limit = count_argument(c, 1, "maxsplit");
    if (is_given(argument(c, 0, "sep")))
        return split_at(c, text_argument(c, 0, "sep"), limit);
    gk_str text = subject_text(c);
    jinja_value words = gk_jinja_list(c->j, 0);
    gk_jinja_spend(c->j, text.len / 4);
    for (size_t at, end = 0; (at = run_end(text, end, true)) < text.len;) {
        end = words.list->count < limit ? run_end(text, at, false) : text.len;
        gk_jinja_push(c->j, words, jinja_string((gk_str){text.ptr + at, end - at}));
    }
    return words;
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

/* Only fields that are empty or a name or a position. */
static jinja_value format(const call *c) {
    gk_str rest = subject_text(c), field;
    size_t start = c->j->out->len, next = 0;
    gk_jinja_spend(c->j, rest.len / 4);
    while (rest.len > 0) {
        size_t len = 1 + (gk_str_starts(rest, "{{") || gk_str_starts(rest, "}}"));
        if (len == 2 || *rest.ptr != '{' ||
            !gk_jinja_search(c->j, (gk_str){rest.ptr + 1, rest.len - 1}, gk_cstr("}"), &field, &rest)) {
            gk_jinja_write(c->j, (gk_str){rest.ptr, 1});
            rest = (gk_str){rest.ptr + len, rest.len - len};
            continue;
        }
        bool digit = field.len == 1 && *field.ptr >= '0' && *field.ptr <= '9';
        const jinja_value *value = gk_jinja_argument(c->j, c->args,
                                                     !field.len ? next++
                                                     : digit    ? (size_t)(*field.ptr - '0')
                                                                : SIZE_MAX,
                                                     field);
        if (!value)
            gk_jinja_lacks(c->j, "format field", field);
        gk_jinja_print(c->j, *value);
    }
    return gk_jinja_capture(c->j, start);
}

/* An indent is a string, or a number of spaces. */
static gk_str indent_argument(const call *c, size_t position, const char *keyword, gk_str fallback) {
    jinja_value given = argument(c, position, keyword);
    if (!is_given(given) || given.kind == JINJA_STRING)
        return is_given(given) ? given.text : fallback;
    return gk_jinja_binary(c->j, gk_cstr("*"), jinja_string(gk_cstr(" ")), given).text;
}

/* The bytes of the line end at `at`, as Python's splitlines knows them, or 0. */
static size_t line_end(gk_str text, size_t at) {
    uint32_t c, next = 0;
    size_t len = gk_jinja_char(text, at, &c).len,
           more = at + len < text.len ? gk_jinja_char(text, at + len, &next).len : 0;
    bool ends = (c >= '\n' && c <= '\r') || (c >= 0x1c && c <= 0x1e) || c == 0x85 || c == 0x2028 || c == 0x2029;
    return !ends ? 0 : c == '\r' && next == '\n' ? len + more : len;
}

static jinja_value indent(const call *c) {
    gk_str text = require(c, c->subject, JINJA_STRING).text, margin = indent_argument(c, 0, "width", gk_cstr("    "));
    bool blank = flag_argument(c, 2, "blank");
    size_t start = c->j->out->len;
    gk_jinja_spend(c->j, text.len / 4);
    if (flag_argument(c, 1, "first"))
        gk_jinja_write(c->j, margin);
    for (size_t at = 0, len; at < text.len; at += GK_MAX(len, 1)) {
        len = line_end(text, at);
        gk_jinja_write(c->j, len ? gk_cstr("\n") : (gk_str){text.ptr + at, 1});
        if (len && (blank || (at + len < text.len && !line_end(text, at + len))))
            gk_jinja_write(c->j, margin);
    }
    return gk_jinja_capture(c->j, start);
}

/* transformers' own filter, which is json.dumps with these arguments. */
static jinja_value to_json(const call *c) {
    jinja_json_style style = {.ensure_ascii = flag_argument(c, 0, "ensure_ascii"),
                              .indent = indent_argument(c, 1, "indent", (gk_str){0}),
                              .colon = gk_cstr(": "),
                              .sort_keys = flag_argument(c, 3, "sort_keys")};
    style.comma = gk_cstr(style.indent.ptr ? "," : ", ");
    jinja_value separators = argument(c, 2, "separators");
    if (is_given(separators)) {
        style.comma = require(c, gk_jinja_member(c->j, separators, jinja_int(0), false), JINJA_STRING).text;
        style.colon = require(c, gk_jinja_member(c->j, separators, jinja_int(1), false), JINJA_STRING).text;
    }
    size_t start = c->j->out->len;
    gk_jinja_print_json(c->j, c->subject, &style);
    return gk_jinja_capture(c->j, start);
}

static jinja_value from_json(const call *c) {
    return gk_jinja_read_json(c->j, require(c, c->subject, JINJA_STRING).text);
}

static jinja_value or_default(const call *c) {
    bool missing =
        c->subject.kind == JINJA_UNDEFINED || (flag_argument(c, 1, "boolean") && !gk_jinja_truth(c->subject));
    return !missing ? c->subject : c->args->count ? argument(c, 0, "default_value") : jinja_string(gk_cstr(""));
}

/* ---- Numbers */

/* Undefined if the string is no number. */
static jinja_value number_in(jinja *j, gk_str text) {
    text = gk_str_trim(gk_jinja_unquote(j, text));
    const char *at = text.ptr + (*text.ptr == '-' || *text.ptr == '+');
    if (!strspn(at + (*at == '.'), "0123456789"))
        return jinja_undefined(text);
    jinja_value number = gk_jinja_read_number(j, &at);
    if (number.kind == JINJA_UNDEFINED)
        gk_jinja_fail(j, GK_ERR_LIMIT, "makes a number past 64 bits");
    if (at + (*at == '.' && number.kind == JINJA_INT) != text.ptr + text.len)
        return jinja_undefined(text);
    return gk_jinja_binary(j, gk_cstr("*"), number, jinja_int(*text.ptr == '-' ? -1 : 1));
}

static jinja_value to_number(const call *c) {
    bool whole = gk_str_is(c->name, "int");
    if (c->subject.kind == JINJA_UNDEFINED)
        gk_jinja_misuse(c->j, c->name, c->subject);
    jinja_value number = c->subject.kind == JINJA_STRING ? number_in(c->j, c->subject.text) : c->subject;
    if (!jinja_is_number(number))
        return c->args->count ? argument(c, 0, "default") : whole ? jinja_int(0) : jinja_float(0);
    if (!whole)
        return jinja_float(jinja_real(number));
    if (number.kind == JINJA_FLOAT && !(fabs(number.real) < 0x1p63))
        gk_jinja_fail(c->j, GK_ERR_LIMIT, "makes a number past 64 bits");
    return jinja_int(number.kind == JINJA_FLOAT ? (int64_t)number.real : number.number);
}

static jinja_value absolute(const call *c) {
    if (!jinja_is_number(c->subject))
        gk_jinja_misuse(c->j, c->name, c->subject);
    return gk_jinja_binary(c->j, gk_cstr("*"), c->subject, jinja_int(signbit(jinja_real(c->subject)) ? -1 : 1));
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
        list.list->items[list.list->count++] = jinja_int(start + i * step);
    return list;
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

static const builtin builtins[] = {
    {"trim", FILTER, 1, "chars ", strip},
    {"strip", METHOD, 1, "", strip},
    {"lstrip", METHOD, 1, "", strip},
    {"rstrip", METHOD, 1, "", strip},
    {"upper", FILTER | METHOD, 0, "", change_case},
    {"lower", FILTER | METHOD, 0, "", change_case},
    {"capitalize", FILTER | METHOD, 0, "", change_case},
    {"title", FILTER | METHOD, 0, "", change_case},
    {"startswith", METHOD, 1, "", has_affix},
    {"endswith", METHOD, 1, "", has_affix},
    {"split", METHOD, 2, "sep maxsplit ", split},
    {"replace", FILTER | METHOD, 3, "old new count ", replace},
    {"join", FILTER | METHOD, 1, "d ", join},
    {"format", METHOD, SIZE_MAX, NULL, format},
    {"indent", FILTER, 3, "width first blank ", indent},
    {"string", FILTER, 0, "", to_string},
    {"safe", FILTER, 0, "", to_string},
    {"tojson", FILTER, 4, "ensure_ascii indent separators sort_keys ", to_json},
    {"from_json", FILTER, 0, "", from_json},
    {"default", FILTER, 2, "default_value boolean ", or_default},
    {"int", FILTER, 1, "default ", to_number},
    {"float", FILTER, 1, "default ", to_number},
    {"abs", FILTER, 0, "", absolute},
    {"range", FUNCTION, 3, "", range},
    {"raise_exception", FUNCTION, 1, "message ", raise_exception},
    {"strftime_now", FUNCTION, 1, "format ", strftime_now},
    {NULL},
};

static const builtin *find_builtin(gk_str name, int use) {
    const builtin *tables[] = {builtins, gk_jinja_list_builtins};
    for (size_t i = 0; i < GK_COUNT(tables); i++)
        for (const builtin *row = tables[i]; row->name; row++)
            if ((row->uses & use) && gk_str_is(name, row->name))
                return row;
    return NULL;
}

static bool takes_arguments(const builtin *row, const jinja_dict *args) {
    for (size_t i = 0; row->keywords && i < args->count; i++) {
        gk_str keyword = args->entries[i].key.text;
        const char *at = row->keywords;
        while (*at && !gk_str_equal(keyword, (gk_str){at, strcspn(at, " ")}))
            at += strcspn(at, " ") + 1;
        if (keyword.len > 0 && !*at)
            return false;
    }
    return args->count <= row->max_arguments;
}

bool gk_jinja_has_builtin(gk_str name, int use) {
    return find_builtin(name, use);
}

jinja_value gk_jinja_builtin(jinja *j, gk_str name, int use, jinja_value subject, const jinja_dict *args) {
    const builtin *found = find_builtin(name, use);
    if (!found)
        gk_jinja_lacks(j, use == FILTER ? "filter" : use == METHOD ? "method" : "function", name);
    if (!takes_arguments(found, args))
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
    {"float", KIND(FLOAT)},
    {"number", KIND(INT) | KIND(BOOL) | KIND(FLOAT)},
    {"string", KIND(STRING)},
    {"mapping", KIND(DICT)},
    {"iterable", ITERABLE},
    {"sequence", ITERABLE},
    {"equalto", 0, "=="},
    {"eq", 0, "=="},
    {"==", 0, "=="},
    {"ne", 0, "!="},
    {"!=", 0, "!="},
    {"lt", 0, "<"},
    {"le", 0, "<="},
    {"gt", 0, ">"},
    {"ge", 0, ">="},
    {"in", 0, "in"},
};

bool gk_jinja_test(jinja *j, gk_str name, jinja_value subject, jinja_value argument) {
    if (gk_str_is(name, "true") || gk_str_is(name, "false"))
        return subject.kind == JINJA_BOOL && subject.number == gk_str_is(name, "true");
    if (gk_str_is(name, "odd") || gk_str_is(name, "even"))
        return jinja_real(gk_jinja_binary(j, gk_cstr("%"), subject, jinja_int(2))) == gk_str_is(name, "odd");
    if (gk_str_is(name, "sameas") && (argument.kind == JINJA_BOOL || argument.kind == JINJA_NONE))
        return subject.kind == argument.kind && gk_jinja_truth(subject) == gk_jinja_truth(argument);
    for (size_t i = 0; i < GK_COUNT(tests); i++) {
        if (!gk_str_is(name, tests[i].name))
            continue;
        if (tests[i].operation)
            return gk_jinja_binary(j, gk_cstr(tests[i].operation), subject, argument).number;
        return tests[i].kinds >> subject.kind & 1;
    }
    gk_jinja_lacks(j, "test", name);
}
