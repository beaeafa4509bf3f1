/* Opening a GGUF model: finding its parts, and checking that the data its headers promise is there. */
#include <inttypes.h>

#include "base/io.h"
#include "format/gguf_header.h"
#include "format/hashes.h"
#include "format/journal.h"
#include "format/parts.h"
#include "format/sniff.h"
#include "format/split.h"
#include "format/staging.h"

static uint64_t tensor_end(const gk_tensor *tensor) {
    return tensor->offset + gk_tensor_bytes(tensor);
}

uint64_t gk_gguf_data_end(const gk_plan *part) {
    uint64_t end = part->origin.data_offset;
    for (size_t i = 0; i < part->tensor_count; i++)
        end = GK_MAX(end, tensor_end(&part->tensors[i]));
    return gk_align_up(end, GK_GGUF_ALIGNMENT);
}

static gk_status check_data(const gk_plan *part, const gk_source *source, gk_error *err) {
    const gk_tensor *first = NULL, *last = NULL;
    uint64_t needed = 0, claimed = 0;
    size_t missing = 0;
    for (size_t i = 0; i < part->tensor_count; i++) {
        const gk_tensor *tensor = &part->tensors[i];
        needed = GK_MAX(needed, tensor_end(tensor));
        claimed = GK_MIN(claimed + gk_tensor_bytes(tensor), source->size + 1);
        if (tensor_end(tensor) > source->size) {
            first = first ? first : tensor;
            last = tensor;
            missing++;
        }
    }
    gk_part_name name;
    if (first && gk_byte_part_name_parse(source->path, &name))
        return gk_fail(err, GK_ERR_FORMAT, "%s: this is one of %d byte parts of a model; merge them first",
                       source->path, name.count);
    if (first)
        return gk_fail(
            err, GK_ERR_FORMAT,
            "%s: it is cut off: %" PRIu64 " of %" PRIu64
            " bytes are missing, and with them %zu of %zu tensors (%.*s%s%.*s); resume the download or get it again",
            source->path, needed - source->size, needed, missing, part->tensor_count, GK_STR_ARG(first->name),
            missing > 1 ? " to " : "", GK_STR_ARG(missing > 1 ? last->name : gk_cstr("")));
    /* Otherwise a small file could ask for any amount of work. */
    if (claimed > source->size)
        return gk_fail(err, GK_ERR_FORMAT, "%s: its tensors overlap; the file is damaged, so get it again",
                       source->path);
    return GK_OK;
}

static bool starts_at(const gk_source *source, uint64_t offset, const char *magic) {
    return offset < source->size &&
           gk_str_starts((gk_str){(const char *)source->data + offset, source->size - offset}, magic);
}

/* What follows the last tensor, but for zero padding and the remains of a journal. */
static uint64_t measure_tail(const gk_plan *part, const gk_source *source) {
    uint64_t end = part->origin.header_bytes, alignment = GK_MAX(part->origin.alignment, GK_GGUF_ALIGNMENT);
    for (size_t i = 0; i < part->tensor_count; i++)
        end = GK_MAX(end, tensor_end(&part->tensors[i]));
    if (gk_journal_has_room(source, gk_gguf_data_end(part)))
        return 0;
    uint64_t padded = GK_MIN((end + alignment - 1) / alignment * alignment, source->size);
    for (uint64_t at = end; at < padded; at++)
        if (source->data[at])
            return source->size - end;
    return source->size - padded;
}

