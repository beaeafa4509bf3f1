/* What the files that read a config share. */
#ifndef GK_CONVERT_READER_H
#define GK_CONVERT_READER_H

#include "convert/config.h"
#include "convert/settings.h"
#include "format/limits.h"

enum { GK_MAX_SIZE = 1 << 24, GK_MAX_HEADS = 1 << 12, GK_MAX_CONTEXT = 1 << 30 };
#define GK_MAX_REAL 1e30

typedef enum gk_layer_kind { GK_LAYER_GLOBAL, GK_LAYER_LOCAL, GK_LAYER_RECURRENT, GK_LAYER_EXPERTS } gk_layer_kind;

struct gk_config_reader {
    gk_settings s;
    gk_plan *plan;
    gk_config *config;
    const gk_checkpoint_family *family;
    gk_hparams *h;
    const char *rope_group; /* The object that holds the RoPE settings of global layers. */
    const char *rope_type;
    uint32_t context;     /* As the config has it. That of the hparams may be cut to a window. */
    gk_layer_kind *kinds; /* By layer, in a family whose layers differ. */
};

static inline bool gk_config_has(const gk_config_reader *r, const char *keys) {
    return gk_json_get(r->s.root, keys) != NULL;
}

/* ---- keys.c. Keys are as for gk_arch_key. */

void gk_put_count(gk_config_reader *r, const char *key, uint32_t value);
void gk_put_real(gk_config_reader *r, const char *key, double value);
void gk_put_flag(gk_config_reader *r, const char *key, bool value);
void gk_put_text(gk_config_reader *r, const char *key, const char *value);
void gk_put_head_size(gk_config_reader *r, uint32_t keys, uint32_t values);

/* A number for each layer, or one for all if they are equal. */
void gk_put_by_layer(gk_config_reader *r, const char *key, const uint32_t *values);

/* Gives a setting a value, which the config then owns. */
void gk_config_set(gk_config_reader *r, const char *setting, json_object *value);

/* Applies the family's aliases, defaults and demands. */
void gk_config_complete(gk_config_reader *r);

/* A list with an item for each layer; NULL if it is absent. */
json_object *gk_config_layer_list(gk_config_reader *r, const char *keys);

/* Writes the keys of the family's tables, and those that say which layers are of which kind. */
void gk_config_put_keys(gk_config_reader *r);

/* ---- scaling.c */

/* "GROUP.KEY|OTHERS", for the group of RoPE settings. */
const char *gk_rope_setting(gk_config_reader *r, const char *key, const char *others);

uint32_t gk_rope_original_context(gk_config_reader *r);

/* Writes the keys of YaRN, LongRoPE and the RoPE of local layers. */
void gk_config_put_rope(gk_config_reader *r);

#endif
