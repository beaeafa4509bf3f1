/* GGUF metadata: typed values under unique keys, in order. */
#ifndef GK_FORMAT_META_H
#define GK_FORMAT_META_H

#include "base/arena.h"
#include "base/buf.h"
#include "base/str.h"
#include "base/strmap.h"

typedef struct gk_entry {
    gk_str key;
    gk_value value;
} gk_entry;

typedef struct gk_meta {
    gk_entry *entries;
    size_t count, capacity;
    gk_strmap index;
    gk_arena *arena;
} gk_meta;

/* "u32", "string", ... */
const char *gk_value_type_name(gk_value_type type);

/* Bytes of a number or bool in a file; 0 for strings and arrays. */
unsigned gk_value_type_size(gk_value_type type);

/* The number or bool of `type` whose stored bits are `bits`, and back. */
gk_value gk_value_from_bits(gk_value_type type, uint64_t bits);
uint64_t gk_value_bits(const gk_value *value);

gk_value gk_value_item(const gk_value *array, size_t index);
bool gk_value_equal(const gk_value *a, const gk_value *b);

/* True for any integer type whose value fits; `float` takes integers too. `value` may be NULL. */
bool gk_value_int(const gk_value *value, int64_t *out);
bool gk_value_float(const gk_value *value, double *out);

/* One line for a terminal. Unless `width` is 0, long strings and arrays are cut to about that many bytes. */
void gk_value_describe(gk_buf *out, const gk_value *value, size_t width);

/* NULL if absent. The pointer lasts until the next change. */
const gk_value *gk_meta_find(const gk_meta *meta, gk_str key);
const gk_value *gk_meta_get(const gk_meta *meta, const char *key);

/* Empty if absent or not a string. */
gk_str gk_meta_string(const gk_meta *meta, const char *key);

/* `fallback` if absent or not an integer. */
int64_t gk_meta_int(const gk_meta *meta, const char *key, int64_t fallback);

/* Setters replace a key in its place or add it at the end. They copy the key and a string value, but not an array's
 * items, which must last as long as the arena. Running out of memory marks the arena, which the writer checks. */
void gk_meta_set(gk_meta *meta, gk_str key, gk_value value);
void gk_meta_set_u32(gk_meta *meta, const char *key, uint32_t value);
void gk_meta_set_f32(gk_meta *meta, const char *key, float value);
void gk_meta_set_bool(gk_meta *meta, const char *key, bool value);
void gk_meta_set_string(gk_meta *meta, const char *key, gk_str value);
void gk_meta_set_array(gk_meta *meta, const char *key, gk_value_type type, const void *items, size_t count);

/* False if it was absent. */
bool gk_meta_remove(gk_meta *meta, gk_str key);

/* Removes each key that `test` accepts, in one pass. */
void gk_meta_remove_all(gk_meta *meta, bool (*test)(gk_str key));

/* Sets a key for a user. It refuses the writer's own keys, and a value that readers would refuse. */
gk_status gk_meta_set_checked(gk_meta *meta, gk_str key, gk_value value, gk_error *err);

/* Reads text as a single value of value->type. A string points into the text. */
bool gk_value_parse(const char *text, gk_value *value);

/* gk_meta_set_checked for "KEY=VALUE", which keeps an existing key's type, or "KEY=TYPE:VALUE". TYPE is a
 * gk_value_type_name, or one of int, float and str. */
gk_status gk_meta_assign(gk_meta *meta, const char *assignment, gk_error *err);

#endif
