#include "format/keys.h"

#include "base/escape.h"
#include "base/str.h"

/* In these lists a leading dot stands for the architecture's prefix. */
static const struct {
    gk_value_type type;
    const char *keys;
} typed[] = {
    {GK_U32,
     "general.file_type general.quantization_version tokenizer.ggml.token_type_count .vocab_size "
     ".context_length .embedding_length .block_count .leading_dense_block_count .feed_forward_length "
     ".expert_feed_forward_length .expert_shared_feed_forward_length .expert_count .expert_used_count "
     ".expert_shared_count .pooling_type .decoder_start_token_id .attention.head_count .attention.head_count_kv "
     ".attention.key_length .attention.value_length .attention.sliding_window .attention.q_lora_rank "
     ".attention.kv_lora_rank .attention.relative_buckets_count .rope.dimension_count "
     ".rope.scaling.original_context_length .ssm.conv_kernel .ssm.inner_size .ssm.state_size "
     ".ssm.time_step_rank .ssm.group_count .wkv.head_size"},
    {GK_F32, "adapter.lora.alpha .attention.layer_norm_epsilon .attention.layer_norm_rms_epsilon "
             ".attention.max_alibi_bias .attention.clamp_kqv .attention.scale .rope.freq_base .rope.scaling.factor "
             ".rope.scaling.attn_factor .rope.scaling.yarn_log_multiplier .logit_scale .embedding_scale "
             ".residual_scale .expert_weights_scale .attn_logit_softcapping .final_logit_softcapping "
             "tokenizer.ggml.scores"},
    {GK_BOOL, ".use_parallel_residual .attention.causal .rope.scaling.finetuned tokenizer.ggml.add_bos_token "
              "tokenizer.ggml.add_eos_token tokenizer.ggml.add_space_prefix tokenizer.ggml.remove_extra_whitespaces "
              "tokenizer.ggml.normalizer.nfc"},
    {GK_I32, "tokenizer.ggml.token_type"},
    {GK_STRING, "general.architecture general.name general.type adapter.type .rope.scaling.type tokenizer.ggml.model "
                "tokenizer.ggml.pre tokenizer.ggml.metaspace.prepend_scheme tokenizer.chat_template"},
};

static const char special_tokens[] =
    "bos eos eot eom unknown seperator padding cls mask fim_pre fim_suf fim_mid fim_pad "
    "fim_rep fim_sep prefix suffix middle";
static const char positive[] = ".vocab_size .context_length .embedding_length .block_count .rope.freq_base";
static const char not_negative[] =
    ".attention.layer_norm_epsilon .attention.layer_norm_rms_epsilon .rope.scaling.factor "
    ".attention.max_alibi_bias .attention.clamp_kqv";
static const char lists[] =
    "tokenizer.ggml.tokens tokenizer.ggml.scores tokenizer.ggml.token_type tokenizer.ggml.merges";

/* The key as the lists spell it. */
static gk_str listed_form(const gk_meta *meta, gk_str key) {
    gk_str arch = gk_meta_string(meta, "general.architecture");
    bool prefixed =
        arch.len && key.len > arch.len && memcmp(key.ptr, arch.ptr, arch.len) == 0 && key.ptr[arch.len] == '.';
    return prefixed ? (gk_str){key.ptr + arch.len, key.len - arch.len} : gk_str_starts(key, ".") ? gk_cstr("") : key;
}

static bool is_token_id(gk_str key) {
    size_t start = strlen("tokenizer.ggml."), ends = start + strlen("_token_id");
    return key.len > ends && gk_str_starts(key, "tokenizer.ggml.") && gk_str_ends(key, "_token_id") &&
           gk_is_listed(special_tokens, (gk_str){key.ptr + start, key.len - ends});
}

gk_value_type gk_standard_type(const gk_meta *meta, gk_str key) {
    for (size_t i = 0; i < GK_COUNT(typed); i++)
        if (gk_is_listed(typed[i].keys, listed_form(meta, key)))
            return typed[i].type;
    return is_token_id(key) ? GK_U32 : GK_VALUE_TYPE_END;
}

bool gk_value_has_type(const gk_value *value, gk_value_type type) {
    if (value->type != GK_ARRAY)
        return value->type == type;
    /* Counts that differ from layer to layer are usually written as i32, and readers take that. */
    return value->array.type == type || type == GK_BOOL || (type == GK_U32 && value->array.type == GK_I32);
}

static bool is_plain_key(gk_str key) {
    for (size_t i = 0; i < key.len; i++)
        if ((uint8_t)key.ptr[i] <= ' ' || (uint8_t)key.ptr[i] > '~')
            return false;
    return key.len > 0;
}

#define refuse(format, ...) gk_fail(err, GK_ERR_ARGUMENT, "%.*s: " format, GK_STR_ARG(key), __VA_ARGS__)

gk_status gk_key_check(const gk_meta *meta, gk_str key, const gk_value *value, gk_error *err) {
    const gk_value *tokens = gk_meta_get(meta, "tokenizer.ggml.tokens");
    gk_value_type type = gk_standard_type(meta, key);
    gk_str form = listed_form(meta, key);
    double number = 1;
    gk_value_float(value, &number);
    if (!is_plain_key(key))
        return refuse("a key is %s; correct it", "ASCII without spaces");
    if (value->type == GK_STRING && !gk_is_utf8(value->s))
        return refuse("its value is not %s; convert it first", "UTF-8");
    if (gk_is_listed(lists, form) && value->type != GK_ARRAY)
        return refuse("it is %s; take another file's tokenizer", "a list");
    if (type != GK_VALUE_TYPE_END && !gk_value_has_type(value, type))
        return refuse("readers take it only as %s; give it that type", gk_value_type_name(type));
    if ((gk_is_listed(positive, form) && number <= 0) || (gk_is_listed(not_negative, form) && number < 0))
        return refuse("%g is out of its range; give a positive number", number);
    if (is_token_id(key) && tokens && tokens->type == GK_ARRAY && number >= (double)tokens->array.count)
        return refuse("%.0f is no token, as there are %zu; look up the token's id", number, tokens->array.count);
    return GK_OK;
}
