/* What commands share. cli/ is the only code that prints, exits or catches signals. */
#ifndef GK_CLI_CLI_H
#define GK_CLI_CLI_H

#include <stdio.h>

#include "api/json.h"
#include "base/escape.h"
#include "format/stream.h"
#include "ggkit_text.h"
#include "ggkit_tools.h"
#include "hub/hub.h"

enum { CLI_OK, CLI_FAILED, CLI_USAGE };

/* Options. The tables drive parsing, --help, the man page and the shell completions. */

typedef enum cli_kind {
    CLI_FLAG,
    CLI_TEXT,
    CLI_PATH,   /* A file to read. No output of the command replaces it. */
    CLI_OUTPUT, /* A file to write. */
    CLI_INT,    /* Within [min, max]. */
    CLI_REAL,   /* Finite, and within [min, max]. */
    CLI_SIZE,   /* Bytes: 500M and 4.2G count in thousands, 4GiB in 1024s. */
} cli_kind;

typedef struct cli_option {
    const char *names; /* "-m --model". Either is the same with _ for -, and a long one takes =VALUE. */
    cli_kind kind;
    const char *value; /* Its name in help: "FILE". NULL for a flag. */
    const char *help;
    double min, max; /* Both 0: any value. */
} cli_option;

typedef struct cli_args cli_args;

typedef struct cli_command {
    const char *name;
    const char *operands;           /* "IN [OUT]" */
    const char *summary;            /* One line, for the list of commands. */
    const char *details;            /* Paragraphs and examples for --help, wrapped by hand. May be NULL. */
    const cli_option *options[7];   /* Tables, each ending with {0}. */
    int min_operands, max_operands; /* -1: no maximum. */
    int (*run)(const cli_args *args);
} cli_command;

/* `name` is any one of an option's names. The last use wins. */
bool cli_has(const cli_args *args, const char *names); /* Any of these, with spaces between. */
const char *cli_text(const cli_args *args, const char *name, const char *fallback);
int64_t cli_int(const cli_args *args, const char *name, int64_t fallback); /* CLI_INT and CLI_SIZE. */
double cli_real(const cli_args *args, const char *name, double fallback);

/* Each use of a repeatable option, and each operand, in order; NULL past the last. */
const char *cli_nth(const cli_args *args, const char *name, int index);
const char *cli_operand(const cli_args *args, int index);
int cli_operand_count(const cli_args *args);

/* All uses of an option, or with a NULL name the operands. They last as long as `args`. */
gk_texts cli_all(const cli_args *args, const char *name);

gk_arena *cli_arena(const cli_args *args); /* Freed when the command ends. */

/* The parser turns -hf and -hff into a use of -m. */
// clang-format off
#define CLI_MODEL_OPTIONS(help) \
    {"-m --model", CLI_PATH, "MODEL", help}, \
    {"-hf -hfr --hf-repo", CLI_TEXT, "ORG/REPO[:TAG]", "in place of -m, a model on the Hugging Face hub"}, \
    {"-hff --hf-file", CLI_TEXT, "FILE", "with -hf, this file of the repository"}, \
    {"--offline", CLI_FLAG, NULL, "use only what has been downloaded; it sets HF_HUB_OFFLINE"}
// clang-format on
enum { CLI_MODEL_OPTION_COUNT = 4 };
#define CLI_MODEL_FORMS "a file, a checkpoint folder, hf:ORG/REPO[:TAG] or ollama:NAME[:TAG]"

/* As in llama.cpp, 0 and -1 ask for the default. */
#define CLI_THREADS_OPTION                                                                                             \
    { "-t --threads", CLI_INT, "N", "threads (default: one for each physical core)", -1, 1024 }

/* -t, --force and --split-max-size, for every command that writes a model; and what they ask for, with progress. */
extern const cli_option cli_write_table[];
gk_writing cli_write_options(const cli_args *args);

/* What goes before an output's default name: "" if `out` is NULL, or the folder that it names. NULL for a file. */
const char *cli_output_folder(const cli_args *args, const char *out);

/* Creates such a folder if it is missing. One that is still empty when the command ends is removed again. */
gk_status cli_make_folder(const cli_args *args, const char *folder, gk_error *err);

/* A message, note or finding of the library's, with this program's commands and flags in its advice. */
typedef struct {
    char text[4096];
} cli_message;
cli_message cli_advise(const char *message);

/* Messages, on stderr and escaped. Each of the first three returns the exit status. */
int cli_fail(const gk_error *err); /* CLI_USAGE for GK_ERR_ARGUMENT, otherwise CLI_FAILED. */
int cli_failf(const char *format, ...) GK_PRINTF(1, 2);
int cli_usage(const cli_args *args, const char *format, ...) GK_PRINTF(2, 3);
void cli_note(const char *format, ...) GK_PRINTF(1, 2);
void cli_print_note(const char *note);
void cli_print_notes(gk_plan *plan); /* Those that it has, and from now on each as it comes. */

/* Prints text from a file, escaped, and pads it with spaces to `width` characters. */
void cli_print_text(FILE *stream, gk_str text, int width);

/* A line with the token's id, and its text in quotes or else its name. */
void cli_print_token(FILE *stream, const gk_tokenizer *tokenizer, gk_token token);

/* Prints to stdout and frees. Returns the exit status. */
int cli_json_print(json_object *root);

/* A path, name or message, safe to print. */
gk_quoted cli_escaped(const char *text);

/* Whether `stream` is a terminal and NO_COLOR is not set. */
bool cli_use_color(FILE *stream);

/* Draws a bar with the time left when stderr is a terminal. From this call on, SIGINT, SIGTERM and SIGHUP no longer
 * end the program but make the next report cancel the work; a second one still ends it. */
gk_progress cli_progress(void);
void cli_progress_clear(void); /* Before printing anything else; the message functions do it themselves. */
bool cli_interrupted(void);

/* Models by name. These give the path for a name such as hf:ORG/REPO, which lasts as long as `args`; open it and
 * print its notes; and set the hub up to report on stderr. Only the first leaves signals as they were. */
gk_status cli_find(const cli_args *args, const char *name, gk_need need, const char **path, gk_error *err);
gk_status cli_open(const cli_args *args, const char *name, gk_form form, gk_plan **out, gk_error *err);
gk_hub_options cli_hub(const cli_args *args);

#endif