/* Opens the file under a shared lock, after completing whatever change to it was interrupted. */
static gk_status open_settled(gk_plan *part, const gk_source **out, gk_error *err) {
    enum { TRIES = 8 };
    for (int try = 0; try < TRIES; try++) {
        part->input_count = 0;
        GK_TRY(gk_plan_open_source(part, part->path, out, err));
        GK_TRY(gk_journal_hold(*out, err));
        bool edit = gk_file_starts_with((*out)->fd, GK_JOURNAL_MAGIC),
             set = gk_file_starts_with((*out)->fd, GK_PENDING_MAGIC);
        if ((edit || set) && (*out)->packed)
            return gk_fail(err, GK_ERR_FORMAT,
                           "%s: it was packed in the middle of a change; unpack it with gunzip first", part->path);
        if (!edit && !set && gk_source_check_current(gk_source_file(*out), NULL) == GK_OK)
            return GK_OK;
        gk_journal_release(part);
        if (edit || set) {
            GK_TRY(edit ? gk_journal_recover(part->path, err) : gk_staging_recover(part->path, err));
            gk_plan_note(part, "%s: finished %s that had been interrupted", part->path,
                         edit ? "an edit" : "a change of shards");
        }
    }
    return gk_fail(err, GK_ERR_IO, "%s: another program keeps changing it; try again when that is done", part->path);
}

static gk_status read_part(gk_plan *part, const gk_gguf_options *options, gk_error *err) {
    const gk_source *source;
    GK_TRY(open_settled(part, &source, err));
    if (!starts_at(source, 0, "GGUF"))
        return gk_fail_wrong_file(err, source, "a GGUF file");
    GK_TRY(gk_gguf_parse_header(part, source, options, err));
    GK_TRY(check_data(part, source, err));
    part->origin.tail_bytes = measure_tail(part, source);
    return GK_OK;
}

static void note_tail(gk_plan *plan, const gk_plan *part, const gk_gguf_options *options) {
    if (options->audit && part->origin.tail_bytes)
        gk_plan_note(plan, "%s: %" PRIu64 " bytes follow its last tensor; only an edit of this very file keeps them",
                     part->path, part->origin.tail_bytes);
}

static gk_status add_shard(gk_plan *plan, gk_part_name name, const gk_gguf_options *options, const gk_plan **out,
                           gk_error *err) {
    const char *path = gk_shard_name(&plan->arena, name);
    GK_TRY(gk_arena_check(&plan->arena, err));
    if (!gk_path_exists(path))
        return gk_fail(err, GK_ERR_IO, "%s: part %d of %d is missing; put it beside the first", path, name.number,
                       name.count);
    gk_plan *shard;
    GK_TRY(gk_plan_create(path, &shard, err));
    gk_status status = read_part(shard, options, err);
    gk_status adopted = gk_plan_adopt(plan, shard, status == GK_OK ? err : NULL);
    GK_TRY(status);
    GK_TRY(adopted);
    if (gk_meta_int(&shard->meta, "split.no", -1) != name.number - 1 ||
        gk_meta_int(&shard->meta, "split.count", -1) != name.count ||
        shard->origin.big_endian != plan->origin.big_endian)
        return gk_fail(err, GK_ERR_FORMAT, "%s: it is not part %d of %d of this model; check the parts' names", path,
                       name.number, name.count);
    for (size_t i = 0; i < shard->tensor_count; i++)
        GK_TRY(gk_plan_add(plan, &shard->tensors[i], err));
    *out = shard;
    note_tail(plan, shard, options);
    plan->origin.parts++;
    plan->origin.bytes += shard->origin.bytes;
    plan->origin.packed &= shard->origin.packed && shard->origin.alignment == plan->origin.alignment;
    return GK_OK;
}

