/* The library says what to do next in words that suit any caller. Here they become this program's commands and flags.
 */
#include "cli/cli.h"

/* %s stands for the file that the message is about. */
static const struct {
    const char *words, *in_program;
} advice[] = {
    {"upgrade it first", "upgrade it with: ggkit migrate %s"},
    {"upgrade it with its base model", "upgrade it with `ggkit migrate ADAPTER OUT --base MODEL`"},
    {"try an upgrade", "try `ggkit migrate`"},
    {"upgrade it as it is", "run `ggkit migrate` on it"},
    {"an upgrade makes this repair", "`ggkit migrate` makes this repair"},
    {"an upgrade refuses it", "`ggkit migrate` refuses it"},
    {"upgrade it with its own tokenizer", "give its own with `ggkit migrate --vocab-dir`"},
    {"supply the model's own tokenizer", "give the model's own tokenizer with --vocab-dir"},
    {"would restore them", "restores them (--vocab-dir)"},
    {"try widening to Q8_0", "try --widen Q8_0"},
    {"give no group size", "leave --gqa out"},
    {"the context length given is ignored", "-c is ignored"},
    {"do without the trial", "skip this test with --no-trial"},
    {"convert it if it is a checkpoint", "use `ggkit convert` for a checkpoint"},
    {"convert its folder", "run `ggkit convert` on its folder"},
    {"converting it downloads them", "ggkit convert downloads them"},
    {"quantize a GGUF file instead", "give a GGUF file to ggkit quantize"},
    {"give it as the system prompt", "give it with -sys"},
    {"load its base with this adapter", "name its base as the model, and add --lora %s"},
    {"name the base", "name the base with --base"},
    {"make an untied base", "make an untied base with `ggkit quantize --untie`"},
    {"or supply the metadata", "or use --metadata"},
    {"merge the two by quantizing", "merge the two with: ggkit quantize"},
    {"into a merged file", "merged.gguf Q8_0 --allow-requantize"},
    {"with the adapter's blob", "--lora"},
    {"name that pre-tokenizer", "name it with --pre-tokenizer"},
    {"name no pre-tokenizer", "leave out --pre-tokenizer"},
    {"another can be named", "--pre-tokenizer chooses another"},
    {"run, inspect or quantize it as it is", "use it with `ggkit run`, `inspect` or `quantize`"},
    {"merge the parts, naming the first", "run `ggkit merge` on the first part"},
    {"merge them first", "join them with `ggkit merge`"},
    {"merging repairs it", "repair it with `ggkit merge`"},
    {"and then split the whole", "and then run `ggkit split`"},
    {"allow it to be overwritten", "replace it with --force"},
    {"takes leave to overwrite", "will take --force"},
    {"make it again by overwriting", "make it again with --force"},
    {"write an edited copy", "write a copy with -o"},
    {"name it as the output", "name it with -o"},
    {"take another file's tokenizer", "take one with `ggkit edit --tokenizer-from`"},
    {"remove that key", "remove that key with `ggkit edit --remove`"},
    {"set that key to its pre-tokenizer", "set it with ggkit edit --pre-tokenizer"},
    {"correct it by setting ", "correct it with ggkit edit --set "},
    {"or add that key", "or add it with `ggkit edit`"},
    {"correct that value", "correct it with `ggkit edit`"},
    {"look up the token's id", "`ggkit tokenize` shows ids"},
    {"list the keys to find it", "`ggkit inspect` lists them"},
    {"check the file's keys", "check it with `ggkit inspect`"},
    {"take that tensor from another copy", "replace that tensor with `ggkit quantize --take`"},
    {"merging it into its model takes them too", "ggkit quantize --lora merges them too"},
    {"calibrate this very model", "collect one for this model with `ggkit imatrix`"},
    {"make one by calibrating", "make one with `ggkit imatrix`"},
    {"calibrate with sensitivities", "make it with `ggkit imatrix`, or use --self-calibrate or --calibrate TEXT"},
    {"supply one, or calibrate", "use `ggkit quantize` with --self-calibrate, --calibrate TEXT or --imatrix FILE"},
    {"calibrate it on a text", "give it a text, with `quantize --calibrate TEXT` or `imatrix -f TEXT`"},
    {"list the tensors to see their names", "--dry-run without that option lists the tensors"},
    {"give plain text from a name", "give --include-weights or --exclude-weights plain text, as --dry-run lists it"},
    {"untying lets the embedding and the output differ", "--untie lets the embedding and the output differ"},
    {"untie the two", "add --untie"},
    {"keep its type, or allow requantizing",
     "keep it (with TYPE COPY or --leave-output-tensor), or pass --allow-requantize"},
    {"time fewer tokens", "use a smaller -p, -n or -d"},
    {"use narrower bands", "use a smaller --band"},
    {"among the built-in templates:", "with --chat-template:"},
    {"or give a template's file", "or use --chat-template-file"},
    {"correct the template's variables", "correct --chat-template-kwargs"},
    {"choose another template", "choose another with --chat-template"},
    {"needs a prompt; give it one", "needs a prompt; give one with -p"},
    {"or lengthen the context", "or raise -c"},
    {"use it to embed text", "use it with `ggkit embed`"},
    {"verify its weights", "check its weights with ggkit verify"},
    {"require a key, or say to go without", "require a key with --api-key, or go without with --no-api-key"},
    {"choose another port", "choose another with --port"},
    {"use fewer, or a shorter context length", "lower -np or -c"},
    {"list the devices", "see --list-devices"},
    {"keep every layer on the CPU", "use -ngl 0"},
    {"use fewer GPU layers or less context", "lower -ngl or -c"},
    {"a shorter context length", "a smaller -c"},
    {"a longer context length", "a larger -c"},
    {"let them be mapped and unlocked", "leave out --no-mmap and --mlock"},
    {"verify the file and test the device", "check the file with `ggkit verify` and the device with `ggkit selftest`"},
    {"or compare their weights alone", "or leave out -f"},
    {"the group size ", "--gqa "},
    {"accept it by removing the key ", "accept it with: ggkit edit FILE --remove "},
    {"remove the key ", "use: ggkit edit FILE --remove "},
    {"use it in quantizing, as the ", "pass it to ggkit quantize --"},
    {"a target size of ", "--target-size "},
    {"a target in bits per weight of ", "--target-bpw "},
    {"a GPU layer count of ", "-ngl "},
    {"a context length of ", "-c "},
    {"use the device ", "use --device "},
    {"an upgrade can set it", "`ggkit migrate` has an option for it"},
};

/* A message starts with its file's name and a colon, but a name may hold colons too. */
static gk_str subject_of(const char *message) {
    char path[GK_QUOTED_PATH / 5];
    for (const char *end = message; (end = strstr(end, ": ")); end++)
        if (snprintf(path, sizeof path, "%.*s", (int)(end - message), message) > 0 && gk_path_exists(path))
            return (gk_str){message, (size_t)(end - message)};
    return gk_cstr("FILE");
}

cli_message cli_advise(const char *message) {
    cli_message out = {""};
    size_t len = 0;
    for (const char *at = message; *at && len + 1 < sizeof out.text;) {
        size_t i = 0;
        while (i < GK_COUNT(advice) && strncmp(at, advice[i].words, strlen(advice[i].words)) != 0)
            i++;
        if (i == GK_COUNT(advice)) {
            out.text[len++] = *at++;
            continue;
        }
        const char *text = advice[i].in_program, *slot = strstr(text, "%s");
        len += (size_t)snprintf(out.text + len, sizeof out.text - len, "%.*s%s", slot ? (int)(slot - text) : -1, text,
                                slot ? gk_quote_path(subject_of(message)).text : "");
        at += strlen(advice[i].words);
    }
    return out;
}
