/* From a config's settings to GGUF keys, as a family's record directs. */
#include "convert/reader.h"

#define KEY(r, key) &(r)->plan->meta, gk_arch_key(&(r)->plan->meta, key).text

void gk_put_count(gk_config_reader *r, const char *key, uint32_t value) {
    gk_meta_set_u32(KEY(r, key), value);
}

void gk_put_real(gk_config_reader *r, const char *key, double value) {
    gk_meta_set_f32(KEY(r, key), (float)value);
}

void gk_put_flag(gk_config_reader *r, const char *key, bool value) {
    gk_meta_set_bool(KEY(r, key), value);
}

void gk_put_text(gk_config_reader *r, const char *key, const char *value) {
    gk_meta_set_string(KEY(r, key), gk_cstr(value));
}

void gk_put_head_size(gk_config_reader *r, uint32_t keys, uint32_t values) {
    gk_put_count(r, ".attention.key_length", keys);
    gk_put_count(r, ".attention.value_length", values);
}

void gk_put_by_layer(gk_config_reader *r, const char *key, const uint32_t *values) {
    size_t layers = r->h->layers;
    const void *items = gk_arena_copy(&r->plan->arena, values, layers * sizeof *values);
    if (memcmp(values, values + 1, (layers - 1) * sizeof *values) == 0)
        gk_put_count(r, key, *values);
    else if (items)
        gk_meta_set_array(KEY(r, key), GK_I32, items, layers);
}

/* ---- Completing the config */

void gk_config_set(gk_config_reader *r, const char *setting, json_object *value) {
    if (value && json_object_object_add(r->s.root, setting, value) == 0)
        return;
    json_object_put(value);
    GK_REFUSE(&r->s, GK_ERR_MEMORY, "out of memory; close other programs and try again");
}

/* Takes the next "NAME=VALUE" off *words, which may be NULL. */
static bool next_pair(gk_config_reader *r, const char **words, const char **name, const char **value) {
    if (!*words || !**words)
        return false;
    gk_str word = gk_take_word(words, " ");
    size_t length = strcspn(word.ptr, "=");
    *name = gk_arena_str(&r->plan->arena, (gk_str){word.ptr, length}).ptr;
    *value = gk_arena_str(&r->plan->arena, (gk_str){word.ptr + length + 1, word.len - length - 1}).ptr;
    return true;
}

void gk_config_complete(gk_config_reader *r) {
    const char *name, *value;
    for (const char *words = r->family->aliases; next_pair(r, &words, &name, &value);)
        if (gk_config_has(r, value))
            gk_config_set(r, name, json_object_get(gk_json_get(r->s.root, value)));
    for (const char *words = r->family->defaults; next_pair(r, &words, &name, &value);)
        if (!gk_config_has(r, name) && (*value == '{' || !gk_setting_is_null(&r->s, name)))
            gk_config_set(r, name, json_tokener_parse(value));
    for (const char *words = r->family->demands; next_pair(r, &words, &name, &value);)
        gk_setting_require(&r->s, name, value);
}

/* ---- Kinds of layer */

json_object *gk_config_layer_list(gk_config_reader *r, const char *keys) {
    gk_str key;
    json_object *list = gk_setting_typed(&r->s, keys, json_type_array);
    if (!list || gk_json_length(list) == r->h->layers)
        return list;
    gk_json_find(r->s.root, keys, &key);
    GK_REFUSE(&r->s, GK_ERR_FORMAT, "%.*s has %zu items for %u layers; correct one of the two", GK_STR_ARG(key),
              gk_json_length(list), r->h->layers);
    return NULL;
}

static gk_layer_kind kind_named(gk_config_reader *r, gk_str name) {
    const gk_arch *arch = r->h->arch;
    if (gk_str_is(name, "full_attention") || gk_str_is(name, "attention"))
        return GK_LAYER_GLOBAL;
    if (arch->window.period && gk_str_is(name, "sliding_attention"))
        return GK_LAYER_LOCAL;
    if (arch->mixer && (gk_str_is(name, "linear_attention") || gk_str_is(name, "mamba") || gk_str_is(name, "conv")))
        return GK_LAYER_RECURRENT;
    if (!arch->one_branch || !gk_str_is(name, "moe"))
        GK_REFUSE(&r->s, GK_ERR_UNSUPPORTED, "layer_types has \"%.*s\", which is not supported in a %s model",
                  GK_STR_ARG(name), r->family->model_type);
    return GK_LAYER_EXPERTS;
}

