/* What torch.save writes: a pickled dictionary of tensors, each a strided view of a storage. Since PyTorch 1.6 the
 * pickle and the storages are members of a zip; before, they followed one another in the file. */
#include "base/checksum.h"
#include "convert/pickle.h"
#include "convert/weights.h"
#include "convert/zip.h"
#include "format/limits.h"

typedef struct archive {
    gk_plan *plan;
    const gk_source *source;
    gk_arena scratch;
    gk_strmap keys; /* From a storage's key to its place in `storages`. */
    gk_member *storages;
    gk_pickle ids; /* Each is ("storage", type, key, device, elements). */
} archive;

enum { ID_TYPE = 1, ID_KEY = 2, ID_VIEW = 5 };

static bool allow(gk_str module, gk_str name) {
    static const char *const globals[][2] = {
        {"torch._utils", "_rebuild_tensor_v2"},
        {"torch._utils", "_rebuild_parameter"},
        {"torch._utils", "_rebuild_parameter_with_state"},
        {"torch._tensor", "_rebuild_from_type_v2"},
        {"torch.nn.parameter", "Parameter"},
        {"torch", "Tensor"},
        {"torch", "Size"},
        {"torch", "device"},
    };
    for (size_t i = 0; i < GK_COUNT(globals); i++)
        if (gk_str_is(module, globals[i][0]) && gk_str_is(name, globals[i][1]))
            return true;
    return gk_str_is(module, "torch") && gk_weight_type(name);
}

static gk_status unpickle(archive *a, gk_cursor *cursor, const gk_pickle **out, gk_error *err) {
    return gk_pickle_read(&a->scratch, cursor, allow, &a->ids, out, err);
}

/* ---- The two containers */

static gk_status open_zip(archive *a, const gk_pickle **root, gk_error *err) {
    size_t count;
    gk_cursor pickle = {0};
    GK_TRY(gk_zip_list(&a->plan->arena, a->source, &a->storages, &count, err));
    for (size_t i = 0; i < count; i++) {
        const gk_member *member = &a->storages[i];
        gk_cursor content = {.data = member->source->data + member->offset, .size = member->size};
        const char *slash = memchr(member->name.ptr, '/', member->name.len); /* All lie in one folder, of any name. */
        gk_str name =
            slash ? (gk_str){slash + 1, (size_t)(member->name.ptr + member->name.len - slash - 1)} : member->name;
        if (gk_str_is(name, "data.pkl") || gk_str_is(name, "byteorder"))
            gk_checksums_touch(member->source, member->offset, member->size);
        if (gk_str_is(name, "data.pkl"))
            pickle = content;
        else if (gk_str_is(name, "byteorder") && gk_str_is(gk_cursor_str(&content, 3), "big"))
            return gk_fail(err, GK_ERR_UNSUPPORTED, "it is big-endian; use a safetensors copy of the model");
        else if (gk_str_starts(name, "data/") &&
                 !gk_strmap_put(&a->keys, (gk_str){name.ptr + 5, name.len - 5}, (int32_t)i))
            return gk_fail_memory(err);
    }
    if (!pickle.data)
        return gk_fail(err, GK_ERR_FORMAT, "it is a zip archive without a data.pkl; unpack it and name the folder");
    if (pickle.size > GK_MAX_PICKLE_BYTES)
        return gk_fail(err, GK_ERR_LIMIT, "its pickle is past the limit of %d bytes", GK_MAX_PICKLE_BYTES);
    GK_TRY(gk_checksums_settle(a->source, NULL, err));
    return unpickle(a, &pickle, root, err);
}

