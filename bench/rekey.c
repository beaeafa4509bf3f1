/* For bench/library.py: copies a file with one key changed, through the public API. */
#include <stdio.h>

#include <ggkit_format.h>

int main(int argc, char **argv) {
    gk_error err = {GK_ERR_ARGUMENT, "usage: rekey IN OUT"};
    gk_file *file = NULL;
    bool done = argc == 3 && gk_file_open(argv[1], &file, &err) == GK_OK &&
                gk_file_set(file, "general.name", &(gk_value){.type = GK_STRING, .s = {"copy", 4}}, &err) == GK_OK &&
                gk_file_write(file, argv[2], NULL, &err) == GK_OK;
    if (!done)
        fprintf(stderr, "%s\n", err.message);
    gk_file_close(file);
    return !done;
}