static gk_status add_other_shards(gk_plan *plan, const gk_gguf_options *options, gk_error *err) {
    int64_t count = gk_meta_int(&plan->meta, "split.count", 0), number = gk_meta_int(&plan->meta, "split.no", 0);
    if (count <= 1 || options->one_part)
        return GK_OK;
    gk_part_name name;
    bool named = gk_shard_name_parse(plan->path, &name) && name.count == count;
    if (number != 0) {
        name.number = 1;
        return gk_fail(err, GK_ERR_FORMAT,
                       "%s: this is a later part of a model split in %" PRId64 "; name the first: %s", plan->path,
                       count, named ? gk_shard_name(&plan->arena, name) : "the one numbered 00001");
    }
    if (starts_at(plan->inputs[0], gk_gguf_data_end(plan), "GGUF"))
        return gk_fail(err, GK_ERR_FORMAT,
                       "%s: this is a model's %" PRId64
                       " shards joined with cat, but each is a file of its own; merging repairs it",
                       plan->path, count);
    if (!named || name.number != 1)
        return gk_fail(err, GK_ERR_FORMAT,
                       "%s: this is the first of %" PRId64
                       " parts, and the others are found by name; call them NAME-00001-of-%05" PRId64 ".gguf and so on",
                       plan->path, count, count);
    const gk_plan **later = GK_NEW(&plan->arena, const gk_plan *, (size_t)count);
    if (!later)
        return gk_fail_memory(err);
    while (name.number++ < name.count)
        GK_TRY(add_shard(plan, name, options, &later[name.number - 2], err));
    GK_TRY(gk_split_check(plan, later, (size_t)count - 1, err));
    if (gk_meta_int(&plan->meta, "split.tensors.count", -1) != (int64_t)plan->tensor_count)
        return gk_fail(err, GK_ERR_FORMAT,
                       "%s: its parts hold %zu tensors, not the number that it states; get all parts from one source",
                       plan->path, plan->tensor_count);
    return GK_OK;
}

static gk_status read_model(gk_plan *plan, const gk_gguf_options *options, gk_error *err) {
    GK_TRY(read_part(plan, options, err));
    GK_TRY(add_other_shards(plan, options, err));
    gk_strmap names = {0};
    gk_status status = gk_plan_index(plan, &names, err);
    gk_strmap_free(&names);
    GK_TRY(status);
    note_tail(plan, plan, options);
    if (options->audit)
        GK_TRY(gk_audit_stored_hashes(plan, err));
    return gk_declare_stored_hashes(plan, err);
}

gk_status gk_gguf_open(const char *path, const gk_gguf_options *options, gk_plan **out, gk_error *err) {
    enum { TRIES = 8 };
    for (int try = 1;; try++) {
        gk_plan *plan;
        GK_TRY(gk_plan_create(path, &plan, err));
        plan->opener = options ? options->opener : NULL;
        gk_status status = read_model(plan, options ? options : &(gk_gguf_options){0}, err);
        if (status == GK_OK) {
            *out = plan;
            return GK_OK;
        }
        /* A writer may have replaced the set between our opening one shard and the next. */
        bool replaced = plan->input_count > 1 && !gk_path_names(path, plan->inputs[0]->fd);
        gk_plan_free(plan);
        if (!replaced || try == TRIES)
            return status;
    }
}

const char *gk_gguf_why_stale(const gk_plan *plan) {
    const gk_origin *origin = &plan->origin;
    const gk_value *alignment = gk_meta_get(&plan->meta, "general.alignment");
    if (origin->version != 3)
        return origin->version == 1 ? "it is GGUF version 1" : "it is GGUF version 2";
    if (origin->big_endian)
        return "it is big-endian";
    if (origin->nul_strings)
        return "its strings end in NUL bytes";
    if (origin->alignment != GK_GGUF_ALIGNMENT || (alignment && alignment->type != GK_U32))
        return "its general.alignment is not the u32 32";
    if (!origin->packed)
        return "its tensors are out of order or have gaps between them";
    for (size_t i = 0; i < plan->tensor_count; i++)
        if (plan->tensors[i].type->retired)
            return "it has tensors of a retired type";
    return NULL;
}

gk_status gk_gguf_require_little_endian(const gk_plan *plan, gk_error *err) {
    if (plan->origin.big_endian)
        return gk_fail(err, GK_ERR_UNSUPPORTED, "%s: it is big-endian; upgrade it first", plan->path);
    return GK_OK;
}
