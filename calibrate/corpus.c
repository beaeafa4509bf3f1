/* Reading a text into chunks of tokens, and scoring them. */
#include "calibrate/corpus.h"

#include <limits.h>
#include <math.h>
#include <stdlib.h>

#include "base/escape.h"
#include "format/sniff.h"

#define MOST_TEXT_BYTES (1 << 30)

/* Control codes are a tenth of random bytes and half of most UTF-16, but rare in any stretch of text. */
static gk_status refuse_binary(const char *path, gk_str text, gk_error *err) {
    const size_t stretch = GK_MIN(text.len, 4096);
    for (size_t start = 0; start < text.len; start += stretch) {
        size_t controls = 0, zeros[2] = {0};
        for (size_t i = start; i < GK_MIN(start + stretch, text.len); i++) {
            unsigned char c = (unsigned char)text.ptr[i];
            controls += c < '\a' || (c > '\r' && c < ' ' && c != '\x1b');
            zeros[i % 2] += c == 0;
        }
        const char *archive = start == 0 && controls > 1 ? gk_describe_archive(text) : NULL;
        if (archive)
            return gk_fail(err, GK_ERR_FORMAT, "%s: not text: it is %s", path, archive);
        if (controls <= stretch / 16)
            continue;
        if (GK_MAX(zeros[0], zeros[1]) > 8 * GK_MIN(zeros[0], zeros[1]) + 8)
            return gk_fail(err, GK_ERR_FORMAT, "%s: this text is UTF-16; save it as UTF-8", path);
        return gk_fail(err, GK_ERR_FORMAT, "%s: not text: it has binary data near byte %zu; name a file of UTF-8 text",
                       path, start);
    }
    return GK_OK;
}

/* Collected text often has a few bytes that are not UTF-8. Many mean that the model would see other words. */
static gk_status check_encoding(gk_corpus *corpus, gk_str text, gk_error *err) {
    for (size_t at = 0, line = 1; at < text.len;) {
        uint32_t code_point;
        size_t len = (unsigned char)text.ptr[at] < 0x80
                         ? 1
                         : gk_utf8_decode((gk_str){text.ptr + at, text.len - at}, &code_point);
        if (len == 0 && corpus->stray_bytes++ == 0)
            corpus->first_stray_line = line;
        line += text.ptr[at] == '\n';
        at += GK_MAX(len, 1);
    }
    if (corpus->stray_bytes <= text.len / 100)
        return GK_OK;
    return gk_fail(err, GK_ERR_FORMAT,
                   "%s: %zu of its %zu bytes are not UTF-8, the first in line %zu; if it is text in UTF-16 or a legacy "
                   "encoding, convert it with `iconv -f ENCODING -t UTF-8`",
                   corpus->path, corpus->stray_bytes, text.len, corpus->first_stray_line);
}

static gk_status tokenize_file(gk_arena *arena, gk_corpus *corpus, const gk_tokenizer *tokenizer, unsigned flags,
                               size_t *count, gk_error *err) {
    const char *path = corpus->path;
    gk_str text;
    GK_TRY(gk_read_text(arena, path, MOST_TEXT_BYTES, &text, err));
    GK_TRY(refuse_binary(path, text, err));
    GK_TRY(check_encoding(corpus, text, err));
    /* The same text scores the same whatever its line ends. One final line end is not part of it. */
    text = gk_arena_unix_text(arena, text);
    text.len -= gk_str_ends(text, "\n");
    GK_TRY(gk_arena_check(arena, err));
    return gk_error_within(err, gk_tokenize(tokenizer, text.ptr, text.len, flags, &corpus->tokens, count, err), path);
}

gk_status gk_corpus_read(const char *path, const gk_tokenizer *tokenizer, bool parse_special, int chunk_size, int least,
                         int most, gk_corpus *out, gk_error *err) {
    *out = (gk_corpus){.path = path, .chunk_size = chunk_size};
    if (gk_corpus_scored_count(out) < 1)
        return gk_fail(err, GK_ERR_ARGUMENT, "a chunk of %d tokens has nothing to score; use a longer context length",
                       chunk_size);
    gk_arena arena = {0};
    size_t count = 0;
    unsigned flags = GK_TOKENIZE_BOS | (parse_special ? GK_TOKENIZE_SPECIAL : 0);
    gk_status status = tokenize_file(&arena, out, tokenizer, flags, &count, err);
    gk_arena_free(&arena);
    GK_TRY(status);

    out->chunk_count = (int)GK_MIN(count / (size_t)chunk_size, INT_MAX);
    if (out->chunk_count < least)
        return gk_fail(err, GK_ERR_FORMAT,
                       "%s: it gives only %zu of the %lld tokens needed; use more text or a shorter context length",
                       path, count, (long long)least * chunk_size);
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
    double delta = value - mean->value;
    mean->value += delta / ++mean->count;
    mean->squares += delta * (value - mean->value);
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
