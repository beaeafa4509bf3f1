/* Walking a template's tree. Each iteration of a loop and each call of a macro has a scope of its own, as in Jinja. */
#include "format/limits.h"
#include "text/jinja.h"
#include "text/template.h"

typedef enum { FLOW_ON, FLOW_BREAK, FLOW_CONTINUE } flow;

static jinja_value evaluate(jinja *j, const jinja_node *node);
static flow execute(jinja *j, const jinja_node *node);

static const jinja_value none = {JINJA_NONE};

static void define(jinja *j, jinja_dict *dict, const char *name, jinja_value value) {
    gk_jinja_append(j, dict, gk_cstr(name), value);
}

/* Returns the scope that was in force. The new one outlives its block, since a macro may hold on to it. */
static jinja_dict *open_scope(jinja *j, jinja_dict *outer) {
    jinja_dict *previous = j->scope;
    j->scope = gk_jinja_dict(j).dict;
    j->scope->outer = outer;
    return previous;
}

/* ---- Expressions */

static jinja_value look_up(jinja *j, gk_str name) {
    if (gk_str_is(name, "true") || gk_str_is(name, "True") || gk_str_is(name, "false") || gk_str_is(name, "False"))
        return jinja_bool(name.len == strlen("true"));
    if (gk_str_is(name, "none") || gk_str_is(name, "None"))
        return none;
    for (const jinja_dict *scope = j->scope; scope; scope = scope->outer) {
        const jinja_value *found = gk_jinja_find(j, scope, name);
        if (found)
            return *found;
    }
    return (jinja_value){gk_jinja_has_builtin(name, JINJA_AS_FUNCTION) ? JINJA_FUNCTION : JINJA_UNDEFINED,
                         .text = name};
}

static jinja_value evaluate_or_none(jinja *j, const jinja_node *node) {
    return node ? evaluate(j, node) : none;
}

static jinja_value make_list(jinja *j, const jinja_node *first) {
    size_t count = 0;
    for (const jinja_node *item = first; item; item = item->next)
        count++;
    jinja_value list = gk_jinja_list(j, count);
    for (const jinja_node *item = first; item; item = item->next)
        list.list->items[list.list->count++] = evaluate(j, item);
    return list;
}

static jinja_value make_dict(jinja *j, const jinja_node *first) {
    jinja_value pairs = make_list(j, first), dict = gk_jinja_dict(j);
    for (size_t i = 0; i < pairs.list->count; i += 2)
        gk_jinja_set_key(j, dict.dict, pairs.list->items[i], pairs.list->items[i + 1]);
    return dict;
}

static jinja_dict *make_arguments(jinja *j, const jinja_node *first) {
    jinja_dict *args = gk_jinja_dict(j).dict;
    for (const jinja_node *arg = first; arg; arg = arg->next)
        gk_jinja_append(j, args, arg->keyword, evaluate(j, arg));
    return args;
}

/* A parameter is parsed as an argument is: a name, or keyword=default. */
static jinja_value call_macro(jinja *j, jinja_value macro, const jinja_dict *args) {
    jinja_dict *caller = open_scope(j, macro.scope);
    size_t position = 0;
    for (const jinja_node *parameter = macro.macro->a; parameter; parameter = parameter->next) {
        bool has_default = parameter->keyword.len > 0;
        gk_str name = has_default ? parameter->keyword : parameter->text;
        const jinja_value *given = gk_jinja_argument(j, args, position++, name);
        gk_jinja_set(j, j->scope, name, given ? *given : has_default ? evaluate(j, parameter) : jinja_undefined(name));
    }
    jinja_value result = evaluate(j, macro.macro->b);
    j->scope = caller;
    return result;
}

static jinja_value call(jinja *j, const jinja_node *node) {
    const jinja_node *callee = node->a;
    bool method = callee->kind == NODE_MEMBER && callee->text.len > 0;
    jinja_value subject = evaluate(j, method ? callee->a : callee);
    const jinja_dict *args = make_arguments(j, node->b);
    if (method)
        return gk_jinja_builtin(j, callee->text, JINJA_AS_METHOD, subject, args);
    if (subject.kind == JINJA_MACRO)
        return call_macro(j, subject, args);
    if (subject.kind != JINJA_FUNCTION && subject.kind != JINJA_UNDEFINED)
        gk_jinja_misuse(j, gk_cstr("()"), subject);
    return gk_jinja_builtin(j, subject.text, JINJA_AS_FUNCTION, none, args);
}

