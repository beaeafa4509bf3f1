/* Parsing an old file under one reading, and the search for the reading that fits. A trial allocates nothing; the
 * same code then runs again to keep what it finds. */
#include <inttypes.h>

#include "format/legacy/dialect.h"
#include "format/legacy/retired.h"
#include "format/limits.h"
#include "format/sniff.h"

#define DAMAGED "; the file is damaged, so fetch it again"
#define CUT_OFF "; the file is cut off, so fetch it again"

enum { MAX_NAME = 255, MAX_RECORD = 5 * 4 + MAX_NAME };
enum { FTYPE_Q4_2 = 5, FTYPE_Q4_3 = 6, FTYPE_Q8_0 = 7 };

typedef struct trial {
    gk_reading reading;
    const gk_source *source;
    uint64_t tokens, records; /* How far it got. */
    bool marked;
} trial;

/* ---- Header */

static uint64_t header_offset(const gk_legacy_container *container) {
    return container->version ? 8 : 4;
}

static bool next_field(const char **names, gk_cursor *words, gk_str *name, uint32_t *value) {
    *name = gk_take_word(names, " ");
    *value = name->len ? gk_cursor_u32(words) : 0;
    return name->len > 0;
}

/* The first field of that name, and its position; 0 if there is none. */
static uint32_t field(const trial *t, gk_str wanted, uint64_t *end) {
    gk_cursor words = gk_source_cursor(t->source, header_offset(t->reading.container));
    gk_str name;
    uint32_t value;
    for (const char *names = t->reading.dialect->fields; next_field(&names, &words, &name, &value);)
        if (gk_str_equal(name, wanted))
            break;
    *end = words.at;
    return value;
}

static gk_status try_header(trial *t, gk_error *err) {
    gk_cursor words = gk_source_cursor(t->source, header_offset(t->reading.container));
    gk_str name;
    uint32_t value;
    uint64_t first_end;
    for (const char *names = t->reading.dialect->fields; next_field(&names, &words, &name, &value);) {
        if (words.overrun)
            return gk_fail(err, GK_ERR_FORMAT, "it ends within its header" CUT_OFF);
        if (field(t, name, &first_end) != value || (first_end != words.at && value == 0))
            return gk_fail(err, GK_ERR_FORMAT, "its header contradicts itself" DAMAGED);
    }
    t->reading.vocab_offset = words.at;
    t->reading.token_count = field(t, gk_cstr("n_vocab"), &first_end);
    t->reading.ftype = field(t, gk_cstr("ftype"), &first_end);
    return GK_OK;
}

void gk_reading_header(const gk_reading *reading, const gk_source *source, gk_legacy *legacy) {
    gk_cursor words = gk_source_cursor(source, header_offset(reading->container));
    gk_str name;
    uint32_t value;
    for (const char *names = reading->dialect->fields; next_field(&names, &words, &name, &value);) {
        bool real = gk_str_is(name, "alibi_max") || gk_str_is(name, "clip");
        gk_meta_set(&legacy->plan->meta, name, gk_value_from_bits(real ? GK_F32 : GK_U32, value));
    }
}

/* ---- Vocabulary */

static bool is_scored(const gk_reading *reading) {
    return (reading->container->scored && !reading->dialect->unscored) || reading->dialect->family == GK_FAMILY_REPLIT;
}

/* GPT4All's first files list one token fewer than they declare, so the embedding starts where the last should. */
static bool lacks_last_token(const gk_reading *reading, gk_cursor cursor) {
    const char *name = "tok_embeddings.weight";
    return reading->dialect->family == GK_FAMILY_LLAMA && gk_cursor_u32(&cursor) == 2 &&
           gk_cursor_u32(&cursor) == strlen(name) && gk_cursor_take(&cursor, 12) &&
           gk_str_is(gk_cursor_str(&cursor, strlen(name)), name);
}

