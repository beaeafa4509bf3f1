/* A chat request's messages and tools, in the shape that templates expect, and then as tokens. */
#include <ctype.h>
#include <json-c/json_visit.h>
#include <stdlib.h>

#include "serve/calls.h"
#include "serve/fields.h"
#include "text/template.h"
#include "text/tokenizer.h"

static void share(gk_fields *f, json_object *parent, const char *key, json_object *value) {
    if (parent && (key ? json_object_object_add(parent, key, json_object_get(value))
                       : json_object_array_add(parent, json_object_get(value))) != 0) {
        json_object_put(value);
        f->scratch.failed = true;
    }
}

static json_object *function_of(gk_fields *f, json_object *item) {
    json_object *function = gk_member(f, item, "function", json_type_object);
    gk_str name = gk_json_str(gk_member(f, function, "name", json_type_string));
    bool plain = name.len > 0 && name.len <= 128;
    for (size_t i = 0; i < name.len; i++)
        plain &= isalnum((uint8_t)name.ptr[i]) || (name.ptr[i] && strchr("_-.", name.ptr[i]));
    if (!plain)
        gk_refuse(
            f, "a tool must be a 'function' with a 'name' of up to 128 letters, digits, dots, dashes and underscores");
    return function;
}

/* ---- Messages */

static void put_content(gk_fields *f, json_object *to, json_object *content) {
    gk_buf text = {0};
    gk_buf_append(&text, gk_json_str(content).ptr, gk_json_str(content).len);
    if (content && !json_object_is_type(content, json_type_string) && !json_object_is_type(content, json_type_array))
        gk_refuse(f, "a message's 'content' must be a text or a list of parts");
    for (size_t i = 0; i < gk_json_length(content); i++) {
        json_object *part = json_object_array_get_idx(content, i);
        gk_str type = gk_json_str(json_object_object_get(part, "type")),
               words = gk_json_str(gk_member(f, part, "text", json_type_string));
        if (!gk_str_is(type, "text"))
            gk_refuse(f, "a part of the type '%.*s' is not supported; send only text", GK_STR_ARG(type));
        if (!json_object_object_get(part, "text"))
            gk_refuse(f, "a part of a message has no 'text'");
        gk_buf_append(&text, "\n", i > 0);
        gk_buf_append(&text, words.ptr, words.len);
    }
    gk_json_put_str(to, "content", gk_buf_str(&text));
    f->scratch.failed |= text.failed;
    gk_buf_free(&text);
}

/* The API has arguments as text, and templates as objects. */
static void put_calls(gk_fields *f, json_object *to, json_object *calls) {
    for (size_t i = 0; i < gk_json_length(calls) && gk_fields_ok(f); i++) {
        json_object *function = function_of(f, json_object_array_get_idx(calls, i));
        json_object *arguments = json_object_object_get(function, "arguments");
        gk_str text = gk_str_trim(gk_json_str(arguments));
        if (!json_object_is_type(arguments, json_type_object))
            arguments = gk_json_take(&f->scratch, text.len ? text : gk_cstr("{}"), 0).value;
        if (!json_object_is_type(arguments, json_type_object))
            gk_refuse(f, "the 'arguments' of a tool call must be a JSON object");
        else
            share(f, function, "arguments", arguments);
    }
    if (gk_json_length(calls))
        share(f, to, "tool_calls", calls);
}

static void put_message(gk_fields *f, json_object *list, json_object *message) {
    gk_str role = gk_json_str(gk_member(f, message, "role", json_type_string));
    if (!gk_is_listed("system developer user assistant tool", role))
        gk_refuse(f, "a message's 'role' must be system, developer, user, assistant or tool");
    json_object *to = gk_json_put_object(list, NULL), *value;
    gk_json_put_str(to, "role", gk_str_is(role, "developer") ? gk_cstr("system") : role);
    if (!json_object_object_get(message, "content") && !gk_str_is(role, "assistant"))
        gk_refuse(f, "a message has no 'content'");
    put_content(f, to, json_object_object_get(message, "content"));
    static const char *const passed[] = {"name", "tool_call_id", "reasoning_content"};
    for (size_t i = 0; i < GK_COUNT(passed); i++)
        if ((value = gk_member(f, message, passed[i], json_type_string)))
            share(f, to, passed[i], value);
    if (gk_str_is(role, "assistant"))
        put_calls(f, to, gk_member(f, message, "tool_calls", json_type_array));
    else if (gk_json_length(json_object_object_get(message, "tool_calls")))
        gk_refuse(f, "only an assistant's message may have 'tool_calls'");
    if (json_object_get_boolean(json_object_object_get(message, "prefix")) ||
        json_object_get_boolean(json_object_object_get(message, "partial")))
        gk_refuse(f, "a message's 'prefix' and 'partial' are not supported; continue a text with /v1/completions");
    if (json_object_object_get(message, "function_call") || json_object_object_get(message, "audio"))
        gk_refuse(f, "a message's 'function_call' and 'audio' are not supported; use 'tool_calls'");
}