/* The kinds of node that start by evaluating their first part. */
static jinja_value apply(jinja *j, const jinja_node *node, jinja_value a) {
    switch (node->kind) {
    case NODE_MEMBER: return gk_jinja_member(j, a, evaluate(j, node->b), node->text.len > 0);
    case NODE_SLICE:
        return gk_jinja_slice(j, a, evaluate_or_none(j, node->b), evaluate_or_none(j, node->c),
                              evaluate_or_none(j, node->d));
    case NODE_FILTER: return gk_jinja_builtin(j, node->text, JINJA_AS_FILTER, a, make_arguments(j, node->b));
    case NODE_TEST: return jinja_bool(gk_jinja_test(j, node->text, a, evaluate_or_none(j, node->b)));
    case NODE_NOT: return jinja_bool(!gk_jinja_truth(a));
    case NODE_CHOICE:
        if (gk_jinja_truth(a))
            return evaluate(j, node->b);
        return node->c ? evaluate(j, node->c) : jinja_undefined(gk_cstr("an if with no else"));
    default:
        if (gk_str_is(node->text, "and") || gk_str_is(node->text, "or"))
            return gk_jinja_truth(a) == gk_str_is(node->text, "or") ? a : evaluate(j, node->b);
        return gk_jinja_binary(j, node->text, a, evaluate(j, node->b));
    }
}

static jinja_value capture(jinja *j, const jinja_node *body) {
    size_t start = j->out->len;
    jinja_dict *outer = open_scope(j, j->scope);
    if (execute(j, body) != FLOW_ON)
        gk_jinja_lacks(j, "construct", gk_cstr("break or continue out of a block"));
    j->scope = outer;
    return gk_jinja_capture(j, start);
}

static jinja_value evaluate(jinja *j, const jinja_node *node) {
    j->line = node->line;
    gk_jinja_enter(j);
    jinja_value value;
    switch (node->kind) {
    case NODE_TEXT: value = jinja_string(node->text); break;
    case NODE_NUMBER: value = jinja_int(node->number); break;
    case NODE_NAME: value = look_up(j, node->text); break;
    case NODE_FLOAT: value = jinja_float(node->real); break;
    case NODE_LIST:
        value = make_list(j, node->a);
        value.list->tuple = node->number;
        break;
    case NODE_DICT: value = make_dict(j, node->a); break;
    case NODE_CALL: value = call(j, node); break;
    case NODE_CAPTURE: value = capture(j, node->a); break;
    case NODE_UNSUPPORTED: gk_jinja_lacks(j, "construct", node->text);
    default: value = apply(j, node, evaluate(j, node->a));
    }
    j->depth--;
    return value;
}

/* ---- Statements */

static void assign(jinja *j, const jinja_node *target, jinja_value value) {
    if (target->kind == NODE_NAME) {
        gk_jinja_set(j, j->scope, target->text, value);
    } else if (target->kind == NODE_MEMBER && target->text.len > 0) {
        jinja_value owner = evaluate(j, target->a);
        if (owner.kind != JINJA_NAMESPACE)
            gk_jinja_misuse(j, gk_cstr("set"), owner);
        gk_jinja_set(j, owner.dict, target->text, value);
    } else if (target->kind == NODE_LIST) {
        jinja_value list = gk_jinja_items(j, value);
        const jinja_node *part = target->a;
        size_t count = 0;
        for (; part && count < list.list->count; part = part->next)
            assign(j, part, list.list->items[count++]);
        if (part || count < list.list->count)
            gk_jinja_fail(j, GK_ERR_FORMAT, "unpacks %zu values into another number of names", list.list->count);
    } else {
        gk_jinja_fail(j, GK_ERR_FORMAT, "assigns to something that is not a name");
    }
}

static jinja_value loop_items(jinja *j, const jinja_node *loop) {
    jinja_value all = gk_jinja_items(j, evaluate(j, loop->b));
    if (!loop->c)
        return all;
    jinja_value kept = gk_jinja_list(j, all.list->count);
    jinja_dict *outer = open_scope(j, j->scope);
    for (size_t i = 0; i < all.list->count; i++) {
        assign(j, loop->a, all.list->items[i]);
        if (gk_jinja_truth(evaluate(j, loop->c)))
            gk_jinja_push(j, kept, all.list->items[i]);
    }
    j->scope = outer;
    return kept;
}

static void describe_iteration(jinja *j, jinja_dict *loop, jinja_value list, size_t iteration) {
    int64_t index = (int64_t)iteration, count = (int64_t)list.list->count;
    loop->count = 0;
    define(j, loop, "index0", jinja_int(index));
    define(j, loop, "index", jinja_int(index + 1));
    define(j, loop, "first", jinja_bool(index == 0));
    define(j, loop, "last", jinja_bool(index == count - 1));
    define(j, loop, "length", jinja_int(count));
    define(j, loop, "revindex", jinja_int(count - index));
    define(j, loop, "revindex0", jinja_int(count - index - 1));
    if (index > 0)
        define(j, loop, "previtem", list.list->items[index - 1]);
    if (index < count - 1)
        define(j, loop, "nextitem", list.list->items[index + 1]);
}

static flow run_loop(jinja *j, const jinja_node *node) {
    jinja_value list = loop_items(j, node), loop = gk_jinja_dict(j);
    jinja_dict *outer = open_scope(j, j->scope);
    for (size_t iteration = 0; iteration < list.list->count; iteration++) {
        j->scope->count = 0;
        describe_iteration(j, loop.dict, list, iteration);
        define(j, j->scope, "loop", loop);
        assign(j, node->a, list.list->items[iteration]);
        if (execute(j, node->d) == FLOW_BREAK)
            break;
    }
    flow result = list.list->count == 0 ? execute(j, node->e) : FLOW_ON;
    j->scope = outer;
    return result;
}

