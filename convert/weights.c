/* Finding a checkpoint's weight files: a single one, the shards of an index, or Meta's numbered shards. */
#include "convert/weights.h"

#include <stdio.h>

#include "convert/family.h"
#include "convert/json.h"
#include "format/sniff.h"

const char *const gk_weight_files[] = {"model.safetensors", "model.safetensors.index.json", "pytorch_model.bin",
                                       "pytorch_model.bin.index.json", NULL};

const gk_type *gk_weight_type(gk_str name) {
#define OPAQUE(label, bytes)                                                                                           \
    { .id = GK_TYPE_ID_END, .name = (label), .block_len = 1, .block_bytes = (bytes) }
    static const struct {
        const char *storage;
        gk_type type;
    } types[] = {
        {"FloatStorage", {GK_TYPE_F32, "F32"}},
        {"HalfStorage", {GK_TYPE_F16, "F16"}},
        {"BFloat16Storage", {GK_TYPE_BF16, "BF16"}},
        {"DoubleStorage", OPAQUE("F64", 8)},
        {"ComplexFloatStorage", OPAQUE("C64", 8)},
        {"LongStorage", OPAQUE("I64", 8)},
        {"IntStorage", OPAQUE("I32", 4)},
        {"ShortStorage", OPAQUE("I16", 2)},
        {"Float8_e4m3fnStorage", OPAQUE("F8_E4M3", 1)},
        {"CharStorage", OPAQUE("I8", 1)},
        {"ByteStorage", OPAQUE("U8", 1)},
        {"BoolStorage", OPAQUE("BOOL", 1)},
    };
    for (size_t i = 0; i < GK_COUNT(types); i++)
        if (gk_str_is(name, types[i].storage) || gk_str_is(name, types[i].type.name))
            return types[i].type.block_len ? &types[i].type : gk_type_by_id(types[i].type.id);
    return NULL;
}

bool gk_weight_shape(gk_tensor *tensor, const int64_t *sizes, size_t rank) {
    if (rank > GK_MAX_WEIGHT_RANK)
        return false;
    tensor->rank = GK_MAX((int)GK_MIN(rank, GK_COUNT(tensor->dim)), 1);
    for (size_t i = 0; i < GK_COUNT(tensor->dim); i++)
        tensor->dim[i] = i < rank ? sizes[rank - 1 - i] : 1;
    for (size_t i = 0; i + GK_COUNT(tensor->dim) < rank; i++) {
        if (sizes[i] < 0 || sizes[i] > INT32_MAX || tensor->dim[3] < 0 || tensor->dim[3] > INT32_MAX)
            return false;
        tensor->dim[3] *= sizes[i];
    }
    return gk_tensor_shape_is_valid(tensor);
}

static void expect_shards(gk_plan *plan, gk_weight_shards *shards, size_t count) {
    *shards = (gk_weight_shards){.ends = GK_NEW(&plan->arena, size_t, count),
                                 .paths = GK_NEW(&plan->arena, const char *, count)};
}

static gk_status read_shard(gk_plan *plan, const char *path, gk_weight_shards *shards, gk_error *err) {
    const gk_source *source;
    GK_TRY(gk_arena_check(&plan->arena, err));
    if (!gk_path_exists(path))
        return gk_fail(err, GK_ERR_IO, "%s: this shard is missing; download it into the same folder", path);
    GK_TRY(gk_plan_open_source(plan, path, &source, err));
    gk_file_kind kind = gk_sniff(source);
    if (kind != GK_KIND_SAFETENSORS && kind != GK_KIND_PYTORCH)
        return gk_fail_wrong_file(err, source, "a safetensors or PyTorch file");
    plan->origin.container = kind == GK_KIND_PYTORCH ? "pytorch" : "safetensors";
    plan->origin.parts++;
    plan->origin.bytes += source->size;
    GK_TRY(kind == GK_KIND_PYTORCH ? gk_torch_read(plan, source, err) : gk_safetensors_read(plan, source, err));
    gk_source_drop_pages(source);
    shards->paths[shards->count] = source->path;
    shards->ends[shards->count++] = plan->tensor_count;
    return GK_OK;
}

/* Only the name is judged: the file may be a link to anywhere, as every file in the Hugging Face cache is. */
static bool is_plain_name(gk_str name) {
    return name.len > 0 && name.ptr[0] != '.' && strcspn(name.ptr, "/\\") == name.len;
}

