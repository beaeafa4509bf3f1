/* An old model of any family as a GGUF one: names, hyperparameters and vocabulary. */
#include <math.h>

#include "format/legacy/retired.h"
#include "format/limits.h"
#include "migrate/family.h"

#define DAMAGED "; the file is cut off or damaged, so fetch it again"

static const gk_tensor *first_of(const gk_plan *plan, gk_role role) {
    for (size_t i = 0; i < plan->tensor_count; i++) {
        gk_slot slot;
        if (gk_slot_parse(plan->tensors[i].name, &slot) && slot.role == role && !slot.bias)
            return &plan->tensors[i];
    }
    return NULL;
}

static gk_status add_renamed(gk_plan *plan, const gk_plan *old, const gk_family_rules *rules, gk_error *err) {
    for (size_t i = 0; i < old->tensor_count; i++) {
        gk_tensor tensor = old->tensors[i];
        gk_slot slot;
        if (!gk_naming_parse(rules->names, tensor.name, &slot) &&
            !(rules->other_names && gk_naming_parse(rules->other_names, tensor.name, &slot)))
            return gk_fail(err, GK_ERR_UNSUPPORTED,
                           "%s: a %s model has no tensor %.*s; the file is damaged, or a variant that must be "
                           "converted again from its checkpoint",
                           plan->path, old->origin.family, GK_STR_ARG(tensor.name));
        tensor.name = gk_slot_name(&plan->arena, slot);
        GK_TRY(gk_plan_add(plan, &tensor, err));
    }
    return gk_arena_check(&plan->arena, err);
}

/* The first GPT-2 and GPT-J files hold some matrices transposed. Only ffn_up, not being square, always shows it. */
static gk_status undo_transposition(gk_migration *m, int64_t width, gk_error *err) {
    gk_plan *plan = m->plan;
    const gk_tensor *up = first_of(plan, GK_ROLE_FFN_UP);
    if (!up || up->dim[0] == width || up->dim[1] != width)
        return GK_OK;
    for (gk_tensor *tensor = plan->tensors; tensor < plan->tensors + plan->tensor_count; tensor++) {
        gk_slot slot;
        if (gk_slot_parse(tensor->name, &slot) && slot.layer >= 0 && slot.role != GK_ROLE_FFN_DOWN && tensor->rank == 2)
            GK_TRY(gk_transpose_old_matrix(plan, tensor, err));
    }
    gk_repaired(m, "attention and ffn_up matrices transposed");
    return GK_OK;
}

/* phi2 has a bias on each attention matrix, where GPT-J has none. */
static gk_status add_zero_biases(gk_plan *plan, int64_t width, gk_error *err) {
    const float *zeros = GK_NEW(&plan->arena, float, width);
    for (size_t i = 0, count = plan->tensor_count; zeros && i < count; i++) {
        gk_slot slot;
        if (!gk_slot_parse(plan->tensors[i].name, &slot) || slot.role < GK_ROLE_ATTN_Q ||
            slot.role > GK_ROLE_ATTN_OUTPUT)
            continue;
        slot.bias = true;
        gk_tensor bias = {.name = gk_slot_name(&plan->arena, slot),
                          .type = gk_type_by_id(GK_TYPE_F32),
                          .rank = 1,
                          .dim = {width, 1, 1, 1}};
        bias.state = zeros;
        GK_TRY(gk_plan_add(plan, &bias, err));
    }
    return gk_arena_check(&plan->arena, err);
}

static float real_field(const gk_meta *header, const char *name, float fallback) {
    double value;
    return gk_value_float(gk_meta_get(header, name), &value) ? (float)value : fallback;
}

