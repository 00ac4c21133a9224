/* The words on a figure. */
#ifndef RF_LAUNCH_REPORT_CAPTION_H
#define RF_LAUNCH_REPORT_CAPTION_H

#include <stdbool.h>

#include "base/text.h"

/* Of one line or several. */
typedef struct {
    char text[512];
} rf_caption;

/* Adds what fits. */
void rf_caption_add(rf_caption *caption, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* The same for an item of a list, after a comma unless it is the first. An empty one is passed over. */
void rf_caption_list(rf_caption *caption, const char *item);

/* In lines of at most so many bytes, broken between words where it can be. */
rf_caption rf_wrapped(const char *text, int most);

/* A model and its caveat. A path is shortened to what says most, unless it must be `whole` to tell models apart. */
rf_caption rf_subject(const char *model, const char *caveat, bool whole);

/* 8K, 1M or 1,000. */
rf_label rf_short_count(double tokens);

#endif
