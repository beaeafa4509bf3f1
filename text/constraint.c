/* A match is the set of all stacks that the text so far can lead to. Each stack and each set is stored once, and a set
 * remembers where each byte leads, so a deterministic automaton grows as far as the vocabulary explores it. */
#include "text/constraint.h"

#include <stdlib.h>

#include "text/grammar.h"

enum {
    MAX_STACKS = 1 << 14,
    MAX_WORK = 1 << 24, /* For one token, in stacks looked at; making a stack or a state counts as several. */
    TOKEN_WORK =
        1 << 20, /* Each token pays off so much, so that no reply can stay near the limit and hold up others. */
    STACK_WORK = 32,
    CACHE_BYTES = 8 << 20, /* Past this, all but the current state is forgotten. */
    BYTE_VALUES = 256,
    BOTTOM = -1,
};

typedef struct {
    int32_t step, turns; /* Those that a repetition has taken. */
    int32_t caller;      /* The stack to go on with at the rule's end, which is an earlier one; or BOTTOM. */
} frame;

typedef struct {
    const frame *top;
    struct state *alone; /* The state that it settles in by itself, once that is known. */
    int32_t mark;
} stack;

typedef struct state {
    struct state *after[BYTE_VALUES]; /* NULL until it is known. */
    struct state *after_plain;        /* Where every plain character leads; NULL if they differ. */
    uint64_t *mask;
    bool knows_plain, may_end, names_tokens, takes_any_token;
    size_t count;
    int32_t stacks[]; /* In order. Each waits for a byte or a token, or has ended. */
} state;

typedef struct {
    gk_arena arena;
    gk_strmap stack_ids, state_ids;
    gk_buf stacks, states;
    size_t bytes;
} cache;

struct gk_constraint {
    const gk_grammar *grammar;
    size_t vocab_size, work, kept_bytes;
    cache cache;
    gk_buf pending, found; /* Stacks that are yet to be expanded, and those of the state being made. */
    int32_t mark;
    state *now, *dead;
    gk_error err;
};

static bool is_ok(gk_constraint *m) {
    const cache *c = &m->cache;
    if (m->err.status != GK_OK)
        return false;
    if (c->arena.failed || c->stacks.failed || c->states.failed || m->pending.failed || m->found.failed)
        (void)gk_fail_memory(&m->err);
    else if (m->found.len / sizeof(int32_t) > MAX_STACKS)
        gk_error_set(&m->err, GK_ERR_LIMIT,
                     "the reply can go on in more than %d ways at once; give the grammar or schema fewer choices that "
                     "begin alike",
                     MAX_STACKS);
    else if (m->work > MAX_WORK)
        gk_error_set(&m->err, GK_ERR_LIMIT,
                     "finding the allowed tokens takes too many steps; make the grammar or schema less ambiguous");
    return m->err.status == GK_OK;
}

/* ---- Stacks and states */

static stack *stack_at(const cache *c, int32_t id) {
    return (stack *)c->stacks.data + id;
}

static const gk_grammar_step *step_at(const gk_constraint *m, int32_t id) {
    return &m->grammar->steps[stack_at(&m->cache, id)->top->step];
}

static int32_t stack_of(gk_constraint *m, frame top) {
    cache *c = &m->cache;
    int32_t id = gk_strmap_get(&c->stack_ids, (gk_str){(const char *)&top, sizeof top});
    m->work++;
    if (id >= 0)
        return id;
    stack made = {gk_arena_copy(&c->arena, &top, sizeof top)};
    id = (int32_t)(c->stacks.len / sizeof made);
    gk_buf_append(&c->stacks, &made, sizeof made);
    c->arena.failed |= !is_ok(m) || !gk_strmap_put(&c->stack_ids, (gk_str){(const char *)made.top, sizeof top}, id);
    c->bytes += STACK_WORK * sizeof id;
    m->work += STACK_WORK;
    return is_ok(m) ? id : BOTTOM;
}

/* Adds a stack to the state being made. */
static void reach(gk_constraint *m, frame top) {
    int32_t id = m->grammar->steps[top.step].kind == GK_MATCH_DEAD ? BOTTOM : stack_of(m, top);
    if (id == BOTTOM || stack_at(&m->cache, id)->mark == m->mark + 1)
        return;
    stack_at(&m->cache, id)->mark = m->mark + 1;
    gk_buf_append(&m->pending, &id, sizeof id);
}

