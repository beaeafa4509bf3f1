/* Reading GBNF. docs/grammar.md describes it. */
#include <stdlib.h>

#include "text/grammar.h"

#define DIGITS "0123456789"
#define NAME_CHARS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ-_" DIGITS

typedef struct {
    gk_grammar_builder *b;
    const gk_tokenizer *tokenizer;
    gk_str text;
    const char *at;
    gk_strmap *rules, defined;
    gk_buf ranges;
    int32_t any_char;
    int depth;
} parser;

static void fail_at(parser *p, gk_status status, const char *problem) {
    if (!gk_grammar_ok(p->b))
        return;
    size_t line = 1;
    for (const char *c = p->text.ptr; c < p->at; c++)
        line += *c == '\n';
    gk_str rest = {p->at, GK_MIN(strcspn(p->at, "\r\n"), 24)};
    gk_grammar_fail(p->b, status, "line %zu of the grammar, at %s%.*s%s: %s", line, rest.len ? "'" : "its end",
                    GK_STR_ARG(rest), rest.len ? "'" : "", problem);
}

static bool take(parser *p, const char *word) {
    bool found = strncmp(p->at, word, strlen(word)) == 0;
    p->at += found ? strlen(word) : 0;
    return found;
}

static void expect(parser *p, const char *word, const char *problem) {
    if (!take(p, word))
        fail_at(p, GK_ERR_FORMAT, problem);
}

static void skip_space(parser *p, bool lines) {
    for (p->at += strspn(p->at, lines ? " \t\r\n" : " \t"); *p->at == '#';) {
        p->at += strcspn(p->at, "\r\n");
        p->at += lines ? strspn(p->at, " \t\r\n") : 0;
    }
}

static gk_str take_name(parser *p) {
    gk_str name = {p->at, strspn(p->at, NAME_CHARS)};
    p->at += name.len;
    return name;
}

static int32_t take_number(parser *p, int32_t most, const char *too_large) {
    size_t len = strspn(p->at, DIGITS);
    long long number = len ? strtoll(p->at, NULL, 10) : 0;
    if (len == 0 || number > most)
        fail_at(p, len ? GK_ERR_LIMIT : GK_ERR_FORMAT, len ? too_large : "put a number here");
    p->at += len;
    return (int32_t)GK_MIN(number, most);
}

static int32_t rule_named(parser *p, gk_str name) {
    int32_t rule = gk_strmap_get(p->rules, name);
    if (rule < 0) {
        rule = gk_rule_declare(p->b, name);
        p->b->arena.failed |= !gk_strmap_put(p->rules, name, rule);
    }
    return rule;
}

static uint32_t take_escape(parser *p) {
    static const char names[] = "nrt\\\"[]-^'/", meanings[] = "\n\r\t\\\"[]-^'/";
    const char *named = p->at[1] ? strchr(names, p->at[1]) : NULL;
    size_t len = p->at[1] == 'x' ? 2 : p->at[1] == 'u' ? 4 : p->at[1] == 'U' ? 8 : 0;
    char hex[9] = {0};
    if (len > 0 && strnlen(p->at + 2, len) == len)
        memcpy(hex, p->at + 2, len);
    unsigned long code = named ? (uint8_t)meanings[named - names] : strtoul(hex, NULL, 16);
    if (named || (len > 0 && strspn(hex, DIGITS "abcdefABCDEF") == len && code <= GK_LAST_CHAR)) {
        p->at += 2 + len;
        return (uint32_t)code;
    }
    fail_at(p, GK_ERR_FORMAT, "this escape names no character; double the backslash to mean a backslash");
    return 0;
}

static uint32_t take_char(parser *p) {
    uint32_t code = 0;
    if (*p->at == '\\')
        return take_escape(p);
    if (*p->at)
        p->at += gk_utf8_decode((gk_str){p->at, strnlen(p->at, 4)}, &code);
    else
        fail_at(p, GK_ERR_FORMAT, "a quote or a bracket is still open; close it");
    return code;
}

