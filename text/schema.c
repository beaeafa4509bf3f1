/* JSON Schema to a grammar. Every text that the grammar allows is valid, but not every valid text is allowed:
 * docs/grammar.md says which are left out. */
#include <errno.h>
#include <math.h>
#include <stdlib.h>

#include "text/grammar.h"
#include "text/json.h"

enum { MAX_NAME_BYTES = 256, MAX_WORK = 1 << 22 };

static const char json_rules[] =
    "space ::= (\" \" | \"\\n\"{1,2} [ \\t]{0,32})?\n"
    "comma ::= \",\" space\n"
    "colon ::= \":\" space\n"
    "digit ::= [0-9]\n"
    "hex ::= [0-9a-fA-F]\n"
    "char ::= [^\"\\\\\\x00-\\x1f] | \"\\\\\" ([\"\\\\/bfnrt] | \"u\" ([0-9a-cefA-CEF] hex | [dD] [0-7]) hex hex)\n"
    "string-end ::= char* \"\\\"\"\n"
    "integer ::= \"-\"? (\"0\" | [1-9] digit{0,17})\n"
    "number ::= integer (\".\" digit{1,17})? ([eE] [-+]? digit{1,2})?\n"
    "member ::= \"\\\"\" string-end colon value\n"
    "object ::= \"{\" space (member (comma member)* space)? \"}\"\n"
    "array ::= \"[\" space (value (comma value)* space)? \"]\"\n"
    "value ::= object | array | \"\\\"\" string-end | number | \"true\" | \"false\" | \"null\"\n";

static const char annotations[] = "title description default examples deprecated readOnly writeOnly $comment $schema "
                                  "$defs definitions contentMediaType contentEncoding discriminator";

enum { NUL = 1, BOOLEAN = 2, INTEGER = 4, FRACTION = 8, STRING = 16, ARRAY = 32, OBJECT = 64, ANY = 127 };
enum { NUMBER = INTEGER | FRACTION };

typedef enum {
    REF,
    ALL_OF,
    ANY_OF,
    ONE_OF,
    TYPE,
    ENUM,
    CONST,
    MINIMUM,
    ABOVE,
    MAXIMUM,
    BELOW,
    MIN_LENGTH,
    MAX_LENGTH,
    PATTERN,
    FORMAT,
    ITEMS,
    PREFIX_ITEMS,
    MIN_ITEMS,
    MAX_ITEMS,
    PROPERTIES,
    ADDITIONAL,
    REQUIRED,
    KEYWORD_COUNT
} keyword;

static const struct {
    const char *name;
    unsigned takes, limits; /* The types that its value may have, and those of which it speaks. */
} keywords[KEYWORD_COUNT] = {
    [REF] = {"$ref", STRING},
    [ALL_OF] = {"allOf", ARRAY},
    [ANY_OF] = {"anyOf", ARRAY},
    [ONE_OF] = {"oneOf", ARRAY},
    [TYPE] = {"type", STRING | ARRAY},
    [ENUM] = {"enum", ARRAY},
    [CONST] = {"const", ANY},
    [MINIMUM] = {"minimum", NUMBER, NUMBER},
    [ABOVE] = {"exclusiveMinimum", NUMBER, NUMBER},
    [MAXIMUM] = {"maximum", NUMBER, NUMBER},
    [BELOW] = {"exclusiveMaximum", NUMBER, NUMBER},
    [MIN_LENGTH] = {"minLength", INTEGER, STRING},
    [MAX_LENGTH] = {"maxLength", INTEGER, STRING},
    [PATTERN] = {"pattern", STRING, STRING},
    [FORMAT] = {"format", STRING, STRING},
    [ITEMS] = {"items", OBJECT | BOOLEAN, ARRAY},
    [PREFIX_ITEMS] = {"prefixItems", ARRAY, ARRAY},
    [MIN_ITEMS] = {"minItems", INTEGER, ARRAY},
    [MAX_ITEMS] = {"maxItems", INTEGER, ARRAY},
    [PROPERTIES] = {"properties", OBJECT, OBJECT},
    [ADDITIONAL] = {"additionalProperties", OBJECT | BOOLEAN, OBJECT},
    [REQUIRED] = {"required", ARRAY, OBJECT},
};

