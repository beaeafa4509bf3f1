#include "runtime/prompt_cache.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <stdatomic.h>
#include <stdlib.h>

#include "base/parallel.h"
#include "format/gguf_header.h"
#include "format/outfile.h"
#include "runtime/context_parts.h"

#define MAGIC "GKPC"

enum { VERSION = 1 };

typedef struct header {
    char magic[4];
    uint32_t version;
    uint64_t model, layout;
    uint32_t tokens, evaluated;
    uint64_t oldest; /* The first position that the rings hold. */
} header;

struct gk_prompt_cache {
    gk_output output;
    uint64_t model;
    header stored; /* Zeros if there was no file. */
    const gk_token *tokens;
    gk_cursor states;
};

static uint64_t hash_on(uint64_t hash, const void *data, size_t size) {
    return XXH3_64bits_withSeed(data, size, hash);
}

/* ---- Which model */

typedef struct weight_hash {
    const gk_plan *plan;
    _Atomic uint64_t sum;
} weight_hash;

static void hash_tensor(void *state, int64_t index, int worker) {
    (void)worker;
    weight_hash *job = state;
    const gk_tensor *tensor = &job->plan->tensors[index];
    const void *data = gk_tensor_data(tensor);
    uint64_t name = hash_on(tensor->type->id, tensor->name.ptr, tensor->name.len);
    job->sum += hash_on(name, data, data ? gk_tensor_bytes(tensor) : 0);
}

static uint64_t hash_stack(uint64_t hash, const gk_matrix *first, int64_t count) {
    return hash_on(hash, first->data, (size_t)(count * first->rows) * gk_row_bytes(first->type, first->cols));
}

static uint64_t hash_update(uint64_t hash, const gk_update *update) {
    hash = hash_on(hash_on(hash, update->a.name.ptr, update->a.name.len), &update->scale, sizeof update->scale);
    return hash_stack(hash_stack(hash, &update->a, update->stacked), &update->b, update->stacked);
}

static uint64_t hash_adapters(uint64_t hash, const gk_model *model) {
    for (uint32_t layer = 0; model->updates.count && layer <= model->hparams.layers; layer++)
        for (int role = 0; role < GK_ROLE_COUNT; role++)
            for (const gk_update *update = model->updates.by_layer[layer][role]; update; update = update->next)
                hash = hash_update(hash, update);
    return hash;
}

/* Every weight counts, since a fine-tune has the shapes and often the name of its base. */
static gk_status identify(const gk_context *context, uint64_t *out, gk_error *err) {
    const gk_model *model = context->model;
    const gk_meta *meta = &model->plan->meta;
    weight_hash weights = {model->plan};
    gk_buf entry = {0};
    gk_parallel_for(context->capacity.threads, (int64_t)model->plan->tensor_count, hash_tensor, &weights);
    uint64_t sum = weights.sum;
    for (size_t i = 0; i < meta->count; i++, entry.len = 0)
        if (gk_str_starts(meta->entries[i].key, model->hparams.arch->name)) {
            gk_gguf_put_entry(&entry, &meta->entries[i]);
            sum += hash_on(0, entry.data, entry.len);
        }
    const float rope[] = {model->hparams.rope_base, model->hparams.rope_factor};
    *out = hash_adapters(hash_on(sum, rope, sizeof rope), model);
    bool failed = entry.failed;
    gk_buf_free(&entry);
    return failed ? gk_fail_memory(err) : GK_OK;
}

/* ---- The states */

bool gk_model_saves_states(const gk_model *model) {
    for (int i = 0; i < model->piece_count; i++)
        if (!model->pieces[i].target.backend->visit_states)
            return false;
    return true;
}

static void count_bytes(void *total, void *data, size_t size) {
    (void)data;
    *(uint64_t *)total += sizeof(uint64_t) + size;
}

