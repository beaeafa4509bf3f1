/* The table of checkpoint families. The defaults are those of transformers' config classes. */
#include "convert/family.h"

#include "convert/quirks.h"
#include "convert/settings.h"

/* clang-format off */
static const gk_naming llama = {.prefix = "model.", .layers = "layers.", .roles = {
    [GK_ROLE_TOKEN_EMBD] = "embed_tokens",
    [GK_ROLE_OUTPUT_NORM] = "norm",
    [GK_ROLE_OUTPUT] = "lm_head",
    [GK_ROLE_ATTN_NORM] = "input_layernorm",
    [GK_ROLE_ATTN_Q] = "self_attn.q_proj",
    [GK_ROLE_ATTN_K] = "self_attn.k_proj",
    [GK_ROLE_ATTN_V] = "self_attn.v_proj",
    [GK_ROLE_ATTN_Q_NORM] = "self_attn.q_norm",
    [GK_ROLE_ATTN_K_NORM] = "self_attn.k_norm",
    [GK_ROLE_ATTN_OUTPUT] = "self_attn.o_proj",
    [GK_ROLE_FFN_NORM] = "post_attention_layernorm",
    [GK_ROLE_FFN_GATE] = "mlp.gate_proj",
    [GK_ROLE_FFN_UP] = "mlp.up_proj",
    [GK_ROLE_FFN_DOWN] = "mlp.down_proj",
}};

static const gk_naming phi = {.prefix = "model.", .layers = "layers.", .roles = {
    [GK_ROLE_TOKEN_EMBD] = "embed_tokens",
    [GK_ROLE_OUTPUT_NORM] = "final_layernorm",
    [GK_ROLE_OUTPUT] = "lm_head",
    [GK_ROLE_ATTN_NORM] = "input_layernorm",
    [GK_ROLE_ATTN_Q] = "self_attn.q_proj",
    [GK_ROLE_ATTN_K] = "self_attn.k_proj",
    [GK_ROLE_ATTN_V] = "self_attn.v_proj",
    [GK_ROLE_ATTN_OUTPUT] = "self_attn.dense",
    [GK_ROLE_FFN_UP] = "mlp.fc1",
    [GK_ROLE_FFN_DOWN] = "mlp.fc2",
}};

static const gk_naming early_phi = {.prefix = "transformer.", .layers = "h.", .roles = {
    [GK_ROLE_TOKEN_EMBD] = "embd.wte",
    [GK_ROLE_OUTPUT_NORM] = "lm_head.ln",
    [GK_ROLE_OUTPUT] = "lm_head.linear",
    [GK_ROLE_ATTN_NORM] = "ln",
    [GK_ROLE_ATTN_QKV] = "mixer.Wqkv",
    [GK_ROLE_ATTN_OUTPUT] = "mixer.out_proj",
    [GK_ROLE_FFN_UP] = "mlp.fc1",
    [GK_ROLE_FFN_DOWN] = "mlp.fc2",
}};

static const gk_naming gpt2 = {.prefix = "transformer.", .layers = "h.", .roles = {
    [GK_ROLE_TOKEN_EMBD] = "wte",
    [GK_ROLE_POSITION_EMBD] = "wpe",
    [GK_ROLE_OUTPUT_NORM] = "ln_f",
    [GK_ROLE_OUTPUT] = "lm_head",
    [GK_ROLE_ATTN_NORM] = "ln_1",
    [GK_ROLE_ATTN_QKV] = "attn.c_attn",
    [GK_ROLE_ATTN_OUTPUT] = "attn.c_proj",
    [GK_ROLE_FFN_NORM] = "ln_2",
    [GK_ROLE_FFN_UP] = "mlp.c_fc",
    [GK_ROLE_FFN_DOWN] = "mlp.c_proj",
}};

static const gk_naming falcon = {.prefix = "transformer.", .layers = "h.", .roles = {
    [GK_ROLE_TOKEN_EMBD] = "word_embeddings",
    [GK_ROLE_TOKEN_EMBD_NORM] = "word_embeddings_layernorm",
    [GK_ROLE_OUTPUT_NORM] = "ln_f",
    [GK_ROLE_OUTPUT] = "lm_head",
    [GK_ROLE_ATTN_NORM] = "input_layernorm",
    [GK_ROLE_ATTN_QKV] = "self_attention.query_key_value",
    [GK_ROLE_ATTN_OUTPUT] = "self_attention.dense",
    [GK_ROLE_FFN_NORM] = "post_attention_layernorm",
    [GK_ROLE_FFN_UP] = "mlp.dense_h_to_4h",
    [GK_ROLE_FFN_DOWN] = "mlp.dense_4h_to_h",
}};

static const gk_naming nemotron = {.prefix = "backbone.", .layers = "layers.", .roles = {
    [GK_ROLE_TOKEN_EMBD] = "embeddings",
    [GK_ROLE_OUTPUT_NORM] = "norm_f",
    [GK_ROLE_OUTPUT] = "lm_head",
    [GK_ROLE_ATTN_NORM] = "norm",
    [GK_ROLE_ATTN_Q] = "mixer.q_proj",
    [GK_ROLE_ATTN_K] = "mixer.k_proj",
    [GK_ROLE_ATTN_V] = "mixer.v_proj",
    [GK_ROLE_ATTN_OUTPUT] = "mixer.o_proj",
    [GK_ROLE_FFN_GATE_INP] = "mixer.gate",
    [GK_ROLE_FFN_UP_SHEXP] = "mixer.shared_experts.up_proj",
    [GK_ROLE_FFN_DOWN_SHEXP] = "mixer.shared_experts.down_proj",
}};