/* The keywords that hold for one value, gathered from one schema or from several. */
typedef struct {
    json_object *values[KEYWORD_COUNT];
    unsigned given, excluded; /* A bit for each keyword but `type`; the types that are ruled out. */
} demands;

typedef struct {
    gk_grammar_builder *b;
    json_object *root;
    gk_strmap rules, refs;
    gk_buf targets; /* Of references, in the order in which they were met. */
    size_t work;
    int depth;
} compiler;

typedef struct {
    json_object *schema;
    int32_t rule;
} target;

static gk_phrase compile(compiler *c, json_object *schema);

/* ---- Reading keywords */

static bool spend(compiler *c, size_t work) {
    if ((c->work += work) > MAX_WORK)
        gk_grammar_fail(c->b, GK_ERR_LIMIT, "the schema's parts combine in too many ways; simplify it");
    return gk_grammar_ok(c->b);
}

static bool has(const demands *d, keyword key) {
    return d->given >> key & 1;
}

static size_t length_of(const json_object *array) {
    return array ? json_object_array_length(array) : 0;
}

static gk_str text_of(json_object *string) {
    return string ? (gk_str){json_object_get_string(string), (size_t)json_object_get_string_len(string)} : gk_cstr("");
}

static unsigned type_of(const json_object *json) {
    switch (json_object_get_type(json)) {
    case json_type_boolean: return BOOLEAN;
    case json_type_int: return INTEGER;
    case json_type_double: return fmod(json_object_get_double(json), 1) == 0 ? INTEGER : FRACTION;
    case json_type_string: return STRING;
    case json_type_array: return ARRAY;
    case json_type_object: return OBJECT;
    default: return NUL;
    }
}

static long double number_of(const json_object *json, long double otherwise) {
    if (json_object_is_type(json, json_type_int))
        return json_object_get_int64(json) < 0 ? (long double)json_object_get_int64(json)
                                               : (long double)json_object_get_uint64(json);
    return json ? json_object_get_double(json) : otherwise;
}

static gk_number_range range_of(const demands *d) {
    return (gk_number_range){number_of(d->values[MINIMUM], -INFINITY), number_of(d->values[ABOVE], -INFINITY),
                             number_of(d->values[MAXIMUM], INFINITY), number_of(d->values[BELOW], INFINITY)};
}

static int32_t count_of(compiler *c, const demands *d, keyword key) {
    bool is_most = key == MAX_LENGTH || key == MAX_ITEMS;
    long double count = number_of(d->values[key], is_most ? GK_UNBOUNDED : 0);
    if (count >= 0 && (is_most || count <= GK_MAX_REPEATS))
        return count < GK_UNBOUNDED ? (int32_t)count : GK_UNBOUNDED;
    gk_grammar_fail(c->b, count < 0 ? GK_ERR_FORMAT : GK_ERR_LIMIT, "the schema's %s is not from 0 to %d; change it",
                    keywords[key].name, GK_MAX_REPEATS);
    return 0;
}

static unsigned types_named(compiler *c, json_object *name) {
    static const char *const names[] = {"null", "boolean", "integer", "number", "string", "array", "object"};
    for (size_t i = 0; i < GK_COUNT(names); i++)
        if (type_of(name) == STRING && gk_str_is(text_of(name), names[i]))
            return 1u << i == FRACTION ? NUMBER : 1u << i;
    gk_grammar_fail(c->b, GK_ERR_FORMAT,
                    "the schema has the type '%.*s'; use null, boolean, integer, number, string, array or object",
                    GK_STR_ARG(text_of(name)));
    return 0;
}

static void refuse_together(compiler *c, keyword one, keyword other) {
    gk_grammar_fail(c->b, GK_ERR_UNSUPPORTED,
                    "the schema's %s cannot be enforced together with %s for the same value; merge them by hand",
                    keywords[one].name, keywords[other].name);
}

