#ifndef RF_BASE_MEDIAN_H
#define RF_BASE_MEDIAN_H

/* Which of a few timings is the median. Of an even number, it is the slower of the middle two. */
static inline int rf_median_index(const double *seconds, int count) {
    for (int i = 0; i < count; i++) {
        int faster = 0;
        for (int j = 0; j < count; j++) faster += seconds[j] < seconds[i] || (seconds[j] == seconds[i] && j < i);
        if (faster == count / 2) return i;
    }
    return 0;
}

#endif
