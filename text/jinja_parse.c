/* A template's text to a tree, by recursive descent with no separate lexer. The source is copied to end in a NUL, so
 * looking ahead is always safe. */
#include <ctype.h>
#include <stdlib.h>

#include <utf8proc.h>

#include "text/jinja.h"

#define SPACES " \t\n\v\f\r"

typedef struct {
    jinja *j;
    const char *start, *at;
    const char *counted; /* Line breaks before this are in j->line. */
    gk_str ender;        /* The tag that ended the last run of statements; empty at the end of the source. */
} parser;

static void count_lines(parser *p) {
    for (; p->counted < p->at; p->counted++)
        p->j->line += *p->counted == '\n';
}

static jinja_node *node(parser *p, jinja_node contents) {
    count_lines(p);
    contents.line = p->j->line;
    return memcpy(gk_jinja_alloc(p->j, 1, sizeof contents), &contents, sizeof contents);
}

_Noreturn static void expected(parser *p, const char *what) {
    count_lines(p);
    if (!*p->at)
        gk_jinja_fail(p->j, GK_ERR_FORMAT, "ends where it needs %s", what);
    gk_jinja_fail(p->j, GK_ERR_FORMAT, "needs %s before '%.20s'", what, p->at);
}

/* ---- Words and signs */

static bool is_word_char(char c) {
    return c > 0 && c < 0x7f && (isalnum(c) || c == '_');
}

static bool looking_at(parser *p, const char *text) {
    size_t len = strlen(text);
    p->at += strspn(p->at, SPACES);
    return strncmp(p->at, text, len) == 0 && !(is_word_char(text[0]) && is_word_char(p->at[len]));
}

static bool at_tag_end(parser *p) {
    return looking_at(p, "%}") || looking_at(p, "-%}") || looking_at(p, "+%}") || looking_at(p, "-}}");
}

static bool accept(parser *p, const char *text) {
    bool found = looking_at(p, text);
    p->at += found ? strlen(text) : 0;
    return found;
}

static void expect(parser *p, const char *text) {
    if (!accept(p, text))
        expected(p, text);
}

static gk_str word(parser *p) {
    p->at += strspn(p->at, SPACES);
    const char *start = p->at;
    while (is_word_char(*p->at))
        p->at++;
    return (gk_str){start, (size_t)(p->at - start)};
}

static gk_str name(parser *p) {
    gk_str text = word(p);
    if (text.len == 0)
        expected(p, "a name");
    return text;
}

/* ---- Literals */

/* Reads what follows a backslash. */
static void write_escape(parser *p) {
    static const char names[] = "ntrabfv0\\'\"", values[] = "\n\t\r\a\b\f\v\0\\'\"";
    char kind = *p->at++, digits[9] = {0};
    const char *simple = strchr(names, kind);
    size_t count = kind == 'x' ? 2 : kind == 'u' ? 4 : kind == 'U' ? 8 : 0;
    if (kind == 'N' || (kind >= '0' && kind <= '7' && (!simple || (*p->at >= '0' && *p->at <= '7'))))
        gk_jinja_lacks(p->j, "escape", (gk_str){p->at - 2, 2});
    if (simple) {
        gk_jinja_write(p->j, (gk_str){&values[simple - names], 1});
    } else if (count > 0) {
        strncpy(digits, p->at, count);
        long code_point = strtol(digits, NULL, 16);
        if (strspn(digits, "0123456789abcdefABCDEF") != count || code_point > 0x10ffff)
            expected(p, "a character's hexadecimal code");
        p->at += count;
        gk_jinja_write(p->j, (gk_str){digits, (size_t)utf8proc_encode_char((int32_t)code_point, (uint8_t *)digits)});
    } else if (kind != '\n') {
        gk_jinja_write(p->j, (gk_str){p->at - 2, 2});
    }
}