static void reach_next(gk_constraint *m, int32_t id) {
    reach(m, (frame){step_at(m, id)->next, 0, stack_at(&m->cache, id)->top->caller});
}

static void repeat(gk_constraint *m, frame top, const gk_grammar_step *step) {
    if (top.turns >= step->low)
        reach(m, (frame){step->next, 0, top.caller});
    if (top.turns == step->high)
        return;
    top.turns += step->high != GK_UNBOUNDED || top.turns < step->low;
    bool is_last = top.turns == step->high && step->next == GK_MATCH_RETURN;
    reach(m, (frame){step->other, 0, is_last ? top.caller : stack_of(m, top)});
}

static void expand(gk_constraint *m, int32_t id) {
    frame top = *stack_at(&m->cache, id)->top;
    const gk_grammar_step *step = step_at(m, id);
    if (step->kind == GK_MATCH_FORK) {
        reach(m, (frame){step->next, 0, top.caller});
        reach(m, (frame){step->other, 0, top.caller});
    } else if (step->kind == GK_MATCH_REPEAT) {
        repeat(m, top, step);
    } else if (step->kind == GK_MATCH_RETURN && top.caller != BOTTOM) {
        reach(m, *stack_at(&m->cache, top.caller)->top);
    } else {
        gk_buf_append(&m->found, &id, sizeof id);
    }
}

static int by_id(const void *left, const void *right) {
    return *(const int32_t *)left - *(const int32_t *)right;
}

static state *add_state(gk_constraint *m, gk_str stacks) {
    cache *c = &m->cache;
    state *s = gk_arena_alloc(&c->arena, 1, sizeof *s + stacks.len);
    if (!s)
        return NULL;
    memcpy(s->stacks, stacks.ptr, stacks.len);
    s->count = stacks.len / sizeof *s->stacks;
    for (size_t i = 0; i < s->count; i++) {
        gk_grammar_step_kind kind = step_at(m, s->stacks[i])->kind;
        s->may_end |= kind == GK_MATCH_RETURN;
        s->names_tokens |= kind == GK_MATCH_TOKEN;
        s->takes_any_token |= kind == GK_MATCH_NOT_TOKEN;
    }
    int32_t id = (int32_t)(c->states.len / sizeof(state *));
    gk_buf_append(&c->states, (state *[]){s}, sizeof(state *));
    c->arena.failed |= !gk_strmap_put(&c->state_ids, (gk_str){(const char *)s->stacks, stacks.len}, id);
    c->bytes += sizeof *s + stacks.len;
    m->work += sizeof *s / sizeof id;
    return s;
}

/* The state of all that has been reached since the last call. After a failure it is the dead one. */
static state *settle(gk_constraint *m) {
    int32_t only = m->pending.len == sizeof only ? *(const int32_t *)m->pending.data : BOTTOM;
    state *known = only == BOTTOM ? NULL : stack_at(&m->cache, only)->alone;
    while (!known && m->pending.len > 0 && is_ok(m)) {
        m->pending.len -= sizeof(int32_t);
        expand(m, *(const int32_t *)(m->pending.data + m->pending.len));
    }
    state *s = known ? known : m->dead;
    if (is_ok(m) && m->found.len > 0) {
        qsort(m->found.data, m->found.len / sizeof(int32_t), sizeof(int32_t), by_id);
        int32_t id = gk_strmap_get(&m->cache.state_ids, gk_buf_str(&m->found));
        s = id >= 0 ? ((state *const *)gk_buf_str(&m->cache.states).ptr)[id] : add_state(m, gk_buf_str(&m->found));
    }
    if (only != BOTTOM)
        stack_at(&m->cache, only)->alone = s;
    m->pending.len = m->found.len = 0;
    m->mark++;
    return is_ok(m) ? s : m->dead;
}

