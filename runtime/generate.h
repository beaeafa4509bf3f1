/* Generating replies. Tokens wait in a queue until the next one is wanted, and the context grows or shifts for them. */
#ifndef GK_RUNTIME_GENERATE_H
#define GK_RUNTIME_GENERATE_H

#include "ggkit_grammar.h"
#include "runtime/draft.h"
#include "runtime/prompt_cache.h"
#include "text/reply.h"
#include "text/sampling_keys.h"
#include "text/tokenizer.h"

enum { GK_FREE_SHARE = 8 }; /* A prompt should leave one part in this many of the context free. */

typedef enum gk_finish_reason {
    GK_REPLY_OPEN,   /* The reply is under way. */
    GK_REPLY_END,    /* The model chose an end token, which has been queued like any other. */
    GK_REPLY_STOP,   /* It wrote a stop string. */
    GK_REPLY_LENGTH, /* It reached max_tokens, or before_shift declined. */
    GK_REPLY_INTERRUPTED,
    GK_REPLY_FULL, /* The context is full and may not shift. No reply can follow this, or a failure. */
    GK_REPLY_FAILED,
} gk_finish_reason;

typedef struct gk_generate_options {
    gk_sampling sampling;
    /* Or NULL. Each reply follows it from the start, or from the end of the reasoning that its prompt ends by opening.
     */
    const gk_grammar *grammar;
    gk_context_options context; /* The batch and the threads for a longer context. */
    bool fixed_length, no_shift;
    int64_t max_tokens; /* In a reply; negative for no limit. */
    int64_t keep;       /* Tokens of the prompt that a shift leaves, besides the start token; negative for all. */
    gk_buf stops;       /* Of gk_str, none of them empty. */
    /* Send every token whole and at once, and look for stops in the names of control tokens too. Otherwise text is held
     * back while it may become a stop, and a stop is not sent. */
    bool verbatim;
    bool special; /* With `verbatim`, send the names of control tokens. */
    bool trim;    /* Without `verbatim`, send no white space at either end of a reply. */

    int longest_draft;           /* 0 for no drafts. */
    const gk_model *draft_model; /* NULL to draft from earlier text. */
    const char *cache_path;      /* A prompt cache, which is read and then gets the first prompt; or NULL. */
    bool cache_read_only;

    void *user; /* For the callbacks, any of which may be NULL. */
    void (*on_text)(void *user, gk_str text);
    void (*on_prompt_token)(void *user, gk_token token);
    bool (*interrupted)(void *user);
    void (*note)(const char *format, ...) GK_PRINTF(1, 2);
} gk_generate_options;

typedef struct gk_timing {
    size_t tokens; /* Those evaluated. */
    double seconds;
} gk_timing;

typedef struct gk_generator {
    gk_generate_options options;
    gk_arena arena;
    gk_error err; /* Once this holds a failure, nothing more is evaluated. */
    const gk_model *model;
    const gk_tokenizer *tokenizer;
    gk_context *context;
    gk_sampler *sampler;
    size_t length, longest; /* Of the context, and what it may grow to. */
    size_t keep;            /* Tokens that a shift leaves at the start. */
    /* May make room in another way when a reply is about to shift the context. False ends the reply. */
    bool (*before_shift)(void *owner);
    void *owner;
    gk_buf queue;
    bool queue_is_reply; /* It holds only the token last chosen. */
    bool has_text;       /* More than a start token has been queued. */

    gk_prompt_cache *cache;
    bool began;      /* The first prompt has gone to the context. */
    size_t restored; /* Its tokens that came from the file. */

    gk_drafter *drafter;
    size_t ahead; /* Guesses at the context's end that have not been confirmed. */
    int row;      /* Of the logits that were last used, in their slice. */
    const float *logits;
    size_t drafted, confirmed;

    gk_buf reply, reply_tokens; /* The latest reply, as text and as tokens. */
    size_t start, sent;         /* The part of that text which has been sent. */
    gk_reply lead_in;           /* The reasoning for whose end a grammar waits. */
    gk_finish_reason finish;
    gk_timing prompt_time, reply_time;
    size_t generated;
    bool shifted;
} gk_generator;

/* Set the options of a zeroed generator first. It takes their buffers, and the context, which it may replace with a
 * longer one: *context becomes NULL. Close it either way. */
gk_status gk_generator_open(gk_generator *g, gk_context **context);
void gk_generator_close(gk_generator *g);

/* False after any failure, including one of the generator's buffers or arena. */
bool gk_generator_ok(gk_generator *g);

/* Refuses `what` if its `count` tokens are more than `longest`. False after any failure. */
bool gk_generator_check_fit(gk_generator *g, const char *what, size_t count);

/* Replaces all that came before, but queues only what the cache lacks. A reply under way follows it, and a shift takes
 * only from the reply. `count` is at least 1. */
void gk_generator_set_tokens(gk_generator *g, const gk_token *tokens, size_t count);

/* A text in parts, in which names of control tokens count: the prompt, and then more. The first is false on failure. */
bool gk_generator_add_prompt(gk_generator *g, gk_str prompt);
size_t gk_generator_add_text(gk_generator *g, gk_str text, unsigned tokenize_flags);
void gk_generator_add_start_token(gk_generator *g);

/* Adds a user's input, which is only ever text, between two such parts. It fits whole or is refused. */
void gk_generator_add_input(gk_generator *g, gk_str prefix, gk_str input, bool line_break, gk_str suffix);

/* Puts all the text so far in the prompt cache. */
void gk_generator_save(gk_generator *g);

/* The tokens so far of a reply that is under way. */
size_t gk_generator_made(const gk_generator *g);

/* A whole reply. It is the three calls below, which are apart so that a caller can take turns among generators. */
gk_finish_reason gk_generator_reply(gk_generator *g);
void gk_generator_begin(gk_generator *g);
const float *gk_generator_evaluate(gk_generator *g); /* The logits after the queue, or NULL if the reply is over. */
void gk_generator_accept(gk_generator *g, const float *logits); /* Chooses a token, which may finish the reply. */

#endif
