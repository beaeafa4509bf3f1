/* What a tokenizer.json does to text before its model sees it. GGUF can only name a pre-tokenizer, so the components
 * are written out as the patterns that they cut by, and looked up among the definitions that have names. */
#include <openssl/evp.h>

#include "convert/tokenizer.h"
#include "model/pretokenizer.h"

#define GPT2 "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+\n"
#define BLOOM " ?[^(\\s|[.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c])]+\n"

/* Those that checkpoints write otherwise than model/pretokenizer.c does, with a line to a component. */
static const struct {
    const char *name, *components;
} definitions[] = {
    {"gpt-2", GPT2},
    {"smollm", "\\p{N}\n" GPT2},
    {"falcon", "Punctuation Contiguous\n" GPT2 "\\p{N}+\n[0-9][0-9][0-9]\n"},
    {"bloom", BLOOM},
    {"viking", BLOOM "\\p{N}\n"},
};

/* Calls `visit` for a component, or for each of a sequence of them. */
typedef void component_fn(json_object *component, gk_str type, void *state);

static void walk(json_object *component, component_fn *visit, void *state) {
    json_object *components = gk_json_get(component, "pretokenizers|normalizers");
    for (size_t i = 0; i < gk_json_length(components); i++)
        walk(gk_json_at(components, i), visit, state);
    if (component && !components)
        visit(component, gk_json_text(component, "type"), state);
}

static void find_byte_level(json_object *component, gk_str type, void *found) {
    (void)component;
    *(bool *)found |= gk_str_is(type, "ByteLevel");
}

bool gk_pipeline_is_byte_level(json_object *root) {
    bool found = false;
    walk(gk_json_get(root, "pre_tokenizer"), find_byte_level, &found);
    return found;
}

/* The order in which the runtime normalizes. */
typedef enum stage { RULES, UNICODE_FORM, WHITE_SPACE, SPACE_MARKS } stage;

typedef struct pipeline {
    gk_draft *draft;
    gk_buf components; /* Those that no flag of the vocabulary accounts for. */
    gk_str refused;    /* The first normalizer that cannot be done, or not at its place. */
    stage reached;
    bool marks_spaces;
} pipeline;

static bool take_rules(gk_draft *draft, gk_str base64) {
    uint8_t *bytes = GK_NEW(&draft->plan->arena, uint8_t, base64.len);
    int len = bytes ? EVP_DecodeBlock(bytes, (const uint8_t *)base64.ptr, (int)base64.len) : -1;
    if (len < 0 || draft->vocab.charsmap.len)
        return false;
    size_t padding = (size_t)gk_str_ends(base64, "=") + gk_str_ends(base64, "==");
    draft->vocab.charsmap = (gk_str){(const char *)bytes, (size_t)len - GK_MIN(padding, (size_t)len)};
    return true;
}

/* Of several forms, the last says whether to compose, and any can ask for compatibility. */
static void take_form(gk_vocab *vocab, gk_str name) {
    bool compatible = gk_str_starts(name, "NFK") || (vocab->flags & (GK_VOCAB_NFKC | GK_VOCAB_NFKD));
    vocab->flags &= ~(unsigned)GK_VOCAB_UNICODE_FORMS;
    if (gk_str_ends(name, "C"))
        vocab->flags |= compatible ? GK_VOCAB_NFKC : GK_VOCAB_NFC;
    else
        vocab->flags |= compatible ? GK_VOCAB_NFKD : GK_VOCAB_NFD;
}

static bool reach(pipeline *p, stage next) {
    bool in_order = next >= p->reached;
    p->reached = next;
    return in_order;
}

static bool take_normalizer(pipeline *p, json_object *component, gk_str type) {
    gk_vocab *vocab = &p->draft->vocab;
    bool marks = vocab->kind != GK_VOCAB_BPE, replaces = gk_str_is(type, "Replace");
    gk_str content = gk_json_text(component, "content|prepend");
    bool gives_mark = marks && gk_str_is(content, "\u2581");
    if (gk_str_is(type, "Precompiled"))
        return take_rules(p->draft, gk_json_text(component, "precompiled_charsmap")) && reach(p, RULES);
    if (gk_str_is(type, "NFC") || gk_str_is(type, "NFD") || gk_str_is(type, "NFKC") || gk_str_is(type, "NFKD")) {
        take_form(vocab, type);
        return reach(p, UNICODE_FORM);
    }
    if (gk_str_is(type, "Strip")) {
        vocab->flags |= (gk_json_flag(component, "strip_left", true) ? GK_VOCAB_STRIP_LEFT : 0) |
                        (gk_json_flag(component, "strip_right", true) ? GK_VOCAB_STRIP_RIGHT : 0);
        return reach(p, WHITE_SPACE);
    }
    if (replaces && gk_str_is(gk_json_text(component, "pattern.Regex"), " {2,}")) {
        vocab->flags |= GK_VOCAB_COLLAPSE_SPACES;
        return (gives_mark || gk_str_is(content, " ")) && reach(p, gives_mark ? SPACE_MARKS : WHITE_SPACE) &&
               !p->marks_spaces && !vocab->add_space_prefix;
    }
    if (gk_str_is(type, "Prepend") && !vocab->add_space_prefix)
        vocab->add_space_prefix = true;
    else if (replaces && gk_str_is(gk_json_text(component, "pattern.String|pattern.Regex"), " "))
        p->marks_spaces = true;
    else
        return false;
    return gives_mark && reach(p, SPACE_MARKS);
}

