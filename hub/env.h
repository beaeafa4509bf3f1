/* The environment variables of the hub's Python client, read as it reads them. One that is empty counts as unset. */
#ifndef GK_HUB_ENV_H
#define GK_HUB_ENV_H

#include "base/arena.h"

/* NULL if it is unset. */
const char *gk_env(const char *name);

bool gk_env_flag(const char *name);
bool gk_env_offline(void);

/* A timeout: 10 seconds unless the variable says otherwise. */
gk_status gk_env_seconds(const char *name, long *out, gk_error *err);

/* Ends in a slash. */
const char *gk_env_endpoint(gk_arena *arena);

/* The hub's cache, and ours of converted checkpoints. */
const char *gk_env_cache(gk_arena *arena);
const char *gk_env_conversions(gk_arena *arena);

/* Expands ~, ~USER, $NAME and ${NAME}, which containers and .env files pass on as they are. An unset name stays. */
const char *gk_env_expand(gk_arena *arena, const char *path);

/* NULL if there is none to send. */
const char *gk_env_token(gk_arena *arena);

#endif
