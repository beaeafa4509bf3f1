/* BERT's WordPiece: a word is the longest token that it starts with, then the longest that the rest starts with, and so
 * on. GGUF puts a space mark before the tokens that begin a word, where BERT puts ## before the others. */
#include <utf8proc.h>

#include "text/tokenizer.h"

/* The blocks that the tokenizers library takes for Chinese. It starts the last but one 256 characters late. */
static bool is_ideograph(uint32_t c) {
    static const uint32_t blocks[][2] = {{0x3400, 0x4dbf},   {0x4e00, 0x9fff},   {0xf900, 0xfaff},  {0x20000, 0x2a6df},
                                         {0x2a700, 0x2b81f}, {0x2b920, 0x2ceaf}, {0x2f800, 0x2fa1f}};
    for (size_t i = 0; i < GK_COUNT(blocks) && c >= blocks[i][0]; i++)
        if (c <= blocks[i][1])
            return true;
    return false;
}

static bool stands_alone(const gk_vocab *vocab, uint32_t c) {
    utf8proc_category_t category = utf8proc_category((utf8proc_int32_t)c);
    return (category >= UTF8PROC_CATEGORY_PC && category <= (c < 0x80 ? UTF8PROC_CATEGORY_SO : UTF8PROC_CATEGORY_PO)) ||
           (is_ideograph(c) && !(vocab->flags & GK_VOCAB_JOIN_IDEOGRAPHS));
}

gk_str gk_wordpiece_next_word(const gk_vocab *vocab, gk_str *text) {
    while (text->len > 0 && text->ptr[0] == ' ')
        text->ptr++, text->len--;
    gk_str word = {text->ptr, 0};
    for (bool alone = false; !alone && word.len < text->len && text->ptr[word.len] != ' ';) {
        alone = stands_alone(vocab, gk_first_char((gk_str){text->ptr + word.len, text->len - word.len}));
        if (!alone || word.len == 0)
            word.len += gk_char_bytes(*text, word.len);
    }
    *text = (gk_str){text->ptr + word.len, text->len - word.len};
    return word;
}

/* The word's own U+2581 must not pass for the mark, nor the mark for it. */
static const gk_prefix *longest_piece(const gk_tokenizer *tokenizer, gk_str rest, bool first) {
    if (!first && gk_str_starts(rest, GK_SPACE_MARK))
        rest.len = GK_SPACE_MARK_BYTES;
    gk_prefix_walk walk = {.set = &tokenizer->pieces, .text = rest};
    const gk_prefix *longest = NULL;
    for (const gk_prefix *piece; (piece = gk_prefix_next(&walk));)
        if (!first || piece->text.len > GK_SPACE_MARK_BYTES)
            longest = piece;
    return longest;
}

void gk_wordpiece_word(gk_encoder *encoder, gk_str word) {
    const gk_vocab *vocab = &encoder->tokenizer->vocab;
    size_t chars = 0, at = 0;
    for (size_t i = GK_SPACE_MARK_BYTES; i < word.len; i += gk_char_bytes(word, i))
        chars++;
    for (const gk_prefix *piece; chars <= vocab->max_word_chars && at < word.len; at += piece->text.len) {
        if (!(piece = longest_piece(encoder->tokenizer, (gk_str){word.ptr + at, word.len - at}, at == 0)))
            break;
        gk_encoder_emit(encoder, piece->token);
    }
    if (at == word.len)
        return;
    encoder->tokens.len = encoder->word_start;
    if (vocab->unknown >= 0)
        gk_encoder_emit(encoder, vocab->unknown);
}