static gk_status list_shards(gk_plan *plan, const char *path, json_object *map, gk_strmap *seen, const char ***out,
                             gk_error *err) {
    if (!json_object_is_type(map, json_type_object))
        return gk_fail(err, GK_ERR_FORMAT, "%s: it has no weight_map; download it again", path);
    const char **names = *out = GK_NEW(&plan->arena, const char *, gk_json_size(map) + 1);
    if (!names)
        return gk_fail_memory(err);
    for (gk_json_member m = gk_json_members(map); gk_json_next(&m);) {
        gk_str name = gk_json_str(m.value);
        if (!is_plain_name(name))
            return gk_fail(err, GK_ERR_FORMAT,
                           "%s: the shard \"%.*s\" is not a plain file name, and could lie outside the folder; "
                           "do not trust this checkpoint",
                           path, GK_STR_ARG(name));
        if (gk_strmap_get(seen, name) < 0)
            *names++ = gk_arena_str(&plan->arena, name).ptr;
        if (!gk_strmap_put(seen, name, 0))
            return gk_fail_memory(err);
    }
    return gk_arena_check(&plan->arena, err);
}

/* *map lasts as long as `scratch`. */
static gk_status load_index(gk_plan *plan, gk_arena *scratch, const char *path, json_object **map, const char ***names,
                            gk_error *err) {
    gk_strmap seen = {0};
    GK_TRY(gk_json_load(plan, scratch, path, map, err));
    *map = gk_json_get(*map, "weight_map");
    gk_status status = list_shards(plan, path, *map, &seen, names, err);
    gk_strmap_free(&seen);
    return status;
}

gk_status gk_weights_index(gk_plan *plan, const char *path, const char ***names, gk_error *err) {
    gk_arena scratch = {0};
    json_object *map;
    gk_status status = load_index(plan, &scratch, path, &map, names, err);
    gk_arena_free(&scratch);
    return status;
}

/* The tensors of `shard` start at `first`. */
static gk_status check_places(const gk_plan *plan, size_t first, const char *shard, const char *index, json_object *map,
                              gk_error *err) {
    for (const gk_tensor *tensor = plan->tensors + first; tensor < plan->tensors + plan->tensor_count; tensor++) {
        gk_str place = gk_json_str(json_object_object_get(map, tensor->name.ptr));
        if (!gk_str_is(place, gk_path_name(shard)) && !gk_naming_is_buffer(tensor->name))
            return gk_fail(err, GK_ERR_FORMAT,
                           "%s: it holds tensor %.*s, which %s puts in %.200s; it is another shard or another "
                           "model's, so download it again",
                           shard, GK_STR_ARG(tensor->name), gk_path_name(index), place.len ? place.ptr : "no shard");
    }
    return GK_OK;
}

static gk_status check_all_found(const gk_plan *plan, const char *folder, const char *index, json_object *map,
                                 gk_error *err) {
    gk_strmap found = {0};
    gk_status status = gk_strmap_reserve(&found, plan->tensor_count) ? GK_OK : gk_fail_memory(err);
    for (size_t i = 0; status == GK_OK && i < plan->tensor_count; i++)
        gk_strmap_put(&found, plan->tensors[i].name, 0);
    for (gk_json_member m = gk_json_members(map); status == GK_OK && gk_json_next(&m);)
        if (gk_strmap_get(&found, gk_cstr(m.key)) < 0 && !gk_naming_is_buffer(gk_cstr(m.key)))
            status =
                gk_fail(err, GK_ERR_FORMAT, "%s: %.200s lacks tensor %.200s, which %s puts there; download it again",
                        folder, gk_json_str(m.value).ptr, m.key, gk_path_name(index));
    gk_strmap_free(&found);
    return status;
}

static gk_status read_index(gk_plan *plan, gk_arena *scratch, const char *folder, const char *path,
                            gk_weight_shards *shards, gk_error *err) {
    json_object *map;
    const char **names;
    GK_TRY(load_index(plan, scratch, path, &map, &names, err));
    expect_shards(plan, shards, gk_json_size(map));
    for (; *names; names++) {
        size_t first = plan->tensor_count;
        const char *shard = gk_path_join(&plan->arena, folder, *names);
        GK_TRY(read_shard(plan, shard, shards, err));
        GK_TRY(check_places(plan, first, shard, path, map, err));
    }
    return check_all_found(plan, folder, path, map, err);
}

static gk_status read_file_or_index(gk_plan *plan, const char *folder, const char *path, gk_weight_shards *shards,
                                    gk_error *err) {
    if (!gk_str_ends(gk_cstr(path), ".json")) {
        expect_shards(plan, shards, 1);
        return read_shard(plan, path, shards, err);
    }
    gk_arena scratch = {0};
    gk_status status = read_index(plan, &scratch, folder, path, shards, err);
    gk_arena_free(&scratch);
    return status;
}

static const char *meta_shard(gk_arena *arena, const char *folder, int number) {
    return gk_path_join(arena, folder, gk_arena_printf(arena, GK_META_SHARD, number).ptr);
}

