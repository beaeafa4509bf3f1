/* A checkpoint's chat templates. They are read from the oldest place to the newest, and a name's last text counts. */
#include <ctype.h>
#include <dirent.h>
#include <errno.h>
#include <stdlib.h>

#include "convert/tokenizer.h"
#include "format/limits.h"

#define KEY "tokenizer.chat_template"
#define ENDING ".jinja"

typedef struct named_template {
    gk_str name, key, text;
} named_template;

typedef struct collector {
    gk_draft *draft;
    gk_buf templates; /* Array of named_template. */
    gk_strmap places; /* In that array, by key. */
} collector;

/* A key has letters and digits, and an underscore for any other character. */
static gk_str key_for(gk_arena *arena, gk_str name) {
    char *plain = GK_NEW(arena, char, name.len + 1);
    for (size_t i = 0, len = 0; plain && i < name.len; i++)
        if ((name.ptr[i] & 0xc0) != 0x80)
            plain[len++] = name.ptr[i] > 0 && name.ptr[i] < 127 && isalnum((uint8_t)name.ptr[i]) ? name.ptr[i] : '_';
    return gk_arena_printf(arena, KEY ".%s", plain ? plain : "");
}

static gk_status add(collector *c, const char *path, gk_str name, gk_str text, gk_error *err) {
    gk_arena *arena = &c->draft->plan->arena;
    if (text.len > GK_MAX_TEMPLATE_BYTES)
        return gk_fail(err, GK_ERR_LIMIT, "%s: the chat template in it is past the limit of %s", path,
                       gk_format_bytes(GK_MAX_TEMPLATE_BYTES).text);
    if (gk_str_is(name, "default")) {
        c->draft->vocab.chat_template = gk_arena_str(arena, text);
        return GK_OK;
    }
    named_template added = {gk_arena_str(arena, name), key_for(arena, name), gk_arena_str(arena, text)};
    GK_TRY(gk_arena_check(arena, err));
    int32_t place = gk_strmap_get(&c->places, added.key);
    if (place < 0 || !c->templates.data) {
        place = (int32_t)(c->templates.len / sizeof added);
        gk_buf_append(&c->templates, &added, sizeof added);
        return !c->templates.failed && gk_strmap_put(&c->places, added.key, place) ? GK_OK : gk_fail_memory(err);
    }
    named_template *earlier = (named_template *)c->templates.data + place;
    if (!gk_str_equal(earlier->name, name))
        return gk_fail(err, GK_ERR_UNSUPPORTED,
                       "%s: the chat templates \"%.*s\" and \"%.*s\" would share a key; rename one", path,
                       GK_STR_ARG(earlier->name), GK_STR_ARG(name));
    *earlier = added;
    return GK_OK;
}

static gk_status add_json(collector *c, const char *path, gk_str name, json_object *text, gk_error *err) {
    if (!name.len || !json_object_is_type(text, json_type_string))
        return gk_fail(err, GK_ERR_FORMAT,
                       "%s: its chat_template is neither a text nor a list of names and templates; correct it", path);
    return add(c, path, name, gk_json_str(text), err);
}

/* The setting is one template, a list of named ones, or an object of them. */
static gk_status read_setting(collector *c, const char *path, json_object *root, gk_error *err) {
    json_object *setting = gk_json_get(root, "chat_template");
    for (size_t i = 0; i < gk_json_length(setting); i++) {
        json_object *item = gk_json_at(setting, i);
        GK_TRY(add_json(c, path, gk_json_text(item, "name"), gk_json_get(item, "template"), err));
    }
    for (gk_json_member m = gk_json_members(setting); gk_json_next(&m);)
        GK_TRY(add_json(c, path, gk_cstr(m.key), m.value, err));
    bool several = json_object_is_type(setting, json_type_array) || json_object_is_type(setting, json_type_object);
    return setting && !several ? add_json(c, path, gk_cstr("default"), setting, err) : GK_OK;
}

static gk_status read_file(collector *c, const char *path, gk_str name, gk_error *err) {
    gk_str text;
    GK_TRY(gk_input_text(c->draft->plan, &c->draft->scratch, path, GK_MAX_TEMPLATE_BYTES, &text, err));
    return add(c, path, name, gk_arena_unix_text(&c->draft->scratch, text), err); /* As Python reads it. */
}

static int is_template_file(const struct dirent *entry) {
    return entry->d_name[0] != '.' && gk_str_ends(gk_cstr(entry->d_name), ENDING);
}

static int by_name(const struct dirent **a, const struct dirent **b) {
    return strcmp((*a)->d_name, (*b)->d_name);
}

static gk_status read_folder(collector *c, const char *folder, gk_error *err) {
    struct dirent **entries;
    int count = scandir(folder, &entries, is_template_file, by_name);
    if (count < 0)
        return gk_fail(err, GK_ERR_IO, "%s: %s; make it readable", folder, strerror(errno));
    gk_status status = GK_OK;
    for (int i = 0; i < count; i++) {
        const char *file = entries[i]->d_name;
        if (status == GK_OK)
            status = read_file(c, gk_path_join(&c->draft->plan->arena, folder, file),
                               (gk_str){file, strlen(file) - strlen(ENDING)}, err);
        free(entries[i]);
    }
    free(entries);
    return status;
}

static gk_status write_keys(collector *c, gk_error *err) {
    const named_template *templates = (const named_template *)c->templates.data;
    size_t count = c->templates.len / sizeof *templates, skip = strlen(KEY ".");
    gk_str *names = GK_NEW(&c->draft->plan->arena, gk_str, count);
    if (!names)
        return gk_fail_memory(err);
    for (size_t i = 0; i < count; i++) {
        gk_draft_key(c->draft, templates[i].key.ptr, (gk_value){.type = GK_STRING, .s = templates[i].text});
        names[i] = (gk_str){templates[i].key.ptr + skip, templates[i].key.len - skip};
    }
    if (count)
        gk_draft_key(c->draft, KEY "s", (gk_value){.type = GK_ARRAY, .array = {GK_STRING, count, names}});
    return GK_OK;
}

static gk_status collect(collector *c, json_object *settings, gk_error *err) {
    gk_plan *plan = c->draft->plan;
    const char *folder = c->draft->folder, *path = gk_path_join(&plan->arena, folder, "chat_template.json");
    json_object *root;
    GK_TRY(gk_json_load(plan, &c->draft->scratch, path, &root, err));
    GK_TRY(read_setting(c, path, root, err));
    GK_TRY(read_setting(c, gk_path_join(&plan->arena, folder, "tokenizer_config.json"), settings, err));
    if (gk_path_exists(path = gk_path_join(&plan->arena, folder, "chat_template" ENDING)))
        GK_TRY(read_file(c, path, gk_cstr("default"), err));
    if (gk_path_is_folder(path = gk_path_join(&plan->arena, folder, "additional_chat_templates")))
        GK_TRY(read_folder(c, path, err));
    return write_keys(c, err);
}

gk_status gk_draft_templates(gk_draft *draft, json_object *settings, gk_error *err) {
    collector c = {.draft = draft};
    gk_status status = collect(&c, settings, err);
    gk_buf_free(&c.templates);
    gk_strmap_free(&c.places);
    return status;
}
