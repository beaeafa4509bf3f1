/* Parsing a GGUF header. The metadata is walked twice: first without allocating, so that a file past any limit is
 * refused before memory goes on it, and then for real. */
#include <inttypes.h>

#include "format/gguf_header.h"
#include "format/limits.h"

typedef struct {
    gk_plan *plan;
    const gk_source *source;
    gk_cursor cursor; /* Ends at the metadata limit, if the file is longer. */
    unsigned width;   /* Bytes in a count or length. */
    bool checking;
    gk_str key; /* The key or tensor being read, for messages. */
    gk_error *err;
} parser;

#define fail_damaged(p, format, ...)                                                                                   \
    gk_fail((p)->err, GK_ERR_FORMAT, "%s: " format " (at byte %" PRIu64 "); the file is damaged, so get it again",     \
            (p)->source->path, __VA_ARGS__, (p)->cursor.at)

static gk_status fail_overrun(const parser *p) {
    if (p->cursor.size < p->source->size)
        return gk_fail(p->err, GK_ERR_LIMIT, "%s: its metadata is past the limit of 1 GiB; check that it is a model",
                       p->source->path);
    return gk_fail(p->err, GK_ERR_FORMAT,
                   "%s: it ends inside its header, after %" PRIu64
                   " bytes, so it is cut off or damaged; resume the download or get it again",
                   p->source->path, p->source->size);
}

/* Reads a count of things that take at least `least_bytes` each. */
static inline gk_status read_count(parser *p, const char *things, uint64_t limit, uint64_t least_bytes, size_t *out) {
    *out = p->width == 8 ? gk_cursor_uint(&p->cursor, 8) : gk_cursor_uint(&p->cursor, 4);
    if (*out > limit)
        return gk_fail(p->err, GK_ERR_LIMIT,
                       "%s: it claims %zu %s%s%.*s, past the limit of %" PRIu64
                       "; the file is probably damaged, so get it again",
                       p->source->path, *out, things, p->key.len ? " at " : "", GK_STR_ARG(p->key), limit);
    return p->cursor.overrun || *out * least_bytes > gk_cursor_left(&p->cursor) ? fail_overrun(p) : GK_OK;
}

static inline gk_status read_string(parser *p, gk_str *out) {
    size_t len;
    GK_TRY(read_count(p, "bytes in a string", GK_MAX_STRING_BYTES, 1, &len));
    *out = gk_cursor_str(&p->cursor, len);
    if (p->plan->origin.nul_strings && out->len > 0 && out->ptr[out->len - 1] == '\0')
        out->len--;
    return GK_OK;
}

/* A vocabulary is most of a header, so sound strings in today's form take a short cut. `items` may be NULL. */
static gk_status read_strings(parser *p, gk_str *items, size_t count) {
    size_t i = 0;
    if (p->width == 8 && !p->cursor.big_endian && !p->plan->origin.nul_strings) {
        const uint8_t *at = p->cursor.data + p->cursor.at, *end = p->cursor.data + p->cursor.size;
        for (uint64_t len; i < count && end - at >= 8; i++, at += 8 + len) {
            memcpy(&len, at, 8);
            if (len > GK_MAX_STRING_BYTES || len > (uint64_t)(end - at - 8))
                break;
            if (items)
                items[i] = (gk_str){(const char *)at + 8, len};
        }
        p->cursor.at = (uint64_t)(at - p->cursor.data);
    }
    for (gk_str unkept; i < count; i++)
        GK_TRY(read_string(p, items ? &items[i] : &unkept));
    return GK_OK;
}

static gk_status read_value_type(parser *p, gk_value_type *out) {
    uint32_t type = gk_cursor_u32(&p->cursor);
    if (type >= GK_VALUE_TYPE_END)
        return fail_damaged(p, "key %.*s has the unknown value type %u", GK_STR_ARG(p->key), type);
    *out = (gk_value_type)type;
    return GK_OK;
}

static gk_status read_value(parser *p, gk_value_type type, int depth, gk_value *out);

static void read_numbers(parser *p, char *items, size_t count, unsigned size) {
    if (items && p->cursor.big_endian) {
        for (size_t i = 0; i < count; i++) {
            uint64_t bits = gk_cursor_uint(&p->cursor, size);
            memcpy(items + i * size, &bits, size);
        }
        return;
    }
    const uint8_t *bytes = gk_cursor_take(&p->cursor, count * size);
    if (items && bytes)
        memcpy(items, bytes, count * size);
}

