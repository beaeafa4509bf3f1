/* The architectures. spec/architectures.md has the arithmetic of each field. */
#include "model/arch.h"

#define HAS(role) GK_ROLE_BIT(GK_ROLE_##role)
#define QKV (HAS(ATTN_Q) | HAS(ATTN_K) | HAS(ATTN_V) | HAS(ATTN_QKV))
#define FFN (HAS(FFN_GATE) | HAS(FFN_UP) | HAS(FFN_DOWN))
#define NORMS                                                                                                          \
    (HAS(OUTPUT_NORM) | HAS(TOKEN_EMBD_NORM) | HAS(ATTN_NORM) | HAS(ATTN_NORM_2) | HAS(FFN_NORM) |                     \
     HAS(ATTN_OUTPUT_NORM) | HAS(LAYER_OUTPUT_NORM))
#define EXPERTS (HAS(FFN_GATE_INP) | HAS(FFN_GATE_EXPS) | HAS(FFN_UP_EXPS) | HAS(FFN_DOWN_EXPS))
#define THROUGHOUT (NORMS | QKV | HAS(ATTN_OUTPUT) | FFN)

// clang-format off
#define LLAMA .positions = GK_POSITIONS_ROPE_ADJACENT, .rope_freqs = true, .optional_biases = QKV | HAS(ATTN_OUTPUT) | FFN
#define GPT .layer_norm = true, .feed_forward = GK_FFN_GELU, .partial_rope = true
#define GEMMA .norms = GK_NORMS_SANDWICH, .feed_forward = GK_FFN_GEGLU, .embedding.scaled = true, .caps = true
#define QWEN35 .late_name = true, .partial_rope = true, .qk_norm = GK_QK_NORM_BY_HEAD, .output_gate = GK_GATE_IN_QUERY, \
               .mixer = GK_MIXER_DELTA_NET
#define ENCODER .layer_norm = true, .norms = GK_NORMS_AFTER, .encoder = true, .embedding = {.normed = true, .token_types = true}
#define SOFTMAX_EXPERTS .experts.gating = GK_GATING_SOFTMAX, .experts.fixed_gating = true, .experts.always_normed = true
#define GATED_SHARED_EXPERT .experts.shared = true, .experts.shared_gate = true
#define SIGMOID_EXPERTS .experts.gating = GK_GATING_SIGMOID, .experts.biased = true

