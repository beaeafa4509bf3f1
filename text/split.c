/* Cutting text into words, which no token spans. Prose repeats its words, so each is encoded once and then copied. */
#include "text/tokenizer.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

enum { MAX_REMEMBERED_WORDS = 1 << 18 };

typedef struct {
    size_t start, bytes;
} token_span;

static void free_pattern(void *pattern) {
    pcre2_code_free(pattern);
}

gk_status gk_split_prepare(gk_tokenizer *tokenizer, gk_error *err) {
    tokenizer->pre = gk_pretokenizer_by_name(tokenizer->vocab.pre);
    if (!tokenizer->pre)
        return gk_fail(err, GK_ERR_UNSUPPORTED,
                       "%s: the pre-tokenizer '%.*s' is not supported; ggkit has " GK_USUAL_PRETOKENIZERS,
                       tokenizer->path, GK_STR_ARG(tokenizer->vocab.pre));
    tokenizer->whole_pieces |= tokenizer->pre->whole_pieces && !(tokenizer->vocab.flags & GK_VOCAB_APPLY_MERGES);
    for (size_t i = 0; tokenizer->pre->patterns[i]; i++) {
        int code;
        PCRE2_SIZE offset;
        pcre2_code *pattern = pcre2_compile((PCRE2_SPTR)tokenizer->pre->patterns[i], PCRE2_ZERO_TERMINATED,
                                            PCRE2_UTF | PCRE2_UCP, &code, &offset, NULL);
        if (!pattern || !gk_arena_defer(&tokenizer->arena, free_pattern, pattern))
            return gk_fail_memory(err);
        pcre2_jit_compile(pattern, PCRE2_JIT_COMPLETE); /* Where this fails, matching is only slower. */
        tokenizer->patterns[i] = pattern;
    }
    return GK_OK;
}

/* The word as the vocabulary writes it. */
static gk_str spell(gk_encoder *encoder, gk_str word) {
    const gk_tokenizer *tokenizer = encoder->tokenizer;
    encoder->spelled.len = 0;
    char *start = gk_buf_extend(&encoder->spelled, (word.len + 1) * GK_SPACE_MARK_BYTES + 1), *out = start;
    if (start && tokenizer->vocab.kind == GK_VOCAB_WORDPIECE)
        out = stpcpy(out, GK_SPACE_MARK);
    for (size_t i = 0; start && i < word.len; i++) {
        if (tokenizer->vocab.kind == GK_VOCAB_BPE)
            out = stpcpy(out, tokenizer->spellings[(uint8_t)word.ptr[i]]);
        else if (word.ptr[i] == ' ')
            out = stpcpy(out, GK_SPACE_MARK);
        else
            *out++ = word.ptr[i];
    }
    return (gk_str){start, (size_t)(out - start)};
}

static void encode_new_word(gk_encoder *encoder, gk_str word) {
    const gk_tokenizer *tokenizer = encoder->tokenizer;
    gk_str spelled = spell(encoder, word);
    if (spelled.len == 0)
        return;
    encoder->word_start = encoder->tokens.len;
    gk_token whole = tokenizer->whole_pieces ? gk_ordinary_token(tokenizer, spelled) : -1;
    if (whole >= 0)
        gk_encoder_emit(encoder, whole);
    else if (tokenizer->vocab.kind == GK_VOCAB_UNIGRAM)
        gk_unigram_word(encoder, spelled);
    else if (tokenizer->vocab.kind == GK_VOCAB_WORDPIECE)
        gk_wordpiece_word(encoder, spelled);
    else
        gk_merge_word(encoder, spelled);
}

static void encode_word(gk_encoder *encoder, gk_str word) {
    gk_buf *tokens = &encoder->tokens;
    int32_t index = gk_strmap_get(&encoder->seen, word);
    if (index >= 0) {
        token_span span = ((const token_span *)encoder->spans.data)[index];
        char *copy = gk_buf_extend(tokens, span.bytes);
        if (copy)
            memcpy(copy, tokens->data + span.start, span.bytes);
        return;
    }
    token_span span = {.start = tokens->len};
    encode_new_word(encoder, word);
    span.bytes = tokens->len - span.start;
    if (span.bytes == 0 || encoder->seen.count == MAX_REMEMBERED_WORDS)
        return;
    index = (int32_t)(encoder->spans.len / sizeof span);
    gk_buf_append(&encoder->spans, &span, sizeof span);
    encoder->failed |= encoder->spans.failed || !gk_strmap_put(&encoder->seen, word, index);
}

/* ---- Byte-level BPE: words are what the pre-tokenizer's patterns cut. */

/* The patterns run over a stand-in of the same length, which is valid UTF-8 and so needs no checking by PCRE2. An
 * invalid byte counts as a sign, and U+180E, which PCRE2 alone still takes for a space, as another format character. */
