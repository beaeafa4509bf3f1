/* The one GGUF writer. Every size is known before the first byte; headers go in last, once the hashes are known; and
 * no part gets its name until all are on disk. */
#define XXH_INLINE_ALL
#include <xxhash.h>

#include "format/gguf_header.h"
#include "format/hashes.h"
#include "format/limits.h"
#include "format/parts.h"

enum { OWN_KEYS = 8, MOST_PARTS = 65535 };

typedef struct {
    size_t first, count; /* Its tensors. */
    uint64_t size;
} part;

typedef struct {
    gk_arena arena;
    const gk_plan *plan;
    part *parts;
    gk_outfile **files; /* One for each part, once they are created. */
    size_t part_count;
    bool split, plain;
    gk_entry *entries; /* Scratch for one header. */
    gk_buf header;
    uint64_t *hashes, *offsets;
    uint64_t metadata_hash, set_hash;
    gk_str padding;
} writer;

static uint64_t padded_bytes(const gk_tensor *tensor) {
    return gk_align_up(gk_tensor_bytes(tensor), GK_GGUF_ALIGNMENT);
}

/* Leaves part `index`'s header, padded, in w->header. The first part carries the whole model's metadata and hashes. */
static gk_status build_header(writer *w, size_t index, gk_error *err) {
    const gk_plan *plan = w->plan;
    gk_entry *entry = w->entries;
    for (size_t i = 0; index == 0 && i < plan->meta.count; i++)
        if (!gk_gguf_is_writer_key(plan->meta.entries[i].key) &&
            !(w->plain && gk_str_starts(plan->meta.entries[i].key, "ggkit.")))
            *entry++ = plan->meta.entries[i];
    if (w->split) {
        *entry++ = (gk_entry){gk_cstr("split.no"), {GK_U16, .u = index}};
        *entry++ = (gk_entry){gk_cstr("split.count"), {GK_U16, .u = w->part_count}};
        *entry++ = (gk_entry){gk_cstr("split.tensors.count"), {GK_I32, .u = plan->tensor_count}};
    }
    if (w->split && !w->plain)
        *entry++ = (gk_entry){gk_cstr(GK_KEY_SET_HASH), {GK_U64, .u = w->set_hash}};
    if (index == 0 && !w->plain) {
        *entry++ =
            (gk_entry){gk_cstr(GK_KEY_TENSOR_HASHES), {GK_ARRAY, .array = {GK_U64, plan->tensor_count, w->hashes}}};
        *entry++ = (gk_entry){gk_cstr(GK_KEY_TABLE_HASH), {GK_U64, .u = gk_table_hash(plan)}};
        *entry++ = (gk_entry){gk_cstr(GK_KEY_METADATA_HASH), {GK_U64, .u = w->metadata_hash}};
        *entry++ = (gk_entry){gk_cstr(GK_KEY_PADDING), {GK_STRING, .s = w->padding}};
    }
    size_t entry_count = (size_t)(entry - w->entries), tensor_count = w->parts[index].count;
    w->header.len = 0;
    gk_gguf_put_header(&w->header, w->entries, entry_count, tensor_count ? plan->tensors + w->parts[index].first : NULL,
                       tensor_count);
    gk_buf_extend(&w->header, gk_align_up(w->header.len, GK_GGUF_ALIGNMENT) - w->header.len);
    if (w->header.failed)
        return gk_fail_memory(err);
    if (entry_count > GK_MAX_KEYS || w->header.len > GK_MAX_METADATA_BYTES)
        return gk_fail(err, GK_ERR_LIMIT, "%s: its metadata would pass the limit of %d keys or 1 GiB; remove some",
                       plan->path, GK_MAX_KEYS);
    return GK_OK;
}

/* Fills parts greedily. One tensor that is larger than the limit gets a part to itself. */
static gk_status cut_parts(writer *w, const gk_writing *options, gk_error *err) {
    enum { TABLE_ENTRY_BYTES = 56, SMALL_HEADER_BYTES = 192 }; /* Upper bounds, besides the tensor's name. */
    w->part_count = 1;
    GK_TRY(build_header(w, 0, err));
    uint64_t size = w->header.len + GK_GGUF_ALIGNMENT;
    part *current = w->parts;
    for (size_t i = 0; i < w->plan->tensor_count; i++) {
        uint64_t needs = padded_bytes(&w->plan->tensors[i]) + w->plan->tensors[i].name.len + TABLE_ENTRY_BYTES;
        if (current->count > 0 && ((options->split_max_bytes && size + needs > options->split_max_bytes) ||
                                   current->count == options->split_max_tensors ||
                                   i * options->split_parts / w->plan->tensor_count >= w->part_count)) {
            *++current = (part){.first = i};
            size = SMALL_HEADER_BYTES;
            w->part_count++;
        }
        current->count++;
        size += needs;
    }
    if (w->part_count > MOST_PARTS)
        return gk_fail(err, GK_ERR_LIMIT, "%s: that makes more than %d parts; allow larger ones", w->plan->path,
                       MOST_PARTS);
    return GK_OK;
}

