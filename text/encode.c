/* Text to tokens: finds the special tokens, leftmost and then longest, and hands on what lies between them. As in
 * the tokenizers library there are two rounds: one on the text as given, and one on each stretch once it is normalized.
 *
 * Quoting puts a byte that UTF-8 never uses after each character that could begin a special token. No name matches
 * across it, and it is dropped before the text is cut into words, so quoted text gets the tokens of plain text. */
#include "text/tokenizer.h"

#include <utf8proc.h>

/* Flags of gk_tokenize that only this file uses. */
enum {
    NOT_FIRST = 1 << 18,    /* The stretch does not begin the text. */
    FIRST_ROUND = 1 << 19,  /* Tokens with GK_TRAIT_NORMALIZED do not count yet. */
    SECOND_ROUND = 1 << 20, /* Only they count. */
};

static const gk_prefix *special_at(const gk_tokenizer *tokenizer, gk_str text, unsigned flags) {
    unsigned passed =
        (flags & GK_TOKENIZE_SPECIAL ? 0 : GK_TRAIT_CONTROL) | (flags & FIRST_ROUND ? GK_TRAIT_NORMALIZED : 0);
    const gk_prefix *longest = NULL;
    gk_prefix_walk walk = {.set = flags & SECOND_ROUND ? &tokenizer->normalized_specials : &tokenizer->specials,
                           .text = text};
    for (const gk_prefix *special; (special = gk_prefix_next(&walk));) {
        size_t len = special->text.len;
        bool quoted = (flags & GK_TOKENIZE_QUOTED) && len < text.len && text.ptr[len] == GK_QUOTE;
        if (!(tokenizer->traits[special->token] & passed) && !quoted)
            longest = special;
    }
    return longest;
}

/* Whether normalization could make markup out of other characters, as NFKC makes < out of U+FF1C. */
static bool can_forge_markup(const gk_tokenizer *tokenizer) {
    const gk_prefixes *set = &tokenizer->normalized_specials;
    bool replaces = (tokenizer->vocab.flags & (GK_VOCAB_NFKC | GK_VOCAB_NFKD)) || tokenizer->vocab.charsmap.len;
    for (size_t i = 0; replaces && i < set->count; i++)
        if (!(tokenizer->traits[set->items[i].token] & GK_TRAIT_ORDINARY))
            return true;
    return false;
}

