/* The tokenizer of a stale GGUF file. Ids never move. */
#include "migrate/stale_vocab.h"

#include "base/escape.h"
#include "format/limits.h"

#define TOKENS GK_VOCAB_KEY("tokens")
#define TYPES GK_VOCAB_KEY("token_type")
#define SCORES GK_VOCAB_KEY("scores")

static const gk_value *array_of(const gk_plan *plan, const char *key, gk_value_type type) {
    const gk_value *value = gk_meta_get(&plan->meta, key);
    return value && value->type == GK_ARRAY && value->array.type == type ? value : NULL;
}

const gk_value *gk_stale_array(const gk_stale_vocab *v, const char *key, gk_value_type type) {
    return array_of(v->plan, key, type);
}

int32_t gk_stale_find(const gk_stale_vocab *v, const char *text) {
    gk_str wanted = gk_cstr(text);
    for (size_t id = 0; id < v->count; id++)
        if (gk_str_equal(v->tokens[id], wanted))
            return (int32_t)id;
    return -1;
}

/* ---- Missing keys */

static void identify_pre_tokenizer(gk_migration *m) {
    const gk_value *merges = array_of(m->plan, "tokenizer.ggml.merges", GK_STRING);
    const char *pre = merges ? gk_pre_tokenizer_of(merges->array.items, merges->array.count) : NULL;
    if (pre) {
        gk_meta_set_string(&m->plan->meta, "tokenizer.ggml.pre", gk_cstr(pre));
        gk_repaired(m, "missing tokenizer.ggml.pre set to %s, whose merges it has", pre);
        return;
    }
    gk_plan_note(m->plan, "it has no tokenizer.ggml.pre and its vocabulary is not a known one, so text may be split "
                          "wrongly; set that key to its pre-tokenizer");
}

static void add_special_ids(gk_migration *m) {
    static const char *const keys[] = {"tokenizer.ggml.unknown_token_id", "tokenizer.ggml.bos_token_id",
                                       "tokenizer.ggml.eos_token_id"};
    for (uint32_t id = 0; id < GK_COUNT(keys); id++)
        if (!gk_meta_get(&m->plan->meta, keys[id]))
            gk_meta_set_u32(&m->plan->meta, keys[id], id);
}

/* ---- Spelling */

/* The first converter from ggjt wrote <0xA> for <0x0A>. */
static void pad_byte_tokens(gk_stale_vocab *v) {
    size_t padded = 0;
    for (size_t id = 0; id < v->count; id++) {
        gk_str *token = &v->tokens[id];
        if (v->types[id] == GK_TOKEN_BYTE && token->len == strlen("<0xA>") && gk_str_starts(*token, "<0x")) {
            *token = gk_arena_printf(&v->plan->arena, "<0x0%c>", token->ptr[3]);
            padded++;
        }
    }
    if (padded)
        gk_repaired(v->migration, "%zu byte tokens spelled with two digits", padded);
}

/* The first BPE converters stored raw bytes. A lone byte A1 shows it, as spelled tokens are valid UTF-8. */
static void spell_raw_tokens(gk_stale_vocab *v) {
    int32_t telltale = v->bpe ? gk_stale_find(v, "\xa1") : -1;
    if (telltale < 0 || v->types[telltale] != GK_TOKEN_NORMAL)
        return;
    for (size_t id = 0; id < v->count; id++)
        if (v->types[id] == GK_TOKEN_NORMAL)
            v->tokens[id] = gk_spell_bytes(&v->plan->arena, v->tokens[id]);
    gk_repaired(v->migration, "tokens of raw bytes spelled as their merges are");
}

/* ---- Tokens without a row */

static void forget_ids_from(gk_stale_vocab *v, size_t rows) {
    gk_meta *meta = &v->plan->meta;
    for (size_t i = meta->count; i-- > 0;) {
        int64_t id;
        gk_entry entry = meta->entries[i];
        if (gk_str_starts(entry.key, GK_VOCAB_KEY("")) && gk_str_ends(entry.key, "_token_id") &&
            gk_value_int(&entry.value, &id) && id >= (int64_t)rows && id < (int64_t)v->count)
            gk_meta_remove(meta, entry.key);
    }
}

/* A tokenizer was often saved with tokens added, such as <pad>, that the embedding never grew to hold. The model can
 * neither read nor write them. But many ordinary tokens there mean that it is another model's tokenizer. */
