#include "quantize/halves.h"

#include <pthread.h>
#include <stdbool.h>

#include "base/error.h"

static const gk_codebook *const books[] = {&gk_iq1_codebook,   &gk_iq2_xxs_codebook, &gk_iq2_xs_codebook,
                                           &gk_iq2_s_codebook, &gk_iq3_xxs_codebook, &gk_iq3_s_codebook};
static gk_halves arranged[GK_COUNT(books)];

typedef struct {
    bool has[GK_MAX_HALVES];
    int count;
} front_set;

static int half_number(const gk_codebook *book, int levels, unsigned row, int first) {
    int number = 0;
    for (int i = book->width / 2 - 1; i >= 0; i--)
        number = number * levels + gk_codebook_level_number(book, row, first + i);
    return number;
}

static bool is_subset(const front_set *part, const front_set *whole) {
    for (int front = 0; front < GK_MAX_HALVES; front++)
        if (part->has[front] && !whole->has[front])
            return false;
    return true;
}

/* Families come smallest first, so the last that this one includes saves the most. Returns the end of the list. */
static uint8_t *add_family(gk_halves *out, const front_set *sets, int back, uint8_t *list) {
    static const front_set none;
    int includes = out->family_count, count = 0;
    while (includes > 0 && !is_subset(&sets[out->families[includes - 1].back], &sets[back]))
        includes--;
    const front_set *known = includes ? &sets[out->families[includes - 1].back] : &none;
    for (int front = 0; front < GK_MAX_HALVES; front++)
        if (sets[back].has[front] && !known->has[front])
            list[count++] = (uint8_t)front;
    if (count % 2) {
        list[count] = list[count - 1];
        count++;
    }
    out->families[out->family_count++] =
        (gk_family){.back = (uint8_t)back, .pairs = (uint8_t)(count / 2), .includes = (uint8_t)includes};
    return list + count;
}

static void arrange(const gk_codebook *book, gk_halves *out) {
    front_set sets[GK_MAX_HALVES] = {0};
    out->width = book->width;
    out->levels = book->width == 8 ? 3 : 8;
    for (int i = 0; i < out->levels; i++)
        out->level[i] = book->levels[i];
    for (unsigned row = 0; row < (unsigned)book->count; row++) {
        int front = half_number(book, out->levels, row, 0), back = half_number(book, out->levels, row, book->width / 2);
        sets[back].has[front] = true;
        sets[back].count++;
        out->row[back][front] = (uint16_t)row;
        float *values = out->values[row];
        int alike = 0;
        for (int i = 0; i < book->width; i++) {
            values[i] = (float)gk_codebook_value(book, row, i);
            alike += values[i] == values[0];
        }
        if (alike == book->width)
            out->flat = GK_MAX(out->flat, values[0]);
    }
    uint8_t *list = out->fronts;
    for (int size = 1; size <= GK_MAX_HALVES; size++)
        for (int back = 0; back < GK_MAX_HALVES; back++)
            if (sets[back].count == size)
                list = add_family(out, sets, back, list);
}

static void arrange_all(void) {
    for (size_t i = 0; i < GK_COUNT(books); i++)
        arrange(books[i], &arranged[i]);
}

const gk_halves *gk_halves_of(const gk_codebook *book) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, arrange_all);
    size_t i = 0;
    while (i + 1 < GK_COUNT(books) && books[i] != book)
        i++;
    return &arranged[i];
}
