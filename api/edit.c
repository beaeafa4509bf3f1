#include "api/edit.h"

#include <stdio.h>
#include <strings.h>

#include "base/escape.h"
#include "format/edit.h"
#include "format/gguf.h"
#include "ggkit_text.h"
#include "model/chat_templates.h"
#include "model/pretokenizer.h"
#include "runtime/model.h"
#include "text/template.h"

static gk_status set_pretokenizer(gk_plan *plan, const char *name, gk_error *err) {
    for (size_t i = 0; gk_pretokenizer_at(i); i++)
        for (gk_str names = gk_cstr(gk_pretokenizer_at(i)->names); names.len;) {
            gk_str known = gk_pretokenizer_next_name(&names);
            if (known.len == strlen(name) && strncasecmp(known.ptr, name, known.len) == 0) {
                gk_meta_set_string(&plan->meta, "tokenizer.ggml.pre", known);
                return GK_OK;
            }
        }
    return gk_fail(err, GK_ERR_ARGUMENT, "unknown pre-tokenizer '%s'; choose from " GK_USUAL_PRETOKENIZERS, name);
}

static gk_status set_named_template(gk_plan *plan, const char *name, gk_error *err) {
    const char *text = gk_chat_template_named(name);
    if (!text)
        return gk_fail(err, GK_ERR_ARGUMENT, "unknown chat template '%s'; choose from %s, or give a template's file",
                       name, GK_CHAT_TEMPLATE_NAMES);
    gk_meta_set_string(&plan->meta, "tokenizer.chat_template", gk_cstr(text));
    return GK_OK;
}

/* A faulty template is stored all the same: it may use what only ggkit lacks. */
static gk_status set_template_from_file(gk_plan *plan, const char *path, gk_error *err) {
    gk_str text;
    GK_TRY(gk_template_read(&plan->arena, path, &text, err));
    gk_meta_set_string(&plan->meta, "tokenizer.chat_template", text);
    gk_template_input question = {.messages = &(gk_message){"user", gk_cstr("Hello")},
                                  .count = 1,
                                  .bos_token = gk_cstr(""),
                                  .eos_token = gk_cstr(""),
                                  .add_generation_prompt = true};
    question.unk_token = question.pad_token = gk_cstr("");
    gk_buf rendered = {0};
    gk_error why;
    gk_status status = gk_template_render(text, &question, &rendered, &why);
    gk_buf_free(&rendered);
    if (status == GK_ERR_MEMORY)
        return gk_fail_memory(err);
    if (status != GK_OK)
        gk_plan_note(plan, "%s: %s", path, why.message);
    return GK_OK;
}

/* Broad changes first, so that an assignment has the last word. */
static gk_status apply_changes(gk_plan *plan, const gk_edit_job *job, gk_error *err) {
    if (job->tokenizer_from)
        GK_TRY(gk_edit_take_tokenizer(plan, job->tokenizer_from, err));
    if (job->template_name)
        GK_TRY(set_named_template(plan, job->template_name, err));
    if (job->template_path)
        GK_TRY(set_template_from_file(plan, job->template_path, err));
    if (job->pre_tokenizer)
        GK_TRY(set_pretokenizer(plan, job->pre_tokenizer, err));
    for (size_t i = 0; i < job->removals.count; i++)
        GK_TRY(gk_edit_remove(plan, gk_cstr(job->removals.items[i]), err));
    for (size_t i = 0; i < job->assignments.count; i++)
        GK_TRY(gk_edit_set(&plan->meta, job->assignments.items[i], err));
    return gk_arena_check(&plan->arena, err);
}

static void describe_change(gk_buf *out, gk_str key, const gk_value *before, const gk_value *after) {
    if (before && after && gk_value_equal(before, after))
        return;
    gk_escape_terminal(out, key);
    for (int side = 0; side < 2; side++) {
        const gk_value *value = side ? after : before;
        gk_buf_printf(out, "\n  %s %s", side ? "after: " : "before:", value ? "" : "(absent)");
        if (!value)
            continue;
        gk_value_describe(out, value, 80);
        if (value->type == GK_ARRAY)
            gk_buf_printf(out, " (%zu of %s)", value->array.count, gk_value_type_name(value->array.type));
        else
            gk_buf_printf(out, " (%s)", gk_value_type_name(value->type));
    }
    gk_buf_printf(out, "\n");
}

