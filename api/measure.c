#include "api/measure.h"

#include <math.h>

#include "base/system.h"
#include "calibrate/plot.h"

gk_status gk_measure_perplexity(const char *path, const gk_reading *reading,
                                bool (*on_chunk)(const void *user, const gk_perplexity *so_far), gk_perplexity *out,
                                gk_error *err) {
    *out = (gk_perplexity){0};
    gk_loaded loaded;
    gk_status status = gk_load(path, NULL, &reading->loading, &loaded, err);
    if (status == GK_OK)
        status = gk_reading_start(reading, loaded.context, 2, &out->corpus, err);
    gk_mean loss = {0};
    for (double start = gk_seconds(); status == GK_OK && out->chunks < out->corpus.chunk_count;) {
        status = gk_corpus_score(&out->corpus, out->chunks++, loaded.context, &loss, err);
        out->value = exp(loss.value);
        out->error = out->value * gk_mean_error(&loss);
        out->seconds = gk_seconds() - start;
        if (status == GK_OK && !on_chunk(reading->user, out))
            status = gk_fail_cancelled(err);
    }
    gk_unload(&loaded);
    return status;
}

static gk_status save_plot(const gk_comparison *c, gk_error *err) {
    gk_point *points = GK_NEW(&c->plans[0]->arena, gk_point, (size_t)c->count);
    GK_TRY(gk_arena_check(&c->plans[0]->arena, err));
    for (int i = 1; i < c->count; i++)
        points[i - 1] = (gk_point){c->plans[i]->path, (double)c->plans[i]->origin.bytes, c->results[i].kl};
    gk_buf svg = {0};
    gk_plot_divergence(&svg, c->plans[0]->path, c->corpus.path, points, c->count - 1);
    bool overwrite = c->write.overwrite != GK_OVERWRITE_NEVER;
    gk_status status =
        svg.failed ? gk_fail_memory(err) : gk_outfile_save(c->plot, NULL, overwrite, gk_buf_str(&svg), err);
    gk_buf_free(&svg);
    return status;
}

static gk_status compare(gk_comparison *c, gk_loaded *loaded, gk_context **contexts, gk_error *err) {
    for (int i = 0; c->plot && i < c->count; i++)
        GK_TRY(gk_check_output(c->plot, GK_KIND_OTHER, c->plans[i], &c->write, err));
    for (int i = 0; i < c->count; i++) {
        GK_TRY(gk_load(NULL, c->plans[i], &c->reading.loading, &loaded[i], err));
        contexts[i] = loaded[i].context;
    }
    GK_TRY(gk_reading_start(&c->reading, contexts[0], 1, &c->corpus, err));
    GK_TRY(gk_measure_divergence(contexts, c->count, &c->corpus, &c->write.progress, c->results, err));
    return c->plot ? save_plot(c, err) : GK_OK;
}

gk_status gk_compare_models(gk_comparison *c, gk_error *err) {
    gk_arena *arena = &c->plans[0]->arena;
    gk_loaded *loaded = GK_NEW(arena, gk_loaded, (size_t)c->count);
    gk_context **contexts = GK_NEW(arena, gk_context *, (size_t)c->count);
    c->results = GK_NEW(arena, gk_divergence, (size_t)c->count);
    GK_TRY(gk_arena_check(arena, err));
    gk_status status = compare(c, loaded, contexts, err);
    for (int i = 0; i < c->count; i++)
        gk_unload(&loaded[i]);
    return status;
}
