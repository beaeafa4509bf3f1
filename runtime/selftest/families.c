/* Small models of today's architectures, as their keys. Sizes are odd where the formats allow it. */
#include "runtime/selftest/synthetic.h"

#include <stdio.h>
#include <stdlib.h>

#define COMMON                                                                                                         \
    "context_length=2048 embedding_length=64 feed_forward_length=96 block_count=4 attention.head_count=4 "             \
    "attention.head_count_kv=2 attention.layer_norm_rms_epsilon=1.e-5 attention.layer_norm_epsilon=1.e-5 "
#define EXPERTS "expert_count=6 expert_used_count=3 expert_feed_forward_length=32 "
#define SSM "ssm.conv_kernel=4 ssm.group_count=2 ssm.time_step_rank=4 ssm.inner_size=160 "
#define YARN "rope.scaling.type=yarn rope.scaling.factor=4. rope.scaling.original_context_length=32 "

const gk_synth_family gk_synth_families[] = {
    {"qwen35moe", EXPERTS SSM "ssm.state_size=40 rope.dimension_count=8 full_attention_interval=2"},
    {"qwen3next", EXPERTS SSM "ssm.state_size=40"},
    {"gemma2", "attention.sliding_window=7 attn_logit_softcapping=2. final_logit_softcapping=3."},
    {"gemma4", EXPERTS "attention.sliding_window=19 attention.sliding_window_pattern=2 attention.key_length=288 "
                       "attention.value_length=288 "
                       "attention.key_length_swa=16 attention.value_length_swa=16 attention.shared_kv_layers=2 "
                       "embedding_length_per_layer_input=8"},
    {"gpt-oss", EXPERTS YARN "attention.sliding_window=300"},
    {"deepseek2",
     EXPERTS YARN "expert_group_count=3 expert_group_used_count=2 expert_shared_count=1 expert_weights_scale=2.5 "
                  "leading_dense_block_count=1 "
                  "attention.head_count_kv=1 attention.q_lora_rank=32 attention.kv_lora_rank=64 rope.dimension_count=8 "
                  "attention.key_length=72 attention.value_length=64 "
                  "attention.key_length_mla=40 attention.value_length_mla=24 rope.scaling.yarn_log_multiplier=0.1"},
    {"granitehybrid", EXPERTS SSM
     "ssm.state_size=12 attention.head_count_kv=0,2,0,1 embedding_scale=3. residual_scale=0.5 logit_scale=2."},
    {"nemotron_h_moe", EXPERTS SSM
     "ssm.state_size=12 attention.head_count_kv=0,0,2,0 feed_forward_length=0,32,0,0 expert_shared_count=2"},
    {"lfm2", "shortconv.l_cache=3 attention.sliding_window=40 attention.head_count_kv=0,2,0,2"},
    {"laguna", EXPERTS YARN "attention.sliding_window=9 rope.dimension_count=8 attention.head_count=4,6,6,2"},
    {"mistral3", YARN "attention.temperature_scale=0.3"},
    {"olmo2", ""},
    {"bert", ""},
    {0},
};

/* A value is a word, a number with a point, or whole numbers between commas. */
static void set_key(gk_plan *plan, const char *key, const char *value) {
    uint32_t *items = GK_NEW(&plan->arena, uint32_t, strlen(value));
    size_t count = 0;
    for (char *at = (char *)value; items && *at >= '0' && *at <= '9'; at += *at == ',')
        items[count++] = (uint32_t)strtoul(at, &at, 10);
    if (strchr(value, '.'))
        gk_meta_set_f32(&plan->meta, key, strtof(value, NULL));
    else if (count == 0)
        gk_meta_set_string(&plan->meta, key, gk_arena_str(&plan->arena, gk_cstr(value)));
    else if (count == 1)
        gk_meta_set_u32(&plan->meta, key, items[0]);
    else
        gk_meta_set_array(&plan->meta, key, GK_U32, items, count);
}

gk_status gk_synth_family_model(gk_synth *synth, const gk_synth_family *family, gk_program *out, gk_error *err) {
    static const gk_str tokens[101];
    gk_plan *plan = synth->plan;
    gk_meta_set_string(&plan->meta, "general.architecture", gk_cstr(family->arch));
    if (!gk_meta_get(&plan->meta, "tokenizer.ggml.tokens"))
        gk_meta_set_array(&plan->meta, "tokenizer.ggml.tokens", GK_STRING, tokens, GK_COUNT(tokens));
    const char *at = gk_arena_printf(&plan->arena, COMMON "%s", family->keys).ptr;
    char key[64] = ".", value[32];
    for (int used; at && sscanf(at, " %62[^=]=%31s%n", key + 1, value, &used) == 2; at += used)
        set_key(plan, gk_arch_key(&plan->meta, key).text, value);
    gk_hparams hparams;
    GK_TRY(gk_hparams_read(plan, &hparams, err));
    return gk_synth_model(synth, &hparams, out, err);
}
