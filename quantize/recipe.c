/* Recipes as data: a base type, and exceptions for the tensors that gain most from more bits. */
#include "quantize/recipe.h"

#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "format/limits.h"

/* The first recipe with a given base is the one that the base's own name means. */
/* clang-format off */
static const gk_recipe recipes[] = {
    {"IQ1_S", GK_TYPE_IQ1_S, true},     {"IQ1_M", GK_TYPE_IQ1_M, true},
    {"IQ2_XXS", GK_TYPE_IQ2_XXS, true}, {"IQ2_XS", GK_TYPE_IQ2_XS, true},
    {"IQ2_S", GK_TYPE_IQ2_XS, true},    {"IQ2_M", GK_TYPE_IQ2_S, true},
    {"Q2_K", GK_TYPE_Q2_K},   {"Q2_K_S", GK_TYPE_Q2_K, true}, {"Q2_K_L", GK_TYPE_Q2_K, .widens = "Q2_K"},
    {"IQ3_XXS", GK_TYPE_IQ3_XXS, true},
    {"IQ3_S", GK_TYPE_IQ3_S}, {"IQ3_XS", GK_TYPE_IQ3_S, true}, {"IQ3_M", GK_TYPE_IQ3_S},
    {"Q3_K_M", GK_TYPE_Q3_K}, {"Q3_K_S", GK_TYPE_Q3_K}, {"Q3_K_L", GK_TYPE_Q3_K},
    {"Q3_K_XL", GK_TYPE_Q3_K, .widens = "Q3_K_L"},
    {"IQ4_XS", GK_TYPE_IQ4_XS}, {"IQ4_NL", GK_TYPE_IQ4_NL}, {"MXFP4_MOE", GK_TYPE_MXFP4},
    {"Q4_0", GK_TYPE_Q4_0},   {"Q4_1", GK_TYPE_Q4_1},
    {"Q4_K_M", GK_TYPE_Q4_K}, {"Q4_K_S", GK_TYPE_Q4_K}, {"Q4_K_L", GK_TYPE_Q4_K, .widens = "Q4_K_M"},
    {"Q5_0", GK_TYPE_Q5_0},   {"Q5_1", GK_TYPE_Q5_1},
    {"Q5_K_M", GK_TYPE_Q5_K}, {"Q5_K_S", GK_TYPE_Q5_K}, {"Q5_K_L", GK_TYPE_Q5_K, .widens = "Q5_K_M"},
    {"Q6_K", GK_TYPE_Q6_K},   {"Q6_K_L", GK_TYPE_Q6_K, .widens = "Q6_K"},
    {"Q8_0", GK_TYPE_Q8_0},   {"F16", GK_TYPE_F16},     {"BF16", GK_TYPE_BF16}, {"F32", GK_TYPE_F32},
};
/* clang-format on */

/* What may be true of a model, and of a tensor's place among the layers. */
enum {
    GROUPED = 1 << 0, /* Four or more query heads to a key head. */
    SEVENTY_B = 1 << 1,
    EIGHT_EXPERTS = 1 << 2,
    FALCON = 1 << 3,
    IMATRIX = 1 << 4,
    NO_IMATRIX = 1 << 5,
    FIRST_TWO = 1 << 6,
    FIRST_FOUR = 1 << 7,
    FIRST_EIGHTH = 1 << 8,
    FIRST_SIXTEENTH = 1 << 9,
    FAVORED = 1 << 10,      /* The first and last eighth, and every third layer between. */
    MIDDLE = 1 << 11,       /* Neither the first nor the last eighth. */
    FIRST_DOWNS = 1 << 12,  /* As many down matrices as an eighth of the layers, of which each may have several. */
    FOUR_EXPERTS = 1 << 13, /* Or more. */
    EXPERTS = 1 << 14,      /* The tensor is a stack of them. */
    NARROW = 1 << 15,       /* Its rows are not whole blocks of the base type. */
};

typedef enum { ANY, OTHER, EMBEDDING, OUTPUT, QUERIES, KEYS, VALUES, ATTENTION_OUTPUT, GATE_OR_UP, DOWN } category;

