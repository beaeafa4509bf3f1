/* Parsing a command's words against its option tables. Values are checked here, so looking one up cannot fail. */
#include "cli/options.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdarg.h>
#include <stdlib.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/model.h"

typedef struct {
    const cli_option *option; /* NULL for an operand. */
    const char *text;
    int64_t integer;
    double real;
} use;

struct cli_args {
    const cli_command *command;
    gk_arena *arena;
    use *uses;
    const char **inputs; /* The values of CLI_PATH options, and then NULL. */
    const char **lists;  /* For cli_all: a place for each use, with those of one option together. */
    int count, input_count;
};

const cli_option *cli_option_at(const cli_command *command, int index) {
    for (size_t table = 0; table < GK_COUNT(command->options) && command->options[table]; table++)
        for (const cli_option *option = command->options[table]; option->names; option++)
            if (index-- == 0)
                return option;
    return NULL;
}

static bool has_name(const cli_option *option, gk_str word) {
    for (const char *names = option->names; *names;)
        if (gk_same_spelling(gk_take_word(&names, " "), word))
            return true;
    return false;
}

int cli_usage(const cli_args *args, const char *format, ...) {
    char problem[1024];
    va_list values;
    va_start(values, format);
    vsnprintf(problem, sizeof problem, format, values);
    va_end(values);
    cli_failf("%s", problem);
    fprintf(stderr, "usage: ggkit %s [options] %s\n`ggkit %s --help` lists the options.\n", args->command->name,
            args->command->operands ? args->command->operands : "", args->command->name);
    return CLI_USAGE;
}

static const cli_option *find_option(const cli_command *command, gk_str name) {
    const cli_option *option;
    for (int i = 0; (option = cli_option_at(command, i)) && !has_name(option, name);)
        i++;
    return option;
}

static const cli_option *find_in_table(const cli_option *table, gk_str name) {
    return find_option(&(cli_command){.options = {table}}, name);
}

static int fail_unknown(const cli_args *args, gk_str word) {
    gk_guess guess = {word};
    const cli_option *option;
    for (int i = 0; (option = cli_option_at(args->command, i)); i++)
        for (const char *names = option->names; *names;)
            gk_consider(&guess, gk_take_word(&names, " "));
    if (guess.best.len)
        return cli_usage(args, "unknown option %.*s; did you mean %.*s?", GK_STR_ARG(word), GK_STR_ARG(guess.best));
    return cli_usage(args, "unknown option %.*s", GK_STR_ARG(word));
}

/* The multiplier that a suffix such as M, GB or GiB stands for; 0 if it is none of those. */
static double size_unit(const char *suffix) {
    static const char prefixes[] = "kmgt";
    const char *prefix = *suffix ? strchr(prefixes, tolower((uint8_t)*suffix)) : NULL;
    suffix += prefix != NULL;
    bool binary = prefix && tolower((uint8_t)*suffix) == 'i';
    suffix += binary;
    if (*suffix && strcasecmp(suffix, "b") != 0)
        return 0;
    return prefix ? pow(binary ? 1024 : 1000, (double)(prefix - prefixes + 1)) : 1;
}

static bool parse_number(use *u) {
    char *end;
    errno = 0;
    if (u->option->kind == CLI_INT) {
        u->integer = strtoll(u->text, &end, 10);
        u->real = (double)u->integer;
    } else {
        u->real = strtod(u->text, &end);
    }
    if (end == u->text || errno != 0 || !isfinite(u->real))
        return false;
    if (u->option->kind != CLI_SIZE)
        return *end == '\0';
    u->real *= size_unit(end + strspn(end, " "));
    if (u->real < 1 || u->real > 0x1p62)
        return false;
    u->integer = llround(u->real);
    return true;
}

static int check_value(const cli_args *args, gk_str name, use *u) {
    const cli_option *option = u->option;
    gk_error err;
    if (option->kind == CLI_OUTPUT && gk_hub_check_output(u->text, &err) != GK_OK)
        return cli_fail(&err);
    if (option->kind == CLI_TEXT || option->kind == CLI_PATH || option->kind == CLI_OUTPUT)
        return CLI_OK;
    if (!parse_number(u))
        return cli_usage(args, "%.*s takes %s, not '%s'", GK_STR_ARG(name),
                         option->kind == CLI_INT    ? "a whole number"
                         : option->kind == CLI_SIZE ? "a size such as 500M or 4.2G"
                                                    : "a number",
                         u->text);
    if ((option->min != 0 || option->max != 0) && (u->real < option->min || u->real > option->max))
        return cli_usage(args, "%.*s must be from %.10g to %.10g, not %s", GK_STR_ARG(name), option->min, option->max,
                         u->text);
    return CLI_OK;
}