/* `tokens` and `scores` may be NULL. */
static gk_status walk_tokens(trial *t, gk_str *tokens, float *scores, gk_error *err) {
    gk_reading *reading = &t->reading;
    gk_cursor cursor = gk_source_cursor(t->source, reading->vocab_offset);
    if (reading->token_count > GK_MAX_TOKENS)
        return gk_fail(err, GK_ERR_LIMIT, "its header claims %" PRIu32 " tokens, past the limit of %d" DAMAGED,
                       reading->token_count, GK_MAX_TOKENS);
    for (t->tokens = 0; t->tokens < reading->token_count; t->tokens++) {
        if (t->tokens == reading->token_count - 1 && lacks_last_token(reading, cursor))
            break;
        uint32_t len = gk_cursor_u32(&cursor) & INT32_MAX; /* GPT4All's MPT files flag special tokens in bit 31. */
        gk_str text = gk_cursor_str(&cursor, len);
        float score = is_scored(reading) ? gk_cursor_f32(&cursor) : 0;
        if (cursor.overrun || len > GK_MAX_STRING_BYTES)
            return gk_fail(err, GK_ERR_FORMAT,
                           "its vocabulary breaks off at token %" PRIu64 " of %" PRIu32
                           "; the file is cut off or damaged, so fetch it again",
                           t->tokens, reading->token_count);
        if (tokens)
            tokens[t->tokens] = text;
        if (scores)
            scores[t->tokens] = score;
    }
    /* The merges of ggcc are those that the tokens give again. */
    uint64_t end, halves = field(t, gk_cstr("n_merges"), &end) ? 2 * (uint64_t)gk_cursor_u32(&cursor) : 0;
    for (; halves > 0 && !cursor.overrun; halves--)
        gk_cursor_take(&cursor, gk_cursor_u32(&cursor));
    if (cursor.overrun)
        return gk_fail(err, GK_ERR_FORMAT, "it ends within its merges" CUT_OFF);
    reading->records_offset = cursor.at;
    return GK_OK;
}

gk_status gk_reading_tokens(const gk_reading *reading, const gk_source *source, gk_legacy *legacy, gk_error *err) {
    gk_arena *arena = &legacy->plan->arena;
    gk_str *tokens = GK_NEW(arena, gk_str, reading->token_count);
    float *scores = is_scored(reading) ? GK_NEW(arena, float, reading->token_count) : NULL;
    GK_TRY(gk_arena_check(arena, err));
    trial t = {.reading = *reading, .source = source};
    GK_TRY(walk_tokens(&t, tokens, scores, err));
    legacy->token_count = reading->token_count;
    legacy->tokens = tokens;
    legacy->scores = scores;
    legacy->lacks_last_token = t.tokens < reading->token_count;
    if (legacy->lacks_last_token)
        tokens[t.tokens] = gk_cstr("");
    return GK_OK;
}

/* ---- Tensor records */

static const gk_type *type_of(const gk_reading *reading, uint32_t id) {
    /* For a day or less, three types had the id of another. The header's ftype was right throughout. */
    if (reading->generation == 1 && id == 6 && reading->ftype == FTYPE_Q8_0)
        id = GK_TYPE_Q8_0;
    else if (reading->generation == 1 && id == reading->ftype && (id == FTYPE_Q4_2 || id == FTYPE_Q4_3))
        id = id == FTYPE_Q4_2 ? GK_TYPE_Q4_2 : GK_TYPE_Q4_3;
    const gk_type *type = gk_type_of_generation(id, reading->generation);
    return type && reading->small_k ? gk_type_of_small_k(id) : type;
}

static bool is_name(gk_str name) {
    for (size_t i = 0; i < name.len; i++)
        if (name.ptr[i] <= ' ' || name.ptr[i] > '~')
            return false;
    return name.len > 0;
}

/* Reads into `bytes`, where the name stays, and not through the mapping, which would keep pages from all over a large
 * file resident. */
