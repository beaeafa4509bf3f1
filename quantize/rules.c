/* Reading and writing rules. */
#include "quantize/rules.h"

#include <ctype.h>
#include <strings.h>

#include "quantize/encode.h"

gk_status gk_rules_add(gk_rules *rules, gk_str pattern, gk_str type, const char *origin, gk_error *err) {
    if (rules->count == GK_MAX_RULES)
        return gk_fail(err, GK_ERR_LIMIT, "%s: more than %d rules; let one pattern match several tensors", origin,
                       GK_MAX_RULES);
    const char *type_name = gk_arena_str(rules->arena, type).ptr;
    gk_rule parsed = {
        .pattern = gk_arena_str(rules->arena, pattern).ptr, .type = gk_type_by_name(type_name), .origin = origin};
    gk_rule *rule = gk_arena_copy(rules->arena, &parsed, sizeof parsed);
    GK_TRY(gk_arena_check(rules->arena, err));
    if (parsed.type ? !gk_can_encode(parsed.type) : strcasecmp(type_name, "COPY") != 0)
        return gk_fail(err, GK_ERR_ARGUMENT,
                       "%s: '%s' is not a tensor type that ggkit writes; choose from F32, F16, BF16, Q8_0, Q5_1, Q5_0, "
                       "Q4_1, Q4_0, Q6_K, Q5_K, Q4_K, Q3_K, Q2_K, IQ4_NL, IQ4_XS, or COPY",
                       origin, type_name);
    *(rules->last ? &rules->last->next : &rules->first) = rule;
    rules->last = rule;
    rules->count++;
    return GK_OK;
}

gk_status gk_rules_parse(gk_rules *rules, gk_str text, const char *origin, gk_error *err) {
    size_t type_at = text.len;
    while (type_at > 0 && text.ptr[type_at - 1] != '=')
        type_at--;
    gk_str pattern = gk_str_trim((gk_str){text.ptr, type_at ? type_at - 1 : 0});
    if (pattern.len == 0 || memchr(text.ptr, '\0', text.len))
        return gk_fail(err, GK_ERR_ARGUMENT, "%s: '%.*s' is not a rule; write REGEX=TYPE, such as ffn_down=q6_k",
                       origin, GK_STR_ARG(text));
    return gk_rules_add(rules, pattern, gk_str_trim((gk_str){text.ptr + type_at, text.len - type_at}), origin, err);
}

gk_status gk_rules_read(gk_rules *rules, const char *path, bool by_word, gk_error *err) {
    gk_str rest, line;
    size_t before = rules->count;
    GK_TRY(gk_read_text(rules->arena, path, GK_MAX_RULES_BYTES, &rest, err));
    for (int number = 1; gk_str_next_line(&rest, &line); number++) {
        if (memchr(line.ptr, '\r', line.len))
            return gk_fail(err, GK_ERR_ARGUMENT, "%s: its lines end in CR alone; save it with LF or CRLF", path);
        const char *comment = memchr(line.ptr, '#', line.len);
        line = gk_str_trim((gk_str){line.ptr, comment ? (size_t)(comment - line.ptr) : line.len});
        while (line.len > 0) {
            size_t len = 1;
            while (len < line.len && !(by_word && isspace((unsigned char)line.ptr[len])))
                len++;
            const char *origin = gk_arena_printf(rules->arena, "%s:%d", path, number).ptr;
            GK_TRY(gk_rules_parse(rules, (gk_str){line.ptr, len}, origin, err));
            line = gk_str_trim((gk_str){line.ptr + len, line.len - len});
        }
    }
    if (rules->count == before)
        return gk_fail(err, GK_ERR_ARGUMENT, "%s: holds no rules; write REGEX=TYPE on each line", path);
    return GK_OK;
}

void gk_rule_format(gk_buf *out, gk_str tensor, const gk_type *type) {
    gk_buf_printf(out, "^");
    for (size_t i = 0; i < tensor.len; i++) {
        unsigned char c = (unsigned char)tensor.ptr[i];
        if (c == '.')
            gk_buf_printf(out, "\\.");
        else
            gk_buf_printf(out, c == '_' || (c < 128 && isalnum(c)) ? "%c" : "\\x%02x", c);
    }
    gk_buf_printf(out, "$=%s\n", type->name);
}