#define SMALLEST "IQ1_S IQ1_M IQ2_XXS IQ2_XS "
#define SMALL "IQ2_S IQ2_M "

/* The first that applies decides. */
static const struct {
    category category;
    unsigned needs;
    const char *recipes; /* NULL for all. */
    gk_type_id type;
} exceptions[] = {
    {OUTPUT, FALCON, NULL, GK_TYPE_Q8_0},
    {OUTPUT, 0, "Q8_0 MXFP4_MOE", GK_TYPE_Q8_0},
    {OUTPUT, NARROW, SMALLEST SMALL "IQ3_XXS", GK_TYPE_Q8_0},
    {OUTPUT, 0, SMALLEST SMALL "IQ3_XXS", GK_TYPE_Q5_K},
    {OUTPUT, 0, NULL, GK_TYPE_Q6_K},

    {ANY, EXPERTS, "MXFP4_MOE", GK_TYPE_MXFP4},
    {ANY, 0, "MXFP4_MOE", GK_TYPE_Q8_0},

    {EMBEDDING, 0, SMALLEST, GK_TYPE_Q2_K},
    {EMBEDDING, 0, SMALL "IQ3_XXS", GK_TYPE_IQ3_S},

    {KEYS, EIGHT_EXPERTS, SMALLEST SMALL, GK_TYPE_Q4_K},
    {VALUES, GROUPED, SMALLEST SMALL, GK_TYPE_Q4_K},
    {VALUES, FOUR_EXPERTS, SMALLEST SMALL, GK_TYPE_Q4_K},
    {VALUES, 0, SMALLEST, GK_TYPE_Q2_K},
    {VALUES, 0, SMALL, GK_TYPE_IQ3_S},
    {ATTENTION_OUTPUT, EIGHT_EXPERTS, SMALLEST SMALL, GK_TYPE_Q5_K},
    {ATTENTION_OUTPUT, 0, "IQ1_S IQ1_M", GK_TYPE_IQ2_XXS},
    {ATTENTION_OUTPUT, 0, SMALL, GK_TYPE_IQ3_S},
    {DOWN, FIRST_DOWNS, SMALLEST, GK_TYPE_Q2_K},
    {DOWN, FIRST_DOWNS, SMALL, GK_TYPE_IQ3_S},

    {QUERIES, 0, "IQ3_XXS", GK_TYPE_IQ2_S},
    {QUERIES, 0, "IQ3_XS", GK_TYPE_IQ3_XXS},

    {KEYS, EIGHT_EXPERTS, NULL, GK_TYPE_Q8_0},
    {KEYS, 0, "IQ3_XXS", GK_TYPE_IQ2_S},
    {KEYS, 0, "IQ3_XS", GK_TYPE_IQ3_XXS},

    {VALUES, EIGHT_EXPERTS, NULL, GK_TYPE_Q8_0},
    {VALUES, FAVORED, "Q4_K_M Q5_K_M", GK_TYPE_Q6_K},
    {VALUES, SEVENTY_B, "Q2_K IQ3_M Q3_K_S Q3_K_M Q4_K_S Q4_K_M", GK_TYPE_Q5_K},
    {VALUES, SEVENTY_B | GROUPED, "Q2_K_S IQ3_XXS IQ3_XS IQ3_S", GK_TYPE_Q5_K},
    {VALUES, GROUPED, "Q2_K Q2_K_S IQ3_XXS IQ3_XS IQ3_S", GK_TYPE_Q4_K},
    {VALUES, GROUPED, "IQ4_NL IQ4_XS", GK_TYPE_Q5_K},
    {VALUES, FIRST_TWO, "Q3_K_M", GK_TYPE_Q5_K},
    {VALUES, FIRST_FOUR, "Q4_K_S", GK_TYPE_Q5_K},
    {VALUES, 0, "Q2_K", GK_TYPE_Q3_K},
    {VALUES, 0, "IQ3_M Q3_K_M", GK_TYPE_Q4_K},
    {VALUES, 0, "Q3_K_L", GK_TYPE_Q5_K},

    {ATTENTION_OUTPUT, FALCON, "Q2_K", GK_TYPE_Q2_K},
    {ATTENTION_OUTPUT, FALCON, "IQ3_XXS", GK_TYPE_IQ3_XXS},
    {ATTENTION_OUTPUT, FALCON, "IQ3_M", GK_TYPE_IQ3_S},
    {ATTENTION_OUTPUT, FALCON, "Q3_K_M", GK_TYPE_Q3_K},
    {ATTENTION_OUTPUT, FALCON, "Q3_K_L", GK_TYPE_Q4_K},
    {ATTENTION_OUTPUT, EIGHT_EXPERTS, "Q2_K Q3_K_S Q3_K_M Q4_K_S Q4_K_M IQ4_NL IQ4_XS", GK_TYPE_Q5_K},
    {ATTENTION_OUTPUT, EIGHT_EXPERTS, "IQ3_XXS IQ3_XS IQ3_S IQ3_M", GK_TYPE_Q5_K},
    {ATTENTION_OUTPUT, EIGHT_EXPERTS, "Q3_K_L", GK_TYPE_Q3_K},
    {ATTENTION_OUTPUT, 0, "Q2_K", GK_TYPE_Q3_K},
    {ATTENTION_OUTPUT, 0, "IQ3_XXS", GK_TYPE_IQ3_S},
    {ATTENTION_OUTPUT, 0, "IQ3_M Q3_K_M", GK_TYPE_Q4_K},
    {ATTENTION_OUTPUT, 0, "Q3_K_L", GK_TYPE_Q5_K},

    {GATE_OR_UP, MIDDLE, "IQ3_XS", GK_TYPE_IQ3_XXS},

    {DOWN, FIRST_SIXTEENTH, "Q3_K_M", GK_TYPE_Q5_K},
    {DOWN, FALCON | FIRST_SIXTEENTH, "Q4_K_M", GK_TYPE_Q6_K},
    {DOWN, FALCON | FAVORED, "Q4_K_M", GK_TYPE_Q5_K},
    {DOWN, FALCON | FAVORED, "Q3_K_M", GK_TYPE_Q4_K},
    {DOWN, FALCON, "Q3_K_M", GK_TYPE_Q3_K},
    {DOWN, FALCON, "Q3_K_L Q4_K_S", GK_TYPE_Q4_K},
    {DOWN, FAVORED, "Q4_K_M Q5_K_M", GK_TYPE_Q6_K},
    {DOWN, FIRST_EIGHTH, "Q2_K_S IQ3_M", GK_TYPE_Q4_K},
    {DOWN, EIGHT_EXPERTS | FAVORED, "IQ3_M", GK_TYPE_Q4_K},
    {DOWN, FIRST_EIGHTH | NO_IMATRIX, "IQ3_XXS", GK_TYPE_Q4_K},
    {DOWN, FIRST_EIGHTH, "Q4_K_S", GK_TYPE_Q5_K},
    {DOWN, FIRST_EIGHTH | NO_IMATRIX, "IQ4_NL IQ4_XS", GK_TYPE_Q5_K},
    {DOWN, FIRST_EIGHTH | IMATRIX, "Q4_0", GK_TYPE_Q4_1},
    {DOWN, FIRST_EIGHTH | IMATRIX, "Q5_0", GK_TYPE_Q5_1},
    {DOWN, 0, "Q2_K", GK_TYPE_Q3_K},
    {DOWN, 0, "Q3_K_M", GK_TYPE_Q4_K},
    {DOWN, 0, "Q3_K_L", GK_TYPE_Q5_K},
};

