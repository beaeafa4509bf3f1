#include "tools/merge.h"

#include <inttypes.h>

#include "format/gguf_header.h"
#include "format/hashes.h"
#include "format/parts.h"
#include "format/sniff.h"
#include "migrate/migrate.h"

/* ---- Byte parts */

static gk_status open_byte_parts(gk_plan *plan, gk_part_name name, gk_error *err) {
    /* Later numbers have as many leading zeros as the first. */
    const char *digits = name.prefix.ptr + name.prefix.len + strlen(".part"), *of = strchr(digits, 'o');
    for (int number = 1; number <= name.count; number++) {
        int width = name.number == 1 ? (int)(of - digits) : 1;
        const char *path =
            gk_arena_printf(&plan->arena, "%.*s.part%0*d%s", (int)name.prefix.len, name.prefix.ptr, width, number, of)
                .ptr;
        const gk_source *source;
        GK_TRY(gk_arena_check(&plan->arena, err));
        GK_TRY(gk_plan_open_source(plan, path, &source, err));
    }
    return GK_OK;
}

/* A GGUF header says how long the whole must be. An old file's does not. */
static gk_status check_length(gk_plan *plan, uint64_t total, gk_error *err) {
    gk_file_kind kind = gk_sniff(plan->inputs[0]);
    if (kind == GK_KIND_OTHER)
        return gk_fail_wrong_file(err, plan->inputs[0], "the start of a model");
    gk_error why;
    if (kind != GK_KIND_GGUF || gk_gguf_parse_header(plan, plan->inputs[0], &(gk_gguf_options){0}, &why) != GK_OK)
        return GK_OK;
    uint64_t expected = gk_gguf_data_end(plan), slack = GK_MAX(plan->origin.alignment, GK_GGUF_ALIGNMENT);
    if (total + GK_GGUF_ALIGNMENT <= expected || total >= expected + slack)
        return gk_fail(err, GK_ERR_FORMAT,
                       "%s: the parts add up to %" PRIu64 " bytes, but the model has %" PRIu64 "; download them again",
                       plan->path, total, expected);
    return GK_OK;
}

static gk_status copy_inputs(gk_plan *plan, gk_outfile *file, uint64_t total, const gk_progress *progress,
                             gk_error *err) {
    enum { STEP = 1 << 20 };
    char *bytes = GK_NEW(&plan->arena, char, STEP);
    if (!bytes)
        return gk_fail_memory(err);
    uint64_t written = 0;
    for (size_t i = 0; i < plan->input_count; i++)
        for (uint64_t at = 0; at < plan->inputs[i]->size; at += STEP) {
            size_t size = GK_MIN(STEP, plan->inputs[i]->size - at);
            GK_TRY(gk_source_read(plan->inputs[i], at, size, bytes, err));
            GK_TRY(gk_outfile_write(file, written, bytes, size, err));
            written += size;
            GK_TRY(gk_progress_report(progress, "joining", written, total, err));
        }
    return gk_outfile_commit(file, err);
}

static gk_status join_byte_parts(gk_plan *plan, gk_part_name name, const char *output, const gk_write_options *options,
                                 gk_error *err) {
    if (options->split_max_bytes)
        return gk_fail(err, GK_ERR_ARGUMENT, "%s: join byte parts first, and then run `ggkit split`", plan->path);
    GK_TRY(open_byte_parts(plan, name, err));
    uint64_t total = 0;
    for (size_t i = 0; i < plan->input_count; i++)
        total += plan->inputs[i]->size;
    GK_TRY(check_length(plan, total, err));
    gk_outfile *file;
    GK_TRY(gk_outfile_create(output, plan, options->overwrite, total, &file, err));
    gk_status status = copy_inputs(plan, file, total, &options->progress, err);
    gk_outfile_close(file);
    return status;
}

/* ---- Shards */

static bool starts_shard(const gk_source *source, uint64_t offset) {
    return offset + 4 <= source->size && memcmp(source->data + offset, "GGUF", 4) == 0;
}

/* Adds the tensors of the shard that lies at *offset in the plan's own file, and moves past it. */
static gk_status add_embedded_shard(gk_plan *plan, int64_t number, uint64_t *offset, gk_error *err) {
    const gk_source *source = plan->inputs[0];
    gk_source rest = {source->path, source->data + *offset, source->size - *offset};
    gk_plan *shard;
    GK_TRY(gk_plan_create(plan->path, &shard, err));
    GK_TRY(gk_plan_adopt(plan, shard, err));
    GK_TRY(gk_gguf_parse_header(shard, &rest, &(gk_gguf_options){0}, err));
    if (gk_meta_int(&shard->meta, "split.no", -1) != number || gk_gguf_data_end(shard) > rest.size ||
        !shard->origin.packed)
        return gk_fail(err, GK_ERR_FORMAT,
                       "%s: shard %" PRId64 " in it is out of order or cut off; get the shards again", plan->path,
                       number + 1);
    for (size_t i = 0; i < shard->tensor_count; i++) {
        gk_tensor tensor = shard->tensors[i];
        tensor.source = source;
        tensor.offset += *offset;
        GK_TRY(gk_plan_add(plan, &tensor, err));
    }
    *offset += gk_gguf_data_end(shard);
    return GK_OK;
}

static gk_status add_embedded_shards(gk_plan *plan, gk_error *err) {
    uint64_t offset = gk_gguf_data_end(plan);
    for (int64_t number = 1; starts_shard(plan->inputs[0], offset); number++)
        GK_TRY(add_embedded_shard(plan, number, &offset, err));
    if (gk_meta_int(&plan->meta, "split.tensors.count", -1) != (int64_t)plan->tensor_count)
        return gk_fail(err, GK_ERR_FORMAT, "%s: some of the model's shards are not in it; get them all again",
                       plan->path);
    return gk_declare_stored_hashes(plan, err);
}

static gk_status open_shards(const char *first, gk_plan **plan, gk_error *err) {
    GK_TRY(gk_gguf_open(first, &(gk_gguf_options){.one_part = true}, plan, err));
    if (gk_meta_int(&(*plan)->meta, "split.count", 0) < 1)
        return gk_fail(err, GK_ERR_FORMAT, "%s: it is a whole model already; there is nothing to merge", first);
    if (gk_meta_int(&(*plan)->meta, "split.no", 0) == 0 && starts_shard((*plan)->inputs[0], gk_gguf_data_end(*plan)))
        return add_embedded_shards(*plan, err);
    gk_plan_free(*plan);
    *plan = NULL;
    return gk_open_stale(first, plan, err);
}

static gk_status merge(const char *first, const char *output, const gk_write_options *options, gk_plan **plan,
                       gk_error *err) {
    gk_part_name name;
    if (gk_byte_part_name_parse(first, &name)) {
        GK_TRY(gk_plan_create(first, plan, err));
        return join_byte_parts(*plan, name, output, options, err);
    }
    GK_TRY(open_shards(first, plan, err));
    GK_TRY(gk_gguf_require_little_endian(*plan, err));
    return gk_gguf_write(*plan, output, options, err);
}

gk_status gk_merge(const char *first, const char *output, const gk_write_options *options, gk_error *err) {
    gk_plan *plan = NULL;
    gk_status status = merge(first, output, options, &plan, err);
    gk_plan_free(plan);
    return status;
}
