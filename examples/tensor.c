/* Prints the first row of a tensor, from GGUF or an old file.  cc tensor.c $(pkg-config --cflags --libs ggkit) */
#include <stdio.h>
#include <stdlib.h>

#include <ggkit_format.h>

static int print_first_row(const gk_file *file, const char *name) {
    size_t index;
    if (!gk_file_find_tensor(file, name, &index)) {
        fprintf(stderr, "there is no tensor %s\n", name);
        return 1;
    }
    size_t length = (size_t)gk_file_tensor(file, index).dim[0];
    float *row = malloc((length + 1) * sizeof *row);
    gk_error err = {GK_ERR_MEMORY, "out of memory"};
    bool done = row && gk_file_read_floats(file, index, 0, 1, row, &err) == GK_OK;
    for (size_t i = 0; done && i < length; i++)
        printf("%.9g%c", row[i], i + 1 < length ? ' ' : '\n');
    if (!done)
        fprintf(stderr, "%s\n", err.message);
    free(row);
    return !done;
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fputs("usage: tensor FILE NAME\n", stderr);
        return 2;
    }
    gk_error err;
    gk_file *file;
    if (gk_file_open_stored(argv[1], &file, &err) != GK_OK) {
        fprintf(stderr, "%s\n", err.message);
        return 1;
    }
    int status = print_first_row(file, argv[2]);
    gk_file_close(file);
    return status;
}
