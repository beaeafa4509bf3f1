/* Lists a GGUF file's metadata and tensors.  cc metadata.c $(pkg-config --cflags --libs ggkit) */
#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>

#include <ggkit_format.h>

/* A name from a file may hold any bytes, including those that control a terminal. */
static void print_name(gk_str name) {
    for (size_t i = 0; i < name.len; i++)
        putchar(isprint((unsigned char)name.ptr[i]) ? name.ptr[i] : '?');
}

int main(int argc, char **argv) {
    if (argc != 2) {
        fputs("usage: metadata FILE\n", stderr);
        return 2;
    }
    gk_error err;
    gk_file *file;
    if (gk_file_open(argv[1], &file, &err) != GK_OK) {
        fprintf(stderr, "%s\n", err.message);
        return 1;
    }
    for (size_t i = 0; i < gk_file_key_count(file); i++) {
        char value[80];
        gk_file_describe_value(file, i, value, sizeof value);
        print_name(gk_file_key(file, i));
        printf(" = %s\n", value);
    }
    for (size_t i = 0; i < gk_file_tensor_count(file); i++) {
        gk_tensor_info tensor = gk_file_tensor(file, i);
        print_name(tensor.name);
        printf(": %s, %" PRId64, tensor.type, tensor.dim[0]);
        for (int axis = 1; axis < tensor.rank; axis++)
            printf(" x %" PRId64, tensor.dim[axis]);
        putchar('\n');
    }
    gk_file_close(file);
    return 0;
}