static gk_status read_record(trial *t, uint64_t at, uint8_t bytes[MAX_RECORD], gk_tensor *out, gk_error *err) {
    gk_cursor cursor = {.data = bytes, .size = GK_MIN(t->source->size - at, (uint64_t)MAX_RECORD)};
    GK_TRY(gk_source_read(t->source, at, cursor.size, bytes, err));
    uint32_t rank = gk_cursor_u32(&cursor), name_len = gk_cursor_u32(&cursor), id = gk_cursor_u32(&cursor);
    *out = (gk_tensor){.type = type_of(&t->reading, id), .rank = rank == 2 ? 2 : 1, .dim = {1, 1, 1, 1}};
    for (int i = 0; i < out->rank; i++)
        out->dim[i] = gk_cursor_u32(&cursor);
    out->name = gk_cursor_str(&cursor, name_len);
    if (rank > 2 || name_len > MAX_NAME || (!cursor.overrun && (rank == 0 || !is_name(out->name))))
        return gk_fail(err, GK_ERR_FORMAT, "no tensor record starts at byte %" PRIu64 DAMAGED, at);
    if (cursor.overrun)
        return gk_fail(err, GK_ERR_FORMAT, "it ends within the tensor record at byte %" PRIu64 CUT_OFF, at);
    t->records++;
    if (!out->type)
        return gk_fail(err, GK_ERR_FORMAT, "tensor %.*s has the unknown type %" PRIu32 DAMAGED, GK_STR_ARG(out->name),
                       id);
    if (!gk_tensor_shape_is_valid(out) || gk_tensor_elements(out) == 0)
        return gk_fail(err, GK_ERR_FORMAT, "tensor %.*s has the impossible shape %s" DAMAGED, GK_STR_ARG(out->name),
                       gk_tensor_shape(out).text);
    out->source = t->source;
    out->offset = gk_align_up(at + cursor.at, t->reading.aligned ? GK_LEGACY_ALIGNMENT : 1);
    return GK_OK;
}

/* `plan` may be NULL. */
static gk_status walk_records(trial *t, gk_plan *plan, gk_error *err) {
    for (uint64_t at = t->reading.records_offset; at < t->source->size;) {
        uint8_t bytes[MAX_RECORD];
        gk_tensor tensor;
        GK_TRY(read_record(t, at, bytes, &tensor, err));
        at = tensor.offset + gk_tensor_bytes(&tensor);
        if (at > t->source->size)
            return gk_fail(err, GK_ERR_FORMAT, "it ends within tensor %.*s, at least %" PRIu64 " bytes short" CUT_OFF,
                           GK_STR_ARG(tensor.name), at - t->source->size);
        if (t->records > GK_MAX_TENSORS)
            return gk_fail(err, GK_ERR_LIMIT, "it has more tensors than the limit of %d" DAMAGED, GK_MAX_TENSORS);
        t->marked |= gk_str_ends(tensor.name, t->reading.dialect->marker);
        if (plan) {
            tensor.name = gk_arena_str(&plan->arena, tensor.name);
            GK_TRY(gk_plan_add(plan, &tensor, err));
        }
    }
    return GK_OK;
}

gk_status gk_reading_tensors(const gk_reading *reading, const gk_source *source, gk_legacy *legacy, gk_error *err) {
    trial t = {.reading = *reading, .source = source};
    return gk_error_within(err, walk_records(&t, legacy->plan, err), source->path);
}

/* ---- The search */

typedef struct search {
    trial best;
    gk_error error; /* Of `best`. */
} search;

static void keep_if_further(search *s, const trial *t, const gk_error *error) {
    bool further = t->records != s->best.records ? t->records > s->best.records : t->tokens > s->best.tokens;
    if (further || s->error.status == GK_OK) {
        s->best = *t;
        s->error = *error;
    }
}

static bool try_records(search *s, trial t) {
    gk_error error;
    if (walk_records(&t, NULL, &error) == GK_OK) {
        /* Only LLaMA had vocabulary-only files. */
        if (t.marked || (t.records == 0 && t.tokens > 0 && t.reading.dialect->family == GK_FAMILY_LLAMA)) {
            s->best = t;
            return true;
        }
        gk_error_set(&error, GK_ERR_UNSUPPORTED,
                     "its tensors are not those of any family that ggkit knows; it is cut off, or else another kind "
                     "of model, which must be converted again from its checkpoint");
    }
    keep_if_further(s, &t, &error);
    return false;
}

