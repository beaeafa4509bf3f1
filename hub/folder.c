#include "hub/folder.h"

#include <dirent.h>
#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "convert/json.h"

void gk_names_add(gk_arena *arena, gk_names *names, const char *name) {
    if (names->count == names->capacity) {
        const char **items = GK_NEW(arena, const char *, 2 * names->capacity + 16);
        if (!items)
            return;
        for (size_t i = 0; i < names->count; i++)
            items[i] = names->items[i];
        *names = (gk_names){.items = items, .count = names->count, .capacity = 2 * names->capacity + 16};
    }
    names->items[names->count++] = name;
}

const char *gk_names_join(gk_arena *arena, gk_names names) {
    enum { ROOM = 700 };
    const char *text = "";
    for (size_t i = 0; i < names.count; i++) {
        size_t first = 0;
        while (strcmp(names.items[first], names.items[i]) != 0)
            first++;
        if (first < i)
            continue;
        if (i > 0 && strlen(text) + strlen(names.items[i]) > ROOM)
            return gk_arena_printf(arena, "%s and more", text).ptr;
        text = gk_arena_printf(arena, "%s%s%s", text, i ? ", " : "", names.items[i]).ptr;
    }
    return text;
}

static void walk(gk_arena *arena, const char *folder, size_t root, int depth, gk_names *files) {
    DIR *stream = opendir(folder);
    arena->failed |= !stream && errno == ENOMEM;
    for (const struct dirent *entry; stream && !arena->failed && (entry = readdir(stream));) {
        const char *path = gk_arena_printf(arena, "%s/%s", folder, entry->d_name).ptr;
        struct stat info;
        if (entry->d_name[0] == '.' || stat(path, &info) != 0)
            continue;
        if (S_ISREG(info.st_mode))
            gk_names_add(arena, files, path + root);
        else if (S_ISDIR(info.st_mode) && depth > 0)
            walk(arena, path, root, depth - 1, files);
    }
    if (stream)
        closedir(stream);
}

static int compare(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

gk_names gk_folder_files(gk_arena *arena, const char *folder, int depth) {
    gk_names files = {0};
    walk(arena, folder, strlen(folder) + 1, depth, &files);
    if (files.count)
        qsort(files.items, files.count, sizeof *files.items, compare);
    return files;
}
