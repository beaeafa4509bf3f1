/* A sequence and its states in a file, so that a later run need not evaluate it again. spec/prompt-cache.md has the
 * format. */
#ifndef GK_RUNTIME_PROMPT_CACHE_H
#define GK_RUNTIME_PROMPT_CACHE_H

#include "runtime/context.h"

typedef struct gk_prompt_cache gk_prompt_cache;

/* Refuses a file that is damaged, is something else, or is from another model than the context's. With `writable`, the
 * file may be absent, and it fails now if saving could not succeed. *out lasts as long as the arena. */
gk_status gk_prompt_cache_open(gk_arena *arena, const char *path, const gk_context *context, bool writable,
                               gk_prompt_cache **out, gk_error *err);

/* Those that the file held when it was opened. */
const gk_token *gk_prompt_cache_tokens(const gk_prompt_cache *cache, size_t *count);

/* Fills an empty context with as many of the tokens as the file has states for, and returns how many. That is none if
 * the states are laid out for other kernels, another type of cache or another size of ring. */
size_t gk_prompt_cache_restore(const gk_prompt_cache *cache, gk_context *context, const gk_token *tokens, size_t count);

/* Saves the context, followed by tokens that have not been evaluated. */
gk_status gk_prompt_cache_save(const gk_prompt_cache *cache, gk_context *context, const gk_token *rest, size_t count,
                               gk_error *err);

/* Whether every device that the model is on can save its states. If not, a file holds only tokens. */
bool gk_model_saves_states(const gk_model *model);

#endif