/* Strings that follow one another are joined. */
static jinja_node *string(parser *p) {
    size_t start = p->j->out->len;
    while (accept(p, "'") || accept(p, "\"")) {
        for (char quote = p->at[-1]; *p->at != quote;) {
            if (!*p->at)
                expected(p, "a closing quote");
            if (*p->at++ == '\\' && *p->at)
                write_escape(p);
            else
                gk_jinja_write(p->j, (gk_str){p->at - 1, 1});
        }
        p->at++;
    }
    return node(p, (jinja_node){.kind = NODE_TEXT, .text = gk_jinja_capture(p->j, start).text});
}

static jinja_node *number(parser *p) {
    jinja_value value = gk_jinja_read_number(p->j, &p->at);
    if (value.kind == JINJA_UNDEFINED)
        return node(p, (jinja_node){.kind = NODE_UNSUPPORTED, .text = gk_cstr("huge number")});
    return node(p, value.kind == JINJA_FLOAT ? (jinja_node){.kind = NODE_FLOAT, .real = value.real}
                                             : (jinja_node){.kind = NODE_NUMBER, .number = value.number});
}

/* As in pair.0.1, where the second dot begins no fraction. */
static jinja_node *index_after_dot(parser *p) {
    char *end;
    int64_t index = strtoll(p->at, &end, 10);
    p->at = end;
    return node(p, (jinja_node){.kind = NODE_NUMBER, .number = index});
}

/* ---- Expressions */

static jinja_node *expression(parser *p);

/* Items up to `close`. In a call they may have keywords, and in a dict they are pairs. */
static jinja_node *items(parser *p, const char *close) {
    jinja_node *first = NULL, **link = &first;
    while (!accept(p, close)) {
        const char *start = p->at;
        gk_str keyword = word(p);
        if (*close != ')' || looking_at(p, "==") || !accept(p, "=")) {
            keyword.len = 0;
            p->at = start;
        }
        *link = expression(p);
        (*link)->keyword = keyword;
        link = &(*link)->next;
        if (*close == '}') {
            expect(p, ":");
            *link = expression(p);
            link = &(*link)->next;
        }
        if (!accept(p, ",") && !looking_at(p, close))
            expected(p, close);
    }
    return first;
}

static jinja_node *primary(parser *p) {
    if (looking_at(p, "'") || looking_at(p, "\""))
        return string(p);
    if (isdigit((uint8_t)*p->at))
        return number(p);
    if (is_word_char(*p->at))
        return node(p, (jinja_node){.kind = NODE_NAME, .text = name(p)});
    if (accept(p, "["))
        return node(p, (jinja_node){.kind = NODE_LIST, .a = items(p, "]")});
    if (accept(p, "{"))
        return node(p, (jinja_node){.kind = NODE_DICT, .a = items(p, "}")});
    if (!accept(p, "("))
        expected(p, "a value");
    jinja_node *first = looking_at(p, ")") ? NULL : expression(p);
    if (first && accept(p, ",")) {
        first->next = items(p, ")");
        return node(p, (jinja_node){.kind = NODE_LIST, .number = 1, .a = first});
    }
    expect(p, ")");
    return first ? first : node(p, (jinja_node){.kind = NODE_LIST, .number = 1});
}

static jinja_node *subscript(parser *p, jinja_node *value) {
    jinja_node *parts[3] = {NULL};
    size_t count = 0;
    do
        parts[count++] = looking_at(p, ":") || looking_at(p, "]") ? NULL : expression(p);
    while (count < 3 && accept(p, ":"));
    if (count == 1 && !parts[0])
        expected(p, "an index");
    expect(p, "]");
    return node(
        p, (jinja_node){
               .kind = count == 1 ? NODE_MEMBER : NODE_SLICE, .a = value, .b = parts[0], .c = parts[1], .d = parts[2]});
}

static jinja_node *postfix(parser *p) {
    for (jinja_node *value = primary(p);;) {
        if (accept(p, ".")) {
            jinja_node *key = isdigit((uint8_t)*p->at) ? index_after_dot(p)
                                                       : node(p, (jinja_node){.kind = NODE_TEXT, .text = name(p)});
            value = node(p, (jinja_node){.kind = NODE_MEMBER, .text = key->text, .a = value, .b = key});
        } else if (accept(p, "[")) {
            value = subscript(p, value);
        } else if (accept(p, "(")) {
            value = node(p, (jinja_node){.kind = NODE_CALL, .a = value, .b = items(p, ")")});
        } else {
            return value;
        }
    }
}

