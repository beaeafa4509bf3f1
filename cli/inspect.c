/* ggkit inspect: opening any container and working out what to say of it. */
#include "cli/inspect.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <unistd.h>

#include "cli/json.h"
#include "cli/options.h"
#include "cli/remote.h"
#include "format/gguf.h"
#include "format/sniff.h"
#include "migrate/migrate.h"
#include "migrate/staleness.h"
#include "model/arch.h"
#include "model/pretokenizer.h"
#include "model/vocab.h"

static gk_status open_as_stored(const char *source, gk_plan **plan, gk_error *err) {
    if (cli_is_remote(source))
        return cli_open_remote(source, plan, err);
    gk_file_kind kind;
    GK_TRY(gk_sniff_path(source, &kind, err));
    return kind == GK_KIND_LEGACY ? gk_legacy_list(source, plan, err) : gk_open_stale(source, plan, err);
}

/* ---- --get */

static void print_raw(const gk_value *value, gk_buf *scratch) {
    if (value->type == GK_ARRAY) {
        for (size_t i = 0; i < value->array.count; i++) {
            gk_value item = gk_value_item(value, i);
            print_raw(&item, scratch);
        }
    } else if (value->type != GK_STRING) {
        scratch->len = 0;
        gk_value_describe(scratch, value, 0);
        puts(gk_buf_str(scratch).ptr);
    } else if (!isatty(STDOUT_FILENO)) {
        fwrite(value->s.ptr, 1, value->s.len, stdout);
        putchar('\n');
    } else {
        gk_str rest = value->s, line;
        while (gk_str_next_line(&rest, &line)) {
            cli_print_text(stdout, line, 0);
            putchar('\n');
        }
    }
}

static int print_one_value(const gk_plan *plan, const char *key, bool json) {
    const gk_value *value = gk_meta_get(&plan->meta, key);
    if (!value) {
        cli_guess guess = {gk_cstr(key)};
        for (size_t i = 0; i < plan->meta.count; i++)
            cli_consider(&guess, plan->meta.entries[i].key);
        if (guess.best.len)
            return cli_failf("%s: it has no key %s; did you mean %.*s?", plan->path, key, GK_STR_ARG(guess.best));
        return cli_failf("%s: it has no key %s; leave out --get to list them", plan->path, key);
    }
    if (json) {
        json_object *root = cli_json_object(NULL, NULL);
        cli_json_value(root, key, value);
        return cli_json_print(root);
    }
    gk_buf scratch = {0};
    print_raw(value, &scratch);
    int status = scratch.failed ? cli_failf("out of memory") : CLI_OK;
    gk_buf_free(&scratch);
    return status;
}

/* ---- Everything else */

static gk_str key_at(const gk_plan *plan, size_t index) {
    return plan->meta.entries[index].key;
}

static gk_str tensor_name_at(const gk_plan *plan, size_t index) {
    return plan->tensors[index].name;
}

/* Marks the names that `pattern` matches; with no pattern, marks all as `otherwise`. */
static gk_status select_names(gk_plan *plan, const char *pattern, bool otherwise, size_t count,
                              gk_str (*name_at)(const gk_plan *, size_t), const bool **out, gk_error *err) {
    bool *marks = GK_NEW(&plan->arena, bool, count);
    if (!marks)
        return gk_fail_memory(err);
    *out = memset(marks, otherwise, count);
    if (!pattern)
        return GK_OK;
    int problem;
    PCRE2_SIZE place;
    pcre2_code *regex =
        pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED, PCRE2_CASELESS, &problem, &place, NULL);
    if (!regex) {
        PCRE2_UCHAR reason[128];
        pcre2_get_error_message(problem, reason, sizeof reason);
        return gk_fail(err, GK_ERR_ARGUMENT, "'%s' is not a regular expression: %s", pattern, (const char *)reason);
    }
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    int result = match ? 0 : PCRE2_ERROR_NOMEMORY;
    for (size_t i = 0; result != PCRE2_ERROR_NOMEMORY && i < count; i++) {
        result = pcre2_match(regex, (PCRE2_SPTR)name_at(plan, i).ptr, name_at(plan, i).len, 0, 0, match, NULL);
        marks[i] = result >= 0;
    }
    pcre2_match_data_free(match);
    pcre2_code_free(regex);
    return result == PCRE2_ERROR_NOMEMORY ? gk_fail_memory(err) : GK_OK;
}

