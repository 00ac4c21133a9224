/* What calibration has fitted for the methods: a few named arrays of floats, such as "flux.window". */
#ifndef RF_MODEL_SPARSE_TABLES_H
#define RF_MODEL_SPARSE_TABLES_H

#include "kernels/device.h"

enum { RF_MOST_TABLES = 32, RF_TABLE_AXES = 3 };

typedef struct {
    char name[48];                /* its method's, a dot, and a word */
    int64_t shape[RF_TABLE_AXES]; /* the last may be 1 */
    float *values;
    rf_buffer on_device; /* a copy, once a run has made it */
} rf_method_table;

typedef struct {
    int count;
    rf_method_table at[RF_MOST_TABLES];
} rf_tables;

static inline size_t rf_method_table_values(const rf_method_table *table) {
    return (size_t)table->shape[0] * (size_t)table->shape[1] * (size_t)table->shape[2];
}

/* Adds a table of zeros, which *values points to. */
rf_status rf_tables_add(rf_tables *tables, const char *name, const int64_t shape[RF_TABLE_AXES], float **values);

/* Refuses a table that is missing or has another shape. An extent of 0 in `shape` stands for any. */
rf_status rf_tables_find(const rf_tables *tables, const char *name, const int64_t shape[RF_TABLE_AXES],
                         const rf_method_table **table);

/* The host's values alone. */
void rf_tables_free(rf_tables *tables);

#endif