static const char *stand_in(gk_encoder *encoder, gk_str text) {
    encoder->plain.len = 0;
    gk_buf_append(&encoder->plain, text.ptr, text.len);
    if (encoder->plain.failed)
        return NULL;
    char *plain = encoder->plain.data;
    for (size_t at = 0, len; at < text.len; at += len) {
        len = gk_char_bytes(text, at);
        if (len == 1 && (uint8_t)plain[at] >= 0x80)
            plain[at] = '\x01';
        else if (len == 3 && memcmp(plain + at, "\u180e", 3) == 0)
            memcpy(plain + at, (char[]){"\u200b"}, 3);
    }
    return plain;
}

static void cut(gk_encoder *encoder, pcre2_code *const *patterns, const char *text, const char *plain, size_t len) {
    if (!*patterns) {
        encode_word(encoder, (gk_str){text, len});
        return;
    }
    const PCRE2_SIZE *found = pcre2_get_ovector_pointer(encoder->match);
    for (size_t at = 0; at < len && !encoder->failed;) {
        int result = pcre2_match(*patterns, (PCRE2_SPTR)plain, len, at, PCRE2_NO_UTF_CHECK, encoder->match,
                                 encoder->match_limits);
        encoder->failed |= result < 0 && result != PCRE2_ERROR_NOMATCH;
        size_t start = result < 0 ? len : found[0], end = result < 0 ? len : found[1];
        if (start > at)
            cut(encoder, patterns + 1, text + at, plain + at, start - at);
        if (end > start)
            cut(encoder, patterns + 1, text + start, plain + start, end - start);
        at = end;
    }
}

static void split_by_patterns(gk_encoder *encoder, gk_str text) {
    if (!encoder->match && !encoder->failed) {
        encoder->match = pcre2_match_data_create(1, NULL);
        encoder->match_limits = pcre2_match_context_create(NULL);
    }
    const char *plain = stand_in(encoder, text);
    if (!plain || !encoder->match || !encoder->match_limits) {
        encoder->failed = true;
        return;
    }
    pcre2_set_match_limit(encoder->match_limits, UINT32_MAX); /* The default gives up on a very long run of spaces. */
    cut(encoder, encoder->tokenizer->patterns, text.ptr, plain, text.len);
}

/* ---- SentencePiece: a word is a run of spaces and what follows, up to the next space. */

static size_t word_bytes(const gk_tokenizer *tokenizer, gk_str text) {
    size_t len = 0;
    if (tokenizer->vocab.flags & GK_VOCAB_SPLIT_SPACES) { /* Then each space begins a word. */
        do
            len++;
        while (len < text.len && text.ptr[len] != ' ' &&
               !gk_str_starts((gk_str){text.ptr + len, text.len - len}, GK_SPACE_MARK));
        return len;
    }
    if (tokenizer->spans_words || tokenizer->whole_pieces)
        return text.len;
    while (len < text.len && text.ptr[len] == ' ')
        len++;
    while (len < text.len && (text.ptr[len] != ' ' || gk_str_ends((gk_str){text.ptr, len}, GK_SPACE_MARK)))
        len++;
    return len;
}

static void split_at_spaces(gk_encoder *encoder, gk_str text) {
    for (size_t at = 0, len; at < text.len; at += len) {
        len = word_bytes(encoder->tokenizer, (gk_str){text.ptr + at, text.len - at});
        encode_word(encoder, (gk_str){text.ptr + at, len});
    }
}

static void split_for_wordpiece(gk_encoder *encoder, gk_str text) {
    for (gk_str word; (word = gk_wordpiece_next_word(&encoder->tokenizer->vocab, &text)).len;)
        encode_word(encoder, word);
}

void gk_split(gk_encoder *encoder, gk_str text) {
    if (text.len == 0)
        return;
    if (encoder->tokenizer->vocab.kind == GK_VOCAB_BPE)
        split_by_patterns(encoder, text);
    else if (encoder->tokenizer->vocab.kind == GK_VOCAB_WORDPIECE)
        split_for_wordpiece(encoder, text);
    else
        split_at_spaces(encoder, text);
}

void gk_split_finish(gk_encoder *encoder) {
    gk_buf *scratch[] = {&encoder->spans, &encoder->plain, &encoder->spelled,
                         &encoder->pair,  &encoder->nodes, &encoder->heap};
    for (size_t i = 0; i < GK_COUNT(scratch); i++) {
        encoder->failed |= scratch[i]->failed;
        gk_buf_free(scratch[i]);
    }
    encoder->failed |= encoder->texts.failed;
    gk_arena_free(&encoder->texts);
    gk_strmap_free(&encoder->seen);
    pcre2_match_data_free(encoder->match);
    pcre2_match_context_free(encoder->match_limits);
}