static const gk_naming bert = {.prefix = "bert.", .layers = "encoder.layer."};
static const gk_naming nomic = {.prefix = "nomic_bert.", .layers = "encoder.layers."};

/* ---- Tensors that `naming` cannot express, or names otherwise */

#define R(role) GK_ROLE_##role
#define HAS(role) GK_ROLE_BIT(GK_ROLE_##role)
#define TENSORS(...) (const gk_tensor_rule[]){__VA_ARGS__, {0}}

/* Experts are stored one by one, or stacked. */
#define EXPERTS(at, gate, up, down) \
    {at ".experts.#." gate, R(FFN_GATE_EXPS)}, {at ".experts.#." up, R(FFN_UP_EXPS)}, \
    {at ".experts.#." down, R(FFN_DOWN_EXPS)}, {at ".experts.down_proj", R(FFN_DOWN_EXPS)}, \
    {at ".experts.gate_up_proj", R(FFN_GATE_EXPS), GK_FIRST_HALF}, \
    {at ".experts.gate_up_proj", R(FFN_UP_EXPS), GK_SECOND_HALF}, {at ".gate", R(FFN_GATE_INP)}
#define SHARED_EXPERT(at) \
    {at ".gate_proj", R(FFN_GATE_SHEXP)}, {at ".up_proj", R(FFN_UP_SHEXP)}, {at ".down_proj", R(FFN_DOWN_SHEXP)}
#define RECURRENCE(at) \
    {at ".conv1d", R(SSM_CONV1D), GK_RESHAPED}, {at ".A_log", R(SSM_A), GK_RESHAPED}, {at ".dt_bias", R(SSM_DT_BIAS)}, \
    {at ".norm", R(SSM_NORM), GK_RESHAPED}, {at ".out_proj", R(SSM_OUT)}
#define MAMBA(at) RECURRENCE(at), {at ".in_proj", R(SSM_IN)}, {at ".D", R(SSM_D), GK_RESHAPED}

static const gk_tensor_rule
    experts[] = {
        EXPERTS("mlp", "gate_proj", "up_proj", "down_proj"), SHARED_EXPERT("mlp.shared_expert"),
        SHARED_EXPERT("mlp.shared_experts"), {"mlp.shared_expert_gate", R(FFN_GATE_INP_SHEXP)},
        {"mlp.gate.e_score_correction_bias", R(EXP_PROBS_B_BIAS)},
        {"mlp.experts.e_score_correction_bias", R(EXP_PROBS_B_BIAS)},
        {"mlp.e_score_correction_bias", R(EXP_PROBS_B_BIAS)}, {0}},
    mixtral_experts[] = {
        EXPERTS("block_sparse_moe", "w1", "w3", "w2"),
        {"block_sparse_moe.e_score_correction_bias", R(EXP_PROBS_B_BIAS)}, {0}},
    granite_experts[] = {
        {"block_sparse_moe.router.layer", R(FFN_GATE_INP)}, {"block_sparse_moe.output_linear", R(FFN_DOWN_EXPS)},
        {"block_sparse_moe.input_linear", R(FFN_GATE_EXPS), GK_FIRST_HALF},
        {"block_sparse_moe.input_linear", R(FFN_UP_EXPS), GK_SECOND_HALF},
        {"shared_mlp.input_linear", R(FFN_GATE_SHEXP), GK_FIRST_HALF},
        {"shared_mlp.input_linear", R(FFN_UP_SHEXP), GK_SECOND_HALF}, {"shared_mlp.output_linear", R(FFN_DOWN_SHEXP)}, {0}},
    late_name[] = {{"post_attention_layernorm", R(POST_ATTENTION_NORM)}, {0}},
    sandwich[] = {
        {"post_attention_layernorm", R(POST_ATTENTION_NORM)}, {"pre_feedforward_layernorm", R(FFN_NORM)},
        {"post_feedforward_layernorm", R(POST_FFW_NORM)}, {0}},
    delta_net[] = {
        RECURRENCE("linear_attn"), {"linear_attn.in_proj_qkv", R(ATTN_QKV)}, {"linear_attn.in_proj_z", R(ATTN_GATE)},
        {"linear_attn.in_proj_a", R(SSM_ALPHA)}, {"linear_attn.in_proj_b", R(SSM_BETA)},
        {"linear_attn.in_proj_ba", R(SSM_BA)}, {"linear_attn.in_proj_qkvz", R(ATTN_QKV), GK_BY_KEY_HEAD},
        {"linear_attn.in_proj_qkvz", R(ATTN_GATE), GK_BY_KEY_HEAD}, {0}},
    latent[] = {
        {"self_attn.q_a_proj", R(ATTN_Q_A)}, {"self_attn.q_a_layernorm", R(ATTN_Q_A_NORM)},
        {"self_attn.q_b_proj", R(ATTN_Q_B)}, {"self_attn.kv_a_proj_with_mqa", R(ATTN_KV_A_MQA)},
        {"self_attn.kv_a_layernorm", R(ATTN_KV_A_NORM)}, {"self_attn.kv_b_proj", R(ATTN_K_B)},
        {"self_attn.kv_b_proj", R(ATTN_V_B)}, {0}},
    lfm[] = {
        {"embedding_norm", R(TOKEN_EMBD_NORM)}, {"operator_norm", R(ATTN_NORM)}, {"ffn_norm", R(FFN_NORM)},
        {"self_attn.q_layernorm", R(ATTN_Q_NORM)}, {"self_attn.k_layernorm", R(ATTN_K_NORM)},
        {"self_attn.out_proj", R(ATTN_OUTPUT)}, {"conv.in_proj", R(SHORTCONV_IN_PROJ)},
        {"conv.conv", R(SHORTCONV_CONV), GK_RESHAPED}, {"conv.out_proj", R(SHORTCONV_OUT_PROJ)},
        {"feed_forward.w1", R(FFN_GATE)}, {"feed_forward.w3", R(FFN_UP)}, {"feed_forward.w2", R(FFN_DOWN)},
        EXPERTS("feed_forward", "w1", "w3", "w2"), {"feed_forward.expert_bias", R(EXP_PROBS_B_BIAS)}, {0}},
    encoder[] = {
        {"embeddings.word_embeddings", R(TOKEN_EMBD)}, {"embeddings.position_embeddings", R(POSITION_EMBD)},
        {"embeddings.token_type_embeddings", R(TOKEN_TYPES)}, {"embeddings.LayerNorm", R(TOKEN_EMBD_NORM)}, {0}};

