/* The built-ins for lists and dicts. */
#include <stdlib.h>

#include "text/jinja_builtin.h"

static const jinja_value none = {JINJA_NONE};

static jinja_value items_of(const call *c) {
    return gk_jinja_items(c->j, c->subject);
}

static jinja_value to_list(const call *c) {
    jinja_value copy = gk_jinja_slice(c->j, items_of(c), none, none, none);
    copy.list->tuple = false;
    return copy;
}

static jinja_value length(const call *c) {
    if (c->subject.kind != JINJA_STRING)
        return jinja_int((int64_t)items_of(c).list->count);
    int64_t count = 0;
    uint32_t code_point;
    gk_jinja_spend(c->j, c->subject.text.len / 4);
    for (size_t at = 0; at < c->subject.text.len; count++)
        at += gk_jinja_char(c->subject.text, at, &code_point).len;
    return jinja_int(count);
}

static jinja_value end_item(const call *c) {
    return gk_jinja_member(c->j, items_of(c), jinja_int(gk_str_is(c->name, "last") ? -1 : 0), false);
}

static jinja_value reverse(const call *c) {
    return gk_jinja_slice(c->j, c->subject.kind == JINJA_STRING ? c->subject : items_of(c), none, none, jinja_int(-1));
}

static jinja_value append(const call *c) {
    gk_jinja_push(c->j, require(c, c->subject, JINJA_LIST), argument(c, 0, ""));
    return none;
}

static jinja_value pop(const call *c) {
    jinja_list *list = require(c, c->subject, JINJA_LIST).list;
    int64_t given = c->args->count ? require(c, argument(c, 0, ""), JINJA_INT).number : -1;
    uint64_t index = (uint64_t)given + (given < 0 ? list->count : 0);
    if (index >= list->count)
        gk_jinja_fail(c->j, GK_ERR_FORMAT, "pops an item that is not there");
    jinja_value item = list->items[index];
    gk_jinja_spend(c->j, list->count - index);
    memmove(list->items + index, list->items + index + 1, (--list->count - index) * sizeof item);
    return item;
}

/* ---- Choosing and ordering */

/* `path` is an index, or names and indexes with dots between them. Without one, it is the item itself. */
static jinja_value attribute_of(jinja *j, jinja_value item, jinja_value path) {
    if (path.kind != JINJA_STRING)
        return is_given(path) ? gk_jinja_member(j, item, path, false) : item;
    for (const char *at = gk_jinja_unquote(j, path.text).ptr;; at++) {
        gk_str part = {at, strcspn(at, ".")};
        bool is_index = part.len > 0 && strspn(at, "0123456789") == part.len;
        item = gk_jinja_member(j, item, is_index ? jinja_int(strtoll(at, NULL, 10)) : jinja_string(part), false);
        if (!*(at += part.len))
            return item;
    }
}

/* What the items are compared by. */
static jinja_value keys_of(jinja *j, jinja_value list, jinja_value path, bool case_sensitive) {
    jinja_value keys = gk_jinja_list(j, list.list->count);
    for (size_t i = 0; i < list.list->count; i++) {
        jinja_value key = attribute_of(j, list.list->items[i], path);
        bool folds = key.kind == JINJA_STRING && !case_sensitive;
        gk_jinja_push(j, keys, folds ? gk_jinja_builtin(j, gk_cstr("lower"), FILTER, key, &(jinja_dict){0}) : key);
    }
    return keys;
}

static jinja_value sort(const call *c) {
    jinja_value all = items_of(c),
                keys = keys_of(c->j, all, argument(c, 2, "attribute"), flag_argument(c, 1, "case_sensitive"));
    return gk_jinja_sorted(c->j, all, keys, flag_argument(c, 0, "reverse"));
}

static jinja_value extreme(const call *c) {
    jinja_value all = items_of(c),
                keys = keys_of(c->j, all, argument(c, 1, "attribute"), flag_argument(c, 0, "case_sensitive"));
    return gk_jinja_member(c->j, gk_jinja_sorted(c->j, all, keys, gk_str_is(c->name, "max")), jinja_int(0), false);
}

static jinja_value unique(const call *c) {
    jinja_value all = items_of(c),
                keys = keys_of(c->j, all, argument(c, 1, "attribute"), flag_argument(c, 0, "case_sensitive"));
    jinja_value seen = gk_jinja_dict(c->j), kept = gk_jinja_list(c->j, 0);
    for (size_t i = 0; i < all.list->count; i++) {
        gk_jinja_set_key(c->j, seen.dict, keys.list->items[i], none);
        if (seen.dict->count > kept.list->count)
            gk_jinja_push(c->j, kept, all.list->items[i]);
    }
    return kept;
}

static jinja_value sum(const call *c) {
    const jinja_list *terms = keys_of(c->j, items_of(c), argument(c, 0, "attribute"), true).list;
    jinja_value total = is_given(argument(c, 1, "start")) ? argument(c, 1, "start") : jinja_int(0);
    for (size_t i = 0; i < terms->count; i++)
        total = gk_jinja_binary(c->j, gk_cstr("+"), total, terms->items[i]);
    return total;
}

/* As in Jinja, the filters that use this take none, or anything else that is false, for an empty list. */
static const jinja_list *items_if_any(const call *c) {
    return (gk_jinja_truth(c->subject) ? items_of(c) : gk_jinja_list(c->j, 0)).list;
}

