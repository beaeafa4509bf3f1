/* Divergences of separate tensors add, so the best mix is a knapsack problem with one pick from each tensor's
 * offers. It is solved exactly on a fine grid of sizes, and what the grid leaves over is then spent greedily. */
#include "calibrate/mix.h"

#include <math.h>
#include <pthread.h>

#include "base/parallel.h"
#include "base/system.h"
#include "calibrate/sensitivity.h"
#include "format/gguf.h"

enum { MOST_OFFERS = 24, MOST_GRID = 1 << 16, MOST_TABLE_BYTES = 64 << 20 };

typedef struct item {
    size_t tensor;
    int count, pick;
    const gk_type *types[MOST_OFFERS];
    uint64_t extra[MOST_OFFERS]; /* Bytes beyond the smallest offer's. */
    double divergence[MOST_OFFERS];
} item;

typedef struct mixer {
    gk_arena arena;
    gk_strmap index;
    item *items;
    size_t count;
} mixer;

static uint64_t padded_bytes(const gk_tensor *tensor, const gk_type *type) {
    return gk_align_up(gk_row_bytes(type, tensor->dim[0]) * (uint64_t)gk_tensor_rows(tensor), GK_GGUF_ALIGNMENT);
}

/* The tensor's own type, and every smaller one that fits its rows. Returns the least size. */
static uint64_t list_offers(const gk_tensor *tensor, item *offers) {
    uint64_t own = padded_bytes(tensor, tensor->type), least = own;
    offers->types[offers->count++] = tensor->type;
    for (uint32_t id = 0; id < GK_TYPE_ID_END && offers->count < MOST_OFFERS; id++) {
        const gk_type *type = gk_type_by_id(id);
        if (type && gk_can_encode(type) && tensor->dim[0] % type->block_len == 0 && padded_bytes(tensor, type) < own) {
            offers->types[offers->count++] = type;
            least = GK_MIN(least, padded_bytes(tensor, type));
        }
    }
    for (int i = 0; i < offers->count; i++)
        offers->extra[i] = padded_bytes(tensor, offers->types[i]) - least;
    return least;
}

static bool is_unused(const gk_hparams *h, gk_str name) {
    gk_slot slot;
    gk_tensor_kind(name, &slot.layer);
    if (slot.layer >= (int)h->layers)
        return true;
    return gk_slot_parse(name, &slot) && (slot.role == GK_ROLE_ATTN_K || slot.role == GK_ROLE_ATTN_V) &&
           gk_layer_at(h, slot.layer).cache_layer != slot.layer;
}

void gk_mix_fix_unused(const gk_plan *plan, gk_choice *choices) {
    gk_hparams h;
    if (gk_hparams_read(plan, &h, NULL) != GK_OK)
        return;
    for (size_t i = 0; i < plan->tensor_count; i++) {
        const gk_tensor *tensor = &plan->tensors[i];
        if (choices[i].fixed || !is_unused(&h, tensor->name))
            continue;
        choices[i].fixed = true;
        if (tensor->type->block_len == 1)
            choices[i].type = choices[i].wanted = gk_type_that_fits(gk_type_by_id(GK_TYPE_Q4_K), tensor->dim[0]);
    }
}

uint64_t gk_mix_least_bytes(const gk_plan *plan, const gk_choice *choices) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < plan->tensor_count; i++)
        bytes += choices[i].fixed ? padded_bytes(&plan->tensors[i], choices[i].type)
                                  : list_offers(&plan->tensors[i], &(item){0});
    return bytes;
}

typedef struct pricing {
    mixer *m;
    const gk_plan *plan;
    const gk_mix_options *options;
    pthread_mutex_t lock; /* Guards what follows. */
    uint64_t done;
    gk_status status;
    gk_error *err;
} pricing;

static void price_item(void *state, int64_t index, int worker) {
    (void)worker;
    pricing *p = state;
    item *it = &p->m->items[index];
    gk_error own;
    pthread_mutex_lock(&p->lock);
    if (p->status == GK_OK)
        p->status = gk_progress_report(&p->options->progress, "choosing types", p->done++, p->m->count, p->err);
    gk_status result = p->status;
    pthread_mutex_unlock(&p->lock);
    if (result != GK_OK)
        return;
    result = gk_estimate_divergence(&p->plan->tensors[it->tensor], p->plan->path, p->options->imatrix, &p->m->index,
                                    it->types, it->count, it->divergence, &own);
    pthread_mutex_lock(&p->lock);
    if (result != GK_OK && p->status == GK_OK)
        p->status = gk_fail(p->err, result, "%s", own.message);
    pthread_mutex_unlock(&p->lock);
}

