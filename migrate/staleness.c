/* The answer comes from planning the migration. That is slow with a large vocabulary, so a GGUF file that looks sound
 * is first put through its quick passes alone. */
#include "migrate/staleness.h"

#include "base/string_index.h"
#include "format/gguf.h"
#include "migrate/passes.h"

#define TOKENS "tokenizer.ggml.tokens"

/* Mends the vocabulary in `copy`, and keeps the account of it in `plan`. Returns whether a migration has work there. */
static bool find_vocab_faults(gk_plan *plan, gk_plan *copy, gk_staleness *out) {
    const gk_value *tokens = gk_meta_get(&plan->meta, TOKENS);
    if (!tokens)
        return false;
    gk_meta_set(&copy->meta, gk_cstr(TOKENS), *tokens);
    gk_migration trial = {.plan = copy};
    size_t first_note = copy->note_count;
    if (gk_repair_vocab(&trial, false, NULL) != GK_OK)
        return true;
    const char **faults = GK_NEW(&plan->arena, const char *, trial.repair_count + copy->note_count - first_note);
    for (size_t i = 0; faults && i < trial.repair_count; i++)
        faults[out->vocab_fault_count++] =
            gk_arena_printf(&plan->arena, "stale; an upgrade makes this repair: %s", trial.repairs[i]).ptr;
    for (size_t i = first_note; faults && i < copy->note_count; i++)
        faults[out->vocab_fault_count++] = gk_arena_str(&plan->arena, gk_cstr(copy->notes[i])).ptr;
    out->vocab_faults = faults;
    return trial.repair_count > 0;
}

/* Whether a token repeats, or the keys or the tensor table need a repair. Fills `copy` with all but the tokens. */
static bool is_suspect(const gk_plan *plan, gk_plan *copy) {
    gk_string_index tokens = {0};
    copy->origin = plan->origin;
    for (const gk_entry *entry = plan->meta.entries; entry && entry < plan->meta.entries + plan->meta.count; entry++)
        if (!gk_str_is(entry->key, TOKENS))
            gk_meta_set(&copy->meta, entry->key, entry->value);
        else if (entry->value.type == GK_ARRAY && entry->value.array.type == GK_STRING)
            gk_string_index_build(&tokens, &copy->arena, entry->value.array.items, entry->value.array.count);
    for (size_t i = 0; i < plan->tensor_count; i++)
        if (gk_plan_add(copy, &plan->tensors[i], NULL) != GK_OK)
            return true;
    gk_migration trial = {.plan = copy};
    return gk_plan_stale(&trial, NULL) != GK_OK || tokens.has_repeats || trial.repair_count > 0 || copy->arena.failed;
}

gk_status gk_find_staleness(gk_plan *plan, gk_staleness *out, gk_error *err) {
    bool is_gguf = strcmp(plan->origin.container, "gguf") == 0;
    *out = (gk_staleness){.why_stale = is_gguf ? gk_gguf_why_stale(plan) : "it is from before GGUF"};
    gk_plan *copy;
    GK_TRY(gk_plan_create(plan->path, &copy, err));
    bool suspect = !is_gguf || is_suspect(plan, copy);
    suspect |= is_gguf && find_vocab_faults(plan, copy, out);
    bool enough_memory = !copy->arena.failed;
    gk_plan_free(copy);
    if (!enough_memory)
        return gk_fail_memory(err);
    if (!suspect && !out->why_stale)
        return gk_arena_check(&plan->arena, err);

    gk_migration migration;
    gk_error why;
    gk_status status = gk_migration_open(plan->path, &(gk_migration_request){0}, &migration, &why);
    if (status == GK_ERR_MEMORY)
        return gk_fail_memory(err);
    if (status == GK_OK) {
        if (!out->why_stale && migration.repair_count > 0)
            out->why_stale = gk_arena_printf(&plan->arena, "it awaits a repair (%s)", migration.repairs[0]).ptr;
        gk_plan_free(migration.plan);
    } else if (status != GK_ERR_ARGUMENT) { /* That one only asks for an option, such as an adapter's --base. */
        out->refusal = gk_arena_str(&plan->arena, gk_cstr(gk_error_cause(&why, plan->path))).ptr;
    }
    return gk_arena_check(&plan->arena, err);
}
