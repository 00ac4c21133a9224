#include "launch/cli/bench_flags.h"

#include <stdio.h>
#include <string.h>

#include "base/status.h"

rf_status rf_add_items(const char *flag, const char *text, void *target) {
    rf_list *list = target;
    const size_t used = strlen(list->text);
    const size_t capacity = sizeof list->text - used;
    const int length = snprintf(list->text + used, capacity, "%s%s", list->given ? "," : "", text);
    list->given = true;
    return (size_t)length < capacity ? RF_OK : rf_refuse("%s has too many values.", flag);
}

void rf_drop_flag(rf_flag *table, const char *name) {
    while (table->name && strcmp(table->name, name) != 0) table++;
    for (; table->name; table++) table[0] = table[1];
}
