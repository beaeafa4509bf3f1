#include "convert/about.h"

#include <ctype.h>

#include "base/escape.h"
#include "convert/card.h"
#include "convert/sampling.h"

#define HUB_URL "https://huggingface.co/"

enum { MOST_TEXT_BYTES = 1 << 20, MOST_SOURCES = 1000 };

typedef enum { TEXT, LIST, BASE_MODELS, DATASETS } field_kind;

/* `in_card` is as for gk_json_find. */
static const struct field {
    const char *key, *in_card;
    field_kind kind;
} fields[] = {
    {"general.name"},
    {"general.author", "author|model_author|model_creator"},
    {"general.version", "version|model_version"},
    {"general.organization", "organization|model_organization"},
    {"general.finetune", "finetune|model_finetune"},
    {"general.basename", "basename|model_basename"},
    {"general.description", "description|model_description"},
    {"general.quantized_by"},
    {"general.size_label", "size_label|model_size_label"},
    {"general.license", "license"},
    {"general.license.name", "license_name"},
    {"general.license.link", "license_link"},
    {"general.url"},
    {"general.doi"},
    {"general.uuid"},
    {"general.repo_url"},
    {"general.source.url", "url|model_url"},
    {"general.source.doi", "doi|model_doi"},
    {"general.source.uuid", "uuid|model_uuid"},
    {"general.source.repo_url", "repo_url|model_repo_url"},
    {"general.base_models", "base_model|base_models|base_model_sources", BASE_MODELS},
    {"general.datasets", "datasets|dataset|dataset_sources", DATASETS},
    {"general.tags", "tags", LIST},
    {"general.tags", "pipeline_tag", LIST},
    {"general.languages", "languages", LIST},
    {"general.languages", "language", LIST},
};

static const char source_parts[] = "name author version organization description url doi uuid repo_url";

typedef struct writer {
    gk_plan *plan;
    size_t bytes; /* Of all text so far, which a YAML alias could repeat without end. */
} writer;

/* A single value stands for a list of one. */
static size_t item_count(json_object *value) {
    return json_object_is_type(value, json_type_array) ? gk_json_length(value) : value != NULL;
}

static json_object *item_at(json_object *value, size_t index) {
    return json_object_is_type(value, json_type_array) ? gk_json_at(value, index) : value;
}

/* Each of the functions below returns false for a value of the wrong form. */

static bool take_text(writer *w, json_object *value, gk_str *out) {
    *out = gk_json_str(value);
    w->bytes += out->len + 1;
    return json_object_is_type(value, json_type_string) && w->bytes <= MOST_TEXT_BYTES;
}

/* Several licences are joined with commas. */
static bool set_text(writer *w, const char *key, json_object *value) {
    gk_buf joined = {0};
    gk_str text;
    bool sound = true;
    for (size_t i = 0; sound && i < item_count(value); i++)
        if ((sound = take_text(w, item_at(value, i), &text))) {
            gk_buf_append(&joined, ",", i > 0);
            gk_buf_append(&joined, text.ptr, text.len);
        }
    w->plan->arena.failed |= joined.failed;
    if (sound && joined.len)
        gk_meta_set_string(&w->plan->meta, key, gk_buf_str(&joined));
    gk_buf_free(&joined);
    return sound;
}

static bool extend_list(writer *w, const char *key, json_object *value) {
    const gk_value *old = gk_meta_get(&w->plan->meta, key);
    size_t count = old ? old->array.count : 0;
    gk_str text, *items = GK_NEW(&w->plan->arena, gk_str, count + item_count(value));
    for (size_t i = 0; items && i < count; i++)
        items[i] = gk_value_item(old, i).s;
    for (size_t i = 0; items && i < item_count(value); i++) {
        json_object *item = item_at(value, i);
        if (!item)
            continue;
        if (!take_text(w, item, &text))
            return false;
        items[count++] = gk_arena_str(&w->plan->arena, text);
    }
    if (items && count)
        gk_meta_set_array(&w->plan->meta, key, GK_STRING, items, count);
    return true;
}

/* ---- Base models and datasets */