static jinja_value select_items(const call *c) {
    const jinja_list *all = items_if_any(c);
    jinja_value kept = gk_jinja_list(c->j, all->count);
    size_t by_member = gk_str_ends(c->name, "attr");
    for (size_t i = 0; i < all->count; i++) {
        jinja_value value = attribute_of(c->j, all->items[i], by_member ? argument(c, 0, "") : none);
        bool passes = c->args->count > by_member
                          ? gk_jinja_test(c->j, text_argument(c, by_member, ""), value, argument(c, by_member + 1, ""))
                          : gk_jinja_truth(value);
        if (passes == gk_str_starts(c->name, "select"))
            gk_jinja_push(c->j, kept, all->items[i]);
    }
    return kept;
}

static jinja_value map(const call *c) {
    const jinja_list *all = items_if_any(c);
    jinja_value mapped = gk_jinja_list(c->j, all->count), fallback = argument(c, SIZE_MAX, "default");
    bool by_filter = gk_jinja_argument(c->j, c->args, 0, gk_cstr(""));
    jinja_dict rest = {.entries = by_filter ? c->args->entries + 1 : NULL, .count = by_filter ? c->args->count - 1 : 0};
    gk_jinja_enter(c->j);
    for (size_t i = 0; i < all->count; i++) {
        jinja_value item = by_filter ? gk_jinja_builtin(c->j, text_argument(c, 0, ""), FILTER, all->items[i], &rest)
                                     : attribute_of(c->j, all->items[i], argument(c, SIZE_MAX, "attribute"));
        gk_jinja_push(c->j, mapped, item.kind == JINJA_UNDEFINED && is_given(fallback) ? fallback : item);
    }
    c->j->depth--;
    return mapped;
}

/* ---- Dicts */

static jinja_value pairs(const call *c) {
    if (c->subject.kind == JINJA_UNDEFINED && gk_str_is(c->name, "items") && c->use == FILTER)
        return gk_jinja_list(c->j, 0);
    return gk_jinja_pairs(c->j, require(c, c->subject, JINJA_DICT).dict);
}

static jinja_value keys_or_values(const call *c) {
    return keys_of(c->j, pairs(c), jinja_int(gk_str_is(c->name, "values")), true);
}

static jinja_value dictsort(const call *c) {
    bool by_value = is_given(argument(c, 1, "by")) && gk_str_is(text_argument(c, 1, "by"), "value");
    jinja_value all = pairs(c), keys = keys_of(c->j, all, jinja_int(by_value), flag_argument(c, 0, "case_sensitive"));
    return gk_jinja_sorted(c->j, all, keys, flag_argument(c, 2, "reverse"));
}

static jinja_value get(const call *c) {
    const jinja_value *found = gk_jinja_find_key(c->j, require(c, c->subject, JINJA_DICT).dict, argument(c, 0, ""));
    return found ? *found : c->args->count > 1 ? argument(c, 1, "") : none;
}

/* From a dict or a list of pairs, and from keywords. */
static jinja_value make_dict(const call *c) {
    jinja_value result = gk_jinja_dict(c->j);
    for (const struct jinja_entry *arg = c->args->entries; arg && arg < c->args->entries + c->args->count; arg++) {
        if (arg->key.text.len > 0) {
            gk_jinja_set_key(c->j, result.dict, arg->key, arg->value);
            continue;
        }
        const jinja_list *all =
            (arg->value.kind == JINJA_DICT ? gk_jinja_pairs(c->j, arg->value.dict) : gk_jinja_items(c->j, arg->value))
                .list;
        for (size_t i = 0; i < all->count; i++) {
            const jinja_list *pair = require(c, all->items[i], JINJA_LIST).list;
            if (pair->count != 2)
                gk_jinja_fail(c->j, GK_ERR_FORMAT, "makes a dict of something other than pairs");
            gk_jinja_set_key(c->j, result.dict, pair->items[0], pair->items[1]);
        }
    }
    result.kind = gk_str_is(c->name, "dict") ? JINJA_DICT : JINJA_NAMESPACE;
    return result;
}

const builtin gk_jinja_list_builtins[] = {
    {"list", FILTER, 0, "", to_list},
    {"length", FILTER, 0, "", length},
    {"count", FILTER, 0, "", length},
    {"first", FILTER, 0, "", end_item},
    {"last", FILTER, 0, "", end_item},
    {"reverse", FILTER, 0, "", reverse},
    {"append", METHOD, 1, "", append},
    {"pop", METHOD, 1, "", pop},
    {"sort", FILTER, 3, "reverse case_sensitive attribute ", sort},
    {"min", FILTER, 2, "case_sensitive attribute ", extreme},
    {"max", FILTER, 2, "case_sensitive attribute ", extreme},
    {"unique", FILTER, 2, "case_sensitive attribute ", unique},
    {"sum", FILTER, 2, "attribute start ", sum},
    {"select", FILTER, 2, "", select_items},
    {"reject", FILTER, 2, "", select_items},
    {"selectattr", FILTER, 3, "", select_items},
    {"rejectattr", FILTER, 3, "", select_items},
    {"map", FILTER, SIZE_MAX, NULL, map},
    {"items", FILTER | METHOD, 0, "", pairs},
    {"keys", METHOD, 0, "", keys_or_values},
    {"values", METHOD, 0, "", keys_or_values},
    {"dictsort", FILTER, 3, "case_sensitive by reverse ", dictsort},
    {"get", METHOD, 2, "", get},
    {"dict", FUNCTION, SIZE_MAX, NULL, make_dict},
    {"namespace", FUNCTION, SIZE_MAX, NULL, make_dict},
    {NULL},
};