static gk_status price_offers(mixer *m, const gk_plan *plan, const gk_mix_options *options, gk_error *err) {
    pricing p = {.m = m, .plan = plan, .options = options, .lock = PTHREAD_MUTEX_INITIALIZER, .err = err};
    gk_parallel_for(gk_thread_count(options->threads), (int64_t)m->count, price_item, &p);
    pthread_mutex_destroy(&p.lock);
    return p.status;
}

static uint64_t grid_cells(uint64_t bytes, uint64_t unit) {
    return (bytes + unit - 1) / unit;
}

/* After each item, best[s] is the least divergence of the items so far within s cells of the grid. */
static gk_status solve(mixer *m, uint64_t spare, gk_error *err) {
    uint64_t grid = GK_MIN(MOST_GRID, MOST_TABLE_BYTES / GK_MAX(m->count, 1)), unit = spare / grid + 1;
    double *best = GK_NEW(&m->arena, double, grid);
    uint8_t *picks = GK_NEW(&m->arena, uint8_t, m->count * grid);
    GK_TRY(gk_arena_check(&m->arena, err));
    uint64_t room = spare / unit;
    for (size_t i = 0; i < m->count; i++) {
        const item *it = &m->items[i];
        uint64_t cells[MOST_OFFERS];
        for (int offer = 0; offer < it->count; offer++)
            cells[offer] = grid_cells(it->extra[offer], unit);
        for (uint64_t s = room + 1; s-- > 0;) {
            double least = NAN;
            for (int offer = 0; offer < it->count; offer++)
                if (cells[offer] <= s && !(best[s - cells[offer]] + it->divergence[offer] >= least)) {
                    least = best[s - cells[offer]] + it->divergence[offer];
                    picks[i * grid + s] = (uint8_t)offer;
                }
            best[s] = least;
        }
    }
    for (size_t i = m->count; i-- > 0;) {
        m->items[i].pick = picks[i * grid + room];
        room -= grid_cells(m->items[i].extra[m->items[i].pick], unit);
    }
    return GK_OK;
}

static void spend_the_rest(mixer *m, uint64_t spare) {
    for (size_t i = 0; i < m->count; i++)
        spare -= m->items[i].extra[m->items[i].pick];
    for (;;) {
        item *winner = NULL;
        int better = 0;
        double most = 0;
        for (item *it = m->items; it < m->items + m->count; it++)
            for (int offer = 0; offer < it->count; offer++) {
                double gain = it->divergence[it->pick] - it->divergence[offer];
                if (gain > most && it->extra[offer] <= it->extra[it->pick] + spare)
                    winner = it, better = offer, most = gain;
            }
        if (!winner)
            return;
        spare += winner->extra[winner->pick] - winner->extra[better];
        winner->pick = better;
    }
}

static gk_status choose(mixer *m, const gk_plan *plan, gk_choice *choices, const gk_mix_options *options,
                        double *divergence, gk_error *err) {
    uint64_t spare = options->bytes - gk_mix_least_bytes(plan, choices);
    GK_TRY(gk_plan_index(options->imatrix->file, &m->index, err));
    if (!(m->items = GK_NEW(&m->arena, item, plan->tensor_count)))
        return gk_fail_memory(err);
    for (size_t i = 0; i < plan->tensor_count; i++)
        if (!choices[i].fixed) {
            m->items[m->count].tensor = i;
            list_offers(&plan->tensors[i], &m->items[m->count++]);
        }
    GK_TRY(price_offers(m, plan, options, err));
    GK_TRY(solve(m, spare, err));
    spend_the_rest(m, spare);
    *divergence = 0;
    for (const item *it = m->items; it < m->items + m->count; it++) {
        choices[it->tensor].type = choices[it->tensor].wanted = it->types[it->pick];
        *divergence += it->divergence[it->pick];
    }
    return GK_OK;
}

gk_status gk_mix_choose(const gk_plan *plan, gk_choice *choices, const gk_mix_options *options, double *divergence,
                        gk_error *err) {
    mixer m = {0};
    gk_status status = choose(&m, plan, choices, options, divergence, err);
    gk_strmap_free(&m.index);
    gk_arena_free(&m.arena);
    return status;
}
