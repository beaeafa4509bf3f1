/* A LLaMA model as GGJT version 3. Weights are copied; the vocabulary goes back to what each token prints as. */
#include "model/export.h"

#include <stdlib.h>

#include "format/gguf.h"
#include "format/legacy/legacy.h"
#include "format/legacy/retired.h"
#include "model/naming.h"
#include "model/vocab.h"

#define NOT_IN_GGJT ", which GGJT cannot express; keep this model as GGUF"

static gk_status check_expressible(const gk_plan *plan, gk_hparams *hp, gk_vocab *vocab, gk_error *err) {
    gk_str arch = gk_arch_name(&plan->meta);
    if (!gk_str_is(arch, "llama"))
        return gk_fail(err, GK_ERR_UNSUPPORTED, "%s: its architecture is %.*s, not llama" NOT_IN_GGJT, plan->path,
                       GK_STR_ARG(arch));
    GK_TRY(gk_hparams_read(plan, hp, err));
    GK_TRY(gk_arch_check_tensors(plan, hp, err));
    GK_TRY(gk_vocab_read(plan, vocab, err));
    if (vocab->kind != GK_VOCAB_SPM || vocab->bos != 1 || vocab->eos < 0)
        return gk_fail(err, GK_ERR_UNSUPPORTED, "%s: its tokenizer is not SentencePiece with LLaMA's ids" NOT_IN_GGJT,
                       plan->path);
    if ((uint64_t)hp->heads * hp->head_size != hp->width)
        return gk_fail(err, GK_ERR_UNSUPPORTED, "%s: its heads do not add up to its width" NOT_IN_GGJT, plan->path);
    return GK_OK;
}

static gk_status export_tensor(gk_plan *plan, gk_tensor *tensor, gk_error *err) {
    const gk_naming *names = &gk_meta_naming;
    gk_slot slot;
    if (!gk_slot_parse(tensor->name, &slot) || slot.bias || !names->roles[slot.role])
        return gk_fail(err, GK_ERR_UNSUPPORTED, "%s: it has the tensor %.*s" NOT_IN_GGJT, plan->path,
                       GK_STR_ARG(tensor->name));
    if (gk_type_is(tensor->type, GK_TYPE_BF16))
        GK_TRY(gk_tensor_cast(&plan->arena, tensor, GK_TYPE_F32, err));
    if (gk_type_of_generation(tensor->type->id, 3) != tensor->type)
        return gk_fail(err, GK_ERR_UNSUPPORTED,
                       "%s: %.*s is %s, a type that came after GGJT; quantize the model to a K-quant or Q8_0 first",
                       plan->path, GK_STR_ARG(tensor->name), tensor->type->name);
    const char *role = names->roles[slot.role];
    tensor->name = slot.layer < 0 ? gk_arena_printf(&plan->arena, "%s.weight", role)
                                  : gk_arena_printf(&plan->arena, "%s%d.%s.weight", names->layers, slot.layer, role);
    return GK_OK;
}

static gk_status export_tensors(gk_plan *plan, gk_error *err) {
    if (!gk_plan_find(plan, gk_cstr(GK_OUTPUT_NAME))) {
        gk_tensor output = *gk_plan_find(plan, gk_cstr(GK_EMBEDDING_NAME));
        output.name = gk_cstr(GK_OUTPUT_NAME);
        GK_TRY(gk_plan_add(plan, &output, err));
    }
    for (size_t i = 0; i < plan->tensor_count; i++)
        GK_TRY(export_tensor(plan, &plan->tensors[i], err));
    return GK_OK;
}

static gk_str printed_text(gk_arena *arena, gk_str piece, int32_t type) {
    if (type == GK_TOKEN_UNKNOWN || type == GK_TOKEN_CONTROL)
        return gk_cstr(type == GK_TOKEN_UNKNOWN ? GK_UNKNOWN_TEXT : "");
    char *text = (char *)gk_arena_str(arena, piece).ptr;
    if (arena->failed || type == GK_TOKEN_USER)
        return piece;
    if (type == GK_TOKEN_BYTE && gk_str_starts(piece, "<0x")) {
        text[0] = (char)strtol(text + strlen("<0x"), NULL, 16);
        return (gk_str){text, 1};
    }
    size_t len = 0;
    for (size_t at = 0; at < piece.len;) {
        bool space = gk_str_starts((gk_str){piece.ptr + at, piece.len - at}, GK_SPACE_MARK);
        text[len++] = space ? ' ' : piece.ptr[at];
        at += space ? strlen(GK_SPACE_MARK) : 1;
    }
    return (gk_str){text, len};
}

/* Old readers round 8/3 of the width up to a multiple of n_mult to get the feed-forward width; for Llama 2 70B, 1.3
 * times as much. Any width above that is a multiple of itself. */
