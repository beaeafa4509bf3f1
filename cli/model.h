/* The options and the loading that every command which evaluates a model shares. */
#ifndef GK_CLI_MODEL_H
#define GK_CLI_MODEL_H

#include "calibrate/calibrate.h"
#include "cli/cli.h"

/* clang-format off */
#define CLI_EXPERT_OPTIONS \
    {"-cmoe --cpu-moe", CLI_FLAG, NULL, "keep all experts on the CPU, and give the GPU the rest of its layers"}, \
    {"-ncmoe --n-cpu-moe", CLI_INT, "N", "the same for the experts of the first N layers", 0, INT_MAX}
/* clang-format on */

/* CLI_MODEL_OPTIONS, -c, -t, -b and -ngl. */
extern const cli_option cli_model_table[];

/* --device, --list-devices, --no-mmap, --mlock, --rope-freq-base, --rope-freq-scale and --verbose. */
extern const cli_option cli_load_table[];

/* adapters.c: --lora and --lora-scaled, and the adapters that they name, each fetched if it is on the hub. */
extern const cli_option cli_adapter_table[];
gk_status cli_read_adapters(const cli_args *args, const gk_adapter **out, size_t *count, gk_error *err);

/* The same, for a model that is to run. */
gk_status cli_add_adapters(const cli_args *args, gk_model_options *options, gk_error *err);

/* -f and --chunks. */
extern const cli_option cli_text_table[];

/* imatrix.c: the options of calibration, but for the one that names a text. The command's other tables must have -t. */
extern const cli_option cli_calibrate_table[];
gk_status cli_read_calibration(const cli_args *args, const char *text, gk_calibration *out, gk_error *err);

/* Loads the model as the two tables' options say, makes a context, and prints a summary on stderr. `path` is NULL if
 * the user named none. -ngl auto leaves room for `contexts` like the one that is made. Returns the exit status. Unload
 * it either way. */
int cli_model_open(const cli_args *args, const char *path, int contexts, gk_loaded *out);

/* The same options for a job that reads a text, and what is printed once both are loaded. */
gk_reading cli_reading(const cli_args *args, const char *text);
void cli_announce(const void *args, const gk_context *context, const gk_corpus *corpus);

/* -m, or else the first operand, or NULL. */
const char *cli_model_path(const cli_args *args);
int cli_model_operands(const cli_args *args); /* 1 if that is the first operand, and otherwise 0. */

/* Parts of cli_model_open, for a command that reads -ngl and the rest in its own way. */
gk_model_options cli_model_options(const cli_args *args, int gpu_layers);
const char *cli_cache_type(const cli_args *args, const char *option); /* Our nearest to llama.cpp's other types. */
gk_context_options cli_context_options(const cli_args *args, int length);
void cli_print_model(const cli_args *args, const gk_context *context);

/* What --list-devices does in place of any command. */
int cli_list_devices(void);

/* For --version: a line that names the back ends built in and the plug-ins found. It starts no driver. */
void cli_print_backends(void);

#endif
