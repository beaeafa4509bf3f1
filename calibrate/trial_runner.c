/* The runtime needs its weights in memory. Those that are computed (joined, repacked or reordered) go to a file that
 * never gets a name and are mapped from there, so a model of any size is tried in little memory. */
#include "calibrate/trial_runner.h"

#include <math.h>
#include <stdlib.h>

#include "format/gguf.h"
#include "model/rows.h"
#include "runtime/context.h"

enum { BATCH = 64, SLICE = 16 };

struct gk_trial_runner {
    gk_arena arena;
    const gk_migration *migration;
    gk_plan *plans[2]; /* With the K rows as stored, and unscrambled. Every tensor is mapped. */
    gk_hparams hparams;
    gk_token *tokens[GK_TRIAL_PASSAGES];
    size_t token_counts[GK_TRIAL_PASSAGES];
    float *logits;
};

static bool runs_in_place(const gk_tensor *tensor) {
    return !tensor->read && tensor->source && tensor->offset % GK_GGUF_ALIGNMENT == 0;
}

static gk_status map_computed_tensors(gk_trial_runner *r, gk_plan *plan, gk_error *err) {
    gk_plan computed = {.path = plan->path, .tensors = GK_NEW(&r->arena, gk_tensor, plan->tensor_count)};
    uint64_t *offsets = GK_NEW(&r->arena, uint64_t, plan->tensor_count + 1);
    GK_TRY(gk_arena_check(&r->arena, err));
    for (const gk_tensor *tensor = plan->tensors; tensor < plan->tensors + plan->tensor_count; tensor++)
        if (!runs_in_place(tensor)) {
            size_t i = computed.tensor_count++;
            computed.tensors[i] = *tensor;
            offsets[i + 1] = gk_align_up(offsets[i] + gk_tensor_bytes(tensor), GK_GGUF_ALIGNMENT);
        }
    if (computed.tensor_count == 0)
        return GK_OK;

    const gk_migrate_options *given = &r->migration->request.options;
    gk_writing options = {.threads = given->threads, .progress = given->progress};
    gk_outfile *file;
    const gk_source *source;
    GK_TRY(gk_outfile_scratch(&r->arena, r->migration->request.scratch_folder, offsets[computed.tensor_count], &file,
                              err));
    GK_TRY(gk_tensors_write(file, &computed, 0, computed.tensor_count, offsets, &options, NULL, err));
    GK_TRY(gk_outfile_as_source(file, &r->arena, plan->path, &source, err));
    for (gk_tensor *tensor = plan->tensors; tensor < plan->tensors + plan->tensor_count; tensor++)
        if (!runs_in_place(tensor)) {
            tensor->read = NULL;
            tensor->source = source;
            tensor->offset = *offsets++;
        }
    return GK_OK;
}

static gk_status prepare_plan(gk_trial_runner *r, bool unscrambled, gk_error *err) {
    GK_TRY(gk_plan_view(unscrambled ? r->plans[0] : r->migration->plan, &r->plans[unscrambled], err));
    gk_plan *plan = r->plans[unscrambled];
    for (gk_tensor *tensor = plan->tensors; unscrambled && tensor < plan->tensors + plan->tensor_count; tensor++)
        GK_TRY(gk_unscramble_keys(&plan->arena, tensor, &r->hparams, err));
    return map_computed_tensors(r, plan, err);
}

static gk_status start(gk_trial_runner *r, gk_error *err) {
    const gk_plan *plan = r->migration->plan;
    gk_tokenizer *tokenizer;
    GK_TRY(gk_hparams_read(plan, &r->hparams, err));
    GK_TRY(gk_tokenizer_create(plan, &tokenizer, err));
    gk_status status = GK_OK;
    for (int i = 0; status == GK_OK && i < GK_TRIAL_PASSAGES; i++)
        status = gk_tokenize(tokenizer, gk_trial_passages[i], strlen(gk_trial_passages[i]), GK_TOKENIZE_BOS,
                             &r->tokens[i], &r->token_counts[i], err);
    gk_tokenizer_free(tokenizer);
    GK_TRY(status);
    if (!(r->logits = GK_NEW(&r->arena, float, (size_t)SLICE * r->hparams.vocab)))
        return gk_fail_memory(err);
    return prepare_plan(r, false, err);
}

