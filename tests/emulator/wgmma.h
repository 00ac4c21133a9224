/* Hopper's asynchronous products, with A in registers and B in shared memory. Each warp works out its own 16 rows. */
#ifndef RF_TESTS_EMULATOR_WGMMA_H
#define RF_TESTS_EMULATOR_WGMMA_H

#include <cstdint>
#include <functional>

#include "base/dtype.h"

namespace emulator {

struct Wgmma {
    float *d;          /* [columns / 2] */
    const uint32_t *a; /* [4] */
    uint64_t b;        /* a descriptor */
    rf_dtype dtype;
    int columns;
    bool transposed, accumulate;
};

/* The whole warp calls these. From a product's start to the wait, d holds NaN, and d, a and b must not be written. */
void fence_products();
void start_product(Wgmma operands);
void commit_products();
void wait_products(int pending);

/* If a test sets it, each thread calls it before it starts a product, and may be held there. */
extern std::function<void(const Wgmma &product)> on_product;

/* Ends a block. It is a fault if a product is in flight, or if the warps of a warpgroup started different ones. */
void retire_products();

} // namespace emulator
#endif