/* From the header, except for what it lacks or gets wrong: there the shapes decide. */
static gk_status derive_hparams(const gk_plan *plan, const gk_legacy *legacy, gk_hparams *hp, gk_error *err) {
    const gk_meta *header = &legacy->plan->meta;
    const gk_tensor *embedding = first_of(plan, GK_ROLE_TOKEN_EMBD), *up = first_of(plan, GK_ROLE_FFN_UP),
                    *keys = first_of(plan, GK_ROLE_ATTN_K);
    if (!embedding || !up)
        return gk_fail(err, GK_ERR_FORMAT, "%s: it lacks %s" DAMAGED, plan->path, up ? "its embedding" : "its layers");
    hp->vocab = legacy->token_count;
    hp->context = gk_meta_int(header, "n_ctx", 0);
    hp->width = gk_meta_int(header, "n_embd", 0);
    hp->heads = gk_meta_int(header, "n_head", 0);
    hp->layers = gk_meta_int(header, "n_layer", 0);
    if (hp->width != embedding->dim[0] || hp->heads == 0 || hp->width % hp->heads)
        return gk_fail(err, GK_ERR_FORMAT,
                       "%s: its header's width %u and %u heads do not fit its embedding, %s" DAMAGED, plan->path,
                       hp->width, hp->heads, gk_tensor_shape(embedding).text);
    hp->head_size = hp->width / hp->heads;
    hp->kv_heads = keys ? keys->dim[1] / hp->head_size : gk_meta_int(header, "n_head_kv", hp->heads);
    hp->ffn = up->dim[1];
    const gk_tensor *token_types = first_of(plan, GK_ROLE_TOKEN_TYPES);
    hp->token_types = token_types ? (uint32_t)token_types->dim[1] : 0;
    if (hp->arch->positions == GK_POSITIONS_ROPE_ADJACENT)
        hp->rope_dims = hp->head_size; /* The first LLaMA files said 64 whatever it was. */
    if (hp->arch->positions == GK_POSITIONS_ROPE_HALVES)
        hp->rope_dims = gk_meta_int(header, "n_rot", hp->head_size);
    if (hp->arch->positions == GK_POSITIONS_ALIBI) {
        hp->alibi_max = real_field(header, "alibi_max", 8);
        hp->clamp = real_field(header, "clip", 0);
    }
    hp->parallel_residual = legacy->family == GK_FAMILY_NEOX && gk_meta_int(header, "par_res", 1);
    return GK_OK;
}

static gk_status check_hparams(const gk_plan *plan, const gk_hparams *hp, gk_error *err) {
    if (hp->layers > GK_MAX_LAYERS)
        return gk_fail(err, GK_ERR_LIMIT, "%s: its header claims %u layers, past the limit of %d" DAMAGED, plan->path,
                       hp->layers, GK_MAX_LAYERS);
    bool rotates = hp->arch->positions == GK_POSITIONS_ROPE_HALVES || hp->arch->positions == GK_POSITIONS_ROPE_ADJACENT;
    if (hp->kv_heads == 0 || hp->heads % hp->kv_heads || hp->context == 0 || hp->context > INT32_MAX ||
        (rotates && (hp->rope_dims == 0 || hp->rope_dims % 2 || hp->rope_dims > hp->head_size)) ||
        !isfinite(hp->alibi_max) || !isfinite(hp->clamp))
        return gk_fail(err, GK_ERR_FORMAT, "%s: its header describes no possible model" DAMAGED, plan->path);
    return gk_arch_check_tensors(plan, hp, err);
}

/* Until April 2023 these families' quantizer turned F16 input into nothing but zeros. One scale from each matrix tells.
 */
static gk_status check_not_blank(const gk_plan *plan, gk_error *err) {
    bool quantized = false;
    for (const gk_tensor *tensor = plan->tensors; tensor < plan->tensors + plan->tensor_count; tensor++) {
        const gk_retired_type *type = gk_retired(tensor->type);
        if (!type || !type->float_scales || !gk_tensor_data(tensor))
            continue;
        quantized = true;
        float scale;
        GK_TRY(gk_source_read(tensor->source, tensor->offset + gk_tensor_rows(tensor) / 2 * gk_tensor_row_bytes(tensor),
                              sizeof scale, &scale, err));
        if (scale != 0)
            return GK_OK;
    }
    if (!quantized)
        return GK_OK;
    return gk_fail(err, GK_ERR_FORMAT,
                   "%s: its matrices are all zero, as a faulty quantizer left them before April 2023; nothing can "
                   "restore them, so upgrade the F16 file that it was made from",
                   plan->path);
}

