/* Keys under an old name or of the wrong type. A key that is not listed here is left as it is. */
#include <float.h>
#include <math.h>

#include "migrate/steps.h"

/* In these tables a leading dot stands for the architecture's prefix. */
static const struct {
    const char *old, *current;
} renamed[] = {
    {".rope.scale_linear", ".rope.scaling.factor"},
    {"tokenizer.ggml.prefix_token_id", "tokenizer.ggml.fim_pre_token_id"},
    {"tokenizer.ggml.suffix_token_id", "tokenizer.ggml.fim_suf_token_id"},
    {"tokenizer.ggml.middle_token_id", "tokenizer.ggml.fim_mid_token_id"},
};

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
              "tokenizer.ggml.add_eos_token tokenizer.ggml.add_space_prefix tokenizer.ggml.remove_extra_whitespaces"},
    {GK_I32, "tokenizer.ggml.token_type"},
};

static const char *full_key(gk_plan *plan, const char *key) {
    return key[0] == '.' ? gk_arch_key(plan, key + 1) : key;
}

static void rename_keys(gk_migration *m) {
    gk_plan *plan = m->plan;
    for (size_t i = 0; i < GK_COUNT(renamed); i++) {
        const char *old = full_key(plan, renamed[i].old), *current = full_key(plan, renamed[i].current);
        const gk_value *value = gk_meta_get(&plan->meta, old);
        if (!value || gk_meta_get(&plan->meta, current))
            continue;
        gk_meta_set(&plan->meta, gk_cstr(current), *value);
        gk_meta_remove(&plan->meta, gk_cstr(old));
        gk_repaired(m, "%s renamed %s", old, current);
        if (strstr(old, "scale_linear") && !gk_meta_get(&plan->meta, gk_arch_key(plan, "rope.scaling.type")))
            gk_meta_set_string(&plan->meta, gk_arch_key(plan, "rope.scaling.type"), gk_cstr("linear"));
    }
}

/* False unless the number fits. */
static bool convert_number(const gk_value *value, gk_value_type type, gk_value *out) {
    double number = value->type == GK_BOOL ? (double)value->u : 0;
    if (value->type != GK_BOOL && !gk_value_float(value, &number))
        return false;
    if (type == GK_F32) {
        *out = (gk_value){type, .f = fabs(number) <= FLT_MAX ? (float)number : 0};
        return fabs(number) <= FLT_MAX;
    }
    double low = type == GK_I32 ? INT32_MIN : 0, high = type == GK_I32 ? INT32_MAX : type == GK_U32 ? UINT32_MAX : 1;
    if (!(number >= low && number <= high) || number != floor(number))
        return false;
    *out = (gk_value){type, .i = (int64_t)number};
    return true;
}

/* `type` is four bytes wide. */
static bool convert_array(gk_arena *arena, const gk_value *array, gk_value_type type, gk_value *out) {
    uint32_t *items = GK_NEW(arena, uint32_t, array->array.count);
    for (size_t i = 0; items && i < array->array.count; i++) {
        gk_value item = gk_value_item(array, i), converted;
        if (!convert_number(&item, type, &converted))
            return false;
        items[i] = (uint32_t)gk_value_bits(&converted);
    }
    *out = (gk_value){GK_ARRAY, .array = {type, array->array.count, items}};
    return items != NULL;
}

static bool has_type(const gk_value *value, gk_value_type type) {
    if (value->type != GK_ARRAY)
        return value->type == type;
    /* Counts that differ from layer to layer are usually written as i32, and readers take that. */
    return value->array.type == type || type == GK_BOOL || (type == GK_U32 && value->array.type == GK_I32);
}

static gk_status retype(gk_plan *plan, gk_str key, gk_value_type type, size_t *count, gk_error *err) {
    const gk_value *value = gk_meta_find(&plan->meta, key);
    if (!value || has_type(value, type))
        return GK_OK;
    gk_value converted;
    if (value->type == GK_ARRAY ? !convert_array(&plan->arena, value, type, &converted)
                                : !convert_number(value, type, &converted))
        return gk_fail(err, GK_ERR_FORMAT,
                       "%s: the value of %.*s does not fit its type, %s; correct it with ggkit edit", plan->path,
                       GK_STR_ARG(key), gk_value_type_name(type));
    gk_meta_set(&plan->meta, key, converted);
    ++*count;
    return GK_OK;
}

/* A negative id was one way of saying that there is no such token. */
static gk_status retype_token_ids(gk_plan *plan, size_t *count, gk_error *err) {
    static const char *const tokens[] = {"bos",     "eos",     "eot",     "eom",     "unknown", "seperator",
                                         "padding", "cls",     "mask",    "fim_pre", "fim_suf", "fim_mid",
                                         "fim_pad", "fim_rep", "fim_sep", "prefix",  "suffix",  "middle"};
    for (size_t i = 0; i < GK_COUNT(tokens); i++) {
        gk_str key = gk_arena_printf(&plan->arena, "tokenizer.ggml.%s_token_id", tokens[i]);
        if (gk_meta_int(&plan->meta, key.ptr, 0) < 0)
            *count += gk_meta_remove(&plan->meta, key);
        GK_TRY(retype(plan, key, GK_U32, count, err));
    }
    return GK_OK;
}

static void warn_of_nested_arrays(gk_plan *plan) {
    for (const gk_entry *entry = plan->meta.entries; entry && entry < plan->meta.entries + plan->meta.count; entry++)
        if (entry->value.type == GK_ARRAY && entry->value.array.type == GK_ARRAY) {
            gk_plan_note(plan, "%.*s is an array of arrays, which llama.cpp refuses; drop it with ggkit edit --remove",
                         GK_STR_ARG(entry->key));
            return;
        }
}

gk_status gk_repair_keys(gk_migration *m, gk_error *err) {
    gk_plan *plan = m->plan;
    size_t count = 0;
    warn_of_nested_arrays(plan);
    rename_keys(m);
    for (size_t i = 0; i < GK_COUNT(typed); i++)
        for (const char *at = typed[i].keys; *at; at += strspn(at, " ")) {
            gk_str key = gk_arena_str(&plan->arena, (gk_str){at, strcspn(at, " ")});
            at += strcspn(at, " ");
            GK_TRY(retype(plan, gk_cstr(full_key(plan, key.ptr)), typed[i].type, &count, err));
        }
    GK_TRY(retype_token_ids(plan, &count, err));
    if (count)
        gk_repaired(m, "%zu keys given the number type that readers expect", count);
    return GK_OK;
}
