/* Reading the tool calls that a model has written. */
#ifndef GK_SERVE_CALLS_H
#define GK_SERVE_CALLS_H

#include "api/json.h"
#include "text/reply.h"

/* A list of {"name": ..., "arguments": {...}} from the `calls` of a gk_reply; GK_CALLS_NONE stands for one bare call.
 * NULL unless all of the text is calls to functions among `tools`, whose schemas also tell texts from other values. */
json_object *gk_read_calls(gk_call_form form, gk_str text, json_object *tools);

#endif
