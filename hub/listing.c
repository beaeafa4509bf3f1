/* Asking the hub for all the files of a repository. */
#include "convert/json.h"
#include "hub/repository.h"

enum { MAX_PAGE_BYTES = 8 << 20, MAX_PAGES = 100 };

/* *page is NULL if the server has no such service, or answers with something that is not JSON. */
static gk_status get_page(gk_repo *repo, gk_request request, gk_response *reply, json_object **page, gk_error *err) {
    *page = NULL;
    request.to = MAX_PAGE_BYTES;
    request.memory = GK_NEW(repo->arena, char, MAX_PAGE_BYTES);
    GK_TRY(gk_arena_check(repo->arena, err));
    gk_status status = gk_http_get(&request, reply, err);
    if (status != GK_OK)
        return gk_response_is_refusal(reply) ? GK_OK : status;
    repo->answered = true;
    json_object *root;
    gk_str text = gk_arena_printf(repo->arena, "{\"page\":%.*s}", (int)reply->end, request.memory);
    if (gk_json_parse(repo->arena, "", text, &root, NULL) == GK_OK)
        *page = gk_json_get(root, "page");
    return gk_arena_check(repo->arena, err);
}

static void add_files(gk_repo *repo, json_object *list, const char *key, gk_names *files) {
    for (size_t i = 0; i < gk_json_length(list); i++) {
        json_object *entry = gk_json_at(list, i);
        if (gk_json_text(entry, key).len && !gk_str_is(gk_json_text(entry, "type"), "directory"))
            gk_names_add(repo->arena, files, gk_json_text(entry, key).ptr);
    }
}

static gk_request request_for(const gk_repo *repo, const char *verb, const char *query) {
    gk_request request = gk_repo_api_request(repo, verb, "");
    request.url = gk_arena_printf(repo->arena, "%.*s%s", (int)strlen(request.url) - 1, request.url, query).ptr;
    return request;
}

gk_status gk_repo_list(gk_repo *repo, gk_names *files, gk_error *err) {
    gk_request request = request_for(repo, "tree", "?recursive=true");
    const char *first = request.url;
    gk_response reply;
    json_object *page;
    for (int pages = 0;; pages++) {
        GK_TRY(get_page(repo, request, &reply, &page, err));
        if (pages > 0 && (!page || pages == MAX_PAGES))
            return gk_fail(err, GK_ERR_IO, "%s: the list of its files breaks off; name one as hf:ORG/REPO/FILE.gguf",
                           repo->source);
        add_files(repo, page, "path", files);
        if (!page || !strchr(reply.next, '?'))
            break;
        /* Only the query is taken, since a mirror passes on links to the hub itself. */
        request.url =
            gk_arena_printf(repo->arena, "%.*s%s", (int)strcspn(first, "?"), first, strchr(reply.next, '?')).ptr;
    }
    if (files->count)
        return GK_OK;
    /* Some mirrors have only the older service, which describes a revision. */
    GK_TRY(get_page(repo, request_for(repo, "revision", ""), &reply, &page, err));
    add_files(repo, gk_json_get(page, "siblings"), "rfilename", files);
    return GK_OK;
}
