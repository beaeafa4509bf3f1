/* A store has a JSON manifest for each model, at TREE/HOST/NAMESPACE/MODEL/TAG, whose layers are the files
 * blobs/sha256-HASH. A name is looked for among the manifests that exist, so it never becomes part of a path. */
#include "hub/ollama.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/escape.h"
#include "base/io.h"
#include "convert/cache.h"
#include "format/journal.h"
#include "format/staging.h"
#include "hub/env.h"
#include "hub/folder.h"

#define LAYER "application/vnd.ollama.image."

enum { MAX_MANIFEST_BYTES = 16 << 20, MAX_QUOTED_BYTES = 600 };

typedef struct lookup {
    gk_client *client;
    gk_arena *arena;
    const char *name, *store;
} lookup;

/* ---- Names */

static const char *after(const char *text, const char *prefix) {
    return strncasecmp(text, prefix, strlen(prefix)) == 0 ? text + strlen(prefix) : text;
}

static int count_slashes(const char *text) {
    int count = 0;
    for (; *text; text++)
        count += *text == '/';
    return count;
}

/* As `ollama list` shows it: without the default host and namespace. */
static const char *shorten(const char *name) {
    if (count_slashes(name) == 2)
        name = after(after(name, "registry.ollama.ai/"), "ollama.com/");
    return count_slashes(name) == 1 ? after(name, "library/") : name;
}

static const char *name_of_manifest(gk_arena *arena, const char *file) {
    const char *name = gk_arena_printf(arena, "%s:%s", gk_path_folder(arena, file), gk_path_name(file)).ptr;
    const char *port = strcasestr(name, "%3A");
    return shorten(port ? gk_arena_printf(arena, "%.*s:%s", (int)(port - name), name, port + 3).ptr : name);
}

/* Adds the store's models to `installed`, and stops at the manifest of `wanted`. NULL if it has none. */
static const char *find_manifest(const lookup *l, const char *wanted, gk_names *installed) {
    static const char *const trees[] = {"manifests-v2", "manifests"}; /* Where both have a name, the first is newer. */
    for (size_t t = 0; t < GK_COUNT(trees); t++) {
        const char *tree = gk_path_join(l->arena, l->store, trees[t]);
        gk_names files = gk_folder_files(l->arena, tree, 3);
        for (size_t i = 0; i < files.count; i++) {
            if (count_slashes(files.items[i]) != 3)
                continue;
            const char *name = name_of_manifest(l->arena, files.items[i]);
            if (strcasecmp(name, wanted) == 0)
                return gk_path_join(l->arena, tree, files.items[i]);
            gk_names_add(l->arena, installed, name);
        }
    }
    return NULL;
}

/* ---- Layers */

/* *path is set if the digest is sound, even if the blob is not. */
static gk_status find_blob(const lookup *l, json_object *layer, const char **path, gk_error *err) {
    gk_str digest = gk_json_text(layer, "digest");
    size_t start = strlen("sha256:");
    if (!(gk_str_starts(digest, "sha256:") || gk_str_starts(digest, "sha256-")) ||
        digest.len != start + GK_SHA256_DIGITS ||
        strspn(digest.ptr + start, "0123456789abcdefABCDEF") != GK_SHA256_DIGITS)
        return gk_fail(err, GK_ERR_FORMAT, "%s: its manifest has \"%.*s\" for a SHA-256 digest; pull the model again",
                       l->name, GK_STR_ARG(digest));
    *path = gk_arena_printf(l->arena, "%s/blobs/sha256-%s", l->store, digest.ptr + start).ptr;
    GK_TRY(gk_arena_check(l->arena, err));
    struct stat info;
    int64_t size = gk_json_index(gk_json_get(layer, "size"));
    bool found = stat(*path, &info) == 0;
    if (!found && errno != ENOENT)
        return gk_fail_errno(err, *path, "open");
    if (!found || !S_ISREG(info.st_mode))
        return gk_fail(err, GK_ERR_IO, "%s: its blob %s is missing; pull the model again", l->name, *path);
    if (size > 0 && size != info.st_size)
        return gk_fail(err, GK_ERR_FORMAT,
                       "%s: its blob %s has %" PRId64 " bytes, not the manifest's %" PRId64 "; pull the model again",
                       l->name, *path, (int64_t)info.st_size, size);
    return GK_OK;
}

