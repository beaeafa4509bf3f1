#include "convert/card.h"

#include <yaml.h>

enum { MOST_CARD_BYTES = 16 << 20, DEEPEST = 32 };

typedef struct reader {
    yaml_parser_t parser;
    json_object *anchors;
    const char *path;
} reader;

static gk_status next_event(reader *r, yaml_event_t *event, gk_error *err) {
    if (yaml_parser_parse(&r->parser, event))
        return GK_OK;
    if (!r->parser.problem)
        return gk_fail_memory(err);
    if (r->parser.error == YAML_READER_ERROR)
        return gk_fail(err, GK_ERR_FORMAT, "%s: invalid YAML at byte %zu (%s)", r->path, r->parser.problem_offset,
                       r->parser.problem);
    return gk_fail(err, GK_ERR_FORMAT, "%s: invalid YAML at line %zu (%s)", r->path, r->parser.problem_mark.line + 1,
                   r->parser.problem);
}

static gk_status read_node(reader *r, int depth, json_object **out, bool *ended, gk_error *err);

/* A mapping's nodes are its keys and values in turn. */
static gk_status read_items(reader *r, int depth, json_object *parent, gk_error *err) {
    bool mapping = json_object_is_type(parent, json_type_object), ended = false;
    gk_status status = GK_OK;
    while (status == GK_OK && !ended) {
        json_object *key = NULL, *value = NULL;
        if (mapping)
            status = read_node(r, depth, &key, &ended, err);
        if (status == GK_OK && !ended)
            status = read_node(r, depth, &value, &ended, err);
        if (status == GK_OK && !ended) {
            if (mapping ? json_object_object_add(parent, gk_json_str(key).ptr, value)
                        : json_object_array_add(parent, value))
                status = gk_fail_memory(err);
            else
                value = NULL;
        }
        json_object_put(key);
        json_object_put(value);
    }
    return status;
}

static gk_status build_node(reader *r, const yaml_event_t *event, int depth, json_object **out, gk_error *err) {
    const yaml_char_t *anchor;
    if (event->type == YAML_ALIAS_EVENT) {
        *out = json_object_get(json_object_object_get(r->anchors, (const char *)event->data.alias.anchor));
        return GK_OK;
    }
    if (event->type == YAML_SCALAR_EVENT) {
        gk_str text = {(const char *)event->data.scalar.value, event->data.scalar.length};
        if (event->data.scalar.plain_implicit && (!text.len || gk_is_listed("~ null Null NULL", text)))
            return GK_OK;
        anchor = event->data.scalar.anchor;
        if (!(*out = json_object_new_string_len(text.ptr, (int)text.len)))
            return gk_fail_memory(err);
    } else {
        bool mapping = event->type == YAML_MAPPING_START_EVENT;
        if (depth == DEEPEST)
            return gk_fail(err, GK_ERR_LIMIT, "%s: its YAML nests deeper than the limit of %d", r->path, DEEPEST);
        anchor = mapping ? event->data.mapping_start.anchor : event->data.sequence_start.anchor;
        *out = mapping ? json_object_new_object() : json_object_new_array();
        GK_TRY(*out ? read_items(r, depth + 1, *out, err) : gk_fail_memory(err));
    }
    /* An anchor counts once its node is complete, so no node can contain itself. */
    if (anchor && json_object_object_add(r->anchors, (const char *)anchor, json_object_get(*out)) != 0) {
        json_object_put(*out);
        return gk_fail_memory(err);
    }
    return GK_OK;
}

/* The caller owns *out, even on failure. */
static gk_status read_node(reader *r, int depth, json_object **out, bool *ended, gk_error *err) {
    yaml_event_t event;
    GK_TRY(next_event(r, &event, err));
    while (event.type == YAML_STREAM_START_EVENT || event.type == YAML_DOCUMENT_START_EVENT) {
        yaml_event_delete(&event);
        GK_TRY(next_event(r, &event, err));
    }
    *ended = event.type != YAML_ALIAS_EVENT && event.type != YAML_SCALAR_EVENT &&
             event.type != YAML_MAPPING_START_EVENT && event.type != YAML_SEQUENCE_START_EVENT;
    gk_status status = *ended ? GK_OK : build_node(r, &event, depth, out, err);
    yaml_event_delete(&event);
    return status;
}

/* YAML forbids tabs in indentation, but published cards have them. A lone CR ends a line, as it does in Markdown. */
static gk_str tidied(gk_arena *arena, gk_str text) {
    char *copy = gk_arena_copy(arena, text.ptr, text.len);
    for (size_t i = 0; copy && i < text.len; i++)
        if (copy[i] == '\t')
            copy[i] = ' ';
        else if (copy[i] == '\r' && (i + 1 == text.len || copy[i + 1] != '\n'))
            copy[i] = '\n';
    return copy ? (gk_str){copy, text.len} : gk_cstr("");
}

/* From the start of the file, so that line numbers are the file's. Empty if there is no front matter. */
static gk_str front_matter(gk_str text) {
    gk_str rest = gk_str_trim(text), line;
    if (!gk_str_next_line(&rest, &line) || !gk_str_is(gk_str_trim(line), "---"))
        return (gk_str){0};
    while (gk_str_next_line(&rest, &line))
        if (gk_str_starts(line, "---") && gk_str_is(gk_str_trim(line), "---"))
            return (gk_str){text.ptr, (size_t)(line.ptr - text.ptr)};
    return text;
}

gk_status gk_card_read(gk_plan *plan, gk_arena *scratch, const char *path, json_object **out, gk_error *err) {
    const gk_source *source;
    gk_str text;
    *out = NULL;
    if (!gk_path_exists(path))
        return GK_OK;
    GK_TRY(gk_plan_open_source(plan, path, &source, err));
    GK_TRY(gk_read_text(scratch, path, MOST_CARD_BYTES, &text, err));
    text = front_matter(tidied(scratch, text));
    if (!text.len)
        return gk_arena_check(scratch, err);
    reader r = {.anchors = gk_json_keep(scratch, json_object_new_object()), .path = path};
    if (!r.anchors || !yaml_parser_initialize(&r.parser))
        return gk_fail_memory(err);
    yaml_parser_set_input_string(&r.parser, (const unsigned char *)text.ptr, text.len);
    gk_status status = read_node(&r, 0, out, &(bool){false}, err);
    yaml_parser_delete(&r.parser);
    return !*out || gk_json_keep(scratch, *out) ? status : gk_fail_memory(err);
}
