/* The check on migrated weights can fail: it passes what the plan gives, and no chunk with one code changed. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <stdlib.h>

#include "api/migrate.h"

typedef struct damage {
    const char *file, *widen;
    size_t byte; /* Of every tensor's second row. */
    uint8_t mask;
} damage;

static void notices(void **state) {
    const damage *d = *state;
    gk_migration m;
    gk_error err;
    assert_int_equal(gk_migration_prepare(d->file, &(gk_migrate_options){.widen = d->widen}, 0, NULL, &m, &err), GK_OK);
    for (size_t i = 0; i < m.plan->tensor_count; i++) {
        const gk_tensor *tensor = &m.plan->tensors[i];
        if (tensor->rank < 2)
            continue;
        gk_chunk chunk = {.tensor = tensor, .index = i, .row = 3, .count = 2, .size = 2 * gk_tensor_row_bytes(tensor)};
        uint8_t *bytes = chunk.data = malloc(chunk.size);
        assert_int_equal(gk_tensor_read(tensor, chunk.row, chunk.count, bytes, &err), GK_OK);
        assert_int_equal(gk_migration_check(&m, &chunk, &err), GK_OK);
        bytes[chunk.size / 2 + d->byte] ^= d->mask;
        assert_int_equal(gk_migration_check(&m, &chunk, &err), GK_ERR_IO);
        assert_non_null(strstr(err.message, "verification failed"));
        free(bytes);
    }
    gk_plan_free(m.plan);
}

#define CASE(label, file, ...)                                                                                         \
    {                                                                                                                  \
        label, notices, .initial_state = &(damage) {                                                                   \
            "tests/data/legacy/" file, __VA_ARGS__                                                                     \
        }                                                                                                              \
    }

int main(void) {
    const struct CMUnitTest tests[] = {
        CASE("copied", "gqa-ggjt3-q4_0.bin", NULL, 5, 0x01),
        CASE("a repacked code", "small-ggjt1-q4_0.bin", NULL, 17, 0x10),
        CASE("a rounded scale", "gptj-planar-q4_0.bin", NULL, 0, 0x02),
        CASE("interleaved", "gqa-q4_0_4_8.gguf", NULL, 9, 0x01),
        CASE("widened to five bits", "neox-short-header-qv0-q4_2.bin", "Q5_0", 2, 0x01),
        CASE("widened to eight", "neox-short-header-qv0-q4_2.bin", "Q8_0", 2, 0x08),
        CASE("widened exactly", "small-ggjt3-q2_k-qk64.bin", "F32", 2, 0x01),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
