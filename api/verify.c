/* Everything about a GGUF file that can be checked without running it. */
#include <inttypes.h>

#include "format/edit.h"
#include "format/gguf.h"
#include "format/hashes.h"
#include "format/limits.h"
#include "format/scan.h"
#include "format/values.h"
#include "ggkit_tools.h"
#include "migrate/staleness.h"
#include "model/vocab.h"
#include "runtime/model.h"

typedef struct {
    gk_plan *plan;
    gk_finding **end;
    gk_finding spare; /* Written to in place of one that there is no memory for. */
    bool out_of_memory;
    gk_staleness staleness;
} verifier;

static gk_finding *add_finding(verifier *v, const char *check, gk_verdict verdict, gk_str text) {
    gk_finding *finding = GK_NEW(&v->plan->arena, gk_finding, 1);
    if (!finding)
        return &v->spare;
    *finding = (gk_finding){.check = check, .verdict = verdict, .tensor = gk_cstr(""), .text = text};
    *v->end = finding;
    v->end = &finding->next;
    return finding;
}

#define report(v, check, verdict, ...) add_finding(v, check, verdict, gk_arena_printf(&(v)->plan->arena, __VA_ARGS__))

/* What ggkit merely does not run is no fault of the file. Returns whether it is one. */
static bool report_error(verifier *v, const char *check, const gk_error *err) {
    bool fault = err->status != GK_ERR_UNSUPPORTED;
    v->out_of_memory |= err->status == GK_ERR_MEMORY;
    report(v, check, fault ? GK_VERDICT_FAILED : GK_VERDICT_SKIPPED, "%s", gk_error_cause(err, v->plan->path));
    return fault;
}

/* Returns whether the file is stale. */
static bool check_structure(verifier *v) {
    const gk_plan *plan = v->plan;
    gk_staleness stale;
    v->out_of_memory |= gk_find_staleness(v->plan, &stale, NULL) != GK_OK;
    v->staleness = stale;
    if (stale.refusal)
        report(v, "structure", GK_VERDICT_WARNING, "an upgrade refuses it: %s", stale.refusal);
    else if (stale.why_stale)
        report(v, "structure", GK_VERDICT_WARNING, "not canonical: %s; upgrade it first", stale.why_stale);
    else
        report(v, "structure", GK_VERDICT_OK, "canonical GGUF v3, %zu keys, %zu tensors", plan->meta.count,
               plan->tensor_count);

    if (plan->origin.tail_bytes)
        report(v, "structure", GK_VERDICT_WARNING,
               "%" PRIu64 " bytes follow the last tensor; if a resumed download left them, get the file again",
               plan->origin.tail_bytes);
    return stale.why_stale || stale.refusal;
}

/* Returns whether the file is at fault. */
static bool check_model(verifier *v) {
    gk_hparams hparams;
    gk_error err;
    if (v->plan->tensor_count == 0)
        report(v, "model", GK_VERDICT_SKIPPED, "it has no tensors");
    else if (gk_check_weights_run(v->plan, &hparams, &err) != GK_OK)
        return report_error(v, "model", &err);
    else
        report(v, "model", GK_VERDICT_OK, "the keys and shapes are those of a %s", hparams.arch->name);
    return false;
}

static void warn_of_tokenizer_keys(verifier *v, const gk_vocab *vocab) {
    const gk_meta *meta = &v->plan->meta;
    if (vocab->kind == GK_VOCAB_BPE && vocab->pre.len == 0)
        report(v, "tokenizer", GK_VERDICT_WARNING,
               "with no tokenizer.ggml.pre some text may split wrongly; try an upgrade");
    for (size_t i = 0; i < meta->count; i++) {
        int64_t id;
        gk_str key = meta->entries[i].key;
        if (gk_str_starts(key, "tokenizer.ggml.") && gk_str_ends(key, "_token_id") &&
            gk_value_int(&meta->entries[i].value, &id) && (id < 0 || id >= (int64_t)vocab->count))
            report(v, "tokenizer", GK_VERDICT_WARNING, "%.*s is %" PRId64 ", which is no token; correct that value",
                   GK_STR_ARG(key), id);
    }
}

