/* Special tokens in GGUF files: their types, and which of them end a text or a turn. */
#include "migrate/stale_vocab.h"
#include "text/template.h"

#define BOS GK_VOCAB_KEY("bos_token_id")
#define EOS GK_VOCAB_KEY("eos_token_id")
#define EOT GK_VOCAB_KEY("eot_token_id")

static bool is_among(gk_str text, const char *const *names) {
    for (; *names; names++)
        if (gk_str_is(text, *names))
            return true;
    return false;
}

/* -1 if the key names no token. */
static int32_t named_id(const gk_stale_vocab *v, const char *key, int32_t spm_default) {
    int64_t id = gk_meta_int(&v->plan->meta, key, v->spm ? spm_default : -1);
    return id >= 0 && id < (int64_t)v->count ? (int32_t)id : -1;
}

static void supply_id(gk_stale_vocab *v, const char *key, const char *const *names) {
    for (; *names && !gk_meta_get(&v->plan->meta, key); names++) {
        int32_t id = gk_stale_find(v, *names);
        if (id >= 0)
            gk_meta_set_u32(&v->plan->meta, key, (uint32_t)id);
    }
}

void gk_supply_ends(gk_stale_vocab *v) {
    supply_id(v, BOS, (const char *const[]){"<|begin_of_text|>", "<s>", "<bos>", "<|endoftext|>", NULL});
    supply_id(v, EOS, (const char *const[]){"<|end_of_text|>", "<|endoftext|>", "<eos>", "</s>", NULL});
}

/* ---- Types */

/* Names that only ever end a turn. */
static bool is_turn_end(gk_str text) {
    static const char *const names[] = {
        "<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|endofturn|>", "<|end_of_turn|>", "<|END_OF_TURN_TOKEN|>", NULL};
    return is_among(text, names);
}

static bool is_turn_marker(gk_str text) {
    return is_turn_end(text) || gk_str_is(text, "<|im_start|>") || gk_str_is(text, "<start_of_turn>");
}

/* Ids that are kept free. Sound files give them any type. */
static bool is_placeholder(gk_str text) {
    return (gk_str_starts(text, "[PAD") && !gk_str_is(text, "[PAD]")) || gk_str_contains(text, "unused") ||
           gk_str_contains(text, "reserved") || gk_str_contains(text, "dummy") || gk_str_contains(text, "extra_");
}

static bool is_byte_name(gk_str text) {
    return text.len == strlen("<0x0A>") && gk_str_starts(text, "<0x") && gk_str_ends(text, ">");
}

/* BPE spells its own spaces, so these are added ones, as GPT-NeoX has. */
static bool is_indent(gk_str text) {
    return text.len > 1 && text.ptr[0] == ' ' && gk_str_trim(text).len == 0;
}

typedef struct evidence {
    const bool *merged;              /* By id, for markup. */
    size_t first_piece, first_added; /* What training made lies between these. */
    bool marks_added;                /* Its converter knew the user-defined type, and so would have used it. */
    bool plain_turn_end;             /* Then whatever starts a turn was not meant to be user-defined either. */
} evidence;

/* The right type for a token that is stored as normal. */
static int32_t type_of_normal(const gk_stale_vocab *v, const evidence *e, size_t id) {
    static const char *const controls[] = {"<s>", "</s>", "<unk>", "<pad>", "[PAD]", NULL};
    gk_str text = v->tokens[id];
    if (v->bpe && is_indent(text))
        return GK_TOKEN_USER;
    bool barred = (gk_str_starts(text, "<|") && gk_str_ends(text, "|>")) || gk_str_starts(text, "<｜");
    if (!gk_is_markup(text) || e->merged[id] || (is_placeholder(text) && !(v->bpe && barred)))
        return GK_TOKEN_NORMAL;
    if (is_byte_name(text))
        return v->spm ? GK_TOKEN_BYTE : GK_TOKEN_NORMAL;
    if (barred || is_turn_marker(text))
        return GK_TOKEN_CONTROL;
    if (e->marks_added || (v->spm && id < e->first_added))
        return GK_TOKEN_NORMAL;
    /* Tags such as <think> must still be printed, so only a name or a place that is sure makes a control token. */
    return id < e->first_piece || is_among(text, controls) ? GK_TOKEN_CONTROL : GK_TOKEN_USER;
}

