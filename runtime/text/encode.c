/* Text to tokens: finds the special tokens, leftmost and then longest, and hands on what lies between them. */
#include "runtime/text/tokenizer.h"

static const gk_prefix *special_at(const gk_tokenizer *tokenizer, gk_str text, unsigned traits) {
    const gk_prefix *longest = NULL;
    gk_prefix_walk walk = {&tokenizer->specials, text};
    for (const gk_prefix *special; (special = gk_prefix_next(&walk));)
        if (tokenizer->traits[special->token] & traits)
            longest = special;
    return longest;
}

gk_status gk_tokenize(const gk_tokenizer *tokenizer, const char *text, size_t len, unsigned flags, gk_token **tokens,
                      size_t *count, gk_error *err) {
    if (len > GK_MAX_TEXT_BYTES)
        return gk_fail(err, GK_ERR_LIMIT, "the text has %s and the limit is %s; tokenize it in parts",
                       gk_format_bytes(len).text, gk_format_bytes(GK_MAX_TEXT_BYTES).text);
    const gk_vocab *vocab = &tokenizer->vocab;
    gk_encoder encoder = {tokenizer};
    if ((flags & GK_TOKENIZE_BOS) && vocab->add_bos && vocab->bos >= 0)
        gk_encoder_emit(&encoder, vocab->bos);

    unsigned traits = GK_TRAIT_ADDED | (flags & GK_TOKENIZE_SPECIAL ? GK_TRAIT_CONTROL : 0);
    size_t start = 0;
    for (size_t at = 0; at < len;) {
        const gk_prefix *special = special_at(tokenizer, (gk_str){text + at, len - at}, traits);
        if (!special) {
            at++;
            continue;
        }
        gk_split(&encoder, (gk_str){text + start, at - start});
        gk_encoder_emit(&encoder, special->token);
        start = at += special->text.len;
    }
    if (start < len)
        gk_split(&encoder, (gk_str){text + start, len - start});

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
