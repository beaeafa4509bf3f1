/* What is done to a stretch of text before it is cut into words: SentencePiece's rules, a Unicode form, and then the
 * changes to white space. */
#include <utf8proc.h>

#include "text/tokenizer.h"

enum {
    MAX_MARKS = 256,      /* Sorting a letter's marks is quadratic, so a longer run is done in parts. */
    MAX_RULE_BYTES = 256, /* Of either side of a rule: bounds the work at each byte of text. */
};

/* Moves the buffer's text to the arena. */
static gk_str keep(gk_arena *arena, gk_buf *buf) {
    gk_str text = gk_arena_str(arena, gk_buf_str(buf));
    arena->failed |= buf->failed || buf->len > GK_MAX_TEXT_BYTES;
    gk_buf_free(buf);
    return arena->failed ? gk_cstr("") : text;
}

/* ---- Characters */

uint32_t gk_first_char(gk_str text) {
    uint32_t c;
    return text.len && gk_utf8_decode(text, &c) ? c : 0;
}

/* The bytes of the last character, with the quote after it if it has one. */
static size_t last_char_bytes(gk_str text) {
    size_t len = GK_MIN(text.len, 1 + (size_t)(text.len && text.ptr[text.len - 1] == GK_QUOTE));
    while (len < text.len && len < 5 && (text.ptr[text.len - len] & 0xc0) == 0x80)
        len++;
    return len;
}

uint32_t gk_last_char(gk_str text) {
    size_t len = last_char_bytes(text);
    gk_str last = {text.ptr + text.len - len, len};
    return len && gk_char_bytes(last, 0) + (last.ptr[len - 1] == GK_QUOTE) == len ? gk_first_char(last) : 0;
}