/* Tries each way of storing tensors that the header leaves open. */
static bool try_storage(search *s, trial t) {
    gk_reading *reading = &t.reading;
    const gk_legacy_container *container = reading->container;
    uint32_t marked_version = reading->ftype / 1000;
    int first = marked_version ? (int)marked_version + 1 : container->generation, last = first;
    gk_family family = reading->dialect->family;
    if (!marked_version && !strcmp(container->name, "ggml") && (family == GK_FAMILY_MPT || family == GK_FAMILY_REPLIT))
        first = 2, last = 3; /* These came after generation 1, but did not say so at first. */
    bool may_be_padded = !strcmp(container->name, "ggmf"); /* By the GPTQ importer. */
    for (reading->generation = first; reading->generation <= last; reading->generation++)
        for (int padded = 0; padded <= may_be_padded; padded++)
            for (int small_k = 0; small_k <= (reading->generation == 3); small_k++) {
                reading->aligned = container->aligned || padded;
                reading->small_k = small_k;
                if (try_records(s, t))
                    return true;
            }
    return false;
}

static bool try_dialect(search *s, trial t) {
    gk_error error;
    gk_status status = try_header(&t, &error);
    if (status == GK_OK && !t.reading.dialect->marker && s->best.records == 0) {
        s->best = t;
        return true;
    }
    if (status == GK_OK && !t.reading.dialect->marker)
        return false;
    if (status == GK_OK)
        status = walk_tokens(&t, NULL, NULL, &error);
    if (status == GK_OK && t.reading.ftype >= 3000)
        status = gk_fail(&error, GK_ERR_FORMAT, "its header has the unknown ftype %" PRIu32 DAMAGED, t.reading.ftype);
    if (status == GK_OK)
        return try_storage(s, t);
    keep_if_further(s, &t, &error);
    return false;
}

/* ---- When no reading fits
 *
 * Many programs borrowed these magics for layouts of their own, so a file that does not parse may well be whole. Damage
 * seldom spoils more than one of header, vocabulary and tensor names, while a foreign file seldom has two of them. */

static uint32_t field_named(const trial *t, const char *name) {
    uint64_t end;
    return field(t, gk_cstr(name), &end);
}

static bool has_likely_header(trial t) {
    enum { MAX_WIDTH = 1 << 16, MAX_LABEL = 18 };
    uint32_t width = field_named(&t, "n_embd"), heads = field_named(&t, "n_head"), layers = field_named(&t, "n_layer");
    return try_header(&t, NULL) == GK_OK && t.reading.token_count > 0 && t.reading.token_count <= GK_MAX_TOKENS &&
           t.reading.ftype < 3000 && t.reading.ftype % 1000 <= MAX_LABEL && width > 0 && width <= MAX_WIDTH &&
           heads > 0 && width % heads == 0 && layers > 0 && layers <= GK_MAX_LAYERS;
}

/* Short texts, for as far as the file goes. Empty ones prove nothing, as any run of zeros reads as those. */
static bool has_likely_vocabulary(const trial *t) {
    enum { TOKENS = 16, MAX_EMPTY = 8, MAX_LENGTH = 64 };
    uint64_t header_end;
    field(t, gk_cstr(""), &header_end);
    gk_cursor cursor = gk_source_cursor(t->source, header_end);
    for (int i = 0, empty = 0; i < TOKENS && !cursor.overrun; i++) {
        uint32_t len = gk_cursor_u32(&cursor);
        empty += len == 0;
        if (len > MAX_LENGTH || empty > MAX_EMPTY)
            return false;
        gk_cursor_take(&cursor, len + (is_scored(&t->reading) ? sizeof(float) : 0));
    }
    return true;
}