gk_status gk_trial_runner_create(const gk_migration *migration, gk_trial_runner **out, gk_error *err) {
    gk_trial_runner *r = malloc(sizeof *r);
    if (!r)
        return gk_fail_memory(err);
    *r = (gk_trial_runner){.migration = migration};
    gk_status status = start(r, err);
    if (status == GK_OK)
        *out = r;
    else
        gk_trial_runner_free(r);
    return status;
}

void gk_trial_runner_free(gk_trial_runner *r) {
    if (!r)
        return;
    gk_plan_free(r->plans[1]);
    gk_plan_free(r->plans[0]);
    for (int i = 0; i < GK_TRIAL_PASSAGES; i++)
        free(r->tokens[i]);
    gk_arena_free(&r->arena);
    free(r);
}

static float log_sum_exp(const float *logits, uint32_t count) {
    float most = logits[0], sum = 0;
    for (uint32_t i = 1; i < count; i++)
        most = GK_MAX(most, logits[i]);
    for (uint32_t i = 0; i < count; i++)
        sum += expf(logits[i] - most);
    return most + logf(sum);
}

static gk_status evaluate(gk_trial_runner *r, gk_context *context, const gk_token *tokens, int count, float *loss,
                          float *control, gk_error *err) {
    enum { STRIDE = 23 };
    for (int at = 0; at < count; at++) {
        if (at % BATCH == 0)
            GK_TRY(gk_context_advance(context, tokens + at, GK_MIN(BATCH, count - at), 0, NULL, err));
        if (at % SLICE == 0)
            GK_TRY(gk_context_logits(context, at % BATCH, GK_MIN(SLICE, count - at), r->logits, err));
        const float *logits = r->logits + (size_t)(at % SLICE) * r->hparams.vocab;
        float total = log_sum_exp(logits, r->hparams.vocab);
        loss[at] = total - logits[tokens[1 + at]];
        control[at] = total - logits[tokens[1 + (at + STRIDE) % count]];
    }
    return GK_OK;
}

gk_status gk_trial_runner_score(gk_trial_runner *r, const gk_candidate *candidate, int passage, int count,
                                gk_trial_score *score, gk_error *err) {
    bool unscrambled = candidate->value[GK_FACTOR_KEY_ROWS] != 0;
    if (!r->plans[unscrambled])
        GK_TRY(prepare_plan(r, unscrambled, err));
    gk_plan *plan = r->plans[unscrambled];
    if (r->migration->doubts.count[GK_FACTOR_RESIDUAL] > 1)
        gk_meta_set_bool(&plan->meta, "gptneox.use_parallel_residual", candidate->value[GK_FACTOR_RESIDUAL] == 0);

    count = GK_MIN(GK_MIN(count, (int)r->hparams.context), (int)r->token_counts[passage] - 1);
    if (count <= 0)
        return GK_OK;
    float *loss = score->loss + score->count, *control = score->control + score->count;
    score->count += count;
    gk_model_options loading = {.device = "cpu",
                                .rope_freq_base = candidate->value[GK_FACTOR_ROPE_BASE],
                                .rope_freq_scale = candidate->value[GK_FACTOR_ROPE_SCALE]};
    gk_context_options sizing = {.length = count, .batch = BATCH, .threads = r->migration->request.options.threads};
    gk_model *model;
    gk_context *context = NULL;
    GK_TRY(gk_model_load_plan(plan, &loading, &model, err));
    gk_status status = gk_context_create(model, &sizing, &context, err);
    if (status == GK_OK &&
        (status = evaluate(r, context, r->tokens[passage], count, loss, control, err)) == GK_ERR_FORMAT) {
        /* Its output is not a number, which is as bad as a prediction gets. */
        for (int i = 0; i < count; i++)
            loss[i] = control[i] = 2 * logf((float)r->hparams.vocab);
        status = GK_OK;
    }
    gk_context_free(context);
    gk_model_free(model);
    return status;
}