/* ---- Tools */

typedef struct move {
    gk_fields *f;
    size_t index;
} move;

/* References go by the place of their schema, which is now inside another. */
static int move_reference(json_object *value, int flags, json_object *parent, const char *key, size_t *index,
                          void *user) {
    (void)flags, (void)parent, (void)index;
    const move *to = user;
    if (key && strcmp(key, "$ref") == 0 && gk_str_starts(gk_json_str(value), "#")) {
        const char *moved = gk_arena_printf(&to->f->scratch, "#/anyOf/%zu/properties/arguments%s", to->index,
                                            gk_json_str(value).ptr + 1)
                                .ptr;
        to->f->scratch.failed |= !json_object_set_string(value, moved);
    }
    return JSON_C_VISIT_RETURN_CONTINUE;
}

static bool is_strict(gk_fields *f, json_object *function) {
    return json_object_get_boolean(gk_member(f, function, "strict", json_type_boolean));
}

static void add_call_schema(gk_fields *f, json_object *choices, json_object *function) {
    bool holds = f->request->forced || is_strict(f, function);
    json_object *parameters = holds ? gk_member(f, function, "parameters", json_type_object) : NULL, *copy = NULL;
    move to = {f, gk_json_length(choices)};
    if (parameters && json_object_deep_copy(parameters, &copy, NULL) == 0)
        json_c_visit(copy, 0, move_reference, &to);
    copy = gk_json_keep(&f->scratch,
                        parameters ? copy : json_tokener_parse(holds ? "{\"additionalProperties\": false}" : "{}"));
    if (!f->request->forced)
        gk_sort_members(&f->scratch, copy);
    if (copy && !json_object_object_get(copy, "type") && !json_object_object_get(copy, "$ref") &&
        !json_object_object_get(copy, "anyOf"))
        gk_json_put_text(copy, "type", "object");
    json_object *call = gk_json_keep(
        &f->scratch,
        json_tokener_parse(
            "{\"type\": \"object\", \"required\": [\"name\", \"arguments\"], \"additionalProperties\": false}"));
    json_object *properties = gk_json_put_object(call, "properties");
    share(f, gk_json_put_object(properties, "name"), "const", json_object_object_get(function, "name"));
    share(f, properties, "arguments", copy);
    share(f, choices, NULL, call);
}

static void read_tools(gk_fields *f, json_object *variables, gk_call_form form) {
    gk_request *r = f->request;
    json_object *tools = gk_field_of(f, "tools", json_type_array), *choice = gk_field(f, "tool_choice");
    bool named = json_object_object_get(choice, "function") != NULL, none = gk_str_is(gk_json_str(choice), "none");
    gk_str wanted = named ? gk_json_str(json_object_object_get(function_of(f, choice), "name")) : gk_cstr("");
    r->one_call = !gk_field_flag(f, "parallel_tool_calls", true);
    r->forced = named || gk_str_is(gk_json_str(choice), "required");
    if (choice && !r->forced && !none && !gk_str_is(gk_json_str(choice), "auto"))
        gk_refuse(f, "'tool_choice' must be none, auto, required or a function");
    json_object *schema = gk_json_keep(&f->scratch, json_object_new_object()),
                *choices = gk_json_put_array(schema, "anyOf");
    bool strict = false;
    for (size_t i = 0; i < gk_json_length(tools) && gk_fields_ok(f); i++) {
        json_object *function = function_of(f, json_object_array_get_idx(tools, i));
        strict |= is_strict(f, function);
        if (!named || gk_str_equal(gk_json_str(json_object_object_get(function, "name")), wanted))
            add_call_schema(f, choices, function);
    }
    if (r->forced && gk_json_length(choices) == 0)
        gk_refuse(f, "'tool_choice' asks for a function that is not among the 'tools'");
    if (gk_json_length(tools) == 0 || none)
        return;
    if (form == GK_CALLS_NONE && !r->forced)
        gk_refuse(f, "the chat template has no form of tool call that ggkit reads; force one with 'tool_choice', or "
                     "leave out 'tools'");
    if (r->forced)
        gk_constrain_to(f, schema, &r->grammar);
    else if (r->grammar)
        gk_refuse(f, "a constrained reply cannot choose to call 'tools'; set 'tool_choice' to none, or leave the "
                     "constraint out");
    else if (strict)
        gk_constrain_to(f, schema, &r->strict);
    r->form = r->forced ? GK_CALLS_NONE : form;
    r->tools = gk_json_keep(&r->arena, json_object_get(tools));
    share(f, variables, "tools", tools);
}

/* ---- The prompt */