/* Also fills in the neighboring bytes that the same stacks take. */
static state *learn_byte(gk_constraint *m, state *from, int byte) {
    int low = 0, high = BYTE_VALUES - 1;
    if (!is_ok(m))
        return m->dead;
    m->work += from->count;
    for (size_t i = 0; i < from->count; i++) {
        const gk_grammar_step *step = step_at(m, from->stacks[i]);
        if (step->kind != GK_MATCH_BYTE)
            continue;
        if (byte < step->low) {
            high = GK_MIN(high, step->low - 1);
        } else if (byte > step->high) {
            low = GK_MAX(low, step->high + 1);
        } else {
            low = GK_MAX(low, step->low);
            high = GK_MIN(high, step->high);
            reach_next(m, from->stacks[i]);
        }
    }
    state *to = settle(m);
    while (low <= high)
        from->after[low++] = to;
    return to;
}

static inline state *after_byte(gk_constraint *m, state *from, uint8_t byte) {
    return from->after[byte] ? from->after[byte] : learn_byte(m, from, byte);
}

static state *after_text(gk_constraint *m, state *s, gk_str text) {
    for (size_t i = 0; i < text.len && s != m->dead; i++)
        s = after_byte(m, s, (uint8_t)text.ptr[i]);
    return s;
}

/* ---- Tokens */

/* Cuts off the whole characters. False unless what is left is empty or the start of one. */
static bool cut_to_open_char(gk_str *text) {
    uint32_t code;
    for (size_t len; text->len > 0 && (len = gk_utf8_decode(*text, &code)) > 0;)
        *text = (gk_str){text->ptr + len, text->len - len};
    if (text->len == 0 || text->len > 3)
        return text->len == 0;
    char lowest[] = "\x80\x80\x80\x80", highest[] = "\xbf\xbf\xbf\xbf";
    memcpy(lowest, text->ptr, text->len);
    memcpy(highest, text->ptr, text->len);
    return gk_utf8_decode((gk_str){lowest, 4}, &code) > 0 || gk_utf8_decode((gk_str){highest, 4}, &code) > 0;
}

/* Where the steps that name tokens lead. `rest` is what the token has of a character that it leaves open. */
static state *after_token_steps(gk_constraint *m, gk_token token, bool is_text, gk_str rest) {
    m->work += m->now->count;
    for (size_t i = 0; i < m->now->count && is_ok(m); i++) {
        int32_t id = m->now->stacks[i];
        const gk_grammar_step *step = step_at(m, id);
        bool any = step->kind == GK_MATCH_NOT_TOKEN && step->low != token && is_text;
        if (any && rest.len > 0)
            reach(m,
                  (frame){step->other, 0, stack_of(m, (frame){step->next, 0, stack_at(&m->cache, id)->top->caller})});
        else if (any || (step->kind == GK_MATCH_TOKEN && step->low == token))
            reach_next(m, id);
    }
    return after_text(m, settle(m), rest);
}

static state *after_token(gk_constraint *m, gk_token token) {
    gk_str text = gk_token_trie_text(m->grammar->tokenizer, token), rest = text;
    state *to = text.len > 0 ? after_text(m, m->now, text) : m->dead;
    if (m->now->names_tokens || m->now->takes_any_token) {
        bool is_text = text.len > 0 && cut_to_open_char(&rest);
        const state *both[] = {to, after_token_steps(m, token, is_text, rest)};
        for (size_t side = 0; side < GK_COUNT(both); side++)
            for (size_t i = 0; i < both[side]->count; i++)
                reach(m, *stack_at(&m->cache, both[side]->stacks[i])->top);
        to = settle(m);
    }
    if (gk_token_is_end(m->grammar->tokenizer, token) && !to->may_end)
        return m->now->may_end ? m->now : m->dead;
    return to;
}

bool gk_constraint_allows(gk_constraint *m, gk_token token) {
    return is_ok(m) && after_token(m, token) != m->dead;
}

gk_token gk_constraint_end(const gk_constraint *m) {
    const gk_token_trie *trie = m->grammar->trie;
    return m->now->may_end && trie->end_count > 0 && (size_t)*trie->ends < m->vocab_size ? *trie->ends : -1;
}

static inline void allow(const gk_constraint *m, uint64_t *mask, gk_token token) {
    if ((size_t)token < m->vocab_size)
        mask[token / 64] |= (uint64_t)1 << (token % 64);
}

/* Where all texts with bytes in these ranges lead, or NULL if they differ. The ranges end at a 0. */
static state *after_ranges(gk_constraint *m, state *from, const uint8_t *ranges) {
    if (!*ranges || from == m->dead)
        return from;
    state *to = after_byte(m, from, ranges[0]);
    for (int byte = ranges[0] + 1; byte <= ranges[1]; byte++)
        if (after_byte(m, from, (uint8_t)byte) != to)
            return NULL;
    return after_ranges(m, to, ranges + 2);
}