const gk_recipe *gk_recipe_for(const gk_type *base) {
    for (size_t i = 0; i < GK_COUNT(recipes); i++)
        if (gk_type_is(base, recipes[i].base))
            return &recipes[i];
    return NULL;
}

gk_status gk_recipe_find(const char *name, const gk_recipe **out, gk_error *err) {
    char *end, known[512] = "";
    long number = strtol(name, &end, 10);
    const gk_type *base = gk_type_by_name(name);
    *out = base ? gk_recipe_for(base) : NULL;
    for (size_t i = 0, used = 0; i < GK_COUNT(recipes); i++) {
        if (*name && !*end ? !recipes[i].widens && number == gk_file_type_by_name(recipes[i].name)
                           : strcasecmp(name, recipes[i].name) == 0)
            *out = &recipes[i];
        used += (size_t)snprintf(known + used, sizeof known - used, "%s, ", recipes[i].name);
    }
    if (*out || strcasecmp(name, "COPY") == 0)
        return GK_OK;
    return gk_fail(err, GK_ERR_ARGUMENT, "'%s' is not a type that ggkit writes; choose from %sor COPY", name, known);
}

/* Parts of tensor names, with spaces between; ^ stands for the start. With no architecture, they hold in all. */
typedef struct {
    const char *arch, *parts;
} name_list;

