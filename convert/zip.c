/* minizip finds and walks the directory. The place of each member is read here, because minizip 1.1, which Debian 12
 * has, ignores Zip64's wide fields on 64-bit machines, and so loses everything past 4 GiB. */
#include "convert/zip.h"

#include <libdeflate.h>
#include <stdio.h>
#include <stdlib.h>
#include <unzip.h>

#include "base/checksum.h"
#include "base/str.h"

/* In a directory entry, and in the header before a member's data. */
enum { ENTRY_SIZES = 20, ENTRY_OFFSET = 42, ENTRY_BYTES = 46, HEADER_LENGTHS = 26, ZIP64_TAG = 1 };

typedef struct lister {
    gk_arena *arena;
    const gk_source *archive;
    unzFile zip;
    FILE *inflated;
    uint64_t inflated_size;
    gk_checksum *crcs; /* Of the members that are not compressed. */
    size_t crc_count;
    uint32_t inflated_crc;
    unsigned char deflated_chunk[1 << 14], inflated_chunk[1 << 16];
} lister;

static void *start_crc(uint64_t size) {
    (void)size;
    return calloc(1, sizeof(uint32_t));
}

static void add_crc(void *crc, const void *data, size_t size) {
    *(uint32_t *)crc = libdeflate_crc32(*(uint32_t *)crc, data, size);
}

static void finish_crc(void *crc, uint8_t *out) {
    memcpy(out, crc, sizeof(uint32_t));
    free(crc);
}

static const gk_checksum_kind crc_kind = {
    {start_crc, add_crc, finish_crc}, "its member", "does not match its CRC; download it again"};

static gk_status damaged(gk_error *err) {
    return gk_fail(err, GK_ERR_FORMAT, "its zip archive is damaged or cut off; download it again");
}

/* Sets the member's name, offset and size, and gives the size that it takes in the archive. */
static bool locate(const lister *l, const unz_file_info64 *info, gk_member *member, uint64_t *stored) {
    gk_cursor entry = gk_source_cursor(l->archive, unzGetOffset64(l->zip) + ENTRY_SIZES);
    *stored = gk_cursor_u32(&entry);
    member->size = gk_cursor_u32(&entry);
    gk_cursor_take(&entry, ENTRY_OFFSET - ENTRY_SIZES - 8);
    uint64_t header = gk_cursor_u32(&entry), *wide[] = {&member->size, stored, &header};
    member->name = gk_cursor_str(&entry, info->size_filename);
    for (uint64_t end = entry.at + info->size_file_extra; !entry.overrun && entry.at + 4 <= end;) {
        uint64_t tag = gk_cursor_uint(&entry, 2), size = gk_cursor_uint(&entry, 2);
        gk_str bytes = gk_cursor_str(&entry, size);
        gk_cursor field = {.data = (const uint8_t *)bytes.ptr, .size = bytes.len};
        for (size_t i = 0; tag == ZIP64_TAG && i < GK_COUNT(wide); i++)
            if (*wide[i] == UINT32_MAX)
                *wide[i] = gk_cursor_uint(&field, 8);
    }
    gk_cursor data = gk_source_cursor(l->archive, header);
    bool found = gk_str_starts(gk_cursor_str(&data, HEADER_LENGTHS), "PK\3\4");
    uint64_t name_bytes = gk_cursor_uint(&data, 2);
    gk_cursor_take(&data, name_bytes + gk_cursor_uint(&data, 2));
    member->offset = data.at;
    return found && !entry.overrun && gk_cursor_take(&data, *stored);
}

static gk_status inflate_stream(lister *l, z_stream *stream, uint64_t offset, uint64_t stored, uint64_t size,
                                gk_error *err) {
    unsigned char *in = l->deflated_chunk, *out = l->inflated_chunk;
    for (int result = Z_OK; result != Z_STREAM_END;) {
        if (stream->avail_in == 0) {
            stream->next_in = in;
            stream->avail_in = (uInt)GK_MIN(sizeof l->deflated_chunk, stored - stream->total_in);
            GK_TRY(gk_source_read(l->archive, offset + stream->total_in, stream->avail_in, in, err));
        }
        stream->next_out = out;
        stream->avail_out = sizeof l->inflated_chunk;
        result = inflate(stream, Z_NO_FLUSH);
        if ((result != Z_OK && result != Z_STREAM_END) || stream->total_out > size)
            return result == Z_MEM_ERROR ? gk_fail_memory(err) : damaged(err);
        size_t got = sizeof l->inflated_chunk - stream->avail_out;
        add_crc(&l->inflated_crc, out, got);
        if (fwrite(out, 1, got, l->inflated) != got)
            return gk_fail_errno(err, "a temporary file", "write");
    }
    return stream->total_out == size ? GK_OK : damaged(err);
}

