/* SentencePiece vocabularies. LLaMA files store what each token prints as, not its piece, and no types; so tokens
 * are classified by their position. Replit files store the pieces. */
#include "migrate/passes.h"

enum { BYTE_TOKENS = 256 };

bool gk_has_llama_vocab(const gk_legacy *legacy) {
    return legacy->token_count >= GK_LLAMA_TOKENS &&
           gk_fingerprint(0, legacy->tokens + GK_LLAMA_FIRST_PIECE, GK_LLAMA_TOKENS - GK_LLAMA_FIRST_PIECE) ==
               0xfaeababff225a630;
}

/* The id of byte 0, or the token count if there are no byte tokens. Only the ASCII half was always stored intact. */
static size_t find_byte_tokens(const gk_legacy *legacy) {
    for (size_t id = 0, run = 0; id < legacy->token_count; id++) {
        gk_str text = legacy->tokens[id];
        run = text.len != 1 ? 0 : (uint8_t)text.ptr[0] == run ? run + 1 : text.ptr[0] == 0;
        if (run == BYTE_TOKENS / 2 && legacy->token_count - id > BYTE_TOKENS / 2)
            return id + 1 - run;
    }
    return legacy->token_count;
}

/* Files quantized from unversioned ones have a score of 0 for every token. */
static bool has_scores(const gk_legacy *legacy) {
    for (size_t id = 0; legacy->scores && id < legacy->token_count; id++)
        if (legacy->scores[id] != 0)
            return true;
    return false;
}

/* The id from which tokens were added by a fine-tune. */
static size_t find_added_tokens(const gk_legacy *legacy, size_t first_piece) {
    size_t id = legacy->token_count;
    if (!has_scores(legacy) && gk_has_llama_vocab(legacy))
        return GK_LLAMA_TOKENS;
    if (legacy->lacks_last_token || gk_str_is(legacy->tokens[id - 1], "<pad>"))
        id--;
    /* The thousandth piece has that score by right. */
    while (legacy->scores && id > first_piece && legacy->scores[id - 1] == GK_ADDED_TOKEN_SCORE &&
           id - 1 != first_piece - GK_ADDED_TOKEN_SCORE)
        id--;
    return id;
}

static size_t count_spaces(gk_str text) {
    size_t spaces = 0;
    for (size_t i = 0; i < text.len; i++)
        spaces += text.ptr[i] == ' ';
    return spaces;
}

static gk_str mark_spaces(gk_arena *arena, gk_str text) {
    size_t mark = strlen(GK_SPACE_MARK), len = 0;
    char *piece = GK_NEW(arena, char, text.len + (mark - 1) * count_spaces(text));
    for (size_t i = 0; piece && i < text.len; i++) {
        bool space = text.ptr[i] == ' ';
        memcpy(piece + len, space ? GK_SPACE_MARK : text.ptr + i, space ? mark : 1);
        len += space ? mark : 1;
    }
    return piece ? (gk_str){piece, len} : gk_cstr("");
}

/* Training numbers the pieces in the order of their merges, and scores them by that number. */
static const float *rebuild_scores(gk_migration *m, const gk_legacy *legacy, size_t first_piece, size_t first_added) {
    bool llama = gk_has_llama_vocab(legacy);
    float *scores = GK_NEW(&m->plan->arena, float, legacy->token_count);
    for (size_t id = first_piece; scores && id < legacy->token_count; id++) {
        bool blank = llama && count_spaces(legacy->tokens[id]) == legacy->tokens[id].len;
        scores[id] = id >= first_added ? GK_ADDED_TOKEN_SCORE : blank ? -1e9f : -(float)(id - first_piece);
    }
    if (llama)
        gk_repaired(m, "missing token scores restored exactly, as this is LLaMA's vocabulary");
    else
        gk_assumed(m, (gk_assumption){.what = "token scores",
                                      .value = "by rank",
                                      .reason = "the file has none, and SentencePiece's BPE gives these",
                                      .flag = "--vocab-dir"});
    return scores;
}