static gk_status read_json(const lookup *l, const char *path, json_object **out, gk_error *err) {
    gk_str text;
    GK_TRY(gk_read_text(l->arena, path, MAX_MANIFEST_BYTES, &text, err));
    return gk_json_parse(l->arena, path, text, out, err);
}

/* A layer's media type, without the prefix that Ollama's own share and without parameters. */
static gk_str kind_of(const lookup *l, json_object *layer) {
    const char *kind = after(gk_arena_str(l->arena, gk_json_text(layer, "mediaType")).ptr, LAYER);
    return (gk_str){kind, strcspn(kind, ";")};
}

static size_t count_weights(const lookup *l, json_object *manifest) {
    json_object *layers = gk_json_get(manifest, "layers");
    size_t count = 0;
    for (size_t i = 0; i < gk_json_length(layers); i++)
        count += gk_str_is(kind_of(l, gk_json_at(layers, i)), "model");
    return count;
}

/* A list has a manifest for each engine, of which only some have been pulled. */
static json_object *choose_manifest(const lookup *l, json_object *root) {
    json_object *list = gk_json_get(root, "manifests"), *child;
    for (size_t i = 0; i < gk_json_length(list); i++) {
        const char *path;
        if (find_blob(l, gk_json_at(list, i), &path, NULL) == GK_OK && read_json(l, path, &child, NULL) == GK_OK &&
            count_weights(l, child))
            return child;
    }
    return root;
}

static gk_status note_layer(const lookup *l, json_object *layer, gk_str kind, gk_error *err) {
    static const struct {
        const char *kind, *words;
        bool quoted;
    } known[] = {
        {"system", "its system prompt is not applied; to chat with it, give it as the system prompt", true},
        {"params", "its parameters are not applied; give those that you want as options", true},
        {"messages", "the messages that start its chats are not applied", true},
        {"template", "its Go template is not applied, and chats use the GGUF file's own template"},
        {"prompt", "its Go template is not applied, and chats use the GGUF file's own template"},
        {"projector", "its projector is not applied, so it takes only text"},
    };
    size_t i = 0;
    while (i < GK_COUNT(known) && !gk_str_is(kind, known[i].kind))
        i++;
    const char *path = NULL;
    gk_status status = find_blob(l, layer, &path, err);
    if (!path)
        return status;
    gk_str detail;
    if (status != GK_OK || i == GK_COUNT(known) || !known[i].quoted ||
        gk_read_text(l->arena, path, MAX_QUOTED_BYTES, &detail, NULL) != GK_OK)
        detail = gk_cstr(path);
    detail = gk_str_trim(detail);
    const char *words = i < GK_COUNT(known)
                            ? known[i].words
                            : gk_arena_printf(l->arena, "its layer of type %.*s is not applied", GK_STR_ARG(kind)).ptr;
    gk_client_note(l->client, "note: %s: %s: %.*s", l->name, words, (int)detail.len, detail.ptr);
    return GK_OK;
}

/* Newer models name code in Ollama in place of a template. */
static void note_renderer(const lookup *l, json_object *manifest) {
    const char *path;
    json_object *config;
    if (find_blob(l, gk_json_get(manifest, "config"), &path, NULL) == GK_OK &&
        read_json(l, path, &config, NULL) == GK_OK && gk_json_text(config, "renderer").len)
        gk_client_note(l->client,
                       "note: %s: its renderer, %.*s, is not applied, and chats use the GGUF file's own template",
                       l->name, GK_STR_ARG(gk_json_text(config, "renderer")));
}

/* Opening such a file would complete the change, and so write to the store. */
static bool awaits_change(const char *path) {
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    bool awaits = gk_file_starts_with(fd, GK_JOURNAL_MAGIC) || gk_file_starts_with(fd, GK_PENDING_MAGIC);
    close(fd);
    return awaits;
}

