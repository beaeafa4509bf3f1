/* What a published model's file name says about it. */
#ifndef GK_MIGRATE_NAMES_H
#define GK_MIGRATE_NAMES_H

#include "base/error.h"

typedef enum gk_lineage {
    GK_LINEAGE_UNKNOWN,
    GK_LINEAGE_LLAMA_1,
    GK_LINEAGE_LLAMA_2,
    GK_LINEAGE_CODE_LLAMA
} gk_lineage;

typedef struct gk_name_hints {
    gk_lineage lineage;
    uint32_t context;          /* 0 if the name gives none. */
    const char *chat_template; /* The name of a built-in one, or NULL. */
    bool uses_yarn;
    bool is_chat; /* It says so, though perhaps not of which model. */
} gk_name_hints;

/* A file called ggml-model-q4_0.bin or the like goes by its folder's name. */
gk_name_hints gk_read_name(const char *path);

#endif