static gk_status lay_out(writer *w, const gk_writing *options, gk_error *err) {
    const gk_plan *plan = w->plan;
    w->split = options->split_max_bytes || options->split_max_tensors || options->split_parts;
    w->plain = options->plain;
    w->parts = GK_NEW(&w->arena, part, w->split ? plan->tensor_count + 1 : 1);
    w->entries = GK_NEW(&w->arena, gk_entry, plan->meta.count + OWN_KEYS);
    w->hashes = GK_NEW(&w->arena, uint64_t, plan->tensor_count);
    w->offsets = GK_NEW(&w->arena, uint64_t, plan->tensor_count);
    char *padding = GK_NEW(&w->arena, char, GK_PADDING_BYTES);
    GK_TRY(gk_arena_check(&w->arena, err));
    w->padding = (gk_str){memset(padding, ' ', GK_PADDING_BYTES), GK_PADDING_BYTES};

    GK_TRY(cut_parts(w, options, err));
    for (size_t index = 0; index < w->part_count; index++) {
        part *p = &w->parts[index];
        GK_TRY(build_header(w, index, err));
        p->size = w->header.len;
        for (size_t i = p->first; i < p->first + p->count; i++) {
            w->offsets[i] = p->size;
            p->size += padded_bytes(&plan->tensors[i]);
        }
    }
    return GK_OK;
}

/* What other readers, or ours, would refuse. */
static gk_status check_plan(const gk_plan *plan, gk_error *err) {
    GK_TRY(gk_arena_check(&plan->arena, err));
    for (size_t i = 0; i < plan->tensor_count; i++) {
        const gk_tensor *tensor = &plan->tensors[i];
        if (tensor->name.len > GK_MAX_TENSOR_NAME)
            return gk_fail(err, GK_ERR_LIMIT, "%s: the name of tensor %.*s is over %d bytes, which llama.cpp refuses",
                           plan->path, GK_STR_ARG(tensor->name), GK_MAX_TENSOR_NAME);
        if (tensor->type->retired || tensor->type->id >= GK_TYPE_ID_END || !gk_tensor_shape_is_valid(tensor))
            return gk_fail(err, GK_ERR_FORMAT, "%s: tensor %.*s cannot be written as %s %s; upgrade it first",
                           plan->path, GK_STR_ARG(tensor->name), tensor->type->name, gk_tensor_shape(tensor).text);
    }
    gk_strmap names = {0};
    gk_status status = gk_plan_index(plan, &names, err);
    gk_strmap_free(&names);
    return status;
}

static gk_status create_files(writer *w, const char *path, const gk_writing *options, gk_error *err) {
    gk_part_name name = {gk_cstr(path), 0, (int)w->part_count};
    if (gk_str_ends(name.prefix, ".gguf"))
        name.prefix.len -= strlen(".gguf");
    uint64_t total = 0;
    for (size_t i = 0; i < w->part_count; i++)
        total += w->parts[i].size;
    w->files = GK_NEW(&w->arena, gk_outfile *, w->part_count);
    for (size_t i = 0; i < w->part_count; i++) {
        name.number++;
        gk_output output =
            gk_output_for(w->split ? gk_shard_name(&w->arena, name) : path, GK_KIND_GGUF, w->plan, options);
        if (!w->files || w->arena.failed)
            return gk_fail_memory(err);
        GK_TRY(gk_outfile_create(&output, i == 0 ? total : 0, &w->files[i], err));
    }
    return GK_OK;
}

/* It follows from the weights and the cuts alone, so that the same command gives the same bytes. */
static uint64_t hash_set(const writer *w) {
    uint64_t hash = gk_table_hash(w->plan);
    for (const part *p = w->parts; p < w->parts + w->part_count; p++)
        hash = XXH3_64bits_withSeed(w->hashes + p->first, p->count * sizeof *w->hashes, hash);
    return hash;
}

static gk_status write_model(writer *w, const char *path, const gk_writing *options, gk_error *err) {
    GK_TRY(check_plan(w->plan, err));
    GK_TRY(gk_metadata_hash(w->plan, &w->metadata_hash, err));
    GK_TRY(lay_out(w, options, err));
    GK_TRY(create_files(w, path, options, err));
    gk_plan_enforce_checksums(w->plan);
    for (size_t i = 0; i < w->part_count; i++) {
        const part *p = &w->parts[i];
        /* This sets the length, since the last tensor's padding is never written. */
        GK_TRY(gk_outfile_write(w->files[i], p->size - 1, "", 1, err));
        GK_TRY(gk_tensors_write(w->files[i], w->plan, p->first, p->count, w->offsets + p->first, options,
                                w->hashes + p->first, err));
    }
    GK_TRY(gk_plan_check_inputs(w->plan, &options->progress, err));
    w->set_hash = hash_set(w);
    for (size_t i = 0; i < w->part_count; i++) {
        GK_TRY(build_header(w, i, err));
        GK_TRY(gk_outfile_write(w->files[i], 0, w->header.data, w->header.len, err));
        GK_TRY(gk_outfile_sync(w->files[i], err));
    }
    uint64_t total = gk_plan_tensor_bytes(w->plan);
    GK_TRY(gk_progress_report(&options->progress, "writing", total, total, err));
    return gk_outfile_commit_shards(w->files, w->part_count, err);
}

static void free_writer(writer *w) {
    for (size_t i = 0; w->files && i < w->part_count; i++)
        gk_outfile_close(w->files[i]);
    gk_buf_free(&w->header);
    gk_arena_free(&w->arena);
}

gk_status gk_gguf_write(const gk_plan *plan, const char *path, const gk_writing *options, gk_error *err) {
    writer w = {.plan = plan};
    gk_status status = write_model(&w, path, options ? options : &(gk_writing){0}, err);
    free_writer(&w);
    return status;
}

uint64_t gk_gguf_size(const gk_plan *plan) {
    writer w = {.plan = plan};
    uint64_t size = lay_out(&w, &(gk_writing){0}, NULL) == GK_OK ? w.parts[0].size : gk_plan_tensor_bytes(plan);
    free_writer(&w);
    return size;
}
