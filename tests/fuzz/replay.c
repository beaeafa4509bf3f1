/* replay TARGET SCRATCH FILE...: runs saved inputs through a target, in any build. */
#include "tests/fuzz/targets.h"

int main(int argc, char **argv) {
    fuzz_target *target = argc > 3 ? fuzz_target_named(argv[1]) : 0;
    for (int i = 3; target && i < argc; i++)
        target(argv[i], argv[2]);
    return target ? 0 : 2;
}