static gk_status read_manifest(const lookup *l, const char *file, const char **path, gk_error *err) {
    json_object *manifest;
    GK_TRY(read_json(l, file, &manifest, err));
    manifest = choose_manifest(l, manifest);
    size_t count = count_weights(l, manifest);
    GK_TRY(gk_arena_check(l->arena, err));
    if (count != 1)
        return gk_fail(err, GK_ERR_UNSUPPORTED, "%s: %s; pull a tag that is one GGUF file", l->name,
                       count ? "its weights are in several layers" : "the store has no GGUF weights for it");
    json_object *layers = gk_json_get(manifest, "layers");
    const char *adapters = "", *adapter;
    for (size_t i = 0; i < gk_json_length(layers); i++) {
        json_object *layer = gk_json_at(layers, i);
        gk_str kind = kind_of(l, layer);
        if (gk_str_is(kind, "model")) {
            GK_TRY(find_blob(l, layer, path, err));
        } else if (gk_str_is(kind, "adapter")) {
            GK_TRY(find_blob(l, layer, &adapter, err));
            adapters = gk_arena_printf(l->arena, "%s with the adapter's blob %s", adapters,
                                       gk_quote_path(gk_cstr(adapter)).text)
                           .ptr;
        } else if (!gk_str_is(kind, "license") && !gk_str_contains(kind, "manifest")) {
            GK_TRY(note_layer(l, layer, kind, err));
        }
    }
    note_renderer(l, manifest);
    GK_TRY(gk_arena_check(l->arena, err));
    if (awaits_change(*path))
        return gk_fail(err, GK_ERR_FORMAT, "%s: its blob %s was left half changed; pull the model again", l->name,
                       *path);
    if (*adapters)
        return gk_fail(err, GK_ERR_UNSUPPORTED,
                       "%s: it has a LoRA adapter, and its weights alone are another model; merge the two by "
                       "quantizing %s into a merged file%s",
                       l->name, gk_quote_path(gk_cstr(*path)).text, adapters);
    return GK_OK;
}

/* ---- Stores */

gk_status gk_ollama_find(gk_client *client, const char *name, const char **path, gk_error *err) {
    gk_arena *arena = &client->arena;
    const char *own = gk_env("OLLAMA_MODELS");
    /* The user's, and then those of the system service as the installer, distributions and the snap set it up. */
    const char *stores[] = {gk_env_expand(arena, own ? own : "~/.ollama/models"), "/usr/share/ollama/.ollama/models",
                            "/var/lib/ollama/.ollama/models", "/var/lib/ollama", "/var/snap/ollama/common/models"};
    const char *wanted = shorten(after(after(name + strlen("ollama:"), "https://"), "http://")), *closed = NULL;
    wanted = gk_arena_printf(arena, "%s%s", wanted, strchr(gk_path_name(wanted), ':') ? "" : ":latest").ptr;
    gk_names installed = {0};
    for (size_t i = 0; i < (own ? 1 : GK_COUNT(stores)); i++) {
        lookup l = {.client = client, .arena = arena, .name = name, .store = stores[i]};
        const char *manifest = find_manifest(&l, wanted, &installed);
        GK_TRY(gk_arena_check(arena, err));
        if (manifest)
            return read_manifest(&l, manifest, path, err);
        if (!closed && access(l.store, R_OK | X_OK) != 0 && errno == EACCES)
            closed = l.store;
    }
    if (installed.count)
        return gk_fail(err, GK_ERR_IO, "%s: Ollama has no such model here; pull it, or choose from: %s", name,
                       gk_names_join(arena, installed));
    if (closed)
        return gk_fail(err, GK_ERR_IO, "%s: you may not read Ollama's store, %s; join the group that owns it", name,
                       closed);
    return gk_fail(err, GK_ERR_IO,
                   "%s: found no models of Ollama's in %s%s; pull it, or set OLLAMA_MODELS to the store", name,
                   stores[0], own ? "" : " or the system service's folder");
}