/* Without a list, the last layer of each period is global. */
static void read_kinds(gk_config_reader *r) {
    const gk_arch *arch = r->h->arch;
    json_object *list = gk_config_layer_list(r, "layer_types");
    uint32_t period = list ? 1
                           : gk_setting_count(&r->s, arch->mixer ? "full_attention_interval" : "sliding_window_pattern",
                                              r->family->period ? r->family->period : GK_REQUIRED, GK_MAX_SIZE);
    for (uint32_t i = 0; i < r->h->layers; i++)
        r->kinds[i] = list                    ? kind_named(r, gk_json_str(gk_json_at(list, i)))
                      : (i + 1) % period == 0 ? GK_LAYER_GLOBAL
                      : arch->mixer           ? GK_LAYER_RECURRENT
                                              : GK_LAYER_LOCAL;
    if (arch->shared_caches) /* transformers makes it so in Gemma 4, whatever the list says. */
        r->kinds[r->h->layers - 1] = GK_LAYER_GLOBAL;
}

static void put_layers_of_kind(gk_config_reader *r, const char *key, gk_layer_kind kind) {
    uint8_t *flags = GK_NEW(&r->plan->arena, uint8_t, r->h->layers);
    for (uint32_t i = 0; flags && i < r->h->layers; i++)
        flags[i] = r->kinds[i] == kind;
    if (flags)
        gk_meta_set_array(KEY(r, key), GK_BOOL, flags, r->h->layers);
}

static void put_window(gk_config_reader *r) {
    const gk_arch *arch = r->h->arch;
    uint32_t global = arch->window.global_first ? 0 : arch->window.period - 1;
    bool usual = !arch->shared_caches; /* llama.cpp has no default pattern for Gemma 4. */
    for (uint32_t i = 0; i < r->h->layers; i++)
        usual &= (r->kinds[i] == GK_LAYER_GLOBAL) == (i % arch->window.period == global);
    double fallback = gk_setting_is_null(&r->s, "sliding_window") ? GK_REQUIRED : r->family->window;
    gk_put_count(r, ".attention.sliding_window", gk_setting_count(&r->s, "sliding_window", fallback, GK_MAX_CONTEXT));
    if (!usual)
        put_layers_of_kind(r, ".attention.sliding_window_pattern", GK_LAYER_LOCAL);
}

static void put_recurrent_layers(gk_config_reader *r) {
    uint32_t kv_heads[GK_MAX_LAYERS] = {0}, interval = 1;
    for (uint32_t i = 0; i < r->h->layers; i++)
        kv_heads[i] = r->kinds[i] == GK_LAYER_GLOBAL ? r->h->kv_heads : 0;
    while (interval <= r->h->layers && r->kinds[interval - 1] != GK_LAYER_GLOBAL)
        interval++;
    if (r->h->arch->mixer != GK_MIXER_DELTA_NET) {
        gk_put_by_layer(r, ".attention.head_count_kv", kv_heads);
        return;
    }
    put_layers_of_kind(r, ".attention.recurrent_layers", GK_LAYER_RECURRENT);
    gk_put_count(r, ".full_attention_interval", interval);
}

/* GGUF can only count the dense layers at the start. */
static void put_dense_layers(gk_config_reader *r) {
    json_object *list = gk_config_layer_list(r, "mlp_layer_types");
    size_t dense = 0;
    for (size_t i = 0; i < gk_json_length(list); i++)
        if (i == dense && gk_str_is(gk_json_str(gk_json_at(list, i)), "dense"))
            dense++;
        else if (!gk_str_is(gk_json_str(gk_json_at(list, i)), "sparse"))
            GK_REFUSE(&r->s, GK_ERR_UNSUPPORTED,
                      "mlp_layer_types is not dense layers and then sparse ones, which "
                      "is all that GGUF can express");
    if (list && gk_meta_get(KEY(r, ".leading_dense_block_count")))
        gk_put_count(r, ".leading_dense_block_count", (uint32_t)dense);
}

/* ---- Tables */

static void put_key(gk_config_reader *r, const gk_key_rule *rule) {
    const char *settings = rule->settings ? rule->settings : "";
    bool optional = rule->fallback == GK_OPTIONAL;
    double fallback = optional ? 0 : rule->fallback;
    if (optional && !gk_config_has(r, settings))
        return;
    if (rule->type == GK_BOOL)
        gk_put_flag(r, rule->key, gk_setting_flag(&r->s, settings, fallback != 0));
    else if (rule->type == GK_U32)
        gk_put_count(r, rule->key, gk_setting_count(&r->s, settings, fallback, GK_MAX_SIZE));
    else
        gk_put_real(r, rule->key, gk_setting_number(&r->s, settings, fallback, GK_MAX_REAL));
}

void gk_config_put_keys(gk_config_reader *r) {
    const gk_checkpoint_family *family = r->family;
    for (size_t i = 0; i < GK_COUNT(family->settings); i++)
        for (const gk_key_rule *rule = family->settings[i]; rule && rule->key; rule++)
            put_key(r, rule);
    put_dense_layers(r);
    if (!gk_family_has_layer_kinds(family, r->h->arch))
        return;
    read_kinds(r);
    (r->h->arch->mixer ? put_recurrent_layers : put_window)(r);
}
