/* ggkit edit */
#include <strings.h>

#include "base/checksum.h"
#include "base/escape.h"
#include "cli/cli.h"
#include "format/edit.h"
#include "format/gguf.h"
#include "format/hashes.h"
#include "format/journal.h"
#include "ggkit_text.h"
#include "migrate/migrate.h"
#include "model/arch.h"
#include "model/chat_templates.h"
#include "model/pretokenizer.h"
#include "model/vocab.h"
#include "text/template.h"

static gk_status refuse_writer_key(gk_str key, gk_error *err) {
    if (gk_gguf_is_writer_key(gk_str_trim(key)))
        return gk_fail(err, GK_ERR_ARGUMENT, "%.*s describes the file's layout, so only a writer may change it",
                       GK_STR_ARG(key));
    return GK_OK;
}

static gk_status remove_key(gk_plan *plan, gk_str key, gk_error *err) {
    if (!gk_str_starts(key, "ggkit.hash.") || gk_str_is(key, GK_KEY_SET_HASH))
        GK_TRY(refuse_writer_key(key, err));
    if (!gk_meta_remove(&plan->meta, key))
        return gk_fail(err, GK_ERR_FORMAT, "%s: it has no key %.*s; `ggkit inspect` lists them", plan->path,
                       GK_STR_ARG(key));
    for (int i = 0; gk_str_is(key, GK_KEY_TENSOR_HASHES) && i < plan->origin.parts; i++)
        gk_checksums_forget(plan->inputs[i]);
    return GK_OK;
}

static gk_status set_pretokenizer(gk_plan *plan, const char *name, gk_error *err) {
    gk_buf known = {0};
    const gk_pretokenizer *pre;
    for (size_t i = 0; (pre = gk_pretokenizer_at(i)) && strcasecmp(pre->name, name) != 0; i++)
        gk_buf_printf(&known, " %s", pre->name);
    if (pre)
        gk_meta_set_string(&plan->meta, "tokenizer.ggml.pre", gk_cstr(pre->name));
    else
        gk_error_set(err, GK_ERR_ARGUMENT, "unknown pre-tokenizer '%s'; choose from:%s", name, gk_buf_str(&known).ptr);
    gk_buf_free(&known);
    return pre ? GK_OK : GK_ERR_ARGUMENT;
}

static gk_status set_named_template(gk_plan *plan, const char *name, gk_error *err) {
    const char *text = gk_chat_template_named(name);
    if (!text)
        return gk_fail(err, GK_ERR_ARGUMENT, "unknown chat template '%s'; choose from %s, or use --chat-template-file",
                       name, GK_CHAT_TEMPLATE_NAMES);
    gk_meta_set_string(&plan->meta, "tokenizer.chat_template", gk_cstr(text));
    return GK_OK;
}

/* A faulty template is stored all the same: it may use what only ggkit lacks. */
static gk_status set_template_from_file(gk_plan *plan, const char *path, gk_error *err) {
    gk_str text;
    GK_TRY(gk_template_read(&plan->arena, path, &text, err));
    gk_meta_set_string(&plan->meta, "tokenizer.chat_template", text);
    gk_template_input question = {&(gk_message){"user", gk_cstr("Hello")}, 1, gk_cstr(""), gk_cstr(""), true};
    question.unk_token = question.pad_token = gk_cstr("");
    gk_buf rendered = {0};
    gk_error why;
    gk_status status = gk_template_render(text, &question, &rendered, &why);
    gk_buf_free(&rendered);
    if (status == GK_ERR_MEMORY)
        return gk_fail_memory(err);
    if (status != GK_OK)
        cli_note("warning: %s: %s", path, why.message);
    return GK_OK;
}

