/* Names, and keeping outputs out of the places that they lead to. */
#include "hub/names.h"

#include <limits.h>
#include <stdlib.h>
#include <strings.h>

#include "convert/json.h"
#include "hub/env.h"

bool gk_has_scheme(const char *name, const char *scheme) {
    return gk_str_starts(gk_cstr(name), scheme) && !gk_path_exists(name);
}

bool gk_is_remote(const char *name) {
    return gk_has_scheme(name, "hf:") || gk_has_scheme(name, "https://") || gk_has_scheme(name, "http://");
}

static bool is_name(const char *name) {
    return gk_is_remote(name) || gk_has_scheme(name, "ollama:");
}

const char *gk_hub_name(gk_arena *arena, const char *repository, const char *file) {
    repository += gk_str_starts(gk_cstr(repository), "hf:") ? strlen("hf:") : 0;
    int tagged = (int)strcspn(repository, "@"), plain = (int)strcspn(repository, ":@");
    const char *revision = repository + tagged, *slash = memchr(repository, '/', (size_t)plain);
    if (file)
        return gk_arena_printf(arena, "hf:%.*s/%s%s", plain, repository, file, revision).ptr;
    bool chooses = plain < tagged || !slash || memchr(slash + 1, '/', (size_t)(repository + plain - slash - 1));
    return gk_arena_printf(arena, "hf:%.*s%s%s", tagged, repository, chooses ? "" : ":latest", revision).ptr;
}

/* ---- Managed folders */

static bool has_folder(gk_arena *arena, const char *folder, const char *name) {
    return gk_path_is_folder(gk_path_join(arena, folder, name));
}

/* Other programs' folders are known by their layout, so also when the environment points elsewhere. Their roots do not
 * count, since people keep files of their own there. */
static const char *owner_of_folder(gk_arena *arena, const char *folder) {
    gk_str name = gk_cstr(gk_path_name(folder));
    if (gk_str_starts(name, "models--") && has_folder(arena, folder, "snapshots"))
        return "the Hugging Face cache";
    if ((gk_str_is(name, "blobs") || gk_str_starts(name, "manifests")) && has_folder(arena, folder, "../blobs") &&
        (has_folder(arena, folder, "../manifests") || has_folder(arena, folder, "../manifests-v2")))
        return "Ollama's store";
    return NULL;
}

/* NULL if `path` is missing or the user's own. */
static const char *owner_of(gk_arena *arena, const char *path) {
    char real[PATH_MAX], conversions[PATH_MAX];
    if (!realpath(path, real))
        return NULL;
    if (!realpath(gk_env_conversions(arena), conversions))
        *conversions = '\0';
    for (char *slash; (slash = strrchr(real, '/')); *slash = '\0') {
        const char *owner = strcmp(real, conversions) == 0 ? "the cache of conversions" : owner_of_folder(arena, real);
        if (owner)
            return owner;
    }
    return NULL;
}

/* A link counts both where it is and where it leads. */
static const char *find_owner(const char *path) {
    gk_arena arena = {0};
    const char *owner = owner_of(&arena, path);
    owner = owner ? owner : owner_of(&arena, gk_path_folder(&arena, path));
    gk_arena_free(&arena);
    return owner;
}

bool gk_hub_is_managed(const char *name) {
    return is_name(name) || find_owner(name);
}

gk_status gk_hub_check_output(const char *path, gk_error *err) {
    const char *owner = find_owner(path);
    return owner ? gk_fail(err, GK_ERR_IO, "%s: it is in %s; name an output outside it", path, owner) : GK_OK;
}

const char *gk_hub_output_base(gk_arena *arena, const char *name) {
    if (!is_name(name)) {
        gk_str path = gk_cstr(name);
        while (path.len > 1 && gk_str_ends(path, "/"))
            path.len--;
        return find_owner(name) ? gk_path_name(gk_arena_str(arena, path).ptr) : name;
    }
    const char *rest = strchr(name, ':') + 1, *at = strrchr(rest, '@');
    const char *last = gk_path_name(gk_arena_str(arena, (gk_str){rest, at ? (size_t)(at - rest) : strlen(rest)}).ptr);
    size_t len = strcspn(last, ":"), suffix = strlen("-GGUF");
    const char *tag = last[len] && strcasecmp(last + len, ":latest") != 0 ? last + len + 1 : "";
    len -= len > suffix && strncasecmp(last + len - suffix, "-GGUF", suffix) == 0 ? suffix : 0;
    return gk_arena_printf(arena, "%.*s%s%s", (int)len, last, *tag ? "-" : "", tag).ptr;
}
