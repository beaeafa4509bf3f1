/* Inside a grammar: a graph over bytes, whose rules call each other. gbnf.c and schema.c build one with the functions
 * of grammar.c, grammar_check.c finishes it, and constraint.c follows it. */
#ifndef GK_TEXT_GRAMMAR_H
#define GK_TEXT_GRAMMAR_H

#include "ggkit_grammar.h"
#include "text/token_trie.h"

enum {
    GK_MAX_GRAMMAR_BYTES = 1 << 20,
    GK_MAX_GRAMMAR_NODES = 1 << 20,
    GK_MAX_GRAMMAR_DEPTH = 128,
    GK_MAX_REPEATS = 1 << 20,
    GK_UNBOUNDED = INT32_MAX,
    GK_LAST_CHAR = 0x10ffff,
};

typedef enum gk_grammar_step_kind {
    GK_MATCH_DEAD,      /* No text gets from here to the rule's end. */
    GK_MATCH_RETURN,    /* The end of a rule. */
    GK_MATCH_FORK,      /* Goes to both `next` and `other`. */
    GK_MATCH_REPEAT,    /* Calls the rule `other` from `low` to `high` times. */
    GK_MATCH_BYTE,      /* One from `low` to `high`. */
    GK_MATCH_TOKEN,     /* The token `low`. */
    GK_MATCH_NOT_TOKEN, /* Any other that has text. The rule `other` finishes a character that it leaves open. */
} gk_grammar_step_kind;

/* The first two steps are the only ones that are shared among rules, and their indices are their kinds. */
typedef struct gk_grammar_step {
    gk_grammar_step_kind kind;
    int32_t next, other, low, high;
} gk_grammar_step;

struct gk_grammar {
    const gk_tokenizer *tokenizer;
    const gk_token_trie *trie;
    gk_grammar_step *steps;
    int32_t root;
};

/* A part of a rule, which may be used once. The `next` of its last step is still open. {0} matches nothing. */
typedef struct gk_phrase {
    int32_t first, last;
} gk_phrase;

typedef struct gk_rule_name {
    int32_t rule;
    gk_str name;
} gk_rule_name;

typedef struct gk_char_range {
    uint32_t low, high;
} gk_char_range;

/* After a failure, which `err` keeps, every function does nothing. */
typedef struct gk_grammar_builder {
    const char *what; /* "grammar" or "schema" */
    gk_buf steps, names;
    gk_arena arena;
    gk_error err;
} gk_grammar_builder;

bool gk_grammar_ok(gk_grammar_builder *b);
#define gk_grammar_fail(b, ...) (gk_grammar_ok(b) ? gk_error_set(&(b)->err, __VA_ARGS__) : (void)0)

/* Gives the source without a BOM, and with a NUL after it. */
gk_str gk_grammar_begin(gk_grammar_builder *b, const char *what, gk_str source);

/* grammar_check.c. Frees the builder either way. */
gk_status gk_grammar_finish(gk_grammar_builder *b, int32_t root, const gk_tokenizer *tokenizer, gk_grammar **out,
                            gk_error *err);

gk_phrase gk_phrase_step(gk_grammar_builder *b, gk_grammar_step step);
gk_phrase gk_phrase_empty(gk_grammar_builder *b);
gk_phrase gk_phrase_bytes(gk_grammar_builder *b, int low, int high);
gk_phrase gk_phrase_text(gk_grammar_builder *b, gk_str text);
gk_phrase gk_phrase_chars(gk_grammar_builder *b, gk_char_range *ranges, size_t count, bool negated); /* Sorts them. */
gk_phrase gk_phrase_then(gk_grammar_builder *b, gk_phrase first, gk_phrase second);
gk_phrase gk_phrase_or(gk_grammar_builder *b, gk_phrase one, gk_phrase other);
gk_phrase gk_phrase_optional(gk_grammar_builder *b, gk_phrase phrase);
gk_phrase gk_phrase_repeat(gk_grammar_builder *b, int32_t rule, int32_t least, int32_t most);
gk_phrase gk_phrase_call(gk_grammar_builder *b, int32_t rule);

#define GK_SEQUENCE(b, ...)                                                                                            \
    gk_phrase_sequence(b, (gk_phrase[]){__VA_ARGS__}, sizeof((gk_phrase[]){__VA_ARGS__}) / sizeof(gk_phrase))
gk_phrase gk_phrase_sequence(gk_grammar_builder *b, const gk_phrase *phrases, size_t count);

/* A rule may be called before it is defined. The name is for messages, and must last as long as the builder. */
int32_t gk_rule_declare(gk_grammar_builder *b, gk_str name);
void gk_rule_define(gk_grammar_builder *b, int32_t rule, gk_phrase body);
int32_t gk_rule_of(gk_grammar_builder *b, gk_phrase body);

/* gbnf.c. Adds the rules of a text that ends in a NUL, and gives each in `rules` by its name. */
void gk_gbnf_read(gk_grammar_builder *b, gk_str text, const gk_tokenizer *tokenizer, gk_strmap *rules);

/* schema_strings.c. What lies between the quotes of a JSON string that matches. `any_char` is a rule for one of its
 * characters. A format that we do not know has the pattern NULL. */
gk_phrase gk_phrase_pattern(gk_grammar_builder *b, const char *pattern, int32_t any_char);
const char *gk_pattern_of_format(gk_str name);

/* schema_numbers.c. JSON numbers without an exponent. `digit` is a rule for one. */
typedef struct gk_number_range {
    long double least, above, most, below; /* The second and the fourth are exclusive. */
} gk_number_range;
bool gk_number_in_range(const gk_number_range *range, long double value);
gk_phrase gk_phrase_number(gk_grammar_builder *b, const gk_number_range *range, bool whole, int32_t digit);

#endif