static void normalize(json_object *component, gk_str type, void *state) {
    pipeline *p = state;
    if (!take_normalizer(p, component, type) && !p->refused.len)
        p->refused = type.len ? type : gk_cstr("without a type");
}

static bool take_metaspace(pipeline *p, json_object *component) {
    gk_vocab *vocab = &p->draft->vocab;
    gk_str name = gk_json_text(component, "prepend_scheme");
    gk_prepend scheme = !gk_json_flag(component, "add_prefix_space", true) ? GK_PREPEND_NEVER
                        : name.len                                         ? gk_prepend_named(name)
                                                                           : GK_PREPEND_ALWAYS;
    if (!scheme || vocab->prepend || !gk_str_is(gk_json_text(component, "replacement"), "\u2581"))
        return false;
    if ((vocab->flags & GK_VOCAB_WORDS_ONLY) &&
        (scheme != GK_PREPEND_ALWAYS || !gk_json_flag(component, "split", true)))
        return false;
    if (!vocab->add_space_prefix) { /* After Prepend, the text has its space already. */
        vocab->prepend = scheme;
        vocab->add_space_prefix = scheme != GK_PREPEND_NEVER;
    }
    vocab->flags |= gk_json_flag(component, "split", true) ? GK_VOCAB_SPLIT_SPACES : 0;
    return p->marks_spaces = true;
}

static bool take_sentencepiece_component(pipeline *p, json_object *component, gk_str type) {
    if (gk_str_is(type, "WhitespaceSplit")) { /* XLM-R's, whose Metaspace then gives each word a mark. */
        p->draft->vocab.flags |= GK_VOCAB_WORDS_ONLY;
        return p->reached < SPACE_MARKS && !p->marks_spaces;
    }
    if (gk_str_is(type, "Split")) /* Gemma's cuts at spaces when none are left. */
        return p->marks_spaces && gk_str_is(gk_json_text(component, "pattern.String"), " ") &&
               !gk_json_flag(component, "invert", false);
    return gk_str_is(type, "Metaspace") && take_metaspace(p, component);
}

static void describe_byte_level(pipeline *p, json_object *component) {
    bool prefix = gk_json_flag(component, "add_prefix_space", false);
    if (prefix && p->components.len) /* Then each piece so far would get a space. */
        gk_buf_printf(&p->components, "add_prefix_space\n");
    else if (prefix)
        p->draft->vocab.flags |= GK_VOCAB_PREFIX_SPACE;
    gk_buf_printf(&p->components, "%s", gk_json_flag(component, "use_regex", true) ? GPT2 : "");
}

/* A pattern may hold line ends as they are, or as escapes. */
static void describe_pattern(pipeline *p, gk_str regex) {
    for (size_t i = 0; i < regex.len; i++)
        if (regex.ptr[i] == '\r' || regex.ptr[i] == '\n')
            gk_buf_printf(&p->components, "\\%c", regex.ptr[i] == '\r' ? 'r' : 'n');
        else
            gk_buf_append(&p->components, regex.ptr + i, 1);
    gk_buf_append(&p->components, "\n", 1);
}

static void describe(json_object *component, gk_str type, void *state) {
    pipeline *p = state;
    gk_str behavior = gk_json_text(component, "behavior"), regex = gk_json_text(component, "pattern.Regex");
    if (p->draft->vocab.kind != GK_VOCAB_BPE && take_sentencepiece_component(p, component, type))
        return;
    if (gk_str_is(type, "ByteLevel"))
        describe_byte_level(p, component);
    else if (gk_str_is(type, "Digits"))
        gk_buf_printf(&p->components, "\\p{N}%s\n", gk_json_flag(component, "individual_digits", false) ? "" : "+");
    else if (gk_str_is(type, "Split") && regex.len &&
             gk_str_is(behavior, gk_json_flag(component, "invert", false) ? "Removed" : "Isolated"))
        describe_pattern(p, regex);
    else
        gk_buf_printf(&p->components, "%s%s%s\n", type.ptr, behavior.len ? " " : "", behavior.ptr);
}

