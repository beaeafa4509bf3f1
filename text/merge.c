/* Byte-pair encoding, for SentencePiece and byte-level vocabularies alike: start from characters and keep joining the
 * best pair of neighbours, leftmost on ties. The two differ only in how they rank a pair. */
#include "base/half.h"
#include "text/tokenizer.h"

#define NO_RANK UINT32_MAX

enum { FIRST_WINDOW = 512 };

/* Indexed by the byte of the word at which it starts. */
typedef struct {
    uint32_t len; /* 0 inside another symbol. */
    uint32_t previous;
} symbol;

/* Stale once either of its symbols has grown, which `len` then shows. */
typedef struct {
    uint64_t order; /* The rank, then the start of the left symbol. */
    uint32_t len;
} candidate;

typedef struct {
    gk_encoder *encoder;
    gk_str word;
    symbol *symbols;
    candidate *heap;
    size_t heap_count;
} merger;

static uint32_t rank_by_score(const gk_tokenizer *tokenizer, gk_str joined) {
    gk_token token = gk_ordinary_token(tokenizer, joined);
    if (token < 0)
        return NO_RANK;
    uint32_t bits = gk_f32_bits(0.0f - (tokenizer->vocab.scores ? tokenizer->vocab.scores[token] : 0));
    return bits >> 31 ? ~bits : bits | 1u << 31; /* Integers in the order of the floats. */
}

static uint32_t rank_by_merge(gk_encoder *encoder, gk_str joined, size_t left) {
    char *pair = encoder->pair.data;
    memcpy(pair, joined.ptr, left);
    pair[left] = ' ';
    memcpy(pair + left + 1, joined.ptr + left, joined.len - left);
    int32_t rank = gk_string_index_find(&encoder->tokenizer->merge_ranks, (gk_str){pair, joined.len + 1});
    return rank < 0 ? NO_RANK : (uint32_t)rank;
}

static void push(merger *m, candidate item) {
    size_t at = m->heap_count++;
    for (; at > 0 && m->heap[(at - 1) / 2].order > item.order; at = (at - 1) / 2)
        m->heap[at] = m->heap[(at - 1) / 2];
    m->heap[at] = item;
}

static candidate pop(merger *m) {
    candidate best = m->heap[0], last = m->heap[--m->heap_count];
    size_t at = 0;
    for (size_t child; (child = 2 * at + 1) < m->heap_count; at = child) {
        child += child + 1 < m->heap_count && m->heap[child + 1].order < m->heap[child].order;
        if (m->heap[child].order >= last.order)
            break;
        m->heap[at] = m->heap[child];
    }
    m->heap[at] = last;
    return best;
}

/* The bytes of the symbol at `start` and the next one together; 0 if there is no such pair. */
static uint32_t pair_bytes(const merger *m, uint32_t start) {
    uint32_t left = m->symbols[start].len;
    return left && start + left < m->word.len ? left + m->symbols[start + left].len : 0;
}

static void offer(merger *m, uint32_t start) {
    const gk_tokenizer *tokenizer = m->encoder->tokenizer;
    gk_str joined = {m->word.ptr + start, pair_bytes(m, start)};
    if (joined.len == 0)
        return;
    uint32_t rank = gk_vocab_has_merges(&tokenizer->vocab) ? rank_by_merge(m->encoder, joined, m->symbols[start].len)
                                                           : rank_by_score(tokenizer, joined);
    if (rank != NO_RANK)
        push(m, (candidate){(uint64_t)rank << 32 | start, (uint32_t)joined.len});
}

static void join(merger *m, uint32_t start, uint32_t len) {
    symbol *left = &m->symbols[start];
    left[left->len].len = 0;
    left->len = len;
    if (start + len < m->word.len)
        left[len].previous = start;
    if (start > 0)
        offer(m, left->previous);
    offer(m, start);
}

