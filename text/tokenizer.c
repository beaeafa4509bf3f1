/* Making a tokenizer, and turning tokens back into text. This is on the path to the first token, so it makes one hash
 * insertion per token and per merge, and leaves everything else until a text needs it. */
#include "text/tokenizer.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include <utf8proc.h>

static int type_of(const gk_tokenizer *tokenizer, size_t token) {
    return tokenizer->vocab.types ? tokenizer->vocab.types[token] : GK_TOKEN_NORMAL;
}

static gk_status index_strings(gk_tokenizer *tokenizer, gk_error *err) {
    const gk_vocab *vocab = &tokenizer->vocab;
    size_t merges = gk_vocab_has_merges(vocab) ? vocab->merge_count : 0;
    if (!gk_string_index_build(&tokenizer->ids, &tokenizer->arena, vocab->tokens, vocab->count) ||
        !gk_string_index_build(&tokenizer->merge_ranks, &tokenizer->arena, vocab->merges, merges))
        return gk_fail_memory(err);
    return tokenizer->ids.has_repeats ? gk_vocab_check_unique(vocab, tokenizer->path, err) : GK_OK;
}

static uint8_t traits_of_type(int type, gk_str name) {
    switch (type) {
    case GK_TOKEN_UNKNOWN:
    case GK_TOKEN_CONTROL: return GK_TRAIT_CONTROL;
    case GK_TOKEN_USER: /* Tags such as <think> are markup; other added tokens are words or runs of spaces. */
        return GK_TRAIT_ADDED | (gk_str_starts(name, "<") || gk_str_starts(name, "[") ? 0 : GK_TRAIT_ORDINARY);
    case GK_TOKEN_UNUSED:
    case GK_TOKEN_BYTE: return 0;
    default: return GK_TRAIT_ORDINARY;
    }
}

/* Phi-3's special tokens take the white space after them. llama.cpp's files do not say so, and it goes by the name. */
static void strip_as_phi3(gk_tokenizer *tokenizer) {
    const gk_vocab *vocab = &tokenizer->vocab;
    gk_str name = gk_meta_string(tokenizer->meta, "general.name");
    bool phi3 = false;
    for (size_t at = 0; at + 4 <= name.len; at++)
        phi3 |= strncasecmp(name.ptr + at, "phi3", 4) == 0 ||
                (at + 5 <= name.len && strncasecmp(name.ptr + at, "phi-3", 5) == 0);
    if (!phi3 || gk_meta_get(tokenizer->meta, GK_RSTRIP_KEY))
        return;
    for (size_t i = 0; i < vocab->count; i++)
        if ((tokenizer->traits[i] & (GK_TRAIT_CONTROL | GK_TRAIT_ADDED)) && !gk_str_is(vocab->tokens[i], "<unk>") &&
            !gk_str_is(vocab->tokens[i], "<s>") && !gk_str_is(vocab->tokens[i], "<|endoftext|>"))
            tokenizer->traits[i] |= GK_TRAIT_RSTRIP;
}

static void assign_traits(gk_tokenizer *tokenizer) {
    const gk_vocab *vocab = &tokenizer->vocab;
    for (size_t i = 0; i < vocab->count; i++)
        tokenizer->traits[i] = traits_of_type(type_of(tokenizer, i), vocab->tokens[i]);
    const gk_token named[] = {vocab->bos, vocab->eos, vocab->eot};
    for (size_t i = 0; i < GK_COUNT(named); i++) /* A file may give no types, or call </s> a word. */
        if (named[i] >= 0 && gk_str_starts(vocab->tokens[named[i]], "<") && gk_str_ends(vocab->tokens[named[i]], ">"))
            tokenizer->traits[named[i]] = GK_TRAIT_CONTROL;
    gk_mark_end_tokens(tokenizer);
    strip_as_phi3(tokenizer);
    static const uint8_t of_set[GK_SET_COUNT] = {[GK_SET_LSTRIP] = GK_TRAIT_LSTRIP,
                                                 [GK_SET_RSTRIP] = GK_TRAIT_RSTRIP,
                                                 [GK_SET_SINGLE_WORD] = GK_TRAIT_SINGLE_WORD,
                                                 [GK_SET_NORMALIZED] = GK_TRAIT_NORMALIZED,
                                                 [GK_SET_END] = GK_TRAIT_END};
    for (size_t set = 0; set < GK_SET_COUNT; set++)
        for (size_t i = 0; i < vocab->sets[set].count; i++)
            tokenizer->traits[vocab->sets[set].ids[i]] |= of_set[set];
}