static void share_all(gk_fields *f, json_object *to, json_object *from) {
    json_object_iter item;
    if (!json_object_is_type(from, json_type_object))
        return;
    json_object_object_foreachC(from, item) {
        if (gk_is_listed("messages tools bos_token eos_token", gk_cstr(item.key)))
            gk_refuse(f, "'chat_template_kwargs' cannot set '%s'", item.key);
        share(f, to, item.key, item.val);
    }
}

static json_object *read_variables(gk_fields *f) {
    json_object *effort = gk_field_of(f, "reasoning_effort", json_type_string);
    json_object *variables =
        gk_json_take(&f->scratch, gk_cstr(f->served->variables ? f->served->variables : "{}"), 0).value;
    f->scratch.failed |= !variables;
    const char *when = f->served->reasoning;
    if (when && gk_is_listed("on off", gk_cstr(when)))
        gk_json_put_bool(variables, "enable_thinking", strcmp(when, "on") == 0);
    bool none = gk_str_is(gk_json_str(effort), "none");
    if (none || (effort && json_object_object_get(variables, "enable_thinking")))
        gk_json_put_bool(variables, "enable_thinking", !none);
    if (effort && !none)
        share(f, variables, "reasoning_effort", effort);
    share_all(f, variables, gk_field_of(f, "chat_template_kwargs", json_type_object));
    return variables;
}

/* NULL unless every message is only a role and a text. Those go the way of `chat`, which has a place for a system
 * message even if the template has none. */
static gk_message *plain_messages(gk_fields *f, json_object *list) {
    const gk_tokenizer *tokenizer = f->served->model->tokenizer;
    gk_message *plain = GK_NEW(&f->scratch, gk_message, gk_json_length(list));
    for (size_t i = 0; plain && i < gk_json_length(list); i++) {
        json_object *message = json_object_array_get_idx(list, i);
        if (json_object_object_length(message) > 2)
            return NULL;
        gk_buf text = {0};
        plain[i].role = gk_json_str(json_object_object_get(message, "role")).ptr;
        gk_str content = gk_json_str(json_object_object_get(message, "content"));
        gk_quote(tokenizer, &text, content,
                 strcmp(plain[i].role, "assistant") == 0 && !gk_names_visible_control(tokenizer, content));
        plain[i].content = gk_arena_str(&f->scratch, gk_buf_str(&text));
        f->scratch.failed |= text.failed;
        gk_buf_free(&text);
    }
    return plain;
}

/* Harmony's header is no part of any grammar, so a constrained reply there goes without reasoning. */
static void set_prompt(gk_fields *f, json_object *variables, gk_token *tokens, size_t count) {
    const gk_tokenizer *tokenizer = f->served->model->tokenizer;
    gk_request *r = f->request;
    json_object *thinks = json_object_object_get(variables, "enable_thinking");
    bool skips = (thinks && !json_object_get_boolean(thinks)) ||
                 (r->grammar && gk_reply_after(tokenizer, tokens, count, GK_CALLS_NONE).part == GK_PART_HEADER);
    if (!skips || gk_chat_close_reasoning(tokenizer, &tokens, &count, &f->err) == GK_OK)
        gk_set_prompt(f, 0, tokens, count);
    for (size_t i = 0; !r->grammar && i < f->served->stop_count && r->stop_count < GK_COUNT(r->stops); i++)
        r->stops[r->stop_count++] = f->served->stops[i];
}

void gk_read_chat(gk_fields *f) {
    const gk_served *served = f->served;
    gk_str source = gk_cstr("");
    json_object *messages = gk_field_of(f, "messages", json_type_array), *variables = read_variables(f);
    json_object *list = gk_json_keep(&f->scratch, json_object_new_array());
    if (gk_json_length(messages) == 0)
        gk_refuse(f, "'messages' must list at least one message");
    for (size_t i = 0; i < gk_json_length(messages) && gk_fields_ok(f); i++)
        put_message(f, list, json_object_array_get_idx(messages, i));
    if (gk_fields_ok(f))
        gk_template_choose(served->model->tokenizer, served->chat_template, &source, &f->err);
    read_tools(f, variables, gk_call_form_of(source));
    if (gk_call_form_of(source) == GK_CALLS_HARMONY) /* Its name for reasoning. */
        for (size_t i = 0; i < gk_json_length(list); i++) {
            json_object *message = json_object_array_get_idx(list, i),
                        *thought = json_object_object_get(message, "reasoning_content");
            if (thought)
                share(f, message, "thinking", thought);
        }
    const gk_message *plain = plain_messages(f, list);
    if (!plain)
        share(f, variables, "messages", list);
    const char *text = gk_json_render(variables, false);
    gk_token *tokens;
    size_t count;
    f->scratch.failed |= !text || !gk_json_render(list, false);
    if (!gk_fields_ok(f) || f->scratch.failed ||
        gk_chat_tokenize_quoted(served->model->tokenizer, served->chat_template, text, plain,
                                plain ? gk_json_length(list) : 0, &tokens, &count, &f->err) != GK_OK)
        return;
    set_prompt(f, variables, tokens, count);
}