static void read_keyword(compiler *c, demands *d, const char *name, json_object *value) {
    keyword key = 0;
    while (key < KEYWORD_COUNT && strcmp(keywords[key].name, name) != 0)
        key++;
    if (key == KEYWORD_COUNT) {
        gk_grammar_fail(c->b, GK_ERR_UNSUPPORTED, "the schema's keyword '%.200s' cannot be enforced; remove it", name);
    } else if (!(type_of(value) & keywords[key].takes)) {
        gk_grammar_fail(c->b, GK_ERR_FORMAT,
                        "the schema's %s has the wrong kind of value; write it as draft 2020-12 does", name);
    } else if (key == FORMAT && !gk_pattern_of_format(text_of(value))) {
        gk_grammar_fail(c->b, GK_ERR_UNSUPPORTED,
                        "the schema's format '%.*s' cannot be enforced; remove it, or use a pattern or a range",
                        GK_STR_ARG(text_of(value)));
    } else if (key == TYPE) {
        unsigned types = type_of(value) == STRING ? types_named(c, value) : 0;
        for (size_t i = 0; type_of(value) == ARRAY && i < length_of(value) && spend(c, 1); i++)
            types |= types_named(c, json_object_array_get_idx(value, i));
        d->excluded |= ANY & ~types;
    } else if (has(d, key)) {
        refuse_together(c, key, key);
    } else {
        d->values[key] = value;
        d->given |= 1u << key;
    }
}

static bool is_annotation(const char *name, const json_object *value) {
    return gk_is_listed(annotations, gk_cstr(name)) || strncmp(name, "x-", 2) == 0 ||
           (strcmp(name, "uniqueItems") == 0 && type_of(value) == BOOLEAN && !json_object_get_boolean(value));
}

static void gather(compiler *c, demands *d, json_object *schema) {
    /* What the first of each pair covers depends on the second in the same schema. */
    static const keyword pairs[][2] = {{ADDITIONAL, PROPERTIES}, {ITEMS, PREFIX_ITEMS}};
    if (type_of(schema) != OBJECT) {
        if (type_of(schema) != BOOLEAN)
            gk_grammar_fail(c->b, GK_ERR_FORMAT,
                            "a schema must be an object, such as {\"type\": \"string\"}; make it one");
        d->excluded |= json_object_get_boolean(schema) ? 0 : ANY;
        return;
    }
    demands before = *d;
    json_object_object_foreach(schema, name, value) {
        if (!spend(c, 1 + strlen(name)))
            return;
        if (!is_annotation(name, value) && !(schema == c->root && strcmp(name, "$id") == 0))
            read_keyword(c, d, name, value);
    }
    for (size_t i = 0; i < GK_COUNT(pairs); i++)
        if (has(d, pairs[i][0]) && has(d, pairs[i][1]) && has(&before, pairs[i][0]) != has(&before, pairs[i][1]))
            refuse_together(c, pairs[i][0], pairs[i][1]);
}

/* ---- Values */

static int32_t rule(const compiler *c, const char *name) {
    return gk_strmap_get(&c->rules, gk_cstr(name));
}

static gk_phrase call(compiler *c, const char *name) {
    return gk_phrase_call(c->b, rule(c, name));
}

static gk_phrase text(compiler *c, const char *bytes) {
    return gk_phrase_text(c->b, gk_cstr(bytes));
}

/* json-c reads NaN, and puts a larger integer at the end of the range. */
static bool has_odd_number(json_object *json) {
    unsigned type = type_of(json);
    if (json_object_is_type(json, json_type_int))
        return json_object_get_int64(json) == INT64_MIN || json_object_get_uint64(json) == UINT64_MAX;
    for (size_t i = 0; type == ARRAY && i < length_of(json); i++)
        if (has_odd_number(json_object_array_get_idx(json, i)))
            return true;
    if (type == OBJECT) {
        json_object_iter member;
        json_object_object_foreachC(json, member) {
            if (has_odd_number(member.val))
                return true;
        }
    }
    return type == FRACTION && !isfinite(json_object_get_double(json));
}

static gk_phrase literal(compiler *c, json_object *value) {
    errno = 0;
    const char *json = json_object_to_json_string_ext(value, JSON_C_TO_STRING_PLAIN | JSON_C_TO_STRING_NOSLASHESCAPE);
    c->b->arena.failed |= !json || errno == ENOMEM;
    if (has_odd_number(value))
        gk_grammar_fail(c->b, GK_ERR_FORMAT, "the schema lists NaN or a number past 64 bits; make it a string");
    if (json && !gk_is_utf8(gk_cstr(json)))
        gk_grammar_fail(c->b, GK_ERR_FORMAT, "the schema has a string that is not Unicode; mend its escapes");
    return json ? text(c, json) : (gk_phrase){0};
}