/* llama.cpp lets a word follow these flags. */
static bool is_switch(const cli_option *option, const char *word) {
    return (has_name(option, gk_cstr("--color")) || has_name(option, gk_cstr("-fa"))) &&
           gk_is_listed("on off auto", gk_cstr(word));
}

/* Reads the option at **word, and moves past its value if that is the next word. */
static int parse_option(cli_args *args, char ***word, char **end) {
    const char *text = **word;
    gk_str name = {text, strcspn(text, "=")};
    use *u = &args->uses[args->count++];
    u->option = find_option(args->command, name);
    if (!u->option && find_option(args->command, gk_cstr("-ngl"))) {
        const cli_option *lacking = find_in_table(cli_lacking_table, name);
        if (lacking)
            return cli_usage(args, "there is no option %.*s; %s", GK_STR_ARG(name), lacking->help);
        if ((u->option = find_in_table(cli_ignored_table, name)) && u->option->help)
            cli_note("note: %.*s has no effect: %s", GK_STR_ARG(name), u->option->help);
    }
    if (!u->option)
        return fail_unknown(args, name);
    bool attached = text[name.len] == '=';
    if (u->option->kind == CLI_FLAG) {
        bool switched = *word + 1 < end && is_switch(u->option, (*word)[1]);
        u->text = switched ? *++*word : "";
        return attached ? cli_usage(args, "%.*s takes no value", GK_STR_ARG(name)) : CLI_OK;
    }
    if (!attached && *word + 1 == end)
        return cli_usage(args, "%s needs a value: %s", text, u->option->value);
    u->text = attached ? text + name.len + 1 : *++*word;
    if (has_name(u->option, gk_cstr("-ngl")) && (strcasecmp(u->text, "all") == 0 || strcasecmp(u->text, "auto") == 0)) {
        u->integer = -1;
        return CLI_OK;
    }
    if (u->option->kind == CLI_PATH)
        args->inputs[args->input_count++] = strcmp(u->text, "-") == 0 ? "/dev/stdin" : u->text;
    return check_value(args, name, u);
}

static int parse_and_run(cli_args *args, char **word, char **end) {
    const cli_command *command = args->command;
    for (bool options = true; word < end; word++) {
        int status = CLI_OK;
        if (!options || (*word)[0] != '-' || (*word)[1] == '\0') {
            args->uses[args->count++] = (use){.text = *word};
        } else if (strcmp(*word, "--") == 0) {
            options = false;
        } else if (strcmp(*word, "-h") == 0 || strcmp(*word, "--help") == 0) {
            cli_print_help(command);
            return CLI_OK;
        } else if ((status = parse_option(args, &word, end)) != CLI_OK) {
            return status;
        }
    }
    if (cli_operand_count(args) < command->min_operands)
        return cli_usage(args, "%s needs %s", command->name, command->operands);
    if (command->max_operands >= 0 && cli_operand_count(args) > command->max_operands)
        return cli_usage(args, "unexpected argument '%s'", cli_operand(args, command->max_operands));
    if (cli_has(args, "-hff") && !cli_has(args, "-hf"))
        return cli_usage(args, "-hff names a file in a repository; name that with -hf ORG/REPO");
    if (cli_has(args, "-hf") && cli_has(args, "-m") && command->max_operands >= 0)
        return cli_usage(args, "name the model with -m or with -hf, not both");
    for (use *u = args->uses; u < args->uses + args->count; u++)
        if (u->option && has_name(u->option, gk_cstr("-hf")))
            *u = (use){.option = find_option(command, gk_cstr("-m")),
                       .text = gk_hub_name(args->arena, u->text, cli_text(args, "-hff", NULL))};
    if (args->arena->failed || (cli_has(args, "--offline") && setenv("HF_HUB_OFFLINE", "1", 1) != 0))
        return cli_failf("out of memory");
    return cli_has(args, "--list-devices") ? cli_list_devices() : command->run(args);
}

