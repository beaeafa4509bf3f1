/* Each chunk is one sequence: an opening, what the model makes of it, and after an end token another opening. Several
 * chunks are written at once, each in a lane with a context of its own, so that they share each pass over the weights.
 */
#include "calibrate/compose.h"

#include <stdlib.h>

#include "base/random.h"
#include "base/system.h"
#include "calibrate/prompts.h"
#include "text/tokenizer.h"

enum { DEFAULT_CHUNKS = 32, MOST_CHUNKS = 1 << 14, MOST_LANES = 32 };

typedef struct lane {
    gk_context *context;
    gk_sampler *sampler;
    gk_token *tokens; /* Its chunk, or NULL once none is left. */
    int chunk, pieces;
    int written, evaluated;
} lane;

typedef struct composer {
    const gk_model *model;
    gk_corpus *corpus;
    uint64_t seed;
    bool chats; /* The model has a template, and it has not failed. */
    lane lanes[MOST_LANES];
    int lane_count, next_chunk;
    uint64_t written;
} composer;

gk_status gk_compose_prepare(const gk_context *context, const char *name, int chunks, gk_corpus *out, gk_error *err) {
    const gk_model *model = gk_context_model(context);
    *out = (gk_corpus){
        .path = name, .chunk_size = gk_context_length(context), .chunk_count = chunks > 0 ? chunks : DEFAULT_CHUNKS};
    if (model->hparams.arch->encoder)
        return gk_fail(err, GK_ERR_UNSUPPORTED, "%s: %s is an encoder, which cannot write; calibrate it on a text",
                       model->plan->path, model->hparams.arch->name);
    if (chunks > MOST_CHUNKS)
        return gk_fail(err, GK_ERR_ARGUMENT, "a model writes at most %d chunks for itself; ask for fewer", MOST_CHUNKS);
    out->tokens = calloc((size_t)out->chunk_count * (size_t)out->chunk_size, sizeof *out->tokens);
    return out->tokens ? GK_OK : gk_fail_memory(err);
}

/* ---- Openings */

/* Leaves *tokens NULL if the template is of no use: it fails, or leaves less than half of a chunk for the reply. */
static gk_status ask_through_template(composer *c, const char *question, gk_token **tokens, size_t *count,
                                      gk_error *err) {
    gk_error cause;
    gk_message message = {.role = "user", .content = gk_cstr(question)};
    gk_status status = gk_chat_tokenize(c->model->tokenizer, NULL, &message, 1, tokens, count, &cause);
    if (status == GK_ERR_MEMORY)
        return gk_fail_memory(err);
    if (status != GK_OK) {
        gk_plan_note(c->model->plan, "the chat template of %s fails, so the model is asked questions in plain text",
                     c->model->plan->path);
        c->chats = false;
        *tokens = NULL;
    } else if (*count > (size_t)c->corpus->chunk_size / 2) {
        free(*tokens);
        *tokens = NULL;
    }
    return GK_OK;
}

static gk_status tokenize_prompt(composer *c, gk_prompt prompt, gk_token **tokens, size_t *count, gk_error *err) {
    if (prompt.is_question && c->chats)
        GK_TRY(ask_through_template(c, prompt.text, tokens, count, err));
    if (*tokens)
        return GK_OK;
    gk_buf text = {0};
    gk_buf_printf(&text, prompt.is_question ? "Question: %s\n\nAnswer:" : "%s", prompt.text);
    gk_status status = text.failed ? gk_fail_memory(err)
                                   : gk_tokenize(c->model->tokenizer, text.data, text.len, 0, tokens, count, err);
    gk_buf_free(&text);
    return status;
}

static void append(composer *c, lane *l, gk_token token) {
    if (l->written == c->corpus->chunk_size)
        return;
    l->tokens[l->written++] = token;
    c->written++;
}

static gk_status open_piece(composer *c, lane *l, gk_error *err) {
    gk_token *tokens = NULL, start = gk_tokenizer_added_bos(c->model->tokenizer);
    size_t count = 0;
    GK_TRY(tokenize_prompt(c, gk_prompt_for(c->seed, l->chunk, l->pieces++), &tokens, &count, err));
    if (start >= 0 && (count == 0 || tokens[0] != start))
        append(c, l, start);
    for (size_t i = 0; i < count; i++)
        append(c, l, tokens[i]);
    free(tokens);
    if (l->written == 0) /* The vocabulary has none of the opening's letters. */
        append(c, l, (gk_token)((uint32_t)l->chunk % c->model->hparams.vocab));
    return GK_OK;
}