static bool meets(compiler *c, const demands *d, json_object *value) {
    unsigned type = type_of(value);
    if (type & d->excluded)
        return false;
    if (type & NUMBER) {
        gk_number_range range = range_of(d);
        return gk_number_in_range(&range, number_of(value, 0));
    }
    if (type == STRING && !has(d, PATTERN) && !has(d, FORMAT)) {
        gk_str string = text_of(value);
        int32_t chars = 0;
        for (size_t at = 0; at < string.len && spend(c, 1); at += gk_char_bytes(string, at))
            chars++;
        return chars >= count_of(c, d, MIN_LENGTH) && chars <= count_of(c, d, MAX_LENGTH);
    }
    for (keyword key = 0; key < KEYWORD_COUNT; key++)
        if (has(d, key) && (keywords[key].limits & type))
            refuse_together(c, has(d, CONST) ? CONST : ENUM, key);
    return true;
}

static gk_phrase listed_values(compiler *c, const demands *d) {
    gk_phrase any = {0};
    for (size_t i = 0; i < (has(d, ENUM) ? length_of(d->values[ENUM]) : 1) && spend(c, 1); i++) {
        json_object *value = has(d, ENUM) ? json_object_array_get_idx(d->values[ENUM], i) : d->values[CONST];
        if ((!has(d, CONST) || json_object_equal(value, d->values[CONST])) && meets(c, d, value))
            any = gk_phrase_or(c->b, any, literal(c, value));
    }
    return any;
}

static gk_phrase number(compiler *c, const demands *d, bool whole) {
    gk_number_range range = range_of(d);
    if (!has(d, MINIMUM) && !has(d, ABOVE) && !has(d, MAXIMUM) && !has(d, BELOW))
        return call(c, whole ? "integer" : "number");
    spend(c, 512);
    return gk_phrase_number(c->b, &range, whole, rule(c, "digit"));
}

static gk_phrase matching(compiler *c, const demands *d) {
    keyword own = has(d, PATTERN) ? PATTERN : FORMAT;
    for (keyword key = MIN_LENGTH; key <= FORMAT; key++)
        if (key != own && has(d, key))
            refuse_together(c, own, key);
    gk_str given = text_of(d->values[own]);
    const char *pattern = own == PATTERN ? given.ptr : gk_pattern_of_format(given);
    return pattern && spend(c, strlen(pattern)) ? gk_phrase_pattern(c->b, pattern, rule(c, "char")) : (gk_phrase){0};
}

static gk_phrase string(compiler *c, const demands *d) {
    gk_phrase chars =
        has(d, PATTERN) || has(d, FORMAT)
            ? matching(c, d)
            : gk_phrase_repeat(c->b, rule(c, "char"), count_of(c, d, MIN_LENGTH), count_of(c, d, MAX_LENGTH));
    return GK_SEQUENCE(c->b, text(c, "\""), chars, text(c, "\""));
}

static gk_phrase enclosed(compiler *c, const char *open, gk_phrase content, bool may_be_empty, const char *close) {
    content = gk_phrase_then(c->b, content, call(c, "space"));
    return GK_SEQUENCE(c->b, text(c, open), call(c, "space"),
                       may_be_empty ? gk_phrase_optional(c->b, content) : content, text(c, close));
}

static int32_t rule_for(compiler *c, json_object *schema) {
    return schema ? gk_rule_of(c->b, compile(c, schema)) : rule(c, "value");
}

/* Each after a comma. */
static gk_phrase more(compiler *c, int32_t item, int32_t least, int32_t most) {
    gk_phrase one = GK_SEQUENCE(c->b, call(c, "comma"), gk_phrase_call(c->b, item));
    return gk_phrase_repeat(c->b, gk_rule_of(c->b, one), least, most);
}

