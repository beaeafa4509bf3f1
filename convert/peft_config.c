#include "convert/peft_config.h"

#include <math.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "convert/peft.h"
#include "convert/settings.h"

#define MERGE_IT "; merge it into its base with PEFT's merge_and_unload, and convert that model"

enum { MOST_PATTERNS = 1 << 14, MOST_MATCH_STEPS = 100000 };

struct gk_peft_pattern {
    pcre2_code *code;
    pcre2_match_data *match;
    pcre2_match_context *limits;
    double value;
};

/* These are read, or only say which tensors the file has or how they were trained. */
static const char understood[] =
    "peft_type r lora_alpha rank_pattern alpha_pattern use_rslora bias init_lora_weights base_model_name_or_path "
    "revision task_type inference_mode peft_version auto_mapping target_modules exclude_modules layers_to_transform "
    "layers_pattern lora_dropout fan_in_fan_out merge_weights ensure_weight_tying megatron_config megatron_core "
    "runtime_config qalora_group_size eva_config loftq_config corda_config astra_config lora_ga_config";

static bool is_set(json_object *value) {
    if (json_object_is_type(value, json_type_array) || json_object_is_type(value, json_type_object))
        return gk_json_size(value) > 0;
    return json_object_get_boolean(value);
}

static void refuse_unless(gk_settings *s, const char *key, const char *choices, const char *reason) {
    json_object *value = gk_json_get(s->root, key);
    const char *text = value ? json_object_get_string(value) : NULL;
    if (text && !gk_is_listed(choices, gk_cstr(text)))
        GK_REFUSE(s, GK_ERR_UNSUPPORTED, "%s is %.64s, %s" MERGE_IT, key, text, reason);
}

/* Every variant of LoRA is switched on by a setting of its own, so one that we do not know may be another. */
static void refuse_variants(gk_settings *s) {
    if (!gk_setting_typed(s, "peft_type", json_type_string))
        GK_REFUSE(s, GK_ERR_FORMAT, "peft_type is missing; use an adapter that PEFT has saved");
    refuse_unless(s, "peft_type", "LORA", "and a GGUF adapter can only be of the type LORA");
    refuse_unless(s, "bias", "none", "and a GGUF adapter has no biases");
    refuse_unless(s, "init_lora_weights", "true false gaussian eva orthogonal",
                  "which may have changed the base model's own weights");
    for (gk_json_member m = gk_json_members(s->root); gk_json_next(&m);)
        if (!gk_is_listed(understood, gk_cstr(m.key)) && is_set(m.value))
            GK_REFUSE(s, GK_ERR_UNSUPPORTED, "%.64s is set%s, which is more than the plain LoRA that ggkit converts%s",
                      m.key, strcmp(m.key, "use_dora") == 0 ? " (DoRA)" : "", MERGE_IT);
}

static double number_of(gk_settings *s, const char *key, json_object *value) {
    double number = json_object_get_double(value);
    bool is_number = json_object_is_type(value, json_type_int) || json_object_is_type(value, json_type_double);
    if (!is_number || !(fabs(number) < 1e9))
        GK_REFUSE(s, GK_ERR_FORMAT, "%s has a value that is no number below a billion; correct it", key);
    return number;
}

static void free_pattern(void *object) {
    struct gk_peft_pattern *pattern = object;
    pcre2_code_free(pattern->code);
    pcre2_match_data_free(pattern->match);
    pcre2_match_context_free(pattern->limits);
}

/* As in PEFT, a pattern must match a module's whole name, or all that follows one of its dots. */
static void compile(gk_arena *arena, gk_settings *s, const char *key, const char *text, struct gk_peft_pattern *out) {
    int code;
    PCRE2_SIZE offset;
    gk_str whole = gk_arena_printf(arena, "(.*\\.)?(%s)$", text);
    out->code = pcre2_compile((PCRE2_SPTR)whole.ptr, whole.len, PCRE2_ANCHORED, &code, &offset, NULL);
    out->match = pcre2_match_data_create(1, NULL);
    out->limits = pcre2_match_context_create(NULL);
    if (!out->match || !out->limits || (!out->code && code == PCRE2_ERROR_HEAP_FAILED))
        arena->failed = true;
    else if (!out->code)
        GK_REFUSE(s, GK_ERR_FORMAT, "'%.100s' in %s is no regular expression; correct it", text, key);
    else
        pcre2_set_match_limit(out->limits, MOST_MATCH_STEPS);
    gk_arena_defer(arena, free_pattern, out);
}