static const name_list spared[] = {
    /* Tables that are looked up or added. */
    {NULL, "position_embd pos_embd token_types rel_pos attn_rel_b a.rvq.codebook mm.a.code_embd ^a.gen.wav.quant."},
    /* What picks experts, keys or memories. */
    {NULL, "ffn_gate_inp. ffn_gate_tid2eid. engram_gate.weight indexer.k_proj. indexer.q_proj."},
    /* Convolutions. */
    {NULL, "conv1d shortconv.conv conv2d_spatial. conv_dw patch_embd .patch_merger sam.neck. sam.net_"},
    /* Small mixing matrices. */
    {NULL, "altup laurel per_layer_model_proj time_mix_first time_mix_lerp time_mix_decay_w time_mix_w time_mix_a "
           "time_mix_v0 time_mix_v1 time_mix_v2 time_mix_g1 time_mix_g2"},
    {"glm5-next", "hc_ indexer_compressor_gate indexer_compressor_ape ssm_f_a. ssm_f_b. ssm_g_a. ssm_g_b. ssm_beta. "
                  "attn_kv_a_mqa. attn_k_b. attn_v_b."},
    {"glm5-next kimi-k31", "indexer.attn_q_b indexer.attn_k indexer.proj"},
    {"inkling2 inkling2_loop", "_conv.weight _clip.weight _res_query.weight .loop_"},
    {"limite", "attn_gate.weight attn_ve_gate.weight mudd_"},
    {"metis16", "^depth_mem_ ^cont_ stream_embd attn_pass_lora ffn_exp_embd hc_"},
    {"vllm-decision2", "^decision."},
    {"xing4_0", "hc_"},
    {"zaya1", "ffn_router_ cca_conv_grp"},
};

static const name_list never_below_q8_0[] = {
    {"glm5-next", "attn_q_a attn_q_b nextn.eh_proj"},
    {"muse-spark", "ffn_latent attn_gate.weight"},
};

static bool is_named_in(const name_list *table, size_t count, const gk_plan *plan, gk_str name) {
    gk_str arch = gk_arch_name(&plan->meta);
    for (const name_list *row = table; row < table + count; row++)
        for (const char *rest = !row->arch || gk_is_listed(row->arch, arch) ? row->parts : ""; *rest;) {
            gk_str part = gk_take_word(&rest, " ");
            size_t anchor = part.ptr[0] == '^', len = part.len - anchor;
            if (memmem(name.ptr, anchor ? GK_MIN(name.len, len) : name.len, part.ptr + anchor, len))
                return true;
        }
    return false;
}

bool gk_is_quantized_by_recipes(const gk_plan *plan, const gk_tensor *tensor) {
    return gk_is_weight_matrix(tensor) && !is_named_in(spared, GK_COUNT(spared), plan, tensor->name);
}

bool gk_type_needs_importances(const gk_type *type) {
    return gk_is_listed("IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS", gk_cstr(type->name));
}