static flow execute(jinja *j, const jinja_node *node) {
    gk_jinja_enter(j);
    flow result = FLOW_ON;
    for (; node && result == FLOW_ON; node = node->next) {
        switch (node->kind) {
        case NODE_PRINT: gk_jinja_print(j, evaluate(j, node->a)); break;
        case NODE_IF: result = execute(j, gk_jinja_truth(evaluate(j, node->a)) ? node->b : node->c); break;
        case NODE_FOR: result = run_loop(j, node); break;
        case NODE_SET: assign(j, node->a, evaluate(j, node->b)); break;
        case NODE_MACRO:
            gk_jinja_set(j, j->scope, node->text, (jinja_value){JINJA_MACRO, .macro = node, .scope = j->scope});
            break;
        default: result = node->kind == NODE_BREAK ? FLOW_BREAK : FLOW_CONTINUE;
        }
    }
    j->depth--;
    return result;
}

/* ---- Rendering */

static void define_token(jinja *j, const char *variable, gk_str name) {
    if (name.ptr)
        define(j, &j->globals, variable, jinja_string(name));
}

static void define_globals(jinja *j, const gk_template_input *input) {
    jinja_value messages = gk_jinja_list(j, input->count);
    for (size_t i = 0; i < input->count; i++) {
        jinja_value message = messages.list->items[messages.list->count++] = gk_jinja_dict(j);
        define(j, message.dict, "role", jinja_string(gk_cstr(input->messages[i].role)));
        define(j, message.dict, "content", jinja_string(input->messages[i].content));
    }
    define(j, &j->globals, "messages", messages);
    define(j, &j->globals, "add_generation_prompt", jinja_bool(input->add_generation_prompt));
    define_token(j, "bos_token", input->bos_token);
    define_token(j, "eos_token", input->eos_token);
    define_token(j, "unk_token", input->unk_token);
    define_token(j, "pad_token", input->pad_token);
    define_token(j, "sep_token", input->sep_token);
    define_token(j, "cls_token", input->cls_token);
    define_token(j, "mask_token", input->mask_token);
    define(j, &j->globals, "tools", none);
    define(j, &j->globals, "documents", none);
}

/* A reply keeps its tags, as in gk_chat_tokenize, unless they could open another turn. */
static void keep_tags_of_replies(jinja *j, jinja_value messages) {
    for (size_t i = 0; messages.kind == JINJA_LIST && i < messages.list->count; i++) {
        jinja_value message = messages.list->items[i];
        jinja_value *role = message.kind == JINJA_DICT ? gk_jinja_find(j, message.dict, gk_cstr("role")) : NULL;
        jinja_value *content = role ? gk_jinja_find(j, message.dict, gk_cstr("content")) : NULL;
        if (content && content->kind == JINJA_STRING &&
            gk_jinja_binary(j, gk_cstr("=="), *role, jinja_string(gk_cstr("assistant"))).number) {
            gk_str text = gk_jinja_unquote(j, content->text);
            *content = gk_jinja_quote(j, text, !j->tokenizer || !gk_names_visible_control(j->tokenizer, text));
        }
    }
}

static void define_variables(jinja *j, const gk_template_input *input) {
    jinja_value variables = gk_jinja_read_json(j, input->variables);
    if (variables.kind != JINJA_DICT)
        gk_jinja_fail(j, GK_ERR_FORMAT, "is not an object, such as {\"enable_thinking\": false}");
    const jinja_value *messages = gk_jinja_find(j, variables.dict, gk_cstr("messages"));
    if (messages && input->count > 0)
        gk_jinja_fail(j, GK_ERR_FORMAT, "sets 'messages', which would replace the conversation");
    if (messages)
        keep_tags_of_replies(j, *messages);
    for (size_t i = 0; i < variables.dict->count; i++)
        gk_jinja_set_key(j, &j->globals, variables.dict->entries[i].key, variables.dict->entries[i].value);
}

/* A function of its own, because the locals of one that calls setjmp do not survive the jump. */
static void render(jinja *j, gk_str source, const gk_template_input *input) {
    if (setjmp(j->escape))
        return;
    j->scope = &j->globals;
    define_globals(j, input);
    if (input->variables.ptr)
        define_variables(j, input);
    j->line = 1;
    const jinja_node *tree = gk_jinja_parse(j, source);
    if (execute(j, tree) != FLOW_ON)
        gk_jinja_fail(j, GK_ERR_FORMAT, "has a break or continue outside a loop");
}

gk_status gk_template_render(gk_str source, const gk_template_input *input, gk_buf *out, gk_error *err) {
    if (source.len > GK_MAX_TEMPLATE_BYTES)
        return gk_fail(err, GK_ERR_LIMIT, "the chat template has %s and the limit is %s",
                       gk_format_bytes(source.len).text, gk_format_bytes(GK_MAX_TEMPLATE_BYTES).text);
    jinja j = {.out = out, .err = err, .tokenizer = input->tokenizer};
    render(&j, source, input);
    gk_arena_free(&j.arena);
    gk_buf_free(&j.scratch);
    return j.status;
}
