#include "convert/shards.h"

#include <stdlib.h>

static bool alike(const gk_tensor *a, const gk_tensor *b) {
    return a->type == b->type && gk_tensor_same_shape(a, b);
}

/* With no `b`, compares with zeros. */
static gk_status compare_rows(const gk_tensor *a, const gk_tensor *b, bool *equal, gk_error *err) {
    size_t size = gk_tensor_row_bytes(a);
    char *left = calloc(size + 1, 1), *right = calloc(size + 1, 1);
    gk_status status = left && right ? GK_OK : gk_fail_memory(err);
    *equal = true;
    for (int64_t row = 0; status == GK_OK && *equal && size && row < gk_tensor_rows(a); row++) {
        status = gk_tensor_read(a, row, 1, left, err);
        if (status == GK_OK && b)
            status = gk_tensor_read(b, row, 1, right, err);
        *equal = memcmp(left, right, size) == 0;
    }
    free(left);
    free(right);
    return status;
}

gk_status gk_tensors_equal(const gk_tensor *a, const gk_tensor *b, bool *equal, gk_error *err) {
    *equal = alike(a, b);
    if (!*equal || (a->read == b->read && a->state == b->state && a->source == b->source && a->offset == b->offset))
        return GK_OK;
    return compare_rows(a, b, equal, err);
}

static gk_status agree(const gk_tensor *a, const gk_tensor *b, bool *agreed, gk_error *err) {
    *agreed = alike(a, b);
    return a->rank == 1 ? gk_tensors_equal(a, b, agreed, err) : GK_OK;
}

/* How many parts agree with `part`, itself included, and one that does not. */
static gk_status count_votes(const gk_tensor *parts, size_t count, size_t part, size_t *votes, size_t *against,
                             gk_error *err) {
    *votes = 0;
    for (size_t i = count; i-- > 0;) {
        bool agreed;
        GK_TRY(agree(&parts[part], &parts[i], &agreed, err));
        *votes += agreed;
        *against = agreed ? *against : i;
    }
    return GK_OK;
}

static gk_status check_agreement(const gk_tensor *parts, const char *const *paths, size_t count, gk_error *err) {
    size_t votes, other = 0;
    GK_TRY(count_votes(parts, count, 0, &votes, &other, err));
    if (votes == count)
        return GK_OK;
    size_t other_votes, unused = 0;
    GK_TRY(count_votes(parts, count, other, &other_votes, &unused, err));
    size_t foreign = other_votes > votes ? 0 : other;
    return gk_fail(err, GK_ERR_FORMAT,
                   "%s: its tensor %.*s does not agree with that of %s, so %s is damaged or of another model; "
                   "download %s again",
                   paths[foreign], GK_STR_ARG(parts->name), gk_path_name(paths[foreign ? 0 : other]),
                   votes == other_votes ? "one of the two" : "this shard", votes == other_votes ? "both" : "it");
}

gk_status gk_shards_check(const gk_tensor *parts, const char *const *paths, size_t count, bool may_repeat,
                          gk_error *err) {
    GK_TRY(check_agreement(parts, paths, count, err));
    for (size_t i = 1; i < count && parts->rank > 1 && !may_repeat; i++) {
        bool zero, equal; /* A layer that was added to a trained model starts with matrices of zeros. */
        GK_TRY(compare_rows(&parts[i], NULL, &zero, err));
        for (size_t j = 0; j < i && !zero; j++) {
            GK_TRY(gk_tensors_equal(&parts[i], &parts[j], &equal, err));
            if (equal)
                return gk_fail(err, GK_ERR_FORMAT,
                               "%s: it has the same slice of %.*s as %s, so one shard was saved twice; download both "
                               "again",
                               paths[i], GK_STR_ARG(parts->name), gk_path_name(paths[j]));
        }
    }
    return GK_OK;
}
