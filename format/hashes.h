/* The keys that ggkit adds to a file for its own use. spec/gguf.md defines them. */
#ifndef GK_FORMAT_HASHES_H
#define GK_FORMAT_HASHES_H

#include "format/plan.h"

#define GK_KEY_TENSOR_HASHES "ggkit.hash.xxh3"
#define GK_KEY_TABLE_HASH "ggkit.hash.table"
#define GK_KEY_METADATA_HASH "ggkit.hash.metadata"
#define GK_KEY_SET_HASH "ggkit.hash.set"
#define GK_KEY_PADDING "ggkit.padding"

/* The length of the padding in a file as it is first written. */
enum { GK_PADDING_BYTES = 8192 };

/* Of the tensors' names, types and shapes, in order. */
uint64_t gk_table_hash(const gk_plan *plan);

/* Compares a file's metadata with its stored hash before anything is changed, and notes what can no longer be checked.
 */
gk_status gk_audit_stored_hashes(gk_plan *plan, gk_error *err);

/* The hash to store, of all entries but the writer's own, in any order. If the source's did not match, neither does
 * this, until the user removes the key: a change that we cannot explain may be damage. */
gk_status gk_metadata_hash(const gk_plan *plan, uint64_t *out, gk_error *err);

typedef enum gk_hash_state {
    GK_HASHES_ABSENT,
    GK_HASHES_STALE, /* Another tool changed the tensor table and carried the keys along. */
    GK_HASHES_CURRENT,
} gk_hash_state;

/* If they are current, *hashes gets one per tensor; otherwise NULL. */
gk_hash_state gk_stored_hashes(const gk_plan *plan, const uint64_t **hashes);

/* Makes the stored hashes checksums of the files that hold the tensors. Call it once the table is complete. */
gk_status gk_declare_stored_hashes(gk_plan *plan, gk_error *err);

#endif