static int32_t classify(gk_arena *arena, gk_str *token, size_t id, size_t first_byte, size_t first_added) {
    if (id >= first_byte && id < first_byte + BYTE_TOKENS) {
        *token = gk_arena_printf(arena, "<0x%02zX>", id - first_byte);
        return GK_TOKEN_BYTE;
    }
    if (id == 0 && gk_str_is(*token, GK_UNKNOWN_TEXT)) {
        *token = gk_cstr("<unk>");
        return GK_TOKEN_UNKNOWN;
    }
    if (token->len == 0) {
        *token = id == 1 ? gk_cstr("<s>") : id == 2 ? gk_cstr("</s>") : gk_arena_printf(arena, "<control%zu>", id);
        return GK_TOKEN_CONTROL;
    }
    if (id >= first_added)
        return GK_TOKEN_USER;
    *token = mark_spaces(arena, *token);
    return GK_TOKEN_NORMAL;
}

gk_status gk_vocab_from_spm(gk_migration *m, const gk_legacy *legacy, gk_vocab *out, gk_error *err) {
    gk_arena *arena = &m->plan->arena;
    size_t count = legacy->token_count, first_byte = find_byte_tokens(legacy), renamed;
    if (count < 3 || legacy->tokens[1].len || legacy->tokens[2].len || first_byte == count)
        return gk_vocab_from_bpe(m, legacy, out, err); /* Aquila's, for one. */
    gk_str *tokens = gk_arena_copy(arena, legacy->tokens, count * sizeof *tokens);
    int32_t *types = GK_NEW(arena, int32_t, count);
    GK_TRY(gk_arena_check(arena, err));
    if (legacy->lacks_last_token) {
        tokens[count - 1] = gk_cstr("<pad>");
        gk_repaired(m, "<pad> supplied as the last token, which GPT4All's files leave out");
    }
    size_t first_piece = first_byte + BYTE_TOKENS, first_added = find_added_tokens(legacy, first_piece);
    for (size_t id = 0; id < count; id++)
        types[id] = classify(arena, &tokens[id], id, first_byte, first_added);
    GK_TRY(gk_rename_duplicates(m, tokens, types, count, &renamed, err));
    if (renamed)
        gk_repaired(m, "%zu repeated tokens renamed and marked unused", renamed);
    *out = gk_vocab_defaults(GK_VOCAB_SPM);
    out->count = count;
    out->tokens = tokens;
    out->types = types;
    out->scores = has_scores(legacy) ? legacy->scores : rebuild_scores(m, legacy, first_piece, first_added);
    return gk_arena_check(arena, err);
}

gk_status gk_vocab_from_unigram(gk_migration *m, const gk_legacy *legacy, gk_vocab *out, gk_error *err) {
    gk_arena *arena = &m->plan->arena;
    size_t count = legacy->token_count, renamed;
    gk_str *tokens = gk_arena_copy(arena, legacy->tokens, count * sizeof *tokens);
    int32_t *types = GK_NEW(arena, int32_t, count);
    GK_TRY(gk_arena_check(arena, err));
    *out = (gk_vocab){
        .kind = GK_VOCAB_UNIGRAM, .count = count, .tokens = tokens, .scores = legacy->scores, .types = types};
    out->bos = out->eos = out->eot = out->unknown = out->padding = -1;
    for (size_t id = 0; id < count; id++) {
        types[id] = GK_TOKEN_NORMAL;
        if (tokens[id].len == 0) {
            tokens[id] = gk_padding_token(arena, id);
            types[id] = GK_TOKEN_UNUSED;
        } else if (gk_str_is(tokens[id], "<unk>") && out->unknown < 0) {
            types[id] = GK_TOKEN_UNKNOWN;
            out->unknown = (int32_t)id;
        } else if (gk_str_is(tokens[id], "<|endoftext|>") && out->eos < 0) {
            types[id] = GK_TOKEN_CONTROL;
            out->bos = out->eos = (int32_t)id;
        }
    }
    return gk_rename_duplicates(m, tokens, types, count, &renamed, err);
}
