/* SentencePiece's model file: the few fields of its protocol buffer that a vocabulary needs. */
#include "base/half.h"
#include "convert/tokenizer.h"

/* Field numbers, by message. */
enum { MODEL_PIECE = 1, MODEL_TRAINER = 2, MODEL_NORMALIZER = 3 };
enum { PIECE_TEXT = 1, PIECE_SCORE = 2, PIECE_TYPE = 3 };
enum { TRAINER_TYPE = 3, TRAINER_SPACE_LAST = 24, TRAINER_UNKNOWN = 40, TRAINER_BOS, TRAINER_EOS, TRAINER_PADDING };
enum { NORMALIZER_RULES = 2, NORMALIZER_PREFIX = 3, NORMALIZER_SQUEEZE = 4 };
enum { TYPE_UNIGRAM = 1, TYPE_BPE = 2 };

typedef struct field {
    uint64_t number, value;
    gk_cursor body; /* Of a string or a message. */
} field;

static uint64_t varint(gk_cursor *cursor) {
    uint64_t value = 0, byte = 0x80;
    for (int shift = 0; byte & 0x80 && shift < 64; shift += 7) {
        byte = gk_cursor_uint(cursor, 1);
        value |= (byte & 0x7f) << shift;
    }
    return value;
}

/* False at the end, and after a fault, which sets the cursor's `overrun`. */
static bool next_field(gk_cursor *cursor, field *out) {
    if (!gk_cursor_left(cursor))
        return false;
    uint64_t tag = varint(cursor);
    *out = (field){.number = tag >> 3};
    switch (tag & 7) {
    case 0: out->value = varint(cursor); break;
    case 1: out->value = gk_cursor_uint(cursor, 8); break;
    case 5: out->value = gk_cursor_uint(cursor, 4); break;
    case 2:
        out->body.size = varint(cursor);
        out->body.data = gk_cursor_take(cursor, out->body.size);
        break;
    default: cursor->overrun = true;
    }
    return !cursor->overrun;
}

static gk_status read_piece(gk_draft *draft, gk_cursor *message, gk_error *err) {
    gk_draft_token token = {.type = GK_TOKEN_NORMAL};
    for (field f; next_field(message, &f);) {
        if (f.number == PIECE_TEXT)
            token.text = (gk_str){(const char *)f.body.data, f.body.size};
        else if (f.number == PIECE_SCORE)
            token.score = gk_f32_from_bits((uint32_t)f.value);
        else if (f.number == PIECE_TYPE && f.value >= GK_TOKEN_NORMAL && f.value <= GK_TOKEN_BYTE)
            token.type = (int32_t)f.value;
    }
    /* GGUF matches and prints a user-defined token as it is spelled, and this one's mark stands for a space. */
    if (token.type == GK_TOKEN_USER && gk_str_contains(token.text, "\u2581"))
        token.type = GK_TOKEN_NORMAL;
    return gk_draft_put(draft, (int64_t)gk_draft_count(draft), token, err);
}

static gk_status read_trainer(gk_draft *draft, gk_cursor *message, gk_error *err) {
    gk_vocab *vocab = &draft->vocab;
    int32_t *ids[] = {&vocab->unknown, &vocab->bos, &vocab->eos, &vocab->padding};
    for (field f; next_field(message, &f);) {
        if ((f.number == TRAINER_TYPE && f.value > TYPE_BPE) || (f.number == TRAINER_SPACE_LAST && f.value))
            return gk_fail(err, GK_ERR_UNSUPPORTED,
                           "%s: this SentencePiece model %s; supported: BPE and unigram, with "
                           "spaces before words",
                           draft->path,
                           f.number == TRAINER_TYPE ? "cuts into words or characters" : "puts spaces after words");
        if (f.number == TRAINER_TYPE)
            vocab->kind = f.value == TYPE_BPE ? GK_VOCAB_SPM : GK_VOCAB_UNIGRAM;
        else if (f.number >= TRAINER_UNKNOWN && f.number <= TRAINER_PADDING)
            *ids[f.number - TRAINER_UNKNOWN] = (int32_t)f.value;
    }
    return GK_OK;
}

static void read_normalizer(gk_draft *draft, gk_cursor *message) {
    for (field f; next_field(message, &f);) {
        if (f.number == NORMALIZER_PREFIX)
            draft->vocab.add_space_prefix = f.value;
        else if (f.number == NORMALIZER_SQUEEZE)
            draft->vocab.remove_extra_whitespaces = f.value;
        else if (f.number == NORMALIZER_RULES)
            draft->vocab.charsmap = gk_arena_str(&draft->plan->arena, (gk_str){(const char *)f.body.data, f.body.size});
    }
}

gk_status gk_draft_sentencepiece(gk_draft *draft, const gk_source *source, gk_error *err) {
    /* The defaults of the format's schema. */
    draft->vocab = (gk_vocab){.kind = GK_VOCAB_UNIGRAM,
                              .unknown = 0,
                              .bos = 1,
                              .eos = 2,
                              .eot = -1,
                              .padding = -1,
                              .add_space_prefix = true,
                              .remove_extra_whitespaces = true};
    gk_cursor cursor = gk_source_cursor(source, 0);
    bool whole = false;
    for (field f; next_field(&cursor, &f); cursor.overrun = f.body.overrun) {
        if (f.number == MODEL_PIECE)
            GK_TRY(read_piece(draft, &f.body, err));
        else if (f.number == MODEL_TRAINER)
            GK_TRY(read_trainer(draft, &f.body, err));
        else if (f.number == MODEL_NORMALIZER)
            read_normalizer(draft, &f.body);
        whole |= f.number == MODEL_NORMALIZER;
    }
    if (cursor.overrun || !whole)
        return gk_fail(err, GK_ERR_FORMAT, "%s: this SentencePiece model is damaged or cut off; download it again",
                       draft->path);
    draft->vocab.add_bos = draft->vocab.kind == GK_VOCAB_SPM;
    if (draft->vocab.kind == GK_VOCAB_SPM && gk_strmap_get(&draft->ids, gk_cstr("<0x80>")) < 0)
        draft->vocab.flags |= GK_VOCAB_FUSE_UNKNOWN;
    return GK_OK;
}