/* NULL if memory runs out. */
static const symbol *merge(gk_encoder *encoder, gk_str word) {
    encoder->nodes.len = encoder->heap.len = encoder->pair.len = 0;
    /* A candidate for each pair at first; then each join takes one and adds at most two. */
    merger m = {.encoder = encoder,
                .word = word,
                .symbols = gk_buf_extend(&encoder->nodes, word.len * sizeof(symbol)),
                .heap = gk_buf_extend(&encoder->heap, 2 * word.len * sizeof(candidate))};
    if (!m.symbols || !m.heap || !gk_buf_extend(&encoder->pair, word.len + 1))
        return NULL;

    for (uint32_t at = 0, previous = 0; at < word.len; previous = at, at += m.symbols[at].len) {
        m.symbols[at] = (symbol){(uint32_t)gk_char_bytes(word, at), previous};
        if (at > 0)
            offer(&m, previous);
    }
    while (m.heap_count > 0) {
        candidate best = pop(&m);
        if (pair_bytes(&m, (uint32_t)best.order) == best.len)
            join(&m, (uint32_t)best.order, best.len);
    }
    return m.symbols;
}

static void emit_symbol(gk_encoder *encoder, gk_str name) {
    gk_token token = gk_ordinary_token(encoder->tokenizer, name);
    if (token >= 0)
        gk_encoder_emit(encoder, token);
    else
        gk_encode_leftover(encoder, name);
}

/* Merges a window at a time, which keeps time linear and memory small. The result is exact: symbols are the encoding of
 * their text if each two neighbours are the encoding of theirs, as any two from one window are. So each window starts
 * at a symbol from near the end of the one before, and must find that same symbol again. False if one does not. */
static bool merge_in_windows(gk_encoder *encoder, gk_str rest, size_t window) {
    for (size_t shared = 0; rest.len > 0;) {
        bool last = rest.len <= window;
        const symbol *symbols = merge(encoder, (gk_str){rest.ptr, last ? rest.len : window});
        if (!symbols)
            return true;
        size_t at = 0, trusted = last ? rest.len : window - window / 8;
        for (; at < trusted && at + symbols[at].len <= trusted; at += symbols[at].len)
            emit_symbol(encoder, (gk_str){rest.ptr + at, symbols[at].len});
        if (at == 0 || (shared && symbols[0].len != shared))
            return false;
        shared = last ? 0 : symbols[at].len;
        rest = (gk_str){rest.ptr + at, rest.len - at};
    }
    return true;
}

void gk_merge_word(gk_encoder *encoder, gk_str word) {
    size_t start = encoder->tokens.len;
    for (size_t window = FIRST_WINDOW; !merge_in_windows(encoder, word, window); window *= 8)
        encoder->tokens.len = start;
}

static void emit_unknown(gk_encoder *encoder) {
    const gk_vocab *vocab = &encoder->tokenizer->vocab;
    const gk_buf *tokens = &encoder->tokens;
    bool repeats = tokens->len > encoder->word_start &&
                   ((const gk_token *)tokens->data)[tokens->len / sizeof(gk_token) - 1] == vocab->unknown;
    if (vocab->unknown >= 0 && !(repeats && (vocab->flags & GK_VOCAB_FUSE_UNKNOWN)))
        gk_encoder_emit(encoder, vocab->unknown);
}

void gk_encode_leftover(gk_encoder *encoder, gk_str text) {
    const gk_tokenizer *tokenizer = encoder->tokenizer;
    if (tokenizer->vocab.kind == GK_VOCAB_BPE) { /* It drops a byte that it has no token for, unless told not to. */
        for (size_t at = 0; at < text.len; at += gk_char_bytes(text, at)) {
            gk_token token = gk_ordinary_token(tokenizer, (gk_str){text.ptr + at, gk_char_bytes(text, at)});
            if (token >= 0)
                gk_encoder_emit(encoder, token);
            else if (tokenizer->vocab.flags & GK_VOCAB_EMIT_UNKNOWN)
                emit_unknown(encoder);
        }
        return;
    }
    bool has_bytes = true;
    for (size_t i = 0; i < text.len; i++)
        has_bytes &= tokenizer->byte_tokens[(uint8_t)text.ptr[i]] >= 0;
    for (size_t i = 0; has_bytes && i < text.len; i++)
        gk_encoder_emit(encoder, tokenizer->byte_tokens[(uint8_t)text.ptr[i]]);
    if (!has_bytes)
        emit_unknown(encoder);
}
