/* What libFuzzer calls. $RINGFILL_FUZZ_TARGET names the target. */
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t capacity, unsigned seed);
byte_mutator LLVMFuzzerMutate;

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static fuzz_target *target;
    if (!target) target = find_target(getenv("RINGFILL_FUZZ_TARGET"));
    MUST(target != NULL);
    run_target(target, (rf_view){(const char *)data, size});
    return 0;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t capacity, unsigned seed) {
    const size_t changed = seed % 8 ? mutate_json(data, size, capacity, seed, LLVMFuzzerMutate) : 0;
    return changed > 0 ? changed : LLVMFuzzerMutate(data, size, capacity);
}