/* Looks for a tensor record at every byte, since damage may have hidden where the vocabulary ends. */
static bool has_likely_tensor(const trial *t) {
    enum { REACH = 16 << 20 }; /* Past any vocabulary. */
    gk_cursor head = {.data = t->source->data, .size = GK_MIN(t->source->size, (uint64_t)REACH)};
    for (; head.at < head.size; head.at++) {
        if (head.data[head.at] != 1 && head.data[head.at] != 2)
            continue;
        gk_cursor record = head;
        uint32_t rank = gk_cursor_u32(&record), name_len = gk_cursor_u32(&record);
        if (rank <= 2 && name_len <= MAX_NAME && gk_cursor_take(&record, 4 + 4 * rank) &&
            gk_family_may_start_with(t->reading.dialect->family, gk_cursor_str(&record, name_len)))
            return true;
    }
    return false;
}

/* A lost sector takes the header and the first tokens at once, but leaves zeros. */
static bool is_wiped_after(const gk_source *source, uint64_t offset) {
    static const uint8_t zeros[256];
    return source->size >= offset + sizeof zeros && memcmp(source->data + offset, zeros, sizeof zeros) == 0;
}

/* If some reading reached the tensors, their names must agree too. */
static bool resembles(const trial *t, bool reached_tensors) {
    enum { LONGEST_HEADER = 52 };
    if (!strstr(GK_SHARED_CONTAINERS, t->reading.container->name) || t->source->size < LONGEST_HEADER)
        return true;
    if (!t->reading.dialect->marker)
        return false;
    bool header = has_likely_header(*t), vocabulary = has_likely_vocabulary(t);
    if (header && vocabulary && !reached_tensors)
        return true;
    return (header || vocabulary || is_wiped_after(t->source, LONGEST_HEADER)) && has_likely_tensor(t);
}

static bool occurs_in(const gk_dialect *dialect, const gk_legacy_container *container) {
    return strstr(dialect->containers, container->name) != NULL;
}

/* The error of the furthest reading that the file resembles. False if it resembles none. */
static bool diagnose(trial t, bool reached_tensors, gk_error *error) {
    search all = {0};
    for (size_t i = 0; (t.reading.dialect = gk_dialect_at(i)); i++) {
        search one = {0};
        if (occurs_in(t.reading.dialect, t.reading.container) && resembles(&t, reached_tensors)) {
            try_dialect(&one, t);
            keep_if_further(&all, &one.best, &one.error);
        }
    }
    *error = all.error;
    return all.best.source != NULL;
}

/* ---- The whole */

/* If only the magic is known, this is its first container. NULL if not even that is. */
static const gk_legacy_container *find_container(const gk_source *source, uint32_t *version) {
    gk_cursor cursor = gk_source_cursor(source, 0);
    uint32_t magic = gk_cursor_u32(&cursor), word = gk_cursor_u32(&cursor);
    const gk_legacy_container *container, *found = NULL;
    for (size_t i = 0; (container = gk_container_at(i)); i++)
        if (container->magic == magic && (!found || container->version == word))
            found = container;
    *version = found && (!found->version || cursor.overrun) ? found->version : word;
    return found;
}

gk_status gk_reading_find(const gk_source *source, gk_reading *out, gk_error *err) {
    uint32_t version;
    const gk_legacy_container *container = find_container(source, &version);
    if (!container)
        return gk_fail_wrong_file(err, source, "a GGML-era model file");
    trial t = {.reading.container = container, .source = source};
    search s = {0};
    for (size_t i = 0; version == container->version && (t.reading.dialect = gk_dialect_at(i)); i++)
        if (occurs_in(t.reading.dialect, container) && try_dialect(&s, t)) {
            *out = s.best.reading;
            return GK_OK;
        }
    gk_error error;
    if (!diagnose(t, s.best.records > 0, &error))
        return gk_fail(err, GK_ERR_UNSUPPORTED,
                       "%s: it is a %s container of no kind that ggkit knows; use it with the program that it was "
                       "made for",
                       source->path, container->name);
    if (version != container->version)
        return gk_fail(err, GK_ERR_FORMAT, "%s: %s has no version %" PRIu32 DAMAGED, source->path, container->name,
                       version);
    gk_error_set(err, error.status, "%s: %s", source->path, error.message);
    return error.status == GK_OK ? GK_ERR_FORMAT : error.status;
}