static jinja_node *test(parser *p, jinja_node *value) {
    bool negated = accept(p, "not");
    jinja_node *result = node(p, (jinja_node){.kind = NODE_TEST, .text = name(p), .a = value});
    bool keyword = looking_at(p, "and") || looking_at(p, "or") || looking_at(p, "if") || looking_at(p, "else");
    if (accept(p, "("))
        result->b = items(p, ")");
    else if (!keyword && *p->at && (is_word_char(*p->at) || strchr("'\"[", *p->at)))
        result->b = postfix(p);
    return negated ? node(p, (jinja_node){.kind = NODE_NOT, .a = result}) : result;
}

static jinja_node *filter(parser *p, jinja_node *value) {
    jinja_node *result = node(p, (jinja_node){.kind = NODE_FILTER, .text = name(p), .a = value});
    result->b = accept(p, "(") ? items(p, ")") : NULL;
    return result;
}

static jinja_node *filtered(parser *p, jinja_node *value) {
    for (;;) {
        if (accept(p, "|")) {
            value = filter(p, value);
        } else if (accept(p, "is")) {
            value = test(p, value);
        } else {
            return value;
        }
    }
}

static jinja_node *signed_value(parser *p) {
    if (at_tag_end(p) || !(accept(p, "-") || accept(p, "+")))
        return postfix(p);
    jinja_node *result = node(
        p, (jinja_node){.kind = NODE_BINARY, .text = {p->at - 1, 1}, .a = node(p, (jinja_node){.kind = NODE_NUMBER})});
    result->b = postfix(p);
    return result;
}

enum { LEVEL_NOT = 2, LEVEL_COMPARE = 3 };

/* Loosest first. Within a level, a sign comes before any that it starts with. */
static const char *const operators[][9] = {
    {"or"}, {"and"}, {NULL}, {"==", "!=", "<=", ">=", "<", ">", "in", "not"}, {"+", "-"}, {"~"}, {"//", "/", "*", "%"},
    {"**"},
};

/* Empty if none of this level comes next. */
static gk_str binary_operator(parser *p, size_t level) {
    for (const char *const *sign = operators[level]; *sign && !at_tag_end(p); sign++) {
        if (!accept(p, *sign))
            continue;
        if (strcmp(*sign, "not") != 0)
            return gk_cstr(*sign);
        expect(p, "in");
        return gk_cstr("not in");
    }
    return gk_cstr("");
}

static jinja_node *binary(parser *p, size_t level) {
    if (level == GK_COUNT(operators))
        return filtered(p, signed_value(p));
    if (level == LEVEL_NOT && accept(p, "not")) {
        gk_jinja_enter(p->j);
        jinja_node *negation = node(p, (jinja_node){.kind = NODE_NOT, .a = binary(p, level)});
        p->j->depth--;
        return negation;
    }
    jinja_node *left = binary(p, level + 1);
    gk_str sign;
    for (int count = 0; (sign = binary_operator(p, level)).len > 0; count++) {
        left = node(p, (jinja_node){.kind = NODE_BINARY, .text = sign, .a = left, .b = binary(p, level + 1)});
        if (level == LEVEL_COMPARE && count > 0)
            left = node(p, (jinja_node){.kind = NODE_UNSUPPORTED, .text = gk_cstr("chained comparison")});
    }
    return left;
}

static jinja_node *expression(parser *p) {
    gk_jinja_enter(p->j);
    jinja_node *value = binary(p, 0);
    while (accept(p, "if")) {
        value = node(p, (jinja_node){.kind = NODE_CHOICE, .a = binary(p, 0), .b = value});
        value->c = accept(p, "else") ? expression(p) : NULL;
    }
    p->j->depth--;
    return value;
}

/* ---- Text and tags */