int cli_run_command(const cli_command *command, int count, char **words) {
    gk_arena arena = {0};
    cli_args args = {.command = command,
                     .arena = &arena,
                     .uses = GK_NEW(&arena, use, (size_t)count + 1),
                     .inputs = GK_NEW(&arena, const char *, (size_t)count + 1),
                     .lists = GK_NEW(&arena, const char *, (size_t)count + 1)};
    int status = arena.failed ? cli_failf("out of memory") : parse_and_run(&args, words, words + count);
    gk_arena_free(&arena);
    return status;
}

/* With a NULL name, operands. A negative index means the last. */
static const use *find_use(const cli_args *args, const char *name, int index) {
    const use *last = NULL;
    for (const use *u = args->uses; u < args->uses + args->count; u++)
        if (name ? u->option && has_name(u->option, gk_cstr(name)) : !u->option) {
            if (index-- == 0)
                return u;
            last = u;
        }
    return index < 0 ? last : NULL;
}

gk_arena *cli_arena(const cli_args *args) {
    return args->arena;
}

bool cli_has(const cli_args *args, const char *names) {
    while (*names) {
        gk_str name = gk_take_word(&names, " ");
        for (const use *u = args->uses; u < args->uses + args->count; u++)
            if (u->option && has_name(u->option, name))
                return true;
    }
    return false;
}

const char *cli_text(const cli_args *args, const char *name, const char *fallback) {
    const use *u = find_use(args, name, -1);
    return u ? u->text : fallback;
}

int64_t cli_int(const cli_args *args, const char *name, int64_t fallback) {
    const use *u = find_use(args, name, -1);
    return u ? u->integer : fallback;
}

double cli_real(const cli_args *args, const char *name, double fallback) {
    const use *u = find_use(args, name, -1);
    return u ? u->real : fallback;
}

const char *cli_nth(const cli_args *args, const char *name, int index) {
    const use *u = find_use(args, name, index);
    return u ? u->text : NULL;
}

gk_texts cli_all(const cli_args *args, const char *name) {
    const use *last = find_use(args, name, -1);
    size_t before = 0, count = 0;
    for (const use *u = args->uses; last && u < args->uses + args->count; u++)
        before += (uintptr_t)u->option < (uintptr_t)last->option;
    for (const use *u = args->uses; last && u < args->uses + args->count; u++)
        if (u->option == last->option)
            args->lists[before + count++] = u->text;
    return (gk_texts){args->lists + before, count};
}

const char *cli_operand(const cli_args *args, int index) {
    return cli_nth(args, NULL, index);
}

int cli_operand_count(const cli_args *args) {
    return (int)cli_all(args, NULL).count;
}

const cli_option cli_write_table[] = {
    CLI_THREADS_OPTION,
    {"--force", CLI_FLAG, NULL, "replace an existing output"},
    {"--split-max-size", CLI_SIZE, "SIZE", "write shards of at most this size, such as 500M or 4G"},
    {0},
};

gk_writing cli_write_options(const cli_args *args) {
    gk_overwrite forced = cli_has(args, "-o") ? GK_OVERWRITE_NAMED : GK_OVERWRITE_OURS;
    return (gk_writing){.threads = (int)cli_int(args, "--threads", 0),
                        .overwrite = cli_has(args, "--force") ? forced : GK_OVERWRITE_NEVER,
                        .inputs = args->inputs,
                        .check_place = gk_hub_check_output,
                        .split_max_bytes = (uint64_t)cli_int(args, "--split-max-size", 0),
                        .progress = cli_progress()};
}

const char *cli_output_folder(const cli_args *args, const char *out) {
    if (!out || gk_str_ends(gk_cstr(out), "/"))
        return out ? out : "";
    return gk_path_is_folder(out) ? gk_arena_printf(cli_arena(args), "%s/", out).ptr : NULL;
}

static void remove_if_empty(void *folder) {
    rmdir(folder);
}

gk_status cli_make_folder(const cli_args *args, const char *folder, gk_error *err) {
    if (!folder || !*folder || gk_path_is_folder(folder))
        return GK_OK;
    if (mkdir(folder, 0777) != 0)
        return gk_fail_errno(err, folder, "create it");
    return gk_arena_defer(cli_arena(args), remove_if_empty, (void *)folder) ? GK_OK : gk_fail_memory(err);
}
