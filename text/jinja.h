/* Inside the template engine: jinja_parse.c makes a tree, jinja_eval.c walks it, jinja_value.c has the values and
 * operators, jinja_print.c and jinja_json.c turn values into text and back, and jinja_builtin.c and jinja_lists.c have
 * the filters, tests, methods and functions.
 *
 * A template comes from a model file, so all work is counted against the JINJA_MAX_ limits. All memory belongs to one
 * arena, which lets a failure jump straight out. What is merely unsupported fails only if it is reached. */
#ifndef GK_TEXT_JINJA_H
#define GK_TEXT_JINJA_H

#include <setjmp.h>

#include "base/arena.h"
#include "base/buf.h"
#include "base/str.h"
#include "ggkit_text.h"

enum {
    JINJA_MAX_DEPTH = 200,
    JINJA_MAX_OPERATIONS = 5 * 1000 * 1000,
    JINJA_MAX_MEMORY = 128 << 20,
    JINJA_MAX_OUTPUT = 16 << 20,
};

/* The tree. Lists of nodes are linked by `next`; an absent part is NULL. */
typedef enum {
    NODE_TEXT,        /* A string literal, or text between tags. */
    NODE_NUMBER,      /* `number` */
    NODE_FLOAT,       /* `real` */
    NODE_NAME,        /* `text` */
    NODE_LIST,        /* [a...], or (a...) if `number` is 1 */
    NODE_DICT,        /* {a...}, keys and values in turn */
    NODE_MEMBER,      /* a[b], and a.text */
    NODE_SLICE,       /* a[b:c:d] */
    NODE_CALL,        /* a(b...) */
    NODE_FILTER,      /* a | text(b...) */
    NODE_TEST,        /* a is text(b...) */
    NODE_NOT,         /* not a */
    NODE_BINARY,      /* a text b */
    NODE_CHOICE,      /* b if a else c */
    NODE_UNSUPPORTED, /* `text` says what it is. */
    NODE_CAPTURE,     /* What the statements a... print. */
    NODE_PRINT,       /* {{ a }} */
    NODE_IF,          /* if a: b... else c... */
    NODE_FOR,         /* for a in b if c: d... else e... */
    NODE_SET,         /* set a = b */
    NODE_MACRO,       /* macro text(a...): b */
    NODE_BREAK,
    NODE_CONTINUE,
} jinja_node_kind;

typedef struct jinja_node {
    jinja_node_kind kind;
    int line;
    gk_str text;
    gk_str keyword; /* Of an argument given as keyword=value. */
    int64_t number;
    double real;
    struct jinja_node *a, *b, *c, *d, *e, *next;
} jinja_node;

typedef enum {
    JINJA_UNDEFINED,
    JINJA_NONE,
    JINJA_BOOL,
    JINJA_INT,
    JINJA_FLOAT,
    JINJA_STRING,
    JINJA_LIST,
    JINJA_DICT,
    JINJA_NAMESPACE,
    JINJA_FUNCTION, /* Built in, and known by `text`. */
    JINJA_MACRO,
} jinja_kind;

typedef struct jinja_value {
    jinja_kind kind;
    bool markup; /* A string that went through `safe`: what is added to it gets HTML's escapes. */
    union {
        int64_t number;
        double real;
        gk_str text; /* For an undefined value, the name that was not found. */
        struct jinja_list *list;
        struct jinja_dict *dict;
        struct {
            const jinja_node *macro;
            struct jinja_dict *scope; /* Where the macro was defined. */
        };
    };
} jinja_value;

typedef struct jinja_list {
    jinja_value *items;
    size_t count, capacity;
    bool tuple;
} jinja_list;

/* Also holds a scope's variables, and a call's arguments: there the positional ones have empty keys. */
typedef struct jinja_dict {
    struct jinja_entry {
        jinja_value key, value;
    } * entries;
    size_t count, capacity;
    struct jinja_dict *outer; /* Of a scope. */
} jinja_dict;

typedef struct jinja {
    gk_arena arena;
    gk_buf *out; /* Strings are built at its end too, and then captured. */
    gk_buf scratch;
    const gk_tokenizer *tokenizer; /* Quotes the strings in JSON; may be NULL. */
    gk_error *err;
    gk_status status;
    jmp_buf escape;
    int line; /* 0 while the variables are read. */
    int depth;
    size_t operations, memory;
    struct {
        char *data;
        size_t len, capacity;
    } sum; /* The latest long sum of strings, with room to grow. */
    jinja_dict globals, *scope;
} jinja;

static inline jinja_value jinja_string(gk_str text) {
    return (jinja_value){JINJA_STRING, .text = text};
}

static inline jinja_value jinja_int(int64_t number) {
    return (jinja_value){JINJA_INT, .number = number};
}

static inline jinja_value jinja_float(double real) {
    return (jinja_value){JINJA_FLOAT, .real = real};
}

static inline bool jinja_is_number(jinja_value value) {
    return value.kind == JINJA_INT || value.kind == JINJA_BOOL || value.kind == JINJA_FLOAT;
}