/* After a tag's closing `mark`: - takes all white space with it, + takes none, and a block takes one line break. */
static void trim_after(parser *p, char mark, bool block) {
    if (mark == '-')
        p->at += strspn(p->at, SPACES);
    else if (block && mark != '+' && *p->at == '\n')
        p->at++;
}

static void close_tag(parser *p, const char *close) {
    char mark = accept(p, "-") ? '-' : accept(p, "+") ? '+' : 0;
    expect(p, close);
    trim_after(p, mark, *close == '%');
}

static void skip_comment(parser *p) {
    const char *end = strstr(p->at, "#}");
    if (!end)
        expected(p, "an end to the comment");
    char mark = end > p->at ? end[-1] : 0;
    p->at = end + 2;
    trim_after(p, mark, true);
}

/* Reads the text up to the next tag, and that tag's opening. *kind is '{', '%' or '#', or 0 at the end. */
static gk_str text_before_tag(parser *p, char *kind) {
    const char *start = p->at;
    while (*p->at && !(p->at[0] == '{' && p->at[1] && strchr("{%#", p->at[1])))
        p->at++;
    const char *end = p->at, *trimmed = end;
    *kind = *p->at ? p->at[1] : 0;
    if (!*kind)
        return (gk_str){start, (size_t)(end - start)};
    char mark = p->at[2];
    p->at += 2 + (mark == '-' || mark == '+');
    while (trimmed > start && strchr(SPACES, trimmed[-1]) && (mark == '-' || trimmed[-1] != '\n'))
        trimmed--;
    bool indents_block = *kind != '{' && mark != '+' && (trimmed == p->start || trimmed[-1] == '\n');
    return (gk_str){start, (size_t)((mark == '-' || indents_block ? trimmed : end) - start)};
}

static jinja_node *statements(parser *p);

/* Closes the tag that is open, and reads the statements up to the name of the next one that ends them. */
static jinja_node *body(parser *p) {
    close_tag(p, "%}");
    return statements(p);
}

static void end_with(parser *p, const char *ender) {
    if (!gk_str_is(p->ender, ender)) {
        p->at -= p->ender.len;
        expected(p, ender);
    }
    close_tag(p, "%}");
}

/* A name, a namespace's attribute, or several names. */
static jinja_node *target(parser *p) {
    jinja_node *first = postfix(p), *last = first;
    while (accept(p, ","))
        last = last->next = postfix(p);
    return first == last ? first : node(p, (jinja_node){.kind = NODE_LIST, .a = first});
}

static jinja_node *if_statement(parser *p) {
    gk_jinja_enter(p->j);
    jinja_node *result = node(p, (jinja_node){.kind = NODE_IF, .a = expression(p)});
    result->b = body(p);
    if (gk_str_is(p->ender, "elif")) {
        result->c = if_statement(p);
    } else {
        result->c = gk_str_is(p->ender, "else") ? body(p) : NULL;
        end_with(p, "endif");
    }
    p->j->depth--;
    return result;
}

static jinja_node *for_statement(parser *p) {
    jinja_node *result = node(p, (jinja_node){.kind = NODE_FOR, .a = target(p)});
    expect(p, "in");
    result->b = binary(p, 0);
    result->c = accept(p, "if") ? expression(p) : NULL;
    result->d = body(p);
    result->e = gk_str_is(p->ender, "else") ? body(p) : NULL;
    end_with(p, "endfor");
    return result;
}

static jinja_node *captured_body(parser *p, const char *ender) {
    jinja_node *result = node(p, (jinja_node){.kind = NODE_CAPTURE, .a = body(p)});
    end_with(p, ender);
    return result;
}

/* A block, and the filters that its tag names. With `bare`, no bar comes before the first. */
static jinja_node *filtered_body(parser *p, bool bare, const char *ender) {
    jinja_node *block = node(p, (jinja_node){0}), *result = filtered(p, bare ? filter(p, block) : block);
    *block = *captured_body(p, ender);
    return result;
}

