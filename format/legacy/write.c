/* Writing GGJT version 3. */
#include <stdlib.h>

#include "format/legacy/legacy.h"

typedef struct ggjt {
    const gk_plan *plan;
    gk_buf head;       /* Everything before the first record. */
    uint64_t *offsets; /* Of each tensor's data. */
    gk_outfile *file;
} ggjt;

static void put_u32(gk_buf *buf, uint64_t value) {
    gk_buf_append(buf, &(uint32_t){(uint32_t)value}, sizeof(uint32_t));
}

static uint64_t record_bytes(const gk_tensor *tensor) {
    return sizeof(uint32_t) * (3 + tensor->rank) + tensor->name.len;
}

static gk_status write_record(gk_outfile *file, uint64_t at, const gk_tensor *tensor, gk_error *err) {
    uint32_t words[] = {tensor->rank, tensor->name.len, tensor->type->id, tensor->dim[0], tensor->dim[1]};
    size_t size = record_bytes(tensor) - tensor->name.len;
    GK_TRY(gk_outfile_write(file, at, words, size, err));
    return gk_outfile_write(file, at + size, tensor->name.ptr, tensor->name.len, err);
}

static gk_status write_file(ggjt *out, const char *path, const gk_writing *options, gk_error *err) {
    const gk_plan *plan = out->plan;
    uint64_t end = out->head.len;
    for (size_t i = 0; i < plan->tensor_count; i++) {
        out->offsets[i] = gk_align_up(end + record_bytes(&plan->tensors[i]), GK_LEGACY_ALIGNMENT);
        end = out->offsets[i] + gk_tensor_bytes(&plan->tensors[i]);
    }
    gk_output output = gk_output_for(path, GK_KIND_LEGACY, plan, options);
    GK_TRY(gk_outfile_create(&output, end, &out->file, err));
    GK_TRY(gk_outfile_write(out->file, 0, out->head.data, out->head.len, err));
    for (size_t i = 0; i < plan->tensor_count; i++) {
        uint64_t at = i ? out->offsets[i - 1] + gk_tensor_bytes(&plan->tensors[i - 1]) : out->head.len;
        GK_TRY(write_record(out->file, at, &plan->tensors[i], err));
    }
    gk_plan_enforce_checksums(plan);
    GK_TRY(gk_tensors_write(out->file, plan, 0, plan->tensor_count, out->offsets, options, NULL, err));
    GK_TRY(gk_plan_check_inputs(plan, &options->progress, err));
    return gk_outfile_commit(out->file, err);
}

gk_status gk_ggjt_write(const gk_plan *plan, const gk_ggjt_header *header, const gk_str *tokens, const float *scores,
                        const char *path, const gk_writing *options, gk_error *err) {
    ggjt out = {.plan = plan, .offsets = calloc(plan->tensor_count + 1, sizeof(uint64_t))};
    put_u32(&out.head, GK_MAGIC_GGJT);
    put_u32(&out.head, 3);
    gk_buf_append(&out.head, header, sizeof *header);
    for (size_t i = 0; i < header->n_vocab; i++) {
        put_u32(&out.head, tokens[i].len);
        gk_buf_append(&out.head, tokens[i].ptr, tokens[i].len);
        gk_buf_append(&out.head, &scores[i], sizeof(float));
    }
    gk_status status = out.offsets && !out.head.failed ? write_file(&out, path, options, err) : gk_fail_memory(err);
    gk_outfile_close(out.file);
    gk_buf_free(&out.head);
    free(out.offsets);
    return status;
}
