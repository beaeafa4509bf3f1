/* Giving a model the tokenizer of another file. */
#include "tools/edit.h"

#include "convert/convert.h"
#include "format/sniff.h"
#include "tools/open.h"

static gk_status read_vocab(gk_plan *plan, const char *source, size_t rows, gk_vocab *vocab, gk_error *err) {
    gk_file_kind kind;
    GK_TRY(gk_sniff_path(source, &kind, err));
    if (kind != GK_KIND_GGUF && kind != GK_KIND_LEGACY)
        return gk_convert_vocab(plan, source, rows, vocab, err);
    gk_plan *donor;
    GK_TRY(gk_open_model(source, NULL, &donor, err));
    GK_TRY(gk_plan_adopt(plan, donor, err));
    return gk_vocab_read(donor, vocab, err);
}

gk_status gk_edit_take_tokenizer(gk_plan *plan, const char *source, gk_error *err) {
    const gk_tensor *embedding = gk_plan_find(plan, gk_cstr("token_embd.weight"));
    size_t rows = embedding ? (size_t)embedding->dim[1] : 0;
    gk_vocab vocab;
    GK_TRY(read_vocab(plan, source, rows, &vocab, err));
    if (embedding && vocab.count != rows)
        return gk_fail(err, GK_ERR_FORMAT, "%s: it has %zu tokens, but %s has %zu; use the model's own tokenizer",
                       source, vocab.count, plan->path, rows);
    for (size_t i = plan->meta.count; i-- > 0;)
        if (gk_str_starts(plan->meta.entries[i].key, "tokenizer.ggml."))
            gk_meta_remove(&plan->meta, plan->meta.entries[i].key);
    gk_vocab_write(&plan->meta, &vocab);
    return gk_arena_check(&plan->arena, err);
}
