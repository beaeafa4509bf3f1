/* A checkpoint as a plan: its config, then its tensors, then its tokenizer, each checked against the one before. */
#include "convert/convert.h"

#include <stdlib.h>
#include <strings.h>

#include "convert/about.h"
#include "convert/cache.h"
#include "convert/config.h"
#include "convert/label.h"
#include "convert/peft.h"
#include "convert/pooling.h"
#include "convert/sampling.h"
#include "convert/tokenizer.h"
#include "convert/weights.h"
#include "format/sniff.h"

/* A file that is named instead of its folder must be part of a checkpoint. */
static gk_status check_file(gk_plan *plan, const char *file, gk_error *err) {
    const gk_source *source;
    GK_TRY(gk_plan_open_source(plan, file, &source, err));
    gk_file_kind kind = gk_sniff(source);
    if (kind != GK_KIND_SAFETENSORS && kind != GK_KIND_PYTORCH && !gk_str_ends(gk_cstr(file), ".json"))
        return gk_fail_wrong_file(err, source, "a checkpoint");
    return GK_OK;
}

static gk_status read_config(gk_plan *plan, const char *folder, const char *file, gk_config *config, gk_error *err) {
    const char *hugging_face = gk_path_join(&plan->arena, folder, "config.json");
    const char *meta = gk_path_join(&plan->arena, folder, "params.json");
    GK_TRY(gk_arena_check(&plan->arena, err));
    /* Mistral publishes both layouts in one folder, so the weights at hand say which config is theirs. */
    if (gk_path_exists(meta) && (!gk_path_exists(hugging_face) || gk_weights_are_metas(&plan->arena, folder, file)))
        return gk_config_read(plan, meta, config, err);
    if (gk_path_exists(hugging_face))
        return gk_config_read(plan, hugging_face, config, err);
    return gk_fail(err, GK_ERR_IO, "%s: it has no config.json or params.json; put the model's own beside its weights",
                   folder);
}

/* In the Hugging Face cache a folder is models--ORG--REPO/snapshots/COMMIT. */
static gk_str name_of_folder(const char *absolute) {
    const char *cache = strstr(absolute, "/models--"), *end = cache ? strstr(cache, "/snapshots/") : NULL;
    if (!end)
        return gk_cstr(gk_path_name(absolute));
    const char *start = end;
    while (start[-1] != '-' || start[-2] != '-')
        start--;
    return (gk_str){start, (size_t)(end - start)};
}

static gk_status set_name(gk_plan *plan, const char *folder, const char *name, gk_error *err) {
    char *absolute = name ? NULL : realpath(folder, NULL);
    if (!name && !absolute)
        return gk_fail_errno(err, folder, "resolve");
    gk_meta_set_string(&plan->meta, "general.name", name ? gk_cstr(name) : name_of_folder(absolute));
    free(absolute);
    return GK_OK;
}

/* llama.cpp looks up four of Phi-3's tokens in any model that is named after it, and fails to load one without them. */
static void avoid_phi3s_name(gk_plan *plan) {
    size_t found = 0;
    const gk_value *tokens = gk_meta_get(&plan->meta, "tokenizer.ggml.tokens");
    for (size_t i = 0; tokens && i < tokens->array.count; i++)
        found += gk_family_lists("<unk> <s> </s> <|endoftext|>", gk_value_item(tokens, i).s);
    gk_str name = gk_meta_string(&plan->meta, "general.name"), given = name;
    for (size_t i = 0; found < 4 && i + 3 < name.len; i++) {
        size_t digit = i + 3 + (name.ptr[i + 3] == '-');
        if (digit < name.len && name.ptr[digit] == '3' && strncasecmp(name.ptr + i, "phi", 3) == 0)
            name = gk_arena_printf(&plan->arena, "%.*s %.*s", (int)i + 3, name.ptr, (int)(name.len - digit),
                                   name.ptr + digit);
    }
    if (name.ptr == given.ptr)
        return;
    gk_plan_note(plan, "named \"%.*s\": llama.cpp cannot load a model with Phi-3's name and other tokens",
                 GK_STR_ARG(name));
    gk_meta_set_string(&plan->meta, "general.name", name);
}

