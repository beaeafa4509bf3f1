#include "convert/cache.h"

#include <inttypes.h>
#include <limits.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/checksum.h"
#include "format/limits.h"

enum { MAX_LINKS = 8, SMALL_FILE = 64 << 20 };

bool gk_is_hex(const char *text, size_t digits) {
    return strlen(text) == digits && strspn(text, "0123456789abcdef") == digits;
}

bool gk_is_blob_hash(const char *text) {
    return gk_is_hex(text, GK_SHA1_DIGITS) || gk_is_hex(text, GK_SHA256_DIGITS);
}

/* ---- Finding a hash */

json_object *gk_cache_tree(gk_arena *arena, const char *repository, const char *commit) {
    const char *path = gk_arena_printf(arena, "%s/trees/%s.json", repository, commit).ptr;
    gk_str text;
    json_object *root;
    if (gk_read_text(arena, path, GK_MAX_JSON_BYTES, &text, NULL) != GK_OK ||
        gk_json_parse(arena, path, text, &root, NULL) != GK_OK ||
        gk_json_index(gk_json_get(root, "format_version")) != 1)
        return NULL;
    root = gk_json_get(root, "files");
    return json_object_is_type(root, json_type_object) ? root : NULL;
}

static const char *recorded_hash(gk_arena *arena, const char *path) {
    const char *marker = NULL;
    for (const char *at = path; (at = strstr(at, "/snapshots/")); at++)
        marker = strcspn(at + strlen("/snapshots/"), "/") == GK_SHA1_DIGITS ? at : marker;
    const char *place = marker ? marker + strlen("/snapshots/") : NULL;
    if (!place || !place[GK_SHA1_DIGITS])
        return NULL;
    const char *repository = gk_arena_str(arena, (gk_str){path, (size_t)(marker - path)}).ptr;
    gk_str hash;
    if (gk_read_text(arena, gk_arena_printf(arena, "%s/.hashes/%s", repository, place).ptr, GK_SHA256_DIGITS, &hash,
                     NULL) != GK_OK) {
        json_object *tree = gk_cache_tree(arena, repository, gk_arena_str(arena, (gk_str){place, GK_SHA1_DIGITS}).ptr);
        hash = gk_json_text(json_object_object_get(tree, place + GK_SHA1_DIGITS + 1), "lfs_sha256|blob_id");
    }
    return hash.len && gk_is_blob_hash(hash.ptr) ? hash.ptr : NULL;
}

/* `path`, with the links among its folders resolved, but not the file's own. */
static const char *locate(gk_arena *arena, const char *path) {
    char folder[PATH_MAX];
    return realpath(gk_path_folder(arena, path), folder) ? gk_path_join(arena, folder, gk_path_name(path)) : path;
}

/* Links are followed one at a time: a blob may itself be a link, to a file that is named by another kind of hash. */
const char *gk_cache_hash(gk_arena *arena, const char *path) {
    for (int links = 0; links < MAX_LINKS; links++) {
        path = locate(arena, path);
        const char *folder = gk_path_folder(arena, path), *hash = recorded_hash(arena, path);
        if (hash)
            return hash;
        if (gk_is_blob_hash(gk_path_name(path)) && strcmp(gk_path_name(folder), "blobs") == 0 &&
            gk_path_is_folder(gk_path_join(arena, folder, "../snapshots")))
            return gk_path_name(path);
        char target[PATH_MAX] = "";
        if (readlink(path, target, sizeof target - 1) < 0)
            break;
        path = *target == '/' ? gk_arena_str(arena, gk_cstr(target)).ptr : gk_path_join(arena, folder, target);
    }
    return NULL;
}

/* ---- Checking it */

static void *start(const EVP_MD *algorithm, const char *prefix, size_t size) {
    EVP_MD_CTX *context = EVP_MD_CTX_new();
    if (context && EVP_DigestInit(context, algorithm) && EVP_DigestUpdate(context, prefix, size))
        return context;
    EVP_MD_CTX_free(context);
    return NULL;
}

