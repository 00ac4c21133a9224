/* What tells a report's rows apart. A trait is one fact about each row, as a figure would word it: "kernel sm90".
 * Every call takes time in proportion to the rows. */
#ifndef RF_LAUNCH_REPORT_TRAITS_H
#define RF_LAUNCH_REPORT_TRAITS_H

#include <jansson.h>

#include "launch/report/caption.h"

enum { RF_MOST_TRAITS = 32 };

/* Bit t stands for trait t. */
typedef uint32_t rf_trait_set;
#define RF_TRAIT(trait) ((rf_trait_set)1 << (trait))
#define RF_TRAIT_SPAN(first, last) (2 * RF_TRAIT(last) - RF_TRAIT(first))

typedef struct {
    int rows;
    const char *(*of)[RF_MOST_TRAITS]; /* by row and trait. Equal texts are one pointer, and "" is NULL */
    json_t *texts;                     /* whose keys they are */
    bool out_of_memory;                /* since it was opened */

    /* Scratch. */
    int *slots, *groups;
    size_t slot_mask;
    bool *marks;
} rf_traits;

/* All are empty at first. Close them after a failure too. */
rf_status rf_traits_open(rf_traits *traits, int rows);
void rf_traits_close(rf_traits *traits);

/* The trait is `prefix` and then `text`, or empty if the text is. */
void rf_trait_put(rf_traits *traits, int row, int trait, const char *prefix, const char *text);
void rf_trait_format(rf_traits *traits, int row, int trait, const char *format, ...)
    __attribute__((format(printf, 4, 5)));

/* As "1 rank" or "8 ranks", or empty for NaN. */
void rf_trait_count(rf_traits *traits, int row, int trait, double count, const char *one, const char *many);

static inline const char *rf_trait(const rf_traits *traits, int row, int trait) {
    return traits->of[row][trait] ? traits->of[row][trait] : "";
}

bool rf_traits_agree(const rf_traits *traits, int a, int b, rf_trait_set set);

/* Sets first[row] to the first row that agrees with it in `set`, which serves as the number of their group. */
void rf_traits_group(rf_traits *traits, rf_trait_set set, int *first);

/* Empties a trait where it says nothing new: in each group of rows that agree in `scope`, unless two of them that also
 * agree in `given` differ in it. */
void rf_trait_drop_if_implied(rf_traits *traits, int trait, rf_trait_set scope, rf_trait_set given);

/* Those of the set that are not empty, apart by commas. */
rf_caption rf_traits_label(const rf_traits *traits, int row, rf_trait_set set);

#endif
