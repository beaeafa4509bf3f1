#include "convert/quirks.h"

#include <math.h>
#include <stdlib.h>

#include "convert/reader.h"

static uint32_t size_of(gk_config_reader *r, const char *keys, double fallback) {
    return gk_setting_count(&r->s, keys, fallback, GK_MAX_SIZE);
}

static void put_product(gk_config_reader *r, const char *key, uint32_t a, uint32_t b) {
    gk_put_count(r, key, (uint32_t)GK_MIN((uint64_t)a * b, UINT32_MAX));
}

static void put_array(gk_config_reader *r, const char *key, gk_value_type type, const void *items, size_t count) {
    if ((items = gk_arena_copy(&r->plan->arena, items, count * gk_value_type_size(type))))
        gk_meta_set_array(&r->plan->meta, gk_arch_key(&r->plan->meta, key).text, type, items, count);
}

/* ---- Qwen */

/* Text turns all sections alike, but llama.cpp needs the key. */
void gk_finish_sections(gk_config_reader *r) {
    json_object *list = gk_setting_typed(&r->s, gk_rope_setting(r, "mrope_section", "mrope_section"), json_type_array);
    int32_t sections[4] = {0};
    for (size_t i = 0; i < 3; i++) {
        int64_t pairs = gk_json_index(gk_json_at(list, i));
        if (pairs < 0 || pairs > GK_MAX_HEAD_SIZE || gk_json_length(list) != 3)
            GK_REFUSE(&r->s, GK_ERR_FORMAT, "mrope_section must list three counts of pairs; correct it");
        sections[i] = (int32_t)pairs;
    }
    put_array(r, ".rope.dimension_sections", GK_I32, sections, 4);
}

void gk_finish_delta_net(gk_config_reader *r) {
    uint32_t size = size_of(r, "linear_value_head_dim", 128);
    if (size != size_of(r, "linear_key_head_dim", 128))
        GK_REFUSE(&r->s, GK_ERR_UNSUPPORTED,
                  "linear_value_head_dim differs from linear_key_head_dim, which GGUF cannot express");
    put_product(r, ".ssm.inner_size", size, size_of(r, "linear_num_value_heads", 32));
    if (!r->h->arch->grouped_value_heads)
        gk_finish_sections(r);
}

/* ---- Gemma */

/* No key holds the scale of scores. Where it is not the one that runtimes assume, the queries take the difference. */
void gk_finish_gemma(gk_config_reader *r) {
    const gk_hparams *h = r->h;
    double assumed = h->layers == h->arch->wide_scale_at ? (double)h->width / h->heads : h->head_size;
    r->config->query_factor =
        (float)sqrt(assumed / gk_setting_number(&r->s, "query_pre_attn_scalar", 256, GK_MAX_SIZE));
    gk_put_head_size(r, h->head_size, h->head_size);
}

static void read_layer_overrides(gk_config_reader *r, uint32_t *sizes, uint32_t *kv_heads) {
    json_object *layers = gk_setting_typed(&r->s, "per_layer_config", json_type_object);
    for (gk_json_member layer = gk_json_members(layers); gk_json_next(&layer);)
        for (gk_json_member m = gk_json_members(layer.value); gk_json_next(&m);) {
            char *end;
            unsigned long i = strtoul(layer.key, &end, 10);
            uint32_t *values = strcmp(m.key, "head_dim") == 0              ? sizes
                               : strcmp(m.key, "num_key_value_heads") == 0 ? kv_heads
                                                                           : NULL;
            int64_t value = gk_json_index(m.value);
            if (values && !*end && i < r->h->layers && value > 0 && value <= GK_MAX_HEAD_SIZE)
                values[i] = (uint32_t)value;
            else
                GK_REFUSE(&r->s, GK_ERR_UNSUPPORTED,
                          "per_layer_config sets %.64s of layer %.16s; supported: a layer's head_dim and "
                          "num_key_value_heads",
                          m.key, layer.key);
        }
}