static gk_peft_setting read_setting(gk_arena *arena, gk_settings *s, const char *key, const char *patterns_key) {
    json_object *usual = gk_json_get(s->root, key), *patterns = gk_setting_typed(s, patterns_key, json_type_object);
    gk_peft_setting setting = {.usual = usual ? number_of(s, key, usual) : 8};
    if (gk_json_size(patterns) > MOST_PATTERNS)
        GK_REFUSE(s, GK_ERR_LIMIT, "%s has more than the limit of %d patterns; shorten it", patterns_key,
                  MOST_PATTERNS);
    setting.patterns = GK_NEW(arena, struct gk_peft_pattern, gk_json_size(patterns));
    for (gk_json_member m = gk_json_members(patterns); !arena->failed && s->status == GK_OK && gk_json_next(&m);) {
        struct gk_peft_pattern *pattern = &setting.patterns[setting.pattern_count++];
        pattern->value = number_of(s, patterns_key, m.value);
        compile(arena, s, patterns_key, m.key, pattern);
    }
    return setting;
}

gk_status gk_peft_config_read(gk_plan *plan, const char *folder, gk_peft_config *out, gk_error *err) {
    gk_settings s = {.err = err};
    *out = (gk_peft_config){.path = gk_path_join(&plan->arena, folder, GK_PEFT_CONFIG)};
    GK_TRY(gk_json_load(plan, &plan->arena, out->path, &s.root, err));
    refuse_variants(&s);
    out->stabilized = gk_setting_flag(&s, "use_rslora", false);
    out->rank = read_setting(&plan->arena, &s, "r", "rank_pattern");
    out->alpha = read_setting(&plan->arena, &s, "lora_alpha", "alpha_pattern");
    GK_TRY(gk_arena_check(&plan->arena, err));
    return gk_error_within(err, s.status, out->path);
}

gk_status gk_peft_value(const gk_peft_config *config, const gk_peft_setting *setting, gk_str module, double *out,
                        gk_error *err) {
    *out = setting->usual;
    for (size_t i = 0; i < setting->pattern_count; i++) {
        const struct gk_peft_pattern *p = &setting->patterns[i];
        int found = pcre2_match(p->code, (PCRE2_SPTR)module.ptr, module.len, 0, 0, p->match, p->limits);
        if (found >= 0) {
            *out = p->value;
            break;
        }
        if (found != PCRE2_ERROR_NOMATCH)
            return gk_fail(err, GK_ERR_LIMIT, "%s: one of its patterns takes too long to match %.*s; simplify it",
                           config->path, GK_STR_ARG(module));
    }
    return GK_OK;
}

static gk_status read_base_name(gk_plan *scratch, gk_arena *arena, const char *folder, const char **name,
                                const char **revision, gk_error *err) {
    gk_peft_config config;
    json_object *root;
    GK_TRY(gk_peft_config_read(scratch, folder, &config, err)); /* So that no base is fetched in vain. */
    GK_TRY(gk_json_load(scratch, &scratch->arena, config.path, &root, err));
    *name = gk_arena_str(arena, gk_json_text(root, "base_model_name_or_path")).ptr;
    *revision = gk_arena_str(arena, gk_json_text(root, "revision")).ptr;
    return gk_arena_check(arena, err);
}

gk_status gk_peft_base_name(gk_arena *arena, const char *folder, const char **name, const char **revision,
                            gk_error *err) {
    gk_plan *scratch;
    GK_TRY(gk_plan_create(folder, &scratch, err));
    gk_status status = read_base_name(scratch, arena, folder, name, revision, err);
    gk_plan_free(scratch);
    return status;
}
