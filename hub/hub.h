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
    bool dry_run; /* The revision that serves without a network stays as it is. */
} gk_hub_options;

/* Whether `source` starts with hf:, https:// or http://. */
bool gk_is_remote(const char *source);

/* The path itself; or, for hf:ORG/REPO[/FILE][@REVISION], where its files have been downloaded to. */
gk_status gk_hub_resolve(gk_arena *arena, const char *source, bool tokenizer_only, gk_hub_options options,
                         const char **path, gk_error *err);

/* For a URL or hf:ORG/REPO/FILE, the header of that GGUF file (one part, if the model is split); reading a tensor
 * fails. For hf:ORG/REPO, the checkpoint without its tensors, and a note of their size. */
gk_status gk_hub_open_header(const char *source, gk_hub_options options, gk_plan **out, gk_error *err);

/* Converts the checkpoint at a path or hf:ORG/REPO, and has `write` write it. A dry run fetches no weights. The writer
 * checks the hashes of cached weights as it reads, so after a damaged file has been fetched again it is called once
 * more. */
typedef gk_status gk_hub_writer(gk_plan *plan, void *state, gk_error *err);
gk_status gk_hub_convert(const char *source, gk_convert_options options, gk_hub_options hub, gk_hub_writer *write,
                         void *state, gk_error *err);

#endif
