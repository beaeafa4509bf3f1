/* A text to measure a model on, cut into chunks as llama-perplexity cuts it. */
#ifndef GK_CALIBRATE_CORPUS_H
#define GK_CALIBRATE_CORPUS_H

#include "runtime/context.h"

typedef struct gk_corpus {
    const char *path;
    gk_token *tokens; /* Chunk after chunk. If the model adds a start token, it has replaced the first of each. */
    int chunk_size, chunk_count;
    size_t stray_bytes, first_stray_line; /* Bytes that are not UTF-8, too few to refuse the text for. */
} gk_corpus;

/* Takes at most `most` chunks unless that is 0. Fails if the text is too short for `least`, or is binary data or in
 * another encoding. Free it either way. */
gk_status gk_corpus_read(const char *path, const gk_tokenizer *tokenizer, bool parse_special, int chunk_size, int least,
                         int most, gk_corpus *out, gk_error *err);
void gk_corpus_free(gk_corpus *corpus);

static inline const gk_token *gk_corpus_chunk(const gk_corpus *corpus, int index) {
    return corpus->tokens + (size_t)index * (size_t)corpus->chunk_size;
}

/* Only the second half of a chunk is scored, so that every prediction has some context. */
static inline int gk_corpus_first_scored(const gk_corpus *corpus) {
    return corpus->chunk_size / 2;
}

static inline int gk_corpus_scored_count(const gk_corpus *corpus) {
    return corpus->chunk_size - 1 - gk_corpus_first_scored(corpus);
}

/* Evaluates the next `count` tokens of a chunk. Those of them from *first on, *scored in all, are to be scored. */
gk_status gk_corpus_advance(const gk_corpus *corpus, int chunk, int position, int count, gk_context *context,
                            int *first, int *scored, gk_error *err);

/* A running mean. `= {0}` is empty. */
typedef struct gk_mean {
    double count, value, squares; /* Of the distances from the mean. */
} gk_mean;

void gk_mean_add(gk_mean *mean, double value);

/* Its standard error. */
double gk_mean_error(const gk_mean *mean);

/* Adds the loss of each scored prediction in one chunk. */
gk_status gk_corpus_score(const gk_corpus *corpus, int chunk, gk_context *context, gk_mean *loss, gk_error *err);

#endif
