/* A schema's `pattern` and `format`: regular expressions as the characters of a JSON string. */
#include <ctype.h>
#include <stdlib.h>

#include "text/grammar.h"
#include "text/tokenizer.h"

#define LEAP_YEAR "(\\d\\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
#define DATE                                                                                                           \
    "([1-9]\\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|" LEAP_YEAR      \
    "-02-29)"
#define CLOCK "([01]\\d|2[0-3]):[0-5]\\d"
#define TIME CLOCK ":[0-5]\\d(\\.\\d{1,6})?(Z|[-+]" CLOCK ")"
#define SPAN "T(\\d{1,4}H(\\d{1,4}M(\\d{1,6}S)?)?|\\d{1,4}M(\\d{1,6}S)?|\\d{1,6}S)"
#define HOST "([a-z0-9]{1,30}(-[a-z0-9]{1,30})?\\.){1,3}[a-z]{2,20}"
#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"

const char *gk_pattern_of_format(gk_str name) {
    static const char *const formats[][2] = {
        {"date", "^" DATE "$"},
        {"time", "^" TIME "$"},
        {"date-time", "^" DATE "T" TIME "$"},
        {"duration",
         "^P(\\d{1,4}W|(\\d{1,4}Y(\\d{1,4}M(\\d{1,4}D)?)?|\\d{1,4}M(\\d{1,4}D)?|\\d{1,4}D)(" SPAN ")?|" SPAN ")$"},
        {"email", "^[\\w+-]{1,20}(\\.[\\w+-]{1,20}){0,2}@" HOST "$"},
        {"hostname", "^" HOST "$"},
        {"ipv4", "^(" OCTET "\\.){3}" OCTET "$"},
        {"uuid", "^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$"}};
    for (size_t i = 0; i < GK_COUNT(formats); i++)
        if (gk_str_is(name, formats[i][0]))
            return formats[i][1];
    return NULL;
}

typedef struct {
    gk_grammar_builder *b;
    const char *at; /* It ends in a NUL. */
    int32_t any_char;
    gk_buf set; /* Of gk_char_range. */
} parser;

static void refuse(parser *p) {
    gk_grammar_fail(p->b, GK_ERR_UNSUPPORTED, "the schema's pattern cannot be enforced at '%.20s'; simplify it", p->at);
}

static bool take(parser *p, const char *word) {
    bool found = strncmp(p->at, word, strlen(word)) == 0;
    p->at += found ? strlen(word) : 0;
    return found;
}

static void add(parser *p, uint32_t low, uint32_t high) {
    gk_buf_append(&p->set, &(gk_char_range){low, high}, sizeof(gk_char_range));
}

/* Validators differ on what \d, \w and \s take beyond ASCII, so neither they nor their opposites write what is in
 * doubt. */
static void add_class(parser *p, int letter, bool negated) {
    static const gk_char_range spaces[] = {{0x1c, 0x1f},     {0x85, 0x85},     {0xa0, 0xa0},
                                           {0x1680, 0x1680}, {0x2000, 0x200a}, {0x2028, 0x202f},
                                           {0x205f, 0x205f}, {0x3000, 0x3000}, {0xfeff, 0xfeff}};
    for (const char *ends = letter == 'd' ? "09" : letter == 'w' ? "09AZaz__" : "\t\r  "; *ends; ends += 2)
        add(p, (uint8_t)ends[0], (uint8_t)ends[1]);
    if (negated && letter == 's')
        gk_buf_append(&p->set, spaces, sizeof spaces);
    else if (negated)
        add(p, 0x80, GK_LAST_CHAR);
}

static bool at_class(const parser *p, const char *letters) {
    return *p->at == '\\' && p->at[1] && strchr(letters, p->at[1]);
}

static uint32_t read_char(parser *p) {
    uint32_t code = 0;
    if (at_class(p, "tnvfr")) {
        static const char letters[] = "tnvfr";
        p->at += 2;
        return '\t' + (uint32_t)(strchr(letters, p->at[-1]) - letters);
    }
    p->at += *p->at == '\\' && ispunct((uint8_t)p->at[1]) ? 1 : 0;
    size_t len = gk_utf8_decode((gk_str){p->at, strnlen(p->at, 4)}, &code);
    p->at += len;
    return code;
}

/* A character that stands for itself. */
static uint32_t read_literal(parser *p) {
    const char *start = p->at;
    bool known = *start && (*start != '\\' || ispunct((uint8_t)start[1]) || at_class(p, "tnvfr"));
    uint32_t code = known ? read_char(p) : 0;
    if (p->at == start)
        refuse(p);
    return code;
}

