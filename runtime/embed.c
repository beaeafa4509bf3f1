/* Texts to unit vectors: the last layer's rows, normed as for the logits, and pooled. */
#include <math.h>
#include <stdlib.h>

#include "runtime/context.h"
#include "runtime/reference/reference.h"

typedef struct pool {
    gk_pooling pooling;
    gk_norm norm;
    size_t width;
    size_t *lengths;
    float *vectors;
} pool;

static void add_row(void *state, size_t text, size_t position, float *row) {
    const pool *p = state;
    if (p->pooling != GK_POOLING_MEAN && position != (p->pooling == GK_POOLING_FIRST ? 0 : p->lengths[text] - 1))
        return;
    gk_scalar_norm(&p->norm, row, row, (int64_t)p->width);
    for (size_t i = 0; i < p->width; i++)
        p->vectors[text * p->width + i] += row[i];
}

static gk_status tokenize_text(gk_arena *arena, const gk_context *context, gk_str text, size_t number,
                               gk_token **tokens, size_t *length, gk_error *err) {
    const gk_model *model = gk_context_model(context);
    GK_TRY(gk_tokenize(model->tokenizer, text.ptr, text.len, GK_TOKENIZE_BOS, tokens, length, err));
    if (!gk_arena_defer(arena, free, *tokens))
        return gk_fail_memory(err);
    if (*length == 0)
        return gk_fail(err, GK_ERR_ARGUMENT, "text %zu is empty, so it has no vector; leave it out", number);
    if (*length > (size_t)gk_context_length(context))
        return gk_fail(err, GK_ERR_LIMIT, "text %zu has %zu tokens, and the context holds %d; cut it into parts%s",
                       number, *length, gk_context_length(context),
                       *length <= gk_model_positions(model) ? ", or lengthen the context" : "");
    return GK_OK;
}

static gk_status embed(gk_arena *arena, gk_context *context, const gk_str *texts, size_t count, pool *p,
                       gk_error *err) {
    gk_token **tokens = GK_NEW(arena, gk_token *, count);
    p->lengths = GK_NEW(arena, size_t, count);
    GK_TRY(gk_arena_check(arena, err));
    for (size_t i = 0; i < count; i++)
        GK_TRY(tokenize_text(arena, context, texts[i], i + 1, &tokens[i], &p->lengths[i], err));
    memset(p->vectors, 0, count * p->width * sizeof *p->vectors);
    GK_TRY(gk_context_residuals(context, (const gk_token *const *)tokens, p->lengths, count, add_row, p, err));
    for (float *vector = p->vectors; vector < p->vectors + count * p->width; vector += p->width) {
        float length = sqrtf(gk_scalar_dot(vector, vector, (int64_t)p->width));
        for (size_t i = 0; length > 0 && i < p->width; i++)
            vector[i] /= length;
    }
    return GK_OK;
}

int gk_model_embedding_size(const gk_model *model) {
    return (int)model->hparams.width;
}

gk_status gk_context_embed(gk_context *context, const gk_str *texts, size_t count, float *vectors, gk_error *err) {
    const gk_model *model = gk_context_model(context);
    const gk_hparams *h = &model->hparams;
    if (h->pooling > GK_POOLING_LAST)
        return gk_fail(
            err, GK_ERR_UNSUPPORTED,
            "%s: its pooling_type is %u, and ggkit pools by mean, first token or last token; use an embedding model",
            model->plan->path, h->pooling);
    pool p = {.pooling = h->pooling         ? h->pooling
                         : h->arch->encoder ? GK_POOLING_MEAN
                                            : GK_POOLING_LAST,
              .width = h->width};
    p.vectors = vectors;
    if (!h->arch->encoder)
        p.norm = model->program.steps[gk_logits_step(&model->program)].linear.norm;
    gk_arena arena = {0};
    gk_status status = count ? embed(&arena, context, texts, count, &p, err) : GK_OK;
    gk_arena_free(&arena);
    return status;
}
