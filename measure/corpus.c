/* Reading a text into chunks of tokens, and scoring them. */
#include "measure/corpus.h"

#include <limits.h>
#include <math.h>
#include <stdlib.h>

#define MOST_TEXT_BYTES (1 << 30)

/* The same text scores the same whatever its line ends. One final line end is not part of it. */
static gk_str normalize(gk_arena *arena, gk_str text) {
    char *out = GK_NEW(arena, char, text.len);
    size_t len = 0;
    for (size_t i = 0; out && i < text.len; i++)
        if (text.ptr[i] != '\r' || text.ptr[i + 1] != '\n')
            out[len++] = text.ptr[i];
    return (gk_str){out, len - (len > 0 && out[len - 1] == '\n')};
}

static gk_status tokenize_file(gk_arena *arena, const char *path, const gk_tokenizer *tokenizer, gk_token **tokens,
                               size_t *count, gk_error *err) {
    gk_str text;
    GK_TRY(gk_read_text(arena, path, MOST_TEXT_BYTES, &text, err));
    text = normalize(arena, text);
    GK_TRY(gk_arena_check(arena, err));
    return gk_error_within(err, gk_tokenize(tokenizer, text.ptr, text.len, GK_TOKENIZE_BOS, tokens, count, err), path);
}

gk_status gk_corpus_read(const char *path, const gk_tokenizer *tokenizer, int chunk_size, int least, int most,
                         gk_corpus *out, gk_error *err) {
    *out = (gk_corpus){path, .chunk_size = chunk_size};
    if (gk_corpus_scored_count(out) < 1)
        return gk_fail(err, GK_ERR_ARGUMENT, "a chunk of %d tokens has nothing to score; use a larger -c", chunk_size);
    gk_arena arena = {0};
    size_t count = 0;
    gk_status status = tokenize_file(&arena, path, tokenizer, &out->tokens, &count, err);
    gk_arena_free(&arena);
    GK_TRY(status);

    out->chunk_count = (int)GK_MIN(count / (size_t)chunk_size, INT_MAX);
    if (out->chunk_count < least)
        return gk_fail(err, GK_ERR_FORMAT,
                       "%s: it gives only %zu of the %lld tokens needed; use more text or a smaller -c", path, count,
                       (long long)least * chunk_size);
    if (most > 0)
        out->chunk_count = GK_MIN(out->chunk_count, most);
    gk_token bos = gk_tokenizer_added_bos(tokenizer);
    for (size_t i = 0; bos >= 0 && i < (size_t)out->chunk_count; i++)
        out->tokens[i * (size_t)chunk_size] = bos;
    return GK_OK;
}

void gk_corpus_free(gk_corpus *corpus) {
    free(corpus->tokens);
    corpus->tokens = NULL;
}

gk_status gk_corpus_advance(const gk_corpus *corpus, int chunk, int position, int count, gk_context *context,
                            int *first, int *scored, gk_error *err) {
    *first = GK_MIN(GK_MAX(gk_corpus_first_scored(corpus) - position, 0), count);
    *scored = GK_MIN(count, corpus->chunk_size - 1 - position) - *first;
    gk_context_truncate(context, (size_t)position);
    return gk_context_advance(context, gk_corpus_chunk(corpus, chunk) + position, count, *first, NULL, err);
}

void gk_mean_add(gk_mean *mean, double value) {
    double step = value - mean->value;
    mean->value += step / ++mean->count;
    mean->squares += step * (value - mean->value);
}

double gk_mean_error(const gk_mean *mean) {
    return mean->count > 1 ? sqrt(mean->squares / mean->count / (mean->count - 1)) : 0;
}

gk_status gk_corpus_score(const gk_corpus *corpus, int chunk, gk_context *context, gk_mean *loss, gk_error *err) {
    int batch = gk_context_capacity(context)->batch;
    float *losses = malloc((size_t)batch * sizeof *losses);
    if (!losses)
        return gk_fail_memory(err);
    gk_status status = GK_OK;
    for (int position = 0; status == GK_OK && position < corpus->chunk_size; position += batch) {
        int count = GK_MIN(batch, corpus->chunk_size - position), first, scored;
        status = gk_corpus_advance(corpus, chunk, position, count, context, &first, &scored, err);
        const gk_token *targets = gk_corpus_chunk(corpus, chunk) + position + first + 1;
        if (status == GK_OK)
            status = gk_context_losses(context, first, scored, targets, losses, err);
        for (int i = 0; status == GK_OK && i < scored; i++)
            gk_mean_add(loss, losses[i]);
    }
    free(losses);
    return status;
}