/* Safe to paste into a shell, whatever the file is called. */
static const char *upgrade_command(gk_plan *plan) {
    const char *path = plan->path;
    bool plain = !path[strspn(path, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_./+-")];
    gk_buf text = {0};
    gk_buf_printf(&text, "ggkit migrate %s%s", plain ? "" : "'", *path == '-' ? "./" : "");
    for (const char *at = path; *at; at++)
        gk_buf_printf(&text, *at == '\'' ? "'\"%c\"'" : "%c", *at);
    gk_buf_printf(&text, "%s%s", plain ? "" : "'", strcmp(plan->origin.container, "ggla") == 0 ? " --base MODEL" : "");
    const char *command = gk_arena_str(&plan->arena, gk_buf_str(&text)).ptr;
    plan->arena.failed |= text.failed;
    gk_buf_free(&text);
    return command;
}

/* With the runtime's defaults: a context, and a batch's rows of floats through one layer. */
static void estimate_memory(const gk_hparams *h, int64_t context, cli_inspection *found) {
    enum { LONGEST_DEFAULT = 4096, BATCH = 512 };
    found->context = context < 0 ? GK_MIN(h->context, LONGEST_DEFAULT) : context == 0 ? h->context : (uint64_t)context;
    if (h->arch->positions == GK_POSITIONS_LEARNED)
        found->context = GK_MIN(found->context, h->context);
    found->cache_bytes = gk_cache_bytes(h, found->context);
    uint64_t row = (uint64_t)h->width + h->ffn + 2 * (uint64_t)(h->heads + h->kv_heads) * h->head_size;
    found->work_bytes = sizeof(float) * (GK_MIN(found->context, BATCH) * row + h->vocab);
}

/* Fails with what would keep the model from running. */
static gk_status check_model(const gk_plan *plan, int64_t context, cli_inspection *found, gk_error *err) {
    gk_hparams h;
    gk_vocab vocab;
    GK_TRY(gk_hparams_read(plan, &h, err));
    if (plan->tensor_count == 0)
        return GK_OK;
    GK_TRY(gk_arch_check_tensors(plan, &h, err));
    estimate_memory(&h, context, found);
    for (size_t i = 0; i < plan->tensor_count; i++)
        if (!plan->tensors[i].type->decode && !plan->tensors[i].type->retired)
            return gk_fail(err, GK_ERR_UNSUPPORTED, "ggkit does not run the type %s", plan->tensors[i].type->name);
    GK_TRY(gk_vocab_read(plan, &vocab, err));
    if (vocab.kind == GK_VOCAB_BPE && !gk_pretokenizer_by_name(vocab.pre))
        return gk_fail(err, GK_ERR_UNSUPPORTED, "ggkit lacks the pre-tokenizer %.*s", GK_STR_ARG(vocab.pre));
    return found->departure ? gk_vocab_check_unique(&vocab, plan->path, err) : GK_OK;
}

static gk_status judge(gk_plan *plan, int64_t context, cli_inspection *found, gk_error *err) {
    bool is_gguf = strcmp(plan->origin.container, "gguf") == 0, local = !cli_is_remote(plan->path);
    gk_staleness staleness = {is_gguf ? gk_gguf_departure(plan) : NULL};
    if (local)
        GK_TRY(gk_find_staleness(plan, &staleness, err));
    found->departure = staleness.departure;
    found->obstacle = staleness.refusal;
    if (local && staleness.departure && !staleness.refusal)
        found->upgrade = upgrade_command(plan);
    gk_error why;
    gk_status status = is_gguf ? check_model(plan, context, found, &why) : GK_OK;
    if (status != GK_OK && !found->obstacle)
        found->obstacle = gk_arena_str(&plan->arena, gk_cstr(gk_error_cause(&why, plan->path))).ptr;
    return status == GK_ERR_MEMORY ? gk_fail_memory(err) : GK_OK;
}

static gk_status measure_tensors(gk_plan *plan, cli_inspection *found, gk_error *err) {
    gk_tensor_stats *stats = GK_NEW(&plan->arena, gk_tensor_stats, plan->tensor_count);
    if (!stats)
        return gk_fail_memory(err);
    found->stats = stats;
    return gk_plan_stats(plan, found->show_tensor, cli_progress(), stats, err);
}

static gk_status examine(const cli_args *args, gk_plan *plan, cli_inspection *found, gk_error *err) {
    *found = (cli_inspection){
        .plan = plan,
        .architecture =
            plan->origin.family ? gk_cstr(plan->origin.family) : gk_meta_string(&plan->meta, "general.architecture"),
        .file_type = gk_file_type_name((uint32_t)gk_meta_int(&plan->meta, "general.file_type", -1)),
        .parameters = gk_plan_parameters(plan),
        .weight_bytes = gk_plan_tensor_bytes(plan),
    };
    GK_TRY(judge(plan, cli_int(args, "--ctx-size", -1), found, err));

    const char *keys = cli_text(args, "--keys", NULL), *tensors = cli_text(args, "--tensors", NULL);
    bool all = !keys && !tensors && !cli_has(args, "--summary");
    GK_TRY(select_names(plan, keys, all, plan->meta.count, key_at, &found->show_key, err));
    GK_TRY(select_names(plan, tensors, all, plan->tensor_count, tensor_name_at, &found->show_tensor, err));
    if (cli_has(args, "--stats"))
        GK_TRY(measure_tensors(plan, found, err));
    return gk_arena_check(&plan->arena, err);
}

static int run(const cli_args *args) {
    enum { VALUE_WIDTH = 48 };
    gk_plan *plan = NULL;
    gk_error err;
    if (open_as_stored(cli_operand(args, 0), &plan, &err) != GK_OK) {
        gk_plan_free(plan);
        return cli_fail(&err);
    }
    cli_print_notes(plan);
    cli_inspection found;
    int status;
    if (cli_has(args, "--get"))
        status = print_one_value(plan, cli_text(args, "--get", ""), cli_has(args, "--json"));
    else if (examine(args, plan, &found, &err) != GK_OK)
        status = cli_fail(&err);
    else if (cli_has(args, "--json"))
        status = cli_inspect_print_json(&found);
    else
        status = cli_inspect_print_text(&found, cli_has(args, "--full") ? 0 : VALUE_WIDTH);
    gk_plan_free(plan);
    return status;
}

static const cli_option options[] = {
    {"--json", CLI_FLAG, NULL, "print one object, with every value in full"},
    {"--get", CLI_TEXT, "KEY", "print just this value, raw; an array gives a line for each item"},
    {"--keys", CLI_TEXT, "REGEX", "list only the keys that match"},
    {"--tensors", CLI_TEXT, "REGEX", "list only the tensors that match"},
    {"--summary", CLI_FLAG, NULL, "list neither keys nor tensors"},
    {"--full", CLI_FLAG, NULL, "do not shorten long values"},
    {"--stats", CLI_FLAG, NULL, "read the weights, and show each tensor's range, mean and NaN count"},
    {"-c --ctx-size", CLI_INT, "N", "estimate memory for this context; 0 for the trained one", 0, 1 << 26},
    {0},
};

const cli_command cli_inspect = {
    .name = "inspect",
    .operands = "FILE",
    .summary = "show a model file's format, metadata and tensors",
    .details =
        "FILE is a GGUF file or any older one. For a URL or hf:ORG/REPO/FILE.gguf, only the header is fetched.\n\n"
        "  ggkit inspect model.gguf --get general.architecture\n"
        "  ggkit inspect model.gguf --tensors 'blk\\.0\\.' --stats",
    .options = {options},
    .min_operands = 1,
    .max_operands = 1,
    .run = run,
};
