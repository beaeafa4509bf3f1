/* Putting a grammar's graph together from phrases. */
#include "text/grammar.h"

#include <stdlib.h>

#include <utf8proc.h>

enum { FIRST_SURROGATE = 0xd800, LAST_SURROGATE = 0xdfff };

bool gk_grammar_ok(gk_grammar_builder *b) {
    if (b->err.status == GK_OK && (b->steps.failed || b->names.failed || b->arena.failed))
        (void)gk_fail_memory(&b->err);
    return b->err.status == GK_OK;
}

gk_str gk_grammar_begin(gk_grammar_builder *b, const char *what, gk_str source) {
    *b = (gk_grammar_builder){.what = what};
    gk_phrase_step(b, (gk_grammar_step){GK_MATCH_DEAD});
    gk_phrase_step(b, (gk_grammar_step){GK_MATCH_RETURN});
    if (source.len > GK_MAX_GRAMMAR_BYTES)
        gk_grammar_fail(b, GK_ERR_LIMIT, "the %s is longer than 1 MiB; shorten it", what);
    else if (source.len > 0 && (!gk_is_utf8(source) || memchr(source.ptr, 0, source.len)))
        gk_grammar_fail(b, GK_ERR_FORMAT, "the %s is not UTF-8 text; save it as UTF-8", what);
    if (gk_str_starts(source, "\xef\xbb\xbf"))
        source = (gk_str){source.ptr + 3, source.len - 3};
    return gk_grammar_ok(b) && source.len > 0 ? gk_arena_str(&b->arena, source) : gk_cstr("");
}

void gk_grammar_free(gk_grammar *grammar) {
    if (grammar)
        free(grammar->steps);
    free(grammar);
}

gk_phrase gk_phrase_step(gk_grammar_builder *b, gk_grammar_step step) {
    int32_t index = (int32_t)(b->steps.len / sizeof step);
    if (index == GK_MAX_GRAMMAR_NODES)
        gk_grammar_fail(b, GK_ERR_LIMIT, "the %s needs more than %d steps; simplify it", b->what, index);
    if (gk_grammar_ok(b))
        gk_buf_append(&b->steps, &step, sizeof step);
    return gk_grammar_ok(b) ? (gk_phrase){index, index} : (gk_phrase){0};
}

static void link_step(gk_grammar_builder *b, int32_t from, int32_t to) {
    if (from > GK_MATCH_RETURN)
        ((gk_grammar_step *)b->steps.data)[from].next = to;
}

gk_phrase gk_phrase_empty(gk_grammar_builder *b) {
    return gk_phrase_step(b, (gk_grammar_step){GK_MATCH_FORK});
}

gk_phrase gk_phrase_bytes(gk_grammar_builder *b, int low, int high) {
    return gk_phrase_step(b, (gk_grammar_step){GK_MATCH_BYTE, .low = low, .high = high});
}

gk_phrase gk_phrase_then(gk_grammar_builder *b, gk_phrase first, gk_phrase second) {
    link_step(b, first.last, second.first);
    return (gk_phrase){first.first, second.last};
}

gk_phrase gk_phrase_sequence(gk_grammar_builder *b, const gk_phrase *phrases, size_t count) {
    gk_phrase all = phrases[0];
    for (size_t i = 1; i < count; i++)
        all = gk_phrase_then(b, all, phrases[i]);
    return all;
}

gk_phrase gk_phrase_text(gk_grammar_builder *b, gk_str text) {
    gk_phrase all = text.len ? gk_phrase_bytes(b, (uint8_t)text.ptr[0], (uint8_t)text.ptr[0]) : gk_phrase_empty(b);
    for (size_t i = 1; i < text.len && gk_grammar_ok(b); i++)
        all = gk_phrase_then(b, all, gk_phrase_bytes(b, (uint8_t)text.ptr[i], (uint8_t)text.ptr[i]));
    return all;
}

gk_phrase gk_phrase_or(gk_grammar_builder *b, gk_phrase one, gk_phrase other) {
    if (!one.first || !other.first)
        return one.first ? one : other;
    gk_phrase fork = gk_phrase_step(b, (gk_grammar_step){GK_MATCH_FORK, one.first, other.first}),
              join = gk_phrase_empty(b);
    link_step(b, one.last, join.first);
    link_step(b, other.last, join.first);
    return (gk_phrase){fork.first, join.last};
}

gk_phrase gk_phrase_optional(gk_grammar_builder *b, gk_phrase phrase) {
    return gk_phrase_or(b, phrase, gk_phrase_empty(b));
}

