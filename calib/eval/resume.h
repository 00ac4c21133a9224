/* An evaluation keeps each attempt as it ends, so that a job that was stopped can go on. All of this runs on rank 0. */
#ifndef RF_CALIB_EVAL_RESUME_H
#define RF_CALIB_EVAL_RESUME_H

#include "calib/eval/comparison.h"

/* ---- An attempt's record: the field "ringfill" of a line ---- */

/* It stands for the prompt, its right answers, the model's fingerprint and the method. */
rf_label rf_attempt_digest(const rf_comparison *c, int prompt, int method);

/* question: the prompt's number in the log. NULL if memory runs out. */
json_t *rf_attempt_record(const rf_comparison *c, int prompt, int method, int question);

/* Fills in an attempt but for its score, or refuses the record of another. Times from other hardware become NaN. */
rf_status rf_attempt_recall(const rf_comparison *c, int prompt, int method, json_t *record);

/* Tells the user how many attempts were recalled. */
void rf_comparison_note_recalled(const rf_comparison *c, const char *place, const char *noun);

/* ---- The job's own log, in the cache, under a name that stands for its model, prompts and methods ---- */

/* outcome: what rf_comparison_log was given. */
typedef rf_status rf_take_outcome(void *context, int prompt, int method, json_t *outcome);

/* Recalls what the same job did before. If there can be no log, it says so and the job runs without. */
rf_status rf_comparison_open_log(rf_comparison *c, rf_take_outcome *take, void *context);

/* Keeps an attempt that is done, and releases its outcome. */
rf_status rf_comparison_log(rf_comparison *c, int prompt, int method, json_t *outcome);

#endif