static gk_status drop_tokens_without_rows(gk_stale_vocab *v, gk_error *err) {
    gk_plan *plan = v->plan;
    const gk_tensor *embedding = gk_plan_find(plan, gk_cstr(GK_EMBEDDING_NAME));
    if (!embedding || embedding->rank != 2 || embedding->dim[1] == 0 || (size_t)embedding->dim[1] >= v->count)
        return GK_OK;
    const gk_tensor *output = gk_plan_find(plan, gk_cstr(GK_OUTPUT_NAME));
    size_t rows = (size_t)embedding->dim[1], ordinary = 0;
    if (output && (size_t)output->dim[1] == v->count) /* Then it is the embedding that is at fault. */
        return GK_OK;
    for (size_t id = rows; id < v->count; id++)
        ordinary += v->types[id] == GK_TOKEN_NORMAL && !gk_is_markup(v->tokens[id]);
    if (ordinary > 16 + rows / 256)
        return gk_fail(err, GK_ERR_FORMAT,
                       "%s: it has %zu tokens but only %zu embedding rows, so its tokenizer is another model's; "
                       "upgrade it with its own tokenizer",
                       plan->path, v->count, rows);
    gk_strmap dropped = {0};
    bool enough_memory = true;
    for (size_t id = rows; id < v->count; id++)
        if (v->types[id] == GK_TOKEN_NORMAL && v->tokens[id].len)
            enough_memory &= gk_strmap_put(&dropped, v->tokens[id], (int32_t)id);
    gk_drop_merges(v, &dropped);
    gk_strmap_free(&dropped);
    const gk_value *scores = array_of(plan, SCORES, GK_F32);
    if (scores && scores->array.count > rows)
        gk_meta_set_array(&plan->meta, SCORES, GK_F32, scores->array.items, rows);
    if (gk_meta_get(&plan->meta, gk_arch_key(&plan->meta, ".vocab_size").text))
        gk_meta_set_u32(&plan->meta, gk_arch_key(&plan->meta, ".vocab_size").text, (uint32_t)rows);
    gk_repaired(v->migration, "tokens that have no embedding row dropped: %zu, from %.*s on", v->count - rows,
                GK_STR_ARG(v->tokens[rows]));
    forget_ids_from(v, rows);
    v->count = rows;
    if (v->bpe)
        gk_supply_ends(v);
    return enough_memory ? GK_OK : gk_fail_memory(err);
}

/* ---- Scores */

static bool is_piece(const gk_stale_vocab *v, size_t id) {
    return v->types[id] == GK_TOKEN_NORMAL && !gk_is_markup(v->tokens[id]);
}

/* Only pieces of several characters are made by merging, so only their scores matter. Added tokens at the end may
 * have a mark of their own. */
static bool are_flat(const gk_stale_vocab *v, const float *scores) {
    size_t merged = 0, marked = 0;
    float usual = 0;
    for (size_t id = 0; id < v->count; id++) {
        uint32_t code_point;
        if (!is_piece(v, id) || v->tokens[id].len == 0 ||
            gk_utf8_decode(v->tokens[id], &code_point) == v->tokens[id].len)
            continue;
        float score = scores ? scores[id] : 0;
        if (merged == 0)
            usual = score;
        if (score == usual && marked == 0)
            merged++;
        else if (score == GK_ADDED_TOKEN_SCORE)
            marked++;
        else
            return false;
    }
    return merged > 1 && merged > marked;
}

static bool is_blank(gk_str piece) {
    size_t mark = strlen(GK_SPACE_MARK);
    while (gk_str_starts(piece, GK_SPACE_MARK))
        piece = (gk_str){piece.ptr + mark, piece.len - mark};
    return piece.len == 0;
}

/* Converters that read tokenizer.json gave every piece one score, so that pairs merge from the left and not by rank.
 * SentencePiece lists its pieces from the best down, and only their order counts. */
static gk_status rank_flat_scores(gk_stale_vocab *v, gk_error *err) {
    const gk_value *stored = array_of(v->plan, SCORES, GK_F32);
    if (!v->spm || (stored && stored->array.count != v->count) || !are_flat(v, stored ? stored->array.items : NULL))
        return GK_OK;
    float *scores = GK_NEW(&v->plan->arena, float, v->count);
    if (!scores)
        return gk_fail_memory(err);
    bool llama = v->count >= GK_LLAMA_TOKENS &&
                 gk_fingerprint(0, v->tokens + GK_LLAMA_FIRST_PIECE, GK_LLAMA_TOKENS - GK_LLAMA_FIRST_PIECE) ==
                     0x728036a8ae7a7188;
    bool exact = llama;
    size_t first = 0;
    while (!is_piece(v, first))
        first++;
    for (size_t id = first; id < v->count; id++) {
        scores[id] = llama && is_blank(v->tokens[id]) ? -1e9f : -(float)(id - first);
        if (llama && id >= GK_LLAMA_TOKENS && !is_piece(v, id))
            scores[id] = GK_ADDED_TOKEN_SCORE;
        exact &= id < GK_LLAMA_TOKENS || !is_piece(v, id);
    }
    gk_meta_set_array(&v->plan->meta, SCORES, GK_F32, scores, v->count);
    gk_repaired(v->migration, "token scores, which were %s, %s", stored ? "all equal" : "missing",
                exact ? "restored exactly, as this is LLaMA's vocabulary" : "rebuilt from the tokens' order");
    if (!exact)
        gk_assumed(v->migration, (gk_assumption){.what = "token scores",
                                                 .value = "by rank",
                                                 .reason = "SentencePiece lists its pieces so",
                                                 .flag = "--vocab-dir"});
    return GK_OK;
}