static gk_phrase array(compiler *c, const demands *d) {
    gk_grammar_builder *b = c->b;
    int32_t least = count_of(c, d, MIN_ITEMS), most = count_of(c, d, MAX_ITEMS), item = rule_for(c, d->values[ITEMS]);
    int32_t listed = (int32_t)length_of(d->values[PREFIX_ITEMS]), head = GK_MIN(GK_MAX(listed, 1), most);
    if (least > most || most == 0)
        return enclosed(c, "[", (gk_phrase){0}, least == 0, "]");
    gk_phrase rest = more(c, item, GK_MAX(least - head, 0), most == GK_UNBOUNDED ? most : most - head);
    for (int32_t i = head; i-- > 0 && gk_grammar_ok(b);) {
        gk_phrase one = listed ? compile(c, json_object_array_get_idx(d->values[PREFIX_ITEMS], (size_t)i))
                               : gk_phrase_call(b, item);
        rest = gk_phrase_then(b, i > 0 ? gk_phrase_then(b, call(c, "comma"), one) : one, rest);
        rest = i > 0 && i >= least ? gk_phrase_optional(b, rest) : rest;
    }
    return enclosed(c, "[", rest, least == 0, "]");
}

/* ---- Objects */

static int by_name(const void *left, const void *right) {
    return gk_str_compare(*(const gk_str *)left, *(const gk_str *)right);
}

/* The rest of a name that is none of the sorted `names`, all of which share the `at` bytes so far. It must part from
 * them at a plain character, since an escape could spell one of them in another way. */
static gk_phrase other_name(compiler *c, const gk_str *names, size_t count, size_t at) {
    gk_grammar_builder *b = c->b;
    if (at > MAX_NAME_BYTES)
        gk_grammar_fail(b, GK_ERR_LIMIT, "beside additionalProperties, a name may have at most %d bytes; shorten it",
                        MAX_NAME_BYTES);
    gk_char_range *taken = GK_NEW(&b->arena, gk_char_range, count + 3);
    if (!spend(c, count))
        return (gk_phrase){0};
    size_t taken_count = 0, first = 0;
    taken[taken_count++] = (gk_char_range){0, 0x1f};
    taken[taken_count++] = (gk_char_range){'"', '"'};
    taken[taken_count++] = (gk_char_range){'\\', '\\'};
    while (first < count && names[first].len == at)
        first++;
    gk_phrase any = first > 0 ? (gk_phrase){0} : text(c, "\"");
    for (size_t end; first < count; first = end) {
        uint32_t code = 0;
        gk_str next = {names[first].ptr + at, gk_char_bytes(names[first], at)};
        gk_utf8_decode(next, &code);
        for (end = first + 1; end < count && strncmp(names[end].ptr + at, next.ptr, next.len) == 0;)
            end++;
        if (code < ' ' || code == '"' || code == '\\')
            continue;
        taken[taken_count++] = (gk_char_range){code, code};
        gk_phrase rest = other_name(c, names + first, end - first, at + next.len);
        any = gk_phrase_or(b, any, gk_phrase_then(b, gk_phrase_text(b, next), rest));
    }
    return gk_phrase_or(b, any, GK_SEQUENCE(b, gk_phrase_chars(b, taken, taken_count, true), call(c, "string-end")));
}

/* An object's members so far: the ways to have written some, and the way to have written none. */
typedef struct {
    gk_phrase some, none;
    int32_t start;
} members;

/* Both ways begin at `start`, so only their ends matter. */
static void add_member(compiler *c, members *m, gk_phrase member, bool required) {
    gk_grammar_builder *b = c->b;
    gk_phrase comma = gk_phrase_then(b, call(c, "comma"), member), after = gk_phrase_empty(b);
    gk_phrase_then(b, member, after);
    gk_phrase_then(b, m->some,
                   gk_phrase_step(b, (gk_grammar_step){GK_MATCH_FORK, comma.first, required ? 0 : after.first}));
    gk_phrase none =
        gk_phrase_then(b, m->none, gk_phrase_step(b, (gk_grammar_step){GK_MATCH_FORK, .other = member.first}));
    m->none = required ? (gk_phrase){0} : none;
    m->some = after;
}

