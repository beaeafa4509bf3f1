/* Byte-level BPE vocabularies in GGUF files: a wrong label, and their merges. */
#include "base/escape.h"
#include "migrate/merges.h"
#include "migrate/stale_vocab.h"

#define MERGES GK_VOCAB_KEY("merges")
#define SPELLED_SPACE "\xc4\xa0"

/* Words start with a spelled space, or with a raw one if a lone byte A1 shows that tokens are raw. SentencePiece may
 * have such characters too, but starts far more words with its own mark. */
static bool is_byte_level(const gk_stale_vocab *v) {
    size_t marked = 0, spaced = 0;
    const char *space = gk_stale_find(v, "\xa1") >= 0 ? " " : SPELLED_SPACE;
    for (size_t id = 0; id < v->count; id++) {
        marked += gk_str_starts(v->tokens[id], GK_SPACE_MARK);
        spaced += gk_str_starts(v->tokens[id], space);
    }
    return spaced > marked && gk_stale_find(v, space) >= 0 && gk_stale_find(v, "!") >= 0;
}

/* llama.cpp's convert.py once wrote the label, the scores and the keys of SentencePiece for every vocabulary. */
void gk_relabel_bpe(gk_stale_vocab *v) {
    gk_meta *meta = &v->plan->meta;
    if (!v->spm || !is_byte_level(v))
        return;
    v->spm = false, v->bpe = true;
    gk_meta_set_string(meta, GK_VOCAB_KEY("model"), gk_cstr("gpt2"));
    gk_meta_remove(meta, gk_cstr(GK_VOCAB_KEY("scores")));
    gk_meta_remove(meta, gk_cstr(GK_VOCAB_KEY("add_space_prefix")));
    if (gk_str_is(gk_meta_string(meta, GK_VOCAB_KEY("pre")), "default"))
        gk_meta_remove(meta, gk_cstr(GK_VOCAB_KEY("pre")));
    for (size_t id = 0; id < v->count; id++)
        if (v->types[id] == GK_TOKEN_BYTE && !gk_is_markup(v->tokens[id]))
            v->types[id] = GK_TOKEN_NORMAL;
    gk_repaired(v->migration, "a byte-level BPE vocabulary that was labelled llama (SentencePiece) relabelled gpt2");
    gk_supply_ends(v);
}

/* ---- Rebuilding */

/* Empty if it has a character that spells no byte. */
static gk_str unspell(gk_arena *arena, gk_str text) {
    char *bytes = GK_NEW(arena, char, text.len);
    size_t len = 0;
    for (size_t at = 0; bytes && at < text.len;) {
        uint32_t code_point;
        size_t size = gk_utf8_decode((gk_str){text.ptr + at, text.len - at}, &code_point);
        int byte = size ? gk_char_to_byte(code_point) : -1;
        if (byte < 0)
            return gk_cstr("");
        bytes[len++] = (char)byte;
        at += size;
    }
    return bytes ? (gk_str){bytes, len} : gk_cstr("");
}

static gk_status rebuild_merges(gk_stale_vocab *v, gk_strmap *ids, gk_error *err) {
    gk_arena *arena = &v->plan->arena;
    gk_str *raw = GK_NEW(arena, gk_str, v->count), *merges = GK_NEW(arena, gk_str, v->count);
    uint16_t *splits = GK_NEW(arena, uint16_t, v->count);
    GK_TRY(gk_arena_check(arena, err));
    for (size_t id = 0; id < v->count; id++) {
        raw[id] = v->types[id] == GK_TOKEN_NORMAL ? unspell(arena, v->tokens[id]) : gk_cstr("");
        if (raw[id].len && !gk_strmap_put(ids, raw[id], (int32_t)id))
            return gk_fail_memory(err);
    }
    gk_rebuild_merges(raw, v->count, ids, splits);
    size_t count = 0;
    for (size_t id = 0; id < v->count; id++)
        if (splits[id])
            merges[count++] = gk_spell_merge(arena, raw[id], splits[id]);
    if (count || !gk_meta_get(&v->plan->meta, MERGES)) {
        gk_meta_set_array(&v->plan->meta, MERGES, GK_STRING, merges, count);
        gk_repaired(v->migration, "%zu missing merges rebuilt from the tokens", count);
    }
    return gk_arena_check(arena, err);
}

gk_status gk_supply_merges(gk_stale_vocab *v, gk_error *err) {
    const gk_value *merges = gk_stale_array(v, MERGES, GK_STRING);
    if (!v->bpe || (merges && merges->array.count) || !is_byte_level(v))
        return GK_OK;
    gk_strmap ids = {0};
    gk_status status = rebuild_merges(v, &ids, err);
    gk_strmap_free(&ids);
    return status;
}

/* ---- Stored merges */

typedef struct merge {
    gk_str left, right, whole;
    char text[512];
} merge;

/* `whole` is empty if it is too long for the buffer. */
static void parse_merge(gk_str text, merge *out) {
    const char *space = text.len > 1 ? memchr(text.ptr + 1, ' ', text.len - 1) : NULL;
    out->left = space ? (gk_str){text.ptr, (size_t)(space - text.ptr)} : text;
    out->right = space ? (gk_str){space + 1, text.len - out->left.len - 1} : gk_cstr("");
    out->whole = (gk_str){out->text, space && text.len <= sizeof out->text ? text.len - 1 : 0};
    if (out->whole.len) {
        memcpy(out->text, out->left.ptr, out->left.len);
        memcpy(out->text + out->left.len, out->right.ptr, out->right.len);
    }
}

void gk_find_merged_markup(const gk_stale_vocab *v, const gk_strmap *markup, bool *made) {
    const gk_value *merges = gk_stale_array(v, MERGES, GK_STRING);
    for (size_t i = 0; merges && markup->count && i < merges->array.count; i++) {
        gk_str text = gk_value_item(merges, i).s;
        if (text.len == 0 || !strchr("<[>", text.ptr[0]))
            continue;
        merge parts;
        parse_merge(text, &parts);
        int32_t id = gk_strmap_get(markup, parts.whole);
        if (id >= 0)
            made[id] = true;
    }
}

void gk_drop_merges(gk_stale_vocab *v, const gk_strmap *dropped) {
    const gk_value *merges = gk_stale_array(v, MERGES, GK_STRING);
    gk_str *kept = merges ? GK_NEW(&v->plan->arena, gk_str, merges->array.count) : NULL;
    size_t count = 0;
    for (size_t i = 0; kept && i < merges->array.count; i++) {
        merge parts;
        kept[count] = gk_value_item(merges, i).s;
        parse_merge(kept[count], &parts);
        count += gk_strmap_get(dropped, parts.left) < 0 && gk_strmap_get(dropped, parts.right) < 0 &&
                 gk_strmap_get(dropped, parts.whole) < 0;
    }
    if (kept)
        gk_meta_set_array(&v->plan->meta, MERGES, GK_STRING, kept, count);
}