static state *after_plain(gk_constraint *m, state *from) {
    static const uint8_t forms[][9] = {
        {' ', '"' - 1},
        {'"' + 1, '\\' - 1},
        {'\\' + 1, 0x7f},
        {0xc2, 0xdf, 0x80, 0xbf},
        {0xe0, 0xe0, 0xa0, 0xbf, 0x80, 0xbf},
        {0xe1, 0xec, 0x80, 0xbf, 0x80, 0xbf},
        {0xed, 0xed, 0x80, 0x9f, 0x80, 0xbf},
        {0xee, 0xef, 0x80, 0xbf, 0x80, 0xbf},
        {0xf0, 0xf0, 0x90, 0xbf, 0x80, 0xbf, 0x80, 0xbf},
        {0xf1, 0xf3, 0x80, 0xbf, 0x80, 0xbf, 0x80, 0xbf},
        {0xf4, 0xf4, 0x80, 0x8f, 0x80, 0xbf, 0x80, 0xbf},
    };
    if (!from->knows_plain) {
        from->knows_plain = true;
        from->after_plain = after_ranges(m, from, forms[0]);
        for (size_t i = 1; i < GK_COUNT(forms) && from->after_plain; i++)
            if (after_ranges(m, from, forms[i]) != from->after_plain)
                from->after_plain = NULL;
    }
    return from->after_plain;
}

/* Allows the tokens of the nodes from `first` to `end`, which are whole subtrees that follow the state `from`. */
static void allow_nodes(gk_constraint *m, uint64_t *mask, state *from, const gk_trie_node *nodes, size_t first,
                        size_t end) {
    state *path[GK_MAX_PREFIX_BYTES + 2];
    path[0] = path[1] = from; /* The tails begin one deeper. */
    for (size_t i = first; i < end;) {
        const gk_trie_node *node = &nodes[i];
        state *to = after_byte(m, path[node->depth], node->byte); // NOLINT(clang-analyzer-core.CallAndMessage)
        if (to == m->dead) {
            i = node->skip;
            continue;
        }
        path[node->depth + 1] = to;
        allow(m, mask, node->token);
        i++;
    }
}

/* Where all plain characters lead alike, only their number matters, and few tokens have anything else. */
static void allow_by_text(gk_constraint *m, uint64_t *mask) {
    const gk_token_trie *trie = m->grammar->trie;
    state *after[GK_MAX_PLAIN_CHARS + 1] = {m->now}, *next = m->now;
    size_t chars = 0;
    while (chars < GK_MAX_PLAIN_CHARS && (next = after_plain(m, next)) && next != m->dead)
        after[++chars] = next;
    if (!next) {
        allow_nodes(m, mask, m->now, trie->nodes, 0, trie->count);
        return;
    }
    memcpy(mask, trie->plain + chars * trie->words, GK_MIN(trie->words, (m->vocab_size + 63) / 64) * sizeof *mask);
    for (size_t i = 0; i < trie->tail_count && trie->tails[i].byte <= chars; i = trie->tails[i].skip)
        allow_nodes(m, mask, after[trie->tails[i].byte], trie->tails, i + 1, trie->tails[i].skip);
}

static void allow_all_but(gk_constraint *m, uint64_t *mask, gk_token excluded) {
    for (gk_token token = 0; (size_t)token < m->vocab_size; token++) {
        gk_str text = gk_token_trie_text(m->grammar->tokenizer, token);
        if (token != excluded && text.len > 0 && cut_to_open_char(&text))
            allow(m, mask, token);
    }
}

