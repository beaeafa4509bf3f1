/* What run and chat share: a model, a sampler, and a queue of tokens that is evaluated when the next one is wanted. */
#ifndef GK_CLI_GENERATE_H
#define GK_CLI_GENERATE_H

#include "cli/console.h"
#include "cli/model.h"
#include "cli/sampling.h"
#include "text/tokenizer.h"

extern const cli_option cli_generate_table[];

enum { CLI_REPLY_SHARE = 8 }; /* A prompt should leave one part in this many of the context free. */

/* What standard input is for. */
typedef enum cli_input {
    CLI_INPUT_LINES,
    CLI_INPUT_WHOLE,  /* If it is piped, all of it goes to `piped`. */
    CLI_INPUT_PROMPT, /* The same, but only if no prompt is given: a shell loop may be reading it. */
} cli_input;

typedef enum cli_step {
    CLI_STEP_TOKEN,
    CLI_STEP_END,   /* The model chose an end token, which has been queued like any other. */
    CLI_STEP_PAUSE, /* -n tokens have been made, or Ctrl-C was pressed. */
    CLI_STEP_QUIT,  /* The context is full and may not shift, or something failed. */
} cli_step;

typedef struct cli_generator {
    const cli_args *args;
    gk_arena arena;
    cli_model loaded;
    const gk_tokenizer *tokenizer;
    gk_sampler *sampler;
    size_t length;  /* Of the context. */
    size_t longest; /* What it may grow to. */
    size_t keep;    /* Tokens that a shift leaves at the start. */
    gk_str prompt;  /* From -p, -f or an operand. */
    gk_str system;  /* From -sys or -sysf. */
    gk_str piped;
    gk_str *stops; /* From -r. */
    size_t stop_count;
    gk_buf queue;
    bool queue_is_reply; /* It holds only the token last chosen. */
    bool full;           /* The context is, and may not shift. */
    bool shifted;
    uint32_t seed;
    struct {
        size_t tokens;
        double seconds;
    } prompt_time, reply_time;
    size_t generated;
    gk_error err; /* Once this holds a failure, every call but the last does nothing. */
} cli_generator;

/* Checks the options, loads the model and takes over the console. Returns the exit status; close it either way. */
int cli_generator_open(cli_generator *g, const cli_args *args, cli_input input);

/* Prints the error or the timings, and gives the final exit status. */
int cli_generator_close(cli_generator *g, int status);

/* An option's text, with its escapes expanded under -e; empty if it is absent. */
gk_str cli_generator_text(cli_generator *g, const char *option);

/* Sets `keep` from --keep, which counts neither the start token nor more than the prompt. */
void cli_generator_keep(cli_generator *g, size_t prompt_tokens);

/* Makes the context long enough for `count` tokens and a reply, as far as `longest` allows. Lack of memory lowers that.
 * The cache is evaluated again. */
void cli_generator_grow(cli_generator *g, size_t count);

/* Refuses `what` if its `count` tokens are more than `longest`. False after any failure. */
bool cli_generator_check_fit(cli_generator *g, const char *what, size_t count);

/* Makes room for all of the queue at once, so that no shift takes the start of it; or refuses it. */
void cli_generator_fit_input(cli_generator *g);

bool cli_generator_may_shift(const cli_generator *g);

/* Whether the next call of cli_generator_next would shift the context. */
bool cli_generator_would_shift(cli_generator *g, size_t made);

void cli_generator_queue(cli_generator *g, const gk_token *tokens, size_t count);

/* Chooses the token that follows `made` others of the same reply. */
cli_step cli_generator_next(cli_generator *g, size_t made, gk_token *token);

/* tokenize.c: a line with the token's id, and its text in quotes or else its name. */
void cli_print_token(FILE *stream, const gk_tokenizer *tokenizer, gk_token token);

/* chat.c: how a conversation uses standard input. */
cli_input cli_chat_input(const cli_args *args);

/* chat.c: a conversation through the named template, or the model's own if that is NULL. `first` may be empty. */
void cli_converse(cli_generator *g, const char *template_name, gk_str system, gk_str first);

#endif