/* ---- Keys beyond those that every model has */

#define KEYS(...) (const gk_key_rule[]){__VA_ARGS__, {0}}
#define COUNT(key, settings) {key, settings, GK_U32, GK_REQUIRED}
#define EXPERT_COUNTS \
    COUNT(".expert_count", "num_local_experts|num_experts|n_routed_experts"), \
    COUNT(".expert_used_count", "num_experts_per_tok|experts_per_token")
#define SIGMOID {".expert_gating_func", NULL, GK_U32, GK_GATING_SIGMOID}
#define SHARED_WIDTH COUNT(".expert_shared_feed_forward_length", "shared_expert_intermediate_size")
#define DENSE_LAYERS(setting) {".leading_dense_block_count", setting, GK_U32, 0}

static const gk_key_rule
    expert_keys[] = {EXPERT_COUNTS, COUNT(".expert_feed_forward_length", "moe_intermediate_size"), {0}},
    wide_expert_keys[] = {EXPERT_COUNTS, COUNT(".expert_feed_forward_length", "intermediate_size"), {0}},
    routing_keys[] = {
        SIGMOID, COUNT(".expert_group_count", "n_group"), COUNT(".expert_group_used_count", "topk_group"),
        {".expert_shared_count", "n_shared_experts", GK_U32, 1}, {".expert_weights_norm", "norm_topk_prob", GK_BOOL, true},
        {".expert_weights_scale", "routed_scaling_factor", GK_F32, 1}, {0}},
    delta_net_keys[] = {
        {".ssm.conv_kernel", "linear_conv_kernel_dim", GK_U32, 4}, {".ssm.state_size", "linear_key_head_dim", GK_U32, 128},
        {".ssm.group_count", "linear_num_key_heads", GK_U32, 16},
        {".ssm.time_step_rank", "linear_num_value_heads", GK_U32, 32}, {0}},
    latent_keys[] = {
        {".attention.q_lora_rank", "q_lora_rank", GK_U32, 0}, COUNT(".attention.kv_lora_rank", "kv_lora_rank"),
        COUNT(".attention.value_length_mla", "v_head_dim"), DENSE_LAYERS("first_k_dense_replace"), {0}},
    granite_keys[] = {
        {".attention.scale", "attention_multiplier", GK_F32, 1}, {".embedding_scale", "embedding_multiplier", GK_F32, 1},
        {".residual_scale", "residual_multiplier", GK_F32, 1}, {".logit_scale", "logits_scaling", GK_F32, 1}, {0}},
    logit_cap_keys[] = {{".final_logit_softcapping", "final_logit_softcapping", GK_F32, GK_OPTIONAL}, {0}},
    lfm_conv_keys[] = {{".shortconv.l_cache", "conv_L_cache", GK_U32, 3}, {0}},
    encoder_keys[] = {
        {".attention.causal", NULL, GK_BOOL, false}, {"tokenizer.ggml.token_type_count", "type_vocab_size", GK_U32, 2}, {0}};

enum {
    Q_K_V = 1 << GK_ROLE_ATTN_Q | 1 << GK_ROLE_ATTN_K | 1 << GK_ROLE_ATTN_V,
    QKV = 1 << GK_ROLE_ATTN_QKV,
    OUT = 1 << GK_ROLE_ATTN_OUTPUT,
    FFN = 1 << GK_ROLE_FFN_GATE | 1 << GK_ROLE_FFN_UP | 1 << GK_ROLE_FFN_DOWN,
};

/* Where a key has two spellings, the one that prevails in transformers comes first. */
static const gk_config_keys
    llama_keys = {"num_attention_heads", "rms_norm_eps", "hidden_act", "rope_theta", "partial_rotary_factor"},
    phi_keys = {"num_attention_heads", "layer_norm_eps", "hidden_act", "rope_theta", "partial_rotary_factor"},
    neox_keys = {"num_attention_heads", "layer_norm_eps", "hidden_act", "rotary_emb_base", "rotary_pct"},
    meta_keys = {"n_heads", "norm_eps", "hidden_act", "rope_theta", "partial_rotary_factor"},
    gpt_keys = {"num_attention_heads|n_head", "layer_norm_epsilon", "activation_function"},
    gemma_keys = {"num_attention_heads", "rms_norm_eps", "hidden_activation", "rope_theta", "partial_rotary_factor"},
    lfm_keys = {"num_attention_heads", "norm_eps", "hidden_act", "rope_theta", "partial_rotary_factor"},
    nemotron_keys = {"num_attention_heads", "layer_norm_epsilon", "mlp_hidden_act"},
    falcon_keys = {"num_attention_heads", "layer_norm_epsilon", "activation", "rope_theta", "partial_rotary_factor"},
    starcoder_keys = {"num_attention_heads", "norm_epsilon", "hidden_act", "rope_theta", "partial_rotary_factor"},
    nomic_keys = {"num_attention_heads|n_head", "layer_norm_eps|layer_norm_epsilon", "hidden_act",
                  "rope_theta|rotary_emb_base", "partial_rotary_factor|rotary_emb_fraction"},
    mpt_keys = {"num_attention_heads|n_heads", "layer_norm_epsilon|norm_eps", "ffn_config.ffn_act_fn.name"};