/* Returns whether the file is at fault. */
static bool check_tokenizer(verifier *v) {
    if (!gk_meta_get(&v->plan->meta, "tokenizer.ggml.model") && !gk_meta_get(&v->plan->meta, "tokenizer.ggml.tokens")) {
        report(v, "tokenizer", GK_VERDICT_SKIPPED, "it has none");
        return false;
    }
    for (size_t i = 0; i < v->staleness.vocab_fault_count; i++)
        report(v, "tokenizer", GK_VERDICT_WARNING, "%s", v->staleness.vocab_faults[i]);
    gk_vocab vocab;
    gk_error err;
    if (gk_vocab_read(v->plan, &vocab, &err) != GK_OK || gk_vocab_check_unique(&vocab, v->plan->path, &err) != GK_OK ||
        gk_check_tokenizer_runs(v->plan, &err) != GK_OK)
        return report_error(v, "tokenizer", &err);
    report(v, "tokenizer", GK_VERDICT_OK, "%zu distinct tokens", vocab.count);
    warn_of_tokenizer_keys(v, &vocab);
    return false;
}

/* A download that reserved its space and then stopped leaves zeros. But an untrained adapter has them too, and so do
 * the rows of unused tokens; and a hash that matches shows that they were there when ggkit wrote the file. */
static bool check_zeros(verifier *v, const gk_tensor *tensor, const gk_scanned *scanned, bool vouched) {
    int64_t rows = gk_tensor_rows(tensor), zeros = scanned->zero_rows;
    gk_str kind = gk_meta_string(&v->plan->meta, "general.type");
    bool by_token = !gk_is_in_layer(tensor), is_model = !gk_str_is(kind, "adapter");
    if (zeros == 0 || rows == 1 || gk_str_is(kind, "imatrix") || zeros < rows / (by_token ? 4 : 16))
        return false;
    gk_verdict verdict = zeros == rows && is_model && !vouched ? GK_VERDICT_FAILED : GK_VERDICT_WARNING;
    gk_str extent =
        zeros == rows
            ? gk_cstr("is all zeros")
            : gk_arena_printf(&v->plan->arena, "has only zeros in %" PRId64 " of its %" PRId64 " rows", zeros, rows);
    report(v, "values", verdict,
           "tensor %.*s %s; unless it was made so, the file is damaged or was not wholly downloaded",
           GK_STR_ARG(tensor->name), extent.ptr)
        ->tensor = tensor->name;
    return verdict == GK_VERDICT_FAILED;
}

static void check_values(verifier *v, const gk_scanned *scanned) {
    const gk_plan *plan = v->plan;
    size_t checked = 0, bad = 0;
    const uint64_t *stored;
    gk_stored_hashes(plan, &stored);
    for (size_t i = 0; i < plan->tensor_count && !plan->origin.big_endian; i++) {
        checked += gk_type_shows_values(plan->tensors[i].type);
        bad += check_zeros(v, &plan->tensors[i], &scanned[i], stored && stored[i] == scanned[i].hash);
        bad += scanned[i].bad_row >= 0;
        if (scanned[i].bad_row >= 0)
            report(v, "values", GK_VERDICT_FAILED, "tensor %.*s has a NaN or an infinity in row %" PRId64,
                   GK_STR_ARG(plan->tensors[i].name), scanned[i].bad_row)
                ->tensor = plan->tensors[i].name;
    }
    if (bad == 0 && (checked > 0 || plan->tensor_count == 0))
        report(v, "values", GK_VERDICT_OK, "%zu tensors are finite", checked);
    if (checked < plan->tensor_count)
        report(v, "values", GK_VERDICT_SKIPPED, "%zu tensors are in a form that ggkit does not decode",
               plan->tensor_count - checked);
}

