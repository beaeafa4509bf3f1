/* A remote GGUF file's header, fetched by ranges into a sparse temporary file that the usual reader then opens. */
#include <stdlib.h>
#include <unistd.h>

#include "format/gguf.h"
#include "format/limits.h"
#include "hub/names.h"
#include "hub/ollama.h"
#include "hub/repository.h"

enum { FIRST_RANGE = 256 << 10 };

/* More than any cut-off download lacks. */
#define ROOM_FOR_WEIGHTS ((uint64_t)1 << 40)

/* Opens what has been fetched, followed by zeros up to `size`. */
static gk_status open_as(const gk_request *request, uint64_t size, gk_plan **out, gk_error *err) {
    if (ftruncate(request->fd, (off_t)size) != 0)
        return gk_fail_errno(err, request->path, "write");
    return gk_gguf_open(request->path, &(gk_gguf_options){.one_part = true, .unknown_types = true}, out, err);
}

/* True if the header ends within the bytes fetched, or has a fault there: one that more bytes do not change. */
static bool have_enough(const gk_request *request, uint64_t fetched, uint64_t size) {
    gk_error with_room, as_is;
    gk_plan *plan;
    if (open_as(request, size + ROOM_FOR_WEIGHTS, &plan, &with_room) == GK_OK) {
        bool within = plan->origin.header_bytes <= fetched;
        gk_plan_free(plan);
        return within;
    }
    if (open_as(request, fetched, &plan, &as_is) != GK_OK)
        return strcmp(with_room.message, as_is.message) == 0;
    gk_plan_free(plan);
    return true;
}

static gk_status fetch_header(gk_request *request, gk_plan **out, gk_error *err) {
    for (request->to = FIRST_RANGE;; request->to *= 2) {
        gk_response reply;
        GK_TRY(gk_http_get(request, &reply, err));
        bool ended = reply.end < request->to;
        if (reply.size < 0 && !ended)
            return gk_fail(err, GK_ERR_IO, "%s: the server does not give its size; download it first", request->url);
        uint64_t size = reply.size < 0 ? reply.end : (uint64_t)reply.size;
        if (ended || reply.end >= GK_MIN(size, GK_MAX_METADATA_BYTES) || have_enough(request, reply.end, size))
            return open_as(request, size, out, err);
        request->from = reply.end;
    }
}

static gk_status refuse_read(const gk_tensor *tensor, int64_t row, int64_t count, void *dst, gk_error *err) {
    (void)row, (void)count, (void)dst;
    return gk_fail(err, GK_ERR_UNSUPPORTED, "%s: only its header was fetched; download it to read its weights",
                   (const char *)tensor->state);
}

static gk_status open_url(gk_arena *arena, const char *source, gk_request request, gk_plan **out, gk_error *err) {
    gk_str name = gk_arena_printf(arena, "%s/ggkit-XXXXXX", getenv("TMPDIR") ? getenv("TMPDIR") : "/tmp");
    GK_TRY(gk_arena_check(arena, err));
    request.path = name.ptr;
    if ((request.fd = mkstemp((char *)name.ptr)) < 0)
        return gk_fail_errno(err, request.path, "create");
    gk_status status = fetch_header(&request, out, err);
    unlink(request.path);
    close(request.fd);
    if (status != GK_OK && gk_str_starts(gk_cstr(err->message), request.path))
        return gk_fail(err, status, "%s%s", source, err->message + name.len);
    GK_TRY(status);
    (*out)->path = source;
    for (size_t i = 0; i < (*out)->tensor_count; i++) {
        (*out)->tensors[i].read = refuse_read;
        (*out)->tensors[i].state = source;
    }
    return GK_OK;
}

static gk_status open_in_repo(gk_repo *repo, void *state, gk_error *err) {
    gk_plan **out = state;
    const char *file;
    GK_TRY(gk_repo_choose(repo, &file, err));
    if (!file)
        return gk_repo_describe(repo, (gk_convert_options){0}, out, err);
    if (!repo->offline)
        return open_url(repo->arena, repo->source, gk_repo_request(repo, file), out, err);
    int64_t size;
    GK_TRY(gk_repo_file(repo, file, GK_REPO_OPTIONAL, &size, err));
    if (size < 0)
        return gk_fail(err, GK_ERR_IO, "%s: it is not in the cache; unset HF_HUB_OFFLINE to reach it", repo->source);
    GK_TRY(
        gk_gguf_open(gk_repo_path(repo, file), &(gk_gguf_options){.one_part = true, .unknown_types = true}, out, err));
    (*out)->path = repo->source;
    return GK_OK;
}

static gk_status open_stored(gk_client *client, const char *source, gk_plan **out, gk_error *err) {
    const char *blob;
    if (gk_has_scheme(source, "ollama:")) {
        GK_TRY(gk_ollama_find(client, source, &blob, err));
        return gk_open_for_listing(blob, out, err);
    }
    if (!gk_is_remote(source))
        return gk_open_for_listing(source, out, err);
    if (!gk_has_scheme(source, "hf:"))
        return open_url(&client->arena, source, gk_url_request(client, source), out, err);
    gk_repo repo;
    GK_TRY(gk_repo_open(client, source, &repo, err));
    return gk_repo_run(&repo, open_in_repo, out, err);
}

gk_status gk_hub_open_stored(const char *source, gk_hub_options options, gk_plan **out, gk_error *err) {
    gk_client client = {.options = options};
    gk_status status = open_stored(&client, source, out, err);
    gk_client_close(&client);
    return status;
}
