/* The pickle stack machine, for the binary opcodes of protocols 2 to 5 that plain data needs. */
#include "convert/pickle.h"

#include <inttypes.h>

#include "base/str.h"
#include "format/limits.h"

/* Named as in Python's pickletools. */
enum {
    MARK = '(',
    EMPTY_TUPLE = ')',
    STOP = '.',
    BINBYTES = 'B',
    SHORT_BINBYTES = 'C',
    BINFLOAT = 'G',
    BININT = 'J',
    BININT1 = 'K',
    BININT2 = 'M',
    NONE = 'N',
    BINPERSID = 'Q',
    REDUCE = 'R',
    BINSTRING = 'T',
    SHORT_BINSTRING = 'U',
    BINUNICODE = 'X',
    EMPTY_LIST = ']',
    APPEND = 'a',
    BUILD = 'b',
    GLOBAL = 'c',
    APPENDS = 'e',
    BINGET = 'h',
    INST = 'i',
    LONG_BINGET = 'j',
    BINPUT = 'q',
    LONG_BINPUT = 'r',
    SETITEM = 's',
    TUPLE = 't',
    SETITEMS = 'u',
    EMPTY_DICT = '}',
    PROTO = 0x80,
    TUPLE1 = 0x85,
    TUPLE2,
    TUPLE3,
    NEWTRUE,
    NEWFALSE,
    LONG1,
    SHORT_BINUNICODE = 0x8c,
    STACK_GLOBAL = 0x93,
    MEMOIZE,
    FRAME,
};

typedef struct machine {
    gk_arena *arena;
    gk_cursor *cursor;
    gk_pickle_allow *allow;
    gk_pickle stack, memo, *ids; /* A mark is a NULL on the stack. */
    gk_pickle spare;             /* Stands in for a value that is missing, until the failure is reported. */
    bool malformed;
} machine;

const gk_pickle *gk_pickle_item(const gk_pickle *value, size_t index) {
    static const gk_pickle nothing = {.text = {"", 0}};
    return index < value->count ? value->items[index] : &nothing;
}

static void append(machine *m, gk_pickle *list, gk_pickle *item) {
    gk_pickle **items = gk_arena_grow(m->arena, list->items, list->count, &list->capacity, 2, sizeof *items);
    if (!items)
        return;
    list->items = items;
    list->items[list->count++] = item;
}

static gk_pickle *make(machine *m, gk_pickle_kind kind) {
    gk_pickle *value = GK_NEW(m->arena, gk_pickle, 1);
    value = value ? value : &m->spare;
    value->kind = kind;
    value->text = gk_cstr("");
    return value;
}

static gk_pickle *push(machine *m, gk_pickle_kind kind) {
    gk_pickle *value = make(m, kind);
    append(m, &m->stack, value);
    return value;
}

/* The item of `list` at `index`, which must be a value. */
static gk_pickle *need(machine *m, const gk_pickle *list, size_t index) {
    if (index < list->count && list->items[index])
        return list->items[index];
    m->malformed = true;
    return &m->spare;
}

static gk_pickle *peek(machine *m, size_t depth) {
    return need(m, &m->stack, m->stack.count - 1 - depth);
}

static gk_pickle *pop(machine *m) {
    gk_pickle *value = peek(m, 0);
    m->stack.count -= !m->malformed;
    return value;
}

/* Moves the top `count` values to the end of `target`. */
static void move(machine *m, size_t count, gk_pickle *target) {
    m->malformed |= count > m->stack.count || (target->kind != GK_PICKLE_LIST && target->kind != GK_PICKLE_DICT);
    if (m->malformed)
        return;
    for (size_t i = count; i-- > 0;)
        append(m, target, peek(m, i));
    m->stack.count -= count;
}

/* Takes the latest mark out of the stack, and returns how many values lay above it. */
static size_t unmark(machine *m) {
    for (size_t i = m->stack.count; i-- > 0;)
        if (!m->stack.items[i]) {
            size_t above = --m->stack.count - i;
            memmove(m->stack.items + i, m->stack.items + i + 1, above * sizeof *m->stack.items);
            return above;
        }
    m->malformed = true;
    return 0;
}

static void extend(machine *m, size_t count) {
    move(m, count, peek(m, count));
}

static void push_tuple(machine *m, size_t count) {
    gk_pickle *tuple = make(m, GK_PICKLE_LIST);
    move(m, count, tuple);
    append(m, &m->stack, tuple);
}

static uint64_t operand(machine *m, unsigned size) {
    return gk_cursor_uint(m->cursor, size);
}

/* A name can be referred to any number of times, so one that is too long to be real is dropped. */
static void push_string(machine *m, unsigned length_size) {
    enum { MAX_NAME = 1024 };
    gk_str text = gk_cursor_str(m->cursor, operand(m, length_size));
    if (text.len > MAX_NAME)
        push(m, GK_PICKLE_OTHER);
    else
        push(m, GK_PICKLE_STRING)->text = text;
}

/* Two's complement, of any length. No size or offset is negative or wider than 64 bits. */
static void push_long(machine *m) {
    gk_str bytes = gk_cursor_str(m->cursor, operand(m, 1));
    if (bytes.len > 8 || (bytes.len && bytes.ptr[bytes.len - 1] & 0x80))
        push(m, GK_PICKLE_OTHER);
    else
        memcpy(&push(m, GK_PICKLE_INT)->number, bytes.ptr, bytes.len);
}

/* Picklers number the memo consecutively, from 0 or 1. */
static void memoize(machine *m, uint64_t index) {
    m->malformed |= index > m->memo.count + 1;
    while (!m->malformed && !m->arena->failed && m->memo.count <= index)
        append(m, &m->memo, NULL);
    if (index < m->memo.count)
        m->memo.items[index] = peek(m, 0);
}

