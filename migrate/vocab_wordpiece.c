/* BERT's vocabulary, which old files store as the lines of vocab.txt. */
#include "convert/tokenizer.h"
#include "migrate/passes.h"

static bool has_capital(gk_str text) {
    for (size_t i = 0; i < text.len; i++)
        if (text.ptr[i] >= 'A' && text.ptr[i] <= 'Z')
            return true;
    return false;
}

gk_status gk_vocab_from_wordpiece(gk_migration *m, const gk_legacy *legacy, gk_vocab *out, gk_error *err) {
    gk_arena *arena = &m->plan->arena;
    gk_str *tokens = GK_NEW(arena, gk_str, legacy->token_count);
    int32_t *types = GK_NEW(arena, int32_t, legacy->token_count), mask;
    GK_TRY(gk_arena_check(arena, err));
    *out = gk_vocab_defaults(GK_VOCAB_WORDPIECE);
    out->bos = out->eos = out->unknown = out->padding = -1;
    const struct {
        const char *name;
        int32_t *id;
    } special[] = {{"[CLS]", &out->bos},
                   {"[SEP]", &out->eos},
                   {"[UNK]", &out->unknown},
                   {"[PAD]", &out->padding},
                   {"[MASK]", &mask}};
    for (size_t id = 0; id < legacy->token_count; id++) {
        gk_str text = gk_arena_str(arena, legacy->tokens[id]);
        GK_TRY(gk_arena_check(arena, err));
        types[id] = GK_TOKEN_NORMAL;
        for (size_t i = 0; i < GK_COUNT(special); i++)
            if (gk_str_is(text, special[i].name))
                *special[i].id = (int32_t)id, types[id] = GK_TOKEN_CONTROL;
        tokens[id] = types[id] == GK_TOKEN_NORMAL ? gk_wordpiece_spelling(arena, text) : text;
        if (!gk_str_starts(text, "[") && has_capital(text)) /* An uncased model has none. */
            out->flags |= GK_VOCAB_KEEP_CASE;
    }
    if (out->bos < 0 || out->eos < 0 || out->unknown < 0)
        return gk_fail(err, GK_ERR_UNSUPPORTED,
                       "%s: its vocabulary lacks [CLS], [SEP] or [UNK]; supply the model's own tokenizer",
                       m->plan->path);
    out->count = legacy->token_count;
    out->tokens = tokens;
    out->types = types;
    size_t renamed;
    return gk_rename_duplicates(m, tokens, types, out->count, &renamed, err);
}