/* One of the set, or one outside it, as JSON spells it. It empties the set. */
static gk_phrase spell(parser *p, bool negated) {
    static const gk_char_range special[] = {{0, 0x1f}, {'"', '"'}, {'\\', '\\'}},
                               plain[] = {{' ', '"' - 1}, {'"' + 1, '\\' - 1}, {'\\' + 1, GK_LAST_CHAR}};
    static const char escaped[] = "\"\\\n\r\t", letters[] = "\"\\nrt";
    const gk_char_range *ranges = (const void *)p->set.data;
    size_t count = p->set.len / sizeof *ranges;
    gk_phrase any = {0};
    for (size_t k = 0; escaped[k]; k++) {
        bool inside = false;
        for (size_t i = 0; i < count; i++)
            inside |= ranges[i].low <= (uint8_t)escaped[k] && (uint8_t)escaped[k] <= ranges[i].high;
        if (inside != negated)
            any = gk_phrase_or(p->b, any, gk_phrase_text(p->b, (gk_str){(char[]){'\\', letters[k]}, 2}));
    }
    gk_buf kept = {0};
    gk_buf_append(&kept, special, negated ? sizeof special : 0);
    for (size_t i = 0; i < count; i++)
        for (size_t k = 0; k < GK_COUNT(plain); k++) {
            gk_char_range part = {GK_MAX(ranges[i].low, plain[k].low), GK_MIN(ranges[i].high, plain[k].high)};
            gk_buf_append(&kept, &part, part.low <= part.high ? sizeof part : 0);
        }
    any = gk_phrase_or(p->b, any, gk_phrase_chars(p->b, (void *)kept.data, kept.len / sizeof *ranges, negated));
    p->b->arena.failed |= kept.failed || p->set.failed;
    gk_buf_free(&kept);
    p->set.len = 0;
    return any;
}

static gk_phrase read_set(parser *p) {
    bool negated = take(p, "^");
    do {
        if (at_class(p, "dws")) {
            add_class(p, p->at[1], negated);
            p->at += 2;
            continue;
        }
        if (*p->at == ']' || *p->at == '[') /* Dialects read these differently. */
            refuse(p);
        uint32_t low = read_literal(p), high = *p->at && p->at[1] != ']' && take(p, "-") ? read_literal(p) : low;
        if (high < low)
            refuse(p);
        add(p, low, high);
    } while (gk_grammar_ok(p->b) && !take(p, "]"));
    return spell(p, negated);
}

static gk_phrase read_choices(parser *p, int depth);

static gk_phrase read_atom(parser *p, int depth) {
    if (take(p, "["))
        return read_set(p);
    if (take(p, "(?:") || take(p, "(")) {
        gk_phrase group = read_choices(p, depth + 1);
        if (!take(p, ")"))
            refuse(p);
        return group;
    }
    bool negated = at_class(p, "DWS");
    if (at_class(p, "dwsDWS")) {
        add_class(p, tolower((uint8_t)p->at[1]), negated);
        p->at += 2;
    } else if ((negated = take(p, "."))) {
        add(p, '\n', '\n');
        add(p, '\r', '\r');
        add(p, 0x2028, 0x2029);
    } else if (strchr("^$*+?{", *p->at)) {
        refuse(p);
    } else {
        uint32_t code = read_literal(p);
        add(p, code, code);
    }
    return spell(p, negated);
}

static int32_t read_count(parser *p) {
    char *end = NULL;
    long count = isdigit((uint8_t)*p->at) ? strtol(p->at, &end, 10) : -1;
    if (count < 0 || count > GK_MAX_REPEATS) {
        refuse(p);
        return 0;
    }
    p->at = end;
    return (int32_t)count;
}

static gk_phrase read_repetition(parser *p, int depth) {
    gk_phrase atom = read_atom(p, depth);
    int32_t least = *p->at == '+', most = *p->at == '?' ? 1 : GK_UNBOUNDED;
    if (take(p, "{")) {
        least = read_count(p);
        most = !take(p, ",") ? least : *p->at == '}' ? GK_UNBOUNDED : read_count(p);
        if (least > most || !take(p, "}"))
            refuse(p);
    } else if (!take(p, "*") && !take(p, "+") && !take(p, "?")) {
        return atom;
    }
    take(p, "?"); /* A lazy one matches the same texts. */
    return gk_phrase_repeat(p->b, gk_rule_of(p->b, atom), least, most);
}

static gk_phrase anything(parser *p) {
    return gk_phrase_repeat(p->b, p->any_char, 0, GK_UNBOUNDED);
}

/* Only the outermost choices may have anchors. Without them, a match may lie anywhere in the string. */
static gk_phrase read_choices(parser *p, int depth) {
    gk_phrase any = {0};
    if (depth > GK_MAX_GRAMMAR_DEPTH)
        refuse(p);
    do {
        gk_phrase all = depth > 0 || take(p, "^") ? gk_phrase_empty(p->b) : anything(p);
        while (gk_grammar_ok(p->b) && !strchr("|)$", *p->at))
            all = gk_phrase_then(p->b, all, read_repetition(p, depth));
        any = gk_phrase_or(p->b, any, depth > 0 || take(p, "$") ? all : gk_phrase_then(p->b, all, anything(p)));
    } while (gk_grammar_ok(p->b) && take(p, "|"));
    return any;
}

gk_phrase gk_phrase_pattern(gk_grammar_builder *b, const char *pattern, int32_t any_char) {
    parser p = {b, pattern, any_char};
    gk_phrase phrase = read_choices(&p, 0);
    if (*p.at)
        refuse(&p);
    gk_buf_free(&p.set);
    return phrase;
}
