#include "hub/env.h"

#include <pwd.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

#include "convert/json.h"

enum { DEFAULT_SECONDS = 10, MAX_SECONDS = 86400, MAX_TOKEN_BYTES = 1 << 16 };

const char *gk_env(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

static const char *either(const char *value, const char *fallback) {
    return value ? value : fallback;
}

bool gk_env_flag(const char *name) {
    const char *value = either(gk_env(name), "");
    return !strcmp(value, "1") || !strcasecmp(value, "on") || !strcasecmp(value, "yes") || !strcasecmp(value, "true");
}

bool gk_env_offline(void) {
    return gk_env_flag(gk_env("HF_HUB_OFFLINE") ? "HF_HUB_OFFLINE" : "TRANSFORMERS_OFFLINE");
}

gk_status gk_env_seconds(const char *name, long *out, gk_error *err) {
    char *end;
    const char *value = either(gk_env(name), "0");
    long seconds = strtol(value, &end, 10);
    if (seconds < 0 || gk_str_trim(gk_cstr(end)).len)
        return gk_fail(err, GK_ERR_ARGUMENT, "%s is %s; set it to a whole number of seconds", name, value);
    *out = seconds ? GK_MIN(seconds, MAX_SECONDS) : DEFAULT_SECONDS;
    return GK_OK;
}

const char *gk_env_endpoint(gk_arena *arena) {
    gk_str url = gk_cstr(either(gk_env("HF_ENDPOINT"), "https://huggingface.co"));
    while (gk_str_ends(url, "/"))
        url.len--;
    return gk_arena_printf(arena, "%.*s/", (int)url.len, url.ptr).ptr;
}

/* ~ and ~USER. */
static const char *expand_user(gk_arena *arena, const char *path) {
    if (*path != '~')
        return path;
    const char *user = gk_arena_str(arena, (gk_str){path + 1, strcspn(path + 1, "/")}).ptr;
    const char *home = *user ? NULL : gk_env("HOME");
    const struct passwd *entry = home ? NULL : *user ? getpwnam(user) : getpwuid(getuid());
    home = entry ? entry->pw_dir : home;
    return home ? gk_arena_printf(arena, "%s%s", home, path + 1 + strlen(user)).ptr : path;
}

const char *gk_env_expand(gk_arena *arena, const char *path) {
    static const char word[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_";
    const char *done = "";
    path = expand_user(arena, path);
    for (const char *at = path; (at = strchr(at, '$'));) {
        bool braced = at[1] == '{' && strchr(at, '}');
        gk_str name = {at + 1 + braced, braced ? strcspn(at + 2, "}") : strspn(at + 1, word)};
        const char *value = getenv(gk_arena_str(arena, name).ptr), *end = name.ptr + name.len + braced;
        if (value) {
            done = gk_arena_printf(arena, "%s%.*s%s", done, (int)(at - path), path, value).ptr;
            path = end;
        }
        at = end;
    }
    return gk_arena_printf(arena, "%s%s", done, path).ptr;
}

static const char *in_user_cache(gk_arena *arena, const char *name) {
    return gk_path_join(arena, either(gk_env("XDG_CACHE_HOME"), "~/.cache"), name);
}

const char *gk_env_conversions(gk_arena *arena) {
    return gk_env_expand(arena, in_user_cache(arena, "ggkit"));
}

static const char *in_home(gk_arena *arena, const char *name) {
    const char *usual = in_user_cache(arena, "huggingface");
    return gk_path_join(arena, either(gk_env("HF_HOME"), usual), name);
}

const char *gk_env_cache(gk_arena *arena) {
    return gk_env_expand(
        arena, either(gk_env("HF_HUB_CACHE"), either(gk_env("HUGGINGFACE_HUB_CACHE"), in_home(arena, "hub"))));
}

/* A line break would end the header that carries it. */
static const char *clean_token(gk_arena *arena, gk_str text) {
    text = gk_str_trim(text);
    char *token = GK_NEW(arena, char, text.len + 1), *end = token;
    for (size_t i = 0; token && i < text.len; i++)
        if (text.ptr[i] != '\r' && text.ptr[i] != '\n')
            *end++ = text.ptr[i];
    return end == token ? NULL : token;
}

const char *gk_env_token(gk_arena *arena) {
    if (gk_env_flag("HF_HUB_DISABLE_IMPLICIT_TOKEN"))
        return NULL;
    gk_str text = gk_cstr(either(gk_env("HF_TOKEN"), either(gk_env("HUGGING_FACE_HUB_TOKEN"), "")));
    const char *file = gk_env_expand(arena, either(gk_env("HF_TOKEN_PATH"), in_home(arena, "token")));
    if (!gk_str_trim(text).len && gk_read_text(arena, file, MAX_TOKEN_BYTES, &text, NULL) != GK_OK)
        return NULL;
    return clean_token(arena, text);
}
