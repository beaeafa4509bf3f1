/* What the Hugging Face cache knows of its files. A repository's folder, models--ORG--REPO, holds:
 *
 *   blobs/HASH             a file's content, named by its SHA-256 or by its SHA-1 as a Git blob
 *   snapshots/COMMIT/FILE  a link to that, or the content itself where links cannot be made
 *   .no_exist/COMMIT/FILE  an empty file, if the commit has no such file
 *   .hashes/COMMIT/FILE    the hash that the hub gave; ggkit's own addition
 *   .listings/COMMIT/DIR   what the hub gave for the files of a folder; also ours
 *   .choices/REVISION/tag-TAG  the commit and the GGUF file that a tag last chose; also ours
 *   trees/COMMIT.json      a list of the commit's files, which only the Python client writes */
#ifndef GK_CONVERT_CACHE_H
#define GK_CONVERT_CACHE_H

#include "convert/json.h"

enum { GK_SHA1_DIGITS = 40, GK_SHA256_DIGITS = 64 };

/* Whether `text` is exactly `digits` lower-case hexadecimal digits. */
bool gk_is_hex(const char *text, size_t digits);
bool gk_is_blob_hash(const char *text);

/* The hash that the file at `path` should have, whether or not it is there. NULL if no cache says. */
const char *gk_cache_hash(gk_arena *arena, const char *path);

/* A commit's files, as an object with their names for keys. NULL if the cache has no list. */
json_object *gk_cache_tree(gk_arena *arena, const char *repository, const char *commit);

/* Reads the whole file, and gives GK_ERR_FORMAT if it does not have that hash. */
gk_status gk_cache_check_file(const char *path, const char *hash, const gk_progress *progress, gk_error *err);

/* Makes their hashes checksums of the plan's inputs, which the writer will check. */
gk_status gk_cache_declare(gk_plan *plan, gk_error *err);

/* The same from input number `first` on, but small files are checked at once. */
gk_status gk_cache_check_inputs(gk_plan *plan, size_t first, gk_error *err);

#endif
