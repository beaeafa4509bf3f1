#include "api/merge.h"

#include <inttypes.h>

#include "format/gguf_header.h"
#include "format/hashes.h"
#include "format/parts.h"
#include "format/scan.h"
#include "format/sniff.h"
#include "format/split.h"
#include "ggkit_tools.h"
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

/* Parts are cut from one stream of weights, so two that start alike are one part saved twice. */
static gk_status refuse_repeats(const gk_plan *plan, gk_error *err) {
    enum { SAMPLE = 1 << 16, MOST_COMPARED = 256 };
    for (size_t b = 1; b < plan->input_count; b++)
        for (size_t a = b > MOST_COMPARED ? b - MOST_COMPARED : 0; a < b; a++) {
            const gk_source *first = plan->inputs[a], *second = plan->inputs[b];
            bool varied = second->size >= SAMPLE && memcmp(second->data, second->data + 1, SAMPLE - 1) != 0;
            if (varied && first->size >= SAMPLE && memcmp(first->data, second->data, SAMPLE) == 0)
                return gk_fail(err, GK_ERR_FORMAT,
                               "%s: it starts as %s does, so one part was saved twice; download both again",
                               second->path, gk_path_name(first->path));
        }
    return GK_OK;
}

static gk_status blame_part(const gk_plan *parts, const gk_tensor *tensor, gk_error *err) {
    size_t first = 0, last = 0;
    for (uint64_t i = 0, start = 0; i < parts->input_count; start += parts->inputs[i++]->size) {
        first = start <= tensor->offset ? i : first;
        last = start < tensor->offset + gk_tensor_bytes(tensor) ? i : last;
    }
    return gk_fail(err, GK_ERR_FORMAT,
                   "%s%s%s: tensor %.*s in it does not match its stored hash, so it is damaged or of another model; "
                   "download it again",
                   parts->inputs[first]->path, first < last ? " or " : "",
                   first < last ? gk_path_name(parts->inputs[last]->path) : "", GK_STR_ARG(tensor->name));
}

static gk_status check_joined(gk_plan *parts, gk_outfile *file, const gk_progress *progress, gk_error *err) {
    gk_plan *whole;
    const gk_source *source;
    GK_TRY(gk_plan_create(parts->path, &whole, err));
    GK_TRY(gk_plan_adopt(parts, whole, err));
    GK_TRY(gk_outfile_as_source(file, &whole->arena, parts->path, &source, err));
    gk_status status = gk_sniff(source) == GK_KIND_GGUF
                           ? gk_gguf_parse_header(whole, source, &(gk_gguf_options){0}, NULL)
                           : GK_ERR_FORMAT;
    if (status != GK_OK) /* It is no file of ours, then, and has no hashes. */
        return status == GK_ERR_MEMORY ? gk_fail_memory(err) : GK_OK;
    const uint64_t *stored;
    gk_scanned *scanned = GK_NEW(&whole->arena, gk_scanned, whole->tensor_count);
    if (!scanned)
        return gk_fail_memory(err);
    if (gk_stored_hashes(whole, &stored) != GK_HASHES_CURRENT)
        return GK_OK;
    GK_TRY(gk_scan(whole, 0, *progress, scanned, err));
    for (size_t i = 0; i < whole->tensor_count; i++)
        if (scanned[i].hash != stored[i])
            return blame_part(parts, &whole->tensors[i], err);
    return GK_OK;
}

static gk_status copy_inputs(gk_plan *plan, gk_outfile *file, uint64_t total, const gk_progress *progress,
                             gk_error *err) {
    for (uint64_t i = 0, written = 0; i < plan->input_count; written += plan->inputs[i++]->size)
        GK_TRY(gk_outfile_copy(file, written, plan->inputs[i], 0, plan->inputs[i]->size, progress, total, err));
    GK_TRY(gk_plan_check_inputs(plan, progress, err));
    GK_TRY(check_joined(plan, file, progress, err));
    return gk_outfile_commit(file, err);
}

static gk_status join_byte_parts(gk_plan *plan, gk_part_name name, const char *output, const gk_writing *options,
                                 gk_error *err) {
    if (options->split_max_bytes)
        return gk_fail(err, GK_ERR_ARGUMENT, "%s: join byte parts first, and then split the whole", plan->path);
    GK_TRY(open_byte_parts(plan, name, err));
    uint64_t total = 0;
    for (size_t i = 0; i < plan->input_count; i++)
        total += plan->inputs[i]->size;
    GK_TRY(refuse_repeats(plan, err));
    GK_TRY(check_length(plan, total, err));
    gk_output target = gk_output_for(output, gk_sniff(plan->inputs[0]), plan, options);
    gk_outfile *file;
    GK_TRY(gk_outfile_create(&target, total, &file, err));
    gk_status status = copy_inputs(plan, file, total, &options->progress, err);
    gk_outfile_close(file);
    return status;
}

/* ---- Shards */

static bool starts_shard(const gk_source *source, uint64_t offset) {
    return offset + 4 <= source->size && memcmp(source->data + offset, "GGUF", 4) == 0;
}

/* Adds the tensors of the shard that lies at *offset in the plan's own file, and moves past it. */
static gk_status add_embedded_shard(gk_plan *plan, int64_t number, uint64_t *offset, const gk_plan **out,
                                    gk_error *err) {
    const gk_source *source = plan->inputs[0];
    gk_source rest = {.path = source->path, .data = source->data + *offset, .size = source->size - *offset};
    gk_plan *shard;
    GK_TRY(
        gk_plan_create(gk_arena_printf(&plan->arena, "%s, shard %" PRId64, plan->path, number + 1).ptr, &shard, err));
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
    *out = shard;
    return GK_OK;
}

static gk_status add_embedded_shards(gk_plan *plan, gk_error *err) {
    uint64_t offset = gk_gguf_data_end(plan);
    size_t count = 0, most = (size_t)GK_MIN(gk_meta_int(&plan->meta, "split.count", 0), UINT16_MAX) - 1;
    const gk_plan **later = GK_NEW(&plan->arena, const gk_plan *, most);
    if (!later)
        return gk_fail_memory(err);
    for (; count < most && starts_shard(plan->inputs[0], offset); count++)
        GK_TRY(add_embedded_shard(plan, (int64_t)count + 1, &offset, &later[count], err));
    if (gk_meta_int(&plan->meta, "split.tensors.count", -1) != (int64_t)plan->tensor_count)
        return gk_fail(err, GK_ERR_FORMAT, "%s: some of the model's shards are not in it; get them all again",
                       plan->path);
    GK_TRY(gk_split_check(plan, later, count, err));
    if (offset < plan->inputs[0]->size)
        gk_plan_note(plan, "%s: %" PRIu64 " bytes follow its last shard, and are left out", plan->path,
                     plan->inputs[0]->size - offset);
    GK_TRY(gk_audit_stored_hashes(plan, err));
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
    return gk_file_open_with(first, &(gk_open_options){.form = GK_FORM_GGUF}, plan, err);
}

gk_status gk_merge(const char *first, const char *output, const gk_writing *options, gk_plan **plan, gk_error *err) {
    gk_part_name name;
    if (gk_byte_part_name_parse(first, &name)) {
        GK_TRY(gk_plan_create(first, plan, err));
        return join_byte_parts(*plan, name, output, options, err);
    }
    GK_TRY(open_shards(first, plan, err));
    GK_TRY(gk_gguf_require_little_endian(*plan, err));
    return gk_gguf_write(*plan, output, options, err);
}
