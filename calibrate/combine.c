/* Sums, counts and products add up. First tokens and sensitivities are means, so they are weighted by the chunks and
 * the tokens behind them. */
#include "calibrate/combine.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "calibrate/calibrate.h"
#include "calibrate/sensitivity.h"
#include "model/roles.h"

typedef struct combiner {
    const gk_imatrix *const *parts;
    size_t count;
    bool small;
    uint32_t chunk_size;
    gk_imatrix *sum;
    gk_arena *arena; /* The sum's. */
} combiner;

static int64_t value_count(const gk_imatrix_entry *entry) {
    return entry->columns * entry->experts;
}

/* ---- Checks */

static int last_layer(const gk_imatrix *imatrix) {
    int layer, last = -1;
    for (size_t i = 0; i < imatrix->count; i++) {
        gk_tensor_kind(imatrix->entries[i].name, &layer);
        last = GK_MAX(last, layer);
    }
    return last;
}

gk_status gk_imatrix_check_model(const gk_imatrix *imatrix, const gk_plan *model, gk_error *err) {
    for (const gk_imatrix_entry *entry = imatrix->entries; entry < imatrix->entries + imatrix->count; entry++) {
        const gk_tensor *tensor = gk_plan_find(model, entry->name);
        if (!tensor && gk_str_is(entry->name, GK_OUTPUT_NAME))
            tensor = gk_plan_find(model, gk_cstr(GK_EMBEDDING_NAME));
        if (!tensor || tensor->dim[0] * tensor->dim[2] != value_count(entry))
            return gk_fail(err, GK_ERR_FORMAT, "%s: its entry for %.*s %s %s; calibrate this very model",
                           imatrix->file->path, GK_STR_ARG(entry->name),
                           tensor ? "does not have the size of that tensor in" : "names no tensor of", model->path);
    }
    return GK_OK;
}

/* The older form runs all experts together, so an entry of one matrix may match a stack. */
static bool same_shape(const gk_imatrix_entry *a, const gk_imatrix_entry *b) {
    const gk_imatrix_entry *fewer = a->experts < b->experts ? a : b;
    return value_count(a) == value_count(b) &&
           (a->experts == b->experts || (fewer->experts == 1 && !gk_has_products(fewer) && !fewer->first));
}

static gk_status check_pair(const gk_imatrix *a, const gk_imatrix *b, gk_error *err) {
    const char *path = b->file->path, *other = a->file->path;
    size_t shared = 0;
    for (const gk_imatrix_entry *entry = b->entries; entry < b->entries + b->count; entry++) {
        const gk_imatrix_entry *match = gk_imatrix_find(a, entry->name);
        shared += match != NULL;
        if (match && !same_shape(entry, match))
            return gk_fail(err, GK_ERR_FORMAT,
                           "%s: %.*s has %" PRId64 " x %" PRId64 " inputs, but %" PRId64 " x %" PRId64
                           " in %s; merge only files of one model",
                           path, GK_STR_ARG(entry->name), entry->columns, entry->experts, match->columns,
                           match->experts, other);
    }
    if (shared == 0)
        return gk_fail(err, GK_ERR_FORMAT, "%s: it has no entry in common with %s; merge only files of one model", path,
                       other);
    if (last_layer(a) != last_layer(b))
        return gk_fail(err, GK_ERR_FORMAT,
                       "%s: its last layer is blk.%d, but blk.%d in %s; merge only files of one model", path,
                       last_layer(b), last_layer(a), other);
    return GK_OK;
}

static gk_status check_bands(const gk_imatrix *const *parts, size_t count, int64_t *band, gk_error *err) {
    const gk_imatrix *banded = NULL;
    for (size_t i = 0; i < count; i++) {
        if (banded && parts[i]->band && parts[i]->band != banded->band)
            return gk_fail(err, GK_ERR_FORMAT,
                           "%s: its correlations are in bands of %d, but of %d in %s; collect one again with the "
                           "other's band",
                           parts[i]->file->path, (int)parts[i]->band, (int)banded->band, banded->file->path);
        banded = parts[i]->band ? parts[i] : banded;
    }
    *band = banded ? banded->band : 0;
    return GK_OK;
}

gk_status gk_imatrix_check_parts(const gk_imatrix *const *parts, size_t count, int64_t *band, gk_error *err) {
    for (size_t i = 1; i < count; i++)
        for (size_t earlier = 0; earlier < i; earlier++)
            GK_TRY(check_pair(parts[earlier], parts[i], err));
    return band ? check_bands(parts, count, band, err) : GK_OK;
}

