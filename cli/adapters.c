/* The adapters that a command line names. */
#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "cli/model.h"

const cli_option cli_adapter_table[] = {
    {"--lora", CLI_PATH, "ADAPTER[:SCALE]", "apply a LoRA adapter: GGUF, ggla or a PEFT folder (repeatable)"},
    {"--lora-scaled", CLI_PATH, "ADAPTER:SCALE", "the same, as llama.cpp spells it"},
    {0},
};

/* Takes ":SCALE" off a name, unless that is a path as it stands. Without a scale, a name on the hub has colons too. */
static gk_status read_adapter(const cli_args *args, const char *flag, const char *text, gk_adapter *out,
                              gk_error *err) {
    const char *colon = gk_path_exists(text) ? NULL : strrchr(text, ':');
    char *end = NULL;
    float scale = colon ? strtof(colon + 1, &end) : 1;
    bool scaled = colon && end > colon + 1 && !*end && isfinite(scale);
    if (!scaled && colon && !gk_is_remote(text))
        return gk_fail(err, GK_ERR_ARGUMENT, "%s: '%s' is no file, and '%s' no scale; write ADAPTER:0.5", flag, text,
                       colon + 1);
    if (!scaled && strcmp(flag, "--lora") != 0)
        return gk_fail(err, GK_ERR_ARGUMENT, "%s: '%s' has no scale; write ADAPTER:0.5", flag, text);
    out->scale = scaled ? scale : 1;
    text = scaled ? gk_arena_str(cli_arena(args), (gk_str){text, (size_t)(colon - text)}).ptr : text;
    GK_TRY(gk_arena_check(cli_arena(args), err));
    return cli_find(args, text, GK_NEED_ANY, &out->path, err);
}

/* Commas part several adapters, as in llama.cpp, unless they belong to a path. */
static gk_str take_name(gk_arena *arena, const char **list) {
    gk_str whole = gk_cstr(*list);
    const char *colon = strrchr(*list, ':');
    if (!gk_path_exists(*list) &&
        !(colon && gk_path_exists(gk_arena_str(arena, (gk_str){*list, (size_t)(colon - *list)}).ptr)))
        return gk_take_word(list, ",");
    *list += whole.len;
    return whole;
}

static gk_status read_all(const cli_args *args, gk_adapter **out, size_t *count, gk_error *err) {
    gk_arena *arena = cli_arena(args);
    size_t capacity = 0;
    *out = NULL;
    *count = 0;
    for (const cli_option *option = cli_adapter_table; option->names; option++) {
        const char *list;
        for (int i = 0; (list = cli_nth(args, option->names, i)); i++)
            do {
                const char *name = gk_arena_str(arena, take_name(arena, &list)).ptr;
                *out = gk_arena_grow(arena, *out, *count, &capacity, 4, sizeof **out);
                GK_TRY(*out ? read_adapter(args, option->names, name, *out + (*count)++, err) : gk_fail_memory(err));
            } while (*list);
    }
    return GK_OK;
}

gk_status cli_read_adapters(const cli_args *args, const gk_adapter **out, size_t *count, gk_error *err) {
    gk_adapter *adapters;
    GK_TRY(read_all(args, &adapters, count, err));
    *out = adapters;
    return GK_OK;
}

gk_status cli_add_adapters(const cli_args *args, gk_model_options *options, gk_error *err) {
    gk_adapter *adapters;
    GK_TRY(read_all(args, &adapters, &options->adapter_count, err));
    for (size_t i = 0; i < options->adapter_count; i++) /* To the library, a scale of 0 means the default. */
        adapters[i].scale = adapters[i].scale != 0 ? adapters[i].scale : FLT_MIN;
    options->adapters = adapters;
    return GK_OK;
}