static const gk_arch architectures[] = {
    {"llama", LLAMA, SOFTMAX_EXPERTS},
    {"mistral3", LLAMA},
    {"smollm3", LLAMA, .nope = GK_NOPE_EVERY_FOURTH},
    {"granite", LLAMA, .keyed_scales = true, .nope = GK_NOPE_UNLESS_FINETUNED},
    {"granitemoe", LLAMA, .keyed_scales = true, .nope = GK_NOPE_UNLESS_FINETUNED, SOFTMAX_EXPERTS, .experts.shared = true},
    {"granitehybrid", LLAMA, .keyed_scales = true, .nope = GK_NOPE_UNLESS_FINETUNED, SOFTMAX_EXPERTS, .experts.shared = true,
     .mixer = GK_MIXER_MAMBA2},

    {"qwen2", .optional_biases = QKV | HAS(OUTPUT)},
    {"qwen2moe", .optional_biases = QKV, .untied = true, .experts.gating = GK_GATING_SOFTMAX, .experts.fixed_gating = true,
     GATED_SHARED_EXPERT, .experts.split_width = true},
    {"qwen3", .qk_norm = GK_QK_NORM_BY_HEAD},
    {"qwen3moe", .qk_norm = GK_QK_NORM_BY_HEAD, SOFTMAX_EXPERTS},
    {"qwen3vl", .qk_norm = GK_QK_NORM_BY_HEAD},
    {"qwen3vlmoe", .qk_norm = GK_QK_NORM_BY_HEAD, SOFTMAX_EXPERTS},
    {"qwen3next", QWEN35, .grouped_value_heads = true, SOFTMAX_EXPERTS, GATED_SHARED_EXPERT},
    {"qwen35", QWEN35},
    {"qwen35moe", QWEN35, SOFTMAX_EXPERTS, GATED_SHARED_EXPERT},

    {"gemma2", GEMMA, .score_cap = 50, .logit_cap = 30, .wide_scale_at = 46, .window = {.period = 2, .size = 4096}},
    {"gemma3", GEMMA, .wide_scale_at = 62, .qk_norm = GK_QK_NORM_BY_HEAD,
     .window = {.period = 6, .unscaled = true, .rope_base = 10000}},
    {"gemma4", GEMMA, .embedding.per_layer = true, .layer_scales = true, .rope_freqs = true, .qk_norm = GK_QK_NORM_BY_HEAD,
     .needs_rope_freqs = true, .value_norm = true, .unscaled_scores = true, .shared_caches = true,
     .window = {.period = 6, .unscaled = true, .rope_base = 10000}, SOFTMAX_EXPERTS, .experts.beside_dense = true},

    {"gpt-oss", .late_name = true, .biases = QKV | HAS(ATTN_OUTPUT) | EXPERTS, .untied = true, .sinks = true,
     .window.period = 2, .feed_forward = GK_FFN_CLAMPED_SWIGLU, SOFTMAX_EXPERTS},
    {"phi3", .partial_rope = true, .fused_qkv = true, .fused_up = true},
    {"olmo2", .norms = GK_NORMS_RESULTS, .untied = true, .qk_norm = GK_QK_NORM_FULL_WIDTH,
     .window = {.period = 4, .unscaled = true}},
    {"muse-glimmer", .norms = GK_NORMS_SANDWICH, .result_eps = 1e-8f, .embedding.normed_without_gain = true,
     .logit_factor = true, .caps = true, .positions = GK_POSITIONS_ROPE_ADJACENT, .nope = GK_NOPE_GLOBAL_LAYERS,
     .qk_norm = GK_QK_NORM_BY_HEAD, .output_gate = GK_GATE_SIGMOID, .window.period = 4, .untied = true},
    {"laguna", .partial_rope = true, .qk_norm = GK_QK_NORM_BY_HEAD, .output_gate = GK_GATE_SOFTPLUS,
     .window = {.period = 4, .global_first = true, .unscaled = true}, SIGMOID_EXPERTS, .experts.shared = true},
    {"deepseek2", .positions = GK_POSITIONS_ROPE_ADJACENT, .partial_rope = true, .mixer = GK_MIXER_LATENT,
     .experts = {.gating = GK_GATING_SOFTMAX, .biased = true, .shared = true}},
    {"glm4", .norms = GK_NORMS_SANDWICH, .optional_biases = QKV, .positions = GK_POSITIONS_ROPE_ADJACENT,
     .partial_rope = true, .sections_make_halves = true, .fused_up = true},
    {"glm4moe", .late_name = true, .optional_biases = QKV, .partial_rope = true, .qk_norm = GK_QK_NORM_BY_HEAD_IF_STORED,
     SIGMOID_EXPERTS, .experts.shared = true},
    {"minimax-m2", .untied = true, .partial_rope = true, .qk_norm = GK_QK_NORM_FULL_WIDTH, SIGMOID_EXPERTS,
     .experts.always_normed = true},
    {"lfm2", .final_norm_misnamed = true, .qk_norm = GK_QK_NORM_BY_HEAD, .window.everywhere = true,
     .mixer = GK_MIXER_SHORT_CONV},
    {"lfm2moe", .final_norm_misnamed = true, .qk_norm = GK_QK_NORM_BY_HEAD, .mixer = GK_MIXER_SHORT_CONV, SIGMOID_EXPERTS,
     .experts.always_normed = true},
    {"nemotron_h_moe", .one_branch = true, .positions = GK_POSITIONS_NONE, .mixer = GK_MIXER_MAMBA2,
     .feed_forward = GK_FFN_RELU_SQUARED, SIGMOID_EXPERTS, .experts.fixed_gating = true, .experts.shared = true},

    {"phi2", GPT, .norms = GK_NORMS_SHARED, .biases = (THROUGHOUT & ~QKV) | HAS(OUTPUT), .optional_biases = QKV, .untied = true},
    {"gpt2", GPT, .biases = THROUGHOUT, .positions = GK_POSITIONS_LEARNED, .fused_qkv = true},
    {"starcoder", GPT, .biases = THROUGHOUT, .positions = GK_POSITIONS_LEARNED, .fused_qkv = true},
    {"starcoder2", GPT, .biases = THROUGHOUT},
    {"gptneox", GPT, .keyed_residual = true, .biases = THROUGHOUT, .untied = true, .fused_qkv = true},
    {"mpt", GPT, .optional_biases = THROUGHOUT, .positions = GK_POSITIONS_ALIBI, .fused_qkv = true},
    {"bloom", GPT, .biases = THROUGHOUT, .embedding.normed = true, .positions = GK_POSITIONS_ALIBI, .alibi_max = 8,
     .fused_qkv = true},
    {"falcon", GPT, .norms = GK_NORMS_SHARED, .biases = NORMS, .fused_qkv = true},
    {"stablelm", .layer_norm = true, .biases = NORMS, .optional_biases = QKV, .untied = true, .partial_rope = true},

    {"bert", ENCODER, .biases = THROUGHOUT, .positions = GK_POSITIONS_LEARNED, .feed_forward = GK_FFN_GELU},
    {"nomic-bert", ENCODER, .biases = NORMS, .fused_qkv = true},
};
// clang-format on

