#include "cli/libcurl.h"

#include <dlfcn.h>

#ifdef __APPLE__
#define LIBRARY "libcurl.4.dylib"
#else
#define LIBRARY "libcurl.so.4"
#endif

#define FIND(name) found = found && (*(void **)&cli_curl.name = dlsym(library, "curl_" #name));

struct cli_curl cli_curl;

gk_status cli_curl_load(gk_error *err) {
    static bool found;
    if (found)
        return GK_OK;
    void *library = dlopen(LIBRARY, RTLD_NOW);
    found = library != NULL;
    CLI_CURL_FUNCTIONS(FIND)
    return found ? GK_OK : gk_fail(err, GK_ERR_IO, "%s; install libcurl to download files", dlerror());
}