/* Returns the head size of global layers. */
static uint32_t put_gemma4_heads(gk_config_reader *r) {
    const gk_hparams *h = r->h;
    uint32_t sizes[GK_MAX_LAYERS] = {0}, kv_heads[GK_MAX_LAYERS] = {0}, local = 0;
    for (uint32_t i = 0; i < h->layers; i++) {
        bool own = r->kinds[i] == GK_LAYER_GLOBAL && !gk_config_has(r, "per_layer_config");
        sizes[i] = own ? gk_setting_count(&r->s, "global_head_dim", 512, GK_MAX_HEAD_SIZE) : h->head_size;
        kv_heads[i] =
            own && r->config->values_are_keys ? size_of(r, "num_global_key_value_heads", h->kv_heads) : h->kv_heads;
    }
    read_layer_overrides(r, sizes, kv_heads);
    uint32_t global = sizes[h->layers - 1];
    for (uint32_t i = 0; i < h->layers; i++) {
        local = local || r->kinds[i] == GK_LAYER_GLOBAL ? local : sizes[i];
        if (sizes[i] != (r->kinds[i] == GK_LAYER_GLOBAL ? global : local))
            GK_REFUSE(&r->s, GK_ERR_UNSUPPORTED,
                      "per_layer_config gives layers of one kind different head sizes, which GGUF cannot express");
    }
    local = local ? local : h->head_size;
    gk_put_by_layer(r, ".attention.head_count_kv", kv_heads);
    gk_put_head_size(r, global, global);
    gk_put_count(r, ".rope.dimension_count", global);
    gk_put_count(r, ".attention.key_length_swa", local);
    gk_put_count(r, ".attention.value_length_swa", local);
    gk_put_count(r, ".rope.dimension_count_swa", local);
    return global;
}

void gk_finish_gemma4(gk_config_reader *r) {
    const gk_hparams *h = r->h;
    r->config->values_are_keys = gk_setting_flag(&r->s, "attention_k_eq_v", false);

    uint32_t pairs = put_gemma4_heads(r) / 2;
    double turning = pairs * gk_setting_number(&r->s, gk_rope_setting(r, "partial_rotary_factor", ""), 1, 1);
    float *freqs = GK_NEW(&r->plan->arena, float, pairs);
    for (uint32_t i = 0; freqs && i < pairs; i++)
        freqs[i] = i + 1 <= turning ? 1 : 1e30f;
    r->config->rope_freqs = freqs;

    uint32_t ffn[GK_MAX_LAYERS] = {0}, shared = size_of(r, "num_kv_shared_layers", 0);
    bool doubles = gk_setting_flag(&r->s, "use_double_wide_mlp", false);
    for (uint32_t i = 0; i < h->layers; i++)
        ffn[i] = doubles && i + shared >= h->layers ? 2 * h->ffn : h->ffn;
    gk_put_by_layer(r, ".feed_forward_length", ffn);
    if (!gk_setting_flag(&r->s, "enable_moe_block", false))
        return;
    gk_put_count(r, ".expert_count", size_of(r, "num_experts", GK_REQUIRED));
    gk_put_count(r, ".expert_used_count", size_of(r, "top_k_experts", GK_REQUIRED));
    gk_put_count(r, ".expert_feed_forward_length",
                 size_of(r, "moe_intermediate_size|expert_intermediate_size", GK_REQUIRED));
}

/* ---- Hybrids */

void gk_finish_granite_hybrid(gk_config_reader *r) {
    uint32_t experts = size_of(r, "num_local_experts", 0), shared = size_of(r, "shared_intermediate_size", 1024);
    put_product(r, ".ssm.inner_size", r->h->width, size_of(r, "mamba_expand", 2));
    gk_put_flag(r, ".rope.scaling.finetuned", gk_str_is(gk_json_text(r->s.root, "position_embedding_type"), "rope"));
    gk_put_count(r, experts ? ".expert_shared_feed_forward_length" : ".feed_forward_length", shared);
    gk_put_count(r, ".expert_count", experts);
    gk_put_count(r, ".expert_used_count", experts ? size_of(r, "num_experts_per_tok", 2) : 0);
    r->config->conv_bias = gk_setting_flag(&r->s, "mamba_conv_bias", true);
}