const gk_arch *gk_arch_by_name(gk_str name) {
    for (size_t i = 0; i < GK_COUNT(architectures); i++)
        if (gk_str_is(name, architectures[i].name))
            return &architectures[i];
    return NULL;
}

static uint32_t at_layer(gk_by_layer values, int layer, uint32_t otherwise) {
    gk_value array = {.type = GK_ARRAY, .array = {values.type, (size_t)layer + 1, values.items}};
    return values.items ? (uint32_t)gk_value_item(&array, (size_t)layer).u : otherwise;
}

static bool is_local(const gk_hparams *h, int layer) {
    uint32_t period = h->window.period, global = h->arch->window.global_first ? 0 : period - 1;
    return h->window.size && at_layer(h->by_layer.is_local, layer, period == 0 || layer % period != global);
}

static gk_mixer mixer_of(const gk_hparams *h, int layer, const gk_layer *sizes) {
    gk_mixer other = h->arch->mixer;
    if (h->arch->one_branch && sizes->ffn)
        return GK_MIXER_NONE;
    if (other == GK_MIXER_DELTA_NET)
        return at_layer(h->by_layer.is_recurrent, layer, (layer + 1) % h->attention_interval != 0) ? other
                                                                                                   : GK_MIXER_ATTENTION;
    return other == GK_MIXER_LATENT || sizes->kv_heads == 0 ? other : GK_MIXER_ATTENTION;
}

gk_layer gk_layer_at(const gk_hparams *h, int layer) {
    const gk_arch *arch = h->arch;
    bool local = is_local(h, layer);
    gk_layer l = {.heads = at_layer(h->by_layer.heads, layer, h->heads),
                  .kv_heads = at_layer(h->by_layer.kv_heads, layer, h->kv_heads),
                  .head_size = local ? h->window.head_size : h->head_size,
                  .rope_dims = local ? h->window.rope_dims : h->rope_dims,
                  .window = local ? h->window.size : 0,
                  .rope_base = local ? h->window.rope_base : h->rope_base,
                  .scales_rope = !local || !arch->window.unscaled,
                  .cache_layer = layer,
                  .ffn = at_layer(h->by_layer.ffn, layer, h->ffn)};
    l.mixer = mixer_of(h, layer, &l);
    if ((arch->nope == GK_NOPE_GLOBAL_LAYERS && !local) ||
        (arch->nope == GK_NOPE_EVERY_FOURTH && !at_layer(h->by_layer.rotates, layer, (layer + 1) % 4 != 0)))
        l.rope_dims = 0;
    /* The latest layer of the same kind that has a cache of its own. */
    for (int last = (int)(h->layers - h->shared_cache_layers) - 1; layer > last && l.cache_layer > 0;)
        if (--l.cache_layer <= last && is_local(h, l.cache_layer) == local)
            break;
    l.experts = h->experts.count && (uint32_t)layer >= h->experts.dense_layers && (!arch->one_branch || l.ffn);
    l.ffn = l.experts && !arch->experts.beside_dense ? 0 : l.ffn;
    return l;
}