const gk_type *gk_type_that_fits(const gk_type *type, int64_t columns) {
    static const gk_type_id narrower[][2] = {
        {GK_TYPE_Q2_K, GK_TYPE_Q4_0},     {GK_TYPE_Q3_K, GK_TYPE_Q4_0},    {GK_TYPE_Q4_K, GK_TYPE_Q5_0},
        {GK_TYPE_Q5_K, GK_TYPE_Q5_1},     {GK_TYPE_Q6_K, GK_TYPE_Q8_0},    {GK_TYPE_IQ4_XS, GK_TYPE_IQ4_NL},
        {GK_TYPE_IQ1_S, GK_TYPE_IQ4_NL},  {GK_TYPE_IQ1_M, GK_TYPE_IQ4_NL}, {GK_TYPE_IQ2_XXS, GK_TYPE_IQ4_NL},
        {GK_TYPE_IQ2_XS, GK_TYPE_IQ4_NL}, {GK_TYPE_IQ2_S, GK_TYPE_IQ4_NL}, {GK_TYPE_IQ3_XXS, GK_TYPE_IQ4_NL},
        {GK_TYPE_IQ3_S, GK_TYPE_IQ4_NL},
    };
    if (columns % type->block_len == 0)
        return type;
    for (size_t i = 0; i < GK_COUNT(narrower); i++)
        if (gk_type_is(type, narrower[i][0]))
            return gk_type_that_fits(gk_type_by_id(narrower[i][1]), columns);
    return gk_type_by_id(GK_TYPE_F16);
}

/* Where a count is given per layer, that of the first. */
static int64_t model_count(const gk_plan *plan, const char *suffix, int64_t fallback) {
    const gk_value *value = gk_meta_get(&plan->meta, gk_arch_key(&plan->meta, suffix).text);
    gk_value first;
    if (value && value->type == GK_ARRAY && value->array.count > 0) {
        first = gk_value_item(value, 0);
        value = &first;
    }
    int64_t count;
    return gk_value_int(value, &count) && count >= 0 && count <= INT32_MAX ? count : fallback;
}

static unsigned model_facts(const gk_plan *plan, bool with_imatrix) {
    gk_str arch = gk_arch_name(&plan->meta);
    int64_t heads = model_count(plan, ".attention.head_count", 0);
    int64_t kv_heads = model_count(plan, ".attention.head_count_kv", heads);
    int64_t layers = model_count(plan, ".block_count", 0), experts = model_count(plan, ".expert_count", 0);
    bool seventy_b = layers == 80
                         ? gk_is_listed("qwen2 deci olmo", arch) || (gk_str_is(arch, "llama") && kv_heads != heads)
                         : layers == 68 && gk_str_is(arch, "jais2");
    return (kv_heads > 0 && heads / kv_heads >= 4 ? GROUPED : 0) | (seventy_b ? SEVENTY_B : 0) |
           (experts == 8 ? EIGHT_EXPERTS : 0) | (experts >= 4 ? FOUR_EXPERTS : 0) |
           (gk_str_is(arch, "falcon") ? FALCON : 0) | (with_imatrix ? IMATRIX : NO_IMATRIX);
}

static unsigned place_facts(int64_t i, int64_t n) {
    bool middle = i >= n / 8 && i < 7 * n / 8, favored = !middle || (i - n / 8) % 3 == 2;
    return (i < 2 ? FIRST_TWO : 0) | (i < 4 ? FIRST_FOUR : 0) | (i < n / 8 ? FIRST_EIGHTH : 0) |
           (i < n / 16 ? FIRST_SIXTEENTH : 0) | (favored ? FAVORED : 0) | (middle ? MIDDLE : 0);
}

static unsigned tensor_facts(const gk_tensor *tensor, const gk_recipe *recipe) {
    bool experts = gk_str_contains(tensor->name, "_exps.") || gk_str_contains(tensor->name, "_chexps.");
    return (experts ? EXPERTS : 0) | (tensor->dim[0] % gk_type_by_id(recipe->base)->block_len ? NARROW : 0);
}