/* ---- The whole */

static gk_status load(gk_migration *m, const gk_value *stored, gk_stale_vocab *v, gk_error *err) {
    gk_plan *plan = m->plan;
    const gk_value *types = array_of(plan, TYPES, GK_I32);
    gk_str model = gk_meta_string(&plan->meta, GK_VOCAB_KEY("model"));
    *v = (gk_stale_vocab){.migration = m,
                          .plan = plan,
                          .count = stored->array.count,
                          .spm = gk_str_is(model, "llama"),
                          .bpe = gk_str_is(model, "gpt2")};
    if (v->count > GK_MAX_TOKENS)
        return gk_fail(err, GK_ERR_LIMIT, "%s: it has %zu tokens, past the limit of %d", plan->path, v->count,
                       GK_MAX_TOKENS);
    if (types && types->array.count != v->count)
        return gk_fail(err, GK_ERR_FORMAT,
                       "%s: it has %zu tokens but %zu token types; supply the model's own tokenizer", plan->path,
                       v->count, types->array.count);
    v->tokens = gk_arena_copy(&plan->arena, stored->array.items, v->count * sizeof *v->tokens);
    v->types = GK_NEW(&plan->arena, int32_t, v->count);
    GK_TRY(gk_arena_check(&plan->arena, err));
    for (size_t id = 0; id < v->count; id++)
        v->types[id] = types ? (int32_t)gk_value_item(types, id).i : GK_TOKEN_NORMAL;
    return GK_OK;
}

gk_status gk_repair_vocab(gk_migration *m, bool may_repeat, gk_error *err) {
    const gk_value *stored = array_of(m->plan, TOKENS, GK_STRING);
    if (!stored || stored->array.count == 0)
        return GK_OK;
    size_t earlier_repairs = m->repair_count, renamed = 0;
    gk_stale_vocab v;
    GK_TRY(load(m, stored, &v, err));
    gk_relabel_bpe(&v);
    spell_raw_tokens(&v);
    pad_byte_tokens(&v);
    if (may_repeat)
        GK_TRY(gk_rename_duplicates(m, v.tokens, v.types, v.count, &renamed, err));
    if (renamed)
        gk_repaired(m, "%zu repeated tokens renamed and marked unused", renamed);
    GK_TRY(drop_tokens_without_rows(&v, err));
    GK_TRY(gk_supply_merges(&v, err));
    GK_TRY(gk_mend_special_tokens(&v, err));
    GK_TRY(rank_flat_scores(&v, err));
    if (m->repair_count > earlier_repairs) {
        gk_meta_set_array(&m->plan->meta, TOKENS, GK_STRING, v.tokens, v.count);
        gk_meta_set_array(&m->plan->meta, TYPES, GK_I32, v.types, v.count);
    }
    return gk_arena_check(&m->plan->arena, err);
}

static gk_status replace_tokenizer(gk_migration *m, const gk_value *stored, gk_error *err) {
    gk_meta *meta = &m->plan->meta;
    gk_vocab vocab;
    GK_TRY(gk_read_given_vocab(m, stored ? stored->array.items : NULL, stored ? stored->array.count : 0, &vocab, err));
    gk_vocab_write(meta, &vocab);
    return GK_OK;
}

gk_status gk_repair_tokenizer(gk_migration *m, gk_error *err) {
    gk_plan *plan = m->plan;
    const gk_value *tokens = array_of(plan, TOKENS, GK_STRING);
    if (m->request.options.vocab_path)
        return replace_tokenizer(m, tokens, err);
    if (!tokens || tokens->array.count == 0)
        return GK_OK;
    GK_TRY(gk_repair_vocab(m, true, err));
    gk_str model = gk_meta_string(&plan->meta, "tokenizer.ggml.model");
    if (gk_str_is(model, "gpt2") && !gk_meta_get(&plan->meta, "tokenizer.ggml.pre"))
        identify_pre_tokenizer(m);
    if (gk_str_is(model, "llama") && plan->origin.version < 3)
        add_special_ids(m);
    return GK_OK;
}