gk_phrase gk_phrase_repeat(gk_grammar_builder *b, int32_t rule, int32_t least, int32_t most) {
    if (least > most)
        return (gk_phrase){0};
    return most ? gk_phrase_step(b, (gk_grammar_step){GK_MATCH_REPEAT, .other = rule, .low = least, .high = most})
                : gk_phrase_empty(b);
}

gk_phrase gk_phrase_call(gk_grammar_builder *b, int32_t rule) {
    return gk_phrase_repeat(b, rule, 1, 1);
}

/* The step from which `count` continuation bytes of any value lead to tails[0]. A class shares these among its ranges,
 * so that a match has fewer states inside a character. */
static int32_t tail_of(gk_grammar_builder *b, int32_t tails[4], utf8proc_ssize_t count) {
    if (count > 0 && !tails[count])
        tails[count] =
            gk_phrase_step(b, (gk_grammar_step){GK_MATCH_BYTE, tail_of(b, tails, count - 1), .low = 0x80, .high = 0xbf})
                .first;
    return tails[count];
}

/* Cuts the range until each byte of its UTF-8 varies independently of the others. The phrase has no open end. */
static gk_phrase encode_range(gk_grammar_builder *b, int32_t tails[4], uint32_t low, uint32_t high) {
    static const uint32_t edges[] = {0x7f, 0x7ff, FIRST_SURROGATE - 1, LAST_SURROGATE, 0xffff};
    if (low > high || (low >= FIRST_SURROGATE && high <= LAST_SURROGATE) || !gk_grammar_ok(b))
        return (gk_phrase){0};
    uint32_t cut = high;
    for (size_t i = 0; i < GK_COUNT(edges) && cut == high; i++)
        if (low <= edges[i] && edges[i] < high)
            cut = edges[i];
    for (uint32_t tail = 0x3f; high > 0x7f && cut == high && (low | tail) < high; tail = tail << 6 | 0x3f)
        cut = low & tail ? low | tail : (high & tail) != tail ? (high & ~tail) - 1 : high;
    if (cut < high)
        return gk_phrase_or(b, encode_range(b, tails, low, cut), encode_range(b, tails, cut + 1, high));
    uint8_t from[4], to[4];
    utf8proc_ssize_t len = utf8proc_encode_char((int32_t)low, from);
    utf8proc_encode_char((int32_t)high, to);
    utf8proc_ssize_t own = len;
    while (own > 1 && from[own - 1] == 0x80 && to[own - 1] == 0xbf)
        own--;
    gk_phrase all = gk_phrase_bytes(b, from[0], to[0]);
    for (utf8proc_ssize_t i = 1; i < own; i++)
        all = gk_phrase_then(b, all, gk_phrase_bytes(b, from[i], to[i]));
    return gk_phrase_then(b, all, (gk_phrase){tail_of(b, tails, len - own)});
}

static int by_low(const void *left, const void *right) {
    const gk_char_range *a = left, *b = right;
    return (a->low > b->low) - (a->low < b->low);
}

gk_phrase gk_phrase_chars(gk_grammar_builder *b, gk_char_range *ranges, size_t count, bool negated) {
    gk_phrase any = {0};
    uint32_t unseen = 0;
    int32_t tails[4] = {gk_phrase_empty(b).first};
    if (count > 0)
        qsort(ranges, count, sizeof *ranges, by_low);
    for (size_t i = 0; i < count; i++) {
        if (!negated)
            any = gk_phrase_or(b, any, encode_range(b, tails, GK_MAX(unseen, ranges[i].low), ranges[i].high));
        else if (unseen < ranges[i].low)
            any = gk_phrase_or(b, any, encode_range(b, tails, unseen, ranges[i].low - 1));
        unseen = GK_MAX(unseen, ranges[i].high + 1);
    }
    any = negated ? gk_phrase_or(b, any, encode_range(b, tails, unseen, GK_LAST_CHAR)) : any;
    return (gk_phrase){any.first, any.first ? tails[0] : 0};
}

int32_t gk_rule_declare(gk_grammar_builder *b, gk_str name) {
    gk_rule_name named = {gk_phrase_empty(b).first, name};
    gk_buf_append(&b->names, &named, sizeof named);
    return named.rule;
}

void gk_rule_define(gk_grammar_builder *b, int32_t rule, gk_phrase body) {
    link_step(b, rule, gk_rule_of(b, body));
}

int32_t gk_rule_of(gk_grammar_builder *b, gk_phrase body) {
    link_step(b, body.last, GK_MATCH_RETURN);
    return body.first;
}
