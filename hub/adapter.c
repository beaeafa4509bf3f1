#include "hub/adapter.h"

#include "convert/peft.h"
#include "convert/weights.h"
#include "ggkit_tools.h"

/* PEFT records a path on the machine that did the training, or a name on the hub. */
static gk_status configured_base(gk_client *client, const char *folder, const char **base, gk_error *err) {
    gk_arena *arena = &client->arena;
    const char *name, *revision;
    GK_TRY(gk_peft_base_name(arena, folder, &name, &revision, err));
    const char *slash = strchr(name, '/');
    if (!*name)
        return gk_fail(err, GK_ERR_ARGUMENT, "%s: its " GK_PEFT_CONFIG " names no base model; name the base", folder);
    if (gk_path_exists(name))
        *base = name;
    else if (slash && slash > name && !strchr(slash + 1, '/') && !strchr(".~", *name) && !strpbrk(name, ":@\\ "))
        *base = gk_arena_printf(arena, "hf:%s%s%s", name, *revision ? "@" : "", revision).ptr;
    else
        return gk_fail(err, GK_ERR_ARGUMENT,
                       "%s: its base model, %s, is neither a path here nor a hub's ORG/REPO; name the base", folder,
                       name);
    gk_client_note(client, "its base model is %s", *base);
    return gk_arena_check(arena, err);
}

static gk_status open_base(gk_client *client, const char *name, gk_plan **out, gk_error *err) {
    const char *path;
    GK_TRY(gk_hub_resolve(&client->arena, name, GK_NEED_TOKENIZER, client->options, &path, err));
    if (gk_path_is_folder(path) && (gk_is_remote(name) || !gk_weights_find(&client->arena, path)))
        return gk_convert_open(path, &(gk_convert_options){.vocab_only = true}, out, err);
    return gk_file_open_with(path, &(gk_open_options){.no_trial = true, .progress = client->options.progress}, out,
                             err);
}

gk_status gk_hub_open_adapter(gk_client *client, const char *path, gk_convert_options options, gk_plan **out,
                              gk_error *err) {
    const char *name = options.base, *folder = gk_peft_folder(&client->arena, path);
    gk_plan *base;
    GK_TRY(gk_arena_check(&client->arena, err));
    if (!name)
        GK_TRY(configured_base(client, folder, &name, err));
    gk_status status = open_base(client, name, &base, err);
    if (status != GK_OK && !options.base && status != GK_ERR_CANCELLED && status != GK_ERR_MEMORY)
        return gk_fail(err, status, "%s; or name the base", err->message);
    GK_TRY(status);
    return gk_convert_adapter(path, base, &options, out, err);
}
