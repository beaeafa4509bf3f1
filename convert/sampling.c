/* generation_config.json to general.sampling.*, with the names and types of llama.cpp's converter. */
#include "convert/sampling.h"

#include <float.h>
#include <math.h>

static const struct setting {
    const char *key, *fields;
    gk_value_type type;
    double least, most;
} settings[] = {
    {"sequence", "sequence", GK_STRING},
    {"top_k", "top_k", GK_I32, -1, INT32_MAX},
    {"top_p", "top_p", GK_F32, 0, 1},
    {"min_p", "min_p", GK_F32, 0, 1},
    {"xtc_probability", "xtc_probability", GK_F32, 0, 1},
    {"xtc_threshold", "xtc_threshold", GK_F32, 0, 1},
    {"temp", "temperature", GK_F32, -1, FLT_MAX},
    {"penalty_last_n", "penalty_last_n", GK_I32, -1, INT32_MAX},
    {"penalty_repeat", "penalty_repeat|repetition_penalty", GK_F32, FLT_MIN, FLT_MAX},
    {"mirostat", "mirostat", GK_I32, 0, 2},
    {"mirostat_tau", "mirostat_tau", GK_F32, 0, FLT_MAX},
    {"mirostat_eta", "mirostat_eta", GK_F32, 0, FLT_MAX},
};

static bool read_value(const struct setting *s, json_object *given, gk_value *out) {
    *out = (gk_value){.type = s->type};
    if (s->type == GK_STRING) {
        out->s = gk_json_str(given);
        return json_object_is_type(given, json_type_string);
    }
    double number = json_object_get_double(given);
    if ((!json_object_is_type(given, json_type_int) && !json_object_is_type(given, json_type_double)) ||
        !(number >= s->least && number <= s->most))
        return false;
    if (s->type == GK_F32)
        out->f = (float)number;
    else
        out->i = (int64_t)number;
    return s->type == GK_F32 || number == floor(number);
}

#define PREFIX "general.sampling."

static const struct setting *setting_of(const char *key) {
    for (size_t i = 0; gk_str_starts(gk_cstr(key), PREFIX) && i < GK_COUNT(settings); i++)
        if (strcmp(key + strlen(PREFIX), settings[i].key) == 0)
            return &settings[i];
    return NULL;
}

bool gk_is_sampling_key(const char *key) {
    return setting_of(key) != NULL;
}

gk_status gk_set_sampling_key(gk_plan *plan, const char *key, json_object *given, gk_error *err) {
    gk_value value;
    if (!given)
        gk_meta_remove(&plan->meta, gk_cstr(key));
    else if (read_value(setting_of(key), given, &value))
        gk_meta_set(&plan->meta, gk_cstr(key), value);
    else
        return gk_fail(err, GK_ERR_FORMAT, "its %s is no value that a sampler takes; correct or remove it", key);
    return GK_OK;
}

static gk_status copy_settings(gk_plan *plan, gk_arena *scratch, const char *path, gk_error *err) {
    json_object *root;
    GK_TRY(gk_json_load(plan, scratch, path, &root, err));
    for (const struct setting *s = settings; s < settings + GK_COUNT(settings); s++) {
        gk_str field;
        gk_value value;
        json_object *given = gk_json_find(root, s->fields, &field);
        if (!given)
            continue;
        if (!read_value(s, given, &value))
            return gk_fail(err, GK_ERR_FORMAT, "%s: its %.*s is no value that a sampler takes; correct or remove it",
                           path, GK_STR_ARG(field));
        gk_meta_set(&plan->meta, gk_arena_printf(&plan->arena, PREFIX "%s", s->key), value);
    }
    return GK_OK;
}

gk_status gk_convert_sampling(gk_plan *plan, const char *folder, gk_error *err) {
    gk_arena scratch = {0};
    gk_status status = copy_settings(plan, &scratch, gk_path_join(&plan->arena, folder, "generation_config.json"), err);
    gk_arena_free(&scratch);
    return status;
}
