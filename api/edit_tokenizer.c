/* Giving a model the tokenizer of another file. */
#include "api/edit.h"

#include "convert/convert.h"
#include "format/hashes.h"
#include "format/sniff.h"
#include "ggkit_tools.h"
#include "model/arch.h"

/* The rows of the model's embedding; 0 if it has none. */
static size_t rows_of(const gk_plan *plan) {
    const gk_tensor *embedding = gk_plan_find(plan, gk_cstr(GK_EMBEDDING_NAME));
    return embedding ? (size_t)embedding->dim[1] : 0;
}

/* Doubt about the donor's metadata goes with its keys. */
static void pass_on_doubts(gk_plan *plan, const gk_plan *donor) {
    gk_plan_take_notes(plan, donor);
    if (!donor->origin.metadata_drift || plan->origin.metadata_drift)
        return;
    plan->origin.metadata_drift = donor->origin.metadata_drift;
    if (!gk_meta_get(&plan->meta, GK_KEY_METADATA_HASH))
        gk_meta_set(&plan->meta, gk_cstr(GK_KEY_METADATA_HASH), (gk_value){.type = GK_U64});
}

static gk_status take_from_model(gk_plan *plan, const char *source, gk_error *err) {
    gk_plan *donor;
    gk_vocab vocab;
    GK_TRY(gk_file_open_with(source, &(gk_open_options){.no_trial = true}, &donor, err));
    GK_TRY(gk_plan_adopt(plan, donor, err));
    GK_TRY(gk_vocab_read(donor, &vocab, err));
    if (rows_of(plan) && vocab.count != rows_of(plan))
        return gk_fail(err, GK_ERR_FORMAT, "%s: it has %zu tokens, but %s has %zu; use the model's own tokenizer",
                       source, vocab.count, plan->path, rows_of(plan));
    const gk_entry *entries = donor->meta.entries;
    bool has_templates = false;
    for (size_t i = 0; i < donor->meta.count; i++)
        has_templates |= gk_is_template_key(entries[i].key);
    gk_vocab_remove(&plan->meta, has_templates);
    for (size_t i = 0; i < donor->meta.count; i++)
        if (gk_is_tokenizer_key(entries[i].key))
            gk_meta_set(&plan->meta, entries[i].key, entries[i].value);
    pass_on_doubts(plan, donor);
    return gk_arena_check(&plan->arena, err);
}

gk_status gk_edit_take_tokenizer(gk_plan *plan, const char *source, gk_error *err) {
    gk_file_kind kind;
    GK_TRY(gk_sniff_path(source, &kind, err));
    if (kind == GK_KIND_GGUF || kind == GK_KIND_LEGACY)
        return take_from_model(plan, source, err);
    gk_vocab vocab;
    GK_TRY(gk_convert_vocab(plan, source, rows_of(plan), &vocab, err));
    gk_vocab_write(&plan->meta, &vocab);
    return gk_arena_check(&plan->arena, err);
}
