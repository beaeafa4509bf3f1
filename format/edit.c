#include "format/edit.h"

#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/checksum.h"
#include "format/gguf_header.h"
#include "format/hashes.h"
#include "format/journal.h"
#include "format/limits.h"

typedef struct {
    gk_plan *plan;
    const gk_source *source;
    gk_buf header;
} editor;

/* With a padding key of `padding` spaces, or none if that is negative. */
static gk_status build_header(editor *e, int64_t padding, gk_error *err) {
    gk_meta *meta = &e->plan->meta;
    gk_meta_remove(meta, gk_cstr(GK_KEY_PADDING));
    char *spaces = padding >= 0 ? GK_NEW(meta->arena, char, (size_t)padding) : NULL;
    if (spaces)
        gk_meta_set_string(meta, GK_KEY_PADDING, (gk_str){memset(spaces, ' ', (size_t)padding), (size_t)padding});
    e->header.len = 0;
    gk_gguf_put_header(&e->header, meta->entries, meta->count, e->plan->tensors, e->plan->tensor_count);
    /* Version 2 has the same layout, and tells a later migration to fill in what early files lack. */
    if (e->plan->origin.version < 3 && !e->header.failed)
        e->header.data[strlen("GGUF")] = 2;
    if (meta->count > GK_MAX_KEYS || e->header.len > GK_MAX_METADATA_BYTES)
        return gk_fail(err, GK_ERR_LIMIT, "%s: its metadata would pass the limit of %d keys or 1 GiB; remove some",
                       e->plan->path, GK_MAX_KEYS);
    return e->header.failed ? gk_fail_memory(err) : gk_arena_check(meta->arena, err);
}

static uint64_t data_offset(const editor *e) {
    return gk_align_up(e->header.len, GK_GGUF_ALIGNMENT);
}

static gk_status pad_header(editor *e, gk_error *err) {
    return gk_buf_extend(&e->header, data_offset(e) - e->header.len) ? GK_OK : gk_fail_memory(err);
}

/* Readers work out where the data starts from where the header ends, so padding has to take up any slack. */
static gk_status try_in_place(editor *e, bool *done, gk_error *err) {
    enum { PADDING_KEY_BYTES = 8 + sizeof GK_KEY_PADDING - 1 + 4 + 8 };
    const gk_origin *origin = &e->plan->origin;
    uint64_t data_end = gk_gguf_data_end(e->plan);
    if (origin->alignment != GK_GGUF_ALIGNMENT || !origin->packed || !gk_journal_has_room(e->source, data_end))
        return GK_OK;
    GK_TRY(build_header(e, -1, err));
    int64_t padding = (int64_t)origin->data_offset - (int64_t)e->header.len - PADDING_KEY_BYTES;
    if (padding >= 0 && padding <= GK_MAX_STRING_BYTES)
        GK_TRY(build_header(e, padding, err));
    if (data_offset(e) != origin->data_offset)
        return GK_OK;
    *done = true;
    GK_TRY(pad_header(e, err));
    return gk_journal_replace_header(e->plan, data_end, gk_buf_str(&e->header), err);
}

static gk_status write_copy(editor *e, gk_outfile *file, const uint64_t *offsets, gk_progress progress, gk_error *err) {
    const gk_plan *plan = e->plan;
    uint64_t end = offsets[plan->tensor_count], tail = plan->origin.tail_bytes;
    /* The stored hashes stay as they are, so damage is carried over for `verify` to find. */
    gk_writing options = {.keep_non_finite = true, .progress = progress};
    GK_TRY(gk_outfile_write(file, end - 1, "", 1, err));
    GK_TRY(gk_outfile_write(file, 0, e->header.data, e->header.len, err));
    GK_TRY(gk_tensors_write(file, plan, 0, plan->tensor_count, offsets, &options, NULL, err));
    GK_TRY(gk_outfile_copy(file, end, e->source, e->source->size - tail, tail, &progress, end + tail, err));
    return gk_outfile_commit(file, err);
}

/* Not through gk_gguf_write: a split model's other parts stay as they are, and so must its keys. */
static gk_status rewrite(editor *e, gk_progress progress, gk_error *err) {
    gk_plan *plan = e->plan;
    gk_meta_remove(&plan->meta, gk_cstr("general.alignment"));
    GK_TRY(build_header(e, GK_PADDING_BYTES, err));
    GK_TRY(pad_header(e, err));
    uint64_t *offsets = GK_NEW(&plan->arena, uint64_t, plan->tensor_count + 1);
    if (!offsets)
        return gk_fail_memory(err);
    offsets[0] = e->header.len;
    for (size_t i = 0; i < plan->tensor_count; i++)
        offsets[i + 1] = gk_align_up(offsets[i] + gk_tensor_bytes(&plan->tensors[i]), GK_GGUF_ALIGNMENT);

    /* Like an edit in place, this goes through a symbolic link, and respects a read-only file. */
    char path[PATH_MAX];
    if (!realpath(plan->path, path) || access(path, W_OK) != 0)
        return gk_fail_errno(err, plan->path, "write");
    gk_outfile *file;
    GK_TRY(gk_outfile_create(&(gk_output){.path = path, .edited = e->source},
                             offsets[plan->tensor_count] + plan->origin.tail_bytes, &file, err));
    gk_status status = write_copy(e, file, offsets, progress, err);
    gk_outfile_close(file);
    return status;
}

static gk_status save(editor *e, gk_progress progress, gk_error *err) {
    gk_plan *plan = e->plan;
    GK_TRY(gk_gguf_require_little_endian(plan, err));
    while (plan->tensor_count > 0 && plan->tensors[plan->tensor_count - 1].source != e->source)
        plan->tensor_count--;
    if (gk_meta_get(&plan->meta, GK_KEY_METADATA_HASH)) {
        gk_value hash = {GK_U64};
        GK_TRY(gk_metadata_hash(plan, &hash.u, err));
        gk_meta_set(&plan->meta, gk_cstr(GK_KEY_METADATA_HASH), hash);
    }
    bool done = false;
    GK_TRY(try_in_place(e, &done, err));
    if (done)
        return GK_OK;
    gk_plan_note(plan, "%s: the new header does not fit in place, so the file is being rewritten", plan->path);
    return rewrite(e, progress, err);
}

gk_status gk_require_own_tensors(const gk_plan *plan, gk_error *err) {
    if (plan->tensors_changed || strcmp(plan->origin.container, "gguf") != 0)
        return gk_fail(err, GK_ERR_ARGUMENT, "%s: its tensors are not yet those of a GGUF file; write it first",
                       plan->path);
    return GK_OK;
}

gk_status gk_edit_remove(gk_plan *plan, gk_str key, gk_error *err) {
    if (!gk_str_starts(key, "ggkit.hash.") || gk_str_is(key, GK_KEY_SET_HASH))
        GK_TRY(gk_refuse_writer_key(key, err));
    if (!gk_meta_remove(&plan->meta, key))
        return gk_fail(err, GK_ERR_FORMAT, "%s: it has no key %.*s; list the keys to find it", plan->path,
                       GK_STR_ARG(key));
    for (int i = 0; gk_str_is(key, GK_KEY_TENSOR_HASHES) && i < plan->origin.parts && (size_t)i < plan->input_count;
         i++)
        gk_checksums_forget(plan->inputs[i]);
    return GK_OK;
}

gk_status gk_edit_save(gk_plan *plan, gk_progress progress, gk_error *err) {
    editor e = {plan, plan->inputs[0]};
    gk_status status = save(&e, progress, err);
    gk_buf_free(&e.header);
    return status;
}