/* Returns a hash of all that decides where the states lie and what they hold, given the model; or 0 if it has none. */
static uint64_t visit_states(const gk_context *context, size_t positions, gk_state_visitor to) {
    const gk_model *model = context->model;
    const gk_capacity *capacity = &context->capacity;
    uint64_t hash = 1 + capacity->q8_keys + 2 * capacity->q8_values;
    if (!gk_model_saves_states(model))
        return 0;
    for (int i = 0; i < model->piece_count; i++) {
        uint32_t layout = model->pieces[i].target.backend->visit_states(context->sessions[i], (int)positions, to);
        const char *kernels = model->pieces[i].target.device.description; /* Others may round in another way. */
        hash = hash_on(hash_on(hash, &layout, sizeof layout), kernels, strlen(kernels));
    }
    for (const gk_step *step = model->program.steps; step < model->program.steps + model->program.step_count; step++) {
        gk_state state = gk_step_state(step, capacity);
        bool stretched = step->kind == GK_STEP_ATTEND && step->attend.long_rope_freq &&
                         capacity->context > step->attend.trained_length;
        const int64_t facts[] = {state.kind, state.width,
                                 state.kind == GK_STATE_CACHE ? stretched : state.length + stretched};
        hash = state.kind ? hash_on(hash, facts, sizeof facts) : hash;
    }
    return hash;
}

/* ---- Reading */

static gk_status parse(gk_prompt_cache *cache, const gk_source *source, gk_error *err) {
    const char *path = source->path, *way_out = "delete it, or name another file";
    if (source->size < 4 || memcmp(source->data, MAGIC, 4) != 0)
        return gk_fail(err, GK_ERR_FORMAT,
                       "%s: it is not one of ggkit's prompt caches; name a file that does not exist yet", path);
    uint64_t body = source->size - GK_MIN(source->size, sizeof(uint64_t)), hash = 0;
    if (body >= sizeof(header)) {
        memcpy(&cache->stored, source->data, sizeof(header));
        memcpy(&hash, source->data + body, sizeof hash);
    }
    const header *h = &cache->stored;
    uint64_t start = sizeof(header) + (uint64_t)h->tokens * sizeof(gk_token);
    if (h->version > VERSION)
        return gk_fail(err, GK_ERR_UNSUPPORTED, "%s: it is damaged, or a prompt cache of the later version %u; %s",
                       path, h->version, way_out);
    if (start > body || h->evaluated > GK_MIN(h->tokens, INT32_MAX) || h->oldest > h->tokens ||
        hash != hash_on(0, source->data, body))
        return gk_fail(err, GK_ERR_FORMAT, "%s: this prompt cache is damaged or cut short; %s", path, way_out);
    if (h->model != cache->model)
        return gk_fail(err, GK_ERR_FORMAT,
                       "%s: this prompt cache was made with another model, or other adapters or RoPE settings; %s",
                       path, way_out);
    cache->tokens = (const void *)(source->data + sizeof(header));
    cache->states = (gk_cursor){.data = source->data + start, .size = body - start};
    return GK_OK;
}

gk_status gk_prompt_cache_open(gk_arena *arena, const char *path, const gk_context *context, bool writable,
                               gk_prompt_cache **out, gk_error *err) {
    gk_prompt_cache *cache = *out = GK_NEW(arena, gk_prompt_cache, 1);
    const gk_source *source = NULL;
    GK_TRY(gk_arena_check(arena, err));
    cache->output = (gk_output){.path = path, .overwrite = GK_OVERWRITE_NAMED, .plan = context->model->plan};
    if (!writable || gk_path_exists(path))
        GK_TRY(gk_source_open(arena, path, &source, err));
    GK_TRY(identify(context, &cache->model, err));
    if (source && source->size > 0) /* mktemp makes an empty one. */
        GK_TRY(parse(cache, source, err));
    for (uint32_t i = 0; i < cache->stored.tokens; i++)
        if ((uint32_t)cache->tokens[i] >= context->model->hparams.vocab)
            return gk_fail(err, GK_ERR_FORMAT, "%s: it holds a token that the model lacks; delete it", path);
    return writable ? gk_output_check(&cache->output, err) : GK_OK;
}

