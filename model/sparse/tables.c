#include "model/sparse/tables.h"

#include <stdio.h>
#include <string.h>

#include "base/sizes.h"

rf_status rf_tables_add(rf_tables *tables, const char *name, const int64_t shape[RF_TABLE_AXES], float **values) {
    if (tables->count == RF_MOST_TABLES) return rf_refuse("a calibration holds at most %d tables.", RF_MOST_TABLES);
    rf_method_table *table = &tables->at[tables->count++];
    *table = (rf_method_table){.shape = {shape[0], shape[1], shape[2]}};
    snprintf(table->name, sizeof table->name, "%s", name);
    RF_TRY(RF_NEW(table->values, rf_method_table_values(table)));
    *values = table->values;
    return RF_OK;
}

rf_status rf_tables_find(const rf_tables *tables, const char *name, const int64_t shape[RF_TABLE_AXES],
                         const rf_method_table **table) {
    for (*table = tables->at; *table < tables->at + tables->count; ++*table) {
        if (strcmp((*table)->name, name) != 0) continue;
        for (int axis = 0; axis < RF_TABLE_AXES; axis++)
            if (shape[axis] > 0 && (*table)->shape[axis] != shape[axis])
                return rf_refuse("its %s does not fit this model. Run `ringfill calibrate` again.", name);
        return RF_OK;
    }
    return rf_refuse("it holds no %s. Run `ringfill calibrate` again.", name);
}

void rf_tables_free(rf_tables *tables) {
    for (int i = 0; i < tables->count; i++) free(tables->at[i].values);
    tables->count = 0;
}
