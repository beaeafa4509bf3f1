/* Byte-level BPE vocabularies. Old files store the tokens in one of three encodings, one of them lossy, and neither
 * their types nor the merges. The passes: get each token's true bytes back, classify, rebuild the merges, spell. */
#include "base/escape.h"
#include "migrate/merges.h"
#include "migrate/passes.h"

#define REPLACEMENT "\xef\xbf\xbd"

enum { PRINTABLE_ASCII = '~' - '!' + 1, UPPER_PRINTABLES = 94, UPPER_PRINTABLES_IN_UTF8 = 81 };

typedef struct bpe {
    gk_migration *migration;
    gk_arena *arena;
    gk_str *tokens; /* Raw bytes until the last pass. Empty if lost. */
    int32_t *types;
    size_t count;
    size_t first_byte;  /* The id of "!". Those before it are special. */
    size_t first_added; /* The id from which the file marks tokens as added. */
    gk_strmap ids;      /* Of the normal tokens. */
} bpe;

static gk_status fail_unusable(const bpe *v, gk_error *err) {
    return gk_fail(err, GK_ERR_UNSUPPORTED,
                   "%s: too little of its vocabulary is stored to rebuild it; supply the model's own tokenizer",
                   v->migration->plan->path);
}

/* ---- True bytes */

static bool find_first_byte(bpe *v) {
    for (size_t id = 0, run = 0; id + 1 < v->count; id++) {
        run = v->tokens[id].len == 1 && (uint8_t)v->tokens[id].ptr[0] == '!' + run ? run + 1 : 0;
        v->first_byte = id + 1 - run;
        if (run == PRINTABLE_ASCII)
            return true;
    }
    return false;
}

/* Each byte was taken for a code point. A character past U+00FF stands for itself. */
static gk_str undo_code_points(gk_arena *arena, gk_str text) {
    char *bytes = GK_NEW(arena, char, text.len);
    size_t len = 0;
    for (size_t at = 0; bytes && at < text.len; at++) {
        uint32_t code_point;
        bool narrow = gk_utf8_decode((gk_str){text.ptr + at, text.len - at}, &code_point) == 2 && code_point <= 0xff;
        bytes[len++] = narrow ? (char)code_point : text.ptr[at];
        at += narrow;
    }
    return bytes ? (gk_str){bytes, len} : text;
}

/* The single bytes are sorted by the characters that spell them, so their positions say what they were. */
static bool restore_single_bytes(bpe *v) {
    size_t id = v->first_byte + PRINTABLE_ASCII, run = 0;
    while (id + run < v->count && gk_str_is(v->tokens[id + run], REPLACEMENT))
        run++;
    if (run != UPPER_PRINTABLES && run != UPPER_PRINTABLES_IN_UTF8)
        return false;
    for (uint32_t spelling = 0xa1; spelling <= gk_byte_to_char(0xad); spelling++) {
        int byte = gk_char_to_byte(spelling);
        if (byte < 0 || (run == UPPER_PRINTABLES_IN_UTF8 && (byte == 0xc0 || byte == 0xc1 || byte >= 0xf5)))
            continue;
        gk_str text = gk_arena_str(v->arena, (gk_str){&(char){(char)byte}, 1});
        if (id == v->count || !gk_str_equal(v->tokens[id], byte < 0x80 ? text : gk_cstr(REPLACEMENT)))
            return false;
        v->tokens[id++] = text;
    }
    return true;
}

static gk_status undo_loss(bpe *v, gk_error *err) {
    gk_migration *m = v->migration;
    if (!restore_single_bytes(v))
        return fail_unusable(v, err);
    if (gk_restore_neox_tokens(v->tokens, v->count)) {
        gk_repaired(m, "garbled tokens restored exactly, as this is GPT-NeoX's vocabulary");
        return GK_OK;
    }
    size_t lost = 0;
    for (size_t id = 0; id < v->count; id++)
        if (gk_str_contains(v->tokens[id], REPLACEMENT)) {
            v->tokens[id].len = 0;
            lost++;
        }
    gk_repaired(m, "garbled single-byte tokens restored");
    if (lost)
        gk_plan_note(m->plan,
                     "its converter garbled %zu longer tokens for good, so some non-English text will take more "
                     "tokens; the model's own tokenizer would restore them",
                     lost);
    return GK_OK;
}

/* The token after "~" is the byte A1, and shows the encoding. */
static gk_status recover_bytes(bpe *v, gk_error *err) {
    if (!find_first_byte(v))
        return fail_unusable(v, err);
    gk_str telltale = v->tokens[v->first_byte + PRINTABLE_ASCII];
    if (gk_str_is(telltale, REPLACEMENT))
        return undo_loss(v, err);
    if (gk_str_is(telltale, "\xa1"))
        return GK_OK;
    if (!gk_str_is(telltale, "\xc2\xa1"))
        return fail_unusable(v, err);
    for (size_t id = 0; id < v->count; id++)
        v->tokens[id] = undo_code_points(v->arena, v->tokens[id]);
    return gk_arena_check(v->arena, err);
}

/* ---- Types and merges */

/* GPT-NeoX lists runs of spaces a second time, as added tokens. Padding repeats the token before it. */
static bool is_added_indent(const bpe *v, size_t id) {
    gk_str text = v->tokens[id];
    for (size_t i = 0; i < text.len; i++)
        if (text.ptr[i] != ' ')
            return false;
    return text.len >= 2 && !gk_str_equal(text, v->tokens[id - 1]);
}

