/* Writing and saving a gk_file. */
#include "format/edit.h"
#include "format/gguf.h"
#include "format/journal.h"
#include "format/legacy/legacy.h"
#include "format/legacy/retired.h"
#include "model/export.h"

static const gk_value *array_of(const gk_file *file, const char *key, gk_value_type type, size_t count) {
    const gk_value *value = gk_meta_get(&file->meta, key);
    return value && value->type == GK_ARRAY && value->array.type == type && value->array.count == count ? value : NULL;
}

/* From the keys that gk_file_open_stored gives for GGJT. */
static gk_status write_stored_ggjt(const gk_file *file, const char *path, const gk_writing *options, gk_error *err) {
    gk_ggjt_header header;
    const struct {
        const char *key;
        uint32_t *field;
    } fields[] = {{"n_vocab", &header.n_vocab}, {"n_embd", &header.n_embd},   {"n_mult", &header.n_mult},
                  {"n_head", &header.n_head},   {"n_layer", &header.n_layer}, {"n_rot", &header.n_rot},
                  {"ftype", &header.ftype}};
    bool whole = file->meta.count == GK_COUNT(fields) + 2;
    for (size_t i = 0; i < GK_COUNT(fields); i++) {
        int64_t value = gk_meta_int(&file->meta, fields[i].key, -1);
        whole &= value >= 0 && value <= UINT32_MAX;
        *fields[i].field = (uint32_t)value;
    }
    const gk_value *tokens = array_of(file, "tokens", GK_STRING, header.n_vocab),
                   *scores = array_of(file, "scores", GK_F32, header.n_vocab);
    if (!whole || !tokens || !scores)
        return gk_fail(err, GK_ERR_UNSUPPORTED,
                       "%s: GGJT holds a llama model, or else just the keys n_vocab, n_embd, n_mult, n_head, n_layer, "
                       "n_rot, ftype, tokens and scores; write it as GGUF",
                       file->path);
    for (const gk_tensor *tensor = file->tensors; tensor < file->tensors + file->tensor_count; tensor++)
        if (tensor->rank > 2 || GK_MAX(tensor->dim[0], tensor->dim[1]) > INT32_MAX ||
            gk_type_of_generation(tensor->type->id, 3) != tensor->type)
            return gk_fail(err, GK_ERR_UNSUPPORTED,
                           "%s: tensor %.*s is %s %s, which GGJT v3 cannot hold; write it as GGUF", file->path,
                           GK_STR_ARG(tensor->name), tensor->type->name, gk_tensor_shape(tensor).text);
    return gk_ggjt_write(file, &header, tokens->array.items, scores->array.items, path, options, err);
}

gk_status gk_file_write(gk_file *file, const char *path, const gk_write_options *options, gk_error *err) {
    GK_REQUIRE(path);
    static const gk_write_options defaults;
    options = options ? options : &defaults;
    gk_writing writing = {.threads = options->threads,
                          .overwrite = options->overwrite ? GK_OVERWRITE_NAMED : GK_OVERWRITE_NEVER,
                          .keep_non_finite = options->keep_non_finite,
                          .plain = options->plain,
                          .split_max_bytes = options->split_max_bytes,
                          .split_max_tensors = options->split_max_tensors,
                          .progress = options->progress};
    bool is_model = gk_meta_get(&file->meta, "general.architecture"),
         is_split = writing.split_max_bytes || writing.split_max_tensors;
    GK_TRY(gk_arena_check(&file->arena, err));
    GK_TRY(gk_gguf_require_little_endian(file, err));
    if (options->container == GK_CONTAINER_GGJT && !is_split)
        return is_model ? gk_export_ggjt(file, path, &writing, err) : write_stored_ggjt(file, path, &writing, err);
    if (options->container != GK_CONTAINER_GGUF)
        return gk_fail(err, GK_ERR_ARGUMENT, "%s: the containers are GGUF, whole or split, and GGJT, whole; choose one",
                       path);
    if (!is_model && *file->origin.container && strcmp(file->origin.container, "gguf") != 0)
        return gk_fail(err, GK_ERR_ARGUMENT, "%s: as stored, it is no GGUF model; open it as canonical", file->path);
    return gk_gguf_write(file, path, &writing, err);
}

static void swap_contents(gk_file *a, gk_file *b) {
    gk_file held = *a;
    *a = *b;
    *b = held;
    a->meta.arena = &a->arena;
    b->meta.arena = &b->arena;
}

gk_status gk_file_save(gk_file *file, const gk_progress *progress, gk_error *err) {
    GK_TRY(gk_require_own_tensors(file, err));
    gk_file *other;
    GK_TRY(gk_plan_create(file->path, &other, err));
    gk_status status = gk_edit_save(file, progress ? *progress : (gk_progress){0}, err);
    /* The old header may be gone from under the values, and its lock must go before another can be taken. */
    swap_contents(file, other);
    gk_plan_free(other);
    gk_status opened = gk_file_open(file->path, &other, status == GK_OK ? err : NULL);
    if (opened == GK_OK) {
        swap_contents(file, other);
        gk_plan_free(other);
    }
    return status == GK_OK ? opened : status;
}
