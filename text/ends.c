/* The tokens that end a reply. Files name few of them, so the rest are known by name, as they are in llama.cpp. */
#include "text/tokenizer.h"

/* These are control tokens, whatever type a converter gave them. */
static const char *const control_names[] = {
    "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>",
    "<|end|>",       "<end_of_turn>",   "<EOT>",      "▁<EOT>",     "<｜end▁of▁sentence｜>",
};

/* These keep their type, since some are words in other vocabularies. */
static const char *const other_names[] = {
    "</s>",
    "<eos>",
    "[EOS]",
    "[EOT]",
    "_<EOT>",
    "<|eot|>",
    "<|return|>",
    "<|call|>",
    "<|calls|>",
    "<|flush|>",
    "<end_of_utterance>",
    "<turn|>",
    "<|tool_response>",
    "[e~[",
    "<|ifm|im_end|>",
    /* What follows the middle that a code model fills in: padding, another repository or another file. */
    "<|fim_pad|>",
    "<fim-pad>",
    "<fim_pad>",
    "<PAD>",
    "[PAD]",
    "<|fim_repo|>",
    "<|repo_name|>",
    "<fim-repo>",
    "<REPO>",
    "<reponame>",
    "<|file_sep|>",
    "<|plamo:file_separator|>",
};

static const char *const id_keys[] = {"tokenizer.ggml.eom_token_id", "tokenizer.ggml.fim_pad_token_id",
                                      "tokenizer.ggml.fim_rep_token_id", "tokenizer.ggml.fim_sep_token_id"};

static gk_token named(const gk_tokenizer *tokenizer, const char *name) {
    return gk_string_index_find(&tokenizer->ids, gk_cstr(name));
}

static bool has(const gk_tokenizer *tokenizer, const char *name) {
    return named(tokenizer, name) >= 0;
}

static void set_end(gk_tokenizer *tokenizer, int64_t token, bool ends) {
    if ((uint64_t)token < tokenizer->vocab.count)
        tokenizer->traits[token] = (uint8_t)((tokenizer->traits[token] & ~GK_TRAIT_END) | (ends ? GK_TRAIT_END : 0));
}

static void make_visible(gk_tokenizer *tokenizer, const char *name) {
    if (has(tokenizer, name))
        tokenizer->traits[named(tokenizer, name)] = GK_TRAIT_CONTROL | GK_TRAIT_ADDED;
}

/* In the Harmony format and its kin, a reply is several messages, such as reasoning and then the answer. The tags that
 * part them print, and <|end|> closes only one message. */
static void mark_message_tags(gk_tokenizer *tokenizer) {
    static const char *const tags[] = {"<|start|>", "<|channel|>", "<|constrain|>", GK_MESSAGE_TAG};
    for (size_t i = 0; has(tokenizer, GK_MESSAGE_TAG) && i < GK_COUNT(tags); i++)
        make_visible(tokenizer, tags[i]);
    if ((has(tokenizer, "<|call|>") || has(tokenizer, "<|calls|>")) &&
        (has(tokenizer, "<|return|>") || has(tokenizer, "<|flush|>")))
        make_visible(tokenizer, "<|end|>");
}

void gk_mark_end_tokens(gk_tokenizer *tokenizer) {
    for (size_t i = 0; i < GK_COUNT(control_names); i++)
        if (has(tokenizer, control_names[i]))
            tokenizer->traits[named(tokenizer, control_names[i])] = GK_TRAIT_CONTROL | GK_TRAIT_END;
    for (size_t i = 0; i < GK_COUNT(other_names); i++)
        set_end(tokenizer, named(tokenizer, other_names[i]), true);

    mark_message_tags(tokenizer);
    /* In the vocabularies that have one of these, </s> is the HTML tag. */
    if (has(tokenizer, "<|tool_response>") || has(tokenizer, "<|plamo:eos|>") ||
        has(tokenizer, "<rfl:parameter name=\""))
        set_end(tokenizer, named(tokenizer, "</s>"), false);

    set_end(tokenizer, tokenizer->vocab.eos, true);
    set_end(tokenizer, tokenizer->vocab.eot, true);
    for (size_t i = 0; i < GK_COUNT(id_keys); i++)
        set_end(tokenizer, gk_meta_int(tokenizer->meta, id_keys[i], -1), true);
}
