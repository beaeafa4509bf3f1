/* Quantizes a GGUF, an old file or a checkpoint, and keeps the output tensor in F16.
 * cc shrink.c $(pkg-config --cflags --libs ggkit) */
#include <stdio.h>

#include <ggkit_tools.h>

static bool show_progress(void *user, const char *stage, uint64_t done, uint64_t total) {
    fprintf(user, "\r%-16s %3.0f%%", stage, total ? 100.0 * done / total : 0);
    return true; /* False would cancel, and leave no output. */
}

int main(int argc, char **argv) {
    if (argc != 4) {
        fputs("usage: shrink IN OUT RECIPE\n", stderr);
        return 2;
    }
    /* An embedding that serves as the output tensor answers to this name too. */
    const char *const rules[] = {"^output\\.weight$=F16"};
    const gk_progress progress = {show_progress, stderr};
    const gk_open_options opening = {.form = GK_FORM_CANONICAL, .progress = progress};
    /* Most old files are quantized already. A second rounding loses more, so start from F16 if you have it. */
    const gk_quantize_options quantizing = {
        .recipe = argv[3], .rules = rules, .rule_count = 1, .allow_requantize = true, .progress = progress};
    const gk_write_options writing = {.progress = progress};

    /* The weights stream from IN to OUT during the last call, so memory stays flat. */
    gk_error err;
    gk_file *file = NULL;
    bool done = gk_file_open_with(argv[1], &opening, &file, &err) == GK_OK &&
                gk_file_quantize(file, &quantizing, &err) == GK_OK &&
                gk_file_write(file, argv[2], &writing, &err) == GK_OK;
    fprintf(stderr, "\n%s\n", done ? "written" : err.message);
    for (size_t i = 0; done && gk_file_note(file, i); i++)
        fprintf(stderr, "note: %s\n", gk_file_note(file, i));
    gk_file_close(file);
    return !done;
}
