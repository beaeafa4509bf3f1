#include "format/split.h"

#include "format/hashes.h"

static const gk_value *set_id(const gk_plan *shard) {
    return gk_meta_get(&shard->meta, GK_KEY_SET_HASH);
}

static bool same_set(const gk_plan *a, const gk_plan *b) {
    return set_id(a) && set_id(b) ? gk_value_equal(set_id(a), set_id(b)) : set_id(a) == set_id(b);
}

static gk_status fail_foreign(const gk_plan *foreign, const gk_plan *other, gk_error *err) {
    return gk_fail(err, GK_ERR_FORMAT,
                   "%s: this shard is of another model or run than %s; get all the shards from one source",
                   foreign->path, gk_path_name(other->path));
}

/* A tool that splits or quantizes one of our files again carries our keys along in the first shard, where they no
 * longer describe the others. But it puts its split keys last, and ggkit puts them before its own. */
static bool was_split_by_us(const gk_meta *meta) {
    for (size_t i = 0; i < meta->count; i++) {
        if (gk_str_starts(meta->entries[i].key, "ggkit.hash."))
            return false;
        if (gk_str_is(meta->entries[i].key, "split.count"))
            return gk_meta_get(meta, GK_KEY_TABLE_HASH) != NULL;
    }
    return false;
}

gk_status gk_split_check(const gk_plan *model, const gk_plan *const *later, size_t count, gk_error *err) {
    const gk_plan *odd = NULL, *marked = NULL;
    bool later_agree = true;
    for (size_t i = 0; i < count; i++) {
        odd = odd || same_set(later[i], model) ? odd : later[i];
        marked = set_id(later[i]) ? later[i] : marked;
        later_agree &= same_set(later[i], later[0]);
    }
    if (!marked && !was_split_by_us(&model->meta))
        return GK_OK;
    if (odd)
        return later_agree && count > 1 ? fail_foreign(model, odd, err) : fail_foreign(odd, model, err);

    /* Sets of format version 1 have no id, so only a difference in types or shapes shows. */
    const gk_value *table = gk_meta_get(&model->meta, GK_KEY_TABLE_HASH);
    if (table && (table->type != GK_U64 || table->u != gk_table_hash(model)))
        return gk_fail(
            err, GK_ERR_FORMAT,
            "%s: its later shards do not hold the tensors that it was written with; get all the shards from one source",
            model->path);
    return GK_OK;
}
