#include "format/sniff.h"

#include "base/str.h"
#include "format/journal.h"
#include "format/parts.h"
#include "format/staging.h"

static gk_str head_of(const gk_source *source) {
    return (gk_str){(const char *)source->data, GK_MIN(source->size, 4096)};
}

static bool has_legacy_magic(gk_str head) {
    /* ggml, ggmf, ggjt, ggla, ggcc, and GPT4All's MPT, Replit and BERT; each was written as a little-endian word. */
    static const char *const magics[] = {"lmgg", "fmgg", "tjgg", "algg", "ccgg", "mmgg", "lper", "treb"};
    for (size_t i = 0; i < GK_COUNT(magics); i++)
        if (gk_str_starts(head, magics[i]))
            return true;
    return false;
}

gk_file_kind gk_sniff(const gk_source *source) {
    gk_str head = head_of(source);
    if (gk_str_starts(head, "GGUF") || gk_str_starts(head, GK_JOURNAL_MAGIC) || gk_str_starts(head, GK_PENDING_MAGIC))
        return GK_KIND_GGUF;
    if (has_legacy_magic(head))
        return GK_KIND_LEGACY;
    if (head.len > 9 && memcmp(head.ptr + 4, "\0\0\0\0{", 5) == 0)
        return GK_KIND_SAFETENSORS;
    /* A zip of a pickle, or the bare pickle of PyTorch's older magic number. */
    if ((gk_str_starts(head, "PK\3\4") && gk_str_contains(head, "data.pkl")) ||
        (gk_str_starts(head, "\x80") && gk_str_contains(head, "\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19")))
        return GK_KIND_PYTORCH;
    return GK_KIND_OTHER;
}

gk_status gk_sniff_path(const char *path, gk_file_kind *kind, gk_error *err) {
    *kind = GK_KIND_FOLDER;
    if (gk_path_is_folder(path))
        return GK_OK;
    gk_arena arena = {0};
    const gk_source *source;
    gk_status status = gk_source_open(&arena, path, &source, err);
    if (status == GK_OK)
        *kind = gk_sniff(source);
    gk_arena_free(&arena);
    return status;
}

static bool is_all_zero(gk_str head) {
    for (size_t i = 0; i < head.len; i++)
        if (head.ptr[i])
            return false;
    return true;
}

static bool is_text(gk_str head) {
    for (size_t i = 0; i < head.len; i++)
        if ((uint8_t)head.ptr[i] < '\t')
            return false;
    return true;
}

static const char *describe_text(gk_str text) {
    if (gk_str_starts(text, "\xef\xbb\xbf"))
        text = (gk_str){text.ptr + 3, text.len - 3};
    text = gk_str_trim(text);
    if (gk_str_starts(text, "version ") && gk_str_contains(text, "oid sha256:"))
        return "a Git LFS pointer; run `git lfs pull` in its repository to get the real file";
    if (gk_str_starts(text, "<") && gk_str_ends(text, "</Error>"))
        return "a server's XML error message; download the file again with a fresh link";
    if (gk_str_starts(text, "<"))
        return "an HTML page; download the file itself (on Hugging Face, the link has /resolve/ in place of /blob/)";
    if (gk_str_starts(text, "{"))
        return "JSON text; if it belongs to a checkpoint, convert its folder";
    return "plain text; check the path, and whether a download saved an error message instead";
}

const char *gk_describe_archive(gk_str head) {
    static const struct {
        const char *magic, *what;
    } archives[] = {
        {"\x1f\x8b", "a gzip archive; unpack it with gunzip first, or if it holds one model, upgrade it as it is"},
        {"PK\3\4", "a zip archive; unpack it with unzip first"},
        {"\x28\xb5\x2f\xfd", "a Zstandard archive; unpack it with unzstd first"},
        {"\3757zXZ", "an xz archive; unpack it with unxz first"},
        {"7z\xbc\xaf", "a 7-Zip archive; unpack it first"},
        {"Rar!", "a RAR archive; unpack it first"},
        {"BZh", "a bzip2 archive; unpack it with bunzip2 first"},
    };
    for (size_t i = 0; i < GK_COUNT(archives); i++)
        if (gk_str_starts(head, archives[i].magic))
            return archives[i].what;
    return head.len > 262 && memcmp(head.ptr + 257, "ustar", 5) == 0 ? "a tar archive; unpack it with tar first" : NULL;
}

static const char *describe_other(gk_str head) {
    const char *archive = gk_describe_archive(head);
    if (head.len == 0)
        return "empty; download or copy it again";
    if (is_all_zero(head))
        return "filled with zeros where its header should be, as an unfinished download is; download it again";
    if (archive)
        return archive;
    /* The magic of the other old files, but spelled forwards. The number of a model type follows. */
    if (gk_str_starts(head, "ggml") && head.len >= 8 && memcmp(head.ptr + 6, "\0", 2) == 0)
        return head.ptr[5] == 4
                   ? "a Baichuan model for chatglm.cpp; use it with that program"
                   : "a model for chatglm.cpp or one of its forks, such as ChatGLM; use it with that program";
    if (gk_str_starts(head, "nsgg"))
        return "a llama.cpp session file, which holds no weights; name the model instead";
    return is_text(head) ? describe_text(head) : "of no kind that ggkit knows; check the path, or download it again";
}

void gk_error_set_wrong_file(gk_error *err, const gk_source *source, const char *wanted) {
    const char *path = source->path, *what = NULL;
    gk_part_name part;
    switch (gk_sniff(source)) {
    case GK_KIND_LEGACY:
        gk_error_set(err, GK_ERR_FORMAT, "%s: not %s: it is from before GGUF; upgrade it first", path, wanted);
        return;
    case GK_KIND_GGUF: what = "a GGUF file already; run, inspect or quantize it as it is"; break;
    case GK_KIND_SAFETENSORS: what = "a safetensors checkpoint; convert its folder"; break;
    case GK_KIND_PYTORCH: what = "a PyTorch checkpoint; convert its folder"; break;
    default:
        what = gk_byte_part_name_parse(path, &part) && part.number > 1
                   ? "a later byte part of a larger file; merge the parts, naming the first"
                   : describe_other(head_of(source));
    }
    gk_error_set(err, GK_ERR_FORMAT, "%s: not %s: it is %s", path, wanted, what);
}