static void reduce(machine *m) {
    const gk_pickle *arguments = pop(m), *function = pop(m);
    m->malformed |= function->kind != GK_PICKLE_GLOBAL || arguments->kind != GK_PICKLE_LIST;
    if (gk_str_is(function->text, "OrderedDict")) {
        push(m, GK_PICKLE_DICT);
        return;
    }
    gk_pickle *call = push(m, GK_PICKLE_CALL);
    *call = (gk_pickle){.kind = GK_PICKLE_CALL,
                        .text = function->text,
                        .items = arguments->items,
                        .count = arguments->count,
                        .capacity = arguments->count};
}

static gk_str take_line(machine *m) {
    uint64_t start = m->cursor->at;
    while (operand(m, 1) != '\n' && !m->cursor->overrun) {
    }
    return m->cursor->overrun ? gk_cstr("")
                              : (gk_str){(const char *)m->cursor->data + start, m->cursor->at - start - 1};
}

static gk_status push_global(machine *m, bool from_stack, gk_error *err) {
    gk_str first = from_stack ? pop(m)->text : take_line(m), second = from_stack ? pop(m)->text : take_line(m);
    gk_str module = from_stack ? second : first, name = from_stack ? first : second;
    bool allowed = (gk_str_is(module, "collections") && gk_str_is(name, "OrderedDict")) || m->allow(module, name);
    if (!allowed && !m->malformed && !m->cursor->overrun)
        return gk_fail(err, GK_ERR_UNSUPPORTED,
                       "its pickle calls %.*s.%.*s, which plain weights do not need (nothing was run); use a "
                       "safetensors copy of the model",
                       GK_STR_ARG(module), GK_STR_ARG(name));
    push(m, GK_PICKLE_GLOBAL)->text = name;
    return GK_OK;
}

static gk_status execute(machine *m, unsigned opcode, gk_error *err) {
    switch (opcode) {
    case PROTO: operand(m, 1); break;
    case FRAME: operand(m, 8); break;
    case MARK: append(m, &m->stack, NULL); break;
    case BINFLOAT: operand(m, 8); __attribute__((fallthrough));
    case NONE:
    case NEWTRUE:
    case NEWFALSE: push(m, GK_PICKLE_OTHER); break;
    case BININT1: push(m, GK_PICKLE_INT)->number = (int64_t)operand(m, 1); break;
    case BININT2: push(m, GK_PICKLE_INT)->number = (int64_t)operand(m, 2); break;
    case BININT: push(m, GK_PICKLE_INT)->number = (int32_t)operand(m, 4); break;
    case LONG1: push_long(m); break;
    case SHORT_BINBYTES:
    case SHORT_BINSTRING:
    case SHORT_BINUNICODE: push_string(m, 1); break;
    case BINBYTES:
    case BINSTRING:
    case BINUNICODE: push_string(m, 4); break;
    case EMPTY_DICT: push(m, GK_PICKLE_DICT); break;
    case EMPTY_LIST:
    case EMPTY_TUPLE: push(m, GK_PICKLE_LIST); break;
    case TUPLE1:
    case TUPLE2:
    case TUPLE3: push_tuple(m, opcode - TUPLE1 + 1); break;
    case TUPLE: push_tuple(m, unmark(m)); break;
    case APPEND: extend(m, 1); break;
    case SETITEM: extend(m, 2); break;
    case APPENDS:
    case SETITEMS: extend(m, unmark(m)); break;
    case BINPUT: memoize(m, operand(m, 1)); break;
    case LONG_BINPUT: memoize(m, operand(m, 4)); break;
    case MEMOIZE: memoize(m, m->memo.count); break;
    case BINGET: append(m, &m->stack, need(m, &m->memo, operand(m, 1))); break;
    case LONG_BINGET: append(m, &m->stack, need(m, &m->memo, operand(m, 4))); break;
    case BINPERSID: append(m, m->ids, peek(m, 0)); break;
    case BUILD: pop(m); break; /* An object's attributes, such as a state dict's version numbers. */
    case REDUCE: reduce(m); break;
    case INST:
    case GLOBAL:
    case STACK_GLOBAL: return push_global(m, opcode == STACK_GLOBAL, err);
    default: m->malformed = true;
    }
    return GK_OK;
}

gk_status gk_pickle_read(gk_arena *arena, gk_cursor *cursor, gk_pickle_allow *allow, gk_pickle *ids,
                         const gk_pickle **out, gk_error *err) {
    machine m = {.arena = arena, .cursor = cursor, .allow = allow, .ids = ids};
    for (uint64_t start = cursor->at;;) {
        uint64_t at = cursor->at;
        unsigned opcode = (unsigned)operand(&m, 1);
        const gk_pickle *result = opcode == STOP ? pop(&m) : NULL;
        if (!result)
            GK_TRY(execute(&m, opcode, err));
        GK_TRY(gk_arena_check(arena, err));
        if (cursor->overrun)
            return gk_fail(err, GK_ERR_FORMAT, "its pickle is cut off; download it again");
        if (m.malformed)
            return gk_fail(err, GK_ERR_FORMAT,
                           "its pickle has an unexpected opcode 0x%02x at byte %" PRIu64 "; download it again", opcode,
                           at);
        if (cursor->at - start > GK_MAX_PICKLE_BYTES)
            return gk_fail(err, GK_ERR_LIMIT, "its pickle is past the limit of %d bytes", GK_MAX_PICKLE_BYTES);
        if (result) {
            *out = result;
            return GK_OK;
        }
    }
}