static void find_byte_tokens(gk_tokenizer *tokenizer) {
    for (int byte = 0; byte < 256; byte++) {
        char name[8] = {0};
        if (tokenizer->vocab.kind == GK_VOCAB_BPE) {
            utf8proc_encode_char((int32_t)gk_byte_to_char((uint8_t)byte), (uint8_t *)name);
            memcpy(tokenizer->spellings[byte], name, sizeof tokenizer->spellings[byte]);
        } else {
            snprintf(name, sizeof name, "<0x%02X>", byte);
        }
        tokenizer->byte_tokens[byte] = gk_string_index_find(&tokenizer->ids, gk_cstr(name));
    }
}

/* write_unspelled and write_unmarked return the end of what they wrote, which is never longer than the name. */
static char *write_unspelled(char *out, gk_str name, const int16_t *byte_of_char) {
    for (size_t at = 0; at < name.len; at++) {
        unsigned lead = (uint8_t)name.ptr[at], next = at + 1 < name.len ? (uint8_t)name.ptr[at + 1] : 0;
        bool two_bytes = lead >= 0xc2 && lead <= 0xc5 && (next & 0xc0) == 0x80;
        int byte = two_bytes ? byte_of_char[(lead & 0x1f) << 6 | (next & 0x3f)] : -1;
        *out++ = (char)(byte < 0 ? (int)lead : byte);
        at += byte >= 0;
    }
    return out;
}

static char *write_unmarked(char *out, gk_str name, bool *spans_words) {
    bool in_word = false;
    for (size_t at = 0; at < name.len;) {
        bool space = gk_str_starts((gk_str){name.ptr + at, name.len - at}, GK_SPACE_MARK);
        *spans_words |= space && in_word;
        in_word = !space;
        *out++ = space ? ' ' : name.ptr[at];
        at += space ? GK_SPACE_MARK_BYTES : 1;
    }
    return out;
}

static void write_texts(gk_tokenizer *tokenizer) {
    const gk_vocab *vocab = &tokenizer->vocab;
    int16_t byte_of_char[0x180]; /* Covers the lead bytes C2 to C5, which is all that spelling uses. */
    for (uint32_t i = 0; i < GK_COUNT(byte_of_char); i++)
        byte_of_char[i] = (int16_t)gk_char_to_byte(i);

    char *out = tokenizer->texts;
    for (size_t i = 0; i < vocab->count; i++) {
        gk_str name = vocab->tokens[i];
        bool prints = tokenizer->traits[i] & (GK_TRAIT_ORDINARY | GK_TRAIT_ADDED);
        if (prints && vocab->kind != GK_VOCAB_BPE) {
            out = write_unmarked(out, name, &tokenizer->spans_words);
        } else if (tokenizer->traits[i] & GK_TRAIT_ADDED) {
            out = (char *)memcpy(out, name.ptr, name.len) + name.len;
        } else if (prints) {
            out = write_unspelled(out, name, byte_of_char);
        } else if (type_of(tokenizer, i) == GK_TOKEN_BYTE) {
            for (int byte = 0; byte < 256 && out == tokenizer->texts + tokenizer->offsets[i]; byte++)
                if (tokenizer->byte_tokens[byte] == (gk_token)i)
                    *out++ = (char)byte;
        }
        tokenizer->offsets[i + 1] = (uint32_t)(out - tokenizer->texts);
    }
}