/* The type that holds the most weights. */
static void set_file_type(gk_plan *plan) {
    gk_type_tally tally = {0};
    for (size_t i = 0; i < plan->tensor_count; i++)
        gk_tally_weights(&tally, plan->tensors[i].type, gk_tensor_elements(&plan->tensors[i]));
    gk_meta_set_u32(&plan->meta, "general.file_type", (uint32_t)gk_file_type_of(gk_type_by_id(tally.commonest)));
    gk_meta_set_u32(&plan->meta, "general.quantization_version", 2);
}

static gk_status read_weights(gk_plan *plan, const char *folder, const char *file, gk_config *config, gk_error *err) {
    gk_weight_shards shards;
    GK_TRY(gk_weights_read(plan, folder, file, config->family == &gk_meta_family, &shards, err));
    if (!gk_weights_named(gk_path_is_folder(plan->path) ? NULL : plan->path) &&
        gk_path_exists(gk_path_join(&plan->arena, folder, GK_PEFT_CONFIG)) && shards.count)
        return gk_fail(err, GK_ERR_UNSUPPORTED,
                       "%s: it also holds a PEFT adapter, which transformers would apply; convert the adapter by "
                       "naming its " GK_PEFT_CONFIG ", or the weights alone by naming %s",
                       folder, shards.paths[0]);
    GK_TRY(gk_config_arrange(config, plan, &shards, err));
    set_file_type(plan);
    return GK_OK;
}

/* Each source prevails over the one before: the folder's name, the model card, the metadata file and the name given. */
static gk_status describe(gk_plan *plan, const char *folder, const gk_plan *model, const gk_convert_options *options,
                          gk_error *err) {
    GK_TRY(gk_about_from_card(plan, folder, err));
    if (options->metadata)
        GK_TRY(gk_about_from_file(plan, options->metadata, err));
    if (options->name || !gk_meta_get(&plan->meta, "general.name"))
        GK_TRY(set_name(plan, folder, options->name, err));
    gk_label_model(plan, model);
    return gk_arena_check(&plan->arena, err);
}

bool gk_convert_is_adapter(gk_arena *arena, const char *path) {
    const char *folder = gk_peft_folder(arena, path);
    return folder &&
           (folder != path || (!gk_weights_find(arena, folder) && !gk_weights_are_metas(arena, folder, NULL)));
}

gk_status gk_convert_refuse_adapter(gk_arena *arena, const char *path, gk_error *err) {
    if (!gk_convert_is_adapter(arena, path))
        return gk_arena_check(arena, err);
    return gk_fail(err, GK_ERR_UNSUPPORTED, "%s: it is a PEFT adapter, not a model; load its base with this adapter",
                   path);
}

static gk_status build(gk_plan *plan, const gk_convert_options *options, gk_error *err) {
    const char *file = gk_path_is_folder(plan->path) ? NULL : plan->path;
    const char *folder = file ? gk_path_folder(&plan->arena, file) : plan->path;
    if (file)
        GK_TRY(check_file(plan, file, err));
    plan->origin.container = "checkpoint";
    const char *configured = NULL;
    if (!gk_weights_named(file))
        GK_TRY(gk_weights_configured(plan, folder, &configured, err));
    if (configured)
        file = gk_path_join(&plan->arena, folder, configured);

    gk_weight_shards shards;
    if (options->as_stored)
        return gk_weights_read(plan, folder, file, gk_weights_are_metas(&plan->arena, folder, file), &shards, err);

    gk_config config;
    gk_hparams readable;
    if (!options->vocab_only || !gk_path_exists(gk_path_join(&plan->arena, folder, "config.json")))
        GK_TRY(gk_convert_refuse_adapter(&plan->arena, plan->path, err));
    GK_TRY(read_config(plan, folder, file, &config, err));
    GK_TRY(gk_convert_pooling(plan, folder, config.hparams.arch, err));
    GK_TRY(set_name(plan, folder, options->name, err));
    if (!options->vocab_only)
        GK_TRY(read_weights(plan, folder, file, &config, err));

    gk_tokenizer_request request = {.rows = config.hparams.vocab,
                                    .pre = options->pre_tokenizer,
                                    .family_pre = config.family->pre_tokenizer,
                                    .model_type = config.family->model_type};
    gk_vocab vocab;
    GK_TRY(gk_tokenizer_files_read(plan, folder, &request, &vocab, err));
    gk_vocab_write(&plan->meta, &vocab);
    GK_TRY(gk_convert_sampling(plan, folder, err));
    GK_TRY(describe(plan, folder, plan, options, err));
    avoid_phi3s_name(plan);
    if (config.query_factor != 1 && !config.hparams.arch->qk_norm)
        gk_meta_set_f32(&plan->meta, GK_KEY_QUERY_FACTOR, config.query_factor);
    GK_TRY(gk_arena_check(&plan->arena, err));
    return gk_hparams_read(plan, &readable, err); /* What the runtime would refuse is refused now. */
}

