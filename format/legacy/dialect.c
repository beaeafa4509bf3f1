/* Every container and header of the GGML era, as data. */
#include "format/legacy/dialect.h"

static const gk_legacy_container containers[] = {
    {"ggml", 0x67676d6c, 0, 1},
    {"ggmf", 0x67676d66, 1, 1, .scored = true},
    {"ggjt", GK_MAGIC_GGJT, 1, 1, .scored = true, .aligned = true},
    {"ggjt", GK_MAGIC_GGJT, 2, 2, .scored = true, .aligned = true},
    {"ggjt", GK_MAGIC_GGJT, 3, 3, .scored = true, .aligned = true},
    {"ggla", 0x67676c61, 1, 3, .aligned = true},
    {"ggcc", 0x67676363, 10, 3, .scored = true, .aligned = true},
    {"ggmm", 0x67676d6d, 0, 1},
    {"repl", 0x7265706c, 0, 1},
    {"bert", 0x62657274, 0, 3},
    {"rwkv", 0x67676d66, 100, 1},
    {"rwkv", 0x67676d66, 101, 1},
};

#define COMMON GK_SHARED_CONTAINERS
#define NEOX_MARKER "gpt_neox.embed_in.weight"
#define MPT_MARKER "transformer.blocks.0.attn.Wqkv.weight"
#define BLOOM_MARKER "layers.0.attention.query_key_value.weight"
#define FALCON_MARKER "transformer.word_embeddings.weight"

/* StarCoder shares GPT-2's row: only its weights tell it apart. */
static const gk_dialect dialects[] = {
    {GK_FAMILY_LLAMA, COMMON, "n_vocab n_embd n_mult n_head n_layer n_rot ftype", "layers.0.attention.wq.weight"},
    {GK_FAMILY_GPT2, COMMON, "n_vocab n_ctx n_embd n_head n_layer ftype n_vocab", "model/wte"},
    {GK_FAMILY_GPTJ, COMMON, "n_vocab n_ctx n_embd n_head n_layer n_rot ftype n_vocab",
     "transformer.h.0.attn.q_proj.weight"},
    {GK_FAMILY_NEOX, COMMON, "n_vocab n_ctx n_embd n_head n_layer n_rot ftype", NEOX_MARKER},
    {GK_FAMILY_NEOX, COMMON, "n_vocab n_ctx n_embd n_head n_layer n_rot par_res ftype", NEOX_MARKER},
    /* redpajama.cpp took llama.cpp's containers, but left out the scores. */
    {GK_FAMILY_NEOX, "ggmf ggjt", "n_vocab n_ctx n_embd n_head n_layer n_rot par_res ftype", NEOX_MARKER,
     .unscored = true},
    {GK_FAMILY_MPT, COMMON, "n_embd n_ctx n_head n_layer n_vocab alibi_max clip ftype", MPT_MARKER},
    {GK_FAMILY_MPT, "ggmm", "n_vocab n_ctx n_layer n_head n_embd alibi_max clip ftype n_vocab", MPT_MARKER},
    {GK_FAMILY_REPLIT, COMMON, "n_embd n_ctx n_head n_layer n_vocab ftype", MPT_MARKER},
    {GK_FAMILY_REPLIT, "repl", "n_vocab n_ctx n_embd n_head n_layer ftype", MPT_MARKER},
    {GK_FAMILY_LORA, "ggla", "rank alpha", ".loraA"},
    {GK_FAMILY_FALCON, COMMON, "n_vocab n_embd n_head n_head_kv n_layer ftype", FALCON_MARKER},
    {GK_FAMILY_FALCON, COMMON, "n_vocab n_embd n_head n_head_kv n_layer kind ftype", FALCON_MARKER},
    {GK_FAMILY_FALCON, "ggcc", "n_vocab n_embd n_head n_head_kv n_layer kind ftype n_merges", FALCON_MARKER},
    {GK_FAMILY_BLOOM, COMMON, "n_vocab n_embd n_mult n_head n_layer ftype", BLOOM_MARKER},
    {GK_FAMILY_BLOOM, "ggml", "n_vocab n_embd n_mult n_head n_layer n_rot ftype", BLOOM_MARKER},
    {GK_FAMILY_RWKV, "rwkv", "n_vocab n_embd n_layer type"},
    {GK_FAMILY_BERT, "bert", "n_vocab n_ctx n_embd n_ff n_head n_layer ftype", "embeddings.word_embeddings.weight"},
    {GK_FAMILY_WHISPER, "ggml",
     "n_vocab n_audio_ctx n_embd n_audio_head n_audio_layer n_ctx n_embd n_head n_layer n_mels ftype n_mels"},
};

const gk_legacy_container *gk_container_at(size_t index) {
    return index < GK_COUNT(containers) ? &containers[index] : NULL;
}

const gk_dialect *gk_dialect_at(size_t index) {
    return index < GK_COUNT(dialects) ? &dialects[index] : NULL;
}

const char *gk_family_name(gk_family family) {
    static const char *const names[] = {
        [GK_FAMILY_LLAMA] = "LLaMA",   [GK_FAMILY_GPT2] = "GPT-2",        [GK_FAMILY_STARCODER] = "StarCoder",
        [GK_FAMILY_GPTJ] = "GPT-J",    [GK_FAMILY_NEOX] = "GPT-NeoX",     [GK_FAMILY_MPT] = "MPT",
        [GK_FAMILY_REPLIT] = "Replit", [GK_FAMILY_LORA] = "LoRA adapter", [GK_FAMILY_FALCON] = "Falcon",
        [GK_FAMILY_BLOOM] = "BLOOM",   [GK_FAMILY_WHISPER] = "Whisper",   [GK_FAMILY_RWKV] = "RWKV",
        [GK_FAMILY_BERT] = "BERT",
    };
    return names[family];
}

bool gk_family_may_start_with(gk_family family, gk_str name) {
    static const char *const stems[GK_FAMILY_RWKV + 1][4] = {
        [GK_FAMILY_LLAMA] = {"tok_embeddings.", "norm.weight", "output.weight", "layers.0."},
        [GK_FAMILY_GPT2] = {"model/"},
        [GK_FAMILY_GPTJ] = {"transformer.", "lm_head."},
        [GK_FAMILY_NEOX] = {"gpt_neox.", "embed_out."},
        [GK_FAMILY_MPT] = {"transformer."},
        [GK_FAMILY_REPLIT] = {"transformer."},
        [GK_FAMILY_FALCON] = {"transformer.", "lm_head."},
        [GK_FAMILY_BLOOM] = {"tok_embeddings."},
    };
    for (size_t i = 0; i < GK_COUNT(stems[family]) && stems[family][i]; i++)
        if (gk_str_starts(name, stems[family][i]))
            return true;
    return false;
}