#define LLAMA_ROPES "llama3 longrope"
#define LAYER_NORMS (HAS(ATTN_NORM) | HAS(FFN_NORM) | HAS(POST_ATTENTION_NORM) | HAS(POST_FFW_NORM))
#define ALL_NORMS (LAYER_NORMS | HAS(OUTPUT_NORM) | HAS(ATTN_Q_NORM) | HAS(ATTN_K_NORM))
#define ALL_SPARSE "decoder_sparse_step=1 mlp_only_layers=[]"
#define UNLIMITED_STEPS "time_step_limit=[0.0,{\"__float__\":\"Infinity\"}]|[0.0,Infinity]|[0,Infinity]"
#define DEEPSEEK_ROUTING "scoring_func=\"sigmoid\" topk_method=\"noaux_tc\" moe_layer_freq=1"
#define QWEN35 .plus_one = ALL_NORMS, .finish = gk_finish_delta_net, .eps = 1e-6f, .rope_fraction = 0.25f, \
               .head_size = 256, .context = 32768, .period = 4, .defaults = "mrope_section=[11,11,10]"
#define GEMMA .eps = 1e-6f, .head_size = 256, .tied = true
#define GELU_DEFAULT "hidden_activation=\"gelu_pytorch_tanh\""
#define GRANITE GK_LAYOUT_ROPE_HALVES, .eps = 1e-6f, .context = 2048
#define LATENT .tensors = {latent, experts}, .settings = {expert_keys, routing_keys, latent_keys}, \
               .needed = HAS(EXP_PROBS_B_BIAS), .finish = gk_finish_latent, .aliases = "head_dim=qk_rope_head_dim", \
               .demands = DEEPSEEK_ROUTING " rope_interleave=true"
#define LFM .tensors = {lfm}, .pre_tokenizer = "lfm2", .eps = 1e-5f, .rope_base = 1e6f, .context = 128000, .period = 1, \
            .tied = true

