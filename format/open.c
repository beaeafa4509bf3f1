/* Files as they are stored, in any container of the GGML family. */
#include "format/gguf.h"
#include "format/legacy/legacy.h"
#include "format/legacy/retired.h"
#include "format/sniff.h"

static bool fills(const gk_plan *plan, const gk_tensor *tensor, const gk_type *type, uint64_t room) {
    uint64_t bytes = gk_row_bytes(type, tensor->dim[0]) * gk_tensor_rows(tensor);
    return room >= bytes && room - bytes < plan->origin.alignment;
}

/* K-quant blocks of 64 weights have the ids of today's, so only the room that they take shows them. Each tensor has a
 * vote, since one gap or a cut-off end must not decide. */
static bool has_room_for_small_k(const gk_plan *plan) {
    int64_t lead = 0;
    for (size_t i = 0; i < plan->tensor_count; i++) {
        const gk_tensor *tensor = &plan->tensors[i], *next = tensor + 1;
        bool last = i + 1 == plan->tensor_count || next->source != tensor->source;
        uint64_t room = (last ? tensor->source->size : next->offset) - tensor->offset;
        lead += fills(plan, tensor, gk_type_of_small_k(tensor->type->id), room);
        lead -= fills(plan, tensor, tensor->type, room);
    }
    return lead > 0;
}

gk_status gk_gguf_open_stored(const char *path, const gk_opener *opener, gk_plan **out, gk_error *err) {
    gk_plan *plan = NULL;
    gk_error usual;
    bool small_k = false;
    gk_status status = gk_gguf_open(
        path, &(gk_gguf_options){.opener = opener, .audit = true, .found_small_k = &small_k}, &plan, &usual);
    if (status == GK_OK ? has_room_for_small_k(plan) : small_k) {
        gk_plan_free(plan);
        return gk_gguf_open(
            path, &(gk_gguf_options){.resolve_type = gk_type_of_small_k, .opener = opener, .audit = true}, out, err);
    }
    if (status == GK_OK)
        *out = plan;
    else if (err)
        *err = usual;
    return status;
}

static gk_status list_old_file(const char *path, gk_plan **out, gk_error *err) {
    gk_legacy legacy;
    GK_TRY(gk_legacy_read(path, NULL, false, &legacy, err));
    if (legacy.token_count)
        gk_meta_set_array(&legacy.plan->meta, "tokens", GK_STRING, legacy.tokens, legacy.token_count);
    if (legacy.scores)
        gk_meta_set_array(&legacy.plan->meta, "scores", GK_F32, legacy.scores, legacy.token_count);
    gk_status status = gk_arena_check(&legacy.plan->arena, err);
    if (status == GK_OK)
        *out = legacy.plan;
    else
        gk_plan_free(legacy.plan);
    return status;
}

gk_status gk_file_open(const char *path, gk_file **out, gk_error *err) {
    GK_REQUIRE(path);
    return gk_gguf_open_stored(path, NULL, out, err);
}

gk_status gk_file_open_stored(const char *path, gk_file **out, gk_error *err) {
    GK_REQUIRE(path);
    gk_file_kind kind;
    GK_TRY(gk_sniff_path(path, &kind, err));
    return kind == GK_KIND_LEGACY ? list_old_file(path, out, err) : gk_file_open(path, out, err);
}

gk_status gk_open_for_listing(const char *path, gk_plan **out, gk_error *err) {
    gk_status status = gk_file_open_stored(path, out, err);
    if (status == GK_ERR_UNSUPPORTED &&
        gk_gguf_open(path, &(gk_gguf_options){.unknown_types = true}, out, NULL) == GK_OK)
        return GK_OK;
    return status;
}
