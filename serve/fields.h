/* Reading a request's JSON. The first failure is kept and later ones are dropped, so callers check once. */
#ifndef GK_SERVE_FIELDS_H
#define GK_SERVE_FIELDS_H

#include "convert/json.h"
#include "serve/request.h"

typedef struct gk_fields {
    const gk_served *served;
    gk_request *request;
    gk_arena scratch; /* It holds the body. */
    json_object *body;
    gk_buf read; /* The names that have been asked for, each after a space. */
    gk_error err;
} gk_fields;

static inline bool gk_fields_ok(const gk_fields *f) {
    return f->err.status == GK_OK;
}

#define gk_refuse(f, ...) (gk_fields_ok(f) ? gk_error_set(&(f)->err, GK_ERR_ARGUMENT, __VA_ARGS__) : (void)0)

/* JSON from a client or a model. `flags` are json-c's. */
static inline gk_json_reading gk_json_take(gk_arena *arena, gk_str text, int flags) {
    return gk_json_read(arena, text, GK_MOST_BODY_DEPTH, JSON_TOKENER_STRICT | JSON_TOKENER_VALIDATE_UTF8 | flags);
}

/* A member of any object, which must have this type. NULL if it is absent or null. */
json_object *gk_member(gk_fields *f, json_object *object, const char *name, json_type type);

/* Members of the body. Those that nobody asks for are refused in the end. */
json_object *gk_field(gk_fields *f, const char *name);
json_object *gk_field_of(gk_fields *f, const char *name, json_type type);
bool gk_field_flag(gk_fields *f, const char *name, bool fallback);
double gk_field_real(gk_fields *f, const char *name, double least, double most, double fallback);
int64_t gk_field_int(gk_fields *f, const char *name, int64_t least, int64_t most, int64_t fallback);

/* request.c. Takes the tokens, which come from malloc. */
void gk_set_prompt(gk_fields *f, size_t index, gk_token *tokens, size_t count);
void gk_constrain_to(gk_fields *f, json_object *schema, gk_grammar **out);

/* messages.c: the conversation and the tools, as the one prompt. */
void gk_read_chat(gk_fields *f);

#endif
