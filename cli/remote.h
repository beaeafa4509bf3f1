/* Opening a model that is on a server. */
#ifndef GK_CLI_REMOTE_H
#define GK_CLI_REMOTE_H

#include "cli/cli.h"
#include "convert/convert.h"

/* Whether `source` starts with hf:, https:// or http://. */
bool cli_is_remote(const char *source);

/* For a URL or hf:ORG/REPO/FILE, the header of that GGUF file (one part, if the model is split); reading a tensor
 * fails. For hf:ORG/REPO, what cli_open_repository gives without a download. */
gk_status cli_open_remote(const char *source, gk_plan **out, gk_error *err);

/* The checkpoint at hf:ORG/REPO, converted. Without `download` it has no tensors, but a note of their size. */
gk_status cli_open_repository(const char *source, gk_convert_options options, bool download, gk_plan **out,
                              gk_error *err);

/* cli_open_repository leaves the hashes of cached weights to the writer, which checks them as it reads. Call this if
 * opening or writing failed: true if it has replaced a damaged file, so that another try can succeed. */
bool cli_mend_repository(const char *source, gk_status failure);

#endif
