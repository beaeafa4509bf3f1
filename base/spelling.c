#include "base/spelling.h"

#include <ctype.h>

#include "base/error.h"

static bool same_letter(char a, char b) {
    return (a == '_' ? '-' : a) == (b == '_' ? '-' : b);
}

bool gk_same_spelling(gk_str a, gk_str b) {
    size_t same = 0;
    while (a.len == b.len && same < a.len && same_letter(a.ptr[same], b.ptr[same]))
        same++;
    return same == a.len && same == b.len;
}

/* Insertions, deletions, changes and swaps of neighbours, ignoring case. */
static size_t edit_distance(gk_str a, gk_str b) {
    enum { LONGEST = 48 };
    if (a.len >= LONGEST || b.len >= LONGEST)
        return LONGEST;
    size_t cost[LONGEST][LONGEST] = {{0}};
    for (size_t i = 0; i <= a.len; i++)
        for (size_t j = 0; j <= b.len; j++) {
            if (i == 0 || j == 0) {
                cost[i][j] = i + j;
                continue;
            }
            size_t best = cost[i - 1][j - 1] + !same_letter((char)tolower((uint8_t)a.ptr[i - 1]), b.ptr[j - 1]);
            best = GK_MIN(best, GK_MIN(cost[i - 1][j], cost[i][j - 1]) + 1);
            if (i > 1 && j > 1 && a.ptr[i - 1] == b.ptr[j - 2] && a.ptr[i - 2] == b.ptr[j - 1])
                best = GK_MIN(best, cost[i - 2][j - 2] + 1);
            cost[i][j] = best;
        }
    return cost[a.len][b.len];
}

void gk_consider(gk_guess *guess, gk_str candidate) {
    gk_str typed = guess->typed;
    bool abbreviates = typed.len >= 4 && typed.len < candidate.len && memcmp(typed.ptr, candidate.ptr, typed.len) == 0;
    size_t distance = abbreviates ? 1 : edit_distance(typed, candidate);
    size_t letters = typed.len; /* The dashes of an option are no sign that it was meant. */
    while (letters > 0 && typed.ptr[typed.len - letters] == '-')
        letters--;
    if (distance <= letters / 3 && (guess->best.len == 0 || distance < guess->distance))
        *guess = (gk_guess){typed, candidate, distance};
}
