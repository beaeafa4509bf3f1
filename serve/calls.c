#include "serve/calls.h"

#include <stdlib.h>

#include "serve/fields.h"
#include "text/constraint.h"

#define GEMMA_QUOTE "<|\"|>"

typedef struct reader {
    gk_str rest;
    json_object *tools, *calls;
    gk_arena arena;
} reader;

static void skip(reader *r, size_t count) {
    r->rest = (gk_str){r->rest.ptr + count, r->rest.len - count};
}

static bool take(reader *r, const char *word) {
    gk_str trimmed = gk_str_trim(r->rest);
    if (!gk_str_starts(trimmed, word))
        return false;
    skip(r, (size_t)(trimmed.ptr - r->rest.ptr) + strlen(word));
    return true;
}

/* Takes the mark too. */
static bool take_until(reader *r, const char *mark, gk_str *before) {
    const char *at = memmem(r->rest.ptr, r->rest.len, mark, strlen(mark));
    *before = (gk_str){r->rest.ptr, at ? (size_t)(at - r->rest.ptr) : 0};
    skip(r, at ? before->len + strlen(mark) : 0);
    return at != NULL;
}

static gk_str up_to(gk_str text, const char *ends) {
    size_t len = 0;
    while (len < text.len && !strchr(ends, text.ptr[len]))
        len++;
    return (gk_str){text.ptr, len};
}

static json_object *take_json(reader *r) {
    gk_json_reading read = gk_json_take(&r->arena, r->rest, JSON_TOKENER_ALLOW_TRAILING_CHARS);
    skip(r, read.value ? read.end : 0);
    return read.value;
}

static json_object *function_named(const reader *r, gk_str name) {
    for (size_t i = 0; i < gk_json_length(r->tools); i++) {
        json_object *function = json_object_object_get(json_object_array_get_idx(r->tools, i), "function");
        if (gk_str_equal(gk_json_str(json_object_object_get(function, "name")), name))
            return function;
    }
    return NULL;
}

/* Takes the value, which is null if it is NULL. */
static bool put(reader *r, json_object *parent, gk_str key, json_object *value) {
    bool added = parent && (json_object_is_type(parent, json_type_array)
                                ? json_object_array_add(parent, value)
                                : json_object_object_add(parent, gk_arena_str(&r->arena, key).ptr, value)) == 0;
    if (!added)
        json_object_put(value);
    return added;
}

static bool put_text(reader *r, json_object *parent, gk_str key, gk_str text) {
    gk_json_put_str(parent, json_object_is_type(parent, json_type_array) ? NULL : gk_arena_str(&r->arena, key).ptr,
                    text);
    return true;
}

/* Templates print values as JSON or as Python does. */
static bool put_literal(reader *r, json_object *parent, gk_str key, gk_str text) {
    text = gk_str_trim(text);
    text = gk_str_is(text, "None")    ? gk_cstr("null")
           : gk_str_is(text, "True")  ? gk_cstr("true")
           : gk_str_is(text, "False") ? gk_cstr("false")
                                      : text;
    gk_json_reading read = gk_json_take(&r->arena, text, 0);
    return !read.fault && put(r, parent, key, json_object_get(read.value));
}

static bool add_call(reader *r, gk_str name, json_object *arguments) {
    if (!function_named(r, name) || !json_object_is_type(arguments, json_type_object))
        return false;
    json_object *call = gk_json_put_object(r->calls, NULL);
    gk_json_put_str(call, "name", name);
    return put(r, call, gk_cstr("arguments"), json_object_get(arguments));
}

static bool add_json_call(reader *r, json_object *call) {
    json_object *arguments = json_object_object_get(call, "arguments");
    return add_call(r, gk_json_str(json_object_object_get(call, "name")),
                    arguments ? arguments : json_object_object_get(call, "parameters"));
}

/* ---- Each form reads one call, or one list of them */

static bool read_bare(reader *r) {
    take(r, "<|python_tag|>");
    bool added = add_json_call(r, take_json(r));
    take(r, ";");
    return added;
}

static bool read_json(reader *r) {
    return take(r, "<tool_call>") && add_json_call(r, take_json(r)) && (take(r, "</tool_call>") || r->rest.len == 0);
}

/* Whether a schema names this type. */
static bool allows(json_object *schema, const char *wanted) {
    json_object *type = json_object_object_get(schema, "type"), *others = json_object_object_get(schema, "anyOf");
    bool found = gk_str_is(gk_json_str(type), wanted);
    for (size_t i = 0; i < gk_json_length(type); i++)
        found |= gk_str_is(gk_json_str(json_object_array_get_idx(type, i)), wanted);
    for (size_t i = 0; i < gk_json_length(others); i++)
        found |= allows(json_object_array_get_idx(others, i), wanted);
    return found;
}

/* Values have no quotes, so only the schema tells the text 12 from the number. */
static bool read_xml(reader *r) {
    gk_str name, key, value;
    if (!take(r, "<tool_call>") || !take(r, "<function=") || !take_until(r, ">", &name))
        return false;
    json_object *schemas =
        json_object_object_get(json_object_object_get(function_named(r, name), "parameters"), "properties");
    json_object *arguments = gk_json_keep(&r->arena, json_object_new_object());
    while (arguments && take(r, "<parameter=")) {
        if (!take_until(r, ">", &key) || !take_until(r, "</parameter>", &value))
            return false;
        size_t opening = gk_str_starts(value, "\n");
        value = (gk_str){value.ptr + opening, value.len - opening};
        value.len -= gk_str_ends(value, "\n");
        json_object *schema = json_object_object_get(schemas, gk_arena_str(&r->arena, key).ptr);
        bool is_text = allows(schema, "string") && !(allows(schema, "null") && gk_is_listed("None null", value));
        if (is_text || !put_literal(r, arguments, key, value))
            put_text(r, arguments, key, value);
    }
    return take(r, "</function>") && (take(r, "</tool_call>") || gk_str_trim(r->rest).len == 0) &&
           add_call(r, name, arguments);
}