static void add_layer_type(gk_config_reader *r, const char *type) {
    json_object *item = json_object_new_string(type), *list = gk_json_get(r->s.root, "layer_types");
    if (!list || json_object_array_add(list, item) != 0)
        json_object_put(item); /* The list's length is checked. */
}

void gk_prepare_nemotron(gk_config_reader *r) {
    gk_str pattern = gk_json_text(r->s.root, "hybrid_override_pattern");
    if (!gk_config_has(r, "layer_types") && pattern.len) {
        gk_config_set(r, "layer_types", json_object_new_array());
        for (const char *c = pattern.ptr; *c; c++)
            add_layer_type(r, *c == 'M' ? "mamba" : *c == 'E' ? "moe" : *c == '*' ? "attention" : "mlp");
    }
    size_t layers = gk_json_length(gk_json_get(r->s.root, "layer_types"));
    if (!layers)
        GK_REFUSE(&r->s, GK_ERR_FORMAT, "layers_block_type is missing; add it");
    gk_config_set(r, "num_hidden_layers", json_object_new_int64((int64_t)layers));
}

void gk_finish_nemotron(gk_config_reader *r) {
    uint32_t ffn[GK_MAX_LAYERS] = {0}, width = size_of(r, "moe_intermediate_size", GK_REQUIRED);
    for (uint32_t i = 0; i < r->h->layers; i++)
        ffn[i] = r->kinds[i] == GK_LAYER_EXPERTS ? width : 0;
    gk_put_by_layer(r, ".feed_forward_length", ffn);
    gk_put_head_size(r, r->h->head_size, r->h->head_size);
    gk_put_real(r, ".attention.layer_norm_epsilon", r->h->eps);
    put_product(r, ".ssm.inner_size", size_of(r, "mamba_num_heads", 128), size_of(r, "mamba_head_dim", 64));
    r->config->conv_bias = gk_setting_flag(&r->s, "use_conv_bias", true);
}

void gk_prepare_lfm2(gk_config_reader *r) {
    gk_settings *s = &r->s;
    json_object *attending = gk_setting_typed(s, "full_attn_idxs", json_type_array);
    if (attending && !gk_config_has(r, "layer_types")) {
        gk_config_set(r, "layer_types", json_object_new_array());
        for (int64_t i = 0, layers = gk_setting_count(s, "num_hidden_layers", GK_REQUIRED, GK_MAX_LAYERS); i < layers;
             i++) {
            bool attends = false;
            for (size_t j = 0; j < gk_json_length(attending); j++)
                attends |= gk_json_index(gk_json_at(attending, j)) == i;
            add_layer_type(r, attends ? "attention" : "conv");
        }
    }
    if (!gk_setting_flag(s, "block_auto_adjust_ff_dim", true))
        return;
    double ffn = floor(2.0 * size_of(r, "intermediate_size", GK_REQUIRED) / 3);
    double multiple = size_of(r, "block_multiple_of", 256);
    if (!gk_setting_is_null(s, "block_ffn_dim_multiplier"))
        ffn = ceil(floor(ffn * gk_setting_number(s, "block_ffn_dim_multiplier", 1, GK_MAX_SIZE)) / multiple) * multiple;
    gk_config_set(r, "intermediate_size", json_object_new_int64((int64_t)ffn));
}

/* ---- Others */

void gk_prepare_falcon(gk_config_reader *r) {
    bool grouped = gk_setting_flag(&r->s, "new_decoder_architecture", false);
    uint32_t heads = size_of(r, r->family->keys->heads, GK_REQUIRED);
    uint32_t kv_heads = grouped                                       ? size_of(r, "num_kv_heads", heads)
                        : gk_setting_flag(&r->s, "multi_query", true) ? 1
                                                                      : heads;
    gk_config_set(r, "num_key_value_heads", json_object_new_int64(kv_heads));
}

void gk_prepare_minimax(gk_config_reader *r) {
    if (gk_config_has(r, "rotary_dim") && !gk_config_has(r, "partial_rotary_factor"))
        gk_config_set(
            r, "partial_rotary_factor",
            json_object_new_double((double)size_of(r, "rotary_dim", GK_REQUIRED) / size_of(r, "head_dim", 128)));
}

