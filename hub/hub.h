/* Models by name. This folder has the only outgoing network; it is part of the program, and not of the library. */
#ifndef GK_HUB_HUB_H
#define GK_HUB_HUB_H

#include "convert/convert.h"

/* Any callback may be NULL. */
typedef struct gk_hub_options {
    void (*note)(void *user, const char *text);
    bool (*cancelled)(void *user); /* Asked during waits and requests. */
    void *user;
    gk_progress progress;
    int threads;  /* For converting. */
    bool dry_run; /* What serves without a network stays as it is. */
} gk_hub_options;

/* What the caller can open, which decides what becomes of a checkpoint. */
typedef enum gk_need {
    GK_NEED_ANY,       /* It stays a folder. */
    GK_NEED_TOKENIZER, /* The same, and its weights are not fetched. */
    GK_NEED_GGUF,      /* One on the hub is converted into the cache. */
    GK_NEED_RUNNABLE,  /* So is a local one. */
    GK_NEED_VOCAB,     /* The same, without its weights. */
} gk_need;

/* The path of the model that a user calls `name`: a path, hf:ORG/REPO[:TAG|/FILE][@REVISION] or ollama:NAME[:TAG].
 * Here and throughout, a path that exists is never taken for a name. */
gk_status gk_hub_resolve(gk_arena *arena, const char *name, gk_need need, gk_hub_options options, const char **path,
                         gk_error *err);

/* Whether `name` is an hf: name or a URL. */
bool gk_is_remote(const char *name);

/* A model in the container that it is stored in. Of a remote GGUF file only the header is fetched (of one part, if it
 * is split), and reading a tensor fails. A remote checkpoint has no tensors, but a note of their size. */
gk_status gk_hub_open_stored(const char *name, gk_hub_options options, gk_plan **out, gk_error *err);

/* Converts the checkpoint at a path or hf:ORG/REPO, and has `write` write it. A dry run fetches no weights. The writer
 * checks the hashes of cached weights as it reads, so after a damaged file has been fetched again it is called once
 * more. */
typedef gk_status gk_hub_writer(gk_plan *plan, void *state, gk_error *err);
gk_status gk_hub_convert(const char *source, gk_convert_options options, gk_hub_options hub, gk_hub_writer *write,
                         void *state, gk_error *err);

/* Whether `name` is not a path, or leads into the Hugging Face cache, Ollama's store or the cache of conversions. */
bool gk_hub_is_managed(const char *name);

/* Refuses a path in one of those. */
gk_status gk_hub_check_output(const char *path, gk_error *err);

/* What to name outputs after: the path itself, or for a managed model a name in the current folder. */
const char *gk_hub_output_base(gk_arena *arena, const char *name);

/* The hf: name for llama.cpp's ORG/REPO[:TAG], and for a file there if `file` is not NULL. */
const char *gk_hub_name(gk_arena *arena, const char *repository, const char *file);

#endif
