/* The decimal numbers in a range. With at most 15 digits beside a point, each is read as a double of its own. */
#include <inttypes.h>
#include <stdio.h>

#include "text/grammar.h"

enum { EXACT_DIGITS = 15, WHOLE_DIGITS = 19 };

/* The numbers of one sign with `whole` digits before the point. Their bounds are written without it. */
typedef struct {
    gk_grammar_builder *b;
    int32_t digit;
    int whole, total;
    char low[24], high[24];
} span;

bool gk_number_in_range(const gk_number_range *range, long double value) {
    return value >= range->least && value > range->above && value <= range->most && value < range->below;
}

static uint64_t power_of_ten(int exponent) {
    uint64_t power = 1;
    while (exponent-- > 0)
        power *= 10;
    return power;
}

/* The first of [low, end) that is large enough for the range, or with `past`, too large. */
static uint64_t search(const gk_number_range *range, uint64_t low, uint64_t end, int decimals, bool past) {
    double scale = (double)power_of_ten(decimals);
    while (low < end) {
        uint64_t middle = low + (end - low) / 2;
        long double value = decimals ? (long double)((double)middle / scale) : (long double)middle;
        if (past ? value > range->most || value >= range->below : value >= range->least && value > range->above)
            end = middle;
        else
            low = middle + 1;
    }
    return low;
}

static gk_phrase any_digits(const span *s, int at) {
    if (at > s->whole)
        return gk_phrase_repeat(s->b, s->digit, 0, s->total - at);
    gk_phrase fraction =
        GK_SEQUENCE(s->b, gk_phrase_bytes(s->b, '.', '.'), gk_phrase_repeat(s->b, s->digit, 1, s->total - s->whole));
    return gk_phrase_then(s->b, gk_phrase_repeat(s->b, s->digit, s->whole - at, s->whole - at),
                          gk_phrase_optional(s->b, fraction));
}

/* What may follow `at` digits, which so far equal those of the low bound, the high one, both or neither. */
static gk_phrase digits_from(const span *s, int at, bool on_low, bool on_high) {
    gk_grammar_builder *b = s->b;
    on_low = on_low && s->low[at + (int)strspn(s->low + at, "0")];
    on_high = on_high && s->high[at + (int)strspn(s->high + at, "9")];
    if (!on_low && !on_high)
        return any_digits(s, at);
    int low = on_low ? s->low[at] : '0', high = on_high ? s->high[at] : '9';
    gk_phrase any = {0};
    for (int first = low, last; first <= high; first = last + 1) {
        bool at_low = on_low && first == low, at_high = on_high && first == high;
        last = at_low || at_high ? first : high - on_high;
        any = gk_phrase_or(b, any,
                           GK_SEQUENCE(b, gk_phrase_bytes(b, first, last), digits_from(s, at + 1, at_low, at_high)));
    }
    if (at == s->whole)
        any = gk_phrase_then(b, gk_phrase_bytes(b, '.', '.'), any);
    return at >= s->whole && !on_low ? gk_phrase_optional(b, any) : any;
}

static gk_phrase magnitudes(gk_grammar_builder *b, const gk_number_range *range, bool whole, int32_t digit,
                            uint64_t smallest) {
    gk_phrase any = {0};
    for (int length = 1; length <= WHOLE_DIGITS; length++) {
        span s = {b, digit, length, whole ? length : GK_MAX(length, EXACT_DIGITS)};
        uint64_t low = length > 1 ? power_of_ten(s.total - 1) : smallest;
        uint64_t end = GK_MIN(power_of_ten(s.total), (uint64_t)INT64_MAX + 1);
        low = search(range, low, end, s.total - length, false);
        end = search(range, low, end, s.total - length, true);
        if (low == end)
            continue;
        snprintf(s.low, sizeof s.low, "%0*" PRIu64, GK_MIN(s.total, WHOLE_DIGITS), low);
        snprintf(s.high, sizeof s.high, "%0*" PRIu64, GK_MIN(s.total, WHOLE_DIGITS), end - 1);
        any = gk_phrase_or(b, any, digits_from(&s, 0, true, true));
    }
    return any;
}

gk_phrase gk_phrase_number(gk_grammar_builder *b, const gk_number_range *range, bool whole, int32_t digit) {
    gk_number_range mirrored = {-range->most, -range->below, -range->least, -range->above};
    gk_phrase negative = GK_SEQUENCE(b, gk_phrase_bytes(b, '-', '-'), magnitudes(b, &mirrored, whole, digit, 1));
    return gk_phrase_or(b, negative, magnitudes(b, range, whole, digit, 0));
}