static const gk_checkpoint_family families[] = {
    {"llama", "llama", &llama, &llama_keys, GK_LAYOUT_ROPE_HALVES, .switched_biases = Q_K_V | OUT | FFN, .eps = 1e-6f,
     .context = 2048, .other_ropes = LLAMA_ROPES},
    {"mistral", "llama", &llama, &llama_keys, GK_LAYOUT_ROPE_HALVES, .eps = 1e-6f, .context = 131072, .window = 4096,
     .other_ropes = LLAMA_ROPES},
    {"qwen2", "qwen2", &llama, &llama_keys, .biases = Q_K_V, .optional_window = true, .pre_tokenizer = "qwen2",
     .eps = 1e-6f, .context = 32768, .window = 4096},
    {"qwen3", "qwen3", &llama, &llama_keys, .switched_biases = Q_K_V | OUT, .optional_window = true,
     .pre_tokenizer = "qwen2", .eps = 1e-6f, .head_size = 128, .context = 32768, .window = 4096},
    {"phi", "phi2", &phi, &phi_keys, .biases = Q_K_V, .pre_tokenizer = "phi-2", .eps = 1e-5f, .rope_fraction = 0.5f,
     .context = 2048, .parallel_residual = true},
    {"phi-msft", "phi2", &early_phi, &gpt_keys, .biases = QKV, .pre_tokenizer = "phi-2", .eps = 1e-5f, .rope_dims = 32,
     .context = 2048, .parallel_residual = true},
    {"gpt2", "gpt2", &gpt2, &gpt_keys, .transposed = true, .eps = 1e-5f, .context = 1024, .tied = true},
    {"gptj", "phi2", &gk_gptj_naming, &gpt_keys, GK_LAYOUT_ROPE_ADJACENT, .biases = Q_K_V | OUT, .eps = 1e-5f,
     .rope_dims = 64, .context = 2048, .unbiased = true, .parallel_residual = true},
    {"gpt_neox", "gptneox", &gk_neox_naming, &neox_keys, GK_LAYOUT_QKV_BY_HEAD, .switched_biases = QKV | OUT,
     .pre_tokenizer = "olmo", .eps = 1e-5f, .rope_fraction = 0.25f, .context = 2048, .parallel_residual = true,
     .erf_gelu = true},
    {"gpt_bigcode", "starcoder", &gpt2, &gpt_keys, GK_LAYOUT_QKV_BY_HEAD, .pre_tokenizer = "starcoder", .eps = 1e-5f,
     .context = 1024, .tied = true, .multi_query = true},
    {"mpt", "mpt", &gk_mpt_naming, &mpt_keys, .pre_tokenizer = "mpt", .eps = 1e-5f, .context = 2048, .tied = true,
     .erf_gelu = true},

    {"mixtral", "llama", &llama, &llama_keys, GK_LAYOUT_ROPE_HALVES, .tensors = {mixtral_experts, experts},
     .settings = {KEYS(EXPERT_COUNTS)}, .other_ropes = LLAMA_ROPES, .eps = 1e-5f, .rope_base = 1e6f, .context = 131072},
    {"ministral3", "mistral3", &llama, &llama_keys, GK_LAYOUT_ROPE_HALVES, .pre_tokenizer = "tekken",
     .finish = gk_finish_ministral, .eps = 1e-5f, .head_size = 128, .context = 262144},
    {"smollm3", "smollm3", &llama, &llama_keys, GK_LAYOUT_ROPE_HALVES, .pre_tokenizer = "smaug-bpe",
     .defaults = "use_sliding_window=false", .demands = "attention_bias|mlp_bias=false", .finish = gk_finish_smollm3,
     .eps = 1e-6f, .rope_base = 2e6f, .context = 32768, .tied = true},

    {"qwen2_moe", "qwen2moe", &llama, &llama_keys, .biases = Q_K_V, .switched_biases = Q_K_V, .pre_tokenizer = "qwen2",
     .tensors = {experts}, .settings = {expert_keys, KEYS(SHARED_WIDTH)}, .aliases = "attention_bias=qkv_bias",
     .defaults = "use_sliding_window=false sliding_window=4096", .demands = ALL_SPARSE " norm_topk_prob=false",
     .eps = 1e-6f, .context = 32768},
    {"qwen3_moe", "qwen3moe", &llama, &llama_keys, .pre_tokenizer = "qwen2", .tensors = {experts},
     .settings = {expert_keys}, .defaults = "use_sliding_window=false sliding_window=4096 norm_topk_prob=false",
     .demands = ALL_SPARSE " norm_topk_prob=true", .eps = 1e-6f, .context = 32768},
    {"qwen3_vl_text", "qwen3vl", &llama, &llama_keys, .pre_tokenizer = "qwen2", .defaults = "mrope_section=[24,20,20]",
     .finish = gk_finish_sections, .eps = 1e-6f, .rope_base = 5e5f, .head_size = 128, .context = 128000},
    {"qwen3_next", "qwen3next", &llama, &llama_keys, QWEN35, .pre_tokenizer = "qwen2",
     .tensors = {late_name, delta_net, experts}, .settings = {delta_net_keys, expert_keys, KEYS(SHARED_WIDTH)},
     .demands = ALL_SPARSE " norm_topk_prob=true"},
    {"qwen3_5_text", "qwen35", &llama, &llama_keys, QWEN35, .pre_tokenizer = "qwen35", .tensors = {late_name, delta_net},
     .settings = {delta_net_keys}, .demands = "attn_output_gate=true output_gate_type=\"swish\"|\"silu\""},
    {"qwen3_5_moe_text", "qwen35moe", &llama, &llama_keys, QWEN35, .pre_tokenizer = "qwen35",
     .tensors = {late_name, delta_net, experts}, .settings = {delta_net_keys, expert_keys, KEYS(SHARED_WIDTH)},
     .demands = ALL_SPARSE " norm_topk_prob|attn_output_gate=true output_gate_type=\"swish\"|\"silu\""},

    {"gemma2", "gemma2", &llama, &gemma_keys, GEMMA, .tensors = {sandwich}, .plus_one = ALL_NORMS,
     .settings = {KEYS({".attn_logit_softcapping", "attn_logit_softcapping", GK_F32, GK_REQUIRED},
                       {".final_logit_softcapping", "final_logit_softcapping", GK_F32, GK_REQUIRED})},
     .defaults = GELU_DEFAULT " attn_logit_softcapping=50 final_logit_softcapping=30",
     .demands = "use_bidirectional_attention=false", .own = "final_logit_softcapping", .finish = gk_finish_gemma,
     .context = 8192, .window = 4096, .period = 2},
    {"gemma3_text", "gemma3", &llama, &gemma_keys, GEMMA, .tensors = {sandwich}, .plus_one = ALL_NORMS,
     .settings = {logit_cap_keys},
     .defaults = GELU_DEFAULT " num_attention_heads=8 num_key_value_heads=4 max_position_embeddings=131072",
     .demands = "use_bidirectional_attention=false attn_logit_softcapping=null", .own = "final_logit_softcapping",
     .finish = gk_finish_gemma, .rope_base = 1e6f, .local_rope_base = 1e4f, .context = 131072, .window = 4096, .period = 6},
    {"gemma4_text", "gemma4", &llama, &gemma_keys, GEMMA, .needed = HAS(LAYER_OUTPUT_SCALE),
     .tensors = {sandwich, TENSORS(
         {"embed_tokens_per_layer", R(PER_LAYER_TOKEN_EMBD)}, {"per_layer_model_projection", R(PER_LAYER_MODEL_PROJ)},
         {"per_layer_projection_norm", R(PER_LAYER_PROJ_NORM)}, {"per_layer_input_gate", R(INP_GATE)},
         {"per_layer_projection", R(PROJ)}, {"post_per_layer_input_norm", R(POST_NORM)},
         {"layer_scalar", R(LAYER_OUTPUT_SCALE)}, {"pre_feedforward_layernorm_2", R(PRE_FFW_NORM_2)},
         {"post_feedforward_layernorm_1", R(POST_FFW_NORM_1)}, {"post_feedforward_layernorm_2", R(POST_FFW_NORM_2)},
         {"router.proj", R(FFN_GATE_INP)}, {"router.scale", R(FFN_GATE_INP_SCALE)},
         {"router.per_expert_scale", R(FFN_DOWN_EXPS), GK_SIDE_SCALE}, {"experts.gate_up_proj", R(FFN_GATE_UP_EXPS)},
         {"experts.down_proj", R(FFN_DOWN_EXPS)})},
     .settings = {logit_cap_keys, KEYS({".attention.shared_kv_layers", "num_kv_shared_layers", GK_U32, 0},
                                       {".embedding_length_per_layer_input", "hidden_size_per_layer_input", GK_U32, 0})},
     .other_ropes = "proportional",
     .defaults = GELU_DEFAULT " hidden_size_per_layer_input=256 "
                 "rope_parameters={\"full_attention\":{\"rope_type\":\"proportional\",\"partial_rotary_factor\":0.25}}",
     .demands = "use_bidirectional_attention=\"vision\"", .own = "final_logit_softcapping per_layer_config",
     .finish = gk_finish_gemma4, .rope_base = 1e6f, .local_rope_base = 1e4f, .context = 131072, .window = 512, .period = 6},

    {"gpt_oss", "gpt-oss", &llama, &llama_keys, .switched_biases = Q_K_V | OUT, .pre_tokenizer = "gpt-4o",
     .tensors = {late_name, TENSORS(
         {"self_attn.sinks", R(ATTN_SINKS)}, {"mlp.router", R(FFN_GATE_INP)},
         {"mlp.experts.gate_up_proj", R(FFN_GATE_EXPS), GK_TRANSPOSED | GK_EVEN_ROWS},
         {"mlp.experts.gate_up_proj", R(FFN_UP_EXPS), GK_TRANSPOSED | GK_ODD_ROWS},
         {"mlp.experts.down_proj", R(FFN_DOWN_EXPS), GK_TRANSPOSED},
         {"mlp.experts.gate_up_proj_blocks", R(FFN_GATE_EXPS), GK_EVEN_ROWS},
         {"mlp.experts.gate_up_proj_blocks", R(FFN_UP_EXPS), GK_ODD_ROWS},
         {"mlp.experts.down_proj_blocks", R(FFN_DOWN_EXPS)})},
     .settings = {wide_expert_keys},
     .defaults = "rope_parameters={\"rope_type\":\"yarn\",\"factor\":32,\"truncate\":false,"
                 "\"original_max_position_embeddings\":4096}",
     .demands = "swiglu_limit=7 swiglu_alpha=1.702", .eps = 1e-5f, .rope_base = 1.5e5f, .head_size = 64,
     .context = 131072, .window = 128, .period = 2},
    {"phi3", "phi3", &llama, &llama_keys, .other_ropes = "longrope su",
     .tensors = {TENSORS({"self_attn.qkv_proj", R(ATTN_QKV)}, {"mlp.gate_up_proj", R(FFN_UP)})},
     .settings = {KEYS({".attention.sliding_window", NULL, GK_U32, 0})},
     .defaults = "original_max_position_embeddings=4096", .eps = 1e-5f, .rope_fraction = 1, .context = 4096},
    {"olmo2", "olmo2", &llama, &llama_keys, .tensors = {sandwich}, .demands = "clip_qkv=null", .eps = 1e-5f, .context = 2048},
    {"olmo3", "olmo2", &llama, &llama_keys, .tensors = {sandwich}, .finish = gk_finish_olmo3, .eps = 1e-5f,
     .rope_base = 5e5f, .local_rope_base = 5e5f, .context = 2048, .window = 4096, .period = 4},
    {"muse_glimmer_text", "muse-glimmer", &llama, &gemma_keys, GK_LAYOUT_ROPE_HALVES, .pre_tokenizer = "llama4",
     .tensors = {sandwich, TENSORS({"self_attn.gate_proj", R(ATTN_GATE)})}, .plus_one = LAYER_NORMS,
     .gainless_qk_norm = true,
     .settings = {KEYS({".logit_scale", "output_multiplier", GK_F32, 0.19611613513818404},
                       {".final_logit_softcapping", "final_logit_softcapping", GK_F32, 20})},
     .demands = "post_norm_eps=1e-8", .own = "final_logit_softcapping", .finish = gk_finish_muse, .eps = 1e-5f,
     .head_size = 128, .context = 131072, .window = 2048, .period = 4},
    {"laguna", "laguna", &llama, &llama_keys, .pre_tokenizer = "laguna", .needed = HAS(EXP_PROBS_B_BIAS),
     .tensors = {experts, TENSORS({"self_attn.g_proj", R(ATTN_GATE)})},
     .settings = {expert_keys, KEYS(SIGMOID, SHARED_WIDTH, {".leading_dense_block_count", NULL, GK_U32, 1},
                                    {".expert_weights_norm", NULL, GK_BOOL, true},
                                    {".expert_weights_scale", "moe_routed_scaling_factor", GK_F32, 1})},
     .defaults = "rope_parameters={\"full_attention\":{\"partial_rotary_factor\":0.5}}",
     .demands = "moe_apply_router_weight_on_input=false moe_router_logit_softcapping=0 norm_topk_prob=true",
     .finish = gk_finish_laguna, .eps = 1e-6f, .rope_base = 5e5f, .local_rope_base = 1e4f, .rope_fraction = 1,
     .head_size = 128, .context = 131072, .window = 512, .period = 1},

    {"deepseek_v3", "deepseek2", &llama, &llama_keys, LATENT, .pre_tokenizer = "deepseek-v3",
     .defaults = "routed_scaling_factor=2.5 num_mtp_layers=1", .eps = 1e-6f, .context = 4096},
    {"glm4_moe_lite", "deepseek2", &llama, &llama_keys, LATENT, .pre_tokenizer = "glm4",
     .defaults = "routed_scaling_factor=1.8 first_k_dense_replace=1", .eps = 1e-5f, .context = 202752},
    {"glm4", "glm4", &llama, &llama_keys, .switched_biases = Q_K_V, .pre_tokenizer = "glm4",
     .tensors = {TENSORS({"post_self_attn_layernorm", R(POST_ATTENTION_NORM)}, {"post_mlp_layernorm", R(POST_FFW_NORM)},
                         {"mlp.gate_up_proj", R(FFN_UP)})},
     .defaults = "attention_bias=true", .eps = 1.5625e-7f, .rope_fraction = 0.5f, .head_size = 128, .context = 131072},
    {"glm4_moe", "glm4moe", &llama, &llama_keys, .switched_biases = Q_K_V, .pre_tokenizer = "glm4",
     .tensors = {late_name, experts}, .needed = HAS(EXP_PROBS_B_BIAS),
     .settings = {expert_keys, routing_keys, KEYS(DENSE_LAYERS("first_k_dense_replace"))},
     .defaults = "first_k_dense_replace=1 num_mtp_layers=1", .demands = DEEPSEEK_ROUTING, .own = "use_qk_norm",
     .finish = gk_finish_glm4moe, .eps = 1e-5f, .rope_fraction = 0.5f, .context = 131072},
    {"minimax_m2", "minimax-m2", &llama, &llama_keys, .pre_tokenizer = "minimax-m2", .tensors = {mixtral_experts, experts},
     .needed = HAS(EXP_PROBS_B_BIAS), .settings = {wide_expert_keys, KEYS(SIGMOID)},
     .demands = "scoring_func=\"sigmoid\" use_qk_norm|use_routing_bias=true qk_norm_type=\"per_layer\"",
     .own = "use_qk_norm", .prepare = gk_prepare_minimax, .eps = 1e-6f, .rope_base = 5e6f, .rope_fraction = 1,
     .head_size = 128, .context = 196608},

    {"granite", "granite", &llama, &llama_keys, GRANITE, .switched_biases = Q_K_V | OUT | FFN, .settings = {granite_keys},
     .other_ropes = LLAMA_ROPES},
    {"granitemoe", "granitemoe", &llama, &llama_keys, GRANITE, .switched_biases = Q_K_V | OUT,
     .tensors = {granite_experts}, .settings = {granite_keys, KEYS(EXPERT_COUNTS)}},
    {"granitemoehybrid", "granitehybrid", &llama, &llama_keys, GRANITE, .switched_biases = Q_K_V | OUT,
     .tensors = {granite_experts, TENSORS(MAMBA("mamba"))},
     .settings = {granite_keys, KEYS({".ssm.conv_kernel", "mamba_d_conv", GK_U32, 4}, COUNT(".ssm.state_size", "mamba_d_state"),
                                     {".ssm.group_count", "mamba_n_groups", GK_U32, 1},
                                     COUNT(".ssm.time_step_rank", "mamba_n_heads"))},
     .aliases = "layer_types=layers_block_type",
     /* transformers norms all groups together, and GGUF each by itself. */
     .demands = UNLIMITED_STEPS " mamba_n_groups=1 mamba_proj_bias=false normalization_function=\"rmsnorm\"",
     .finish = gk_finish_granite_hybrid},
    {"nemotron_h", "nemotron_h_moe", &nemotron, &nemotron_keys, .pre_tokenizer = "tekken", .needed = HAS(EXP_PROBS_B_BIAS),
     .tensors = {TENSORS(MAMBA("mixer"), {"mixer.gate.e_score_correction_bias", R(EXP_PROBS_B_BIAS)},
                         {"mixer.experts.#.up_proj", R(FFN_UP_EXPS)}, {"mixer.experts.up_proj", R(FFN_UP_EXPS)},
                         {"mixer.experts.#.down_proj", R(FFN_DOWN_EXPS)}, {"mixer.experts.down_proj", R(FFN_DOWN_EXPS)})},
     .settings = {expert_keys, routing_keys, KEYS(
         COUNT(".expert_shared_feed_forward_length", "moe_shared_expert_intermediate_size"),
         {".ssm.conv_kernel", "mamba_d_conv|conv_kernel", GK_U32, 4}, COUNT(".ssm.state_size", "ssm_state_size"),
         COUNT(".ssm.group_count", "mamba_n_groups|n_groups"), COUNT(".ssm.time_step_rank", "mamba_num_heads"),
         {".rope.scaling.finetuned", NULL, GK_BOOL, false})},
     .aliases = "layer_types=layers_block_type use_conv_bias=mamba_conv_bias time_step_limit=mamba_dt_limit",
     .demands = UNLIMITED_STEPS " moe_latent_size|sliding_window=null mamba_hidden_act=\"silu\"",
     .prepare = gk_prepare_nemotron, .finish = gk_finish_nemotron, .eps = 1e-5f, .head_size = 128, .context = 4096},
    {"lfm2", "lfm2", &llama, &lfm_keys, LFM, .settings = {lfm_conv_keys},
     .aliases = "tie_word_embeddings=tie_embedding intermediate_size=block_ff_dim", .demands = "sliding_window=null conv_bias=false",
     .prepare = gk_prepare_lfm2},
    {"lfm2_moe", "lfm2moe", &llama, &lfm_keys, LFM, .needed = HAS(EXP_PROBS_B_BIAS),
     .settings = {lfm_conv_keys, expert_keys, KEYS(SIGMOID, DENSE_LAYERS("num_dense_layers"))},
     .defaults = "num_dense_layers=2",
     .demands = "sliding_window=null conv_bias=false use_expert_bias|norm_topk_prob=true routed_scaling_factor=1"},

    {"falcon", "falcon", &falcon, &falcon_keys, GK_LAYOUT_QKV_BY_HEAD, .pre_tokenizer = "falcon",
     .tensors = {TENSORS({"ln_mlp", R(ATTN_NORM)}, {"ln_attn", R(ATTN_NORM_2)})},
     .aliases = "hidden_size=n_embed intermediate_size=ffn_hidden_size", .demands = "alibi|bias=false parallel_attn=true",
     .prepare = gk_prepare_falcon, .eps = 1e-5f, .context = 2048, .tied = true, .erf_gelu = true},
    {"bloom", "bloom", &falcon, &gpt_keys, GK_LAYOUT_QKV_BY_HEAD, .pre_tokenizer = "bloom",
     .aliases = "hidden_size=n_embed max_position_embeddings=seq_length",
     .demands = "apply_residual_connection_post_layernorm=false", .eps = 1e-5f, .context = 2048, .tied = true},
    {"stablelm", "stablelm", &llama, &phi_keys, .switched_biases = Q_K_V, .aliases = "attention_bias=use_qkv_bias",
     .demands = "use_parallel_residual=false", .eps = 1e-5f, .rope_fraction = 0.25f, .context = 4096},
    {"starcoder2", "starcoder2", &llama, &starcoder_keys, .pre_tokenizer = "starcoder",
     .tensors = {TENSORS({"mlp.c_fc", R(FFN_UP)}, {"mlp.c_proj", R(FFN_DOWN)})}, .demands = "use_bias=true", .eps = 1e-5f,
     .context = 4096, .tied = true},

    {"bert", "bert", &bert, &phi_keys, .needed = HAS(TOKEN_TYPES), .settings = {encoder_keys},
     .tensors = {encoder, TENSORS(
         {"attention.self.query", R(ATTN_Q)}, {"attention.self.key", R(ATTN_K)}, {"attention.self.value", R(ATTN_V)},
         {"attention.output.dense", R(ATTN_OUTPUT)}, {"attention.output.LayerNorm", R(ATTN_OUTPUT_NORM)},
         {"intermediate.dense", R(FFN_UP)}, {"output.dense", R(FFN_DOWN)}, {"output.LayerNorm", R(LAYER_OUTPUT_NORM)})},
     .demands = "is_decoder|is_causal=false position_embedding_type=\"absolute\"", .eps = 1e-12f, .context = 512,
     .erf_gelu = true},
    {"nomic_bert", "nomic-bert", &nomic, &nomic_keys, .needed = HAS(TOKEN_TYPES), .settings = {encoder_keys},
     .tensors = {encoder, TENSORS(
         {"emb_ln", R(TOKEN_EMBD_NORM)}, {"attn.Wqkv", R(ATTN_QKV)}, {"attn.out_proj", R(ATTN_OUTPUT)},
         {"norm1", R(ATTN_OUTPUT_NORM)}, {"mlp.fc12", R(FFN_GATE)}, {"mlp.fc11", R(FFN_UP)}, {"mlp.fc2", R(FFN_DOWN)},
         {"norm2", R(LAYER_OUTPUT_NORM)})},
     .aliases = "max_position_embeddings=max_trained_positions",
     .defaults = "hidden_act=\"silu\" max_position_embeddings=2048",
     .demands = "causal|is_causal|prenorm|parallel_block|use_rms_norm|rotary_emb_interleaved=false "
                "activation_function=\"swiglu\" rotary_emb_scale_base=null moe_every_n_layers=0",
     .eps = 1e-12f, .rope_base = 1000, .context = 2048},
};
/* clang-format on */