static jinja_node *set_statement(parser *p) {
    jinja_node *result = node(p, (jinja_node){.kind = NODE_SET, .a = target(p)});
    if (accept(p, "=")) {
        result->b = expression(p);
        close_tag(p, "%}");
    } else {
        result->b = filtered_body(p, false, "endset");
    }
    return result;
}

static jinja_node *macro_statement(parser *p) {
    jinja_node *result = node(p, (jinja_node){.kind = NODE_MACRO, .text = name(p)});
    expect(p, "(");
    result->a = items(p, ")");
    result->b = captured_body(p, "endmacro");
    return result;
}

static jinja_node *statement(parser *p, gk_str tag) {
    if (gk_str_is(tag, "if"))
        return if_statement(p);
    if (gk_str_is(tag, "for"))
        return for_statement(p);
    if (gk_str_is(tag, "set"))
        return set_statement(p);
    if (gk_str_is(tag, "macro"))
        return macro_statement(p);
    if (gk_str_is(tag, "filter"))
        return node(p, (jinja_node){.kind = NODE_PRINT, .a = filtered_body(p, true, "endfilter")});
    if (gk_str_is(tag, "generation")) /* Marks the assistant's words for training. */
        return node(p, (jinja_node){.kind = NODE_PRINT, .a = captured_body(p, "endgeneration")});
    jinja_node *jump = node(p, (jinja_node){.kind = gk_str_is(tag, "break") ? NODE_BREAK : NODE_CONTINUE});
    if (!gk_str_is(tag, "break") && !gk_str_is(tag, "continue"))
        gk_jinja_lacks(p->j, "tag", tag);
    close_tag(p, "%}");
    return jump;
}

/* The statement that a tag makes; NULL for a comment, and for a tag that ends the run, which sets p->ender. */
static jinja_node *tag(parser *p, char kind) {
    if (kind == '#') {
        skip_comment(p);
        return NULL;
    }
    if (kind == '{') {
        jinja_node *print = node(p, (jinja_node){.kind = NODE_PRINT, .a = expression(p)});
        close_tag(p, "}}");
        return print;
    }
    gk_str first = name(p);
    bool ends = gk_str_starts(first, "end") || gk_str_is(first, "else") || gk_str_is(first, "elif");
    jinja_node *result = ends ? NULL : statement(p, first);
    p->ender = ends ? first : gk_cstr("");
    return result;
}

static jinja_node *statements(parser *p) {
    gk_jinja_enter(p->j);
    jinja_node *first = NULL, **link = &first;
    p->ender = gk_cstr("");
    for (char kind = 1; kind && p->ender.len == 0;) {
        gk_str text = text_before_tag(p, &kind);
        if (text.len > 0) {
            *link =
                node(p, (jinja_node){.kind = NODE_PRINT, .a = node(p, (jinja_node){.kind = NODE_TEXT, .text = text})});
            link = &(*link)->next;
        }
        if (kind && (*link = tag(p, kind)))
            link = &(*link)->next;
    }
    p->j->depth--;
    return first;
}

const jinja_node *gk_jinja_parse(jinja *j, gk_str source) {
    /* Jinja reads every kind of line end as LF, and drops the last. */
    char *text = gk_jinja_alloc(j, source.len + 1, 1);
    size_t len = 0;
    for (size_t i = 0; i < source.len; i++)
        if (source.ptr[i] != '\n' || i == 0 || source.ptr[i - 1] != '\r')
            text[len++] = source.ptr[i] == '\r' ? '\n' : source.ptr[i];
    if (strlen(text) != len)
        gk_jinja_fail(j, GK_ERR_FORMAT, "or a later one holds a NUL byte");
    if (len > 0 && text[len - 1] == '\n')
        text[len - 1] = 0;

    parser p = {.j = j, .start = text, .at = text, .counted = text};
    const jinja_node *tree = statements(&p);
    count_lines(&p);
    if (p.ender.len > 0)
        gk_jinja_fail(j, GK_ERR_FORMAT, "has '%.*s' with nothing open", GK_STR_ARG(p.ender));
    return tree;
}
