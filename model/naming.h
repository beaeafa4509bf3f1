/* What other formats call a model's tensors. */
#ifndef GK_MODEL_NAMING_H
#define GK_MODEL_NAMING_H

#include "model/rows.h"

typedef struct gk_naming {
    const char *prefix; /* Optional at the start of any name. */
    const char *layers; /* Before the layer's number. */
    const char *roles[GK_ROLE_COUNT];
    bool tensorflow; /* Parts are joined by slashes, and a name ends in /w, /g, /b or nothing. */
} gk_naming;

/* Old model files kept their checkpoints' names. */
extern const gk_naming gk_meta_naming, gk_gptj_naming, gk_neox_naming, gk_mpt_naming;

/* Takes the prefix and "layers.12." off a name, and returns the number, or -1. */
int gk_naming_layer(const gk_naming *naming, gk_str *name);

/* Which of a model's tensors `name` is. False if none. */
bool gk_naming_parse(const gk_naming *naming, gk_str name, gk_slot *out);

#endif