/* "open-llama-7b" as "Open Llama 7b". Words with capitals or digits are spelled as their owners like them. */
static gk_str title_of(gk_arena *arena, gk_str id) {
    char *title = gk_arena_copy(arena, id.ptr, id.len);
    for (size_t start = 0, end; title && start < id.len; start = end + 1) {
        bool plain = true;
        for (end = start; end < id.len && id.ptr[end] != '-'; end++)
            plain &= !isupper((uint8_t)id.ptr[end]);
        if (plain && !(id.ptr[start] == 'v' && start + 1 < end && isdigit((uint8_t)id.ptr[start + 1])))
            title[start] = (char)toupper((uint8_t)title[start]);
        if (end < id.len)
            title[end] = ' ';
    }
    return (gk_str){title, title ? id.len : 0};
}

static void set_part(gk_plan *plan, const char *noun, size_t index, const char *part, gk_str text) {
    gk_meta_set_string(&plan->meta, gk_arena_printf(&plan->arena, "general.%s.%zu.%s", noun, index, part).ptr, text);
}

/* `id` is ORG/REPO, an address, or a bare name. */
static void set_source(gk_plan *plan, const char *noun, size_t index, gk_str id) {
    gk_arena *arena = &plan->arena;
    bool is_address = gk_str_contains(id, "://"), is_dataset = strcmp(noun, "dataset") == 0;
    const char *home = is_dataset ? HUB_URL "datasets/" : HUB_URL;
    size_t skipped = gk_str_starts(id, home) ? strlen(home) : 0;
    gk_str path = gk_arena_str(arena, (gk_str){id.ptr + skipped, id.len - skipped});
    const char *slash = strchr(path.ptr, '/');
    bool on_hub = slash && slash > path.ptr && *path.ptr != '.' && slash[1] && !strchr(slash + 1, '/');
    if (on_hub || !is_address)
        set_part(plan, noun, index, "name", title_of(arena, gk_cstr(gk_path_name(path.ptr))));
    if (on_hub)
        set_part(plan, noun, index, "organization", title_of(arena, (gk_str){path.ptr, (size_t)(slash - path.ptr)}));
    if (on_hub || is_address)
        set_part(plan, noun, index, "repo_url", is_address ? id : gk_arena_printf(arena, "%s%s", home, path.ptr));
}

static bool set_sources(writer *w, const char *noun, json_object *value) {
    gk_plan *plan = w->plan;
    gk_str text;
    size_t count = item_count(value), done = 0;
    bool sound = count <= MOST_SOURCES;
    for (; sound && done < count; done++) {
        json_object *item = item_at(value, done);
        if (!json_object_is_type(item, json_type_object) && (sound = take_text(w, item, &text)))
            set_source(plan, noun, done, text);
        for (gk_json_member m = gk_json_members(item); sound && gk_json_next(&m);)
            if ((sound = gk_is_listed(source_parts, gk_cstr(m.key)) && take_text(w, m.value, &text)))
                set_part(plan, noun, done, m.key, text);
    }
    if (done)
        gk_meta_set_u32(&plan->meta, gk_arena_printf(&plan->arena, "general.%s.count", noun).ptr, (uint32_t)done);
    return sound;
}

void gk_about_base(gk_plan *plan, gk_str id) {
    if (gk_meta_get(&plan->meta, "general.base_model.count"))
        return;
    gk_meta_set_u32(&plan->meta, "general.base_model.count", 1);
    set_source(plan, "base_model", 0, id);
}

static bool is_base_model_key(gk_str key) {
    return gk_str_starts(key, "general.base_model.");
}

static bool is_dataset_key(gk_str key) {
    return gk_str_starts(key, "general.dataset.");
}

/* ---- Fields */

static void clear_field(gk_meta *meta, const struct field *field) {
    if (field->kind == BASE_MODELS || field->kind == DATASETS)
        gk_meta_remove_all(meta, field->kind == DATASETS ? is_dataset_key : is_base_model_key);
    gk_meta_remove(meta, gk_cstr(field->key));
}

