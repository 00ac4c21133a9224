/* Element types, and conversion between them on the host. */
#ifndef RF_BASE_DTYPE_H
#define RF_BASE_DTYPE_H

#include <stdbool.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum { RF_F32, RF_BF16, RF_F16, RF_I32 } rf_dtype;

static inline size_t rf_dtype_bytes(rf_dtype dtype) { return dtype == RF_BF16 || dtype == RF_F16 ? 2 : 4; }

/* "fp32", "bf16", "fp16" or "int32". */
const char *rf_dtype_name(rf_dtype dtype);

/* Converts between the floating-point types, rounding to nearest even. Neither pointer needs to be aligned. */
void rf_convert(void *to, rf_dtype to_type, const void *from, rf_dtype from_type, size_t count);

/* Whether none is NaN or infinite. */
bool rf_all_finite(const void *values, rf_dtype dtype, size_t count);

#ifdef __cplusplus
}
#endif
#endif