/* To GGUF, latent attention is one key and value head, which is what is cached. */
void gk_finish_latent(gk_config_reader *r) {
    uint32_t rank = size_of(r, "kv_lora_rank", GK_REQUIRED);
    gk_put_count(r, ".attention.head_count_kv", 1);
    gk_put_head_size(r, rank + r->h->rope_dims, rank);
    gk_put_count(r, ".attention.key_length_mla", size_of(r, "qk_nope_head_dim", GK_REQUIRED) + r->h->rope_dims);
}

void gk_finish_glm4moe(gk_config_reader *r) {
    gk_roles norms = GK_ROLE_BIT(GK_ROLE_ATTN_Q_NORM) | GK_ROLE_BIT(GK_ROLE_ATTN_K_NORM);
    *(gk_setting_flag(&r->s, "use_qk_norm", false) ? &r->config->needed : &r->config->unwanted) |= norms;
}

void gk_finish_laguna(gk_config_reader *r) {
    json_object *list = gk_config_layer_list(r, "num_attention_heads_per_layer");
    uint32_t heads[GK_MAX_LAYERS] = {0};
    for (uint32_t i = 0; i < r->h->layers; i++)
        heads[i] = list ? (uint32_t)GK_MIN(gk_json_index(gk_json_at(list, i)), UINT32_MAX) : r->h->heads;
    gk_put_by_layer(r, ".attention.head_count", heads);
    gk_put_head_size(r, r->h->head_size, r->h->head_size);
}

void gk_finish_ministral(gk_config_reader *r) {
    const char *beta = gk_rope_setting(r, "llama_4_scaling_beta", "");
    gk_put_real(r, ".attention.temperature_scale",
                gk_setting_number(&r->s, beta, gk_config_has(r, beta) ? 0 : GK_REQUIRED, GK_MAX_REAL));
    gk_put_count(r, ".rope.scaling.original_context_length", gk_rope_original_context(r));
}

void gk_finish_muse(gk_config_reader *r) {
    json_object *bases = gk_config_layer_list(r, "layer_rope_theta");
    for (uint32_t i = 0, layers = r->h->layers; i < layers; i++) {
        double base = bases ? json_object_get_double(gk_json_at(bases, i)) : (layers - 1 - i) % 4 ? r->h->rope_base : 0;
        if ((float)base != (r->kinds[i] == GK_LAYER_LOCAL ? r->h->rope_base : 0))
            GK_REFUSE(&r->s, GK_ERR_UNSUPPORTED,
                      "layer_rope_theta is %g in layer %u; GGUF can express only rope_theta in the sliding layers of "
                      "layer_types, and 0 in the others",
                      base, i);
    }
    r->config->query_factor = (float)gk_setting_number(&r->s, "qk_scale_factor", 3.87, GK_MAX_REAL);
}

/* transformers gives rope_theta to the global layers only, and the model's own code to all. */
void gk_finish_olmo3(gk_config_reader *r) {
    if (!gk_config_has(r, "rope_parameters.sliding_attention.rope_theta"))
        gk_setting_require(&r->s, "rope_theta", "500000");
}

void gk_finish_smollm3(gk_config_reader *r) {
    json_object *list = gk_setting_typed(&r->s, "no_rope_layers", json_type_array);
    uint32_t interval = size_of(r, "no_rope_layer_interval", 4);
    uint8_t rotates[GK_MAX_LAYERS];
    bool usual = true;
    for (uint32_t i = 0; i < r->h->layers; i++) {
        if (list && !gk_json_at(list, i))
            GK_REFUSE(&r->s, GK_ERR_FORMAT, "no_rope_layers has no item for layer %u; correct it", i);
        rotates[i] = list ? json_object_get_boolean(gk_json_at(list, i)) != 0 : (i + 1) % interval != 0;
        usual &= rotates[i] == ((i + 1) % 4 != 0);
    }
    put_array(r, ".attention.rope_pattern", GK_BOOL, rotates, r->h->layers);
    if (!usual)
        gk_plan_note(r->plan,
                     "no_rope_layers is stored, but llama.cpp may leave RoPE out of every fourth layer instead");
}
