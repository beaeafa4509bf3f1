/* The trial under a large model's budget, which the small models of the other tests never meet. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "api/migrate.h"
#include "calibrate/trial.h"

enum { BUDGET_OF_7B = 1024 };

/* The model has a base of 10000, no scale and sound K rows. The name plants another first guess. */
static void overrules_the_name(void **state) {
    char folder[] = "/tmp/ggkit-trial-XXXXXX", model[PATH_MAX], path[PATH_MAX];
    assert_non_null(mkdtemp(folder));
    assert_non_null(realpath("tests/data/legacy/gqa-ggjt3-q4_0.bin", model));
    snprintf(path, sizeof path, "%s/%s", folder, (const char *)*state);
    assert_int_equal(symlink(model, path), 0);
    gk_migration m;
    gk_status status = gk_migration_prepare(path, &(gk_migrate_options){.threads = 1}, 0, folder, &m, NULL);
    if (status == GK_OK)
        status = gk_migration_try(&m, BUDGET_OF_7B, NULL);
    unlink(path);
    rmdir(folder);
    assert_int_equal(status, GK_OK);

    const gk_trial_result *result = &m.request.trial;
    assert_in_range(result->tokens_evaluated, 1, BUDGET_OF_7B);
    assert_memory_equal(&result->choice, (&(gk_candidate){{10000, 1}}), sizeof result->choice);
    assert_true(result->evidence[GK_FACTOR_ROPE_SCALE].is_clear && result->evidence[GK_FACTOR_KEY_ROWS].is_clear);
    /* Finding another scale may leave too little to try the base. */
    if (m.doubts.values[GK_FACTOR_ROPE_SCALE][0] == 1)
        assert_int_equal(result->evidence[GK_FACTOR_ROPE_BASE].tokens, 256);
    gk_plan_free(m.plan);
}

#define CASE(name)                                                                                                     \
    { name, overrules_the_name, .initial_state = (name) }

int main(void) {
    const struct CMUnitTest tests[] = {CASE("m.bin"), CASE("codellama.bin"), CASE("superhot.bin"),
                                       CASE("llama2-8k.bin"), CASE("llama2-32k.bin")};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