/* ---- Entries */

static double chunks_of(const gk_imatrix *part) {
    return (double)GK_MIN(GK_MAX(gk_meta_int(&part->file->meta, "imatrix.chunk_count", 1), 1), UINT32_MAX);
}

/* The older form counts chunks where the newer counts tokens, and does not say how long they were. */
static float tokens_per_count(const combiner *c, const gk_imatrix *part) {
    return part->counts_chunks ? (float)c->chunk_size : 1;
}

static gk_status add_sums(const combiner *c, gk_imatrix_entry *total, gk_error *err) {
    float *sums = GK_NEW(c->arena, float, (size_t)value_count(total));
    float *counts = GK_NEW(c->arena, float, (size_t)total->experts);
    GK_TRY(gk_arena_check(c->arena, err));
    for (size_t p = 0; p < c->count; p++) {
        const gk_imatrix_entry *entry = gk_imatrix_find(c->parts[p], total->name);
        float scale = tokens_per_count(c, c->parts[p]);
        bool finite = true;
        for (int64_t i = 0; entry && i < value_count(total); i++)
            finite &= isfinite(sums[i] += entry->sums[i] * scale) != 0;
        for (int64_t i = 0; entry && i < total->experts; i++)
            finite &= isfinite(counts[i] += entry->counts[i % entry->experts] * scale) != 0;
        if (!finite)
            return gk_fail(err, GK_ERR_FORMAT, "%s: the entry for %.*s is too large to add; collect it again",
                           c->parts[p]->file->path, GK_STR_ARG(total->name));
    }
    total->sums = sums;
    total->counts = counts;
    return GK_OK;
}

static gk_status add_first(const combiner *c, gk_imatrix_entry *total, gk_error *err) {
    float *first = NULL;
    double chunks = 0;
    for (size_t p = 0; p < c->count; p++) {
        const gk_imatrix_entry *entry = gk_imatrix_find(c->parts[p], total->name);
        if (!entry || !entry->first)
            continue;
        if (!first && !(first = GK_NEW(c->arena, float, (size_t)total->columns)))
            return gk_fail_memory(err);
        chunks += chunks_of(c->parts[p]);
        float share = (float)(chunks_of(c->parts[p]) / chunks);
        for (int64_t i = 0; i < total->columns; i++)
            first[i] += (entry->first[i] - first[i]) * share;
    }
    total->first = first;
    return GK_OK;
}

/* A part without products adds only to the sums, which weakens the correlations by its share. */
static gk_status add_band(const combiner *c, const gk_imatrix_entry *total, int64_t first, void *dst, gk_error *err) {
    int64_t band = c->sum->band, width = GK_MIN(band, total->columns - first), count = gk_products_row(band, width);
    float *sum = calloc((size_t)count, sizeof *sum);
    bool failed = !sum;
    for (size_t p = 0; !failed && p < c->count; p++) {
        const gk_imatrix_entry *entry = gk_imatrix_find(c->parts[p], total->name);
        if (!entry || !gk_has_products(entry))
            continue;
        float *products = gk_band_products(entry, band, first);
        failed = !products;
        for (int64_t i = 0; products && i < count; i++)
            sum[i] += products[i];
        free(products);
    }
    if (!failed)
        gk_pack_band(sum, total->sums + first, width, dst);
    free(sum);
    return failed ? gk_fail_memory(err) : GK_OK;
}

static const void *products_in(const gk_imatrix *part, gk_str name) {
    const gk_imatrix_entry *entry = gk_imatrix_find(part, name);
    return entry ? gk_stored_products(entry) : NULL;
}

/* The correlations of an earlier weight, if that has the same products in every part. */
static const void *shared_correlations(const combiner *c, const gk_imatrix_entry *total) {
    for (size_t i = 0; i < c->sum->count; i++) {
        const gk_imatrix_entry *other = &c->sum->entries[i];
        size_t p = 0;
        while (p < c->count && products_in(c->parts[p], other->name) == products_in(c->parts[p], total->name))
            p++;
        if (p == c->count && other->columns == total->columns)
            return other->correlations;
    }
    return NULL;
}

static gk_status add_products(const combiner *c, gk_imatrix_entry *total, gk_error *err) {
    bool any = false;
    for (size_t p = 0; p < c->count; p++)
        any = any || products_in(c->parts[p], total->name);
    if (!any || (total->correlations = shared_correlations(c, total)))
        return GK_OK;
    int64_t band = c->sum->band;
    char *packed = GK_NEW(c->arena, char, gk_correlation_bytes(band, total->columns));
    GK_TRY(gk_arena_check(c->arena, err));
    for (int64_t first = 0; first < total->columns; first += band)
        GK_TRY(add_band(c, total, first, packed + gk_correlation_bytes(band, first), err));
    total->correlations = packed;
    return GK_OK;
}