static gk_status collect_prefixes(gk_tokenizer *tokenizer, unsigned traits, gk_prefixes *set, gk_error *err) {
    const gk_vocab *vocab = &tokenizer->vocab;
    size_t count = 0;
    for (size_t i = 0; i < vocab->count; i++)
        count += (tokenizer->traits[i] & traits) != 0;
    set->items = GK_NEW(&tokenizer->arena, gk_prefix, count);
    if (!set->items)
        return gk_fail_memory(err);
    for (size_t i = 0; i < vocab->count; i++) {
        if (!(tokenizer->traits[i] & traits) || vocab->tokens[i].len == 0)
            continue;
        if (vocab->tokens[i].len > GK_MAX_PREFIX_BYTES)
            return gk_fail(err, GK_ERR_LIMIT,
                           "%s: token %zu has %zu bytes and the limit is %d; convert the model again", tokenizer->path,
                           i, vocab->tokens[i].len, GK_MAX_PREFIX_BYTES);
        set->items[set->count++] = (gk_prefix){vocab->tokens[i], (gk_token)i};
    }
    gk_prefixes_sort(set);
    return GK_OK;
}

/* A name is normalized as text is. Where that turns spaces into marks, a name's marks match spaces. */
static gk_str normalized_name(gk_tokenizer *tokenizer, gk_token token) {
    const gk_vocab *vocab = &tokenizer->vocab;
    gk_str name = gk_normalize(vocab, &tokenizer->arena, vocab->tokens[token], true);
    char *plain = gk_normalizer_marks_spaces(vocab) ? GK_NEW(&tokenizer->arena, char, name.len) : NULL;
    return plain ? (gk_str){plain, (size_t)(write_unmarked(plain, name, &(bool){false}) - plain)} : name;
}

static gk_status collect_normalized_specials(gk_tokenizer *tokenizer, gk_error *err) {
    gk_prefixes *set = &tokenizer->normalized_specials;
    if (!(set->items = GK_NEW(&tokenizer->arena, gk_prefix, tokenizer->specials.count)))
        return gk_fail_memory(err);
    gk_strmap taken = {0};
    for (size_t i = 0; i < tokenizer->specials.count; i++) {
        gk_token token = tokenizer->specials.items[i].token;
        gk_str name = tokenizer->traits[token] & GK_TRAIT_NORMALIZED ? normalized_name(tokenizer, token) : gk_cstr("");
        if (name.len == 0 || name.len > GK_MAX_PREFIX_BYTES + 1 || gk_strmap_get(&taken, name) >= 0)
            continue;
        tokenizer->arena.failed |= !gk_strmap_put(&taken, name, token);
        set->items[set->count++] = (gk_prefix){name, token};
    }
    gk_strmap_free(&taken);
    gk_prefixes_sort(set);
    return gk_arena_check(&tokenizer->arena, err);
}

static gk_status prepare_unigram(gk_tokenizer *tokenizer, gk_error *err) {
    float lowest = 0;
    for (size_t i = 0; tokenizer->vocab.scores && i < tokenizer->vocab.count; i++)
        if (type_of(tokenizer, i) == GK_TOKEN_NORMAL)
            lowest = fminf(lowest, tokenizer->vocab.scores[i]);
    tokenizer->unknown_score = lowest - 10; /* SentencePiece's penalty. */
    return collect_prefixes(tokenizer, GK_TRAIT_ORDINARY, &tokenizer->pieces, err);
}

static gk_status prepare(gk_tokenizer *tokenizer, const gk_file *file, gk_error *err) {
    const gk_vocab *vocab = &tokenizer->vocab;
    tokenizer->path = file->path;
    tokenizer->meta = &file->meta;
    GK_TRY(gk_vocab_read(file, &tokenizer->vocab, err));
    GK_TRY(index_strings(tokenizer, err));

    size_t bytes = 0; /* Under 4 GiB, as all metadata is. */
    for (size_t i = 0; i < vocab->count; i++)
        bytes += vocab->tokens[i].len;
    tokenizer->traits = GK_NEW(&tokenizer->arena, uint8_t, vocab->count);
    tokenizer->offsets = GK_NEW(&tokenizer->arena, uint32_t, vocab->count + 1);
    tokenizer->texts = GK_NEW(&tokenizer->arena, char, bytes);
    GK_TRY(gk_arena_check(&tokenizer->arena, err));

    assign_traits(tokenizer);
    find_byte_tokens(tokenizer);
    write_texts(tokenizer);
    GK_TRY(collect_prefixes(tokenizer, GK_TRAIT_CONTROL | GK_TRAIT_ADDED, &tokenizer->specials, err));
    GK_TRY(gk_normalize_prepare(tokenizer, err));
    GK_TRY(collect_normalized_specials(tokenizer, err));
    tokenizer->whole_pieces = vocab->flags & GK_VOCAB_IGNORE_MERGES;
    if (vocab->kind == GK_VOCAB_UNIGRAM)
        return prepare_unigram(tokenizer, err);
    if (vocab->kind == GK_VOCAB_WORDPIECE)
        return collect_prefixes(tokenizer, GK_TRAIT_ORDINARY, &tokenizer->pieces, err);
    return vocab->kind == GK_VOCAB_BPE ? gk_split_prepare(tokenizer, err) : GK_OK;
}