void gk_quote(const gk_tokenizer *tokenizer, gk_buf *out, gk_str text, bool keep_tags) {
    bool begins_special[256] = {false};
    memset(begins_special + 128, can_forge_markup(tokenizer), 128);
    for (size_t i = 0; i < tokenizer->specials.count; i++) {
        const gk_prefix *special = &tokenizer->specials.items[i];
        begins_special[(uint8_t)special->text.ptr[0]] |= !(tokenizer->traits[special->token] & GK_TRAIT_ORDINARY);
    }
    for (size_t i = 0; i < tokenizer->normalized_specials.count; i++) {
        const gk_prefix *special = &tokenizer->normalized_specials.items[i];
        size_t first = special->text.len > 1 && special->text.ptr[0] == ' '; /* Quoting spaces would hinder `trim`. */
        begins_special[(uint8_t)special->text.ptr[first]] |= !(tokenizer->traits[special->token] & GK_TRAIT_ORDINARY);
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

static gk_str unquoted(gk_encoder *encoder, gk_str text) {
    char *copy = memchr(text.ptr, GK_QUOTE, text.len) ? GK_NEW(&encoder->texts, char, text.len) : NULL;
    if (!copy)
        return text;
    size_t len = 0;
    for (size_t i = 0; i < text.len; i++)
        if (text.ptr[i] != GK_QUOTE)
            copy[len++] = text.ptr[i];
    /* A quote may have parted a letter from its accent. */
    return gk_normalize_unicode(&encoder->tokenizer->vocab, &encoder->texts, (gk_str){copy, len});
}

/* Metaspace and ByteLevel put a space only before text that has none. */
static bool lacks_space(const gk_vocab *vocab, gk_str text, unsigned flags) {
    if ((flags & GK_TOKENIZE_CONTINUE) || text.len == 0 || text.ptr[0] == ' ')
        return false;
    if (vocab->kind == GK_VOCAB_BPE)
        return vocab->flags & GK_VOCAB_PREFIX_SPACE;
    return vocab->add_space_prefix && !gk_str_starts(text, GK_SPACE_MARK) &&
           (vocab->prepend == GK_PREPEND_ALWAYS || (vocab->prepend == GK_PREPEND_FIRST && !(flags & NOT_FIRST)));
}

static void encode_round(gk_encoder *encoder, gk_str text, unsigned flags);

/* Encodes text[start] to text[end], where this round found no token. */
static void encode_between(gk_encoder *encoder, const char *text, size_t start, size_t end, unsigned flags) {
    const gk_vocab *vocab = &encoder->tokenizer->vocab;
    if (end <= start)
        return;
    gk_str stretch = {text + start, end - start};
    if (start > 0)
        flags = (flags | NOT_FIRST) & ~(unsigned)GK_TOKENIZE_CONTINUE;
    if (flags & FIRST_ROUND) {
        stretch = gk_normalize(vocab, &encoder->texts, stretch, !(flags & GK_TOKENIZE_CONTINUE));
        encode_round(encoder, stretch, flags ^ (FIRST_ROUND | SECOND_ROUND));
        return;
    }
    if (flags & GK_TOKENIZE_QUOTED)
        stretch = unquoted(encoder, stretch);
    if (vocab->flags & GK_VOCAB_WORDS_ONLY)
        stretch = gk_words_only(&encoder->texts, stretch);
    gk_split(encoder, lacks_space(vocab, stretch, flags) ? gk_with_space_first(&encoder->texts, stretch) : stretch);
}

/* Unicode's \w: letters, marks, decimal and letter numbers, connectors, joiners and letters in circles or squares. */
static bool is_word_char(uint32_t c) {
    utf8proc_category_t category = utf8proc_category((utf8proc_int32_t)c);
    return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) || category == UTF8PROC_CATEGORY_PC ||
           c == 0x200c || c == 0x200d || (c >= 0x24b6 && c <= 0x24e9) ||
           (c >= 0x1f130 && c <= 0x1f189 && (c - 0x1f130) % 32 < 26);
}

static void encode_round(gk_encoder *encoder, gk_str text, unsigned flags) {
    const gk_tokenizer *tokenizer = encoder->tokenizer;
    size_t start = 0, space_end = 0; /* A run of white space is measured once, however many tokens are in it. */
    bool marked = (flags & SECOND_ROUND) && gk_normalizer_marks_spaces(&tokenizer->vocab);
    const gk_prefixes *set = flags & SECOND_ROUND ? &tokenizer->normalized_specials : &tokenizer->specials;
    for (size_t at = 0, end; set->count > 0 && at < text.len; at = end) {
        uint8_t byte = (uint8_t)text.ptr[at];
        bool possible = set->starts[byte] < set->starts[byte + 1];
        const gk_prefix *special =
            possible ? special_at(tokenizer, (gk_str){text.ptr + at, text.len - at}, flags) : NULL;
        end = at + (special ? special->text.len : 1);
        if (!special)
            continue;
        unsigned traits = tokenizer->traits[special->token];
        if ((traits & GK_TRAIT_SINGLE_WORD) && (is_word_char(gk_last_char((gk_str){text.ptr, at})) ||
                                                is_word_char(gk_first_char((gk_str){text.ptr + end, text.len - end}))))
            continue;
        if ((traits & GK_TRAIT_LSTRIP) && at > start)
            at -= gk_trailing_space((gk_str){text.ptr + start, at - start}, marked);
        encode_between(encoder, text.ptr, start, at, flags);
        gk_encoder_emit(encoder, special->token);
        if ((traits & GK_TRAIT_RSTRIP) && space_end < end)
            space_end = end + gk_leading_space((gk_str){text.ptr + end, text.len - end}, marked);
        start = traits & GK_TRAIT_RSTRIP ? space_end : end;
    }
    encode_between(encoder, text.ptr, start, text.len, flags);
}

gk_status gk_tokenize(const gk_tokenizer *tokenizer, const char *text, size_t len, unsigned flags, gk_token **tokens,
                      size_t *count, gk_error *err) {
    if (len > GK_MAX_TEXT_BYTES)
        return gk_fail(err, GK_ERR_LIMIT, "the text has %s and the limit is %s; tokenize it in parts",
                       gk_format_bytes(len).text, gk_format_bytes(GK_MAX_TEXT_BYTES).text);
    const gk_vocab *vocab = &tokenizer->vocab;
    gk_encoder encoder = {.tokenizer = tokenizer};
    if ((flags & GK_TOKENIZE_BOS) && vocab->add_bos && vocab->bos >= 0)
        gk_encoder_emit(&encoder, vocab->bos);
    encode_round(&encoder, (gk_str){text, len}, (flags & (NOT_FIRST - 1)) | FIRST_ROUND);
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
