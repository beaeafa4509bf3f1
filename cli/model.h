/* The options and the loading that every command which evaluates a model shares. */
#ifndef GK_CLI_MODEL_H
#define GK_CLI_MODEL_H

#include "calibrate/calibrate.h"
#include "cli/cli.h"

/* CLI_MODEL_OPTIONS, -c, -t, -b and -ngl. */
extern const cli_option cli_model_table[];

/* --device, --list-devices, --no-mmap, --mlock, --rope-freq-base, --rope-freq-scale and --verbose. */
extern const cli_option cli_load_table[];

/* -f and --chunks. */
extern const cli_option cli_text_table[];

/* imatrix.c: -c, --chunks, --band, --gradient-tokens, -ngl and --device. The command's other tables must have -t. */
extern const cli_option cli_calibrate_table[];
gk_status cli_read_calibration(const cli_args *args, const char *text, gk_calibration *out, gk_error *err);

enum { CLI_DEFAULT_CHUNK = 512 };

typedef struct cli_model {
    gk_model *model;
    gk_context *context;
    double load_seconds;
} cli_model;

/* Loads the model as the two tables' options say, makes a context, and prints a summary on stderr. `path` is NULL if
 * the user named none. Without -c the context holds `length` tokens, or if that is 0 the library's default. Returns
 * the exit status. Close it either way. */
int cli_model_open(const cli_args *args, const char *path, int length, cli_model *out);
void cli_model_close(cli_model *model);

/* The same without the summary, for measuring on a text: the context holds one chunk. `plan` may be NULL; if not, it
 * replaces the path. */
gk_status cli_model_load(const cli_args *args, const char *path, const gk_plan *plan, cli_model *out, gk_error *err);

/* Reads at least `least` chunks for such a model. Free the corpus either way. */
gk_status cli_read_corpus(const cli_args *args, const cli_model *model, const char *text, int least, gk_corpus *out,
                          gk_error *err);

void cli_note_corpus(const gk_corpus *corpus);

/* -m, or else the first operand, or NULL. */
const char *cli_model_path(const cli_args *args);
int cli_model_operands(const cli_args *args); /* 1 if that is the first operand, and otherwise 0. */

/* Parts of cli_model_open, for a command that reads -ngl and the rest in its own way. */
gk_model_options cli_model_options(const cli_args *args, int gpu_layers);
gk_context_options cli_context_options(const cli_args *args, int length);
void cli_print_model(const cli_args *args, const gk_context *context);

/* What a command returns at once if it was given --list-devices. */
int cli_list_devices(void);

/* For --version: a line that names the back ends built in and the plug-ins found. It starts no driver. */
void cli_print_backends(void);

#endif