gk_status gk_tokenizer_create(const gk_file *file, gk_tokenizer **out, gk_error *err) {
    gk_tokenizer *tokenizer = calloc(1, sizeof *tokenizer);
    gk_status status = tokenizer ? prepare(tokenizer, file, err) : gk_fail_memory(err);
    if (status != GK_OK) {
        gk_tokenizer_free(tokenizer);
        tokenizer = NULL;
    }
    *out = tokenizer;
    return status;
}

void gk_tokenizer_free(gk_tokenizer *tokenizer) {
    if (!tokenizer)
        return;
    gk_arena_free(&tokenizer->arena);
    free(tokenizer->trie);
    free(tokenizer);
}

static bool is_token(const gk_tokenizer *tokenizer, gk_token token) {
    return token >= 0 && (size_t)token < tokenizer->vocab.count;
}

gk_str gk_token_text(const gk_tokenizer *tokenizer, gk_token token) {
    if (!is_token(tokenizer, token))
        return gk_cstr("");
    const uint32_t *offset = &tokenizer->offsets[token];
    return (gk_str){tokenizer->texts + offset[0], offset[1] - offset[0]};
}

gk_str gk_token_text_or_name(const gk_tokenizer *tokenizer, gk_token token) {
    bool control = is_token(tokenizer, token) && (tokenizer->traits[token] & GK_TRAIT_CONTROL);
    return control ? tokenizer->vocab.tokens[token] : gk_token_text(tokenizer, token);
}

bool gk_token_is_end(const gk_tokenizer *tokenizer, gk_token token) {
    return is_token(tokenizer, token) && (tokenizer->traits[token] & GK_TRAIT_END);
}

gk_token gk_tokenizer_added_bos(const gk_tokenizer *tokenizer) {
    return tokenizer->vocab.add_bos ? tokenizer->vocab.bos : -1;
}

gk_status gk_detokenize(const gk_tokenizer *tokenizer, const gk_token *tokens, size_t count, unsigned flags,
                        char **text, size_t *len, gk_error *err) {
    for (size_t i = 0; i < count; i++)
        if (!is_token(tokenizer, tokens[i]))
            return gk_fail(err, GK_ERR_ARGUMENT, "%s: there is no token %d; ids run from 0 to %zu", tokenizer->path,
                           tokens[i], tokenizer->vocab.count - 1);
    gk_buf out = {0};
    const gk_vocab *vocab = &tokenizer->vocab;
    bool adds_space = vocab->kind == GK_VOCAB_WORDPIECE ||
                      (vocab->add_space_prefix && vocab->kind != GK_VOCAB_BPE && vocab->prepend != GK_PREPEND_NEVER);
    bool at_start = true;
    for (size_t i = 0; i < count; i++) {
        bool special = tokenizer->traits[tokens[i]] & (GK_TRAIT_CONTROL | GK_TRAIT_ADDED);
        gk_str piece = (flags & GK_TOKENIZE_SPECIAL ? gk_token_text_or_name : gk_token_text)(tokenizer, tokens[i]);
        size_t skip = adds_space && at_start && !special && gk_str_starts(piece, " ");
        gk_buf_append(&out, piece.ptr + skip, piece.len - skip);
        at_start = vocab->prepend == GK_PREPEND_FIRST ? i == 0 && tokens[i] == vocab->bos : special;
    }
    gk_buf_append(&out, "", 1);
    if (out.failed) {
        gk_buf_free(&out);
        return gk_fail_memory(err);
    }
    *text = out.data;
    *len = out.len - 1;
    return GK_OK;
}
