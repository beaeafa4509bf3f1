/* What a tokenizer.json does to text before its model sees it. GGUF can only name a pre-tokenizer, so the steps are
 * written out as the patterns that they cut by, and looked up among the definitions that have names. */
#include "convert/tokenizer.h"
#include "format/pretokenizer.h"

#define SPACES "|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+\n"
#define CLITICS "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
#define LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
#define GPT2 "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+\n"
#define WORDS(digits) CLITICS "|" LEAD "\\p{L}+|\\p{N}" digits "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*" SPACES
#define CASED(tail, digits)                                                                                            \
    LEAD UPPER "*" LOWER "+" tail "|" LEAD UPPER "+" LOWER "*" tail "|\\p{N}" digits                                   \
               "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n/]*" SPACES

/* A line to a step. Where names share a definition, the model's ignore_merges decides. */
static const struct {
    const char *name, *steps;
} definitions[] = {
    {"gpt-2", GPT2},
    {"smollm", "\\p{N}\n" GPT2},
    {"llama-bpe", WORDS("{1,3}")},
    {"smaug-bpe", WORDS("{1,3}")},
    {"qwen2", WORDS("")},
    {"tekken", CASED("", "")},
    {"gpt-4o", CASED(CLITICS "?", "{1,3}")},
    {"falcon", "Punctuation Contiguous\n" GPT2 "\\p{N}+\n[0-9][0-9][0-9]\n"},
};

/* Calls `visit` for a step, or for each of a sequence of them. */
typedef void step_fn(json_object *step, gk_str type, void *state);

static void walk(json_object *step, step_fn *visit, void *state) {
    json_object *steps = gk_json_get(step, "pretokenizers|normalizers");
    for (size_t i = 0; i < gk_json_length(steps); i++)
        walk(gk_json_at(steps, i), visit, state);
    if (step && !steps)
        visit(step, gk_json_text(step, "type"), state);
}

static void find_byte_level(json_object *step, gk_str type, void *found) {
    (void)step;
    *(bool *)found |= gk_str_is(type, "ByteLevel");
}

bool gk_pipeline_is_byte_level(json_object *root) {
    bool found = false;
    walk(gk_json_get(root, "pre_tokenizer"), find_byte_level, &found);
    return found;
}

typedef struct pipeline {
    gk_draft *draft;
    gk_buf steps; /* Those that no flag of the vocabulary accounts for. */
} pipeline;

static bool absorb_sentencepiece_step(gk_vocab *vocab, json_object *step, gk_str type) {
    gk_str pattern = gk_json_text(step, "pattern.String|pattern.Regex");
    if (gk_str_is(type, "Metaspace"))
        vocab->add_space_prefix |=
            gk_json_flag(step, "add_prefix_space", !gk_str_is(gk_json_text(step, "prepend_scheme"), "never"));
    else if (gk_str_is(type, "Prepend") && gk_str_is(gk_json_text(step, "prepend"), "\u2581"))
        vocab->add_space_prefix = true;
    else if (gk_str_is(type, "Strip") || (gk_str_is(type, "Replace") && gk_str_is(pattern, " {2,}")))
        vocab->remove_extra_whitespaces = true;
    else
        return gk_str_is(type, "Replace") && gk_str_is(pattern, " ") &&
               gk_str_is(gk_json_text(step, "content"), "\u2581");
    return true;
}

static void describe(json_object *step, gk_str type, void *state) {
    pipeline *p = state;
    gk_str behavior = gk_json_text(step, "behavior"), regex = gk_json_text(step, "pattern.Regex");
    if (p->draft->vocab.kind != GK_VOCAB_BPE && absorb_sentencepiece_step(&p->draft->vocab, step, type))
        return;
    if (gk_str_is(type, "NFC") || gk_str_is(type, "NFKC") || gk_str_is(type, "Precompiled"))
        gk_plan_note(p->draft->plan,
                     "the tokenizer's %s normalization is left out: text that it would change may be "
                     "cut differently",
                     type.ptr);
    else if (gk_str_is(type, "ByteLevel"))
        gk_buf_printf(&p->steps, "%s%s", gk_json_flag(step, "add_prefix_space", false) ? "add_prefix_space\n" : "",
                      gk_json_flag(step, "use_regex", true) ? GPT2 : "");
    else if (gk_str_is(type, "Digits"))
        gk_buf_printf(&p->steps, "\\p{N}%s\n", gk_json_flag(step, "individual_digits", false) ? "" : "+");
    else if (gk_str_is(type, "Split") && regex.len &&
             gk_str_is(behavior, gk_json_flag(step, "invert", false) ? "Removed" : "Isolated"))
        gk_buf_printf(&p->steps, "%s\n", regex.ptr);
    else
        gk_buf_printf(&p->steps, "%s%s%s\n", type.ptr, behavior.len ? " " : "", behavior.ptr);
}

static bool cut_alike(const gk_pretokenizer *a, const gk_pretokenizer *b) {
    size_t i = 0;
    while (a->patterns[i] && b->patterns[i] && strcmp(a->patterns[i], b->patterns[i]) == 0)
        i++;
    return !a->patterns[i] && !b->patterns[i] && a->whole_pieces == b->whole_pieces;
}

static const gk_pretokenizer *recognise(gk_str steps, bool whole_pieces, const char *usual_name) {
    const gk_pretokenizer *found = NULL, *usual = usual_name ? gk_pretokenizer_by_name(gk_cstr(usual_name)) : NULL;
    for (size_t i = 0; i < GK_COUNT(definitions); i++)
        if (gk_str_is(steps, definitions[i].steps) && (!found || found->whole_pieces != whole_pieces))
            found = gk_pretokenizer_by_name(gk_cstr(definitions[i].name));
    return found && usual && cut_alike(found, usual) ? usual : found;
}

static gk_status name_steps(gk_draft *draft, gk_str steps, bool whole_pieces, gk_error *err) {
    if (draft->vocab.kind != GK_VOCAB_BPE)
        return !steps.len ? GK_OK
                          : gk_fail(err, GK_ERR_UNSUPPORTED,
                                    "%s: GGUF's SentencePiece cannot do the step \"%.*s\"; add the model's "
                                    "tokenizer.model if it has one",
                                    draft->path, GK_STR_ARG(gk_str_trim(steps)));
    const gk_pretokenizer *pre = recognise(steps, whole_pieces, draft->request->family_pre);
    if (pre)
        draft->vocab.pre = gk_cstr(pre->name);
    else if (!draft->request->pre)
        return gk_fail(err, GK_ERR_UNSUPPORTED,
                       "%s: its pre-tokenizer (%.*s) is none of gpt-2, smollm, llama-bpe, qwen2, tekken, gpt-4o and "
                       "falcon; if one cuts text alike, name it with --pre-tokenizer",
                       draft->path, GK_STR_ARG(gk_str_trim(steps)));
    return GK_OK;
}

gk_status gk_draft_pipeline(gk_draft *draft, json_object *root, gk_error *err) {
    pipeline p = {.draft = draft};
    walk(gk_json_get(root, "normalizer"), describe, &p);
    walk(gk_json_get(root, "pre_tokenizer"), describe, &p);
    gk_status status =
        p.steps.failed ? gk_fail_memory(err)
                       : name_steps(draft, gk_buf_str(&p.steps), gk_json_flag(root, "model.ignore_merges", false), err);
    gk_buf_free(&p.steps);
    return status;
}