static void describe_changes(gk_buf *out, const gk_meta *before, const gk_meta *after) {
    for (size_t i = 0; i < before->count; i++)
        describe_change(out, before->entries[i].key, &before->entries[i].value,
                        gk_meta_find(after, before->entries[i].key));
    for (size_t i = 0; i < after->count; i++)
        if (!gk_meta_find(before, after->entries[i].key))
            describe_change(out, after->entries[i].key, NULL, &after->entries[i].value);
}

static gk_status check_loading(const gk_plan *plan, gk_str changes, gk_error *why) {
    gk_hparams hparams;
    GK_TRY(gk_check_weights_run(plan, &hparams, why));
    if (gk_str_contains(changes, "general.sampling."))
        GK_TRY(gk_sampler_options_read(plan, &(gk_sampler_options){0}, why));
    return gk_str_contains(changes, "tokenizer.") ? gk_check_tokenizer_runs(plan, why) : GK_OK;
}

static bool has_own_keys(const gk_plan *plan) {
    return gk_meta_get(&plan->meta, gk_arch_key(&plan->meta, ".block_count").text) != NULL;
}

/* A value that breaks a sound model is refused. What only ggkit lacks, or a key removed on purpose, gets a warning. */
static gk_status check_edit(const gk_edit_job *job, const gk_plan *before, gk_plan *plan, gk_str changes,
                            gk_error *err) {
    gk_error why;
    if (job->assignments.count && has_own_keys(before) && !has_own_keys(plan) && !job->removals.count)
        return gk_fail(err, GK_ERR_ARGUMENT,
                       "%s: it has no keys for the architecture %.*s; check the name, or set those too", plan->path,
                       GK_STR_ARG(gk_arch_name(&plan->meta)));
    gk_status status = check_loading(plan, changes, &why),
              earlier = status == GK_OK ? GK_OK : check_loading(before, changes, NULL);
    if (status == GK_ERR_MEMORY || earlier == GK_ERR_MEMORY)
        return gk_fail_memory(err);
    if (status == GK_OK || earlier != GK_OK)
        return GK_OK;
    if (status != GK_ERR_UNSUPPORTED && job->assignments.count)
        return gk_fail(err, GK_ERR_ARGUMENT, "%s: left as it is, since with these values it would not load (%s)",
                       plan->path, gk_error_cause(&why, plan->path));
    gk_plan_note(plan, "with this edit the model does not load: %s", why.message);
    return GK_OK;
}

static gk_status change(gk_plan *plan, const gk_plan *before, const gk_edit_job *job, gk_buf *changes, gk_error *err) {
    GK_TRY(apply_changes(plan, job, err));
    describe_changes(changes, &before->meta, &plan->meta);
    return changes->failed ? gk_fail_memory(err) : check_edit(job, before, plan, gk_buf_str(changes), err);
}

gk_status gk_edit_assign(gk_plan *plan, const gk_plan *before, gk_texts assignments, gk_error *err) {
    gk_buf changes = {0};
    gk_status status = change(plan, before, &(gk_edit_job){.assignments = assignments}, &changes, err);
    gk_buf_free(&changes);
    return status;
}

gk_status gk_edit(gk_plan *plan, const gk_edit_job *job, gk_buf *changes, gk_error *err) {
    gk_plan *before;
    GK_TRY(gk_plan_view(plan, &before, err));
    gk_status status = change(plan, before, job, changes, err);
    gk_plan_free(before);
    GK_TRY(status);
    if (changes->len == 0)
        gk_plan_note(plan, "%s: it has those values already", plan->path);
    if (job->dry_run)
        return GK_OK;
    if (!job->output)
        return changes->len ? gk_edit_save(plan, job->write.progress, err) : GK_OK;
    gk_writing writing = job->write;
    writing.keep_non_finite = true;
    GK_TRY(gk_gguf_require_little_endian(plan, err));
    return gk_gguf_write(plan, job->output, &writing, err);
}