static gk_status read_meta_shards(gk_plan *plan, const char *folder, gk_weight_shards *shards, gk_error *err) {
    int last = GK_MAX_META_SHARDS - 1;
    while (last > 0 && !gk_path_exists(meta_shard(&plan->arena, folder, last)))
        last--;
    expect_shards(plan, shards, (size_t)last + 1);
    shards->sliced = true;
    for (int i = 0; i <= last; i++)
        GK_TRY(read_shard(plan, meta_shard(&plan->arena, folder, i), shards, err));
    return GK_OK;
}

const char *gk_weights_find(gk_arena *arena, const char *folder) {
    const char *const *name = gk_weight_files;
    while (*name && !gk_path_exists(gk_path_join(arena, folder, *name)))
        name++;
    return *name;
}

static gk_status check_configured(json_object *value, const char *config, gk_error *err) {
    gk_str name = gk_json_str(value);
    if ((gk_str_ends(name, ".safetensors") || gk_str_ends(name, ".safetensors.index.json")) &&
        strlen(name.ptr) == name.len && name.ptr[0] != '/' && !gk_str_starts(name, "../") && !strstr(name.ptr, "/../"))
        return GK_OK;
    return gk_fail(err, GK_ERR_FORMAT,
                   "%s: transformers_weights must name a safetensors file or index within the folder; correct it",
                   config);
}

gk_status gk_weights_configured(gk_plan *plan, const char *folder, const char **name, gk_error *err) {
    gk_arena scratch = {0};
    json_object *root;
    const char *config = gk_path_join(&plan->arena, folder, "config.json");
    gk_status status = gk_json_load(plan, &scratch, config, &root, err);
    json_object *value = status == GK_OK ? gk_json_get(root, "transformers_weights") : NULL;
    *name = NULL;
    if (value && (status = check_configured(value, config, err)) == GK_OK) {
        *name = gk_arena_str(&plan->arena, gk_json_str(value)).ptr;
        while (gk_str_starts(gk_cstr(*name), "./"))
            *name += 2;
    }
    gk_arena_free(&scratch);
    return status;
}

bool gk_weights_named(const char *file) {
    return file && (!gk_str_ends(gk_cstr(file), ".json") || gk_str_ends(gk_cstr(file), ".index.json"));
}

bool gk_weights_are_metas(gk_arena *arena, const char *folder, const char *file) {
    if (gk_weights_named(file))
        return gk_str_starts(gk_cstr(gk_path_name(file)), "consolidated.");
    return !gk_weights_find(arena, folder) && (gk_path_exists(gk_path_join(arena, folder, GK_META_SINGLE)) ||
                                               gk_path_exists(meta_shard(arena, folder, 0)));
}

/* NAME-00001-of-00002.EXT is listed in NAME.EXT.index.json. NULL if `file` is no such shard. */
static const char *index_of_shard(gk_arena *arena, const char *file) {
    for (const char *at = gk_path_name(file); *at; at++) {
        int end = 0;
        sscanf(at, "-%*5[0-9]-of-%*5[0-9]%n", &end);
        if (end)
            return gk_arena_printf(arena, "%.*s%s.index.json", (int)(at - file), file, at + end).ptr;
    }
    return NULL;
}

static bool is_meta_shard(const char *file) {
    int end = 0;
    sscanf(gk_path_name(file), "consolidated.%*2[0-9].pth%n", &end);
    return end && !gk_path_name(file)[end];
}

static gk_status read_named_file(gk_plan *plan, const char *folder, const char *file, gk_weight_shards *shards,
                                 gk_error *err) {
    const char *index = index_of_shard(&plan->arena, file);
    GK_TRY(gk_arena_check(&plan->arena, err));
    if (index && !gk_path_exists(index))
        return gk_fail(err, GK_ERR_IO, "%s: this list of the shards is missing; download it into the same folder",
                       index);
    return read_file_or_index(plan, folder, index ? index : file, shards, err);
}

gk_status gk_weights_read(gk_plan *plan, const char *folder, const char *file, bool meta, gk_weight_shards *shards,
                          gk_error *err) {
    if (gk_weights_named(file))
        return meta && is_meta_shard(file) ? read_meta_shards(plan, folder, shards, err)
                                           : read_named_file(plan, folder, file, shards, err);
    if (meta && !gk_path_exists(gk_path_join(&plan->arena, folder, GK_META_SINGLE)))
        return read_meta_shards(plan, folder, shards, err);
    const char *name = meta ? GK_META_SINGLE : gk_weights_find(&plan->arena, folder);
    GK_TRY(gk_arena_check(&plan->arena, err));
    if (!name)
        return gk_fail(err, GK_ERR_IO,
                       "%s: it has no model.safetensors or pytorch_model.bin, nor the .index.json that lists their "
                       "shards; download them, or name the weights file itself",
                       folder);
    return read_file_or_index(plan, folder, gk_path_join(&plan->arena, folder, name), shards, err);
}