/* Damage to a download explains whatever else went wrong with it, so it is reported first. */
static gk_status check_downloads(gk_plan *plan, size_t first, gk_status status, gk_error *err) {
    GK_TRY(gk_cache_check_inputs(plan, first, err));
    return status;
}

gk_status gk_convert_open(const char *path, const gk_convert_options *options, gk_plan **out, gk_error *err) {
    GK_TRY(gk_plan_create(path, out, err));
    gk_status status = check_downloads(*out, 0, build(*out, options ? options : &(gk_convert_options){0}, err), err);
    if (status != GK_OK) {
        gk_plan_free(*out);
        *out = NULL;
    }
    return status;
}

static gk_status describe_adapter(gk_plan *plan, gk_plan *base, const gk_convert_options *options, gk_error *err) {
    GK_TRY(gk_plan_adopt(plan, base, err));
    const char *folder = gk_peft_folder(&plan->arena, plan->path);
    GK_TRY(folder ? describe(plan, folder, base, options, err) : gk_fail_memory(err));
    gk_about_base(plan, gk_meta_string(&base->meta, "general.name"));
    set_file_type(plan);
    bool tied = base->tensor_count && !gk_plan_find(base, gk_cstr(GK_OUTPUT_NAME));
    if (tied && (gk_plan_find(plan, gk_cstr(GK_OUTPUT_NAME ".lora_a")) ||
                 gk_plan_find(plan, gk_cstr(GK_EMBEDDING_NAME ".lora_a"))))
        gk_plan_note(plan, "it adapts the embedding or the output, which %s ties; for llama.cpp, make an untied base",
                     base->path);
    return gk_arena_check(&plan->arena, err);
}

gk_status gk_convert_adapter(const char *path, gk_plan *base, const gk_convert_options *options, gk_plan **out,
                             gk_error *err) {
    gk_status status = gk_peft_open(path, base, out, err);
    if (status != GK_OK) {
        gk_plan_free(base);
        return status;
    }
    status = describe_adapter(*out, base, options, err);
    if (status != GK_OK)
        gk_plan_free(*out);
    return status;
}

gk_status gk_convert_cast_adapter(gk_plan *adapter, gk_type_id type, gk_error *err) {
    if (gk_type_by_id(type)->block_len > 1)
        return gk_fail(err, GK_ERR_ARGUMENT, "%s: an adapter's rows are too short to quantize; choose F32, F16 or BF16",
                       adapter->path);
    for (size_t i = 0; i < adapter->tensor_count; i++)
        GK_TRY(gk_tensor_cast(&adapter->arena, &adapter->tensors[i], type, err));
    set_file_type(adapter);
    return GK_OK;
}

gk_status gk_convert_vocab(gk_plan *plan, const char *path, size_t rows, gk_vocab *out, gk_error *err) {
    size_t first = plan->input_count;
    gk_status status = gk_tokenizer_files_read(plan, path, &(gk_tokenizer_request){.rows = rows}, out, err);
    return check_downloads(plan, first, status, err);
}
