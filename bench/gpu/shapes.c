/* Full-size models made in memory. All matrices of a type share one pool of random blocks, so they take little time and
 * memory on the host; the device has a copy of each. */
#include <stdio.h>
#include <stdlib.h>

#include "base/random.h"
#include "base/system.h"
#include "bench/gpu/check.h"
#include "runtime/selftest/synthetic.h"

enum { POOL_COLS = 4096, POOL_ROWS = 1021, MOST_WEIGHTS = 320 << 20, MOST_TOKENS = 1 << 15 };

static const struct {
    const char *name, *arch;
    int layers, vocab;
    const char *keys;
} shapes[] = {
    [DENSE_7B] = {"7B", "llama", 32, 32000,
                  "embedding_length=4096 feed_forward_length=11008 attention.head_count=32 attention.head_count_kv=32"},
    [GROUPED_8B] =
        {"8B", "llama", 32, 32000,
         "embedding_length=4096 feed_forward_length=14336 attention.head_count=32 attention.head_count_kv=8"},
    [EXPERTS_30B] = {"30B-A3B", "qwen3moe", 48, 151936,
                     "embedding_length=2048 attention.head_count=32 attention.head_count_kv=4 attention.key_length=128 "
                     "attention.value_length=128 expert_count=128 expert_used_count=8 expert_feed_forward_length=768"},
};

static const char toy_keys[] = "embedding_length=256 feed_forward_length=256 attention.head_count=2 "
                               "attention.head_count_kv=1 expert_feed_forward_length=256";

const char *shape_name(shape_id id) {
    return shapes[id].name;
}

typedef struct maker {
    gk_synth synth;
    const char *type;
    int layers, made;
    char *pools[GK_TYPE_ID_END];
    size_t filled[GK_TYPE_ID_END];
} maker;

/* As in published files, the output (here the token table) and part of Q4_K_M get six bits, and routers F32. */
static const gk_type *type_for(const maker *m, gk_slot slot) {
    const gk_type *named = gk_type_by_name(m->type), *six = gk_type_by_id(GK_TYPE_Q6_K);
    int eighth = m->layers / 8;
    bool favored = slot.layer < eighth || slot.layer >= m->layers - eighth || (slot.layer - eighth) % 3 == 2;
    if (slot.role == GK_ROLE_FFN_GATE_INP)
        return gk_type_by_id(GK_TYPE_F32);
    if (slot.role == GK_ROLE_TOKEN_EMBD && (!named || named->block_len > 1))
        return six;
    if (named)
        return named;
    return favored &&
                   (slot.role == GK_ROLE_ATTN_V || slot.role == GK_ROLE_FFN_DOWN || slot.role == GK_ROLE_FFN_DOWN_EXPS)
               ? six
               : gk_type_by_id(GK_TYPE_Q4_K);
}

/* Each starts somewhere else in its pool, or it would be taken for the token table. */
static void take_from_pool(gk_synth *synth, gk_slot slot, gk_tensor *tensor) {
    maker *m = (maker *)synth;
    const gk_type *type = tensor->type = type_for(m, slot);
    size_t period = POOL_ROWS * gk_row_bytes(type, POOL_COLS),
           start = (size_t)m->made++ * gk_row_bytes(type, POOL_COLS);
    char **pool = &m->pools[type->id];
    size_t *filled = &m->filled[type->id];
    if (!*pool) {
        const void *random = gk_synth_matrix(synth, type, POOL_ROWS, POOL_COLS).data;
        if (!random || posix_memalign((void **)pool, 64, gk_row_bytes(type, MOST_WEIGHTS) + 2 * period) != 0) {
            synth->plan->arena.failed = true;
            return;
        }
        memcpy(*pool, random, *filled = period);
    }
    for (; *filled < start + gk_tensor_bytes(tensor); *filled += period)
        memcpy(*pool + *filled, *pool, period);
    tensor->state = *pool + start;
}

static void add_vocabulary(gk_plan *plan, int count) {
    enum { ORDINARY = 1, UNKNOWN, CONTROL, BYTE = 6, FIRST_BYTE = 3 };
    gk_str *tokens = GK_NEW(&plan->arena, gk_str, (size_t)count);
    int32_t *kinds = GK_NEW(&plan->arena, int32_t, (size_t)count);
    float *scores = GK_NEW(&plan->arena, float, (size_t)count);
    for (int i = 0; tokens && kinds && i < count; i++) {
        kinds[i] = i == 0 ? UNKNOWN : i < FIRST_BYTE ? CONTROL : i < FIRST_BYTE + 256 ? BYTE : ORDINARY;
        tokens[i] = kinds[i] == BYTE ? gk_arena_printf(&plan->arena, "<0x%02X>", i - FIRST_BYTE)
                                     : gk_arena_printf(&plan->arena, "t%d", i);
    }
    gk_meta_set_string(&plan->meta, "tokenizer.ggml.model", gk_cstr("llama"));
    gk_meta_set_array(&plan->meta, "tokenizer.ggml.tokens", GK_STRING, tokens, (size_t)count);
    gk_meta_set_array(&plan->meta, "tokenizer.ggml.token_type", GK_I32, kinds, (size_t)count);
    gk_meta_set_array(&plan->meta, "tokenizer.ggml.scores", GK_F32, scores, (size_t)count);
}

gk_status load_shape(const job *j, gk_model **out, double *loading_seconds, gk_error *err) {
    static maker m = {.synth = {.make_matrix = take_from_pool}};
    shape_id id = j->shape.id;
    m.type = j->shape.type;
    m.layers = j->rehearses ? 1 : j->shape.layers ? j->shape.layers : shapes[id].layers;
    GK_TRY(gk_plan_create(shapes[id].name, &m.synth.plan, err));
    gk_plan *plan = m.synth.plan;
    add_vocabulary(plan, j->rehearses ? 320 : shapes[id].vocab);
    gk_str keys = gk_arena_printf(&plan->arena, "context_length=%d block_count=%d %s %s %s", MOST_TOKENS, m.layers,
                                  shapes[id].keys, j->rehearses ? toy_keys : "",
                                  j->rehearses && id == EXPERTS_30B ? "expert_count=3 expert_used_count=2" : "");
    GK_TRY(gk_arena_check(&plan->arena, err));
    gk_program program;
    GK_TRY(gk_synth_family_model(&m.synth, &(gk_synth_family){shapes[id].arch, keys.ptr}, &program, err));
    double start = gk_seconds();
    GK_TRY(gk_model_load_plan(
        plan, &(gk_model_options){.device = j->device, .context = &(gk_context_options){.length = 512}}, out, err));
    *loading_seconds = gk_seconds() - start;
    return GK_OK;
}

const gk_token *some_tokens(const gk_model *model) {
    static gk_token tokens[MOST_TOKENS];
    uint64_t random = 1;
    for (size_t i = 0; i < GK_COUNT(tokens); i++)
        tokens[i] = (gk_token)(gk_random(&random) % model->hparams.vocab);
    return tokens;
}
