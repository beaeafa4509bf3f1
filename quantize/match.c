/* Nearly every pattern has literal text that any match must contain. One pass over the names lists those that contain
 * each such literal, and a pattern is then tried only on the names that have its rarest. */
#include "quantize/match.h"

#include <ctype.h>
#include <stdlib.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "base/buf.h"
#include "model/arch.h"

enum { LONGEST_LITERAL = 16, DEEPEST_GROUP = 16 };

typedef struct holder {
    size_t tensor;
    const struct holder *next;
} holder;

typedef struct {
    bool listed; /* Otherwise it is only the start of longer literals. */
    size_t count;
    const holder *holders;
} literal;

struct gk_matcher {
    gk_arena *arena;
    const gk_plan *plan;
    const gk_tensor *output;
    gk_strmap index; /* From lower-case text to its place in `literals`. */
    gk_buf literals;
    bool failed;
    /* Of the pattern in hand: */
    const char *at;
    gk_buf picks; /* A stack of literals, of which a match must contain one. */
    size_t visit, *visits, *found, found_count;
};

static literal *literal_at(const gk_matcher *m, int32_t id) {
    return (literal *)m->literals.data + id;
}

/* ---- Reading a pattern. Each read_ function returns a cost: how many names hold the literals that it pushed. */

#define ANY_NAME ((size_t)1 << 40)

static size_t push_literal(gk_matcher *m, gk_str text) {
    int32_t id = gk_strmap_get(&m->index, text);
    const char *copy = id < 0 ? gk_arena_str(m->arena, text).ptr : NULL;
    for (size_t len = 1; copy && !m->arena->failed && len <= text.len; len++)
        if ((id = gk_strmap_get(&m->index, (gk_str){copy, len})) < 0) {
            id = (int32_t)(m->literals.len / sizeof(literal));
            m->failed |=
                !gk_buf_extend(&m->literals, sizeof(literal)) || !gk_strmap_put(&m->index, (gk_str){copy, len}, id);
        }
    gk_buf_append(&m->picks, &id, sizeof id);
    if ((m->failed |= m->arena->failed || m->picks.failed))
        return ANY_NAME;
    literal_at(m, id)->listed = true;
    return literal_at(m, id)->count;
}

static bool take_repeats(gk_matcher *m) {
    const char *start = m->at;
    for (;;) {
        size_t len = *m->at == '{' ? strspn(m->at + 1, "0123456789, ") + 2 : strspn(m->at, "*+?");
        if (len == 0 || (*m->at == '{' && m->at[len - 1] != '}'))
            return m->at != start;
        m->at += len;
    }
}

/* The length of what stands for one given character at `at`, or 0. */
static size_t read_character(const char *at, char *out) {
    const unsigned char *u = (const unsigned char *)at;
    if (at[0] == '\\' && at[1] == 'x' && isxdigit(u[2]) && isxdigit(u[3])) {
        *out = (char)strtol((char[]){at[2], at[3], 0}, NULL, 16);
        return 4;
    }
    *out = at[at[0] == '\\'];
    return at[0] == '\\' ? (u[1] < 128 && ispunct(u[1]) ? 2 : 0) : !strchr("^$.[|()?*+{", at[0]);
}

/* The length of an anchor or of a plain class of characters at `at`, or 0. */
static size_t read_class(const char *at) {
    if (at[0] == '\\')
        return at[1] && strchr("dDwWsSbBAzZ", at[1]) ? 2 : 0;
    if (at[0] != '[')
        return strchr("^$.", at[0]) != NULL;
    size_t first = at[1] == '^' ? 2 : 1, len = first;
    while (at[len] && at[len] != '[' && at[len] != ']')
        if (at[len++] == '\\' && (!at[len] || strchr("QEc", at[len++])))
            return 0;
    return at[len] == ']' && len > first ? len + 1 : 0;
}

static char lower(char c) {
    return (char)(c >= 'A' && c <= 'Z' ? c - 'A' + 'a' : c);
}

static size_t read_choice(gk_matcher *m, int depth);

/* Sets m->at to NULL at syntax that is not known here, since that may change the meaning of the rest. */
static size_t read_item(gk_matcher *m, int depth) {
    char text[LONGEST_LITERAL];
    size_t len = 0, taken;
    for (; len < sizeof text && (taken = read_character(m->at, &text[len])); len++) {
        m->at += taken;
        text[len] = lower(text[len]);
        if (take_repeats(m))
            break;
    }
    if (taken || len)
        return len ? push_literal(m, (gk_str){text, len}) : ANY_NAME;
    size_t cost = ANY_NAME;
    if (*m->at == '(' && depth < DEEPEST_GROUP) {
        m->at += strncmp(m->at, "(?:", 3) == 0 ? 3 : 1;
        cost = read_choice(m, depth + 1);
        m->at = m->at && *m->at == ')' ? m->at + 1 : NULL;
    } else {
        taken = read_class(m->at);
        m->at = taken ? m->at + taken : NULL;
    }
    return !m->at || take_repeats(m) ? ANY_NAME : cost;
}

/* A match has every item, so the cheapest will do. */
static size_t read_sequence(gk_matcher *m, int depth) {
    size_t least = ANY_NAME, start = m->picks.len, kept = 0;
    while (m->at && *m->at && *m->at != '|' && *m->at != ')') {
        size_t cost = read_item(m, depth);
        if (cost < least) {
            size_t pushed = m->picks.len - start - kept;
            memmove(m->picks.data + start, m->picks.data + start + kept, pushed);
            least = cost, kept = pushed;
        }
        m->picks.len = start + kept;
    }
    return least;
}