/* Five pickles (magic, version, platform, content, storage keys), then each storage after its element count. */
static gk_status open_sequence(archive *a, const gk_pickle **root, gk_error *err) {
    gk_cursor cursor = gk_source_cursor(a->source, 0);
    const gk_pickle *pickles[5];
    for (size_t i = 0; i < GK_COUNT(pickles); i++)
        GK_TRY(unpickle(a, &cursor, &pickles[i], err));
    *root = pickles[3];
    if (!(a->storages = GK_NEW(&a->scratch, gk_member, a->ids.count)))
        return gk_fail_memory(err);
    for (size_t i = 0; i < a->ids.count; i++)
        if (!gk_strmap_put(&a->keys, gk_pickle_item(a->ids.items[i], ID_KEY)->text, (int32_t)i))
            return gk_fail_memory(err);

    for (size_t i = 0; i < pickles[4]->count; i++) {
        int32_t at = gk_strmap_get(&a->keys, pickles[4]->items[i]->text);
        const gk_type *type = at < 0 ? NULL : gk_weight_type(gk_pickle_item(a->ids.items[at], ID_TYPE)->text);
        uint64_t elements = gk_cursor_uint(&cursor, 8);
        if (!type || elements > gk_cursor_left(&cursor) / type->block_bytes)
            return gk_fail(err, GK_ERR_FORMAT, "its storages are damaged or cut off; download it again");
        a->storages[at] = (gk_member){.source = a->source, .offset = cursor.at, .size = elements * type->block_bytes};
        gk_cursor_take(&cursor, a->storages[at].size);
    }
    return GK_OK;
}

/* ---- Tensors */

/* In elements, innermost first. */
typedef struct strides {
    int64_t stride[4];
} strides;

static gk_status read_strided(const gk_tensor *tensor, int64_t row, int64_t count, void *dst, gk_error *err) {
    const gk_wrapped *wrapped = tensor->state;
    const int64_t *stride = ((const strides *)wrapped->extra)->stride, *dim = tensor->dim;
    const gk_source *source = wrapped->inner.source;
    size_t size = tensor->type->block_bytes, row_bytes = gk_tensor_row_bytes(tensor);
    for (char *out = dst; count > 0; count--, row++, out += row_bytes) {
        int64_t first =
            row % dim[1] * stride[1] + row / dim[1] % dim[2] * stride[2] + row / dim[1] / dim[2] * stride[3];
        uint64_t offset = wrapped->inner.offset + (uint64_t)first * size;
        if (stride[0] == 1) {
            GK_TRY(gk_source_read(source, offset, row_bytes, out, err));
            continue;
        }
        gk_checksums_touch(source, offset, size); /* The whole storage is one range. */
        for (int64_t i = 0; i < dim[0]; i++)
            memcpy(out + i * size, source->data + offset + i * stride[0] * size, size);
    }
    gk_source_drop_pages(source);
    return GK_OK;
}

static gk_status apply_strides(gk_arena *arena, gk_tensor *tensor, const strides *view, gk_error *err) {
    int64_t *dim = tensor->dim, packed = 1;
    bool contiguous = true;
    for (int i = 0; i < tensor->rank; packed *= dim[i++])
        contiguous &= dim[i] == 1 || view->stride[i] == packed;
    if (contiguous)
        return GK_OK;
    if (tensor->rank == 2 && view->stride[1] == 1 && view->stride[0] == dim[1]) {
        dim[1] = dim[0];
        dim[0] = view->stride[0];
        return gk_tensor_transpose(arena, tensor, err);
    }
    return gk_tensor_wrap(arena, tensor, read_strided, view, sizeof *view, err);
}

static int64_t index_at(const gk_pickle *list, size_t index) {
    const gk_pickle *item = gk_pickle_item(list, index);
    return item->kind == GK_PICKLE_INT ? item->number : -1;
}

/* Whether a view from element `first` stays within a storage of `elements`, and is no larger than it. */
static bool view_fits(const gk_tensor *tensor, const strides *view, int64_t first, int64_t elements) {
    int64_t room = elements - 1 - GK_MAX(first, 0);
    for (int i = 0; i < tensor->rank && room >= 0; i++) {
        int64_t last = GK_MAX(tensor->dim[i] - 1, 0);
        if (last && (view->stride[i] < 0 || view->stride[i] > room / last))
            return false;
        room -= last * view->stride[i];
    }
    return first >= 0 && room >= 0 && gk_tensor_elements(tensor) <= elements;
}

