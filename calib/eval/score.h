/* The tasks of LongBench, LongBench v2 and RULER, and the scores that their own scripts give an answer. */
#ifndef RF_CALIB_EVAL_SCORE_H
#define RF_CALIB_EVAL_SCORE_H

#include <stdbool.h>

#include "base/json.h"

typedef enum {
    RF_F1,         /* of words, without case, ASCII punctuation and articles */
    RF_CLASS,      /* one over the number of classes named, if the right one is among them */
    RF_NUMBER,     /* the share of the numbers named that are the reference's */
    RF_MATCH_ALL,  /* the share of the references that the answer holds, in any case */
    RF_MATCH_ANY,  /* whether it holds one */
    RF_CHOICE,     /* whether the letter after "The correct answer is" is the reference */
    RF_NOT_SCORED, /* ROUGE, edit similarity and Chinese F1 are left to the official scorer */
} rf_metric;

/* By metric, then NULL. */
extern const char *const rf_metric_names[];

typedef struct {
    rf_metric metric;
    bool first_line; /* only that counts */
    bool plain;      /* it gets no chat template */
    int generate;    /* 0 where LongBench's file says */
} rf_task_rules;

/* NULL for a task that the benchmark lacks. RULER's are known by their family, after any "ruler" and length: qa_1,
 * ruler_qa_squad, niah.4k, 4096_vt. */
const rf_task_rules *rf_longbench_rules(const char *task);
const rf_task_rules *rf_ruler_rules(const char *task);

/* The letter from A to D that LongBench v2 reads in an answer, or 0. */
char rf_chosen_letter(const char *answer);

/* From 0 to 1, or NaN if the task is not scored. references: an array of strings, not empty; classes: likewise, for
 * RF_CLASS. All text is UTF-8. */
rf_status rf_score(rf_task_rules rules, const char *answer, const json_t *references, const json_t *classes,
                   double *score);

#endif