static gk_phrase property(compiler *c, gk_str name, gk_phrase value) {
    json_object *json = json_object_new_string_len(name.ptr, (int)name.len);
    c->b->arena.failed |= !json;
    gk_phrase all = GK_SEQUENCE(c->b, literal(c, json), call(c, "colon"), value);
    json_object_put(json);
    return all;
}

/* The declared properties come first, in order; then the other required ones; then any more. */
static gk_phrase object(compiler *c, const demands *d) {
    gk_grammar_builder *b = c->b;
    json_object *declared = d->values[PROPERTIES], *required = d->values[REQUIRED], *additional = d->values[ADDITIONAL];
    size_t count = 0, most = length_of(required) + (declared ? (size_t)json_object_object_length(declared) : 0);
    gk_str *names = GK_NEW(&b->arena, gk_str, most);
    gk_strmap missing = {0};
    for (size_t i = 0; i < length_of(required) && gk_grammar_ok(b); i++) {
        json_object *name = json_object_array_get_idx(required, i);
        if (type_of(name) != STRING)
            gk_grammar_fail(b, GK_ERR_FORMAT, "the schema's required holds something that is not a name; remove that");
        b->arena.failed |= spend(c, 1 + text_of(name).len) && !gk_strmap_put(&missing, text_of(name), 1);
    }
    members m = {.none = gk_phrase_empty(b)};
    m.start = m.none.first;
    if (declared) {
        json_object_object_foreach(declared, name, schema) {
            if (!spend(c, 1))
                break;
            gk_str key = names[count++] = gk_cstr(name);
            add_member(c, &m, property(c, key, compile(c, schema)), gk_strmap_get(&missing, key) > 0);
            b->arena.failed |= !gk_strmap_put(&missing, key, 0);
        }
    }
    int32_t other = rule_for(c, additional);
    for (size_t i = 0; i < length_of(required) && gk_grammar_ok(b); i++) {
        gk_str key = text_of(json_object_array_get_idx(required, i));
        if (gk_strmap_get(&missing, key) > 0)
            add_member(c, &m, property(c, names[count++] = key, gk_phrase_call(b, other)), true);
        b->arena.failed |= !gk_strmap_put(&missing, key, 0);
    }
    gk_strmap_free(&missing);
    if ((additional ? other != GK_MATCH_DEAD : !declared) && gk_grammar_ok(b)) {
        qsort(names, count, sizeof *names, by_name);
        int32_t extra = gk_rule_of(b, GK_SEQUENCE(b, text(c, "\""), other_name(c, names, count, 0), call(c, "colon"),
                                                  gk_phrase_call(b, other)));
        add_member(c, &m, GK_SEQUENCE(b, gk_phrase_call(b, extra), more(c, extra, 0, GK_UNBOUNDED)), false);
    }
    return enclosed(c, "{", (gk_phrase){m.start, m.some.last}, m.none.first != 0, "}");
}

/* ---- Schemas */

static gk_phrase by_type(compiler *c, const demands *d) {
    gk_grammar_builder *b = c->b;
    unsigned types = ANY & ~d->excluded, implied = 0;
    for (keyword key = 0; key < KEYWORD_COUNT; key++)
        implied |= has(d, key) ? keywords[key].limits : 0;
    if (types == ANY && !implied)
        return call(c, "value");
    types = types == ANY ? implied : types;
    gk_phrase any = types & NUL ? text(c, "null") : (gk_phrase){0};
    if (types & BOOLEAN)
        any = gk_phrase_or(b, any, gk_phrase_or(b, text(c, "true"), text(c, "false")));
    if (types & NUMBER)
        any = gk_phrase_or(b, any, number(c, d, !(types & FRACTION)));
    if (types & STRING)
        any = gk_phrase_or(b, any, string(c, d));
    if (types & ARRAY)
        any = gk_phrase_or(b, any, array(c, d));
    return types & OBJECT ? gk_phrase_or(b, any, object(c, d)) : any;
}