/* `call` holds the arguments of _rebuild_tensor_v2: storage, first element, sizes, strides, two for training, flags. */
static gk_status add_tensor(archive *a, gk_str name, const gk_pickle *call, gk_error *err) {
    const gk_pickle *id = gk_pickle_item(call, 0), *shape = gk_pickle_item(call, 2);
    gk_tensor tensor = {.name = gk_arena_str(&a->plan->arena, name),
                        .type = gk_weight_type(gk_pickle_item(id, ID_TYPE)->text)};
    if (gk_pickle_item(call, 6)->count || gk_pickle_item(id, ID_VIEW)->count)
        return gk_fail(err, GK_ERR_UNSUPPORTED, "tensor %s is a negated or nested view; save a clone() of it",
                       tensor.name.ptr);
    int32_t at = gk_strmap_get(&a->keys, gk_pickle_item(id, ID_KEY)->text);
    int64_t first = index_at(call, 1), sizes[GK_MAX_WEIGHT_RANK];
    strides view = {0};
    for (size_t i = 0; i < GK_MIN(shape->count, GK_COUNT(sizes)); i++) {
        sizes[i] = index_at(shape, i);
        if (i < GK_COUNT(view.stride))
            view.stride[i] = index_at(gk_pickle_item(call, 3), shape->count - 1 - i);
    }
    /* A fifth axis becomes part of the fourth, so it must continue that. */
    bool folds = shape->count != GK_MAX_WEIGHT_RANK ||
                 (uint64_t)index_at(gk_pickle_item(call, 3), 0) == (uint64_t)view.stride[3] * (uint64_t)sizes[1];
    if (!tensor.type || !folds || at < 0 || !gk_weight_shape(&tensor, sizes, shape->count) ||
        !view_fits(&tensor, &view, first, (int64_t)(a->storages[at].size / tensor.type->block_bytes)))
        return gk_fail(err, GK_ERR_FORMAT, "tensor %s does not lie within a storage; download it again",
                       tensor.name.ptr);
    tensor.source = a->storages[at].source;
    tensor.offset = a->storages[at].offset + (uint64_t)first * tensor.type->block_bytes;
    GK_TRY(apply_strides(&a->plan->arena, &tensor, &view, err));
    return gk_plan_add(a->plan, &tensor, err);
}

/* Training checkpoints keep the weights one level down. */
static const gk_pickle *state_dict(const gk_pickle *root) {
    for (size_t i = 0; i + 1 < root->count; i += 2)
        if (gk_str_is(root->items[i]->text, "state_dict") || gk_str_is(root->items[i]->text, "model"))
            return root->items[i + 1];
    return root;
}

/* Parameters, and tensors that have attributes, wrap the call that rebuilds the tensor. NULL for what is no tensor. */
static const gk_pickle *tensor_arguments(const gk_pickle *value) {
    if (value->kind == GK_PICKLE_CALL && gk_str_starts(value->text, "_rebuild_parameter"))
        value = gk_pickle_item(value, 0);
    if (value->kind != GK_PICKLE_CALL)
        return NULL;
    if (gk_str_is(value->text, "_rebuild_from_type_v2")) /* (function, type, arguments, attributes) */
        return gk_str_is(gk_pickle_item(value, 0)->text, "_rebuild_tensor_v2") ? gk_pickle_item(value, 2) : NULL;
    return gk_str_is(value->text, "_rebuild_tensor_v2") ? value : NULL;
}

static gk_status read_tensors(archive *a, gk_error *err) {
    const gk_pickle *root;
    GK_TRY(a->source->data[0] == 'P' ? open_zip(a, &root, err) : open_sequence(a, &root, err));
    const gk_pickle *dict = state_dict(root);
    if (dict->kind != GK_PICKLE_DICT)
        return gk_fail(err, GK_ERR_FORMAT, "it holds no dictionary of tensors; save the model's state_dict()");
    for (size_t i = 0; i + 1 < dict->count; i += 2) {
        const gk_pickle *arguments = tensor_arguments(dict->items[i + 1]);
        if (arguments)
            GK_TRY(add_tensor(a, dict->items[i]->text, arguments, err));
    }
    return GK_OK;
}

gk_status gk_torch_read(gk_plan *plan, const gk_source *source, gk_error *err) {
    archive a = {.plan = plan, .source = source};
    gk_status status = read_tensors(&a, err);
    gk_strmap_free(&a.keys);
    gk_arena_free(&a.scratch);
    if (status == GK_OK || !err)
        return status;
    return gk_fail(err, status, "%s: %s", source->path, gk_error_cause(err, source->path));
}