static gk_status add_entry(const combiner *c, gk_str name, gk_error *err) {
    gk_imatrix_entry total = {.name = name};
    for (size_t p = 0; p < c->count; p++) {
        const gk_imatrix_entry *entry = gk_imatrix_find(c->parts[p], name);
        if (entry && entry->experts > total.experts)
            total = (gk_imatrix_entry){.name = name, .columns = entry->columns, .experts = entry->experts};
    }
    GK_TRY(add_sums(c, &total, err));
    if (!c->small) {
        GK_TRY(add_first(c, &total, err));
        GK_TRY(add_products(c, &total, err));
    }
    return gk_imatrix_add(c->sum, &total, err);
}

/* ---- Sensitivities */

static double sum_of_squares(const float *values, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += (double)values[i] * values[i];
    return sum;
}

/* A sketch prices errors by squares. So sketches add under the roots of their weights, and the result is scaled to
 * their mean square, which it would miss as far as the sketches are alike. */
static gk_status average(const combiner *c, const gk_tensor *like, float *mean, float *values, gk_error *err) {
    bool sketch = gk_is_sketch(like->name);
    int64_t count = gk_tensor_elements(like);
    double tokens = 0, squares = 0;
    for (size_t p = 0; p < c->count; p++) {
        const gk_tensor *part = gk_plan_find(c->parts[p]->file, like->name);
        if (!part)
            continue;
        if (!gk_tensor_same_shape(part, like))
            return gk_fail(err, GK_ERR_FORMAT, "%s: %.*s is %s, but %s in another; merge only files of one model",
                           c->parts[p]->file->path, GK_STR_ARG(like->name), gk_tensor_shape(part).text,
                           gk_tensor_shape(like).text);
        GK_TRY(gk_tensor_read_f32(part, 0, gk_tensor_rows(part), values, err));
        double weight = GK_MAX(gk_imatrix_tokens(c->parts[p]), 1), factor = sketch ? sqrt(weight) : weight;
        tokens += weight;
        squares += weight * sum_of_squares(values, count);
        if (!isfinite(squares))
            return gk_fail(err, GK_ERR_FORMAT, "%s: %.*s is damaged; collect it again", c->parts[p]->file->path,
                           GK_STR_ARG(like->name));
        for (int64_t i = 0; i < count; i++)
            mean[i] += (float)(values[i] * factor);
    }
    double found = sum_of_squares(mean, count);
    double scale = !sketch ? 1 / tokens : found > 0 ? sqrt(squares / tokens / found) : 0;
    for (int64_t i = 0; i < count; i++)
        mean[i] = (float)(mean[i] * scale);
    return GK_OK;
}

static gk_status add_sensitivity(const combiner *c, const gk_tensor *like, gk_error *err) {
    size_t count = (size_t)gk_tensor_elements(like);
    float *mean = GK_NEW(c->arena, float, count), *values = malloc((count + 1) * sizeof *values);
    gk_status status = mean && values ? average(c, like, mean, values, err) : gk_fail_memory(err);
    free(values);
    GK_TRY(status);
    return gk_imatrix_add_tensor(c->sum->file, like->name, "", mean, like->dim[0], gk_tensor_rows(like), err);
}

static gk_status add_other_tensors(const combiner *c, const gk_plan *file, gk_error *err) {
    const gk_tensor *unknown = NULL;
    for (const gk_tensor *tensor = file->tensors; tensor < file->tensors + file->tensor_count; tensor++)
        if (!gk_is_sensitivity(tensor->name))
            unknown = unknown ? unknown : tensor;
        else if (!c->small && !gk_plan_find(c->sum->file, tensor->name))
            GK_TRY(add_sensitivity(c, tensor, err));
    if (unknown)
        gk_plan_note(c->sum->file, "%s has tensors that quantizing does not use, such as %.*s; they are left out",
                     file->path, GK_STR_ARG(unknown->name));
    return GK_OK;
}

/* ---- The whole */

static uint32_t stated_chunk_size(const combiner *c) {
    for (size_t p = 0; p < c->count; p++) {
        int64_t size = gk_meta_int(&c->parts[p]->file->meta, "imatrix.chunk_size", 0);
        if (size > 0 && size <= UINT32_MAX)
            return (uint32_t)size;
    }
    return GK_DEFAULT_CHUNK;
}