/* Broad changes first, so that --set has the last word. */
static gk_status apply_changes(const cli_args *args, gk_plan *plan, gk_error *err) {
    const char *text;
    if ((text = cli_text(args, "--tokenizer-from", NULL))) {
        GK_TRY(cli_resolve_source(&plan->arena, text, true, &text, err));
        GK_TRY(gk_edit_take_tokenizer(plan, text, err));
    }
    if ((text = cli_text(args, "--chat-template", NULL)))
        GK_TRY(set_named_template(plan, text, err));
    if ((text = cli_text(args, "--chat-template-file", NULL)))
        GK_TRY(set_template_from_file(plan, text, err));
    if ((text = cli_text(args, "--pre-tokenizer", NULL)))
        GK_TRY(set_pretokenizer(plan, text, err));
    for (int i = 0; (text = cli_nth(args, "--remove", i)); i++)
        GK_TRY(remove_key(plan, gk_cstr(text), err));
    for (int i = 0; (text = cli_nth(args, "--set", i)); i++) {
        GK_TRY(refuse_writer_key((gk_str){text, strcspn(text, "=")}, err));
        GK_TRY(gk_meta_assign(&plan->meta, text, err));
    }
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

static gk_status check_loading(const gk_plan *plan, bool with_tokenizer, gk_error *why) {
    gk_hparams hparams;
    gk_tokenizer *tokenizer = NULL;
    GK_TRY(gk_hparams_read(plan, &hparams, why));
    GK_TRY(gk_arch_check_tensors(plan, &hparams, why));
    gk_status status = with_tokenizer ? gk_tokenizer_create(plan, &tokenizer, why) : GK_OK;
    gk_tokenizer_free(tokenizer);
    return status;
}

static bool has_own_keys(const gk_plan *plan) {
    char key[128];
    snprintf(key, sizeof key, "%.*s.block_count", GK_STR_ARG(gk_meta_string(&plan->meta, "general.architecture")));
    return gk_meta_get(&plan->meta, key) != NULL;
}

/* A value that breaks a sound model is refused. What only ggkit lacks, or a key removed on purpose, gets a warning. */
static gk_status check_edit(const cli_args *args, const gk_plan *before, const gk_plan *plan, gk_str changes,
                            gk_error *err) {
    gk_error why;
    bool tokenizer = gk_str_contains(changes, "tokenizer.");
    if (cli_has(args, "--set") && has_own_keys(before) && !has_own_keys(plan) && !cli_has(args, "--remove"))
        return gk_fail(err, GK_ERR_ARGUMENT,
                       "%s: it has no keys for the architecture %.*s; check the name, or set those too", plan->path,
                       GK_STR_ARG(gk_meta_string(&plan->meta, "general.architecture")));
    gk_status status = check_loading(plan, tokenizer, &why),
              earlier = status == GK_OK ? GK_OK : check_loading(before, tokenizer, NULL);
    if (status == GK_ERR_MEMORY || earlier == GK_ERR_MEMORY)
        return gk_fail_memory(err);
    if (status == GK_OK || earlier != GK_OK)
        return GK_OK;
    if (status != GK_ERR_UNSUPPORTED && cli_has(args, "--set"))
        return gk_fail(err, GK_ERR_ARGUMENT, "%s: left as it is, since with these values it would not load (%s)",
                       plan->path, gk_error_cause(&why, plan->path));
    cli_note("warning: with this edit the model does not load: %s", why.message);
    return GK_OK;
}

static void announce_rewrite(const gk_plan *plan) {
    cli_note("%s: the new header does not fit in place, so the file is being rewritten", plan->path);
}

static gk_status edit(const cli_args *args, const gk_plan *before, gk_plan *plan, gk_buf *changes, gk_error *err) {
    GK_TRY(apply_changes(args, plan, err));
    describe_changes(changes, &before->meta, &plan->meta);
    if (changes->failed)
        return gk_fail_memory(err);
    GK_TRY(check_edit(args, before, plan, gk_buf_str(changes), err));
    cli_print_notes(plan);
    if (changes->len == 0)
        cli_note("%s: it has those values already", plan->path);
    if (cli_has(args, "--dry-run"))
        return GK_OK;

    const char *output = cli_text(args, "--output", NULL);
    gk_writing writing = cli_write_options(args);
    writing.keep_non_finite = true;
    if (output) {
        GK_TRY(gk_gguf_require_little_endian(plan, err));
        return gk_gguf_write(plan, output, &writing, err);
    }
    gk_journal_release(before);
    return changes->len ? gk_edit_save(plan, writing.progress, announce_rewrite, err) : GK_OK;
}

static int run(const cli_args *args) {
    static const char *const actions[] = {"--set",           "--remove",         "--chat-template-file",
                                          "--pre-tokenizer", "--tokenizer-from", "--chat-template",
                                          "--output"};
    bool any = false;
    for (size_t i = 0; i < GK_COUNT(actions); i++)
        any |= cli_has(args, actions[i]);
    if (!any)
        return cli_usage(args, "nothing to change; try --set KEY=VALUE");
    if (cli_has(args, "--split-max-size") && !cli_has(args, "--output"))
        return cli_usage(args, "--split-max-size needs -o");

    gk_plan *before = NULL, *plan = NULL;
    gk_buf changes = {0};
    gk_error err;
    const char *path = cli_operand(args, 0);
    bool done = gk_open_stale(path, &plan, &err) == GK_OK && gk_open_stale(path, &before, &err) == GK_OK &&
                edit(args, before, plan, &changes, &err) == GK_OK;
    if (done)
        fputs(gk_buf_str(&changes).ptr, stdout);
    gk_buf_free(&changes);
    gk_plan_free(plan);
    gk_plan_free(before);
    return done ? CLI_OK : cli_fail(&err);
}

static const cli_option options[] = {
    {"--set", CLI_TEXT, "KEY=VALUE",
     "change a value, keeping its type; KEY=TYPE:VALUE adds a key or changes its type (repeatable)"},
    {"--remove", CLI_TEXT, "KEY", "remove a key (repeatable)"},
    {"--chat-template", CLI_TEXT, "NAME", "store a built-in chat template: " GK_CHAT_TEMPLATE_NAMES},
    {"--chat-template-file", CLI_PATH, "FILE", "store this Jinja template as the chat template"},
    {"--pre-tokenizer", CLI_TEXT, "NAME", "set tokenizer.ggml.pre"},
    {"--tokenizer-from", CLI_PATH, "SOURCE",
     "take the tokenizer from a model, a checkpoint, a tokenizer file or hf:ORG/REPO"},
    {"-o --output", CLI_OUTPUT, "OUT", "write a new file and leave FILE as it is"},
    {"--dry-run", CLI_FLAG, NULL, "show the changes and write nothing"},
    {0},
};

const cli_command cli_edit = {
    .name = "edit",
    .operands = "FILE",
    .summary = "change the metadata of a GGUF file",
    .details = "Edits in place when the header still fits, and otherwise rewrites the file atomically.\n"
               "TYPE is string, bool, u8 to u64, i8 to i64, f32 or f64.\n\n"
               "  ggkit edit model.gguf --set llama.context_length=4096 --set general.author=string:Me",
    .options = {options, cli_write_table},
    .min_operands = 1,
    .max_operands = 1,
    .run = run,
};
