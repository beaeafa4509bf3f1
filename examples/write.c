/* Makes a GGUF file from nothing.  cc write.c $(pkg-config --cflags --libs ggkit) */
#include <stdio.h>
#include <string.h>

#include <ggkit_format.h>

static gk_str text(const char *string) {
    return (gk_str){string, strlen(string)};
}

int main(int argc, char **argv) {
    if (argc != 2) {
        fputs("usage: write OUT\n", stderr);
        return 2;
    }
    const gk_str labels[] = {text("left"), text("right")};
    const float weights[2][4] = {{1, 2, 3, 4}, {-0.5f, 0, 0.5f, 1}};

    const gk_value architecture = {.type = GK_STRING, .s = text("example")};
    const gk_value array = {.type = GK_ARRAY, .array = {.type = GK_STRING, .count = 2, .items = labels}};
    const gk_tensor_info tensor = {
        .name = text("classifier.weight"), .type = "F32", .rank = 2, .dim = {4, 2}, .bytes = sizeof weights};

    /* Keys are copied, but the weights must last until the file is written. */
    gk_error err;
    gk_file *file = NULL;
    bool done = gk_file_create(&file, &err) == GK_OK &&
                gk_file_set(file, "general.architecture", &architecture, &err) == GK_OK &&
                gk_file_set(file, "example.labels", &array, &err) == GK_OK &&
                gk_file_put_tensor(file, &tensor, weights, &err) == GK_OK &&
                gk_file_write(file, argv[1], NULL, &err) == GK_OK;
    if (!done)
        fprintf(stderr, "%s\n", err.message);
    gk_file_close(file);
    return !done;
}
