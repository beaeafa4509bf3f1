/* A digest needs its bytes in order, and threads read them in any. So a range remembers how far it has been hashed: a
 * read that lies ahead first fetches the gap, which is usually still in the page cache, and one behind is passed over.
 * No byte is read more than one extra time. */
#include "base/checksum.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/str.h"

enum { GAP_BYTES = 1 << 18, SETTLE_BYTES = 64 << 20 };

typedef struct {
    gk_checksum checksum;
    uint64_t reach; /* The furthest end of this range and of those before it, so that overlapping ones are found. */
    uint64_t next;  /* The first byte not yet hashed. */
    void *state;
    atomic_bool used;
    bool damaged;
} range;

struct gk_checksums {
    struct gk_checksums *next;
    const gk_checksum_kind *kind;
    range *ranges;
    size_t count;
    atomic_bool enforced;
    pthread_mutex_t lock;
};

static uint64_t end_of(const range *r) {
    return r->checksum.offset + r->checksum.size;
}

static int compare_offsets(const void *left, const void *right) {
    const range *a = left, *b = right;
    return (a->checksum.offset > b->checksum.offset) - (a->checksum.offset < b->checksum.offset);
}

static void release(void *object) {
    struct gk_checksums *set = object;
    for (range *r = set->ranges; r < set->ranges + set->count; r++)
        if (r->state)
            set->kind->digest.finish(r->state, (uint8_t[GK_DIGEST_BYTES]){0});
    pthread_mutex_destroy(&set->lock);
}

gk_status gk_checksums_declare(gk_arena *arena, const gk_source *source, const gk_checksum_kind *kind,
                               const gk_checksum *list, size_t count, gk_error *err) {
    struct gk_checksums *set = GK_NEW(arena, struct gk_checksums, 1);
    range *ranges = GK_NEW(arena, range, count);
    if (!set || !ranges || pthread_mutex_init(&set->lock, NULL) != 0)
        return gk_fail_memory(err);
    for (size_t i = 0; i < count; i++)
        ranges[i] = (range){.checksum = list[i], .next = list[i].offset};
    qsort(ranges, count, sizeof *ranges, compare_offsets);
    for (size_t i = 0; i < count; i++)
        ranges[i].reach = GK_MAX(end_of(&ranges[i]), i ? ranges[i - 1].reach : 0);
    set->kind = kind;
    set->ranges = ranges;
    set->count = count;
    if (!gk_arena_defer(arena, release, set))
        return gk_fail_memory(err);
    set->next = source->checksums;
    ((gk_source *)source)->checksums = set;
    return GK_OK;
}

void gk_checksums_forget(const gk_source *source) {
    ((gk_source *)source)->checksums = NULL;
}

/* The next range after `last` (NULL at first) that meets the bytes from `start` to `end`, or NULL. */
static range *next_range(const struct gk_checksums *set, range *last, uint64_t start, uint64_t end) {
    size_t low = last ? (size_t)(last - set->ranges) + 1 : 0, high = last ? low : set->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (set->ranges[middle].reach <= start)
            low = middle + 1;
        else
            high = middle;
    }
    for (range *r = set->ranges + low; r < set->ranges + set->count && r->checksum.offset < end; r++)
        if (end_of(r) > start)
            return r;
    return NULL;
}

void gk_checksums_touch(const gk_source *source, uint64_t offset, uint64_t size) {
    for (const struct gk_checksums *set = source->checksums; set; set = set->next)
        for (range *r = NULL; (r = next_range(set, r, offset, offset + size));)
            r->used = true;
}

void gk_checksums_enforce(const gk_source *source) {
    for (struct gk_checksums *set = source->checksums; set; set = set->next)
        set->enforced = true;
}

static gk_status hash_gap(const gk_source *source, const gk_digest *digest, range *r, uint64_t end, gk_error *err) {
    void *bytes = malloc(GAP_BYTES);
    gk_status status = bytes ? GK_OK : gk_fail_memory(err);
    while (status == GK_OK && r->next < end) {
        size_t size = GK_MIN(end - r->next, GAP_BYTES);
        if ((status = gk_source_read_unchecked(source, r->next, size, bytes, err)) == GK_OK) {
            digest->add(r->state, bytes, size);
            r->next += size;
        }
    }
    free(bytes);
    return status;
}

/* Hashes the range up to `end`. `data` holds the source's bytes from `start` to `end`, which may be none. */
static gk_status advance(const gk_source *source, const gk_checksum_kind *kind, range *r, uint64_t start, uint64_t end,
                         const char *data, gk_error *err) {
    end = GK_MIN(end, end_of(r));
    if (r->next < end) {
        if (!r->state && !(r->state = kind->digest.start(r->checksum.size)))
            return gk_fail_memory(err);
        if (r->next < start)
            GK_TRY(hash_gap(source, &kind->digest, r, start, err));
        if (r->next < end)
            kind->digest.add(r->state, data + (r->next - start), end - r->next);
        r->next = end;
    }
    if (r->state && r->next == end_of(r)) {
        uint8_t found[GK_DIGEST_BYTES] = {0};
        kind->digest.finish(r->state, found);
        r->state = NULL;
        r->damaged = memcmp(found, r->checksum.expected, sizeof found) != 0;
    }
    if (r->damaged)
        return gk_fail(err, GK_ERR_FORMAT, "%s: %s %.*s%s%s", source->path, kind->subject, GK_STR_ARG(r->checksum.name),
                       r->checksum.name.len ? " " : "", kind->complaint);
    return GK_OK;
}

static gk_status advance_locked(const gk_source *source, struct gk_checksums *set, range *r, uint64_t start,
                                uint64_t end, const char *data, gk_error *err) {
    pthread_mutex_lock(&set->lock);
    gk_status status = advance(source, set->kind, r, start, end, data, err);
    pthread_mutex_unlock(&set->lock);
    return status;
}

gk_status gk_checksums_feed(const gk_source *source, uint64_t offset, const void *data, size_t size, gk_error *err) {
    gk_checksums_touch(source, offset, size);
    for (struct gk_checksums *set = source->checksums; set; set = set->next)
        for (range *r = NULL; set->enforced && (r = next_range(set, r, offset, offset + size));)
            GK_TRY(advance_locked(source, set, r, offset, offset + size, data, err));
    return GK_OK;
}

static gk_status settle(const gk_source *source, struct gk_checksums *set, range *r, const gk_progress *progress,
                        gk_error *err) {
    pthread_mutex_lock(&set->lock);
    uint64_t at = r->next;
    pthread_mutex_unlock(&set->lock);
    do {
        if (at < end_of(r))
            GK_TRY(gk_progress_report(progress, "checking", at, source->size, err));
        at = GK_MIN(at + SETTLE_BYTES, end_of(r));
        GK_TRY(advance_locked(source, set, r, at, at, "", err));
    } while (at < end_of(r));
    return GK_OK;
}

gk_status gk_checksums_settle(const gk_source *source, const gk_progress *progress, gk_error *err) {
    for (struct gk_checksums *set = source->checksums; set; set = set->next)
        for (range *r = set->ranges; r < set->ranges + set->count; r++)
            if (r->used)
                GK_TRY(settle(source, set, r, progress, err));
    return GK_OK;
}