static gk_phrase read_literal(parser *p) {
    gk_phrase all = gk_phrase_empty(p->b);
    while (gk_grammar_ok(p->b) && !take(p, "\"")) {
        uint32_t code = take_char(p);
        all = gk_phrase_then(p->b, all, gk_phrase_chars(p->b, &(gk_char_range){code, code}, 1, false));
    }
    return all;
}

static gk_phrase read_class(parser *p) {
    bool negated = take(p, "^");
    for (p->ranges.len = 0; gk_grammar_ok(p->b) && !take(p, "]");) {
        gk_char_range range;
        range.low = range.high = take_char(p);
        if (p->at[0] == '-' && p->at[1] != ']' && take(p, "-"))
            range.high = take_char(p);
        if (range.low > range.high)
            fail_at(p, GK_ERR_FORMAT, "the range before this runs backwards; swap its ends");
        gk_buf_append(&p->ranges, &range, sizeof range);
    }
    p->b->arena.failed |= p->ranges.failed;
    return gk_phrase_chars(p->b, (gk_char_range *)p->ranges.data, p->ranges.len / sizeof(gk_char_range), negated);
}

static gk_phrase any_char(parser *p) {
    return gk_phrase_chars(p->b, NULL, 0, true);
}

static gk_phrase read_token(parser *p, bool negated) {
    const char *start = p->at;
    gk_token token;
    if (take(p, "<[")) {
        token = take_number(p, (int32_t)p->tokenizer->vocab.count - 1, "the model has no such token; use a lower id");
        expect(p, "]>", "put ]> after the token's id");
    } else {
        gk_str name = {start, strcspn(start, ">")};
        name.len += start[name.len] == '>';
        token = *start == '<' ? gk_string_index_find(&p->tokenizer->ids, name) : -1;
        if (token < 0)
            fail_at(p, GK_ERR_FORMAT, "the model has no token of this name; put text in quotes");
        p->at += name.len;
    }
    if (!negated && !gk_is_utf8(gk_token_text(p->tokenizer, token))) {
        p->at = start;
        fail_at(p, GK_ERR_FORMAT, "this token is only part of a character; put the character in quotes");
    }
    if (negated && !p->any_char)
        p->any_char = gk_rule_of(p->b, any_char(p));
    return gk_phrase_step(p->b, negated ? (gk_grammar_step){GK_MATCH_NOT_TOKEN, .other = p->any_char, .low = token}
                                        : (gk_grammar_step){GK_MATCH_TOKEN, .low = token});
}

static gk_phrase read_choices(parser *p);

static gk_phrase read_group(parser *p) {
    if (++p->depth > GK_MAX_GRAMMAR_DEPTH)
        fail_at(p, GK_ERR_LIMIT, "parentheses are more than 128 deep; make rules of some");
    gk_phrase group = gk_grammar_ok(p->b) ? read_choices(p) : (gk_phrase){0};
    p->depth--;
    expect(p, ")", "put ) here");
    return group;
}

static gk_phrase read_item(parser *p) {
    if (take(p, "\""))
        return read_literal(p);
    if (take(p, "["))
        return read_class(p);
    if (take(p, "("))
        return read_group(p);
    if (take(p, "."))
        return any_char(p);
    if (*p->at == '<' || *p->at == '!')
        return read_token(p, take(p, "!"));
    gk_str name = take_name(p);
    if (name.len == 0)
        fail_at(p, GK_ERR_FORMAT, "put a rule's name, text in quotes, a class or a group here");
    return gk_phrase_call(p->b, rule_named(p, name));
}

static int32_t take_count(parser *p) {
    skip_space(p, false);
    int32_t count = take_number(p, GK_MAX_REPEATS, "a count may be at most 1048576; lower it, or leave it open");
    skip_space(p, false);
    return count;
}

