/* ggkit verify */
#include "cli/cli.h"

static const char *const verdict_names[] = {"ok", "skipped", "warning", "failed"};

static bool all_pass(const gk_finding *findings) {
    while (findings && findings->verdict != GK_VERDICT_FAILED)
        findings = findings->next;
    return !findings;
}

static void print_findings(const char *path, const gk_finding *findings) {
    cli_progress_clear();
    printf("%s: %s\n", cli_escaped(path).text, all_pass(findings) ? "OK" : "FAILED");
    for (const gk_finding *finding = findings; finding; finding = finding->next)
        printf("  %-10s %-8s %s\n", finding->check, verdict_names[finding->verdict],
               cli_escaped(cli_advise(finding->text.ptr).text).text);
}

static void add_findings(json_object *files, const char *path, const gk_finding *findings) {
    json_object *file = gk_json_put_object(files, NULL);
    gk_json_put_text(file, "file", path);
    gk_json_put_bool(file, "ok", all_pass(findings));
    json_object *list = gk_json_put_array(file, "findings");
    for (const gk_finding *finding = findings; finding; finding = finding->next) {
        json_object *entry = gk_json_put_object(list, NULL);
        gk_json_put_text(entry, "check", finding->check);
        gk_json_put_text(entry, "verdict", verdict_names[finding->verdict]);
        gk_json_put_text(entry, "text", cli_advise(finding->text.ptr).text);
        if (finding->tensor.len)
            gk_json_put_str(entry, "tensor", finding->tensor);
    }
}

static bool verify_file(const cli_args *args, const char *path, json_object *files) {
    gk_plan *plan = NULL;
    const gk_finding *findings = NULL;
    gk_finding unreadable = {.check = "structure", .verdict = GK_VERDICT_FAILED};
    gk_error err;
    if (cli_open(args, path, GK_FORM_GGUF, &plan, &err) != GK_OK ||
        gk_file_verify(plan, (int)cli_int(args, "--threads", 0), (gk_progress[]){cli_progress()}, &findings, &err) !=
            GK_OK) {
        cli_fail(&err);
        unreadable.text = gk_cstr(err.message);
        findings = &unreadable;
    }
    if (cli_has(args, "--json"))
        add_findings(files, path, findings);
    else if (findings != &unreadable)
        print_findings(path, findings);
    bool passed = all_pass(findings);
    gk_plan_free(plan);
    return passed;
}

static int run(const cli_args *args) {
    json_object *files = cli_has(args, "--json") ? json_object_new_array() : NULL;
    bool passed = true;
    const char *path;
    for (int i = 0; (path = cli_operand(args, i)); i++)
        passed = !cli_interrupted() && verify_file(args, path, files) && passed;
    if (cli_has(args, "--json") && cli_json_print(files) != CLI_OK)
        return CLI_FAILED;
    return passed ? CLI_OK : CLI_FAILED;
}

static const cli_option options[] = {
    {"--json", CLI_FLAG, NULL, "print a list with one object for each file"},
    CLI_THREADS_OPTION,
    {0},
};

const cli_command cli_verify = {
    .name = "verify",
    .operands = "FILE...",
    .summary = "check GGUF files for damage and mistakes",
    .details = "Checks the structure, the architecture's keys and shapes, the tokenizer, that weights are finite,\n"
               "the hashes that ggkit stores, and whether llama.cpp's reader would accept the file.\n"
               "Exits with 1 if any check fails; warnings and skipped checks do not count.\n"
               "FILE may also be hf:ORG/REPO[:TAG] or ollama:NAME[:TAG].",
    .options = {options},
    .min_operands = 1,
    .max_operands = -1,
    .run = run,
};
