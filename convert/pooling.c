#include "convert/pooling.h"

#include "convert/json.h"
#include "format/limits.h"

static gk_status read_mode(gk_plan *plan, gk_arena *scratch, const char *path, uint32_t *mode, gk_error *err) {
    static const char *const modes[][2] = {[GK_POOLING_MEAN] = {"mean", "pooling_mode_mean_tokens"},
                                           [GK_POOLING_FIRST] = {"cls", "pooling_mode_cls_token"},
                                           [GK_POOLING_LAST] = {"lasttoken", "pooling_mode_lasttoken"}};
    json_object *root;
    GK_TRY(gk_json_load(plan, scratch, path, &root, err));
    if (!root)
        return gk_fail(err, GK_ERR_IO, "%s: it is missing, though modules.json names it; download it", path);
    int chosen = 0;
    for (gk_json_member m = gk_json_members(root); gk_json_next(&m);) {
        if (!gk_str_starts(gk_cstr(m.key), "pooling_mode") || !json_object_get_boolean(m.value))
            continue;
        chosen++;
        for (uint32_t i = GK_POOLING_MEAN; i <= GK_POOLING_LAST; i++)
            if (gk_str_is(gk_json_str(m.value), modes[i][0]) || strcmp(m.key, modes[i][1]) == 0)
                *mode = i;
    }
    if (chosen == 1 && *mode)
        return GK_OK;
    return gk_fail(err, GK_ERR_UNSUPPORTED,
                   "%s: its pooling_mode is not supported; supported: one of mean, cls and lasttoken", path);
}

static gk_status read_modules(gk_plan *plan, gk_arena *scratch, const char *folder, const char *path, uint32_t *mode,
                              gk_error *err) {
    gk_str text;
    json_object *root;
    GK_TRY(gk_input_text(plan, scratch, path, GK_MAX_JSON_BYTES, &text, err));
    text = gk_arena_printf(scratch, "{\"modules\": %.*s}", (int)text.len, text.ptr); /* The file is a bare list. */
    GK_TRY(gk_json_parse(scratch, path, text, &root, err));
    json_object *modules = gk_json_get(root, "modules");
    for (size_t i = 0; i < gk_json_length(modules); i++) {
        gk_str type = gk_json_text(gk_json_at(modules, i), "type"),
               place = gk_json_text(gk_json_at(modules, i), "path");
        if (gk_str_ends(type, ".Pooling") && place.ptr[0] != '.' && !strchr(place.ptr, '/'))
            GK_TRY(read_mode(plan, scratch, gk_arena_printf(&plan->arena, "%s/%s/config.json", folder, place.ptr).ptr,
                             mode, err));
        else if (!gk_str_ends(type, ".Transformer") && !gk_str_ends(type, ".Normalize"))
            return gk_fail(
                err, GK_ERR_UNSUPPORTED,
                "%s: its module %.*s is not supported; supported: Transformer, Normalize, and Pooling in a subfolder",
                path, GK_STR_ARG(type));
    }
    return GK_OK;
}

gk_status gk_convert_pooling(gk_plan *plan, const char *folder, const gk_arch *arch, gk_error *err) {
    const char *path = gk_path_join(&plan->arena, folder, "modules.json");
    gk_arena scratch = {0};
    uint32_t mode = 0;
    gk_status status = gk_path_exists(path) ? read_modules(plan, &scratch, folder, path, &mode, err) : GK_OK;
    gk_arena_free(&scratch);
    if (status == GK_ERR_UNSUPPORTED && !arch->encoder) {
        gk_plan_note(plan, "modules.json has steps that GGUF cannot hold: only the language model is converted");
        return GK_OK;
    }
    if (status == GK_OK && mode)
        gk_meta_set_u32(&plan->meta, gk_arch_key(&plan->meta, ".pooling_type").text, mode);
    return status;
}