/* A file for publishing names its texts without their folders. */
static void add_datasets(const combiner *c, const gk_meta *meta, gk_buf *names) {
    const gk_value *datasets = gk_meta_get(meta, "imatrix.datasets");
    if (!datasets || datasets->type != GK_ARRAY || datasets->array.type != GK_STRING)
        return;
    for (size_t i = 0; i < datasets->array.count; i++) {
        gk_str name = gk_arena_str(c->arena, gk_value_item(datasets, i).s);
        name = c->small ? gk_cstr(gk_path_name(name.ptr)) : name;
        gk_buf_append(names, &name, sizeof name);
    }
}

/* Chunks of other lengths count for as many of the first length as hold their tokens. */
static gk_status describe(const combiner *c, gk_error *err) {
    gk_meta *meta = &c->sum->file->meta;
    gk_buf names = {0};
    double tokens = 0;
    for (size_t p = 0; p < c->count; p++) {
        int64_t size = gk_meta_int(&c->parts[p]->file->meta, "imatrix.chunk_size", 0);
        tokens += chunks_of(c->parts[p]) * (double)(size > 0 ? size : c->chunk_size);
        add_datasets(c, &c->parts[p]->file->meta, &names);
    }
    bool failed = names.failed;
    const gk_str *items = names.len ? gk_arena_copy(c->arena, names.data, names.len) : NULL;
    gk_meta_set_array(meta, "imatrix.datasets", GK_STRING, items, items ? names.len / sizeof *items : 0);
    gk_meta_set_u32(meta, "imatrix.chunk_count", (uint32_t)GK_MIN(round(tokens / c->chunk_size), UINT32_MAX));
    gk_meta_set_u32(meta, "imatrix.chunk_size", c->chunk_size);
    gk_buf_free(&names);
    return failed ? gk_fail_memory(err) : gk_arena_check(c->arena, err);
}

static float own_share(const combiner *c) {
    double own = 0, all = 0;
    for (size_t p = 0; p < c->count; p++) {
        double tokens = GK_MAX(gk_imatrix_tokens(c->parts[p]), 1) * tokens_per_count(c, c->parts[p]);
        own += tokens * c->parts[p]->entries[0].own_share;
        all += tokens;
    }
    return (float)(own / all);
}

static void note_gaps(const combiner *c, const gk_imatrix *part) {
    gk_plan *file = c->sum->file;
    const char *path = part->file->path;
    if (part->counts_chunks)
        gk_plan_note(file, "%s does not say how long its chunks were; they are taken as %u tokens", path,
                     c->chunk_size);
    if (c->sum->band && !part->band)
        gk_plan_note(file, "%s has no correlations, so error feedback is weaker by its share of the tokens", path);
    for (const gk_imatrix_entry *entry = c->sum->entries; entry < c->sum->entries + c->sum->count; entry++)
        if (gk_str_starts(entry->name, "blk.") && !gk_imatrix_find(part, entry->name)) {
            gk_plan_note(file, "%s lacks entries that the others have, such as %.*s", path, GK_STR_ARG(entry->name));
            break;
        }
}

gk_status gk_imatrix_combine(const gk_imatrix *const *parts, size_t count, bool small, gk_imatrix **out,
                             gk_error *err) {
    int64_t band = 0;
    *out = NULL;
    GK_TRY(gk_imatrix_check_parts(parts, count, small ? NULL : &band, err));
    GK_TRY(gk_imatrix_create(parts[0]->file->path, band, out, err));
    combiner c = {.parts = parts, .count = count, .small = small, .sum = *out, .arena = &(*out)->file->arena};
    c.chunk_size = stated_chunk_size(&c);
    for (size_t p = 0; p < count; p++) {
        GK_TRY(gk_plan_add_inputs(c.sum->file, parts[p]->file, err));
        for (size_t i = 0; i < parts[p]->count; i++)
            if (!gk_imatrix_find(c.sum, parts[p]->entries[i].name))
                GK_TRY(add_entry(&c, parts[p]->entries[i].name, err));
        GK_TRY(add_other_tensors(&c, parts[p]->file, err));
    }
    for (size_t p = 0; p < count; p++)
        note_gaps(&c, parts[p]);
    gk_imatrix_set_own_share(c.sum, own_share(&c));
    GK_TRY(gk_narrow_sketches(c.sum->file, err));
    return describe(&c, err);
}