static gk_status read_array(parser *p, int depth, gk_value *out) {
    if (depth >= GK_MAX_ARRAY_DEPTH)
        return gk_fail(p->err, GK_ERR_LIMIT, "%s: key %.*s nests arrays past the limit of %d; check that it is a model",
                       p->source->path, GK_STR_ARG(p->key), GK_MAX_ARRAY_DEPTH);
    gk_value_type type;
    size_t count;
    GK_TRY(read_value_type(p, &type));
    unsigned size = gk_value_type_size(type);
    bool tokens = gk_str_is(p->key, "tokenizer.ggml.tokens");
    GK_TRY(read_count(p, tokens ? "tokens" : "array elements", tokens ? GK_MAX_TOKENS : GK_MAX_ARRAY_ITEMS,
                      size ? size : p->width, &count));

    size_t item_size = size ? size : type == GK_STRING ? sizeof(gk_str) : sizeof(gk_value);
    void *items = p->checking ? NULL : gk_arena_alloc(&p->plan->arena, count, item_size);
    if (!p->checking && !items)
        return gk_fail_memory(p->err);
    *out = (gk_value){.type = GK_ARRAY, .array = {type, count, items}};
    gk_value unkept;
    if (size)
        read_numbers(p, items, count, size);
    else if (type == GK_STRING)
        GK_TRY(read_strings(p, items, count));
    else
        for (size_t i = 0; i < count; i++)
            GK_TRY(read_value(p, type, depth + 1, items ? (gk_value *)items + i : &unkept));
    return GK_OK;
}

static gk_status read_value(parser *p, gk_value_type type, int depth, gk_value *out) {
    out->type = type;
    if (type == GK_ARRAY)
        return read_array(p, depth, out);
    if (type == GK_STRING)
        return read_string(p, &out->s);
    *out = gk_value_from_bits(type, gk_cursor_uint(&p->cursor, gk_value_type_size(type)));
    return p->cursor.overrun ? fail_overrun(p) : GK_OK;
}

static gk_status read_entries(parser *p, size_t count) {
    for (size_t i = 0; i < count; i++) {
        gk_str key;
        gk_value_type type;
        gk_value value;
        p->key = gk_cstr("");
        GK_TRY(read_string(p, &key));
        if (i == 0 && key.len > 1 && key.ptr[key.len - 1] == '\0') {
            p->plan->origin.nul_strings = true;
            key.len--;
        }
        if (key.len == 0)
            return fail_damaged(p, "key %zu has no name", i);
        p->key = key;
        GK_TRY(read_value_type(p, &type));
        GK_TRY(read_value(p, type, 0, &value));
        if (p->checking)
            continue;
        if (gk_meta_find(&p->plan->meta, key))
            return fail_damaged(p, "key %.*s occurs twice", GK_STR_ARG(key));
        gk_meta_set(&p->plan->meta, key, value);
    }
    return gk_arena_check(&p->plan->arena, p->err);
}

static gk_status invent_type(parser *p, uint32_t id, gk_tensor *tensor) {
    gk_arena *arena = &p->plan->arena;
    gk_type *type = GK_NEW(arena, gk_type, 1);
    gk_str name = gk_arena_printf(arena, "type %u", id);
    GK_TRY(gk_arena_check(arena, p->err));
    *type = (gk_type){.id = id, .name = name.ptr, .block_len = (uint32_t)tensor->dim[0]};
    tensor->type = type;
    return GK_OK;
}

/* An invented type belongs to one tensor, which is taken to reach to the next. */
static void fit_invented_type(const parser *p, gk_tensor *tensor) {
    const gk_plan *plan = p->plan;
    uint64_t data_bytes = p->source->size - GK_MIN(plan->origin.data_offset, p->source->size);
    uint64_t end = tensor + 1 < plan->tensors + plan->tensor_count ? tensor[1].offset : data_bytes;
    uint64_t row_bytes = (end - GK_MIN(tensor->offset, end)) / (uint64_t)GK_MAX(gk_tensor_rows(tensor), 1);
    ((gk_type *)tensor->type)->block_bytes = (uint32_t)GK_MAX(GK_MIN(row_bytes, UINT32_MAX), 1);
}