static gk_status gather_evidence(const gk_stale_vocab *v, evidence *e, gk_error *err) {
    bool *merged = GK_NEW(&v->plan->arena, bool, v->count), enough_memory = merged != NULL;
    gk_strmap markup = {0};
    *e = (evidence){.merged = merged, .first_piece = v->count};
    for (size_t id = 0; enough_memory && id < v->count; id++) {
        e->marks_added |= v->types[id] == GK_TOKEN_USER && !gk_str_starts(v->tokens[id], "[PAD");
        e->plain_turn_end |= v->types[id] == GK_TOKEN_USER && is_turn_end(v->tokens[id]);
        if (v->types[id] != GK_TOKEN_NORMAL)
            continue;
        if (gk_is_markup(v->tokens[id])) {
            enough_memory = !v->bpe || gk_strmap_put(&markup, v->tokens[id], (int32_t)id);
        } else {
            e->first_piece = GK_MIN(e->first_piece, id);
            e->first_added = id + 1;
        }
    }
    if (enough_memory)
        gk_find_merged_markup(v, &markup, merged);
    gk_strmap_free(&markup);
    return enough_memory ? GK_OK : gk_fail_memory(err);
}

static void type_named_tokens(const gk_stale_vocab *v, const evidence *e, int32_t *types) {
    int32_t others[] = {named_id(v, GK_VOCAB_KEY("unknown_token_id"), 0),
                        named_id(v, GK_VOCAB_KEY("padding_token_id"), -1)};
    int32_t ends[] = {named_id(v, BOS, 1), named_id(v, EOS, 2), named_id(v, EOT, -1)};
    for (size_t i = GK_COUNT(others); i-- > 0;) {
        int32_t id = others[i];
        if (id >= 0 && v->types[id] == GK_TOKEN_NORMAL && gk_is_markup(v->tokens[id]) && !e->merged[id] &&
            !is_byte_name(v->tokens[id]))
            types[id] = v->spm && i == 0 ? GK_TOKEN_UNKNOWN : GK_TOKEN_CONTROL;
    }
    for (size_t i = 0; i < GK_COUNT(ends); i++) {
        int32_t id = ends[i];
        if (id >= 0 && (v->types[id] == GK_TOKEN_NORMAL || v->types[id] == GK_TOKEN_USER) &&
            gk_is_markup(v->tokens[id]) && !is_byte_name(v->tokens[id]))
            types[id] = GK_TOKEN_CONTROL;
    }
}

/* ---- The end of a turn */

/* llama.cpp stops at these whatever the keys say, so a sound file need not name them. */
static bool stops_by_name(gk_str text) {
    static const char *const names[] = {"<|im_end|>",
                                        "<|eot_id|>",
                                        "<|eom_id|>",
                                        "<|end|>",
                                        "<|return|>",
                                        "<|call|>",
                                        "<|endoftext|>",
                                        "<|end_of_text|>",
                                        "<end_of_turn>",
                                        "<end_of_utterance>",
                                        "<EOT>",
                                        "<turn|>",
                                        "<｜end▁of▁sentence｜>",
                                        NULL};
    return is_among(text, names);
}

static gk_str text_of(const gk_stale_vocab *v, int32_t id) {
    return id >= 0 ? v->tokens[id] : gk_cstr("");
}

/* The longest special token that the text starts with, or -1. */
static int32_t leading_special(const gk_stale_vocab *v, const int32_t *types, gk_str text) {
    int32_t best = -1;
    for (size_t id = 0; id < v->count; id++) {
        gk_str token = v->tokens[id];
        if ((types[id] == GK_TOKEN_CONTROL || (types[id] == GK_TOKEN_USER && gk_is_markup(token))) &&
            token.len > text_of(v, best).len && token.len <= text.len && memcmp(token.ptr, text.ptr, token.len) == 0)
            best = (int32_t)id;
    }
    return best;
}

/* What the template writes after a reply, in a conversation of two or three messages. Empty if it fails. */
static gk_status render_after_reply(const gk_stale_vocab *v, gk_str template, size_t count, gk_str *out,
                                    gk_error *err) {
    gk_str reply = gk_cstr("ggkitreply");
    const gk_message messages[] = {{"user", gk_cstr("Hello")}, {"assistant", reply}, {"user", gk_cstr("Thanks")}};
    gk_template_input input = {.messages = messages,
                               .count = count,
                               .bos_token = text_of(v, named_id(v, BOS, 1)),
                               .eos_token = text_of(v, named_id(v, EOS, 2))};
    gk_buf text = {0};
    gk_status status = gk_template_render(template, &input, &text, NULL);
    *out = gk_cstr("");
    for (size_t at = 0; status == GK_OK && at + reply.len <= text.len; at++)
        if (memcmp((const char *)text.data + at, reply.ptr, reply.len) == 0) {
            gk_str rest = {(const char *)text.data + at + reply.len, text.len - at - reply.len};
            *out = gk_arena_str(&v->plan->arena, gk_str_trim(rest));
            break;
        }
    gk_buf_free(&text);
    return status == GK_ERR_MEMORY ? gk_fail_memory(err) : gk_arena_check(&v->plan->arena, err);
}

