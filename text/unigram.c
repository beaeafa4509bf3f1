/* The unigram model: of all the ways to cut a word into tokens, take the one whose scores have the largest sum. */
#include "text/tokenizer.h"

/* The best way found to reach a byte of the word. */
typedef struct {
    double score;
    gk_token token; /* The last one on the way; -1 for a character that no token covers. */
    uint32_t len;   /* Its bytes; 0 until some way is found. */
    uint32_t next;  /* Once the best way through the word is known, where it goes from here. */
} node;

static void consider(node *from, gk_token token, size_t len, float score) {
    node *to = from + len;
    if (to->len == 0 || from->score + score > to->score)
        *to = (node){.score = from->score + score, .token = token, .len = (uint32_t)len};
}

void gk_unigram_word(gk_encoder *encoder, gk_str word) {
    const gk_tokenizer *tokenizer = encoder->tokenizer;
    const float *scores = tokenizer->vocab.scores;
    encoder->nodes.len = 0;
    node *nodes = gk_buf_extend(&encoder->nodes, (word.len + 1) * sizeof(node));
    if (!nodes)
        return;

    for (size_t at = 0, len; at < word.len; at += len) {
        len = gk_char_bytes(word, at);
        bool covered = false;
        gk_prefix_walk walk = {.set = &tokenizer->pieces, .text = {word.ptr + at, word.len - at}};
        for (const gk_prefix *piece; (piece = gk_prefix_next(&walk));) {
            consider(&nodes[at], piece->token, piece->text.len, scores ? scores[piece->token] : 0);
            covered |= piece->text.len == len;
        }
        if (!covered)
            consider(&nodes[at], -1, len, tokenizer->unknown_score);
    }

    for (size_t at = word.len; at > 0; at -= nodes[at].len)
        nodes[at - nodes[at].len].next = (uint32_t)at;
    for (size_t at = 0, end; at < word.len; at = end) {
        end = nodes[at].next;
        if (nodes[end].token >= 0) {
            gk_encoder_emit(encoder, nodes[end].token);
            continue;
        }
        while (end < word.len && nodes[nodes[end].next].token < 0) /* A run of unknown characters is one token. */
            end = nodes[end].next;
        gk_encode_leftover(encoder, (gk_str){word.ptr + at, end - at});
    }
}