/* torch.save never compresses, but an archive that was packed again may be. */
static gk_status inflate_member(lister *l, gk_member *member, uint64_t stored, gk_error *err) {
    if (!l->inflated && !(l->inflated = tmpfile()))
        return gk_fail_errno(err, "a temporary file", "create");
    z_stream stream = {0};
    if (inflateInit2(&stream, -MAX_WBITS) != Z_OK)
        return gk_fail_memory(err);
    gk_status status = inflate_stream(l, &stream, member->offset, stored, member->size, err);
    inflateEnd(&stream);
    member->offset = l->inflated_size;
    l->inflated_size += member->size;
    return status;
}

static gk_status read_member(lister *l, gk_member *member, gk_error *err) {
    unz_file_info64 info;
    uint64_t stored;
    if (unzGetCurrentFileInfo64(l->zip, &info, NULL, 0, NULL, 0, NULL, 0) != UNZ_OK ||
        !locate(l, &info, member, &stored))
        return damaged(err);
    uint32_t crc = (uint32_t)info.crc; /* torch.save can be told to leave it 0. */
    if (info.compression_method == Z_DEFLATED) {
        l->inflated_crc = 0;
        GK_TRY(inflate_member(l, member, stored, err));
        return !crc || crc == l->inflated_crc ? GK_OK
                                              : gk_fail(err, GK_ERR_FORMAT, "%s %.*s %s", crc_kind.subject,
                                                        GK_STR_ARG(member->name), crc_kind.complaint);
    }
    if (info.compression_method != 0)
        return gk_fail(err, GK_ERR_UNSUPPORTED, "its member %.*s is compressed by method %lu; repack it with zip -0",
                       GK_STR_ARG(member->name), info.compression_method);
    member->source = l->archive;
    if (crc) {
        l->crcs[l->crc_count] = (gk_checksum){.offset = member->offset, .size = member->size, .name = member->name};
        memcpy(l->crcs[l->crc_count++].expected, &crc, sizeof crc);
    }
    return stored == member->size ? GK_OK : damaged(err);
}

static gk_status list(lister *l, gk_member **members, size_t *count, gk_error *err) {
    unz_global_info64 info;
    if (!l->zip || unzGetGlobalInfo64(l->zip, &info) != UNZ_OK ||
        info.number_entry > GK_MIN(l->archive->size, INT32_MAX) / ENTRY_BYTES)
        return damaged(err);
    if (!(*members = GK_NEW(l->arena, gk_member, *count = info.number_entry)) ||
        !(l->crcs = GK_NEW(l->arena, gk_checksum, *count)))
        return gk_fail_memory(err);
    for (size_t i = 0; i < *count; i++, unzGoToNextFile(l->zip))
        GK_TRY(read_member(l, &(*members)[i], err));
    GK_TRY(gk_checksums_declare(l->arena, l->archive, &crc_kind, l->crcs, l->crc_count, err));
    if (!l->inflated)
        return GK_OK;

    const gk_source *inflated;
    if (fflush(l->inflated) != 0)
        return gk_fail_errno(err, "a temporary file", "write");
    GK_TRY(gk_source_open(l->arena, gk_arena_printf(l->arena, "/dev/fd/%d", fileno(l->inflated)).ptr, &inflated, err));
    for (gk_member *member = *members; member < *members + *count; member++)
        member->source = member->source ? member->source : inflated;
    return GK_OK;
}

gk_status gk_zip_list(gk_arena *arena, const gk_source *archive, gk_member **members, size_t *count, gk_error *err) {
    lister l = {.arena = arena, .archive = archive, .zip = unzOpen64(archive->path)};
    gk_status status = list(&l, members, count, err);
    unzClose(l.zip);
    if (l.inflated)
        fclose(l.inflated);
    return status;
}