static gk_status set_field(writer *w, const struct field *field, json_object *value, const char *path, gk_str name,
                           gk_error *err) {
    static const char *const forms[] = {"text", "a list of texts", "a list of at most 1000 names, or of objects with"};
    bool sound = field->kind == TEXT   ? set_text(w, field->key, value)
                 : field->kind == LIST ? extend_list(w, field->key, value)
                                       : set_sources(w, field->kind == DATASETS ? "dataset" : "base_model", value);
    GK_TRY(gk_arena_check(&w->plan->arena, err));
    if (sound)
        return GK_OK;
    if (w->bytes > MOST_TEXT_BYTES)
        return gk_fail(err, GK_ERR_LIMIT, "%s: its %.*s takes the metadata past the limit of %s", path,
                       GK_STR_ARG(name), gk_format_bytes(MOST_TEXT_BYTES).text);
    return gk_fail(err, GK_ERR_FORMAT, "%s: its %.*s must be %s%s%s", path, GK_STR_ARG(name),
                   forms[GK_MIN(field->kind, BASE_MODELS)], field->kind > LIST ? " some of: " : "",
                   field->kind > LIST ? source_parts : "");
}

static gk_status note_failure(gk_plan *plan, gk_status status, const gk_error *why, gk_error *err) {
    if (status == GK_ERR_MEMORY)
        return gk_fail_memory(err);
    if (status != GK_OK)
        gk_plan_note(plan, "%s; the file is made without it, so correct the card, or supply the metadata",
                     why->message);
    return GK_OK;
}

static gk_status read_card(gk_plan *plan, gk_arena *scratch, const char *path, gk_error *err) {
    writer w = {plan};
    json_object *card;
    gk_error why;
    gk_status status = gk_card_read(plan, scratch, path, &card, &why);
    if (status != GK_OK)
        return note_failure(plan, status, &why, err);
    for (const struct field *field = fields; field < fields + GK_COUNT(fields); field++) {
        gk_str name;
        json_object *value = field->in_card ? gk_json_find(card, field->in_card, &name) : NULL;
        status = value ? set_field(&w, field, value, path, name, &why) : GK_OK;
        if (status != GK_OK && field->kind > LIST)
            clear_field(&plan->meta, field);
        GK_TRY(note_failure(plan, status, &why, err));
    }
    return GK_OK;
}

gk_status gk_about_from_card(gk_plan *plan, const char *folder, gk_error *err) {
    gk_arena scratch = {0};
    const char *path = gk_path_join(&plan->arena, folder, GK_CARD_FILE);
    gk_status status = plan->arena.failed ? gk_fail_memory(err) : read_card(plan, &scratch, path, err);
    gk_arena_free(&scratch);
    return status;
}

static gk_status set_member(writer *w, const char *path, gk_json_member m, gk_error *err) {
    const struct field *field = fields;
    while (field < fields + GK_COUNT(fields) && strcmp(field->key, m.key) != 0)
        field++;
    if (gk_is_sampling_key(m.key))
        return gk_error_within(err, gk_set_sampling_key(w->plan, m.key, m.value, err), path);
    if (field == fields + GK_COUNT(fields))
        return gk_fail(err, GK_ERR_FORMAT,
                       "%s: %.100s is not among the keys that describe a model, such as general.license; correct it, "
                       "or add that key",
                       path, m.key);
    gk_error why;
    clear_field(&w->plan->meta, field);
    gk_status status = set_field(w, field, m.value, path, gk_cstr(m.key), &why);
    return status == GK_OK ? GK_OK : gk_fail(err, status, "%s; correct it", why.message);
}

gk_status gk_about_from_file(gk_plan *plan, const char *path, gk_error *err) {
    writer w = {plan};
    gk_str text;
    json_object *root;
    GK_TRY(gk_input_text(plan, &plan->arena, path, MOST_TEXT_BYTES, &text, err));
    if (!gk_is_utf8(text))
        return gk_fail(err, GK_ERR_FORMAT, "%s: it is not UTF-8; save it in that encoding", path);
    GK_TRY(gk_json_parse(&plan->arena, path, text, &root, err));
    for (gk_json_member m = gk_json_members(root); gk_json_next(&m);)
        GK_TRY(set_member(&w, path, m, err));
    return GK_OK;
}
