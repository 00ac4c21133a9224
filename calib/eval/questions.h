/* A comparison whose prompts are questions: each method's answer is generated, as `run` would, and then marked. */
#ifndef RF_CALIB_EVAL_QUESTIONS_H
#define RF_CALIB_EVAL_QUESTIONS_H

#include "calib/eval/comparison.h"

/* All of these are called on rank 0 alone, in this order. */
typedef struct {
    /* Reads and checks the questions, and sets the comparison's `prompts` and `info`. */
    rf_status (*prepare)(void *context);
    /* For a question set whose `mark` keeps the answers in files of its own: fills in the attempts that those hold. If
     * it is NULL, the answers go to the job's log. */
    rf_status (*recall)(void *context);
    /* Sets the id, ids and count of a prompt. The caller frees the ids, after a failure too.
     * Prompts are made when they are needed, since thousands of long ones would fill the memory. */
    rf_status (*compose)(void *context, int question, rf_prompt *prompt);
    /* Sets the score of an attempt whose other figures are in. */
    rf_status (*mark)(void *context, int question, int method, const char *answer);
    /* weights: [prompts], for its own use. */
    rf_status (*add_rows)(void *context, double *weights);
    void *context;
} rf_question_set;

/* Collective. With --prompts-out it writes the prompts and runs nothing. */
rf_status rf_run_questions(rf_comparison *c, const rf_question_set *questions);

#endif
