/* Finishing a grammar, so that a match can always be carried to an end: dead ends go, and left recursion is refused. */
#include <stdlib.h>

#include "text/grammar.h"

enum { MAX_LEFT_CALLS = 1024 };
enum { UNSEEN, OPEN, DONE };

typedef struct {
    gk_grammar_builder *b;
    gk_grammar_step *steps;
    int32_t count;
    /* Lists of the edges into each step. Edge 2i is the `next` of step i, and 2i + 1 its `other`. */
    int32_t *first_edge, *next_edge;
    int32_t *pending;
    bool *may_be_empty, *visited;
    uint8_t *rule_states;
} checker;

static bool leads_to_end(const gk_grammar_step *step, const bool *ends, bool with_text) {
    switch (step->kind) {
    case GK_MATCH_FORK: return ends[step->next] || ends[step->other];
    case GK_MATCH_REPEAT: return ends[step->next] && (step->low == 0 || ends[step->other]);
    default: return with_text && ends[step->next];
    }
}

/* Marks the steps from which their rule's end can be reached, with some text or with none. */
static void mark_ends(const checker *c, bool *ends, bool with_text) {
    size_t count = 0;
    ends[GK_MATCH_RETURN] = true;
    c->pending[count++] = GK_MATCH_RETURN;
    while (count > 0) {
        for (int32_t edge = c->first_edge[c->pending[--count]]; edge; edge = c->next_edge[edge]) {
            if (!ends[edge / 2] && leads_to_end(&c->steps[edge / 2], ends, with_text)) {
                ends[edge / 2] = true;
                c->pending[count++] = edge / 2;
            }
        }
    }
}

static void refuse_left_recursion(gk_grammar_builder *b, int32_t rule) {
    const gk_rule_name *names = (const gk_rule_name *)b->names.data;
    gk_str name = {0};
    for (size_t i = 0; i < b->names.len / sizeof *names; i++)
        if (names[i].rule == rule)
            name = names[i].name;
    gk_grammar_fail(b, GK_ERR_UNSUPPORTED,
                    "the %s has left recursion: '%.*s' can begin with itself; put something before it, or use a "
                    "repetition",
                    b->what, GK_STR_ARG(name));
}

static size_t push_once(const checker *c, size_t top, int32_t step) {
    if (step > GK_MATCH_RETURN && !c->visited[step])
        c->pending[top++] = step;
    c->visited[step] = true;
    return top;
}

/* Follows every call that the rule can make before any text. `pending` is free from `base` on. */
static void check_left_calls(const checker *c, int32_t rule, size_t base, int depth) {
    if (c->rule_states[rule] == OPEN)
        refuse_left_recursion(c->b, rule);
    if (depth > MAX_LEFT_CALLS)
        gk_grammar_fail(c->b, GK_ERR_LIMIT, "the %s has more than %d rules that each begin with the next; simplify it",
                        c->b->what, MAX_LEFT_CALLS);
    if (c->rule_states[rule] != UNSEEN)
        return;
    c->rule_states[rule] = OPEN;
    for (size_t top = push_once(c, base, rule); top > base && gk_grammar_ok(c->b);) {
        const gk_grammar_step *step = &c->steps[c->pending[--top]];
        if (step->kind == GK_MATCH_FORK)
            top = push_once(c, push_once(c, top, step->next), step->other);
        if (step->kind != GK_MATCH_REPEAT)
            continue;
        check_left_calls(c, step->other, top, depth + 1);
        if (step->low == 0)
            top = push_once(c, top, step->next);
    }
    c->rule_states[rule] = DONE;
}

static bool only_leads_on(const gk_grammar_step *steps, int32_t at) {
    return steps[at].kind == GK_MATCH_FORK && steps[steps[at].other].kind == GK_MATCH_DEAD;
}

/* The first step from `at` on that does something. Those on the way then lead straight there. */
static int32_t shortcut(gk_grammar_step *steps, int32_t at) {
    int32_t end = at;
    while (only_leads_on(steps, end))
        end = steps[end].next;
    for (int32_t next; at != end; at = next) {
        next = steps[at].next;
        steps[at].next = end;
    }
    return end;
}

static void check(gk_grammar_builder *b, int32_t root) {
    size_t count = b->steps.len / sizeof(gk_grammar_step);
    checker c = {b,
                 (gk_grammar_step *)b->steps.data,
                 (int32_t)count,
                 .first_edge = GK_NEW(&b->arena, int32_t, count),
                 .next_edge = GK_NEW(&b->arena, int32_t, 2 * count),
                 .pending = GK_NEW(&b->arena, int32_t, count),
                 .may_be_empty = GK_NEW(&b->arena, bool, count),
                 .visited = GK_NEW(&b->arena, bool, count),
                 .rule_states = GK_NEW(&b->arena, uint8_t, count)};
    bool *ends = GK_NEW(&b->arena, bool, count);
    if (!gk_grammar_ok(b))
        return;
    for (int32_t edge = 2 * (GK_MATCH_RETURN + 1); edge < 2 * c.count; edge++) {
        int32_t target = edge % 2 ? c.steps[edge / 2].other : c.steps[edge / 2].next;
        c.next_edge[edge] = c.first_edge[target];
        c.first_edge[target] = edge;
    }
    mark_ends(&c, c.may_be_empty, false);
    for (size_t i = 0; i < count; i++) /* Turns that match nothing need not be taken. */
        if (c.steps[i].kind == GK_MATCH_REPEAT && c.may_be_empty[c.steps[i].other])
            c.steps[i].low = 0;
    const gk_rule_name *names = (const gk_rule_name *)b->names.data;
    for (size_t i = 0; i < b->names.len / sizeof *names && gk_grammar_ok(b); i++)
        check_left_calls(&c, names[i].rule, 0, 0);
    mark_ends(&c, ends, true);
    for (size_t i = 0; i < count; i++)
        if (!ends[i])
            c.steps[i].kind = GK_MATCH_DEAD;
    for (size_t i = 0; i < count; i++) { /* So that choices which end alike meet at once, in one stack. */
        c.steps[i].next = shortcut(c.steps, c.steps[i].next);
        c.steps[i].other = shortcut(c.steps, c.steps[i].other);
    }
    if (!ends[root])
        gk_grammar_fail(b, GK_ERR_FORMAT,
                        "no reply can satisfy the %s; look for bounds that cross, or recursion that cannot end",
                        b->what);
}

gk_status gk_grammar_finish(gk_grammar_builder *b, int32_t root, const gk_tokenizer *tokenizer, gk_grammar **out,
                            gk_error *err) {
    if (gk_grammar_ok(b))
        check(b, root);
    const gk_token_trie *trie = gk_grammar_ok(b) ? gk_token_trie_of(tokenizer) : NULL;
    *out = trie ? malloc(sizeof **out) : NULL;
    if (*out)
        **out = (gk_grammar){tokenizer, trie, (gk_grammar_step *)b->steps.data, root};
    else
        gk_buf_free(&b->steps);
    gk_buf_free(&b->names);
    gk_arena_free(&b->arena);
    if (b->err.status != GK_OK && err)
        *err = b->err;
    return *out ? GK_OK : b->err.status != GK_OK ? b->err.status : gk_fail_memory(err);
}