static json_object *resolve(compiler *c, gk_str ref) {
    char *pointer = GK_NEW(&c->b->arena, char, ref.len + 1);
    json_object *found = NULL;
    if (!spend(c, ref.len))
        return NULL;
    for (size_t at = 1, len = 0; at < ref.len; at++) {
        char hex[3] = {0};
        if (ref.ptr[at] == '%' && at + 2 < ref.len) {
            memcpy(hex, ref.ptr + at + 1, 2);
            at += 2;
        }
        pointer[len++] = (char)(*hex ? strtol(hex, NULL, 16) : ref.ptr[at]);
    }
    errno = 0;
    if (!gk_str_starts(ref, "#") || json_pointer_get(c->root, pointer, &found) != 0) {
        c->b->arena.failed |= errno == ENOMEM;
        gk_grammar_fail(c->b, GK_ERR_FORMAT,
                        "the schema's $ref '%.*s' names no part of the schema itself; use one like #/$defs/name",
                        GK_STR_ARG(ref));
    }
    return found;
}

/* Its target is compiled later, so that a long chain of references needs no deep recursion. */
static int32_t rule_at(compiler *c, gk_str ref) {
    int32_t known = gk_strmap_get(&c->refs, ref);
    if (known >= 0)
        return known;
    target later = {resolve(c, ref), gk_rule_declare(c->b, gk_arena_str(&c->b->arena, ref))};
    gk_buf_append(&c->targets, &later, sizeof later);
    c->b->arena.failed |= c->targets.failed || !gk_strmap_put(&c->refs, ref, later.rule);
    return later.rule;
}

static json_object *take(demands *d, keyword key) {
    json_object *value = d->values[key];
    d->values[key] = NULL;
    d->given &= ~(1u << key);
    return value;
}

/* Some of what a schema demands, which is enough to tell it from another. */
static demands outline(compiler *c, json_object *schema) {
    demands d = {0};
    gather(c, &d, schema);
    for (int depth = 0; has(&d, REF) && depth < GK_MAX_GRAMMAR_DEPTH && gk_grammar_ok(c->b); depth++) {
        schema = resolve(c, text_of(d.values[REF]));
        d = (demands){0};
        gather(c, &d, schema);
    }
    return d;
}

static size_t listed_count(const demands *d) {
    return has(d, CONST) ? 1 : length_of(d->values[ENUM]);
}

static json_object *listed_at(const demands *d, size_t index) {
    return has(d, CONST) ? d->values[CONST] : json_object_array_get_idx(d->values[ENUM], index);
}

static bool may_be_equal(compiler *c, json_object *one, json_object *other) {
    unsigned type = type_of(one);
    if (!spend(c, 1 + (type == STRING ? text_of(one).len : 0)) || type != type_of(other))
        return false;
    return type & NUMBER ? json_object_get_double(one) == json_object_get_double(other)
                         : type & (ARRAY | OBJECT) || json_object_equal(one, other);
}

/* True only if no value can meet both: by their types, their listed values, or those of a required property. */
static bool exclude(compiler *c, json_object *one, json_object *other, bool by_property) {
    demands a = outline(c, one), b = outline(c, other);
    unsigned shared = ANY & ~a.excluded & ~b.excluded;
    bool apart = listed_count(&a) > 0 && listed_count(&b) > 0;
    for (size_t i = 0; apart && i < listed_count(&a) && gk_grammar_ok(c->b); i++)
        for (size_t k = 0; apart && k < listed_count(&b); k++)
            apart = !may_be_equal(c, listed_at(&a, i), listed_at(&b, k));
    for (size_t i = 0; by_property && shared == OBJECT && !apart && i < length_of(a.values[REQUIRED]); i++) {
        gk_str name = text_of(json_object_array_get_idx(a.values[REQUIRED], i));
        if (!spend(c, 1 + name.len))
            break;
        json_object *left = json_object_object_get(a.values[PROPERTIES], name.ptr),
                    *right = json_object_object_get(b.values[PROPERTIES], name.ptr);
        apart = left && right && exclude(c, left, right, false);
    }
    return apart || !shared;
}

/* Where its choices exclude one another, oneOf is anyOf. */
static json_object *exclusive(compiler *c, json_object *choices) {
    for (size_t i = 0; i < length_of(choices); i++)
        for (size_t k = 0; k < i && spend(c, 1); k++) {
            json_object *one = json_object_array_get_idx(choices, i), *other = json_object_array_get_idx(choices, k);
            if (!exclude(c, one, other, true) && !exclude(c, other, one, true))
                gk_grammar_fail(c->b, GK_ERR_UNSUPPORTED,
                                "the schema's oneOf has choices that may overlap; use anyOf, or require a property "
                                "whose const tells them apart");
        }
    return choices;
}

