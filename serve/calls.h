/* Reading the tool calls that a model has written. */
#ifndef GK_SERVE_CALLS_H
#define GK_SERVE_CALLS_H

#include "api/json.h"
#include "ggkit_grammar.h"
#include "text/reply.h"

/* A list of {"name": ..., "arguments": {...}} from the `calls` of a gk_reply; GK_CALLS_NONE stands for one bare call.
 * NULL unless all of the text is calls to functions among `tools`, whose schemas also tell texts from other values. */
json_object *gk_read_calls(gk_call_form form, gk_str text, json_object *tools);

/* Whether a grammar of bare calls takes each call in the text. Its schemas must have been through gk_sort_members. */
gk_status gk_check_calls(gk_call_form form, gk_str text, json_object *tools, const gk_grammar *grammar, bool *fit,
                         gk_error *err);

/* A grammar takes an object's members in one order, and a model may write them in any. This sorts all by name. */
void gk_sort_members(gk_arena *arena, json_object *value);

#endif
