/* For test_eval_scores.py: prints the score of each [benchmark, task, answer, references, classes] of a JSON array. */
#include <stdio.h>
#include <string.h>

#include "calib/eval/score.h"

int main(void) {
    json_t *cases = json_loadf(stdin, 0, NULL);
    int status = cases ? 0 : 1;
    for (size_t i = 0; i < json_array_size(cases) && status == 0; i++) {
        const char *benchmark = "", *task = "", *answer = "";
        json_t *references = NULL, *classes = NULL;
        double score = 0;
        status = json_unpack(json_array_get(cases, i), "[sssoo]", &benchmark, &task, &answer, &references, &classes);
        const rf_task_rules *rules = &(rf_task_rules){.metric = RF_CHOICE};
        if (strcmp(benchmark, "ruler") == 0) rules = rf_ruler_rules(task);
        if (strcmp(benchmark, "longbench") == 0) rules = rf_longbench_rules(task);
        if (!rules) status = 1;
        if (status == 0) status = (int)rf_score(*rules, answer, references, classes, &score);
        printf("%.17g\n", score);
    }
    json_decref(cases);
    return status != 0;
}