static category category_of(const gk_tensor *tensor, int *layer) {
    gk_str kind = gk_tensor_kind(tensor->name, layer);
    if (*layer < 0)
        return gk_is_listed(GK_EMBEDDING_NAME " per_layer_" GK_EMBEDDING_NAME, tensor->name) ? EMBEDDING : OTHER;
    if (gk_str_ends(kind, "attn_v") || gk_str_ends(kind, "attn_qkv") || gk_str_ends(kind, "attn_qkv_gate") ||
        gk_str_ends(kind, "attn_kv_b"))
        return gk_str_ends(tensor->name, ".weight") ? VALUES : OTHER;
    if (gk_str_ends(kind, "attn_k"))
        return KEYS;
    if (gk_str_ends(kind, "attn_q"))
        return QUERIES;
    if (gk_str_ends(kind, "attn_output"))
        return ATTENTION_OUTPUT;
    if (gk_str_contains(kind, "ffn_up") || gk_str_contains(kind, "ffn_gate"))
        return GATE_OR_UP;
    return gk_str_contains(kind, "ffn_down") && gk_is_weight_matrix(tensor) ? DOWN : OTHER;
}

/* Whether fewer than `count` down matrices come before this one, by layer and then by name. */
static bool is_among_first_downs(const gk_plan *plan, const gk_tensor *tensor, int layer, int64_t count) {
    for (const gk_tensor *other = plan->tensors; count > 0 && other < plan->tensors + plan->tensor_count; other++) {
        int at;
        if (category_of(other, &at) != DOWN || at > layer)
            continue;
        count -= at < layer || memcmp(other->name.ptr, tensor->name.ptr, GK_MIN(other->name.len, tensor->name.len)) < 0;
    }
    return count > 0;
}

static gk_type_id type_for(const gk_recipe *recipe, category of, unsigned facts) {
    if (recipe->widens && (of == EMBEDDING || of == OUTPUT))
        return GK_TYPE_Q8_0;
    for (size_t i = 0; i < GK_COUNT(exceptions); i++)
        if ((exceptions[i].category == of || exceptions[i].category == ANY) && (exceptions[i].needs & ~facts) == 0 &&
            (!exceptions[i].recipes || gk_is_listed(exceptions[i].recipes, gk_cstr(gk_recipe_label(recipe)))))
            return exceptions[i].type;
    return recipe->base;
}

void gk_recipe_apply(const gk_recipe *recipe, const gk_plan *plan, bool with_imatrix, const gk_type **types) {
    /* Value matrices are counted among themselves, since a hybrid model has them in some layers only. */
    int values_before[GK_MAX_LAYERS + 1] = {0}, layer;
    for (size_t i = 0; i < plan->tensor_count; i++)
        if (category_of(&plan->tensors[i], &layer) == VALUES)
            values_before[layer + 1]++;
    for (int i = 0; i < GK_MAX_LAYERS; i++)
        values_before[i + 1] += values_before[i];

    const gk_tensor *output = gk_output_tensor(plan);
    bool tied = output && gk_str_is(output->name, GK_EMBEDDING_NAME);
    unsigned facts = model_facts(plan, with_imatrix);
    int64_t layers = model_count(plan, ".block_count", 0);
    for (size_t i = 0; i < plan->tensor_count; i++) {
        category of = category_of(&plan->tensors[i], &layer);
        unsigned place =
            of == VALUES ? place_facts(values_before[layer], values_before[GK_MAX_LAYERS]) : place_facts(layer, layers);
        if (of == DOWN && is_among_first_downs(plan, &plan->tensors[i], layer, layers / 8))
            place |= FIRST_DOWNS;
        gk_str name = plan->tensors[i].name;
        if (&plan->tensors[i] == output || (tied && of == EMBEDDING))
            of = OUTPUT;
        bool delicate = is_named_in(never_below_q8_0, GK_COUNT(never_below_q8_0), plan, name);
        types[i] = gk_type_by_id(
            delicate ? GK_TYPE_Q8_0 : type_for(recipe, of, facts | place | tensor_facts(&plan->tensors[i], recipe)));
    }
}