static size_t read_choice(gk_matcher *m, int depth) {
    size_t cost = read_sequence(m, depth);
    while (m->at && *m->at == '|') {
        m->at++;
        cost += read_sequence(m, depth);
        cost = GK_MIN(cost, ANY_NAME);
    }
    return cost;
}

/* Whether a match must contain one of m->picks, and that saves work. */
static bool pick_literals(gk_matcher *m, const char *pattern) {
    m->at = pattern;
    m->picks.len = 0;
    return read_choice(m, 0) <= m->plan->tensor_count && m->at && !*m->at && !m->failed;
}

/* ---- Matching */

static void index_name(gk_matcher *m, size_t tensor, gk_str name) {
    for (size_t start = 0; start < name.len; start++) {
        char text[LONGEST_LITERAL];
        for (size_t len = 1; len <= GK_MIN(sizeof text, name.len - start); len++) {
            text[len - 1] = lower(name.ptr[start + len - 1]);
            int32_t id = gk_strmap_get(&m->index, (gk_str){text, len});
            if (id < 0)
                break;
            literal *l = literal_at(m, id);
            if (l->listed && !(l->holders && l->holders->tensor == tensor)) {
                l->holders = gk_arena_copy(m->arena, &(holder){tensor, l->holders}, sizeof(holder));
                l->count++;
            }
        }
    }
}

static void free_matcher(void *matcher) {
    gk_matcher *m = matcher;
    gk_strmap_free(&m->index);
    gk_buf_free(&m->literals);
    gk_buf_free(&m->picks);
}

gk_status gk_matcher_create(gk_arena *arena, const gk_plan *plan, const char *const *patterns, size_t count,
                            gk_matcher **out, gk_error *err) {
    gk_matcher *m = *out = GK_NEW(arena, gk_matcher, 1);
    if (!m || !gk_arena_defer(arena, free_matcher, m))
        return gk_fail_memory(err);
    *m = (gk_matcher){.arena = arena,
                      .plan = plan,
                      .output = gk_output_tensor(plan),
                      .visits = GK_NEW(arena, size_t, plan->tensor_count),
                      .found = GK_NEW(arena, size_t, plan->tensor_count)};
    for (size_t i = 0; i < count; i++)
        pick_literals(m, patterns[i]);
    if (m->failed)
        return gk_fail_memory(err);
    for (size_t i = 0; i < plan->tensor_count; i++) {
        index_name(m, i, plan->tensors[i].name);
        if (&plan->tensors[i] == m->output)
            index_name(m, i, gk_cstr(GK_OUTPUT_NAME));
    }
    return gk_arena_check(arena, err);
}

/* The first failure is kept, and nothing is found after it. */
typedef struct {
    const char *pattern;
    pcre2_code *code;
    pcre2_match_data *data;
    int failure;
} regex;

static regex regex_open(const char *pattern) {
    regex r = {.pattern = pattern, .data = pcre2_match_data_create(1, NULL)};
    r.code =
        pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED, PCRE2_CASELESS, &r.failure, &(PCRE2_SIZE){0}, NULL);
    if (r.code)
        r.failure = r.data ? 0 : PCRE2_ERROR_NOMEMORY;
    return r;
}

static bool is_found(regex *r, gk_str name) {
    int result =
        r->failure ? PCRE2_ERROR_NOMATCH : pcre2_match(r->code, (PCRE2_SPTR)name.ptr, name.len, 0, 0, r->data, NULL);
    if (result < 0 && result != PCRE2_ERROR_NOMATCH)
        r->failure = result;
    return result >= 0;
}

static gk_status regex_close(regex *r, gk_error *err) {
    pcre2_match_data_free(r->data);
    pcre2_code_free(r->code);
    if (r->failure == 0)
        return GK_OK;
    if (r->failure == PCRE2_ERROR_HEAP_FAILED || r->failure == PCRE2_ERROR_NOMEMORY)
        return gk_fail_memory(err);
    PCRE2_UCHAR reason[128];
    pcre2_get_error_message(r->failure, reason, sizeof reason);
    return gk_fail(err, GK_ERR_ARGUMENT, "cannot use '%s' as a regular expression: %s; write .* for any text",
                   r->pattern, (const char *)reason);
}

gk_status gk_mark_matches(const char *pattern, const gk_plan *plan, gk_name_fn *name_at, size_t count, bool *marks,
                          gk_error *err) {
    regex r = regex_open(pattern);
    for (size_t i = 0; i < count; i++)
        marks[i] = is_found(&r, name_at(plan, i));
    return regex_close(&r, err);
}

static void try_tensor(gk_matcher *m, size_t index, regex *r) {
    const gk_tensor *tensor = &m->plan->tensors[index];
    if (m->visits[index] != m->visit &&
        (is_found(r, tensor->name) || (tensor == m->output && is_found(r, gk_cstr(GK_OUTPUT_NAME)))))
        m->found[m->found_count++] = index;
    m->visits[index] = m->visit;
}

gk_status gk_matcher_find(gk_matcher *m, const char *pattern, const size_t **found, size_t *count, gk_error *err) {
    regex r = regex_open(pattern);
    bool narrowed = pick_literals(m, pattern);
    m->visit++;
    m->found_count = 0;
    for (size_t i = 0; !narrowed && i < m->plan->tensor_count; i++)
        try_tensor(m, i, &r);
    for (size_t i = 0; narrowed && i < m->picks.len / sizeof(int32_t); i++)
        for (const holder *h = literal_at(m, ((int32_t *)m->picks.data)[i])->holders; h; h = h->next)
            try_tensor(m, h->tensor, &r);
    *found = m->found;
    *count = m->found_count;
    return regex_close(&r, err);
}
