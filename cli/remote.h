/* Looking at a model on a server without downloading its weights. */
#ifndef GK_CLI_REMOTE_H
#define GK_CLI_REMOTE_H

#include "cli/cli.h"
#include "convert/convert.h"

/* Whether `source` starts with hf:, https:// or http://. */
bool cli_is_remote(const char *source);

/* For a URL or hf:ORG/REPO/FILE, the header of that GGUF file (one part, if the model is split); reading a tensor
 * fails. For hf:ORG/REPO, what cli_preview_repository gives. */
gk_status cli_open_remote(const char *source, gk_plan **out, gk_error *err);

/* The keys that converting hf:ORG/REPO would write, no tensors, and a note of the size of its weights. */
gk_status cli_preview_repository(const char *source, gk_convert_options options, gk_plan **out, gk_error *err);

/* The REPO of hf:ORG/REPO; NULL for any other source. */
const char *cli_repository_name(gk_arena *arena, const char *source);

#endif
