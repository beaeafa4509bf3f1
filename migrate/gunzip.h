/* Models that were kept compressed with gzip. */
#ifndef GK_MIGRATE_GUNZIP_H
#define GK_MIGRATE_GUNZIP_H

#include "format/sniff.h"
#include "format/stream.h"

/* Whether the file is an old model or a GGUF in gzip, by its first bytes. `is_ggla` may be NULL. */
bool gk_sniff_gzip(const char *path, gk_file_kind *kind, bool *is_ggla);

/* Unpacks each file once, into a scratch file in `folder`. It lasts as long as `arena` or any source that it opened. */
gk_status gk_gunzip_opener(gk_arena *arena, const char *folder, gk_progress progress, const gk_opener **out,
                           gk_error *err);

/* Whatever it holds. */
bool gk_is_gzip(const char *path);

#endif