static gk_status classify(bpe *v, gk_error *err) {
    for (size_t id = 0; id < v->count; id++) {
        if (v->tokens[id].len == 0)
            v->types[id] = GK_TOKEN_UNUSED;
        else if (id < v->first_byte)
            v->types[id] = GK_TOKEN_CONTROL;
        else if (gk_strmap_get(&v->ids, v->tokens[id]) >= 0)
            v->types[id] = is_added_indent(v, id) ? GK_TOKEN_USER : GK_TOKEN_UNUSED;
        else if (gk_strmap_put(&v->ids, v->tokens[id], (int32_t)id))
            v->types[id] = GK_TOKEN_NORMAL;
        else
            return gk_fail_memory(err);
    }
    return GK_OK;
}

/* For a token that no merge makes. The three phrases are Dolly's. */
static bool looks_special(gk_str text) {
    return gk_is_markup(text) || gk_str_is(text, "### End") || gk_str_is(text, "### Instruction:") ||
           gk_str_starts(text, "### Response:");
}

static void finish_token(bpe *v, size_t id, bool merged, gk_vocab *out) {
    gk_str *token = &v->tokens[id];
    if (v->types[id] == GK_TOKEN_NORMAL && !merged && looks_special(*token))
        v->types[id] = GK_TOKEN_CONTROL;
    if (v->types[id] == GK_TOKEN_NORMAL && !merged && id >= v->first_added)
        v->types[id] = GK_TOKEN_USER;
    if (v->types[id] == GK_TOKEN_NORMAL)
        *token = gk_spell_bytes(v->arena, *token);
    else if (v->types[id] == GK_TOKEN_UNUSED)
        *token = gk_padding_token(v->arena, id);
    else if (gk_str_is(*token, "<|endoftext|>") && out->eos < 0)
        out->bos = out->eos = (int32_t)id;
    else if (gk_str_is(*token, "### End"))
        out->eot = (int32_t)id;
}

/* Models of LLaMA's shape often keep its names for the ends of a text, beside GPT-2's or in its place. */
static void adopt_llama_ends(const bpe *v, gk_vocab *out) {
    bool has_end = out->eos >= 0;
    for (size_t id = 0; id < v->count; id++)
        if (v->types[id] == GK_TOKEN_CONTROL && gk_str_is(v->tokens[id], "<s>"))
            out->bos = (int32_t)id;
        else if (v->types[id] == GK_TOKEN_CONTROL && gk_str_is(v->tokens[id], "</s>"))
            *(has_end ? &out->eot : &out->eos) = (int32_t)id;
}

static void choose_pre_tokenizer(gk_migration *m, gk_vocab *out) {
    const char *known = gk_pre_tokenizer_of(out->merges, out->merge_count);
    out->pre = gk_cstr(known ? known : "gpt-2");
    if (!known)
        gk_assumed(m, (gk_assumption){.what = "pre-tokenizer",
                                      .value = "gpt-2",
                                      .reason = "the usual one for byte-level BPE",
                                      .flag = "--vocab-dir"});
}

static gk_status rebuild(bpe *v, gk_vocab *out, gk_error *err) {
    uint16_t *splits = GK_NEW(v->arena, uint16_t, v->count);
    gk_str *merges = GK_NEW(v->arena, gk_str, v->count);
    GK_TRY(gk_arena_check(v->arena, err));
    GK_TRY(recover_bytes(v, err));
    GK_TRY(classify(v, err));
    gk_rebuild_merges(v->tokens, v->count, &v->ids, splits);
    *out =
        (gk_vocab){.kind = GK_VOCAB_BPE, .count = v->count, .tokens = v->tokens, .types = v->types, .merges = merges};
    out->bos = out->eos = out->eot = out->unknown = out->padding = -1;
    for (size_t id = 0; id < v->count; id++) {
        if (splits[id])
            merges[out->merge_count++] = gk_spell_merge(v->arena, v->tokens[id], splits[id]);
        finish_token(v, id, splits[id] > 0, out);
    }
    gk_repaired(v->migration, "%zu merges rebuilt from the tokens", out->merge_count);
    size_t renamed;
    return gk_rename_duplicates(v->migration, v->tokens, v->types, v->count, &renamed, err);
}

gk_status gk_vocab_from_bpe(gk_migration *m, const gk_legacy *legacy, gk_vocab *out, gk_error *err) {
    bpe v = {.migration = m, .arena = &m->plan->arena, .count = legacy->token_count};
    v.tokens = gk_arena_copy(v.arena, legacy->tokens, v.count * sizeof *v.tokens);
    v.types = GK_NEW(v.arena, int32_t, v.count);
    v.first_added = v.count;
    while (legacy->scores && v.first_added > 0 && legacy->scores[v.first_added - 1] == GK_ADDED_TOKEN_SCORE)
        v.first_added--;
    gk_status status = rebuild(&v, out, err);
    if (status == GK_OK && (legacy->family == GK_FAMILY_LLAMA || legacy->family == GK_FAMILY_BLOOM))
        adopt_llama_ends(&v, out);
    if (status == GK_OK && legacy->family == GK_FAMILY_LLAMA)
        choose_pre_tokenizer(m, out);
    gk_strmap_free(&v.ids);
    return status;
}