const gk_token *gk_prompt_cache_tokens(const gk_prompt_cache *cache, size_t *count) {
    *count = cache->stored.tokens;
    return cache->tokens;
}

/* A part that grows with the sequence may have been saved for a longer one. */
static void load_part(void *state, void *data, size_t size) {
    gk_cursor *cursor = state;
    uint64_t stored = gk_cursor_uint(cursor, sizeof stored);
    const void *bytes = gk_cursor_take(cursor, stored);
    cursor->overrun |= stored < size;
    if (!cursor->overrun && size)
        memcpy(data, bytes, size);
}

size_t gk_prompt_cache_restore(const gk_prompt_cache *cache, gk_context *context, const gk_token *tokens,
                               size_t count) {
    size_t same = 0;
    uint64_t bytes = 0;
    count = GK_MIN(GK_MIN(count, cache->stored.evaluated), (size_t)context->capacity.context);
    while (same < count && tokens[same] == cache->tokens[same])
        same++;
    if (same == 0 || visit_states(context, same, (gk_state_visitor){count_bytes, &bytes}) != cache->stored.layout ||
        cache->stored.layout == 0)
        return 0;
    gk_cursor cursor = cache->states;
    visit_states(context, same, (gk_state_visitor){load_part, &cursor});
    memcpy(context->tokens, tokens, same * sizeof *tokens);
    context->rewind.oldest = (int)cache->stored.oldest;
    gk_rewind_advance(&context->rewind, (int)cache->stored.evaluated);
    context->count = same;
    gk_context_truncate(context, same);
    if (cursor.overrun || context->rewind.position < 0) /* Rings and recurrent states may have gone too far. */
        gk_context_truncate(context, 0);
    return context->count;
}

/* ---- Writing */

typedef struct writer {
    XXH3_state_t hash;
    gk_outfile *file;
    uint64_t offset;
    gk_status status;
    gk_error *err;
} writer;

static void put(writer *w, const void *data, size_t size) {
    if (w->status != GK_OK || size == 0)
        return;
    XXH3_64bits_update(&w->hash, data, size);
    w->status = gk_outfile_write(w->file, w->offset, data, size, w->err);
    w->offset += size;
}

static void save_part(void *state, void *data, size_t size) {
    put(state, &(uint64_t){size}, sizeof(uint64_t));
    put(state, data, size);
}

gk_status gk_prompt_cache_save(const gk_prompt_cache *cache, gk_context *context, const gk_token *rest, size_t count,
                               gk_error *err) {
    GK_TRY(gk_context_catch_up(context, err));
    header h = {MAGIC, VERSION, cache->model, .tokens = (uint32_t)(context->count + count),
                .oldest = (uint64_t)context->rewind.oldest};
    uint64_t size = sizeof h + h.tokens * sizeof *rest + sizeof(uint64_t);
    h.layout = visit_states(context, context->count, (gk_state_visitor){count_bytes, &size});
    h.evaluated = h.layout ? (uint32_t)context->count : 0;
    writer w = {.err = err};
    GK_TRY(gk_outfile_create(&cache->output, size, &w.file, err));
    XXH3_64bits_reset(&w.hash);
    put(&w, &h, sizeof h);
    put(&w, context->tokens, context->count * sizeof *rest);
    put(&w, rest, count * sizeof *rest);
    visit_states(context, context->count, (gk_state_visitor){save_part, &w});
    put(&w, &(uint64_t){XXH3_64bits_digest(&w.hash)}, sizeof(uint64_t));
    gk_status status = w.status == GK_OK ? gk_outfile_commit(w.file, err) : w.status;
    gk_outfile_close(w.file);
    return status;
}