static inline double jinja_real(jinja_value number) {
    return number.kind == JINJA_FLOAT ? number.real : (double)number.number;
}

static inline jinja_value jinja_bool(bool truth) {
    return (jinja_value){JINJA_BOOL, .number = truth};
}

static inline jinja_value jinja_undefined(gk_str name) {
    return (jinja_value){JINJA_UNDEFINED, .text = name};
}

/* Failing, and the limits. Undo `enter` with depth--. */
_Noreturn void gk_jinja_fail(jinja *j, gk_status status, const char *format, ...) GK_PRINTF(3, 4);
_Noreturn void gk_jinja_lacks(jinja *j, const char *kind, gk_str name);
_Noreturn void gk_jinja_misuse(jinja *j, gk_str operation, jinja_value value);
void gk_jinja_spend(jinja *j, size_t operations);
void gk_jinja_enter(jinja *j);
void *gk_jinja_alloc(jinja *j, size_t count, size_t size);

/* `capture` takes back what was written since the output had `start` bytes. */
void gk_jinja_write(jinja *j, gk_str text);
void gk_jinja_print(jinja *j, jinja_value value);
jinja_value gk_jinja_capture(jinja *j, size_t start);

/* As Python's json.dumps. `indent` counts if its pointer is set. */
typedef struct jinja_json_style {
    gk_str indent, comma, colon;
    bool ensure_ascii, sort_keys;
} jinja_json_style;
void gk_jinja_print_json(jinja *j, jinja_value value, const jinja_json_style *style);
jinja_value gk_jinja_read_json(jinja *j, gk_str text);

/* The decimal number, with no sign, that a text ending in a NUL starts with. Undefined for an integer past 64 bits. */
jinja_value gk_jinja_read_number(jinja *j, const char **at);

/* A copy of the text with no quotes, and a NUL after it; and the text quoted afresh, as by gk_quote. */
gk_str gk_jinja_unquote(jinja *j, gk_str text);
jinja_value gk_jinja_quote(jinja *j, gk_str text, bool keep_tags);

/* An empty list with room for `capacity` items, and an empty dict. */
jinja_value gk_jinja_list(jinja *j, size_t capacity);
jinja_value gk_jinja_dict(jinja *j);
void gk_jinja_push(jinja *j, jinja_value list, jinja_value item);
jinja_value *gk_jinja_find_key(jinja *j, const jinja_dict *dict, jinja_value key);
void gk_jinja_set_key(jinja *j, jinja_dict *dict, jinja_value key, jinja_value value);

/* The same, for keys that are strings. `append` does not look for the key first. */
jinja_value *gk_jinja_find(jinja *j, const jinja_dict *dict, gk_str key);
void gk_jinja_append(jinja *j, jinja_dict *dict, gk_str key, jinja_value value);
void gk_jinja_set(jinja *j, jinja_dict *dict, gk_str key, jinja_value value);

/* The character at `at`. *code_point is 0 for an invalid byte. */
gk_str gk_jinja_char(gk_str text, size_t at, uint32_t *code_point);

/* Whether `needle` occurs; if so, what lies on each side of its first use. */
bool gk_jinja_search(jinja *j, gk_str text, gk_str needle, gk_str *before, gk_str *after);
bool gk_jinja_has_affix(jinja *j, gk_str text, gk_str affix, bool at_end);

bool gk_jinja_truth(jinja_value value);
jinja_value gk_jinja_items(jinja *j, jinja_value value); /* What a loop over it yields, as a list. */
jinja_value gk_jinja_pairs(jinja *j, const jinja_dict *dict);

/* A sorted copy of a list: by `keys`, which has one for each item. Equal ones keep their order. */
jinja_value gk_jinja_sorted(jinja *j, jinja_value list, jinja_value keys, bool reverse);

/* A dict has methods and keys. With `dotted`, as in a.items, the method wins. */
jinja_value gk_jinja_member(jinja *j, jinja_value value, jinja_value key, bool dotted);
jinja_value gk_jinja_slice(jinja *j, jinja_value value, jinja_value start, jinja_value stop, jinja_value step);
jinja_value gk_jinja_binary(jinja *j, gk_str operation, jinja_value a, jinja_value b);

/* Where a built-in may be used. */
enum { JINJA_AS_FILTER = 1, JINJA_AS_METHOD = 2, JINJA_AS_FUNCTION = 4 };
bool gk_jinja_has_builtin(gk_str name, int use);
jinja_value gk_jinja_builtin(jinja *j, gk_str name, int use, jinja_value subject, const jinja_dict *args);
bool gk_jinja_test(jinja *j, gk_str name, jinja_value subject, jinja_value argument);

/* An argument by position or keyword; NULL if it was not given. */
const jinja_value *gk_jinja_argument(jinja *j, const jinja_dict *args, size_t position, gk_str keyword);

const jinja_node *gk_jinja_parse(jinja *j, gk_str source);

#endif