static void check_hashes(verifier *v, const gk_scanned *scanned) {
    const gk_plan *plan = v->plan;
    const uint64_t *stored;
    gk_hash_state state = gk_stored_hashes(plan, &stored);
    if (state == GK_HASHES_ABSENT)
        report(v, "hashes", GK_VERDICT_SKIPPED, "it stores none, so changed weights cannot be seen");
    if (state == GK_HASHES_STALE)
        report(v, "hashes", GK_VERDICT_WARNING,
               "stale: another tool changed the tensors and kept the old hashes, so they say nothing either way");

    size_t matching = 0;
    for (size_t i = 0; stored && i < plan->tensor_count; i++)
        if (stored[i] == scanned[i].hash)
            matching++;
        else
            report(v, "hashes", GK_VERDICT_FAILED, "tensor %.*s is damaged: it does not match its stored hash",
                   GK_STR_ARG(plan->tensors[i].name))
                ->tensor = plan->tensors[i].name;
    if (stored && matching == plan->tensor_count)
        report(v, "hashes", GK_VERDICT_OK, "all %zu tensors match", matching);
    if (plan->origin.metadata_drift)
        report(v, "hashes", GK_VERDICT_WARNING,
               "the metadata has changed since ggkit wrote it: by another tool, or else by damage");
}

/* Why llama.cpp's reader (as of b9222) refuses the container, or NULL. */
static const char *llama_cpp_objection(const gk_plan *plan) {
    enum { LAST_KNOWN_TYPE = 41 };
    const gk_value *alignment = gk_meta_get(&plan->meta, "general.alignment");
    if (plan->origin.version == 1)
        return "it is GGUF version 1";
    if (plan->origin.big_endian)
        return "it is big-endian";
    if (alignment && (alignment->type != GK_U32 || (alignment->u & (alignment->u - 1))))
        return "general.alignment is not a power of two in a u32";
    if (!plan->origin.packed)
        return "its tensors are out of order or have gaps between them";
    for (size_t i = 0; i < plan->meta.count; i++)
        if (plan->meta.entries[i].value.type == GK_ARRAY && plan->meta.entries[i].value.array.type == GK_ARRAY)
            return "it has an array of arrays";
    for (size_t i = 0; i < plan->tensor_count; i++) {
        const gk_tensor *tensor = &plan->tensors[i];
        if (tensor->name.len > GK_MAX_TENSOR_NAME)
            return "a tensor's name is over 63 bytes";
        if (tensor->type->retired || tensor->type->id > LAST_KNOWN_TYPE)
            return "it has tensors of a retired or newer type";
        if (gk_tensor_rows(tensor) == 0)
            return "a tensor has no rows";
    }
    return NULL;
}

static void check_llama_cpp(verifier *v, bool model_is_faulty, bool stale) {
    const char *objection = llama_cpp_objection(v->plan);
    if (objection)
        report(v, "llama.cpp", GK_VERDICT_FAILED, "its reader refuses this file: %s", objection);
    else if (model_is_faulty)
        report(v, "llama.cpp", GK_VERDICT_WARNING, "its reader accepts the container, but not the faults above");
    else if (v->plan->origin.alignment < GK_GGUF_ALIGNMENT)
        report(v, "llama.cpp", GK_VERDICT_WARNING,
               "its reader accepts this file, but may abort on so low an alignment");
    else if (stale && !gk_gguf_why_stale(v->plan))
        report(v, "llama.cpp", GK_VERDICT_WARNING,
               "its reader accepts the container, but so stale a model may not load");
    else
        report(v, "llama.cpp", GK_VERDICT_OK, "its reader accepts this file");
}

gk_status gk_file_verify(gk_file *plan, int threads, const gk_progress *progress, const gk_finding **findings,
                         gk_error *err) {
    GK_TRY(gk_require_own_tensors(plan, err));
    gk_scanned *scanned = GK_NEW(&plan->arena, gk_scanned, plan->tensor_count);
    if (!scanned)
        return gk_fail_memory(err);
    GK_TRY(gk_scan(plan, threads, progress ? *progress : (gk_progress){0}, scanned, err));

    gk_finding *first = NULL;
    verifier v = {.plan = plan, .end = &first};
    bool stale = check_structure(&v);
    bool faulty = check_model(&v);
    faulty |= check_tokenizer(&v);
    check_values(&v, scanned);
    check_hashes(&v, scanned);
    check_llama_cpp(&v, faulty, stale);
    *findings = first;
    return v.out_of_memory ? gk_fail_memory(err) : gk_arena_check(&plan->arena, err);
}
