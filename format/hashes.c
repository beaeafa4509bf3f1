#include "format/hashes.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/checksum.h"
#include "format/gguf_header.h"

bool gk_gguf_is_writer_key(gk_str key) {
    return gk_str_is(key, "general.alignment") || gk_str_is(key, GK_KEY_PADDING) || gk_str_starts(key, "ggkit.hash.") ||
           gk_str_is(key, "split.no") || gk_str_is(key, "split.count") || gk_str_is(key, "split.tensors.count");
}

uint64_t gk_table_hash(const gk_plan *plan) {
    XXH3_state_t state;
    XXH3_64bits_reset(&state);
    for (size_t i = 0; i < plan->tensor_count; i++) {
        const gk_tensor *tensor = &plan->tensors[i];
        uint64_t fields[2] = {tensor->name.len, tensor->type->id};
        XXH3_64bits_update(&state, fields, sizeof fields);
        XXH3_64bits_update(&state, tensor->dim, sizeof tensor->dim);
        XXH3_64bits_update(&state, tensor->name.ptr, tensor->name.len);
    }
    return XXH3_64bits_digest(&state);
}

gk_status gk_metadata_hash(const gk_plan *plan, uint64_t *out, gk_error *err) {
    const gk_meta *meta = &plan->meta;
    gk_buf bytes = {0};
    *out = gk_meta_get(meta, GK_KEY_METADATA_HASH) ? plan->origin.metadata_drift : 0;
    for (size_t i = 0; i < meta->count; i++) {
        if (gk_gguf_is_writer_key(meta->entries[i].key))
            continue;
        bytes.len = 0;
        gk_gguf_put_entry(&bytes, &meta->entries[i]);
        *out += XXH3_64bits(bytes.data, bytes.len);
    }
    bool failed = bytes.failed;
    gk_buf_free(&bytes);
    return failed ? gk_fail_memory(err) : GK_OK;
}

gk_hash_state gk_stored_hashes(const gk_plan *plan, const uint64_t **hashes) {
    const gk_value *list = gk_meta_get(&plan->meta, GK_KEY_TENSOR_HASHES);
    const gk_value *table = gk_meta_get(&plan->meta, GK_KEY_TABLE_HASH);
    *hashes = NULL;
    if (!list)
        return GK_HASHES_ABSENT;
    if (list->type != GK_ARRAY || list->array.type != GK_U64 || list->array.count != plan->tensor_count || !table ||
        table->type != GK_U64 || table->u != gk_table_hash(plan))
        return GK_HASHES_STALE;
    *hashes = list->array.items;
    return GK_HASHES_CURRENT;
}

gk_status gk_audit_stored_hashes(gk_plan *plan, gk_error *err) {
    const uint64_t *hashes;
    const gk_value *stored = gk_meta_get(&plan->meta, GK_KEY_METADATA_HASH);
    uint64_t found;
    if (gk_stored_hashes(plan, &hashes) == GK_HASHES_STALE) {
        gk_plan_note(plan,
                     "%s: its tensors are not those that its stored hashes describe, so they go unchecked; unless "
                     "another tool has changed it, it is damaged",
                     plan->path);
    } else if (stored) {
        GK_TRY(gk_metadata_hash(plan, &found, err));
        plan->origin.metadata_drift = stored->type == GK_U64 ? stored->u - found : 1;
    }
    if (plan->origin.metadata_drift)
        gk_plan_note(plan,
                     "%s: its metadata has changed since ggkit wrote it, by another tool or by damage, and every copy "
                     "will say so; if it is right, accept it by removing the key " GK_KEY_METADATA_HASH "",
                     plan->path);
    return gk_arena_check(&plan->arena, err);
}

static void *start_xxh3(uint64_t size) {
    (void)size;
    XXH3_state_t *state = XXH3_createState();
    if (state)
        XXH3_64bits_reset(state);
    return state;
}

static void add_xxh3(void *state, const void *data, size_t size) {
    XXH3_64bits_update(state, data, size);
}

static void finish_xxh3(void *state, uint8_t *out) {
    memcpy(out, &(uint64_t){XXH3_64bits_digest(state)}, sizeof(uint64_t));
    XXH3_freeState(state);
}

gk_status gk_declare_stored_hashes(gk_plan *plan, gk_error *err) {
    static const gk_checksum_kind kind = {
        {start_xxh3, add_xxh3, finish_xxh3},
        "tensor",
        "does not match its stored hash; get the file again, or accept it by removing the key " GK_KEY_TENSOR_HASHES
        ""};
    const uint64_t *stored;
    if (gk_stored_hashes(plan, &stored) != GK_HASHES_CURRENT)
        return GK_OK;
    gk_checksum *list = GK_NEW(&plan->arena, gk_checksum, plan->tensor_count);
    if (!list)
        return gk_fail_memory(err);
    for (size_t i = 0, first = 0; i < plan->tensor_count; i++) {
        const gk_tensor *tensor = &plan->tensors[i];
        list[i] = (gk_checksum){.offset = tensor->offset, .size = gk_tensor_bytes(tensor), .name = tensor->name};
        memcpy(list[i].expected, &stored[i], sizeof *stored);
        if (i + 1 == plan->tensor_count || tensor[1].source != tensor->source) {
            GK_TRY(gk_checksums_declare(&plan->arena, tensor->source, &kind, list + first, i + 1 - first, err));
            first = i + 1;
        }
    }
    return GK_OK;
}
