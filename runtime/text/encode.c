/* Text to tokens: finds the special tokens, leftmost and then longest, and hands on what lies between them.
 *
 * Quoting puts a byte that UTF-8 never uses after each character that could begin a special token. No name matches
 * across it, and it is dropped before the text is cut into words, so quoted text gets the tokens of plain text. */
#include "runtime/text/tokenizer.h"

static const gk_prefix *special_at(const gk_tokenizer *tokenizer, gk_str text, unsigned flags) {
    unsigned traits = GK_TRAIT_ADDED | (flags & GK_TOKENIZE_SPECIAL ? GK_TRAIT_CONTROL : 0);
    const gk_prefix *longest = NULL;
    gk_prefix_walk walk = {&tokenizer->specials, text};
    for (const gk_prefix *special; (special = gk_prefix_next(&walk));) {
        size_t len = special->text.len;
        bool quoted = (flags & GK_TOKENIZE_QUOTED) && len < text.len && text.ptr[len] == GK_QUOTE;
        if ((tokenizer->traits[special->token] & traits) && !quoted)
            longest = special;
    }
    return longest;
}

void gk_quote(const gk_tokenizer *tokenizer, gk_buf *out, gk_str text, bool keep_tags) {
    bool begins_special[256] = {false};
    for (size_t i = 0; i < tokenizer->specials.count; i++) {
        const gk_prefix *special = &tokenizer->specials.items[i];
        begins_special[(uint8_t)special->text.ptr[0]] |= !(tokenizer->traits[special->token] & GK_TRAIT_ORDINARY);
    }
    for (size_t at = 0, len; at < text.len; at += len) {
        gk_str rest = {text.ptr + at, text.len - at};
        const gk_prefix *tag = keep_tags ? special_at(tokenizer, rest, GK_TOKENIZE_SPECIAL) : NULL;
        bool keep = tag && (tokenizer->traits[tag->token] & GK_TRAIT_ADDED);
        len = keep ? tag->text.len : gk_char_bytes(text, at);
        gk_str piece = rest.ptr[0] == GK_QUOTE ? gk_cstr("\xef\xbf\xbd") : (gk_str){rest.ptr, len};
        gk_buf_append(out, piece.ptr, piece.len);
        if (!keep && begins_special[(uint8_t)piece.ptr[0]])
            gk_buf_append(out, &(char){GK_QUOTE}, 1);
    }
}

/* Encodes text[start] to text[end]. `copy` is NULL, or has room for all the text, which is then quoted. */
static void encode_between(gk_encoder *encoder, const char *text, size_t start, size_t end, char *copy) {
    size_t len = 0;
    for (size_t i = start; copy && i < end; i++)
        if (text[i] != GK_QUOTE)
            copy[start + len++] = text[i];
    if (end > start)
        gk_split(encoder, copy ? (gk_str){copy + start, len} : (gk_str){text + start, end - start});
    encoder->continues = false;
}

static void encode_text(gk_encoder *encoder, const char *text, size_t len, unsigned flags) {
    char *copy = flags & GK_TOKENIZE_QUOTED ? gk_buf_extend(&encoder->unquoted, len) : NULL;
    size_t start = 0;
    for (size_t at = 0; at < len;) {
        const gk_prefix *special = special_at(encoder->tokenizer, (gk_str){text + at, len - at}, flags);
        if (special) {
            encode_between(encoder, text, start, at, copy);
            gk_encoder_emit(encoder, special->token);
            start = at += special->text.len;
        } else {
            at++;
        }
    }
    encode_between(encoder, text, start, len, copy);
}

gk_status gk_tokenize(const gk_tokenizer *tokenizer, const char *text, size_t len, unsigned flags, gk_token **tokens,
                      size_t *count, gk_error *err) {
    if (len > GK_MAX_TEXT_BYTES)
        return gk_fail(err, GK_ERR_LIMIT, "the text has %s and the limit is %s; tokenize it in parts",
                       gk_format_bytes(len).text, gk_format_bytes(GK_MAX_TEXT_BYTES).text);
    const gk_vocab *vocab = &tokenizer->vocab;
    gk_encoder encoder = {tokenizer, .continues = flags & GK_TOKENIZE_CONTINUE};
    if ((flags & GK_TOKENIZE_BOS) && vocab->add_bos && vocab->bos >= 0)
        gk_encoder_emit(&encoder, vocab->bos);
    encode_text(&encoder, text, len, flags);
    if ((flags & GK_TOKENIZE_BOS) && vocab->add_eos && vocab->eos >= 0)
        gk_encoder_emit(&encoder, vocab->eos);
    gk_encoder_emit(&encoder, -1); /* A spare, so that no tokens are still an allocation. */
    gk_split_finish(&encoder);
    if (encoder.failed || encoder.tokens.failed) {
        gk_buf_free(&encoder.tokens);
        return gk_fail_memory(err);
    }
    *tokens = (gk_token *)encoder.tokens.data;
    *count = encoder.tokens.len / sizeof(gk_token) - 1;
    return GK_OK;
}
