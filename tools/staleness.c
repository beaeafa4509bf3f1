/* The answer comes from planning the migration. That is slow with a large vocabulary, so a GGUF file that looks sound
 * is first put through its quick steps alone. */
#include "tools/staleness.h"

#include "format/gguf.h"
#include "migrate/steps.h"
#include "runtime/text/string_index.h"

/* Whether a token repeats, or the keys or the tensor table need a repair. `copy` starts empty. */
static bool is_suspect(const gk_plan *plan, gk_plan *copy) {
    gk_string_index tokens = {0};
    copy->origin = plan->origin;
    for (const gk_entry *entry = plan->meta.entries; entry && entry < plan->meta.entries + plan->meta.count; entry++)
        if (!gk_str_is(entry->key, "tokenizer.ggml.tokens"))
            gk_meta_set(&copy->meta, entry->key, entry->value);
        else if (entry->value.type == GK_ARRAY && entry->value.array.type == GK_STRING)
            gk_string_index_build(&tokens, &copy->arena, entry->value.array.items, entry->value.array.count);
    for (size_t i = 0; i < plan->tensor_count; i++)
        if (gk_plan_add(copy, &plan->tensors[i], NULL) != GK_OK)
            return true;
    gk_migration trial = {.plan = copy};
    return tokens.has_repeats || gk_plan_stale(&trial, NULL) != GK_OK || trial.repair_count > 0 || copy->arena.failed;
}

gk_status gk_find_staleness(gk_plan *plan, gk_staleness *out, gk_error *err) {
    bool is_gguf = strcmp(plan->origin.container, "gguf") == 0;
    *out = (gk_staleness){is_gguf ? gk_gguf_departure(plan) : "it is from before GGUF"};
    gk_plan *copy;
    GK_TRY(gk_plan_create(plan->path, &copy, err));
    bool sound = !out->departure && !is_suspect(plan, copy);
    gk_plan_free(copy);
    if (sound)
        return GK_OK;

    gk_migration migration;
    gk_error why;
    gk_status status = gk_migration_open(plan->path, &(gk_migration_request){0}, &migration, &why);
    if (status == GK_ERR_MEMORY)
        return gk_fail_memory(err);
    if (status == GK_OK) {
        if (!out->departure && migration.repair_count > 0)
            out->departure = gk_arena_printf(&plan->arena, "it awaits a repair (%s)", migration.repairs[0]).ptr;
        gk_plan_free(migration.plan);
    } else if (status != GK_ERR_ARGUMENT) { /* That one only asks for an option, such as an adapter's --base. */
        out->refusal = gk_arena_str(&plan->arena, gk_cstr(gk_error_cause(&why, plan->path))).ptr;
    }
    return gk_arena_check(&plan->arena, err);
}