static bool read_mistral(reader *r) {
    gk_str head;
    if (!take(r, "[TOOL_CALLS]"))
        return false;
    if (!gk_str_starts(gk_str_trim(r->rest), "["))
        return take_until(r, "[ARGS]", &head) && add_call(r, gk_str_trim(up_to(head, "[")), take_json(r));
    json_object *list = take_json(r);
    bool added = gk_json_length(list) > 0;
    for (size_t i = 0; added && i < gk_json_length(list); i++)
        added = add_json_call(r, json_object_array_get_idx(list, i));
    return added;
}

/* Like JSON, but with bare keys, and texts that have no escapes. The opening bracket has been taken. */
static bool read_gemma_items(reader *r, json_object *into, int depth) {
    bool is_list = json_object_is_type(into, json_type_array);
    for (bool first = true; !take(r, is_list ? "]" : "}"); first = false) {
        gk_str key = gk_cstr(""), text;
        if (!into || depth > GK_MOST_BODY_DEPTH || (!first && !take(r, ",")))
            return false;
        if (!is_list &&
            !(take(r, GEMMA_QUOTE) ? take_until(r, GEMMA_QUOTE, &key) && take(r, ":") : take_until(r, ":", &key)))
            return false;
        key = gk_str_trim(key);
        bool list = take(r, "["), read;
        if (list || take(r, "{")) {
            json_object *inner = list ? json_object_new_array() : json_object_new_object();
            read = put(r, into, key, inner) && read_gemma_items(r, inner, depth + 1);
        } else if (take(r, GEMMA_QUOTE)) {
            read = take_until(r, GEMMA_QUOTE, &text) && put_text(r, into, key, text);
        } else {
            read = put_literal(r, into, key, text = up_to(r->rest, ",]}"));
            skip(r, text.len);
        }
        if (!read)
            return false;
    }
    return true;
}

static bool read_gemma(reader *r) {
    gk_str name;
    json_object *arguments = gk_json_keep(&r->arena, json_object_new_object());
    return take(r, "<|tool_call>") && take(r, "call:") && take_until(r, "{", &name) &&
           read_gemma_items(r, arguments, 0) && (take(r, "<tool_call|>") || r->rest.len == 0) &&
           add_call(r, name, arguments);
}

static bool read_harmony(reader *r) {
    gk_str head;
    return take_until(r, "to=functions.", &head) && take_until(r, "<|message|>", &head) &&
           add_call(r, up_to(head, " <"), take_json(r));
}

json_object *gk_read_calls(gk_call_form form, gk_str text, json_object *tools) {
    static bool (*const forms[])(reader *) = {
        [GK_CALLS_NONE] = read_bare,      [GK_CALLS_JSON] = read_json,       [GK_CALLS_XML] = read_xml,
        [GK_CALLS_LLAMA] = read_bare,     [GK_CALLS_MISTRAL] = read_mistral, [GK_CALLS_GEMMA] = read_gemma,
        [GK_CALLS_HARMONY] = read_harmony};
    reader r = {text, tools, json_object_new_array()};
    bool whole = r.calls != NULL;
    do
        whole = whole && forms[form](&r);
    while (whole && gk_str_trim(r.rest).len > 0);
    whole = whole && !r.arena.failed && gk_json_render(r.calls, false);
    gk_arena_free(&r.arena);
    if (!whole)
        json_object_put(r.calls);
    return whole ? r.calls : NULL;
}

/* ---- Holding calls to their schemas */

static int by_name(const void *left, const void *right) {
    return strcmp(*(const char *const *)left, *(const char *const *)right);
}

void gk_sort_members(gk_arena *arena, json_object *value) {
    for (size_t i = 0; i < gk_json_length(value); i++)
        gk_sort_members(arena, gk_json_at(value, i));
    const char **names =
        json_object_is_type(value, json_type_object) ? GK_NEW(arena, const char *, gk_json_size(value)) : NULL;
    size_t count = 0;
    if (!names)
        return;
    for (gk_json_member m = gk_json_members(value); gk_json_next(&m);)
        names[count++] = gk_arena_str(arena, gk_cstr(m.key)).ptr;
    qsort(names, count, sizeof *names, by_name);
    for (size_t i = 0; i < count && !arena->failed; i++) {
        json_object *member = json_object_get(json_object_object_get(value, names[i]));
        gk_sort_members(arena, member);
        json_object_object_del(value, names[i]);
        if (json_object_object_add(value, names[i], member) != 0) {
            json_object_put(member);
            arena->failed = true;
        }
    }
}

gk_status gk_check_calls(gk_call_form form, gk_str text, json_object *tools, const gk_grammar *grammar, bool *fit,
                         gk_error *err) {
    gk_arena arena = {0};
    json_object *calls = gk_read_calls(form, text, tools);
    gk_status status = GK_OK;
    *fit = true;
    for (size_t i = 0; i < gk_json_length(calls) && *fit && status == GK_OK; i++) {
        gk_sort_members(&arena, json_object_object_get(gk_json_at(calls, i), "arguments"));
        const char *call = gk_json_render(gk_json_at(calls, i), false);
        status = call && !arena.failed ? gk_grammar_takes(grammar, gk_cstr(call), fit, err) : gk_fail_memory(err);
    }
    json_object_put(calls);
    gk_arena_free(&arena);
    return status;
}