static gk_status read_tensor(parser *p, const gk_gguf_options *options, gk_tensor *tensor) {
    *tensor = (gk_tensor){.dim = {1, 1, 1, 1}, .source = p->source};
    p->key = gk_cstr("");
    GK_TRY(read_string(p, &tensor->name));
    uint32_t rank = gk_cursor_u32(&p->cursor);
    if (rank > 4)
        return fail_damaged(p, "tensor %.*s claims %u dimensions", GK_STR_ARG(tensor->name), rank);
    tensor->rank = (int)rank;
    for (int i = 0; i < tensor->rank; i++)
        tensor->dim[i] = (int64_t)gk_cursor_uint(&p->cursor, p->width);
    uint32_t id = gk_cursor_u32(&p->cursor);
    tensor->offset = gk_cursor_uint(&p->cursor, 8);
    if (p->cursor.overrun)
        return fail_overrun(p);

    tensor->type = options->resolve_type ? options->resolve_type(id) : gk_type_by_id(id);
    if (!tensor->type && options->unknown_types && tensor->dim[0] > 0 && tensor->dim[0] <= UINT32_MAX)
        GK_TRY(invent_type(p, id, tensor));
    if (!tensor->type)
        return gk_fail(p->err, GK_ERR_UNSUPPORTED,
                       "%s: tensor %.*s has the unknown type %u; the file is damaged or comes from a newer or forked "
                       "ggml, so get it in a standard type",
                       p->source->path, GK_STR_ARG(tensor->name), id);
    if (id >= GK_TYPE_Q2_K && id <= GK_TYPE_Q6_K && tensor->dim[0] % 64 == 0 &&
        tensor->dim[0] % tensor->type->block_len) {
        if (options->found_small_k)
            *options->found_small_k = true;
        return gk_fail(p->err, GK_ERR_FORMAT, "%s: it has the old 64-weight K-quants; upgrade it first",
                       p->source->path);
    }
    if (!gk_tensor_shape_is_valid(tensor))
        return fail_damaged(p, "tensor %.*s cannot be %s with the shape %s", GK_STR_ARG(tensor->name),
                            tensor->type->name, gk_tensor_shape(tensor).text);
    if (tensor->offset > UINT64_C(1) << 60)
        return fail_damaged(p, "tensor %.*s has an impossible offset", GK_STR_ARG(tensor->name));
    return GK_OK;
}

static gk_status read_version(parser *p) {
    gk_origin *origin = &p->plan->origin;
    gk_cursor_take(&p->cursor, 4);
    uint32_t version = gk_cursor_u32(&p->cursor);
    if (p->cursor.overrun)
        return fail_overrun(p);
    origin->big_endian = p->cursor.big_endian = version != 0 && (version & 0xffff) == 0;
    origin->version = origin->big_endian ? __builtin_bswap32(version) : version;
    if (origin->version < 1 || origin->version > 3)
        return gk_fail(p->err, GK_ERR_UNSUPPORTED,
                       "%s: it claims GGUF version %u, and ggkit reads 1 to 3; update ggkit, or get the file again",
                       p->source->path, origin->version);
    p->width = origin->version == 1 ? 4 : 8;
    return GK_OK;
}

/* The format allows any alignment, not only a power of two. */
static uint64_t round_up(uint64_t value, uint64_t alignment) {
    return (value + alignment - 1) / alignment * alignment;
}

static gk_status place_data(parser *p) {
    gk_plan *plan = p->plan;
    const gk_value *stated = gk_meta_get(&plan->meta, "general.alignment");
    int64_t alignment = GK_GGUF_ALIGNMENT;
    if (stated && (!gk_value_int(stated, &alignment) || alignment < 1 || alignment > 1 << 30))
        return fail_damaged(p, "%s is not a usable number", "general.alignment");
    plan->origin.alignment = (uint64_t)alignment;
    plan->origin.header_bytes = p->cursor.at;
    plan->origin.data_offset = round_up(p->cursor.at, plan->origin.alignment);
    plan->origin.packed = true;
    uint64_t expected = 0;
    for (gk_tensor *tensor = plan->tensors; tensor < plan->tensors + plan->tensor_count; tensor++) {
        if (tensor->type->block_bytes == 0)
            fit_invented_type(p, tensor);
        plan->origin.packed &= tensor->offset == expected;
        expected = round_up(tensor->offset + gk_tensor_bytes(tensor), plan->origin.alignment);
        tensor->offset += plan->origin.data_offset;
    }
    return GK_OK;
}

gk_status gk_gguf_parse_header(gk_plan *plan, const gk_source *source, const gk_gguf_options *options, gk_error *err) {
    parser p = {.plan = plan,
                .source = source,
                .cursor = {.data = source->data, .size = GK_MIN(source->size, GK_MAX_METADATA_BYTES)},
                .err = err};
    plan->origin = (gk_origin){.container = "gguf", .parts = 1, .bytes = source->size};
    size_t tensor_count, key_count;
    GK_TRY(read_version(&p));
    GK_TRY(read_count(&p, "tensors", GK_MAX_TENSORS, 0, &tensor_count));
    GK_TRY(read_count(&p, "keys", GK_MAX_KEYS, 0, &key_count));

    parser check = p;
    check.checking = true;
    GK_TRY(read_entries(&check, key_count));
    GK_TRY(read_entries(&p, key_count));
    for (size_t i = 0; i < tensor_count; i++) {
        gk_tensor tensor;
        GK_TRY(read_tensor(&p, options, &tensor));
        GK_TRY(gk_plan_add(plan, &tensor, err));
    }
    return place_data(&p);
}