const gk_checkpoint_family gk_meta_family = {.model_type = "llama",
                                             .arch = "llama",
                                             .naming = &gk_meta_naming,
                                             .keys = &meta_keys,
                                             .eps = 1e-5f,
                                             .other_ropes = "llama3"};

const gk_checkpoint_family *gk_checkpoint_family_by_type(gk_str model_type) {
    for (size_t i = 0; i < GK_COUNT(families); i++)
        if (gk_str_is(model_type, families[i].model_type))
            return &families[i];
    return NULL;
}

const gk_checkpoint_family *gk_checkpoint_family_at(size_t index) {
    return index < GK_COUNT(families) ? &families[index] : NULL;
}

bool gk_family_lists(const char *words, gk_str word) {
    while (words && *words) {
        gk_str listed = gk_take_word(&words, " ");
        if (listed.len == word.len && memcmp(listed.ptr, word.ptr, word.len) == 0)
            return true;
    }
    return false;
}

const char *gk_checkpoint_family_names(gk_arena *arena) {
    const char *names = families[0].model_type;
    for (size_t i = 1; i < GK_COUNT(families); i++)
        names = gk_arena_printf(arena, "%s, %s", names, families[i].model_type).ptr;
    return names;
}

bool gk_naming_is_buffer(gk_str name) {
    static const char *const endings[] = {
        ".attn.bias",   ".attention.bias", "transformer.bias", ".masked_bias", "causal_mask", ".norm_factor",
        "inv_freq",     "rope.freqs",      "freqs_cis",        "cos_cached",   "sin_cached",  ".attn.embed_positions",
        "position_ids", "._extra_state",
    };
    for (size_t i = 0; i < GK_COUNT(endings); i++)
        if (gk_str_ends(name, endings[i]))
            return true;
    return gk_str_is(name, "bias"); /* GPT-BigCode's mask, in a checkpoint without the prefix. */
}
