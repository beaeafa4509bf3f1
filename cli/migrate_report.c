/* What `ggkit migrate` says about one file, for people and as JSON. */
#include <math.h>

#include "cli/report.h"
#include "format/gguf.h"

static const char *const treatments[] = {
    [GK_COPIED] = "copied", [GK_REPACKED] = "repacked", [GK_ROUNDED] = "rounded", [GK_WIDENED] = "widened"};

static void print_change(const gk_change *change, bool dry_run) {
    printf("  %-9s %zu tensor%s, %s", treatments[change->treatment], change->tensors, change->tensors == 1 ? "" : "s",
           change->from->name);
    if (change->to != change->from)
        printf(" to %s", change->to->name);
    bool exact = change->treatment == GK_REPACKED || gk_type_is(change->to, GK_TYPE_F32);
    if (change->treatment == GK_WIDENED)
        printf(", as it has no modern twin");
    if (change->treatment == GK_ROUNDED)
        printf(": the same codes, with scales in F16");
    if (change->treatment != GK_COPIED && exact)
        printf(", exactly");
    else if (change->treatment != GK_COPIED && !dry_run)
        printf("; largest error %.2g", (double)change->largest_error);
    puts(change->treatment == GK_WIDENED && !exact ? " (--widen F32 is exact)" : "");
}

/* Neighbours that have one reason share a line. */
static void print_assumptions(const gk_migration *m) {
    for (size_t first = 0, end = 0; first < m->assumption_count; first = end) {
        const gk_assumption *a = m->assumptions;
        while (end < m->assumption_count && a[end].reason == a[first].reason)
            end++;
        printf("  assumed  ");
        for (size_t i = first; i < end; i++)
            printf(" %s %s%s%s%s%c", a[i].what, a[i].value, *a[i].flag ? " (" : "", a[i].flag, *a[i].flag ? ")" : "",
                   i + 1 < end ? ',' : ':');
        printf(" %s\n", a[first].reason);
    }
}

static const char *trial_state(const gk_migration *m) {
    return m->request.tried              ? "made"
           : !gk_migration_has_doubts(m) ? "none"
           : m->request.options.no_trial ? "skipped"
                                         : "planned";
}

void cli_migrate_print(const gk_migration *m, const char *output, bool dry_run) {
    const gk_plan *plan = m->plan;
    printf("%s: %s, %s%s\n", cli_escaped(plan->path).text, m->source, gk_format_bytes(plan->origin.bytes).text,
           !m->canonical ? ""
           : output      ? "; already canonical"
                         : "; already canonical, so there is nothing to do");
    for (size_t i = 0; output && i < m->change_count; i++)
        print_change(&m->changes[i], dry_run);
    for (size_t i = 0; i < m->repair_count; i++)
        printf("  changed   %s\n", m->repairs[i]);
    for (size_t i = 0; i < m->measurement_count; i++)
        printf("  measured  %s\n", m->measurements[i].text);
    print_assumptions(m);
    if (strcmp(trial_state(m), "planned") == 0)
        printf("  would try the model, and keep what is assumed only if no other setting wins the trial\n");
    for (size_t i = 0; i < plan->note_count; i++)
        printf("  warning   %s\n", cli_advise(plan->notes[i]).text);
    if (!output)
        return;
    printf(dry_run ? "  would write " : "  wrote     ");
    cli_print_text(stdout, gk_cstr(output), 0);
    printf(", %s%s\n", gk_format_bytes(gk_gguf_size(plan)).text, dry_run ? "" : ", verified against the source");
}

static void add_lines(json_object *json, const char *key, const char *const *lines, size_t count) {
    json_object *list = gk_json_put_array(json, key);
    for (size_t i = 0; i < count; i++)
        gk_json_put_text(list, NULL, cli_advise(lines[i]).text);
}

void cli_migrate_json(json_object *json, const gk_migration *m, const char *output, bool dry_run) {
    const gk_plan *plan = m->plan;
    gk_json_put_text(json, "input", plan->path);
    gk_json_put_text(json, "status", m->canonical ? "canonical" : dry_run ? "planned" : "upgraded");
    gk_json_put_text(json, "output", output);
    gk_json_put_bool(json, "verified", output && !dry_run);
    gk_json_put_text(json, "source", m->source);
    gk_json_put_str(json, "architecture", gk_meta_string(&plan->meta, "general.architecture"));
    gk_json_put_int(json, "input_bytes", (int64_t)plan->origin.bytes);
    gk_json_put_int(json, "output_bytes", output ? (int64_t)gk_gguf_size(plan) : 0);
    json_object *list = gk_json_put_array(json, "tensors");
    for (const gk_change *change = m->changes; change < m->changes + m->change_count; change++) {
        json_object *item = gk_json_put_object(list, NULL);
        gk_json_put_text(item, "treatment", treatments[change->treatment]);
        gk_json_put_text(item, "from", change->from->name);
        gk_json_put_text(item, "to", change->to->name);
        gk_json_put_int(item, "count", (int64_t)change->tensors);
        gk_json_put_real(item, "largest_error", dry_run ? NAN : change->largest_error);
    }
    add_lines(json, "changes", m->repairs, m->repair_count);
    gk_json_put_text(json, "trial", trial_state(m));
    gk_json_put_int(json, "trial_tokens", m->request.trial.tokens_evaluated);
    list = gk_json_put_array(json, "measurements");
    for (const gk_measurement *found = m->measurements; found < m->measurements + m->measurement_count; found++) {
        json_object *item = gk_json_put_object(list, NULL);
        gk_json_put_text(item, "what", found->what);
        gk_json_put_text(item, "value", found->value);
        gk_json_put_int(item, "tokens", found->evidence.tokens);
        gk_json_put_real(item, "perplexity", found->evidence.perplexity);
        gk_json_put_text(item, "rival", found->rival);
        gk_json_put_real(item, "rival_perplexity", found->rival ? found->evidence.rival_perplexity : NAN);
        gk_json_put_real(item, "standard_errors", found->rival ? found->evidence.standard_errors : NAN);
    }
    list = gk_json_put_array(json, "assumptions");
    for (const gk_assumption *a = m->assumptions; a < m->assumptions + m->assumption_count; a++) {
        json_object *item = gk_json_put_object(list, NULL);
        gk_json_put_text(item, "what", a->what);
        gk_json_put_text(item, "value", a->value);
        gk_json_put_text(item, "reason", a->reason);
        gk_json_put_text(item, "flag", *a->flag ? a->flag : NULL);
    }
    add_lines(json, "warnings", plan->notes, plan->note_count);
}