static gk_status add_vocab(gk_migration *m, const gk_legacy *legacy, const gk_family_rules *rules, gk_error *err) {
    gk_vocab vocab;
    GK_TRY(m->request.options.vocab_path ? gk_read_given_vocab(m, legacy->tokens, legacy->token_count, &vocab, err)
                                         : rules->read_vocab(m, legacy, &vocab, err));
    if (*rules->pre_tokenizer)
        vocab.pre = gk_cstr(rules->pre_tokenizer);
    gk_vocab_write(&m->plan->meta, &vocab);
    return m->request.options.vocab_path ? GK_OK : gk_repair_vocab(m, false, err);
}

/* GPT4All embedded a text as the mean of its tokens. llama.cpp adds the two small tables only in F32. */
static gk_status describe_encoder(gk_migration *m, const gk_hparams *hp, gk_error *err) {
    gk_plan *plan = m->plan;
    gk_meta_set_bool(&plan->meta, gk_arch_key(&plan->meta, ".attention.causal").text, false);
    gk_meta_set_u32(&plan->meta, gk_arch_key(&plan->meta, ".pooling_type").text, GK_POOLING_MEAN);
    gk_meta_set_u32(&plan->meta, "tokenizer.ggml.token_type_count", hp->token_types);
    for (gk_tensor *tensor = plan->tensors; tensor < plan->tensors + plan->tensor_count; tensor++)
        if (gk_type_is(tensor->type, GK_TYPE_F16) &&
            (tensor == first_of(plan, GK_ROLE_TOKEN_TYPES) || tensor == first_of(plan, GK_ROLE_POSITION_EMBD)))
            GK_TRY(gk_tensor_cast(&plan->arena, tensor, GK_TYPE_F32, err));
    return GK_OK;
}

static gk_status add_weights(gk_migration *m, const gk_legacy *legacy, const gk_family_rules *rules, gk_error *err) {
    gk_plan *plan = m->plan;
    gk_hparams hp = {.arch = gk_arch_by_name(gk_cstr(rules->arch))};
    GK_TRY(add_renamed(plan, legacy->plan, rules, err));
    if (legacy->family != GK_FAMILY_LLAMA && legacy->generation == 1)
        GK_TRY(check_not_blank(plan, err));
    if (legacy->family == GK_FAMILY_GPT2 || legacy->family == GK_FAMILY_GPTJ)
        GK_TRY(undo_transposition(m, gk_meta_int(&legacy->plan->meta, "n_embd", 0), err));
    GK_TRY(derive_hparams(plan, legacy, &hp, err));
    gk_choose_settings(m, legacy, &hp);
    if (legacy->family == GK_FAMILY_GPTJ)
        GK_TRY(add_zero_biases(plan, hp.width, err));
    GK_TRY(check_hparams(plan, &hp, err));
    GK_TRY(gk_arrange_attention(m, rules, &hp, err));
    GK_TRY(gk_choose_key_rows(m, &hp, err));
    gk_hparams_write(&plan->meta, &hp);
    if (hp.arch->encoder)
        GK_TRY(describe_encoder(m, &hp, err));
    /* Only LLaMA's labels tell recipes apart. The rest, and any that is retired, come from the types later. */
    if (legacy->family == GK_FAMILY_LLAMA)
        gk_meta_set_u32(&plan->meta, "general.file_type", gk_meta_int(&legacy->plan->meta, "ftype", 0) % 1000);
    return GK_OK;
}

gk_status gk_plan_old_model(gk_migration *m, const gk_legacy *legacy, gk_error *err) {
    const gk_family_rules *rules = gk_family_rules_of(legacy->family);
    gk_plan *plan = m->plan;
    gk_meta_set_string(&plan->meta, "general.architecture", gk_cstr(rules->arch));
    if (!m->request.options.name) {
        gk_str name = gk_model_stem(gk_path_name(plan->path));
        gk_meta_set_string(&plan->meta, "general.name", name);
        gk_assumed(m, (gk_assumption){.what = "name",
                                      .value = gk_arena_str(&plan->arena, name).ptr,
                                      .reason = "the file's",
                                      .flag = "--name"});
    }
    /* No quantizer wrote vocabulary-only files. */
    if (legacy->plan->tensor_count || gk_meta_int(&legacy->plan->meta, "ftype", 0) > GK_TYPE_F16)
        GK_TRY(add_weights(m, legacy, rules, err));
    else
        gk_plan_note(plan, "it ends after the vocabulary; if it should hold weights too, it is cut off");
    return add_vocab(m, legacy, rules, err);
}