/* The token that closes a reply whether or not another message follows. Of several in a row, as in
 * </answer><|done|>, it is the last. -1 if there is none. */
static gk_status find_in_template(const gk_stale_vocab *v, const int32_t *types, gk_str template, int32_t *end,
                                  gk_error *err) {
    enum { MAX_RUN = 4 };
    gk_str last, inner;
    GK_TRY(render_after_reply(v, template, 2, &last, err));
    GK_TRY(render_after_reply(v, template, 3, &inner, err));
    *end = -1;
    for (int i = 0; i < MAX_RUN; i++) {
        int32_t id = leading_special(v, types, last);
        if (id < 0 || id != leading_special(v, types, inner))
            break;
        *end = id;
        if (id == named_id(v, EOS, 2) || id == named_id(v, EOT, -1) || stops_by_name(v->tokens[id]))
            break;
        size_t len = v->tokens[id].len;
        last = gk_str_trim((gk_str){last.ptr + len, last.len - len});
        inner = gk_str_trim((gk_str){inner.ptr + len, inner.len - len});
    }
    return GK_OK;
}

/* `types` are the mended ones. A fine-tune often kept its base's EOS, and so never stops. */
static gk_status name_turn_end(gk_stale_vocab *v, int32_t *types, gk_error *err) {
    gk_str template = gk_meta_string(&v->plan->meta, "tokenizer.chat_template");
    int32_t end = -1, eot = named_id(v, EOT, -1);
    if (template.len)
        GK_TRY(find_in_template(v, types, template, &end, err));
    for (size_t id = 0; !template.len && eot < 0 && id < v->count; id++)
        if (types[id] == GK_TOKEN_CONTROL && is_turn_end(v->tokens[id]))
            end = (int32_t)id;
    if (end < 0 || end == eot || end == named_id(v, EOS, 2) || end == named_id(v, BOS, 1) ||
        end == named_id(v, GK_VOCAB_KEY("eom_token_id"), -1) ||
        (stops_by_name(v->tokens[end]) && types[end] == v->types[end]))
        return GK_OK;
    if (eot < 0) {
        types[end] = GK_TOKEN_CONTROL;
        gk_meta_set_u32(&v->plan->meta, EOT, (uint32_t)end);
        gk_repaired(v->migration, "%.*s, which ends a reply but was no end token, made the end-of-turn token",
                    GK_STR_ARG(v->tokens[end]));
    } else if (!stops_by_name(v->tokens[end])) {
        gk_plan_note(v->plan,
                     "its chat template ends a reply with %.*s, but its end-of-turn token is %.*s, so replies may run "
                     "on; correct it by setting " EOT "=%d",
                     GK_STR_ARG(v->tokens[end]), GK_STR_ARG(v->tokens[eot]), end);
    }
    return GK_OK;
}

gk_status gk_mend_special_tokens(gk_stale_vocab *v, gk_error *err) {
    if (!v->spm && !v->bpe)
        return GK_OK;
    evidence e;
    GK_TRY(gather_evidence(v, &e, err));
    int32_t *types = gk_arena_copy(&v->plan->arena, v->types, v->count * sizeof *types);
    if (!types)
        return gk_fail_memory(err);
    for (size_t id = 0; id < v->count; id++)
        if (types[id] == GK_TOKEN_NORMAL)
            types[id] = type_of_normal(v, &e, id);
        else if (types[id] == GK_TOKEN_USER && e.plain_turn_end && is_turn_marker(v->tokens[id]))
            types[id] = GK_TOKEN_CONTROL;
    type_named_tokens(v, &e, types);
    GK_TRY(name_turn_end(v, types, err));
    size_t changed = 0, first = 0;
    for (size_t id = v->count; id-- > 0;)
        if (types[id] != v->types[id])
            changed++, first = id;
    if (changed)
        gk_repaired(v->migration,
                    "special tokens that were stored as ordinary ones given their type: %zu, such as %.*s", changed,
                    GK_STR_ARG(v->tokens[first]));
    v->types = types;
    return GK_OK;
}