static uint32_t choose_n_mult(gk_plan *plan, const gk_hparams *hp) {
    uint64_t least = 8 * (uint64_t)hp->width / 3;
    if (hp->layers == 80 && hp->heads == 8 * hp->kv_heads)
        least = least * 13 / 10;
    if (hp->ffn < least)
        gk_plan_note(plan, "old readers cannot derive a feed-forward width as small as %u, and will refuse the file",
                     hp->ffn);
    for (uint32_t multiple = 256; multiple > 0; multiple /= 2)
        if (gk_align_up(least, multiple) == hp->ffn)
            return multiple;
    return hp->ffn;
}

/* Whether the key is carried, or has a note of its own, or says nothing about the model. */
static bool is_accounted_for(gk_str key) {
    static const char *const endings[] = {
        ".architecture",  ".file_type",    ".quantization_version", ".vocab_size",   ".embedding_length",
        ".block_count",   ".head_count",   ".feed_forward_length",  "ggml.model",    "ggml.tokens",
        "ggml.scores",    ".token_type",   ".rope.dimension_count", ".bos_token_id", ".unknown_token_id",
        ".head_count_kv", ".eos_token_id", ".context_length",       "_rms_epsilon",  ".rope.freq_base",
    };
    for (size_t i = 0; i < GK_COUNT(endings); i++)
        if (gk_str_ends(key, endings[i]))
            return true;
    return gk_gguf_is_writer_key(key) || gk_str_starts(key, "ggkit.migrate.");
}

static gk_status note_losses(gk_plan *plan, const gk_hparams *hp, const gk_vocab *vocab, gk_error *err) {
    gk_plan_note(
        plan,
        "GGJT cannot carry these, so tell the application: context length %u (-c), RMS epsilon %g (-eps), RoPE "
        "base %.7g (--rope-freq-base), RoPE scale %g (--rope-freq-scale), %u heads per KV head (-gqa)",
        hp->context, hp->eps, hp->rope_base, hp->rope_factor > 0 ? 1 / hp->rope_factor : 1, hp->heads / hp->kv_heads);
    if (vocab->eos != 2)
        gk_plan_note(plan, "GGJT cannot say that text ends with token %d; old readers stop at token 2", vocab->eos);
    gk_buf keys = {0};
    for (size_t i = 0; i < plan->meta.count; i++)
        if (!is_accounted_for(plan->meta.entries[i].key))
            gk_buf_printf(&keys, ", %.*s", GK_STR_ARG(plan->meta.entries[i].key));
    gk_plan_note(plan, "also left out: token types, the names of control tokens%s", keys.len ? keys.data : "");
    bool failed = keys.failed;
    gk_buf_free(&keys);
    return failed ? gk_fail_memory(err) : gk_arena_check(&plan->arena, err);
}

/* Old readers know no label after Q6_K's. */
static uint32_t old_file_type(const gk_plan *plan) {
    int64_t label = gk_meta_int(&plan->meta, "general.file_type", -1);
    if (label >= 0 && label <= gk_file_type_by_name("Q6_K"))
        return (uint32_t)label;
    return gk_file_type_of(gk_plan_find(plan, gk_cstr("layers.0.attention.wq.weight"))->type);
}

/* `renamed` is a view of the plan, which keeps its own names and gets the notes. */
static gk_status export_model(gk_plan *plan, gk_plan *renamed, const char *path, const gk_writing *options,
                              gk_error *err) {
    gk_hparams hp;
    gk_vocab vocab;
    GK_TRY(check_expressible(plan, &hp, &vocab, err));
    GK_TRY(export_tensors(renamed, err));
    gk_str *texts = GK_NEW(&renamed->arena, gk_str, vocab.count);
    const float *scores = vocab.scores ? vocab.scores : GK_NEW(&renamed->arena, float, vocab.count);
    GK_TRY(gk_arena_check(&renamed->arena, err));
    for (size_t id = 0; id < vocab.count; id++) {
        int32_t type = vocab.types ? vocab.types[id] : GK_TOKEN_NORMAL;
        /* An added token keeps its text, even if it is a control token, as <|im_end|> is. */
        bool added = type == GK_TOKEN_CONTROL && id >= GK_LLAMA_FIRST_PIECE && scores[id] == GK_ADDED_TOKEN_SCORE;
        texts[id] = added ? vocab.tokens[id] : printed_text(&renamed->arena, vocab.tokens[id], type);
    }
    gk_ggjt_header header = {.n_vocab = hp.vocab,
                             .n_embd = hp.width,
                             .n_mult = choose_n_mult(plan, &hp),
                             .n_head = hp.heads,
                             .n_layer = hp.layers,
                             .n_rot = hp.head_size,
                             .ftype = old_file_type(renamed)};
    GK_TRY(note_losses(plan, &hp, &vocab, err));
    GK_TRY(gk_plan_add_inputs(renamed, plan, err));
    return gk_ggjt_write(renamed, &header, texts, scores, path, options, err);
}

gk_status gk_export_ggjt(gk_plan *plan, const char *path, const gk_writing *options, gk_error *err) {
    gk_plan *renamed;
    GK_TRY(gk_plan_view(plan, &renamed, err));
    gk_status status = export_model(plan, renamed, path, options, err);
    gk_plan_free(renamed);
    return status;
}