static gk_phrase read_repetition(parser *p, gk_phrase item) {
    char mark = *p->at++;
    if (mark == '?')
        return gk_phrase_optional(p->b, item);
    int32_t least = mark == '+', most = GK_UNBOUNDED;
    if (mark == '{') {
        least = most = take_count(p);
        if (take(p, ",")) {
            skip_space(p, false);
            most = *p->at == '}' ? GK_UNBOUNDED : take_count(p);
        }
        if (least > most)
            fail_at(p, GK_ERR_FORMAT, "the counts before this run backwards; swap them");
        expect(p, "}", "put } here");
    }
    return gk_phrase_repeat(p->b, gk_rule_of(p->b, item), least, most);
}

/* Whether | comes next, perhaps on a later line. */
static bool take_bar(parser *p) {
    const char *start = p->at;
    skip_space(p, true);
    if (take(p, "|"))
        return true;
    p->at = start;
    return false;
}

static gk_phrase read_choices(parser *p) {
    gk_phrase any = {0};
    do {
        gk_phrase all = gk_phrase_empty(p->b);
        for (skip_space(p, true); gk_grammar_ok(p->b) && !strchr("|)\r\n", *p->at);) {
            gk_phrase item = read_item(p);
            for (skip_space(p, p->depth > 0); *p->at && strchr("*+?{", *p->at); skip_space(p, p->depth > 0))
                item = read_repetition(p, item);
            all = gk_phrase_then(p->b, all, item);
        }
        any = gk_phrase_or(p->b, any, all);
    } while (gk_grammar_ok(p->b) && take_bar(p));
    return any;
}

static void read_rule(parser *p) {
    if (gk_strmap_get(&p->defined, (gk_str){p->at, strspn(p->at, NAME_CHARS)}) >= 0)
        fail_at(p, GK_ERR_FORMAT, "this rule is already defined; join the two with |");
    gk_str name = take_name(p);
    skip_space(p, false);
    if (name.len == 0 || !take(p, "::="))
        fail_at(p, GK_ERR_FORMAT, "begin each rule with its name and ::=");
    int32_t rule = rule_named(p, name);
    p->b->arena.failed |= !gk_strmap_put(&p->defined, name, rule);
    gk_rule_define(p->b, rule, read_choices(p));
    if (*p->at == ')')
        fail_at(p, GK_ERR_FORMAT, "this closes nothing; remove it");
}

void gk_gbnf_read(gk_grammar_builder *b, gk_str text, const gk_tokenizer *tokenizer, gk_strmap *rules) {
    parser p = {b, tokenizer, text, text.ptr, rules};
    for (skip_space(&p, true); *p.at && gk_grammar_ok(b); skip_space(&p, true))
        read_rule(&p);
    const gk_rule_name *names = (const gk_rule_name *)b->names.data;
    for (size_t i = 0; i < b->names.len / sizeof *names && gk_grammar_ok(b); i++) {
        p.at = names[i].name.ptr;
        if (gk_strmap_get(&p.defined, names[i].name) < 0)
            fail_at(&p, GK_ERR_FORMAT, "no rule has this name; define it, or put text in quotes");
    }
    gk_strmap_free(&p.defined);
    gk_buf_free(&p.ranges);
}

gk_status gk_grammar_parse(gk_str gbnf, const gk_tokenizer *tokenizer, gk_grammar **out, gk_error *err) {
    GK_REQUIRE(out);
    *out = NULL;
    GK_REQUIRE(tokenizer);
    gk_grammar_builder b;
    gk_strmap rules = {0};
    gk_gbnf_read(&b, gk_grammar_begin(&b, "grammar", gbnf), tokenizer, &rules);
    int32_t root = gk_strmap_get(&rules, gk_cstr("root"));
    if (root < 0)
        gk_grammar_fail(&b, GK_ERR_FORMAT, "the grammar has no rule named root; add one, such as root ::= [a-z]+");
    gk_strmap_free(&rules);
    return gk_grammar_finish(&b, root, tokenizer, out, err);
}