const uint64_t *gk_constraint_mask(gk_constraint *m) {
    if (!is_ok(m) || m->now->mask)
        return is_ok(m) ? m->now->mask : NULL;
    size_t words = (m->vocab_size + 63) / 64;
    uint64_t *mask = m->now->mask = GK_NEW(&m->cache.arena, uint64_t, words);
    m->cache.bytes += words * sizeof *mask;
    if (!is_ok(m))
        return NULL;
    allow_by_text(m, mask);
    for (size_t i = 0; m->now->may_end && i < m->grammar->trie->end_count; i++)
        allow(m, mask, m->grammar->trie->ends[i]);
    bool swept = false;
    for (size_t i = 0; i < m->now->count && is_ok(m); i++) {
        const gk_grammar_step *step = step_at(m, m->now->stacks[i]);
        if (step->kind == GK_MATCH_NOT_TOKEN && !swept)
            allow_all_but(m, mask, step->low);
        swept |= step->kind == GK_MATCH_NOT_TOKEN;
        if ((step->kind == GK_MATCH_TOKEN || step->kind == GK_MATCH_NOT_TOKEN) && gk_constraint_allows(m, step->low))
            allow(m, mask, step->low);
    }
    return is_ok(m) ? mask : NULL;
}

/* ---- Life */

static void free_cache(cache *c) {
    gk_arena_free(&c->arena);
    gk_strmap_free(&c->stack_ids);
    gk_strmap_free(&c->state_ids);
    gk_buf_free(&c->stacks);
    gk_buf_free(&c->states);
}

/* Moves the current state to a new cache. An old stack's mark says first that it is needed, and then its new id. */
static void forget(gk_constraint *m) {
    enum { NEEDED = -1 };
    cache old = m->cache;
    m->cache = (cache){0};
    m->mark = 0;
    for (size_t i = 0; i < m->now->count; i++)
        for (int32_t id = m->now->stacks[i]; id != BOTTOM && stack_at(&old, id)->mark != NEEDED;) {
            stack_at(&old, id)->mark = NEEDED;
            id = stack_at(&old, id)->top->caller;
        }
    for (int32_t id = 0; (size_t)id < old.stacks.len / sizeof(stack); id++) {
        frame top = *stack_at(&old, id)->top;
        if (stack_at(&old, id)->mark != NEEDED)
            continue;
        top.caller = top.caller == BOTTOM ? BOTTOM : stack_at(&old, top.caller)->mark;
        stack_at(&old, id)->mark = stack_of(m, top);
    }
    for (size_t i = 0; i < m->now->count; i++)
        gk_buf_append(&m->found, &stack_at(&old, m->now->stacks[i])->mark, sizeof(int32_t));
    m->now = settle(m);
    m->kept_bytes = m->cache.bytes;
    free_cache(&old);
}

static void move_to(gk_constraint *m, state *next) {
    m->now = next;
    m->work -= GK_MIN(m->work, (size_t)TOKEN_WORK);
    if (is_ok(m) && (m->cache.bytes > CACHE_BYTES + 2 * m->kept_bytes || m->mark > INT32_MAX / 2))
        forget(m);
}

void gk_constraint_advance(gk_constraint *m, gk_token allowed) {
    move_to(m, after_token(m, allowed));
}

gk_status gk_constraint_check(const gk_constraint *m, gk_error *err) {
    if (m->err.status != GK_OK && err)
        *err = m->err;
    return m->err.status;
}

gk_status gk_constraint_create(const gk_grammar *grammar, size_t vocab_size, gk_constraint **out, gk_error *err) {
    gk_constraint *m = malloc(sizeof *m);
    if (!m)
        return gk_fail_memory(err);
    *m = (gk_constraint){.grammar = grammar, .vocab_size = vocab_size, .dead = calloc(1, sizeof(state))};
    m->cache.arena.failed = !m->dead;
    reach(m, (frame){grammar->root, 0, BOTTOM});
    m->now = settle(m);
    gk_status status = gk_constraint_check(m, err);
    if (status == GK_OK)
        *out = m;
    else
        gk_constraint_free(m);
    return status;
}

void gk_constraint_free(gk_constraint *m) {
    if (!m)
        return;
    free_cache(&m->cache);
    gk_buf_free(&m->pending);
    gk_buf_free(&m->found);
    free(m->dead);
    free(m);
}

gk_status gk_grammar_takes(const gk_grammar *grammar, gk_str text, bool *takes, gk_error *err) {
    gk_constraint *m;
    GK_TRY(gk_constraint_create(grammar, 0, &m, err));
    for (size_t i = 0; i < text.len && m->now != m->dead; i++)
        move_to(m, after_byte(m, m->now, (uint8_t)text.ptr[i]));
    *takes = m->now->may_end;
    gk_status status = gk_constraint_check(m, err);
    gk_constraint_free(m);
    return status;
}