/* ---- Lanes */

/* The model's own distribution, less only its far tail. Anything narrower makes text with fewer kinds of tokens than
 * real text has, and small models then repeat themselves. */
static gk_status make_sampler(const composer *c, lane *l, gk_error *err) {
    uint64_t state = c->seed * MOST_CHUNKS + (uint64_t)l->chunk;
    gk_sampler_options options = gk_sampler_defaults();
    options.seed = (uint64_t)gk_random(&state) << 32;
    options.temperature = 1;
    options.top_k = 0;
    options.top_p = 1;
    options.min_p = 0.001f;
    gk_sampler_free(l->sampler);
    return gk_sampler_create((int)c->model->hparams.vocab, &options, &l->sampler, err);
}

/* Leaves the lane with a chunk that has room, or with none. An opening alone may fill a short chunk. */
static gk_status keep_busy(composer *c, lane *l, gk_error *err) {
    while (!l->tokens || l->written == c->corpus->chunk_size) {
        *l = (lane){.context = l->context, .sampler = l->sampler};
        if (c->next_chunk == c->corpus->chunk_count)
            return GK_OK;
        l->chunk = c->next_chunk++;
        l->tokens = c->corpus->tokens + (size_t)l->chunk * (size_t)c->corpus->chunk_size;
        gk_context_truncate(l->context, 0);
        GK_TRY(make_sampler(c, l, err));
        GK_TRY(open_piece(c, l, err));
    }
    return GK_OK;
}

/* Adds a token to every chunk under way. */
static gk_status advance(composer *c, gk_error *err) {
    gk_sequence sequences[MOST_LANES];
    lane *busy[MOST_LANES];
    size_t count = 0;
    for (lane *l = c->lanes; l < c->lanes + c->lane_count; l++) {
        GK_TRY(keep_busy(c, l, err));
        if (!l->tokens)
            continue;
        busy[count] = l;
        sequences[count++] = (gk_sequence){
            .context = l->context, .tokens = l->tokens + l->evaluated, .count = (size_t)(l->written - l->evaluated)};
        l->evaluated = l->written;
    }
    GK_TRY(gk_context_eval_many(sequences, count, err));
    for (size_t i = 0; i < count; i++) {
        gk_token token = gk_sample(busy[i]->sampler, sequences[i].logits, NULL, 0);
        append(c, busy[i], token);
        if (gk_token_is_end(c->model->tokenizer, token))
            GK_TRY(open_piece(c, busy[i], err));
    }
    return GK_OK;
}

/* The first lane has the caller's context. The others may take a gigabyte, or half of what the weights do. */
static gk_status add_lanes(composer *c, gk_context *context, gk_error *err) {
    const gk_model *model = c->model;
    c->lanes[c->lane_count++].context = context;
    if (!gk_model_shares_batches(model))
        return GK_OK;
    gk_context_options options = {
        .length = c->corpus->chunk_size, .batch = MOST_LANES, .threads = gk_context_capacity(context)->threads};
    gk_capacity capacity;
    GK_TRY(gk_model_capacity(model, &options, &capacity, err));
    uint64_t each = gk_model_needs(model, gk_model_target(model), &capacity) - model->pinned_bytes;
    uint64_t room = GK_MIN(GK_MAX(gk_plan_tensor_bytes(model->plan) / 2, 1u << 30), gk_usable_memory() / 4);
    while (c->lane_count < GK_MIN(MOST_LANES, c->corpus->chunk_count) && (uint64_t)c->lane_count * each <= room)
        GK_TRY(gk_context_create(model, &options, &c->lanes[c->lane_count++].context, err));
    return GK_OK;
}

gk_status gk_compose(gk_context *context, uint64_t seed, const gk_progress *progress, gk_corpus *corpus,
                     gk_error *err) {
    const gk_model *model = gk_context_model(context);
    composer c = {
        .model = model, .corpus = corpus, .seed = seed, .chats = model->tokenizer->vocab.chat_template.len > 0};
    uint64_t total = (uint64_t)corpus->chunk_count * (uint64_t)corpus->chunk_size;
    gk_status status = add_lanes(&c, context, err);
    while (status == GK_OK && c.written < total) {
        status = gk_progress_report(progress, "writing a text", c.written, total, err);
        if (status == GK_OK)
            status = advance(&c, err);
    }
    for (int i = 0; i < c.lane_count; i++) {
        gk_sampler_free(c.lanes[i].sampler);
        if (i > 0)
            gk_context_free(c.lanes[i].context);
    }
    return status;
}
