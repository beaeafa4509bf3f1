/* Weight files. Each reader appends a file's tensors to the plan under the names that they have there. */
#ifndef GK_CONVERT_WEIGHTS_H
#define GK_CONVERT_WEIGHTS_H

#include "format/plan.h"

/* The names under which a Hugging Face folder may hold its weights or their index, best first. Ends with NULL. */
extern const char *const gk_weight_files[];

/* The first of those that `folder` has; NULL if none. */
const char *gk_weights_find(gk_arena *arena, const char *folder);

/* The names for a folder in Meta's layout. */
#define GK_META_SINGLE "consolidated.safetensors"
#define GK_META_SHARD "consolidated.%02d.pth"
enum { GK_MAX_META_SHARDS = 100 };

/* Whether `file`, or else all the weights in `folder`, are named as Meta's are. Wherever this header takes a `file`, it
 * may be NULL. */
bool gk_weights_are_metas(gk_arena *arena, const char *folder, const char *file);

/* The file that transformers_weights names in the folder's config.json, relative to the folder; NULL if none. */
gk_status gk_weights_configured(gk_plan *plan, const char *folder, const char **name, gk_error *err);

/* Whether `file` holds or lists weights. A config or tokenizer file stands for its folder. */
bool gk_weights_named(const char *file);

/* The files that a plan's tensors came from, and where the tensors of each end. */
typedef struct gk_weight_shards {
    size_t count, *ends;
    const char **paths;
    bool sliced; /* They are Meta's numbered shards. */
} gk_weight_shards;

/* Reads `file` and any shards that belong with it, or else the weights in `folder`. Meta's shards each hold a slice of
 * every tensor, so with `meta` a name occurs once for each. */
gk_status gk_weights_read(gk_plan *plan, const char *folder, const char *file, bool meta, gk_weight_shards *shards,
                          gk_error *err);

/* The shards that an index lists, each a plain name within the checkpoint's folder. Ends with NULL. */
gk_status gk_weights_index(gk_plan *plan, const char *path, const char ***names, gk_error *err);

gk_status gk_safetensors_read(gk_plan *plan, const gk_source *source, gk_error *err);
gk_status gk_torch_read(gk_plan *plan, const gk_source *source, gk_error *err);

/* By its name in safetensors ("BF16") or that of its PyTorch storage ("BFloat16Storage"); NULL if unknown. Types
 * without a decoder are known so that masks and other buffers can be passed over. */
const gk_type *gk_weight_type(gk_str name);

/* Gives `tensor` a shape listed outermost first. False if it is invalid. Axes past the fourth, as a vision tower's
 * kernels have, become part of the fourth. */
enum { GK_MAX_WEIGHT_RANK = 5 };
bool gk_weight_shape(gk_tensor *tensor, const int64_t *sizes, size_t rank);

#endif