static bool is_space(uint32_t c, bool marked) {
    if (c == ' ')
        return !marked;
    utf8proc_category_t category = utf8proc_category((utf8proc_int32_t)c);
    return (c >= '\t' && c <= '\r') || c == 0x85 ||
           (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

size_t gk_leading_space(gk_str text, bool marked) {
    size_t len = 0;
    while (is_space(gk_first_char((gk_str){text.ptr + len, text.len - len}), marked)) {
        len += gk_char_bytes(text, len);
        len += len < text.len && text.ptr[len] == GK_QUOTE;
    }
    return len;
}

size_t gk_trailing_space(gk_str text, bool marked) {
    gk_str rest = text;
    while (is_space(gk_last_char(rest), marked))
        rest.len -= last_char_bytes(rest);
    return text.len - rest.len;
}

/* ---- SentencePiece's rules: the size of a trie in bytes, the trie, and replacements that end in NULs. The trie is a
 * double array of 32-bit units, in which a child's place is its parent's base XOR its byte. */

static uint32_t word_at(gk_str rules, size_t index) {
    const uint8_t *b = (const uint8_t *)rules.ptr + 4 * index;
    return b[0] | (uint32_t)b[1] << 8 | (uint32_t)b[2] << 16 | (uint32_t)b[3] << 24;
}

/* Beyond the trie lies a unit that matches no byte and gives no replacement. */
static uint32_t unit_at(gk_str rules, uint32_t place) {
    return place < word_at(rules, 0) / 4 ? word_at(rules, 1 + (size_t)place) : UINT32_MAX;
}

static uint32_t base_of(uint32_t place, uint32_t unit) {
    return place ^ unit >> 10 << (unit & 0x200 ? 8 : 0);
}

/* The bytes of the longest rule that the text starts with; 0 if there is none. */
static size_t match_rule(gk_str rules, gk_str text, gk_str *replacement) {
    size_t longest = 0;
    uint32_t base = base_of(0, unit_at(rules, 0));
    for (size_t i = 0; i < GK_MIN(text.len, MAX_RULE_BYTES) && text.ptr[i]; i++) {
        uint32_t byte = (uint8_t)text.ptr[i], unit = unit_at(rules, base ^ byte);
        if ((unit & 0x800000ff) != byte)
            break;
        base = base_of(base ^ byte, unit);
        uint64_t start = 4 + (uint64_t)word_at(rules, 0) + (unit_at(rules, base) & INT32_MAX);
        if ((unit & 0x100) && start < rules.len) {
            longest = i + 1;
            *replacement =
                (gk_str){rules.ptr + start, strnlen(rules.ptr + start, GK_MIN(rules.len - start, MAX_RULE_BYTES))};
        }
    }
    return longest;
}

static gk_str apply_rules(gk_str rules, gk_arena *arena, gk_str text) {
    gk_buf out = {0};
    for (size_t at = 0, len; at < text.len && out.len <= GK_MAX_TEXT_BYTES; at += len) {
        gk_str piece;
        if (!(len = match_rule(rules, (gk_str){text.ptr + at, text.len - at}, &piece)))
            piece = (gk_str){text.ptr + at, len = gk_char_bytes(text, at)};
        gk_buf_append(&out, piece.ptr, piece.len);
    }
    return keep(arena, &out);
}

gk_status gk_normalize_prepare(const gk_tokenizer *tokenizer, gk_error *err) {
    gk_str rules = tokenizer->vocab.charsmap;
    if (rules.len && (rules.len < 4 || word_at(rules, 0) > rules.len - 4))
        return gk_fail(err, GK_ERR_FORMAT,
                       "%s: tokenizer.ggml.precompiled_charsmap is cut off; take another file's tokenizer",
                       tokenizer->path);
    unsigned flags = tokenizer->vocab.flags;
    if (tokenizer->vocab.kind != GK_VOCAB_WORDPIECE && (flags & (GK_VOCAB_LOWERCASE | GK_VOCAB_STRIP_ACCENTS)))
        return gk_fail(
            err, GK_ERR_UNSUPPORTED,
            "%s: ggkit cannot apply tokenizer.ggml.normalizer.%s, except in WordPiece; to do without, remove that key",
            tokenizer->path, flags & GK_VOCAB_LOWERCASE ? "lowercase" : "strip_accents");
    return GK_OK;
}

/* ---- Unicode's forms. Nothing joins an ASCII character to what precedes it, so only the runs between them change. */

/* Where the valid characters beyond ASCII that start at `at` end. */
static size_t run_end(gk_str text, size_t at) {
    for (size_t marks = 0; at < text.len && marks < MAX_MARKS; at += gk_char_bytes(text, at)) {
        uint32_t c = gk_first_char((gk_str){text.ptr + at, text.len - at});
        if (c < 0x80)
            break;
        utf8proc_category_t category = utf8proc_category((utf8proc_int32_t)c);
        bool mark =
            category == UTF8PROC_CATEGORY_LM || category == UTF8PROC_CATEGORY_MN || category == UTF8PROC_CATEGORY_MC;
        marks = mark ? marks + 1 : 0;
    }
    return at;
}

static void append_in_form(gk_buf *out, gk_buf *scratch, gk_str run, utf8proc_option_t form) {
    utf8proc_int32_t *chars;
    utf8proc_ssize_t room, count = (utf8proc_ssize_t)run.len;
    do {
        room = count;
        scratch->len = 0;
        if (!(chars = gk_buf_extend(scratch, ((size_t)room + 1) * sizeof *chars)))
            return;
        count = utf8proc_decompose((const utf8proc_uint8_t *)run.ptr, (utf8proc_ssize_t)run.len, chars, room, form);
    } while (count > room);
    utf8proc_ssize_t len = count < 0 ? count : utf8proc_reencode(chars, count, form);
    gk_buf_append(out, len < 0 ? run.ptr : (const char *)chars, len < 0 ? run.len : (size_t)len);
}

static gk_str in_form(gk_arena *arena, gk_str text, utf8proc_option_t form) {
    gk_buf out = {0}, scratch = {0};
    size_t done = 0;
    for (size_t at = 0; at < text.len; at = GK_MAX(at + 1, done)) {
        size_t end = (uint8_t)text.ptr[at] < 0x80 ? at : run_end(text, at);
        if (end == at)
            continue;
        size_t start = at - (at > done && (uint8_t)text.ptr[at - 1] < 0x80);
        gk_buf_append(&out, text.ptr + done, start - done);
        append_in_form(&out, &scratch, (gk_str){text.ptr + start, end - start}, form);
        done = end;
    }
    if (done == 0)
        return text;
    gk_buf_append(&out, text.ptr + done, text.len - done);
    out.failed |= scratch.failed;
    gk_buf_free(&scratch);
    return keep(arena, &out);
}

gk_str gk_normalize_unicode(const gk_vocab *vocab, gk_arena *arena, gk_str text) {
    if (!(vocab->flags & GK_VOCAB_UNICODE_FORMS))
        return text;
    return in_form(arena, text,
                   UTF8PROC_STABLE | (vocab->flags & (GK_VOCAB_NFKC | GK_VOCAB_NFKD) ? UTF8PROC_COMPAT : 0) |
                       (vocab->flags & (GK_VOCAB_NFC | GK_VOCAB_NFKC) ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE));
}

/* ---- BERT's normalizer: controls go, white space becomes U+0020, and accents and capitals go if it is set so. */

static bool is_dropped(uint32_t c, bool strip_accents) {
    utf8proc_category_t category = utf8proc_category((utf8proc_int32_t)c);
    return c == 0xfffd || (category >= UTF8PROC_CATEGORY_CC && c != '\t' && c != '\n' && c != '\r') ||
           (strip_accents && category == UTF8PROC_CATEGORY_MN);
}

static gk_str clean_for_wordpiece(const gk_vocab *vocab, gk_arena *arena, gk_str text) {
    bool lower = !(vocab->flags & GK_VOCAB_KEEP_CASE);
    bool strip = (vocab->flags & GK_VOCAB_STRIP_ACCENTS) || (lower && !(vocab->flags & GK_VOCAB_KEEP_ACCENTS));
    if (strip)
        text = in_form(arena, text, UTF8PROC_STABLE | UTF8PROC_DECOMPOSE);
    gk_buf out = {0};
    for (size_t at = 0, len; at < text.len; at += len) {
        len = gk_char_bytes(text, at);
        uint32_t c = gk_first_char((gk_str){text.ptr + at, len});
        utf8proc_uint8_t bytes[4];
        if (len == 1 && (uint8_t)text.ptr[at] >= 0x80) {
            gk_buf_append(&out, text.ptr + at, 1);
        } else if (lower && c == 0x130) { /* The one letter whose small form is two characters. */
            gk_buf_append(&out, "i\xcc\x87", 3);
        } else if (!is_dropped(c, strip)) {
            utf8proc_int32_t kept = is_space(c, false) ? ' ' : (utf8proc_int32_t)c;
            gk_buf_append(&out, bytes, (size_t)utf8proc_encode_char(lower ? utf8proc_tolower(kept) : kept, bytes));
        }
    }
    return keep(arena, &out);
}

/* ---- White space */

gk_str gk_words_only(gk_arena *arena, gk_str text) {
    gk_buf out = {0};
    bool parted = false;
    for (size_t at = 0, len; at < text.len; at += len) {
        len = gk_char_bytes(text, at);
        bool space = is_space(gk_first_char((gk_str){text.ptr + at, len}), false);
        if (!space && parted && out.len > 0)
            gk_buf_append(&out, " ", 1);
        if (!space)
            gk_buf_append(&out, text.ptr + at, len);
        parted = space;
    }
    return keep(arena, &out);
}

static gk_str collapse_spaces(gk_arena *arena, gk_str text) {
    char *copy = GK_NEW(arena, char, text.len);
    size_t len = 0;
    for (size_t i = 0; copy && i < text.len; i++)
        if (i == 0 || text.ptr[i] != ' ' || text.ptr[i - 1] != ' ')
            copy[len++] = text.ptr[i];
    return (gk_str){copy ? copy : "", len};
}

static gk_str without(gk_str text, size_t first, size_t last) {
    return (gk_str){text.ptr + first, text.len - first - GK_MIN(last, text.len - first)};
}

gk_str gk_with_space_first(gk_arena *arena, gk_str text) {
    char *copy = GK_NEW(arena, char, text.len + 1);
    if (!copy)
        return text;
    copy[0] = ' ';
    memcpy(copy + 1, text.ptr, text.len);
    return (gk_str){copy, text.len + 1};
}

gk_str gk_normalize(const gk_vocab *vocab, gk_arena *arena, gk_str text, bool may_prefix) {
    bool sentencepiece = vocab->kind != GK_VOCAB_BPE;
    if (vocab->charsmap.len)
        text = apply_rules(vocab->charsmap, arena, text);
    text = gk_normalize_unicode(vocab, arena, text);
    if (vocab->kind == GK_VOCAB_WORDPIECE)
        return clean_for_wordpiece(vocab, arena, text);
    text = without(text, vocab->flags & GK_VOCAB_STRIP_LEFT ? gk_leading_space(text, false) : 0,
                   vocab->flags & GK_VOCAB_STRIP_RIGHT ? gk_trailing_space(text, false) : 0);
    if (vocab->flags & GK_VOCAB_COLLAPSE_SPACES) {
        text = collapse_spaces(arena, text);
    } else if (sentencepiece && vocab->remove_extra_whitespaces) {
        text = collapse_spaces(arena, text);
        text = without(text, gk_str_starts(text, " "), gk_str_ends(text, " "));
    }
    bool prefix = sentencepiece && vocab->add_space_prefix && !vocab->prepend && may_prefix && text.len > 0;
    return prefix ? gk_with_space_first(arena, text) : text;
}
