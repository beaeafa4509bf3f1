#include "hub/client.h"

#include <dlfcn.h>
#include <stdarg.h>
#include <stdio.h>
#include <time.h>

#include "base/system.h"

#ifdef __APPLE__
#define LIBRARY "libcurl.4.dylib"
#else
#define LIBRARY "libcurl.so.4"
#endif

#define FIND(name) found = found && (*(void **)&client->curl.name = dlsym(library, "curl_" #name));

gk_status gk_client_start(gk_client *client, gk_error *err) {
    if (client->handle)
        return GK_OK;
    void *library = dlopen(LIBRARY, RTLD_NOW);
    bool found = library != NULL;
    GK_CURL_FUNCTIONS(FIND)
    if (!found)
        return gk_fail(err, GK_ERR_IO, "%s; install libcurl to download files", dlerror());
    if (client->curl.global_init(CURL_GLOBAL_DEFAULT) != CURLE_OK)
        return gk_fail_memory(err);
    if ((client->handle = client->curl.easy_init()))
        return GK_OK;
    client->curl.global_cleanup();
    return gk_fail_memory(err);
}

void gk_client_close(gk_client *client) {
    if (client->handle) {
        client->curl.easy_cleanup(client->handle);
        client->curl.global_cleanup();
    }
    gk_arena_free(&client->arena);
}

void gk_client_note(const gk_client *client, const char *format, ...) {
    char text[2048];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    if (client->options.note)
        client->options.note(client->options.user, text);
}

bool gk_client_cancelled(const gk_client *client) {
    return client->options.cancelled && client->options.cancelled(client->options.user);
}

gk_status gk_client_pause(const gk_client *client, double seconds, gk_error *err) {
    for (double end = gk_seconds() + seconds; !gk_client_cancelled(client) && gk_seconds() < end;)
        nanosleep(&(struct timespec){.tv_nsec = 50000000}, NULL);
    return gk_client_cancelled(client) ? gk_fail_cancelled(err) : GK_OK;
}
