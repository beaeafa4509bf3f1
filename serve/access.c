#include "serve/access.h"

#include <arpa/inet.h>
#include <openssl/crypto.h>
#include <stdio.h>
#include <strings.h>

bool gk_is_loopback(const struct sockaddr *address) {
    const struct sockaddr_in *four = (const void *)address;
    const struct sockaddr_in6 *six = (const void *)address;
    return address->sa_family == AF_INET ? ntohl(four->sin_addr.s_addr) >> 24 == IN_LOOPBACKNET
                                         : address->sa_family == AF_INET6 && IN6_IS_ADDR_LOOPBACK(&six->sin6_addr);
}

static bool same_letters(gk_str a, gk_str b) {
    return a.len == b.len && strncasecmp(a.ptr, b.ptr, a.len) == 0;
}

static gk_str without_scheme(gk_str origin) {
    const char *mark = memmem(origin.ptr, origin.len, "://", 3);
    return mark ? (gk_str){mark + 3, origin.len - (size_t)(mark + 3 - origin.ptr)} : gk_cstr("");
}

static gk_str without_port(gk_str host) {
    size_t len = host.len;
    while (len > 0 && host.ptr[len - 1] >= '0' && host.ptr[len - 1] <= '9')
        len--;
    return len > 0 && host.ptr[len - 1] == ':' ? (gk_str){host.ptr, len - 1} : host;
}

bool gk_access_allows_host(const gk_access *access, const char *host) {
    gk_str name = without_port(gk_cstr(host ? host : "localhost"));
    struct in_addr address;
    char digits[INET_ADDRSTRLEN];
    bool allowed = !access->loopback || same_letters(name, gk_cstr("localhost")) || gk_str_is(name, "[::1]") ||
                   (name.len < sizeof digits && snprintf(digits, sizeof digits, "%.*s", (int)name.len, name.ptr) > 0 &&
                    inet_pton(AF_INET, digits, &address) == 1 && ntohl(address.s_addr) >> 24 == IN_LOOPBACKNET);
    for (size_t i = 0; i < access->origin_count; i++)
        allowed |= gk_str_is(access->origins[i], "*") ||
                   (name.len > 0 && same_letters(without_port(without_scheme(access->origins[i])), name));
    return allowed;
}

bool gk_access_allows_origin(const gk_access *access, const char *origin, const char *host) {
    bool allowed = !origin || (host && *host && same_letters(without_scheme(gk_cstr(origin)), gk_cstr(host)));
    for (size_t i = 0; origin && i < access->origin_count; i++)
        allowed |= gk_str_is(access->origins[i], "*") || same_letters(access->origins[i], gk_cstr(origin));
    return allowed;
}

bool gk_access_allows_key(const gk_access *access, const char *authorization) {
    bool bears = authorization && strncasecmp(authorization, "Bearer ", 7) == 0, allowed = access->key_count == 0;
    gk_str key = gk_str_trim(gk_cstr(bears ? authorization + 7 : ""));
    for (size_t i = 0; i < access->key_count; i++)
        allowed |= key.len == access->keys[i].len && CRYPTO_memcmp(key.ptr, access->keys[i].ptr, key.len) == 0;
    return allowed;
}