static void *start_sha256(uint64_t size) {
    (void)size;
    return start(EVP_sha256(), "", 0);
}

static void *start_git_blob(uint64_t size) {
    char prefix[32];
    return start(EVP_sha1(), prefix, (size_t)snprintf(prefix, sizeof prefix, "blob %" PRIu64, size) + 1);
}

/* A failure in add or finish shows as a wrong hash. */
static void add(void *context, const void *data, size_t size) {
    EVP_DigestUpdate(context, data, size);
}

static void finish(void *context, uint8_t *out) {
    EVP_DigestFinal(context, out, NULL);
    EVP_MD_CTX_free(context);
}

#define SUBJECT "this download"
#define COMPLAINT                                                                                                      \
    "does not match its hash; name the model as hf:ORG/REPO to fetch it again, or, if you changed it on purpose, "     \
    "copy it out of the cache with cp -RL"

static gk_status declare(gk_arena *arena, const gk_source *source, const char *hash, gk_error *err) {
    static const gk_checksum_kind sha256 = {{start_sha256, add, finish}, SUBJECT, COMPLAINT},
                                  git_blob = {{start_git_blob, add, finish}, SUBJECT, COMPLAINT};
    const gk_checksum_kind *kind = strlen(hash) == GK_SHA1_DIGITS ? &git_blob : &sha256;
    gk_checksum checksum = {.size = source->size};
    for (size_t i = 0; hash[i]; i += 2)
        checksum.expected[i / 2] = (uint8_t)strtoul((char[]){hash[i], hash[i + 1], 0}, NULL, 16);
    if (source->size) {
        GK_TRY(gk_checksums_declare(arena, source, kind, &checksum, 1, err));
        gk_checksums_touch(source, 0, source->size);
        return GK_OK;
    }
    uint8_t empty[GK_DIGEST_BYTES] = {0}; /* No read would ever settle a range without bytes. */
    void *state = kind->digest.start(0);
    if (!state)
        return gk_fail_memory(err);
    finish(state, empty);
    if (memcmp(empty, checksum.expected, sizeof empty) != 0)
        return gk_fail(err, GK_ERR_FORMAT, "%s: " SUBJECT " " COMPLAINT, source->path);
    return GK_OK;
}

gk_status gk_cache_check_file(const char *path, const char *hash, const gk_progress *progress, gk_error *err) {
    gk_arena arena = {0};
    const gk_source *source;
    gk_status status = gk_source_open(&arena, path, &source, err);
    if (status == GK_OK)
        status = declare(&arena, source, hash, err);
    if (status == GK_OK)
        status = gk_checksums_settle(source, progress, err);
    gk_arena_free(&arena);
    return status;
}

static bool is_opened_again(const gk_plan *plan, size_t input) {
    for (size_t i = input + 1; i < plan->input_count; i++)
        if (strcmp(plan->inputs[i]->path, plan->inputs[input]->path) == 0)
            return true;
    return false;
}

static gk_status declare_inputs(gk_plan *plan, size_t first, uint64_t check_below, gk_error *err) {
    gk_status status = GK_OK;
    for (size_t i = first; status == GK_OK && i < plan->input_count; i++) {
        const gk_source *source = plan->inputs[i];
        if (source->packed)
            continue; /* Unpacking it has checked it. */
        gk_arena scratch = {0};
        const char *hash = gk_cache_hash(&scratch, source->path);
        status = gk_arena_check(&scratch, err);
        if (status == GK_OK && hash && !is_opened_again(plan, i))
            status = source->size < check_below ? gk_cache_check_file(source->path, hash, NULL, err)
                                                : declare(&plan->arena, source, hash, err);
        gk_arena_free(&scratch);
    }
    return status;
}

gk_status gk_cache_declare(gk_plan *plan, gk_error *err) {
    return declare_inputs(plan, 0, 0, err);
}

gk_status gk_cache_check_inputs(gk_plan *plan, size_t first, gk_error *err) {
    return declare_inputs(plan, first, SMALL_FILE, err);
}