static gk_phrase compile_with(compiler *c, demands d, json_object *schema);

static gk_phrase satisfy(compiler *c, demands d) {
    if (has(&d, REF)) {
        gk_str ref = text_of(take(&d, REF));
        return d.given || d.excluded ? compile_with(c, d, resolve(c, ref)) : gk_phrase_call(c->b, rule_at(c, ref));
    }
    if (has(&d, ALL_OF)) {
        json_object *all = take(&d, ALL_OF);
        for (size_t i = 1; i < length_of(all) && spend(c, 1); i++)
            gather(c, &d, json_object_array_get_idx(all, i));
        return compile_with(c, d, json_object_array_get_idx(all, 0));
    }
    if (!has(&d, ANY_OF) && !has(&d, ONE_OF))
        return has(&d, ENUM) || has(&d, CONST) ? listed_values(c, &d) : by_type(c, &d);
    json_object *choices = has(&d, ANY_OF) ? take(&d, ANY_OF) : exclusive(c, take(&d, ONE_OF));
    gk_phrase any = {0};
    for (size_t i = 0; i < length_of(choices) && gk_grammar_ok(c->b); i++)
        any = gk_phrase_or(c->b, any, compile_with(c, d, json_object_array_get_idx(choices, i)));
    return any;
}

static gk_phrase compile_with(compiler *c, demands d, json_object *schema) {
    if (++c->depth > GK_MAX_GRAMMAR_DEPTH)
        gk_grammar_fail(c->b, GK_ERR_LIMIT, "the schema is more than %d deep; let a recursive $ref stand alone",
                        GK_MAX_GRAMMAR_DEPTH);
    gather(c, &d, schema);
    gk_phrase phrase = spend(c, 1) ? satisfy(c, d) : (gk_phrase){0};
    c->depth--;
    return phrase;
}

static gk_phrase compile(compiler *c, json_object *schema) {
    return compile_with(c, (demands){0}, schema);
}

static json_object *parse(gk_grammar_builder *b, gk_str source) {
    gk_json_reading read = gk_json_read(&b->arena, source, GK_MAX_GRAMMAR_DEPTH, JSON_TOKENER_STRICT);
    for (const char *at = strchr(source.ptr, '\\'); at && at[1]; at = strchr(at + 2, '\\'))
        if (strncmp(at, "\\u0000", 6) == 0) /* json-c would cut a name there. */
            gk_grammar_fail(b, GK_ERR_UNSUPPORTED, "the schema holds the character U+0000; remove it");
    if (read.too_deep)
        gk_grammar_fail(b, GK_ERR_LIMIT, "the schema is more than %d deep; move parts to $defs", GK_MAX_GRAMMAR_DEPTH);
    if (read.fault)
        gk_grammar_fail(b, GK_ERR_FORMAT, "the schema is not JSON (%s); mend it near byte %zu", read.fault, read.end);
    return read.value;
}

gk_status gk_grammar_from_schema(gk_str json_schema, const gk_tokenizer *tokenizer, gk_grammar **out, gk_error *err) {
    GK_REQUIRE(out);
    *out = NULL;
    GK_REQUIRE(tokenizer);
    gk_grammar_builder b;
    compiler c = {&b, parse(&b, gk_grammar_begin(&b, "schema", json_schema))};
    gk_gbnf_read(&b, gk_cstr(json_rules), tokenizer, &c.rules);
    int32_t root = gk_rule_of(&b, GK_SEQUENCE(&b, call(&c, "space"), compile(&c, c.root)));
    for (size_t i = 0; i < c.targets.len / sizeof(target) && gk_grammar_ok(&b); i++) {
        target next = ((const target *)c.targets.data)[i];
        gk_rule_define(&b, next.rule, compile(&c, next.schema));
    }
    gk_strmap_free(&c.rules);
    gk_strmap_free(&c.refs);
    gk_buf_free(&c.targets);
    return gk_grammar_finish(&b, root, tokenizer, out, err);
}
