/* A checkpoint's tokenizer files. One of them gives the vocabulary, and the others add to it and name its tokens. */
#ifndef GK_CONVERT_TOKENIZER_H
#define GK_CONVERT_TOKENIZER_H

#include "convert/json.h"
#include "model/vocab.h"

typedef struct gk_tokenizer_request {
    size_t rows;            /* Of the embedding; 0 if unknown. */
    const char *pre;        /* The user's choice of pre-tokenizer. May be NULL, as may the next. */
    const char *family_pre; /* The one that is usual for the model's family. */
    const char *model_type; /* NULL for that of the config.json beside the tokenizer. */
} gk_tokenizer_request;

/* `path` is a folder, or the file in it that holds the vocabulary. The plan owns the result. */
gk_status gk_tokenizer_files_read(gk_plan *plan, const char *path, const gk_tokenizer_request *request, gk_vocab *out,
                                  gk_error *err);

/* ---- Between the readers */

/* When scores are derived from merges, what no merge makes scores below all that one does. */
#define GK_SCORE_UNMERGED (-1e9f)

typedef struct gk_draft_token {
    gk_str text;
    float score;
    int32_t type; /* 0 while the id has no token. */
    uint8_t sets; /* Bit i says that it is in gk_vocab's set i. */
} gk_draft_token;

/* A vocabulary being put together. Text in it must last as long as the plan. */
typedef struct gk_draft {
    gk_plan *plan;
    gk_arena scratch;
    const gk_tokenizer_request *request;
    const char *folder, *path; /* `path` is the file that the vocabulary comes from. */
    gk_vocab vocab;            /* All but the tokens and merges. */
    gk_buf tokens, merges;     /* Arrays of gk_draft_token and of gk_str. */
    gk_buf joined;             /* The token that a merge makes. */
    gk_strmap ids;
    json_object *config; /* The model's config.json; may be NULL. */
    gk_str model_type;
    bool tiktoken;     /* The vocabulary is from such a file. */
    bool has_scores;   /* They are from a SentencePiece file, though `path` is the tokenizer.json beside it. */
    gk_buf other_keys; /* Array of gk_entry. */
    int ignore_merges; /* As tokenizer.json has it; -1 without that file. */
} gk_draft;

size_t gk_draft_count(const gk_draft *draft);
gk_draft_token *gk_draft_token_at(const gk_draft *draft, int64_t id); /* NULL if the id has no token. */

/* Gives `id` a copy of the token, in place of any that it had. */
gk_status gk_draft_put(gk_draft *draft, int64_t id, gk_draft_token token, gk_error *err);
void gk_draft_merge(gk_draft *draft, gk_str left, gk_str right);

/* Adds a key that gk_vocab has no field for. Both arguments must last as long as the plan. */
void gk_draft_key(gk_draft *draft, const char *key, gk_value value);

/* Each reads draft->path. */
gk_status gk_draft_sentencepiece(gk_draft *draft, const gk_source *source, gk_error *err);
gk_status gk_draft_tiktoken(gk_draft *draft, gk_error *err);
gk_status gk_draft_tokenizer_json(gk_draft *draft, json_object *root, gk_error *err);
gk_status gk_draft_vocab_json(gk_draft *draft, json_object *root, gk_error *err);
gk_status gk_draft_vocab_txt(gk_draft *draft, gk_error *err);
gk_status gk_draft_wordpiece_json(gk_draft *draft, json_object *root, gk_error *err);

/* The tokens of an object of ids. */
gk_status gk_draft_ids(gk_draft *draft, json_object *ids, gk_error *err);

/* Gemma 4's tokenizer.json looks like any that was made from SentencePiece, but GGUF keeps its merges. */
static inline bool gk_draft_is_gemma4(const gk_draft *draft) {
    return gk_str_starts(draft->model_type, "gemma4");
}

/* Applies the settings of BERT's normalizer that the object has. */
void gk_draft_bert_normalizer(gk_draft *draft, json_object *root);

/* An ordinary token of WordPiece as GGUF has it. */
gk_str gk_wordpiece_spelling(gk_arena *arena, gk_str text);

/* Llama 3's control tokens, which its tiktoken file leaves to the code that reads it. */
gk_status gk_draft_llama3_controls(gk_draft *draft, gk_error *err);

/* Of a tokenizer.json: whether it is byte-level BPE; and its normalizer and pre-tokenizer, applied to the draft. */
bool gk_pipeline_is_byte_level(json_object *root);
gk_status gk_draft_pipeline(gk_draft *draft, json_object *root, gk_error *err);

/* The chat templates, from the files that hold only them and from tokenizer_config.json, which may be NULL. */
gk_status gk_draft_templates(gk_draft *draft, json_object *settings, gk_error *err);

/* Added tokens, special ids, flags and the chat templates. `tokenizer_json` may be NULL. */
gk_status gk_draft_settings(gk_draft *draft, json_object *tokenizer_json, gk_error *err);

#endif
