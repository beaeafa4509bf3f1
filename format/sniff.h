/* Telling what a file is from its first bytes, so that every command can say what it was handed. */
#ifndef GK_FORMAT_SNIFF_H
#define GK_FORMAT_SNIFF_H

#include "base/source.h"

typedef enum gk_file_kind {
    GK_KIND_OTHER,
    GK_KIND_GGUF,
    GK_KIND_LEGACY, /* Any magic of the GGML era. */
    GK_KIND_SAFETENSORS,
    GK_KIND_PYTORCH,
    GK_KIND_FOLDER,
} gk_file_kind;

gk_file_kind gk_sniff(const gk_source *source);
gk_status gk_sniff_path(const char *path, gk_file_kind *kind, gk_error *err);

/* "a gzip archive; unpack it with gunzip first", or NULL if these first bytes are of no archive. */
const char *gk_describe_archive(gk_str head);

/* For a file that is not `wanted` (such as "a GGUF file"): says what it is instead, an HTML page or a Git LFS pointer
 * for example, and what to do. */
void gk_error_set_wrong_file(gk_error *err, const gk_source *source, const char *wanted);
#define gk_fail_wrong_file(err, source, wanted) (gk_error_set_wrong_file(err, source, wanted), GK_ERR_FORMAT)

#endif