/* Whether the components are the pre-tokenizer's patterns, as it writes them or as checkpoints do. */
static bool defines(gk_str components, const gk_pretokenizer *pre) {
    for (size_t i = 0; i < GK_COUNT(definitions); i++)
        if (gk_str_is(components, definitions[i].components) &&
            gk_pretokenizer_by_name(gk_cstr(definitions[i].name)) == pre)
            return true;
    for (const char *const *pattern = pre->patterns; *pattern; pattern++) {
        gk_str line;
        if (!gk_str_next_line(&components, &line) || !gk_str_is(line, *pattern))
            return false;
    }
    return !components.len && pre->patterns[0];
}

/* Of the names that cut alike, one that agrees about whole pieces; and of those, the family's usual one. */
static gk_str recognise(gk_str components, bool whole_pieces, const char *usual_name) {
    const gk_pretokenizer *found = NULL, *usual = usual_name ? gk_pretokenizer_by_name(gk_cstr(usual_name)) : NULL;
    for (size_t i = 0; gk_pretokenizer_at(i); i++) {
        const gk_pretokenizer *pre = gk_pretokenizer_at(i);
        if (defines(components, pre) &&
            (!found || (found->whole_pieces != whole_pieces && pre->whole_pieces == whole_pieces)))
            found = pre;
    }
    if (found && usual && defines(components, usual) && found->whole_pieces == usual->whole_pieces)
        return gk_cstr(usual_name);
    return gk_pretokenizer_next_name(&(gk_str){found ? found->names : "", found ? strlen(found->names) : 0});
}

static gk_status name_components(gk_draft *draft, gk_str components, bool whole_pieces, gk_error *err) {
    if (draft->vocab.kind != GK_VOCAB_BPE)
        return !components.len
                   ? GK_OK
                   : gk_fail(err, GK_ERR_UNSUPPORTED,
                             "%s: GGUF's SentencePiece cannot do the component \"%.*s\"; if the model has a "
                             "tokenizer.model that does without it, remove tokenizer.json",
                             draft->path, GK_STR_ARG(gk_str_trim(components)));
    draft->vocab.pre = recognise(components, whole_pieces, draft->request->family_pre);
    if (!draft->vocab.pre.len && !draft->request->pre)
        return gk_fail(err, GK_ERR_UNSUPPORTED,
                       "%s: its pre-tokenizer (%.*s) is none that ggkit recognises; if one cuts text alike, name that "
                       "pre-tokenizer",
                       draft->path, GK_STR_ARG(gk_str_trim(components)));
    return GK_OK;
}

static gk_status check_components(const pipeline *p, json_object *model, gk_error *err) {
    const char *path = p->draft->path;
    if (p->components.failed)
        return gk_fail_memory(err);
    if (json_object_get_double(gk_json_get(model, "dropout")) > 0)
        return gk_fail(err, GK_ERR_UNSUPPORTED, "%s: its dropout cuts text at random; set it to null", path);
    if (p->refused.len)
        return gk_fail(err, GK_ERR_UNSUPPORTED,
                       "%s: its normalizer %.*s is not supported, or not at that place; supported, in this order: "
                       "Precompiled, Unicode's forms, Strip, and the replacing of spaces",
                       path, GK_STR_ARG(p->refused));
    if (p->draft->vocab.kind != GK_VOCAB_BPE && !p->marks_spaces && !p->components.len)
        return gk_fail(
            err, GK_ERR_UNSUPPORTED,
            "%s: no Metaspace or Replace component writes spaces as U+2581, which GGUF's SentencePiece always "
            "does; add one if the vocabulary has that mark",
            path);
    return GK_OK;
}

gk_status gk_draft_pipeline(gk_draft *draft, json_object *root, gk_error *err) {
    pipeline p = {.draft = draft};
    json_object *model = gk_json_get(root, "model");
    gk_vocab *vocab = &draft->vocab;
    vocab->add_space_prefix = vocab->remove_extra_whitespaces = false; /* A SentencePiece file may have set them. */
    vocab->charsmap.len = 0;
    draft->ignore_merges = gk_json_flag(model, "ignore_merges", false);
    walk(gk_json_get(root, "normalizer"), normalize, &p);
    walk(gk_json_get(root, "pre_tokenizer"), describe, &p);
    /* The nearest that other runtimes have. */
    vocab->remove_extra_whitespaces =
        vocab->kind == GK_VOCAB_UNIGRAM && (vocab->flags & (GK_VOCAB_COLLAPSE_SPACES | GK_VOCAB_WORDS_ONLY));
    gk_status status = check_components(&p, model, err);
    if (status == GK_OK)
        status = name_components(draft, gk_buf_str(&p.components), draft->ignore_merges, err);
    gk_buf_free(&p.components);
    return status;
}
